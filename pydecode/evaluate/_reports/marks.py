"""A sample's answer, and its mark."""

import json
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from pydecode._inputs.scalars import plain
from pydecode.evaluate._reports.lone_number import exact_number
from pydecode.evaluate._reports.quantities import Quantity

Answer = Quantity | str  # a number, or a text, which under extract="math" is LaTeX


class Segment(NamedTuple):
    """What a metric compares: a reply, which is empty if a sample has none, and its references."""

    hypothesis: str
    references: tuple[str, ...]


class Mark(NamedTuple):
    """Whether a sample is right, and the answer that it votes for, if it has one.

    A sample that matches a right answer has that one as its own, however it spelt it.
    """

    answer: Answer | None = None
    is_right: bool = False
    is_timed_out: bool = False  # it was too slow to compare
    score: float | None = None  # a judge's verdict, if it was asked
    segment: Segment | None = None  # only under a metric


def as_answer(value: object) -> Answer | None:
    """Return a number as one and all else as text, or None if it is empty or not finite."""
    value = plain(value)
    if value is None:
        return None
    if isinstance(value, int | Fraction) and not isinstance(value, bool):
        return Quantity(Fraction(value))
    if isinstance(value, float | Decimal):
        return exact_number(str(value))
    if isinstance(value, dict | list):
        return json.dumps(value, sort_keys=True, default=str)
    return str(value).strip() or None
