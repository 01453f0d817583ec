"""An upper estimate of how many consecutive bytes a grammar can force.

Before each mask, llguidance appends every byte that has no alternative, and then tokenizes them. None of its limits
counts these bytes, so `x: /b{1000}/ x` stalls the step loop at whichever token reaches `x`. Its `no_forcing` option
accepts the same texts without that work, at the cost of jump-forward tokens.
"""

import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

MAX_FORCED_BYTES = 2**17  # about 40 ms for each mask
_MAX_LARK_TOKENS = 2**17  # This bounds the time that the estimate takes.

_LARK_TOKEN = re.compile(
    r"""(?P<ignored>[ \t\r]+ | (?:\#|//)[^\n]*)
    | (?P<literal>"(?:\\.|[^"\\])*+"?i? | <[^<>\s]*>)
    | (?P<regex>/(?:\\.|[^/\\])*+/?[imslux]*)
    | (?P<json>%(?:json|regex|llguidance)\s*)
    | (?P<nested>%lark\s*\{)
    | \{\s*+(?P<repeat>\d*+)[\s\d,]*+\}
    | [\w-]+ | .""",
    re.VERBOSE | re.DOTALL,
)
_REGEX_REPEAT = re.compile(r"([\w\].]?)\{\s*+(\d+)")
_ANNOTATIONS = ("$defs", "definitions", "title", "description", "default", "examples", "$comment")
_SCHEMA_MAPS = ("properties", "patternProperties")
_ALTERNATIVES = ("anyOf", "oneOf", "enum")
_ARRAY_LENGTH_KEYWORD = re.compile(r'"(min|max|prefix|additional)Items"|"items": \[')

# An operator or a name, the length of an item, or a minimum repeat count in a tuple.
_Token = str | float | tuple[float]


def is_forcing_bounded(grammar: str) -> bool:
    """False also for recursion, except through JSON arrays of any length, and for Lark syntax that is not covered."""
    try:
        return _measure_lark(_tokenize_lark(grammar)) <= MAX_FORCED_BYTES
    except (RecursionError, LookupError, ValueError, TypeError, AttributeError, OverflowError):
        return False


def scan_lark(grammar: str) -> Iterator[tuple[re.Match[str], Any]]:
    """Yield each token, with its JSON value if it is a directive that has one. Invalid JSON is a ValueError."""
    position, decoder = 0, json.JSONDecoder()
    while match := _LARK_TOKEN.match(grammar, position):
        value, position = decoder.raw_decode(grammar, match.end()) if match["json"] else (None, match.end())
        yield match, value


def _tokenize_lark(grammar: str) -> Iterator[_Token]:
    for index, (match, schema) in enumerate(scan_lark(grammar)):
        if index == _MAX_LARK_TOKENS:
            raise ValueError(f"the grammar has more than {_MAX_LARK_TOKENS} tokens")
        match match.lastgroup:
            case "literal":
                yield float(len(match[0].encode()))
            case "regex":
                yield _measure_regex(match[0])
            case "json":
                if not match[0].startswith("%llguidance"):
                    yield _measure_schema(schema)
            case "nested":
                yield "%lark"
            case "repeat":
                yield (float(match["repeat"] or 0),)
            case None:
                yield match[0]


def _measure_lark(tokens: Iterator[_Token]) -> float:
    """Consume one grammar, up to its closing brace if it is nested, and measure its `start` rule."""
    rules: dict[_Token, list[_Token]] = {}
    body: list[_Token] = []
    line_start = 0  # an index into `body`
    for token in tokens:
        if token == "}":
            break
        if token == "\n":
            line_start = len(body)
        elif token == ":":
            name = next((item for item in body[line_start:] if item not in ("?", "!")), "")
            del body[line_start:]
            body, line_start = rules.setdefault(name, []), 0
        else:
            body.append(_measure_lark(tokens) if token == "%lark" else token)
    measure_rule = _memoize(lambda name: _measure_expression(iter(rules[name]), measure_rule))
    return measure_rule("start")


def _measure_expression(tokens: Iterator[_Token], measure_rule: Callable[[str], float]) -> float:
    """Consume tokens up to the closing bracket, and measure the longest alternative."""
    alternatives: list[list[float]] = [[]]
    for token in tokens:
        items = alternatives[-1]
        if isinstance(token, float):
            items.append(token)
        elif isinstance(token, tuple):
            items[-1] *= max(token[0], 1)
        elif token in ("(", "["):
            items.append(_measure_expression(tokens, measure_rule))
        elif token in (")", "]"):
            break
        elif token == "|":
            alternatives.append([])
        elif token not in ("*", "+", "?", "."):
            items.append(measure_rule(token))
    return max(map(sum, alternatives))


def _measure_regex(pattern: str) -> float:
    """A repeat of one character adds to the length. Any other may enclose the whole pattern, so it multiplies."""
    length, factor = float(len(pattern.encode())), 1.0
    for character, count in _REGEX_REPEAT.findall(pattern):
        if character:
            length += float(count)
        else:
            factor *= max(float(count), 1)
    return length * factor


def _measure_schema(root: Any) -> float:
    def resolve_reference(reference: str) -> Any:
        base, *path = unquote(reference).split("/")
        value = {"#": root}[base]
        for key in path:
            value = value[int(key) if isinstance(value, list) else key.replace("~1", "/").replace("~0", "~")]
        return value

    def measure_keyword(keyword: str, value: Any) -> float:
        if keyword == "$id" and value is not root.get("$id"):
            return math.inf  # It changes what the references below it resolve to.
        if keyword == "$ref":
            return measure_reference(value)
        if keyword == "items" and not has_array_lengths:
            item_schemas.append(value)
            return 0
        if keyword == "pattern" and isinstance(value, str):
            return _measure_regex(value)
        if keyword == "minLength":
            return float(value)
        if keyword in _SCHEMA_MAPS and isinstance(value, dict):
            return sum(len(name) + measure_value(schema) for name, schema in value.items())
        if keyword in _ALTERNATIVES and isinstance(value, list):
            return max(map(_measure_literal if keyword == "enum" else measure_value, value), default=0)
        if keyword == "const":
            return _measure_literal(value)
        return 0 if keyword in _ANNOTATIONS or keyword == "x-guidance" else measure_value(value)

    def measure_value(value: Any) -> float:
        if isinstance(value, list):
            return sum(map(measure_value, value))
        if not isinstance(value, dict):
            return _measure_literal(value)
        length = separator_length + sum(measure_keyword(*item) for item in value.items())
        # A required name without a schema of its own repeats the schema of additionalProperties.
        undeclared_names = set(value.get("required", ())).difference(value.get("properties", ()))
        return length * max(float(value.get("minItems", 1)), len(undeclared_names), 1)

    options = root.get("x-guidance", {})
    separator_length = sum(_measure_regex(option) for option in options.values() if isinstance(option, str))
    measure_reference = _memoize(lambda reference: measure_value(resolve_reference(reference)))
    # An array of any length may end before or after each item, so no forced run enters or leaves an item.
    has_array_lengths = _ARRAY_LENGTH_KEYWORD.search(json.dumps(root)) is not None
    item_schemas: list[Any] = []
    length = float(measure_value(root))
    while item_schemas:
        length += measure_value(item_schemas.pop())
    return length


def _measure_literal(value: Any) -> float:
    return len(json.dumps(value))


def _memoize(measure: Callable[[str], float]) -> Callable[[str], float]:
    """A name that is reached while it is being measured is recursive, and has infinite length."""
    lengths: dict[str, float] = {}

    def measure_once(name: str) -> float:
        if name not in lengths:
            lengths[name] = math.inf
            lengths[name] = measure(name)
        return lengths[name]

    return measure_once
