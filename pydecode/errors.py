"""The exceptions, and the words for what the core reports."""

from collections.abc import Iterable, Sequence
from typing import Any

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


class UnknownSettingError(TypeError, ValueError):
    """A wrong type of call when the name was a keyword, and a wrong value when it was a key."""


def unknown_setting(name: object, known: Iterable[str]) -> UnknownSettingError:
    """Return the error for a name that is no setting."""
    hint = suggest(name, known) or " The fields of SamplingConfig are the settings."
    if str(name).startswith("max") and "'min_" in hint:
        hint = " The length limit is max_new_tokens, of generate, complete, run or a Sampler."
    if name == "generator":
        hint = " Here a generator goes in seed."
    return UnknownSettingError(f"there is no setting {show(name)}.{hint}")


class KernelError(RuntimeError):
    """pydecode's own code failed to run a model. A run would blame a ValueError on its prompt."""


def own_fault(error: ValueError) -> KernelError:
    """Return the error for a kernel that has refused its arrays."""
    return KernelError(
        f"pydecode failed to run the model: {str(error).rstrip('.')}. No prompt is the cause. If "
        "the model works with runner='plain', use that, and please report this error."
    )


# An error that comes from some rows of a step carries their places under this name, beside the
# core's report if it has one. csrc/python/settings.c sets it too, for a user's stage.
_BLAME = "_pydecode_blame"


def blame_rows(error: Exception, places: Iterable[int]) -> None:
    """Note that an error comes from the rows at these places, and would not occur without them."""
    vars(error)[_BLAME] = list(places), None


def clear_blame(error: Exception) -> None:
    """Have an error name no row."""
    vars(error).pop(_BLAME, None)


def blamed_rows(error: Exception) -> list[int]:
    """Return the places of the rows that an error comes from, as far as that is known."""
    places, _ = vars(error).get(_BLAME, ((), None))
    return list(places)


def as_if_alone(error: Exception, places: range, config: object, masked: bool) -> Exception:
    """Return an error of `explain_rows` as it would read if the batch had only these rows."""
    _, report = vars(error).get(_BLAME, ((), None))
    if report is None:
        return error
    failures, vocab = report
    theirs = [(row - places.start, *rest) for row, *rest in failures if row in places]
    return explain_rows(_core.RowError(theirs, vocab), [config] * len(places), masked)


def explain_rows(
    error: _core.RowError,
    configs: Sequence[Any] = (),
    masked: bool = False,
    names: Sequence[int] = (),
) -> Exception:
    """Return the exception that users see for rows that failed, whom they know by `names`."""
    explained = _explained(error, configs, masked, names)
    failures, _ = error.args
    vars(explained)[_BLAME] = [row for row, *_ in failures], error.args
    return explained


def _explained(
    error: _core.RowError, configs: Sequence[Any], masked: bool, names: Sequence[int]
) -> Exception:
    failures, vocab = error.args
    failed = [names[row] if names else row for row, *_ in failures]
    # A wrong argument comes first: it may be why other rows failed.
    place, status, token, cause = min(failures, key=lambda failure: failure[1] != "bad_token")
    row = names[place] if names else place
    if status == "bad_token":
        where = f"the prompt or generated tokens of row {row}" if cause == "history" else cause
        where = "dry_sequence_breakers" if cause == "dry_breaker_tokens" else where
        return ValueError(
            f"token id {token} in {where} is outside the vocabulary: the logits have {vocab} "
            f"tokens, 0 to {vocab - 1}. Check that the tokenizer belongs to this model."
        )
    if status == "too_long":
        return ValueError(f"row {row} is full: a row can hold {_core.MAX_HISTORY} tokens.")
    if status == "nan":
        message = (
            f"row {row} has a NaN logit at token {token}. The model most likely overflowed: try "
            "bfloat16 or float32 weights."
        )
    elif status == "infinite":
        message = f"row {row} has +inf at token {token}, so it has no log-probabilities."
    else:
        config = configs[place] if configs else None
        message = f"row {row} has no token left: {_emptied_by(cause, config, masked)}."
    if len(failures) > 1:
        message += f" {len(failures)} rows failed in all; the error's .rows lists them."
    return LogitsError(message, failed)


def _emptied_by(cause: str | None, config: Any, masked: bool) -> str:
    if cause is None or cause == "logits":
        return (
            "the mask allows no token whose logit is above -inf"
            if masked
            else "every logit is -inf"
        )
    if cause == "any":
        return "the settings and the mask together ban them all"
    if cause == "order":
        return "a function in order removed them all"
    if cause == "penalties":
        return "repetition_penalty, frequency_penalty or presence_penalty took the last to -inf"
    setting = f"{cause}={show(getattr(config, cause))}"
    if cause.startswith(("forced", "thinking")):
        return f"{setting} forces a token that the mask bans"
    return f"{setting} banned the last one{' that the mask allows' if masked else ''}"
