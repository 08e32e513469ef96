"""Leaving out the tokens that need no logits, from the layers that share earlier ones' keys.

Such layers come last, as in Gemma 4, and leave nothing for later tokens. transformers skips them
for all but the last tokens of a row. A packed row wants tokens from anywhere in it.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module

from pydecode.hf._internals import NARROWING_METHOD
from pydecode.hf._model.twin_obstacles import is_stock_code


def install_narrowing(twin: Module, narrow: Callable[[], Tensor | None]) -> None:
    """Have a twin call `narrow` before those layers, which gives the places that go on, or None."""

    def narrowed_inputs(*inputs: Any, **_: object) -> tuple[Any, ...]:
        places = narrow()
        return inputs[:-1] if places is None else _at_places(inputs[:-1], places)

    for module in twin.modules():
        if NARROWING_METHOD not in vars(module) and is_stock_code(
            getattr(type(module), NARROWING_METHOD, None)
        ):
            vars(module)[NARROWING_METHOD] = narrowed_inputs


def _at_places(value: Any, places: Tensor) -> Any:
    """Keep some tokens of each ``[1, tokens, ...]`` tensor in a value."""
    if isinstance(value, Tensor):
        return value.index_select(1, places)
    if type(value) is dict:
        return {name: _at_places(item, places) for name, item in value.items()}
    if type(value) is tuple:
        return tuple(_at_places(item, places) for item in value)
    return value
