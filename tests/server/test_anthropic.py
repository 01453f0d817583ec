"""Anthropic's format, read by its official client."""

import anthropic
import httpx
import pytest

from tests.api.families import WEATHER
from tests.api.scripted import eventually, ids

ASK = {"model": "any", "max_tokens": 200, "messages": [{"role": "user", "content": "Hi"}]}
TOOLS = [{"name": "get", "description": "Weather", "input_schema": WEATHER}]
CALL = '<tool_call>{"name": "get", "arguments": {"city": "Oslo"}}</tool_call>'


def client_of(url, key="none"):
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, _strict_response_validation=True)


def both_ways(client, **ask):
    with client.messages.stream(**ASK | ask) as stream:
        return client.messages.create(**ASK | ask), stream.get_final_message()


def test_an_agents_loop(family):
    url, core, say, tokenizer = family("qwen")
    said = f"<think>Hm</think>Looking.{CALL}{CALL}"
    say(said)
    ask = {"tools": TOOLS, "system": [{"type": "text", "text": "Be brief", "cache_control": {"type": "ephemeral"}}]}
    ask |= {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    with client_of(url) as client:
        for message in both_ways(client, **ask):
            thought, text, *calls = message.content
            assert (thought.thinking, text.text, message.stop_reason) == ("Hm", "Looking.", "tool_use")
            assert [(call.name, call.input) for call in calls] == [("get", {"city": "Oslo"})] * 2
            counts = len(core.jobs[0].prompt), len(tokenizer.encode(said)) + 1
            assert (message.usage.input_tokens, message.usage.output_tokens) == counts
        assert client.messages.count_tokens(model="any", messages=ASK["messages"], **ask).input_tokens == counts[0]

        results = [
            {"type": "tool_result", "tool_use_id": calls[0].id, "content": [{"type": "text", "text": "sun"}]},
            {"type": "tool_result", "tool_use_id": calls[1].id, "content": "down", "is_error": True},
            {"type": "text", "text": "So?"},
        ]
        history = [*ASK["messages"], {"role": "assistant", "content": message.content}]
        client.messages.create(**ASK | {"messages": [*history, {"role": "user", "content": results}]})
    turns = [f"assistant\n{said}", "tool\nsun", "tool\nError: down", "user\nSo?", "assistant\n<think>\n\n</think>\n\n"]
    assert tokenizer.decode(core.jobs[-1].prompt).endswith("<|end|><|start|>".join(turns))


def test_endings_and_a_begun_answer(family):
    url, core, say, tokenizer = family("qwen")
    say("one two")
    begun = [*ASK["messages"], {"role": "assistant", "content": "Count:"}]
    with client_of(url) as client:
        for ask, ending in [
            ({"stop_sequences": [" t"]}, ("one", "stop_sequence", " t")),
            ({"max_tokens": 2}, ("on", "max_tokens", None)),
            ({"messages": begun, "extra_body": {"temperature": 0.25}}, ("one two", "end_turn", None)),
        ]:
            for message in both_ways(client, **ask):
                assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ending
    assert tokenizer.decode(core.jobs[-1].prompt).endswith("Count:") and core.jobs[-1].sampling.temperature == 0.25


def test_a_full_context_an_abort_and_a_salt(scripted):
    url, core = scripted()
    core.runs = [ids("a" * 600)]
    with client_of(url) as client:
        for message in both_ways(client, max_tokens=600, extra_body={"cache_salt": "tenant"}):
            assert message.stop_reason == "model_context_window_exceeded"
        assert [job.cache_salt for job in core.jobs] == ["tenant"] * 2
        core.runs = [ids("a")]
        with client.messages.stream(**ASK) as stream:
            httpx.post(f"{url}/abort_request", json={"rid": next(stream).message.id})
            assert stream.get_final_message().stop_reason == "pause_turn"


def test_neighbouring_messages_of_one_role_are_one_turn(family):
    url, core, _, _ = family("qwen")
    with client_of(url) as client:
        for contents in (["a", [{"type": "text", "text": "b"}]], ["a\nb"]):
            client.messages.create(**ASK | {"messages": [{"role": "user", "content": given} for given in contents]})
    assert core.jobs[0].prompt == core.jobs[1].prompt


def test_errors_are_in_anthropics_format(scripted):
    url, core = scripted(api_key="k")
    image = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
    with client_of(url, "wrong") as client, pytest.raises(anthropic.AuthenticationError):
        client.messages.create(**ASK)
    with client_of(url, "k") as client:
        for ask, cause in [({"messages": image}, "image"), ({"tools": [{"type": "web_search"}]}, "web_search")]:
            with pytest.raises(anthropic.BadRequestError, match=cause) as error:
                client.messages.create(**ASK | ask)
            assert (error.value.body["type"], error.value.body["error"]["type"]) == ("error", "invalid_request_error")
        core.runs = core.runs[:1]
        with client.messages.create(**ASK, stream=True) as stream:
            eventually(lambda: core.running)
            core.fault = RuntimeError("device lost")
            with pytest.raises(anthropic.APIStatusError, match="device lost"):
                list(stream)


def test_an_empty_last_turn_of_the_assistant_is_begun_afresh(scripted):
    url, core = scripted()
    with client_of(url) as client:
        for extra in [], [{"role": "assistant", "content": ""}]:
            client.messages.create(**ASK | {"messages": ASK["messages"] + extra})
    assert core.jobs[0].prompt == core.jobs[1].prompt


def test_the_servers_own_cap_is_not_taken_for_the_context(scripted):
    url, _ = scripted(preferred_sampling_params={"max_new_tokens": 1})
    assert httpx.post(f"{url}/v1/messages", json={"messages": ASK["messages"]}).json()["stop_reason"] == "max_tokens"


def test_a_stop_sequence_that_spells_a_special_token(scripted):
    url, _ = scripted()
    with client_of(url) as client:
        for message in both_ways(client, stop_sequences=["<|end|>"]):
            assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "<|end|>")
