"""The base ``generate()``: transformers prepares the call, and pydecode decodes it."""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Mapping
from typing import Any

import transformers
from packaging.version import Version
from transformers import GenerationMixin

from pydecode import _core
from pydecode._engine.resolve import Defaults
from pydecode._inputs.limits import MAX_SAMPLES
from pydecode._inputs.scalars import integer
from pydecode._rows.settings import FIELDS
from pydecode.dialects._dialect import is_greedy
from pydecode.hf import _internals
from pydecode.hf._dropin import rectangle
from pydecode.hf._dropin.extras import Extras
from pydecode.hf._dropin.job import Job, Notes

_NEWEST_TESTED = "5.27"
_MODES = {"greedy_search", "sample", "beam_search", "beam_sample"}
# Searches that transformers runs as remote code, and the settings that switch them off.
_REMOTE_MODES = {"group_beam_search", "constrained_beam_search"}
_REMOTE_CODE = tuple(f"transformers-community/{mode.replace('_', '-')}" for mode in _REMOTE_MODES)
_REMOTE_SETTINGS = {"num_beam_groups": 1, "diversity_penalty": 0.0, "force_words_ids": None}


def run(model: Any, extras: Extras, kwargs: dict[str, Any]) -> Any:
    """Do the work of ``GenerationMixin.generate(model, **kwargs)``."""
    _warn_if_untested(transformers.__version__)
    sources = (kwargs.get("generation_config"), model.generation_config)
    beams = next(filter(None, (getattr(source, "num_beams", None) for source in sources)), 1)
    # What the generation config says on sampling is for transformers to add.
    defaults = Defaults(stored={"num_beams": beams}, as_transformers=True)
    if kwargs.get("do_sample") is None and defaults.samples(extras.config, kwargs):
        kwargs["do_sample"] = True
    if kwargs.get("custom_generate") in _REMOTE_CODE:
        del kwargs["custom_generate"]

    call = _Call(model, extras, kwargs.get("tokenizer"))
    if (reason := call.reason_to_hand_back(kwargs)) is not None:
        hand_back(reason, extras)
        return GenerationMixin.generate(model, **kwargs)
    if call.search:
        kwargs |= _REMOTE_SETTINGS
    view = view_of(model, (_internals.Hooks, type(model)), call)
    result = GenerationMixin.generate(view, **kwargs)
    if not call.has_decoded:
        raise RuntimeError(
            f"transformers {transformers.__version__} ran a loop of its own, without pydecode's "
            f"seed and settings. Install transformers {_NEWEST_TESTED}, or a newer pydecode."
        )
    return result


@functools.cache
def _warn_if_untested(version: str) -> None:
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
    stored = ", ".join(name for name, value in extras.keywords.items() if value is not None)
    how = "as before" + f", without the model's {stored}" * bool(stored)
    warnings.warn(f"pydecode does not take over {reason}: this call runs {how}.", stacklevel=1)


class _Call(Notes):
    """Takes its notes, as the hooks show it transformers' preparation."""

    has_decoded = False

    def reason_to_hand_back(self, kwargs: Mapping[str, Any]) -> str | None:
        """Say why transformers must run the call, or else note which search it is."""
        if kwargs.get("custom_generate") is not None:
            return "custom_generate"
        if kwargs.get("cache_implementation") == "paged":
            return "paged batching"
        if _internals.has_own_loop(self.model):
            return f"the own decoding loop of {type(self.model).__name__}"
        if _internals.syncs_gpus(self.model, kwargs):
            return "synced_gpus"
        config = _internals.generation_config(self.model, kwargs)
        self.inspects = bool(config.output_attentions or config.output_hidden_states)
        mode: str = config.get_generation_mode(kwargs.get("assistant_model")).value
        if config.constraints is not None:
            return "constraints"
        if config.is_assistant:
            return "drafting for assisted generation"
        if mode in _REMOTE_MODES:
            if config.num_beams == 1:
                raise ValueError(
                    "force_words_ids needs a beam search. Pass num_beams=4 and do_sample=False."
                )
            self.search = {name: getattr(config, name) for name in _REMOTE_SETTINGS}
        elif mode not in _MODES:
            return mode.replace("_", " ")
        # Before transformers makes a row for each.
        integer("num_return_sequences", config.num_return_sequences, 1, MAX_SAMPLES)
        integer("num_beams", config.num_beams, 1, _core.MAX_BEAMS)
        return None

    def encoder(self, *args: Any, **kwargs: Any) -> Any:
        return self.fastest.get_encoder(*args, **kwargs)

    def note_inputs(self, inputs: dict[str, Any]) -> None:
        self.unrepeated = _snapshot(inputs)

    def config_for_processors(self, generation_config: Any, arguments: Mapping[str, Any]) -> Any:
        """Return the generation config without the settings that pydecode has taken over."""
        self.encoder_ids = arguments.get("encoder_input_ids")
        self.user_processors = list(arguments.get("logits_processor") or ())
        config, extras = copy.copy(generation_config), self.extras
        if config.min_new_tokens is not None or "min_new_tokens" in extras.names:
            config.min_length = None  # it is overridden, and only says the same again
        for name in extras.names:
            setattr(config, name, None)
        if not config.do_sample:
            extras.refuse_stages()
        elif is_greedy({"temperature": config.temperature}):  # which transformers would refuse
            config.do_sample = False
        elif config.temperature is not None:
            config.temperature = FIELDS["temperature"].clean(config.temperature)
        self.samples = bool(config.do_sample)
        return config

    def decode(self, input_ids: Any, **kwargs: Any) -> Any:
        self.has_decoded = True
        return rectangle.decode(Job(self, input_ids, kwargs))


def _snapshot(value: Any) -> Any:
    """Copy the dicts and model outputs in a value, since the repeat changes them in place."""
    if type(value) is dict or (isinstance(value, dict) and dataclasses.is_dataclass(value)):
        copied = copy.copy(value)
        for key, item in value.items():
            copied[key] = _snapshot(item)
        return copied
    return value


def view_of(model: Any, bases: tuple[type, ...], state: Any) -> Any:
    """Return an object of these bases that shares the model's attributes.

    So a call can override methods without changing the model. The view alone has `state`, as
    ``_pydecode``, so calls in several threads don't meet.
    """
    original: type = type(model)
    view: Any = object.__new__(_subclass(original, bases))
    object.__setattr__(view, "__dict__", vars(model))
    object.__setattr__(view, "_pydecode", state)
    return view


@functools.cache
def _subclass(original: type, bases: tuple[type, ...]) -> type:
    # transformers looks some things up by a class's name and module.
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    return type(original.__name__, bases, {"__slots__": ("_pydecode",), **names})
