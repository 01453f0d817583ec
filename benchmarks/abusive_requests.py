"""Requests that are expensive for a server, shared by the isolation benchmark and the soak test."""

import contextlib
import http.client
import json
import random
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple


class AbusiveLoad(NamedTuple):
    bodies: list[bytes]  # sent concurrently
    path: str = "/generate"
    declared_length: int | None = None  # a Content-Length above the body's, so that the upload never finishes


def encode_request(text="Once upon a time", fields=None, **sampling_params):
    return json.dumps({"text": text, "sampling_params": sampling_params} | (fields or {})).encode()


def build_reference_chain(length):
    definitions = {f"d{index}": {"$ref": f"#/$defs/d{index + 1}"} for index in range(length)}
    return json.dumps({"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"type": "integer"}}})


def build_abusive_loads(context_length):
    rng = random.Random(0)
    long_length = min(2000, context_length - 64)
    endless = {"max_new_tokens": long_length, "ignore_eos": True}
    prompts = [rng.choices(range(200), k=long_length) for _ in range(40)]
    top_logprobs = {"return_logprob": True, "top_logprobs_num": 20}
    ambiguous_grammar = "root ::= s\ns ::= s s | [a-z ]"
    empty_lists = b'{"input_ids": [' + b"[]," * (2**24 // 3 - 10) + b"[]]}"
    long_chat = {"messages": [{"role": "user", "content": "水" * (2**20 - 1000)}]}
    return {
        "schema with 5,000 chained $refs": AbusiveLoad([encode_request(json_schema=build_reference_chain(5000))]),
        "12 regexes of 10^9 characters": AbusiveLoad(
            [encode_request(regex=f"(({letter}{{1000}}){{1000}}){{1000}}") for letter in "abcdefghijkl"]
        ),
        "ambiguous grammar": AbusiveLoad([encode_request(ebnf=ambiguous_grammar, **endless)]),
        "ambiguous grammar, n=128": AbusiveLoad([encode_request(ebnf=ambiguous_grammar, n=128, **endless)]),
        "grammar that forces endless text": AbusiveLoad([encode_request(ebnf="start: /[xy]/ x\nx: /b{1000}/ x")]),
        "stop_regex with 2^200 states, n=128": AbusiveLoad(
            [encode_request(stop_regex="a[ab]{200}c", regex="[ab]{4000}", n=128, **endless)]
        ),
        "exponential stop_regex, n=128": AbusiveLoad(
            [encode_request(stop_regex=[r"(a?|b?){40}\b!", r"(\w+\s?)+!{9}"], n=128, **endless)]
        ),
        "stream with 20 top logprobs": AbusiveLoad(
            [encode_request("1, " * 20, top_logprobs | {"stream": True}, temperature=0, **endless)]
        ),
        "20 top logprobs of 8 long prompts": AbusiveLoad(
            [encode_request(None, top_logprobs | {"input_ids": prompts[:8], "logprob_start_len": 0}, max_new_tokens=1)]
        ),
        "20 top logprobs of a prompt, n=64": AbusiveLoad(
            [encode_request(None, top_logprobs | {"input_ids": prompts[0], "logprob_start_len": 0}, n=64)]
        ),
        "n=128": AbusiveLoad([encode_request(n=128, **endless)]),
        "batch of 40 long prompts": AbusiveLoad([encode_request(None, {"input_ids": prompts}, max_new_tokens=16)]),
        "40 requests with long prompts": AbusiveLoad(
            [encode_request(None, {"input_ids": prompt[::-1]}, max_new_tokens=16) for prompt in prompts]
        ),
        "8 prompts of 1 MiB": AbusiveLoad([encode_request("🙂" * 2**20), encode_request("a" * 2**20)] * 4),
        "8 chats of 1 MiB": AbusiveLoad([json.dumps(long_chat).encode()] * 8, "/v1/chat/completions"),
        "4 bodies of 16 MiB of empty lists": AbusiveLoad([empty_lists] * 4),
        "64 unfinished uploads of 16 MiB": AbusiveLoad([empty_lists[:-100]] * 64, declared_length=len(empty_lists)),
    }


def send_load(address, load, timeout_seconds):
    """Send the load's bodies, and disconnect after `timeout_seconds`. Return a count of each response status."""
    connections = [http.client.HTTPConnection(*address) for _ in load.bodies]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(connections)) as pool:
        for connection in connections:
            stack.enter_context(contextlib.closing(connection)).connect()
        sockets = [connection.sock for connection in connections]
        futures = [pool.submit(send_body, it, load, body) for it, body in zip(connections, load.bodies, strict=True)]
        wait(futures, timeout_seconds)
        for open_socket in sockets:
            with contextlib.suppress(OSError):
                open_socket.shutdown(socket.SHUT_RDWR)
    return Counter(future.result() for future in futures)


def send_body(connection, load, body):
    headers = {"Content-Type": "application/json", "Content-Length": load.declared_length or len(body)}
    try:
        connection.request("POST", load.path, body, headers)
        response = connection.getresponse()
        while response.read(2**20):
            pass
        return response.status
    except (OSError, http.client.HTTPException):
        return "disconnected"
