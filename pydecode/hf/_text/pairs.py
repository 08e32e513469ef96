"""The forms in which `score` takes prompts and continuations, brought to a list of pairs."""

from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral, Number
from typing import Any, NamedTuple

from pydecode._inputs.per_row import token_rows
from pydecode._inputs.scalars import plain, show
from pydecode.hf._text.joining import Ids, TextPair
from pydecode.hf._text.prompts import as_batch


class MatchedPairs(NamedTuple):
    """The pairs to score, and the shape of the result."""

    pairs: list[TextPair]
    # For each item of the result, the place of its pair, or the places of its choices.
    places: list[int | range]


def consumed(argument: object) -> object:
    """Return an argument with lists in place of iterators, which may wait for the model."""
    if isinstance(argument, Iterator | list | tuple):
        return [list(item) if isinstance(item, Iterator) else item for item in argument]
    return argument


def match_pairs(prompts: Any, continuations: object) -> MatchedPairs:
    """Pair each prompt with its continuation, or with each of its choices."""
    prompt_list = as_batch_with_ids(prompts)
    items = _read_continuations(continuations, len(prompt_list))
    if len(prompt_list) == 1:
        prompt_list *= len(items)
    if len(prompt_list) != len(items):
        raise ValueError(
            f"there are {len(prompt_list)} prompts and {len(items)} continuations. Give one "
            "continuation for each prompt, or a single prompt."
        )
    # An empty list is a list of choices if another item is one, and otherwise of ids.
    has_choices = any(isinstance(item, list) and item and not _are_ids(item) for item in items)

    pairs: list[TextPair] = []
    places: list[int | range] = []
    for index, (prompt, item) in enumerate(zip(prompt_list, items, strict=True)):
        if has_choices and isinstance(item, list) and not _are_ids(item):
            places.append(range(len(pairs), len(pairs) + len(item)))
            pairs += [TextPair(prompt, _continuation(index, choice)) for choice in item]
        else:
            places.append(len(pairs))
            pairs.append(TextPair(prompt, _continuation(index, item)))
    return MatchedPairs(pairs, places)


def as_batch_with_ids(prompts: Any) -> list[object]:
    """Return a list of prompts, in which token ids have become `Ids`."""
    batch: list[object] = as_batch(prompts)
    if _are_ids(batch):  # of a single prompt
        batch = [batch]
    if any(_are_ids(_list_if_many(prompt)) for prompt in batch):
        batch = [_as_ids_if_ids(f"prompt {index}", prompt) for index, prompt in enumerate(batch)]
    for index, prompt in enumerate(batch):
        if isinstance(prompt, Number):
            raise TypeError(f"prompt {index} is a number. Give each prompt's ids as one list.")
    return batch


def _read_continuations(continuations: object, prompt_count: int) -> list[object]:
    """Return a list whose items are continuations, or lists of choices."""
    items = _list_if_many(continuations)
    if isinstance(items, str) or _are_ids(items):  # a single one, for all prompts
        return [items] * prompt_count
    if not isinstance(items, list):
        raise TypeError(
            f"continuations must be text or a list of texts, got {show(continuations)}."
        )
    return [_list_if_many(item) for item in items]


def _continuation(index: int, value: object) -> str | Ids:
    continuation = _as_ids_if_ids(f"continuation {index}", _list_if_many(value))
    if not isinstance(continuation, str | Ids):
        raise TypeError(f"continuation {index} must be text or token ids, got {show(value)}.")
    return continuation


def _list_if_many(value: object) -> object:
    """Return an array, a tuple or the like as a list, and anything else as a plain value."""
    value = plain(value)
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return list(value)
    return value


def _are_ids(items: object) -> bool:
    """Say whether this is a list that begins with an integer."""
    return isinstance(items, list) and bool(items) and isinstance(plain(items[0]), Integral)


def _as_ids_if_ids(name: str, value: object) -> object:
    """Return token ids, or an empty list, as `Ids` without padding. Other values pass."""
    items = _list_if_many(value)
    if not isinstance(items, list) or (items and not _are_ids(items)):
        return value
    ids = token_rows(name, [items])[0].tolist()
    start = items.index(ids[0]) if ids else 0
    if items[start : start + len(ids)] != ids:
        raise ValueError(f"{name} has a negative id between its tokens. Pad only at the ends.")
    return Ids(ids)
