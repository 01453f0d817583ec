"""Finds the numbers in a JSON schema that llguidance would enforce incorrectly.

It reads every number as a 64-bit float, and computes the remainders for `multipleOf` in 32-bit integers.
"""

import math
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

_MAX_SAFE_INTEGER = 2**53 - 1  # Up to here, an integer and both of its neighbours are floats.
_MAX_INT64 = 2**63 - 1
_MAX_DIVISOR = 2**32 // 10 - 1  # Appending a digit to a remainder must not overflow.

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_DATA_KEYWORDS = ("const", "enum", "default", "examples")


def find_inexact_keywords(root: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str, str]]:
    """Yield the subschema, the keyword and the reason for each. The caller may delete that keyword."""
    common_multiple = (
        1  # Any two subschemas may be intersected, which takes the least common multiple of their divisors.
    )
    for schema in _iterate_subschemas(root):
        for keyword in (*_BOUNDS, "const", "enum"):
            if keyword in schema and not _is_exact(schema, keyword):
                yield schema, keyword, "a number of magnitude 2^53 or more would be rounded"
        if _is_number(divisor := schema.get("multipleOf", 0)) and 0 < divisor < math.inf:
            digits = Decimal(repr(divisor))
            coefficient = int(digits.scaleb(max(-int(digits.normalize().as_tuple().exponent), 0)))
            if math.lcm(common_multiple, coefficient) > _MAX_DIVISOR:
                yield schema, "multipleOf", f"the schema's divisors need a common multiple of at most {_MAX_DIVISOR}"
            else:
                common_multiple = math.lcm(common_multiple, coefficient)


def _is_exact(schema: dict[str, Any], keyword: str) -> bool:
    value = schema[keyword]
    if keyword not in _BOUNDS:
        return all(map(_is_exact_constant, _iterate_numbers(value)))
    if not _is_number(value) or abs(value) <= _MAX_SAFE_INTEGER:
        return True
    if schema.get("type") not in ("integer", ["integer"], ["integer", "null"], ["null", "integer"]):
        return _is_exact_constant(value) and _round_trips_as_text(value)
    # llguidance clamps an upper bound to 64 bits, so the output satisfies the usual bounds of int64 and uint64.
    if (keyword == "maximum" and value >= _MAX_INT64) or (keyword == "exclusiveMaximum" and value > _MAX_INT64):
        return True
    return keyword in ("minimum", "maximum") and _is_exact_constant(value)


def _is_exact_constant(number: float) -> bool:
    return abs(number) <= _MAX_SAFE_INTEGER or (abs(number) < _MAX_INT64 and float(number) == number)


def _round_trips_as_text(number: float) -> bool:
    return Decimal(repr(float(number))) == Decimal(number)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _iterate_numbers(value: Any) -> Iterator[float]:
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
        elif _is_number(value):
            yield value


def _iterate_subschemas(root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Objects under unknown keywords are included, since a `$ref` can point to them."""
    pending: list[Any] = [root]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            yield value
            for keyword, child in value.items():
                if keyword in _SCHEMA_MAPS and isinstance(child, dict):
                    pending += child.values()
                elif keyword not in _DATA_KEYWORDS:
                    pending.append(child)
