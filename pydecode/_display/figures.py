"""What the plots share. This module needs the ``plot`` extra."""

from pathlib import Path
from typing import Any

from pydecode._display.wording import escaped, printable
from pydecode._imports import needs_extra

with needs_extra("plot", "a plot"):
    from matplotlib import font_manager, pyplot, ticker
    from matplotlib.axes import Axes
    from matplotlib.backend_bases import FigureCanvasBase
    from matplotlib.figure import Figure, SubFigure
    from matplotlib.patches import Patch

__all__ = ["FORMATS", "LITERAL", "Axes", "Figure", "Patch", "drawable", "pyplot", "save", "ticker"]

FORMATS = frozenset(FigureCanvasBase.get_supported_filetypes())
# Keywords for a label that holds users' text, whose dollar signs start no formula.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}


def save(figure: Figure | SubFigure, path: Path) -> None:
    """Write the figure, or the one that it is part of, to a file, and close it.

    The file's suffix gives the format.
    """
    whole_figure = figure.figure
    try:
        whole_figure.savefig(path, dpi=150)
    finally:
        pyplot.close(whole_figure)


def drawable(text: str) -> str:
    """Escape the characters that no font of matplotlib's current families has."""
    paths = [
        font_manager.findfont(font_manager.FontProperties(family=[family]))
        for family in font_manager.FontProperties().get_family()
    ]
    fonts = list(map(font_manager.get_font, paths))
    drawn = []
    for character in printable(text):
        has_glyph = any(font.get_char_index(ord(character)) for font in fonts)
        drawn.append(character if has_glyph else escaped(character))
    return "".join(drawn)
