"""A report as a chart. This module needs the ``report`` extra."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from pydecode._display.figures import LITERAL, Axes, Figure, drawable, pyplot, ticker
from pydecode._display.wording import shortened
from pydecode.evaluate._reports.corpus_metrics import METRICS
from pydecode.evaluate._reports.estimates import fields_in, half_width, measures_in
from pydecode.evaluate._reports.grouping import labels_of
from pydecode.evaluate._reports.measures import IN_TOKENS, OF_SCORES, is_share

if TYPE_CHECKING:
    import pandas as pd  # type: ignore[import-untyped, unused-ignore]

_MAX_ROWS = 200
_MAX_PANELS_IN_A_ROW = 5


def draw(table: pd.DataFrame) -> Figure:
    """Draw a panel for each measure, with a line for each row."""
    columns = getattr(table, "columns", ())
    measures = measures_in(columns)
    if not measures or "config" not in columns or "prompts" not in columns:
        raise ValueError("a plot needs the columns config and prompts, and a figure with its _se.")
    if not 0 < len(table) <= _MAX_ROWS:
        raise ValueError(
            f"a plot shows 1 to {_MAX_ROWS} rows, got {len(table)}. Give some of them "
            "to pydecode.evaluate.plot_report."
        )
    labels = _labels(table)
    figure = _new_figure(len(measures), labels)
    for panel, measure in zip(figure.axes, measures, strict=True):
        _draw_panel(panel, table, measure)
    _list_configs(figure, labels)
    caption = "Means over prompts, with 95% intervals."
    if metrics := [measure for measure in measures if measure in METRICS]:
        caption += f" Of the whole corpus: {', '.join(metrics)}."
    failed = int(table["failed"].sum()) if "failed" in table else 0
    if failed:
        caption += f" {failed:,} samples failed."
    figure.supxlabel(caption, fontsize=8)
    return figure


def _labels(table: pd.DataFrame) -> list[str]:
    """Name each row by its config, and by its value of each field that the report is split by."""
    labels = [shortened(drawable(str(name)), 60) for name in table["config"]]
    for field in fields_in(list(table.columns)):
        for row, value in enumerate(labels_of(table[field].tolist())):
            labels[row] += f", {shortened(drawable(f'{field}={value}'), 40)}"
    return labels


def _new_figure(panel_count: int, labels: list[str]) -> Figure:
    """Make a grid of panels that share their y axis. Sizes are in inches."""
    rows = math.ceil(panel_count / _MAX_PANELS_IN_A_ROW)
    columns = math.ceil(panel_count / rows)
    width = 0.3 + 0.075 * max(map(len, labels)) + max(2.1 * columns, 4)
    height = 0.3 + rows * (0.7 + 0.27 * len(labels))
    figure = pyplot.figure(figsize=(width, height))
    figure.set_layout_engine("constrained", w_pad=0.08, h_pad=0.08)
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    for unused in panels[panel_count:]:
        unused.remove()
    return figure


def _list_configs(figure: Figure, labels: list[str]) -> None:
    """Name the configs on the shared y axis, from the top down."""
    figure.axes[0].set_yticks(range(len(labels)), labels)
    figure.axes[0].set_ylim(len(labels) - 0.4, -0.6)
    for panel in figure.axes:
        for label in panel.get_yticklabels():
            label.set(fontsize=9, **LITERAL)


def _draw_panel(panel: Axes, table: pd.DataFrame, measure: str) -> None:
    """Draw each row's estimate of one measure, with its 95% interval."""
    panel.errorbar(
        table[measure],
        range(len(table)),
        xerr=half_width(table[f"{measure}_se"], table["prompts"]),
        fmt="o",
        color="#2a78d6",
        markersize=5,
        capsize=2,
    )
    # An interval may reach below 0 or past 100%, but the axis stops just beyond those.
    lowest, highest = _range_of(measure)
    left, right = panel.get_xlim()
    margin = 0.04 * (right - left)
    panel.set_xlim(max(left, lowest - margin), min(right, highest + margin))
    panel.xaxis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 5, 10]))
    if is_share(measure):
        panel.xaxis.set_major_formatter(ticker.FuncFormatter(lambda x, _: f"{100 * x:.4g}%"))
    title = "length (tokens)" if measure == "length" else measure
    panel.set_title(title, loc="left", fontsize=10, fontweight="bold", **LITERAL)
    panel.grid(axis="y", color="#88888833")
    panel.tick_params(axis="y", length=0)
    panel.tick_params(axis="x", labelsize=8)
    panel.spines[["top", "right"]].set_visible(False)


def _range_of(measure: str) -> tuple[float, float]:
    if measure in OF_SCORES:
        return -math.inf, math.inf
    if measure in IN_TOKENS:
        return 0, math.inf
    return (0, 100) if measure in METRICS else (0, 1)
