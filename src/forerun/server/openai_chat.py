"""OpenAI's chat format, with tool calls and reasoning."""

import itertools
import secrets
import string
from typing import Any

from forerun.api import native
from forerun.api.answer import Piece
from forerun.api.frontend import Frontend, Scoring
from forerun.api.lazy import LazyList
from forerun.api.native import Reply
from forerun.api.parser import Call, Part, Text
from forerun.api.reshaping import SHORT_ID_LENGTH
from forerun.api.tools import read_offer
from forerun.api.turn import Turn
from forerun.errors import RequestError
from forerun.server.bodies import ChatBody
from forerun.server.openai import OpenAIRequest

_FIELDS = {"reasoning": "reasoning_content", "content": "content"}


class ChatRequest(OpenAIRequest):
    PREFIX = "chatcmpl-"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def __init__(self, frontend: Frontend, body: ChatBody) -> None:
        super().__init__(frontend, body)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true")
        if body.return_meta_info and body.stream:
            raise RequestError("return_meta_info does not work with stream; ask for return_spec_tokens_details")
        self._chat = body
        most = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        turn = Turn(
            frontend,
            self._params(most, frontend.chat_defaults),
            body.messages,
            _variables(body),
            offer=read_offer(body.tools, body.tool_choice, body.parallel_tool_calls is not False),
            continuing=bool(body.continue_final_message),
            separate_reasoning=body.separate_reasoning is not False,
            input_ids=body.input_ids,
        )
        scoring = Scoring(body.top_logprobs or 0) if body.logprobs else None
        self._ask(turn.prompt, turn.params, scoring, turn.thinking)
        self._readings = [turn.reading() for _ in self.answers]
        self._begun = False
        self._held: dict[int, list[Part]] = {}  # reasoning that is not to be streamed

    def whole(self, pieces: list[Piece]) -> Reply:
        reply = super().whole(pieces)
        # DFlash's benchmark looks for it at the top.
        if self._chat.return_meta_info:
            reply["meta_info"] = native.meta_info(self._frontend, pieces[0])
        return reply

    def _whole_choice(self, piece: Piece) -> Reply:
        parts = self._readings[piece.answer.index].take(piece)
        message: Reply = {"role": "assistant", "content": _joined(parts, "content")}
        if reasoning := _joined(parts, "reasoning"):
            message["reasoning_content"] = reasoning
        if calls := [_call(part) for part in parts if isinstance(part, Call)]:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        choice = self._choice(piece) | self._ending(piece) | self._prompt_ids(piece) | {"message": message}
        return (
            choice | {"meta_info": native.meta_info(self._frontend, piece)} if self._chat.return_meta_info else choice
        )

    def _deltas(self, piece: Piece) -> list[Reply]:
        index = piece.answer.index
        bare = {"index": index, "delta": {}, "logprobs": None, "finish_reason": None}
        choices = [bare | {"delta": delta} for delta in self._changes(piece)]
        if self._reports_tokens(piece):
            last = choices.pop() if choices else bare
            choices.append(last | self._choice(piece) | {"finish_reason": None, "matched_stop": None})
        if not self._begun:
            # Sent with the first token, not before it, since clients time the first event. OpenAI's client needs the
            # choices to begin in order.
            self._begun = True
            opening = bare | {"delta": {"role": "assistant", "content": ""}} | self._prompt_ids(piece)
            choices[:0] = (opening | {"index": answer.index} for answer in self.answers)
        if piece.finish:
            # Some clients stop reading at the finish reason, so it follows the last text.
            choices.append(bare | self._ending(piece))
        return choices

    def _changes(self, piece: Piece) -> list[Reply]:
        index = piece.answer.index
        reading = self._readings[index]
        numbers = itertools.count(reading.calls)
        parts = reading.take(piece)
        if self._chat.stream_reasoning is False:
            self._held.setdefault(index, []).extend(parts)
            parts = [] if reading.reasoning and not piece.finish else self._held.pop(index)
        changes: list[Reply] = []
        for kind, run in itertools.groupby(parts, lambda part: part.kind):
            if kind == "call":
                calls = [{"index": next(numbers)} | _call(part) for part in run if isinstance(part, Call)]
                changes += ({"tool_calls": [call]} for call in calls)
            else:
                changes.append({_FIELDS[kind]: _joined(list(run), kind)})
        return changes

    def _ending(self, piece: Piece) -> Reply:
        finish = piece.finish or {}
        called = finish.get("type") == "stop" and self._readings[piece.answer.index].calls
        return {"finish_reason": "tool_calls" if called else finish.get("type"), "matched_stop": finish.get("matched")}

    def _prompt_ids(self, piece: Piece) -> Reply:
        return {"prompt_token_ids": piece.answer.job.prompt} if self._chat.return_prompt_token_ids else {}

    def _usage(self) -> Reply:
        count = {"reasoning_tokens": sum(reading.reasoning_tokens for reading in self._readings)}
        return super()._usage() | count | {"completion_tokens_details": count}

    def _logprobs(self, piece: Piece) -> Reply:
        rows = zip(piece.tokens, piece.scores.own, piece.scores.top, strict=True)
        entries = (
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*pair) for pair in top]}
            for token, logprob, top in rows
        )
        return {"content": LazyList(entries, piece.answer.logprobs_each)}

    def _entry(self, token: int, logprob: float) -> Reply:
        data = self._tokenizer.token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}


def _variables(body: ChatBody) -> dict[str, Any]:
    effort = body.reasoning_effort
    implied = {} if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    return implied | (body.chat_template_kwargs or {})


def _joined(parts: list[Part], kind: str) -> str:
    return "".join([part.text for part in parts if isinstance(part, Text) and part.kind == kind])


def _call(call: Call) -> Reply:
    name = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(SHORT_ID_LENGTH))
    return {"id": name, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
