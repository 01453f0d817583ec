"""Prompts beyond the context: bounded tokenization, and truncation of chats."""

import random

import pytest
import transformers

from forerun.api import chunked_encoding, reshaping
from forerun.api.chunked_encoding import TokenLimit
from forerun.api.tokenizer import Tokenizer
from forerun.api.truncation import encode_recent_turns
from forerun.errors import RequestError
from tests.api.families import FAMILIES
from tests.api.scripted import TOKENIZER
from tests.api.test_answer import merged_bytes, sentencepiece


@pytest.fixture
def encoded_lengths(monkeypatch):
    """Records the length of each text that transformers encodes."""
    lengths, encode = [], transformers.PreTrainedTokenizerFast.encode

    def record_length(self, text, **options):
        lengths.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "encode", record_length)
    return lengths


@pytest.mark.parametrize("unit", ["a", "a b ", " ", "語", "🦩"])
def test_refusing_a_long_prompt_encodes_only_its_start(scripted, encoded_lengths, unit):
    (engine, core), text = scripted(), unit * (10**6 // len(unit))
    encoded_lengths.clear()
    with pytest.raises(RequestError, match=r"at least \d+ tokens.* 512 tokens"):
        engine.generate(["a", text, text])
    with pytest.raises(RequestError, match=r"at least \d+ tokens.* 512 tokens"):
        engine.chat([{"role": "user", "content": text}])
    assert sum(encoded_lengths) < 20_000 and not core.jobs


def test_truncating_a_long_prompt_encodes_only_its_start(scripted, encoded_lengths):
    (engine, core), text = scripted(allow_auto_truncate=True), "naïve " * 150_000
    engine.generate(text)
    assert sum(encoded_lengths) < 20_000
    assert core.jobs[0].prompt == TOKENIZER.encode(text[:600])[:511]


@pytest.mark.parametrize("build_backend", [merged_bytes, sentencepiece])
def test_chunked_encoding_matches_a_single_call(build_backend, monkeypatch, encoded_lengths):
    monkeypatch.setattr(chunked_encoding, "CHUNK_CHARACTERS", 200)
    backend, rng = build_backend(), random.Random(0)
    tokenizer = Tokenizer(backend)
    for _ in range(20):
        fragments = rng.sample(["the", " cat", " ", "\n", "at", "日本語", "🙂", "STOP", "</s>", "é"], rng.randint(1, 5))
        text = "".join(rng.choices(fragments, k=1200))
        expected = backend.encode(text)
        assert tokenizer.encode(text, limit=TokenLimit(len(expected))) == expected
        prefix_ids = tokenizer.encode(text, limit=TokenLimit(50))
        assert len(prefix_ids) > 50 and prefix_ids[:50] == expected[:50]
        encoded_lengths.clear()
        assert tokenizer.encode(text, limit=TokenLimit(50, stop_early=False)) == expected
        assert max(encoded_lengths) <= 400


def test_text_that_fits_keeps_its_ids_when_chunks_would_change_them(monkeypatch):
    monkeypatch.setattr(chunked_encoding, "CHUNK_CHARACTERS", 200)
    text = "a" * 3001

    def encode_range(start, end):
        """Group characters in tens from the right, so that every token depends on where the text ends."""
        return [min(10, end - start - offset) for offset in range(0, end - start, 10)][::-1]

    def encode_text(limit):
        return chunked_encoding.encode_in_chunks(text, encode_range, lambda token_ids: "a" * sum(token_ids), limit)

    assert encode_text(TokenLimit(301)) == [1] + [10] * 300
    assert sum(encode_text(TokenLimit(10, stop_early=False))) == len(text)


def build_turn(index):
    call = {"id": f"call{index}", "function": {"name": "f", "arguments": {}}}
    return [
        {"role": "user", "content": f"question {index}"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "user", "content": "interruption"},
        {"role": "tool", "tool_call_id": call["id"], "content": f"result {index}"},
        {"role": "assistant", "content": f"completion {index}"},
    ]


def test_truncation_keeps_the_most_whole_turns_in_logarithmic_renders():
    rng, system, question = random.Random(0), {"role": "system"}, {"role": "user"}
    rendered = []

    def encode_messages(conversation):
        rendered.append(conversation)
        return conversation  # one token for each message

    turns = [message for index in range(1000) for message in build_turn(index)]
    for _ in range(50):
        context_length, max_new_tokens = rng.randrange(8, 4000), rng.choice([0, 1, 30, 10**9])
        rendered.clear()
        conversation = [system, *turns[:5], system, *turns[5:], question]
        actual = encode_recent_turns(conversation, encode_messages, context_length, max_new_tokens)
        turn_count = (context_length - max(1, min(max_new_tokens, context_length // 2)) - 3) // 5
        assert actual == [system, system, *turns[len(turns) - 5 * turn_count :], question]
        assert len(rendered) <= 2 * (turn_count + 1).bit_length() + 1


def test_auto_truncate_drops_the_oldest_turns_of_a_chat(scripted, tmp_path):
    backend = FAMILIES["gemma"]()  # Its template rejects roles that do not alternate.
    backend.save_pretrained(tmp_path)
    engine, core = scripted(tmp_path, allow_auto_truncate=True)
    system = [{"role": "system", "content": "rules"}]
    history = [{"role": ("user", "assistant")[index % 2], "content": f"{index:040}"} for index in range(41)]
    long_question = [{"role": "user", "content": "a" * 480}]
    for messages, max_new_tokens, expected in [
        (history, 10, history[-9:]),
        (history, 100, history[-7:]),
        (history, None, history[-5:]),
        (history[-9:], None, history[-9:]),
        (history[:-1] + long_question, 100, long_question),
    ]:
        engine.chat(system + messages, {"max_new_tokens": max_new_tokens})
        assert core.jobs[-1].prompt == backend.apply_chat_template(system + expected, return_dict=False)
    with pytest.raises(RequestError, match=r"last turn.* 512 tokens"):
        engine.chat([*history[:-1], {"role": "user", "content": "a" * 600}])


def test_single_calls_pairs_results_in_linear_work():
    operations = []

    class CountingCall(dict):
        def get(self, key):
            operations.append(key)
            return super().get(key)

    calls = [CountingCall(id=str(index)) for index in range(300)]
    result_ids = ["299", "unknown", "0", *map(str, range(298, 2, -1))]
    results = [{"role": "tool", "tool_call_id": call_id} for call_id in result_ids]
    turns = reshaping.single_calls([{"role": "assistant", "content": "text", "tool_calls": calls}, *results])
    assert turns[1::2] == results
    assert [turn["tool_calls"][0]["id"] for turn in turns[::2]] == ["299", "0", "1", *result_ids[3:], "2"]
    assert [turn["content"] for turn in turns[::2] if turn["content"]] == ["text"]
    assert len(operations) <= len(calls)
