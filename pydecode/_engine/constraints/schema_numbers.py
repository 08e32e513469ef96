"""A schema's numbers, which llguidance holds in float64 and may misread in the last bit."""

import itertools
import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from pydecode._engine.constraints.schema_references import Schema, intersects
from pydecode._inputs.limits import MAX_MULTIPLE

# The way from each bound to the values that it allows.
_INWARD = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_EXACT = 2**53
_INT64_MAX = 2**63 - 1
_SAFE_DIGITS = 15  # so many digits survive float64
_STEP_DIGITS_LIMIT = 4 * 10**8  # llguidance takes ten times a remainder in 32 bits

# Gives the number that llguidance writes for a `const`.
Reading = Callable[[float], Decimal]


def make_numbers_exact(subschemas: list[Schema], reading: Reading) -> None:
    """Edit the numbers so that llguidance allows no value that they forbid, or refuse them."""
    for schema in subschemas:
        _update_draft_4_bounds(schema)
    _close_whole_bounds(subschemas)
    for schema in subschemas:
        for keyword in schema.keys() & {"const", "enum"}:
            schema[keyword] = _exact_constants(schema[keyword], reading)
        for keyword in schema.keys() & _INWARD:
            # llguidance cuts integers off there, so that this one bound comes out right.
            is_int64 = schema.get("type") == "integer" and schema[keyword] == _INT64_MAX
            if _is_number(schema[keyword]) and not (is_int64 and keyword == "maximum"):
                schema[keyword] = _exact(keyword, schema[keyword], reading)
    _check_multiples(subschemas)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _decimal(number: float) -> Decimal:
    return Decimal(repr(number))


def _update_draft_4_bounds(schema: Schema) -> None:
    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if schema.get(exclusive) is True and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)


def _close_whole_bounds(subschemas: list[Schema]) -> None:
    """Move the whole end of a range like (0, 0.5) in by its last safe digit.

    Where both ends have the same whole part, llguidance would let that number through. The other
    end may be in any subschema that is merged with this one.
    """
    merges = any(map(intersects, subschemas))
    for group in [subschemas] if merges else ([schema] for schema in subschemas):
        for keyword, inward in (("exclusiveMinimum", 1), ("exclusiveMaximum", -1)):
            others = [other for other, way in _INWARD.items() if way != inward]
            ends: list[Any] = [schema.get(other) for schema in group for other in others]
            whole_parts = {int(end) for end in ends if _is_number(end) and end * inward % 1}
            for schema in group:
                bound: Any = schema.get(keyword)
                if _is_number(bound) and bound in whole_parts and bound * inward >= 0:
                    step = 10.0 ** (len(str(abs(int(bound)))) - _SAFE_DIGITS)
                    schema[keyword] = float(_decimal(bound) + inward * _decimal(step))


def _exact_constants(value: Any, reading: Reading) -> Any:
    if isinstance(value, list):
        return [_exact_constants(item, reading) for item in value]
    if isinstance(value, dict):
        return {key: _exact_constants(item, reading) for key, item in value.items()}
    return _exact("constant", value, reading) if _is_number(value) else value


def _exact(keyword: str, number: float, reading: Reading) -> float:
    """Return what llguidance reads as this number, or for a bound as the nearest within it."""
    wanted = _decimal(number)
    if abs(number) >= _EXACT:
        is_held = abs(number) < _INT64_MAX and float(number) == number
        if isinstance(number, float):  # it may have lost digits when its JSON was read
            is_held &= len(wanted.normalize().as_tuple().digits) <= _SAFE_DIGITS
        if is_held and not keyword.startswith("exclusive") and reading(number) == wanted:
            return number
        fix = "Leave it out" if keyword in _INWARD else "Make it a string"
        raise ValueError(
            f"the {keyword} {wanted:g} is too large to be followed exactly: the limit is 2**53. "
            f'{fix}, or give the digits as {{"type": "string", "pattern": ...}}.'
        )
    if isinstance(number, int) or reading(number) == wanted:
        return number
    neighbours = [number + steps * math.ulp(number) for steps in (1, -1, 2, -2, 3, -3, 4, -4)]
    errors = {neighbour: reading(neighbour) - wanted for neighbour in neighbours}
    inward = _INWARD.get(keyword, 0)
    fitting = [key for key, error in errors.items() if error == 0 or error * inward > 0]
    if not fitting:
        raise ValueError(
            f"llguidance cannot read the {keyword} {number!r} exactly. Round it to "
            f"{_SAFE_DIGITS} digits, or make it a string."
        )
    return min(fitting, key=lambda neighbour: abs(errors[neighbour]))


def _check_multiples(subschemas: list[Schema]) -> None:
    given: list[Any] = [schema.get("multipleOf") for schema in subschemas]
    steps = {abs(_decimal(step)) for step in given if _is_number(step)}
    for step in steps:
        digits = int(step.scaleb(_decimal_places(step)))
        if digits >= _STEP_DIGITS_LIMIT or int(str(digits).rstrip("0") or 0) > MAX_MULTIPLE:
            raise ValueError(
                f"the multipleOf {step:g} is too large to be followed exactly: its digits can make "
                f"at most {MAX_MULTIPLE}, or with the zeros at their end less than "
                f"{_STEP_DIGITS_LIMIT}. Let the value count in a larger unit."
            )
    merges = any(map(intersects, subschemas))
    for first, second in itertools.combinations(sorted(steps), 2) if merges else ():
        places = max(_decimal_places(first), _decimal_places(second))
        if (first * second).scaleb(2 * places) >= _STEP_DIGITS_LIMIT:
            raise ValueError(
                f"multipleOf {first:g} and {second:g} cannot be merged exactly. Give one "
                "multipleOf, or use no allOf and no keyword beside $ref, anyOf or oneOf."
            )


def _decimal_places(number: Decimal) -> int:
    return max(-int(number.normalize().as_tuple().exponent), 0)
