"""Names for the parts of a model, which are the same with and without its wrappers."""

import re
from collections.abc import Iterator

from torch.nn import Module

# What PEFT puts before a module's path, and what torch.compile puts anywhere in it.
_WRAPPER_IN_PATH = re.compile(r"^(_orig_mod\.)?base_model\.model(\.|$)|(^|\.)_orig_mod\b")


def named_modules(model: Module) -> Iterator[tuple[str, Module]]:
    """Yield the modules, named as they would be without torch.compile's and PEFT's wrappers."""
    for path, module in model.named_modules(remove_duplicate=False):
        yield _WRAPPER_IN_PATH.sub("", path).lstrip("."), module


def names_by_id(model: Module) -> dict[int, str]:
    """Return a name for each module, parameter and config of a model, by the object's `id`."""
    names: dict[int, str] = {}
    for path, module in named_modules(model):
        names.setdefault(id(module), f"<{path}>")
        for name, parameter in module.named_parameters(recurse=False):
            names.setdefault(id(parameter), f"<{path}.{name}>")
        if is_whole_model(module):
            names.setdefault(id(module.config), f"<{path}.config>")
    return names


def is_whole_model(module: Module) -> bool:
    """Say whether a module is a transformers model or a wrapper of one, rather than a layer."""
    return hasattr(module, "can_generate")


def is_compile_wrapper(module: Module) -> bool:
    """Say whether this is the module that torch.compile puts around another."""
    return "_orig_mod" in module._modules
