"""The limits that the core does not set. docs/reference.md lists them all."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

MAX_SAMPLES = 2**16  # of one prompt
MAX_CHARACTERS = 2**24  # in a prompt, a line of a prompt file, or a row of a CSV file
MAX_FIELDS = 2**14  # in a row of prompts
MAX_TURNS = 2**10  # of a row of prompts
MAX_CONFIGS = 2**12  # that a sweep makes
MAX_DEPTH = 200  # of lists and objects within each other

# Of grammars. Past these, llguidance overflows its stack or takes minutes.
MAX_FORCED = 100_000  # characters in a choice or a constant, or that a pattern demands in a row
MAX_PATTERN = 2**20  # characters
MAX_QUANTIFIERS = 5_000  # in a pattern
MAX_SCHEMA_DEPTH = 120  # of lists and objects within each other
MAX_REFERENCE_DEPTH = 500  # of subschemas within each other, through $ref
MAX_SUBSCHEMAS = 50_000
MAX_KEYS = 5_000  # different ones, that a schema names
MAX_KEY_PATTERNS = 100
MAX_OPTIONAL_COUNTED = 100  # properties, beside minProperties or maxProperties
MAX_MULTIPLE = 100_000  # the digits of a multipleOf, without the zeros at their ends

SURROGATE = re.compile("[\ud800-\udfff]")


def leaves(name: str, value: Any) -> Iterator[Any]:
    """Yield the keys and values at any depth, without the recursion that a deep one would break."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = {}
        for item in level:
            if isinstance(item, list | tuple | Mapping):
                nested[id(item)] = item
            else:
                yield item
        if not nested:
            return
        level = [item for one in nested.values() for item in one]
        level += [v for one in nested.values() if isinstance(one, Mapping) for v in one.values()]
    raise ValueError(f"{name} is nested too deeply: the most is {MAX_DEPTH} levels.")


def check_depth(name: str, value: Any) -> None:
    """Refuse lists and objects that are nested too deeply, or that hold themselves."""
    for _ in leaves(name, value):
        pass


def check_text(name: str, value: Any) -> int:
    """Refuse text that no tokenizer can read, in a value of any shape. Return its length."""
    length = 0
    for text in leaves(name, value):
        if isinstance(text, str):
            if (length := length + len(text)) > MAX_CHARACTERS:
                raise ValueError(f"{name} has more than {MAX_CHARACTERS} characters. Shorten it.")
            if found := not text.isascii() and SURROGATE.search(text):
                raise ValueError(
                    f"{name} holds {found[0]!a}, half of a surrogate pair, which is no character. "
                    "Remove it, or read the text's source in its right encoding."
                )
    return length
