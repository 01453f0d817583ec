"""A mixture of experts. Pairs are sorted by expert into blocks, and a task is one of an expert's panels for a block.

Matrices stay where they were packed, so a stack's `weight` holds only each one's distance in bytes from the first.
"""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from numba import float32
from torch import Tensor

from forerun.ops.cpu.compiler import Array, compiled, inlined
from forerun.ops.cpu.products import BLOCK_ROWS, Output, finish, make_output, operand, sum_full, sum_levels
from forerun.ops.cpu.tiles import PANEL
from forerun.ops.cpu.vector import I8, LANES, Emitter, Value, fma, full, load, primitive, stack, store
from forerun.ops.experts import Bank, Stack
from forerun.ops.quantize import BITS
from forerun.ops.records import PADDING, Linear

if TYPE_CHECKING:
    from forerun.ops.cpu.backend import CpuOps

# Bounds the scratch memory, which has a row for each pair. This many rows are bound by arithmetic anyway.
_ROWS_AT_ONCE = 2048
_IDLE = -1


class _Choices(NamedTuple):
    logits: Array  # [T, E or E + 1] summed, and spoilt for the chosen experts
    expert: Array  # [T, K] counted from the bank's first, or _IDLE if the pair does not run here
    weight: Array  # [T, K]
    place: Array  # [T, K] among the pairs sorted by expert


class _Blocks(NamedTuple):
    """Runs of sorted pairs that share an expert."""

    used: Array  # [1]
    expert: Array
    first: Array
    rows: Array


class CpuExperts:
    def __init__(self, ops: "CpuOps") -> None:
        self._launcher = ops.launcher

    def stack(self, matrices: Iterable[Linear], count: int) -> Stack:
        each = tuple(matrices)
        addresses = torch.tensor([matrix.weight.data_ptr() for matrix in each])
        return Stack(each, each[0]._replace(weight=addresses - addresses[0]))

    def mix(self, x: Tensor, logits: Tensor, bank: Bank, shared: Tensor | None, request: Tensor | None) -> Tensor:
        launcher = self._launcher
        shared = launcher.nothing(torch.float32, 3) if shared is None else shared
        request = launcher.nothing(torch.int32, 1) if request is None else request
        out = launcher.empty(torch.float32, 1, *x.shape)
        for start in range(0, len(x), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            self._mix_rows(x[rows], logits[:, rows], bank, shared[:, rows], request[rows], out[0, rows])
        return out

    def _mix_rows(self, x: Tensor, logits: Tensor, bank: Bank, shared: Tensor, request: Tensor, out: Tensor) -> None:
        launch, empty = self._launcher.launch, self._launcher.empty
        rows, pairs = len(x), len(x) * bank.chosen
        choices = _Choices(
            empty(torch.float32, *logits.shape[1:]),
            *(empty(dtype, rows, bank.chosen) for dtype in (torch.int32, torch.float32, torch.int32)),
        )
        launch(_route, rows, logits, request, bank.experts, bank.first, bank.held, bank.renormalise, choices)
        most = min(pairs, pairs // BLOCK_ROWS + bank.held)
        blocks = _Blocks(*(empty(torch.int32, size) for size in (1, most, most, most)))
        launch(_sort, 1, choices, empty(torch.int32, bank.held), blocks)
        values = empty(x.dtype, pairs, x.shape[1])
        launch(_spread, rows, x, choices, values)
        for matrices in bank.gate_up, bank.down:
            values = self._multiply(values, matrices, blocks)
        launch(_combine, rows, values, choices, shared, out)

    def _multiply(self, x: Tensor, matrices: Stack, blocks: _Blocks) -> Tensor:
        launcher, matrix = self._launcher, matrices.each[0]
        out, output = make_output(launcher, len(x), x.dtype, matrix)
        tasks = len(blocks.expert) * len(matrix.weight)
        args = operand(launcher, x, matrix), matrix.weight, matrices.whole.weight, blocks, output
        if matrix.format == "full":
            launcher.launch(_multiply_full, tasks, *args)
        else:
            launcher.launch(_multiply_levels, tasks, *args, BITS[matrix.format])
        return out


@compiled
def _route(
    row: int, parts: Array, request: Array, experts: int, first: int, held: int, renormalise: bool, choices: _Choices
) -> None:
    logits, expert, weight = choices.logits[row], choices.expert[row], choices.weight[row]
    runs = len(request) == 0 or request[row] != PADDING
    top = float32(-math.inf)
    for column in range(len(logits)):
        logit = float32(0)
        for part in range(len(parts)):
            logit += parts[part, row, column]
        logits[column] = logit
        if column < experts:
            runs, top = runs and math.isfinite(logit), max(top, logit)

    total = 0.0
    for choice in range(len(expert)):
        best = 0
        for column in range(1, experts):
            if logits[column] > logits[best]:
                best = column
        expert[choice] = best - first if runs and first <= best < first + held else _IDLE
        weight[choice] = math.exp(logits[best] - top)
        total += weight[choice]
        logits[best] = -math.inf
    if not renormalise:
        for column in range(experts):
            total += math.exp(logits[column] - top)
    for choice in range(len(expert)):
        weight[choice] /= total


@compiled
def _sort(_: int, choices: _Choices, next_place: Array, blocks: _Blocks) -> None:
    """A counting sort. An expert's pairs are cut into blocks of about the same height."""
    rows, chosen = choices.expert.shape
    for expert in range(len(next_place)):
        next_place[expert] = 0
    for row in range(rows):
        for choice in range(chosen):
            if choices.expert[row, choice] != _IDLE:
                next_place[choices.expert[row, choice]] += 1

    block = place = 0
    for expert in range(len(next_place)):
        left, next_place[expert] = next_place[expert], place
        for blocks_left in range((left + BLOCK_ROWS - 1) // BLOCK_ROWS, 0, -1):
            height = left // blocks_left
            blocks.expert[block], blocks.first[block], blocks.rows[block] = expert, place, height
            block, place, left = block + 1, place + height, left - height
    blocks.used[0] = block

    for row in range(rows):
        for choice in range(chosen):
            expert = choices.expert[row, choice]
            if expert != _IDLE:
                choices.place[row, choice] = next_place[expert]
                next_place[expert] += 1


@compiled
def _spread(row: int, x: Array, choices: _Choices, values: Array) -> None:
    size = x.shape[1]
    for choice in range(choices.expert.shape[1]):
        if choices.expert[row, choice] != _IDLE:
            place = choices.place[row, choice]
            for start in range(0, size, LANES):
                store(values, (place, start), load(x, (row, start), size - start), size - start)


@primitive(lambda array, _: array)
def _moved(e: Emitter, array: Value, distance: Value) -> Any:
    """The array of the same shape that lies so many bytes further on."""
    moved = e.context.make_array(array.type)(e.context, e, array.ir)
    moved.data = e.bitcast(e.gep(e.bitcast(moved.data, I8.as_pointer()), [e.integer(distance)]), moved.data.type)
    return moved._getvalue()


@inlined
def _work_of(task: int, blocks: _Blocks, panels: int) -> tuple[int, int, int, int]:
    """A task's expert, first row, rows and panel.

    There are tasks for the most blocks that could be used. Spare ones have no rows, and are scattered evenly so that
    every thread's run holds the same work.
    """
    used, most = blocks.used[0], len(blocks.expert)
    item = task * used // most
    if item == (task + 1) * used // most:
        return 0, 0, 0, 0
    block, panel = divmod(item, panels)
    return blocks.expert[block], blocks.first[block], blocks.rows[block], panel


@compiled
def _multiply_full(task: int, x: Array, packed: Array, distances: Array, blocks: _Blocks, output: Output) -> None:
    expert, first, rows, panel = _work_of(task, blocks, len(packed))
    if rows:
        sums = stack(float32, BLOCK_ROWS, PANEL)
        sum_full(sums, x, first, rows, _moved(packed, distances[expert]), panel)
        finish(sums, first, rows, panel, output)


@compiled
def _multiply_levels(
    task: int, x: Array, packed: Array, distances: Array, blocks: _Blocks, output: Output, bits: int
) -> None:
    expert, first, rows, panel = _work_of(task, blocks, len(packed))
    if rows:
        sums = stack(float32, BLOCK_ROWS, PANEL)
        sum_levels(sums, x, first, rows, _moved(packed, distances[expert]), panel, bits)
        finish(sums, first, rows, panel, output)


@compiled
def _combine(row: int, values: Array, choices: _Choices, shared: Array, out: Array) -> None:
    size = out.shape[1]
    gate = 1 / (1 + math.exp(-choices.logits[row, choices.logits.shape[1] - 1]))
    for start in range(0, size, LANES):
        count, total = size - start, full(float32, 0)
        for choice in range(choices.expert.shape[1]):
            if choices.expert[row, choice] != _IDLE:
                total = fma(
                    load(values, (choices.place[row, choice], start), count), choices.weight[row, choice], total
                )
        for part in range(len(shared)):
            total = fma(load(shared, (part, row, start), count), gate, total)
        store(out, (row, start), total, count)
