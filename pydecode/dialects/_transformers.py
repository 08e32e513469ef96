"""A model's generation config."""

from pydecode._inputs.scalars import boolean
from pydecode.dialects._dialect import Dialect, Lacking, Settings, Specs, is_greedy


def _finish(given: Settings, specs: Specs) -> Settings:
    settings: Settings = {"top_k": 50, "top_k_ties": "keep", **given}
    if not boolean("do_sample", settings.pop("do_sample", False)):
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
    lacking={
        "encoder_repetition_penalty": Lacking(1),
        "encoder_no_repeat_ngram_size": Lacking(0),
        "exponential_decay_length_penalty": Lacking(),
        "guidance_scale": Lacking(1),
        "penalty_alpha": Lacking(0),
        "dola_layers": Lacking(),
        "watermarking_config": Lacking(),
        "remove_invalid_values": Lacking(False),
    },
    special=("do_sample",),
    finish=_finish,
)
