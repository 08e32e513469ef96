"""A few short rows, run in some way and compared with the same rows read whole and alone.

No NaN marks the padding or a neighbour here, as it does in the packed probe. The user's hooks see
these calls, and a masked NaN spreads all the same. Two calls of equal shapes take its place: they
round alike, so whatever changes between them is a fault.
"""

import contextlib
import copy
import enum
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pydecode.errors import is_out_of_memory
from pydecode.hf._model.agreement import agree_up_to_rounding, most_tokens_agree, widened
from pydecode.hf._model.architecture import Architecture
from pydecode.hf._model.batching import Batching
from pydecode.hf._model.padded_rows import GroupedRows, TokenRows, positions_of
from pydecode.hf._model.probed_state import compute_dtype
from pydecode.hf._model.snapshot import Snapshot
from pydecode.hf._model.twin_obstacles import is_noisy, twin_obstacle

# Most of a short row is padding, of a length that is no multiple of a block's.
_LONG = 8
_PROMPT_LENGTHS = (1, _LONG, 3, _LONG)
# The rows fork, and then leave, so that the long ones change places even in a batch of their own.
# Two short and two long ones are left, so that a fault with either kind shows in half of them.
_PARENTS = ([2, 0, 3, 1, 0, 1, 2], [5, 6, 4, 2])
TRIAL_WIDTH = _LONG + len(_PARENTS)
# Which argument is the input, in the functions behind a linear layer.
_INPUT_OF_PRODUCT = {"linear": 0, "addmm": 1}


class Closeness(enum.Enum):
    """How close some logits are to the model's own."""

    RIGHT = enum.auto()
    # Within twice the usual rounding of half precision, which a deep model can reach by itself.
    NEARLY_RIGHT = enum.auto()
    WRONG = enum.auto()


class Trial:
    """The rows of a probe. Making it calls the model, and raises what that raises."""

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        sizes = (architecture.vocab_size, architecture.target_vocab_size)
        self._vocab_size = min(size or TRIAL_WIDTH for size in sizes)
        self._ids_made = 0
        room = (architecture.context_length or TRIAL_WIDTH) - len(_PARENTS)
        self._long = max(min(_LONG, room), 1)
        self._prompts = [self._new_ids(min(length, self._long)) for length in _PROMPT_LENGTHS]
        self._tokens = [self._new_ids(len(parents)) for parents in _PARENTS]
        self._decoder_start = self._new_ids(1)

        self._first_inputs: list[_FirstLinearInput] = []  # of each row alone
        self._expected = self._logits_alone()
        self._dtype = _rounded_to(self._expected) or compute_dtype(architecture.inner)
        # Only now, since a first call may set things up in the modules.
        has_twin = twin_obstacle(architecture.model, architecture.inner) is None
        self._snapshot = Snapshot(architecture.model) if has_twin else None

    def _new_ids(self, count: int) -> list[int]:
        """Return ids from the middle of the vocabulary, away from the special ones."""
        places = range(self._ids_made, self._ids_made + count)
        self._ids_made += count
        third = self._vocab_size // 3
        return [third + 7 * place % (third + 1) for place in places]

    def _start(self, prompts: TokenRows, batching: Batching) -> GroupedRows:
        has_encoder = self.architecture.is_encoder_decoder
        starts = [self._decoder_start] * len(prompts) if has_encoder else None
        return GroupedRows(self.architecture, prompts, starts, batching)

    def _whole_row(self, prompt: list[int], generated: list[int]) -> dict[str, Any]:
        tensor = self.architecture.tensor
        if not self.architecture.is_encoder_decoder:
            return {"input_ids": tensor([prompt + generated])}
        decoder_ids = tensor([self._decoder_start + generated])
        return {"input_ids": tensor([prompt]), "decoder_input_ids": decoder_ids}

    def _final_rows(self) -> list[tuple[list[int], list[int]]]:
        """Return the prompt and the further tokens of each row that is left after all steps."""
        rows: list[tuple[list[int], list[int]]] = [(prompt, []) for prompt in self._prompts]
        for tokens, parents in zip(self._tokens, _PARENTS, strict=True):
            pairs = zip(tokens, parents, strict=True)
            rows = [(rows[parent][0], [*rows[parent][1], token]) for token, parent in pairs]
        return rows

    def _logits_alone(self) -> Tensor:
        """Return the logits of the final rows, each read whole and by itself."""
        logits = []
        for row in self._final_rows():
            with _FirstLinearInput() as first_input:
                logits.append(self._next_logits(**self._whole_row(*row)))
            self._first_inputs.append(first_input)
        return torch.cat(logits)

    def expect_rows_stepped_alone(self, batching: Batching) -> None:
        """From now on, compare with what each final row gets alone, a token at a time."""
        logits = []
        for prompt, generated in self._final_rows():
            alone = self._start([prompt], batching)
            last = alone.next_logits()
            for token in generated:
                last = alone.advance([token], parents=[0])
            logits.append(last)
        self._expected = torch.cat(logits)

    def _next_logits(self, **inputs: Any) -> Tensor:
        return self.architecture.forward(None, use_cache=False, **inputs)[0]

    def left_no_state(self) -> bool:
        """Say whether the calls so far are known to have left the modules as they were."""
        snapshot = self._snapshot
        return snapshot is not None and not snapshot.differs() and not snapshot.take_edits()

    def way_with_cache(self) -> Batching | None:
        """Return the plainest way that uses the model's cache, if it has one."""
        architecture = self.architecture
        is_checkpointed = any(
            module.training and vars(module).get("gradient_checkpointing")
            for module in architecture.inner.modules()
        )
        if architecture.cache_argument is None or is_checkpointed:  # whose layers drop the cache
            return None
        inputs = self._whole_row(self._prompts[1][:2], [])
        with _failure_is_an_answer():
            if architecture.forward(None, **inputs)[1] is not None:
                return Batching(uses_cache=True)
            if architecture.prepared_cache(inputs["input_ids"]) is not None:
                return Batching(uses_cache=True, prepares_cache=True)
        return None

    def run(self, batching: Batching) -> Closeness:
        """Say whether a way gives each row its own logits, while rows fork, swap and leave."""
        prompts, parents = self._prompts, _PARENTS[0]
        if batching.shares_calls and not batching.moves_rows:  # a fork would renew the cache
            prompts, parents = [prompts[parent] for parent in parents], list(range(len(parents)))
        with _failure_is_an_answer():
            rows = self._start(prompts, batching)
            rows.next_logits()
            rows.advance(self._tokens[0], parents)
            # Another call overwrites any state that is kept outside the cache.
            self._start([self._prompts[1][::-1]], batching).next_logits()
            with _FirstLinearInput() as first_input:
                logits = rows.advance(self._tokens[1], _PARENTS[1])
            # In half precision, the logits' rounding can hide positions that padding has shifted.
            may_shift = batching.pads and not self.architecture.is_encoder_decoder
            if not may_shift or all(map(first_input.includes_last_of, self._first_inputs)):
                return self._compare(logits, self._expected)
        return Closeness.WRONG

    def score(self, *, padded: bool) -> Closeness:
        """Say whether a row has all its logits beside another, which is longer if `padded`."""
        architecture = self.architecture
        neighbour = self._prompts[1]
        row = self._prompts[3][: max(self._long // 2, 1) if padded else None]

        def logits_of_row(rows: TokenRows, filler: int | None = None) -> Tensor:
            inputs = architecture.whole_rows(rows, encoder_rows=rows)
            if filler is not None and not architecture.is_encoder_decoder:
                inputs["input_ids"].masked_fill_(inputs["attention_mask"] == 0, filler)
            logits: Tensor = architecture.run(keep=0, use_cache=False, **inputs).logits[-1]
            # From the right, because prompt tuning puts positions of its own in front.
            return logits[-len(rows[0]) :][: len(row)]

        with _failure_is_an_answer():
            sees_padding = padded and self._differ(
                lambda: logits_of_row([neighbour, row]),
                lambda: logits_of_row([neighbour, row], filler=self._decoder_start[0]),
            )
            if not sees_padding:
                return self._compare(logits_of_row([neighbour, row]), logits_of_row([row]))
        return Closeness.WRONG

    def sharing_fault(self) -> str | None:
        """Say so if a row's logits change with its neighbour's tokens."""
        row, neighbour, other = self._prompts[1], self._prompts[3], self._new_ids(self._long)
        has_fault = self._differ(
            lambda: self._start([neighbour, row], Batching()).next_logits()[1:],
            lambda: self._start([other, row], Batching()).next_logits()[1:],
        )
        return "its rows affect each other" if has_fault else None

    def padding_fault(self) -> str | None:
        """Say so if a row's logits change with the ids in its padding, or when told positions."""
        architecture = self.architecture
        if architecture.is_encoder_decoder:  # whose encoder may look for its pad id
            return None
        ids, mask = architecture.pad([self._prompts[1][:2], self._prompts[3]], left=True)
        untold = {"input_ids": ids, "attention_mask": mask}
        takes_positions = "position_ids" in architecture.parameters
        told = untold | {"position_ids": positions_of(mask)} if takes_positions else untold
        refilled = told | {"input_ids": ids.masked_fill(mask == 0, self._decoder_start[0])}
        if self._differ(lambda: self._next_logits(**told), lambda: self._next_logits(**refilled)):
            return "its attention mask does not hide padding"
        if takes_positions and self._differ(
            lambda: self._next_logits(**told)[1:], lambda: self._next_logits(**untold)[1:]
        ):
            return "it does not count positions from 0"
        return None

    def _compare(self, logits: Tensor, expected: Tensor) -> Closeness:
        if logits.shape != expected.shape:
            return Closeness.WRONG
        logits, expected = _allowed_tokens(widened(logits), widened(expected))
        if torch.finfo(self._dtype).bits >= 32:
            pairs = zip(logits, expected, strict=True)
            all_agree = all(agree_up_to_rounding(row, alone, self._dtype) for row, alone in pairs)
            return Closeness.RIGHT if all_agree else Closeness.WRONG
        # Not all need agree, since rounding may send a token to other experts.
        if most_tokens_agree(logits, expected, self._dtype):
            return Closeness.RIGHT
        if most_tokens_agree((logits + expected) / 2, expected, self._dtype):
            return Closeness.NEARLY_RIGHT
        return Closeness.WRONG

    def _differ(self, call: Callable[[], Tensor], other_call: Callable[[], Tensor]) -> bool:
        """Say whether two calls of equal shapes show a fault that rounding could hide."""
        is_precise = torch.finfo(self._dtype).bits >= 32 and self._expected.is_cpu
        # The tokens decide how many each expert gets, and so how its products round.
        has_experts = any("expert" in name for name, _ in self.architecture.inner.named_modules())
        if is_precise or has_experts:
            return False
        with _failure_is_an_answer():
            logits = call()
            # Some GPU kernels do not even repeat themselves.
            return not _are_the_same(other_call(), logits) and _are_the_same(call(), logits)
        return False


@contextlib.contextmanager
def _failure_is_an_answer() -> Iterator[None]:
    """Swallow the error of a model that is called in a way that it does not know."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):  # which may pass, and must not be remembered
            raise


def _rounded_to(logits: Tensor) -> torch.dtype | None:
    """Return the half-precision dtype that holds these logits exactly, if one does.

    That shows an autocast which is entered within the model's `forward`.
    """
    for dtype in (torch.bfloat16, torch.float16):
        if torch.equal(logits.to(dtype).to(logits.dtype), logits):
            return dtype
    return None


def _allowed_tokens(logits: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """Leave out the tokens that a model rules out with the least value that there is."""
    is_ruled_out = ((expected < -1e4) & (logits < -1e4)).any(dim=0)
    return logits[:, ~is_ruled_out], expected[:, ~is_ruled_out]


def _are_the_same(logits: Tensor, expected: Tensor) -> bool:
    logits, expected = _allowed_tokens(widened(logits), widened(expected))
    return bool((logits - expected).norm() <= 1e-4 * expected.norm())


class _FirstLinearInput(TorchFunctionMode):
    """Notes what the first linear layer of a call gets: the embeddings, with any positions added.

    No sum over tokens or batch has rounded those yet.
    """

    vectors: Tensor | None = None

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if self.vectors is None and func.__name__ in _INPUT_OF_PRODUCT and args:
            self.vectors = widened(args[_INPUT_OF_PRODUCT[func.__name__]].flatten(0, -2)).clone()
        return func(*args, **(kwargs or {}))

    def includes_last_of(self, other: "_FirstLinearInput") -> bool:
        """Say whether the last token of another call went in as one of this call's did."""
        if self.vectors is None or other.vectors is None:
            return True
        last = other.vectors[-1]
        return bool((self.vectors - last).norm(dim=-1).min() <= 1e-3 * last.norm())


@contextlib.contextmanager
def uncompiled_and_quiet(architecture: Architecture) -> Iterator[Architecture]:
    """Give what to call in a trial: nothing that each new shape compiles, and no dropout."""
    architecture = copy.copy(architecture)
    architecture.model = getattr(architecture.model, "_orig_mod", architecture.model)
    noisy = list(filter(is_noisy, architecture.model.modules()))
    try:
        for module in noisy:
            module.training = False
        yield architecture
    finally:
        for module in noisy:
            module.training = True
