"""Checks on values that a user sent. Each returns the plain value, or raises a RequestError that names the field.

Concrete types precede abstract ones in `isinstance`, because checking for an abstract type is several times slower.
"""

import reprlib
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from forerun.errors import RequestError


def shown(value: Any) -> str:
    """A short and printable form of anything."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge integer"
    return reprlib.repr(value).encode("ascii", "backslashreplace").decode()


def integer(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)) or not low <= int(value) <= high:
        raise RequestError(f"{name} must be an integer from {low} to {high}, not {shown(value)}")
    return int(value)


def number(name: str, value: Any, low: float, high: float) -> float:
    real: bool = isinstance(value, (float, int, Real)) and not isinstance(value, bool)
    if not real or not low <= value <= high:  # NaN is in no range.
        raise RequestError(f"{name} must be a number from {low:g} to {high:g}, not {shown(value)}")
    return float(value)


def switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise RequestError(f"{name} must be true or false, not {shown(value)}")
    return value


def text(name: str, value: Any, longest: int) -> str:
    if not isinstance(value, str):
        raise RequestError(f"{name} must be a string, not {shown(value)}")
    if len(value) > longest:
        raise RequestError(f"{name} has {len(value)} characters, and the limit is {longest}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"{name} has half of a surrogate pair at character {error.start}") from None
    return value


def items(name: str, value: Any, most: int) -> list[Any]:
    if not isinstance(value, (list, tuple, set, frozenset)):
        raise RequestError(f"{name} must be a list, not {shown(value)}")
    if len(value) > most:
        raise RequestError(f"{name} has {len(value)} entries, and the limit is {most}")
    return list(value)


def fields(name: str, value: Any) -> dict[Any, Any]:
    """A mapping without its nulls, which select defaults."""
    if value is None:
        return {}
    if not isinstance(value, (dict, Mapping)):
        raise RequestError(f"{name} must be an object, not {shown(value)}")
    return {key: item for key, item in value.items() if item is not None}


def token_ids(name: str, values: list[Any], vocab_size: int) -> list[int]:
    return [
        value
        if type(value) is int and 0 <= value < vocab_size
        else integer(f"each of {name}", value, 0, vocab_size - 1)
        for value in values
    ]


def refuse_unsupported(given: Mapping[str, Any], features: Mapping[str, str]) -> None:
    """`features` maps a field to what it asks for. An empty value, or a batch of nulls, asks for nothing."""
    for name, feature in features.items():
        value = given.get(name)
        if any(item is not None for item in value) if isinstance(value, list) else value:
            raise RequestError(f"{name} cannot be honoured: Forerun does not support {feature}")
