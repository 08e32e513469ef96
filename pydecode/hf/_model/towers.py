"""The towers of a multimodal model: its encoders of images and audio, which text never runs."""

from collections.abc import Iterator

from torch.nn import Module
from transformers import PreTrainedModel


def towers_of(model: Module) -> list[Module]:
    """Return the models within a decoder-only model that are no part of its text side."""
    if not isinstance(model, PreTrainedModel):
        return []
    text_config = model.config.get_text_config(decoder=True)
    if text_config is model.config:
        return []
    return list(_towers_below(model, type(text_config)))


def _towers_below(module: Module, text_config_class: type) -> Iterator[Module]:
    for child in module.children():
        if type(getattr(child, "config", None)) is text_config_class:
            continue
        if isinstance(child, PreTrainedModel) and not _has_text_side(child, text_config_class):
            yield child
        else:
            yield from _towers_below(child, text_config_class)


def _has_text_side(model: Module, text_config_class: type) -> bool:
    return any(type(vars(module).get("config")) is text_config_class for module in model.modules())


def text_modules(model: Module) -> list[Module]:
    """Return a model's modules, less those of its towers."""
    passed_over = set(towers_of(model))
    return [module for _, module in model.named_modules(memo=passed_over)]
