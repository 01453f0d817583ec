"""The forms that particular chat templates need a conversation to have."""

import hashlib
import json
from collections import OrderedDict, defaultdict, deque
from itertools import groupby
from typing import Any

from forerun.api.tools import ToolFormat

SHORT_ID_LENGTH = 9

_TOOLS_IN_WORDS = """You can use these tools. Each has a JSON schema for its arguments.

{tools}

To use one, answer in this form:
{example}

If no tool helps, answer in plain words."""

Conversation = list[dict[str, Any]]


def system_first(conversation: Conversation) -> Conversation:
    """The form that strict templates take: one system message, at the start."""
    system = "\n\n".join(message["content"] for message in conversation if message["role"] == "system")
    return [{"role": "system", "content": system}, *(item for item in conversation if item["role"] != "system")]


def alternating(conversation: Conversation) -> Conversation:
    """The form that Gemma's and Mistral's templates take: neighbouring plain messages of one role are joined."""
    turns: Conversation = []
    for (role, plain), run in groupby(conversation, lambda item: (item["role"], "tool_calls" not in item)):
        messages = list(run)
        if plain and role in ("user", "assistant"):
            messages = [messages[-1] | {"content": "\n\n".join(filter(None, (item["content"] for item in messages)))}]
        turns += messages
    return turns


def single_calls(conversation: Conversation) -> Conversation:
    """The form that Llama's templates take: a message for each call, just before its result."""
    turns: Conversation = []
    waiting: OrderedDict[int, dict[str, Any]] = OrderedDict()  # by the call's index in its message
    indices_by_id: defaultdict[str, deque[int]] = defaultdict(deque)
    for message in conversation:
        if message["role"] != "tool":
            turns += waiting.values()
            waiting.clear()
        elif waiting:
            indices = indices_by_id[str(message.get("tool_call_id"))]
            while indices and indices[0] not in waiting:
                indices.popleft()
            turns.append(waiting.pop(indices[0] if indices else next(iter(waiting))))
        if calls := message.get("tool_calls"):
            waiting.clear()
            indices_by_id.clear()
            for index, call in enumerate(calls):
                waiting[index] = ({"role": message["role"], "content": ""} if index else message) | {
                    "tool_calls": [call]
                }
                indices_by_id[str(call.get("id"))].append(index)
        else:
            turns.append(message)
    return [*turns, *waiting.values()]


def short_ids(conversation: Conversation) -> Conversation:
    """The form that Mistral's templates take: each call's id is nine letters and digits."""

    def short(item: dict[str, Any], field: str) -> dict[str, Any]:
        given = str(item.get(field))
        fits = len(given) == SHORT_ID_LENGTH and given.isalnum()
        return item | {field: given if fits else hashlib.sha256(ascii(given).encode()).hexdigest()[:SHORT_ID_LENGTH]}

    turns = []
    for message in conversation:
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": [short(call, "id") for call in calls]}
        turns.append(short(message, "tool_call_id") if message["role"] == "tool" else message)
    return turns


def named_results(conversation: Conversation) -> Conversation:
    """Some templates want the tool's name on each result, where clients send only the id of the call."""
    turns: Conversation = []
    names: dict[str, str] = {}
    for message in conversation:
        names |= {str(call.get("id")): call["function"]["name"] for call in message.get("tool_calls", ())}
        name = names.get(str(message.get("tool_call_id"))) if message["role"] == "tool" else None
        turns.append({"name": name} | message if name else message)
    return turns


def described(offered: list[Any]) -> list[Any]:
    """The form that Hermes's templates take: each tool has a description and parameters, if only empty ones."""
    blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return [tool | {"function": {"name": None} | blank | tool["function"]} for tool in offered]  # the name first


def tools_in_words(conversation: Conversation, offered: list[Any] | None, form: ToolFormat) -> Conversation:
    """For a template that would drop tools, calls and results without a word."""
    turns: list[tuple[str, list[str]]] = []
    for message in conversation:
        role, texts = message["role"], [message["content"]]
        if role == "tool":
            role, texts = "user", [f"The tool returned:\n{message['content']}"]
        if functions := [call["function"] for call in message.get("tool_calls", ())]:
            texts.append(form.write([(function["name"], _dumps(function["arguments"])) for function in functions]))
        if turns and turns[-1][0] == role:
            turns[-1][1].extend(texts)
        else:
            turns.append((role, texts))
    if offered:
        if turns[0][0] != "system":
            turns.insert(0, ("system", []))
        listed = "\n".join(_dumps(tool["function"]) for tool in offered)
        example = form.write([("tool_name", '{"argument": "value"}')])
        turns[0][1].append(_TOOLS_IN_WORDS.format(tools=listed, example=example))
    return [{"role": role, "content": "\n\n".join(filter(None, texts))} for role, texts in turns]


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
