"""Looking through the wrappers that Python puts around a function."""

import functools
import inspect
import types

from pydecode._inputs.scalars import check_callable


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


def is_async(function: object) -> bool:
    """Say whether a function, a partial, a method or a callable object is an ``async def``."""
    inner = underlying_callable(function)
    return inspect.iscoroutinefunction(inner) or inspect.iscoroutinefunction(type(inner).__call__)


def check_callback(name: str, value: object) -> None:
    """Refuse anything but None, or a function that needs no awaiting."""
    check_callable(name, value)
    if value is not None and is_async(value):
        raise TypeError(f"{name} is called between two tokens, and is not awaited. Make it a def.")
