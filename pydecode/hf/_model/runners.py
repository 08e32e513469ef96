"""The ways to step a model: padded in one batch, row by row, or as transformers prepared it."""

import collections
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers.cache_utils import Cache

from pydecode._inputs.arrays import Array, like
from pydecode.hf._internals import Feed
from pydecode.hf._model import support
from pydecode.hf._model.architecture import Architecture, last_logits

_PROBE_LENGTH = 8


def start(architecture: Architecture, prompts: list[list[int]]) -> tuple[Any, torch.Tensor]:
    """Run prompts by the fastest route that is known to be right. Return it, and their logits."""
    if support.can_pad(architecture.inner):
        batch = Batch(architecture, prompts)
        logits = batch.run()
        if support.cache_is_covered(batch.cache):
            return batch, logits
    rows = SeparateRows(architecture, prompts)
    return rows, rows.run()


class Batch:
    """Rows that share a cache and each call of the model, or one `alone`. An encoder runs once."""

    def __init__(
        self, architecture: Architecture, prompts: list[list[int]], *, alone: bool = False
    ) -> None:
        self._architecture, self._alone = architecture, alone
        self._source: dict[str, Any] = {}
        if architecture.is_encoder_decoder:
            ids, mask = architecture.pad(prompts, left=False)
            encoder = architecture.inner.get_encoder()
            encoded = encoder(input_ids=ids, attention_mask=mask, return_dict=True)
            self._source = {"encoder_outputs": encoded, "attention_mask": mask}
            prompts = [[architecture.decoder_start()]] * len(prompts)
        self.ids, self._mask = architecture.pad(prompts, left=True)
        self._rows = CacheRows(len(prompts))
        self.cache: Any = None

    def extend(self, tokens: list[int], parents: list[int]) -> None:
        """Continue row ``parents[r]`` with ``tokens[r]``."""
        if self._rows.gather(self.cache, parents):
            self._source = gathered(self._source, parents, len(self.ids))
        column = self._architecture.tensor(tokens)[:, None]
        self.ids = torch.cat([self.ids[parents], column], dim=1)
        self._mask = torch.cat([self._mask[parents], torch.ones_like(column)], dim=1)
        limits = self._architecture.context_length, self._architecture.rope_switch
        if self.ids.shape[1] - 1 in limits:
            # Either the keys were rotated with the frequencies for short rows, or the row that
            # needed this much padding has left, and some models size their attention mask by the
            # context. So start again, without the columns that no row uses.
            width = int(self._mask.sum(dim=1).max())
            self.ids, self._mask, self.cache = self.ids[:, -width:], self._mask[:, -width:], None

    def run(self, *, use_cache: bool = True) -> torch.Tensor:
        """Read what the cache lacks, and return each row's next logits."""
        parameters, width = self._architecture.parameters, self.ids.shape[1]
        first = 0 if self.cache is None else width - 1
        name = "decoder_input_ids" if self._source else "input_ids"
        inputs = {name: self.ids[:, first:].contiguous(), **self._source}
        # A row alone gets no mask: it has no padding, and models disagree on the mask's width.
        if self._alone and "cache_position" in parameters:
            inputs["cache_position"] = torch.arange(first, width, device=self.ids.device)
        elif not (self._alone or self._source):
            inputs["attention_mask"] = self._mask
            if "position_ids" in parameters:
                inputs["position_ids"] = (self._mask.cumsum(dim=1)[:, first:] - 1).clamp(min=0)
        logits, self.cache = self._architecture.forward(self.cache, use_cache=use_cache, **inputs)
        return logits


class SeparateRows:
    """For a model that no test covers: each row has its own cache, and a fork gets a deep copy.

    If a short probe shows that the cache does not hold all of the model's state, the model
    reads each whole row again at every step.
    """

    def __init__(self, architecture: Architecture, prompts: list[list[int]]) -> None:
        self._rows = [Batch(architecture, [prompt], alone=True) for prompt in prompts]
        self._use_cache = _cache_works(architecture, self._rows[0])

    def extend(self, tokens: list[int], parents: list[int]) -> None:
        """Continue row ``parents[r]`` with ``tokens[r]``."""
        children_left = collections.Counter(parents)
        self._rows = [copy.copy(self._rows[parent]) for parent in parents]
        for row, token, parent in zip(self._rows, tokens, parents, strict=True):
            children_left[parent] -= 1
            row.cache = copy.deepcopy(row.cache) if children_left[parent] else row.cache
            row.extend([token], [0])

    def run(self) -> torch.Tensor:
        """Return each row's next logits."""
        return torch.cat([row.run(use_cache=self._use_cache) for row in self._rows])


def _cache_works(architecture: Architecture, template: Batch) -> bool:
    """Say whether a copied cache gives the uncached logits after another row has run."""

    def row(tokens: list[int], cache: Any = None) -> Batch:
        probe = copy.copy(template)
        probe.ids, probe.cache = architecture.tensor([tokens]), cache
        return probe

    if architecture.cache_name is None:
        return False
    vocab_size = architecture.vocab_size or _PROBE_LENGTH
    length = min(_PROBE_LENGTH, architecture.context_length or _PROBE_LENGTH)
    ids = [(vocab_size // 2 + place) % vocab_size for place in range(length)]
    try:
        (begun := row(ids[:-1])).run()
        if not isinstance(begun.cache, Cache):
            return False
        row(ids[::-1]).run()
        cached = row(ids, copy.deepcopy(begun.cache)).run()
    except Exception:  # its cache has a calling convention of its own; other faults recur below
        return False
    uncached = row(ids).run(use_cache=False)
    finite = uncached.isfinite()
    error = (cached - uncached)[finite].float().norm()
    rounding = torch.finfo(architecture.inner.dtype).eps ** 0.5
    return bool(error <= rounding * uncached[finite].float().norm())


class PreparedBatch:
    """Each prompt at first has `copies` rows. `given` holds the inputs before they were repeated.

    `watch` is called with the model's outputs and the next logits, at each step. The caller keeps
    `ids` at the rows' whole sequences, which its own callbacks may edit.
    """

    def __init__(
        self, feed: Feed, given: dict[str, Any], copies: int, watch: Callable[[Any, Any], None]
    ) -> None:
        self._feed, self._given, self._copies, self._watch = feed, given, copies, watch

    @functools.cached_property
    def freedom(self) -> support.Freedom:
        """What `advance` may do to the rows. With none, they only swap places."""
        return support.freedom_in_generate(self._feed, self._given)

    def start(self, ids: torch.Tensor) -> torch.Tensor:
        """Run the prompts, each only once if it can, and return the next logits of every row."""
        feed, self.ids, self._count = self._feed, ids, len(ids)
        copies = self._copies if self._copies > 1 and self.freedom else 1
        self._rows = CacheRows(len(ids) // copies)
        if copies == 1:
            return self._took(feed.read_prompts(ids))
        repeated = {name: feed.inputs[name] for name in self._given.keys() & feed.inputs.keys()}
        feed.inputs |= {name: self._given[name] for name in repeated}
        outputs = feed.read_prompts(ids[::copies])
        feed.inputs |= repeated
        parents = [row // copies for row in range(len(ids))]
        logits = self._took(outputs, parents)
        self._rows.gather(feed.cache, parents, grows=False)
        return logits

    def advance(self, tokens: Array, parents: Array) -> torch.Tensor:
        """Continue row ``parents[r]`` with the last of `ids`, and return the new rows' logits."""
        feed, rows, count, self._count = self._feed, parents.tolist(), self._count, len(parents)
        if rows != list(range(count)) and not self.freedom:
            feed.reorder(like(self.ids, parents))
        elif self._rows.gather(feed.cache, rows):
            names = support.ROW_INPUTS & feed.inputs.keys()
            feed.inputs |= {name: gathered(feed.inputs[name], rows, count) for name in names}
        return self._took(feed.read_newest(self.ids))

    def _took(self, outputs: Any, rows: list[int] | None = None) -> torch.Tensor:
        self._feed.move_on(outputs)
        logits = last_logits(outputs) if rows is None else outputs.logits[rows, -1]
        self._watch(outputs, logits)
        return logits


class CacheRows:
    """Which prompt each row of a cache continues, so that a gather moves little."""

    def __init__(self, prompts: int) -> None:
        self._prompt_of = list(range(prompts))
        self._steps = 0

    def gather(self, cache: Any, parents: Sequence[int], *, grows: bool = True) -> bool:
        """Make row r what row ``parents[r]`` was, and say whether some row's prompt changed.

        With `grows`, each row is about to get a token of its own.
        """
        own, self._steps = self._steps, self._steps + grows
        before, self._prompt_of = self._prompt_of, [self._prompt_of[row] for row in parents]
        if self._prompt_of != before:
            cache.reorder_cache(torch.tensor(parents))
        elif own and list(parents) != list(range(len(before))):
            # Beams swapped places. Their prompt, often most of the cache, need not move, and nor
            # need the cross-attention, which depends on nothing else.
            index = torch.tensor(parents)
            for layer in getattr(cache, "self_attention_cache", cache).layers:
                for states in (layer.keys, layer.values) if layer.get_seq_length() else ():
                    newest = states[..., -own:, :]
                    with torch.inference_mode():  # which an earlier step may have run in
                        newest.copy_(newest.index_select(0, index.to(states.device)))
        return self._prompt_of != before


def gathered(value: Any, parents: Sequence[int], count: int) -> Any:
    """Return these rows of a model's input. One with another `count` of rows serves them all."""
    if isinstance(value, dict):
        return type(value)(**{key: gathered(item, parents, count) for key, item in value.items()})
    if isinstance(value, tuple):
        return tuple(gathered(item, parents, count) for item in value)
    return value[parents] if isinstance(value, torch.Tensor) and len(value) == count else value
