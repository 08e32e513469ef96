"""What ``return_dict_in_generate`` asks to keep of each step, and the object that holds it."""

import dataclasses
from typing import Any

import torch
from transformers.generation import utils

# By (beam search, encoder-decoder).
_OUTPUTS: dict[tuple[bool, bool], Any] = {
    (False, False): utils.GenerateDecoderOnlyOutput,
    (False, True): utils.GenerateEncoderDecoderOutput,
    (True, False): utils.GenerateBeamDecoderOnlyOutput,
    (True, True): utils.GenerateBeamEncoderDecoderOutput,
}


class StepLog:
    """The fields of the output that grow by one item a step."""

    def __init__(self, config: Any, encoder_outputs: Any, ids: torch.Tensor) -> None:
        self._device, self._wanted = ids.device, bool(config.return_dict_in_generate)
        encodes = encoder_outputs is not None
        self._type = _OUTPUTS[config.num_beams > 1, encodes]
        self._fields: dict[str, Any] = {}
        self._from_model: list[str] = []
        for name in ("scores", "logits", "attentions", "hidden_states"):
            if not (self._wanted and getattr(config, f"output_{name}")):
                continue
            if name in ("scores", "logits"):
                self._fields[name] = ()
            elif encodes:
                self._fields[f"encoder_{name}"] = encoder_outputs.get(name)
                self._from_model += [f"decoder_{name}"]
                self._from_model += ["cross_attentions"] * (name == "attentions")
            else:
                self._from_model.append(name)
        self._fields |= dict.fromkeys(self._from_model, ())

    @property
    def scores(self) -> tuple[torch.Tensor, ...] | None:
        """The scores so far, if they are kept."""
        return self._fields.get("scores")

    def add_step(self, outputs: Any, logits: torch.Tensor) -> None:
        """Keep what was asked for of the model's outputs."""
        if "logits" in self._fields:
            self._fields["logits"] += (logits.to(self._device, torch.float32, copy=True),)
        for name in self._from_model:
            self._fields[name] += (getattr(outputs, name),)

    def add_scores(self, scores: torch.Tensor) -> None:
        """Keep a step's scores."""
        self._fields["scores"] += (scores.to(self._device),)

    def output(self, sequences: torch.Tensor, cache: Any, **beam_fields: Any) -> Any:
        """Return what ``generate()`` does."""
        if not self._wanted:
            return sequences
        names = {field.name for field in dataclasses.fields(self._type)}
        cache_field = {"cache" if "cache" in names else "past_key_values": cache}
        return self._type(sequences=sequences, **self._fields, **beam_fields, **cache_field)
