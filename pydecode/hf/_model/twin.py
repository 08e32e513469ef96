"""A twin of a model: modules of its own around the same weights, which a call is free to change."""

import copy
from typing import Any

from transformers import PretrainedConfig

from pydecode.hf import _internals
from pydecode.hf._model import kernels

# A twin has its own of these, so that what is hooked to it never reaches the model.
_HOOKS = [f"_forward{when}_hooks{how}" for when in ("", "_pre") for how in ("", "_with_kwargs")]


def twin_of(model: Any, *, with_kernels: bool, attention: str | None = None) -> Any:
    """Return a twin. `attention` names a function in transformers' ``AttentionInterface``."""
    twins: dict[int, Any] = {}
    configs: dict[int, Any] = {}

    def copied(module: Any) -> Any:
        if module is None or id(module) in twins:
            return twins.get(id(module))
        twin = twins[id(module)] = object.__new__(type(module))
        own = vars(twin)
        own.update(vars(module))
        own.update({name: own[name].copy() for name in ("_buffers", *_HOOKS)})
        own["_modules"] = {name: copied(child) for name, child in module._modules.items()}
        own.update(own["_modules"])  # where a lookup finds them sooner
        if with_kernels and (forward := kernels.forward_for(module)) is not None:
            own["forward"] = forward
        if attention is not None:
            if own.get("gradient_checkpointing"):
                own["gradient_checkpointing"] = False
            if isinstance(config := own.get("config"), PretrainedConfig):
                is_new, own["config"] = id(config) not in configs, copy.deepcopy(config, configs)
                if is_new:
                    _internals.set_attention(own["config"], attention)
        return twin

    return copied(model)
