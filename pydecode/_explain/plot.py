"""Explanations as bar charts. This module needs the ``plot`` extra."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from pydecode._display.figures import LITERAL, Axes, Patch, drawable, pyplot, ticker
from pydecode._display.wording import describe, percent, quoted, shortened
from pydecode._explain.candidates import Candidate, ExplainedRow

_COLOURS = {"model": "#b4b8bf", "after": "#2a78d6", "drawn": "#e8710a", "removed": "#c5453a"}
_MAX_TOKENS = 200
_ROOM_FOR_NUMBERS = 1.35  # the length of the x axis, over that of the longest bar


def draw(
    explanations: Sequence[ExplainedRow], tokens: Sequence[Candidate], axes: Any
) -> list[Axes]:
    """Draw one panel for each explanation, with a pair of bars for each of `tokens`.

    `axes` is one Axes or any nesting of them, or None for a new figure.
    """
    if not 0 < len(tokens) <= _MAX_TOKENS:
        raise ValueError(f"a plot shows 1 to {_MAX_TOKENS} tokens, got {len(tokens)}. Change top.")
    labels = [shortened(drawable(quoted(token.id, token.text)), 30) for token in tokens]
    panels = _new_panels(explanations, labels) if axes is None else list(np.ravel(axes))
    if len(panels) != len(explanations):
        raise ValueError(f"axes must hold {len(explanations)}, one a config, got {len(panels)}.")

    longest_bar = 0.0
    for panel, explanation in zip(panels, explanations, strict=True):
        outcomes = [explanation.token(token.id) for token in tokens]
        _draw_bars(panel, outcomes, explanation.drawn)
        _format_axes(panel, labels)
        _write_captions(panel, explanation, line_length=56 if len(panels) == 1 else 28)
        for token in outcomes:
            longest_bar = max(longest_bar, token.before, token.after)
    for panel in panels:
        _set_scale(panel, longest_bar)

    keys = ["model", "after"]
    if any(explanation.drawn is not None for explanation in explanations):
        keys.append("drawn")
    handles = [Patch(color=_COLOURS[key], label=key) for key in keys]
    if axes is None:
        panels[0].figure.legend(
            handles=handles, loc="outside upper right", ncols=3, frameon=False, fontsize=9
        )
    else:
        panels[-1].legend(handles=handles, loc="lower right", frameon=False, fontsize=9)
    return panels


def _new_panels(explanations: Sequence[ExplainedRow], labels: Sequence[str]) -> list[Axes]:
    """Make a figure with room for the tokens' labels and the captions. Sizes are in inches."""
    caption_lines = max(len(explanation.stages) for explanation in explanations)
    width = 0.3 + 0.08 * max(map(len, labels)) + max(5.5, 2.7 * len(explanations))
    height = 1.4 + 0.3 * len(labels) + 0.15 * caption_lines
    figure = pyplot.figure(figsize=(width, height), layout="constrained")
    return list(figure.subplots(1, len(explanations), sharey=True, squeeze=False)[0])


def _draw_bars(panel: Axes, tokens: Sequence[Candidate], drawn: int | None) -> None:
    """Give each token a thin bar for the model's probability, over a thick one for the result."""
    ys = np.arange(len(tokens))
    colours = [_COLOURS["drawn" if token.id == drawn else "after"] for token in tokens]
    panel.barh(ys - 0.24, [token.before for token in tokens], height=0.3, color=_COLOURS["model"])
    panel.barh(ys + 0.15, [token.after for token in tokens], height=0.48, color=colours)
    for y, token, bar_colour in zip(ys, tokens, colours, strict=True):
        if token.removed_by:
            text = drawable(f"\N{MULTIPLICATION SIGN} {token.removed_by}")
            text_colour = _COLOURS["removed"]
        else:
            text = percent(token.after)
            text_colour = bar_colour
        panel.annotate(
            text,
            (token.after, y + 0.18),
            xytext=(4, 0),
            textcoords="offset points",
            va="center",
            fontsize=8,
            color=text_colour,
            fontweight="bold" if token.id == drawn else "normal",
            **LITERAL,
        )


def _format_axes(panel: Axes, labels: Sequence[str]) -> None:
    """List the tokens from the top down, and count probabilities in percent."""
    panel.set_yticks(range(len(labels)), labels, fontsize=9, **LITERAL)
    panel.set_ylim(len(labels) - 0.4, -0.6)
    panel.tick_params(axis="y", length=0)
    panel.tick_params(axis="x", labelsize=8)
    panel.xaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    panel.xaxis.set_major_formatter(ticker.FuncFormatter(lambda x, _: f"{100 * x:g}%"))
    panel.spines[["top", "right"]].set_visible(False)


def _write_captions(panel: Axes, explanation: ExplainedRow, line_length: int) -> None:
    """Put the config's name above the panel, and what each stage left below it."""
    title = textwrap.fill(drawable(explanation.name), line_length, max_lines=3, placeholder=" ...")
    panel.set_title(title, loc="left", fontsize=10, fontweight="bold", **LITERAL)
    lines = []
    for stage in explanation.stages[1:]:
        settings = shortened(drawable(describe(stage.name, stage.settings)), line_length)
        lines.append(f"{settings}: {stage.kept:,} left")
    last = explanation.stages[-1]
    lines.append(f"{percent(last.model_mass)} of the mass, entropy {last.entropy:.2f}")
    panel.set_xlabel("\n".join(lines), loc="left", fontsize=8, **LITERAL)


def _set_scale(panel: Axes, longest_bar: float) -> None:
    """Make room for the number beside the longest bar, with no tick past 100%."""
    right_end = _ROOM_FOR_NUMBERS * longest_bar
    panel.set_xlim(0, right_end or 1)
    panel.set_xticks([tick for tick in panel.get_xticks() if tick <= min(1, right_end)])
