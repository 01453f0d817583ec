"""What HTTP costs against a streamed Engine, and whether a heavy request stalls other streams.

    python benchmarks/http_cost.py HuggingFaceTB/SmolLM2-360M-Instruct
    python benchmarks/http_cost.py FOLDER_WITH_A_CONFIG --load-format dummy --max-total-tokens 65536

It takes the server's flags. Both sides hold a copy of the model, and take turns at the same requests. The client only
reads bytes while the clock runs, since it shares the cores with the server. Speculation is off unless it is asked for.
"""

import contextlib
import json
import random
import re
import selectors
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise

import httpx
from serving import serving

import forerun
from forerun.config.flags import make_parser, parse
from forerun.config.given import check_given

PROMPT_TOKENS = 32
SETTLE_SECONDS = 0.3  # for the other side's threads to stop spinning


@dataclass
class Stream:
    received: bytearray = field(default_factory=bytearray)
    arrivals: list[float] = field(default_factory=list)

    def events(self):
        return [json.loads(data) for data in re.findall(rb"^data: (\{.*)$", self.received, re.MULTILINE)]


def request_bytes(body):
    content = json.dumps(body).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{head}Connection: close\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content


def over_http(address, prompts, tokens, until=lambda streams: False):
    """A connection for each prompt. `until` is asked after each read, and ends the streams early."""
    common = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    common |= {"stream": True, "stream_options": {"include_usage": True}}
    streams = [Stream() for _ in prompts]
    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as stack:
        for prompt, stream in zip(prompts, streams, strict=True):
            connection = stack.enter_context(socket.create_connection(address))
            connection.sendall(request_bytes(common | {"prompt": prompt}))
            selector.register(connection, selectors.EVENT_READ, stream)
        while selector.get_map() and not until(streams):
            for key, _ in selector.select():
                if data := key.fileobj.recv(2**16):
                    key.data.received += data
                    key.data.arrivals.append(time.perf_counter())
                else:
                    selector.unregister(key.fileobj)
    return streams


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def compare(engine, server, address, draw, flags):
    params = {"max_new_tokens": flags.tokens, "temperature": 0, "ignore_eos": True}
    total = flags.streams * flags.tokens
    seconds, cpu, events = {"Engine": [], "HTTP": []}, 0.0, 0
    for turn in range(-1, flags.rounds):  # The first warms both up.
        prompts = [draw(PROMPT_TOKENS) for _ in range(flags.streams)]
        for side in sorted(seconds, reverse=turn % 2):
            time.sleep(SETTLE_SECONDS)
            before, began = cpu_seconds(server), time.perf_counter()
            if side == "Engine":
                made = sum(len(chunk["output_ids"]) for chunk in engine.generate(None, params, prompts, stream=True))
                took = time.perf_counter() - began
            else:
                streams = over_http(address, prompts, flags.tokens)
                took = time.perf_counter() - began
                made = sum(stream.events()[-1]["usage"]["completion_tokens"] for stream in streams)
            assert made == total, f"{side} made {made} tokens of {total}"
            if turn >= 0:
                seconds[side].append(took)
                if side == "HTTP":
                    cpu += cpu_seconds(server) - before
                    events += sum(len(stream.events()) for stream in streams)

    costs = [100 * (1 - ours / theirs) for ours, theirs in zip(seconds["Engine"], seconds["HTTP"], strict=True)]
    print(f"{flags.streams} streams of {flags.tokens} tokens, prompts included; medians of {flags.rounds} rounds")
    for side, times in seconds.items():
        print(f"  {side:8}{total / statistics.median(times):9.1f} tokens/s")
    print(f"  HTTP costs {statistics.median(costs):.1f}% (rounds from {min(costs):.1f}% to {max(costs):.1f}%)")
    made = total * flags.rounds
    print(f"  the server's own process: {1e6 * cpu / made:.0f} us of CPU a token, {made / events:.1f} tokens an event,")
    print(f"  {server.memory_info().rss / 2**20:.0f} MiB resident")


def heavy_requests(info, draw, flags):
    length = min(flags.long_prompt, info["max_req_input_len"])
    yield f"a prompt of {length} tokens", {"prompt": draw(length)}
    if not info["skip_tokenizer_init"]:
        words = " ".join(map(str, draw(250_000)))
        yield "a million characters, refused", {"prompt": words[:1_000_000]}
        yield "the first grammar since the launch", {"prompt": "Yes?", "regex": "yes|no"}
        fields = {f"field_{at}": {"type": "string", "pattern": f"^[a-z]{{1,{at % 20 + 1}}}$"} for at in range(1400)}
        schema = {"type": "object", "properties": fields, "required": list(fields)}
        yield f"a cold schema of {len(json.dumps(schema)) // 1000} kB", {"prompt": "JSON:", "json_schema": schema}


def stalls(address, info, draw, flags):
    def intrude(body):
        began = time.perf_counter()
        status = client.post("/v1/completions", json=body | {"max_tokens": 1}).status_code if body else time.sleep(1)
        return began, time.perf_counter(), status

    print("The longest silence of a bystanding stream, during")
    client = httpx.Client(base_url="http://{}:{}".format(*address), timeout=600, trust_env=False)
    with client, ThreadPoolExecutor(1) as pool:
        for name, body in [("nothing", None), *heavy_requests(info, draw, flags)]:
            sent = []

            def until(streams, body=body, sent=sent):
                arrivals = streams[0].arrivals
                if not sent and len(arrivals) > 8:
                    sent.append(pool.submit(intrude, body))
                return sent and sent[0].done() and arrivals[-1] > sent[0].result()[1]

            (stream,) = over_http(address, [draw(PROMPT_TOKENS)], info["max_req_input_len"], until)
            began, ended, status = sent[0].result()
            longest = max(after - before for before, after in pairwise(stream.arrivals) if after > began)
            answered = f", answered with {status} in {ended - began:.2f} s" if body else ""
            print(f"  {name + ':':36}{1000 * longest:7.0f} ms{answered}")


def main():
    parser = make_parser("http_cost.py", __doc__)
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=128, help="of each answer")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--long-prompt", type=int, default=4096, help="tokens")
    given, flags = parse(parser, None)
    defaults = {"speculative_algorithm": "NONE", "max_total_tokens": 32768, "incremental_streaming_output": True}
    settings = defaults | check_given(given)
    chance = random.Random(0)

    def draw(count):
        return [chance.randrange(256) for _ in range(count)]  # Every vocabulary has these.

    with serving(settings) as (server, address), forerun.Engine(**settings) as engine:
        compare(engine, server, address, draw, flags)
        stalls(address, engine.get_server_info(), draw, flags)


if __name__ == "__main__":
    main()
