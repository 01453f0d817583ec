"""Kinds of values. Each converts what was typed, or its own result, and raises ValueError saying what it wants."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from os import PathLike
from typing import Any


@dataclass(frozen=True)
class Kind:
    wanted: str  # completes "must be ..."
    metavar: str
    read: Callable[[object], Any]  # None means that the value asks for the default
    secret: bool = False

    def __call__(self, value: object, *, redact: bool = False) -> Any:
        try:
            return self.read(value)
        except (ValueError, TypeError, KeyError, ArithmeticError):
            quoted_value = "" if redact or self.secret else f", not {value!r:.80}"
            raise ValueError(f"must be {self.wanted}{quoted_value}") from None


def _text(value: object) -> str:
    if not isinstance(value, str | PathLike) or not str(value).strip():
        raise ValueError
    return str(value).strip()


def _key(value: object) -> str:
    if not re.fullmatch("[!-~]+", key := _text(value)):
        raise ValueError
    return key


def _switch(value: object) -> bool:
    words = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
    return words[str(value).strip().lower()]


def _json_object(value: object) -> dict[str, Any]:
    parsed = json.loads(value if isinstance(value, str) else json.dumps(value))
    if not isinstance(parsed, dict):
        raise ValueError
    return parsed


def _parse_host_names(value: object) -> tuple[str, ...]:
    names = [_text(name).lower() for name in (value if isinstance(value, list | tuple) else _text(value).split(","))]
    if not all(re.fullmatch(r"\*|[a-z0-9_.-]+", name) for name in names):
        raise ValueError
    return tuple(names)


HOST_NAMES = Kind("host names without a scheme or port, separated by commas, or *", "NAMES", _parse_host_names)
TEXT = Kind("text", "TEXT", _text)
PATH = Kind("a path", "PATH", _text)
KEY = Kind("ASCII text without spaces", "KEY", _key, secret=True)
SWITCH = Kind("true or false", "", _switch)
NAME = Kind("a name", "NAME", lambda value: _text(value).upper())
JSON_OBJECT = Kind("a JSON object", "JSON", _json_object)

_SUFFIXES = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}
_SIZE = re.compile(r"([-+]?\d[\d_]{0,30}(?:\.\d{1,30})?(?:[eE]\+?\d{1,2})?) ?(k|[KMG]i|M|G|)")


def integer(low: int, high: int | None = None, *, also: int | None = None) -> Kind:
    """A whole number, which may end in a size suffix: 32k is 32000 and 32Ki is 32768."""

    def read(value: object) -> int:
        match = _SIZE.fullmatch(str(value).strip())
        if match is None:
            raise ValueError
        exact = Decimal(match[1]) * _SUFFIXES[match[2]]
        if exact != int(exact) or (exact != also and not low <= exact <= (high or 2**63 - 1)):
            raise ValueError
        return int(exact)

    wanted = f"a whole number from {low} to {high}" if high else f"a whole number of at least {low}"
    return Kind(wanted if also is None else f"{wanted}, or {also}", "N", read)


def number(above: float = -math.inf, at_most: float = math.inf) -> Kind:
    def read(value: object) -> float:
        if isinstance(value, bool) or not isinstance(value, str | Real):
            raise ValueError
        result = float(value)
        if not (math.isfinite(result) and above < result <= at_most):
            raise ValueError
        return result

    bounds = [f" {word} {bound:g}" for word, bound in (("above", above), ("at most", at_most)) if math.isfinite(bound)]
    return Kind("a number" + " and".join(bounds), "X", read)


def choice(*names: str, synonyms: Mapping[str, str | None] | None = None) -> Kind:
    """One of some lower-case names, in any case."""
    meanings = {name: name for name in names} | dict(synonyms or {})
    return Kind(f"one of {', '.join(names)}", "|".join(names), lambda value: meanings[str(value).strip().lower()])
