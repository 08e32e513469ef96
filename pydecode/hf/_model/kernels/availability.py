"""Whether the kernels can, and should, do a model's arithmetic."""

import types

import torch
from torch import Tensor
from transformers import PreTrainedModel

from pydecode import _core
from pydecode.hf._model.kernels import own_mode
from pydecode.hf._model.slowdowns import Obstacle
from pydecode.hf._model.tensors import KERNEL_DTYPES

# The CPU features with which torch multiplies a dtype in matrix units.
_MATRIX_UNITS = {torch.bfloat16: ("amx_bf16", "sve_bf16"), torch.float16: ("amx_fp16",)}
# The functions of torch that the modules call and the kernels do not, each after its owner.
_BYPASSED_FUNCTIONS: tuple[tuple[types.ModuleType | type, str], ...] = (
    *((torch.nn.functional, name) for name in ("linear", "silu", "gelu", "relu", "layer_norm")),
    *((torch.nn.functional, name) for name in ("softplus", "grouped_mm")),
    *((torch, name) for name in ("addmm", "tanh", "sigmoid", "pow", "rsqrt", "cat", "bmm")),
    *((Tensor, name) for name in ("pow", "mean", "sigmoid")),
)
_SHARES_TORCH_THREADS = _core.share_threads()


def obstacle(model: PreTrainedModel) -> Obstacle | None:
    """Say why the kernels cannot do a model's arithmetic, if they cannot."""
    if model.device.type != "cpu" or model.dtype not in KERNEL_DTYPES:
        fix = "Load it in float32 or bfloat16." if model.device.type == "cpu" else ""
        return Obstacle(f"it is in {model.dtype} on {model.device}", fix)
    if intercepted := interception():
        return intercepted
    has_threads = _SHARES_TORCH_THREADS or torch.get_num_threads() == 1
    if _core.current_isa() == "portable" or not has_threads:
        fix = "" if has_threads else "Install pydecode with a compiler that has torch's OpenMP."
        return Obstacle("pydecode has no vector kernels or no threads here", fix)
    return None


def has_matrix_units(dtype: torch.dtype) -> bool:
    """Say whether torch has units for this dtype that the kernels do not use."""
    if not hasattr(torch.cpu, "get_capabilities"):  # an older torch
        return False
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in _MATRIX_UNITS.get(dtype, ()))


def interception() -> Obstacle | None:
    """Say what would act on torch's operations just now, and be bypassed by the kernels."""
    if torch.is_autocast_enabled("cpu"):
        has_units = has_matrix_units(torch.get_autocast_dtype("cpu"))
        return Obstacle("autocast is on", "" if has_units else "Generate outside torch.autocast.")
    own_mode.turn_off()  # which an interrupt may have left on
    # For a plain tensor, `has_torch_function` is true only under a `TorchFunctionMode`.
    if replaced_functions() or torch.overrides.has_torch_function((torch.empty(0),)):
        fix = "Generate outside that patch or mode, of which torch.set_default_device is one."
        return Obstacle("other code intercepts torch's functions", fix)
    return None


def replaced_functions() -> list[tuple[str, object]]:
    """Return the name and the replacement of each patched function that the kernels bypass."""
    return [
        (f"{owner.__name__}.{name}", getattr(owner, name))
        for owner, name in _BYPASSED_FUNCTIONS
        if hasattr(owner, name) and not is_torch_function(getattr(owner, name), name)
    ]


def is_torch_function(function: object, name: str) -> bool:
    """Say whether this is torch's own function of that name, and no patch of it."""
    if isinstance(function, types.FunctionType):
        return function.__globals__ is vars(torch.nn.functional) and function.__name__ == name
    if isinstance(function, (types.BuiltinFunctionType, types.MethodDescriptorType)):
        return function.__name__ == name
    return False
