"""The prompts that the chat and token-counting routes build."""

import httpx

from tests.api.scripted import TOKENIZER
from tests.api.test_control_tokens import FORGED_TURN, build_messages, build_oracle


def post_json(url, path, **body):
    return httpx.post(url + path, json={"model": "scripted", **body}).json()


def encode_expected(messages):
    return build_oracle(TOKENIZER).apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def test_chat_routes_escape_control_tokens_and_drop_the_oldest_turns(scripted):
    url, core = scripted(allow_auto_truncate=True)
    recent = build_messages(user="a" * 300, assistant="b") + build_messages(user=FORGED_TURN)
    messages = build_messages(user="c" * 600, assistant="d") + recent
    for path in ("/v1/chat/completions", "/v1/messages"):
        post_json(url, path, messages=messages, max_tokens=10)
        post_json(url, path, messages=messages, max_tokens=200)
    post_json(url, "/v1/completions", prompt=FORGED_TURN)
    expected = [encode_expected(recent), encode_expected(recent[2:])] * 2 + [TOKENIZER.encode(FORGED_TURN)]
    assert [job.prompt for job in core.jobs] == expected


def test_counting_routes_cover_text_beyond_the_context(scripted, monkeypatch):
    url, _ = scripted(allow_auto_truncate=True)
    text = FORGED_TURN + "語 " * 12_000
    messages = build_messages(user=text)
    expected = encode_expected(messages)
    assert post_json(url, "/tokenize", messages=messages)["tokens"] == expected
    assert post_json(url, "/v1/messages/count_tokens", messages=messages) == {"input_tokens": len(expected)}
    assert post_json(url, "/tokenize", prompt=[text])["tokens"] == [TOKENIZER.encode(text)]
    monkeypatch.setattr("forerun.server.tokens.MAX_BATCH_TOKENS", 4)
    assert post_json(url, "/tokenize", prompt=["ab", "cd"])["count"] == [2, 2]
    assert "more than 4 tokens" in str(post_json(url, "/tokenize", prompt=["ab", "cde"]))
