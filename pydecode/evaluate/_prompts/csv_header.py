"""The columns of a CSV or TSV file, and the delimiter between them.

The delimiter is not guessed from how often it occurs, as `csv.Sniffer` does: prompts are prose,
full of commas and quotes. It is the one under which the file has the columns that a run needs:
a header with the field of prompts, or as many cells as the user named. A program's rows may have
any columns, so there it is the one under which a line reads as the names of the rows below it.
"""

import contextlib
import csv
import itertools
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pydecode._inputs.limits import MAX_CHARACTERS, MAX_FIELDS
from pydecode.evaluate._prompts.fields import (
    NAME_THE_PROMPT_FIELD,
    RowKeys,
    listed,
    names_any_field,
)
from pydecode.evaluate._prompts.text_lines import NumberedLines

_DELIMITERS = ",;\t|"
_LINES_LOOKED_AT = 10  # for a header, or for rows that have the named columns
_EXCELS_SEP_LINE = re.compile(r'"?sep=.')
_JSON_IN_A_CELL = re.compile(r'[\[{]"')
_COLUMN_NAME = re.compile(r"[^\W\d][\w .#/()-]{0,63}")
_NAME_THE_COLUMNS = "name the columns (columns, or --columns)"
# The csv module has one limit on cells for the whole process.
_CELL_LIMIT_LOCK = threading.Lock()


class CsvHeader(NamedTuple):
    """The names of a file's columns, and what separates its cells."""

    names: list[str]
    delimiter: str
    is_spaced: bool  # a space follows each delimiter

    def reader(self, lines: Iterable[str], *, strict: bool = False) -> Iterator[list[str]]:
        """Return a reader of lines that are written as the header is, for `next_cells`."""
        return csv.reader(
            lines, delimiter=self.delimiter, skipinitialspace=self.is_spaced, strict=strict
        )

    def cells(self, line: str) -> list[str]:
        """Return the cells of one line, without the spaces around them."""
        try:
            cells = next_cells(self.reader([line])) or []
        except csv.Error:
            return []
        return [cell.strip() for cell in cells[: MAX_FIELDS + 1]]


def next_cells(reader: Iterator[list[str]]) -> list[str] | None:
    """Return a CSV reader's next row, or None at its end. A cell may be as long as a prompt."""
    with _CELL_LIMIT_LOCK:
        usual_limit = csv.field_size_limit(MAX_CHARACTERS + 1)
        try:
            return next(reader, None)
        finally:
            csv.field_size_limit(usual_limit)


def header_in(line: str, fields: Sequence[str], *, is_tsv: bool = False) -> CsvHeader | None:
    """Return a line as a header, if it names a column that holds one of `fields`."""
    headers = []
    for delimiter in _delimiters(is_tsv=is_tsv):
        header = CsvHeader([], delimiter, is_spaced=f"{delimiter} " in line)
        names = header.cells(line)
        if names_any_field(names, fields):
            headers.append(header._replace(names=names))
    return max(headers, key=lambda header: len(header.names), default=None)


def find_header(
    lines: NumberedLines, row_keys: RowKeys, *, is_tsv: bool
) -> tuple[int, CsvHeader, NumberedLines]:
    """Find the first line that names a column of prompts.

    Return its number, the header that it holds, and the lines below it.
    """
    if row_keys.are_optional:
        return _find_any_header(lines, is_tsv=is_tsv)
    columns = row_keys.columns
    if set(row_keys.fields) < set(columns):
        # A title such as "Conversations", or a part of a name, may read as the column of a
        # published shape. So a header with a plain field of prompts comes first.
        first_lines, lines = peek_at_first_lines(lines)
        if _has_header_with(row_keys.fields, first_lines):
            columns = row_keys.fields
    lines_above: list[tuple[int, str]] = []
    for number, line in _first_lines_with_content(lines):
        if header := header_in(line, columns, is_tsv=is_tsv):
            _refuse_rows_above(header, number, lines_above)
            return number, header, lines
        lines_above.append((number, line))
    number, line = lines_above[0] if lines_above else (1, "")
    names = re.split(f" *[{_DELIMITERS}] *", line.strip(), maxsplit=MAX_FIELDS)
    raise ValueError(
        f"line {number}: the header must name a column {' or '.join(map(repr, columns))}, got "
        f"{listed(names)}. If that is the header, {NAME_THE_PROMPT_FIELD}. If there is none, "
        f"{_NAME_THE_COLUMNS}."
    )


def _find_any_header(lines: NumberedLines, *, is_tsv: bool) -> tuple[int, CsvHeader, NumberedLines]:
    """Do `find_header` for a file whose columns may have any names."""
    first_lines, lines = peek_at_first_lines(lines)
    if not first_lines:
        raise ValueError("there are no prompts in it.")
    titles, header = _header_among(first_lines, is_tsv=is_tsv)
    [(number, _)] = itertools.islice(_first_lines_with_content(lines), titles, titles + 1)
    if titles and _may_head_one_column(first_lines[0], header):
        raise ValueError(
            f"line {number} may be the header, below a title, or a row of the one column "
            f"{first_lines[0].strip()!r}. Remove the title, or put each such row in double quotes."
        )
    return number, header, lines


def _header_among(first_lines: list[str], *, is_tsv: bool) -> tuple[int, CsvHeader]:
    """Return how many lines are a title, and the header below them."""
    for titles, line in enumerate(first_lines):
        lines_below = first_lines[titles + 1 :]
        header = _as_header(line, lines_below, is_tsv=is_tsv)
        names = [name for name in header.names if name]
        cells_below = header.cells(lines_below[0]) if lines_below else []
        names_all_cells = _filled_width(header.names) >= _filled_width(cells_below)
        if len(names) > 1 and names_all_cells:
            if titles == 0 or all(map(_COLUMN_NAME.fullmatch, names)):
                return titles, header
            break
    return 0, _as_header(first_lines[0], first_lines[1:], is_tsv=is_tsv)


def _as_header(line: str, lines_below: list[str], *, is_tsv: bool) -> CsvHeader:
    """Split a line at the delimiter that gives it several cells, and most rows as many."""
    headers = []
    for delimiter in _delimiters(is_tsv=is_tsv):
        header = CsvHeader([], delimiter, is_spaced=f"{delimiter} " in line)
        headers.append(header._replace(names=header.cells(line)))

    def fit(header: CsvHeader) -> tuple[int, int]:
        width = len(header.names)
        return (_count_fitting_rows(header, lines_below), width) if width > 1 else (0, 0)

    return max(headers, key=fit)


def _filled_width(cells: list[str]) -> int:
    """Count the cells up to the last that is filled."""
    return max((place for place, cell in enumerate(cells, 1) if cell), default=0)


def _may_head_one_column(line: str, header: CsvHeader) -> bool:
    """Say whether what seems a title is one word, and has no empty cells beside it."""
    return header.delimiter not in line and line.strip().isidentifier()


def _has_header_with(fields: Sequence[str], first_lines: list[str]) -> bool:
    for line in first_lines:
        if _JSON_IN_A_CELL.search(line):  # a row, whose keys would read as columns
            return False
        if header_in(line, fields):
            return True
    return False


def _refuse_rows_above(
    header: CsvHeader, header_line: int, lines_above: Sequence[tuple[int, str]]
) -> None:
    """Refuse text above the header that fills every column, as a row does and no title."""
    named_columns = [name for name in header.names if name]
    for number, line in lines_above:
        filled_cells = [cell for cell in header.cells(line.strip()) if cell]
        if len(filled_cells) >= len(named_columns):
            raise ValueError(
                f"line {number} may be a row, but stands above the header on line {header_line}. "
                f"If it is a title, remove it. If the file has no header, {_NAME_THE_COLUMNS}."
            )


def header_for_columns(first_lines: list[str], names: list[str], *, is_tsv: bool) -> CsvHeader:
    """Return the header that a file lacks, with the delimiter that fits most of its first rows."""
    headers = [
        CsvHeader(names, delimiter, is_spaced=_is_always_spaced(delimiter, first_lines))
        for delimiter in _delimiters(is_tsv=is_tsv)
    ]
    is_tsv_with_tabs = is_tsv and any("\t" in line for line in first_lines)
    if len(names) == 1 or is_tsv_with_tabs or not first_lines:
        return headers[0]
    counts = [_count_fitting_rows(header, first_lines) for header in headers]
    if max(counts) == 0:
        raise ValueError(
            f"none of its first rows has {len(names)} cells, for the columns {listed(names)}. "
            "Name each column of the file (columns, or --columns)."
        )
    best = [header for header, count in zip(headers, counts, strict=True) if count == max(counts)]
    for header in best:
        if header.delimiter == "\t":  # a text may hold the other delimiters, and seldom a tab
            return header
    if len(best) > 1:
        raise ValueError(
            f"its cells may be separated by {best[0].delimiter!r} or by {best[1].delimiter!r}. "
            "Give it a header, in place of columns (--columns)."
        )
    return best[0]


def _is_always_spaced(delimiter: str, lines: list[str]) -> bool:
    """Say whether these lines have the delimiter, and a space after it each time."""
    count = sum(line.count(delimiter) for line in lines)
    spaced_count = sum(line.count(f"{delimiter} ") for line in lines)
    return delimiter != "\t" and 0 < spaced_count == count


def _count_fitting_rows(header: CsvHeader, lines: list[str]) -> int:
    """Count the rows that have one cell for each column."""
    reader, count = header.reader(lines), 0
    with contextlib.suppress(csv.Error):
        while (cells := next_cells(reader)) is not None:
            if len(cells) == len(header.names):
                count += 1
    return count


def _delimiters(*, is_tsv: bool) -> list[str]:
    """Return the delimiters, first the one that the file's name speaks for."""
    expected = "\t" if is_tsv else ","
    return [expected, *_DELIMITERS.replace(expected, "")]


def has_content(line: str) -> bool:
    """Say whether a line is neither a row of empty cells nor Excel's note of the delimiter."""
    return bool(line.strip(f'{_DELIMITERS}" \n')) and not _EXCELS_SEP_LINE.match(line)


def _first_lines_with_content(lines: NumberedLines) -> NumberedLines:
    with_content = ((number, line) for number, line in lines if has_content(line))
    return itertools.islice(with_content, _LINES_LOOKED_AT)


def peek_at_first_lines(lines: NumberedLines) -> tuple[list[str], NumberedLines]:
    """Return the first lines that have content, and an iterator that still has all the lines."""
    lines, lookahead = itertools.tee(lines)
    return [line for _, line in _first_lines_with_content(lookahead)], lines
