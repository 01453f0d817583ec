"""Conversations to tokens, through the model's chat template."""

import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from forerun.api import checks, reasoning, reshaping, tools
from forerun.api.chunked_encoding import TokenLimit
from forerun.api.control_tokens import ControlTokens, Escaper, RenderedChat
from forerun.api.grammars import json_object
from forerun.api.reshaping import SHORT_ID_LENGTH, Conversation
from forerun.api.tokenizer import Tokenizer
from forerun.errors import LaunchError, RequestError

MAX_MESSAGES = 16384
ROLES = ("system", "developer", "user", "assistant", "tool")

# Tried on a template at launch. Some reject these, and some leave parts of them out without a word.
_SYSTEM_ANYWHERE = [
    {"role": role, "content": f"Message {at}."}
    for at, role in enumerate(("system", "system", "user", "assistant", "system", "user"))
]
_REPEATED_ROLE = [{"role": "user", "content": f"Message {at}."} for at in "12"]
_HELLO = [{"role": "user", "content": "Hello"}]
_BARE_TOOL = [{"type": "function", "function": {"name": "f"}}]
# Rendered at launch to find the tokens that delimit turns.
_SAMPLE_ROLES = [("user", "assistant", "user"), ("system", "user"), ("user", "assistant", "tool")]


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, settings: Mapping[str, Any], longest: int) -> None:
        """`longest` is in characters."""
        self._backend = tokenizer.backend
        self._longest = longest
        chosen = settings["chat_template"]
        self._source = None if chosen is None else self._read(chosen)
        # Variables reach the template as keywords, so none may pose as an argument such as `chat_template`.
        self._reserved = {"self", "messages", "conversations"}
        self._reserved.update(inspect.signature(self._backend.apply_chat_template).parameters)
        self._defaults = settings["default_chat_template_kwargs"]
        if taken := self._reserved.intersection(self._defaults):
            raise LaunchError(f"--default-chat-template-kwargs may not set {min(taken)}")

        own: Any = self._source or self._backend.chat_template or ""
        text: str = own.get("tool_use") or own.get("default", "") if isinstance(own, dict) else own
        self._knows_tools = re.search(r"\btools\b", text) is not None
        # Transformers picks the template named tool_use only when there are tools.
        self._knows_calls_alone = self._knows_tools and not (isinstance(own, dict) and "tool_use" in own)
        recognised = tools.detect(text) if self._knows_tools else "qwen"
        self.tool_call_parser = _parser(settings["tool_call_parser"], recognised)
        self.reasoning_parser = _parser(settings["reasoning_parser"], reasoning.detect(text))
        self.tool_format = tools.format_for(self.tool_call_parser, text) if self.tool_call_parser else None
        self.reasoning = reasoning.FORMATS[self.reasoning_parser] if self.reasoning_parser else None
        self._takes_system_anywhere = self._renders(_SYSTEM_ANYWHERE)
        self._takes_repeated_roles = self._renders(_REPEATED_ROLE)
        self._takes_bare_tools = self._renders(_HELLO, _BARE_TOOL)
        self._takes_any_id = self._renders_calls("call_of_another_server")
        self._takes_parallel_calls = self._renders_calls("1" * SHORT_ID_LENGTH, "2" * SHORT_ID_LENGTH)
        all_sources = "".join(own.values()) if isinstance(own, dict) else own
        sample_prompts = "".join(map(self._render_sample, _SAMPLE_ROLES))
        self._control_tokens = ControlTokens(tokenizer, all_sources, sample_prompts)
        try:
            self.encode(_HELLO)
        except RequestError as error:
            if chosen is not None and isinstance(error.__cause__, jinja2.TemplateSyntaxError):
                line, reason = error.__cause__.lineno, error.__cause__.message
                raise LaunchError(f"The chat template {chosen} is not valid Jinja, at line {line}: {reason}") from None

    def encode(
        self,
        messages: Any,
        variables: Any = None,
        continuing: bool = False,
        offered: list[Any] | None = None,
        limit: TokenLimit | None = None,
    ) -> list[int]:
        return self.encode_conversation(self.parse_messages(messages), variables, continuing, offered, limit)

    def parse_messages(self, messages: Any) -> Conversation:
        if self._source is None and not self._backend.chat_template:
            raise RequestError("This model has no chat template. Send a plain prompt, or set --chat-template")
        conversation = _parse_conversation(checks.items("messages", messages, MAX_MESSAGES), self._longest)
        if not conversation:
            raise RequestError("messages is empty")
        checks.text("the conversation", "".join(message["content"] for message in conversation), self._longest)
        return conversation

    def encode_conversation(
        self,
        conversation: Conversation,
        variables: Any,
        continuing: bool,
        offered: list[Any] | None,
        limit: TokenLimit | None,
    ) -> list[int]:
        """Encode the result of `parse_messages`. Control tokens in the request's strings are encoded as text."""
        variables = checks.fields("chat_template_kwargs", variables)
        if taken := self._reserved.intersection(variables):
            raise RequestError(f"chat_template_kwargs may not set {min(taken)}")
        control_tokens = self._control_tokens
        escaper = Escaper(control_tokens, self._longest)
        try:
            escaped_messages = list(map(escaper.escape_message, conversation))
            escaped_variables, escaped_tools = escaper.escape_value([variables, offered])
        except RecursionError:
            raise RequestError("messages, tools or chat_template_kwargs are nested too deeply") from None
        chat = self._render_chat(escaped_messages, escaped_variables, continuing, escaped_tools, escaper.marker)
        if escaper.marker_count and not chat.has_escaped_tokens:
            # Markers can affect a template that measures or searches ordinary text, so prefer a render without them.
            unescaped_chat = self._render_chat(conversation, variables, continuing, offered)
            if control_tokens.list_turn_tokens(unescaped_chat) == control_tokens.list_turn_tokens(chat):
                chat = unescaped_chat
        return control_tokens.encode_chat(chat, limit)

    def encode_assistant_text(self, content: str) -> list[int]:
        """Encode an assistant message's `content` without the template."""
        escaper = Escaper(self._control_tokens, self._longest)
        escaped_content = escaper.escape_message({"role": "assistant", "content": content})["content"]
        return self._control_tokens.encode_chat(self._control_tokens.split_text(escaped_content, escaper.marker), None)

    def render_verbatim(self, messages: Any) -> str:
        """Render `messages` without protecting the control tokens that they spell. Not for requests."""
        return self._render_chat(self.parse_messages(messages), {}, False, None).text

    def _render_chat(
        self,
        conversation: Conversation,
        variables: dict[str, Any],
        continuing: bool,
        offered: list[Any] | None,
        marker: str | None = None,
    ) -> RenderedChat:
        conversation, offered = self._reshaped(conversation, offered)
        text = self._render(conversation, self._defaults | variables, continuing, offered, marker)
        checks.text("the conversation with its tools", _remove_marker(text, marker), self._longest)
        return self._control_tokens.split_text(text, marker)

    def _render_sample(self, roles: tuple[str, ...]) -> str:
        """Render a message of each of `roles`. Return an empty string if the template rejects them."""
        result_fields = {"name": "f", "tool_call_id": "1" * SHORT_ID_LENGTH}
        conversation = [{"role": role, "content": "Text"} | (result_fields if role == "tool" else {}) for role in roles]
        try:
            return self._render(conversation, self._defaults, False, None)
        except RequestError:
            return ""

    def _reshaped(self, conversation: Conversation, offered: list[Any] | None) -> tuple[Conversation, list[Any] | None]:
        called = any("tool_calls" in message for message in conversation)
        if (offered and not self._knows_tools) or (called and not offered and not self._knows_calls_alone):
            form = self.tool_format or tools.TAGGED
            conversation, offered = reshaping.tools_in_words(conversation, offered, form), None
        conversation = reshaping.named_results(conversation)
        if not self._takes_system_anywhere and any(message["role"] == "system" for message in conversation[1:]):
            conversation = reshaping.system_first(conversation)
        if not self._takes_repeated_roles:
            conversation = reshaping.alternating(conversation)
        if not self._takes_parallel_calls:
            conversation = reshaping.single_calls(conversation)
        if not self._takes_any_id:
            conversation = reshaping.short_ids(conversation)
        return conversation, reshaping.described(offered) if offered and not self._takes_bare_tools else offered

    def _renders_calls(self, *ids: str) -> bool:
        calls = {"role": "assistant", "tool_calls": [{"id": at, "function": {"name": "f"}} for at in ids]}
        results = ({"role": "tool", "name": "f", "tool_call_id": at, "content": f"Result of {at}."} for at in ids)
        return not self._knows_tools or self._renders([*_HELLO, calls, *results], reshaping.described(_BARE_TOOL))

    def _renders(self, messages: Any, offered: list[Any] | None = None) -> bool:
        """Whether every message reaches the prompt."""
        conversation = _parse_conversation(messages, self._longest)
        try:
            text = self._render(conversation, self._defaults, False, offered)
        except RequestError:
            return False
        return all(message["content"] in text for message in conversation)

    def _render(
        self,
        conversation: Conversation,
        variables: dict[str, Any],
        continuing: bool,
        offered: list[Any] | None,
        marker: str | None = None,
    ) -> str:
        try:
            return self._backend.apply_chat_template(
                conversation,
                tools=offered,
                chat_template=self._source,
                add_generation_prompt=not continuing,
                continue_final_message=continuing,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # A template is a program, and fails in any way on input that it does not expect.
            reason = _remove_marker(str(error), marker)[:500]
            raise RequestError(f"The chat template rejected the conversation: {reason}") from error

    def _read(self, chosen: str) -> str:
        """A Jinja file, or the name of one of the tokenizer's templates."""
        named = self._backend.chat_template
        if isinstance(named, dict) and chosen in named:
            return named[chosen]
        try:
            source = Path(chosen).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise LaunchError(
                f"--chat-template takes a Jinja file in UTF-8, and cannot read {chosen}: {error}"
            ) from None
        if chosen.endswith(".json") or "messages" not in source:
            raise LaunchError(f"--chat-template takes a Jinja file that renders `messages`, and {chosen} is not one")
        return source


def _remove_marker(text: str, marker: str | None) -> str:
    return text.replace(marker, "") if marker else text


def _parser(setting: str, recognised: str | None) -> str | None:
    return {"auto": recognised, "none": None}.get(setting, setting)


def _parse_conversation(messages: list[Any], max_length: int) -> Conversation:
    """OpenAI sends a call's arguments as text, and templates expect an object, which takes far more memory."""
    conversation = [_message(item, max_length) for item in messages]
    functions = [call["function"] for message in conversation for call in message.get("tool_calls", ())]
    length = sum(len(function["arguments"]) for function in functions if isinstance(function["arguments"], str))
    if length > max_length:
        raise RequestError(f"The arguments of all tool calls have {length} characters, and the limit is {max_length}")
    for function in functions:
        function["arguments"] = json_object("a tool call's arguments", function["arguments"])
    return conversation


def _message(given: Any, longest: int) -> dict[str, Any]:
    message = checks.fields("each message", given)
    role = message.get("role")
    if role not in ROLES:
        raise RequestError(f"A message's role must be one of {', '.join(ROLES)}, not {checks.shown(role)}")
    absent = message.get("refusal", "") if role in ("assistant", "tool") else None
    content = joined_text("a message's content", message.get("content", absent), longest)
    if calls := checks.items("a message's tool_calls", message.pop("tool_calls", ()), tools.MAX_TOOLS):
        message["tool_calls"] = list(map(_call, calls))
    return message | {"role": "system" if role == "developer" else role, "content": content}


def joined_text(name: str, content: Any, longest: int) -> str:
    """A string, or a list of text parts."""
    if isinstance(content, list):
        content = "\n".join(_part(part, longest) for part in content)
    return checks.text(name, content, longest)


def _part(given: Any, longest: int) -> str:
    part = checks.fields("each part of a message's content", given)
    if (kind := part.get("type")) not in ("text", "refusal"):
        raise RequestError(f"Only text content is supported, not parts of type {checks.shown(kind)}")
    return checks.text(f"a part's {kind}", part.get(kind), longest)


def _call(given: Any) -> dict[str, Any]:
    call = checks.fields("each of a message's tool_calls", given)
    function = checks.fields("a tool call's function", call.get("function"))
    name = checks.text("a tool call's name", function.get("name"), tools.MAX_NAME_LENGTH)
    return call | {"type": "function", "function": {"name": name, "arguments": function.get("arguments") or {}}}
