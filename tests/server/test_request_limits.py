"""Uploads, JSON limits and request preparation: an expensive request delays no cheap one."""

import asyncio
import contextlib
import json
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from starlette.exceptions import HTTPException

from forerun.api.frontend import Frontend
from forerun.errors import RequestError
from forerun.server import json_limits, preparation, uploads
from tests.api.scripted import eventually

JSON = {"Content-Type": "application/json"}
HEAD = b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
TIMEOUT_SECONDS = 20


def make_value(rng, depth):
    def make_string():
        return "".join(rng.choices('\\"[]{},:é ', k=rng.randrange(6)))

    kind = rng.randrange(4) if depth else rng.randrange(2)
    if kind < 2:
        return make_string() if kind else rng.choice([1, 0.5, None])
    items = [make_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return items if kind == 2 else {make_string(): item for item in items}


def measure_value(value):
    """Return the number of strings, arrays and objects in `value`, its depth, and its number of leaves."""
    if not isinstance(value, list | dict):
        return int(isinstance(value, str)), 0, 1
    is_object = isinstance(value, dict)
    parts = [measure_value(item) for item in (value.values() if is_object else value)] or [(0, 0, 1)]
    counts, depths, leaves = zip(*parts, strict=True)
    return 1 + sum(counts) + is_object * len(value), 1 + max(depths), sum(leaves)


def test_json_limits_are_exact_for_random_values(monkeypatch):
    rng = random.Random(0)
    for _ in range(300):
        value = [make_value(rng, 5)]
        body = json.dumps(value, ensure_ascii=rng.random() < 0.5).encode()
        monkeypatch.setattr(json_limits, "MAX_UNINTERRUPTED_BYTES", rng.choice([0, len(body)]))
        limits = dict(zip(("MAX_COMPOSITE_VALUES", "MAX_DEPTH", "MAX_VALUES"), measure_value(value), strict=True))
        for name, limit in limits.items():
            monkeypatch.setattr(json_limits, name, limit)
        assert json_limits.parse_json(body) == value
        for name, limit in limits.items():
            monkeypatch.setattr(json_limits, name, limit - 1)
            with pytest.raises(RequestError, match=f"limit of {limit - 1} "):
                json_limits.parse_json(body)
            monkeypatch.setattr(json_limits, name, limit)


def test_bodies_past_a_json_limit_are_refused_and_a_long_batch_is_served(scripted):
    url, core = scripted()
    with httpx.Client(base_url=url, headers=JSON, timeout=TIMEOUT_SECONDS) as client:
        for body, expected in [
            (b'{"input_ids": [' + b"[]," * 2**19 + b"[]]}", "524288 strings, arrays and objects"),
            (b'{"input_ids": [' + b"1," * 2**22 + b"1]}", "4194304 values"),
            (b'{"text": "a", "x": ' + b"[" * 256 + b"]" * 256 + b"}", "256 levels"),
            (json.dumps(dict.fromkeys(map(str, range(1025)))), "1025 fields, and the limit is 1024"),
            ('{"text": "a"}'.encode("utf-16"), "parsing"),
        ]:
            response = client.post("/generate", content=body)
            assert response.status_code == 400 and expected in response.json()["message"]
        batch = [[index] * 500 for index in range(64)]
        assert client.post("/generate", json={"input_ids": batch}).status_code == 200
    assert [job.prompt for job in core.jobs] == batch


@pytest.mark.parametrize(
    "fields",
    [
        {"padding": "a" * 2**17},
        {"text": ["blocked"] * 300},
        {"padding": "a" * 2**17, "sampling_params": {"regex": "a"}},
        {"text": ["blocked"] * 16, "sampling_params": [{"regex": "a"}] * 16},
    ],
    ids=["large body", "many prompts", "large grammar", "many grammars"],
)
def test_expensive_requests_leave_threads_for_cheap_ones(scripted, monkeypatch, fields):
    for name in ("PLAIN_THREAD_COUNTS", "GRAMMAR_THREAD_COUNTS"):
        monkeypatch.setattr(preparation, name, (1, 1, 1))
    entered, released, encode = threading.Event(), threading.Event(), Frontend.encode

    def block_encoding(self, name, text, *arguments, **keywords):
        if text == "blocked":
            entered.set()
            released.wait(2 * TIMEOUT_SECONDS)
            raise RequestError("released")
        return encode(self, name, text, *arguments, **keywords)

    monkeypatch.setattr(Frontend, "encode", block_encoding)
    url, _ = scripted()
    with httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS) as client, ThreadPoolExecutor() as pool:
        expensive = pool.submit(client.post, "/generate", json={"text": "blocked"} | fields)
        try:
            assert entered.wait(TIMEOUT_SECONDS)
            for route, body in [
                ("/generate", {"text": "a", "padding": "a" * 8192}),
                ("/generate", {"text": "a", "sampling_params": {"regex": "ok"}}),
                ("/tokenize", {"prompt": "a" * 8192}),
            ]:
                assert client.post(route, json=body).status_code == 200
        finally:
            released.set()
        assert expensive.result().json()["message"] == "released"


def test_running_request_holds_neither_parsing_slot_nor_budget(scripted, monkeypatch):
    monkeypatch.setattr(uploads, "BUDGET_BYTES", 0)
    url, core = scripted()
    core.runs = []
    body = {"text": "a", "stream": True, "padding": "a" * 2**20}
    with httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS) as client, ThreadPoolExecutor() as pool:
        responses = [pool.submit(client.post, "/generate", json=body | {"stream": False}) for _ in range(3)]
        eventually(lambda: len(core.running) == 3)
        client.post("/abort_request", json={"abort_all": True})
        assert [response.result().status_code for response in responses] == [200] * 3


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"", b""),
        (HEAD, b""),
        (HEAD + b"Content-Length: 9\r\n\r\n{", b"HTTP/1.1 408"),
        (HEAD + b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n", b"HTTP/1.1 408"),
    ],
    ids=["nothing", "headers", "body", "chunked body"],
)
def test_unfinished_request_is_disconnected(scripted, monkeypatch, data, expected):
    monkeypatch.setattr(uploads, "UPLOAD_TIMEOUT_SECONDS", 0.05)
    url, _ = scripted(keep_alive_seconds=75 if expected else 0.05)
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port), TIMEOUT_SECONDS) as connection:
        connection.sendall(data)
        with connection.makefile("rb") as reader:
            assert reader.read()[:12] == expected


class FakeUpload:
    """A request to `UploadLimits` whose body arrives through `messages`."""

    def __init__(self, limits, *sizes):
        self.messages = asyncio.Queue()
        for size in sizes:
            self.messages.put_nowait({"type": "http.request", "body": bytes(size), "more_body": size > 1})
        self.task = asyncio.create_task(limits({"headers": []}, self.messages.get, None))


async def read_body(scope, receive, send):
    while (await receive())["more_body"]:
        pass


async def run_ready_tasks():
    for _ in range(10):
        await asyncio.sleep(0)


def test_full_budget_pauses_large_uploads_but_not_small_ones(monkeypatch):
    chunk_bytes = uploads.SMALL_BODY_BYTES + 1
    monkeypatch.setattr(uploads, "BUDGET_BYTES", chunk_bytes)

    async def run_uploads():
        limits = uploads.UploadLimits(read_body)
        stalled = [FakeUpload(limits, chunk_bytes) for _ in range(2)]
        large, small = FakeUpload(limits, chunk_bytes, chunk_bytes, 1), FakeUpload(limits, 100, 100, 1)
        await run_ready_tasks()
        assert (small.task.done(), large.task.done(), large.messages.qsize()) == (True, False, 2)

        monkeypatch.setattr(uploads, "BUDGET_TIMEOUT_SECONDS", 0)
        with pytest.raises(HTTPException, match=r"503.*budget"):
            await FakeUpload(limits, chunk_bytes, 1).task

        for upload in stalled:
            upload.task.cancel()
        await large.task
        assert (limits.used_bytes, limits.overflow_lock.locked()) == (0, False)

    asyncio.run(run_uploads())


@pytest.mark.parametrize(("bytes_per_second", "times_out"), [(2, True), (uploads.MIN_BYTES_PER_SECOND, False)])
def test_upload_timeout_depends_on_the_rate(bytes_per_second, times_out):
    async def run_upload():
        clock = [0]
        asyncio.get_running_loop().time = lambda: clock[0]
        upload = FakeUpload(uploads.UploadLimits(read_body), 2**22)  # A fast start earns no extra time.
        for size in [bytes_per_second] * 2 * uploads.UPLOAD_TIMEOUT_SECONDS + [1]:
            await run_ready_tasks()
            clock[0] += 1
            upload.messages.put_nowait({"type": "http.request", "body": bytes(size), "more_body": size > 1})
        await upload.task

    with pytest.raises(HTTPException, match="408") if times_out else contextlib.nullcontext():
        asyncio.run(run_upload())
