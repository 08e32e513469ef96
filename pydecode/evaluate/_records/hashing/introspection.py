"""What a Python object holds, read without running any of its own code."""

import contextlib
import sys
import types
from collections.abc import Iterable
from typing import Any

from pydecode._inputs.callables import underlying_callable
from pydecode.evaluate._records.hashing import syntax


def file_of(value: object) -> str | None:
    """Return the file of a module, a function, a class, or an object's class."""
    value = underlying_callable(value)
    if isinstance(value, types.FunctionType):
        return value.__code__.co_filename
    if isinstance(value, types.ModuleType):
        module: object = value
    else:
        module = sys.modules.get(getattr(value, "__module__", ""))
    path: str | None = getattr(module, "__dict__", {}).get("__file__")
    return path


def wrapped_by(value: object) -> object:
    """Return the function in a decorator's result or in a property, and None for anything else."""
    if isinstance(value, property):
        return value.fget
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    return attributes_of(value).get("__wrapped__")


def attributes_of(value: object) -> dict[str, Any]:
    """Return what is in an object's ``__dict__`` and slots, without calling ``__getattr__``."""
    slots = {}
    for name in ("__dict__", *getattr(type(value), "__slots__", ())):
        with contextlib.suppress(AttributeError):
            slots[name] = object.__getattribute__(value, name)
    instance_dict = slots.pop("__dict__", None) or {}
    return {**instance_dict, **slots}


def slots_of(value: object, classes: Iterable[type]) -> dict[str, object]:
    """Return what an object holds in the slots of these classes, private ones too."""
    slots = {}
    for cls in classes:
        for name, member in vars(cls).items():
            if isinstance(member, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # it has no value
                    slots[name] = member.__get__(value)
    return slots


def closure_of(function: types.FunctionType) -> dict[str, object]:
    """Return the variables that a function has from the functions around it."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            variables[name] = cell.cell_contents
    return variables


def outer_variables(function: types.FunctionType) -> dict[str, object]:
    """Return the global variables that a function loads, and its closure."""
    names = syntax.globals_loaded_by(function) & function.__globals__.keys()
    return {name: function.__globals__[name] for name in names} | closure_of(function)
