"""The sizes of a model's weights, and what follows from them for a 4-bit copy."""

from typing import Any, NamedTuple

from torch.nn import Embedding
from transformers import PreTrainedModel

from pydecode._engine.runners.packing import CoarseForecast
from pydecode.hf._model.architecture import output_layer
from pydecode.hf._model.kernels import LinearKernel, kernel_for

_COARSE_BYTES_PER_WEIGHT = 4.5 / 8
# On few rows, a step takes about as long as reading its weights from memory. These two are times
# too, as the bytes that could be read meanwhile: the rest of a step, and quantising one weight.
_STEP_OVERHEAD_BYTES = 100e6
_QUANTISING_BYTES_PER_WEIGHT = 24
# A larger model loses less in 4 bits. One with so many weights counts as large.
_LARGE_MODEL = 300e6
_ACCEPTANCE_IF_SMALL, _ACCEPTANCE_IF_LARGE = 0.85, 0.9


class WeightSizes(NamedTuple):
    """A model's weights. One that is tied counts once."""

    total_bytes: int
    # Those of the linear layers that have a kernel, which a coarse copy quantises.
    linear_count: int
    linear_bytes: int
    other_read_bytes: int  # the others that each step reads: all but the embeddings
    sketch_saves_bytes: int  # what a step reads less with a sketch of the output layer

    @classmethod
    def of(cls, model: PreTrainedModel) -> "WeightSizes":
        """Count a model's."""
        modules: list[Any] = list(model.modules())
        linear = [
            module.weight for module in modules if isinstance(kernel_for(module), LinearKernel)
        ]
        tables = [module.weight for module in modules if isinstance(module, Embedding)]
        counted = {id(weight) for weight in linear + tables}
        head = output_layer(model)
        has_sketch = isinstance(kernel_for(head), LinearKernel)
        weights = list(model.parameters())
        return cls(
            total_bytes=sum(weight.nbytes for weight in weights),
            linear_count=sum(weight.numel() for weight in linear),
            linear_bytes=sum(weight.nbytes for weight in linear),
            other_read_bytes=sum(weight.nbytes for weight in weights if id(weight) not in counted),
            sketch_saves_bytes=head.weight.nbytes - head.weight.numel() if has_sketch else 0,
        )

    @property
    def coarse_bytes(self) -> float:
        """The memory of a coarse copy."""
        return self.linear_count * _COARSE_BYTES_PER_WEIGHT

    def coarse_forecast(self) -> CoarseForecast:
        """Estimate what a coarse copy costs, and how well it guesses."""
        rest = self.other_read_bytes + _STEP_OVERHEAD_BYTES
        step = self.linear_bytes + rest
        making = self.linear_count * _QUANTISING_BYTES_PER_WEIGHT
        is_large = self.linear_count >= _LARGE_MODEL
        return CoarseForecast(
            acceptance=_ACCEPTANCE_IF_LARGE if is_large else _ACCEPTANCE_IF_SMALL,
            making=making / step,
            step=(self.coarse_bytes + rest) / step,
            forgone_sketch=self.sketch_saves_bytes / step,
        )
