"""Recognising a module by its code. transformers gives each family a copy of what they share."""

import functools
import importlib
import inspect
import operator
from typing import Any, NamedTuple

from pydecode.hf._model.twin_obstacles import is_stock_code

_instructions = operator.attrgetter("co_code", "co_names", "co_consts", "co_argcount")


class StockClass(NamedTuple):
    """One family's copy of a class."""

    folder: str  # in transformers.models
    name: str

    def has_code_of(self, module_class: type, methods: tuple[str, ...] = ("forward",)) -> bool:
        """Say whether these methods of a class are unpatched copies of this one's."""
        reference = _imported(self)
        for method in methods:
            function = getattr(module_class, method)
            original: Any = getattr(reference, method, None)
            if not is_stock_code(function) or not is_stock_code(original):
                return False
            code, original = inspect.unwrap(function).__code__, inspect.unwrap(original)
            # With another family's method put in its place, the reference would prove nothing.
            if original.__qualname__ != f"{self.name}.{method}":
                return False
            if _instructions(code) != _instructions(original.__code__):
                return False
        return True


@functools.cache
def _imported(stock_class: StockClass) -> type | None:
    """Return the class, or None if this release of transformers lacks it."""
    folder = stock_class.folder
    try:
        file = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    except ImportError:
        return None
    return getattr(file, stock_class.name, None)
