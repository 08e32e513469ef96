"""``pydecode report``."""

import argparse
import json
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydecode._display import tables
from pydecode._display.tables import Cell, Table
from pydecode._inputs import json_files
from pydecode._rows.user_stages import Function
from pydecode.cli import _flags, _outputs, _stages
from pydecode.cli._parser import UsageError, usage
from pydecode.cli._terminal import allow_any_character
from pydecode.evaluate import reporting
from pydecode.evaluate._reports.answers import Marker
from pydecode.evaluate._reports.measures import IN_TOKENS, OF_TEXTS

HELP = "Turn a run's records into a table: accuracy, pass@k, diversity and length of each config."
EXAMPLE = """\
pydecode report out.jsonl --answer answer --extract number --pass-at 1,8 --plot table.png"""
_UNKNOWN = "-"
_TableRow = Mapping[str, Any]  # of a data frame that `reporting` makes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    parser.add_argument("output", metavar="RECORDS", help="the output of pydecode run")
    _add_answers(parser.add_argument_group("answers"))
    _add_what_to_show(parser.add_argument_group("what to show"))


def _add_answers(group: argparse._ArgumentGroup) -> None:
    truth = group.add_mutually_exclusive_group()
    truth.add_argument(
        "--answer", metavar="FIELD", help="the field of the prompts that holds the right answer"
    )
    truth.add_argument(
        "--judge",
        type=_stages.load,
        metavar="FILE:NAME",
        help="a Python function that is given a record, and says whether it is right",
    )
    group.add_argument(
        "--extract",
        type=_parse_extract,
        metavar="HOW",
        help="a reply's answer: exact (the default), number, math, a regex, or FILE.py:NAME",
    )
    group.add_argument(
        "--choices",
        type=_split_at_commas,
        metavar="FIELD,FIELD",
        help="the field that lists the choices, or one for each; the right answer is an index",
    )
    group.add_argument(
        "--first-index",
        type=int,
        choices=(0, 1),
        help="the right answer is an index, and this is the first choice's (default: 0)",
    )
    group.add_argument(
        "--pass-at",
        type=_parse_counts,
        action="extend",
        metavar="K,K",
        help="estimate pass@k for these",
    )


def _add_what_to_show(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--compare",
        nargs=2,
        metavar=("A", "B"),
        help="print the paired difference A - B of two configs, with its 95%% interval",
    )
    formats = group.add_mutually_exclusive_group()
    formats.add_argument("--markdown", action="store_true", help="print the tables as Markdown")
    formats.add_argument(
        "--json", action="store_true", help="print one JSON object a line, for each config"
    )
    group.add_argument(
        "--plot", type=_outputs.path, metavar="FILE", help="save a PNG, SVG or PDF chart"
    )
    group.add_argument(
        "--texts",
        type=_outputs.path,
        metavar="FILE",
        help="save the replies in the prompts' order, one a line",
    )
    group.add_argument(
        "--config-name", metavar="NAME", help="whose texts, if the run has several configs"
    )


def _parse_extract(text: str) -> str | Function:
    names_a_function = re.fullmatch(r".+\.py(:\w*)?", text)
    return _stages.load(text) if names_a_function else text


def _split_at_commas(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


def _parse_counts(text: str) -> list[int]:
    return [_flags.count(part) for part in _split_at_commas(text)]


def run(arguments: argparse.Namespace) -> None:
    """Read the records once, and print and save what was asked for."""
    if arguments.config_name is not None and arguments.texts is None:
        raise UsageError("--config-name says whose texts to save, so it needs --texts too.")
    _outputs.check(arguments, ("plot", "texts"), [arguments.output])
    with usage():
        marker = Marker(
            arguments.answer,
            arguments.extract,
            arguments.judge,
            arguments.choices,
            arguments.first_index,
        )
        pass_at = reporting._checked_pass_at(arguments.pass_at, marker)

    # All that can be refused is made before anything is printed.
    estimates = reporting._estimates(arguments.output, marker, pass_at)
    table = estimates.table()
    texts = None if arguments.texts is None else estimates.run.texts(arguments.config_name)
    printed = table if arguments.compare is None else estimates.difference(*arguments.compare)

    _print(printed.to_dict("records"), arguments)
    if texts is not None:
        _save_texts(texts, arguments.texts)
    if arguments.plot is not None:
        from pydecode._display.figures import save

        with json_files.writing(arguments.plot):
            save(reporting.plot_report(table), arguments.plot)


def _print(rows: Sequence[_TableRow], arguments: argparse.Namespace) -> None:
    allow_any_character()
    if arguments.json:
        print("\n".join(map(_as_json, rows)))
        return
    if arguments.compare is None:
        blocks = _config_tables(rows)
    else:
        blocks = _difference_table(rows, *arguments.compare)
    print(tables.as_markdown(blocks) if arguments.markdown else tables.as_text(blocks))


def _as_json(row: _TableRow) -> str:
    """Return a row as strict JSON, which has null for NaN."""
    return json.dumps({key: None if _is_nan(value) else value for key, value in row.items()})


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _config_tables(rows: Sequence[_TableRow]) -> Iterator[Table | str]:
    """Yield a table of the answers' figures and one of the texts', to fit a page, and a note."""
    from pydecode.evaluate._reports.estimates import COUNTS, measures_in

    counts = [name for name in COUNTS if name in rows[0]]
    of_answers = [name for name in measures_in(rows[0]) if name not in OF_TEXTS]
    if of_answers:
        yield _config_table(rows, [*counts, *of_answers])
        yield _config_table(rows, OF_TEXTS)
    else:
        yield _config_table(rows, [*counts, *OF_TEXTS])
    yield "Means over prompts \N{PLUS-MINUS SIGN} one standard error, in percent; length in tokens."


def _config_table(rows: Sequence[_TableRow], columns: Sequence[str]) -> Table:
    cells = [[Cell(row["config"]), *(_cell(row, name) for name in columns)] for row in rows]
    alignment = "<" + ">" * len(columns)
    return Table(["config", *columns], alignment, cells)


def _cell(row: _TableRow, column: str) -> Cell:
    """Return a count, or a mean with its standard error if that is known."""
    if f"{column}_se" not in row:
        return Cell(f"{row[column]:,}")
    mean, error = row[column], row[f"{column}_se"]
    if math.isnan(error):
        return Cell(_figure(mean, column))
    return Cell(f"{_figure(mean, column)} \N{PLUS-MINUS SIGN} {_figure(error, column)}")


def _difference_table(rows: Sequence[_TableRow], first: str, second: str) -> Iterator[Table | str]:
    """Yield a table that compares two configs, with a row for each measure, and a note."""
    cells = []
    for row in rows:
        measure = row["measure"]
        low = _figure(row["low"], measure, signed=True)
        high = _figure(row["high"], measure, signed=True)
        texts = [
            measure,
            _figure(row["a"], measure),
            _figure(row["b"], measure),
            _figure(row["difference"], measure, signed=True),
            _UNKNOWN if low == _UNKNOWN else f"{low} to {high}",
            f"{row['prompts']:,}",
        ]
        cells.append([Cell(text) for text in texts])
    header = ["measure", first, second, "difference", "95% interval", "prompts"]
    yield Table(header, "<>>>>>", cells)
    yield "The first less the second, paired by prompt, in percent; length in tokens."


def _figure(value: float, measure: str, *, signed: bool = False) -> str:
    """Return a length in tokens, or a share in percent, with one decimal and never as -0.0."""
    if math.isnan(value):
        return _UNKNOWN
    shown = value if measure == IN_TOKENS else value * 100
    return f"{shown:+z.1f}" if signed else f"{shown:z.1f}"


def _save_texts(texts: Sequence[str | None], path: Path) -> None:
    """Write an empty line for a sample that failed, so that the others keep their places."""
    lines_of_texts = [(text or "").splitlines() for text in texts]
    num_joined = sum(1 for lines in lines_of_texts if len(lines) > 1)
    if num_joined:
        warnings.warn(
            f"in {path}, spaces stand for the line breaks of {num_joined} texts.", stacklevel=1
        )
    content = "".join(" ".join(lines) + "\n" for lines in lines_of_texts)
    with json_files.writing(path):
        path.write_text(content, encoding="utf-8")
