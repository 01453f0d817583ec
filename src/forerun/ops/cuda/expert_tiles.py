"""Which tile the experts' products use: measured ones for known shapes, and a rule for the rest."""

import json
from importlib import resources

from forerun.ops.cuda.launch import cdiv, power_of_two
from forerun.ops.cuda.tiles import FEWEST_ROWS, Gpu, Tile, fit_inputs, shared_memory, sums_groups, table_key
from forerun.ops.experts import Bank
from forerun.ops.records import Linear, Role, WeightFormat

_MOST_ROWS, _TALLEST = 2048, 128

_SHORT_UNPACKED = [Tile(16, 64, 256, 4, 3), Tile(32, 64, 256, 4, 3)]
_LADDERS: dict[WeightFormat, list[Tile]] = {
    "full": [Tile(16, 64, 128, 4, 4), Tile(32, 64, 128, 4, 4), Tile(64, 128, 64, 4, 4), Tile(128, 128, 64, 4, 3)],
    "fp8": [Tile(16, 64, 256, 4, 4), Tile(32, 64, 256, 4, 4), Tile(64, 128, 128, 4, 4), Tile(128, 128, 128, 8, 3)],
    "int8": [*_SHORT_UNPACKED, Tile(64, 128, 128, 8, 3), Tile(128, 128, 128, 8, 3)],
    "int4": [*_SHORT_UNPACKED, Tile(64, 128, 128, 4, 3), Tile(128, 128, 128, 8, 3)],
}


def row_class(rows: int) -> int:
    """Unlike a dense product's, the work of 1 to 16 rows differs: they touch more and more experts."""
    return min(power_of_two(rows), _MOST_ROWS)


def expert_key(matrix: Linear, bank: Bank) -> str:
    return f"{bank.chosen} of {bank.experts} {table_key(matrix)}"


class ExpertTiles:
    def __init__(self, gpu: Gpu, itemsize: int) -> None:
        self._gpu, self._itemsize = gpu, itemsize
        table = resources.files("forerun.ops.cuda").joinpath("hopper_expert_tiles.json")
        measured = json.loads(table.read_text()) if gpu.hopper and itemsize == 2 else {}
        self._chosen = {(key, int(rows)): Tile._make(tile) for key in measured for rows, tile in measured[key].items()}

    def choose(self, matrix: Linear, bank: Bank, rows: int) -> Tile:
        key = expert_key(matrix, bank), row_class(rows)
        if key not in self._chosen:
            self._chosen[key] = self._by_rule(matrix, bank, row_class(rows))
        return self._chosen[key]

    def replace(self, matrix: Linear, bank: Bank, rows: int, tile: Tile) -> None:
        """Use this tile from now on, so that it can be measured."""
        self._chosen[expert_key(matrix, bank), row_class(rows)] = tile

    def _by_rule(self, matrix: Linear, bank: Bank, rows: int) -> Tile:
        """Tall enough for twice an expert's average load, so that nearly every expert needs one tile."""
        height = min(max(power_of_two(cdiv(2 * rows * bank.chosen, bank.experts)), FEWEST_ROWS), _TALLEST)
        if self._itemsize == 4 and matrix.format != "fp8":
            return Tile(min(height, 32), 32, 64, 4, 2)
        tile = next(tile for tile in _LADDERS[matrix.format] if tile.rows == height)
        if height == FEWEST_ROWS and matrix.role is not Role.GATED:
            tile = tile._replace(stages=3)  # to find room beside the first product's programs, and prefetch
        if sums_groups(matrix):  # a stage is one group, so keep as many bytes in flight with more of them
            tile = tile._replace(stages=tile.stages * max(tile.inputs // 128, 1))
        tile = tile._replace(inputs=fit_inputs(matrix, tile.inputs))
        while tile.stages > 2 and shared_memory(tile, matrix, self._itemsize) > self._gpu.shared_memory:
            tile = tile._replace(stages=tile.stages - 1)
        return tile
