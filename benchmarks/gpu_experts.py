"""Time a mixture-of-experts MLP on the GPU, and with --table measure its tiles.

    python benchmarks/gpu_experts.py benchmarks/shapes/qwen3-30b-a3b --formats full int4
    python benchmarks/gpu_experts.py benchmarks/shapes/qwen3-30b-a3b \\
        --table src/forerun/ops/cuda/hopper_expert_tiles.json

A time is one layer's, with its norm and router, in a graph of layers too large for the cache. Random routers spread
rows more evenly than trained ones. Every tile must give the bits of the first, and the last row its bits alone.
"""

import argparse
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from gpu_tiles import DEVICE, DTYPE, random_matrix, replay_ms, write_table

from forerun.models.experts import Experts
from forerun.models.families import read_architecture
from forerun.models.weights import Loader, RandomWeights
from forerun.ops.cuda.backend import CudaOps
from forerun.ops.cuda.expert_tiles import expert_key, row_class
from forerun.ops.cuda.tiles import Tile, fit_inputs, shared_memory
from forerun.ops.experts import Bank, Stack
from forerun.ops.records import Role

LAYERS = 6


def candidates(ops, matrix, bank, rows):
    """The present tile, and others of about its height."""
    present = ops.experts.tiles.choose(matrix, bank, rows)
    if present.rows <= 32:
        shapes = [(64, 64, 4, 6), (128, 128, 4, 3), (64, 256, 4, 3), (64, 256, 4, 4)]
        shapes += [(64, 128, 4, stages) for stages in (3, 4, 5)]
    else:
        shapes = [(64, 128, 4, 4), (128, 64, 4, 3), (128, 64, 4, 4), (128, 64, 8, 4), (128, 128, 8, 3), (256, 64, 8, 4)]
    tiles = [
        Tile(height, outputs, fit_inputs(matrix, inputs), warps, stages)
        for height in {present.rows, max(present.rows // 2, 16)}
        for outputs, inputs, warps, stages in shapes
    ]
    fitting = [tile for tile in tiles if shared_memory(tile, matrix, DTYPE.itemsize) < ops.gpu.shared_memory - 2048]
    return list(dict.fromkeys([present, *fitting]))


def compile_tile(hidden, mixture, format, rows, role, tile):
    """Fills Triton's cache on disk, from another process. NaN logits run no expert, so one matrix stands for all."""
    ops, width = CudaOps(DEVICE, DTYPE), mixture.intermediate
    shapes = {Role.GATED: (2 * width, hidden), Role.PLAIN: (hidden, width)}
    matrices = {role: random_matrix(ops, *shape, role, format) for role, shape in shapes.items()}
    stacks = [Stack((matrix,) * mixture.experts, matrix) for matrix in matrices.values()]
    bank = Bank(*stacks, 0, mixture.experts, mixture.chosen, mixture.renormalise)
    ops.experts.tiles.replace(matrices[role], bank, rows, tile)
    logits = torch.full((1, rows, mixture.experts), torch.nan, device=DEVICE)
    ops.experts.mix(torch.zeros(rows, hidden, device=DEVICE, dtype=DTYPE), logits, bank, None, None)


class Layers:
    def __init__(self, sizes, format):
        self.ops, self.sizes, self.format = CudaOps(DEVICE, DTYPE), sizes, format
        loader = Loader(self.ops, RandomWeights(DEVICE, DTYPE), format)
        self.mlps = [Experts.load(loader.under(str(layer)), sizes) for layer in range(LAYERS)]
        self.bank, self.gain = self.mlps[0].bank, torch.ones(sizes.hidden, device=DEVICE)

    def run(self, residual):
        parts = None
        for mlp in self.mlps:
            residual, x = self.ops.add_norm(residual, parts, self.gain, 1e-5)
            parts = mlp(x)
        return parts

    def microseconds(self, residual):
        return 1e3 * replay_ms(self.ops, lambda: self.run(residual)) / LAYERS

    def tune(self, residual, pool):
        """Yields each matrix and its best tile, which stays in use."""
        ops, bank, rows, expected = self.ops, self.bank, len(residual), self.run(residual)
        matrices = bank.gate_up.each[0], bank.down.each[0]
        jobs = [(matrix, candidates(ops, matrix, bank, rows)) for matrix in matrices]
        model = self.sizes.hidden, self.sizes.mixture, self.format, rows
        for job in [pool.submit(compile_tile, *model, matrix.role, tile) for matrix, tiles in jobs for tile in tiles]:
            job.result()
        for matrix, tiles in jobs:
            times = {}
            for tile in tiles:
                ops.experts.tiles.replace(matrix, bank, rows, tile)
                if not torch.equal(self.run(residual), expected):
                    raise AssertionError(f"{tile} changes the bits of {expert_key(matrix, bank)}")
                times[tile] = self.microseconds(residual)
            best = min(times, key=times.get)
            ops.experts.tiles.replace(matrix, bank, rows, best)
            yield matrix, best

    def report(self, residual):
        rows, bank = len(residual), self.bank
        if not torch.equal(self.run(residual)[:, -1:], self.run(residual[-1:])):
            raise AssertionError(f"a row's bits differ alone and among {rows}")
        matrices, time = (bank.gate_up.each[0], bank.down.each[0]), self.microseconds(residual)
        touched = bank.experts * (1 - (1 - bank.chosen / bank.experts) ** rows)  # expected
        size = sum(field.nbytes for matrix in matrices for field in matrix if isinstance(field, torch.Tensor))
        flops = 6 * rows * bank.chosen * self.sizes.hidden * self.sizes.mixture.intermediate
        rates = f"{touched * size / time / 1e6:.2f} TB/s, {flops / time / 1e6:.0f} TFLOPS"
        print(f"{self.format}, {rows} rows: {time:.1f} us, {rates}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", type=Path, help="a folder with the model's config.json")
    parser.add_argument("--formats", nargs="+", default=["full"], choices=["full", "fp8", "int8", "int4"])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 4, 16, 32, 64, 256, 1024, 8192])
    parser.add_argument("--table", type=Path, help="the tile table to add to")
    args = parser.parse_args()
    sizes = read_architecture(json.loads((args.shape / "config.json").read_bytes()), str(args.shape))
    table = json.loads(args.table.read_text()) if args.table and args.table.exists() else {}
    with ProcessPoolExecutor(min(os.cpu_count(), 16), multiprocessing.get_context("spawn")) as pool:
        for format in args.formats:
            layers = Layers(sizes, format)
            for rows in args.rows:
                residual = torch.randn(rows, sizes.hidden, device=DEVICE)
                if args.table:
                    for matrix, tile in layers.tune(residual, pool):
                        table.setdefault(expert_key(matrix, layers.bank), {})[str(row_class(rows))] = [*map(int, tile)]
                    write_table(args.table, table)
                layers.report(residual)


if __name__ == "__main__":
    main()
