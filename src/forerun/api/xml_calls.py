"""The arguments of Qwen's XML calls. Strings have no quotes there, so only a tool's schema tells "1" from 1."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

from forerun.api import lark

FUNCTION, FUNCTION_END = "<function=", "</function>"
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"

_DEFINITIONS = ("$defs", "definitions")
_NOTES = {"title", "description", "default", "examples", "$schema", "$comment", *_DEFINITIONS}
_BRANCHING = {"anyOf", "$ref"}
_MAX_BRANCH_COUNT = 32  # searched for a parameter's string alternative, before the call's grammar falls back to JSON


def find_non_string_parameters(root: dict[str, Any]) -> set[str]:
    """Return the names of the properties that have no string alternative. Each subschema is visited once."""
    properties = root.get("properties")
    if not isinstance(properties, dict):
        return set()
    parent_ids, schemas = defaultdict[int, list[int]](list), dict[int, Any]()
    pending = list(properties.values())
    while pending:
        if id(schema := pending.pop()) not in schemas:
            schemas[id(schema)] = schema
            for child in _iterate_alternatives(schema, root):
                parent_ids[id(child)].append(id(schema))
                pending.append(child)
    string_ids, pending_ids = set(), [schema_id for schema_id, schema in schemas.items() if _is_string(schema)]
    while pending_ids:
        string_ids.add(schema_id := pending_ids.pop())
        pending_ids += parent_ids.pop(schema_id, ())
    return {key for key, schema in properties.items() if id(schema) not in string_ids}


def call_grammar(name: str, root: dict[str, Any], lenient: bool, speller: lark.Speller) -> str | None:
    """None if the schema says something that a grammar could not hold this form to."""
    properties, required = root.get("properties"), root.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return None
    if root.keys() - _NOTES - {"type", "properties", "required", "additionalProperties"}:
        return None
    if any(not isinstance(key, str) or key not in properties for key in required) or ">" in name + "".join(properties):
        return None
    if re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(root)):
        return None
    parts = [speller.literal(f"{FUNCTION}{name}>\n")]
    non_strings, length = find_non_string_parameters(root), 0
    for key in properties:
        if (value := _value_grammar(root, key, key not in non_strings, lenient, speller)) is None:
            return None
        lark.check_length(length := length + len(value))  # Each JSON value repeats all of the definitions.
        opening, newline = speller.literal(f"{PARAMETER}{key}>\n"), speller.literal("\n")
        parts.append(f"({opening} {value} {newline})" + ("" if key in required else "?"))
    return " ".join([*parts, speller.literal(FUNCTION_END)])


def _value_grammar(
    root: dict[str, Any], key: str, may_be_string: bool, lenient: bool, speller: lark.Speller
) -> str | None:
    """A value and its closing tag."""
    schema, end = root["properties"][key], f"\n{PARAMETER_END}"
    if not may_be_string:
        definitions = {name: root[name] for name in _DEFINITIONS if name in root}
        return f"{lark.json_value(schema | definitions, lenient)} {speller.literal(end)}"
    for branch in islice(_branches(schema, root), _MAX_BRANCH_COUNT):
        if not isinstance(branch, dict):
            return None
        rules = branch.keys() - _NOTES
        if rules & _BRANCHING and len(rules) > 1:
            return None
        if _is_string(branch) and rules == {"type"}:
            return speller.through(PARAMETER_END)
        if _is_string(branch) and rules == {"type", "enum"} and _are_plain(branch["enum"]):
            return lark.either(speller.literal(word + end) for word in branch["enum"])
        if _is_string(branch) or "oneOf" in rules:
            return None
    return None


def _are_plain(words: Any) -> bool:
    return bool(words) and isinstance(words, list) and all(isinstance(w, str) and "<" not in w for w in words)


def _is_string(schema: Any) -> bool:
    types = schema.get("type") if isinstance(schema, dict) else "string"
    return "string" in (types if isinstance(types, list) else [types])


def _branches(schema: Any, root: dict[str, Any]) -> Iterator[Any]:
    """The schema, and then all that it offers as alternatives or refers to."""
    pending, seen = [schema], set()
    while pending:
        if id(schema := pending.pop()) not in seen:
            seen.add(id(schema))
            yield schema
            pending += reversed(list(islice(_iterate_alternatives(schema, root), _MAX_BRANCH_COUNT)))


def _iterate_alternatives(schema: Any, root: dict[str, Any]) -> Iterator[Any]:
    """Yield the target of the schema's `$ref`, and then its `anyOf` or `oneOf` options from last to first."""
    if isinstance(schema, dict):
        if isinstance(reference := schema.get("$ref"), str):
            yield _look_up(root, reference.split("/")[1:])
        if isinstance(options := schema.get("anyOf", schema.get("oneOf")), list):
            yield from reversed(options)


def _look_up(value: Any, path: list[str]) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value
