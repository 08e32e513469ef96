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
from pydecode.cli import _flags, _outputs, _stages
from pydecode.cli._parser import UsageError, usage
from pydecode.cli._terminal import allow_any_character
from pydecode.evaluate import reporting
from pydecode.evaluate._reports.answers import Marker
from pydecode.evaluate._reports.measures import IN_TOKENS, OF_TEXTS

HELP = "Turn a run's records into a table: accuracy, pass@k, diversity and length of each config."
EXAMPLE = """\
pydecode report out.jsonl --answer answer --extract number --pass-at 1,8 --plot table.png"""
Row = Mapping[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    parser.add_argument("output", metavar="RECORDS", help="the output of pydecode run")
    answers = parser.add_argument_group("answers")
    add = answers.add_mutually_exclusive_group().add_argument
    add("--answer", metavar="FIELD", help="the field of the prompts that holds the right answer")
    what = "a Python function that is given a record, and says whether it is right"
    add("--judge", type=_stages.load, metavar="FILE:NAME", help=what)
    add = answers.add_argument
    what = "a reply's answer: exact (the default), number, math, a regex, or FILE.py:NAME"
    add("--extract", type=_extract, metavar="HOW", help=what)
    what = "the field that lists the choices, or one for each; the right answer is an index"
    add("--choices", type=_fields, metavar="FIELD,FIELD", help=what)
    what = "the right answer is an index, and this is the first choice's (default: 0)"
    add("--first-index", type=int, choices=(0, 1), help=what)
    add("--pass-at", type=_sizes, action="extend", metavar="K,K", help="estimate pass@k for these")

    shown = parser.add_argument_group("what to show")
    what = "print the paired difference A - B of two configs, with its 95%% interval"
    shown.add_argument("--compare", nargs=2, metavar=("A", "B"), help=what)
    add = shown.add_mutually_exclusive_group().add_argument
    add("--markdown", action="store_true", help="print the tables as Markdown")
    add("--json", action="store_true", help="print one JSON object a line, for each config")
    add = shown.add_argument
    add("--plot", type=_outputs.path, metavar="FILE", help="save a PNG, SVG or PDF chart")
    what = "save the replies in the prompts' order, one a line"
    add("--texts", type=_outputs.path, metavar="FILE", help=what)
    add("--config-name", metavar="NAME", help="whose texts, if the run has several configs")


def _extract(text: str) -> Any:
    return _stages.load(text) if re.fullmatch(r".+\.py(:\w*)?", text) else text


def _fields(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


def _sizes(text: str) -> list[int]:
    return [_flags.count(part.strip()) for part in text.split(",")]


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
        sizes = reporting._sizes(arguments.pass_at, marker)
    figures = reporting._figures(arguments.output, marker, sizes)
    table = figures.table()
    texts = None if arguments.texts is None else figures.run.texts(arguments.config_name)
    frame = table if arguments.compare is None else figures.difference(*arguments.compare)
    rows = frame.to_dict("records")
    allow_any_character()
    if arguments.json:
        print("\n".join(map(_as_json, rows)))
    else:
        blocks = _of_gaps(rows, *arguments.compare) if arguments.compare else _of_configs(rows)
        print((tables.as_markdown if arguments.markdown else tables.as_text)(blocks))
    if texts is not None:
        _save_texts(texts, arguments.texts)
    if arguments.plot is not None:
        from pydecode._display.figures import save

        with json_files.writing(arguments.plot):
            save(reporting.plot_report(table), arguments.plot)


def _as_json(row: Row) -> str:
    return json.dumps({key: None if value != value else value for key, value in row.items()})


def _of_configs(rows: Sequence[Row]) -> Iterator[Table | str]:
    """Yield a table of the answers' figures and one of the texts', to fit a page."""
    from pydecode.evaluate._reports.estimates import COUNTS, measures_in

    of_answers = [name for name in measures_in(rows[0]) if name not in OF_TEXTS]
    counts = [name for name in COUNTS if name in rows[0]]
    for names in [[*counts, *of_answers], OF_TEXTS] if of_answers else [[*counts, *OF_TEXTS]]:
        cells = [[Cell(row["config"]), *(_cell(row, name) for name in names)] for row in rows]
        yield Table(["config", *names], "<" + ">" * len(names), cells)
    yield "Means over prompts \N{PLUS-MINUS SIGN} one standard error, in percent; length in tokens."


def _cell(row: Row, name: str) -> Cell:
    if f"{name}_se" not in row:
        return Cell(f"{row[name]:,}")
    mean, error = (_figure(row[key], name) for key in (name, f"{name}_se"))
    return Cell(mean if error == "-" else f"{mean} \N{PLUS-MINUS SIGN} {error}")


def _of_gaps(rows: Sequence[Row], a: str, b: str) -> Iterator[Table | str]:
    cells = []
    for row in rows:
        name = row["measure"]
        gap, low, high = (_figure(row[key], name, "+") for key in ("difference", "low", "high"))
        means = _figure(row["a"], name), _figure(row["b"], name)
        interval = low if low == "-" else f"{low} to {high}"
        cells.append(list(map(Cell, [name, *means, gap, interval, f"{row['prompts']:,}"])))
    yield Table(["measure", a, b, "difference", "95% interval", "prompts"], "<>>>>>", cells)
    yield "The first less the second, paired by prompt, in percent; length in tokens."


def _figure(value: float, name: str, sign: str = "") -> str:
    return "-" if math.isnan(value) else f"{value * (1 if name == IN_TOKENS else 100):{sign}z.1f}"


def _save_texts(texts: Sequence[str | None], path: Path) -> None:
    """Write an empty line for a sample that failed, so that the others keep their places."""
    lines = [" ".join((text or "").splitlines()) for text in texts]
    if joined := sum(len((text or "").splitlines()) > 1 for text in texts):
        warnings.warn(
            f"in {path}, spaces stand for the line breaks of {joined} texts.", stacklevel=1
        )
    with json_files.writing(path):
        path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
