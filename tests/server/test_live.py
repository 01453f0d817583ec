"""A real server and model, read by the official clients."""

import json
from typing import Literal

import anthropic
import httpx
import openai
import psutil
import pydantic
import pytest

from tests.api.scripted import TOKENIZER, eventually, ids
from tests.server.launch import ended, launched
from tests.tiny import END, save_model

# The client marks its completions call as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HELLO = [{"role": "user", "content": "Hello"}]
LETTERS = {str(token): 100 for token in ids("abcdef")}
KEY, ADMIN_KEY = "made-up-key", "made-up-admin-key"
ASK = {"model": "org/tiny", "seed": 1, "max_tokens": 10, "logit_bias": LETTERS}


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--api-key", KEY, "--admin-api-key", ADMIN_KEY, "--log-level", "debug", "--log-requests"]
    flags += ["--enable-metrics", "--speculative-algorithm", "NGRAM"]
    with launched(folder, "--served-model-name", "org/tiny", *flags) as server:
        yield server
        assert "Traceback" not in server.log.read_text() and "made-up" not in server.log.read_text()
    eventually(lambda: ended(server.core))  # It follows a server that is killed.


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=60) as http:
        yield http


@pytest.fixture(scope="module")
def client(server):
    # Strict validation checks each reply against OpenAI's own types.
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, _strict_response_validation=True) as client:
        yield client


def test_chat_whole_and_streamed(client):
    ask = ASK | {"messages": HELLO, "n": 2, "logprobs": True, "top_logprobs": 3}
    whole = client.chat.completions.create(**ask)
    prompt = TOKENIZER.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), 20)
    assert whole.choices[0].message.content != whole.choices[1].message.content
    chunks = list(client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True}))
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        own = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        assert [entry for part in own if part.logprobs for entry in part.logprobs.content] == choice.logprobs.content
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + ["length"]
        assert (
            bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode() == choice.message.content
        )
        assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {3}


def test_completions_agree_with_generate(client, http):
    whole = client.completions.create(**ASK, prompt=["one", ids("two")], logprobs=5)
    params = {"sampling_seed": 1, "max_new_tokens": 10, "logit_bias": LETTERS}
    body = {"text": ["one", "two"], "sampling_params": params, "return_logprob": True, "unheard_of": 1}
    for choice, reply in zip(whole.choices, http.post("/generate", json=body).json(), strict=True):
        biased_logprobs = reply["meta_info"]["output_token_logprobs"]
        assert choice.text == reply["text"] == "".join(choice.logprobs.tokens)
        # /generate reports logprobs after logit_bias, and the OpenAI routes report the model's own.
        assert all(entry[0] > own for entry, own in zip(biased_logprobs, choice.logprobs.token_logprobs, strict=True))
        assert choice.logprobs.text_offset == list(range(10))
        for row, token, logprob in zip(
            choice.logprobs.top_logprobs, choice.logprobs.tokens, choice.logprobs.token_logprobs, strict=True
        ):
            assert len(row) in (5, 6) and row[token] == logprob
        assert reply["meta_info"]["spec_verify_ct"] > 0

    unbiased = client.completions.create(**ASK | {"logit_bias": {}}, prompt="one", logprobs=0).choices[0].logprobs
    info = http.post("/generate", json=body | {"sampling_params": params | {"logit_bias": {}}}).json()[0]["meta_info"]
    assert unbiased.token_logprobs == [entry[0] for entry in info["output_token_logprobs"]]

    text = whole.choices[0].text
    cut = client.completions.create(**ASK, prompt="one", stop=text[5:8])
    assert (cut.choices[0].text, cut.choices[0].finish_reason) == (text.partition(text[5:8])[0], "stop")
    assert cut.usage.completion_tokens == len(cut.choices[0].text) + 3

    lines = http.post("/generate", json=body | {"text": "one", "stream": True}).text.split("\n\n")
    assert lines[-2:] == ["data: [DONE]", ""]
    texts = [json.loads(line.removeprefix("data: "))["text"] for line in lines[:-2]]
    assert texts[-1] == text and all(map(text.startswith, texts))


def test_offsets_count_the_characters_that_are_shown(http):
    ask = ASK | {"echo": True, "logprobs": 0, "max_tokens": 1}
    for prompt, offsets in ("日é k", [0, 0, 0, 1, 1, 2, 3, 4]), ([END, *ids("a")], [0, 0, 1]), ("<|end|>a", [0, 7, 8]):
        (choice,) = http.post("/v1/completions", json=ask | {"prompt": prompt}).json()["choices"]
        assert choice["logprobs"]["text_offset"] == offsets


def test_echo_scores_the_prompt(http):
    ask = ASK | {"prompt": "one two", "echo": True, "logprobs": 1}
    body = {"text": "one two", "return_logprob": True, "logprob_start_len": 0, "sampling_params": {"max_new_tokens": 0}}
    scored = [entry[0] for entry in http.post("/generate", json=body).json()["meta_info"]["input_token_logprobs"]]
    for wanted in (0, 3):
        (choice,) = http.post("/v1/completions", json=ask | {"max_tokens": wanted}).json()["choices"]
        assert choice["text"].startswith("one two") and choice["text"] == "".join(choice["logprobs"]["tokens"])
        assert choice["logprobs"]["token_logprobs"][:7] == scored and scored[0] is None
        assert choice["logprobs"]["text_offset"] == list(range(7 + wanted))
        first, *rows = choice["logprobs"]["top_logprobs"]
        assert first is None and [row[token] for row, token in zip(rows, "ne two", strict=False)] == scored[1:]
        assert len(rows) == 6 + wanted and {len(row) for row in rows} <= {1, 2}
    streamed = http.post("/v1/completions", json=ask | {"max_tokens": 3, "prompt": ids("one two"), "stream": True})
    parts = [json.loads(line.removeprefix("data: "))["choices"][0] for line in streamed.text.split("\n\n")[:-2]]
    assert "".join(part["text"] for part in parts) == choice["text"]
    assert [value for part in parts for value in part["logprobs"]["token_logprobs"]] == choice["logprobs"][
        "token_logprobs"
    ]


class Verdict(pydantic.BaseModel):
    mood: Literal["good", "bad"]
    sure: bool


def test_schemas_and_forced_calls_through_both_clients(client, server):
    ask = {"model": "org/tiny", "messages": HELLO, "max_tokens": 200}
    parsed = client.chat.completions.parse(**ask, response_format=Verdict, seed=1)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)

    schema = {"properties": {"a": {"type": "boolean"}}, "required": ["a"], "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    reply = client.chat.completions.create(**ask, tools=tools, tool_choice="required", parallel_tool_calls=False)
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, reply.choices[0].finish_reason) == ("f", "tool_calls")
    assert json.loads(call.function.arguments) in ({"a": True}, {"a": False})

    with anthropic.Anthropic(base_url=server.url, api_key=KEY, _strict_response_validation=True) as other:
        assert isinstance(other.messages.parse(**ask, output_format=Verdict).parsed_output, Verdict)
        forced = {"tools": [{"name": "f", "input_schema": schema}], "tool_choice": {"type": "tool", "name": "f"}}
        with other.messages.stream(**ask, **forced) as stream:
            message = stream.get_final_message()
    assert message.stop_reason == "tool_use" and message.content[0].input in ({"a": True}, {"a": False})


def test_a_grammar_that_the_core_refuses_is_a_400_even_for_a_stream(client):
    with pytest.raises(openai.BadRequestError, match="no_such_token"):
        client.completions.create(**ASK, prompt="a", stream=True, extra_body={"ebnf": "start: <no_such_token>"})
    with pytest.raises(openai.BadRequestError, match="too large"):
        client.completions.create(**ASK, prompt="a", extra_body={"ebnf": "start: " + '"a" ' * 66000})


def test_weights_from_disk(client, http, folder, tmp_path):
    def update(path, **more):
        body = {"model_path": str(path), **more}
        return http.post("/update_weights_from_disk", json=body, headers={"x-api-key": ADMIN_KEY})

    def score():
        return client.completions.create(**ASK, prompt="a", logprobs=0).choices[0].logprobs.token_logprobs

    before = score()
    save_model(tmp_path, seed=1)
    assert update(tmp_path / "absent").status_code == 400 and score() == before
    assert update(tmp_path, weight_version="v2").json()["success"] and score() != before
    assert http.get("/model_info").json()["weight_version"] == "v2"
    assert update(folder).json()["success"] and score() == before


def test_the_keys_stay_in_the_servers_own_process_and_pytorch_stays_out(server, http):
    told = [http.get(path).text for path in ("/server_info", "/model_info", "/metrics", "/openapi.json")]
    assert "made-up" not in str([told, server.core.cmdline(), server.core.environ()])
    maps = [[region.path for region in process.memory_maps()] for process in (server.core.parent(), server.core)]
    assert ["libtorch" in str(paths) for paths in maps] == [False, True]


def test_information(client, server, http):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("org/tiny").id] == ["org/tiny"]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
    assert [httpx.get(server.url + path).status_code for path in ("/health", "/health_generate")] == [200, 200]
    assert http.get("/model_info").json()["architectures"] == ["LlamaForCausalLM"]
    info = http.get("/server_info").json()
    assert (info["page_size"], info["max_req_input_len"], len(info["internal_states"])) == (16, 511, 1)
    assert "simulated" not in info


def test_a_client_that_leaves_frees_the_engine(client, http):
    def flush():
        return http.post("/flush_cache", headers={"x-api-key": ADMIN_KEY}).status_code

    with client.chat.completions.create(**ASK | {"max_tokens": None}, messages=HELLO, n=32, stream=True) as stream:
        next(stream)
        assert flush() == 400
    eventually(lambda: flush() == 200, 5)


def test_only_the_server_listens_and_only_on_loopback(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN] == ["127.0.0.1"]
    # The grammar sandbox is connected by a socket pair, which has no address.
    assert [socket for socket in server.core.net_connections("all") if socket.laddr or socket.raddr] == []


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ({"regex": r"<\|start\|>a"}, "<|start|>a"),
        ({"ebnf": 'root ::= "<|start|>" "a"'}, "<|start|>a"),
        ({"json_schema": {"const": "<|start|>"}}, '"<|start|>"'),
    ],
)
def test_a_grammar_that_spells_a_special_token(http, grammar, text):
    assert http.post("/generate", json={"text": "Hi", "sampling_params": grammar}).json()["text"] == text
