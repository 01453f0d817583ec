"""Random and mutated grammars, from a request's field to sampled text.

A grammar is either refused with a RequestError or compiles. Text that an unmutated one accepts must satisfy an
independent validator.
"""

import json
import os
import random
import re
from contextlib import closing
from decimal import Decimal

import jsonschema
import numpy as np
import pytest

from forerun.api import grammars, lark, tools
from forerun.engine.grammar import Constraint
from forerun.errors import RequestError
from forerun.grammar import operations
from forerun.grammar.sandbox import Sandbox
from tests import tiny

CASE_COUNT = 25 * int(os.environ.get("FUZZ_SCALE", 1))
SEED = int(os.environ.get("FUZZ_SEED", 0))

NUMBERS = [0, 1, 2, 3, 7, -5, 100, 2**31, 2**53 - 1, 2**53 + 1, -(2**53), 10**18, 2**63 - 1, 2**64, 10**400]
JUNK_VALUES = [None, True, -1, 1.5, 1e308, float("nan"), "", "#", "\ud800", "(", [], [[]], {}, {"$ref": "#"}, 10**30]
JUNK_TEXTS = [*"()[]{}|*+?\\/\"'~&:#<>\n\0é", "{99999999999}", "::=", "%json ", "%lark {", "<|end|>", "\ud800", "start"]
NAMES = ["a", "b", "enum", "pattern", "properties", "$ref", "x>y", 'q"', "é", "<|start|>"]
TOOL_FORMATS = [*tools.FORMATS.values(), tools.format_for("qwen", "<function=")]


def generate_expression(rng, depth=3):
    """Return one language as a regex, and as an expression that is both GBNF and Lark."""
    if not depth or rng.random() < 0.2:
        word = "".join(rng.choices("ab0 ", k=rng.randint(1, 3)))
        return word, f'"{word}"'
    patterns, expressions = zip(*(generate_expression(rng, depth - 1) for _ in range(rng.randint(1, 3))), strict=True)
    separator, repeat = rng.choice(["", "|"]), rng.choice(["", "", "?", "{2}", "{1,3}", "*" if depth == 1 else ""])
    return f"({separator.join(patterns)}){repeat}", f"({f' {separator} '.join(expressions)}){repeat}"


def generate_schema(rng, depth=3):
    match rng.randrange(9 if depth else 4):
        case 0:
            keywords = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"]
            return {"type": "integer"} | {name: rng.choice(NUMBERS) for name in rng.sample(keywords, rng.randint(0, 2))}
        case 1:
            return {"type": "string"} | rng.choice(
                [{"maxLength": 3}, {"pattern": f"^{generate_expression(rng, 2)[0]}$"}]
            )
        case 2:
            return {"enum": rng.sample([*NUMBERS, *NAMES, None, [2**53 + 1], {"a": 1}], 2)}
        case 3:
            return {"type": rng.choice(["boolean", "null"])}
        case 4:
            return {
                "type": "array",
                "items": generate_schema(rng, depth - 1),
                "minItems": rng.randint(0, 2),
                "maxItems": 3,
            }
        case 5:
            return {rng.choice(["anyOf", "allOf"]): [generate_schema(rng, depth - 1) for _ in range(2)]}
        case 6:
            return {"$ref": "#/$defs/shared"}
    return generate_object_schema(rng, depth)


def generate_object_schema(rng, depth=3):
    properties = {name: generate_schema(rng, depth - 1) for name in rng.sample(NAMES, rng.randint(0, 3))}
    required = [name for name in properties if rng.random() < 0.7]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def mutate_text(rng, text):
    start = rng.randrange(len(text) + 1)
    return text[:start] + rng.choice(JUNK_TEXTS) * rng.choice([1, 1, 1, 2, 3000]) + text[start + rng.randint(0, 2) :]


def mutate_value(rng, value):
    if isinstance(value, dict) and value and rng.random() < 0.85:
        key = rng.choice(list(value))
        return value | {key: mutate_value(rng, value[key])}
    if isinstance(value, list) and value and rng.random() < 0.85:
        return [mutate_value(rng, value[0]), *value[1:]]
    return mutate_text(rng, value) if isinstance(value, str) and rng.random() < 0.7 else rng.choice(JUNK_VALUES)


def generate_case(rng, field):
    """Return a value for `field`, and a predicate for the text that it allows."""
    pattern, expression = generate_expression(rng)
    schema = generate_object_schema(rng) | {"$defs": {"shared": generate_schema(rng, 0)}}

    def is_valid_json(text):
        return jsonschema.Draft202012Validator(schema).is_valid(json.loads(text, parse_float=Decimal))

    def is_valid_tagged_text(text):
        return all(map(is_valid_json, re.findall(r"@f(.*?)\n", text)))

    def is_valid_call(text):
        arguments = re.search(r'"(?:arguments|parameters)": (.*)\}', text)
        return "<function=f>" in text or is_valid_json(arguments[1])

    return {
        "json_schema": (schema, is_valid_json),
        "regex": (pattern, lambda text: re.fullmatch(pattern, text)),
        "gbnf": (f"root ::= item\nitem ::= {expression}", lambda text: re.fullmatch(pattern, text)),
        "lark": (f"start: ITEM\nITEM: {expression}", lambda text: re.fullmatch(pattern, text)),
        "structural_tag": (
            {"structures": [{"begin": "@f", "schema": schema, "end": "\n"}], "triggers": ["@"]},
            is_valid_tagged_text,
        ),
        "tools": ([{"function": {"name": "f", "parameters": schema, "strict": True}}], is_valid_call),
    }[field]


def convert_field(rng, field, value, context):
    if field == "tools":
        grammar = tools.read_offer(value, "required", False).grammar(rng.choice(TOOL_FORMATS), context, None)
    else:
        values = dict.fromkeys(grammars.FIELDS) | {"ebnf" if field in ("gbnf", "lark") else field: value}
        grammar = grammars.read_grammar(values, lambda: context)
    return grammar.serialised("", context) if grammar else 'start: "a"'


def sample_tokens(rng, constraint):
    """Return None if the grammar fails, or does not end within 150 tokens."""
    tokens = []
    while len(tokens) < 150:
        tokens.append(int(rng.choice(np.flatnonzero(np.unpackbits(constraint.compute_root_mask(), bitorder="little")))))
        if finish := constraint.commit(tokens[-1]):
            return [token for token in tokens if token != tiny.END] if finish == "grammar" else None
    return None


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    directory, tokenizer = tmp_path_factory.mktemp("tokenizer"), tiny.byte_tokenizer()
    tokenizer.save_pretrained(directory)
    tokenizer_args = str(directory / "tokenizer.json"), tiny.VOCABULARY, [tiny.END]
    speller = lark.Speller(tokenizer.get_added_vocab())
    with closing(Sandbox(tokenizer_args)) as sandbox:
        yield grammars.GrammarContext(speller, sandbox), operations.load_tokenizer(*tokenizer_args), tokenizer


@pytest.mark.parametrize("field", ["json_schema", "regex", "gbnf", "lark", "structural_tag", "tools"])
def test_a_grammar_is_refused_or_enforced(environment, field):
    context, grammar_tokenizer, tokenizer = environment
    compiled_count = 0
    for case_index in range(CASE_COUNT):
        rng = random.Random(f"{SEED}/{field}/{case_index}")
        value, is_valid = generate_case(rng, field)
        if is_mutated := case_index % 2:
            value = mutate_value(rng, value)
        try:
            grammar = convert_field(rng, field, value, context)
            context.sandbox.submit("measure_compilation", grammar).result()
        except RequestError:
            continue
        compiled_count += 1
        tokens = sample_tokens(rng, Constraint(operations.compile_grammar(grammar_tokenizer, grammar), tiny.VOCABULARY))
        if tokens is not None and not is_mutated:
            assert is_valid(tokenizer.decode(tokens)), (case_index, value, tokenizer.decode(tokens))
    assert compiled_count > CASE_COUNT // 8
