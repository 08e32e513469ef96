"""The defaults that `patch` gives a model: over its generation config, and under a call's."""

import functools
from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig

from pydecode._inputs.call_options import GRAMMARS
from pydecode._inputs.scalars import plain
from pydecode._rows.settings import FIELDS, STAGE_FIELDS, RowSettings, stage_keyword
from pydecode.errors import unknown_setting
from pydecode.hf._dropin.extras import ARGUMENTS, STOCK_FIELDS, replaced_by

_PUBLIC_FIELDS = {name for name in STOCK_FIELDS if name[0] != "_"} - {"transformers_version"}
# A call that gives one of such a set overrides the defaults for all of it.
_ALTERNATIVES = ({"max_new_tokens", "max_length"}, set(GRAMMARS))


def check(defaults: Mapping[str, Any]) -> None:
    """Refuse what no call could take."""
    known = {*FIELDS, *ARGUMENTS, "tokenizer", *_PUBLIC_FIELDS}
    unknown = [name for name in defaults if name not in known]
    if unknown:
        raise unknown_setting(unknown[0], known)
    settings = RowSettings(defaults.get("config"), _settings_among(defaults))
    settings.configs(settings.count or 1)


def added_to(call: Mapping[str, Any], defaults: Mapping[str, Any], model: object) -> dict[str, Any]:
    """Return the keywords that the defaults add to a call with these arguments."""
    of_model = _fields_set_in(getattr(model, "generation_config", None))
    of_passed_config = _asked_by_config(call.get("generation_config"), of_model)
    asked = of_passed_config | dict(call)

    overridden = asked.keys() | replaced_by(asked.get("config"))
    for alternatives in _ALTERNATIVES:
        if not alternatives.isdisjoint(asked):
            overridden |= alternatives
    added = {name: value for name, value in defaults.items() if name not in overridden}
    if added.get("config") is not None:
        # Only a keyword overrides a `config`, so the passed settings must become keywords.
        passed_settings = _settings_among(of_passed_config)
        added |= {name: value for name, value in passed_settings.items() if name not in call}
    return _with_sampling_settled(added, asked, of_model)


def _with_sampling_settled(
    added: dict[str, Any], asked: dict[str, Any], of_model: dict[str, Any]
) -> dict[str, Any]:
    """Let default stages turn sampling on, or drop them if the call does not sample."""
    keywords = added | asked
    in_effect = of_model | keywords
    has_beams = (in_effect.get("num_beams") or 1) > 1
    if keywords.get("do_sample") is None and not has_beams:
        if stage_keyword(_settings_among(added)):
            return added | {"do_sample": True}
    elif not in_effect.get("do_sample"):  # as with a config's stages
        return {name: value for name, value in added.items() if name not in STAGE_FIELDS}
    return added


def _asked_by_config(passed_config: object, of_model: Mapping[str, object]) -> dict[str, Any]:
    """Return what a call asks for through its `generation_config`.

    Pipelines pass a copy of the model's own, of which only the changes are the call's.
    """
    fields = _fields_set_in(passed_config)
    is_copy = (of_model.keys() & _PUBLIC_FIELDS) <= fields.keys()
    if not is_copy:
        return fields
    return {
        name: value for name, value in fields.items() if plain(value) != plain(of_model.get(name))
    }


def _fields_set_in(generation_config: object) -> dict[str, Any]:
    """Return the attributes of a generation config that a new one does not have."""
    attributes = getattr(generation_config, "__dict__", {})
    return {
        name: value
        for name, value in attributes.items()
        if plain(value) not in (None, _stock_values().get(name))
    }


@functools.cache
def _stock_values() -> Mapping[str, object]:
    return vars(GenerationConfig())  # type: ignore[no-untyped-call]


def _settings_among(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name in FIELDS}
