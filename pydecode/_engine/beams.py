"""Beam searches for requests that start at the same step. They go to the core in one call."""

from collections.abc import Callable, Collection, MutableSequence, Sequence

import numpy as np

from pydecode._engine.endings import LoopWatch
from pydecode._engine.masks import Cursor, children, mask_of
from pydecode._engine.outcomes import Failure, Outcome
from pydecode._engine.request import MaskFn, Request
from pydecode._engine.runner import SequenceGroup
from pydecode._engine.samples import core_rows
from pydecode._inputs.arrays import Array
from pydecode._inputs.logits import Logits
from pydecode._rows import core
from pydecode._rows.user_stages import message_of
from pydecode.beam import BeamSearch
from pydecode.errors import as_if_alone, blame_rows, clear_blame
from pydecode.results import Token


class Beams(BeamSearch):
    """One beam search for each group. Their requests are of one kind, and have one `mask_fn`.

    The core knows a request as a prompt, by its place among those that the search began with.
    """

    events: Sequence[tuple[Request, Token]] = ()  # its tokens are known only at the end

    def __init__(self, groups: Sequence[SequenceGroup]) -> None:
        self._outcomes: list[Outcome] = []
        self._begin(groups)

    def _begin(self, groups: Sequence[SequenceGroup]) -> None:
        requests = [group.request for group in groups]
        self._requests = requests
        first = requests[0]
        assert first.beams is not None
        origins = core_rows([(request, 0) for request in requests])
        self._start(origins, first.beams, first.reporting, stop_fn=None)
        self._asks_candidates = any(request.stops_in_python for request in requests)
        self.mask_fn: MaskFn | None = first.mask_fn
        # The groups that have had no outcome yet, each with its prompt.
        self.groups = {group: prompt for prompt, group in enumerate(groups)}
        self._failed_groups: list[SequenceGroup] = []

        # For each live row:
        self._prompt_of_row = np.arange(len(requests))
        self._cursors: list[Cursor | None] = [request.cursor() for request in requests]
        self._loop_watches = [request.loop_watch() for request in requests]
        # For each candidate of this step, by its row and its token:
        self._next_loop_watches: dict[tuple[int, int], LoopWatch | None] = {}
        # Under guidance, for each step the model's own logprobs, by row and token.
        self._unguided_logprobs: list[dict[tuple[int, int], float]] = []

    @property
    def reserved_rows(self) -> int:
        """The most rows that it can have."""
        return len(self.groups) * self._options.num_beams

    def prompt_numbers(self) -> Array:
        """Return the index of each live row's request."""
        indices = np.array([request.index for request in self._requests], np.int64)
        return indices[self._prompt_of_row]

    def generated(self) -> list[Array]:
        """Return the tokens of each live row, without its prompt."""
        return [np.array(tokens, np.int64) for tokens in self._generated()]

    def mask(self, logits_shape: tuple[int, ...], users_mask: Array | None = None) -> Array | None:
        """Return what the live rows' constraints leave of the user's mask."""
        return mask_of(self._cursors, users_mask, logits_shape)

    # Stepping

    def choose(
        self,
        logits: Logits,
        mask: Array | None = None,
        *,
        places: Sequence[int] | None = None,
        names: Sequence[int] = (),
        stops: Callable[[Array, Array], Array] | None = None,
    ) -> tuple[Array, Array]:
        """Step all live rows, and return the token and the parent of each next one.

        `stops`, given each candidate's row and token, says which of them end. Errors call the rows
        by their `names`. If this raises an error that blames rows, no row has moved.
        """
        assert places is None or len(places) == len(self._prompt_of_row)
        mask = self.mask(logits.shape, mask)
        logits = logits.final(mask)
        unguided = logits.unguided if self._reporting.kind in ("raw", "both") else None
        earlier_nodes = 0 if unguided is None else len(self._nodes())
        tokens, parents = self._step(logits, mask, stops, names)
        try:
            self._follow_rows(tokens, parents)
            if unguided is not None:
                self._keep_unguided_logprobs(unguided, self._nodes()[earlier_nodes:])
        except Exception as error:
            clear_blame(error)  # the rows have moved, so none can leave by itself
            raise
        return tokens, parents

    def _follow_rows(self, tokens: Array, parents: Array) -> None:
        """Pass what each row keeps in Python on to its continuations."""
        self._prompt_of_row = self._prompt_of_row[parents]
        if self._asks_candidates:
            candidates = zip(parents.tolist(), tokens.tolist(), strict=True)
            self._loop_watches = [self._next_loop_watches[candidate] for candidate in candidates]
            self._next_loop_watches = {}
        if any(self._cursors):
            self._cursors = children(self._cursors, tokens, parents)
        else:
            self._cursors = [None] * len(tokens)

    def _keep_unguided_logprobs(self, unguided: Logits, new_nodes: Array) -> None:
        tokens = new_nodes["token"].astype(np.int64)
        logprobs = core.raw_logprobs(unguided.select(new_nodes["row"]), tokens, top=0).chosen
        candidates = new_nodes[["row", "token"]].tolist()
        self._unguided_logprobs.append(dict(zip(candidates, logprobs.tolist(), strict=True)))

    def _raw_logprobs(self, nodes: Array) -> list[float]:
        if not self._unguided_logprobs:
            return super()._raw_logprobs(nodes)
        steps = zip(self._unguided_logprobs, nodes[["row", "token"]].tolist(), strict=False)
        return [logprobs[candidate] for logprobs, candidate in steps]

    def _ends(self, prompt: int, row: int, generated: MutableSequence[int], token: int) -> bool:
        generated.append(token)  # for a moment, as a copy would cost the row's length
        try:
            watch = self._loop_watches[row]
            if watch is not None:
                watch = watch.after(generated)
            self._next_loop_watches[row, token] = watch
            return self._requests[prompt].reason_to_end(generated, watch) is not None
        except Exception as error:  # from the request's stop_fn
            blame_rows(error, [row])
            raise
        finally:
            generated.pop()

    def _prompt_name(self, prompt: int) -> int:
        return self._requests[prompt].index

    # Leaving

    def take_ended(self) -> tuple[list[Outcome], list[SequenceGroup]]:
        """Return the outcomes since the last call, and the groups that have no row left."""
        outcomes, ended = self._outcomes, self._failed_groups
        self._outcomes, self._failed_groups = [], []
        live_prompts = set(self._prompt_of_row.tolist())
        if len(live_prompts) < len(self.groups):
            done = [group for group, prompt in self.groups.items() if prompt not in live_prompts]
            results = self._results_of([self.groups[group] for group in done])
            for group, generations in zip(done, results, strict=True):
                outcomes.append(Outcome(group.request, group.samples, generations))
                ended.append(group)
                del self.groups[group]
        return outcomes, ended

    def unreported(self) -> dict[SequenceGroup, Sequence[int]]:
        """Return the ranks that each running group has yet to return."""
        return {group: group.samples for group in self.groups}

    def fail(self, places: Sequence[int], error: Exception) -> list[int]:
        """End the groups that have these rows with an error of `choose`.

        Return the places of the other groups' rows.
        """
        failed_prompts = set(self._prompt_of_row[list(places)].tolist())
        failed = [group for group, prompt in self.groups.items() if prompt in failed_prompts]
        for group in failed:
            rows = np.flatnonzero(self._prompt_of_row == self.groups[group]).tolist()
            is_masked = self.mask_fn is not None or any(self._cursors[row] for row in rows)
            alone = as_if_alone(error, range(rows[0], rows[-1] + 1), None, is_masked)
            failure = Failure(error, message_of(alone))
            self._outcomes.append(Outcome(group.request, group.samples, failure=failure))
        staying = self.drop(failed)
        self._failed_groups = failed
        return staying

    def split_off(self, group: SequenceGroup) -> tuple["Beams", list[int]]:
        """Move a group to a search of its own. Return that, and the places of the other rows."""
        taken = object.__new__(Beams)
        vars(taken).update(vars(self), _outcomes=[], _failed_groups=[])
        taken._keep_groups([group])
        return taken, self.drop({group})

    def drop(self, groups: Collection[SequenceGroup]) -> list[int]:
        """Forget some groups, and return the places that the other rows had."""
        return self._keep_groups([group for group in self.groups if group not in groups])

    def _keep_groups(self, groups: list[SequenceGroup]) -> list[int]:
        """Go on with only these groups, and return the places that their rows had.

        This changes no list or dict in place, so that a shallow copy of the search is independent.
        """
        prompts = {self.groups[group] for group in groups}
        places = [p for p, prompt in enumerate(self._prompt_of_row.tolist()) if prompt in prompts]
        if groups and not self._steps_taken:
            self._begin(groups)
            return places
        self.groups = {group: self.groups[group] for group in groups}
        self._prompt_of_row = self._prompt_of_row[places]
        if groups:
            self._keep_prompts(prompts, places)
            self._cursors = [self._cursors[place] for place in places]
            if self._asks_candidates:
                self._loop_watches = [self._loop_watches[place] for place in places]
            self._next_loop_watches = {}
            self._unguided_logprobs = list(self._unguided_logprobs)
        return places
