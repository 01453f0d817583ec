"""Products with packed matrices. A task is one panel for one block of rows, and each output is one sum in k order."""

import math
from typing import NamedTuple

import torch
from numba import float32, int8, int32, uint8
from torch import Tensor

from forerun.ops.cpu.compiler import Array, Lanes, Pointer, compiled, inlined
from forerun.ops.cpu.graphs import Launcher
from forerun.ops.cpu.maths import exp, nearest
from forerun.ops.cpu.packing import SCALE_WORDS, WORDS_PER_BIT, as_steps
from forerun.ops.cpu.tiles import (
    GROUP,
    GROUP_CORRECTION,
    GROUP_SCALE,
    GROUP_WORDS,
    PANEL,
    TILE_ROWS,
    multiply_group,
    multiply_tile,
    values_per_step,
)
from forerun.ops.cpu.vector import (
    BFLOAT,
    HALF,
    LANES,
    any_lane,
    at,
    convert,
    full,
    lane,
    lane_max,
    lane_sum,
    larger,
    load,
    prefetch,
    recast,
    stack,
    store,
)
from forerun.ops.quantize import BITS
from forerun.ops.records import GELU_CUBIC, GELU_LINEAR, Linear, Role

BLOCK_ROWS = 128  # so that a block of activations stays in the second-level cache
# All tiles of a block use one stretch of a panel while they prefetch the next. More tiles repay a longer stretch.
_STEPS_PER_TILE = 64
_LONGEST_STRETCH = 512
_AHEAD = 8192  # bytes of quantised weights asked for before their turn
_NO_COLUMNS = torch.empty(0, PANEL, dtype=torch.float32)


class Output(NamedTuple):
    """Where finished sums go. Of `narrow` and `wide` [T, N], one has no rows, so that all roles share a kernel."""

    narrow: Array  # in the model's dtype
    wide: Array  # fp32
    bias: Array  # [panels or 0, PANEL]
    gated: bool
    gelu: bool


def linear(launcher: Launcher, x: Tensor, matrix: Linear) -> Tensor:
    rows = len(x)
    out, output = make_output(launcher, rows, x.dtype, matrix)
    blocks = -(-rows // BLOCK_ROWS)
    tasks = blocks * len(matrix.weight)
    height = -(-rows // max(blocks * TILE_ROWS, 1)) * TILE_ROWS
    if matrix.format == "full":
        launcher.launch(_multiply_full, tasks, operand(launcher, x, matrix), matrix.weight, height, output)
    else:
        bits = BITS[matrix.format]
        launcher.launch(_multiply_levels, tasks, operand(launcher, x, matrix), matrix.weight, bits, height, output)
    return out[None] if matrix.role is Role.PARTIAL else out


def make_output(launcher: Launcher, rows: int, dtype: torch.dtype, matrix: Linear) -> tuple[Tensor, Output]:
    """The result [rows, N], and how `finish` reaches it."""
    is_wide = matrix.role in (Role.PARTIAL, Role.SCORES)
    out = launcher.empty(torch.float32 if is_wide else dtype, rows, matrix.outputs)
    return out, Output(
        launcher.nothing(dtype, 2) if is_wide else out,
        out if is_wide else _NO_COLUMNS,
        _NO_COLUMNS if matrix.bias is None else matrix.bias,
        matrix.role is Role.GATED,
        matrix.gelu,
    )


def operand(launcher: Launcher, x: Tensor, matrix: Linear) -> Tensor:
    """x as the matrix multiplies it: steps [T, steps] for `sum_full`, or levels [groups * passes, T, GROUP_WORDS]."""
    rows = len(x)
    if matrix.format != "full":
        levels = launcher.empty(torch.int32, -(-matrix.inputs // GROUP) * matrix.passes, rows, GROUP_WORDS)
        launcher.launch(_quantize, -(-rows // 8), x, BITS[matrix.format], matrix.passes, levels)
        return levels
    steps = as_steps(x)
    if steps.dtype.itemsize == 2:
        steps = launcher.empty(torch.float32, *x.shape)
        launcher.launch(_widen, rows, x, steps)
    return steps


def embed(launcher: Launcher, matrix: Linear, tokens: Tensor) -> Tensor:
    if matrix.format not in ("full", "int8"):
        raise ValueError(f"embeddings need a matrix in full precision or int8, not {matrix.format}")
    out = launcher.empty(torch.float32, len(tokens), matrix.inputs)
    launcher.launch(_embed if matrix.format == "full" else _embed_levels, len(tokens), matrix.weight, tokens, out)
    return out


@compiled
def _embed(row: int, packed: Array, tokens: Array, out: Array) -> None:
    panel, column = divmod(tokens[row], PANEL)
    for step in range(packed.shape[1]):
        if values_per_step(packed) == 2:
            store(out, (row, 2 * step), load(recast(at(packed, (panel, step, column)), BFLOAT), 0, 2), 2)
        else:
            store(out, (row, step), load(packed, (panel, step, column), 1), 1)


@compiled
def _embed_levels(row: int, packed: Array, tokens: Array, out: Array) -> None:
    panel, column = divmod(tokens[row], PANEL)
    words = stack(int32, GROUP)
    for group in range(packed.shape[1]):
        for line in range(GROUP // 4):
            words[line] = packed[panel, group, line * PANEL + column]
        scale = lane(load(recast(at(packed, (panel, group, 8 * WORDS_PER_BIT)), HALF), column, 1), 0)
        for step in range(0, GROUP, LANES):
            levels, start = load(recast(at(words, 0), uint8), step) - 128, group * GROUP + step
            store(out, (row, start), convert(levels, float32) * scale, out.shape[1] - start)


@compiled
def _widen(row: int, x: Array, out: Array) -> None:
    for start in range(0, x.shape[1], LANES):
        store(out, (row, start), load(x, (row, start), x.shape[1] - start), x.shape[1] - start)


@compiled
def multiply_rows(
    sums: Pointer,
    x: Pointer,
    panel: Pointer,
    rows: int,
    steps: int,
    sums_stride: int,
    x_stride: int,
    fresh: bool,
    ahead: int,
    pace: int,
) -> None:
    """`multiply_tile` for any number of rows. The tiles share the prefetching, so that memory is never idle."""
    if rows <= TILE_ROWS:
        tiles, height = 1, rows
    else:
        tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
        height, pace = (rows + tiles - 1) // tiles, (pace + tiles - 1) // tiles
    for tile in range(tiles):
        row = tile * height
        target, source = at(sums, row * sums_stride), at(x, row * x_stride)
        multiply_tile(target, source, panel, min(rows - row, height), steps, sums_stride, x_stride, fresh, ahead, pace)
        ahead += steps * pace


@compiled
def _multiply_full(task: int, x: Array, packed: Array, height: int, output: Output) -> None:
    block, panel = divmod(task, len(packed))
    first = block * height
    rows = min(len(x) - first, height)
    sums = stack(float32, BLOCK_ROWS, PANEL)
    sum_full(sums, x, first, rows, packed, panel)
    finish(sums, first, rows, panel, output)


@inlined
def _prefetches(rows: int, bits: int) -> bool:
    """With little arithmetic for each byte, the CPU's own prefetcher keeps up, and ours only gets in its way."""
    return 4 * rows > bits


@inlined
def sum_full(sums: Array, x: Array, first: int, rows: int, packed: Array, panel: int) -> None:
    """Set sums [rows, PANEL] to the product of x's rows from `first` on with a panel."""
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    pace = packed.strides[1] if tiles > 1 or _prefetches(rows, 16) else 0
    lead = min(tiles * _STEPS_PER_TILE, _LONGEST_STRETCH)
    stretch = lead if tiles > 1 else packed.shape[1]
    for start in range(0, packed.shape[1], stretch):
        steps = min(packed.shape[1] - start, stretch)
        source, weights = at(x, (first, start)), at(packed, (panel, start, 0))
        multiply_rows(
            at(sums, (0, 0)), source, weights, rows, steps, PANEL, x.strides[0] // 4, start == 0, lead * pace, pace
        )


@compiled
def _quantize(task: int, x: Array, bits: int, passes: int, levels: Array) -> None:
    """Round eight rows to 8 bits. Each group has its own scale, so an outlier spoils only its neighbours."""
    for row in range(8 * task, min(8 * task + 8, len(x))):
        for start in range(0, x.shape[1], GROUP):
            count = x.shape[1] - start
            low, high = load(x, (row, start), count), load(x, (row, start + LANES), count - LANES)
            for turn in range(passes):
                low, high = _quantize_group(at(levels, (start // GROUP * passes + turn, row, 0)), low, high, bits)


@inlined
def _quantize_group(words: Pointer, low: Lanes, high: Lanes, bits: int) -> tuple[Lanes, Lanes]:
    """Returns what the rounding lost."""
    largest = lane_max(larger(larger(low, 0.0 - low), larger(high, 0.0 - high)))
    inverse, scale = float32(127) / max(largest, float32(1e-30)), largest * float32(1 / 127)
    low_levels, high_levels = nearest(low * inverse), nearest(high * inverse)
    store(recast(words, int8), 0, low_levels)
    store(recast(words, int8), LANES, high_levels)
    recast(words, float32)[GROUP_SCALE] = float32(math.nan) if any_lane((low != low) | (high != high)) else scale
    words[GROUP_CORRECTION] = -lane_sum(low_levels + high_levels) << bits - 1
    return low - convert(low_levels, float32) * scale, high - convert(high_levels, float32) * scale


@inlined
def _open_group(words: Pointer, rows: int, bits: int) -> tuple[Lanes, Lanes]:
    """Prefetch a later group, and return this one's scales."""
    if _prefetches(rows, bits):
        for line in range(0, bits * WORDS_PER_BIT + SCALE_WORDS, LANES):
            prefetch(words, _AHEAD // 4 + line)
    scales = recast(at(words, bits * WORDS_PER_BIT), HALF)
    return load(scales, 0), load(scales, LANES)


@compiled
def _multiply_levels(task: int, x: Array, packed: Array, bits: int, height: int, output: Output) -> None:
    block, panel = divmod(task, len(packed))
    first = block * height
    rows = min(x.shape[1] - first, height)
    sums = stack(float32, BLOCK_ROWS, PANEL)
    sum_levels(sums, x, first, rows, packed, panel, bits)
    finish(sums, first, rows, panel, output)


@inlined
def sum_levels(sums: Array, x: Array, first: int, rows: int, packed: Array, panel: int, bits: int) -> None:
    """`sum_full` for the levels of x and of a panel."""
    for start in range(0, rows * PANEL, LANES):
        store(sums, (0, start), full(float32, 0))
    twice = len(x) > packed.shape[1]
    for index in range(len(x)):
        source, words = at(x, (index, first, 0)), at(packed, (panel, index >> twice, 0))
        if bits == 8:
            left, right = _open_group(words, rows, 8)
            multiply_group(at(sums, (0, 0)), source, words, rows, 8, left, right)
        else:
            left, right = _open_group(words, rows, 4)
            multiply_group(at(sums, (0, 0)), source, words, rows, 4, left, right)


@inlined
def finish(sums: Array, first: int, rows: int, panel: int, output: Output) -> None:
    """Add the bias, apply the gate, and store a panel's sums in the output's rows from `first` on."""
    narrow, wide, bias, gated, gelu = output
    for index in range(rows):
        row, column = first + index, panel * PANEL
        left, right = load(sums, (index, 0)), load(sums, (index, LANES))
        if len(bias):
            left, right = left + load(bias, (panel, 0)), right + load(bias, (panel, LANES))
        if gated:
            logit = left * (GELU_LINEAR + GELU_CUBIC * left * left) if gelu else left
            activated = left / (1.0 + exp(0.0 - larger(-88.0, logit))) * right
            store(narrow, (row, panel * LANES), activated, narrow.shape[1] - panel * LANES)
        elif len(wide):
            store(wide, (row, column), left, wide.shape[1] - column)
            store(wide, (row, column + LANES), right, wide.shape[1] - column - LANES)
        else:
            store(narrow, (row, column), left, narrow.shape[1] - column)
            store(narrow, (row, column + LANES), right, narrow.shape[1] - column - LANES)
