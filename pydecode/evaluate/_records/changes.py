"""What differs between the record of a stored run and that of a call, in words.

Each function returns "" or nothing if there is no difference. A stored run may lack a key that a
later release added. That key is then not compared.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from pydecode._rows.settings import STAGE_FIELDS
from pydecode.config import SamplingConfig
from pydecode.evaluate._records.schema import (
    FUNCTION_KEYS,
    Environment,
    RunHistory,
    RunSettings,
    StoredConfig,
    StoredModel,
)

_CHANGES_SHOWN = 20
_DEFAULT_SETTINGS = SamplingConfig().to_dict()
_COMPARED_APART = ("model", "configs", "tokenizer")
# The settings whose items may come in any order.
_UNORDERED = (
    *("stop", "choices", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids"),
    "dry_sequence_breakers",
)
_MODEL_KEYS_SINCE_0_1 = (
    *("config", "adapter_config", "generation_config", "modules", "derived"),
    *("adapters", "learned_prompt", "autocast", "weights", "code", "rest", "parts"),
)
# A model that is the same in all else may have moved, or may come by another name.
_MODEL_LABELS = ("name", "revision", "fingerprint")


def between_workers(first: RunSettings, second: RunSettings) -> str:
    """Say what differs in what two workers have loaded, each on its own machine."""
    first, second = as_stored(first), as_stored(second)
    return in_run(first, second, row_settings=STAGE_FIELDS) or in_tokenizer(first, second)


def as_stored(settings: RunSettings) -> RunSettings:
    """Return a run's settings as they would be read back from JSON, with lists for tuples."""
    stored: RunSettings = json.loads(json.dumps(settings))
    return stored


def in_run(old: RunSettings, new: RunSettings, row_settings: Collection[str]) -> str:
    """Say how a call departs from a stored run. Some prompts give the `row_settings` themselves."""
    changes = list(_differences(_run_wide_settings(old), _run_wide_settings(new)))
    acting = _acting_model_settings(new, row_settings)
    changes += _in_model(old["model"], new["model"], "model", acting)
    for name, config in new["configs"].items():
        changes += _in_config(name, old["configs"].get(name, config), config, new["seed"])
    return _joined(changes)


def in_tokenizer(old: RunSettings, new: RunSettings) -> str:
    """Say what the tokenizer does differently, unless other libraries may be the cause."""
    before, now = old.get("tokenizer"), new.get("tokenizer")
    if not isinstance(before, dict) or not now or before.get("built_by") != now["built_by"]:
        return ""
    changed = [key.replace("_", " ") for key in now if key in before and before[key] != now[key]]
    return f"the tokenizer differs in its {', '.join(changed)}" if changed else ""


def in_environment(old: Environment, new: Environment) -> str:
    """Say what differs in the libraries and the machine."""
    before = {"attention": new["attention"]} | dict(old)  # a key that 0.1 did not store
    return _joined(_differences(before, new))


def _run_wide_settings(run: RunSettings) -> dict[str, object]:
    left_out = (*_COMPARED_APART, *RunHistory.__annotations__)
    return {key: value for key, value in run.items() if key not in left_out}


# Configs


def _in_config(name: str, old: StoredConfig, new: StoredConfig, run_seed: int) -> Iterator[str]:
    old = {"seed": run_seed} | old
    new = {"seed": run_seed} | new
    for key in old | new:
        has_more_samples = key == "num_return_sequences" and old.get(key) in range(new[key])
        if not has_more_samples:
            yield from (f"{name}.{change}" for change in in_setting(key, old, new))
    if edited := in_functions(old, new):
        yield edited


def in_setting(key: str, old: StoredConfig, new: StoredConfig) -> list[str]:
    """Say how two stored configs differ in one setting."""
    default = _DEFAULT_SETTINGS.get(key)
    before = canonical(key, old.get(key, default))
    now = canonical(key, new.get(key, default))
    if key == "order" and _stage_names(before) == _stage_names(now):
        return []  # `in_functions` compares their code
    if key in FUNCTION_KEYS:
        before, now = _function_name(before), _function_name(now)
    return list(_differences(before, now, key))


def in_functions(old: StoredConfig, new: StoredConfig) -> str:
    """Say which of the user's functions were edited, where two configs name the same ones."""
    pairs: list[tuple[str, Any, Any]] = [
        (key, old.get(key), new.get(key))
        for key in FUNCTION_KEYS
        if _function_name(old.get(key)) == _function_name(new.get(key))
    ]
    if new.get("order") and _stage_names(old.get("order")) == _stage_names(new["order"]):
        pairs += [("stage", *stages) for stages in zip(old["order"], new["order"], strict=True)]
    changes = []
    for role, before, now in pairs:
        are_users = isinstance(before, dict) and isinstance(now, dict)
        # Only the hashes that were stored count, and 0.1 stored one of the two.
        if are_users and not before.items() <= now.items():
            changes.append(
                f"the source of the {role} {now['function']!r} has changed, or something that it "
                "reads, such as a global that holds the time or a temporary folder"
            )
    return _joined(changes)


def _function_name(stored: object) -> object:
    return stored.get("function") if isinstance(stored, dict) else stored


def canonical(key: str, value: object) -> object:
    """Return a stored setting in a form that differs only if the setting acts differently."""
    if key == "json_schema" and value is not None:  # the order of its keys is that of the text
        return json.dumps(value)
    if key == "logit_bias" and isinstance(value, dict):
        return dict(sorted(value.items()))
    if key in _UNORDERED and isinstance(value, list):
        return sorted(value, key=repr)
    return value


def _stage_names(order: object) -> list[object]:
    """Return an order without its hashes. A user's function differs from a stage of its name."""
    stages = order if isinstance(order, list) else [order]
    return [
        ("function", stage.get("function")) if isinstance(stage, dict) else stage
        for stage in stages
    ]


# Models


def _acting_model_settings(run: RunSettings, row_settings: Collection[str]) -> set[str]:
    """Name the settings of the model's generation config that can act, and no stored config has."""
    names: set[str] = set()
    if run["model"].get("config", {}).get("is_encoder_decoder"):
        names.update(("decoder_start_token_id", "bos_token_id"))
    if any(config["max_new_tokens"] is None for config in run["configs"].values()):
        names.add("max_length")
    if may_turn_sampling_on(row_settings):
        names.update(STAGE_FIELDS)
    return names


def may_turn_sampling_on(row_settings: Collection[str]) -> bool:
    """Say whether a prompt with some of these settings may sample under a greedy config."""
    return any(name in row_settings for name in ("do_sample", "seed", *STAGE_FIELDS))


def _in_model(old: object, new: StoredModel, path: str, acting: Collection[str] = ()) -> list[str]:
    """Say how a model differs. Of its generation config, only the settings in `acting` count."""
    if not isinstance(old, dict):  # the stored run has no such part
        return list(_differences(old, new.get("name"), path))
    both_hash_all_weights = "weights" in old and "weights" in new
    # Since 0.1, a model has a hash of all its weights, or a user's code has a second hash.
    is_from_0_1 = "weights" not in old and "rest" not in old
    if is_from_0_1:  # what it did not store is taken to be unchanged
        old = {key: new[key] for key in _MODEL_KEYS_SINCE_0_1 if key in new} | old
    # Other libraries, or another device, derive other buffers and classes from the same files.
    is_rebuilt = old.get("built_by") != new.get("built_by")
    ignored_keys = ("built_by", "derived") if is_rebuilt else ()

    label_changes: list[str] = []
    changes: list[str] = []
    for key in old | new:
        before, now = old.get(key), new.get(key)
        if before == now or key in ignored_keys:
            continue
        if key in _MODEL_LABELS and both_hash_all_weights:
            label_changes += _differences(before, now, f"{path}.{key}")
        else:
            changes += _in_model_key(key, before, now, path, acting=acting, is_rebuilt=is_rebuilt)
    if not changes:  # another name alone is no change, but it helps to explain one
        return []
    return label_changes + changes


def _in_model_key(
    key: str,
    old: object,
    new: object,
    model_path: str,
    *,
    acting: Collection[str],
    is_rebuilt: bool,
) -> Iterator[str]:
    """Say how two values of one key of a model differ."""
    path = f"{model_path}.{key}"
    if key == "rest":
        yield "something that the model's own code reads has changed"
    elif not (isinstance(old, dict) and isinstance(new, dict)):
        yield from _differences(_name_if_a_model(old), _name_if_a_model(new), path)
    elif key == "amateur":
        yield from _in_model(old, new, path)
    elif key == "parts":
        for number in old | new:
            yield from _in_model(old.get(number), new.get(number, {}), f"{path}.{number}")
    elif key == "code":
        yield from _in_code(old, new, "" if model_path == "model" else f" in {model_path}")
    elif key == "generation_config":
        old_acting = {name: old[name] for name in acting if name in old}
        new_acting = {name: new[name] for name in acting if name in new}
        yield from _in_section(old_acting, new_acting, path, is_rebuilt=is_rebuilt)
    else:
        yield from _in_section(old, new, path, is_rebuilt=is_rebuilt)


def _name_if_a_model(value: object) -> object:
    return value.get("name") if isinstance(value, dict) else value


def _in_section(
    old: dict[str, Any], new: dict[str, Any], path: str, *, is_rebuilt: bool
) -> Iterator[str]:
    """Say how a model's config, or another flat dict of its settings, differs."""
    for key in old | new:
        before, now = old.get(key), new.get(key)
        is_same_type = type(before) is type(now) or {type(before), type(now)} == {int, float}
        # Each version of a library has keys of its own, and fills in or reshapes some others.
        if is_same_type or not is_rebuilt:
            yield from _differences(before, now, f"{path}.{key}")


def _in_code(old: Mapping[str, str], new: Mapping[str, str], where: str) -> Iterator[str]:
    """Say which hooks and patches differ, given the hash of each."""
    for name in {**old, **new}:
        if name not in old:
            yield f"the {name}{where} is new"
        elif name not in new:
            yield f"the {name}{where} is gone"
        elif old[name] != new[name]:
            yield f"the {name}{where} has changed, or something that it reads"


# Wording


def _differences(old: object, new: object, path: str = "") -> Iterator[str]:
    """Yield each value that differs between two JSON values, under its dotted path."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))
    elif old != new:
        yield f"{path} was {old!r:.200} and is now {new!r:.200}"


def _joined(changes: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(changes))
    shown = distinct[:_CHANGES_SHOWN]
    if len(distinct) > len(shown):
        shown.append(f"and {len(distinct) - len(shown)} more")
    return "; ".join(shown)
