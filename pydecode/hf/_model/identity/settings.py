"""All that a model holds besides its weights and its code: configs, attributes and buffers."""

import collections
import enum
import functools
import importlib.metadata
import inspect
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from transformers import PretrainedConfig, PreTrainedModel

from pydecode._inputs.digests import digest
from pydecode.hf._model.architecture import autocast_dtype
from pydecode.hf._model.identity.code import is_function, is_library, package_of
from pydecode.hf._model.identity.names import is_compile_wrapper, is_whole_model, named_modules
from pydecode.hf._model.identity.weights import fetch_if_offloaded, hash_tensor
from pydecode.hf._model.twin_obstacles import is_noisy

_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")  # a part of a dotted path that is all digits
# Keys of configs and attributes of modules that do not change the logits, or are noted elsewhere.
_NOT_SETTINGS = {
    *("transformers_version", "name_or_path", "architectures", "auto_map", "dtype", "torch_dtype"),
    *("use_cache", "cache_implementation", "attn_implementation", "gradient_checkpointing"),
    *("return_dict", "output_attentions", "output_hidden_states", "id2label", "label2id"),
    *("base_model_name_or_path", "revision", "peft_version", "auto_mapping", "inference_mode"),
    *("task_type", "target_modules", "runtime_config", "training", "inplace"),
}
_COMMON_ATTRIBUTES = {*vars(Module()), *_NOT_SETTINGS, "forward"}
_LONGEST_VALUE = 200  # characters; a longer one is stored as its hash


class _ModuleSetting(NamedTuple):
    """One thing that a module holds. `settings_of` explains the sections."""

    section: Literal["modules", "derived"]
    name: str
    value: object


def settings_of(model: Module) -> dict[str, dict[str, Any]]:
    """Return a model's settings in four sections, each a flat dict of JSON values.

    `config` and `adapter_config` are its configs. `modules` has what the modules hold besides
    weights, with ``*`` in a name for the numbers of layers. `derived` has the modules' classes and
    functions and the buffers that are not saved, which also change with the libraries' versions.
    """
    # For each section and key, the value in each layer.
    sections: dict[str, dict[str, list[object]]] = {
        "modules": collections.defaultdict(list),
        "derived": collections.defaultdict(list),
    }
    for path, module in named_modules(model):
        if _is_wrapper(module):
            continue
        path_of_any_layer = _LAYER_NUMBER.sub("*", path)
        for setting in _module_settings(module):
            key = f"{path_of_any_layer}.{setting.name}".lstrip(".")
            sections[setting.section][key].append(_json_or_hash(setting.value))

    config: Any = getattr(model, "config", None)
    adapter_configs = {
        name: adapter.to_dict() for name, adapter in getattr(model, "peft_config", {}).items()
    }
    return {
        "config": flat_settings(config.to_dict()) if hasattr(config, "to_dict") else {},
        "adapter_config": flat_settings(adapter_configs),
        "modules": _merge_layers(sections["modules"]),
        "derived": _merge_layers(sections["derived"]),
    }


def _is_wrapper(module: Module) -> bool:
    is_peft_wrapper = package_of(type(module)) == "peft" and hasattr(module, "peft_config")
    return is_peft_wrapper or is_compile_wrapper(module)


def _merge_layers(values_by_key: Mapping[str, list[object]]) -> dict[str, Any]:
    """Give each key one value if all layers agree on it, and otherwise the list of theirs."""
    merged = {}
    for key, values in values_by_key.items():
        all_agree = all(value == values[0] for value in values)
        merged[key] = _json_or_hash(values[0] if all_agree else values)
    return merged


def _module_settings(module: Module) -> Iterator[_ModuleSetting]:
    """Yield all that a module holds, but for its weights and its caches."""
    yield _ModuleSetting("derived", "class", type(module).__name__)
    if is_noisy(module):
        yield _ModuleSetting("modules", "training", True)
    if not is_library(type(module)):  # what a user's module holds is hashed with its code
        return
    yield _ModuleSetting("derived", "forward", type(module).forward)
    # Such a RoPE rewrites its frequencies as rows grow. The config says how.
    is_dynamic_rope = bool(re.search("dynamic|longrope", str(vars(module).get("rope_type"))))
    yield from _buffer_settings(module, is_dynamic_rope)
    if not is_whole_model(module):  # whose attributes say how it was loaded
        yield from _attribute_settings(module, is_dynamic_rope)


def _buffer_settings(module: Module, is_dynamic_rope: bool) -> Iterator[_ModuleSetting]:
    for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
        if "cache" in name or (is_dynamic_rope and "original" not in name):
            continue
        is_saved = name not in vars(module)["_non_persistent_buffers_set"]
        buffer_hash = hash_tensor(fetch_if_offloaded(module, name, buffer))
        yield _ModuleSetting("modules" if is_saved else "derived", name, buffer_hash)


def _attribute_settings(module: Module, is_dynamic_rope: bool) -> Iterator[_ModuleSetting]:
    for name, value in vars(module).items():
        if name.startswith("_") or name in _NOT_SETTINGS or name == "forward":
            continue
        if "cache" in name or (is_dynamic_rope and "inv_freq" in name):
            continue
        if is_function(value) or isinstance(value, Tensor):
            yield _ModuleSetting("derived", name, value)
        elif _is_plain_data(value):
            yield _ModuleSetting("modules", name, value)


def _is_plain_data(value: object) -> bool:
    if isinstance(value, dict):
        has_plain_keys = all(isinstance(key, str | int | float) for key in value)
        return has_plain_keys and all(map(_is_plain_data, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain_data, value))
    return isinstance(value, str | int | float | np.number | np.bool_ | np.ndarray | Tensor)


def _json_or_hash(value: object) -> object:
    """Return a value as strict JSON, or its hash if that is long."""
    text = json.dumps(value, default=_to_json)
    if len(text) > _LONGEST_VALUE:
        return digest(text)
    return json.loads(text, parse_constant=str)  # NaN and the infinities become strings


def _to_json(value: object) -> object:
    """Return what stands for a value that `json` does not know."""
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, enum.Enum | torch.dtype):
        return str(value)
    if isinstance(value, Tensor):
        return hash_tensor(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.isroutine(value):
        return getattr(value, "__qualname__", None)
    if hasattr(value, "tolist"):
        return value.tolist()
    return type(value).__name__


def flat_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of a config that can act, with dots in the names of nested ones."""
    return dict(_flat_items(config, prefix=""))


def _flat_items(config: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, object]]:
    """Yield a config's settings. Those of RoPE get one name, under ``rope.``, in any release.

    transformers 5 gathers in `rope_parameters` what 4 has in `rope_scaling` or beside it.
    """
    for key, value in config.items():
        if str(key).startswith("_") or key in _NOT_SETTINGS:
            continue
        if isinstance(value, Mapping):
            group = "rope" if key in ("rope_parameters", "rope_scaling") else key
            yield from _flat_items(value, f"{prefix}{group}.")
        elif key in ("rope_theta", "partial_rotary_factor") and "rope." not in prefix:
            is_superseded = key in (config.get("rope_parameters") or ())
            yield f"{prefix}{key}" if is_superseded else f"{prefix}rope.{key}", value
        else:
            yield f"{prefix}{key}", _json_or_hash(value)


def extra_attributes(model: Module) -> Iterator[tuple[str, object, dict[str, Any]]]:
    """Yield the path of each module and config, the object, and its attributes and buffers.

    The attributes that every module has are left out.
    """
    holders: dict[int, tuple[str, object]] = {}
    for path, module in named_modules(model):
        holders.setdefault(id(module), (path, module))
        config = vars(module).get("config")
        if isinstance(config, PretrainedConfig):
            holders.setdefault(id(config), (f"{path}.config", config))
    for path, holder in holders.values():
        attributes = vars(holder) | vars(holder).get("_buffers", {})
        names = attributes.keys() - _COMMON_ATTRIBUTES
        yield path, holder, {name: attributes[name] for name in names}


def active_adapters(model: Any) -> dict[str, Any]:
    """Name the PEFT adapters that act: those in the layers, and one that is a learned prompt."""
    layer_adapters = set()
    for module in model.modules():
        if getattr(module, "disable_adapters", None) is False:  # only PEFT's layers have this
            layer_adapters.update(module.active_adapters)
    learned_prompt = None
    has_prompt = hasattr(model, "prompt_encoder") and hasattr(model, "peft_config")
    if has_prompt and not getattr(model, "_adapters_disabled", False):
        learned_prompt = model.active_adapter
    return {"adapters": sorted(layer_adapters), "learned_prompt": learned_prompt}


def autocast_name(model: PreTrainedModel) -> str | None:
    """Name the dtype to which the caller has torch cast a model's products, if any."""
    dtype = autocast_dtype(model)
    return None if dtype is None else str(dtype).removeprefix("torch.")


def built_by(model: Module) -> str:
    """Name the libraries and hardware, which can change `settings_of` an unchanged model."""
    libraries = ["torch", "transformers"]
    if hasattr(model, "peft_config"):
        libraries.append("peft")
    versions = [f"{name} {importlib.metadata.version(name)}" for name in libraries]
    devices = sorted({parameter.device.type for parameter in model.parameters()})
    return ", ".join([*versions, torch.backends.cpu.get_cpu_capability(), *devices])
