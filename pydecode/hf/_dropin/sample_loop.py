"""Greedy search and sampling, on transformers' full batch. A row that has ended gets padding."""

import numpy as np
import torch
from torch import Tensor
from transformers.utils.generic import ModelOutput

from pydecode._engine.outcomes import Progress
from pydecode._engine.request import Request
from pydecode._engine.runner import SequenceGroup
from pydecode._engine.samples import Sample, Samples
from pydecode._inputs.arrays import Array, like
from pydecode._inputs.logits import Logits
from pydecode._rows import core
from pydecode._rows.user_stages import with_row
from pydecode.hf._dropin.chain import as_greedy
from pydecode.hf._dropin.loop import Continuations, DecodingLoop
from pydecode.hf._dropin.prepared_call import PreparedCall
from pydecode.hf._internals import special_ids


class SampleLoop(DecodingLoop):
    """Stands in for transformers' loop of one beam."""

    def __init__(self, prepared: PreparedCall) -> None:
        super().__init__(prepared)
        pad_id, _ = special_ids(prepared.config)
        if pad_id is None and prepared.pads_ended_rows:
            raise ValueError("rows may end at different lengths, so pad_token_id must be set.")
        self._pad_id = 0 if pad_id is None else int(pad_id)
        self._has_met_criterion = np.zeros(len(self._all_rows), bool)

    def _start_search(self, requests: list[Request]) -> None:
        if not self._prepared.call.do_sample:
            requests = as_greedy(requests)
        samples = []
        for request in requests:
            group = SequenceGroup(request, request.samples)
            samples += [Sample(group, number) for number in request.samples]
        self._search = Samples(samples)

    def _grammar_mask(self, logits_shape: tuple[int, ...]) -> Array | None:
        return self._search.mask(logits_shape)

    def _reported_scores(self, logits: Tensor) -> Tensor:
        in_core = self._chain.in_core
        if not self._prepared.call.do_sample:
            return self._masked(in_core(self._sequences, logits))

        # The search's own rows hold the state of stages such as mirostat.
        live_rows = self._live_rows
        mask = self._search.mask((len(live_rows), logits.shape[-1]))
        scores = logits.to(torch.float32, copy=True)
        live_scores = core.run(self._search.rows.write, logits[live_rows], mask, False)
        scores[live_rows] = like(logits, live_scores)
        # The search no longer follows a row that has ended, but transformers scores its padding.
        ended_rows = np.setdiff1d(self._all_rows, live_rows)
        if ended_rows.size and not any(map(_has_stage_that_reads_its_row, in_core.requests)):
            scores[ended_rows] = in_core.apply(self._sequences, logits[ended_rows], ended_rows)
        return scores

    def _step_search(self, live_logits: Tensor, model_logits: Tensor) -> Continuations:
        tokens = self._draw(live_logits)
        self._sequences = self._extended(tokens, slice(None))
        if self._prepared.streamer is not None:
            self._prepared.streamer.put(torch.tensor(tokens, device="cpu"))
        if self._prepared.other_criteria:
            self._apply_other_criteria()
        return Continuations(tokens, parents=self._all_rows)

    def _draw(self, live_logits: Tensor) -> Array:
        """Return a token or padding for each row, and let go of those that end with theirs."""
        rows = self._live_rows
        _, going_on = self._search.choose(Logits(live_logits), names=rows.tolist())
        drawn = [event.token for _, event in self._search.events]
        if len(drawn) < len(rows):  # a row has failed, and that ends the whole call
            outcomes, _ = self._search.take_ended()
            Progress(ended=outcomes).raise_any_error()
        self._live_rows = rows[going_on]
        tokens = np.full(len(self._all_rows), self._pad_id)
        tokens[rows] = drawn
        return tokens

    def _apply_other_criteria(self) -> None:
        self._has_met_criterion |= self._prepared.ended_by_other_criteria(self._sequences)
        going_on = np.flatnonzero(~self._has_met_criterion[self._live_rows])
        # Without padding, all rows go on until the last one ends.
        if self._prepared.pads_ended_rows or not len(going_on):
            self._search.keep(going_on.tolist())
            self._live_rows = self._live_rows[going_on]

    def _output(self) -> Tensor | ModelOutput:
        if self._prepared.streamer is not None:
            self._prepared.streamer.end()
        return self._prepared.log.output(self._sequences, self._prepared.stepper.cache)


def _has_stage_that_reads_its_row(request: Request) -> bool:
    """Say whether one of the user's stages takes a `Row`, in which it may keep state."""
    return any(callable(stage) and with_row(stage) for stage in request.config.order or ())
