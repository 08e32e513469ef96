"""The running batch: the scheduler's bookkeeping of who runs, in which search and which sequences.

A search chooses the tokens of many groups in one call of the core. Its live rows are numbered from
0, and each has one sequence in the runner. This module keeps the two in step.
"""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pydecode._engine.beams import Beams
from pydecode._engine.outcomes import Failure, Outcome, Progress
from pydecode._engine.request import Request
from pydecode._engine.runner import NO_TOKENS, NewSequences, Runner, SequenceGroup
from pydecode._engine.samples import WAITS, Sample, Samples
from pydecode._inputs.arrays import Array, read_mask
from pydecode._inputs.logits import Logits
from pydecode._inputs.scalars import show
from pydecode.errors import LogitsError, blamed_rows


@dataclasses.dataclass(eq=False)
class RunningSearch:
    """A search, and the runner's sequence for each of its live rows."""

    search: Samples | Beams
    sequences: list[object]
    # What its requests have in common: see `_search_key`.
    key: Hashable


class Turn(NamedTuple):
    """The rows of one search that take part in a step."""

    running: RunningSearch
    places: Sequence[int]  # among the search's live rows, in order
    sequences: list[object]
    has_logits: bool  # whether the runner has their logits already

    def samples(self) -> Sequence[Sample | None]:
        """Return each row's sample, or None for a beam."""
        search = self.running.search
        if isinstance(search, Beams):
            return [None] * len(self.places)
        return [search.live[place] for place in self.places]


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
        self._groups: dict[SequenceGroup, None] = {}
        self._preempted: dict[SequenceGroup, Samples | Beams] = {}
        # The most rows that the running groups can fill, which is what a batch size limits.
        self.width = 0

    @property
    def group_count(self) -> int:
        """How many groups run."""
        return len(self._groups)

    # Joining

    def sequences_of(self, group: SequenceGroup) -> NewSequences:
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
            width=group.width if preempted is None else preempted.width,
            guidance=request.guidance,
            kind=request.kind,
            name=f"prompt {request.index}",
        )

    def admit(self, group: SequenceGroup, new: NewSequences) -> None:
        """Let a group run from this step on. `new` is from `sequences_of`."""
        self._joining[group] = self._runner.add(new)
        self._groups[group] = None
        self.width += new.width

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
        """Give groups a new beam search, since all prompts of one are at the same step."""
        fresh = []
        for group in groups:
            preempted = self._preempted.pop(group, None)
            if preempted is None:
                fresh.append(group)
            else:
                self._searches.append(RunningSearch(preempted, self._joining[group], key))
        if fresh:
            sequences = [sequence for group in fresh for sequence in self._joining[group]]
            self._searches.append(RunningSearch(Beams(fresh), sequences, key))

    # Stepping

    def turns_with_logits(self) -> list[Turn]:
        """Return the rows whose logits the runner has at hand."""
        turns = []
        for running in self._searches:
            places = self._runner.with_logits(running.sequences)
            if places:
                sequences = [running.sequences[place] for place in places]
                turns.append(Turn(running, places, sequences, has_logits=True))
        return turns

    def all_turns(self) -> list[Turn]:
        """Return all rows, with those of the groups that were just admitted."""
        if self._joining:
            self._start_joining_groups()
        return [
            Turn(running, range(len(running.sequences)), running.sequences, has_logits=False)
            for running in self._searches
        ]

    def finish(self, turns: list[Turn], logits: Logits, progress: Progress) -> None:
        """Have each search choose its tokens from the step's logits. Add those to `progress`."""
        masks = _users_masks(turns, vocab=logits.shape[-1])
        first_row = 0
        for turn in turns:
            rows = range(first_row, first_row + len(turn.places))
            first_row = rows.stop
            its_logits = logits if len(turns) == 1 else logits.select(np.array(rows))
            self._choose(turn, its_logits, masks.get(turn.running), rows, progress)
            self._collect_ended(turn.running, progress)
        self._call_on_token(progress)

    def _choose(
        self, turn: Turn, logits: Logits, mask: Array | None, rows: range, progress: Progress
    ) -> None:
        """Step one search. `rows` are the numbers that its rows have in the whole step."""
        running, search = turn.running, turn.running.search
        try:
            tokens, parents = search.choose(logits, mask, places=turn.places, names=rows)
        except Exception as error:
            blamed = sorted(set(blamed_rows(error)).intersection(turn.places))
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
        running.sequences = self._continued(turn, tokens, parents)

    def _continued(self, turn: Turn, tokens: Array, parents: Array) -> list[object]:
        """Return the sequences of a search's rows after it has chosen these tokens and parents."""
        before = turn.running.sequences
        if len(turn.places) == len(before):
            return self._runner.extend(before, tokens, parents)
        moved = tokens != WAITS
        parents_in_turn = np.searchsorted(turn.places, parents[moved])
        extended = iter(self._runner.extend(turn.sequences, tokens[moved], parents_in_turn))
        return [
            next(extended) if has_moved else before[parent]
            for has_moved, parent in zip(moved.tolist(), parents.tolist(), strict=True)
        ]

    def _call_on_token(self, progress: Progress) -> None:
        """Tell callbacks of the new tokens. One that raises is not called again in this step."""
        errors: dict[int, Exception] = {}  # by the callback's id
        for request, token in progress.events:
            if request.on_token is not None and id(request.on_token) not in errors:
                try:
                    request.on_token(token)
                except Exception as error:
                    errors[id(request.on_token)] = error
        if not errors:
            return
        for request in dict.fromkeys(request for request, _ in progress.events):
            if id(request.on_token) in errors:
                self.cancel(request)
                failure = Failure.of(errors[id(request.on_token)])
                progress.ended = [one for one in progress.ended if one.request is not request]
                progress.ended.append(Outcome(request, request.samples, failure=failure))

    # Leaving

    def preempt_youngest(self) -> SequenceGroup:
        """Free the sequences of the group that joined last, and keep what it has chosen."""
        group = next(reversed(self._groups))
        self._preempted[group] = self._take_out(group)
        return group

    def cancel(self, request: Request) -> None:
        """Forget a request's groups."""
        for group in [group for group in self._groups if group.request is request]:
            self._take_out(group)
        for group in [group for group in self._preempted if group.request is request]:
            del self._preempted[group]

    def abandon(self) -> list[SequenceGroup]:
        """Drop all running groups, in whatever state they are, and return what is left of each."""
        unfinished = {group: group.samples for group in self._groups}
        for running in self._searches:
            unfinished |= running.search.unreported()
        for group in self._groups:
            self._preempted.pop(group, None)
        self._searches, self._joining, self._groups = [], {}, {}
        self.width = 0
        self._runner.clear()
        return [SequenceGroup(group.request, samples) for group, samples in unfinished.items()]

    def _take_out(self, group: SequenceGroup) -> Samples | Beams:
        """Stop running a group, and return a search that holds its state and no other's."""
        running = next(running for running in self._searches if group in running.search.groups)
        taken, staying = running.search.split_off(group)
        self._keep_rows(running, staying)
        del self._groups[group]
        self._recount()
        return taken

    def _keep_rows(self, running: RunningSearch, places: Sequence[int]) -> None:
        """Free the sequences of the rows that a search no longer has."""
        staying = set(places)
        leaving = [sequence for p, sequence in enumerate(running.sequences) if p not in staying]
        self._runner.drop(leaving)
        running.sequences = [running.sequences[place] for place in places]

    def _collect_ended(self, running: RunningSearch, progress: Progress) -> None:
        """Hand back what has ended in a search."""
        outcomes, ended_groups = running.search.take_ended()
        progress.ended += outcomes
        for group in ended_groups:
            del self._groups[group]
        self._recount()

    def _recount(self) -> None:
        self._searches = [running for running in self._searches if running.sequences]
        self.width = sum(running.search.width for running in self._searches)


def _users_masks(turns: list[Turn], vocab: int) -> dict[RunningSearch, Array]:
    """Call each `mask_fn` once, with all its rows, and return the part of each search."""
    by_function = collections.defaultdict(list)
    for turn in turns:
        if turn.running.search.mask_fn is not None:
            by_function[id(turn.running.search.mask_fn)].append(turn)

    masks = {}
    for its_turns in by_function.values():
        prompt_numbers, sequences = [], []
        for turn in its_turns:
            search = turn.running.search
            prompt_numbers.append(search.prompt_numbers()[list(turn.places)])
            tokens_of_rows = search.sequences()
            sequences += [tokens_of_rows[place] for place in turn.places]
        mask_fn = its_turns[0].running.search.mask_fn
        assert mask_fn is not None
        shape = len(sequences), vocab
        mask = read_mask(mask_fn(np.concatenate(prompt_numbers), sequences), shape)
        if mask is not None:
            ends = itertools.accumulate(len(turn.places) for turn in its_turns)
            for turn, end in zip(its_turns, ends, strict=True):
                masks[turn.running] = mask[end - len(turn.places) : end]
    return masks
