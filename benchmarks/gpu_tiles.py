"""Measure the tile table of the GPU back end.

    python benchmarks/gpu_tiles.py src/forerun/ops/cuda/hopper_tiles.json llama-8b:full llama-8b:int4 llama-8b:fp8

A format may name its group. Targets use int8/64 and int4/32, and checkpoints with FP8 in blocks fp8/128.

Neighbouring kernels overlap, so each tile is timed where it will run: in a graph of whole layers, whose weights are
too many for the cache. Every tile must give the bits of the first. The table's other shapes are kept.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from forerun.ops.cuda.backend import CudaOps
from forerun.ops.cuda.launch import cdiv
from forerun.ops.cuda.tiles import Tile, count_parts, fit_inputs, shared_memory, sums_groups, table_key
from forerun.ops.quantize import quantize
from forerun.ops.records import Entries, Role, Rotary, Shape
from forerun.runtime.tables import make_places, make_tables, make_tree

DEVICE = torch.device("cuda")
DTYPE = torch.bfloat16
ROWS = (16, 32, 64, 128, 256, 512)  # above these the rule's tile is as good as any


class Model(NamedTuple):
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    size: int
    vocabulary: int

    def matrices(self):
        """Outputs, inputs and role of a layer's four matrices, and of the head."""
        return [
            ((self.heads + 2 * self.kv_heads) * self.size, self.hidden, Role.PLAIN),
            (self.hidden, self.heads * self.size, Role.PARTIAL),
            (2 * self.inner, self.hidden, Role.GATED),
            (self.hidden, self.inner, Role.PARTIAL),
            (self.vocabulary, self.hidden, Role.SCORES),
        ]


MODELS = {
    "llama-8b": Model(4096, 14336, 32, 8, 128, 128256),
    "qwen3-8b": Model(4096, 12288, 32, 8, 128, 151936),
    "llama-1b": Model(2048, 8192, 32, 8, 64, 128256),
}


def random_matrix(ops, outputs, inputs, role, format):
    format, _, group = format.partition("/")
    weight = torch.randn(outputs, inputs, device=DEVICE, dtype=DTYPE) * inputs**-0.5
    if group:
        weight = quantize(weight, format).regrouped(int(group))
    return ops.pack(weight, None, role, format)


def format_for(role, format):
    """A quantised target has an int8 head."""
    return "int8" if role is Role.SCORES and format in ("fp8", "fp8/128", "int4/32") else format


class Layers:
    """Decoder layers with random weights."""

    def __init__(self, ops, model, format, count):
        self.ops, self.model = ops, model
        *layer, head = model.matrices()
        self.weights = [[random_matrix(ops, *shape, format) for shape in layer] for _ in range(count)]
        self.head = random_matrix(ops, *head, format_for(Role.SCORES, format))
        self.gain = torch.ones(model.hidden, device=DEVICE)
        # PyTorch retires the graphs' memory pool along with the last graph that uses it.
        self._graph = ops.capture(lambda: self.gain.fill_(1))

    def load(self, trees, width, context):
        """Set up a batch of binary trees."""
        ops, model, positions = self.ops, self.model, context + width
        tables = make_tables(trees + 1, positions, 1, DEVICE)
        tables.slots.copy_(torch.arange(tables.slots.numel()).view_as(tables.slots))
        tables.length.fill_(context)
        tree, node = make_tree(trees, 128, 1, DEVICE), torch.arange(128)
        tree.size.fill_(width)
        tree.parent.copy_((node - 1) // 2)
        tree.depth.copy_((node + 1).log2())
        tree.cost.copy_(node)
        places = make_places(tree)
        request = torch.arange(1, trees + 1, dtype=torch.int32, device=DEVICE)
        self.shape = Shape(trees, width, 8, 0, 1, trees * width, trees * width, ops.context_bucket(positions))
        grown = tree, places, ops.rank(tree, places, width, True, False)
        self.batch = ops.lay_out(tables, Entries(request, torch.ones_like(request)), tables.length, self.shape, grown)
        self.slots = tables.slots
        self.kv = torch.randn(
            len(self.weights), 2, model.kv_heads, self.slots.numel(), model.size, device=DEVICE, dtype=DTYPE
        )
        self.rotary = Rotary(torch.rand(positions, model.size, device=DEVICE), None, None, 1e-5)
        self.residual = torch.randn(trees * width, model.hidden, device=DEVICE)

    def run(self):
        ops, residual, parts = self.ops, self.residual, None
        for (qkv, out, up, down), kv in zip(self.weights, self.kv, strict=True):
            residual, x = ops.add_norm(residual, parts, self.gain, 1e-5)
            query = ops.rope_store(ops.linear(x, qkv), self.rotary, kv, self.batch)
            parts = ops.linear(ops.attend(query, kv, self.slots, self.batch, self.shape, None), out)
            residual, x = ops.add_norm(residual, parts, self.gain, 1e-5)
            parts = ops.linear(ops.linear(x, up), down)
        return ops.add_norm(residual, parts, self.gain, 1e-5)[1]

    def run_head(self):
        return self.ops.linear(self.ops.add_norm(self.residual, None, self.gain, 1e-5)[1], self.head)


def replay_ms(ops, work, repeats=9):
    replay = ops.capture(work)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    replay()
    for event in events:
        replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events))


def sensible_tiles(format, rows):
    if format == "fp8":  # the same bytes at a time
        tiles = sensible_tiles("full", rows)
        return [tile._replace(inputs=2 * tile.inputs) for tile in tiles if tile.outputs >= 64]
    if format != "full" and rows <= 32:
        shapes = [(64, 128, 4, 5), (128, 256, 4, 3), (128, 256, 8, 4), (64, 512, 4, 3), (64, 512, 4, 4)]
        return [Tile(rows, *shape) for shape in shapes] + [Tile(rows, 64, 256, 4, stages) for stages in (3, 4, 5)]
    if format != "full":
        shapes = [(64, 128, 4, 4), (64, 256, 4, 3)]
        shapes += [(128, depth, warps, stages) for depth, stages in [(64, 4), (128, 3)] for warps in (4, 8)]
        heights = {min(rows, 256), min(max(rows // 2, 64), 128)}
        return [Tile(height, *shape) for shape in shapes for height in heights]
    if rows <= 32:
        shapes = [(64, 64, 4, 6), (64, 128, 4, 5), (64, 256, 4, 4), (128, 64, 4, 5)]
        tiles = [Tile(rows, *shape, bulk) for shape in shapes for bulk in (False, True)]
        shapes = [(32, 128, 2, 6), (32, 256, 4, 5), (64, 128, 4, 4), (64, 128, 4, 6), (128, 128, 4, 4)]
        return tiles + [Tile(rows, *shape) for shape in shapes]
    sizes = [(32, 64), (64, 64), (64, 128), (128, 64), (128, 128), (128, 256), (256, 64), (256, 128)]
    tiles = [
        Tile(height, width, depth, 8 if height * width > 128 * 128 else 4, stages, bulk=True)
        for height, width in sizes
        for depth, stages in [(64, 3), (64, 4), (64, 6), (128, 4)]
        if rows // 8 <= height <= rows and (stages > 3 or height * width >= 128 * 128)
    ]
    return [*tiles, Tile(min(rows, 128), 64, 128, 4, 4), Tile(min(rows, 256), 128, 64, 8, 4)]


def candidates(ops, matrix, rows):
    """The present tile, and those that fit and neither leave the GPU empty nor are needlessly small."""
    parts = count_parts(matrix)

    def programs(tile):
        return cdiv(rows, tile.rows) * cdiv(len(matrix.weight), tile.outputs) * parts

    tiles = sensible_tiles(matrix.format, rows)
    if sums_groups(matrix):  # a group at a time, and registers for two sums
        tiles = [
            tile._replace(
                inputs=matrix.group,
                stages=min(tile.stages * tile.inputs // matrix.group, 12),
                warps=max(tile.warps, min(tile.rows * tile.outputs // 2048, 8)),
            )
            for tile in tiles
        ]
    fitting = [
        tile
        for tile in tiles
        if shared_memory(tile, matrix, DTYPE.itemsize) < ops.gpu.shared_memory - 2048
        and fit_inputs(matrix, tile.inputs, parts) == tile.inputs
        and programs(tile) >= 48
        and tile.rows * tile.outputs * (1 + sums_groups(matrix)) <= 4096 * tile.warps  # or the sums spill
    ]
    fewest = min(map(programs, fitting), default=0)
    large = [tile for tile in fitting if programs(tile) <= 4 * max(fewest, 96)]
    return list(dict.fromkeys([ops.tiles.choose(matrix, rows)[0], *large]))


def compile_tiles(shape, format, rows, tiles):
    """Fills Triton's cache on disk, from another process."""
    ops = CudaOps(DEVICE, DTYPE)
    matrix = random_matrix(ops, *shape, format_for(shape[2], format))
    for tile in tiles:
        ops.tiles.replace(matrix, rows, tile)
        ops.linear(torch.zeros(rows, matrix.inputs, device=DEVICE, dtype=DTYPE), matrix)
    del matrix
    torch.cuda.empty_cache()  # there is a process for each core


def search(layers, format, row_counts, pool):
    """Yields each matrix, row count, and the times of its tiles. The best tile stays in use for the next search."""
    ops = layers.ops
    matrices = list(zip([*layers.weights[0], layers.head], layers.model.matrices(), strict=True))
    jobs = [(rows, matrix, shape, candidates(ops, matrix, rows)) for rows in row_counts for matrix, shape in matrices]
    parts = [
        pool.submit(compile_tiles, shape, format, rows, tiles[half::2])
        for rows, _, shape, tiles in jobs
        for half in (0, 1)
    ]
    for part in parts:
        part.result()
    for rows, matrix, _, tiles in jobs:
        layers.load(max(rows // 16, 1), 16, 500)
        x = torch.randn(rows, matrix.inputs, device=DEVICE, dtype=DTYPE)
        expected, times = ops.linear(x, matrix), {}
        for tile in tiles:
            ops.tiles.replace(matrix, rows, tile)
            if not torch.equal(ops.linear(x, matrix), expected):
                raise AssertionError(f"{tile} changes the bits of {table_key(matrix)}")
            times[tile] = replay_ms(ops, layers.run_head if matrix is layers.head else layers.run)
        ops.tiles.replace(matrix, rows, min(times, key=times.get))
        yield matrix, rows, times


def write_table(path, table):
    lines = [f"{json.dumps(key)}: {json.dumps(table[key])}" for key in sorted(table)]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("models", nargs="+", help=f"MODEL:FORMAT, where MODEL is one of {', '.join(MODELS)}")
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS, choices=ROWS)
    args = parser.parse_args()
    table = json.loads(args.table.read_text()) if args.table.exists() else {}
    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn")) as pool:
        for name, format in (model.split(":") for model in args.models):
            layers = Layers(CudaOps(DEVICE, DTYPE), MODELS[name], format, 4)
            for matrix, rows, times in search(layers, format, args.rows, pool):
                best = min(times, key=times.get)
                print(f"{table_key(matrix)}, {rows} rows: {best}, {times[best]:.3f} ms", flush=True)
                table.setdefault(table_key(matrix), {})[str(rows)] = [int(field) for field in best]
            write_table(args.table, table)


if __name__ == "__main__":
    main()
