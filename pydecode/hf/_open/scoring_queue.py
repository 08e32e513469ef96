"""The scoring of calls in flight, a few texts at a time, so that rows can step in between."""

from collections.abc import Callable, Iterator

from pydecode._engine.scoring import ScoredText
from pydecode.hf._model.scorer import Scorer
from pydecode.hf._model.text_scores import ScoredBatch
from pydecode.hf._open.calls import TextsCall


class ScoringQueue:
    """Scores all calls together that have come with like options, and then those that came since.

    Attributes
    ----------
    lacks_room
        Whether the last step could do nothing, as rows fill the KV cache.
    """

    def __init__(self) -> None:
        self._calls: dict[TextsCall, None] = {}
        self._call_of: dict[ScoredText, TextsCall] = {}  # of the texts that `_batches` will give
        self._batches: Iterator[ScoredBatch] = iter(())
        self.lacks_room = False

    @property
    def is_idle(self) -> bool:
        """Whether all calls have their scores."""
        return not self._calls

    def add(self, call: TextsCall) -> None:
        """Queue a call that has not ended."""
        self._calls[call] = None

    def cancel(self, call: TextsCall) -> None:
        """Forget a call. The others keep the scores that they have."""
        self._calls.pop(call, None)
        if any(text in self._call_of for text in call.scoring.texts):
            self._call_of = {}
            self._batches = iter(())
            self.lacks_room = False

    def step(self, scorer_for: Callable[[float], Scorer]) -> list[TextsCall]:
        """Score a few texts, with the scorer for their temperature. Return the calls that end."""
        if not self._call_of:
            self._start(scorer_for)
        batch = next(self._batches)
        self.lacks_room = not batch
        ended = []
        for text, score in batch:
            call = self._call_of.pop(text)
            call.scores[text] = score
            if call.has_ended:
                del self._calls[call]
                ended.append(call)
        if not self._call_of:
            self._batches = iter(())
        return ended

    def _start(self, scorer_for: Callable[[float], Scorer]) -> None:
        first = next(iter(self._calls)).scoring
        for call in self._calls:
            scoring = call.scoring
            if (scoring.temperature, scoring.batch_size) == (first.temperature, first.batch_size):
                self._call_of |= {text: call for text in scoring.texts if text not in call.scores}
        self._batches = scorer_for(first.temperature).scores(list(self._call_of), first.batch_size)
