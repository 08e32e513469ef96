"""The code that acts in a model and is no library's: hooks, patches and users' own classes."""

import functools
import inspect
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module
from transformers import cache_utils
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from pydecode._inputs.callables import underlying_callable
from pydecode._inputs.digests import digest
from pydecode.hf import _internals
from pydecode.hf._model import kernels
from pydecode.hf._model.identity.names import is_compile_wrapper, is_whole_model, named_modules
from pydecode.hf._model.identity.weights import accelerate_hooks

_REMOTE_CODE = "transformers_modules"  # the package that holds the code of a model's own repository
# Their code is known by their versions. Remote code is known by its files.
_LIBRARIES = (
    *("torch", "transformers", "peft", "accelerate", "kernels", "timm", "pydecode", _REMOTE_CODE),
    *("bitsandbytes", "torchao", "compressed_tensors", "builtins"),
)
_FORWARD_ATTRIBUTES = ("forward", "_old_forward")  # accelerate moves a replaced one to the second

# A function, hook or class, after the words in which a message names its place.
_PlacedCode = tuple[str, object]


def added_code(model: Module) -> dict[str, list[Any]]:
    """Return the hooks, patches and classes that act in a model, by what a message calls them."""
    classes = _classes_in(model)
    code: dict[str, list[Any]] = {}
    # In these places, a library's function is a change too.
    for name, function in kernels.replaced_functions():
        code[f"replaced {name}"] = [function]
    for path, module in named_modules(model):
        for forward in _replaced_forwards(module):
            code.setdefault(f"replaced forward of {path or 'the model'}", []).append(forward)

    candidates = [*_global_hooks(), *_code_of_modules(model), *_patchable_functions(model, classes)]
    for place, candidate in candidates:
        if not is_library(candidate):
            code.setdefault(place, []).append(candidate)
    if file_hashes := _hash_remote_code(classes):
        code["remote code"] = file_hashes
    return code


def _classes_in(model: Module) -> list[type]:
    """Return the classes of the modules and their bases, in the order of their first use."""
    classes: dict[type, None] = {}
    for _, module in named_modules(model):
        classes |= dict.fromkeys(type(module).__mro__)
    return list(classes)


def _replaced_forwards(module: Module) -> Iterator[object]:
    """Yield what a module calls in place of its class's forward, less wrappers that only run it."""
    for name in _FORWARD_ATTRIBUTES:
        forward = vars(module).get(name)
        if forward is None or package_of(forward) == "accelerate":
            continue
        if is_library(forward):
            if is_compile_wrapper(module):
                continue
            if hasattr(forward, "_torchdynamo_orig_callable"):  # torch.compile(module.forward)
                forward = inspect.unwrap(forward, stop=inspect.ismethod)
        if forward != types.MethodType(type(module).forward, module):
            yield forward


def _global_hooks() -> Iterator[_PlacedCode]:
    for hook in torch.nn.modules.module._global_forward_pre_hooks.values():
        yield "global forward pre-hook", hook
    for hook in torch.nn.modules.module._global_forward_hooks.values():
        yield "global forward hook", hook


def _code_of_modules(model: Module) -> Iterator[_PlacedCode]:
    """Yield each module's hooks, its class, and the functions that it holds as attributes."""
    for path, module in named_modules(model):
        module_name = path or "the model"
        for hook in module._forward_pre_hooks.values():
            yield f"forward pre-hook of {module_name}", hook
        for hook in module._forward_hooks.values():
            yield f"forward hook of {module_name}", hook
        for accelerate_hook in accelerate_hooks(module):
            yield f"accelerate hook of {module_name}", accelerate_hook
        yield f"class {type(module).__name__}", type(module)
        for name, value in vars(module).items():
            if name not in _FORWARD_ATTRIBUTES and name != "generate" and is_function(value):
                yield f"replaced {name} of {module_name}", value


def _patchable_functions(model: Module, classes: list[type]) -> Iterator[_PlacedCode]:
    """Yield the functions of the libraries' classes, their files, KV caches and attention."""
    globals_by_file = {"torch.nn.functional": vars(torch.nn.functional)}
    cache_classes = filter(_is_cache_class, vars(cache_utils).values())
    for cls in filter(is_library, [*classes, *cache_classes]):
        for name, value in vars(cls).items():
            if is_function(value) and not name.startswith(("generate", "__init", "__repr")):
                yield f"replaced {cls.__name__}.{name}", value
        if cls.__module__.startswith("transformers.models."):
            globals_by_file[cls.__module__] = vars(sys.modules[cls.__module__])
    for file, file_globals in globals_by_file.items():
        for name, value in file_globals.items():
            if is_function(value):
                yield f"replaced {name} in {file.rpartition('.')[2]}", value
    if is_whole_model(model):
        attention = _internals.attention_name(model)
        if attention in ALL_ATTENTION_FUNCTIONS:
            yield "attention function", ALL_ATTENTION_FUNCTIONS[attention]


def _is_cache_class(value: object) -> bool:
    return isinstance(value, type) and value.__module__ == cache_utils.__name__


def _hash_remote_code(classes: list[type]) -> list[str]:
    """Hash each file of remote code that defines one of the classes, or that such a one imports."""
    files = set()
    for cls in classes:
        if package_of(cls) == _REMOTE_CODE:
            files.add(inspect.getfile(cls))
    for file in list(files):
        files.update(get_relative_import_files(file))
    return sorted({digest(Path(file).read_text(encoding="utf-8")) for file in files})


def is_function(value: object) -> bool:
    """Say whether this is a function, a method or a partial one, and no other callable object."""
    return inspect.isroutine(value) or isinstance(value, functools.partial)


def package_of(value: object) -> str:
    """Name the package that defines a function, a class, or an object's class."""
    value = underlying_callable(value, through_descriptors=True)
    if inspect.isfunction(value):  # `functools.wraps` would copy its `__module__`
        module_name = value.__globals__.get("__name__")
    else:
        module_name = getattr(value, "__module__", None) or "builtins"
    return str(module_name).partition(".")[0]


def is_library(value: object) -> bool:
    """Say whether a function or a class is a library's, and so is all that it wraps."""
    package = package_of(value)
    if package not in _LIBRARIES and package not in sys.stdlib_module_names:
        return False
    if isinstance(value, type | functools.partial):
        return True
    wrapped = getattr(value, "__wrapped__", None)
    return wrapped is None or is_library(wrapped)
