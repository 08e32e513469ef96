"""Every step of one generation, each in a line."""

from collections.abc import Sequence
from typing import NamedTuple

from pydecode._display import colours
from pydecode._display.tables import Cell, Table
from pydecode._display.wording import percent, quoted
from pydecode._explain import render
from pydecode._explain.candidates import Candidate
from pydecode._explain.replay import Position
from pydecode._explain.results import Explanation
from pydecode._explain.vocabulary import Vocabulary


class StepSummary(NamedTuple):
    """What is kept of one step's explanation, whose arrays are too large to keep for each."""

    token: Candidate  # the one that the text goes on with
    rivals: list[Candidate]  # the best of the others
    kept: int  # how many tokens could be drawn
    drawn: int | None  # what a draw gives now, which may not be a record's token


class Steps:
    """Is called with a `Position` before each draw, and keeps a summary of the step in `seen`.

    `recorded` holds the tokens of a record that is being replayed, and is empty for a new text.
    """

    def __init__(self, tokenizer: object, top: int, recorded: Sequence[int], seeded: bool) -> None:
        self._tokenizer = tokenizer
        self._top = top
        self._recorded = recorded
        self._seeded = seeded
        self._vocabulary: Vocabulary | None = None  # the first logits give its size
        self.seen: list[StepSummary] = []

    def __call__(self, position: Position) -> None:
        if self._vocabulary is None:
            self._vocabulary = Vocabulary(self._tokenizer, len(position.logits))
        traced = position.traced(position.sampler)
        explanation = Explanation(
            traced, self._vocabulary, name=None, top=self._top, asked=(), seeded=self._seeded
        )
        token_id = self._recorded[len(self.seen)] if self._recorded else traced.token
        summary = StepSummary(
            token=explanation.token(token_id),
            rivals=[token for token in explanation.tokens if token.id != token_id],
            kept=explanation.stages[-1].kept,
            drawn=explanation.drawn,
        )
        self.seen.append(summary)

    def table(self) -> Table:
        """List each step's token as the model and the settings saw it."""
        rows = [
            [
                Cell(str(step)),
                *render.token_cells(summary.token),
                render.probability_cell(summary.token.after),
                Cell(f"{summary.kept:,}"),
            ]
            for step, summary in enumerate(self.seen)
        ]
        headings = ["step", *render.TOKEN_HEADINGS, "after", "tokens left"]
        return Table(headings, align="><>>>>>", rows=rows)

    def coloured(self, prompt: str) -> str:
        """Return the text as HTML, coloured by the model's own probabilities."""
        spans = (_span(step, summary) for step, summary in enumerate(self.seen))
        note = "The colour is the model's own probability. Hover over a token for its rivals."
        return colours.as_html(spans, prompt=prompt, note=note)


def _span(step: int, summary: StepSummary) -> colours.Span:
    token = summary.token
    text = token.text or f" #{token.id}"
    utf8 = text.encode() if isinstance(text, str) else text
    tooltip = [f"step {step}", _tooltip_line(token)]
    if summary.rivals:
        tooltip += ["rivals:", *map(_tooltip_line, summary.rivals)]
    return colours.Span(utf8, token.before, tooltip)


def _tooltip_line(token: Candidate) -> str:
    after = f"removed by {token.removed_by}" if token.removed_by else f"then {percent(token.after)}"
    return f"{quoted(token.id, token.text)}: {percent(token.before)}, {after}"
