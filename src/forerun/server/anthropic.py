"""Anthropic's messages format, as a translation to and from OpenAI's chat."""

import itertools
import json
import uuid
from typing import Any

from forerun.api import checks
from forerun.api.answer import Piece
from forerun.api.chat import MAX_MESSAGES, joined_text
from forerun.api.frontend import MAX_LABEL_LENGTH, Frontend
from forerun.api.native import Reply
from forerun.api.params import MAX_COUNT
from forerun.api.tools import MAX_TOOLS, read_offer
from forerun.errors import RequestError
from forerun.server.bodies import ChatBody, CountTokensBody, MessagesBody, StreamOptions
from forerun.server.openai_chat import ChatRequest
from forerun.server.unsupported import reject_ignored_fields

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_SAME_NAMES = ("max_tokens", "temperature", "top_p", "top_k", "stream", "seed", "cache_salt", "priority")
# A paused turn is one that the server has cut off, and that may be sent back to be continued.
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", "abort": "pause_turn"}
_TEXT_BLOCKS = {"reasoning_content": "thinking", "content": "text"}


class MessagesRequest:
    def __init__(self, frontend: Frontend, body: MessagesBody) -> None:
        reject_ignored_fields(body, frontend.settings)
        output = checks.fields("output_config.format", (body.output_config or {}).get("format") or body.output_format)
        chat = _chat_body(body).model_copy(
            update={name: value for name, value in body if name in _SAME_NAMES}
            | {"stop": body.stop_sequences, "response_format": output}
            | {"rid": f"msg_{uuid.uuid4().hex}", "stream_options": StreamOptions(continuous_usage_stats=True)}
        )
        self._chat = ChatRequest(frontend, chat)
        self._max_tokens, self._context = body.max_tokens, frontend.ready.context_length
        self._notice = frontend.notice
        self.answers, self.streaming = self._chat.answers, self._chat.streaming
        self._blocks = 0
        self._open: str | None = None  # the type of the block being streamed

    def whole(self, pieces: list[Piece]) -> Reply:
        reply = self._chat.whole(pieces)
        (choice,) = reply["choices"]
        message = choice["message"]
        blocks = [_text_block(kind, message[name]) for name, kind in _TEXT_BLOCKS.items() if message.get(name)]
        blocks += (
            _tool_block(call, json.loads(call["function"]["arguments"])) for call in message.get("tool_calls", ())
        )
        return self._message(reply) | {"content": blocks} | self._ending(choice, reply["usage"])

    def events(self, piece: Piece) -> list[Reply]:
        events: list[Reply] = []
        for chunk in self._chat.events(piece):
            (choice,) = chunk["choices"]
            delta = choice["delta"]
            if "role" in delta:
                events.append({"type": "message_start", "message": self._message(chunk)})
            for name, kind in _TEXT_BLOCKS.items():
                if delta.get(name):
                    events += self._start(_text_block(kind, "")) if kind != self._open else []
                    events.append(self._event("delta", delta={"type": f"{kind}_delta", kind: delta[name]}))
            for call in delta.get("tool_calls", ()):
                arguments = {"type": "input_json_delta", "partial_json": call["function"]["arguments"]}
                events += [*self._start(_tool_block(call, {})), self._event("delta", delta=arguments), *self._stop()]
            if choice["finish_reason"]:
                usage = chunk["usage"]
                ending = {"type": "message_delta", "delta": self._ending(choice, usage), "usage": _usage(usage)}
                events += [*self._stop(), ending, {"type": "message_stop"}]
        return events

    def _message(self, reply: Reply) -> Reply:
        head = {"id": reply["id"], "type": "message", "role": "assistant", "model": reply["model"], **self._notice}
        return head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(reply["usage"])}

    def _ending(self, choice: Reply, usage: Reply) -> Reply:
        if isinstance(choice["matched_stop"], str):
            return {"stop_reason": "stop_sequence", "stop_sequence": choice["matched_stop"]}
        full = usage["total_tokens"] >= self._context and usage["completion_tokens"] != self._max_tokens
        cut_short = full and choice["finish_reason"] == "length"
        reason = "model_context_window_exceeded" if cut_short else _STOP_REASONS[choice["finish_reason"]]
        return {"stop_reason": reason, "stop_sequence": None}

    def _start(self, block: Reply) -> list[Reply]:
        stopped = self._stop()
        self._open = block["type"]
        self._blocks += 1
        return [*stopped, self._event("start", content_block=block)]

    def _stop(self) -> list[Reply]:
        was_open, self._open = self._open, None
        return [self._event("stop")] if was_open else []

    def _event(self, what: str, **fields: Reply) -> Reply:
        return {"type": f"content_block_{what}", "index": self._blocks - 1, **fields}


def count_tokens(frontend: Frontend, body: CountTokensBody) -> Reply:
    chat = _chat_body(body)
    offer = read_offer(chat.tools, chat.tool_choice, True)
    prompt = frontend.tokenize_chat(chat.messages, chat.chat_template_kwargs, bool(chat.continue_final_message), offer)
    return {"input_tokens": len(prompt)}


def _chat_body(body: CountTokensBody) -> ChatBody:
    messages = [{"role": "system", "content": body.system}] if body.system else []
    given = [checks.fields("each message", item) for item in checks.items("messages", body.messages, MAX_MESSAGES)]
    # In this format, neighbouring messages of one role are one turn.
    for role, turn in itertools.groupby(given, lambda message: message.get("role")):
        messages += _chat_messages(role, [block for message in turn for block in _blocks(message.get("content"))])
    if messages[-1:] == _chat_messages("assistant", []):
        messages.pop()  # To continue an empty turn is to begin one.
    choice = body.tool_choice or {"type": "auto"}
    kind = choice.get("type")
    if kind not in (*_CHOICES, "tool"):
        raise RequestError(f"tool_choice must have the type auto, any, tool or none, not {checks.shown(kind)}")
    effort = (body.output_config or {}).get("effort")
    variables: Reply = {"enable_thinking": (body.thinking or {}).get("type") not in (None, "disabled")}
    if effort is not None:
        variables["reasoning_effort"] = checks.text("output_config.effort", effort, MAX_LABEL_LENGTH)
    return ChatBody(
        messages=messages,
        tools=[_function(tool) for tool in checks.items("tools", body.tools or (), MAX_TOOLS)],
        tool_choice=_CHOICES.get(kind) or {"function": {"name": choice.get("name")}},
        parallel_tool_calls=not choice.get("disable_parallel_tool_use"),
        chat_template_kwargs=variables,
        continue_final_message=bool(messages and messages[-1]["role"] == "assistant" and messages[-1]["content"]),
    )


def _function(given: Any) -> Reply:
    tool = checks.fields("each of tools", given)
    if tool.get("type", "custom") != "custom":
        raise RequestError(f"Only tools with an input_schema are supported, not the type {checks.shown(tool['type'])}")
    function = {name: tool[name] for name in ("name", "description", "strict") if name in tool}
    return {"type": "function", "function": function | {"parameters": tool.get("input_schema")}}


def _blocks(content: Any) -> list[Any]:
    if isinstance(content, list):
        return content
    return [_text_block("text", content)] if checks.text("a message's content", content, MAX_COUNT) else []


def _chat_messages(role: Any, blocks: list[Any]) -> list[dict[str, Any]]:
    """Each tool result becomes a message, ahead of the rest."""
    results, texts, calls, thoughts = [], [], [], []
    for item in blocks:
        block = checks.fields("each block of a message's content", item)
        kind = block.get("type")
        if kind == "tool_result":
            result = joined_text("a tool result's content", block.get("content", ""), MAX_COUNT)
            result = f"Error: {result}" if block.get("is_error") or block.get("status") == "failed" else result
            results.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": result})
        elif kind == "tool_use":
            calls.append(
                {"id": block.get("id"), "function": {"name": block.get("name"), "arguments": block.get("input")}}
            )
        elif kind == "thinking":
            thoughts.append(checks.text("a block's thinking", block.get("thinking"), MAX_COUNT))
        elif kind != "redacted_thinking":
            texts.append(block)
    rest = {"role": role, "content": texts, "tool_calls": calls, "reasoning_content": "\n".join(thoughts) or None}
    return results if results and not texts else [*results, rest]


def _text_block(kind: str, text: str) -> Reply:
    return {"type": kind, kind: text} | ({"signature": ""} if kind == "thinking" else {})


def _tool_block(call: Reply, arguments: Reply) -> Reply:
    return {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": arguments}


def _usage(usage: Reply) -> Reply:
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return {
        "input_tokens": usage["prompt_tokens"] - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage["completion_tokens"],
    }
