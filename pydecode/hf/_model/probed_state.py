"""All that a probe's verdict on a model depends on."""

from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from pydecode.hf._model.architecture import autocast_dtype

_SCALAR_TYPES = {bool, int, float, str, type(None)}


class ProbedState(NamedTuple):
    """A model is probed again when any of this changes."""

    forwards: list[object]
    scalar_attributes: list[tuple[str, object]]
    weight_classes: set[type]
    config: str
    dtype: torch.dtype
    device: torch.device
    in_core: bool


def state_of(model: PreTrainedModel, in_core: bool) -> ProbedState:
    """Return the state of a model as it is now."""
    modules = list(model.modules())
    scalar_attributes = []
    weight_classes: set[type] = set()
    for module in modules:
        for name, value in vars(module).items():
            if type(value) in _SCALAR_TYPES and name[0] != "_":
                scalar_attributes.append((name, value))
        weight_classes.update(map(type, module._parameters.values()))
    return ProbedState(
        forwards=[type(module).forward for module in modules],
        scalar_attributes=scalar_attributes,
        weight_classes=weight_classes,
        config=repr(vars(model.config)),
        dtype=compute_dtype(model),
        device=model.device,
        in_core=in_core,
    )


def compute_dtype(model: PreTrainedModel) -> torch.dtype:
    """Return the dtype whose rounding the logits show: autocast's, or else the weights'."""
    return autocast_dtype(model) or model.dtype
