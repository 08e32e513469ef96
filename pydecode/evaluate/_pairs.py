"""The forms in which `score` takes prompts and continuations, brought to a list of pairs."""

from collections.abc import Iterable, Mapping
from numbers import Integral, Number
from typing import Any

from pydecode._inputs.per_row import token_rows
from pydecode._inputs.scalars import plain, show
from pydecode.hf._text.joining import Ids, Pairs
from pydecode.hf._text.prompts import as_batch


def matched(prompts: Any, continuations: Any) -> tuple[Pairs, list[int | range]]:
    """Return the pairs, and for each result the place of its pair, or those of its choices."""
    batch = as_batch(prompts)
    batch = [batch] if _are_ids(batch) else batch
    if any(_are_ids(_listed(one)) for one in batch):
        batch = [_ids_if_any(f"prompt {index}", one) for index, one in enumerate(batch)]
    for index, prompt in enumerate(batch):
        if isinstance(prompt, Number):
            raise TypeError(f"prompt {index} is a number. Give each prompt's ids as one list.")
    items = _listed(continuations)
    if not isinstance(items, list | str):
        raise TypeError(
            f"continuations must be text or a list of texts, got {show(continuations)}."
        )
    if isinstance(items, str) or _are_ids(items):
        items = [items] * len(batch)
    if len(batch) == 1:
        batch *= len(items)
    if len(batch) != len(items):
        raise ValueError(
            f"there are {len(batch)} prompts and {len(items)} continuations. Give one "
            "continuation for each prompt, or a single prompt."
        )
    items = list(map(_listed, items))
    # An empty list is a list of choices if another item is one, and otherwise of ids.
    choices = any(isinstance(item, list) and item and not _are_ids(item) for item in items)
    pairs: list[tuple[Any, str | Ids]] = []
    places: list[int | range] = []
    for index, (prompt, item) in enumerate(zip(batch, items, strict=True)):
        several = choices and isinstance(item, list) and not _are_ids(item)
        places.append(range(len(pairs), len(pairs) + len(item)) if several else len(pairs))
        pairs += [(prompt, _continuation(index, one)) for one in (item if several else [item])]
    return pairs, places


def _listed(value: Any) -> Any:
    value = plain(value)
    is_many = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    return list(value) if is_many else value


def _are_ids(items: Any) -> bool:
    return isinstance(items, list) and bool(items) and isinstance(plain(items[0]), Integral)


def _ids_if_any(name: str, value: Any) -> Any:
    if (items := _listed(value)) != [] and not _are_ids(items):
        return value
    ids = token_rows(name, [items])[0].tolist()
    start = items.index(ids[0]) if ids else 0
    if items[start : start + len(ids)] != ids:
        raise ValueError(f"{name} has a negative id between its tokens. Pad only at the ends.")
    return Ids(ids)


def _continuation(index: int, value: Any) -> str | Ids:
    if not isinstance(read := _ids_if_any(f"continuation {index}", _listed(value)), str | Ids):
        raise TypeError(f"continuation {index} must be text or token ids, got {show(value)}.")
    return read
