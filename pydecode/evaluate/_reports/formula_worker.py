"""The program that compares formulas, with math-verify. It imports nothing of pydecode.

A request is a line of JSON: a limit in seconds, and then either one formula, for its fingerprint,
or a right answer and another, to compare. The reply is a line of JSON too. The system ends this
process when a request has taken too long, which no timer in Python can do while C computes a power
or a factorial.
"""

import dataclasses
import functools
import json
import logging
import math
import random
import resource
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, Literal, TypedDict

_MAX_BYTES = 2**31

Symbolic = Any  # an expression, relation, set or matrix of SymPy, which has no types
# The logarithm of a number's size, and the two parts of its direction. No float holds 2**-2024.
LogPolar = Sequence[float]


class FormulaFingerprint(TypedDict, total=False):
    """Numbers that all equal formulas share. What cannot be worked out is left out."""

    values: list[LogPolar]  # of its items, with each variable at a fixed number
    subject: str  # the variable that an equation is solved for: `values` is then of the other side
    ratio: list[LogPolar]  # one number, which stays the same however an equation is arranged


class Comparer:
    """math-verify, less the matches that it allows between different answers."""

    def __init__(self) -> None:
        self._math_verify = import_module("math_verify")
        self._sympy = import_module("sympy")
        self._grader = import_module("math_verify.grader")
        # Its own removal of units would read 2t and 2ab as 2.
        normalization = self._math_verify.LatexExtractionConfig().normalization_config
        self._config = self._math_verify.LatexExtractionConfig(
            boxed_match_priority=0,
            normalization_config=dataclasses.replace(normalization, units=False),
        )
        self.parse = functools.lru_cache(2**14)(self._parse)

    def _parse(self, latex: str) -> Symbolic | None:
        # Only the LaTeX parser gets the text. The one for plain expressions would call eval.
        parsed = self._math_verify.parse(
            f"\\boxed{{{latex}}}",
            [self._config],
            fallback_mode="no_fallback",
            extraction_mode="first_match",
            parsing_timeout=None,
        )
        if not parsed:
            return None
        formula = parsed[0]
        if isinstance(formula, self._sympy.Expr):
            # The parser takes i for a variable.
            imaginary_unit = {
                symbol: self._sympy.I for symbol in formula.free_symbols if str(symbol) == "i"
            }
            with self._sympy.evaluate(False):
                formula = formula.xreplace(imaginary_unit)
        return formula

    def fingerprint(self, latex: str) -> FormulaFingerprint | Literal[False]:
        """Return a formula's fingerprint, or False if it cannot be parsed."""
        formula = self.parse(latex)
        if formula is None:
            return False
        try:
            if isinstance(formula, self._sympy.Eq):
                return self._equation_fingerprint(formula)
            if isinstance(formula, self._sympy.Symbol):  # which may be a word
                return {}
            return {"values": [self._log_polar(self._value(item)) for item in self._items(formula)]}
        except MemoryError:
            raise
        except Exception:  # SymPy raises many kinds
            return {}

    def _equation_fingerprint(self, equation: Symbolic) -> FormulaFingerprint:
        left, right = equation.lhs, equation.rhs
        fingerprint: FormulaFingerprint = {}
        if left.is_Symbol and not right.has(left):
            fingerprint["subject"] = str(left)
            fingerprint["values"] = [self._log_polar(self._value(right))]
        difference = left - right
        if difference.free_symbols and difference.is_rational_function():
            # Rearranging multiplies this polynomial by a constant, which cancels in the ratio of
            # its values at two points.
            polynomial, _ = difference.as_numer_denom()
            ratio = self._value(polynomial, scale=3) / self._value(polynomial, scale=-5)
            fingerprint["ratio"] = [self._log_polar(ratio)]
        return fingerprint

    def _items(self, formula: Symbolic) -> list[Symbolic]:
        """Return the entries of a point, a list or a matrix, or the finite ends of a range."""
        sympy = self._sympy
        if isinstance(formula, sympy.Interval):
            parts = [formula.start, formula.end]
        elif isinstance(formula, sympy.Tuple | sympy.FiniteSet | sympy.MatrixBase):
            parts = list(formula)
        elif isinstance(formula, sympy.And) and not formula.has(sympy.Eq):
            parts = list(formula.args)  # 1 < x < 2
        elif isinstance(formula, sympy.Rel) and formula.lhs.is_Symbol and formula.rhs.is_number:
            parts = [formula.rhs]  # x < 2
        elif isinstance(formula, sympy.Rel) and formula.rhs.is_Symbol and formula.lhs.is_number:
            parts = [formula.lhs]  # 1 < x
        elif isinstance(formula, sympy.Expr):
            return [] if formula in (sympy.oo, -sympy.oo) else [formula]
        else:
            raise TypeError(f"{type(formula).__name__} has no items.")
        items = []
        for part in parts:
            items += self._items(part)
        return items

    def _value(self, expression: Symbolic, scale: int = 1) -> Symbolic:
        """Evaluate to 20 digits, with each variable at a number from `scale` to twice that."""
        point = {
            symbol: self._sympy.I if str(symbol) == "i" else _coordinate(str(symbol), scale)
            for symbol in expression.free_symbols
        }
        return expression.evalf(20, subs=point, strict=True)

    def _log_polar(self, value: Symbolic) -> LogPolar:
        if value.is_zero:
            return 0.0, 0.0, 0.0
        size = abs(value.evalf(20))
        log_size = float(self._sympy.log(size))
        direction = complex(value / size)
        if not math.isfinite(log_size):
            raise OverflowError
        return log_size, direction.real, direction.imag

    def are_equal(self, expected_latex: str, answer_latex: str) -> bool:
        """Say whether an answer is right, if the first is."""
        expected = self.parse(expected_latex)
        answer = self.parse(answer_latex)
        if expected is None or answer is None or self._differ_in_kind(expected, answer):
            return False
        try:
            verdict = self._math_verify.verify(
                expected,
                answer,
                allow_set_relation_comp=True,
                timeout_seconds=None,
                raise_on_error=True,
            )
            return bool(verdict)
        except MemoryError:
            raise
        except Exception:  # SymPy raises many kinds
            return False

    def _differ_in_kind(self, expected: Symbolic, answer: Symbolic) -> bool:
        """Tell the point (1, 2) from the roots 1, 2, and the plane x + 2y = 0 from the number 0."""
        sympy = self._sympy
        for first, second in (expected, answer), (answer, expected):
            is_list = isinstance(first, sympy.FiniteSet) and not first.has(sympy.Eq)
            if is_list and isinstance(second, sympy.Tuple | sympy.Interval):
                return True
        if not isinstance(answer, sympy.Eq) or self._grader.is_equation(expected):
            return False
        is_named_value = self._grader.is_assignment_relation(answer)  # x = 0
        return bool(answer.lhs.free_symbols) and not is_named_value


def _coordinate(variable: str, scale: int) -> float:
    """Return an arbitrary number that is always the same for a variable and a scale."""
    return scale * random.Random(f"{variable}{scale}").uniform(1, 2)


def _set_limits() -> None:
    """Cap the memory, and let SIGPROF end the process, whatever its parent did with that signal."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    if hard_limit == resource.RLIM_INFINITY or hard_limit > _MAX_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, hard_limit))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])


def serve() -> None:
    """Answer requests, until the input ends."""
    logging.disable()
    comparer = Comparer()
    _set_limits()
    print("ready", flush=True)
    for line in sys.stdin:
        seconds, *formulas = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # sends SIGPROF after so much CPU time
        reply: FormulaFingerprint | bool
        try:
            if len(formulas) == 1:
                reply = comparer.fingerprint(formulas[0])
            else:
                reply = comparer.are_equal(formulas[0], formulas[1])
        except MemoryError:
            signal.raise_signal(signal.SIGPROF)  # it counts as running out of time
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    serve()
