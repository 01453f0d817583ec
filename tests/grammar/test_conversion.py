"""From a request's grammar field to the grammar that the core receives."""

import json
import random
from contextlib import closing
from fractions import Fraction

import jsonschema
import pytest
from llguidance import LLMatcher

from forerun.api import grammars, lark, tools, xml_calls
from forerun.errors import RequestError
from forerun.grammar.sandbox import Sandbox
from tests.grammar.inputs import BYTE_TOKENIZER, is_accepted, make_reference_chain

UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}$"
PERSON = {
    "$defs": {"Name": {"type": "string", "maxLength": 100000, "description": "a" * 200000}},
    "properties": {"id": {"pattern": UUID}, "names": {"items": {"$ref": "#/$defs/Name"}, "minItems": 3}},
    "required": ["id", "names"],
}
TREE = {"properties": {"name": {"type": "string"}, "children": {"items": {"$ref": "#"}}}, "required": ["children"]}
DOUBLING_RULES = "start: /[xy]/ r0\n" + "".join(f"r{i}: r{i + 1} r{i + 1}\n" for i in range(12)) + "r12: /b{900}/"


@pytest.fixture(scope="module")
def context():
    with closing(Sandbox()) as sandbox:
        yield grammars.GrammarContext(lark.Speller({}), sandbox)


def convert(context, field, value):
    grammar = grammars.read_grammar(dict.fromkeys(grammars.FIELDS) | {field: value}, lambda: context)
    return grammar.serialised("", context)


def convert_tool(context, parameters, strict, form=tools.TAGGED):
    offer = tools.read_offer(
        [{"function": {"name": "f", "parameters": parameters, "strict": strict}}], "required", False
    )
    return offer.grammar(form, context, None).serialised("", context)


def test_a_deep_schema_is_refused_in_every_field(context):
    schema = make_reference_chain(2500)
    tag = {"structures": [{"begin": "<f>", "schema": schema}], "triggers": ["<f>"]}
    parameters = {"properties": {"x": {"$ref": "#/$defs/0"}, "y": {"pattern": "a"}}, "$defs": schema["$defs"]}
    for convert_field in (
        lambda: convert(context, "json_schema", schema),
        lambda: convert(context, "structural_tag", tag),
        lambda: convert(context, "ebnf", f"start: %json {json.dumps(schema)}"),
        lambda: convert_tool(context, parameters, strict=False),
    ):
        with pytest.raises(RequestError, match="nested too deeply"):
            convert_field()


def test_no_json_nesting_depth_raises_a_recursion_error(context):
    for depth in range(900, 1000):
        with pytest.raises(RequestError):
            convert(context, "json_schema", '{"items":' * depth + "{}" + "}" * depth)


def test_detecting_lark_syntax_takes_linear_time(context):
    with pytest.raises(RequestError, match="GBNF syntax"):
        convert(context, "ebnf", "\n" * grammars.MAX_GRAMMAR_LENGTH)  # A quadratic search would take hours.


@pytest.mark.parametrize(
    ("field", "value", "is_forcing"),
    [
        ("json_schema", PERSON, True),
        ("json_schema", {"enum": [f"word {index}" for index in range(20000)]}, True),
        ("json_schema", TREE, True),
        ("json_schema", TREE | {"allOf": [{"properties": {"children": {"maxItems": 1}}}]}, False),
        ("json_schema", {"items": {"pattern": "^(b{1000}){1000}$"}}, False),
        ("regex", UUID.strip("^$"), True),
        ("ebnf", 'root ::= "answer: " word{2} # a comment\nword ::= "yes" | [a-z]+', True),
        ("ebnf", 'start: "a:" item* // b: c\n?item[capture]: "b"\n  | ("0".."9" [WORD])\nWORD: /\\/+/i', True),
        ("structural_tag", {"structures": [{"begin": "<f>", "schema": PERSON}], "triggers": ["<f"]}, True),
        ("ebnf", "start: /[xy]/ x\nx: /b{1000}/ x", False),
        ("ebnf", "start: /[xy]/ x{1000}\nx: /b{1000}/", False),
        ("ebnf", "start: /[xy]/ x~1000\nx: /b{1000}/", False),
        ("ebnf", DOUBLING_RULES, False),
        ("ebnf", 'root ::= [xy] x\nx ::= "b"{1000} x', False),
        ("regex", "[xy](b{1000}){1000}", False),
        ("json_schema", {"items": {"const": "b" * 1000}, "minItems": 1000}, False),
        ("json_schema", {"items": {"pattern": "^b*$", "minLength": 1000}, "minItems": 1000}, False),
        ("json_schema", {"additionalProperties": {"const": "b" * 9000}, "required": list("abcdefghijklmnop")}, False),
        ("json_schema", {"properties": {"default": {"$ref": "#"}}, "required": ["default"]}, False),
    ],
)
def test_forcing_is_disabled_where_a_forced_run_can_be_long(context, field, value, is_forcing):
    assert ("no_forcing" not in convert(context, field, value)) == is_forcing


@pytest.mark.parametrize("value_type", ["string", "integer"])
def test_xml_parameters_that_share_a_definition_take_linear_work(context, monkeypatch, value_type):
    count, checked_schemas, is_string = 500, [], xml_calls._is_string
    monkeypatch.setattr(xml_calls, "_is_string", lambda schema: checked_schemas.append(schema) or is_string(schema))
    options = [{"type": value_type}, *({"const": index} for index in range(count))]
    properties = {f"p{index}": {"$ref": "#/$defs/Value"} for index in range(count)}
    parameters = {"properties": properties, "$defs": {"Value": {"anyOf": options}}}
    if value_type == "string":
        convert_tool(context, parameters, True, tools.format_for("qwen", "<function="))
    else:
        with pytest.raises(RequestError, match="request's grammar is longer than the limit"):
            convert_tool(context, parameters, True, tools.format_for("qwen", "<function="))
    assert len(checked_schemas) < 4 * count


def test_string_parameters_are_found_through_reference_cycles():
    definitions = {
        "A": {"anyOf": [{"$ref": "#/$defs/B"}, {"type": ["string", "null"]}]},
        "B": {"oneOf": [{"$ref": "#/$defs/A"}, {"$ref": "#/$defs/C"}]},
        "C": {"anyOf": [{"$ref": "#/$defs/C"}, {"type": "integer"}]},
    }
    properties = {name: {"$ref": f"#/$defs/{name}"} for name in "ABC"} | {"any": True, "list": {"type": "array"}}
    assert xml_calls.find_non_string_parameters({"properties": properties, "$defs": definitions}) == {"C", "list"}


def test_tool_grammars_keep_forcing(context):
    for form in (*tools.FORMATS.values(), tools.format_for("qwen", "<function=")):
        assert "no_forcing" not in convert_tool(context, PERSON, False, form)


@pytest.mark.parametrize(
    "schema",
    [
        {"const": 2**53 + 1},
        {"properties": {"default": {"enum": [1, {"a": [-(2**53) - 1]}]}}},
        {"type": "integer", "minimum": 2**53 + 1, "maximum": 2**53 + 1},
        {"type": "integer", "exclusiveMinimum": 2**53},
        {"type": "number", "minimum": 0, "maximum": 2**60},
        {"type": "integer", "multipleOf": 10**9},
        {"type": "integer", "allOf": [{"multipleOf": 65537}, {"multipleOf": 65539}]},
    ],
)
def test_a_number_that_would_be_rounded_is_refused_unless_the_tool_is_lenient(context, schema):
    with pytest.raises(RequestError, match=r"The schema's \w+ of .* cannot be enforced"):
        convert(context, "json_schema", schema)
    with pytest.raises(RequestError, match="The schema's"):
        convert(context, "ebnf", f'start: "%json {{" value\nvalue: %json {json.dumps(schema)}')
    parameters = {"properties": {"x": schema}}
    with pytest.raises(RequestError, match="The schema's"):
        convert_tool(context, parameters, strict=True)
    assert LLMatcher.validate_grammar(convert_tool(context, parameters, strict=False)) == ""


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "integer", "minimum": 0, "maximum": 2**63 - 1}, str(2**63 - 1)),
        ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, "5"),
        ({"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1}, str(1 - 2**53)),
        ({"const": 10**18}, str(10**18)),
        ({"properties": {"const": {"default": 2**53 + 1}}}, "{}"),
        ({"type": "number", "multipleOf": 0.01}, "1.25"),
    ],
)
def test_exact_numbers_are_still_accepted(context, schema, text):
    assert is_accepted(LLMatcher(BYTE_TOKENIZER, convert(context, "json_schema", schema)), text)


def test_large_integers_are_enforced_exactly_or_refused():
    rng, enforced_count = random.Random(0), 0
    keywords = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "const", "multipleOf"]
    for _ in range(600):
        bases = [2**32, 2**53, 2**54, 10**16, 2**59, 10**18, 2**63, 10**19, rng.randrange(2**50) << 9]
        number = rng.choice([1, -1]) * rng.choice(bases) + rng.choice([0, 0, 0, -2, -1, 1, 2])
        schema = {"type": rng.choice(["integer", "number"]), rng.choice(keywords): number}
        try:
            matcher = LLMatcher(BYTE_TOKENIZER, f"start: {lark.json_value(schema)}", log_level=0)
        except RequestError:
            continue
        if matcher.is_error() or schema.get("multipleOf", 1) < 0:
            continue
        enforced_count += 1
        for value in (*range(number - 3, number + 4), int(Fraction(repr(float(number)))), 2 * number):
            if "multipleOf" in schema:
                is_valid = value % number == 0
            else:
                is_valid = jsonschema.Draft202012Validator(schema).is_valid(value)
            if abs(value) < 2**63 or not is_valid:
                assert is_accepted(matcher, str(value)) == is_valid, (schema, value)
    assert enforced_count > 100
