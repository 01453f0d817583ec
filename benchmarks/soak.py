"""Mixed traffic on a small pool, through a server for each drafter in turn. It exits with 1 if anything is amiss.

    python benchmarks/soak.py HuggingFaceTB/SmolLM2-135M-Instruct --minutes 20

It takes the server's flags. Requests have short and long prompts, shared openings, every kind of sampling, schemas,
stops and logprobs; some are bad, some clients leave midway, and the loads of abusive_requests.py run beside them.
Afterwards no page may be in use, memory must have stayed flat, and every finished answer must equal its rerun, alone
and without speculation. The learned drafts have random weights.
"""

import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx
from abusive_requests import build_abusive_loads, send_load
from serving import measure_memory, serving

from forerun.config.flags import make_parser, parse
from forerun.config.given import check_given
from forerun.engine.launch import target_config
from forerun.models.checkpoint import Checkpoint
from forerun.models.families import read_architecture
from forerun.runtime.devices import default_kind

DRAFTERS = ["SELF", "STANDALONE", "EAGLE", "EAGLE3", "NEXTN", "DFLASH", "DSPARK"]
ARCHITECTURES = {"EAGLE": "Eagle", "EAGLE3": "Eagle3", "DFLASH": "DFlashDraftModel", "DSPARK": "DSparkDraftModel"}
SMALL_POOL = {"max_total_tokens": 1152, "max_running_requests": 8, "chunked_prefill_size": 256}
WORDS = (  # noqa: SIM905
    "the a of and to in is was for on with as by at from river city engine list number write explain three small "
    "water light story code table first because however , . ? é 水 🙂 \n"
).split(" ")
SCHEMA = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 12}, "age": {"type": "integer"}}}
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.95},
    {"temperature": 1.2, "top_k": 20, "min_p": 0.02},
    {"temperature": 0.5, "frequency_penalty": 0.4, "repetition_penalty": 1.1, "logit_bias": {"30": 3}},
]
EXTRAS = [
    {},
    {},
    {"ignore_eos": True, "max_new_tokens": 200},  # longer than admission allows for, which leads to preemption
    {"stop": [".", " of the"]},
    {"n": 2},
    {"json_schema": json.dumps(SCHEMA | {"required": ["name", "age"]})},
    {"regex": "(yes|no), because [a-z ]{5,40}"},
]
BAD = [
    {"text": "x", "sampling_params": {"temperature": -1}},
    {"input_ids": [1, 2**31]},
    {"text": "word " * 5000},
    {"text": "x", "sampling_params": {"regex": "("}},
    {"text": "x", "sampling_params": {"n": 10**6}},
    ["not", "an", "object"],
]
# Growth over the second half of a server's run that still counts as flat.
MOST_GROWTH = 64 << 20
# The engine keeps a bounded number of graphs, which a short run does not reach. CUDA holds each in the host's memory.
GRAPH_BYTES_A_LAYER = 100 << 10


def settings_for(drafter, given, sizes, folder):
    """Lookup runs beside each of them."""
    if drafter == "SELF":
        return {}
    if drafter == "STANDALONE":
        return {"speculative_draft_model_path": given["model_path"]}
    if drafter == "NEXTN":
        return {"load_format": "dummy", "json_model_override_args": {"num_nextn_predict_layers": 1}}
    draft = {
        "model_type": "qwen3",
        "architectures": [ARCHITECTURES[drafter]],
        "vocab_size": sizes.vocabulary,
        "hidden_size": sizes.hidden,
        "intermediate_size": sizes.hidden,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "taps": [0, 1, sizes.layers],
        "block_size": 6,
        "mask_token_id": 0,
    }
    Path(folder, "config.json").write_text(json.dumps(draft | ({"markov_rank": 16} if drafter == "DSPARK" else {})))
    return {"speculative_draft_model_path": folder, "speculative_draft_load_format": "dummy"}


def make_request(chance, openings):
    length = chance.choice([3, 10, 10, 30, 30, 100, 400])
    sampling = {"max_new_tokens": chance.randint(1, 60), "sampling_seed": chance.randrange(2**40)}
    return {
        "text": chance.choice(openings) + " ".join(chance.choices(WORDS, k=length)),
        "sampling_params": sampling | chance.choice(SAMPLINGS) | chance.choice(EXTRAS),
        "cache_salt": chance.choice([None, "a"]),
        "priority": chance.choice([0, 0, 0, 1]),
    } | chance.choice([{}, {"return_logprob": True}, {"return_logprob": True, "top_logprobs_num": 3}])


def essence(replies):
    kept = "finish_reason", "output_token_logprobs", "output_top_logprobs"
    return [(it["text"], it["output_ids"], *map(it["meta_info"].get, kept)) for it in replies]


async def ask(client, body, leave_after=None):
    """Each choice's last word; None if the client left."""
    latest = {}
    async with client.stream("POST", "/generate", json=body) as response:
        if response.is_error:
            raise RuntimeError(f"A good request got {response.status_code}: {await response.aread()}")
        if not body["stream"]:
            reply = json.loads(await response.aread())
            return reply if isinstance(reply, list) else [reply]
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                latest[event.get("index", 0)] = event
                if leave_after is not None and len(event["output_ids"]) >= leave_after:
                    return None
    return [latest[index] for index in sorted(latest)]


async def visit(client, chance, openings, until, counts, finished):
    while time.monotonic() < until:
        kind = chance.choices(["whole", "streamed", "left", "impatient", "bad"], [4, 4, 1, 1, 1])[0]
        body = make_request(chance, openings) | {"stream": kind in ("streamed", "left")}
        counts[kind] += 1
        if kind == "bad":
            status = (await client.post("/generate", json=chance.choice(BAD))).status_code
            counts["bad requests not refused with 400"] += status != 400
            continue
        try:
            async with asyncio.timeout(chance.random() if kind == "impatient" else 600):
                replies = await ask(client, body, chance.randint(1, 20) if kind == "left" else None)
        except TimeoutError:
            counts["requests that hung"] += kind != "impatient"
            continue
        if replies:
            finished.append((body, essence(replies)))


async def send_abusive_loads(address, chance, context_length, until, counts):
    loads = list(build_abusive_loads(context_length).values())
    while time.monotonic() < until:
        statuses = await asyncio.to_thread(send_load, address, chance.choice(loads), chance.uniform(0.2, 3))
        counts["abusive"] += 1
        counts["abusive loads with a server error"] += not statuses.keys() <= {200, 400, "disconnected"}
        await asyncio.sleep(chance.uniform(0, 2))


async def soak(server, address, seconds, graph_bytes, flags):
    async def counters():
        return (await client.get("/server_info")).json()["internal_states"][0]

    chance, counts, finished = random.Random(flags.seed), Counter(), []
    openings = ["", *(" ".join(chance.choices(WORDS, k=length)) for length in (20, 150))]
    async with httpx.AsyncClient(base_url="http://{}:{}".format(*address), timeout=None, trust_env=False) as client:
        until = time.monotonic() + seconds
        visitors = [random.Random(chance.random()) for _ in range(flags.clients)]
        traffic = asyncio.gather(*(visit(client, own, openings, until, counts, finished) for own in visitors))
        # Abusive loads take memory while they last, so they run in the first half, before memory is compared.
        context_length = (await client.get("/v1/models")).json()["data"][0]["max_model_len"]
        await send_abusive_loads(address, random.Random(flags.seed), context_length, until - seconds / 2, counts)
        midway, graphs = measure_memory(server), (await counters())["num_graphs"]
        await traffic
        growth, new_graphs = measure_memory(server) - midway, (await counters())["num_graphs"] - graphs
        (await client.post("/flush_cache?timeout=30")).raise_for_status()
        after = await counters()
        counts["tokens left in the pool"] = after["num_used_tokens"] + after["num_cached_tokens"]
        counts["runs whose memory grew"] = growth > MOST_GROWTH + new_graphs * graph_bytes
        for body, answer in finished:
            alone = body | {"stream": False, "cache_salt": str(chance.random())}
            alone["sampling_params"] = body["sampling_params"] | {"speculative": False}
            if essence(await ask(client, alone)) != answer:
                counts["answers unlike their rerun"] += 1
                print("differs:", json.dumps(body), file=sys.stderr)

    sent = sum(counts.pop(kind, 0) for kind in ("whole", "streamed", "left", "impatient", "bad"))
    abusive_count = counts.pop("abusive", 0)
    faults = [f"{count:d} {what}" for what, count in counts.items() if count]
    print(
        f"{sent} requests, {abusive_count} abusive loads, {len(finished)} rerun, "
        f"{after['num_retractions']} preemptions, "
        f"memory {midway / 2**20:.0f} MiB midway and then {growth / 2**20:+.0f}, "
        f"{graphs} graphs and then {new_graphs:+d}: {', '.join(faults) or 'all well'}",
        flush=True,
    )
    return not faults


def main():
    parser = make_parser("soak.py", __doc__)
    parser.add_argument("--minutes", type=float, default=20, help="of traffic in all; the reruns take longer")
    parser.add_argument("--drafters", nargs="+", choices=DRAFTERS, default=DRAFTERS)
    parser.add_argument("--clients", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    given, flags = parse(parser, None)
    given, well = SMALL_POOL | check_given(given), True
    checkpoint = Checkpoint.find(given["model_path"])
    sizes = read_architecture(target_config(checkpoint, {}), checkpoint.name)
    on_gpu = given.get("device", default_kind()) != "cpu"
    seconds, graph_bytes = 60 * flags.minutes / len(flags.drafters), on_gpu * sizes.layers * GRAPH_BYTES_A_LAYER
    for turn, drafter in enumerate(flags.drafters):
        # Left to itself, the planner would soon stop running a random draft.
        pinned = {"speculative_adaptive": False, "speculative_num_steps": 3, "speculative_num_draft_tokens": 6}
        shape = {} if drafter == "SELF" else pinned | {"speculative_eagle_topk": 2}
        overlap = {"disable_overlap_schedule": turn % 2 == 0}
        with tempfile.TemporaryDirectory() as folder:
            settings = shape | overlap | settings_for(drafter, given, sizes, folder) | given
            with serving(settings) as (server, address):
                print(f"{drafter:11}", end="", flush=True)
                well &= asyncio.run(soak(server, address, seconds, graph_bytes, flags))
        flags.seed += 1
    sys.exit(not well)


if __name__ == "__main__":
    main()
