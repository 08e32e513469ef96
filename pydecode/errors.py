"""The exceptions and warnings, and the words for what the core reports."""

import bisect
import itertools
import operator
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pydecode import _core
from pydecode._inputs.scalars import show, suggest


class LogitsError(ValueError):
    """Some rows cannot be decoded: they hold NaN, or have no token left.

    Attributes
    ----------
    rows : list of int
        Every row that failed. The message describes the first.

    Examples
    --------
    >>> import pydecode
    >>> try:
    ...     pydecode.sample([[0.0, 1.0], [0.0, float("nan")]])
    ... except pydecode.LogitsError as error:
    ...     print(error.rows)
    [1]
    """

    __module__ = "pydecode"

    def __init__(self, message: str, rows: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.rows = list(rows)


class SlowRunnerWarning(UserWarning):
    """A call runs a model in a slower way than it could. The message has the cause and the fix.

    It is given once for each model and cause.

    Examples
    --------
    >>> import warnings
    >>> import pydecode
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("ignore", pydecode.SlowRunnerWarning)
    """

    __module__ = "pydecode"


class UnknownSettingError(TypeError, ValueError):
    """A wrong type of call when the name was a keyword, and a wrong value when it was a key."""


def unknown_setting(name: object, known: Iterable[str]) -> UnknownSettingError:
    """Return the error for a name that is no setting."""
    hint = suggest(name, known) or " The fields of SamplingConfig are the settings."
    suggests_the_opposite = str(name).startswith("max") and "'min_" in hint
    if suggests_the_opposite:  # as min_length for max_length
        hint = " The length limit is max_new_tokens, of generate, complete, run or a Sampler."
    if name == "generator":
        hint = " Here a generator goes in seed."
    return UnknownSettingError(f"there is no setting {show(name)}.{hint}")


class KernelError(RuntimeError):
    """pydecode's own code failed to run a model. A run would blame a ValueError on its prompt."""


def kernel_error(error: ValueError) -> KernelError:
    """Return the error for a kernel that has refused its arrays."""
    return KernelError(
        f"pydecode failed to run the model: {str(error).rstrip('.')}. No prompt is the cause. If "
        "the model works with runner='plain', use that, and please report this error."
    )


# On a CPU, torch has no class of error for it.
_OUT_OF_MEMORY = re.compile(
    r"out ?of ?memory|(can.{1,3}t|not) allocate|bad_alloc|_ALLOC_", re.IGNORECASE
)


def is_out_of_memory(error: Exception) -> bool:
    """Say whether an error, of Python or of a framework, is for a lack of memory."""
    if isinstance(error, RuntimeError):
        return _OUT_OF_MEMORY.search(repr(error)) is not None
    return isinstance(error, MemoryError)


class _RowFailure(NamedTuple):
    """A row's entry in the core's `RowError`, which holds a list of these and the vocab size."""

    row: int  # its place in the batch
    status: str  # "bad_token", "too_long", "nan", "infinite", or that no token is left
    token: int
    cause: str | None  # the setting that holds the bad token, or that banned the last one


# An error that comes from some rows of a step carries their places under this name, beside the
# core's report if it has one. csrc/python/settings.c sets it too, for a user's stage.
_BLAME = "_pydecode_blame"


def blame_rows(error: Exception, places: Iterable[int]) -> None:
    """Note that an error comes from the rows at these places, and would not occur without them."""
    vars(error)[_BLAME] = (list(places), None)


def clear_blame(error: Exception) -> None:
    """Have an error name no row."""
    vars(error).pop(_BLAME, None)


def blamed_rows(error: Exception) -> list[int]:
    """Return the places of the rows that an error comes from, as far as that is known."""
    if is_out_of_memory(error):  # it may strike any row, and pass in a smaller batch
        return []
    places, _ = vars(error).get(_BLAME, ((), None))
    return list(places)


def as_if_alone(error: Exception, places: range, config: object, masked: bool) -> Exception:
    """Return an error of `explain_rows` as it would read if the batch had only these rows."""
    _, report = vars(error).get(_BLAME, ((), None))
    if report is None:
        return error
    entries, vocab = report  # in the order of their rows
    first = bisect.bisect_left(entries, places.start, key=operator.itemgetter(0))
    end = bisect.bisect_left(entries, places.stop, key=operator.itemgetter(0))
    renumbered = [
        failure._replace(row=failure.row - places.start)
        for failure in itertools.starmap(_RowFailure, entries[first:end])
    ]
    error_alone = _core.RowError(list(map(tuple, renumbered)), vocab)
    return explain_rows(error_alone, [config] * len(places), masked)


def explain_rows(
    error: _core.RowError,
    configs: Sequence[object] = (),
    masked: bool = False,
    names: Sequence[int] = (),
) -> Exception:
    """Return the exception that users see for rows that failed, whom they know by `names`."""
    entries, vocab = error.args
    failures = list(itertools.starmap(_RowFailure, entries))
    explained = _explained(failures, vocab, configs, masked, names)
    vars(explained)[_BLAME] = ([failure.row for failure in failures], error.args)
    return explained


def _explained(
    failures: list[_RowFailure],
    vocab: int,
    configs: Sequence[object],
    masked: bool,
    names: Sequence[int],
) -> Exception:
    """Word one of the failures. A bad token id comes first: it may be why other rows failed."""
    bad_tokens = [failure for failure in failures if failure.status == "bad_token"]
    failure = bad_tokens[0] if bad_tokens else failures[0]
    row = names[failure.row] if names else failure.row
    if failure.status == "bad_token":
        return ValueError(
            f"token id {failure.token} in {_holder_of_token(failure.cause, row)} is outside the "
            f"vocabulary: the logits have {vocab} tokens, 0 to {vocab - 1}. Check that the "
            "tokenizer belongs to this model."
        )
    if failure.status == "too_long":
        return ValueError(f"row {row} is full: a row can hold {_core.MAX_HISTORY} tokens.")
    if failure.status == "nan":
        message = (
            f"row {row} has a NaN logit at token {failure.token}. The model most likely "
            "overflowed: try bfloat16 or float32 weights."
        )
    elif failure.status == "infinite":
        message = f"row {row} has +inf at token {failure.token}, so it has no log-probabilities."
    else:
        config = configs[failure.row] if configs else None
        message = f"row {row} has no token left: {_emptied_by(failure.cause, config, masked)}."
    if len(failures) > 1:
        message += f" {len(failures)} rows failed in all; the error's .rows lists them."
    failed_rows = [names[other.row] if names else other.row for other in failures]
    return LogitsError(message, failed_rows)


def _holder_of_token(cause: str | None, row: int) -> str | None:
    """Return the argument that holds a bad token id, from the core's name for it."""
    if cause == "history":
        return f"the prompt or generated tokens of row {row}"
    if cause == "dry_breaker_tokens":
        return "dry_sequence_breakers"
    return cause


def _emptied_by(cause: str | None, config: object, masked: bool) -> str:
    """Say why a row has no token left, from the core's name for the cause."""
    if cause is None or cause == "logits":
        if masked:
            return "the mask allows no token whose logit is above -inf"
        return "every logit is -inf"
    if cause == "any":
        return "the settings and the mask together ban them all"
    if cause == "order":
        return "a function in order removed them all"
    if cause == "penalties":
        return "repetition_penalty, frequency_penalty or presence_penalty took the last to -inf"
    setting = f"{cause}={show(getattr(config, cause))}"
    if cause.startswith(("forced", "thinking")):
        return f"{setting} forces a token that the mask bans"
    if masked:
        return f"{setting} banned the last one that the mask allows"
    return f"{setting} banned the last one"
