"""The dialects of transformers' generation config, OpenAI's requests, and vLLM's extension."""

from collections.abc import Mapping

from pydecode._inputs.scalars import boolean, show
from pydecode.dialects._dialect import (
    Dialect,
    Settings,
    Specs,
    is_greedy,
    off_above_one,
    off_below,
    with_order,
)
from pydecode.dialects._keys import LACKING_IN_CALL, OF_TRANSFORMERS


def _finish_transformers(requested: Settings, specs: Specs) -> Settings:
    """Add transformers' top-k of 50, and make the settings greedy unless `do_sample` is on."""
    settings: Settings = {"top_k": 50, "top_k_ties": "keep", **requested}
    do_sample = boolean("do_sample", settings.pop("do_sample", False))
    if not do_sample:
        settings["temperature"] = 0
        if not is_greedy(settings):
            settings |= {"dynatemp_range": None, "xtc_probability": None}
    # Models' files say -1 for "has none".
    for name in ("pad_token_id", "eos_token_id"):
        if isinstance(settings.get(name), int) and settings[name] < 0:
            del settings[name]
    return settings


TRANSFORMERS = Dialect(
    renamed={"sequence_bias": "logit_bias"},
    lacking=OF_TRANSFORMERS | {"max_time": LACKING_IN_CALL["max_time"]},
    special=("do_sample",),
    readers={
        **dict.fromkeys(("top_p", "typical_p", "epsilon_cutoff", "eta_cutoff"), off_above_one),
        **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens"), off_below(0)),
    },
    finish=_finish_transformers,
)


def refuse_lacking(settings: Mapping[str, object], source: str, fix: str) -> None:
    """Refuse a setting of transformers that only its own processor can apply.

    `source` says where the settings are from, and a ``{}`` in `fix` stands for the setting's name.
    """
    for name, lacking in TRANSFORMERS.lacking.items():
        if settings.get(name) is not None and lacking.is_on(settings[name]):
            raise ValueError(
                f"{source} has {name}={show(settings[name])}, which only pydecode.hf.generate can "
                f"apply. {fix.format(name)}."
            )


_OPENAI_ORDER = ("temperature", "min_p", "top_k", "top_p")


def _in_openai_order(settings: Settings, specs: Specs) -> Settings:
    return with_order(settings, _OPENAI_ORDER, specs)


OPENAI = Dialect(finish=_in_openai_order)

_VLLM_TAKES_FROM_MODEL = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "skip_special_tokens",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)

VLLM = Dialect(
    renamed={
        "min_tokens": "min_new_tokens",
        "stop_token_ids": "eos_token_id",
        "thinking_token_budget": "thinking_budget",
    },
    readers={"thinking_budget": off_below(0)},
    no_seed=(-1,),
    from_model={name: name for name in _VLLM_TAKES_FROM_MODEL},
    finish=_in_openai_order,
)
