"""What keeps a model from having a twin, which both the kernels and the packed runner need."""

import functools
import inspect
import re

import torch
from torch.nn import Module

from pydecode.hf._model.forward_wrappers import has_unknown_forward
from pydecode.hf._model.slowdowns import Obstacle
from pydecode.hf._model.support import has_hooks

_NOISE_ATTRIBUTES = re.compile(r"drop|jitter|noise")
# The packages whose code a twin may run. transformers decorates some layers with `kernels`.
_STOCK_PACKAGES = ("torch.", "transformers.", "kernels.", "peft.tuners.lora.")
# This layer of PEFT's turns its base layer into a parametrized one for the length of each call.
_TARGET_PARAMETERS_LAYER = "ParamWrapper"


def is_stock_code(function: object) -> bool:
    """Say whether a function, and all that it wraps, is torch's, transformers' or LoRA's own."""
    if isinstance(function, functools.partial):
        return is_stock_code(function.func)
    # `functools.wraps` copies `__module__` to a patch, but cannot copy the globals.
    defined_in = getattr(function, "__globals__", {}).get("__name__", "")
    if not defined_in.startswith(_STOCK_PACKAGES):
        return False
    wrapped = getattr(function, "__wrapped__", None)
    return wrapped is None or is_stock_code(wrapped)


def twin_obstacle(wrapper: Module, model: Module) -> Obstacle | None:
    """Say why calls must go through the model's own modules, and not through a twin's.

    `wrapper` is what the user passed: the model itself, or torch.compile or PEFT around it.
    """
    if hasattr(wrapper, "_orig_mod"):
        return Obstacle("it is compiled", "Pass the model that you gave to torch.compile.")
    for adapter in getattr(wrapper, "peft_config", {}).values():
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            return Obstacle(
                "its adapter looks at the whole input", "A plain LoRA has no such cost."
            )
    torch_globals = torch.nn.modules.module
    if torch_globals._global_forward_hooks or torch_globals._global_forward_pre_hooks:
        return Obstacle("all modules have a hook", "Remove that global hook while you generate.")

    modules = list(wrapper.named_modules())
    for name, module in modules:
        if module is wrapper or module is model:
            is_replaced = has_unknown_forward(module)
        else:
            is_replaced = "forward" in vars(module)
        if has_hooks(module) or is_replaced or module._compiled_call_impl:
            cause = f"{name or 'it'} has a hook, or a replaced forward"
            return Obstacle(cause, _how_to_restore(module))

    if model is not wrapper:  # a twin leaves out the wrapper's own modules
        modules = list(model.named_modules())
    checked_classes = set()
    for name, module in modules:
        if type(module) not in checked_classes:
            checked_classes.add(type(module))
            if obstacle := _class_obstacle(name, type(module)):
                return obstacle
        if is_noisy(module):
            return Obstacle("it is in training mode, with dropout", _how_to_quieten(module))
    return None


def _how_to_quieten(module: Module) -> str:
    if isinstance(module, torch.nn.Dropout):
        return "Call model.eval(), or turn dropout off: in TRL, with disable_dropout=True."
    return f"Call model.eval(), or load it with its {_noise_rates(module)[0]} set to 0."


def _how_to_restore(module: Module) -> str:
    if "_hf_hook" in vars(module):
        return "If the model fits on one device, load it there, without a device_map."
    if module._compiled_call_impl:
        return "Leave out its compile()."
    return "Take that off while you generate."


def _class_obstacle(module_name: str, module_class: type[Module]) -> Obstacle | None:
    class_name = module_class.__name__
    for method in ("forward", "__call__"):
        if not is_stock_code(inspect.getattr_static(module_class, method)):
            return Obstacle(
                f"{module_name or 'it'} is a {class_name}, whose forward is not transformers'",
                "If you can, load the model without remote code, quantisation or patches, and "
                "merge its adapter.",
            )
    if class_name == _TARGET_PARAMETERS_LAYER:
        cause = "its adapter has target_parameters, which it replaces in each step"
        return Obstacle(cause, "Merge it, with merge_and_unload().")
    return None


def is_noisy(module: Module) -> bool:
    """Say whether a module is in training mode with dropout or the like."""
    if not module.training:
        return False
    if isinstance(module, torch.nn.Dropout):
        return module.p > 0
    return bool(_noise_rates(module))


def _noise_rates(module: Module) -> list[str]:
    """Return the names of a module's rates of dropout or noise that are above 0."""
    return [
        name
        for name, rate in vars(module).items()
        if isinstance(rate, float) and rate > 0 and _NOISE_ATTRIBUTES.search(name)
    ]
