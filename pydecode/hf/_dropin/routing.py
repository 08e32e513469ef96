"""The base ``generate()``: transformers prepares the call, and pydecode decodes it."""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Mapping
from typing import Any

import transformers
from packaging.version import Version
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin

from pydecode import _core
from pydecode._engine.resolve import Defaults
from pydecode._inputs.limits import MAX_SAMPLES
from pydecode._inputs.scalars import integer
from pydecode.hf import _internals
from pydecode.hf._dropin.beam_loop import BeamLoop
from pydecode.hf._dropin.call import StandInCall
from pydecode.hf._dropin.extras import Extras
from pydecode.hf._dropin.prepared_call import PreparedCall
from pydecode.hf._dropin.sample_loop import SampleLoop
from pydecode.hf._dropin.views import view_of
from pydecode.hf._model.seq2seq import FusedTwin

_NEWEST_TESTED = "5.27"
_MODES = {"greedy_search", "sample", "beam_search", "beam_sample"}
# Searches that transformers runs as remote code, and the settings that switch them off.
_REMOTE_MODES = {"group_beam_search", "constrained_beam_search"}
_REMOTE_CODE = tuple(f"transformers-community/{mode.replace('_', '-')}" for mode in _REMOTE_MODES)
_REMOTE_SETTINGS = {"num_beam_groups": 1, "diversity_penalty": 0.0, "force_words_ids": None}


def run(model: Any, extras: Extras, kwargs: dict[str, Any]) -> object:
    """Do the work of ``GenerationMixin.generate(model, **kwargs)``."""
    warn_if_untested()
    if kwargs.get("do_sample") is None and _config_turns_sampling_on(model, extras, kwargs):
        kwargs["do_sample"] = True
    if kwargs.get("custom_generate") in _REMOTE_CODE:
        del kwargs["custom_generate"]

    call = _WatchedCall(model, extras, kwargs.get("tokenizer"))
    reason = call.reason_to_hand_back(kwargs)
    if reason is not None:
        hand_back(reason, extras)
        return GenerationMixin.generate(model, **kwargs)
    if call.beam_variant:  # transformers is to prepare a plain beam search
        kwargs |= _REMOTE_SETTINGS
    view = view_of(model, (_internals.GenerateHooks, type(model)), call)
    result = GenerationMixin.generate(view, **kwargs)
    if not call.has_decoded:
        raise RuntimeError(
            f"transformers {transformers.__version__} ran a loop of its own, without pydecode's "
            f"seed and settings. Install transformers {_NEWEST_TESTED}, or a newer pydecode."
        )
    return result


def _config_turns_sampling_on(model: Any, extras: Extras, kwargs: Mapping[str, object]) -> bool:
    """Say whether the call's `config` does. What a generation config says, transformers adds."""
    num_beams = (
        getattr(kwargs.get("generation_config"), "num_beams", None)
        or getattr(model.generation_config, "num_beams", None)
        or 1
    )
    defaults = Defaults(stored={"num_beams": num_beams}, as_transformers=True)
    return defaults.should_sample(extras.config, kwargs)


def warn_if_untested() -> None:
    """Warn, once, if transformers is newer than any release that pydecode is tested with."""
    _warn_once_for(transformers.__version__)


@functools.cache
def _warn_once_for(version: str) -> None:
    if Version(version).release[:2] > Version(_NEWEST_TESTED).release:
        warnings.warn(
            f"pydecode's generate() relies on private parts of transformers, and is tested up to "
            f"{_NEWEST_TESTED}. With {version}, compare a greedy call with the stock one.",
            stacklevel=1,
        )


def hand_back(reason: str, extras: Extras) -> None:
    """Warn that transformers runs this call, or refuse it if that would drop an argument."""
    if extras.asked:
        raise ValueError(
            f"pydecode does not take over {reason}, and transformers does not know "
            f"{', '.join(extras.asked)}. Leave one or the other out."
        )
    message = f"pydecode does not take over {reason}: this call runs as before"
    lost = [name for name, value in extras.keywords.items() if value is not None]
    if lost:
        message += f", without the model's {', '.join(lost)}"
    warnings.warn(f"{message}.", stacklevel=1)


class _WatchedCall(StandInCall):
    """A call that fills itself in, as `GenerateHooks` shows it transformers' preparation."""

    has_decoded = False

    def reason_to_hand_back(self, kwargs: Mapping[str, object]) -> str | None:
        """Say why transformers must run the call. If it need not, note which search it is."""
        if kwargs.get("custom_generate") is not None:
            return "custom_generate"
        if kwargs.get("cache_implementation") == "paged":
            return "paged batching"
        if _internals.has_own_loop(self.model):
            return f"the own decoding loop of {type(self.model).__name__}"
        if _internals.syncs_gpus(self.model, kwargs):
            return "synced_gpus"
        config = _internals.generation_config(self.model, kwargs)
        mode: str = config.get_generation_mode(kwargs.get("assistant_model")).value
        if config.constraints is not None:
            return "constraints"
        if config.is_assistant:
            return "drafting for assisted generation"
        if mode not in _MODES | _REMOTE_MODES:
            return mode.replace("_", " ")
        self._note_search(config, mode)
        return None

    def _note_search(self, config: GenerationConfig, mode: str) -> None:
        self.returns_activations = bool(config.output_attentions or config.output_hidden_states)
        self.returns_cache = bool(config.return_dict_in_generate)
        if mode in _REMOTE_MODES:
            if config.num_beams == 1:
                raise ValueError(
                    "force_words_ids needs a beam search. Pass num_beams=4 and do_sample=False."
                )
            self.beam_variant = {name: getattr(config, name) for name in _REMOTE_SETTINGS}
        # Check these before transformers makes a row for each.
        integer("num_return_sequences", config.num_return_sequences, 1, MAX_SAMPLES)
        integer("num_beams", config.num_beams, 1, _core.MAX_BEAMS)

    # The methods of `HookedCall`

    def encoder(self, *args: Any, **kwargs: Any) -> Any:
        model = self.twin_or_model
        # A fused encoder skips padding, whose keys and values would show in the cache.
        if isinstance(model, FusedTwin) and self.returns_cache:
            model = model.current
        return model.get_encoder(*args, **kwargs)

    def note_inputs(self, inputs: dict[str, Any]) -> None:
        self.unrepeated_inputs = _with_dicts_copied(inputs)

    def config_for_processors(
        self, config: GenerationConfig, arguments: Mapping[str, Any]
    ) -> GenerationConfig:
        self.encoder_ids = arguments.get("encoder_input_ids")
        self.user_processors = list(arguments.get("logits_processor") or ())
        return self.without_extras(config)

    def decode(self, input_ids: Tensor, **kwargs: Any) -> object:
        self.has_decoded = True
        prepared = PreparedCall(self, input_ids, kwargs)
        loop = SampleLoop(prepared) if prepared.config.num_beams == 1 else BeamLoop(prepared)
        return loop.run()


def _with_dicts_copied(value: Any) -> Any:
    """Copy the dicts and model outputs in a value, since repeating the rows changes them."""
    is_model_output = isinstance(value, dict) and dataclasses.is_dataclass(value)
    if type(value) is not dict and not is_model_output:
        return value
    copied = copy.copy(value)
    for key, item in value.items():
        copied[key] = _with_dicts_copied(item)
    return copied
