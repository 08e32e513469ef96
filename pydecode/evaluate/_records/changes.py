"""What differs between the record of a stored run and that of a call, in words.

A stored run may lack a key that a later release added. That key is then not compared.
"""

import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from pydecode._rows.settings import STAGE_FIELDS
from pydecode.config import SamplingConfig

Record = dict[str, Any]

_SHOWN = 20
_DEFAULTS = SamplingConfig().to_dict()
_COMPARED_APART = ("model", "configs", "tokenizer")
_NO_SETTINGS = ("environments", "began", "indices", "totals")
_SECTIONS = ("config", "adapter_config", "generation_config", "modules", "derived")
_ADDED_LATER = (
    *_SECTIONS,
    *("adapters", "learned_prompt", "autocast", "weights", "code", "rest", "parts"),
)
_SETS = (
    *("stop", "choices", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids"),
    "dry_sequence_breakers",
)
# A model that is the same in all else may have moved, or may come by another name.
_LABELS = ("name", "revision", "fingerprint")
_STARTS = ("decoder_start_token_id", "bos_token_id")


def between_workers(one: Record, other: Record) -> str:
    """Say what differs in what two workers have loaded, each on its own machine."""
    one, other = (
        json.loads(json.dumps(run | {"model": run["model"] or {}})) for run in (one, other)
    )
    return in_run(one, other, STAGE_FIELDS) or in_tokenizer(one, other)


def in_run(earlier: Record, run: Record, own_settings: Collection[str]) -> str:
    """Say how a call departs from a stored run. Some prompts give the `own_settings` themselves."""
    old, new = (
        {key: value for key, value in one.items() if key not in (*_COMPARED_APART, *_NO_SETTINGS)}
        for one in (earlier, run)
    )
    changes = list(_differences(old, new))
    changes += _in_model(earlier["model"], run["model"], "model", _left_to_model(run, own_settings))
    for name, config in run["configs"].items():
        changes += _in_config(name, earlier["configs"].get(name, config), config, run["seed"])
    return _joined(changes)


def in_tokenizer(earlier: Record, run: Record) -> str:
    """Say what the tokenizer does differently, unless other libraries may be the cause."""
    old, new = earlier.get("tokenizer"), run.get("tokenizer")
    if not (isinstance(old, dict) and new and old.get("built_by") == new["built_by"]):
        return ""
    changed = [key.replace("_", " ") for key in new if old.get(key, new[key]) != new[key]]
    return f"the tokenizer differs in its {', '.join(changed)}" if changed else ""


def in_environment(old: Record, new: Record) -> str:
    """Say what differs in the libraries and the machine."""
    return _joined(_differences({"attention": new["attention"]} | old, new))


def in_setting(key: str, old: Record, new: Record) -> list[str]:
    """Say how two stored configs differ in one setting, if they do."""
    before, now = (canonical(key, config.get(key, _DEFAULTS.get(key))) for config in (old, new))
    if key == "order" and _stage_names(before) == _stage_names(now):
        return []  # `in_stages` compares their code
    return list(_differences(before, now, key))


def in_stages(old: Record, new: Record) -> str:
    """Say which of the user's functions were edited, where two configs name the same ones."""
    before, now = old.get("order"), new.get("order")
    if not now or _stage_names(before) != _stage_names(now):
        return ""
    return _joined(
        f"the source of the stage {stage['function']!r} has changed, or something that it reads"
        for stored, stage in zip(old["order"], now, strict=True)
        if isinstance(stage, dict) and stage | stored != stage
    )


def canonical(key: str, value: Any) -> Any:
    """Return a stored setting in a form that differs only if the setting acts differently."""
    if key == "json_schema":  # the order of its keys is that of the text
        return None if value is None else json.dumps(value)
    if key == "logit_bias" and isinstance(value, dict):
        return dict(sorted(value.items()))
    return sorted(value, key=repr) if key in _SETS and isinstance(value, list) else value


def _stage_names(order: Any) -> list[Any]:
    stages = order if isinstance(order, list) else [order]
    return [[stage.get("function")] if isinstance(stage, dict) else stage for stage in stages]


def _in_config(name: str, old: Record, new: Record, seed: int) -> Iterator[str]:
    old, new = {"seed": seed} | old, {"seed": seed} | new
    for key in old | new:
        has_grown = key == "num_return_sequences" and old.get(key) in range(new[key])
        if not has_grown:
            yield from (f"{name}.{change}" for change in in_setting(key, old, new))
    if edited := in_stages(old, new):
        yield edited


def _left_to_model(run: Record, own_settings: Collection[str]) -> set[str]:
    """Name the settings of the model's generation config that can act, and no stored config has."""
    names = set(_STARTS) if run["model"].get("config", {}).get("is_encoder_decoder") else set()
    if any(config["max_new_tokens"] is None for config in run["configs"].values()):
        names.add("max_length")
    if any(name in own_settings for name in ("do_sample", "seed", *STAGE_FIELDS)):
        names.update(STAGE_FIELDS)  # for a prompt that samples under a greedy config
    return names


def _in_model(old: Any, new: Record, path: str, generation: Collection[str] = ()) -> list[str]:
    """Say how a model differs. Of its generation config, only the `generation` settings count."""
    if not isinstance(old, dict):
        return list(_differences(old, new.get("name"), path))
    has_weights = "weights" in old and "weights" in new
    if old.keys().isdisjoint(("weights", "rest")):  # as 0.1 stored it
        old = {key: new[key] for key in _ADDED_LATER if key in new} | old
    is_rebuilt = old.get("built_by") != new.get("built_by")
    changes: list[str] = []
    labels: list[str] = []
    for key in old | new:
        before, now, where = old.get(key), new.get(key), f"{path}.{key}"
        if before == now or key == "built_by" or (key == "derived" and is_rebuilt):
            continue
        if key in _LABELS and has_weights:
            labels += _differences(before, now, where)
        elif key == "rest":
            changes.append("something that the model's own code reads has changed")
        elif not (isinstance(before, dict) and isinstance(now, dict)):
            changes += _differences(_name_of(before), _name_of(now), where)
        elif key == "amateur":
            changes += _in_model(before, now, where)
        elif key == "parts":
            for place in before | now:
                changes += _in_model(before.get(place), now.get(place, {}), f"{where}.{place}")
        elif key == "code":
            changes += _in_code(before, now, "" if path == "model" else f" in {path}")
        elif key == "generation_config":
            before, now = ({k: one[k] for k in generation if k in one} for one in (before, now))
            changes += _in_section(before, now, where, is_rebuilt)
        else:
            changes += _in_section(before, now, where, is_rebuilt)
    return [*labels, *changes] if changes else []


def _name_of(value: Any) -> Any:
    return value.get("name") if isinstance(value, dict) else value


def _in_section(old: Record, new: Record, path: str, is_rebuilt: bool) -> Iterator[str]:
    for key in old | new:
        before, now = old.get(key), new.get(key)
        is_one_kind = type(before) is type(now) or {type(before), type(now)} == {int, float}
        # Each version of a library has keys of its own, and fills in or reshapes some others.
        if is_one_kind or not is_rebuilt:
            yield from _differences(before, now, f"{path}.{key}")


def _in_code(old: Record, new: Record, where: str) -> Iterator[str]:
    for name in old | new:
        if name not in old:
            yield f"the {name}{where} is new"
        elif name not in new:
            yield f"the {name}{where} is gone"
        elif old[name] != new[name]:
            yield f"the {name}{where} has changed, or something that it reads"


def _differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))
    elif old != new:
        yield f"{path} was {old!r:.200} and is now {new!r:.200}"


def _joined(changes: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(changes))
    more = len(distinct) - _SHOWN
    return "; ".join(distinct[:_SHOWN]) + (f"; and {more} more" if more > 0 else "")
