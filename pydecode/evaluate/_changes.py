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
_ADDED_LATER = (*_SECTIONS, "adapters", "weights", "code", "rest", "parts")
_STARTS = ("decoder_start_token_id", "bos_token_id")


def differences(old: Record, new: Record) -> str:
    """Say what differs between two records. It is empty if nothing does."""
    return _joined(_differences(old, new))


def in_run(earlier: Record, run: Record, own_settings: Collection[str]) -> str:
    """Say how a call departs from a stored run. Some prompts give the `own_settings` themselves."""
    old, new = (
        {key: value for key, value in one.items() if key not in (*_COMPARED_APART, *_NO_SETTINGS)}
        for one in (earlier, run)
    )
    changes = list(_differences(old, new))
    changes += _in_model(earlier["model"], run["model"], "model", _left_to_model(run, own_settings))
    for name, config in run["configs"].items():
        if isinstance(stored := earlier["configs"].get(name, config), dict):
            changes += _in_config(name, stored, config, run["seed"])
        else:
            changes += _differences(stored, config, name)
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
    return differences({"attention": new["attention"]} | old, new)


def in_setting(key: str, old: Record, new: Record) -> list[str]:
    """Say how two stored configs differ in one setting, if they do."""
    before, now = old.get(key, _DEFAULTS.get(key)), new.get(key, _DEFAULTS.get(key))
    if key == "json_schema":  # the order of its keys is that of the text
        before, now = json.dumps(before), json.dumps(now)
    if key == "order" and before and now and _stage_names(before) == _stage_names(now):
        return [
            f"the source of the stage {stage['function']!r} has changed, or something that it reads"
            for stored, stage in zip(before, now, strict=True)
            if isinstance(stage, dict) and stage | stored != stage
        ]
    return list(_differences(before, now, key))


def _stage_names(order: Any) -> list[Any]:
    stages = order if isinstance(order, list) else [order]
    return [[stage.get("function")] if isinstance(stage, dict) else stage for stage in stages]


def _in_config(name: str, old: Record, new: Record, seed: int) -> Iterator[str]:
    old, new = {"seed": seed} | old, {"seed": seed} | new
    for key in old | new:
        has_grown = key == "num_return_sequences" and old.get(key) in range(new[key])
        for change in () if has_grown else in_setting(key, old, new):
            yield change if change.startswith("the source") else f"{name}.{change}"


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
    is_rebuilt = old.get("built_by") != new.get("built_by")
    changes: list[str] = []
    labels: list[str] = []
    for key in old | new:
        before, now, where = old.get(key), new.get(key), f"{path}.{key}"
        is_unknown = (
            key in _ADDED_LATER and key not in old and old.keys().isdisjoint(("weights", "rest"))
        )
        if is_unknown or key == "built_by":
            continue
        if key == "amateur" and now is not None:
            changes += _in_model(before, now, where)
        elif key in ("name", "revision", "fingerprint") and "weights" in old and "weights" in new:
            labels += _differences(before, now, where)
        elif not (isinstance(before, dict) and isinstance(now, dict)):
            if key in ("adapters", "amateur") or not isinstance(before or now, dict):
                changes += _in_value(key, before, now, where)
        elif key == "parts":
            for place in before | now:
                changes += _in_model(before.get(place), now.get(place, {}), f"{where}.{place}")
        elif key == "code":
            changes += _in_code(before, now, "" if path == "model" else f" in {path}")
        elif key == "generation_config":
            before, now = ({k: one[k] for k in generation if k in one} for one in (before, now))
            changes += _in_section(before, now, where, is_rebuilt)
        elif not (key == "derived" and is_rebuilt):
            changes += _in_section(before, now, where, is_rebuilt)
    # A model that is the same in all else may have moved, or come by another name.
    return [*labels, *changes] if changes else []


def _in_value(key: str, old: Any, new: Any, path: str) -> Iterable[str]:
    if key == "rest" and old and new and old != new:
        return [f"something that the model's own code reads has changed ({path})"]
    return _differences(old, new, path)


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
