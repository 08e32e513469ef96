"""The scoring of calls in flight, a few texts at a time, so that rows can step in between."""

from collections.abc import Callable, Collection, Iterator

from pydecode._engine.scoring import ScoredText
from pydecode.hf._model.scorer import Scorer
from pydecode.hf._model.text_scores import ScoredBatch
from pydecode.hf._open.calls import OpenCall, TextsCall


class ScoringQueue:
    """Scores all calls together that have come with like options, and then those that came since.

    Attributes
    ----------
    lacks_room
        Whether the last step could do nothing, as rows fill the KV cache.
    """

    def __init__(self) -> None:
        self._calls: list[TextsCall] = []
        self._call_of: dict[ScoredText, TextsCall] = {}  # of the texts that `_batches` will give
        self._batches: Iterator[ScoredBatch] = iter(())
        self.lacks_room = False

    @property
    def is_idle(self) -> bool:
        """Whether all calls have their scores."""
        return not self._calls

    def add(self, call: TextsCall) -> None:
        """Queue a call that has not ended."""
        self._calls.append(call)

    def cancel(self, calls: Collection[OpenCall]) -> None:
        """Forget some calls. The others keep the scores that they have."""
        self._calls = [call for call in self._calls if call not in calls]
        if any(call in calls for call in self._call_of.values()):
            self._call_of = {}
            self._batches = iter(())
            self.lacks_room = False

    def step(self, scorer_for: Callable[[float], Scorer]) -> None:
        """Score a few texts, with the scorer for their temperature."""
        if not self._call_of:
            self._start(scorer_for)
        batch = next(self._batches)
        self.lacks_room = not batch
        for text, score in batch:
            self._call_of.pop(text).scores[text] = score
        if not self._call_of:
            self._batches = iter(())
        self._calls = [call for call in self._calls if not call.has_ended]

    def _start(self, scorer_for: Callable[[float], Scorer]) -> None:
        first = self._calls[0].scoring
        for call in self._calls:
            scoring = call.scoring
            if (scoring.temperature, scoring.batch_size) == (first.temperature, first.batch_size):
                self._call_of |= {text: call for text in scoring.texts if text not in call.scores}
        self._batches = scorer_for(first.temperature).scores(list(self._call_of), first.batch_size)
