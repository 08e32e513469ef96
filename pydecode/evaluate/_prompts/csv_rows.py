"""The rows of a CSV or TSV file, under its own header or under columns that the user names."""

import csv
import io
import itertools
from collections.abc import Iterator

from pydecode._inputs import json_files
from pydecode._inputs.limits import MAX_CHARACTERS
from pydecode.evaluate._prompts.csv_header import (
    CsvHeader,
    find_header,
    has_content,
    header_for_columns,
    next_cells,
    peek_at_first_lines,
)
from pydecode.evaluate._prompts.fields import (
    NAME_THE_PROMPT_FIELD,
    CsvRow,
    NumberedRows,
    RowKeys,
    check_columns,
    field_name,
    listed,
    names_any_field,
)
from pydecode.evaluate._prompts.text_lines import NumberedLines

NumberedCells = Iterator[tuple[int, list[str]]]  # each row's first line, and its cells


def under_header(lines: NumberedLines, row_keys: RowKeys, *, is_tsv: bool) -> NumberedRows:
    """Yield the rows below a file's header. A title above that is passed over."""
    header_line, header, lines = find_header(lines, row_keys, is_tsv=is_tsv)
    with json_files.blame(f"line {header_line}"):
        check_columns([field_name(name) for name in header.names])
    for number, cells in _cells_of_data_rows(lines, header):
        yield number, _row(header, cells)


def under_columns(
    lines: NumberedLines, names: list[str], row_keys: RowKeys, *, is_tsv: bool
) -> NumberedRows:
    """Yield the rows of a file that has no header, whose columns have these names."""
    if not row_keys.are_optional and not names_any_field(names, row_keys.columns):
        raise ValueError(
            f"columns (--columns) must name {' or '.join(map(repr, row_keys.columns))}, got "
            f"{listed(names)}. Rename one, or {NAME_THE_PROMPT_FIELD}."
        )
    first_lines, lines = peek_at_first_lines(lines)
    header = header_for_columns(first_lines, names, is_tsv=is_tsv)
    from_first_row = itertools.dropwhile(lambda numbered: not has_content(numbered[1]), lines)
    fields = {field_name(name) for name in names}
    for index, (number, cells) in enumerate(_cells_of_data_rows(from_first_row, header)):
        if index == 0 and any(field_name(cell) in fields for cell in cells):
            raise ValueError(
                f"line {number} looks like a header, with other names than columns (--columns). "
                "Leave that option out, or remove the line. If it is a row, add a header above it."
            )
        if len(cells) < len(names):
            fault = f"it has cells for {len(cells)} of the columns {listed(names)}"
            yield number, ValueError(f"{fault}. Give it one for each, or remove the line.")
        else:
            yield number, _row(header, cells)


def _cells_of_data_rows(lines: NumberedLines, header: CsvHeader) -> NumberedCells:
    """Yield the rows that are neither empty nor the header once more, as in joined files."""
    fields = [field_name(name) for name in header.names]
    for number, cells in _cells_of_all_rows(lines, header):
        is_empty = not any(cell.strip() for cell in cells)
        if not is_empty and not _repeats_header(cells, header, fields):
            yield number, cells


def _repeats_header(cells: list[str], header: CsvHeader, fields: list[str]) -> bool:
    """Say whether a row is the header, whose names `field_name` spells as `fields`."""
    if len(cells) != len(fields):
        return False
    if len(cells) == 1:  # a prompt may be the very word that the header is, spelt otherwise
        return cells[0].strip() == header.names[0]
    return all(field_name(cell) == field for cell, field in zip(cells, fields, strict=True))


class _RowLines:
    """Gives a CSV reader its lines, and keeps those of the row that is being read."""

    def __init__(self, lines: NumberedLines) -> None:
        self._lines = lines
        self.start_row()

    def start_row(self) -> None:
        """Forget the last row."""
        self._text = io.StringIO()
        self.first_number = 0
        self.count = 0

    def __iter__(self) -> Iterator[str]:
        for number, line in self._lines:
            if self.count == 0:
                self.first_number = number
            self.count += 1
            self._text.write(line)
            if self._text.tell() > MAX_CHARACTERS + len("\n"):
                raise ValueError(
                    f"line {self.first_number}: the row has more than {MAX_CHARACTERS} "
                    "characters. Is a quote not closed?"
                )
            yield line

    def replay(self) -> NumberedLines:
        """Yield the row's lines once more."""
        self._text.seek(0)
        return enumerate(self._text, self.first_number)


def _cells_of_all_rows(lines: NumberedLines, header: CsvHeader) -> NumberedCells:
    row_lines = _RowLines(lines)
    reader = header.reader(row_lines, strict=True)
    while True:
        row_lines.start_row()
        has_valid_quotes = True
        try:
            cells = next_cells(reader)
        except csv.Error:
            cells = []
            has_valid_quotes = False
        if cells is None:
            return
        # A quote that is only text breaks the CSV row, or joins several lines into one.
        quote_may_be_text = not has_valid_quotes or row_lines.count > 1
        if quote_may_be_text and _are_unquoted_tsv_rows(row_lines, header):
            for number, line in row_lines.replay():
                yield number, line.removesuffix("\n").split("\t")
        elif has_valid_quotes:
            yield row_lines.first_number, cells
        else:
            raise ValueError(
                f"line {row_lines.first_number}: a quoted cell is not closed, or text follows its "
                'closing quote. Inside a cell, write " as "".'
            )


def _are_unquoted_tsv_rows(lines: _RowLines, header: CsvHeader) -> bool:
    """Say whether each line is a row of a TSV file that quotes nothing, whose quotes are text."""
    tabs_in_a_row = len(header.names) - 1
    if header.delimiter != "\t" or (tabs_in_a_row == 0 and lines.count > 1):
        return False
    return all(line.count("\t") == tabs_in_a_row for _, line in lines.replay() if line.strip())


def _row(header: CsvHeader, cells: list[str]) -> CsvRow | ValueError:
    pairs = list(zip(header.names, cells, strict=False))
    # A first column with no name is the index that pandas and R write.
    nameless_cells = [cell for name, cell in pairs[1:] if not name] + cells[len(header.names) :]
    if any(cell.strip() for cell in nameless_cells):
        return ValueError(
            "there are more cells than the columns have names. Put a cell that holds "
            f"{header.delimiter!r} in double quotes."
        )
    filled = {name: cell for name, cell in pairs if name and cell.strip()}
    return CsvRow(filled, [name for name in header.names if name])
