"""Which noise a seeded call gets.

Inspect gives every call of an evaluation the same seed, and tells a provider nothing of the sample
in public. With the seed and the prompt alone, all epochs would be the same.
"""

import collections
import weakref

from inspect_ai.log._samples import sample_active
from inspect_ai.solver._task_state import sample_state

from pydecode._inputs.digests import digest


def current_epoch() -> int:
    """Return the epoch of the sample that is calling, or 1 outside a sample."""
    state = sample_state()
    return 1 if state is None else state.epoch


class CallStreams:
    """Gives each call a stream that does not depend on when the other samples' calls come."""

    def __init__(self) -> None:
        # For each sample that is running, how often it has sent each prompt.
        self._counts: weakref.WeakKeyDictionary[object, collections.Counter[str]] = (
            weakref.WeakKeyDictionary()
        )

    def next(self, prompt: list[int]) -> int:
        """Return the stream of a call with these tokens. A repeat gets a new one."""
        caller: object = self
        identity: tuple[object, ...] = ()
        if (sample := sample_active()) is not None:
            caller = sample
            identity = (sample.sample.id, sample.epoch, len(sample.error_retries))
        elif (state := sample_state()) is not None:  # a finished log is being scored
            caller = state
            identity = (state.sample_id, state.epoch, 0)
        counts = self._counts.setdefault(caller, collections.Counter())
        key = digest(prompt)
        counts[key] += 1
        return int(digest((identity, key, counts[key])), 16)
