"""The limits that the core does not set. docs/reference.md lists them all."""

import re
from collections.abc import Iterator, Mapping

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


def leaves(name: str, value: object) -> Iterator[object]:
    """Yield the keys and values at any depth, without the recursion that a deep one would break."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = {}  # by identity, so that one which occurs many times is opened once
        for item in level:
            if isinstance(item, list | tuple | Mapping):
                containers[id(item)] = item
            else:
                yield item
        if not containers:
            return
        level = []
        for container in containers.values():
            level.extend(container)  # of a mapping, these are the keys
        for container in containers.values():
            if isinstance(container, Mapping):
                level.extend(container.values())
    raise ValueError(f"{name} is nested too deeply: the most is {MAX_DEPTH} levels.")


def check_depth(name: str, value: object) -> None:
    """Refuse lists and objects that are nested too deeply, or that hold themselves."""
    for _ in leaves(name, value):
        pass


def check_text(name: str, value: object) -> int:
    """Refuse text that no tokenizer can read, in a value of any shape. Return its length."""
    length = 0
    for leaf in leaves(name, value):
        if not isinstance(leaf, str):
            continue
        length += len(leaf)
        if length > MAX_CHARACTERS:
            raise ValueError(f"{name} has more than {MAX_CHARACTERS} characters. Shorten it.")
        surrogate = None if leaf.isascii() else SURROGATE.search(leaf)
        if surrogate:
            raise ValueError(
                f"{name} holds {surrogate[0]!a}, half of a surrogate pair, which is no character. "
                "Remove it, or read the text's source in its right encoding."
            )
    return length
