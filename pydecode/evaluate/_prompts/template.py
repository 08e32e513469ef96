"""A text with names in braces, which a row's fields fill in."""

import json
import string
from typing import NamedTuple

from pydecode._inputs.limits import MAX_CHARACTERS, check_text
from pydecode._inputs.scalars import show, suggest
from pydecode.evaluate._prompts.fields import RowFields, field_name, field_of, listed
from pydecode.evaluate._prompts.json_values import is_gap

_FOR_A_BRACE = "For a brace of its own, write {{ or }}."


class _TemplatePart(NamedTuple):
    """Literal text, and the name of the field that follows it, if one does."""

    literal: str
    name: str | None


class Template:
    """A prompt template. `names` are the fields that it reads, as `field_name` spells them."""

    def __init__(self, text: object) -> None:
        if not isinstance(text, str):
            raise TypeError(f"template must be text, like 'Q: {{question}} A:', got {show(text)}.")
        check_text("template", text)
        self._parts = _parse(text)
        self._names_as_written = tuple(dict.fromkeys(p.name for p in self._parts if p.name))
        self.names = tuple(dict.fromkeys(map(field_name, self._names_as_written)))
        if not self.names:
            raise ValueError("template names no field. Put one in single braces, like {question}.")

    def filled(self, row: RowFields) -> str:
        """Return a row's prompt. Braces in its fields stay text."""
        texts = {name: _as_text(field_of(row, name, _missing)) for name in self._names_as_written}
        if not any(text.strip() for text in texts.values()):
            raise ValueError(f"all that the template reads is empty: {listed(self.names)}.")
        pieces = []
        for literal, name in self._parts:
            pieces.append(literal)
            if name is not None:
                pieces.append(texts[name])
        if sum(map(len, pieces)) > MAX_CHARACTERS:
            raise ValueError(f"the template makes more than {MAX_CHARACTERS} characters of it.")
        return "".join(pieces)


def _parse(text: str) -> list[_TemplatePart]:
    """Split a template as `str.format` does, and refuse all of its syntax but a plain name."""
    try:
        parsed = list(string.Formatter().parse(text))
    except ValueError:
        raise ValueError(f"template has a brace with no partner. {_FOR_A_BRACE}") from None
    parts = []
    for literal, name, format_spec, conversion in parsed:
        if name is not None and (not name.strip() or format_spec or conversion):
            raise ValueError(f"template only fills in names, like {{question}}. {_FOR_A_BRACE}")
        parts.append(_TemplatePart(literal, name))
    return parts


def _missing(name: str, names: list[str]) -> ValueError:
    advice = suggest(name, names) or f" {_FOR_A_BRACE}"
    if "[" in name:
        advice = " For a part of a field, use a dot, like {choices.0}."
    return ValueError(
        f"the template's {show(name)} is not among the fields {listed(names)}.{advice}"
    )


def _as_text(value: object) -> str:
    if is_gap(value):
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
