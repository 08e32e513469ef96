"""A schema, a regex or choices, written as a grammar of llguidance and checked."""

import functools
import json
from decimal import Decimal
from typing import Any, NamedTuple

from pydecode._engine.constraints import matchers
from pydecode._engine.constraints.patterns import check_pattern
from pydecode._engine.constraints.schema_references import Schema
from pydecode._engine.constraints.schemas import exact_schema
from pydecode._inputs.limits import MAX_FORCED
from pydecode._inputs.scalars import show

# With white space of its own choice, a small model often writes nothing else.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Of a larger alphabet only ASCII is spelt out, as its class would use up llguidance's fuel.
_SMALL_ALPHABET = 256


class GrammarSource(NamedTuple):
    """A `grammar` in llguidance's JSON, and the `literals`: the texts that it offers whole."""

    grammar: str
    literals: list[str]


def grammar_source(name: str, value: Any) -> GrammarSource:
    """Return the grammar of the option `name`, or say what is wrong with its value.

    The value has the option's type: a dict for json_schema, text for regex, a list for choices.
    """
    try:
        if name == "json_schema":
            schema, literals = exact_schema(value, _number_as_written)
            source = GrammarSource(_schema_grammar(schema), literals)
        elif name == "regex":
            check_pattern(value)
            source = GrammarSource(matchers.regex_grammar(value), literals=[])
        else:
            source = GrammarSource(_choices_grammar(value), literals=value)
        if any(len(text) > MAX_FORCED for text in source.literals):
            raise ValueError(f"a fixed text can have at most {MAX_FORCED} characters. Shorten it.")
        _check_compiles(source.grammar)
    except ValueError as error:
        raise ValueError(f"{name} cannot be used: {error}") from None
    return source


def within_alphabet(regex_grammar: str, alphabet: str) -> str:
    """Keep a regex to some characters, so that it starts no match that needs others later."""
    rule = json.loads(regex_grammar)["grammars"][0]["lark_grammar"]
    pattern = rule.removeprefix("start: ")
    if len(alphabet) > _SMALL_ALPHABET:
        ascii_letters = "".join(filter(str.isascii, alphabet))
        character_class = r"\x{80}-\x{10ffff}" + _escaped(ascii_letters)
    else:
        character_class = _escaped(alphabet)
    return _lark_grammar(f"start: TEXT\nTEXT: {pattern} & /[{character_class}]*/")


def after_a_space(grammar: str) -> str:
    """Return the grammar of a space, followed by a text of this grammar."""
    inner = json.loads(grammar)["grammars"][0] | {"name": "text"}
    return json.dumps({"grammars": [{"lark_grammar": 'start: " " @text'}, inner]})


def _escaped(letters: str) -> str:
    return "".join(rf"\x{{{ord(letter):x}}}" for letter in letters)


def _lark_grammar(rules: str) -> str:
    return json.dumps({"grammars": [{"lark_grammar": rules}]})


def _choices_grammar(choices: list[str]) -> str:
    # Lark's strings are JSON's, except that DEL must be escaped too.
    strings = [json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") for text in choices]
    return _lark_grammar("start: TEXT\nTEXT: " + " | ".join(strings))


def _schema_grammar(schema: Schema) -> str:
    # llguidance's own function for this would read the numbers once more, and round them.
    layout = schema.get("x-guidance", {})
    if not isinstance(layout, dict):
        raise ValueError(f"x-guidance must be an object, got {show(layout)}.")
    with_layout = {**schema, "x-guidance": _JSON_LAYOUT | layout}
    return json.dumps({"grammars": [{"json_schema": with_layout}]})


@functools.lru_cache(maxsize=1024, typed=True)
def _number_as_written(number: float) -> Decimal:
    """Return the number that llguidance makes a model write for ``{"const": number}``."""
    matcher = matchers.byte_matcher(_schema_grammar({"const": number}))
    return Decimal(matcher.compute_ff_bytes().decode())


def _check_compiles(grammar: str) -> None:
    matcher = matchers.byte_matcher(grammar)
    matcher.compute_bitmask()
    # llguidance warns where lenient or coerce_one_of let it follow a keyword only in part.
    problem = matcher.get_error() or " ".join(matcher.get_grammar_warnings())
    if problem.startswith("oneOf"):
        raise ValueError(
            "llguidance follows oneOf only where it sees that the branches exclude each other. "
            "Write anyOf."
        )
    if problem.startswith(matchers.DEAD_END):
        raise ValueError("no text fits it.")
    if problem:
        raise ValueError(matchers.shorten_error(problem))
