"""A chat answer's text, split as it arrives into reasoning, content and tool calls."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NoReturn

from forerun.api.reader import Reader, Reading
from forerun.api.reasoning import ReasoningFormat, Thinking
from forerun.api.tools import ARGS, CALL_ID, MAX_NAME_LENGTH, Offer, ToolFormat
from forerun.api.xml_calls import FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END

Kind = Literal["reasoning", "content"]

# Far below the recursion limit, so that neither parsing a call nor serialising it depends on the caller's stack.
MAX_JSON_DEPTH = 128


@dataclass(frozen=True)
class Text:
    kind: Kind
    text: str


@dataclass(frozen=True)
class Call:
    kind: ClassVar[Literal["call"]] = "call"
    name: str
    arguments: str  # a JSON object


Part = Text | Call


class _MalformedError(Exception):
    """What began as a call is not one."""


class AnswerParser:
    """A call is given out whole. One that is malformed, cut short or of an unknown tool stays in the content.

    Whitespace next to a marker is layout, and is dropped.
    """

    def __init__(
        self, reasoning: ReasoningFormat | None, thinking: Thinking, form: ToolFormat | None, offer: Offer | None
    ) -> None:
        self.calls = 0
        self.reasoning = False  # whether the text so far ends inside the reasoning
        self.reasoned = False
        self._reader = Reader()
        self._parts: list[Part] = []
        self._space: list[str] = []  # held until it is known not to touch a marker
        self._steps = self._read(reasoning, thinking, form, offer)

    def feed(self, text: str, last: bool) -> list[Part]:
        self._reader.feed(text, last)
        next(self._steps, None)
        parts, self._parts = self._parts, []
        return parts

    def _read(
        self, reasoning: ReasoningFormat | None, thinking: Thinking, form: ToolFormat | None, offer: Offer | None
    ) -> Reading[None]:
        if reasoning and thinking is not Thinking.OVER:
            yield from self._read_reasoning(reasoning, thinking)
        if form and offer:
            yield from self._read_with_calls(form, offer)
            self._give("content", "")
        else:
            self._give("content", "")
            yield from self._reader.copy_until(None, lambda text: self._give("content", text))

    def _read_reasoning(self, form: ReasoningFormat, thinking: Thinking) -> Reading[None]:
        reader = self._reader
        space = yield from reader.skip()
        if not (yield from reader.take(form.opening)) and thinking is Thinking.POSSIBLE:
            self._space.append(space)
            return
        self.reasoning = self.reasoned = True
        yield from reader.skip()
        yield from reader.copy_until(form.closing, lambda text: self._give_trimmed("reasoning", text))
        self.reasoning = not (yield from reader.take(form.closing))
        if self.reasoning:
            self._give("reasoning", "")  # No marker follows the trailing whitespace.
        self._space.clear()
        yield from reader.skip("\n")

    def _read_with_calls(self, form: ToolFormat, offer: Offer) -> Reading[None]:
        reader = self._reader
        self._space.append((yield from reader.skip()))
        if form.bare and (yield from reader.sees("{")):
            yield from self._read_calls(form, offer)
        while (yield from reader.copy_until(form.trigger, lambda text: self._give_trimmed("content", text))):
            yield from self._read_calls(form, offer)

    def _read_calls(self, form: ToolFormat, offer: Offer) -> Reading[None]:
        reader, more = self._reader, True
        while more:
            consumed: list[str] = []
            reader.recording = consumed
            yield from reader.take(form.trigger)
            try:
                calls = yield from _calls(reader, offer)
            except _MalformedError:
                self._give_trimmed("content", "".join(consumed))
                return
            finally:
                reader.recording = None
            self._space.clear()
            for call in calls:
                if offer.parallel or not self.calls:
                    self._parts.append(call)
                    self.calls += 1
            yield from reader.skip()
            yield from reader.take(";" if form.bare else form.end)
            yield from reader.skip()
            more = form.bare and (yield from reader.sees("{"))

    def _give_trimmed(self, kind: Kind, text: str) -> None:
        if body := text.rstrip():
            self._give(kind, body)
        self._space.append(text[len(body) :])

    def _give(self, kind: Kind, text: str) -> None:
        if text := "".join(self._space) + text:
            self._parts.append(Text(kind, text))
        self._space.clear()


def _calls(reader: Reader, offer: Offer) -> Reading[list[Call]]:
    """What follows a trigger: a JSON object or a list of them, Qwen's XML, or Mistral's name[ARGS]{...}."""
    yield from reader.skip()
    if (yield from reader.sees("{")) or (yield from reader.sees("[")):
        value = _loads((yield from reader.json_value()))
        items = value if isinstance(value, list) else [value]
        if not items or not all(isinstance(item, dict) for item in items):
            raise _MalformedError
        return [_call(offer, item.get("name"), item.get("arguments", item.get("parameters", {}))) for item in items]
    if (yield from reader.take(FUNCTION)):
        return [(yield from _xml_call(reader, offer))]
    name = yield from reader.peek_until((ARGS, CALL_ID), MAX_NAME_LENGTH)
    if name is not None and name in offer.allowed:
        yield from reader.until(ARGS)
        yield from reader.skip()
        if (yield from reader.sees("{")):
            return [_call(offer, name, (yield from reader.json_value()))]
    raise _MalformedError


def _xml_call(reader: Reader, offer: Offer) -> Reading[Call]:
    name = yield from reader.until(">")
    if name not in offer.allowed:
        raise _MalformedError
    non_strings = offer.tools[name].non_string_parameters
    arguments = {}
    yield from reader.skip()
    while (yield from reader.take(PARAMETER)):
        key = yield from reader.until(">")
        text = yield from reader.until(PARAMETER_END)
        if key is None or text is None:
            raise _MalformedError
        arguments[key] = _xml_value(text.removeprefix("\n").removesuffix("\n"), key not in non_strings)
        yield from reader.skip()
    if not (yield from reader.take(FUNCTION_END)):
        raise _MalformedError
    return _call(offer, name, arguments)


def _xml_value(text: str, is_text: bool) -> Any:
    if not is_text:
        with contextlib.suppress(_MalformedError):
            return _loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return text


def _call(offer: Offer, name: Any, arguments: Any) -> Call:
    if isinstance(arguments, str):
        arguments = _loads(arguments)
    if name not in offer.allowed or not isinstance(arguments, dict):
        raise _MalformedError
    try:
        serialized = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        serialized.encode()  # An escape such as \ud800 gives a lone surrogate, which UTF-8 cannot encode.
    except ValueError:
        raise _MalformedError from None
    return Call(name, serialized)


def _loads(text: str) -> Any:
    try:
        value = json.loads(text, strict=False, parse_constant=_refuse)  # Models put raw newlines in strings.
    except (ValueError, RecursionError):
        raise _MalformedError from None
    if _measure_depth(value) > MAX_JSON_DEPTH:
        raise _MalformedError
    return value


def _measure_depth(value: Any) -> int:
    depth, level = 0, [value]
    while containers := [item for item in level if isinstance(item, list | dict)]:
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
        depth += 1
    return depth


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)
