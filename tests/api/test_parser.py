"""Reasoning, content and calls in each family's format, however the text is cut."""

import itertools
import json
import random

import pytest

from forerun.api import reasoning, tools
from forerun.api.parser import MAX_JSON_DEPTH, AnswerParser, Call
from forerun.api.reasoning import Thinking
from tests.api.families import TOOLS

TRICKY = {"city": 'a"}\\</tool_call>{[é\\'}
GET = json.dumps({"name": "get", "arguments": TRICKY})
TIME = '{"name": "get_time", "arguments": {}}'
BOTH = [("get", TRICKY), ("get_time", {})]
XML = "<parameter=city>\n12\n</parameter>\n<parameter=days>\n3\n</parameter>\n"

# The format, the text, and then its reasoning, content and calls.
CASES = [
    ("qwen", "<think>\na < b\n\nc\n</think>\n\n  Hi </think> \n", "a < b\n\nc", "  Hi </think> \n", []),
    ("qwen", " \n<thin", "", " \n<thin", []),
    ("qwen", "<think>cut </thi", "cut </thi", "", []),
    ("qwen", "<think>cut \n", "cut \n", "", []),
    ("qwen", f"<think><tool_call>{TIME}</think>", f"<tool_call>{TIME}", "", []),
    ("qwen", f"Sure.\n<tool_call>\n{GET}\n</tool_call>\n<tool_call>\n{TIME}\n</tool_call>\n", "", "Sure.", BOTH),
    ("qwen", f"<tool_call>[{GET}, {TIME}]</tool_call> Done", "", "Done", BOTH),
    ("qwen", f"<tool_call>{TIME}", "", "", BOTH[1:]),
    ("qwen", '<tool_call>{"name": "get", "arguments": "{\\"days\\": 1}"}</tool_call>', "", "", [("get", {"days": 1})]),
    (
        "qwen",
        f"<tool_call>\n<function=get>\n{XML}</function>\n</tool_call>",
        "",
        "",
        [("get", {"city": "12", "days": 3})],
    ),
    ("qwen", f"<tool_call>{{oops}}</tool_call>\n<tool_call>{TIME}", "", "<tool_call>{oops}</tool_call>", BOTH[1:]),
    ("qwen", "a <tool_call>\n" + GET[:-3], "", None, []),
    ("qwen", '<tool_call>{"name": "other"}</tool_call>', "", None, []),
    ("qwen", '<tool_call>{"name": "get", "arguments": {"days": 1e999}}', "", None, []),
    ("qwen", "<tool_call><function=get><parameter=a>1", "", None, []),
    ("qwen", '<tool_call>{"name": "get", "arguments": {"city": "\\ud800"}}', "", None, []),
    ("qwen", TIME, "", None, []),
    ("llama3", f"{GET}; {TIME}".replace("arguments", "parameters"), "", "", BOTH),
    ("llama3", f"<|python_tag|>{TIME}", "", "", BOTH[1:]),
    ("llama3", ' {"name": "Ada"} is JSON', "", None, []),
    ("llama3", f"Write {TIME}", "", None, []),
    ("mistral", f"[TOOL_CALLS] [{GET}, {TIME}]", "", "", BOTH),
    ("mistral", f"So[TOOL_CALLS]get[ARGS]{json.dumps(TRICKY)}[TOOL_CALLS]get_time[CALL_ID]a[ARGS]{{}}", "", "So", BOTH),
]


def parse(name, deltas, thinking=Thinking.POSSIBLE, parallel=True):
    offer = tools.read_offer(TOOLS, "auto", parallel)
    parser = AnswerParser(reasoning.FORMATS["qwen3"], thinking, tools.FORMATS[name], offer)
    parts = [part for at, delta in enumerate(deltas, 1) for part in parser.feed(delta, at == len(deltas))]
    texts = ("".join(part.text for part in parts if part.kind == kind) for kind in ("reasoning", "content"))
    return *texts, [(part.name, json.loads(part.arguments)) for part in parts if isinstance(part, Call)]


def cut(text, edges):
    return [text[start:end] for start, end in itertools.pairwise([0, *sorted(edges), len(text)])]


@pytest.mark.parametrize(("name", "text", "thought", "content", "calls"), CASES)
def test_each_format_wherever_it_is_cut(name, text, thought, content, calls):
    """A content of None stands for the whole text."""
    chance, places = random.Random(0), range(len(text) + 1)
    ways = [[], places, *([at] for at in places), *(chance.sample(places, chance.randint(2, 7)) for _ in range(100))]
    for edges in ways:
        assert parse(name, cut(text, edges)) == (thought, text if content is None else content, calls)


def test_every_possible_cutting_of_a_short_answer():
    text = "a </think>\nb "
    for chosen in itertools.product([False, True], repeat=len(text) - 1):
        deltas = cut(text, itertools.compress(itertools.count(1), chosen))
        assert parse("qwen", deltas, Thinking.OPEN) == ("a", "b ", [])


@pytest.mark.parametrize("name", tools.FORMATS)
def test_any_jumble_parses_the_same_streamed_as_whole(name):
    chance = random.Random(1)
    bits = ["<think>", "</think>", tools.FORMATS[name].trigger, "</tool_call>", "<function=get>", "</function>", XML]
    bits += [GET, TIME, "get[ARGS]", *'{}[]"\\ \n;a<']
    called = 0
    for _ in range(400):
        text = "".join(chance.choices(bits, [1, 1, 6] + [1] * (len(bits) - 3), k=8))
        whole = parse(name, [text])
        assert parse(name, list(text)) == whole
        called += bool(whole[2])
    assert called > 20


def test_text_is_given_out_as_soon_as_it_is_safe():
    offer = tools.read_offer(TOOLS, "auto", True)
    parser = AnswerParser(reasoning.FORMATS["qwen3"], Thinking.OPEN, tools.TAGGED, offer)
    given = ["".join(part.text for part in parser.feed(text, False)) for text in ("a <", "/think>b <t", "ag")]
    assert given == ["a", "b", " <tag"]


def test_without_parallel_calls_only_the_first_counts():
    assert parse("mistral", [f"[TOOL_CALLS][{GET}, {TIME}]"], parallel=False) == ("", "", BOTH[:1])


@pytest.mark.parametrize(("depth", "call_count"), [(MAX_JSON_DEPTH, 1), (MAX_JSON_DEPTH + 1, 0), (100_000, 0)])
def test_call_nested_beyond_the_depth_limit_stays_in_the_content(depth, call_count):
    text = '[TOOL_CALLS]get[ARGS]{"a": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"
    _, content, calls = parse("mistral", [text])
    assert (content, len(calls)) == ("" if call_count else text, call_count)
