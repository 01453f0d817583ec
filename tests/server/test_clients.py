"""What clients send and do, against a scripted core."""

import json
import socket
import sys

import httpx
import openai
import pytest

from forerun.server.listener import MAX_BODY_BYTES
from tests.api.scripted import TOKENIZER, eventually, ids
from tests.server.launch import events
from tests.tiny import END

# The client marks its completions call as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
BODIES = {CHAT: HELLO, COMPLETIONS: {"prompt": "Hello"}, "/generate": {"text": "Hello"}}
TOOL = {"type": "function", "function": {"name": "f"}}
LONG_STOPS = [f"{index:0256}" for index in range(32)]
BAD_CALL = {"function": {"name": "f", "arguments": "{"}}
JSON = {"Content-Type": "application/json"}


def test_bad_requests_get_a_400_that_names_the_cause(scripted):
    url, core = scripted()
    with httpx.Client(base_url=url, headers=JSON) as client:
        for route, body, message in [
            (CHAT, "{", "not valid JSON"),
            (CHAT, "[]", "JSON object"),
            (CHAT, "", "JSON object"),
            (CHAT, "[" * 100000, "pars"),
            (CHAT, b"\xff\xff\xff", "pars"),
            (CHAT, {"messages": None}, "messages"),
            (CHAT, {"messages": [{"role": "user", "content": "\ud83d"}]}, "surrogate"),
            (CHAT, {"messages": [{"role": "user", "content": "a" * 5000}]}, "context length is 512"),
            (CHAT, {"temperature": float("nan")}, "temperature"),
            (CHAT, {"temperature": 10**400}, "temperature"),
            (CHAT, {"max_tokens": -1}, "max_tokens"),
            (CHAT, {"stop": 5}, "stop"),
            (CHAT, {"n": 10**9}, "n must"),
            (CHAT, {"logprobs": True, "top_logprobs": 33}, "top_logprobs"),
            (CHAT, {"logit_bias": {"999": 1}}, "logit_bias"),
            (CHAT, {"tools": [{"type": "function"}]}, "function.name"),
            (CHAT, {"tools": [TOOL] * 1025}, "limit is 1024"),
            (CHAT, {"tools": [TOOL, TOOL]}, "twice"),
            (CHAT, {"tool_choice": "required"}, "no tools"),
            (CHAT, {"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "not among"),
            (CHAT, {"tools": [{"function": {"name": "f", "description": "\ud83d"}}]}, "surrogate"),
            (CHAT, {"messages": [{"role": "assistant", "tool_calls": [BAD_CALL]}]}, "arguments is not valid JSON"),
            (CHAT, {"tools": [TOOL], "tool_choice": {"type": "allowed_tools"}}, "allowed_tools.tools"),
            (CHAT, {"audio": {"format": "wav"}}, "audio"),
            (CHAT, {"moderation": {"model": "any"}}, "moderation"),
            (CHAT, {"response_format": {"type": "json"}}, "response_format"),
            (CHAT, {"response_format": {"type": "json_schema"}}, "needs a schema"),
            (CHAT, {"response_format": {"type": "json_object"}, "regex": "a"}, "one grammar"),
            (CHAT, {"json_schema": {"description": "a" * 2**20}}, "limit is 1048576"),
            (CHAT, {"json_schema": {"uniqueItems": True}, "stream": True}, "uniqueItems"),
            (CHAT, {"input_ids": [999]}, "token ids"),
            (CHAT, {"stop_token_ids": [999]}, "stop_token_ids"),
            (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "may not set"),
            (CHAT, {"chat_template": "{{ raise_exception('used') }}"}, "chat_template cannot be honoured"),
            (CHAT, {"rid": "\ud83d"}, "rid"),
            (COMPLETIONS, {"prompt": [999]}, "token ids"),
            (COMPLETIONS, {"prompt": []}, "empty"),
            (COMPLETIONS, {"prompt": ["a", None]}, "token ids"),
            (COMPLETIONS, {"prompt": ["a"] * 9, "n": 128}, "at most 1024"),
            (COMPLETIONS, {"suffix": "a"}, "suffix"),
            (COMPLETIONS, {"guided_regex": "a"}, "send response_format, regex"),
            ("/detokenize", '{"tokens": [999]}', "tokens"),
            ("/tokenize", "{}", "either"),
            ("/abort_request", "{}", "rid"),
            ("/generate", {"sampling_params": {"temprature": 1}}, "did you mean temperature"),
            ("/generate", {"text": ["a"] * 1025}, "at most 1024"),
            ("/generate", {"text": ["a"] * 33, "sampling_params": [{"stop_regex": LONG_STOPS}] * 33}, "262144"),
            (COMPLETIONS, {"prompt": [[1] * 500] * 8, "n": 128, "echo": True, "logprobs": 20}, "8388608 logprobs"),
            ("/generate", {"return_hidden_states": True}, "hidden states"),
            ("/flush_cache?timeout=nan", "", "timeout"),
        ]:
            response = client.post(route, content=json.dumps(BODIES[route] | body) if isinstance(body, dict) else body)
            assert response.status_code == 400, body
            assert message in response.json()["error"]["message"] == response.json()["message"]
        assert client.post(CHAT, content=iter([b" " * MAX_BODY_BYTES, b"{}"])).status_code == 413
        assert core.jobs == []
        assert client.post(CHAT, json=HELLO).status_code == 200


def test_an_answer_that_outgrows_the_limit_on_logprobs_fails_alone(scripted, monkeypatch):
    monkeypatch.setattr("forerun.server.app.MAX_LOGPROBS", 12)
    url, core = scripted()
    core.runs = [[token] for token in ids("abcdefgh")]
    body = {"prompt": "Hello", "logprobs": 2, "n": 2}
    assert httpx.post(url + COMPLETIONS, json=body | {"max_tokens": 2}).status_code == 200
    response = httpx.post(url + COMPLETIONS, json=body | {"max_tokens": 3})
    assert response.status_code == 400 and "at most 12 logprobs" in response.json()["message"]
    assert httpx.post(url + COMPLETIONS, json=body | {"max_tokens": 8, "logprobs": None}).status_code == 200


def test_what_real_clients_add_is_accepted(scripted):
    url, core = scripted()
    extras = {"tools": [], "tool_choice": "auto", "functions": [], "stop": None, "user": "x", "store": False}
    extras |= {"response_format": {"type": "text"}, "max_completion_tokens": 10**6, "temperature": 1, "model": "any"}
    extras |= {"chat_template": None, "top_k": 40.0, "seed": "7"}
    messages = [
        {"role": "developer", "content": "a"},
        {"role": "assistant", "content": None, "tool_calls": []},
        {"role": "tool", "content": None},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]},
        {"role": "assistant", "content": None, "refusal": "Never"},
        *HELLO["messages"],
    ]
    response = httpx.post(url + CHAT, json=extras | {"messages": messages, "speculative": False, "cache_salt": "s"})
    assert response.json()["choices"][0]["message"] == {"role": "assistant", "content": "ok"}
    (job,) = core.jobs
    assert (len(job.prompt) + job.max_new_tokens, job.speculate, job.cache_salt) == (512, False, "s")
    assert "No" in TOKENIZER.decode(job.prompt) and "Never" in TOKENIZER.decode(job.prompt)
    assert (job.sampling.top_k, job.sampling.seed) == (40, 7)


def test_what_benchmark_clients_read(scripted):
    url, core = scripted()
    core.runs = [ids("a"), [*ids("bc"), END]]
    reply = httpx.post(url + CHAT, json=HELLO | {"return_meta_info": True, "return_prompt_token_ids": True}).json()
    assert reply["meta_info"] == reply["choices"][0]["meta_info"] and reply["meta_info"]["spec_accept_length"] == 4
    assert reply["choices"][0]["prompt_token_ids"] == core.jobs[0].prompt
    info = httpx.get(f"{url}/server_info").json()
    assert (info["tp_size"], info["dp_size"]) == (1, 1) and "decode" not in info


def test_streams_hold_whole_characters_and_nothing_of_the_stop(scripted):
    url, core = scripted()
    core.runs = [[token] for token in ids("日\u2028本 ST STOP more")]
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        ask = {"model": "", "stop": "STOP", "stream": True, "max_tokens": 99}
        chat = [chunk.choices[0].delta.content or "" for chunk in client.chat.completions.create(**ask, **HELLO)]
        plain = [chunk.choices[0].text for chunk in client.completions.create(**ask, prompt="a")]
    assert "".join(chat) == "".join(plain) == "日\u2028本 ST "


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("runs", [[], [ids("a")]], ids=["queued", "decoding"])
def test_a_client_that_leaves_aborts_its_request(scripted, stream, runs):
    url, core = scripted()
    core.runs = runs
    body = json.dumps(HELLO | {"stream": stream, "n": 2})
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    head += f"Content-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as connection:
        connection.sendall((head + body).encode())
        eventually(lambda: len(core.running) == 2)
    eventually(lambda: core.idle)


def test_a_full_queue_and_a_failed_core_are_503(scripted):
    url, core = scripted(max_queued_requests=1)
    assert httpx.post(url + CHAT, json=HELLO | {"n": 4}).status_code == 503
    assert httpx.get(f"{url}/health").status_code == 200
    core.fault = RuntimeError("device lost")
    response = httpx.post(url + CHAT, json=HELLO)
    assert (response.status_code, "device lost" in response.json()["message"]) == (503, True)
    assert {httpx.get(url + path).status_code for path in ("/health", "/health_generate", "/ready")} == {503}


def test_a_batch_numbers_the_longest_id(scripted):
    replies = httpx.post(f"{scripted()[0]}/generate", json={"text": ["a", "b"], "rid": "r" * 1024}).json()
    assert [reply["meta_info"]["id"] for reply in replies] == ["r" * 1024 + "_0", "r" * 1024 + "_1"]


def test_a_template_is_sandboxed_and_its_refusal_is_a_400(scripted, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages.__class__.__mro__[1].__subclasses__() }}")
    url, _ = scripted(chat_template=str(tmp_path / "t.jinja"))
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client, pytest.raises(openai.BadRequestError) as error:
        client.chat.completions.create(model="", **HELLO)
    assert "is unsafe" in error.value.body["message"]


def test_a_client_that_reads_nothing_delays_nobody_and_loses_nothing(scripted):
    url, core = scripted()
    core.runs = [ids("a" * 4)] * 100 + [[END]]
    # Cumulative events with logprobs soon fill the socket's buffers.
    body = {"text": "a", "sampling_params": {"n": 32, "max_new_tokens": None}, "return_logprob": True, "stream": True}
    with httpx.stream("POST", f"{url}/generate", json=body) as stalled:
        assert httpx.post(url + CHAT, json=HELLO).json()["choices"][0]["message"]["content"] == "a" * 400
        eventually(lambda: core.idle)
        received = events(stalled)
    assert sum(event["text"] == "a" * 400 for event in received if event["meta_info"]["finish_reason"]) == 32


def test_every_reply_says_when_acceptance_is_simulated(scripted):
    url, core = scripted(speculative_simulate_acc_len=3.0)
    core.runs = [ids("a"), ids("bc"), [END]]
    replies = [httpx.get(f"{url}/server_info").json()]
    for route, body in BODIES.items():
        replies.append(httpx.post(url + route, json=body).json())
        replies += events(httpx.post(url + route, json=body | {"stream": True}))
    assert all("output is false" in reply.get("meta_info", reply)["simulated"] for reply in replies)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has TCP_USER_TIMEOUT")
def test_a_client_that_never_reads_is_dropped(scripted, monkeypatch):
    monkeypatch.setattr("forerun.server.listener.SILENT_SECONDS", 2)
    url, core = scripted()
    core.runs = [ids("a" * 4)] * 100
    body = {"text": "a", "sampling_params": {"n": 32, "max_new_tokens": None}, "return_logprob": True, "stream": True}
    with httpx.stream("POST", f"{url}/generate", json=body):
        eventually(lambda: core.running)
        eventually(lambda: core.idle)


def test_choices_begin_in_order_though_the_last_speaks_first(scripted):
    url, core = scripted()
    step = core.step
    core.step = lambda: step()[::-1]
    chunks = events(httpx.post(url + CHAT, json=HELLO | {"n": 3, "stream": True}))
    first = [chunk["choices"][0] for chunk in chunks[:3]]
    assert [(choice["index"], choice["delta"].get("role")) for choice in first] == [(i, "assistant") for i in range(3)]


def test_an_echo_is_cut_like_its_prompt(scripted):
    url, core = scripted(allow_auto_truncate=True)
    reply = httpx.post(url + COMPLETIONS, json={"prompt": "a" * 600, "echo": True}).json()
    assert reply["choices"][0]["text"] == "a" * len(core.jobs[0].prompt) + "o"
