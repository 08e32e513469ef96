"""How the stand-in runs the model: packed or fused if it can, or on transformers' own batch."""

import contextlib
import functools
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from pydecode._engine.runner import Purpose
from pydecode._engine.runners.fixed_batch import FixedBatch
from pydecode._inputs.arrays import Array, like
from pydecode.hf._dropin.output import StepLog
from pydecode.hf._internals import StockStepper
from pydecode.hf._model import support
from pydecode.hf._model.architecture import last_logits
from pydecode.hf._model.cache import CacheRows, gather_rows, let_grow
from pydecode.hf._model.row_batches import FusedRows
from pydecode.hf._model.support import RowIndependence


class ModelBatch(Protocol):
    """The rows that the model runs, with their KV cache."""

    @property
    def rows_may_leave(self) -> bool:
        """Whether a step may leave rows out. If not, they may only swap places within a prompt."""

    def prefill(self, sequences: Tensor) -> Tensor:
        """Read the padded prompts, and return the next logits of every row."""

    def expect_no_user_code(self, *, only_draws: bool) -> None:
        """Take the promise that none of the user's code runs between steps.

        With `only_draws`, nothing but a draw reads the logits, so they may be left pending.
        """

    def decode_context(self) -> contextlib.AbstractContextManager[object]:
        """Return the context in which all calls of `decode_step` are made."""

    def decode_step(self, sequences: Tensor, tokens: Array, parents: Array) -> Tensor:
        """Continue row ``parents[r]`` with ``tokens[r]``, and return the new rows' logits.

        `sequences` holds the new rows whole, with any edits that the user's callbacks have made.
        """


class PackedBatch:
    """A `ModelBatch` on the packed runner, with a row for each of `prompts`, which lack padding."""

    rows_may_leave = True

    def __init__(self, batch: FixedBatch, prompts: list[Array]) -> None:
        self._batch = batch
        self._prompts = prompts
        self._runs_user_code = True

    def prefill(self, sequences: Tensor) -> Tensor:
        """Read the prompts, and return the next logits of every row."""
        self._batch.purpose = Purpose.ANYTHING  # an earlier call may have had this batch
        logits: Tensor = self._batch.start(self._prompts).gathered()
        return logits

    def expect_no_user_code(self, *, only_draws: bool) -> None:
        """Stop checking between steps whether the model has changed."""
        self._runs_user_code = False
        self._batch.purpose = Purpose.DRAW if only_draws else Purpose.ANYTHING

    def decode_context(self) -> contextlib.AbstractContextManager[object]:
        """Return a context that does nothing."""
        return contextlib.nullcontext()

    def decode_step(self, sequences: Tensor, tokens: Array, parents: Array) -> Tensor:
        """Continue row ``parents[r]`` with ``tokens[r]``, and return the new rows' logits."""
        output = self._batch.advance(tokens, parents, after_user_code=self._runs_user_code)
        logits: Tensor = output.gathered()
        return logits


class FusedBatch:
    """A `ModelBatch` on a fused encoder-decoder model. Each prompt at first has `copies` rows."""

    rows_may_leave = True

    def __init__(self, rows: FusedRows, copies: int) -> None:
        self._rows = rows
        self._copies = copies  # how many of the caller's rows each of the model's stands for

    def prefill(self, sequences: Tensor) -> Tensor:
        """Read each decoder's prompt once, and return the next logits of every row."""
        prompts = np.array(sequences[:: self._copies].numpy(), np.int64)
        return self._rows.prefill(prompts).repeat_interleave(self._copies, dim=0)

    def expect_no_user_code(self, *, only_draws: bool) -> None:
        """Do nothing: this batch has no shortcut that needs the promise."""

    def decode_context(self) -> contextlib.AbstractContextManager[object]:
        """Return a context that does nothing."""
        return contextlib.nullcontext()

    def decode_step(self, sequences: Tensor, tokens: Array, parents: Array) -> Tensor:
        """Continue row ``parents[r]`` with ``tokens[r]``, and return the new rows' logits."""
        model_parents = parents // self._copies
        self._copies = 1
        return self._rows.advance(tokens.tolist(), model_parents.tolist())


class PreparedBatch:
    """A `ModelBatch` on the inputs and the KV cache that transformers has prepared.

    Each prompt at first has `copies` rows. `unrepeated_inputs` holds the model's inputs before they
    were repeated for those. `log` is shown the model's outputs at each step.
    """

    def __init__(
        self, stepper: StockStepper, unrepeated_inputs: dict[str, Any], copies: int, log: StepLog
    ) -> None:
        self._stepper = stepper
        self._unrepeated_inputs = unrepeated_inputs
        self._copies = copies
        self._log = log
        self._has_decoded = False

    @functools.cached_property
    def _independence(self) -> RowIndependence:
        return support.row_independence_in_generate(self._stepper, self._unrepeated_inputs)

    @property
    def rows_may_leave(self) -> bool:
        """Whether the model and the call are known to allow it."""
        return self._independence >= RowIndependence.FULL

    def prefill(self, sequences: Tensor) -> Tensor:
        """Read the prompts, each only once if it can, and return the next logits of every row."""
        self._row_count = len(sequences)
        if self._copies > 1 and self._independence >= RowIndependence.REPEAT:
            return self._prefill_each_prompt_once(sequences)
        self._cache_rows = CacheRows(len(sequences))
        outputs = self._stepper.prefill(sequences)
        return self._finish_step(outputs, last_logits(outputs))

    def _prefill_each_prompt_once(self, sequences: Tensor) -> Tensor:
        """Run the first copy of each prompt, and give its KV cache and logits to the others."""
        stepper = self._stepper
        names = self._unrepeated_inputs.keys() & stepper.inputs.keys()
        repeated_inputs = {name: stepper.inputs[name] for name in names}
        stepper.inputs |= {name: self._unrepeated_inputs[name] for name in names}
        outputs = stepper.prefill(sequences[:: self._copies])
        stepper.inputs |= repeated_inputs

        prompt_of_row = [row // self._copies for row in range(len(sequences))]
        logits = self._finish_step(outputs, outputs.logits[prompt_of_row, -1])
        self._cache_rows = CacheRows(len(sequences) // self._copies)
        self._cache_rows.gather(stepper.cache, prompt_of_row, grows=False)
        return logits

    def expect_no_user_code(self, *, only_draws: bool) -> None:
        """Do nothing: this batch has no shortcut that needs the promise."""

    def decode_context(self) -> contextlib.AbstractContextManager[object]:
        """Return the context in which transformers decodes."""
        return self._stepper.decode_context()

    def decode_step(self, sequences: Tensor, tokens: Array, parents: Array) -> Tensor:
        """Continue row ``parents[r]`` with the last token of ``sequences[r]``."""
        if not self._has_decoded and self._independence >= RowIndependence.WITHIN_CONTEXT:
            let_grow(self._stepper.cache)
        self._has_decoded = True
        self._follow_parents(sequences, parents)
        outputs = self._stepper.decode_step(sequences)
        return self._finish_step(outputs, last_logits(outputs))

    def _follow_parents(self, sequences: Tensor, parents: Array) -> None:
        """Make row r of the KV cache and of the inputs what row ``parents[r]`` was."""
        stepper = self._stepper
        rows = parents.tolist()
        old_count = self._row_count
        self._row_count = len(rows)
        if self._independence is RowIndependence.NONE and rows != list(range(old_count)):
            stepper.reorder_cache(like(sequences, parents))  # only the model knows how
            return
        prompts_have_moved = self._cache_rows.gather(stepper.cache, rows)
        if prompts_have_moved:  # the rows of one prompt have equal inputs
            for name in support.ROW_INPUTS & stepper.inputs.keys():
                stepper.inputs[name] = gather_rows(stepper.inputs[name], rows, old_count)

    def _finish_step(self, outputs: object, logits: Tensor) -> Tensor:
        self._stepper.update_inputs(outputs)
        self._log.add_step(outputs, logits)
        return logits
