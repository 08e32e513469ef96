"""A model seen through a subclass, so that a call can override methods without changing it."""

from __future__ import annotations

import functools
from typing import Any


def twin(model: Any, bases: tuple[type, ...], state: Any) -> Any:
    """Return an object of these bases that shares the model's attributes.

    It alone has `state`, as ``_pydecode``, so calls in several threads don't meet.
    """
    original: type = type(model)
    view: Any = object.__new__(_subclass(original, bases))
    object.__setattr__(view, "__dict__", vars(model))
    object.__setattr__(view, "_pydecode", state)
    return view


@functools.cache
def _subclass(original: type, bases: tuple[type, ...]) -> type:
    # transformers looks some things up by a class's name and module.
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    return type(original.__name__, bases, {"__slots__": ("_pydecode",), **names})
