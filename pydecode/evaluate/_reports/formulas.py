"""Whether two formulas are equal. This module needs the ``report`` extra."""

import atexit
import contextlib
import importlib.util
import json
import math
import os
import re
import signal
import subprocess
import sys
import threading
from decimal import Context, Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any

from pydecode._imports import needs_extra
from pydecode.evaluate._reports.final_number import given_number
from pydecode.evaluate._reports.quantities import Quantity

MOST_SECONDS = 5.0  # of CPU time, to parse one formula or to compare two
_PROGRAM = Path(__file__).with_name("formula_process.py")
_TEXT = re.compile(r"\\(?:text[a-z]*|mbox|math(?:rm|bf))\s?\{([^{}]*)\}")
_CLOCK = re.compile(r"0?(\d\d?:[0-5]\d)(?:([ap])\.?m\.?)?")
_IN_A_BASE = re.compile(r"\d_\{\d+\}$")
_ROUNDED_PLACES = (
    6  # math-verify takes a decimal with so many for the value that it was rounded from
)
_NEAR = 1e-5  # the share by which it may then differ: rounding alone makes all small numbers equal


class FormulaProcess:
    """The process that runs math-verify. It is slow to start, so all reports share one."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Start anew, as a forked process must: what was running belongs to its parent."""
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()

    def ask(self, *formulas: str) -> Any:
        """Return the reply, or None if the process ran out of time or memory."""
        with self._lock:
            try:
                return self._exchange(json.dumps([MOST_SECONDS, *formulas]))
            except BaseException:  # after Ctrl-C, the next request would get this one's reply
                self.close()
                raise

    def _exchange(self, request: str) -> Any:
        process = self._process
        if process is None or process.poll() is not None:
            process = self._start()
        assert process.stdin is not None
        assert process.stdout is not None
        print(request, file=process.stdin, flush=True)
        if reply := process.stdout.readline():
            return json.loads(reply)
        if (status := process.wait()) != -signal.SIGPROF:
            raise RuntimeError(f"math-verify's process ended with the status {status}.")
        return None

    def _start(self) -> "subprocess.Popen[str]":
        self.close()
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", str(_PROGRAM)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            text=True,
            process_group=0,  # Ctrl-C is for this process, which then ends that one
        )
        assert process.stdout is not None
        if "ready\n" not in process.stdout:
            raise ImportError(
                "math-verify did not start, for the reason above. In a clone of pydecode, run: "
                'pip install --upgrade ".[report]"'
            )
        return process

    def close(self) -> None:
        """End the process, if there is one."""
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


_PROCESS = FormulaProcess()
atexit.register(_PROCESS.close)
os.register_at_fork(after_in_child=_PROCESS.forget)


class Formulas:
    """The comparisons of one report."""

    def __init__(self) -> None:
        with needs_extra("report", "extract='math'", "math_verify"):
            if importlib.util.find_spec("math_verify") is None:
                raise ModuleNotFoundError(name="math_verify")
        self._replies: dict[tuple[str, ...], Any] = {}

    def are_equal(self, expected: Quantity | str, given: Quantity | str) -> bool | None:
        """Say whether an answer is right, if the first is. None if that takes too long."""
        if isinstance(expected, Quantity) and isinstance(given, str):
            given = given_number(given) or given
        if isinstance(expected, Quantity) and isinstance(given, Quantity):
            if expected.matches(given):
                return True
            if abs(expected.share - given.share) > Fraction(1, 10**_ROUNDED_PLACES):
                return False
        formulas = _as_latex(expected), _as_latex(given)
        if (verdict := _by_spelling(*formulas)) is not None:
            return verdict
        # Each is parsed by itself, so that a slow one costs its time once.
        fingerprints = [self._ask(formula) for formula in formulas]
        if False in fingerprints:
            return False
        if None in fingerprints:
            return None
        if "%" not in "".join(formulas) and _surely_differ(*fingerprints):
            return False
        reply: bool | None = self._ask(*formulas)
        return reply

    def is_too_slow(self, formula: Quantity | str) -> bool:
        """Say whether it takes too long even to parse this and work out its value."""
        return isinstance(formula, str) and self._ask(formula) is None

    def is_unreadable(self, formula: Quantity | str) -> bool:
        """Say whether math-verify was asked to parse this, and could not."""
        return self._replies.get((_as_latex(formula),)) is False

    def _ask(self, *formulas: str) -> Any:
        if formulas not in self._replies:
            self._replies[formulas] = _PROCESS.ask(*formulas)
        return self._replies[formulas]


def _surely_differ(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Compare two fingerprints, which costs far less than to compare their formulas."""
    parts = {"values", "ratio"} & first.keys() & second.keys()
    if "subject" in first and "subject" in second and first["subject"] != second["subject"]:
        parts.discard("values")  # y = 2x is x = y/2
    return not all(
        _are_among(first[part], second[part]) and _are_among(second[part], first[part])
        for part in parts
    )


def _are_among(values: list[list[float]], others: list[list[float]]) -> bool:
    return all(any(math.dist(value, other) <= _NEAR for other in others) for value in values)


def _as_latex(answer: Quantity | str) -> str:
    if isinstance(answer, str):
        return answer
    top, bottom = answer.value.as_integer_ratio()
    decimal = Context(prec=30).divide(top, bottom)
    if bottom == 1:
        latex = f"{Decimal(top):f}"
    elif decimal == answer.value and 10 ** (_ROUNDED_PLACES - 1) % bottom:
        latex = f"{decimal:f}"
    else:
        latex = f"\\frac{{{top}}}{{{bottom}}}"
    return f"{latex}\\%" if answer.is_percent else latex


def _by_spelling(expected: str, given: str) -> bool | None:
    """Decide for the answers that are spelt alike, and those that math-verify would misread."""
    first, second = (re.sub(r"\s|\\!", "", _TEXT.sub(r"\1", one)) for one in (expected, given))
    if first == second:
        return True
    # It would drop the base of a numeral, take a time for a ratio, and a word for a product.
    if _IN_A_BASE.search(first) or _IN_A_BASE.search(second):
        return first.rpartition("=")[2] == second.rpartition("=")[2]
    clocks = _CLOCK.fullmatch(first.lower()), _CLOCK.fullmatch(second.lower())
    if clocks[0] and clocks[1]:
        halves = {clocks[0][2], clocks[1][2]}
        return clocks[0][1] == clocks[1][1] and halves != {"a", "p"}
    words = first.strip("()"), second.strip("()")
    if all(map(str.isalpha, words)):
        is_product = max(map(len, words)) in (2, 3) and not _TEXT.search(expected + given)
        if not is_product:
            return words[0].casefold() == words[1].casefold()
    return None
