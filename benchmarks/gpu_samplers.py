"""Time each sampler's draw on a GPU, in graphs, as a step runs it.

    python benchmarks/gpu_samplers.py [--vocabulary N] [--samplers triton flashinfer pytorch]

The logits fall off with rank as a language model's do, which matters to samplers that search or reject.
"""

import argparse
import statistics

import torch

from forerun.ops.backends import load_backend
from forerun.ops.records import Draws
from forerun.runtime.tables import make_tables
from forerun.runtime.transfer import Moment

DEVICE = torch.device("cuda", 0)
DRAWS_IN_A_GRAPH = 10
SETTINGS = {  # temperature, top-k, top-p, min-p
    "greedy": (0.0, 0, 1.0, 0.0),
    "T=1": (1.0, 0, 1.0, 0.0),
    "top-p 0.9": (1.0, 0, 0.9, 0.0),
    "T=0.6, top-k 20, top-p 0.95": (0.6, 20, 0.95, 0.0),
    "min-p 0.05": (1.0, 0, 1.0, 0.05),
}


def microseconds(ops, sampler, logits, settings):
    rows, vocabulary = logits.shape
    tables = make_tables(2, 1, vocabulary, DEVICE)
    tables.temperature[1], tables.top_k[1], tables.top_p[1], tables.min_p[1] = settings
    position = torch.arange(rows, dtype=torch.int32, device=DEVICE)
    draws, filtered = Draws(torch.ones_like(position), position), settings[1:] != (0, 1.0, 0.0)

    def work():
        for _ in range(DRAWS_IN_A_GRAPH):
            sampler.draw(logits, tables, draws, filtered)

    replay, seconds = ops.capture(work), []
    for seed in range(11):
        tables.seed.fill_(seed)
        start = Moment(DEVICE)
        replay()
        end = Moment(DEVICE)
        end.wait()
        seconds.append(end.seconds_since(start))
    return statistics.median(seconds) / DRAWS_IN_A_GRAPH * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--vocabulary", type=int, default=151936)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 256])
    parser.add_argument("--samplers", nargs="+", default=["triton", "flashinfer", "pytorch"])
    args = parser.parse_args()
    backends = [load_backend("triton", name, DEVICE, torch.bfloat16) for name in args.samplers]
    torch.manual_seed(0)
    print(f"Microseconds a draw on {torch.cuda.get_device_name(DEVICE)}, over {args.vocabulary} tokens\n")
    print(f"| Sampling | Rows | {' | '.join(args.samplers)} |\n|{' --- |' * (2 + len(backends))}")
    for name, settings in SETTINGS.items():
        for rows in args.rows:
            rank = torch.rand(rows, args.vocabulary, device=DEVICE).argsort(1) + 1
            logits = -1.5 * rank.log()
            times = (f"{microseconds(*backend, logits, settings):.1f}" for backend in backends)
            print(f"| {name} | {rows} | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    main()
