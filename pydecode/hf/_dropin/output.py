"""What ``return_dict_in_generate`` asks to keep of each step, and the object that holds it."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.generation import utils
from transformers.utils.generic import ModelOutput


def _output_class(*, has_beams: bool, has_encoder: bool) -> type[ModelOutput]:
    if has_beams:
        if has_encoder:
            return utils.GenerateBeamEncoderDecoderOutput
        return utils.GenerateBeamDecoderOnlyOutput
    return utils.GenerateEncoderDecoderOutput if has_encoder else utils.GenerateDecoderOnlyOutput


class StepLog:
    """Collects the fields of the output, most of which grow by one item a step.

    `encoder_outputs` is None for a causal model. Scores and logits are kept on `device`.
    """

    def __init__(
        self,
        config: GenerationConfig,
        encoder_outputs: Mapping[str, object] | None,
        device: torch.device,
    ) -> None:
        self._device = device
        self._returns_dict = bool(config.return_dict_in_generate)
        self._output_class = _output_class(
            has_beams=config.num_beams > 1, has_encoder=encoder_outputs is not None
        )
        self._fields: dict[str, Any] = {}
        self._activation_names: list[str] = []  # the fields that the model's outputs have too
        if not self._returns_dict:
            return
        if config.output_scores:
            self._fields["scores"] = ()
        if config.output_logits:
            self._fields["logits"] = ()
        if config.output_attentions:
            self._keep_activations("attentions", encoder_outputs)
        if config.output_hidden_states:
            self._keep_activations("hidden_states", encoder_outputs)

    def _keep_activations(self, kind: str, encoder_outputs: Mapping[str, object] | None) -> None:
        if encoder_outputs is None:
            names = [kind]
        else:
            self._fields[f"encoder_{kind}"] = encoder_outputs.get(kind)
            names = [f"decoder_{kind}"]
            if kind == "attentions":
                names.append("cross_attentions")
        self._activation_names += names
        self._fields |= dict.fromkeys(names, ())

    @property
    def scores(self) -> tuple[Tensor, ...] | None:
        """The scores so far, if they are kept."""
        return self._fields.get("scores")

    def add_step(self, outputs: object, logits: Tensor) -> None:
        """Keep what was asked for of the model's outputs."""
        if "logits" in self._fields:
            self._fields["logits"] += (logits.to(self._device, torch.float32, copy=True),)
        for name in self._activation_names:
            self._fields[name] += (getattr(outputs, name),)

    def add_scores(self, scores: Tensor) -> None:
        """Keep a step's scores."""
        self._fields["scores"] += (scores.to(self._device),)

    def output(
        self, sequences: Tensor, cache: object, **beam_fields: Tensor | None
    ) -> Tensor | ModelOutput:
        """Return what ``generate()`` does."""
        if not self._returns_dict:
            return sequences
        # The name of the KV cache's field depends on the release.
        names = inspect.signature(self._output_class).parameters
        cache_name = "cache" if "cache" in names else "past_key_values"
        fields = {"sequences": sequences, cache_name: cache, **self._fields, **beam_fields}
        return self._output_class(**fields)
