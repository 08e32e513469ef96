"""The running batch: the scheduler's bookkeeping of who runs, in which search and which sequences.

A search chooses the tokens of many groups in one call of the core. Its live rows are numbered from
0, and each has one sequence in the runner. This module keeps the two in step.
"""

import collections
import dataclasses
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pydecode._engine.beams import Beams
from pydecode._engine.drafts import LiveSample
from pydecode._engine.outcomes import Failure, Outcome, Progress
from pydecode._engine.request import Request
from pydecode._engine.runner import NO_TOKENS, NewSequences, Runner, SequenceGroup
from pydecode._engine.samples import WAITS, Sample, Samples
from pydecode._inputs.arrays import Array, read_mask
from pydecode._inputs.logits import Logits
from pydecode._inputs.scalars import show
from pydecode.errors import LogitsError, blamed_rows, clear_blame

# A group that is preempted takes along a copy of its search, with the other groups' sequences.
_GROUPS_PER_BEAM_SEARCH = 64


@dataclasses.dataclass(eq=False)
class RunningSearch:
    """A search, and the runner's sequence for each of its live rows."""

    search: Samples | Beams
    sequences: list[object]
    # What its requests have in common: see `_search_key`.
    key: Hashable


class SearchRows(NamedTuple):
    """The rows of one search that take part in a step."""

    running: RunningSearch
    places: Sequence[int]  # among the search's live rows, in order
    sequences: list[object]
    has_logits: bool  # whether the runner has their logits already

    def live_samples(self) -> Sequence[LiveSample | None]:
        """Return each row as a drafter needs it, or None for a beam."""
        search = self.running.search
        if isinstance(search, Beams):
            return [None] * len(self.places)
        trails = search.rows.each_trail()
        return [
            LiveSample(search.live[place], sequence, trails[place])
            for place, sequence in zip(self.places, self.sequences, strict=True)
        ]


def _search_key(request: Request) -> Hashable:
    """Return what is equal for the requests that one search can serve."""
    return request.kind, id(request.mask_fn)


class RunningBatch:
    """The groups that run, and the state of those that were preempted."""

    def __init__(self, runner: Runner[Any]) -> None:
        self._runner = runner
        self._searches: list[RunningSearch] = []
        # Those admitted in this step, with their sequences. They enter their searches together.
        self._joining: dict[SequenceGroup, list[object]] = {}
        # All running groups, from the oldest on.
        self.groups: dict[SequenceGroup, None] = {}
        self._preempted: dict[SequenceGroup, Samples | Beams] = {}
        # The most rows that the running groups can fill, which is what a batch size limits.
        self.reserved_rows = 0

    # Joining

    def sequences_to_add(self, group: SequenceGroup) -> NewSequences:
        """Return what the runner has to add for a group to run."""
        request = group.request
        preempted = self._preempted.get(group)
        if preempted is not None:
            generated = preempted.generated()
        elif request.beams is not None:
            generated = [NO_TOKENS]  # the first step forks it into the beams
        else:
            generated = [NO_TOKENS] * len(group.samples)
        return NewSequences(
            prompt=request.prompt,
            generated=generated,
            reserved_rows=group.reserved_rows if preempted is None else preempted.reserved_rows,
            guidance=request.guidance,
            kind=request.kind,
            name=f"prompt {request.index}",
        )

    def admit(self, group: SequenceGroup, new: NewSequences, progress: Progress) -> None:
        """Let a group run from this step on. If the runner refuses its prompt, it fails at once."""
        try:
            self._joining[group] = self._runner.add(new)
        except Exception as error:
            self._preempted.pop(group, None)
            progress.ended.append(Outcome(group.request, group.samples, failure=Failure.of(error)))
            return
        self.groups[group] = None
        self.reserved_rows += new.reserved_rows

    def _start_joining_groups(self) -> None:
        """Put the groups that were just admitted into searches."""
        by_key = collections.defaultdict(list)
        for group in self._joining:
            by_key[_search_key(group.request)].append(group)
        for key, groups in by_key.items():
            if groups[0].request.beams is None:
                self._start_samples(key, groups)
            else:
                self._start_beams(key, groups)
        self._joining.clear()

    def _start_samples(self, key: Hashable, groups: list[SequenceGroup]) -> None:
        """Add groups to the search for their kind, which they can enter at any step."""
        running = next((running for running in self._searches if running.key == key), None)
        if running is None:
            running = RunningSearch(Samples(), [], key)
            self._searches.append(running)
        assert isinstance(running.search, Samples)
        samples = []
        for group in groups:
            preempted = self._preempted.pop(group, None)
            if isinstance(preempted, Samples):
                samples += preempted.take_all()
            else:
                samples += [Sample(group, number) for number in group.samples]
            running.sequences += self._joining[group]
        running.search.join(samples)

    def _start_beams(self, key: Hashable, groups: list[SequenceGroup]) -> None:
        """Give groups new beam searches, since all prompts of one are at the same step."""
        fresh = []
        for group in groups:
            preempted = self._preempted.pop(group, None)
            if preempted is None:
                fresh.append(group)
            else:
                self._searches.append(RunningSearch(preempted, self._joining[group], key))
        for first in range(0, len(fresh), _GROUPS_PER_BEAM_SEARCH):
            together = fresh[first : first + _GROUPS_PER_BEAM_SEARCH]
            sequences = [sequence for group in together for sequence in self._joining[group]]
            self._searches.append(RunningSearch(Beams(together), sequences, key))

    # Stepping

    def rows_with_logits(self) -> list[SearchRows]:
        """Return the rows whose logits the runner has at hand."""
        scheduled = []
        for running in self._searches:
            places = self._runner.with_logits(running.sequences)
            if places:
                sequences = [running.sequences[place] for place in places]
                scheduled.append(SearchRows(running, places, sequences, has_logits=True))
        return scheduled

    def all_rows(self) -> list[SearchRows]:
        """Return all rows, with those of the groups that were just admitted."""
        if self._joining:
            self._start_joining_groups()
        return [
            SearchRows(running, range(len(running.sequences)), running.sequences, has_logits=False)
            for running in self._searches
        ]

    def choose_tokens(
        self, scheduled: list[SearchRows], logits: Logits, progress: Progress
    ) -> None:
        """Have each search choose its tokens from the step's logits. Add those to `progress`."""
        masks = self._users_masks(scheduled, vocab=logits.shape[-1])
        first_row = 0
        for part in scheduled:
            rows = range(first_row, first_row + len(part.places))
            first_row = rows.stop
            if part.running in masks:
                its_logits = logits if len(scheduled) == 1 else logits.select(np.array(rows))
                self._choose(part, its_logits, masks[part.running], rows, progress)
            self._hand_back_ended(part.running.search, progress)
        self._recount()

    def _users_masks(
        self, scheduled: list[SearchRows], vocab: int
    ) -> dict[RunningSearch, Array | None]:
        """Call each `mask_fn` once, with all its rows, and return each search's mask or None.

        If a function raises, its rows fail, and their searches are left out.
        """
        masks: dict[RunningSearch, Array | None] = {}
        by_function = collections.defaultdict(list)
        for part in scheduled:
            mask_fn = part.running.search.mask_fn
            if mask_fn is None:
                masks[part.running] = None
            else:
                by_function[id(mask_fn)].append(part)

        for parts in by_function.values():
            try:
                masks |= _call_mask_fn(parts, vocab)
            except Exception as error:
                clear_blame(error)  # any rows that it names are those of a call within the function
                for part in parts:
                    self._keep_rows(part.running, part.running.search.fail(part.places, error))
        return masks

    def _hand_back_ended(self, search: Samples | Beams, progress: Progress) -> None:
        outcomes, ended_groups = search.take_ended()
        progress.ended += outcomes
        for group in ended_groups:
            del self.groups[group]

    def _choose(
        self, part: SearchRows, logits: Logits, mask: Array | None, rows: range, progress: Progress
    ) -> None:
        """Step one search. `rows` are the numbers that its rows have in the whole step."""
        running, search = part.running, part.running.search
        try:
            tokens, parents = search.choose(logits, mask, places=part.places, names=rows)
        except Exception as error:
            # These are places in the search. Only the error's message uses the step's numbers.
            blamed = sorted(set(blamed_rows(error)).intersection(part.places))
            if not blamed:
                raise
            if isinstance(error, LogitsError):
                prompts = search.prompt_numbers()[blamed].tolist()
                error.add_note(
                    f"The live rows {show(error.rows)} belong to prompts {show(prompts)}."
                )
            # No row has moved. The others keep their logits, and choose in the next step.
            self._keep_rows(running, search.fail(blamed, error))
            return
        progress.events += search.events
        running.sequences = self._continued(part, tokens, parents)

    def _continued(self, part: SearchRows, tokens: Array, parents: Array) -> list[object]:
        """Return the sequences of a search's rows after it has chosen these tokens and parents."""
        before = part.running.sequences
        if len(part.places) == len(before):
            return self._runner.extend(before, tokens, parents)
        moved = tokens != WAITS
        parents_in_part = np.searchsorted(part.places, parents[moved])
        extended = iter(self._runner.extend(part.sequences, tokens[moved], parents_in_part))
        return [
            next(extended) if has_moved else before[parent]
            for has_moved, parent in zip(moved.tolist(), parents.tolist(), strict=True)
        ]

    # Leaving

    def preempt_youngest(self) -> SequenceGroup:
        """Free the sequences of the group that joined last, and keep what it has chosen."""
        group = next(reversed(self.groups))
        running = next(running for running in self._searches if group in running.search.groups)
        self._preempted[group], staying = running.search.split_off(group)
        self._keep_rows(running, staying)
        del self.groups[group]
        self._recount()
        return group

    def cancel(self, requests: Collection[Request]) -> None:
        """Forget the groups of these requests."""
        for running in self._searches:
            leaving = {group for group in running.search.groups if group.request in requests}
            if leaving:
                self._keep_rows(running, running.search.drop(leaving))
        for group in [group for group in self.groups if group.request in requests]:
            del self.groups[group]
        for group in [group for group in self._preempted if group.request in requests]:
            del self._preempted[group]
        self._recount()

    def abandon(self) -> list[SequenceGroup]:
        """Drop all running groups, in whatever state they are, and return what is left of each."""
        unfinished = {group: group.samples for group in self.groups}
        for running in self._searches:
            unfinished |= running.search.unreported()
        for group in self.groups:
            self._preempted.pop(group, None)
        self._searches, self._joining, self.groups = [], {}, {}
        self.reserved_rows = 0
        self._runner.clear()
        return [SequenceGroup(group.request, samples) for group, samples in unfinished.items()]

    def _keep_rows(self, running: RunningSearch, places: Sequence[int]) -> None:
        """Free the sequences of the rows that a search no longer has."""
        staying = set(places)
        leaving = [sequence for p, sequence in enumerate(running.sequences) if p not in staying]
        self._runner.drop(leaving)
        running.sequences = [running.sequences[place] for place in places]

    def _recount(self) -> None:
        self._searches = [running for running in self._searches if running.sequences]
        self.reserved_rows = sum(running.search.reserved_rows for running in self._searches)


def _call_mask_fn(parts: list[SearchRows], vocab: int) -> dict[RunningSearch, Array | None]:
    """Return the mask of each of some searches that have the same `mask_fn`."""
    prompt_numbers, sequences = [], []
    for part in parts:
        search = part.running.search
        prompt_numbers.append(search.prompt_numbers()[list(part.places)])
        tokens_of_rows = search.sequences()
        sequences += [tokens_of_rows[place] for place in part.places]
    mask_fn = parts[0].running.search.mask_fn
    assert mask_fn is not None
    mask = read_mask(mask_fn(np.concatenate(prompt_numbers), sequences), (len(sequences), vocab))

    masks: dict[RunningSearch, Array | None] = {}
    first_row = 0
    for part in parts:
        rows = slice(first_row, first_row + len(part.places))
        masks[part.running] = None if mask is None else mask[rows]
        first_row = rows.stop
    return masks
