"""JSON of any size, read a value at a time in flat memory, with the line that each value is on.

ijson parses it, but some literals it would not read as the json module does. Its backends refuse
a tab in a string, and the NaN and Infinity that `json.dump` writes. The C one also turns half of a
surrogate pair into "?", and fails on a very long integer. So ijson gets an outline, with `""` in
place of each string and each such number, and the json module decodes those.
"""

import contextlib
import decimal
import json
import math
import re
import string
from collections.abc import Iterable, Iterator

from pydecode._imports import needs_extra
from pydecode._inputs import json_files
from pydecode._inputs.limits import MAX_CHARACTERS

_BLOCK_CHARACTERS = 2**16
_LITERAL = re.compile(
    r"""(
        "(?>[^"\\]++|\\.?)*+"?                    # a string, which a block's end may have cut
        | NaN | -?Infinity
        | (?<![\w.+-]) -?[1-9]\d{99,}+ (?![.eE])  # a very long integer
    )""",
    re.DOTALL | re.VERBOSE,
)
_WORD_CHARACTERS = string.ascii_letters + string.digits + "+-."  # of numbers, true, false and null
# ijson reports no positions. Fed up to each bracket and line break, it shows where a row lies.
_UP_TO_BRACKET_OR_BREAK = re.compile(r"[^\[\]{}\n]*+[\[\]{}\n]|.+")
_WORD_OR_MARK = re.compile(r"[\w.+-]+|\S")
_VALID_WORD_OR_MARK = re.compile(r'[\[\]{},:"]|true|false|null|[-+.\d].*')
_NO_QUOTES = "a key or a text must stand in double quotes"
_PUNCTUATION = "a comma is missing, or a comma, colon, bracket or number is mistyped"
_END_OF_TEXT = "end_of_text"

Event = tuple[str, object]  # ijson's kind of event, and its value


class ValueTooLongError(ValueError):
    """A value has more characters than may be held at once."""


class JsonStream:
    """A cursor in a text that holds JSON values, one after another.

    The text comes in `pieces`, which may be cut anywhere. Errors start with their line.
    """

    def __init__(
        self, pieces: Iterable[str], first_line: int = 1, *, max_characters: int = MAX_CHARACTERS
    ) -> None:
        self._max_characters = max_characters
        self._events = self._parse(pieces)
        self._peeked: Event | None = None
        # Where the parser stands.
        self._line = first_line
        self._offset = 0
        # Where the array or object that is being built began, and the offset that it may not pass.
        self._value_line = first_line
        self._max_offset = math.inf

    @property
    def line(self) -> int:
        """The line on which the next value starts."""
        self._next_kind()
        return self._line

    def at_end(self) -> bool:
        """Say whether nothing but white space is left."""
        return self._next_kind() == _END_OF_TEXT

    def at_array(self) -> bool:
        """Say whether the next value is an array."""
        return self._next_kind() == "start_array"

    def at_object(self) -> bool:
        """Say whether the next value is an object."""
        return self._next_kind() == "start_map"

    def read_value(self) -> object:
        """Return the next value whole."""
        self._value_line = self.line
        self._max_offset = self._offset - len("{") + self._max_characters
        try:
            return self._build(*self._take())
        except RecursionError:
            raise ValueError(f"line {self._value_line}: {json_files.TOO_DEEP}") from None
        finally:
            self._max_offset = math.inf

    def read_items(self) -> Iterator[tuple[int, object]]:
        """Yield the line and the value of each item of the array that comes next."""
        self._take()
        while self._next_kind() != "end_array":
            yield self.line, self.read_value()
        self._take()

    def read_keys(self) -> Iterator[str]:
        """Yield each key of the object that comes next. The caller reads the key's value."""
        self._take()
        while self._next_kind() != "end_map":
            _, key = self._take()
            yield str(key)
        self._take()

    def _next_kind(self) -> str:
        self._peeked = self._take()
        kind, _ = self._peeked
        return kind

    def _take(self) -> Event:
        event = self._peeked or next(self._events)
        self._peeked = None
        return event

    def _build(self, kind: str, scalar: object) -> object:
        """Return the value that starts with this event.

        ijson's own builder would let the last of two values of a key win in silence.
        """
        if kind == "start_array":
            items = []
            for kind, scalar in self._events:
                if kind == "end_array":
                    break
                items.append(self._build(kind, scalar))
            return items
        if kind == "start_map":
            pairs = []
            for kind, key in self._events:
                if kind == "end_map":
                    break
                pairs.append((str(key), self._build(*next(self._events))))
            try:
                return json_files.without_repeats(pairs)
            except ValueError as error:
                raise ValueError(f"line {self._value_line}: {error}") from None
        # ijson's use_float would refuse integers past 64 bits.
        return float(scalar) if isinstance(scalar, decimal.Decimal) else scalar

    def _parse(self, pieces: Iterable[str]) -> Iterator[Event]:
        """Yield ijson's events with their literals put back, and keep the line and the offset."""
        with needs_extra("hf", "a JSON file with an array or indented objects", "ijson"):
            import ijson  # type: ignore[import-untyped, import-not-found, unused-ignore]

        events = ijson.sendable_list()
        parser = ijson.basic_parse_coro(events, multiple_values=True)
        last_mark = ""
        try:
            for outline, literals in _outlines(pieces, self._max_characters):
                for part in _UP_TO_BRACKET_OR_BREAK.findall(outline):
                    self._advance(len(part))
                    # Also a no-break space, or the byte order mark where two files were joined.
                    spaced = " ".join(part.replace("\ufeff", " ").split())
                    try:
                        parser.send(f"{spaced} ".encode())
                    except (ijson.JSONError, decimal.InvalidOperation):
                        yield from self._with_literals(events, literals)
                        raise self.syntax_error(_mistake_in(last_mark + spaced)) from None
                    yield from self._with_literals(events, literals)
                    events.clear()
                    last_mark = spaced[-1:] or last_mark
                    self._line += part.count("\n")
            if last_mark:  # ijson takes an empty text for one that was cut
                parser.close()
        except ijson.JSONError:
            raise self.syntax_error("the file ends too soon") from None
        finally:
            with contextlib.suppress(ijson.JSONError):
                parser.close()
        yield _END_OF_TEXT, None

    def _with_literals(self, events: list[Event], literals: Iterator[str]) -> Iterator[Event]:
        """Yield the events, with the next of the literals in place of each empty string."""
        for kind, value in events:
            if kind not in ("string", "map_key"):
                yield kind, value
                continue
            literal = next(literals)
            self._advance(len(literal) - len('""'))
            decoded = self._decode(literal)
            if kind == "map_key" and not isinstance(decoded, str):
                raise self.syntax_error(_NO_QUOTES)
            yield kind, decoded
            self._line += literal.count("\n")

    def _decode(self, literal: str) -> object:
        if len(literal) > self._max_characters:
            raise self._too_long(self._line)
        try:
            return json_files.DECODER.raw_decode(literal)[0]
        except json.JSONDecodeError as error:
            self._line += error.lineno - 1
            raise self.syntax_error(json_files.cause(error, "file")) from None
        except ValueError as error:  # more digits than Python converts
            raise ValueError(f"line {self._line}: {error}") from None

    def _advance(self, characters: int) -> None:
        self._offset += characters
        if self._offset > self._max_offset:
            raise self._too_long(self._value_line)

    def _too_long(self, line: int) -> ValueTooLongError:
        return ValueTooLongError(
            f"line {line}: an item has more than {self._max_characters} characters. Is a quote "
            "not closed?"
        )

    def syntax_error(self, cause: str) -> ValueError:
        """Return the error for a mistake on the line where the parser stands."""
        return ValueError(f"line {self._line}: not valid JSON: {cause}.")


def _outlines(pieces: Iterable[str], max_characters: int) -> Iterator[tuple[str, Iterator[str]]]:
    """Yield each block of the text as its outline and its literals. No block ends inside a value.

    The exception is a value of more than `max_characters`, which is cut so that it is refused.
    """
    slices = _slices(pieces)
    unfinished = ""
    # A long string is scanned anew with each block. Doubling the block keeps that linear.
    while block := _read(slices, at_least=max(_BLOCK_CHARACTERS, len(unfinished))):
        parts = _LITERAL.split(unfinished + block)  # the literals are at the odd places
        unfinished = _take_off_last_value(parts)
        yield _outline(parts)
        if len(unfinished) > max_characters:
            yield _outline(_LITERAL.split(unfinished))
            unfinished = ""
    yield _outline(_LITERAL.split(unfinished))


def _outline(parts: list[str]) -> tuple[str, Iterator[str]]:
    return '""'.join(parts[::2]), iter(parts[1::2])


def _take_off_last_value(parts: list[str]) -> str:
    """Remove and return the literal or the word that ends a block, since it may go on."""
    tail = parts.pop()
    if parts and not tail:
        return parts.pop()
    finished = tail.rstrip(_WORD_CHARACTERS)
    parts.append(finished)
    return tail[len(finished) :]


def _slices(pieces: Iterable[str]) -> Iterator[str]:
    for piece in pieces:
        for start in range(0, len(piece), _BLOCK_CHARACTERS):
            yield piece[start : start + _BLOCK_CHARACTERS]


def _read(slices: Iterator[str], *, at_least: int) -> str:
    taken, length = [], 0
    for text in slices:
        taken.append(text)
        length += len(text)
        if length >= at_least:
            break
    return "".join(taken)


def _mistake_in(outline: str) -> str:
    """Say what is wrong with the part of an outline that ijson refused."""
    for token in _WORD_OR_MARK.finditer(outline):
        if not _VALID_WORD_OR_MARK.fullmatch(token[0]):
            return json_files.common_mistake("", outline[token.start() :]) or _NO_QUOTES
    return json_files.common_mistake(outline[:-1], outline[-1:]) or _PUNCTUATION
