"""Matching configs by name, between a call and a stored run.

A swept config is named by its values, like ``mine,temperature=0.7,min_p=0.1``. A later call may
sweep in another order, spell a value in another way, or add values to the sweep.
"""

import json
import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pydecode._inputs.call_options import BEAM_ONLY
from pydecode._inputs.json_files import FilePath
from pydecode._inputs.scalars import show
from pydecode._rows.settings import STAGE_FIELDS
from pydecode.dialects._dialect import is_greedy
from pydecode.evaluate._prompts.fields import listed
from pydecode.evaluate._records import changes
from pydecode.evaluate._records.schema import StoredConfig
from pydecode.evaluate._records.sweeps import DEFAULT_CONFIG

_LABEL = re.compile(r"(?:^|,)(\w+)=")
_JSON_STRING = re.compile(r'"(?>[^"\\]|\\.)*+"')
_CHOOSE_THE_SEARCH = ("do_sample", "num_beams", "replacement", "seed")
_THINKING_OPTIONS = ("thinking_budget", "thinking_start", "thinking_end", "thinking_close")
_THINKING_IDS = ("thinking_start_ids", "thinking_end_ids", "thinking_close_ids")
# The stored settings that follow from a keyword of another name.
_FOLLOW_FROM = {
    **dict.fromkeys(_CHOOSE_THE_SEARCH, ("do_sample", *STAGE_FIELDS, *BEAM_ONLY)),
    **dict.fromkeys(_THINKING_OPTIONS, _THINKING_IDS),
    "force_words": ("force_words_ids",),
    "guidance_scale": ("negative_prompt",),
}


class _ParsedName(NamedTuple):
    """A config's name: the part that the user chose, and the spelling of each swept value."""

    base: str
    swept: dict[str, str]

    @property
    def grid_point(self) -> Hashable:
        """What is equal for names that differ only in the order of their swept values."""
        return self.base, frozenset(self.swept.items())

    @property
    def sweep(self) -> Hashable:
        """What is equal for all the configs of one sweep."""
        return self.base, frozenset(self.swept)


def _parse(name: str) -> _ParsedName:
    # A swept string may itself hold ",key=", so strings are blanked out, at their own length.
    blanked = _JSON_STRING.sub(lambda string: "_" * len(string[0]), name)
    labels = list(_LABEL.finditer(blanked))
    base_end, *value_ends = (*(label.start() for label in labels), len(name))
    swept = {
        label[1]: name[label.end() : end] for label, end in zip(labels, value_ends, strict=True)
    }
    return _ParsedName(name[:base_end] or DEFAULT_CONFIG, swept)


def config_named(name: str | None, names: Sequence[str], output: FilePath) -> str:
    """Return a config's stored name, given its swept values in any order, or the only config's."""
    if name is None and len(names) == 1:
        return names[0]
    if isinstance(name, str):
        stored_name = match_reordered([name], names)[name]
        if stored_name in names:
            return stored_name
    fault = " (config, or --config-name)" if name is None else f", not {show(name)}"
    raise ValueError(f"{output} has the configs {listed(names)}: name one{fault}.")


def match_reordered(names: Iterable[str], stored_names: Collection[str]) -> dict[str, str]:
    """Map each name to the one that it has in a run that was swept in another order, or itself."""
    matches = {name: name for name in names}
    unmatched = {_parse(name).grid_point: name for name in stored_names if name not in matches}
    for name in matches:
        if name not in stored_names:
            matches[name] = unmatched.pop(_parse(name).grid_point, name)
    return matches


def match_respelt(
    new: Mapping[str, StoredConfig], old: Mapping[str, StoredConfig]
) -> dict[str, str]:
    """Map each new name to an old one whose swept values are only spelt otherwise, or to itself."""
    unmatched = {_identity(name, config): name for name, config in old.items() if name not in new}
    matches = {}
    for name, config in new.items():
        matches[name] = name if name in old else unmatched.pop(_identity(name, config), name)
    return matches


def _identity(name: str, config: StoredConfig) -> Hashable:
    """Return what is equal for two configs of one sweep that act alike."""
    parsed = _parse(name)
    if "num_return_sequences" not in parsed.swept:  # more samples make no other config
        config = config | {"num_return_sequences": None}
    settings = {key: changes.canonical(key, value) for key, value in config.items()}
    return parsed.sweep, json.dumps(sorted(settings.items()))


def siblings(old: Collection[str], new: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield a config that joins a sweep, and an old one of that sweep which the call leaves out."""
    left_out = {_parse(name).sweep: name for name in old if name not in new}
    for name in new:
        if name not in old:
            sibling = left_out.pop(_parse(name).sweep, None)
            if sibling is not None:
                yield name, sibling


def hidden_differences(
    old: Mapping[str, StoredConfig], new: Mapping[str, StoredConfig]
) -> Iterator[str]:
    """Yield a warning for a config that joins a sweep, and differs in more than its name says."""
    for name, sibling in siblings(old, new):
        old_config, new_config = old[sibling], new[name]
        expected = _settings_told_by(name, sibling)
        if is_greedy(old_config) and is_greedy(new_config):
            expected.update(STAGE_FIELDS)  # none of them acts
        others = (old_config.keys() | new_config.keys()) - expected
        differing = sorted(key for key in others if changes.in_setting(key, old_config, new_config))
        if differing:
            yield f"{name} differs from the earlier {sibling} in {', '.join(differing)} too."


def _settings_told_by(name: str, sibling: str) -> set[str]:
    """Return the settings in which the names of two configs of a sweep let one expect a change."""
    swept, sibling_swept = _parse(name).swept, _parse(sibling).swept
    settings = set(swept)
    for keyword, value in swept.items():
        sibling_value = sibling_swept[keyword]
        # To have a seed turns sampling on, but which seed it is changes no other setting.
        is_another_seed = keyword == "seed" and "null" not in (value, sibling_value)
        if value != sibling_value and not is_another_seed:
            settings.update(_FOLLOW_FROM.get(keyword, ()))
    return settings
