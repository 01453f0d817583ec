"""The tools that a chat request offers, the ways in which models write calls, and the grammar that forces one."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from forerun.api import checks, lark, xml_calls
from forerun.api.grammars import Grammar, GrammarContext, drop_invalid_patterns, json_object
from forerun.errors import RequestError

MAX_TOOLS = 1024
MAX_NAME_LENGTH = 256

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class ToolFormat:
    """Calls are written as: opening, then head, arguments and tail for each with `between` between, then closing."""

    trigger: str  # the marker that announces calls
    opening: str
    head: str  # %s is the tool's name
    tail: str
    between: str
    closing: str
    end: str = ""  # the marker that follows calls
    xml: bool = False  # the model writes each call as XML, in place of the head, arguments and tail

    @property
    def bare(self) -> bool:
        """Whether an answer may be a call with no trigger before it."""
        return not self.opening

    def write(self, calls: list[tuple[str, str]]) -> str:
        """From each call's name and arguments."""
        written = (self.head % name + arguments + self.tail for name, arguments in calls)
        return self.opening + self.between.join(written) + self.closing


_NAMED = '{"name": "%s", "arguments": '
TAGGED = ToolFormat(
    "<tool_call>", "<tool_call>\n", _NAMED, "}", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>", "</tool_call>"
)
FORMATS = {
    "qwen": TAGGED,
    "llama3": ToolFormat("<|python_tag|>", "", '{"name": "%s", "parameters": ', "}", "; ", ""),
    "mistral": ToolFormat("[TOOL_CALLS]", "[TOOL_CALLS][", _NAMED, "}", ", ", "]"),
}
ARGS, CALL_ID = "[ARGS]", "[CALL_ID]"
_NEWER_MISTRAL = ToolFormat("[TOOL_CALLS]", "[TOOL_CALLS]", "%s" + ARGS, "", "[TOOL_CALLS]", "")


def detect(template: str) -> str | None:
    marked = (name for name, known in FORMATS.items() if known.trigger in template)
    # Llama 3.2's template has no trigger.
    return next(marked, "llama3" if "<|start_header_id|>" in template and '"parameters"' in template else None)


def format_for(name: str, template: str) -> ToolFormat:
    if name == "qwen" and xml_calls.FUNCTION in template:
        return replace(TAGGED, xml=True)
    return _NEWER_MISTRAL if name == "mistral" and ARGS in template else FORMATS[name]


@dataclass(frozen=True)
class Tool:
    given: dict[str, Any]  # in OpenAI's form, for the template
    parameters: dict[str, Any]
    strict: bool

    @cached_property
    def non_string_parameters(self) -> set[str]:
        return xml_calls.find_non_string_parameters(self.parameters)


@dataclass(frozen=True)
class Offer:
    tools: dict[str, Tool]
    choice: Literal["none", "auto", "required"]
    allowed: list[str]
    parallel: bool

    def grammar(self, form: ToolFormat, context: GrammarContext, otherwise: Grammar | None) -> Grammar | None:
        """`otherwise` is the form of an answer that calls nothing."""
        if self.choice == "none":
            return otherwise
        held = len(self.allowed) < len(self.tools) or any(tool.strict for tool in self.tools.values())
        if self.choice == "auto" and not otherwise and not held:
            return None
        speller, schemas = context.speller, {name: self.tools[name].parameters for name in self.allowed}
        lenient_schemas = {name: schema for name, schema in schemas.items() if not self.tools[name].strict}
        schemas |= drop_invalid_patterns(lenient_schemas, context.sandbox)
        call = lark.either(self._call(name, schema, form, speller) for name, schema in schemas.items())
        tail = "" if form.xml else form.tail
        more = f"({speller.literal(tail + form.between)} call)*" if self.parallel else ""
        rules = f"start: call {more} {speller.literal(tail + form.closing)}\ncall: {call}"
        calls = f"{speller.literal(form.opening.removeprefix(form.trigger))} {lark.nested(rules)}"
        trigger = speller.literal(form.trigger)
        if self.choice == "required":
            return Grammar("tools", calls if form.bare else f"{trigger} {calls}")
        if otherwise:
            return Grammar(f"tools or {otherwise.field}", lark.either([f"{trigger} {calls}", otherwise.expression]))
        if form.bare:
            return Grammar("tools", lark.either([f"({trigger})? {calls}", r"/\s*[^\s{](?s:.*)/"]))
        return Grammar("tools", lark.either([f"{speller.through(form.trigger)} {calls}", lark.ANY_TEXT]))

    def _call(self, name: str, parameters: dict[str, Any], form: ToolFormat, speller: lark.Speller) -> str:
        """It has its tail only if the form is XML, where JSON stands in if only that can hold it to its schema."""
        tool = self.tools[name]
        in_json = f"{speller.literal(form.head % name)} {lark.json_value(parameters, lenient=not tool.strict)}"
        if not form.xml:
            return in_json
        in_xml = xml_calls.call_grammar(name, parameters, not tool.strict, speller)
        return in_xml or f"{in_json} {speller.literal(form.tail)}"


def read_offer(given: Any, choice: Any, parallel: bool) -> Offer | None:
    tools: dict[str, Tool] = {}
    for item in checks.items("tools", given or (), MAX_TOOLS):
        name, function = _function("each of tools", item)
        if name in tools:
            raise RequestError(f"tools names {checks.shown(name)} twice")
        parameters = json_object(f"parameters of the tool {name}", function.get("parameters") or _NO_ARGUMENTS)
        strict = checks.switch("a tool's strict", function.get("strict", False))
        tools[name] = Tool({"type": "function", "function": function}, {"type": "object"} | parameters, strict)
    if choice in (None, "auto", "none"):
        return Offer(tools, choice or "auto", list(tools), parallel) if tools else None
    if not tools:
        raise RequestError("tool_choice asks for a call, but there are no tools")
    if choice == "required":
        return Offer(tools, choice, list(tools), parallel)
    if isinstance(choice, str):
        raise RequestError(f"tool_choice must be none, auto, required or a function, not {checks.shown(choice)}")
    if choice.get("type") != "allowed_tools":
        return Offer(tools, "required", [_chosen(choice, tools)], False)
    subset = checks.fields("tool_choice.allowed_tools", choice.get("allowed_tools"))
    names = [_chosen(item, tools) for item in checks.items("allowed_tools.tools", subset.get("tools"), MAX_TOOLS)]
    if not names or subset.get("mode") not in ("auto", "required"):
        raise RequestError("tool_choice.allowed_tools needs at least one tool, and the mode auto or required")
    return Offer(tools, subset["mode"], list(dict.fromkeys(names)), parallel)


def _chosen(given: Any, tools: dict[str, Tool]) -> str:
    name, _ = _function("tool_choice", given)
    if name not in tools:
        raise RequestError(f"tool_choice names {checks.shown(name)}, which is not among the tools")
    return name


def _function(field: str, given: Any) -> tuple[str, dict[str, Any]]:
    item = checks.fields(field, given)
    if item.get("type", "function") != "function":
        raise RequestError(f"{field} must have the type function, not {checks.shown(item['type'])}")
    function = checks.fields(f"function in {field}", item.get("function"))
    name = checks.text(f"function.name in {field}", function.get("name"), MAX_NAME_LENGTH)
    if not name or json.dumps(name, ensure_ascii=False) != f'"{name}"' or name != name.strip():
        raise RequestError(f"function.name in {field} must be a plain name, not {checks.shown(name)}")
    return name, function
