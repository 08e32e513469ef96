"""From the keywords of a config or a prompt to every setting that its rows run with."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydecode._beam_options import BEAM_ONLY
from pydecode._settings import refuse_stage_keywords, without_stages
from pydecode.config import SamplingConfig
from pydecode.evaluate._request import settings_among
from pydecode.hf._request import Request
from pydecode.hf._settings import ModelDefaults


class Resolved(NamedTuple):
    """A config, the `call` keywords that a whole batch shares, and those of a `row` alone."""

    config: SamplingConfig
    call: dict[str, Any]
    row: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        """Return all of it, as it is stored."""
        return self.row | self.call | self.config.to_dict()


def resolve(model: Any, tokenizer: Any, given: Mapping[str, Any]) -> Resolved:
    """Lay the keywords over their config, or over the model's own settings if they have none."""
    defaults = ModelDefaults(model, tokenizer)
    options = dict(given)
    config = options.pop("config", None)
    if config is None:
        config = defaults.config(options)
        options |= defaults.beam_options(options)
    settings = settings_among(options)
    config = config.replace(**settings)
    beams = options.setdefault("num_beams", 1) > 1
    do_sample = options.pop("do_sample", False if beams else None)
    if do_sample is False:
        refuse_stage_keywords(settings, "in beam search" if beams else "in greedy search")
        config = without_stages(config).replace(temperature=0)
    elif do_sample and config.temperature == 0 and "temperature" not in settings:
        raise ValueError("do_sample=True, but config has temperature 0. Pass a temperature too.")

    stop = options.pop("stop", defaults.stop_strings)
    stop = [stop] if isinstance(stop, str) else stop
    row = {"num_return_sequences": options.pop("num_return_sequences", 1)}
    # None, where the model's own limit counts the prompt too.
    own_limit = defaults.max_new_tokens(0)
    row["max_new_tokens"] = options.pop(
        "max_new_tokens", own_limit if own_limit == defaults.max_new_tokens(1) else None
    )
    if "seed" in options:
        row["seed"] = options.pop("seed")
    # A request with no prompts turns what is given as text into tokens, and adds the EOS ids.
    request = Request(
        model,
        tokenizer,
        [],
        config,
        max_new_tokens=1,
        stop=stop,
        chat=False,
        chat_template_kwargs=None,
        skip_special_tokens=True,
        options=options,
    )
    config = request.config.replace(
        eos_token_id=settings.get("eos_token_id", request.config.eos_token_id)
    )
    call = {"stop": list(stop), "num_beams": options["num_beams"]}
    if beams:
        call |= BEAM_ONLY | {"do_sample": do_sample}
    call |= {name: value for name, value in request.options.items() if name in BEAM_ONLY}
    return Resolved(config, call, row)
