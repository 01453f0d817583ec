"""A mixture of experts in four launches: route, the two products, and combine.

Routing files each pair under its expert, at a place taken from an atomic counter. That order varies from run to run,
but a pair's bits do not depend on its place in a tile, and its results are stored under its own number.
"""

from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.ops.cuda.expert_tiles import ExpertTiles
from forerun.ops.cuda.launch import begin, cdiv, kernel, power_of_two, wait
from forerun.ops.cuda.prefetch import prefetch_weights
from forerun.ops.cuda.products import constants, operand, product_tile
from forerun.ops.experts import Bank, Stack
from forerun.ops.records import PADDING
from forerun.ops.torch.experts import TorchExperts

if TYPE_CHECKING:
    from forerun.ops.cuda.backend import CudaOps

# Bytes of weights that a product asks for as soon as it knows the experts, before it can read its rows.
_PREFETCHED = 8 << 20
_COLUMNS = 512  # that one program combines
_PADDING = tl.constexpr(PADDING)
_LOWEST = tl.constexpr(-(1 << 31))


class CudaExperts(TorchExperts):
    def __init__(self, ops: "CudaOps") -> None:
        super().__init__(ops)
        self.tiles = ExpertTiles(ops.gpu, ops.dtype.itemsize)
        # Pairs of each expert, by the number of experts held. `_combine` leaves them zero, which saves a launch.
        self._counts: dict[int, Tensor] = {}

    def mix(self, x: Tensor, logits: Tensor, bank: Bank, shared: Tensor | None, request: Tensor | None) -> Tensor:
        if len(x) == 0:
            return x.new_empty((1, *x.shape), dtype=torch.float32)
        if bank.held not in self._counts:
            self._counts[bank.held] = x.new_zeros(power_of_two(bank.held), dtype=torch.int32)
        counts = self._counts[bank.held]
        try:
            members, weights = _file_pairs(logits, bank, request, counts)
            inner = self._multiply_pairs(x, bank.gate_up, bank, counts, members)
            outputs = self._multiply_pairs(inner, bank.down, bank, counts, members)
            return _add_up(outputs, weights, logits, shared, counts)
        except BaseException:  # such as running out of memory: stale counts would send the next call out of range
            counts.zero_()
            raise

    def _multiply_pairs(self, x: Tensor, stack: Stack, bank: Bank, counts: Tensor, members: Tensor) -> Tensor:
        """[pairs, outputs], from an x with a row for each row of the batch, or for the second product each pair."""
        matrix, second = stack.each[0], stack is bank.down
        rows, (stored, words) = members.shape[1], matrix.weight.shape
        pairs = rows * bank.chosen
        tile = self.tiles.choose(matrix, bank, rows)
        most_tiles = min(pairs, bank.held * cdiv(rows, tile.rows), pairs // tile.rows + bank.held)
        out = x.new_empty(pairs, matrix.outputs)
        _multiply_experts(
            (cdiv(stored, tile.outputs), most_tiles),
            *operand(x, matrix),
            stack.whole.weight,
            stack.whole.scale,
            counts,
            members,
            out,
            rows,
            min(_PREFETCHED // (stored * bank.chosen) // 128 * 128, words * matrix.weight.itemsize),
            **constants(matrix),
            OUTPUTS=matrix.outputs,
            SCALES=0 if matrix.scale is None else matrix.scale.numel(),
            HELD=len(counts),
            CHOSEN=bank.chosen,
            SECOND=second,
            M=tile.rows,
            N=tile.outputs,
            K=tile.inputs,
            warps=tile.warps,
            stages=tile.stages,
            THREADS=tile.warps * 32,
        )
        return out


def _file_pairs(logits: Tensor, bank: Bank, request: Tensor | None, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Each expert's pairs [held, T], the first `counts` of them valid, and weights [T, K], zero for idle pairs."""
    parts, rows, columns = logits.shape
    members, weights = counts.new_empty(bank.held, rows), logits.new_empty(rows, bank.chosen)
    _route(
        (rows,),
        logits,
        request,
        counts,
        members,
        weights,
        bank.first,
        bank.held,
        PARTS=parts,
        COLUMNS=columns,
        EXPERTS=bank.experts,
        BLOCK=power_of_two(bank.experts),
        CHOSEN=bank.chosen,
        RENORMALISE=bank.renormalise,
        warps=1,  # so that its many small reductions need no barrier
    )
    return members, weights


def _add_up(outputs: Tensor, weights: Tensor, logits: Tensor, shared: Tensor | None, counts: Tensor) -> Tensor:
    (rows, chosen), size = weights.shape, outputs.shape[1]
    out = weights.new_empty(1, rows, size)
    _combine(
        (rows, cdiv(size, _COLUMNS)),
        outputs,
        weights,
        logits,
        shared,
        counts,
        out,
        SIZE=size,
        BLOCK=_COLUMNS,
        CHOSEN=chosen,
        PARTS=logits.shape[0],
        COLUMNS=logits.shape[2],
        SHARED_PARTS=0 if shared is None else len(shared),
        HELD=len(counts),
    )
    return out


@triton.jit
def _logits(logits: tl.tensor, column: tl.tensor, PARTS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Of the program's row. Starting from zero leaves no negative zero."""
    total = tl.zeros(column.shape, tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(logits + (part * tl.num_programs(0) + tl.program_id(0)) * COLUMNS + column, column < COLUMNS)
    return total


@kernel()
def _route(
    logits: tl.tensor,
    request: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    weights: tl.tensor,
    first: tl.tensor,
    held: tl.tensor,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHOSEN: tl.constexpr,
    RENORMALISE: tl.constexpr,
) -> None:
    begin()
    row, expert = tl.program_id(0), tl.arange(0, BLOCK)
    real = expert < EXPERTS
    logit = _logits(logits, expert, PARTS, COLUMNS)
    runs = tl.min(((tl.abs(logit) < float("inf")) | ~real).to(tl.int32)) == 1
    if request is not None:
        runs &= tl.load(request + row) != _PADDING
    logit = tl.where(real, tl.where(runs, logit, 0.0), -float("inf"))

    # Integers in the floats' order, since a warp finds the greatest of those in one instruction.
    bits = logit.to(tl.int32, bitcast=True)
    key = bits ^ (bits >> 31 & 0x7FFFFFFF)
    choice = tl.full((BLOCK,), CHOSEN, tl.int32)
    for turn in tl.static_range(CHOSEN):
        best = expert == tl.min(tl.where(key == tl.max(key), expert, BLOCK))
        choice, key = tl.where(best, turn, choice), tl.where(best, _LOWEST, key)
    chosen, pair, local = choice < CHOSEN, row * CHOSEN + choice, expert - first
    here = chosen & runs & (local >= 0) & (local < held)
    place = tl.atomic_add(counts + local, 1, here, sem="relaxed")

    odds = tl.exp(logit - tl.max(logit))
    total = tl.sum(tl.where(chosen, odds, 0.0) if RENORMALISE else odds)
    tl.store(weights + pair, tl.where(here, odds / total, 0.0), chosen)
    tl.store(members + local * tl.num_programs(0) + place, pair, here)


@kernel("x", "weight", "scale", "out")
def _multiply_experts(
    x: tl.tensor,
    x_scale: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    ahead: tl.tensor,
    INPUTS: tl.constexpr,
    STORED: tl.constexpr,
    WORDS: tl.constexpr,
    PER_WORD: tl.constexpr,
    GROUP: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    LEAD: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SCALES: tl.constexpr,
    HELD: tl.constexpr,
    CHOSEN: tl.constexpr,
    SECOND: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """A program is N outputs for one tile of M pairs. An expert's tiles are neighbours, so they share L2.

    The second product starts only after the first has waited for the routing. So it may read that, from L2, and fetch
    its weights before it waits itself.
    """
    if not SECOND:
        wait()
    first_output, tile = tl.program_id(0) * N, tl.program_id(1)
    index = tl.arange(0, HELD)
    count = tl.load(counts + index, cache_modifier=".cg")
    tiles = (count + (M - 1)) // M
    ends = tl.cumsum(tiles)
    # One sum finds both the tile's expert and its number among that expert's, and is zero for a spare tile.
    turn = tile - (ends - tiles)
    found = tl.sum(tl.where((turn >= 0) & (tile < ends), turn * HELD + index + 1, 0))
    if found == 0:
        wait()
        return
    expert, place = (found - 1) % HELD, (found - 1) // HELD * M + tl.arange(0, M)
    weight += expert.to(tl.int64) * (STORED * WORDS)
    if scale is not None:
        scale += expert * SCALES
    prefetch_weights(weight, first_output, tl.where(tile < CHOSEN, ahead, 0), STORED, WORDS, N, THREADS)
    pairs = rows * CHOSEN
    filed = tl.load(members + expert * rows + place, place < rows, cache_modifier=".cg")
    pair = tl.where(place < tl.load(counts + expert, cache_modifier=".cg"), filed, pairs)
    if SECOND:
        wait()

    output = first_output + tl.arange(0, N)
    if STORED % N != 0:
        output %= STORED
    SHARING: tl.constexpr = 1 if SECOND else CHOSEN  # pairs that read one row of x
    row, x_rows = pair // SHARING, pairs // SHARING
    total = product_tile(
        x,
        x_scale,
        weight,
        scale,
        None,
        row,
        x_rows,
        output,
        INPUTS,
        STORED,
        WORDS,
        PER_WORD,
        GROUP,
        GATED,
        GELU,
        LEAD,
        K,
    )
    column = tl.program_id(0) * total.shape[0] + tl.arange(0, total.shape[0])
    at = pair[None, :].to(tl.int64) * OUTPUTS + column[:, None]
    tl.store(out + at, total, (pair[None, :] < pairs) & (column[:, None] < OUTPUTS))


@kernel("outputs", "shared", "out")
def _combine(
    outputs: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    shared: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHOSEN: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SHARED_PARTS: tl.constexpr,
    HELD: tl.constexpr,
) -> None:
    begin()
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < SIZE
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(CHOSEN):
        # An idle pair's output was never written. It is read anyway, so that no load waits for another.
        weight = tl.load(weights + row * CHOSEN + choice)
        values = tl.load(outputs + (row * CHOSEN + choice) * SIZE + column, inside)
        total += tl.where(weight > 0, values.to(tl.float32), 0.0) * weight
    if shared is not None:
        gate = tl.sigmoid(_logits(logits, tl.full((1,), COLUMNS - 1, tl.int32), PARTS, COLUMNS))
        for part in tl.static_range(SHARED_PARTS):
            total += tl.load(shared + (part * tl.num_programs(0) + row) * SIZE + column, inside) * gate
    tl.store(out + row * SIZE + column, total, inside)
    if row + tl.program_id(1) == 0:
        tl.store(counts + tl.arange(0, HELD), 0)
