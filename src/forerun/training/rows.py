"""Reading conversations from a file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from forerun.errors import LaunchError

_SPEAKERS = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "observation": "tool"}
_ANSWER_KEYS = ("completion", "response")
_NOT_BLANK, _DECODER = re.compile(r"[^ \t\r\n]"), json.JSONDecoder()
_BLOCK = 1 << 20  # characters


class Row(NamedTuple):
    line: int
    messages: list[dict[str, Any]]  # the chat template checks them
    plain: bool  # it came as a bare prompt, so a model without a template can read it too


def read_rows(path: Path) -> Iterator[Row]:
    """JSON Lines, or one JSON list of rows."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            cursor = _Cursor(file, path)
            listed = cursor.skip("[")
            while not (cursor.skip("]") if listed else cursor.peek() == ""):
                yield _row(*cursor.value(), path)
                if listed and not cursor.skip(",") and cursor.peek() != "]":
                    raise cursor.error("Expecting ',' or ']'")
            if cursor.peek():
                raise cursor.error("more follows the list of rows")
    except (OSError, UnicodeError) as error:
        raise LaunchError(f"Cannot read {path} as UTF-8 text: {error}") from None


class _Cursor:
    """A place in a file, which is read only as far as it is needed."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        while not (found := _NOT_BLANK.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_on():
                return ""
        self._move_to(found.start())
        return found[0]

    def skip(self, character: str) -> bool:
        there = self.peek() == character
        self._at += there
        return there

    def value(self) -> tuple[Any, int]:
        """With the line that it starts on. An error names that too, since a cut row fails only in the next one."""
        self.peek()
        line = self._line
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                if not self._read_on():
                    raise self.error(getattr(error, "msg", "too large or too deep")) from None
            else:
                self._move_to(end)
                return value, line

    def error(self, reason: str) -> LaunchError:
        return LaunchError(f"{self._path}, line {self._line}: this is not JSON ({reason}).")

    def _move_to(self, end: int) -> None:
        self._line, self._at = self._line + self._text.count("\n", self._at, end), end

    def _read_on(self) -> bool:
        """At least doubles what is at hand, so that a long row is not parsed many times."""
        rest = self._text[self._at :]
        more = self._file.read(max(len(rest), _BLOCK))
        self._text, self._at = rest + more, 0
        return bool(more)


def _row(value: Any, line: int, path: Path) -> Row:
    fields = {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else {}
    turns = next((fields[key] for key in ("messages", "conversations", "prompt") if key in fields), None)
    plain = False
    if isinstance(turns, str) and turns.strip() and turns is fields.get("prompt"):
        turns, plain = [{"role": "user", "content": turns}], True
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise LaunchError(
            f"{path}, line {line}: a row must be an object with a list of `messages` or `conversations`, "
            "or the text of a `prompt`."
        )
    messages = list(map(_message, turns))
    answer = next((fields[key] for key in _ANSWER_KEYS if fields.get(key)), None)
    if answer is not None and messages[-1].get("role") != "assistant":
        messages += map(_message, answer) if _are_turns(answer) else [{"role": "assistant", "content": answer}]
    if fields.get("system") and messages[0].get("role") != "system":
        messages, plain = [{"role": "system", "content": fields["system"]}, *messages], False
    return Row(line, messages, plain)


def _are_turns(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value)


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    """In OpenAI's form, if it came in ShareGPT's."""
    if "role" not in turn and "from" in turn:
        turn = {"role": turn["from"], "content": turn.get("value")}
    role = turn.get("role")
    if isinstance(role, str):
        role = role.strip().lower()
        role = _SPEAKERS.get(role, role)
    return turn | {"role": role}
