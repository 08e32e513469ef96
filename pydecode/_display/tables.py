"""Tables and lines of text: for a terminal, as Markdown or as HTML."""

import html
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from pydecode._display.wording import printable


class Cell(NamedTuple):
    """A cell's text. Only HTML shows its style, and the bar behind it, whose length is 0 to 1."""

    text: str
    bar: float = 0.0
    style: Literal["", "code", "removed", "drawn"] = ""


class Table(NamedTuple):
    """Rows under headings. `align` has "<" (left) or ">" (right) for each column."""

    headings: list[str]
    align: str
    rows: list[list[Cell]]


# Inline styles, with no colour for text or page, so that they suit light and dark themes.
_STYLES = {
    "": "",
    "code": "font-family:monospace;",
    "removed": "opacity:0.65;font-style:italic;",
    "drawn": "font-weight:bold;",
}
# In pixels, so that all columns have one scale.
_BAR = "min-width:80px;background:linear-gradient(to right,#2a78d666 {0:.1f}px,transparent 0);"
_MARKDOWN_SYNTAX = re.compile(
    r"""[\\`*\[\]<>|&~$]
    | (?<![^\W_]) _ | _ (?![^\W_])  # an underscore, unless it is inside a word like top_p""",
    re.VERBOSE,
)
_ZERO_WIDTH_CATEGORIES = ("Mn", "Me")  # marks that combine with the character before them
_DOUBLE_WIDTHS = ("W", "F")  # East Asian wide and full-width characters


def as_text(blocks: Iterable[Table | str]) -> str:
    """Return aligned columns, with a blank line between blocks."""
    return "\n\n".join(block if isinstance(block, str) else _text_table(block) for block in blocks)


def _text_table(table: Table) -> str:
    return "\n".join("  ".join(row).rstrip() for row in _padded_rows(table, printable))


def as_markdown(blocks: Iterable[Table | str]) -> str:
    """Return tables as GitHub reads them."""
    return "\n\n".join(
        _escape_markdown(block) if isinstance(block, str) else _markdown_table(block)
        for block in blocks
    )


def _markdown_table(table: Table) -> str:
    headings, *rows = _padded_rows(table, _escape_markdown)
    rule = []
    for heading, side in zip(headings, table.align, strict=True):
        dashes = "-" * max(_terminal_width(heading) - 1, 1)
        rule.append(dashes + (":" if side == ">" else "-"))
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, rule, *rows))


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable(text))


def _padded_rows(table: Table, escape: Callable[[str], str]) -> list[list[str]]:
    """Return the headings and then the rows, escaped, with each column at one width."""
    rows = [[escape(heading) for heading in table.headings]]
    rows += [[escape(cell.text) for cell in cells] for cells in table.rows]
    widths = [max(map(_terminal_width, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        for column, (side, width) in enumerate(zip(table.align, widths, strict=True)):
            text = row[column]
            padding = " " * (width - _terminal_width(text))
            row[column] = text + padding if side == "<" else padding + text
    return rows


def _terminal_width(text: str) -> int:
    """Count the cells that a text takes up in a terminal."""
    width = 0
    for character in text:
        if unicodedata.category(character) not in _ZERO_WIDTH_CATEGORIES:
            width += 2 if unicodedata.east_asian_width(character) in _DOUBLE_WIDTHS else 1
    return width


def as_html(blocks: Iterable[Table | str]) -> str:
    """Return a fragment in ASCII."""
    parts = (
        f"<p>{printable_html(block)}</p>" if isinstance(block, str) else _html_table(block)
        for block in blocks
    )
    return fragment("".join(parts))


def fragment(markup: str) -> str:
    """Wrap some HTML for a notebook."""
    # The classes keep MathJax from reading a token's dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">\n{markup}</div>'


def page(title: str, *fragments: str) -> str:
    """Return a whole page in ASCII, which is light or dark as the reader's system is."""
    head = (
        '<meta name="color-scheme" content="light dark">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{printable_html(title)}</title>"
    )
    body = '<body style="font-family:sans-serif;margin:1.5em">'
    return "\n".join(["<!DOCTYPE html>", head, body, *fragments, ""])


def _html_table(table: Table) -> str:
    head = _html_row("th", map(Cell, table.headings), table.align)
    body = "".join(_html_row("td", row, table.align) for row in table.rows)
    return (
        '<table style="border-collapse:collapse;margin:0 0 1em 0">\n'
        f"<thead>{head}</thead>\n<tbody>\n{body}</tbody></table>\n"
    )


def _html_row(tag: str, cells: Iterable[Cell], align: str) -> str:
    markup = "".join(_html_cell(tag, cell, side) for cell, side in zip(cells, align, strict=True))
    return f"<tr>{markup}</tr>\n"


def _html_cell(tag: str, cell: Cell, side: str) -> str:
    alignment = "left" if side == "<" else "right"
    style = f"text-align:{alignment};padding:2px 10px;white-space:pre;{_STYLES[cell.style]}"
    if cell.bar:
        style += _BAR.format(100 * cell.bar)
    return f'<{tag} style="{style}">{printable_html(cell.text)}</{tag}>'


def printable_html(text: str) -> str:
    """Spell one line of text as HTML, with its control characters made visible."""
    return ascii_html(printable(text))


def ascii_html(text: str) -> str:
    """Spell a text in ASCII, for an element or an attribute."""
    return html.escape(text).encode("ascii", "xmlcharrefreplace").decode()
