"""The rows of a CSV or TSV file, under its own header or under columns that the user names."""

import contextlib
import csv
import io
import itertools
import re
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pydecode._inputs import json_files
from pydecode._inputs.limits import MAX_CHARACTERS, MAX_FIELDS
from pydecode.evaluate._prompts.fields import (
    OTHER_WAYS,
    Cells,
    check_columns,
    field_name,
    listed,
    outer_names,
)

_DELIMITERS = ",;\t|"
_FIRST_LINES = 10  # in which a header is looked for, or from which the delimiter is told
_EXCELS_NOTE = re.compile(r'"?sep=.')  # of the delimiter
_NO_HEADER = "name the columns (columns, or --columns)"
# The csv module has one limit on cells for the whole process.
_CELL_LIMIT = threading.Lock()

Lines = Iterator[tuple[int, str]]
CsvRows = Iterator[tuple[int, Cells | ValueError]]


class Header(NamedTuple):
    """The names of a file's columns, and what separates its cells."""

    names: list[str]
    delimiter: str
    is_spaced: bool  # a space follows each delimiter

    def reader(self, lines: Iterator[str], *, strict: bool = False) -> Iterator[list[str]]:
        """Return a reader of lines that are written as the header is."""
        return csv.reader(
            lines, delimiter=self.delimiter, skipinitialspace=self.is_spaced, strict=strict
        )

    def cells(self, line: str) -> list[str]:
        """Return the cells of one line, without the spaces around them."""
        try:
            cells = _next_row(self.reader(iter([line]))) or []
        except csv.Error:
            return []
        return [cell.strip() for cell in cells[: MAX_FIELDS + 1]]


def under_header(
    lines: Lines, columns: Sequence[str], fields: Sequence[str], *, is_tsv: bool
) -> CsvRows:
    """Yield each row and its line. The header is the first line that has one of `columns`."""
    if set(fields) < set(columns):
        # Prefer one of `fields`: a title, or a part of a name, may read as a published shape's.
        first, lines = _first_lines(lines)
        above_json = itertools.takewhile(lambda line: not re.search(r'[\[{]"', line), first)
        if any(header_in(line, fields) for line in above_json):
            columns = fields
    number, header = _find_header(lines, columns, is_tsv=is_tsv)
    with json_files.blame(f"line {number}"):
        check_columns([field_name(name) for name in header.names])
    for number, cells in _split(lines, header):
        yield number, _row(header, cells)


def under_columns(lines: Lines, names: list[str], *, is_tsv: bool) -> CsvRows:
    """Yield each row and its line, of a file whose columns have these names."""
    first, lines = _first_lines(lines)
    header = _header_of_rows(first, names, is_tsv=is_tsv)
    from_first_row = itertools.dropwhile(lambda item: not _is_filled(item[1]), lines)
    spelt = set(map(field_name, names))
    for place, (number, cells) in enumerate(_split(from_first_row, header)):
        if place == 0 and not spelt.isdisjoint(map(field_name, cells)):
            raise ValueError(
                f"line {number} looks like a header, with other names than columns (--columns). "
                "Leave that option out, or remove the line. If it is a row, add a header above it."
            )
        if len(cells) < len(names):
            fault = f"it has cells for {len(cells)} of the columns {listed(names)}"
            yield number, ValueError(f"{fault}. Give it one for each, or remove the line.")
        else:
            yield number, _row(header, cells)


def header_in(line: str, fields: Sequence[str], *, is_tsv: bool = False) -> Header | None:
    """Return a line as a header, if it names a column that holds one of `fields`."""
    wanted, headers = outer_names(fields), []
    for delimiter in _delimiters(is_tsv):
        header = Header([], delimiter, is_spaced=f"{delimiter} " in line)
        names = header.cells(line)
        if not wanted.isdisjoint(map(field_name, names)):
            headers.append(header._replace(names=names))
    return max(headers, key=lambda header: len(header.names), default=None)


def _delimiters(is_tsv: bool) -> list[str]:
    """Return the delimiters, first the one that the file's name speaks for."""
    return list(dict.fromkeys(("\t" if is_tsv else ",", *_DELIMITERS)))


def _is_filled(line: str) -> bool:
    return bool(line.strip(f'{_DELIMITERS}" \n')) and not _EXCELS_NOTE.match(line)


def _filled_lines(lines: Lines) -> Lines:
    return itertools.islice((item for item in lines if _is_filled(item[1])), _FIRST_LINES)


def _first_lines(lines: Lines) -> tuple[list[str], Lines]:
    """Return the first lines that hold anything, and all the lines anew."""
    lines, ahead = itertools.tee(lines)
    return [line for _, line in _filled_lines(ahead)], lines


def _find_header(lines: Lines, fields: Sequence[str], *, is_tsv: bool) -> tuple[int, Header]:
    """Move past the header, and past any title above it."""
    above: list[tuple[int, str]] = []
    for number, line in _filled_lines(lines):
        if header := header_in(line, fields, is_tsv=is_tsv):
            _refuse_rows_above(header, number, above)
            return number, header
        above.append((number, line.strip()))
    number, line = above[0] if above else (1, "")
    names = re.split(f" *[{_DELIMITERS}] *", line, maxsplit=MAX_FIELDS)
    raise ValueError(
        f"line {number}: the header must name a column {' or '.join(map(repr, fields))}, got "
        f"{listed(names)}. If that is the header, {OTHER_WAYS}. If there is none, {_NO_HEADER}."
    )


def _refuse_rows_above(header: Header, header_line: int, above: list[tuple[int, str]]) -> None:
    """Refuse text above the header that fills every column, as a row does and no title."""
    width = len(list(filter(None, header.names)))
    for number, line in above:
        if len(list(filter(None, header.cells(line)))) >= width:
            raise ValueError(
                f"line {number} may be a row, but stands above the header on line {header_line}. "
                f"If it is a title, remove it. If the file has no header, {_NO_HEADER}."
            )


def _header_of_rows(first: list[str], names: list[str], *, is_tsv: bool) -> Header:
    """Find the delimiter that gives the most of the first rows a cell for each of `names`."""
    fitting_rows = {}
    for delimiter in _delimiters(is_tsv):
        count = sum(line.count(delimiter) for line in first)
        spaced = sum(line.count(f"{delimiter} ") for line in first)
        header = Header(names, delimiter, is_spaced=delimiter != "\t" and 0 < spaced == count)
        if len(names) == 1 or (is_tsv and delimiter == "\t" and count):
            return header
        reader, widths = header.reader(iter(first)), []
        with contextlib.suppress(csv.Error):
            while (cells := _next_row(reader)) is not None:
                widths.append(len(cells))
        fitting_rows[delimiter] = header, widths.count(len(names))
    most = max(count for _, count in fitting_rows.values())
    best = [header for header, count in fitting_rows.values() if count == most]
    tabs = [header for header in best if header.delimiter == "\t"]
    if most and len(best) > 1 and not tabs:  # a text may hold the others, and seldom a tab
        raise ValueError(
            f"its cells may be separated by {best[0].delimiter!r} or by {best[1].delimiter!r}. "
            "Give it a header, in place of columns (--columns)."
        )
    if first and not most:
        raise ValueError(
            f"none of its first rows has {len(names)} cells, for the columns {listed(names)}. "
            "Name each column of the file (columns, or --columns)."
        )
    return tabs[0] if tabs else best[0]


def _split(lines: Lines, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Yield the line and the cells of each row that is neither empty nor the header once more."""
    names = [field_name(name) for name in header.names]
    for number, cells in _every_row(lines, header):
        is_header = len(cells) == len(names) and all(
            field_name(cell) == name for cell, name in zip(cells, names, strict=True)
        )
        # With one column, a prompt may be the very word that the header is, spelt otherwise.
        if is_header and (len(names) > 1 or cells[0].strip() == header.names[0]):
            continue
        if any(map(str.strip, cells)):
            yield number, cells


class _RowLines:
    """Gives a CSV reader its lines, and keeps those of the row that is being read."""

    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        self.start_row()

    def start_row(self) -> None:
        """Forget the last row."""
        self._text = io.StringIO()
        self.first_number = self.count = 0

    def __iter__(self) -> Iterator[str]:
        for number, line in self._lines:
            self.first_number = self.first_number or number
            self.count += 1
            self._text.write(line)
            if self._text.tell() > MAX_CHARACTERS + 1:
                raise ValueError(
                    f"line {self.first_number}: the row has more than {MAX_CHARACTERS} "
                    "characters. Is a quote not closed?"
                )
            yield line

    def kept(self) -> Lines:
        """Yield the row's lines once more."""
        self._text.seek(0)
        return enumerate(self._text, self.first_number)


def _every_row(lines: Lines, header: Header) -> Iterator[tuple[int, list[str]]]:
    row_lines = _RowLines(lines)
    reader = header.reader(iter(row_lines), strict=True)
    while True:
        row_lines.start_row()
        try:
            cells, is_valid = _next_row(reader), True
        except csv.Error:
            cells, is_valid = [], False
        if cells is None:
            return
        if (not is_valid or row_lines.count > 1) and _are_bare_rows(row_lines, header):
            for number, line in row_lines.kept():
                yield number, line.removesuffix("\n").split("\t")
        elif is_valid:
            yield row_lines.first_number, cells
        else:
            raise ValueError(
                f"line {row_lines.first_number}: a quoted cell is not closed, or text follows its "
                'closing quote. Inside a cell, write " as "".'
            )


def _are_bare_rows(lines: _RowLines, header: Header) -> bool:
    """Say whether each line is a row of a TSV file that quotes nothing, whose quotes are text."""
    tabs = len(header.names) - 1
    if header.delimiter != "\t" or (tabs == 0 and lines.count > 1):
        return False
    return all(line.count("\t") == tabs for _, line in lines.kept() if line.strip())


def _next_row(reader: Iterator[list[str]]) -> list[str] | None:
    with _CELL_LIMIT:
        before = csv.field_size_limit(MAX_CHARACTERS + 1)
        try:
            return next(reader, None)
        finally:
            csv.field_size_limit(before)


def _row(header: Header, cells: list[str]) -> Cells | ValueError:
    pairs = list(zip(header.names, cells, strict=False))
    # A first column with no name is the index that pandas and R write.
    nameless = [cell for name, cell in pairs[1:] if not name] + cells[len(header.names) :]
    if any(map(str.strip, nameless)):
        return ValueError(
            "there are more cells than the columns have names. Put a cell that holds "
            f"{header.delimiter!r} in double quotes."
        )
    filled = ((name, cell) for name, cell in pairs if name and cell.strip())
    return Cells(filled, filter(None, header.names))
