"""The numbered lines of a text file, which may be gzipped."""

import contextlib
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from typing import TextIO

from pydecode._inputs.limits import MAX_CHARACTERS, SURROGATE

BYTE_ORDER_MARK = "\ufeff"
PARQUET_MAGIC = b"PAR1\x15"  # with the start of its first header, since a text may begin with PAR1
_GZIP_MAGIC = b"\x1f\x8b"
_BINARY_FORMATS = {
    b"PK\x03\x04": "a workbook or zip file",
    b"\x28\xb5\x2f\xfd": "Zstandard data",
    _GZIP_MAGIC: "gzip data inside gzip",
    PARQUET_MAGIC: "Parquet inside gzip",
}
_HEAD_BYTES = 4096

NumberedLines = Iterator[tuple[int, str]]


@contextlib.contextmanager
def open_text(file: io.BufferedReader) -> Iterator[TextIO]:
    """Give a file's text, with each line end as a line feed."""
    is_gzipped = file.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC)
    data = gzip.GzipFile(fileobj=file) if is_gzipped else file
    try:
        head = data.peek(_HEAD_BYTES)[:_HEAD_BYTES]
        _refuse_binary_format(head)
        encoding = json.detect_encoding(head)
        _refuse_misread(head, encoding)
        # A byte that is no text becomes a surrogate, so that `line_pieces` can name its line.
        with io.TextIOWrapper(data, encoding, errors="surrogateescape") as text:
            yield text
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"its gzip data is cut or damaged. Get it again. ({error})") from None


def _refuse_binary_format(head: bytes) -> None:
    for magic, description in _BINARY_FORMATS.items():
        if head.startswith(magic):
            raise ValueError(
                f"this is {description}, not text. Save it as JSONL, CSV or plain text."
            )


def _refuse_misread(head: bytes, encoding: str) -> None:
    """Refuse a file with no byte order mark whose line breaks vanish in the guessed encoding.

    The guess expects a first character in ASCII, and would make other text into wrong prompts.
    """
    is_guess = encoding.endswith(("-le", "-be"))
    if is_guess and b"\n" in head and "\n" not in head.decode(encoding, "ignore"):
        raise ValueError("line 1: it holds a NUL. Remove that, or save as UTF-8.")


def line_pieces(text: TextIO) -> NumberedLines:
    """Yield each line with its number. One that is past the limit comes in several pieces.

    A JSON array may be one line of any length. Every other format takes `whole_lines` of these.
    """
    number, starts_line = 0, True
    try:
        while piece := text.readline(MAX_CHARACTERS + 1):
            if starts_line:
                number += 1
            if "\0" in piece:
                raise ValueError(f"line {number}: it holds a NUL. Remove that, or save as UTF-8.")
            if SURROGATE.search(piece):
                raise ValueError(f"line {number}: not UTF-8 or UTF-16 text. Save it as UTF-8.")
            yield number, piece
            starts_line = piece.endswith("\n")
    except UnicodeError:
        raise ValueError(f"after line {number}: damaged UTF-16 text. Save it as UTF-8.") from None


def whole_lines(pieces: NumberedLines) -> NumberedLines:
    """Yield each line, and refuse one that is past the limit."""
    for number, line in pieces:
        if len(line.removesuffix("\n")) > MAX_CHARACTERS:
            raise ValueError(
                f"line {number}: it has more than {MAX_CHARACTERS} characters. Put one prompt on "
                "a line."
            )
        # Files that were joined have a byte order mark at each seam.
        yield number, line.removeprefix(BYTE_ORDER_MARK)
