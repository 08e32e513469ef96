"""A transformers model behind the `start` and `advance` protocol of the decoding loop."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from pydecode._engine.request import refuse_empty
from pydecode._engine.runner import Runner
from pydecode._inputs.array_like import ArrayLike
from pydecode._inputs.runner_options import read_cache_mib, read_runner
from pydecode._models import BuiltInModel, CacheNeed, steps_of
from pydecode.hf._model.architecture import Architecture
from pydecode.hf._model.padded_rows import TokenRows
from pydecode.hf._model.route import Route, RunnerChoice
from pydecode.hf._model.row_batches import FusedRows, PackedRows, RowBatch, start_rows


class Model(BuiltInModel):
    """Step a causal or encoder-decoder transformers model, with a KV cache.

    Each row gets the logits that it would get alone, up to rounding. `which_runner` says how
    the model is run.

    An instance holds the rows of one `start`, and is cheap. Each call of `pydecode.generate` or
    `pydecode.stream` has rows of its own.

    Parameters
    ----------
    model : transformers.PreTrainedModel
        A model with a language-modelling head. It runs as it is: on its device, in its dtype,
        and with dropout if it is in training mode.
    runner : {"auto", "packed", "kernels", "torch", "plain"}, optional
        "packed" refuses a model that cannot be packed, "kernels" insists on pydecode's kernels,
        "torch" leaves all arithmetic to torch, and "plain" calls the model as it is. By default
        ``PYDECODE_RUNNER``, or else "auto".
    cache_mib : float, optional
        The memory for the packed runner's cache. Rows wait while it is full. By default
        a quarter of the machine's, or 70% of what is free on a GPU.

    Attributes
    ----------
    context_length : int or None
        The most tokens that the model can read, if it has a limit.
    vocab_size : int or None
        The number of token ids that it can read.

    Examples
    --------
    >>> import pydecode
    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> gpt2 = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8)).eval()
    >>> model = pydecode.hf.Model(gpt2)
    >>> model.start([[464, 3797], [40]]).shape
    torch.Size([2, 50257])
    >>> model.advance([11, 12, 13], parents=[1, 1, 0]).shape
    torch.Size([3, 50257])
    >>> len(pydecode.generate(model, [[464, 3797]], max_new_tokens=5)[0][0].tokens)
    5
    """

    # The names of its attributes are in pickles, and in the hash that runs store of a subclass.
    # The live rows. A copy of packed rows has only their tokens, and reads those again.
    _batch: RowBatch | TokenRows | None = None
    _pads_rows = True

    def __init__(
        self, model: object, *, runner: str | None = None, cache_mib: float | None = None
    ) -> None:
        self._architecture = Architecture(model)
        self._runner = None if runner is None else read_runner(runner)
        self._cache_mib = read_cache_mib(cache_mib)
        self.context_length = self._architecture.context_length
        self.vocab_size = self._architecture.vocab_size
        self._lengths: list[int] = []  # of the live rows

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self._batch, PackedRows):
            return vars(self) | {"_batch": self._batch.sequences()}
        if isinstance(self._batch, FusedRows):
            return vars(self) | {"_batch": self._batch.as_padded()}
        return vars(self)

    def _route(self) -> Route:
        """Choose how to run the model as it is now."""
        return Route(self._architecture, self._runner, self._cache_mib)

    def _cache_needs(self) -> list[CacheNeed]:
        route = self._route()
        return [route.cache_need()] if route.is_packed else []

    def _for_one_call(self) -> "Model":
        if steps_of(self) != _OWN_STEPS:  # the user's steps may keep state in this very object
            return self
        without_rows = object.__new__(type(self))
        vars(without_rows).update(vars(self), _batch=None)
        return without_rows

    def _open_runner(self, budget: int | None) -> Runner[Any] | None:
        if steps_of(self) != _OWN_STEPS:
            return None
        route = self._route()
        route.warn_if_slower()  # now, since an error in a step would count against its prompts
        if not route.is_packed:
            return None
        return route.packed_runner(route.budget if budget is None else budget)

    def decoder_prompts(self, prompts: Iterable[object]) -> list[list[int]] | None:
        """Return the ids that the decoder starts from for each prompt; None for a causal model."""
        if not self._architecture.is_encoder_decoder:
            return None
        return [[self._architecture.decoder_start()] for _ in prompts]

    def start(
        self, prompts: Iterable[ArrayLike], *, decoder_start_token_id: int | ArrayLike | None = None
    ) -> torch.Tensor:
        """Read the prompts, and forget any earlier rows.

        Parameters
        ----------
        prompts : sequence of sequences of int
            Token ids, of any lengths. Negative ids are padding. An encoder-decoder model's
            encoder reads them.
        decoder_start_token_id : int, or one per prompt, optional
            What its decoder starts from, in place of the model's own.

        Returns
        -------
        torch.Tensor
            The logits of each prompt's next token, ``[prompts, vocab]``.
        """
        rows = [self._checked_prompt(index, prompt) for index, prompt in enumerate(prompts)]
        start_ids = self._architecture.read_starts(decoder_start_token_id, len(rows))
        if start_ids is None:
            decoder_prompts = self.decoder_prompts(rows)
        else:
            decoder_prompts = start_ids[:, None].tolist()
        self._batch = None
        self._times_started += 1
        if not rows:
            return self._no_logits()
        with torch.no_grad():
            self._batch, logits = start_rows(self._route(), rows, decoder_prompts)
        self._lengths = [len(row) for row in decoder_prompts or rows]
        return logits

    def advance(self, tokens: ArrayLike, parents: ArrayLike | None = None) -> torch.Tensor:
        """Add one token to each row.

        Parameters
        ----------
        tokens : sequence of int
            The new token of each row.
        parents : sequence of int, optional
            Row r continues row ``parents[r]`` of the step before, so rows can be reordered,
            dropped and forked. By default each row continues itself.

        Returns
        -------
        torch.Tensor
            The logits of each row's next token, ``[len(tokens), vocab]``.
        """
        batch = self._batch
        if batch is None:
            raise ValueError("there are no rows to advance: call start(prompts) first.")
        token_ids, parent_rows = self._checked_step(tokens, parents)
        lengths = [self._lengths[parent] + 1 for parent in parent_rows]
        for row, length in enumerate(lengths):
            self._check_fits(f"row {row}", length)
        if isinstance(batch, list):  # this is a copy, with no KV cache yet
            pairs = zip(parent_rows, token_ids, strict=True)
            return self.start([*batch[parent], token] for parent, token in pairs)

        # A model that fails part-way leaves its cache half written, so that ends the generation.
        self._batch = None
        if not token_ids:
            return self._no_logits()
        with torch.no_grad():
            logits = batch.advance(token_ids, parent_rows)
        self._batch = batch
        self._lengths = lengths
        return logits

    def _no_logits(self) -> torch.Tensor:
        return torch.empty((0, self.vocab_size or 0), device=self._architecture.device)

    def _checked_step(self, tokens: object, parents: object) -> tuple[list[int], list[int]]:
        """Return the arguments of `advance` as lists, if they fit the model and its live rows."""
        row_count = len(self._lengths)
        token_ids = _integers("tokens", tokens)
        parent_rows = list(range(row_count)) if parents is None else _integers("parents", parents)
        if len(token_ids) != len(parent_rows):
            raise ValueError(
                f"tokens must hold one id for each of {len(parent_rows)} rows, "
                f"got {len(token_ids)}."
            )
        _check_range("tokens", token_ids, self._architecture.target_vocab_size)
        _check_range("parents", parent_rows, row_count)
        return token_ids, parent_rows

    def _checked_prompt(self, index: int, prompt: object) -> list[int]:
        name = f"prompt {index}"
        ids = [token for token in _integers(name, prompt) if token >= 0]
        refuse_empty(name, ids)
        _check_range(name, ids, self.vocab_size)
        self._check_fits(name, len(ids))
        return ids

    def _check_fits(self, name: str, length: int) -> None:
        if self.context_length is not None and length > self.context_length:
            raise ValueError(
                f"{name} has {length} tokens, but the model reads at most {self.context_length}."
            )


# As they are defined here, which tells if a user has since patched the class.
_OWN_STEPS = Model.start, Model.advance


def _is_plain(model: object) -> bool:
    """Say whether this is a `Model` with no `start` or `advance` of its own."""
    return steps_of(model) == (Model.start, Model.advance)


def which_runner(model: object, runner: str | None = None) -> RunnerChoice:
    """Say how a model would be run now, and why.

    Parameters
    ----------
    model : transformers.PreTrainedModel
    runner : str, optional
        As for `Model`.

    Examples
    --------
    >>> import pydecode
    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> gpt2 = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8))
    >>> pydecode.hf.which_runner(gpt2)
    RunnerChoice(name='padded', kernels='torch', reason='it is in training mode, with dropout')
    >>> pydecode.hf.which_runner(gpt2.eval()).name
    'packed'
    """
    return Route(Architecture(model), runner).choice


def _integers(name: str, values: object) -> list[int]:
    array = np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(
            f"{name} must be a flat sequence of integers, got {array.dtype} of shape {array.shape}."
        )
    return list(array.tolist())


def _check_range(name: str, values: list[int], limit: int | None) -> None:
    for value in (min(values, default=0), max(values, default=0)):
        if value < 0 or (limit is not None and value >= limit):
            allowed = "0 or more" if limit is None else f"between 0 and {limit - 1}"
            raise ValueError(f"{name} must hold values {allowed}, got {value}.")
