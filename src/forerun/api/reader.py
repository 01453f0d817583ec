"""Reading text that arrives in pieces. A method that needs more yields, so no parser can see where the cuts fell."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]

_JSON_SYNTAX = re.compile(r'["\\{}\[\]]')
_NON_SPACE = re.compile(r"\S")


class Reader:
    def __init__(self) -> None:
        self.ended = False
        self.recording: list[str] | None = None  # what has been consumed, while a parser may want it back
        self._text = ""
        self._offset = 0  # of the first unconsumed character. Slicing off each consumed part would be quadratic.

    def feed(self, text: str, last: bool) -> None:
        self._text, self._offset = self._text[self._offset :] + text, 0
        self.ended = last

    def sees(self, literal: str) -> Reading[bool]:
        while self._unread_length < len(literal) and literal.startswith(self._text[self._offset :]) and not self.ended:
            yield
        return self._text.startswith(literal, self._offset)

    def peek_until(self, markers: tuple[str, ...], max_length: int) -> Reading[str | None]:
        """Return the text before the first of `markers`, without consuming it. None if it exceeds `max_length`."""
        while True:
            indices = (self._text.find(item, self._offset, self._offset + max_length + len(item)) for item in markers)
            if (index := min((index for index in indices if index >= 0), default=None)) is not None:
                return self._text[self._offset : index]
            if self.ended or self._unread_length >= max_length + max(map(len, markers)):
                return None
            yield

    def take(self, literal: str) -> Reading[bool]:
        if found := (yield from self.sees(literal)):
            self._consume(self._offset + len(literal))
        return found

    def skip(self, characters: str | None = None) -> Reading[str]:
        """Whitespace, unless `characters` are given."""
        skipped = []
        other = _NON_SPACE if characters is None else re.compile(f"[^{re.escape(characters)}]")
        while True:
            found = other.search(self._text, self._offset)
            skipped.append(self._consume(found.start() if found else len(self._text)))
            if found or self.ended:
                return "".join(skipped)
            yield

    def copy_until(self, marker: str | None, sink: Callable[[str], None]) -> Reading[bool]:
        """Pass text on as soon as it cannot begin the marker. Stops before the marker, or at the end."""
        while True:
            at = self._text.find(marker, self._offset) if marker else -1
            if at >= 0 or self.ended:
                sink(self._consume(at if at >= 0 else len(self._text)))
                return at >= 0
            sink(self._consume(len(self._text) - (_overlap(self._text[self._offset :], marker) if marker else 0)))
            yield

    def until(self, marker: str) -> Reading[str | None]:
        """The text before the marker, which is consumed too. None if the text ends first."""
        parts: list[str] = []
        yield from self.copy_until(marker, parts.append)
        return "".join(parts) if (yield from self.take(marker)) else None

    def json_value(self) -> Reading[str]:
        """From an opening bracket to the one that closes it, or to the end. Each character is looked at once."""
        parts: list[str] = []
        depth, quoted, escaped = 0, False, -1
        while True:
            for found in _JSON_SYNTAX.finditer(self._text, self._offset):
                if found.start() == escaped:
                    continue
                if found[0] == '"':
                    quoted = not quoted
                elif found[0] == "\\":
                    escaped = found.end()
                elif not quoted:
                    depth += 1 if found[0] in "{[" else -1
                    if depth == 0:
                        return "".join([*parts, self._consume(found.end())])
            escaped -= len(self._text)
            parts.append(self._consume(len(self._text)))
            if self.ended:
                return "".join(parts)
            yield

    @property
    def _unread_length(self) -> int:
        return len(self._text) - self._offset

    def _consume(self, end: int) -> str:
        """Consume the text before the index `end`."""
        taken, self._offset = self._text[self._offset : end], end
        if self.recording is not None:
            self.recording.append(taken)
        return taken


def _overlap(text: str, marker: str) -> int:
    """The length of the longest end of the text that begins the marker."""
    if marker[0] not in text:
        return 0
    return next((size for size in range(len(marker) - 1, 0, -1) if text.endswith(marker[:size])), 0)
