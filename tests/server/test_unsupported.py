"""Fields that would change the output are implemented or refused."""

import httpx
import pytest

from tests.api.scripted import TOKENIZER

MESSAGES = {"messages": [{"role": "user", "content": "Hello"}]}
BODIES = {
    "/v1/chat/completions": MESSAGES,
    "/v1/completions": {"prompt": "Hello"},
    "/v1/messages": MESSAGES,
    "/generate": {"text": "Hello"},
}
# Each field has a value that changes the output, and a neutral value.
FIELDS = {
    "bad_words": (["a"], []),
    "allowed_token_ids": ([0], None),
    "use_beam_search": (True, False),
    "length_penalty": (0, 1.0),
    "truncate_prompt_tokens": (3, None),
    "include_stop_str_in_output": (True, False),
    "prompt_logprobs": (0, None),
    "thinking_token_budget": (0, -1),
    "add_generation_prompt": (False, True),
    "guided_choice": (["a"], None),
    "lora_path": (["a", None], [None, None]),
    "session_params": ({"id": "a"}, {}),
    "grammar": ('root ::= "a"', ""),
    "typical_p": (0.9, 1),
    "mirostat": (2, 0),
    "dry_multiplier": (0.8, 0.0),
    "repeat_penalty": (1.1, 1.0),
    "n_predict": (5, -1),
    "max_new_tokens": (128, None),
    "do_sample": (False, True),
    "watermark": (True, {"enabled": False}),
    "modalities": (["text", "audio"], ["text"]),
    "verbosity": ("low", "medium"),
    "mcp_servers": ([{"name": "a"}], []),
    "context_management": ({"edits": [{"type": "clear_tool_uses"}]}, {"edits": [{"keep": "all"}]}),
}
METADATA = {"user": "a", "metadata": {"a": "b"}, "cache_prompt": True, "mirostat_tau": 5, "not_a_known_field": 1}


@pytest.fixture
def server(scripted):
    url, core = scripted()
    with httpx.Client(base_url=url) as client:
        yield client, core


def assert_refused(client, route, name, value):
    response = client.post(route, json=BODIES.get(route, MESSAGES) | {name: value})
    assert response.status_code == 400, (route, name)
    assert response.json()["error"]["message"].startswith(name)


def test_every_route_refuses_significant_values_and_accepts_neutral_ones(server):
    client, core = server
    neutral_fields = {name: neutral for name, (_, neutral) in FIELDS.items()}
    for route, body in BODIES.items():
        for name, (significant, _) in FIELDS.items():
            assert_refused(client, route, name, significant)
        assert client.post(route, json=body | neutral_fields | METADATA).status_code == 200
    assert len(core.jobs) == len(BODIES)


def test_fields_of_another_route_are_refused(server):
    client, core = server
    for route, fields in {
        "/generate": {"temperature": 0, "stop": "a", "regex": "a", "n": 2, "max_tokens": 1, "seed": 0, "logprobs": 1},
        "/v1/completions": {"sampling_params": {"n": 2}, "max_completion_tokens": 1, "add_special_tokens": False},
        "/v1/chat/completions": {"sampling_params": {"n": 2}, "system": "a", "echo": True, "add_special_tokens": True},
        "/v1/messages": {"stop": ["a"], "min_p": 0.1, "ignore_eos": True, "output_config": {"task_budget": {}}},
        "/tokenize": {"add_generation_prompt": False, "continue_final_message": True},
        "/v1/messages/count_tokens": {"mcp_servers": [{"name": "a"}]},
    }.items():
        for name, value in fields.items():
            assert_refused(client, route, name, value)
    assert core.jobs == []


def test_values_implied_by_other_fields_are_accepted(server):
    client, _ = server
    route = "/v1/chat/completions"
    for fields in [
        {"add_generation_prompt": False, "continue_final_message": True},
        {"do_sample": False, "temperature": 0},
        {"max_tokens": 5, "n_predict": 5},
        {"repeat_last_n": 64},
        {"include_stop_str_in_output": True, "no_stop_trim": True, "stop_sequences": ["a"], "stop": ["a"]},
        {"repeat_penalty": 1.1, "repetition_penalty": 1.1},
        {"enable_thinking": False, "chat_template_kwargs": {"enable_thinking": False}},
    ]:
        body = {"messages": [*MESSAGES["messages"], {"role": "assistant", "content": "Hi"}]} | fields
        assert client.post(route, json=body).status_code == 200, fields
    assert client.post(route, json=MESSAGES | {"repeat_last_n": 64, "presence_penalty": 1}).status_code == 400
    assert client.post(route, json=MESSAGES | {"enable_thinking": False}).status_code == 400
    body = {"text": "a", "sampling_params": {"temperature": 0.5}}
    assert [client.post("/generate", json=body | {"temperature": t}).status_code for t in (0.5, 1)] == [200, 400]


def test_adapter_in_model_name_is_refused(scripted):
    url, _ = scripted(served_model_name="org/base:own")
    with httpx.Client(base_url=url) as client:
        for route, body in BODIES.items():
            for model in ("org/base:own:sql", "org/base:own:8b", "org/base:sql-lora", "BASE:adapter"):
                assert_refused(client, route, "model", model)
            for model in ("org/base:own", "org/base:own:latest", "gpt-4o", "llama3:8b", "qwen3:0.6b-q4_K_M"):
                assert client.post(route, json=body | {"model": model}).status_code == 200, model


def test_anthropic_effort_reaches_the_template(scripted, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ reasoning_effort }}|{% for m in messages %}{{ m.content }}{% endfor %}")
    url, core = scripted(chat_template=str(tmp_path / "t.jinja"))
    httpx.post(f"{url}/v1/messages", json=MESSAGES | {"output_config": {"effort": "low"}})
    assert TOKENIZER.decode(core.jobs[0].prompt) == "low|Hello"
