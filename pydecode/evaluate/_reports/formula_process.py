"""The program that compares formulas, with math-verify. It imports nothing of pydecode.

A request is a line of JSON: a limit in seconds, and one formula to parse or a right answer and
another to compare. The reply is true or false, or a parsed formula's fingerprint. The system
ends this process when a request has taken too long, which no timer in Python can do while C
computes a power or a factorial.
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
from importlib import import_module
from typing import Any

_MOST_BYTES = 2**31


class Comparer:
    """math-verify, less the matches that it allows between different answers."""

    def __init__(self) -> None:
        self._library, self._sympy = import_module("math_verify"), import_module("sympy")
        self._grader = import_module("math_verify.grader")
        # Its own removal of units would read 2t and 2ab as 2.
        usual = self._library.LatexExtractionConfig().normalization_config
        self._config = self._library.LatexExtractionConfig(
            boxed_match_priority=0, normalization_config=dataclasses.replace(usual, units=False)
        )
        self.parse = functools.lru_cache(2**14)(self._parse)

    def _parse(self, latex: str) -> Any:
        # Only the LaTeX parser gets the text. The one for plain expressions would call eval.
        found = self._library.parse(
            f"\\boxed{{{latex}}}",
            [self._config],
            fallback_mode="no_fallback",
            extraction_mode="first_match",
            parsing_timeout=None,
        )
        if not found:
            return None
        formula = found[0]
        if isinstance(formula, self._sympy.Expr):
            imaginary = {one: self._sympy.I for one in formula.free_symbols if str(one) == "i"}
            with self._sympy.evaluate(False):
                formula = formula.xreplace(imaginary)
        return formula

    def fingerprint(self, latex: str) -> dict[str, Any] | bool:
        """Return the numbers that all equal formulas share, or False if this cannot be parsed.

        `values` are those of its items at one fixed point. An equation has the variable that it is
        solved for as its `subject`, and a `ratio` that stays the same however it is arranged.
        """
        formula = self.parse(latex)
        if formula is None:
            return False
        try:
            if isinstance(formula, self._sympy.Eq):
                return self._equation_fingerprint(formula)
            if isinstance(formula, self._sympy.Symbol):  # which may be a word
                return {}
            return {"values": [self._polar(self._value(item)) for item in self._items(formula)]}
        except MemoryError:
            raise
        except Exception:  # SymPy raises many kinds
            return {}

    def _equation_fingerprint(self, equation: Any) -> dict[str, Any]:
        left, right = equation.lhs, equation.rhs
        fingerprint: dict[str, Any] = {}
        if left.is_Symbol and not right.has(left):
            fingerprint = {"subject": str(left), "values": [self._polar(self._value(right))]}
        difference = left - right
        if difference.free_symbols and difference.is_rational_function():
            polynomial, _ = difference.as_numer_denom()
            ratio = self._value(polynomial, 3) / self._value(polynomial, -5)
            fingerprint["ratio"] = [self._polar(ratio)]
        return fingerprint

    def _items(self, formula: Any) -> list[Any]:
        """Return the entries of a point, a list or a matrix, or the finite ends of a range."""
        sympy = self._sympy
        if isinstance(formula, sympy.Interval):
            parts = [formula.start, formula.end]
        elif isinstance(formula, sympy.Tuple | sympy.FiniteSet | sympy.MatrixBase):
            parts = list(formula)
        elif isinstance(formula, sympy.And) and not formula.has(sympy.Eq):
            parts = list(formula.args)
        elif isinstance(formula, sympy.Rel) and formula.lhs.is_Symbol and formula.rhs.is_number:
            parts = [formula.rhs]
        elif isinstance(formula, sympy.Rel) and formula.rhs.is_Symbol and formula.lhs.is_number:
            parts = [formula.lhs]
        elif isinstance(formula, sympy.Expr):
            return [] if formula in (sympy.oo, -sympy.oo) else [formula]
        else:
            raise TypeError(f"{type(formula).__name__} has no items.")
        return [item for part in parts for item in self._items(part)]

    def _value(self, expression: Any, scale: int = 1) -> Any:
        point = {
            symbol: self._sympy.I if str(symbol) == "i" else _coordinate(str(symbol), scale)
            for symbol in expression.free_symbols
        }
        return expression.evalf(20, subs=point, strict=True)

    def _polar(self, value: Any) -> tuple[float, float, float]:
        """Return the logarithm of a number's size, and its direction. No float holds 2**-2024."""
        if value.is_zero:
            return 0.0, 0.0, 0.0
        size = abs(value.evalf(20))
        logarithm, direction = float(self._sympy.log(size)), complex(value / size)
        if not math.isfinite(logarithm):
            raise OverflowError
        return logarithm, direction.real, direction.imag

    def are_equal(self, expected_latex: str, given_latex: str) -> bool:
        """Say whether an answer is right, if the first is."""
        expected, given = self.parse(expected_latex), self.parse(given_latex)
        if expected is None or given is None or self._differ_in_kind(expected, given):
            return False
        try:
            return bool(
                self._library.verify(
                    expected,
                    given,
                    allow_set_relation_comp=True,
                    timeout_seconds=None,
                    raise_on_error=True,
                )
            )
        except MemoryError:
            raise
        except Exception:
            return False

    def _differ_in_kind(self, expected: Any, given: Any) -> bool:
        """Tell the point (1, 2) from the roots 1, 2, and the plane x + 2y = 0 from the number 0."""
        sympy = self._sympy
        for one, other in (expected, given), (given, expected):
            is_list = isinstance(one, sympy.FiniteSet) and not one.has(sympy.Eq)
            if is_list and isinstance(other, sympy.Tuple | sympy.Interval):
                return True
        if not isinstance(given, sympy.Eq) or self._grader.is_equation(expected):
            return False
        is_named_value = self._grader.is_assignment_relation(given)
        return bool(given.lhs.free_symbols) and not is_named_value


def _coordinate(variable: str, scale: int) -> float:
    return scale * random.Random(f"{variable}{scale}").uniform(1, 2)


def serve() -> None:
    """Answer requests, until the input ends."""
    logging.disable()
    comparer = Comparer()
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if hard == resource.RLIM_INFINITY or hard > _MOST_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, hard))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    print("ready", flush=True)
    for line in sys.stdin:
        seconds, *formulas = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            reply = (comparer.fingerprint if len(formulas) == 1 else comparer.are_equal)(*formulas)
        except MemoryError:
            signal.raise_signal(signal.SIGPROF)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    serve()
