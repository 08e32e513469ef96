"""What a transformers model says about itself: its limits, and how to call it."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pydecode import _core
from pydecode._inputs.arrays import Array
from pydecode._inputs.per_row import check_counts, unsigned

# How many logits may exist at a time: 128 MiB in float32.
LOGITS_AT_ONCE = 2**25
# The argument and output field of the cache, whose name depends on the transformers release.
_CACHE_NAMES = ("cache", "past_key_values")


class Architecture:
    """A text-generating model, with the facts that stepping it depends on."""

    def __init__(self, model: Any) -> None:
        self.model = model  # what is called
        self.inner = _unwrap(model)
        _check_generates_text(self.inner)
        config = self.inner.config
        self.is_encoder_decoder = bool(config.is_encoder_decoder)
        self.parameters = frozenset(inspect.signature(self.inner.forward).parameters)
        self.cache_name = next((name for name in _CACHE_NAMES if name in self.parameters), None)
        embeddings = self.inner.get_input_embeddings()
        self.vocab_size: int | None = getattr(embeddings, "num_embeddings", None)
        decoder = config if self.is_encoder_decoder else config.get_text_config(decoder=True)
        self.context_length = _context_length(decoder)
        self.rope_switch = _rope_switch(decoder)

    @property
    def device(self) -> torch.device:
        """Where its inputs go. Layers that are offloaded fetch theirs from the host."""
        device: torch.device = self.inner.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def target_vocab_size(self) -> int | None:
        """The number of token ids that its decoder reads, which may differ from its encoder's."""
        head = self.inner.get_output_embeddings() if self.is_encoder_decoder else None
        return getattr(head, "out_features", self.vocab_size)

    @property
    def invocation(self) -> list[int]:
        """The tokens from which on an activated LoRA acts, if the model has one."""
        adapter = getattr(self.model, "active_peft_config", None)
        return list(getattr(adapter, "alora_invocation_tokens", None) or ())

    def tensor(self, ids: Any) -> Tensor:
        """Copy ids to the device of the model's inputs."""
        return torch.tensor(ids, dtype=torch.long, device=self.device)

    def pad(self, rows: Sequence[Sequence[int]], *, left: bool) -> tuple[Tensor, Tensor]:
        """Return the rows as one tensor of ids, and its attention mask."""
        width = max(map(len, rows))
        gaps = (([-1] * (width - len(row)), list(row)) for row in rows)
        ids = self.tensor([gap + row if left else row + gap for gap, row in gaps])
        # M2M100 finds positions by looking for the pad id; to the others any id will do.
        pad = None if left else getattr(self.inner.config, "pad_token_id", None)
        return ids.masked_fill(ids < 0, pad or 0), (ids >= 0).long()

    def run(self, keep: int, **inputs: Any) -> Any:
        """Call the model. Its output has the logits of at least the last `keep` positions."""
        if "logits_to_keep" in self.parameters:
            inputs["logits_to_keep"] = keep
        return self.model(**inputs, return_dict=True)

    def forward(self, cache: Any, *, use_cache: bool = True, **inputs: Any) -> tuple[Tensor, Any]:
        """Return the logits of the last position, and the new cache if the model gave one."""
        if "use_cache" in self.parameters or self.cache_name is not None:
            inputs["use_cache"] = use_cache
        if cache is not None and self.cache_name is not None:
            inputs[self.cache_name] = cache
        output = self.run(1, **inputs)
        return last_logits(output), output.get(self.cache_name) if use_cache else None

    def decoder_start(self) -> int:
        """Return the token with which an encoder-decoder model's output begins."""
        for name in ("decoder_start_token_id", "bos_token_id"):
            for source in (self.inner.generation_config, self.inner.config):
                if (token := getattr(source, name, None)) is not None:
                    return int(token)
        raise ValueError(
            f"{type(self.inner).__name__} does not say how its output begins. "
            "Pass decoder_start_token_id, or set it in the model's generation config."
        )

    def read_starts(self, given: Any, count: int) -> Array | None:
        """Return the first token of each prompt's decoder, if the call names other ones."""
        if given is None:
            return None
        name = "decoder_start_token_id"
        starts = unsigned(name, given, (self.target_vocab_size or _core.MAX_VOCAB) - 1)
        check_counts({name: len(starts)} if starts.ndim else {}, count)
        if (starts == getattr(self.inner.generation_config, name, None)).all():
            return None
        if not self.is_encoder_decoder:
            raise ValueError(f"{name} is for encoder-decoder models. Leave it out.")
        return np.broadcast_to(starts, count)


def last_logits(output: Any) -> Tensor:
    """Return the logits of the last position. A view would keep those of all the others alive."""
    logits: Tensor = output.logits
    return logits[:, -1].clone() if logits.shape[1] > 1 else logits[:, -1]


def _unwrap(model: Any) -> Any:
    """Look through the wrappers that hand every argument on: torch.compile and PEFT."""
    model = getattr(model, "_orig_mod", model)
    peft_config = getattr(model, "active_peft_config", None)
    # Prompt learning adds tokens of its own in each call, so that wrapper is the model.
    if peft_config is not None and not peft_config.is_prompt_learning:
        return model.get_base_model()
    return model


def _check_generates_text(model: Any) -> None:
    name, is_module = type(model).__name__, isinstance(model, torch.nn.Module)
    if not is_module or not hasattr(model, "can_generate"):
        raise TypeError(
            f"model must be a transformers model, got {name}. "
            "Load one with AutoModelForCausalLM.from_pretrained."
        )
    if not model.can_generate():
        raise TypeError(
            f"{name} has no language-modelling head. "
            "Load it with AutoModelForCausalLM or AutoModelForSeq2SeqLM."
        )
    if model.main_input_name != "input_ids":
        raise TypeError(f"{name} reads {model.main_input_name}, but prompts are token ids.")


def ropes_of(config: Any) -> list[tuple[str | None, Mapping[str, Any]]]:
    """Return each kind of RoPE scaling and its parameters, first that of full attention."""
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    parts = [rope.get("full_attention") or rope, *(v for v in rope.values() if isinstance(v, dict))]
    return [(part.get("rope_type", part.get("type")), part) for part in parts]


def _context_length(config: Any) -> int | None:
    length = getattr(config, "max_position_embeddings", getattr(config, "max_seq_len", None))
    if not isinstance(length, int) or length <= 0:
        return None
    # Dynamic scaling is left out: past this length it keeps state that all rows would share.
    kind, rope = ropes_of(config)[0]
    if kind in ("linear", "yarn"):
        trained = rope.get("original_max_position_embeddings") or length
        return max(length, int(trained * (rope.get("factor") or 1)))
    return length


def _rope_switch(config: Any) -> int | None:
    """Return the length past which LongRoPE changes frequencies, for the whole batch at once."""
    kind, rope = ropes_of(config)[0]
    if kind != "longrope":
        return None
    name = "original_max_position_embeddings"
    return int(rope.get(name) or getattr(config, name, None) or config.max_position_embeddings)
