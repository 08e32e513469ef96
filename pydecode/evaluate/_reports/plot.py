"""A report as a chart. This module needs the ``report`` extra."""

import math
from typing import Any

from pydecode._display.figures import LITERAL, drawable, pyplot, ticker
from pydecode._display.wording import shortened
from pydecode.evaluate._reports.estimates import half_width, measures_in
from pydecode.evaluate._reports.measures import IN_TOKENS

_MOST_CONFIGS = 200
_MOST_ACROSS = 5


def draw(table: Any) -> Any:
    """Draw a panel for each figure, with a line for each config."""
    measures = measures_in(getattr(table, "columns", ()))
    if not (measures and {"config", "prompts"} <= {*table.columns}):
        raise ValueError("a plot needs the columns config and prompts, and a figure with its _se.")
    if not 0 < len(table) <= _MOST_CONFIGS:
        raise ValueError(
            f"a plot shows 1 to {_MOST_CONFIGS} configs, got {len(table)}. Give some of the rows "
            "to pydecode.evaluate.plot_report."
        )
    names = [shortened(drawable(str(name)), 60) for name in table["config"]]
    down = math.ceil(len(measures) / _MOST_ACROSS)
    across = math.ceil(len(measures) / down)
    width = 0.3 + 0.075 * max(map(len, names)) + max(2.1 * across, 4)
    figure = pyplot.figure(
        figsize=(width, 0.3 + down * (0.7 + 0.27 * len(names))), layout="constrained"
    )
    figure.get_layout_engine().set(w_pad=0.08, h_pad=0.08)  # type: ignore[union-attr, call-arg]
    panels = figure.subplots(down, across, sharey=True, squeeze=False).ravel()
    for panel, measure in zip(panels, measures, strict=False):
        _draw_panel(panel, table, measure)
    for unused in panels[len(measures) :]:
        unused.remove()
    panels[0].set_yticks(range(len(names)), names)
    panels[0].set_ylim(len(names) - 0.4, -0.6)
    for label in (label for panel in figure.axes for label in panel.get_yticklabels()):
        label.set(fontsize=9, **LITERAL)
    failed = int(table["failed"].sum()) if "failed" in table else 0
    note = "Means over prompts, with 95% intervals." + f" {failed:,} samples failed." * bool(failed)
    figure.supxlabel(note, fontsize=8)
    return figure


def _draw_panel(panel: Any, table: Any, measure: str) -> None:
    reach = half_width(table[f"{measure}_se"], table["prompts"])
    style = {"fmt": "o", "color": "#2a78d6", "markersize": 5, "capsize": 2}
    panel.errorbar(table[measure], range(len(table)), xerr=reach, **style)
    most, (low, high) = math.inf if measure == IN_TOKENS else 1, panel.get_xlim()
    edge = 0.04 * (high - low)
    panel.set_xlim(max(low, -edge), min(high, most + edge))
    panel.xaxis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 5, 10]))
    if measure != IN_TOKENS:
        panel.xaxis.set_major_formatter(ticker.FuncFormatter(lambda x, _: f"{100 * x:.4g}%"))
    title = f"{measure} (tokens)" if measure == IN_TOKENS else measure
    panel.set_title(title, loc="left", fontsize=10, fontweight="bold", **LITERAL)
    panel.grid(axis="y", color="#88888833")
    panel.tick_params(axis="y", length=0)
    panel.tick_params(axis="x", labelsize=8)
    panel.spines[["top", "right"]].set_visible(False)
