"""The runner whose rows have no padding, and share the slots of their common prefixes."""

import contextlib
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pydecode._engine.request import Prompt, Request
from pydecode._engine.runners.tree import NO_SLOTS, PooledModel, PrefixTree, Slots, last_slot
from pydecode._inputs.arrays import Array, Pending, Picked, copied, picked

# Given tokens are held until they fill about so many pieces.
_PIECES_HELD = 4


def _common_length(one: Array, other: Array) -> int:
    length = min(len(one), len(other))
    differing = np.flatnonzero(one[:length] != other[:length])
    return int(differing[0]) if len(differing) else length


def _is_only_thread() -> bool:
    """Say whether no other thread could change a model. A progress bar leaves one that cannot."""
    homes = (type(thread).__module__ for thread in threading.enumerate())
    return sum(not home.startswith("tqdm.") for home in homes) == 1


class PackedRunner:
    """Rows that others can join at any step.

    Beyond its rows, it keeps only the last prompt, whose beginning the next one may share. So
    prompts that come in sorted order are read once. `budget` is the number of slots that `has_room`
    allows, and `warning` is given when it first holds more. After a failure, it has no rows.

    Once the model has changed, live rows keep their keys and values, as in transformers' cache.
    Nothing else that was computed before is used again.
    """

    reads_whole_rows = False  # if its model does, each drafted token is a row of the batch

    def __init__(self, model: PooledModel, budget: int, warning: str | None = None) -> None:
        self._model, self._budget, self._warning = model, budget, warning
        self._expects_user_code = True
        self._is_settled = False  # nothing can have changed the model since it was last checked
        self._reset()

    def _reset(self) -> None:
        self._tree = PrefixTree()
        self._rows: dict[int, Slots] = {}
        self._joining: set[int] = set()  # the rows that were added since the last step
        self._last, self._last_tokens, self._last_logits = NO_SLOTS, NO_SLOTS, None
        self._drafts: list[Slots] = []
        self._drafted: dict[int, int] = {}  # for each of their slots, its row of `_draft_logits`
        self._draft_logits: Any = None

    def defer(self, *, on: bool) -> None:
        """Say whether logits may be pending, as only tokens will be drawn from them."""
        self._model.defer(on=on)
        if isinstance(self._last_logits, Pending):
            self._last_logits = None

    def after_user_code(self) -> None:
        """Forget the sketch and the last prompt's logits, as an edit may have left no trace."""
        self._model.drop_sketch()
        self._last_logits = None
        self._expects_user_code, self._is_settled = True, False

    def expect_no_user_code(self) -> None:
        """Promise that this thread runs none between steps, until `start` or `after_user_code`."""
        self._expects_user_code = False

    def _refresh(self) -> bool:
        """Catch up with the model, and say whether it has changed."""
        if self._is_settled:
            return False
        self._is_settled = not self._expects_user_code and _is_only_thread()
        if not self._model.refresh():
            return False
        self._drop_drafts()
        self._cut_last(NO_SLOTS)
        self._tree.stop_sharing()
        prompts = {row: self._tree.tokens(self._rows[row]) for row in sorted(self._joining)}
        for row in prompts:
            self._tree.release(self._rows[row])
        for row, tokens in prompts.items():
            self._rows[row] = self._tree.hold(NO_SLOTS, tokens)
        return True

    def start(self, prompts: Sequence[Any], /) -> Any:
        """Drop all rows, and return the logits of each prompt's next token."""
        self.keep(NO_SLOTS)
        self._last_logits = None
        self._expects_user_code, self._is_settled = True, False
        return self.move_to(prompts)

    def move_to(self, prompts: Sequence[Any], /) -> Any:
        """Do `start`, but hold the rows for so long that what they share is not read again."""
        parents = np.array([self.add(np.asarray(prompt)) for prompt in prompts])
        return self.advance(np.array([prompt[-1] for prompt in prompts]), parents)

    def sequences(self) -> list[list[int]]:
        """Return the tokens of each row."""
        return list(map(self._tree.tokens, self._rows.values()))

    def keep(self, rows: Array) -> None:
        """Free the other rows and all drafts now, and not only at the next step."""
        self._drop_drafts()
        for row in self._rows.keys() - set(rows.tolist()):
            self._tree.release(self._rows.pop(row))
            self._joining.discard(row)

    def _drop_drafts(self) -> None:
        while self._drafts:
            self._tree.release(self._drafts.pop())
        self._drafted, self._draft_logits = {}, None

    def has_room(self, slots: int, prompt: Array = NO_SLOTS) -> bool:
        """Say whether so many more slots fit, and this prompt, which is the next to come."""
        if len(prompt):
            self._cut_last(prompt)
        elif len(self._tree) + slots > self._budget:
            self._cut_last(self._last_tokens[: self._tree.shared(self._last)])
        rest = prompt[len(self._last) :].tolist()
        slots += len(rest) - self._tree.known(self._last, rest)
        return len(self._tree) + slots <= self._budget

    def add(self, prompt: Array) -> int:
        """Add a row of all but a prompt's last token, and return its number as a parent."""
        self._make_last(prompt)
        row = next(reversed(self._rows), -1) + 1
        self._rows[row] = self._tree.hold(self._last[:-1])
        self._joining.add(row)
        return row

    def add_of(self, request: Request, sequence: Array) -> int:
        """Do `add` for one of a request's sequences."""
        return self.add(sequence)

    def _make_last(self, prompt: Array) -> None:
        self._cut_last(prompt)
        self._set_last(self._last, prompt[len(self._last) :].tolist(), prompt)

    def _cut_last(self, prompt: Array) -> None:
        length = _common_length(self._last_tokens, prompt)
        self._set_last(self._last[:length], (), prompt[:length])

    def _set_last(self, slots: Slots, more: Sequence[int], tokens: Array) -> None:
        if more or len(slots) < len(self._last):
            before, self._last = self._last, self._tree.hold(slots, more)
            self._last_tokens, self._last_logits = tokens.copy(), None
            self._tree.release(before)

    def advance(self, tokens: Array, parents: Array, /) -> Any:
        """Continue row ``parents[r]`` with ``tokens[r]``, and return the new rows' logits."""
        return copied(self.advance_shared(tokens, parents))

    def advance_shared(
        self, tokens: Array, parents: Array, drafts: Sequence[list[int]] = (), /
    ) -> Any:
        """Do `advance`, but let equal rows share their logits. Also read each new row's draft."""
        with self._reading():
            self.keep(parents)
            self._refresh()
            pairs = zip(parents.tolist(), tokens.tolist(), strict=True)
            rows = [self._tree.hold(self._rows[parent], [token]) for parent, token in pairs]
            self.keep(NO_SLOTS)
            self._rows = dict(enumerate(rows))
            return self._with_drafts(rows, drafts) if any(drafts) else self._next_logits(rows)

    def _with_drafts(self, rows: list[Slots], drafts: Sequence[list[int]]) -> Picked:
        self._drafts = list(map(self._tree.hold, rows, drafts))
        further = [
            whole[: end + 1]
            for row, whole in zip(rows, self._drafts, strict=True)
            for end in range(len(row), len(whole))
        ]
        self._draft_logits = self._next_logits(rows + further)
        self._drafted = {last_slot(slots): row for row, slots in enumerate(further, len(rows))}
        return picked(self._draft_logits, np.arange(len(rows)))

    def drafted(self, tokens: Array, rows: Array) -> list[int]:
        """Return the places of the tokens that follow their rows as a draft did."""
        pairs = enumerate(zip(rows.tolist(), tokens.tolist(), strict=True) if self._drafted else ())
        return [at for at, (r, t) in pairs if self._tree.after(self._rows[r], t) in self._drafted]

    def follow(self, tokens: Array, rows: Array) -> Any:
        """Add such tokens to their rows, and return the logits that were read. Others stay."""
        with self._reading():
            has_changed = self._refresh()
            for row, token in zip(rows.tolist(), tokens.tolist(), strict=True):
                before = self._rows[row]
                self._rows[row] = self._tree.hold(before, [token])
                self._tree.release(before)
            longer = [self._rows[row] for row in rows.tolist()]
            if has_changed:
                return self._next_logits(longer)
        places = [self._drafted[last_slot(slots)] for slots in longer]
        return picked(self._draft_logits, np.array(places))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except BaseException:  # the tree counts on slots that were never written
            self._reset()
            self._model.clear()
            raise

    def _read(self, sequences: list[tuple[Slots, int]]) -> tuple[Array, Iterator[Any]]:
        if self._warning and len(self._tree) > self._budget:
            warning, self._warning = self._warning, None
            warnings.warn(warning, stacklevel=1)
        return self._tree.read(self._model, sequences)

    def _next_logits(self, rows: list[Slots]) -> Any:
        """Keep those of the last prompt, for more of its samples that may join later."""
        at_last = np.array(list(map(last_slot, rows))) == last_slot(self._last)
        known = at_last & (self._last_logits is not None)
        order = np.full(len(rows), -1)
        order[~known], parts = self._read([(rows[row], 1) for row in np.flatnonzero(~known)])
        found: list[Any] = [*parts, *[self._last_logits] * bool(known.any())]
        logits = found[0] if len(found) == 1 else self._model.join(found)
        del found
        if at_last.any():
            self._last_logits = logits[[int(order[at_last.argmax()])]]
        in_order = not known.any() and np.array_equal(order, np.arange(len(logits)))
        return logits if in_order else Picked(logits, order % len(logits))

    def logits_before(self, prompts: Sequence[Prompt]) -> Iterator[tuple[Any, Array, Array]]:
        """Yield logits, the numbers of the given tokens that follow some, and each one's row.

        The numbers count through all prompts' given tokens.
        """
        held: list[tuple[Slots, int]] = []
        first, most = 0, _PIECES_HELD * self._model.most_tokens
        with self._reading():
            self._refresh()
            for prompt in prompts:
                tokens = np.array(prompt.read[0])
                if held and (self._tree.unread >= most or not self.has_room(0, tokens)):
                    yield from self._scored(held, first)
                    held, first = [], first + sum(count for _, count in held)
                self._make_last(tokens)
                held.append((self._tree.hold(self._last), len(prompt.given or ())))
            yield from self._scored(held, first)

    def _scored(
        self, held: list[tuple[Slots, int]], first: int
    ) -> Iterator[tuple[Any, Array, Array]]:
        rows, parts = self._read(held)
        for logits in parts:
            numbers = np.flatnonzero((rows >= 0) & (rows < len(logits)))
            yield logits, first + numbers, rows[numbers]
            rows -= len(logits)
            del logits
        for slots, _ in held:
            self._tree.release(slots)
