"""Random responses in random splits: the parts are those of the whole text, lose nothing, and take linear work."""

import itertools
import json
import os
import random
import re
import sys

import pytest

from forerun.api import parser, reasoning, tools
from forerun.api.reader import Reader
from forerun.api.reasoning import Thinking
from tests.api.families import TOOLS

SCALE = int(os.environ.get("FUZZ_SCALE", 1))
SEED = int(os.environ.get("FUZZ_SEED", 0))

OFFER = tools.read_offer(TOOLS, "auto", True)
MARKERS = [
    "<think>",
    "</think>",
    "[THINK]",
    "[/THINK]",
    "<tool_call>",
    "</tool_call>",
    "<|python_tag|>",
    "[TOOL_CALLS]",
]
SYNTAX = ["<function=get>", "</function>", "<parameter=days>", "</parameter>", "get", "[ARGS]", *'{}[]"\\;,<> \n\x1c']
SCALARS = [
    "1",
    "-0.5",
    "1e999",
    "NaN",
    "null",
    "True",
    "9" * 30,
    "9" * 5000,
    r'"\ud800"',
    r'"\ud83d\ude42"',
    r'"}\"\\"',
]

# Every fragment of prose or payload is a distinct CJK character, so that the parts must contain each exactly once.
FIRST_LABEL = 0x4E00
LABEL_PATTERN = re.compile("[\u4e00-\u9fff]")


def generate_value(rng, labels):
    depth = rng.choice([0] * 12 + [1, 2, 120, 127, 950, 3000])
    return "[" * depth + rng.choice([*SCALARS, *[f'"{next(labels)}"'] * 12]) + "]" * depth


def generate_call(rng, labels):
    name, value = rng.choice(["get", "get", "get_time", "unknown"]), generate_value(rng, labels)
    arguments = f'{{"days": {value}}}'
    call = rng.choice(
        [
            f'{{"name": "{name}", "arguments": {arguments}}}',
            f'[{{"name": "{name}", "parameters": {json.dumps(arguments, ensure_ascii=False)}}}]',
            f"<function={name}>\n<parameter={rng.choice(['days', 'city'])}>\n{value}\n</parameter>\n</function>",
            f"{name}{rng.choice(['', '[CALL_ID]a1'])}[ARGS]{arguments}",
        ]
    )
    if rng.random() < 0.2:
        index = rng.randrange(len(call))
        return call[:index] + rng.choice(["", *SYNTAX]) + call[index + 1 :]
    return call


def generate_response(rng, trigger):
    labels = map(chr, itertools.count(FIRST_LABEL))
    generators = [
        lambda: next(labels),
        lambda: rng.choice(SYNTAX),
        lambda: rng.choice(MARKERS)[: rng.choice([3, None, None])],
        lambda: rng.choice([trigger, trigger, trigger + "\n", ""]) + generate_call(rng, labels),
    ]
    return "".join(rng.choice(generators)() for _ in range(rng.randint(0, 8)))


def parse_deltas(config, deltas):
    """Return the parts in order, with adjacent text of one kind joined."""
    response_parser = parser.AnswerParser(*config)
    parts = [
        part for index, delta in enumerate(deltas, 1) for part in response_parser.feed(delta, index == len(deltas))
    ]
    joined = []
    for kind, group in itertools.groupby(parts, lambda part: part.kind):
        adjacent = list(group)
        joined += adjacent if kind == "call" else [parser.Text(kind, "".join(part.text for part in adjacent))]
    return joined


def split_text(text, cuts):
    return [text[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), len(text)])]


def test_every_split_gives_the_same_parts_and_loses_no_text():
    rng, call_count = random.Random(SEED), 0
    for _ in range(1200 * SCALE):
        tool_format = rng.choice(list(tools.FORMATS.values()))
        reasoning_format = rng.choice([None, *reasoning.FORMATS.values()])
        config = (reasoning_format, rng.choice(list(Thinking)), tool_format, rng.choice([OFFER] * 5 + [None]))
        text = generate_response(rng, tool_format.trigger)
        parts = parse_deltas(config, [text])
        for cut_count in (1, 8, min(len(text), 200)):
            deltas = split_text(text, rng.choices(range(len(text) + 1), k=cut_count))
            assert parse_deltas(config, deltas) == parts, deltas

        output = "".join(part.arguments if part.kind == "call" else part.text for part in parts).encode().decode()
        calls = [part for part in parts if part.kind == "call"]
        assert all(call.name in OFFER.allowed and isinstance(json.loads(call.arguments), dict) for call in calls)
        call_count += len(calls)
        if not calls and (reasoning_format is None or config[1] is Thinking.OVER):
            assert output == text
        elif not calls:
            pattern = rf"(?s)(?:\s*{re.escape(reasoning_format.opening)}){'?' * (config[1] is Thinking.OPEN)}\s*"
            pattern += rf"(.*?)(?:\s*{re.escape(reasoning_format.closing)}\n*(.*))?"
            match = re.fullmatch(pattern, text)
            assert output == ("".join(match.groups("")) if match else text)
        elif not re.search(r'\[CALL_ID\](?!a1\[ARGS\])|"name"(?!: "\w+", "(arguments|parameters)": )', text):
            # A call's id and unknown keys are dropped, and so is whatever a mutation has moved into them.
            assert LABEL_PATTERN.findall(output) == LABEL_PATTERN.findall(text), text
    assert call_count > 100 * SCALE


def measure_work(config, deltas, monkeypatch):
    """Return the number of function calls, and the number of characters copied into the reader's buffer."""
    work = [0, 0]

    class CountingReader(Reader):
        def __setattr__(self, name, value):
            work[1] += len(value) if isinstance(value, str) else 0
            super().__setattr__(name, value)

    def count_call(frame, event, argument):
        work[0] += event in ("call", "c_call")

    monkeypatch.setattr(parser, "Reader", CountingReader)
    previous_profiler = sys.getprofile()
    sys.setprofile(count_call)
    try:
        parse_deltas(config, deltas)
    finally:
        sys.setprofile(previous_profiler)
    return work


@pytest.mark.parametrize("delta_length", [3, 10**9])
def test_work_is_linear_in_the_text(delta_length, monkeypatch):
    rng = random.Random(SEED)
    offer = tools.read_offer([*TOOLS, *({"function": {"name": f"f{index}"}} for index in range(1000))], "auto", True)
    for _ in range(40 * SCALE):
        tool_format = rng.choice(list(tools.FORMATS.values()))
        fragments = [
            *[tool_format.trigger] * 9,
            *MARKERS,
            *SYNTAX,
            "9",
            '{"name": "get"}',
            '{"name": "get", "arguments": ',
        ]
        prefix, unit = ("".join(rng.choices(fragments, k=rng.randint(1, 3))) for _ in range(2))
        text = prefix + unit * (1500 // len(unit))
        deltas = split_text(text, range(0, len(text), delta_length))
        config = (reasoning.FORMATS["qwen3"], Thinking.POSSIBLE, tool_format, offer)
        call_count, copied_length = measure_work(config, deltas, monkeypatch)
        assert call_count < 50 * len(text), (prefix, unit)
        # The buffer holds at most one delta, and the lookahead for a tool's name.
        assert copied_length <= len(text) + len(deltas) * (tools.MAX_NAME_LENGTH + 20), (prefix, unit)
