"""Measure /health and a short request beside each abusive load. Exit with 1 if either is delayed too much.

    python benchmarks/isolation.py HuggingFaceTB/SmolLM2-135M-Instruct

It takes the server's flags. The short request is a chat with an uncached prompt of about 40 tokens and 4 new tokens.
Each load runs until it ends or for --seconds, and its clients then disconnect.
"""

import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import httpx
from abusive_requests import build_abusive_loads, send_load
from serving import measure_memory, serving

from forerun.config.flags import make_parser, parse
from forerun.config.given import check_given

MAX_HEALTH_SECONDS = 1.0
MAX_SLOWDOWN = 10


def time_short_request(client):
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    body = {"messages": messages, "max_tokens": 4, "ignore_eos": True, "cache_salt": uuid.uuid4().hex}
    return client.post("/v1/chat/completions", json=body).raise_for_status().elapsed.total_seconds()


def time_health_check(client):
    return client.get("/health").raise_for_status().elapsed.total_seconds()


def sample_repeatedly(measure, is_done):
    samples = [measure()]
    while not is_done.wait(0.1):
        samples.append(measure())
    return samples


def run_load(server, address, client, load, seconds):
    """Return the load's statuses, and the samples of short requests, health checks and resident memory."""
    is_done = threading.Event()
    probes = partial(time_short_request, client), partial(time_health_check, client), partial(measure_memory, server)
    with ThreadPoolExecutor(len(probes)) as pool:
        samples = [pool.submit(sample_repeatedly, probe, is_done) for probe in probes]
        statuses = send_load(address, load, seconds)
        is_done.set()
    return statuses, *(future.result() for future in samples)


def main():
    parser = make_parser("isolation.py", __doc__)
    parser.add_argument("--seconds", type=float, default=10, help="the longest that a load runs")
    parser.add_argument("--match", default="", help="run only the loads whose name contains this")
    user_args, flags = parse(parser, None)
    with serving(check_given(user_args)) as (server, address):
        client = httpx.Client(base_url="http://{}:{}".format(*address), timeout=120, trust_env=False)
        solo_seconds = median(time_short_request(client) for _ in range(15))
        print(f"The short request takes {solo_seconds * 1000:.0f} ms alone.\n")
        print(
            "| Load | Statuses | Slowest /health | Short request: median | Slowest | Memory growth |\n"
            + "| --- " * 6
            + "|"
        )
        passed = True
        for name, load in build_abusive_loads(client.get("/v1/models").json()["data"][0]["max_model_len"]).items():
            if flags.match not in name:
                continue
            resident_before = measure_memory(server)
            statuses, short, health, resident = run_load(server, address, client, load, flags.seconds)
            print(
                f"| {name} | {', '.join(map(str, statuses))} | {max(health) * 1000:.0f} ms | "
                f"{median(short) / solo_seconds:.1f}x | {max(short) / solo_seconds:.1f}x | "
                f"{max(max(resident) - resident_before, 0) / 2**20:.0f} MiB |",
                flush=True,
            )
            passed &= max(health) <= MAX_HEALTH_SECONDS and max(short) <= MAX_SLOWDOWN * solo_seconds
            client.post("/flush_cache?timeout=60").raise_for_status()  # waits until the load's requests are aborted
    sys.exit(not passed)


if __name__ == "__main__":
    main()
