"""Matrix products. Each output is one fp32 sum in the order of its inputs, so the tile does not change its bits."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from forerun.ops.cuda.launch import begin, cdiv, kernel, overlaps, power_of_two, release_if, wait
from forerun.ops.cuda.prefetch import Prefetch, prefetch_weights
from forerun.ops.cuda.tiles import Tile
from forerun.ops.cuda.weights import FIELDS, PAIR, to_fp8, unpack
from forerun.ops.records import FP8, FP8_LARGEST, GELU_CUBIC, GELU_LINEAR, Linear, Role

# Turns before its end at which a product releases the next kernel: in general, and for a PLAIN matrix, which several
# small kernels usually follow. Sooner, the next product would prefetch weights that this one's stream then evicts.
# Products that unpack are bound by arithmetic, and leave the next one's programs unevenly placed unless nearly done.
_LEADS = {"full": (4, 8), "fp8": (4, 8), "int8": (1, 1), "int4": (1, 4)}
_GELU_LINEAR, _GELU_CUBIC = tl.constexpr(GELU_LINEAR), tl.constexpr(GELU_CUBIC)
_FP8_LARGEST = tl.constexpr(FP8_LARGEST)


def multiply(x: Tensor, matrix: Linear, tile: Tile, parts: int, prefetch: Prefetch) -> Tensor:
    """`parts` splits the inputs of a PARTIAL matrix."""
    rows = x.shape[0]
    weight = matrix.weight
    shape = (parts, rows, matrix.outputs) if matrix.role is Role.PARTIAL else (rows, matrix.outputs)
    out = x.new_empty(shape, dtype=torch.float32 if matrix.role in (Role.PARTIAL, Role.SCORES) else x.dtype)
    if rows == 0:
        return out
    x, x_scale = operand(x, matrix)
    x_tiles = weight_tiles = None
    if tile.bulk:
        x_tiles = TensorDescriptor.from_tensor(x, [tile.rows, tile.inputs])
        weight_tiles = TensorDescriptor.from_tensor(weight, [tile.outputs, tile.inputs])
    grid = (cdiv(rows, tile.rows), cdiv(weight.shape[0], tile.outputs), parts)
    _multiply(
        grid,
        x,
        x_scale,
        weight,
        x_tiles,
        weight_tiles,
        matrix.scale,
        matrix.bias,
        out,
        rows,
        *prefetch,
        **constants(matrix),
        OUTPUTS=matrix.outputs,
        PARTS=parts,
        M=tile.rows,
        N=tile.outputs,
        K=tile.inputs,
        warps=tile.warps,
        stages=tile.stages,
        THREADS=tile.warps * 32,
    )
    return out


def constants(matrix: Linear) -> dict[str, Any]:
    """What `product_tile` must be told about a matrix, in the order of its parameters."""
    stored, words = matrix.weight.shape[-2:]
    return {
        "INPUTS": words if matrix.format == "fp8" else matrix.inputs,
        "STORED": stored,
        "WORDS": words,
        "PER_WORD": FIELDS[matrix.format],
        "GROUP": matrix.group,
        "GATED": matrix.role is Role.GATED,
        "GELU": matrix.gelu,
        "LEAD": _LEADS[matrix.format][matrix.role is Role.PLAIN],
    }


def operand(x: Tensor, matrix: Linear) -> tuple[Tensor, Tensor | None]:
    """x [T, INPUTS] as the matrix multiplies it. For FP8 it is rounded and padded, and comes with a scale per row."""
    if matrix.format != "fp8":
        return x, None
    rows, padded = x.shape[0], matrix.weight.shape[-1]
    levels, scale = x.new_empty((rows, padded), dtype=FP8), x.new_empty(rows, dtype=torch.float32)
    block = power_of_two(padded)
    _round_rows((rows,), x, levels, scale, SIZE=x.shape[1], PADDED=padded, BLOCK=block, warps=min(cdiv(block, 512), 16))
    return levels, scale


@kernel("x", "levels")
def _round_rows(
    x: tl.tensor, levels: tl.tensor, scale: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    begin()
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + row * SIZE + column, column < SIZE, 0.0).to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(values)), 1e-30)
    tl.store(scale + row, largest * (1 / _FP8_LARGEST))
    tl.store(levels + row * PADDED + column, to_fp8(values * (_FP8_LARGEST / largest)), column < PADDED)


@kernel("x", "weight", "scale", "bias", "out")
def _multiply(
    x: tl.tensor,
    x_scale: tl.tensor,
    weight: tl.tensor,
    x_tiles: tl.tensor,
    weight_tiles: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    leaders: tl.tensor,
    ahead: tl.tensor,
    every: tl.tensor,
    bursts: tl.tensor,
    INPUTS: tl.constexpr,
    STORED: tl.constexpr,
    WORDS: tl.constexpr,
    PER_WORD: tl.constexpr,
    GROUP: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    LEAD: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """The tiles are descriptors of `x` and `weight`, or None."""
    first_row, first_output, part = tl.program_id(0) * M, tl.program_id(1) * N, tl.program_id(2)
    row = first_row + tl.arange(0, M)
    output = first_output + tl.arange(0, N)
    if STORED % N != 0:
        output %= STORED
    weight += part * (WORDS // PARTS)
    if (first_row == 0) & ((part * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) < leaders):
        prefetch_weights(weight, first_output, ahead, STORED, WORDS, N, THREADS, every, bursts)
    wait()

    total = product_tile(
        x,
        x_scale,
        weight,
        scale,
        bias,
        row,
        rows,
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
        PARTS,
        part,
        x_tiles,
        weight_tiles,
        first_row,
        first_output,
    )
    column = tl.program_id(1) * total.shape[0] + tl.arange(0, total.shape[0])
    at = (part * rows + row[None, :]).to(tl.int64) * OUTPUTS + column[:, None]
    tl.store(out + at, total, (row[None, :] < rows) & (column[:, None] < OUTPUTS))


@triton.jit
def product_tile(
    x: tl.tensor,
    x_scale: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    output: tl.tensor,
    INPUTS: tl.constexpr,
    STORED: tl.constexpr,
    WORDS: tl.constexpr,
    PER_WORD: tl.constexpr,
    GROUP: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    LEAD: tl.constexpr,
    K: tl.constexpr,
    PARTS: tl.constexpr = 1,
    part: tl.tensor = 0,
    x_tiles: tl.tensor = None,
    weight_tiles: tl.tensor = None,
    first_row: tl.tensor = 0,
    first_output: tl.tensor = 0,
) -> tl.tensor:
    """The fp32 tile [N, M] of the stored rows `output` [N] and the rows `row` [M] of x, or [N / 2, M] after a gate.

    Rows from `rows` on are not read. `weight` [STORED, WORDS] points at this part's first word, and is the left
    operand, since the matrix units want that one tall. K inputs go at a time, and LEAD turns before the end it releases
    the next kernel.
    """
    M: tl.constexpr = row.shape[0]
    N: tl.constexpr = output.shape[0]
    PART: tl.constexpr = WORDS * PER_WORD // PARTS
    RELEASE_AT: tl.constexpr = max(PART - LEAD * K, 0)
    k = part * PART + tl.arange(0, K)
    x_at = x + row[None, :].to(tl.int64) * INPUTS + k[:, None]
    weight_at = weight + output[:, None].to(tl.int64) * WORDS + tl.arange(0, K // PER_WORD)[None, :]
    total = tl.zeros((N, M), tl.float32)
    for done in range(0, PART, K):
        release_if(done == RELEASE_AT)
        if x_tiles is not None:
            left = weight_tiles.load([first_output, part * PART + done])
            right = x_tiles.load([first_row, part * PART + done]).T
        else:
            left = tl.load(weight_at + done // PER_WORD)
            present = row[None, :] < rows
            if INPUTS != PART * PARTS:
                present &= k[:, None] + done < INPUTS
            right = tl.load(x_at + done, present, 0.0)
        if PER_WORD > 1:
            left = unpack(left, PER_WORD, right.dtype)
        if PER_WORD > 1 and GROUP > 0:
            group = (part * PART + done) // GROUP + tl.arange(0, K // GROUP)
            scales = tl.load(scale + group[None, :] * STORED + output[:, None])
            left *= scales[:, :, None].broadcast_to(N, K // GROUP, GROUP).reshape(N, K)
        if PER_WORD == 1 and GROUP > 0:
            tl.static_assert(K == GROUP, "each group of FP8 inputs is summed alone")
            scales = tl.load(scale + (part * PART + done) // GROUP * STORED + output)
            total = tl.fma(tl.dot(left, right), scales[:, None], total)
        else:
            total = tl.dot(left, right, total, input_precision="ieee")
        if PER_WORD > 1 and overlaps():
            # Using the sum makes Triton 3.6 wait for the product here. Left alone, it lets the next turn unpack into
            # registers that the matrix units are still reading.
            total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], tl.float32, is_pure=True, pack=1)

    if scale is not None and GROUP == 0:
        total *= tl.load(scale + output)[:, None]
    if x_scale is not None:
        total *= tl.load(x_scale + row[None, :], row[None, :] < rows, 0.0)
    if bias is not None:
        total += tl.where(part == 0, tl.load(bias + output), 0.0)[:, None]
    if GATED:
        gate, up = total.reshape(N // (2 * PAIR), 2, PAIR, M).permute(0, 2, 3, 1).split()
        logit = gate * (_GELU_LINEAR + _GELU_CUBIC * gate * gate) if GELU else gate
        total = (gate / (1 + tl.exp(-logit)) * up).reshape(N // 2, M)
    return total
