"""Parsing a JSON request body in bounded time and memory."""

import json
from array import array
from itertools import accumulate
from typing import Any

from forerun.errors import RequestError

MAX_VALUES = 2**22  # more than the largest body holds as token ids of four digits
MAX_COMPOSITE_VALUES = 2**19  # strings, keys, arrays and objects, which cost several times as much as numbers
MAX_DEPTH = 256
MAX_UNINTERRUPTED_BYTES = 64 * 2**10

_NON_STRUCTURAL = bytes(byte for byte in range(256) if byte not in b'"[]{},')
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def parse_json(body: bytes) -> Any:
    """Raises `RequestError` if `body` exceeds a limit, and another `ValueError` if it is not JSON in UTF-8."""
    _check_limits(body)
    text = body.decode("utf-8-sig", "surrogatepass")
    if len(body) <= MAX_UNINTERRUPTED_BYTES:
        return json.loads(text)
    # The C parser never releases the GIL, but the interpreter can do so whenever it calls a Python function.
    return json.loads(
        text,
        parse_int=lambda digits: int(digits),
        parse_float=lambda digits: float(digits),
        object_hook=lambda fields: fields,
    )


def _check_limits(body: bytes) -> None:
    """Count the structural characters outside strings, without creating an object for each value."""
    if len(body) < min(MAX_VALUES, MAX_COMPOSITE_VALUES) and body.count(b"[") + body.count(b"{") <= MAX_DEPTH:
        return
    structure = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NON_STRUCTURAL)
    composite_name = "strings, arrays and objects"
    string_count = structure.count(b'"') // 2
    _check_count(composite_name, string_count, MAX_COMPOSITE_VALUES)
    structure = b"".join(structure.split(b'"')[::2])
    container_count = structure.count(b"[") + structure.count(b"{")
    _check_count(composite_name, string_count + container_count, MAX_COMPOSITE_VALUES)
    _check_count("values", structure.count(b",") + 1, MAX_VALUES)
    if container_count > MAX_DEPTH:
        # In malformed JSON, the parser stops before any surplus closing brackets.
        changes = structure.translate(_DEPTH_CHANGES, b",")[: 2 * container_count]
        _check_count("levels of nesting", max(accumulate(array("b", changes))), MAX_DEPTH)


def _check_count(name: str, count: int, limit: int) -> None:
    if count > limit:
        raise RequestError(f"The body was not parsed: its JSON has more than the limit of {limit} {name}")
