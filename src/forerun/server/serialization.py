"""Incremental JSON encoding: no step holds the GIL for long, and no large response is in memory all at once."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from forerun.api.lazy import LazyList

CHUNK_BYTES = 64 * 2**10
# A pause of 0 would let other tasks run, but the event loop would retake the GIL before a waiting thread woke up.
CHUNK_PAUSE_SECONDS = 0.001

# Marks the position of a deferred value in encoded text. It is never sent, so no request can contain it.
_PLACEHOLDER = secrets.token_hex(16)
_encode_plain = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@dataclass(slots=True)
class RawJson:
    """A value that is already encoded, as `fragments` that are consumed once."""

    fragments: Iterable[str]


def iter_json(value: Any) -> Iterator[str]:
    """Yield `value` as ASCII JSON. Each `LazyList`, `RawJson` and callable in it is evaluated when it is reached."""
    if isinstance(value, RawJson):
        return iter(value.fragments)
    if isinstance(value, LazyList):
        return chain("[", _iter_contents(value), "]")
    return _iter_expanded(value() if callable(value) else value, slice(None))


class CumulativeJson:
    """A string or list that is sent in full after each extension. Each extension is encoded only once."""

    def __init__(self) -> None:
        self._chunks: list[str] = []

    def extend(self, addition: str | list[Any] | LazyList) -> RawJson:
        """Return the whole value, with `addition` appended. Consume the result before the next call."""
        return RawJson(self._iter_extended(addition))

    def _iter_extended(self, addition: str | list[Any] | LazyList) -> Iterator[str]:
        opening, closing = '""' if isinstance(addition, str) else "[]"
        separator = "," if self._chunks and opening == "[" else ""
        yield opening
        yield from self._chunks
        fragments = _iter_contents(addition) if isinstance(addition, LazyList) else [_encode_plain(addition)[1:-1]]
        for fragment in filter(None, fragments):
            fragment, separator = separator + fragment, ""
            if self._chunks and len(self._chunks[-1]) < CHUNK_BYTES:
                self._chunks[-1] += fragment
            else:
                self._chunks.append(fragment)
            yield fragment
        yield closing


async def iter_chunks(fragments: Iterable[str]) -> AsyncIterator[str]:
    """As `join_fragments`, letting other tasks and threads run after each full chunk."""
    for chunk in join_fragments(fragments):
        yield chunk
        await pause_after_chunk(chunk)


async def pause_after_chunk(chunk: str) -> None:
    if len(chunk) >= CHUNK_BYTES:
        await asyncio.sleep(CHUNK_PAUSE_SECONDS)


def join_fragments(fragments: Iterable[str]) -> Iterator[str]:
    """Join `fragments` into chunks of about `CHUNK_BYTES`."""
    pending: list[str] = []
    size = 0
    for fragment in fragments:
        pending.append(fragment)
        size += len(fragment)
        if size >= CHUNK_BYTES:
            yield "".join(pending)
            pending, size = [], 0
    if size:
        yield "".join(pending)


def _iter_contents(value: LazyList) -> Iterator[str]:
    """Yield the JSON of `value` without its enclosing brackets."""
    for index, batch in enumerate(value.iter_batches()):
        if index:
            yield ","
        yield from _iter_expanded(batch, slice(1, -1))


def _iter_expanded(value: Any, extent: slice) -> Iterator[str]:
    """Encode `value` in one call, and yield `extent` of the text with its deferred values filled in."""
    deferred = []

    def defer_value(item: Any) -> str:
        if not (isinstance(item, (RawJson, LazyList)) or callable(item)):
            raise TypeError(f"A value of type {type(item).__name__} cannot be encoded as JSON")
        deferred.append(item)
        return _PLACEHOLDER

    # The default of ASCII output matters: some clients split lines at characters such as U+2028.
    text = json.dumps(value, separators=(",", ":"), check_circular=False, default=defer_value)[extent]
    if not deferred:
        yield text
        return
    head, *tails = text.split(f'"{_PLACEHOLDER}"')
    yield head
    for item, tail in zip(deferred, tails, strict=True):
        yield from iter_json(item)
        yield tail
