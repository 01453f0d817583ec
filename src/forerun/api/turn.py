"""One turn of a chat: its prompt, its grammar, and how its answers are read."""

from dataclasses import replace
from typing import Any

from forerun.api import tools
from forerun.api.answer import Piece
from forerun.api.chat import joined_text
from forerun.api.frontend import Frontend
from forerun.api.params import MAX_COUNT, Params
from forerun.api.parser import AnswerParser, Part
from forerun.api.reasoning import Thinking
from forerun.api.tokenizer import Tokenizer
from forerun.errors import RequestError


class Turn:
    def __init__(
        self,
        frontend: Frontend,
        params: Params,
        messages: Any,
        variables: Any,
        *,
        offer: tools.Offer | None,
        continuing: bool,
        separate_reasoning: bool,
        input_ids: list[Any] | None = None,
    ) -> None:
        """`input_ids` stand in for the rendered messages."""
        tokenizer, template = frontend.need_tokenizer("Chat"), frontend.template
        self._tokenizer = tokenizer
        self._offer = offer if offer and offer.choice != "none" else None
        self._form = _tool_format(frontend, self._offer) if self._offer else None
        self._reasoning = template.reasoning if separate_reasoning else None
        if input_ids is None:
            self.prompt = frontend.fit(
                frontend.encode_chat(messages, variables, continuing, offer, params.max_new_tokens)
            )
        else:
            self.prompt = frontend.fit(input_ids)
        self.thinking = frontend.thinking(self.prompt, new_turn=True)
        if template.reasoning and continuing and input_ids is None:
            self.thinking = template.reasoning.within(joined_text("", messages[-1].get("content") or "", MAX_COUNT))

        markers = [self._reasoning.opening, self._reasoning.closing] if self._reasoning else []
        grammar = params.grammar
        if self._offer and self._form:
            markers += [self._form.trigger, self._form.end, tools.ARGS, tools.CALL_ID]
            grammar = self._offer.grammar(self._form, frontend.get_grammar_context(), grammar)
        special = tokenizer.special_tokens
        self.params = replace(params, grammar=grammar, markers=frozenset(special[m] for m in markers if m in special))

    def reading(self) -> "AnswerReading":
        parser = AnswerParser(self._reasoning, self.thinking, self._form, self._offer)
        closing = self._reasoning.closing if self._reasoning and self.thinking is not Thinking.OVER else None
        return AnswerReading(parser, self._tokenizer, closing)


class AnswerReading:
    """One answer's parts, and a count of the tokens up to the end of its reasoning."""

    def __init__(self, parser: AnswerParser, tokenizer: Tokenizer, closing: str | None) -> None:
        self._parser = parser
        self._tokenizer = tokenizer
        self._closing = closing and closing.encode()  # while it has not been seen
        self._tail = b""
        self._counted = 0

    @property
    def calls(self) -> int:
        return self._parser.calls

    @property
    def reasoning(self) -> bool:
        return self._parser.reasoning

    @property
    def reasoning_tokens(self) -> int:
        return self._counted if self._parser.reasoned else 0

    def take(self, piece: Piece) -> list[Part]:
        for token in piece.tokens:
            if not self._closing:
                break
            self._counted += 1
            self._tail = self._tail[-len(self._closing) :] + self._tokenizer.token_bytes(token)
            if self._closing in self._tail:
                self._closing = None
        return self._parser.feed(piece.text, piece.finish is not None)


def _tool_format(frontend: Frontend, offer: tools.Offer) -> tools.ToolFormat | None:
    if form := frontend.template.tool_format:
        return form
    if offer.choice == "required":
        return tools.TAGGED  # Under a grammar, any format does.
    if frontend.settings["tool_call_parser"] == "auto":
        raise RequestError(
            "tools need a parser, and this model's format for calls is not recognised. Set tool_choice to required, "
            "or start the server with --tool-call-parser; its value none leaves calls in the content"
        )
    return None
