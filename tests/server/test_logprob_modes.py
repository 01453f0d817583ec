"""Which logprobs each route requests from the core, and how priority and non-finite logits cross the HTTP layer."""

import httpx
import pytest

from forerun.config.resolve import resolve
from forerun.engine.messages import Update
from tests.config.facts import facts

MESSAGES = [{"role": "user", "content": "a"}]
REQUESTS = {
    "/generate": {"text": "a", "return_logprob": True},
    "/v1/completions": {"prompt": "a", "logprobs": 0},
    "/v1/chat/completions": {"messages": MESSAGES, "logprobs": True},
}


@pytest.mark.parametrize("return_original_logprob", [False, True])
def test_only_generate_returns_logprobs_after_temperature(scripted, return_original_logprob):
    url, core = scripted(return_original_logprob=return_original_logprob)
    for path, body in REQUESTS.items():
        httpx.post(url + path, json=body).raise_for_status()
    assert [job.original_logprobs for job in core.jobs] == [return_original_logprob, True, True]


@pytest.mark.parametrize(
    ("value", "user_args", "expected"),
    [("1", {}, True), ("True", {}, True), ("0", {}, False), ("1", {"return_original_logprob": False}, False)],
)
def test_sglang_variable_selects_original_logprobs(value, user_args, expected):
    environment_info = facts(environment={"SGLANG_RETURN_ORIGINAL_LOGPROB": value})
    assert resolve({"model_path": "model", **user_args}, environment_info).settings.return_original_logprob is expected


@pytest.mark.parametrize(("low_first", "expected"), [(False, 3), (True, -3)])
def test_priority_reaches_the_core_from_every_route(scripted, low_first, expected):
    url, core = scripted(schedule_low_priority_values_first=low_first)
    for path, body in (REQUESTS | {"/v1/messages": {"messages": MESSAGES, "max_tokens": 4}}).items():
        httpx.post(url + path, json=body | {"priority": 3}).raise_for_status()
    assert [job.priority for job in core.jobs] == [expected] * 4


def test_sequences_of_one_request_share_a_group(scripted):
    url, core = scripted()
    for _ in range(2):
        httpx.post(url + "/generate", json={"text": ["a", "b"], "sampling_params": {"n": 2}}).raise_for_status()
    assert [job.group_id for job in core.jobs] == [0] * 4 + [4] * 4


def test_non_finite_logits_are_a_server_error_for_their_request_only(scripted, monkeypatch):
    url, core = scripted()
    with monkeypatch.context() as patch:
        patch.setattr(
            "tests.api.scripted.updates",
            lambda job, runs: iter([Update(job.id, [], "non_finite", None, [], None, None, 0, 0)]),
        )
        response = httpx.post(url + "/generate", json={"text": "a"})
        stream = httpx.post(url + "/generate", json={"text": "a", "stream": True})
    assert response.status_code == 500
    assert "NaN or infinite logits" in response.json()["message"]
    assert '"code":500' in stream.text
    assert httpx.post(url + "/generate", json={"text": "a"}).json()["text"] == "ok"
    assert core.idle
