"""Which tile a product uses: measured ones for known shapes, and a rule for the rest."""

import json
import math
from collections.abc import Hashable
from importlib import resources
from typing import NamedTuple

from forerun.ops.cuda.launch import cdiv, power_of_two
from forerun.ops.cuda.weights import FIELDS
from forerun.ops.records import Linear, Role, WeightFormat

# Row counts are rounded up to a power of two between these.
FEWEST_ROWS, MOST_ROWS = 16, 1024


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    bulk: bool = False  # load with Hopper's tensor copy engine


# Tiles from large to small, each with the stages that it takes when programs must share a processor. None has fewer
# than 64 outputs: on Hopper that would use other instructions, which sum quantised inputs in another order.
_SHORT_QUANTIZED = [
    (Tile(64, 128, 128, 4, 3), 3),
    (Tile(64, 64, 128, 4, 4), 4),
    (Tile(32, 64, 256, 4, 4), 3),
    (Tile(16, 64, 256, 4, 4), 3),
]
_LADDERS: dict[WeightFormat, list[tuple[Tile, int]]] = {
    "full": [
        (Tile(256, 128, 64, 8, 4, bulk=True), 4),
        (Tile(128, 128, 64, 4, 6, bulk=True), 3),
        (Tile(128, 64, 128, 4, 4, bulk=True), 4),
        (Tile(64, 64, 128, 4, 4, bulk=True), 4),
        (Tile(32, 64, 128, 4, 6), 4),
        (Tile(16, 64, 128, 4, 6), 4),
    ],
    # A stage holds as many bytes as one of full precision does.
    "fp8": [
        (Tile(256, 128, 128, 8, 4, bulk=True), 4),
        (Tile(128, 128, 128, 4, 6, bulk=True), 3),
        (Tile(128, 64, 256, 4, 4, bulk=True), 4),
        (Tile(64, 64, 256, 4, 4, bulk=True), 4),
        (Tile(32, 64, 256, 4, 6), 4),
        (Tile(16, 64, 256, 4, 6), 4),
    ],
    "int8": [(Tile(128, 128, 64, 8, 4), 4), *_SHORT_QUANTIZED],
    "int4": [(Tile(128, 128, 128, 4, 3), 3), *_SHORT_QUANTIZED],
}
_GROUPED_FP8 = [
    (Tile(128, 128, 128, 8, 6, bulk=True), 6),
    (Tile(128, 64, 128, 4, 8, bulk=True), 4),
    (Tile(64, 64, 128, 4, 8, bulk=True), 6),
    (Tile(32, 64, 128, 4, 10), 8),
    (Tile(16, 64, 128, 4, 10), 8),
]


class Gpu(NamedTuple):
    processors: int
    shared_memory: int  # bytes for one program
    hopper: bool
    fp8: bool = True  # its matrix units take FP8


def row_class(rows: int) -> int:
    return min(max(power_of_two(rows), FEWEST_ROWS), MOST_ROWS)


def padded_inputs(matrix: Linear) -> int:
    return matrix.weight.shape[-1] * FIELDS[matrix.format]


def count_parts(matrix: Linear) -> int:
    """How many ways the inputs are split, so that a matrix with few outputs still fills the GPU.

    This changes bits, so it depends on the matrix alone.
    """
    if matrix.role is not Role.PARTIAL:
        return 1
    wanted = 8192 if FIELDS[matrix.format] == 1 else 16384
    parts = 1
    while parts < 4 and matrix.outputs * parts < wanted and padded_inputs(matrix) % (parts * 512) == 0:
        parts *= 2
    return parts


def sums_groups(matrix: Linear) -> bool:
    """Whether each group of inputs is summed alone and then scaled, which takes a second tile of registers."""
    return matrix.format == "fp8" and matrix.group > 0


def fit_inputs(matrix: Linear, wanted: int, parts: int = 1) -> int:
    """The inputs that a tile takes at a time: `wanted`, or fewer if the matrix needs that."""
    return matrix.group if sums_groups(matrix) else math.gcd(wanted, padded_inputs(matrix) // parts)


def shared_memory(tile: Tile, matrix: Linear, itemsize: int) -> int:
    weights = tile.outputs * tile.inputs // FIELDS[matrix.format] * matrix.weight.itemsize
    scales = 0
    if matrix.scale is not None and matrix.group:
        scales = tile.outputs * tile.inputs // matrix.group * matrix.scale.itemsize
    return tile.stages * (weights + scales + tile.rows * tile.inputs * (1 if matrix.format == "fp8" else itemsize))


def _usual_group(matrix: Linear) -> int:
    return 64 if matrix.format == "int4" else 0


def table_key(matrix: Linear) -> str:
    """The format is followed by its group, unless that is the usual one."""
    group = "" if matrix.group == _usual_group(matrix) else f"/{matrix.group}"
    return f"{matrix.format}{group} {matrix.role.name} {matrix.weight.shape[0]}x{matrix.inputs}"


def _key(matrix: Linear, rows: int) -> Hashable:
    return row_class(rows), matrix.inputs, matrix.outputs, matrix.format, matrix.group, matrix.role


class Tiles:
    def __init__(self, gpu: Gpu, itemsize: int) -> None:
        self._gpu = gpu
        self._itemsize = itemsize
        self._measured: dict[str, dict[str, list[int]]] = {}
        if gpu.hopper and itemsize == 2:
            self._measured = json.loads(resources.files("forerun.ops.cuda").joinpath("hopper_tiles.json").read_text())
        self._chosen: dict[Hashable, tuple[Tile, int]] = {}

    def choose(self, matrix: Linear, rows: int) -> tuple[Tile, int]:
        """The tile, and the number of parts."""
        key = _key(matrix, rows)
        if key not in self._chosen:
            rows = row_class(rows)
            parts = count_parts(matrix)
            # Integer levels take the same tiles whatever their groups, unless the table knows better.
            alike = matrix if sums_groups(matrix) else matrix._replace(group=_usual_group(matrix))
            by_rows = self._measured.get(table_key(alike), {}) | self._measured.get(table_key(matrix), {})
            measured = by_rows.get(str(rows))
            tile = Tile._make(measured) if measured else self._by_rule(matrix, rows, parts)
            self._chosen[key] = tile, parts
        return self._chosen[key]

    def replace(self, matrix: Linear, rows: int, tile: Tile) -> None:
        """Use this tile from now on, so that it can be measured."""
        self._chosen[_key(matrix, rows)] = tile, count_parts(matrix)

    def _by_rule(self, matrix: Linear, rows: int, parts: int) -> Tile:
        """The largest tile that leaves work for most processors, with as deep a pipeline as fits."""
        gpu = self._gpu
        if self._itemsize == 4 and matrix.format != "fp8":
            # fp32 has no matrix units to feed, and large tiles compile slowly.
            return Tile(min(rows, 32), 32, 64, 4, 2)
        for tile, crowded_stages in _GROUPED_FP8 if sums_groups(matrix) else _LADDERS[matrix.format]:
            programs = cdiv(rows, tile.rows) * cdiv(matrix.weight.shape[0], tile.outputs) * parts
            if programs > gpu.processors:
                tile = tile._replace(stages=crowded_stages)
            if tile.rows <= min(rows, 256 if gpu.hopper else 128) and programs >= gpu.processors * 2 // 3:
                break
        tile = tile._replace(
            inputs=fit_inputs(matrix, tile.inputs, parts),
            bulk=tile.bulk and gpu.hopper and matrix.inputs % 8 == 0,
        )
        while tile.stages > 2 and shared_memory(tile, matrix, self._itemsize) > gpu.shared_memory:
            tile = tile._replace(stages=tile.stages - 1)
        return tile
