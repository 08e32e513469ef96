"""The sizes of a model's weights, and what follows from them for a 4-bit copy."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Embedding, ModuleList
from transformers import PretrainedConfig, PreTrainedModel

from pydecode._engine.runners.packing import CoarseForecast
from pydecode.hf._model.architecture import output_layer
from pydecode.hf._model.kernels import LinearKernel, kernel_for
from pydecode.hf._model.towers import text_modules

_COARSE_BYTES_PER_WEIGHT = 4.5 / 8
# On few rows, a step takes about as long as reading its weights from memory. These two are times
# too, as the bytes that could be read meanwhile: the rest of a step, and quantising one weight.
_STEP_OVERHEAD_BYTES = 100e6
_QUANTISING_BYTES_PER_WEIGHT = 24
_OVERHEAD_PER_UNFUSED_LAYER = 0.25  # what its Python adds, as a share of the rest of a step
# A larger model loses less in 4 bits. One with so many weights counts as large.
_LARGE_MODEL = 300e6
_ACCEPTANCE_IF_SMALL, _ACCEPTANCE_IF_LARGE = 0.85, 0.9
# The names under which configs give the number of experts that a token visits.
_TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


class WeightSizes(NamedTuple):
    """A model's weights. One that is tied counts once."""

    total_bytes: int
    # The rest are of its text side. A coarse copy quantises the linear layers that have a kernel.
    linear_count: int
    layer_count: int
    # What a step of one row reads: of the embeddings nothing, and of the experts those it visits.
    linear_read_count: float
    linear_read_bytes: float
    other_read_bytes: float
    sketch_saves_bytes: int  # what it reads less with a sketch of the output layer

    @classmethod
    def of(cls, model: PreTrainedModel) -> "WeightSizes":
        """Count a model's."""
        config = model.config.get_text_config(decoder=True)
        modules: list[Any] = text_modules(model)
        linear = [
            module.weight for module in modules if isinstance(kernel_for(module), LinearKernel)
        ]
        tables = [module.weight for module in modules if isinstance(module, Embedding)]
        weights = {weight for module in modules for weight in module.parameters(recurse=False)}
        others = weights.difference(linear, tables)
        shares = _read_shares_of_experts(modules, config)
        head = output_layer(model)
        is_capped = getattr(config, "final_logit_softcapping", None) is not None
        has_sketch = isinstance(kernel_for(head), LinearKernel) and not is_capped
        return cls(
            total_bytes=sum(weight.nbytes for weight in model.parameters()),
            linear_count=sum(weight.numel() for weight in linear),
            layer_count=getattr(config, "num_hidden_layers", 0),
            linear_read_count=sum(weight.numel() * shares.get(weight, 1) for weight in linear),
            linear_read_bytes=sum(weight.nbytes * shares.get(weight, 1) for weight in linear),
            other_read_bytes=sum(weight.nbytes * shares.get(weight, 1) for weight in others),
            sketch_saves_bytes=head.weight.nbytes - head.weight.numel() if has_sketch else 0,
        )

    @property
    def coarse_bytes(self) -> float:
        """The memory of a coarse copy."""
        return self.linear_count * _COARSE_BYTES_PER_WEIGHT

    def coarse_forecast(self, *, fuses: bool) -> CoarseForecast:
        """Estimate what a coarse copy costs, and how well it guesses."""
        rest = self.other_read_bytes + _STEP_OVERHEAD_BYTES
        if not fuses:
            rest += self.layer_count * _OVERHEAD_PER_UNFUSED_LAYER * _STEP_OVERHEAD_BYTES
        step = self.linear_read_bytes + rest
        making = self.linear_count * _QUANTISING_BYTES_PER_WEIGHT
        is_large = self.linear_count >= _LARGE_MODEL
        return CoarseForecast(
            acceptance=_ACCEPTANCE_IF_LARGE if is_large else _ACCEPTANCE_IF_SMALL,
            making=making / step,
            step=(self.linear_read_count * _COARSE_BYTES_PER_WEIGHT + rest) / step,
            forgone_sketch=self.sketch_saves_bytes / step,
        )


def _read_shares_of_experts(modules: list[Any], config: PretrainedConfig) -> dict[Tensor, float]:
    """Return, for each weight of an expert or a stack of them, the share that a token reads."""
    top_ks = [getattr(config, name, None) for name in _TOP_K_NAMES]
    top_k = next((number for number in top_ks if isinstance(number, int)), None)
    shares: dict[Tensor, float] = {}
    for module in modules:
        experts = module._modules.get("experts")
        count = (
            len(experts) if isinstance(experts, ModuleList) else getattr(experts, "num_experts", 0)
        )
        if top_k and count:
            shares |= dict.fromkeys(experts.parameters(), min(top_k / count, 1))
    return shares
