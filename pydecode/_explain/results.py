"""What `explain` returns."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pydecode._display import tables
from pydecode._display.wording import describe
from pydecode._explain import render
from pydecode._explain.candidates import Candidate  # stored pickles also name it here
from pydecode._explain.trace import Trace
from pydecode._explain.vocabulary import Vocabulary
from pydecode._inputs.arrays import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LONGEST_HEADING = 24


class _ShownAsTables:
    """A result that prints as text and shows as HTML, from the same tables."""

    def _blocks(self) -> list[tables.Table | str]:
        """Return the tables and the lines of text, in order."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return tables.as_text(self._blocks())

    def _repr_html_(self) -> str:
        return tables.as_html(self._blocks())

    def to_html(self) -> str:
        """Return the tables that Jupyter shows, as an HTML fragment in ASCII."""
        return self._repr_html_()


class Explanation(_ShownAsTables):
    """What one config does to one row of logits. `explain` makes it.

    Attributes
    ----------
    config : SamplingConfig
    name : str
        Its key in a dict of configs, or else its settings.
    stages : tuple
        The model's own distribution, then the one after each edit and stage. Each has `name`,
        `settings`, `kept`, `mass`, `model_mass`, `entropy`, `probs` and `survivors`.
    tokens : list
        The listed tokens, in the model's order. Each has `id`, `text`, `rank`, `before`, `after`
        and `removed_by`.
    drawn : int or None
        The token drawn, if there was a seed.

    Examples
    --------
    >>> import pydecode
    >>> explanation = pydecode.explain([4.0, 3.0, 2.0, 1.0], top_k=3, top_p=0.8)
    >>> [(stage.name, stage.kept) for stage in explanation.stages]
    [('model', 4), ('top_k', 3), ('top_p', 2)]
    >>> explanation.token(2).removed_by
    'top_p'
    """

    def __init__(
        self,
        trace: Trace,
        vocabulary: Vocabulary,
        *,
        name: str | None,
        top: int,
        asked: Iterable[int],
        seeded: bool,
    ) -> None:
        self._trace = trace
        self._vocabulary = vocabulary
        self._given_name = name
        self.config = trace.config
        self.stages = trace.stages
        self.drawn = trace.token if seeded else None
        settings = ", ".join(describe(stage.name, stage.settings) for stage in self.stages[1:])
        self.name = name or settings or "plain softmax"

        model_order = _best_first(trace.scores)
        self._ranks = np.empty(len(model_order), np.int64)
        self._ranks[model_order] = np.arange(1, len(model_order) + 1)

        final_probs = self.stages[-1].probs
        best_at_the_end = [
            token for token in _best_first(final_probs)[:top] if final_probs[token] > 0
        ]
        listed = {*model_order[:top], *best_at_the_end, *asked}
        if self.drawn is not None:
            listed.add(self.drawn)
        self.tokens = self._in_model_order(listed)

    def token(self, token: int | str) -> Candidate:
        """Return what became of any token, given by id or by text."""
        [token_id] = self._vocabulary.ids([token])
        return Candidate(
            id=token_id,
            text=self._vocabulary.text(token_id),
            rank=int(self._ranks[token_id]),
            before=float(self.stages[0].probs[token_id]),
            after=float(self.stages[-1].probs[token_id]),
            removed_by=self._trace.removed_by(token_id),
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the listed tokens' probabilities before and after, and return the Axes.

        It needs the ``plot`` extra. Without `ax`, it makes a new pyplot figure.
        """
        from pydecode._explain.plot import draw

        return draw([self], self.tokens, None if ax is None else [ax])[0]

    def _in_model_order(self, token_ids: Iterable[int]) -> list[Candidate]:
        return sorted(map(self.token, token_ids), key=lambda token: token.rank)

    def _blocks(self) -> list[tables.Table | str]:
        return [render.stage_table(self), render.token_table(self), *render.notes([self])]


class Comparison(_ShownAsTables):
    """Several configs on the same logits and noise. Index it by place or by name.

    Examples
    --------
    >>> from pydecode import SamplingConfig, explain
    >>> configs = {"narrow": SamplingConfig(top_k=1), "wide": SamplingConfig(min_p=0.1)}
    >>> comparison = explain([4.0, 3.0, 2.0, 1.0], configs)
    >>> comparison["wide"].stages[-1].kept, comparison[0].stages[-1].kept
    (3, 1)
    """

    def __init__(self, explanations: Sequence[Explanation]) -> None:
        self._explanations = list(explanations)
        listed: set[int] = set()
        for explanation in explanations:
            listed.update(token.id for token in explanation.tokens)
        self._tokens = explanations[0]._in_model_order(listed)

    def __len__(self) -> int:
        return len(self._explanations)

    def __iter__(self) -> Iterator[Explanation]:
        return iter(self._explanations)

    def __getitem__(self, key: int | str) -> Explanation:
        if isinstance(key, str):
            return {explanation.name: explanation for explanation in self}[key]
        return self._explanations[key]

    def plot(self, axes: Any = None) -> "list[Axes]":
        """Draw one panel for each config, on one scale, and return the Axes.

        It needs the ``plot`` extra. Without `axes`, it makes a new pyplot figure.
        """
        from pydecode._explain.plot import draw

        return draw(self._explanations, self._tokens, axes)

    def _blocks(self) -> list[tables.Table | str]:
        labels = []
        for number, explanation in enumerate(self, 1):
            # A name made of many settings is too wide for a heading.
            is_too_wide = not explanation._given_name and len(explanation.name) > _LONGEST_HEADING
            labels.append(f"config {number}" if is_too_wide else explanation.name)
        return [
            render.compared_stage_table(self._explanations, labels),
            render.compared_token_table(self._explanations, labels, self._tokens),
            *render.notes(self._explanations),
        ]


def _best_first(values: Array) -> Array:
    """Return the token ids from the highest value to the lowest, ties by id."""
    return np.argsort(-values, kind="stable")
