"""A config as a run's record holds it: every setting and option that its requests follow.

Stored runs must keep their bytes, so the keys that format 1 has always had keep their places. Any
other option is stored while it is on, and left out while it is off: a run that was made before an
option existed then has the same record as one that does not use it.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydecode._engine.request import Request
from pydecode._inputs.call_options import options_taken_by
from pydecode._inputs.option_kinds import TakenBy
from pydecode._rows.settings import without_stages
from pydecode.evaluate._records.schema import FUNCTION_KEYS, StoredConfig
from pydecode.evaluate._running.spec import RunSpec

if TYPE_CHECKING:
    from pydecode.hf._text.calls import TextModel

# These three describe the records that exist, and so never grow.
_STORED_WITH_BEAMS = (
    *("length_penalty", "length_norm", "early_stopping", "renormalize_logits"),
    *("num_beam_groups", "diversity_penalty", "force_words_ids"),
)
_STORED_APART = (
    *("num_return_sequences", "max_new_tokens", "seed", "stop", "num_beams", "do_sample"),
    *_STORED_WITH_BEAMS,
    *("force_words", "thinking_start", "thinking_end", "thinking_close"),  # as token ids
)
_KEY_ORDER = (
    *("token_healing", "stop_after", "skip_special_tokens", "decoder_start_token_id"),
    *("encoder_no_repeat_ngram_size", "json_schema", "regex", "choices", "guidance_scale"),
    *("negative_prompt", "replacement", "repetition_detection", "max_length"),
    *("chat", "system", "chat_template_kwargs", "logprobs", "top_logprobs", "kept_tokens"),
)
_STORED_WHILE_ON = {
    name: option
    for name, option in options_taken_by(TakenBy.RUN).items()
    if name not in _STORED_APART
}


def stored_config(
    request: Request, options: Mapping[str, Any], text: "TextModel", spec: RunSpec
) -> StoredConfig:
    """Return the stored form of a request that `text` has made of these options."""
    beams = request.beams
    if beams is not None and not beams.replacement:
        beams = None  # stored as samples without replacement, which is what was asked for

    stored: StoredConfig = {
        "num_return_sequences": len(request.samples),
        "max_new_tokens": request.max_new_tokens,
    }
    if "seed" in options:
        stored["seed"] = request.seed
    stored["stop"] = text.stops(options.get("stop"))
    stored["num_beams"] = 1 if beams is None else beams.num_beams
    stored |= {name: options[name] for name in _STORED_WITH_BEAMS if name in options}

    model_settings = text.defaults.model_settings(options.get("config"))
    switched_on = _switched_on(request, options, model_settings, spec)
    stored |= {name: switched_on[name] for name in _key_order(options) if name in switched_on}
    stored |= switched_on  # any that `_KEY_ORDER` lacks, as they are declared

    config = request.config
    if beams is not None:
        stored |= {name: getattr(beams, name) for name in (*_STORED_WITH_BEAMS, "do_sample")}
        stored["force_words_ids"] = beams.words_as_given
        if not beams.do_sample:
            config = without_stages(config, greedy=True)
    stored |= config.to_dict()
    if stored["order"]:  # a user's function is stored as its fingerprint
        stored["order"] = [spec.stages.get(stage, stage) for stage in stored["order"]]
    stored |= {key: spec.stored_function(options[key]) for key in FUNCTION_KEYS if key in options}
    return stored


def _switched_on(
    request: Request,
    options: Mapping[str, Any],
    model_settings: Mapping[str, Any],
    spec: RunSpec,
) -> StoredConfig:
    """Return the options that act on a request, but for those that are stored apart."""
    # The model's generation config may switch these on too.
    values = {
        "token_healing": model_settings.get("token_healing") or None,
        **options,
        "stop_after": options.get("stop_after") or None,
        "decoder_start_token_id": None,
        "encoder_no_repeat_ngram_size": request.encoder_no_repeat_ngram_size,
        "guidance_scale": None if request.guidance is None else request.guidance.scale,
    }
    if request.prompt.is_start_given:
        values["decoder_start_token_id"] = int(request.prompt.history[0])

    # The run's record has these once for all configs, so a config has only what differs.
    run_wide = spec.run_wide_values()
    switched_on: StoredConfig = {}
    for name, option in _STORED_WHILE_ON.items():
        value = values.get(name)
        if name in run_wide:
            is_stored = value is not None and value != run_wide[name]
        else:
            is_stored = option.is_on(value)
        if is_stored:
            switched_on[name] = value
    return switched_on


def _key_order(options: Mapping[str, Any]) -> list[str]:
    """Return `_KEY_ORDER`, in which a guidance scale that the model gave stands further back."""
    order = list(_KEY_ORDER)
    if "guidance_scale" not in options:
        order.remove("guidance_scale")
        order.insert(order.index("max_length"), "guidance_scale")
    return order
