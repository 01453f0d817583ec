"""Checking what a user gave, whether as flags, YAML keys or keywords."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from forerun.config.layout import check_layout
from forerun.config.settings import KEYS, OPTIONS, Option, flag
from forerun.config.sglang_flags import FOREIGN, Foreign
from forerun.errors import LaunchError

KNOWN: dict[str, Option | Foreign] = {**OPTIONS, **FOREIGN}
_SPELLINGS = {spelling: name for name, known in KNOWN.items() for spelling in (name, *known.aliases)}


def suggest(word: str, candidates: Iterable[str]) -> str:
    """The end of a message about an unknown word."""
    close = get_close_matches(word[:100], list(candidates), n=1)
    return f"; did you mean {close[0]}?" if close else ""


def field_name(key: object, *, redact: bool = False) -> str:
    """With `redact`, an error does not quote `key`."""
    spelling = str(key).strip().lstrip("-").replace("-", "_").lower()
    if spelling not in _SPELLINGS:
        quoted_key = "" if redact else f" {key!r:.80}"
        raise LaunchError(f"unknown setting{quoted_key}{suggest(spelling, _SPELLINGS)}")
    return _SPELLINGS[spelling]


def convert(name: str, value: object, *, redact: bool = False) -> Any:
    """With `redact`, an error does not quote `value`."""
    known = KNOWN[name]
    try:
        converted = known.kind(value, redact=redact)
    except ValueError as error:
        raise LaunchError(f"{name} ({flag(name)}) {error}") from None
    if isinstance(known, Foreign) and known.neutral is not None and converted not in known.neutral:
        other = f" other than {known.neutral[0]}" if known.neutral and converted is not True else ""
        raise LaunchError(f"{name} ({flag(name)}){other} is not supported: {known.why}")
    return converted


def convert_all(pairs: Iterable[tuple[object, object]]) -> dict[str, Any]:
    """Values by field name. None stays, so that a flag such as `--dtype auto` can undo a file's value."""
    result: dict[str, Any] = {}
    for key, value in pairs:
        name = field_name(key)
        if value is not None:
            converted = convert(name, value)
            if result.setdefault(name, converted) != converted:
                values = "" if name in KEYS else f", as {result[name]!r} and as {converted!r}"
                raise LaunchError(f"{name} is given twice{values}")
    return result


def check_given(given: Mapping[str, Any]) -> dict[str, Any]:
    """The given values, converted, as JSON-able data that passes this check unchanged. None means not given.

    Keys are left out, so that nothing which reads the result can show one.
    """
    converted = convert_all(given.items())
    checked = {name: value for name, value in converted.items() if value is not None and name not in KEYS}
    if "model_path" not in checked:
        raise LaunchError("model_path (--model-path) is required: a checkpoint folder or hub name")
    check_layout(checked)
    return checked


def refuse_replicas(given: Mapping[str, Any], who: str) -> None:
    if (convert_all(given.items()).get("dp_size") or 1) > 1:
        raise LaunchError(f"dp_size (--dp-size) starts servers behind a router, so it is for forerun serve, not {who}")
