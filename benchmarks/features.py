"""Each feature through Engine and through HTTP, at one size and at ten times that.

    python benchmarks/features.py HuggingFaceTB/SmolLM2-135M-Instruct

It takes the server's flags, and needs a tokenizer and a context of 8,192 tokens. Speculation is off unless it is asked
for, so that the text does not decide the time. A feature's cost is its time over that of `plain`, whose 32 tokens most
cases share. Growth is the larger size's time over the smaller's: above 10, something grows faster than its work.
"""

import json
import random
import time
from pathlib import Path

import httpx
from serving import serving

import forerun
from forerun.config.flags import make_parser, parse
from forerun.config.given import check_given

TEXT = Path(__file__).parent.parent.joinpath("docs", "architecture.md").read_text()


def ids(count, seed=0):
    return random.Random(seed).choices(range(100, 10000), k=count)


def request(prompt=16, tokens=32, options=None, **sampling):
    sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True} | sampling
    return {"input_ids": ids(prompt) if isinstance(prompt, int) else prompt, "sampling_params": sampling} | (
        options or {}
    )


def schema(fields):
    """Never the same twice, so that it has to be compiled."""
    properties = {f"field_{random.random()}": {"type": "string", "minLength": 200} for _ in range(fields)}
    return json.dumps({"type": "object", "properties": properties, "required": list(properties)})


def chat(turns):
    history = ids(40 * turns)
    return [request(history[: 40 * turn], 8) for turn in range(1, turns + 1)]


# A name, the smaller size, and the requests for a size, which are sent one after another.
CASES = [
    ("plain", 1, lambda size: [request()] * size),
    ("answer tokens", 200, lambda size: [request(tokens=size)]),
    ("streamed tokens", 200, lambda size: [request(tokens=size, options={"stream": True})]),
    ("streamed logprobs", 100, lambda size: [request(tokens=size, options={"stream": True, "return_logprob": True})]),
    ("prompt tokens", 800, lambda size: [request(size, 1)]),
    ("prompt logprobs", 200, lambda size: [request(size, 1, {"return_logprob": True, "logprob_start_len": 0})]),
    ("top logprobs", 3, lambda size: [request(options={"return_logprob": True, "top_logprobs_num": size})]),
    ("top-p at temperature", 0.2, lambda size: [request(temperature=size, top_p=0.95)]),
    (
        "penalties and biases",
        100,
        lambda size: [request(frequency_penalty=0.5, logit_bias=dict.fromkeys(ids(size), 1))],
    ),
    ("stop strings", 3, lambda size: [request(stop=[TEXT[at::97][:40] for at in range(size)])]),
    ("stop patterns", 3, lambda size: [request(stop_regex=[f"{at}x[a-z]+y{at}" for at in range(size)])]),
    ("schema fields", 20, lambda size: [request(json_schema=schema(size), ignore_eos=False)]),
    ("tokens in a schema", 20, lambda size: [request(tokens=size, regex="[a-z ]{4000}", ignore_eos=False)]),
    ("n", 12, lambda size: [request(temperature=1, n=size)]),
    ("streams", 25, lambda size: [request([ids(16, seed) for seed in range(size)], options={"stream": True})]),
    ("chat turns", 5, chat),
]


def main():
    parser = make_parser("features.py", __doc__)
    parser.add_argument("--only", nargs="+", choices=[case[0] for case in CASES], metavar="CASE")
    parser.add_argument("--rounds", type=int, default=2, help="the quickest counts")
    given, flags = parse(parser, None)
    defaults = {"speculative_algorithm": "NONE", "max_total_tokens": 32768, "max_running_requests": 256}
    settings = defaults | {"incremental_streaming_output": True} | check_given(given)

    with serving(settings) as (_, address), forerun.Engine(**settings) as engine:
        client = httpx.Client(base_url="http://{}:{}".format(*address), timeout=None, trust_env=False)

        def in_process(body):
            for _ in engine.generate(**body):
                pass

        def over_http(body):
            client.post("/generate", json=body).raise_for_status()

        def seconds(send, bodies):
            engine.flush_cache()
            client.post("/flush_cache")
            time.sleep(0.2)  # for the other side's threads to stop spinning
            began = time.perf_counter()
            for body in bodies:
                send(body)
            return time.perf_counter() - began

        print(f"{'':22}{'size':>6}  {'Engine, ms':>10}{'x10':>8}{'growth':>8}  {'HTTP, ms':>10}{'x10':>8}{'growth':>8}")
        for name, size, bodies in (case for case in CASES if not flags.only or case[0] in flags.only):
            line = f"{name:22}{size:6}"
            for send in in_process, over_http:
                small, large = (min(seconds(send, bodies(n)) for _ in range(flags.rounds)) for n in (size, 10 * size))
                line += f"  {1000 * small:10.0f}{1000 * large:8.0f}{large / small:8.1f}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
