"""Large responses: their content, the work for each event, and their memory."""

import asyncio
import json
import math
import random
import threading
import tracemalloc
from dataclasses import replace

import httpx
import pytest

from forerun.api import lazy
from forerun.api.frontend import Frontend
from forerun.api.generation import convert_pieces
from forerun.api.hosts import ThreadHost
from forerun.api.lazy import LazyList
from forerun.api.logprobs import IMPOSSIBLE, Scores
from forerun.api.native import NativeRequest
from forerun.server import bodies, responses, serialization
from forerun.server.generate import GenerateRequest
from forerun.server.openai import CompletionRequest
from forerun.server.openai_chat import ChatRequest
from forerun.server.serialization import CumulativeJson, iter_chunks, iter_json
from tests.api.scripted import ScriptedCore, ids, updates
from tests.server.launch import events

TOP_COUNT = 32
GENERATE = {"text": "a", "return_logprob": True, "top_logprobs_num": TOP_COUNT}


@pytest.fixture
def frontend(folder):
    frontend = Frontend(ThreadHost(lambda: ScriptedCore(folder)))
    yield frontend
    frontend.dispatcher.close()


def iter_updates(answer, token_count, run_length):
    top_logprobs = [(token, -token / 7) for token in range(TOP_COUNT)]
    for update in updates(answer.job, [ids("a" * run_length)] * (token_count // run_length)):
        yield replace(update, top_logprobs=[top_logprobs] * len(update.tokens))


def make_values(rng, depth):
    """Return a random value with deferred parts, and the same value without."""
    if not depth or rng.random() < 0.2:
        value = rng.choice([None, 1.5, "", '"\\\u2028😀', []])
        return value, value
    pairs = [make_values(rng, depth - 1) for _ in range(rng.randrange(5))]
    deferred, plain = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    if rng.random() < 0.3:
        return dict(enumerate(deferred)), dict(enumerate(plain))
    return rng.choice([deferred, LazyList(iter(deferred), rng.choice([1, 100, 999])), lambda: deferred]), plain


def test_incremental_encoding_equals_json_dumps(monkeypatch):
    monkeypatch.setattr(serialization, "CHUNK_BYTES", 16)
    rng = random.Random(0)
    for _ in range(200):
        deferred, plain = make_values(rng, 4)
        assert "".join(iter_json(deferred)) == json.dumps(plain, separators=(",", ":"))
    for alphabet, wrap in [('a"\\😀', "".join), ([1, None, [2], ""], list), ([1, [2]], lambda x: LazyList(x, 100))]:
        cumulative, total = CumulativeJson(), []
        for count in [0, 0, *rng.choices(range(6), k=50)]:
            addition = rng.choices(alphabet, k=count)
            total += addition
            assert list(json.loads("".join(iter_json(cumulative.extend(wrap(addition)))))) == total


def test_scores_return_what_was_stored():
    scores = Scores()
    scores.extend([-0.1, -math.inf], [[(1, -0.2), (2, math.nan)], [], [(9, 0.0)]], [[-1.0, -2.0], [-3.0, -math.inf]])
    assert list(scores.own) == [-0.1, IMPOSSIBLE]
    assert list(scores.top) == [[(1, -0.2), (2, IMPOSSIBLE)], []]
    assert list(scores.iter_watched([7, 8])) == [[(7, -1.0), (8, -2.0)], [(7, -3.0), (8, IMPOSSIBLE)]]


def test_cumulative_events_equal_the_engines_and_encode_each_value_once(frontend, monkeypatch):
    fields = GENERATE | {"stream": True, "sampling_params": {"max_new_tokens": 64}}
    request, reference = GenerateRequest(frontend, bodies.GenerateBody(**fields)), NativeRequest(frontend, fields)
    (answer,) = request.answers
    encoded_lengths, dumps = [], json.dumps

    def count_encoded(*arguments, **keywords):
        text = dumps(*arguments, **keywords)
        encoded_lengths[-1] += len(text)
        return text

    monkeypatch.setattr(json, "dumps", count_encoded)
    for update in iter_updates(answer, 64, 1):
        answer.add(update)
        piece = answer.take()
        encoded_lengths.append(0)
        assert json.loads("".join(iter_json(request.events(piece)))) == reference.events(piece)
    assert len(encoded_lengths) == 64 and max(encoded_lengths) < 2 * encoded_lengths[0]


@pytest.mark.parametrize(
    ("request_class", "body"),
    [
        (GenerateRequest, bodies.GenerateBody(**GENERATE, sampling_params={"n": 4, "max_new_tokens": 256})),
        (CompletionRequest, bodies.CompletionBody(prompt="a", logprobs=TOP_COUNT, n=4, max_tokens=256)),
        (
            ChatRequest,
            bodies.ChatBody(messages=[{"role": "user", "content": "a"}], logprobs=True, top_logprobs=TOP_COUNT, n=4),
        ),
    ],
)
def test_response_takes_few_bytes_for_each_logprob(frontend, request_class, body):
    request = request_class(frontend, body)
    tracemalloc.start()
    try:
        for answer in request.answers:
            for update in iter_updates(answer, 256, 16):
                answer.add(update)
        size = sum(map(len, iter_json(request.whole([answer.take() for answer in request.answers]))))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 32 * (4 * 256 * TOP_COUNT) and size > 20 * (4 * 256 * TOP_COUNT)


def test_other_tasks_run_while_output_is_always_ready(frontend):
    async def run_reader():
        loop, ticks = asyncio.get_running_loop(), []
        request = NativeRequest(frontend, {"text": "a", "sampling_params": {"max_new_tokens": 0}})
        generation = frontend.dispatcher.submit(request.answers, streaming=True)
        loop.call_soon(ticks.append, "waiting")
        await generation.news()
        loop.call_soon(ticks.append, "encoding")
        assert ticks == ["waiting"]
        chunks = iter_chunks(["a" * serialization.CHUNK_BYTES] * 2)
        assert [len(ticks) async for _ in chunks] == [1, 2]

    asyncio.run(run_reader())


@pytest.mark.parametrize(("token_count", "is_inline"), [(1, True), (256, False)])
def test_large_pieces_are_converted_off_the_event_loop(frontend, token_count, is_inline):
    (answer,) = NativeRequest(frontend, GENERATE).answers
    answer.add(next(iter_updates(answer, token_count, token_count)))
    thread = asyncio.run(convert_pieces(lambda _: threading.current_thread(), [answer.take()]))
    assert (thread is threading.current_thread()) == is_inline


def test_chunked_response_equals_the_buffered_one(scripted, monkeypatch):
    url, core = scripted()
    core.runs = [ids("abcd")] * 8
    body = {"text": ["a", "b"], "return_logprob": True, "sampling_params": {"max_new_tokens": 32}}

    def get_outputs(replies):
        return [(reply["text"], reply["meta_info"]["output_token_logprobs"]) for reply in replies]

    buffered = httpx.post(f"{url}/generate", json=body)
    monkeypatch.setattr(responses, "MAX_BUFFERED_BYTES", 100)
    monkeypatch.setattr(serialization, "CHUNK_BYTES", 64)
    monkeypatch.setattr(lazy, "BATCH_VALUES", 3)
    chunked = httpx.post(f"{url}/generate", json=body)
    assert "content-length" in buffered.headers and "content-length" not in chunked.headers
    streamed = events(httpx.post(f"{url}/generate", json=body | {"stream": True}))
    final_events = sorted((e for e in streamed if e["meta_info"]["finish_reason"]), key=lambda event: event["index"])
    assert get_outputs(chunked.json()) == get_outputs(buffered.json()) == get_outputs(final_events)
