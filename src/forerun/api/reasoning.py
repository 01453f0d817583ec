"""How models mark their reasoning, and whether a prompt leaves the answer inside it."""

from dataclasses import dataclass
from enum import Enum, auto

from forerun.api.lark import Speller


class Thinking(Enum):
    OPEN = auto()  # the answer starts as reasoning
    POSSIBLE = auto()  # it may start with the opening marker
    OVER = auto()


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    always: bool = False  # the model reasons even if neither it nor the prompt writes the opening marker

    def after(self, tail: str, new_turn: bool) -> Thinking:
        """`tail` is the end of the prompt."""
        tail = tail.rstrip()
        if tail.endswith(self.opening):
            return Thinking.OPEN
        if tail.endswith(self.closing) or not new_turn:
            return Thinking.OVER
        return Thinking.OPEN if self.always else Thinking.POSSIBLE

    def within(self, begun: str) -> Thinking:
        """For an answer that the request has begun."""
        return Thinking.OPEN if begun.rfind(self.opening) > begun.rfind(self.closing) else Thinking.OVER

    def preamble(self, thinking: Thinking, speller: Speller) -> str:
        """The part of a grammar that leaves the reasoning free. Models put up to two newlines after it."""
        if thinking is Thinking.OVER:
            return ""
        rest = rf"{speller.through(self.closing)} /\n{{1,2}}/?"
        if thinking is Thinking.POSSIBLE:
            return f"({speller.literal(self.opening)} {rest})?"
        return f"({speller.literal(self.opening)})? {rest}" if self.always and speller.is_marker(self.opening) else rest


FORMATS = {
    "qwen3": ReasoningFormat("<think>", "</think>"),
    "deepseek-r1": ReasoningFormat("<think>", "</think>", always=True),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
}


def detect(template: str) -> str | None:
    return next((name for name, known in FORMATS.items() if known.closing in template), None)
