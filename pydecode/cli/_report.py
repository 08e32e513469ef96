"""``pydecode report``."""

import argparse
import json
import math
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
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
from pydecode.evaluate._reports.corpus_metrics import METRICS, TOKENIZERS
from pydecode.evaluate._reports.grouping import labels_of
from pydecode.evaluate._reports.measures import OF_SCORES, OF_TEXTS, is_share

HELP = "Turn a run's records into a table: each config's accuracy or score, tokens and diversity."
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
    group.add_argument(
        "--answer",
        metavar="FIELD",
        help="the field of the prompts that holds the right answer, or a metric's references",
    )
    group.add_argument(
        "--judge",
        type=_stages.load,
        metavar="FILE:NAME",
        help="a Python function that is given a record, and returns True, False or a score",
    )
    group.add_argument(
        "--failed-score",
        type=float,
        metavar="X",
        help="the score of a sample that has no reply to judge (default: 0)",
    )
    group.add_argument(
        "--metric",
        type=_split_at_commas,
        action="extend",
        metavar="NAME,NAME",
        help=f"sacreBLEU's score of the replies against --answer: {', '.join(METRICS)}",
    )
    group.add_argument(
        "--tokenize",
        metavar="NAME",
        help=f"BLEU's tokenizer: {', '.join(TOKENIZERS)} (default: 13a)",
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
    group.add_argument(
        "--dropped",
        action="append",
        metavar="REASON",
        help="a finish reason with which a sample has no answer and no vote; may repeat",
    )


def _add_what_to_show(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--by",
        action="append",
        metavar="FIELD",
        help="a row for each config and value of a prompt's or a record's field; may repeat",
    )
    group.add_argument(
        "--compare",
        nargs=2,
        metavar=("A", "B"),
        help="print the paired difference A - B of two configs, with its 95%% interval",
    )
    formats = group.add_mutually_exclusive_group()
    formats.add_argument("--markdown", action="store_true", help="print the tables as Markdown")
    formats.add_argument(
        "--json", action="store_true", help="print one JSON object a line, for each row"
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
            arguments.metric,
            arguments.tokenize,
            arguments.failed_score,
        )
        pass_at = reporting._checked_pass_at(arguments.pass_at, marker)

    # All that can be refused is made before anything is printed.
    estimates = reporting._estimates(
        arguments.output, marker, pass_at, arguments.by, arguments.dropped
    )
    table = estimates.table()
    texts = None if arguments.texts is None else estimates.run.texts(arguments.config_name)
    printed = table if arguments.compare is None else estimates.difference(*arguments.compare)
    figure = None if arguments.plot is None else reporting.plot_report(table)

    fields = estimates.run.grouping.names
    _print(printed.to_dict("records"), fields, _signatures(table, marker), arguments)
    if texts is not None:
        _save_texts(texts, arguments.texts)
    if figure is not None:
        from pydecode._display.figures import save

        with json_files.writing(arguments.plot):
            save(figure, arguments.plot)


def _signatures(table: Mapping[str, Iterable[str]], marker: Marker) -> list[str]:
    """Return a line for each distinct signature of each metric."""
    return [
        f"{metric.name}: {signature}"
        for metric in marker.metrics
        for signature in dict.fromkeys(table[f"{metric.name}_signature"])
    ]


def _print(
    rows: Sequence[_TableRow],
    fields: Sequence[str],
    signatures: Sequence[str],
    arguments: argparse.Namespace,
) -> None:
    """Print a report or a comparison, which is split by `fields`."""
    allow_any_character()
    if arguments.json:
        print("\n".join(map(_as_json, rows)))
        return
    if arguments.compare is None:
        blocks = [*_config_tables(rows, fields), *signatures]
    else:
        blocks = [*_difference_table(rows, fields, *arguments.compare), *signatures]
    print(tables.as_markdown(blocks) if arguments.markdown else tables.as_text(blocks))


def _as_json(row: _TableRow) -> str:
    """Return a row as strict JSON, which has null for NaN."""
    return json.dumps({key: None if _is_nan(value) else value for key, value in row.items()})


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _config_tables(rows: Sequence[_TableRow], fields: Sequence[str]) -> Iterator[Table | str]:
    """Yield a table of the answers' figures and one of the texts', to fit a page, and a note."""
    from pydecode.evaluate._reports.estimates import COUNTS, measures_in

    counts = [name for name in COUNTS if name in rows[0] and name not in fields]
    measures = measures_in(rows[0])
    of_answers = [name for name in measures if name not in OF_TEXTS]
    of_texts = [name for name in measures if name in OF_TEXTS]
    if of_answers:
        yield _config_table(rows, fields, [*counts, *of_answers])
        yield _config_table(rows, fields, of_texts)
    else:
        yield _config_table(rows, fields, [*counts, *of_texts])
    yield f"Means over prompts \N{PLUS-MINUS SIGN} one standard error, {_units(measures)}."


def _config_table(rows: Sequence[_TableRow], fields: Sequence[str], names: Sequence[str]) -> Table:
    columns = [[row["config"] for row in rows], *_field_columns(rows, fields)]
    columns += [_column(rows, name) for name in names]
    cells = [[Cell(text) for text in texts] for texts in zip(*columns, strict=True)]
    alignment = "<" * (1 + len(fields)) + ">" * len(names)
    return Table(["config", *fields, *names], alignment, cells)


def _field_columns(rows: Sequence[_TableRow], fields: Sequence[str]) -> list[list[str]]:
    return [labels_of([row[field] for row in rows]) for field in fields]


def _column(rows: Sequence[_TableRow], name: str) -> list[str]:
    """Spell a column of counts, or of figures, each with its standard error if that is known."""
    if f"{name}_se" not in rows[0]:
        return [f"{row[name]:,}" for row in rows]
    decimals = _decimals(name, [row[name] for row in rows])
    texts = []
    for row in rows:
        text = _figure(row[name], name, decimals)
        if not math.isnan(error := row[f"{name}_se"]):
            text += f" \N{PLUS-MINUS SIGN} {_figure(error, name, decimals)}"
        texts.append(text)
    return texts


def _difference_table(
    rows: Sequence[_TableRow], fields: Sequence[str], first: str, second: str
) -> Iterator[Table | str]:
    """Yield a table that compares two configs, with a row for each measure, and a note."""
    cells = []
    for row, *labels in zip(rows, *_field_columns(rows, fields), strict=True):
        measure = row["measure"]
        decimals = _decimals(measure, [row["a"], row["b"]])
        low = _figure(row["low"], measure, decimals, signed=True)
        high = _figure(row["high"], measure, decimals, signed=True)
        texts = [
            *labels,
            measure,
            _figure(row["a"], measure, decimals),
            _figure(row["b"], measure, decimals),
            _figure(row["difference"], measure, decimals, signed=True),
            _UNKNOWN if low == _UNKNOWN else f"{low} to {high}",
            f"{row['prompts']:,}",
        ]
        cells.append([Cell(text) for text in texts])
    header = [*fields, "measure", first, second, "difference", "95% interval", "prompts"]
    yield Table(header, "<" * len(fields) + "<>>>>>", cells)
    measures = dict.fromkeys(row["measure"] for row in rows)
    yield f"The first less the second, paired by prompt, {_units(measures)}."


def _units(measures: Collection[str]) -> str:
    """Say what the figures are given in."""
    units = ["in percent"]
    for names, unit in (
        (OF_SCORES, "as the judge gives it"),
        (METRICS, "of the whole corpus, from 0 to 100"),
        (["tokens"], "as one sample spends them"),
        (["length"], "in tokens"),
    ):
        shown = [name for name in names if name in measures]
        if shown:
            units.append(f"{' and '.join(shown)} {unit}")
    return "; ".join(units)


def _decimals(measure: str, values: Iterable[float]) -> int:
    """Return one, or for a judge's scores as many as show three digits of the largest."""
    largest = max((abs(value) for value in values if not math.isnan(value)), default=0)
    if measure not in OF_SCORES or largest == 0:
        return 1
    return max(1, 2 - math.floor(math.log10(largest)))


def _figure(value: float, measure: str, decimals: int, *, signed: bool = False) -> str:
    """Spell a share in percent and any other figure as it is, and neither as -0.0."""
    if math.isnan(value):
        return _UNKNOWN
    shown = value * 100 if is_share(measure) else value
    return f"{shown:+z.{decimals}f}" if signed else f"{shown:z.{decimals}f}"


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
