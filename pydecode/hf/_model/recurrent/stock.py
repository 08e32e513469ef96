"""Recognising transformers' own convolution and recurrences, as a model's file defines them."""

import inspect
import types
from collections.abc import Mapping
from typing import Any

from torch.nn import Module

from pydecode.hf._model.twin_obstacles import is_stock_code


def stock_function(file_globals: Mapping[str, Any], name: str) -> types.FunctionType | None:
    """Return the function that a file defines under a name, or None if it has been patched."""
    function = file_globals.get(name)
    if isinstance(function, Module):
        function = _function_inside(function)
    if not isinstance(function, types.FunctionType) or not is_stock_code(function):
        return None
    defined: types.FunctionType = inspect.unwrap(function)
    is_the_files_own = defined.__globals__ is file_globals and defined.__name__ == name
    return defined if is_the_files_own else None


def _function_inside(holder: Module) -> object:
    """Return the function that the `kernels` package has turned into this module."""
    if not _runs_stock_forward(holder):
        return None
    return inspect.getclosurevars(type(holder).forward).nonlocals.get("func")


def has_hub_kernels(module: Module) -> bool:
    """Say whether ``kernelize`` has given a module other code for a function that it calls."""
    holders = vars(module).get("_kernel_funcs", {})
    return not all(map(_runs_stock_forward, holders.values()))


def _runs_stock_forward(holder: Module) -> bool:
    forward = getattr(holder.forward, "__func__", None)
    has_hooks = holder._forward_hooks or holder._forward_pre_hooks
    return forward is type(holder).forward and is_stock_code(forward) and not has_hooks
