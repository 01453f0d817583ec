"""Time the gated delta layers of Qwen3.5-9B, with random weights.

    python benchmarks/gpu_recurrence.py --stages 1 3 5 7

Neighbouring kernels overlap, so the recurrence is timed as the difference between a graph of whole layers and a graph
of their products alone. Every count of stages must give the same bits. `--device cpu` times the Numba kernels.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch

from forerun.cache.recurrent import RecurrentCache, RecurrentShape
from forerun.models.delta import GatedDelta
from forerun.models.families import read_architecture
from forerun.models.weights import Loader, RandomWeights
from forerun.ops.backends import load_backend
from forerun.ops.records import Entries, Outcome, Shape
from forerun.runtime.layout import Layout
from forerun.runtime.tables import make_places, make_tables, make_tree

# Requests, nodes of each one's tree, and rows of its chunk.
CASES = [(1, 1, 0), (32, 1, 0), (1, 4, 0), (1, 16, 0), (1, 64, 0), (32, 4, 0), (1, 0, 256), (1, 0, 2048)]
DEPTH = 8


def lay_out(ops, requests, width, span):
    """Binary trees, which accept their leftmost paths, or chunks."""
    tables = make_tables(requests + 1, width + span + 1, 1, ops.device)
    request = torch.arange(1, requests + 1, dtype=torch.int32, device=ops.device)
    entries, rows, grown = Entries(request, torch.full_like(request, span or 1)), requests * (width + span), None
    shape = Shape(requests * bool(width), width or 1, DEPTH, requests * bool(span), span or 1, rows, rows, 1 << 30)
    if width > 1:
        tree, node = make_tree(requests, 128, 1, ops.device), torch.arange(128)
        tree.size.fill_(width)
        tree.parent.copy_((node - 1) // 2)
        tree.depth.copy_((node + 1).log2())
        tree.cost.copy_(node)
        places = make_places(tree)
        grown = tree, places, ops.rank(tree, places, width, True, False)
    advance = torch.full_like(request, width.bit_length())
    path = (2 ** torch.arange(DEPTH + 1, device=ops.device) - 1).int().repeat(requests, 1)
    path *= path < width
    batch = ops.lay_out(tables, entries, tables.length, shape, grown)
    return entries, Layout(batch, shape, tables.slots), Outcome(advance, advance, path, path)


def median_ms(replay, device, repeats):
    times = []
    for _ in range(7):
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            replay()
        torch.get_device_module(device).synchronize()
        times.append((time.perf_counter() - start) / repeats)
    return 1e3 * statistics.median(times)


def measure(ops, layers, cache, case):
    """Milliseconds of the products, the recurrence and the commit, and the last layer's first output."""
    entries, layout, outcome = lay_out(ops, *case)
    generator, rows = torch.Generator().manual_seed(0), layout.shape.rows
    x = torch.randn(rows, layers[0].projection.inputs, generator=generator).to(ops.device, ops.dtype)
    mixed = x.new_ones(rows, layers[0].output.inputs)

    def products():
        for layer in layers:
            ops.linear(x, layer.projection)
            ops.linear(mixed, layer.output)

    def forward():
        for index, layer in enumerate(layers):
            parts = layer(x, cache.layer(index), layout)
        return parts

    def step():
        forward()
        cache.commit(entries, layout, outcome)

    for row in range(1, case[0] + 1):
        cache.clear(row)
    step()
    result, repeats = forward(), 10 if ops.device.type == "cuda" else 1
    alone, whole, committed = (median_ms(ops.capture(work), ops.device, repeats) for work in (products, forward, step))
    return (alone, whole - alone, committed - whole), result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--stages", type=int, nargs="+", default=[None], help="of the GPU scan's pipeline of loads")
    args = parser.parse_args()

    kernels = "triton" if args.device.type == "cuda" else "numba"
    ops = load_backend(kernels, kernels, args.device, torch.bfloat16)[0]
    config = Path(__file__).parent / "shapes" / "qwen3.5-9b" / "config.json"
    sizes = read_architecture(json.loads(config.read_text()), "qwen3.5-9b")
    loader = Loader(ops, RandomWeights(ops.device, ops.dtype))
    layers = [GatedDelta.load(loader.under(str(index)), sizes) for index in range(args.layers)]
    cache = RecurrentCache(ops, RecurrentShape(args.layers, *layers[0].heads), 33, 0, 64)
    print("requests  nodes  chunk  stages  products ms  recurrence ms  commit ms")
    for case in CASES:
        first = None
        for stages in args.stages:
            if stages:
                ops.recurrence.stages = stages
            times, result = measure(ops, layers, cache, case)
            first = result if first is None else first
            assert torch.equal(result, first), f"{stages} stages changed the bits"
            print("{:8} {:6} {:6} {:>7} {:12.3f} {:14.3f} {:10.3f}".format(*case, stages or "", *times), flush=True)


if __name__ == "__main__":
    main()
