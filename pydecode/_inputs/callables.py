"""Looking through the wrappers that Python puts around a function."""

import functools
import types


def underlying_callable(value: object, *, through_descriptors: bool = False) -> object:
    """Return what a partial or a bound method calls, at any depth, and any other value as it is.

    With `through_descriptors`, a ``staticmethod`` or a ``classmethod`` is unwrapped too.
    """
    while True:
        match value:
            case functools.partial():
                value = value.func
            case types.MethodType():
                value = value.__func__
            case staticmethod() | classmethod() if through_descriptors:
                value = value.__func__
            case _:
                return value
