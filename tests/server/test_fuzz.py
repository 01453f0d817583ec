"""Requests generated from the server's own OpenAPI description, and good ones with one value replaced."""

import copy
import json
import random

import httpx
import hypothesis
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error

from tests.api.families import TOOLS, WEATHER

CALL = {"id": "a", "type": "function", "function": {"name": "get", "arguments": "{}"}}
TEXT = {"type": "text", "text": "a"}
TAG = {"type": "structural_tag", "triggers": ["<"], "structures": [{"begin": "<a", "schema": {}, "end": ">"}]}
BLOCKS = [TEXT, {"type": "thinking", "thinking": "a"}, {"type": "tool_use", "id": "a", "name": "get", "input": {}}]
GOOD = {
    "/v1/chat/completions": {
        "messages": [{"role": "user", "content": [TEXT]}, {"role": "assistant", "content": "a", "tool_calls": [CALL]}],
        "tools": TOOLS[1:],
        "tool_choice": {"type": "function", "function": {"name": "get_time"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
        "chat_template_kwargs": {"enable_thinking": True},
        "continue_final_message": False,
    },
    "/v1/completions": {"prompt": [[1], "a"], "echo": True, "response_format": TAG, "stop_regex": ["a"], "stop": ["b"]},
    "/v1/messages": {
        "system": [TEXT],
        "messages": [
            {"role": "assistant", "content": BLOCKS},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [TEXT]}]},
        ],
        "tools": [{"type": "custom", "name": "get", "strict": True, "input_schema": {"properties": {}}}],
        "tool_choice": {"type": "any"},
        "thinking": {"type": "enabled"},
        "output_config": {"format": {"type": "json_schema", "schema": WEATHER}},
    },
    "/generate": {
        "input_ids": [[1], [2]],
        "sampling_params": [{"ebnf": 'root ::= "a"'}, {"regex": "a", "logit_bias": {"1": 1}}],
        "return_logprob": [True, False],
        "token_ids_logprob": [[1], None],
        "logprob_start_len": [0, -1],
        "rid": ["a", "b"],
    },
}
ODD = [None, True, 0, -1, 10**30, 0.5, float("nan"), "", "\ud800", "%s\x00", [], [[]], [None], {}, {"type": []}]


def places(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield (*path, key)
        yield from places(item, (*path, key))


def test_schemathesis_finds_no_server_error(family):
    url, core, _, _ = family("qwen", enable_metrics=True)
    for result in schemathesis.openapi.from_url(f"{url}/openapi.json").get_all_operations():
        operation = result.ok()
        modes = schemathesis.GenerationMode if operation.body else [schemathesis.GenerationMode.POSITIVE]

        @hypothesis.seed(0)
        @hypothesis.settings(
            max_examples=20, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
        )
        @hypothesis.given(hypothesis.strategies.one_of([operation.as_strategy(generation_mode=m) for m in modes]))
        def check(case):
            case.call_and_validate(checks=[not_a_server_error])

        check()
    assert core.jobs


@pytest.mark.parametrize("route", GOOD)
def test_an_odd_value_anywhere_is_served_or_refused(family, route):
    url, _, _, _ = family("qwen")
    chance = random.Random(0)
    with httpx.Client(base_url=url, headers={"Content-Type": "application/json"}) as client:
        assert client.post(route, json=GOOD[route]).status_code == 200
        for *parents, last in places(GOOD[route]):
            for odd in chance.sample(ODD, 4):
                body = inner = copy.deepcopy(GOOD[route])
                for key in parents:
                    inner = inner[key]
                inner[last] = odd
                assert client.post(route, content=json.dumps(body)).status_code in (200, 400), (parents, last, odd)
