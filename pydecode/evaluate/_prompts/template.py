"""A text with names in braces, which a row's fields fill in."""

import json
import string
from collections.abc import Mapping
from typing import Any

from pydecode._inputs.limits import MAX_CHARACTERS, check_text
from pydecode._inputs.scalars import show, suggest
from pydecode.evaluate._prompts.fields import field_name, field_of, listed
from pydecode.evaluate._prompts.json_values import is_gap

_FOR_A_BRACE = "For a brace of its own, write {{ or }}."


class Template:
    """`names` are the fields that it reads, as `field_name` spells them."""

    def __init__(self, text: Any) -> None:
        if not isinstance(text, str):
            raise TypeError(f"template must be text, like 'Q: {{question}} A:', got {show(text)}.")
        check_text("template", text)
        try:
            parts = list(string.Formatter().parse(text))
        except ValueError:
            raise ValueError(f"template has a brace with no partner. {_FOR_A_BRACE}") from None
        if any(name is not None and (not name.strip() or any(rest)) for _, name, *rest in parts):
            raise ValueError(f"template only fills in names, like {{question}}. {_FOR_A_BRACE}")
        self._parts = [(before, name) for before, name, _, _ in parts]
        self._as_written = tuple(dict.fromkeys(name for _, name in self._parts if name))
        self.names = tuple(dict.fromkeys(map(field_name, self._as_written)))
        if not self.names:
            raise ValueError("template names no field. Put one in single braces, like {question}.")

    def filled(self, row: Mapping[Any, Any]) -> str:
        """Return a row's prompt. What its fields hold is never looked into."""
        texts = {name: _as_text(field_of(row, name, _missing)) for name in self._as_written}
        if not any(map(str.strip, texts.values())):
            raise ValueError(f"all that the template reads is empty: {listed(self.names)}.")
        parts = [
            part for before, name in self._parts for part in (before, texts.get(name or "", ""))
        ]
        if sum(map(len, parts)) > MAX_CHARACTERS:
            raise ValueError(f"the template makes more than {MAX_CHARACTERS} characters of it.")
        return "".join(parts)


def _missing(name: str, names: list[str]) -> ValueError:
    advice = suggest(name, names) or f" {_FOR_A_BRACE}"
    if "[" in name:
        advice = " For a part of a field, use a dot, like {choices.0}."
    return ValueError(
        f"the template's {show(name)} is not among the fields {listed(names)}.{advice}"
    )


def _as_text(value: Any) -> str:
    if is_gap(value):
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
