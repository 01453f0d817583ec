"""Keys, metrics, load, aborts and launch lines."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from forerun.cli.main import main
from tests.api.scripted import TOKENIZER, eventually, ids
from tests.tiny import END

OPEN = {"/health", "/health_generate", "/ready"}
MANAGEMENT = {"/flush_cache", "/abort_request", "/update_weights_from_disk"}


@pytest.mark.parametrize(("api", "admin"), [("user", None), ("user", "boss"), (None, "boss")])
def test_every_route_in_the_table_takes_only_its_key(scripted, api, admin):
    url, core = scripted(api_key=api, admin_api_key=admin)
    routes = [(method, route.path) for route in core.app.routes for method in route.methods]
    assert {path for _, path in routes} > OPEN | MANAGEMENT
    with httpx.Client(base_url=url) as client:
        for method, path in routes:
            wanted = None if path in OPEN else (path in MANAGEMENT and admin) or api
            for key in (None, "user", "boss", "use"):
                status = client.request(
                    method, path, headers={"Authorization": f"Bearer {key}"} if key else {}
                ).status_code
                assert (status == 401) == (wanted not in (None, key)), (path, key)


def test_a_browsers_password_opens_the_playground_but_manages_nothing(scripted):
    url, _ = scripted(api_key="key")
    assert httpx.get(url).headers["WWW-Authenticate"].startswith("Basic")
    assert [httpx.get(url + path, auth=("", "key")).status_code for path in ("/", "/flush_cache")] == [200, 401]
    for garbled in (b"Basic \xff", b"Basic a", b"Bearer \xff", b"Bearer"):
        assert httpx.get(url, headers={b"Authorization": garbled}).status_code == 401


def test_weights_stay_put_without_an_admin_key(scripted):
    url, core = scripted(api_key="key")
    response = httpx.post(f"{url}/update_weights_from_disk", json={"model_path": "x"}, headers={"x-api-key": "key"})
    assert (response.status_code, core.weights) == (403, "first")


def test_no_message_shows_a_key(folder, tmp_path, capsys):
    (tmp_path / "broken.yaml").write_text("api-key: 'made-up\n")
    (tmp_path / "fine.yaml").write_text("admin-api-key: made-up\n")
    for flags, status in [
        (["--api-key", "made-up", "--config", str(tmp_path / "fine.yaml")], 0),
        (["--api-key", "made-up", "--json"], 0),
        (["--api-key", "made-up key"], 1),
        (["--api-key", ""], 1),
        (["--a=made-up"], 1),
        (["--config", str(tmp_path / "broken.yaml")], 1),
    ]:
        assert main(["config", str(folder), *flags]) == status
        assert "made-up" not in str(capsys.readouterr())


def test_metrics_match_a_count_by_hand(scripted):
    url, core = scripted(enable_metrics=True, served_model_name='a"b\n')
    core.runs = [ids("a"), ids("bcd"), [*ids("e"), END]]
    httpx.post(f"{url}/generate", json={"text": "four", "sampling_params": {"n": 2}})
    core.runs = []
    with httpx.stream("POST", f"{url}/generate", json={"text": "x", "stream": True}):
        eventually(lambda: core.running)
        samples = [
            s for family in text_string_to_metric_families(httpx.get(f"{url}/metrics").text) for s in family.samples
        ]
        load, older = (
            httpx.get(f"{url}/v1/loads?include=core").json()["loads"][0],
            httpx.get(f"{url}/get_load").json()[0],
        )
    assert {sample.labels["model_name"] for sample in samples} == {'a"b\n'}
    values = {sample.name.removeprefix("sglang:"): sample.value for sample in samples}
    expected = {
        "prompt_tokens_total": 8,
        "generation_tokens_total": 12,
        "num_requests_total": 2,
        "num_aborted_requests_total": 0,
        "spec_verify_calls_total": 4,
        "spec_accept_length": 10 / 4,
        "spec_accept_rate": 6 / 28,
        "num_running_reqs": 1,
        "token_usage": 16 / 4096,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 10,
        "e2e_request_latency_seconds_count": 2,
    }
    assert {name: values[name] for name in expected} == expected
    assert (load["num_running_reqs"], load["token_usage"], older["num_tokens"]) == (1, 16 / 4096, 16)
    eventually(
        lambda: (
            'aborted_requests_total{engine_type="unified",model_name="a\\"b\\n"} 1' in httpx.get(f"{url}/metrics").text
        )
    )
    assert "--enable-metrics" in httpx.get(f"{scripted()[0]}/metrics").json()["message"]


def test_an_echo_that_is_aborted_before_its_prompt_is_scored(scripted):
    url, core = scripted()
    core.runs = []
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(httpx.post, f"{url}/v1/completions", json={"prompt": "xyz", "echo": True, "logprobs": 1})
        eventually(lambda: core.running)
        httpx.post(f"{url}/abort_request", json={"abort_all": True})
        (choice,) = asked.result().json()["choices"]
    assert (choice["text"], choice["logprobs"]["token_logprobs"]) == ("xyz", [None] * 3)


def test_abort_by_id_and_all(scripted):
    url, core = scripted()
    core.runs = [ids("a")]

    def stream(rid):
        return httpx.stream("POST", f"{url}/v1/completions", json={"prompt": "x", "n": 2, "rid": rid, "stream": True})

    with stream("1") as one, stream("10") as ten:
        eventually(lambda: len(core.running) == 4)
        for body, response, left in [({"rid": "1"}, one, 2), ({"abort_all": True}, ten, 0)]:
            assert httpx.post(f"{url}/abort_request", json=body).status_code == 200
            *_, last, _ = filter(None, response.iter_lines())
            assert json.loads(last.removeprefix("data: "))["choices"][0]["finish_reason"] == "abort"
            assert len(core.running) == left


def test_tokenize_and_detokenize(scripted):
    url, _ = scripted()
    messages = [{"role": "user", "content": "é"}]
    chat = TOKENIZER.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    for route, body, expected in [
        ("/tokenize", {"prompt": "é"}, {"tokens": ids("é"), "count": 2, "max_model_len": 512}),
        ("/v1/tokenize", {"prompt": ["a", ""]}, {"tokens": [ids("a"), []], "count": [1, 0], "max_model_len": 512}),
        ("/tokenize", {"messages": messages}, {"tokens": chat, "count": len(chat), "max_model_len": 512}),
        ("/detokenize", {"tokens": [*ids("é"), END]}, {"text": "é"}),
        ("/v1/detokenize", {"tokens": [[END], []], "skip_special_tokens": False}, {"text": ["<|end|>", ""]}),
    ]:
        assert httpx.post(url + route, json=body).json() == expected
