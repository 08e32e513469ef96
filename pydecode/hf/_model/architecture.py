"""What a transformers model says about itself: its limits, and how to call it."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from pydecode import _core
from pydecode._inputs.arrays import Array
from pydecode._inputs.per_row import check_counts, unsigned

# How many logits may exist at a time: 128 MiB in float32.
LOGITS_AT_ONCE = 2**25
# The argument and output field of the cache, whose name depends on the transformers release.
_CACHE_NAMES = ("cache", "past_key_values")
_MAMBA_CACHE_NAME = "cache_params"  # in transformers 4
_PADDING = -1  # marks padding in a batch until the attention mask is made


class Architecture:
    """A text-generating model, with the facts that stepping it depends on.

    A pickled `hf.Model` holds these attributes, so their names are a stored format.

    Attributes
    ----------
    model
        What is called: the model as the user passed it, in any wrapper, or a `KernelTwin`.
    inner
        The transformers model inside the wrappers of torch.compile and PEFT.
    parameters
        The names of the arguments that its `forward` takes.
    cache_name
        The argument that takes its KV cache, if it has one.
    rope_switch
        The length past which LongRoPE changes its frequencies, if the model has that.
    """

    def __init__(self, model: object) -> None:
        self.model: Any = model
        self.inner: PreTrainedModel = _unwrap(model)
        _check_generates_text(self.inner)
        config = self.inner.config
        self.is_encoder_decoder = bool(config.is_encoder_decoder)
        self.parameters = frozenset(inspect.signature(self.inner.forward).parameters)
        self.cache_name = next((name for name in _CACHE_NAMES if name in self.parameters), None)
        embeddings = self.inner.get_input_embeddings()
        self.vocab_size: int | None = getattr(embeddings, "num_embeddings", None)
        decoder_config = config if self.is_encoder_decoder else config.get_text_config(decoder=True)
        self.context_length = _context_length(decoder_config)
        self.rope_switch = _rope_switch(decoder_config)

    @property
    def device(self) -> torch.device:
        """Where its inputs go. Layers that are offloaded fetch theirs from the host."""
        device = self.inner.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def target_vocab_size(self) -> int | None:
        """The number of token ids that its decoder reads, which may differ from its encoder's."""
        if not self.is_encoder_decoder:
            return self.vocab_size
        return getattr(output_layer(self.inner), "out_features", self.vocab_size)

    @property
    def invocation(self) -> list[int]:
        """The invocation tokens of an activated LoRA, from which on it acts. Otherwise empty."""
        adapter = getattr(self.model, "active_peft_config", None)
        return list(getattr(adapter, "alora_invocation_tokens", None) or ())

    @property
    def cache_argument(self) -> str | None:
        """The argument that takes its KV cache or its recurrent state, if it has either."""
        if self.cache_name is None and _MAMBA_CACHE_NAME in self.parameters:
            return _MAMBA_CACHE_NAME
        return self.cache_name

    @property
    def has_state_in_modules(self) -> bool:
        """Whether it is RecurrentGemma, whose modules keep a state even in a call with no cache."""
        return self.inner.config.model_type == "recurrent_gemma"

    def prepared_cache(self, ids: Tensor) -> Any:
        """Return the empty cache that the model would make for these rows in ``generate()``."""
        positions = self.cache_positions(0, ids.shape[1])
        prepare: Any = self.inner.prepare_inputs_for_generation
        return prepare(ids, cache_position=positions, use_cache=True).get(self.cache_argument)

    def cache_positions(self, start: int, end: int) -> Tensor:
        """Return the `cache_position` of some columns, which transformers 4 takes."""
        positions = torch.arange(start, end, device=self.device)
        if start and self.cache_argument == _MAMBA_CACHE_NAME:
            # Mamba's cache puts an earlier position in the wrong place of its convolution's state.
            return positions.clamp(min=getattr(self.inner.config, "conv_kernel", 0))
        return positions

    def tensor(self, ids: ArrayLike) -> Tensor:
        """Copy ids to the device of the model's inputs."""
        return torch.tensor(ids, dtype=torch.long, device=self.device)

    def pad(self, rows: Sequence[Sequence[int]], *, left: bool) -> tuple[Tensor, Tensor]:
        """Return the rows as one tensor of ids, padded on the left or the right, and its mask."""
        width = max(map(len, rows))
        padded_rows = []
        for row in rows:
            padding = [_PADDING] * (width - len(row))
            padded_rows.append([*padding, *row] if left else [*row, *padding])
        ids = self.tensor(padded_rows)
        # M2M100 finds positions by looking for the pad id; to the others any id will do.
        pad_id = None if left else getattr(self.inner.config, "pad_token_id", None)
        return ids.masked_fill(ids < 0, pad_id or 0), (ids >= 0).long()

    def whole_rows(
        self, rows: Sequence[Sequence[int]], encoder_rows: Sequence[Sequence[int]]
    ) -> dict[str, Tensor]:
        """Return the inputs that hold these rows, padded on the right, with any encoder's."""
        ids, mask = self.pad(rows, left=False)
        if not self.is_encoder_decoder:
            # A causal model's pad id can lie outside its vocabulary, and any id will do.
            return {"input_ids": ids.masked_fill(mask == 0, 0), "attention_mask": mask}
        encoder_ids, encoder_mask = self.pad(encoder_rows, left=False)
        return {"input_ids": encoder_ids, "attention_mask": encoder_mask, "decoder_input_ids": ids}

    def run(self, keep: int, **inputs: Any) -> Any:
        """Call the model, and return its output.

        That has the logits of at least the last `keep` positions, or of all if `keep` is 0.
        """
        if "logits_to_keep" in self.parameters:
            inputs["logits_to_keep"] = keep
        if inputs.get("use_cache") is False and _is_wrong_without_cache(self.inner):
            inputs["use_cache"] = True  # it makes a new one for this call
        with self.from_no_state():
            return self.model(**inputs, return_dict=True)

    @contextlib.contextmanager
    def from_no_state(self) -> Iterator[None]:
        """Let a call neither find nor leave the state that `has_state_in_modules` tells of.

        In transformers 4.57, that state makes a later call with another number of rows fail.
        """
        holders = []
        if self.has_state_in_modules:
            modules = map(vars, self.inner.modules())
            holders = [attributes for attributes in modules if "recurrent_states" in attributes]
        found = [attributes["recurrent_states"] for attributes in holders]
        for attributes in holders:
            attributes["recurrent_states"] = None
        try:
            yield
        finally:
            for attributes, states in zip(holders, found, strict=True):
                attributes["recurrent_states"] = states

    def forward(
        self, cache: object, *, use_cache: bool = True, **inputs: Any
    ) -> tuple[Tensor, Any]:
        """Return the logits of the last position, and the new KV cache if the model gave one."""
        name = self.cache_argument
        if "use_cache" in self.parameters or name is not None:
            inputs["use_cache"] = use_cache
        if cache is not None and name is not None:
            inputs[name] = cache
        output = self.run(keep=1, **inputs)
        new_cache = output.get(name) if use_cache else None
        return last_logits(output), new_cache

    def decoder_start(self) -> int:
        """Return the token with which an encoder-decoder model's output begins."""
        for name in ("decoder_start_token_id", "bos_token_id"):
            for config in (self.inner.generation_config, self.inner.config):
                token = getattr(config, name, None)
                if token is not None:
                    return int(token)
        raise ValueError(
            f"{type(self.inner).__name__} does not say how its output begins. "
            "Pass decoder_start_token_id, or set it in the model's generation config."
        )

    def read_starts(self, start_ids: object, prompt_count: int) -> Array | None:
        """Check a call's `decoder_start_token_id`, and return it as one id for each prompt.

        Return None if the call gives none, or only repeats the model's own.
        """
        if start_ids is None:
            return None
        name = "decoder_start_token_id"
        largest_id = (self.target_vocab_size or _core.MAX_VOCAB) - 1
        starts = unsigned(name, start_ids, largest_id)
        check_counts({name: len(starts)} if starts.ndim else {}, prompt_count)
        if (starts == getattr(self.inner.generation_config, name, None)).all():
            return None
        if not self.is_encoder_decoder:
            raise ValueError(f"{name} is for encoder-decoder models. Leave it out.")
        return np.broadcast_to(starts, prompt_count)


def last_logits(output: Any) -> Tensor:
    """Return the logits of the last position, from a model's output."""
    logits: Tensor = output.logits
    if logits.shape[1] > 1:
        return logits[:, -1].clone()  # a view would keep the logits of all positions alive
    return logits[:, -1]


def output_layer(model: Any) -> Any:
    """Return the module that turns a model's hidden states into logits, or else None."""
    return model.get_output_embeddings()


def autocast_dtype(model: PreTrainedModel) -> torch.dtype | None:
    """Return the dtype to which autocast casts a model's products just now, if it is on."""
    device_type = model.device.type
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def _is_wrong_without_cache(model: PreTrainedModel) -> bool:
    """Say whether a model may need a KV cache even to read a whole row in one call.

    Gemma 3n's later layers reuse the keys and values of earlier ones. transformers 4.57 passes them
    on in the cache, and if there is none, silently computes others.
    """
    return model.config.model_type in ("gemma3n", "gemma3n_text")


def _unwrap(model: Any) -> Any:
    """Look through the wrappers that hand every argument on: torch.compile and PEFT."""
    model = getattr(model, "_orig_mod", model)
    peft_config = getattr(model, "active_peft_config", None)
    # Prompt learning adds tokens of its own in each call, so that wrapper is the model.
    if peft_config is not None and not peft_config.is_prompt_learning:
        return model.get_base_model()
    return model


def _check_generates_text(model: Any) -> None:
    class_name = type(model).__name__
    is_module = isinstance(model, torch.nn.Module)
    if not is_module or not hasattr(model, "can_generate"):
        raise TypeError(
            f"model must be a transformers model, got {class_name}. "
            "Load one with AutoModelForCausalLM.from_pretrained."
        )
    if not model.can_generate():
        raise TypeError(
            f"{class_name} has no language-modelling head. "
            "Load it with AutoModelForCausalLM or AutoModelForSeq2SeqLM."
        )
    if model.main_input_name != "input_ids":
        raise TypeError(f"{class_name} reads {model.main_input_name}, but prompts are token ids.")


class RopeScaling(NamedTuple):
    """How a model stretches its rotary position embedding."""

    kind: str | None  # transformers' `rope_type`, such as "yarn"
    parameters: Mapping[str, Any]


def rope_scalings(config: PretrainedConfig) -> list[RopeScaling]:
    """Return the RoPE scaling of each type of layer. That of full attention comes first."""
    # transformers 5 has the first name, and may nest one dict for each type of layer in it.
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    nested = [value for value in rope.values() if isinstance(value, dict)]
    full_attention = rope.get("full_attention") or rope
    return [
        RopeScaling(parameters.get("rope_type", parameters.get("type")), parameters)
        for parameters in (full_attention, *nested)
    ]


def _context_length(config: PretrainedConfig) -> int | None:
    """Return the most positions that a model can read, if its config states a limit."""
    length = getattr(config, "max_position_embeddings", getattr(config, "max_seq_len", None))
    if not isinstance(length, int) or length <= 0:
        return None
    # Dynamic scaling is left out: past this length it keeps state that all rows would share.
    rope = rope_scalings(config)[0]
    if rope.kind in ("linear", "yarn"):
        trained_length = rope.parameters.get("original_max_position_embeddings") or length
        factor = rope.parameters.get("factor") or 1
        return max(length, int(trained_length * factor))
    return length


def _rope_switch(config: PretrainedConfig) -> int | None:
    """Return the length past which LongRoPE changes frequencies, for the whole batch at once."""
    rope = rope_scalings(config)[0]
    if rope.kind != "longrope":
        return None
    name = "original_max_position_embeddings"
    trained_length = rope.parameters.get(name) or getattr(config, name, None)
    return int(trained_length or config.max_position_embeddings)
