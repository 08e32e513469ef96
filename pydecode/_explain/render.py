"""Tables and notes as text for a terminal, or as HTML."""

import html
import unicodedata
from collections.abc import Iterable

from pydecode._explain.tables import Cell, Table
from pydecode._explain.wording import printable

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
