"""Single values as users pass them, checked and turned into plain Python ones."""

import difflib
import math
import numbers
import reprlib
from collections.abc import Collection, Iterable
from typing import Any


def show(value: object) -> str:
    """Return a value as a message quotes it: short, however large it is."""
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an integer of {value.bit_length()} bits"
    return reprlib.repr(value)


def plain(value: object) -> Any:
    """Turn a NumPy, torch or JAX scalar or array into Python numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def real(name: str, value: object) -> float:
    """Return any real number as a float, which may be infinite or NaN."""
    if type(value) is float:
        return value
    number = plain(value)
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{name} must be a number, got {show(number)}.")
    try:
        return float(number)
    except OverflowError:
        return -math.inf if number < 0 else math.inf


def integer(name: str, value: object, low: int, high: int) -> int:
    """Return a whole number, such as 50 or 50.0, that lies from `low` to `high`."""
    if type(value) is int and low <= value <= high:
        return value
    number = plain(value)
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{name} must be an integer, got {show(number)}.")
    if number % 1 != 0:
        raise ValueError(f"{name} must be a whole number, got {show(number)}.")
    whole = int(math.floor(number))  # noqa: RUF046  (a Real's floor need not be an int)
    if whole < low:
        raise ValueError(f"{name} must be at least {low}, got {show(number)}.")
    if whole > high:
        raise ValueError(f"{name} must be at most {high}, got {show(number)}.")
    return whole


def boolean(name: str, value: object) -> bool:
    """Return True or False; a string such as "false" is refused."""
    value = plain(value)
    if not isinstance(value, int) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {show(value)}.")
    return bool(value)


def choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return one of a few strings."""
    if isinstance(value, str) and value in choices:
        return value
    error_type = ValueError if isinstance(value, str) else TypeError
    allowed = ", ".join(map(repr, choices))
    hint = suggest(value, choices)
    raise error_type(f"{name} must be one of {allowed}, got {show(value)}.{hint}")


def check_callable(name: str, value: object) -> None:
    """Refuse anything but a function or None."""
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function, got {show(value)}.")


def nearest(word: object, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the known name that a word most resembles, if any does."""
    matches = difflib.get_close_matches(str(word)[:100].lower(), list(known), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def suggest(word: object, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" for a misspelt word, or "" if no known name is near."""
    match = nearest(word, known) if isinstance(word, str) else None
    return f" Did you mean {match!r}?" if match else ""
