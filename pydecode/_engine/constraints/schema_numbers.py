"""A schema's numbers, which llguidance holds in float64 and may misread in the last bit."""

import itertools
import math
from collections.abc import Callable
from decimal import Decimal
from typing import TypeGuard

from pydecode._engine.constraints.schema_references import Schema, merges_subschemas
from pydecode._inputs.limits import MAX_MULTIPLE

# The direction from each bound to the values that it allows.
_INWARD = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_FLOAT64_INTEGERS = 2**53  # under this, float64 holds every integer
_INT64_MAX = 2**63 - 1
_SAFE_DIGITS = 15  # so many digits survive float64
_STEP_DIGITS_LIMIT = 4 * 10**8  # llguidance takes ten times a remainder in 32 bits
_NEIGHBOURS = (1, -1, 2, -2, 3, -3, 4, -4)  # what is tried in a number's place, in ulps from it

# Gives the number that llguidance takes a number of a schema for.
AsRead = Callable[[float], Decimal]


def make_numbers_exact(subschemas: list[Schema], as_read: AsRead) -> None:
    """Edit the numbers so that llguidance allows no value that they forbid, or refuse them."""
    has_merges = any(map(merges_subschemas, subschemas))
    for schema in subschemas:
        _update_draft_4_bounds(schema)
    if has_merges:  # then the two ends of a range may be in any two subschemas
        _move_whole_bounds_inward(subschemas)
    else:
        for schema in subschemas:
            _move_whole_bounds_inward([schema])
    for schema in subschemas:
        for keyword in ("const", "enum"):
            if keyword in schema:
                schema[keyword] = _exact_constants(schema[keyword], as_read)
        _make_bounds_exact(schema, as_read)
    _check_multiples(subschemas, has_merges=has_merges)


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _decimal(number: float) -> Decimal:
    """Return a number as it was written in its JSON."""
    return Decimal(repr(number))


def _numbers_under(subschemas: list[Schema], keyword: str) -> list[float]:
    values = [schema.get(keyword) for schema in subschemas]
    return [value for value in values if _is_number(value)]


def _update_draft_4_bounds(schema: Schema) -> None:
    """Turn ``{"minimum": 0, "exclusiveMinimum": true}`` into ``{"exclusiveMinimum": 0}``."""
    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if schema.get(exclusive) is True and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)


def _move_whole_bounds_inward(subschemas: list[Schema]) -> None:
    """Move the whole end of a range like (0, 0.5) in by its last safe digit.

    Where both ends have the same whole part, llguidance would let that number through.
    """
    for keyword, opposites in (
        ("exclusiveMinimum", ("maximum", "exclusiveMaximum")),
        ("exclusiveMaximum", ("minimum", "exclusiveMinimum")),
    ):
        inward = _INWARD[keyword]
        whole_parts = set()  # of the other ends that have a fraction
        for opposite in opposites:
            ends = _numbers_under(subschemas, opposite)
            whole_parts |= {int(end) for end in ends if end % 1 != 0}
        for schema in subschemas:
            bound = schema.get(keyword)
            if not _is_number(bound):
                continue
            is_the_end_nearer_to_zero = bound * inward >= 0
            if bound in whole_parts and is_the_end_nearer_to_zero:
                whole_digits = len(str(abs(int(bound))))
                last_safe_digit = 10.0 ** (whole_digits - _SAFE_DIGITS)
                schema[keyword] = float(_decimal(bound) + inward * _decimal(last_safe_digit))


def _make_bounds_exact(schema: Schema, as_read: AsRead) -> None:
    for keyword in _INWARD:
        bound = schema.get(keyword)
        if keyword == "maximum" and bound == _INT64_MAX and schema.get("type") == "integer":
            continue  # llguidance cuts integers off there, so that this one bound comes out right
        if _is_number(bound):
            schema[keyword] = _exact_number(keyword, bound, as_read)


def _exact_constants(value: object, as_read: AsRead) -> object:
    if isinstance(value, list):
        return [_exact_constants(item, as_read) for item in value]
    if isinstance(value, dict):
        return {key: _exact_constants(item, as_read) for key, item in value.items()}
    if _is_number(value):
        return _exact_number("constant", value, as_read)
    return value


def _exact_number(keyword: str, number: float, as_read: AsRead) -> float:
    """Return what llguidance reads as this number, or for a bound as the nearest within it."""
    if abs(number) >= _FLOAT64_INTEGERS:
        _check_large_number(keyword, number, as_read)
        return number
    wanted = _decimal(number)
    if isinstance(number, int) or as_read(number) == wanted:
        return number

    inward = _INWARD.get(keyword, 0)
    distances = {}
    for ulps in _NEIGHBOURS:
        neighbour = number + ulps * math.ulp(number)
        error = as_read(neighbour) - wanted
        if error == 0 or error * inward > 0:
            distances[neighbour] = abs(error)
    if not distances:
        raise ValueError(
            f"llguidance cannot read the {keyword} {number!r} exactly. Round it to "
            f"{_SAFE_DIGITS} digits, or make it a string."
        )
    return min(distances, key=distances.__getitem__)


def _check_large_number(keyword: str, number: float, as_read: AsRead) -> None:
    """Refuse a number of 2**53 or more, unless it happens to be followed exactly."""
    wanted = _decimal(number)
    fits_float64_and_int64 = abs(number) < _INT64_MAX and float(number) == number
    digits = len(wanted.normalize().as_tuple().digits)
    may_have_lost_digits = isinstance(number, float) and digits > _SAFE_DIGITS  # as JSON was read
    if (
        fits_float64_and_int64
        and not may_have_lost_digits
        and not keyword.startswith("exclusive")  # the next integer is no float64
        and as_read(number) == wanted
    ):
        return
    fix = "Leave it out" if keyword in _INWARD else "Make it a string"
    raise ValueError(
        f"the {keyword} {wanted:g} is too large to be followed exactly: the limit is 2**53. "
        f'{fix}, or give the digits as {{"type": "string", "pattern": ...}}.'
    )


def _check_multiples(subschemas: list[Schema], *, has_merges: bool) -> None:
    """Refuse a multipleOf that overflows llguidance's arithmetic, alone or merged with another."""
    steps = {abs(_decimal(step)) for step in _numbers_under(subschemas, "multipleOf")}
    for step in steps:
        digits = int(step.scaleb(_decimal_places(step)))  # 25 for 0.025
        without_last_zeros = int(str(digits).rstrip("0") or "0")
        if digits >= _STEP_DIGITS_LIMIT or without_last_zeros > MAX_MULTIPLE:
            raise ValueError(
                f"the multipleOf {step:g} is too large to be followed exactly: its digits can make "
                f"at most {MAX_MULTIPLE}, or with the zeros at their end less than "
                f"{_STEP_DIGITS_LIMIT}. Let the value count in a larger unit."
            )
    if not has_merges:
        return
    for first, second in itertools.combinations(sorted(steps), 2):
        places = max(_decimal_places(first), _decimal_places(second))
        if (first * second).scaleb(2 * places) >= _STEP_DIGITS_LIMIT:
            raise ValueError(
                f"multipleOf {first:g} and {second:g} cannot be merged exactly. Give one "
                "multipleOf, or use no allOf and no keyword beside $ref, anyOf or oneOf."
            )


def _decimal_places(number: Decimal) -> int:
    exponent = int(number.normalize().as_tuple().exponent)
    return max(-exponent, 0)
