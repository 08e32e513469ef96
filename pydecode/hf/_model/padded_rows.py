"""Rows on transformers' own cache: one batch of them, and several batches side by side."""

import collections
import copy
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from pydecode.hf._model.architecture import Architecture
from pydecode.hf._model.batching import TESTED_TYPE, Batching
from pydecode.hf._model.cache import CacheRows, gather_rows, let_grow, move_rows

TokenRows = list[list[int]]


class PaddedRows:
    """Rows that share transformers' cache and each call. Shorter ones are padded on the left.

    `encoder_inputs` tell each step of an encoder's pass, and `prompts` then start the decoder.
    """

    # The names of its attributes are in pickles, and older ones lack these.
    _batching = TESTED_TYPE
    # Where rows cannot move in the cache: each row's place there, and the number of places.
    _places: list[int] | None = None
    _place_count = 0

    def __init__(
        self,
        architecture: Architecture,
        prompts: TokenRows,
        encoder_inputs: dict[str, Any],
        batching: Batching = TESTED_TYPE,
    ) -> None:
        self._architecture = architecture
        self._batching = batching
        self._encoder_inputs = encoder_inputs
        # Under an activated LoRA, how many of each row's last tokens it acts on, if on any.
        self._alora_offsets: list[int | None] = []
        if invocation := architecture.invocation:
            self._alora_offsets = [_length_from_last(invocation, prompt) for prompt in prompts]
        self._ids, self._mask = architecture.pad(prompts, left=True)
        self._cache_rows = CacheRows(len(prompts))
        self.cache: Any = None

    @property
    def width(self) -> int:
        """The number of columns, padding included."""
        return self._ids.shape[1]

    def lengths(self) -> list[int]:
        """Return the number of tokens in each row."""
        return self._mask.sum(dim=1).tolist()

    def advance(self, tokens: list[int], parents: list[int]) -> Tensor:
        """Continue row ``parents[r]`` with ``tokens[r]``, and return the new rows' logits."""
        self.append(tokens, parents)
        return self.next_logits()

    def append(self, tokens: list[int], parents: list[int]) -> None:
        """Continue row ``parents[r]`` with ``tokens[r]``, without running the model yet."""
        if self._batching.has_plain_cache:
            let_grow(self.cache)
            prompts_changed = self._cache_rows.gather(self.cache, parents)
            self._select(parents, with_encoder_inputs=prompts_changed)
        elif parents != list(range(len(self._ids))):
            self._follow_in_any_cache(parents)
            self._select(parents)
        self._alora_offsets = [
            None if offset is None else offset + 1 for offset in self._alora_offsets
        ]
        column = self._architecture.tensor(tokens)[:, None]
        self._ids = torch.cat([self._ids, column], dim=1)
        self._mask = torch.cat([self._mask, torch.ones_like(column)], dim=1)

        # Past LongRoPE's switch, the cached keys have been rotated with the wrong frequencies.
        # Past the context, the row that needed this much padding has left, and some models size
        # their attention mask by the context.
        if self.width - 1 in (self._architecture.rope_switch, self._architecture.context_length):
            self._drop_cache()

    def _follow_in_any_cache(self, parents: list[int]) -> None:
        """Give row r the state of row ``parents[r]``, in the way that the cache allows."""
        if self.cache is None:
            return
        if self._batching.moves_rows:
            self.cache = move_rows(self.cache, parents, len(self._ids))
        elif len(set(parents)) < len(parents):  # a fork
            self.cache = self._places = None
        elif self._places is None:
            self._places, self._place_count = list(parents), len(self._ids)
        else:
            self._places = [self._places[parent] for parent in parents]

    def _select(self, rows: list[int], *, with_encoder_inputs: bool = True) -> None:
        """Keep these rows of all but the cache."""
        if with_encoder_inputs:
            self._encoder_inputs = gather_rows(self._encoder_inputs, rows, len(self._ids))
        if self._alora_offsets:
            self._alora_offsets = [self._alora_offsets[row] for row in rows]
        self._ids = self._ids[rows]
        self._mask = self._mask[rows]

    def _drop_cache(self) -> None:
        """Have the rows read again from their start, without the columns that none uses."""
        width = max(self.lengths())
        self._ids = self._ids[:, -width:]
        self._mask = self._mask[:, -width:]
        self.cache = self._places = None

    def part(self, rows: list[int]) -> "PaddedRows":
        """Return some of the rows as a batch of their own, which has yet to read them."""
        part = copy.copy(self)
        part._select(rows)
        part._drop_cache()
        return part

    def fork(self) -> "PaddedRows":
        """Return the same rows with a copy of the cache."""
        fork = copy.copy(self)
        fork.cache = copy.deepcopy(self.cache)
        return fork

    def next_logits(self) -> Tensor:
        """Read the tokens that the cache lacks, and return each row's next logits."""
        if self._places is None:
            return self._call_model()
        # A place whose row has left gets the first row's inputs, and its logits are passed over.
        row_at = [0] * self._place_count
        for row, place in enumerate(self._places):
            row_at[place] = row
        all_places = copy.copy(self)
        all_places._select(row_at)
        logits = all_places._call_model()[self._places]
        self.cache = all_places.cache
        return logits

    def _call_model(self) -> Tensor:
        architecture, batching = self._architecture, self._batching
        inputs = self._inputs(first_new=0 if self.cache is None else self.width - 1)
        if self.cache is None and batching.prepares_cache:
            self.cache = architecture.prepared_cache(self._ids)
        logits, self.cache = architecture.forward(
            self.cache, use_cache=batching.uses_cache, **inputs
        )
        return logits

    def _inputs(self, first_new: int) -> dict[str, Any]:
        """Return the model's inputs for the columns from `first_new` on."""
        architecture, batching = self._architecture, self._batching
        ids_name = "decoder_input_ids" if architecture.is_encoder_decoder else "input_ids"
        inputs = {ids_name: self._ids[:, first_new:].contiguous(), **self._encoder_inputs}
        if self._alora_offsets:  # PEFT would look for the invocation in the newest token alone
            inputs["alora_offsets"] = self._alora_offsets
        # A plain cache knows its own length.
        if "cache_position" in architecture.parameters and not batching.has_plain_cache:
            inputs["cache_position"] = architecture.cache_positions(first_new, self.width)
        # Rows that are never padded get no mask, since models disagree on its width. A decoder's
        # rows are all equally long.
        if batching.pads and not architecture.is_encoder_decoder:
            if batching.masks_steps or first_new == 0:
                inputs["attention_mask"] = self._mask
            if "position_ids" in architecture.parameters:
                inputs["position_ids"] = positions_of(self._mask)[:, first_new:]
        return inputs


def positions_of(mask: Tensor) -> Tensor:
    """Return the position of each token, in rows that are padded on the left."""
    return (mask.cumsum(dim=1) - 1).clamp(min=0)


def run_encoder(architecture: Architecture, prompts: TokenRows) -> dict[str, Any]:
    """Return the inputs that give an encoder's pass to each step of the decoder, if any."""
    if not architecture.is_encoder_decoder:
        return {}
    ids, mask = architecture.pad(prompts, left=False)
    encoder = architecture.model.get_encoder()
    outputs = encoder(input_ids=ids, attention_mask=mask, return_dict=True)
    return {"encoder_outputs": outputs, "attention_mask": mask}


def _length_from_last(invocation: list[int], ids: list[int]) -> int | None:
    """Count the ids from the start of the last `invocation` on. Return None if there is none."""
    for start in reversed(range(len(ids))):
        if ids[start : start + len(invocation)] == invocation:
            return len(ids) - start
    return None


# A batch, and the caller's number for each of its rows.
_Group = tuple[PaddedRows, list[int]]


class GroupedRows:
    """Rows in as few batches as `batching` allows: one, one for each length, or one for each row.

    If the model has an encoder, that reads the prompts, and `decoder_prompts` start the decoder.
    """

    def __init__(
        self,
        architecture: Architecture,
        prompts: TokenRows,
        decoder_prompts: TokenRows | None,
        batching: Batching,
    ) -> None:
        self._batching = batching
        self._groups: list[_Group] = []
        starts = decoder_prompts or prompts
        for rows in _alike(self._kind(row, len(prompt)) for row, prompt in enumerate(prompts)):
            encoder_inputs = run_encoder(architecture, [prompts[row] for row in rows])
            ids = [starts[row] for row in rows]
            self._groups.append((PaddedRows(architecture, ids, encoder_inputs, batching), rows))

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_groups" not in state:  # an older pickle, with a batch for each row
            batching = Batching(shares_calls=False, uses_cache=state["_use_cache"])
            groups = [(batch, [row]) for row, batch in enumerate(state["_rows"])]
            for batch, _ in groups:
                batch._batching = batching
            state = {"_batching": batching, "_groups": groups}
        vars(self).update(state)

    @property
    def is_one_cached_batch(self) -> bool:
        """Whether the rows run as they would under transformers."""
        return len(self._groups) == 1 and self._batching.uses_cache

    def _kind(self, row: int, length: int) -> Hashable:
        """Return what the prompts of one batch have in common."""
        if not self._batching.shares_calls:
            return row
        return None if self._batching.may_pad_to(length) else length

    def advance(self, tokens: list[int], parents: list[int]) -> Tensor:
        """Continue row ``parents[r]`` with ``tokens[r]``, and return the new rows' logits."""
        children_of = collections.defaultdict(list)
        for row, parent in enumerate(parents):
            children_of[parent].append(row)
        groups: list[_Group] = []
        for batch, old_rows in self._groups:
            rows = [row for parent in old_rows for row in children_of[parent]]
            if not rows:
                continue
            if not self._batching.shares_calls:
                while len(rows) > 1:  # the last child takes its parent's cache over
                    row, fork = rows.pop(), batch.fork()
                    fork.append([tokens[row]], parents=[0])
                    groups.append((fork, [row]))
            place_of = {parent: place for place, parent in enumerate(old_rows)}
            was_padded = self._batching.may_pad_to(batch.width)
            may_stay_padded = self._batching.may_pad_to(batch.width + 1)
            batch.append([tokens[row] for row in rows], [place_of[parents[row]] for row in rows])
            if was_padded and not may_stay_padded:
                groups += _without_padding(batch, rows)
            else:
                groups.append((batch, rows))
        self._groups = groups
        return self.next_logits()

    def next_logits(self) -> Tensor:
        """Read the tokens that the caches lack, and return each row's next logits."""
        parts = [batch.next_logits() for batch, _ in self._groups]
        logits = parts[0] if len(parts) == 1 else torch.cat(parts)
        order = [row for _, rows in self._groups for row in rows]
        if order == sorted(order):
            return logits
        return logits[torch.tensor(order, device=logits.device).argsort()]


def _without_padding(batch: PaddedRows, rows: list[int]) -> list[_Group]:
    """Split a batch into one for each length."""
    lengths = batch.lengths()
    if min(lengths) == batch.width:
        return [(batch, rows)]
    return [(batch.part(places), [rows[place] for place in places]) for places in _alike(lengths)]


def _alike(kinds: Iterable[Hashable]) -> list[list[int]]:
    """Return the places at which each kind occurs."""
    places = collections.defaultdict(list)
    for place, kind in enumerate(kinds):
        places[kind].append(place)
    return list(places.values())
