"""Whether the commands let a model draft for itself, when they are not told."""

from torch.nn import Embedding, LayerNorm
from transformers import PreTrainedModel

from pydecode._inputs.resources import usable_memory
from pydecode._inputs.runner_options import MIB
from pydecode.hf._model.kernels import kernel_for
from pydecode.hf._model.route import Route
from pydecode.hf._model.weight_sizes import WeightSizes

# Drafts gain too little where a step of the copy, and doing without the sketch, cost more than this
# share of the model's step.
_MOST_COST = 0.5
# The weights, the copy and a full KV cache must fit in this share of the process's memory.
_SHARE_OF_MEMORY = 0.8


def self_draft_notice(route: Route, most_steps: float) -> str | None:
    """Return the line that announces a self-draft, if a call of so many steps should get one."""
    model = route.original.inner
    if not (route.is_packed and route.arithmetic.fuses and _has_same_bits(model)):
        return None
    sizes = WeightSizes.of(model)
    forecast = sizes.coarse_forecast(fuses=True)
    # Even a draft that is always right saves no more than this.
    most_saved_steps = most_steps * (1 - forecast.step)
    if (
        forecast.step + forecast.forgone_sketch > _MOST_COST
        or most_saved_steps < 1.5 * forecast.making
    ):
        return None
    needed = sizes.total_bytes + sizes.coarse_bytes + route.cache_need().limit_bytes
    if needed > _SHARE_OF_MEMORY * usable_memory():
        return None
    return (
        f"draft: self (a 4-bit copy of {sizes.coarse_bytes / MIB:,.0f} MiB, made once it pays; "
        "--draft none turns it off)"
    )


def _has_same_bits(model: PreTrainedModel) -> bool:
    """Say whether all modules with weights are known to round a token alike in any batch."""
    for module in model.modules():
        has_weights = any(True for _ in module.parameters(recurse=False))
        if has_weights and type(module) not in (Embedding, LayerNorm) and not kernel_for(module):
            return False
    return True
