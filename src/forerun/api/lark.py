"""Expressions in llguidance's Lark syntax. Each is complete in itself, so they can be written side by side."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from forerun.api import checks
from forerun.errors import RequestError
from forerun.grammar.forcing import scan_lark
from forerun.grammar.schema_numbers import find_inexact_keywords

MAX_GRAMMAR_LENGTH = 2**20
ANY_TEXT = "/(?s:.*)/"

# Fixed whitespace, so that the tokens between values are forced. These separators are the commonest in training text.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def check_length(length: int) -> None:
    """Call this while a grammar is built from parts, whose total can be far longer than the request."""
    if length > MAX_GRAMMAR_LENGTH:
        raise RequestError(f"The request's grammar is longer than the limit of {MAX_GRAMMAR_LENGTH:,} characters")


def either(options: Iterable[str]) -> str:
    parts, length = [], 0
    for option in options:
        parts.append(option)
        check_length(length := length + len(option))
    return f"({' | '.join(parts)})"


def nested(grammar: str) -> str:
    """A whole Lark grammar, whose names stay its own."""
    return f"%lark {{\n{grammar}\n}}"


def json_value(schema: Mapping[str, Any], lenient: bool = False) -> str:
    """`lenient` ignores keywords that cannot be enforced, which are otherwise an error."""
    own = schema.get("x-guidance")
    options = _SPACING | {"lenient": lenient} | (own if isinstance(own, dict) else {})
    copy = json.loads(json.dumps({**schema, "x-guidance": options}))
    _remove_inexact_keywords(copy, bool(options["lenient"]))
    return f"%json {json.dumps(copy)}"


def check_embedded_schemas(grammar: str) -> None:
    """Raise RequestError for a number in a `%json` schema of the Lark `grammar` that would be rounded."""
    if "%json" not in grammar:
        return
    try:
        schemas = [value for token, value in scan_lark(grammar) if token[0].startswith("%json")]
    except (ValueError, RecursionError) as error:
        raise RequestError(f"A directive in the Lark grammar has invalid JSON: {error}") from None
    for schema in schemas:
        _remove_inexact_keywords(schema, lenient=False)


def _remove_inexact_keywords(schema: dict[str, Any], lenient: bool) -> None:
    for subschema, keyword, reason in find_inexact_keywords(schema):
        value = subschema.pop(keyword)
        if not lenient:
            raise RequestError(f"The schema's {keyword} of {checks.shown(value)} cannot be enforced: {reason}")


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """It captures the longest that matches."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})")


class Speller:
    """Writes text that may hold markers such as </think>. To llguidance, such a token and its letters differ."""

    def __init__(self, markers: Mapping[str, int]) -> None:
        self._markers = markers
        self._pattern = _any_of(markers)
        self._escaped = _any_of({text.replace("\\", "") for name in markers for text in (name, json.dumps(name)[1:-1])})

    def is_spelt_in(self, grammar: str) -> bool:
        """Whether a marker's letters occur, escaped or not. What `literal` writes names the token instead."""
        return self._escaped.search(grammar.replace("\\", "")) is not None

    def is_marker(self, text: str) -> bool:
        return text in self._markers

    def literal(self, text: str) -> str:
        return " ".join(map(self._part, self._parts(text)))

    def through(self, text: str) -> str:
        """Anything, and then `text` at its first occurrence."""
        first, *rest = self._parts(text)
        if first in self._markers:
            head = f"{ANY_TEXT} {self._part(first)}"
        else:
            head = nested(f"start: text\ntext[lazy]: {ANY_TEXT} {self._part(first)}")
        return " ".join([head, *map(self._part, rest)])

    def _parts(self, text: str) -> list[str]:
        return [part for part in self._pattern.split(text) if part]

    def _part(self, part: str) -> str:
        if part in self._markers:
            return f"<[{self._markers[part]}]>"
        return json.dumps(part, ensure_ascii=False)
