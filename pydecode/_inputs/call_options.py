"""The options of a call that are no settings, each checked into the form that a record holds."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pydecode import _core
from pydecode._inputs import json_files
from pydecode._inputs.fields import FLOAT32_MAX, unquote
from pydecode._inputs.limits import check_text
from pydecode._inputs.scalars import boolean, choice, integer, plain, real, show, suggest

KINDS = ("raw", "processed", "both")  # of logprobs
GRAMMARS = ("json_schema", "regex", "choices")
_SIZES = ("max_pattern_size", "min_pattern_size", "min_count")
_WRAPPER = {"name", "description", "schema", "strict"}  # of OpenAI's, around a schema


def _json_schema(value: Any) -> dict[str, Any]:
    if hasattr(value, "model_json_schema"):  # a pydantic model
        value = value.model_json_schema()
    if isinstance(value, str):
        with json_files.blame("json_schema"):
            value = json_files.parse(value.encode(errors="replace"))
    if isinstance(value, Mapping) and "schema" in value and value.keys() <= _WRAPPER:
        value = value["schema"]  # as a schema, it would allow anything
    if not (value is True or isinstance(value, Mapping)):
        raise TypeError(
            f"json_schema must be a dict, its JSON text or a pydantic model, got {show(value)}."
        )
    check_text("json_schema", value)
    try:
        return {} if value is True else dict(json.loads(json.dumps(dict(value), allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise TypeError(f"json_schema must hold only JSON: {error}.") from None


def _regex(value: Any) -> str:
    if not isinstance(value, str):
        hint = " Pass its .pattern, with any flags inside, like (?i)." * hasattr(value, "pattern")
        raise TypeError(f"regex must be text, got {show(value)}.{hint}")
    check_text("regex", value)
    return value


def _choices(value: Any) -> list[str]:
    is_list = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    items = list(plain(value)) if is_list else []
    if not is_list or not all(isinstance(item, str) for item in items):
        raise TypeError(f'choices must be a list of texts, like ["yes", "no"], got {show(value)}.')
    if not items:
        raise ValueError("choices is empty, so no text could fit. Give at least one.")
    check_text("choices", items)
    return sorted(items) if isinstance(value, set | frozenset) else items


def _guidance_scale(value: Any) -> float:
    if not abs(scale := real("guidance_scale", value)) <= FLOAT32_MAX:
        raise ValueError(f"guidance_scale must be a finite number, got {scale}. 1 switches it off.")
    return scale


def _negative_prompt(value: Any) -> Any:
    is_chat = isinstance(value, list | tuple) and all(isinstance(one, Mapping) for one in value)
    if not (isinstance(value, str) or (is_chat and value)):
        raise TypeError(f"negative_prompt must be text or chat messages, got {show(value)}.")
    check_text("negative_prompt", value)
    return value if isinstance(value, str) else list(map(dict, value))


def _repetition_detection(value: Any) -> dict[str, int]:
    name = "repetition_detection"
    if all(hasattr(value, key) for key in _SIZES):  # vLLM's own object
        value = {key: getattr(value, key) for key in _SIZES}
    if not isinstance(value, Mapping):
        example = '{"max_pattern_size": 20, "min_count": 3}'
        raise TypeError(f"{name} must be a dict like {example}, got {show(value)}.")
    for key in value.keys() - set(_SIZES):
        raise ValueError(
            f"{name} takes {', '.join(_SIZES)}, got {show(key)}.{suggest(key, _SIZES)}"
        )
    most, least, count = (
        integer(f"{key} of {name}", unquote(value.get(key) or 0), 0, _core.MAX_HISTORY)
        for key in _SIZES
    )
    if (least or count) and most < max(least, 1):
        raise ValueError(f"{name} needs a max_pattern_size of at least {max(least, 1)}.")
    if most and count < 2:
        raise ValueError(f"{name} needs a min_count of at least 2: one pattern is no repetition.")
    return dict(zip(_SIZES, (most, max(least, 1), count), strict=True)) if most else {}


READERS: dict[str, Callable[[Any], Any]] = {
    "json_schema": _json_schema,
    "regex": _regex,
    "choices": _choices,
    "guidance_scale": _guidance_scale,
    "negative_prompt": _negative_prompt,
    "replacement": lambda value: boolean("replacement", value),
    "token_healing": lambda value: boolean("token_healing", value),
    "repetition_detection": _repetition_detection,
}


def _system(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"system must be text, got {show(value)}.")
    check_text("system", value)
    return value


def _template_kwargs(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        example = '{"enable_thinking": false}'
        raise TypeError(f"chat_template_kwargs must be a dict like {example}, got {show(value)}.")
    check_text("chat_template_kwargs", value)
    return dict(value)


# How a prompt becomes ids, and what is reported of each step.
CHAT = ("chat", "system", "chat_template_kwargs")
REPORTED = ("logprobs", "top_logprobs", "kept_tokens")
TEXT_READERS: dict[str, Callable[[Any], Any]] = {
    "chat": lambda value: boolean("chat", value),
    "system": _system,
    "chat_template_kwargs": _template_kwargs,
    "logprobs": lambda value: choice("logprobs", value, KINDS),
    "top_logprobs": lambda value: integer("top_logprobs", value, 0, _core.MAX_VOCAB),
    "kept_tokens": lambda value: boolean("kept_tokens", value),
}

# What `generate` passes on only to a beam search, with the value at which each does nothing.
BEAM_ONLY: dict[str, Any] = {
    "length_penalty": 1.0,
    "length_norm": "power",
    "early_stopping": False,
    "renormalize_logits": False,
    "num_beam_groups": 1,
    "diversity_penalty": 0.0,
    "force_words_ids": None,
}
# The values, besides None, at which options do nothing.
OFF = {
    **BEAM_ONLY,
    "num_beams": 1,
    "guidance_scale": 1,
    "replacement": True,
    "token_healing": False,
    "repetition_detection": {},
    "stop": [],
    "stop_after": 0,
    "skip_special_tokens": True,
    "encoder_no_repeat_ngram_size": 0,
    "kept_tokens": False,
}


def switched_on(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that do not just restate a default."""
    return {name: value for name, value in options.items() if value != OFF.get(name)}


def one_grammar(options: Mapping[str, Any]) -> str | None:
    """Name the option that says what the text must fit, if there is one."""
    given = [name for name in GRAMMARS if options.get(name) is not None]
    if len(given) > 1:
        raise ValueError(f"{' and '.join(given)} each say what the whole text must be. Keep one.")
    return given[0] if given else None


def laid_over(base: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Return one call's options under another's.

    A grammar or a length limit replaces one of any kind, and one beam replaces a whole beam
    search. The options of the chat template are replaced one by one.
    """
    replaced: list[str] = []
    if one_grammar(own):
        replaced += GRAMMARS
    if "max_new_tokens" in own or "max_length" in own:
        replaced += ["max_new_tokens", "max_length"]
    if own.get("num_beams") == 1 and base.get("num_beams", 1) > 1:
        replaced += [*BEAM_ONLY, "force_words"]
    options = {name: value for name, value in base.items() if name not in replaced} | dict(own)
    if (name := "chat_template_kwargs") in base and name in own:
        options[name] = base[name] | own[name]
    return options
