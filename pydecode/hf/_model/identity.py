"""All that decides a torch model's logits: its weights, its settings, and code that was added.

What only tells where the model came from, or how it was loaded, is left out.
"""

import collections
import enum
import functools
import hashlib
import importlib.metadata
import inspect
import json
import re
import sys
import types
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from transformers import PretrainedConfig, cache_utils
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from pydecode._inputs.digests import digest
from pydecode.hf import _internals
from pydecode.hf._model import kernels, obstacles
from pydecode.runtime import get_num_threads

_REMOTE = "transformers_modules"  # the package that holds the code of a model's own repository
# Their code is known by their versions. Remote code is known by its files.
_LIBRARIES = (
    *("torch", "transformers", "peft", "accelerate", "kernels", "timm", "pydecode", _REMOTE),
    *("bitsandbytes", "torchao", "compressed_tensors", "builtins"),
)
_WRAPPER_PREFIX = re.compile(r"^(_orig_mod\.)?base_model\.model(\.|$)|(^|\.)_orig_mod\b")
_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_NO_SETTINGS = {
    *("transformers_version", "name_or_path", "architectures", "auto_map", "dtype", "torch_dtype"),
    *("use_cache", "cache_implementation", "attn_implementation", "gradient_checkpointing"),
    *("return_dict", "output_attentions", "output_hidden_states", "id2label", "label2id"),
    *("base_model_name_or_path", "revision", "peft_version", "auto_mapping", "inference_mode"),
    *("task_type", "target_modules", "runtime_config", "training", "inplace"),
}
_NO_OWN_ATTRIBUTES = {*vars(Module()), *_NO_SETTINGS, "forward"}
_VALUES_AT_ONCE = 2**24
_LONGEST_VALUE = 200  # characters; a longer one is stored as its hash


def named_modules(model: Module) -> Iterator[tuple[str, Module]]:
    """Yield the modules, named as they would be without torch.compile's and PEFT's wrappers."""
    for name, module in model.named_modules(remove_duplicate=False):
        yield _WRAPPER_PREFIX.sub("", name).lstrip("."), module


def names_by_id(model: Module) -> dict[int, str]:
    """Name the parts of a model, which the other functions here describe."""
    names: dict[int, str] = {}
    for path, module in named_modules(model):
        names.setdefault(id(module), f"<{path}>")
        for name, tensor in module.named_parameters(recurse=False):
            names.setdefault(id(tensor), f"<{path}.{name}>")
        if hasattr(module, "can_generate"):
            names.setdefault(id(module.config), f"<{path}.config>")
    return names


def own_attributes(model: Module) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Yield each module and config, after its name, with what it holds that not all modules do."""
    holders: dict[int, tuple[str, Any]] = {}
    for path, module in named_modules(model):
        holders.setdefault(id(module), (path, module))
        if isinstance(config := vars(module).get("config"), PretrainedConfig):
            holders.setdefault(id(config), (f"{path}.config", config))
    for path, holder in holders.values():
        attributes = vars(holder) | vars(holder).get("_buffers", {})
        names = attributes.keys() - _NO_OWN_ATTRIBUTES
        yield path, holder, {name: attributes[name] for name in names}


def active_adapters(model: Any) -> dict[str, Any]:
    """Name the PEFT adapters that act: those in the layers, and one that is a learned prompt."""
    layers = (one for one in model.modules() if getattr(one, "disable_adapters", None) is False)
    names = {name for layer in layers for name in layer.active_adapters}
    has_prompt = hasattr(model, "prompt_encoder") and hasattr(model, "peft_config")
    is_on = has_prompt and not getattr(model, "_adapters_disabled", False)
    return {"adapters": sorted(names), "learned_prompt": model.active_adapter if is_on else None}


def hash_weights(model: Module) -> str:
    """Hash every bit of every weight."""
    places = [place for _, module in named_modules(model) for place in _weights_of(module)]
    distinct = {id(tensor): (module, name, tensor) for module, name, tensor in places}
    with ThreadPoolExecutor(get_num_threads()) as pool:
        each = pool.map(lambda place: _hash_tensor(_loaded(*place)), distinct.values())
        hashes = dict(zip(distinct, each, strict=True))
    return digest([hashes[id(tensor)] for _, _, tensor in places])


def _weights_of(module: Module) -> Iterator[tuple[Module, str, Tensor]]:
    parameters = dict(module.named_parameters(recurse=False))
    yield from ((module, name, tensor) for name, tensor in parameters.items())
    if next(module.children(), None) is not None:
        return
    # A quantised layer may keep its weights or their scales where only this shows them.
    for name, value in module.state_dict().items():
        if name not in parameters and name not in vars(module)["_buffers"]:
            values = value if isinstance(value, tuple) else [value]
            yield from ((module, name, item) for item in values if isinstance(item, Tensor))


def _accelerate_hooks(module: Module) -> list[Any]:
    hook = vars(module).get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def _loaded(module: Module, name: str, tensor: Tensor) -> Tensor:
    """Fetch a tensor that accelerate has offloaded."""
    for hook in _accelerate_hooks(module) if tensor.is_meta else ():
        if getattr(hook, "weights_map", None) is not None:
            return hook.weights_map[name].to(tensor.dtype)  # type: ignore[no-any-return]
    return tensor


def _hash_tensor(tensor: Any) -> str:
    if hasattr(tensor, "__tensor_flatten__"):  # a subclass that is made of other tensors
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return digest([_hash_tensor(part) for part in parts if isinstance(part, Tensor)])
    hashed = hashlib.sha256(repr(tuple(tensor.shape)).encode())
    if not tensor.is_meta and tensor.numel():
        values = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        for part in values.reshape(-1).split(_VALUES_AT_ONCE):
            hashed.update(part.cpu().contiguous().view(torch.uint8).numpy())
    return hashed.hexdigest()[:16]


def settings_of(model: Module) -> dict[str, dict[str, Any]]:
    """Return the configs, and what the modules hold besides weights, each as one flat dict.

    In a module's name, ``*`` stands for the numbers of layers. `derived` has the modules' classes
    and the buffers that are not saved, which also change with the libraries that build them.
    """
    config: Any = getattr(model, "config", None)
    adapters = getattr(model, "peft_config", {})
    sections: dict[str, dict[str, list[Any]]] = {
        section: collections.defaultdict(list) for section in ("modules", "derived")
    }
    for path, module in named_modules(model):
        if not _is_wrapper(module):
            for section, name, value in _module_settings(module):
                key = f"{_LAYER_NUMBER.sub('*', path)}.{name}".lstrip(".")
                sections[section][key].append(_shortened(value))
    return {
        "config": flat(config.to_dict()) if hasattr(config, "to_dict") else {},
        "adapter_config": flat({name: adapter.to_dict() for name, adapter in adapters.items()}),
        **{
            section: {name: _of_all_layers(values) for name, values in entries.items()}
            for section, entries in sections.items()
        },
    }


def _is_wrapper(module: Module) -> bool:
    is_peft = _package_of(type(module)) == "peft" and hasattr(module, "peft_config")
    return is_peft or "_orig_mod" in module._modules


def _of_all_layers(values: list[Any]) -> Any:
    return _shortened(values[0] if all(value == values[0] for value in values) else values)


def _shortened(value: Any) -> Any:
    """Return a value as strict JSON, or its hash if that is long."""
    text = json.dumps(value, default=_as_json)
    return json.loads(text, parse_constant=str) if len(text) <= _LONGEST_VALUE else digest(text)


def _as_json(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, enum.Enum | torch.dtype):
        return str(value)
    if isinstance(value, Tensor):
        return _hash_tensor(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.isroutine(value):
        return getattr(value, "__qualname__", None)
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def _module_settings(module: Module) -> Iterator[tuple[str, str, Any]]:
    """Yield the section, the name and the value of all that a module holds, but for its caches."""
    yield "derived", "class", type(module).__name__
    if obstacles.is_noisy(module):
        yield "modules", "training", True
    if not is_library(type(module)):  # what it holds is hashed with its code
        return
    yield "derived", "forward", type(module).forward
    # Such a RoPE rewrites its frequencies as rows grow. The config says how.
    is_dynamic = re.search("dynamic|longrope", str(vars(module).get("rope_type")))
    for name, tensor in module.named_buffers(recurse=False, remove_duplicate=False):
        if "cache" not in name and not (is_dynamic and "original" not in name):
            is_saved = name not in vars(module)["_non_persistent_buffers_set"]
            hashed = _hash_tensor(_loaded(module, name, tensor))
            yield "modules" if is_saved else "derived", name, hashed
    if hasattr(module, "can_generate"):  # a whole model's attributes say how it was loaded
        return
    for name, value in vars(module).items():
        if name.startswith("_") or name in _NO_SETTINGS or name == "forward" or "cache" in name:
            continue
        if is_dynamic and "inv_freq" in name:
            continue
        if _is_function(value) or isinstance(value, Tensor):
            yield "derived", name, value
        elif _is_plain_data(value):
            yield "modules", name, value


def _is_plain_data(value: Any) -> bool:
    if isinstance(value, dict):
        has_plain_keys = all(isinstance(key, str | int | float) for key in value)
        return has_plain_keys and all(map(_is_plain_data, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain_data, value))
    return isinstance(value, str | int | float | np.number | np.bool_ | np.ndarray | Tensor)


def flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of a config that can act, with dots in the names of nested ones."""
    return dict(_flattened(settings))


def _flattened(settings: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if str(key).startswith("_") or key in _NO_SETTINGS:
            continue
        if isinstance(value, Mapping):
            # transformers 5 gathers in `rope_parameters` what 4 has in `rope_scaling` or beside it.
            is_rope = key in ("rope_parameters", "rope_scaling")
            yield from _flattened(value, f"{prefix}{'rope' if is_rope else key}.")
        elif key in ("rope_theta", "partial_rotary_factor") and not prefix.count("rope."):
            is_superseded = key in (settings.get("rope_parameters") or ())
            yield f"{prefix}{key}" if is_superseded else f"{prefix}rope.{key}", value
        else:
            yield f"{prefix}{key}", _shortened(value)


def autocast_dtype(model: Any) -> str | None:
    """Name the dtype to which the caller has torch cast a model's products, if any."""
    device = model.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return str(torch.get_autocast_dtype(device)).removeprefix("torch.")
    return None


def built_by(model: Module) -> str:
    """Name all that can change `settings_of` a model that nobody has changed."""
    libraries = ["torch", "transformers", *(["peft"] if hasattr(model, "peft_config") else [])]
    versions = [f"{name} {importlib.metadata.version(name)}" for name in libraries]
    devices = sorted({parameter.device.type for parameter in model.parameters()})
    return ", ".join([*versions, torch.backends.cpu.get_cpu_capability(), *devices])


def added_code(model: Module) -> dict[str, list[Any]]:
    """Return the hooks, patches and classes that act in a model, by what a message calls them."""
    everywhere = torch.nn.modules.module
    places: list[tuple[str, Any]] = [
        ("global forward pre-hook", everywhere._global_forward_pre_hooks.values()),
        ("global forward hook", everywhere._global_forward_hooks.values()),
    ]
    # In these places, a library's function is a change too.
    code = {f"replaced {name}": [function] for name, function in kernels.replaced_functions()}
    classes: dict[type, None] = {}
    for path, module in named_modules(model):
        where = path or "the model"
        if forwards := list(_replaced_forwards(module)):
            code.setdefault(f"replaced forward of {where}", []).extend(forwards)
        places += [
            (f"forward pre-hook of {where}", module._forward_pre_hooks.values()),
            (f"forward hook of {where}", module._forward_hooks.values()),
            (f"accelerate hook of {where}", _accelerate_hooks(module)),
            (f"class {type(module).__name__}", [type(module)]),
        ]
        for name, value in vars(module).items():
            if name not in ("forward", "_old_forward", "generate") and _is_function(value):
                places.append((f"replaced {name} of {where}", [value]))
        classes |= dict.fromkeys(type(module).__mro__)
    places += [(name, [function]) for name, function in _patches(model, list(classes))]

    for name, functions in places:
        if added := [function for function in functions if not is_library(function)]:
            code.setdefault(name, []).extend(added)
    if texts := _remote_code(list(classes)):
        code["remote code"] = texts
    return code


def _replaced_forwards(module: Module) -> Iterator[Any]:
    """Yield what a module calls in place of its class's forward, less wrappers that only run it."""
    for name in ("forward", "_old_forward"):  # accelerate moves a replaced one there
        forward = vars(module).get(name)
        if forward is None or _package_of(forward) == "accelerate":
            continue
        if is_library(forward):
            if "_orig_mod" in module._modules:
                continue
            if hasattr(forward, "_torchdynamo_orig_callable"):
                forward = inspect.unwrap(forward, stop=inspect.ismethod)
        if forward != types.MethodType(type(module).forward, module):
            yield forward


def _patches(model: Module, classes: list[type]) -> Iterator[tuple[str, Any]]:
    """Yield the functions of the libraries' classes, their files, KV caches and attention."""
    files = {"torch.nn.functional": vars(torch.nn.functional)}
    caches = [member for member in vars(cache_utils).values() if _is_cache_class(member)]
    for kind in filter(is_library, [*classes, *caches]):
        for name, value in vars(kind).items():
            if _is_function(value) and not name.startswith(("generate", "__init", "__repr")):
                yield f"replaced {kind.__name__}.{name}", value
        if kind.__module__.startswith("transformers.models."):
            files[kind.__module__] = vars(sys.modules[kind.__module__])
    for file, members in files.items():
        for name, value in members.items():
            if _is_function(value):
                yield f"replaced {name} in {file.rpartition('.')[2]}", value
    if hasattr(model, "can_generate"):
        attention = _internals.attention(model)
        if attention in ALL_ATTENTION_FUNCTIONS:
            yield "attention function", ALL_ATTENTION_FUNCTIONS[attention]


def _is_cache_class(value: Any) -> bool:
    return isinstance(value, type) and value.__module__ == cache_utils.__name__


def _is_function(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, functools.partial)


def _remote_code(classes: list[type]) -> list[str]:
    files = {inspect.getfile(kind) for kind in classes if _package_of(kind) == _REMOTE}
    files |= {imported for file in files for imported in get_relative_import_files(file)}
    return sorted({digest(Path(file).read_text(encoding="utf-8")) for file in files})


def _package_of(value: Any) -> str:
    """Name the package that defines a function, a class, or an object's class."""
    while isinstance(value, functools.partial | staticmethod | classmethod) or inspect.ismethod(
        value
    ):
        value = value.func if isinstance(value, functools.partial) else value.__func__
    if inspect.isfunction(value):  # `functools.wraps` would copy its `__module__`
        module = value.__globals__.get("__name__")
    else:
        module = getattr(value, "__module__", "builtins") or "builtins"
    return str(module).partition(".")[0]


def is_library(value: Any) -> bool:
    """Say whether a function or a class is a library's, and so is all that it wraps."""
    package = _package_of(value)
    if package not in _LIBRARIES and package not in sys.stdlib_module_names:
        return False
    wrapped = None if isinstance(value, type) else getattr(value, "__wrapped__", None)
    return wrapped is None or isinstance(value, functools.partial) or is_library(wrapped)
