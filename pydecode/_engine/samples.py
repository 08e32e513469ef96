"""Independent samples, greedy or drawn. All their rows go to the core in one call."""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from pydecode import _core
from pydecode._engine.masks import mask_of
from pydecode._engine.outcomes import Failure, Outcome
from pydecode._engine.request import MaskFn, Request
from pydecode._engine.runner import SequenceGroup
from pydecode._inputs.arrays import Array
from pydecode._inputs.logits import Logits
from pydecode._rows import core, streams, user_stages
from pydecode._rows.reporting import Reporting, Reports
from pydecode._rows.stop_functions import StopRows
from pydecode.errors import as_if_alone
from pydecode.results import Generation, Token
from pydecode.runtime import open_blas

# In place of a token, for a row that took no part in a step.
WAITS = -1


def core_rows(
    samples: Sequence[tuple[Request, int]],
    generated: Sequence[Array] = (),
    after: _core.Rows | None = None,
) -> _core.Rows:
    """Return the core's row for each pair of a request and the number of a sample."""
    configs = [request.core_config for request, _ in samples]
    prompts = [request.prompt.history for request, _ in samples]
    numbers = [
        (request.seed, streams.of_sample(request.stream, number), 0, request.limit)
        for request, number in samples
    ]
    return core.new_rows(configs, prompts, generated, numbers, after)


@dataclasses.dataclass(eq=False)
class Sample:
    """One sample of a request, as far as it has come."""

    group: SequenceGroup
    number: int
    tokens: list[int] = dataclasses.field(default_factory=list)
    reports: Reports = dataclasses.field(default_factory=Reports)
    finish_reason: str | None = None
    # The state of its stages, built in and the user's, while the core has no row for it.
    trail: bytes = b""
    memory: user_stages.Memory | None = None

    def __post_init__(self) -> None:
        self.request = self.group.request
        self.cursor = self.request.cursor()
        self._loop_watch = self.request.loop_watch()
        self._stop_rows = None if self.request.stop_fn_of_row is None else StopRows(self.number)

    def sequence(self) -> Array:
        """Return its tokens, prompt included."""
        return np.concatenate([self.request.prompt.history, np.array(self.tokens, np.int64)])

    def add(self, token: int) -> Token:
        """Take the next token, see whether the sample ends with it, and return the event."""
        request = self.request
        self.tokens.append(token)
        if self._loop_watch is not None:
            self._loop_watch = self._loop_watch.after(self.tokens)
        row = None
        if self._stop_rows is not None:
            row = self._stop_rows.after(request.collected.logprobs(self.reports)[-1])
        reason = request.reason_to_end(self.tokens, self._loop_watch, row)
        if reason is None and len(self.tokens) >= request.limit:
            reason = request.reason_at_limit
        if self.cursor is not None:
            self.cursor = self.cursor.after(token) if reason is None else None
        self.finish_reason = reason
        logprob = None
        if request.reporting.kind is not None:
            logprob = request.reporting.logprobs(self.reports)[-1]
        return Token(request.index, self.number, token, logprob, reason)

    def result(self) -> Generation:
        """Return what it has generated, with the reports that its request asks for."""
        bare = Generation(self.tokens, self.finish_reason or "length")
        return self.request.reporting.generation(bare, self.reports)


class Samples:
    """A search over samples whose requests are of one kind, and have one `mask_fn`.

    Row r of the core belongs to ``live[r]``. Samples may join and leave between any two steps.
    """

    def __init__(self, samples: Sequence[Sample] = ()) -> None:
        self.rows = _core.Rows()
        self.live: list[Sample] = []
        # The samples of each running group that have not failed, ended ones too.
        self.groups: dict[SequenceGroup, list[Sample]] = {}
        self.events: list[tuple[Request, Token]] = []  # of the last step
        self._outcomes: list[Outcome] = []
        self._ended_groups: list[SequenceGroup] = []
        self.join(samples)

    @property
    def reserved_rows(self) -> int:
        """How many rows it has."""
        return len(self.live)

    @property
    def mask_fn(self) -> MaskFn | None:
        """That of its requests."""
        return self.live[0].request.mask_fn

    def prompt_numbers(self) -> Array:
        """Return the index of each live row's request."""
        return np.array([sample.request.index for sample in self.live], np.int64)

    def generated(self) -> list[Array]:
        """Return the tokens of each live row, without its prompt."""
        return self.rows.each_generated()

    def sequences(self) -> list[Array]:
        """Return the tokens of each live row, prompt included."""
        return [
            np.concatenate([sample.request.prompt.history, generated])
            for sample, generated in zip(self.live, self.generated(), strict=True)
        ]

    def mask(self, logits_shape: tuple[int, ...], users_mask: Array | None = None) -> Array | None:
        """Return what the live rows' constraints leave of the user's mask."""
        return mask_of([sample.cursor for sample in self.live], users_mask, logits_shape)

    # Joining and leaving

    def join(self, samples: Sequence[Sample]) -> None:
        """Add all samples of some groups. Those that go on get rows after the live ones."""
        for sample in samples:
            self.groups.setdefault(sample.group, []).append(sample)
        joining = [sample for sample in samples if sample.finish_reason is None]
        if not joining:
            return
        generated = []
        if any(sample.tokens for sample in joining):
            generated = [np.array(sample.tokens, np.int64) for sample in joining]
        core_rows([(sample.request, sample.number) for sample in joining], generated, self.rows)
        if any(sample.memory for sample in joining):
            earlier = self.rows.each_memory()[: len(self.live)]
            self.rows.set_memories(earlier + [sample.memory for sample in joining])
        for sample in joining:
            if sample.trail:
                self.rows.set_trail(len(self.live), sample.trail)
            self.live.append(sample)

    def split_off(self, group: SequenceGroup) -> tuple["Samples", list[int]]:
        """Move a group to a search of its own. Return that, and the places of the other rows."""
        self._save_stage_states(group)
        samples = self.groups[group]
        staying = self.drop({group})
        return Samples(samples), staying

    def drop(self, groups: Collection[SequenceGroup]) -> list[int]:
        """Forget some groups, and return the places that the other rows had."""
        for group in groups:
            del self.groups[group]
        staying = [place for place, sample in enumerate(self.live) if sample.group not in groups]
        self.keep(staying)
        return staying

    def take_all(self) -> list[Sample]:
        """Return all samples, for another search to `join`. This one is then used up."""
        for group in self.groups:
            self._save_stage_states(group)
        return [sample for samples in self.groups.values() for sample in samples]

    def _save_stage_states(self, group: SequenceGroup) -> None:
        states = zip(self.live, self.rows.each_trail(), self.rows.each_memory(), strict=True)
        for sample, trail, memory in states:
            if sample.group is group:
                sample.trail = trail
                sample.memory = memory

    def keep(self, places: Sequence[int]) -> None:
        """Go on with only the live rows at these places, which are in order."""
        if len(places) < len(self.live):
            self.live = [self.live[place] for place in places]
            core.keep(self.rows, places)

    def fail(self, places: Sequence[int], error: Exception) -> list[int]:
        """End the rows at these places with an error of `choose`. Return the others' places."""
        for place in places:
            sample = self.live[place]
            request = sample.request
            is_masked = sample.cursor is not None or request.mask_fn is not None
            alone = as_if_alone(error, range(place, place + 1), request.core_config, is_masked)
            self._fail_sample(sample, Failure(error, user_stages.message_of(alone)))
        staying = sorted(set(range(len(self.live))).difference(places))
        self.keep(staying)
        return staying

    def _fail_sample(self, sample: Sample, failure: Failure) -> None:
        self.groups[sample.group].remove(sample)
        self._outcomes.append(Outcome(sample.request, [sample.number], failure=failure))
        self._close_if_ended(sample.group)

    def _close_if_ended(self, group: SequenceGroup) -> None:
        samples = self.groups[group]
        # The last sample is the likeliest to be still running.
        if any(sample.finish_reason is None for sample in reversed(samples)):
            return
        del self.groups[group]
        self._ended_groups.append(group)
        if samples:
            numbers = [sample.number for sample in samples]
            generations = [sample.result() for sample in samples]
            self._outcomes.append(Outcome(group.request, numbers, generations))

    def take_ended(self) -> tuple[list[Outcome], list[SequenceGroup]]:
        """Return the outcomes since the last call, and the groups that have no row left."""
        ended = self._outcomes, self._ended_groups
        self._outcomes, self._ended_groups = [], []
        return ended

    def unreported(self) -> dict[SequenceGroup, Sequence[int]]:
        """Return the numbers of each running group's samples that have had no outcome."""
        return {
            group: [sample.number for sample in samples] for group, samples in self.groups.items()
        }

    # Stepping

    def choose(
        self,
        logits: Logits,
        mask: Array | None = None,
        *,
        places: Sequence[int] | None = None,
        names: Sequence[int] = (),
    ) -> tuple[Array, Array]:
        """Draw for the live rows at `places`, or for all. Only those have logits and a mask.

        Return the token of each row that goes on, or WAITS, and the place that the row had. Errors
        call the rows by their `names`. If this raises an error that blames rows, no row has moved.
        """
        if places is None or len(places) == len(self.live):
            mask = self.mask(logits.shape, mask)
            tokens = self._draw(logits.final(mask), mask, names, range(len(self.live)))
        else:
            tokens = self._draw_some(logits, mask, names, places)
        return self._add_tokens(tokens)

    def _draw_some(
        self, logits: Logits, mask: Array | None, names: Sequence[int], places: Sequence[int]
    ) -> Array:
        """Draw while the other rows wait. They are marked as finished, which the core skips."""
        waits = np.ones(len(self.live), bool)
        waits[places] = False
        # The core needs a row of logits for a waiting row too, and any will do.
        logits_row = np.zeros(len(self.live), np.int64)
        logits_row[places] = np.arange(len(places))
        logits = logits.select(logits_row)
        cursors = [None if waits[p] else sample.cursor for p, sample in enumerate(self.live)]
        mask = mask_of(cursors, None if mask is None else mask[logits_row], logits.shape)
        all_names = [names[row] for row in logits_row.tolist()] if names else ()
        self.rows.set_finished(waits)
        try:
            tokens = self._draw(logits.final(mask), mask, all_names, places)
        finally:
            self.rows.set_finished(np.zeros_like(waits))
        return np.where(waits, WAITS, tokens)

    def _draw(
        self, logits: Logits, mask: Array | None, names: Sequence[int], places: Sequence[int]
    ) -> Array:
        """Return a token for each live row, and add to the reports of those at these places."""
        reporting = self.live[0].request.collected
        if reporting.kind is None and not reporting.kept:
            return core.draw(self.rows, logits, mask, advance=True, names=names)

        # A draw reports on one distribution: the processed one that it draws from, or the raw one
        # that it was given. The model's own logprobs may then take a second pass.
        is_processed = reporting.kept or reporting.kind != "raw"
        wants_raw = reporting.kind in ("raw", "both")
        needs_second_pass = wants_raw and (is_processed or logits.unguided is not None)
        if not is_processed:
            open_blas()
        draw = core.draw_and_report(
            self.rows,
            logits,
            mask,
            top=0 if needs_second_pass else reporting.top,
            processed=is_processed,
            kept=reporting.kept,
            names=names,
        )
        raw = None
        if needs_second_pass:
            raw = self._raw_pass(logits, draw.tokens, reporting, places)
        elif wants_raw:
            raw = draw.logprobs

        for place in places:
            reports = self.live[place].reports
            if is_processed:
                reports.processed.append(draw.logprobs.chosen.item(place))
            if raw is not None:
                reports.raw.append(raw.chosen.item(place))
            if reporting.top:
                reports.tops.append((draw.logprobs if raw is None else raw).top_of(place))
            if draw.kept is not None:
                reports.kept.append(draw.kept[place])
        return draw.tokens

    def _raw_pass(
        self, logits: Logits, tokens: Array, reporting: Reporting, places: Sequence[int]
    ) -> core.RowLogprobs:
        """Return the model's own logprobs of a draw. If they do not exist, take the draw back."""
        has_drawn = np.zeros(len(tokens), bool)
        has_drawn[places] = True
        model_logits = logits if logits.unguided is None else logits.unguided
        try:
            return core.raw_logprobs(model_logits, np.where(has_drawn, tokens, 0), reporting.top)
        except ValueError:
            self.rows.rewind(has_drawn.astype(np.uint64))
            user_stages.rewind(self.rows)
            raise

    def _add_tokens(self, tokens: Array) -> tuple[Array, Array]:
        """Give each row its token, and let go of those that end."""
        memories = self.rows.each_memory()
        if any(memories):
            self.rows.set_memories([user_stages.latest(memory) for memory in memories])
        self.events = []
        going_on = []
        for place, (sample, token) in enumerate(zip(self.live, tokens.tolist(), strict=True)):
            if token != WAITS:
                try:
                    self.events.append((sample.request, sample.add(token)))
                except Exception as error:  # from its stop_fn or its grammar
                    self._fail_sample(sample, Failure.of(error))
                    continue
            if sample.finish_reason is None:
                going_on.append(place)
            else:
                self._close_if_ended(sample.group)
        self.keep(going_on)
        parents = np.array(going_on, np.int64)
        return tokens[parents], parents
