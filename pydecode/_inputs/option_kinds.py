"""The kinds of call option. A kind gives an option's check, its form in files, and its flag."""

import dataclasses
import enum
import math
from collections.abc import Callable, Collection
from typing import Any, ClassVar, Literal, NamedTuple

from pydecode._inputs import json_files
from pydecode._inputs.callables import check_callback
from pydecode._inputs.fields import read_word, unquote
from pydecode._inputs.limits import check_text
from pydecode._inputs.scalars import boolean, choice, integer, plain, real, show


class Topic(enum.Enum):
    """What an option is about. The command's help lists the flags of a topic together."""

    GENERATION = enum.auto()  # how long a text is, where it stops, and whether it is drawn
    GRAMMAR = enum.auto()  # what the whole text must fit; a call has at most one
    GUIDANCE = enum.auto()
    METHOD = enum.auto()  # any other way to decode
    SEARCH = enum.auto()  # how many beams and results
    BEAM = enum.auto()  # these need more than one beam
    CHAT = enum.auto()  # how a prompt becomes token ids
    REPORT = enum.auto()  # what a result says of each step


class TakenBy(enum.Flag):
    """Where an option can be given."""

    GENERATE = enum.auto()  # `generate`, `stream`, and the calls on text, which pass it on
    STAND_IN = enum.auto()  # `hf.generate`, which keeps it from transformers
    RUN = enum.auto()  # a run's config, a config file, and the `settings` of a row of prompts
    SWEEP = enum.auto()
    COLUMN = enum.auto()  # a row of prompts, beside its prompt


class FlagSyntax(NamedTuple):
    """How an option is typed on the command line, in the terms of argparse's `add_argument`."""

    parse: Callable[[str], object] | None = None  # raises ValueError, TypeError or OSError
    metavar: str | None = None
    action: Literal["store", "store_true", "append", "extend", "on_or_off"] = "store"
    nargs: Literal["?", "+"] | None = None
    const: str | None = None
    choices: Collection[str] | None = None
    default: object = None
    spellings: tuple[str, ...] = ()  # by default, the option's name with dashes


@dataclasses.dataclass(frozen=True, eq=False)
class CallOption:
    """One option of a call. As it stands, it takes any value; the subclasses check theirs.

    Attributes
    ----------
    name : str
        Its keyword, and its key in files.
    help : str, optional
        The help of its flag. Without one, it has no flag.
    off : object
        The value, besides None, at which it does nothing. A run's record then leaves it out.
    topic, taken_by
        What it is about, and where it can be given.
    syntax : FlagSyntax, optional
        How its flag is typed, if not as its kind has it.
    checked_at_use : bool
        A run passes the value on as it was given, because its check needs the tokenizer or the
        other options.
    blank_is_absent : bool
        In a file, an empty text counts as not given.
    may_be_data : bool
        Data sets have columns of this name. Beside a prompt, such a column is then carried along,
        where that of another option is refused as misplaced.
    """

    name: str
    _: dataclasses.KW_ONLY
    help: str | None = None
    off: object = None
    topic: Topic = Topic.METHOD
    taken_by: TakenBy = TakenBy.GENERATE | TakenBy.STAND_IN | TakenBy.RUN | TakenBy.SWEEP
    syntax: FlagSyntax | None = None
    checked_at_use: bool = False
    blank_is_absent: bool = False
    may_be_data: bool = False

    metavar: ClassVar[str | None] = "VALUE"
    is_text: ClassVar[bool] = False  # so "1" and "none" are not read as a number and as None

    def check(self, value: object) -> Any:
        """Return a value from Python in the one form that a run's record holds, or refuse it."""
        return plain(value)

    def is_on(self, value: object) -> bool:
        """Say whether a checked value does anything."""
        return value is not None and value != self.off

    def is_absent(self, value: object) -> bool:
        """Say whether a value in a file only stands in for one that is not set."""
        return self.blank_is_absent and isinstance(value, str) and not value

    def from_file(self, value: object) -> Any:
        """Check a value from a file, where numbers, switches and JSON may be in quotes."""
        is_quoted = isinstance(value, str) and not self.is_text
        return self.check(read_word(value) if is_quoted else value)

    def flag_syntax(self) -> FlagSyntax:
        """Return how its kind is typed on the command line."""
        return FlagSyntax(self.from_file, self.metavar)

    def from_flag(self, parsed: object) -> Any:
        """Return the value of the keyword, given what argparse has made of the flag."""
        return parsed


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class IntegerOption(CallOption):
    """A whole number from `low` to `high`."""

    low: int = 0
    high: int = 2**31
    high_in_files: int | None = None  # if files have another limit

    metavar = "N"

    def check(self, value: object) -> int:
        return integer(self.name, value, self.low, self.high)

    def from_file(self, value: object) -> int:
        return integer(self.name, unquote(value), self.low, self.high_in_files or self.high)


class NumberOption(CallOption):
    """A finite real number."""

    metavar = "X"

    def check(self, value: object) -> float:
        number = real(self.name, value)
        if not math.isfinite(number):
            raise ValueError(f"{self.name} must be a finite number, got {number}.")
        return number


class SwitchOption(CallOption):
    """True or False."""

    def check(self, value: object) -> bool:
        return boolean(self.name, value)

    def flag_syntax(self) -> FlagSyntax:
        return FlagSyntax(action="on_or_off")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class WordOption(CallOption):
    """One of a few words."""

    words: tuple[str, ...]

    def check(self, value: object) -> str:
        return choice(self.name, value, self.words)

    def flag_syntax(self) -> FlagSyntax:
        return FlagSyntax(choices=self.words)


class TextOption(CallOption):
    """A text that a tokenizer can read."""

    metavar: ClassVar[str | None] = "TEXT"
    is_text = True

    def check(self, value: object) -> str:
        text = self.from_file(value)
        check_text(self.name, text)
        return text

    def from_file(self, value: object) -> str:
        # A character that no tokenizer can read fails only the prompts that get this text.
        if not isinstance(value, str):
            raise TypeError(f"{self.name} must be text, got {show(value)}.")
        return value

    def flag_syntax(self) -> FlagSyntax:
        return FlagSyntax(self.check, self.metavar)


class CallbackOption(CallOption):
    """A function of the user's. No file can hold one."""

    def check(self, value: object) -> object:
        check_callback(self.name, value)
        return value


def parse_count(text: str, least: int = 1) -> int:
    """Read a flag's whole number."""
    if not text.isdecimal() or int(text) < least:
        raise ValueError(f"must be a whole number, {least} or more, got {text!r}")
    return int(text)


def parse_index(text: str) -> int:
    """Read a flag's whole number that may be 0."""
    return parse_count(text, least=0)


def parse_json(text: str) -> Any:
    """Read a flag's JSON."""
    try:
        return json_files.parse(text)
    except ValueError as error:
        raise ValueError(f"is not JSON: {error}") from error


def parse_json_object(text: str) -> dict[str, Any]:
    """Read a flag's JSON object."""
    value = parse_json(text)
    if not isinstance(value, dict):
        raise ValueError(f"must be a JSON object, got {text}")
    return value
