"""An explanation's tables, as text for a terminal or as HTML."""

from __future__ import annotations

import html
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pydecode._explain.wording import describe, percent, printable, quoted, shortened

if TYPE_CHECKING:
    from pydecode._explain.results import Candidate, Explanation
    from pydecode._explain.trace import Stage


class Cell(NamedTuple):
    """A text, a bar from 0 to 1 behind it, and a style: "code", "removed" or "drawn"."""

    text: str
    bar: float = 0.0
    style: str = ""


class Table(NamedTuple):
    """Rows under headings. `align` has "<" or ">" for each column."""

    headings: list[str]
    align: str
    rows: list[list[Cell]]


_STAGE_HEADINGS = ["stage", "tokens", "mass kept", "model's mass", "entropy"]
_TOKEN_HEADINGS = ["token", "id", "rank", "before"]


def stages(explanation: Explanation) -> Table:
    """List what each edit and stage kept."""
    return Table(_STAGE_HEADINGS, "<>>>>", list(map(_stage_cells, explanation.stages)))


def tokens(explanation: Explanation) -> Table:
    """List each token's probability before and after."""
    rows = []
    for token in explanation.tokens:
        outcome = Cell("drawn", style="drawn") if token.id == explanation.drawn else Cell("")
        if token.removed_by:
            outcome = Cell(f"removed by {token.removed_by}", style="removed")
        rows.append([*_token_cells(token), _probability(token.after), outcome])
    return Table([*_TOKEN_HEADINGS, "after", "outcome"], "<>>>><", rows)


def side_by_side(explanations: Sequence[Explanation], listed: Sequence[Candidate]) -> list[Table]:
    """List every config's stages, then the tokens with one column for each config."""
    # Many settings are too wide for a heading, so such a config gets a number.
    names = [
        each.name if each._given_name or len(each.name) <= 24 else f"config {place}"
        for place, each in enumerate(explanations, 1)
    ]
    rows = [[Cell(""), *_stage_cells(explanations[0].stages[0])]]
    for name, each in zip(names, explanations, strict=True):
        for place, stage in enumerate(each.stages[1:] or each.stages):
            rows.append([Cell("" if place else name), *_stage_cells(stage)])
    outcomes = [
        [*_token_cells(token), *(_outcome(each, token.id) for each in explanations)]
        for token in listed
    ]
    return [
        Table(["config", *_STAGE_HEADINGS], "<<>>>>", rows),
        Table([*_TOKEN_HEADINGS, *names], "<>>>" + ">" * len(names), outcomes),
    ]


def notes(explanations: Sequence[Explanation]) -> list[str]:
    """Say what the tables cannot."""
    if any(
        each.drawn is None and 0 < (each.config.xtc_probability or 0) < 1 for each in explanations
    ):
        return ["XTC acts by chance, so this view changes from call to call. A seed fixes it."]
    return []


def _stage_cells(stage: Stage) -> list[Cell]:
    return [
        Cell(describe(stage.name, stage.settings), style="code"),
        Cell(f"{stage.kept:,}"),
        Cell(percent(stage.mass)),
        Cell(percent(stage.model_mass)),
        Cell(f"{stage.entropy:.3f}"),
    ]


def _token_cells(token: Candidate) -> list[Cell]:
    text = Cell(shortened(quoted(token.id, token.text), 40), style="code")
    return [text, Cell(str(token.id)), Cell(f"{token.rank:,}"), _probability(token.before)]


def _probability(share: float) -> Cell:
    return Cell(percent(share), share)


def _outcome(explanation: Explanation, index: int) -> Cell:
    token = explanation.token(index)
    if token.removed_by:
        return Cell(f"({token.removed_by})", style="removed")
    if index == explanation.drawn:
        return Cell(f"drawn {percent(token.after)}", token.after, "drawn")
    return _probability(token.after)


# Inline styles, with no colour for text or page, so that they suit light and dark themes.
_STYLES = {
    "": "",
    "code": "font-family:monospace;",
    "removed": "opacity:0.65;font-style:italic;",
    "drawn": "font-weight:bold;",
}
# In pixels, so that all columns have one scale.
_BAR = "min-width:80px;background:linear-gradient(to right,#2a78d666 {0:.1f}px,transparent 0);"


def as_text(blocks: Iterable[Table | str]) -> str:
    """Return aligned columns, with a blank line between blocks."""
    return "\n\n".join(block if isinstance(block, str) else _text(block) for block in blocks)


def _text(table: Table) -> str:
    rows = [table.headings, *([cell.text for cell in row] for row in table.rows)]
    columns = []
    for side, column in zip(table.align, zip(*rows, strict=True), strict=True):
        texts = list(map(printable, column))
        widest = max(map(_width, texts))
        columns.append([f"{text:{side}{widest + len(text) - _width(text)}}" for text in texts])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def _width(text: str) -> int:
    """Count a terminal's cells: two for a wide character, none for a mark on another."""
    return sum(
        2 if unicodedata.east_asian_width(letter) in "WF" else 1
        for letter in text
        if unicodedata.category(letter) not in ("Mn", "Me")
    )


def as_html(blocks: Iterable[Table | str]) -> str:
    """Return a fragment in ASCII."""
    parts = (
        f"<p>{_safe(block)}</p>" if isinstance(block, str) else _html(block) for block in blocks
    )
    # The classes keep MathJax from reading a token's dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">\n{"".join(parts)}</div>'


def _html(table: Table) -> str:
    def line(tag: str, cells: Iterable[Cell]) -> str:
        pairs = zip(cells, table.align, strict=True)
        return f"<tr>{''.join(_cell(tag, cell, side) for cell, side in pairs)}</tr>\n"

    head = line("th", map(Cell, table.headings))
    body = "".join(line("td", row) for row in table.rows)
    return (
        '<table style="border-collapse:collapse;margin:0 0 1em 0">\n'
        f"<thead>{head}</thead>\n<tbody>\n{body}</tbody></table>\n"
    )


def _cell(tag: str, cell: Cell, side: str) -> str:
    style = f"text-align:{'left' if side == '<' else 'right'};padding:2px 10px;white-space:pre;"
    style += _STYLES[cell.style] + (_BAR.format(100 * cell.bar) if cell.bar else "")
    return f'<{tag} style="{style}">{_safe(cell.text)}</{tag}>'


def _safe(text: str) -> str:
    return html.escape(printable(text)).encode("ascii", "xmlcharrefreplace").decode()
