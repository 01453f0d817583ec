"""Norms, gates, RoPE and the KV write. A task is one row."""

import math

from numba import float32

from forerun.ops.cpu.compiler import Array, Pointer, compiled, inlined
from forerun.ops.cpu.maths import exp
from forerun.ops.cpu.vector import LANES, at, fma, full, lane_sum, larger, load, store
from forerun.ops.records import Rotary


@inlined
def _inverse_rms(x: Pointer, size: int, eps: float) -> float:
    squares = full(float32, 0)
    for start in range(0, size, LANES):
        values = load(x, start, size - start)
        squares = fma(values, values, squares)
    return 1 / math.sqrt(lane_sum(squares) / size + eps)


@compiled
def add_norm(row: int, residual: Array, parts: Array, weight: Array, eps: float, total: Array, normed: Array) -> None:
    size = len(weight)
    for start in range(0, size, LANES):
        values = load(residual, (row, start), size - start)
        for part in range(len(parts)):
            values += load(parts, (part, row, start), size - start)
        store(total, (row, start), values, size - start)
    scale = _inverse_rms(at(total, (row, 0)), size, eps)
    for start in range(0, size, LANES):
        count = size - start
        store(normed, (row, start), load(total, (row, start), count) * scale * load(weight, start, count), count)


@compiled
def gate(row: int, x: Array, logits: Array, out: Array) -> None:
    for start in range(0, x.shape[1], LANES):
        count = x.shape[1] - start
        odds_against = exp(0.0 - larger(-88.0, load(logits, (row, start), count)))
        store(out, (row, start), load(x, (row, start), count) / (1.0 + odds_against), count)


@inlined
def _rotate(target: Pointer, source: Pointer, angles: Pointer, half: int, norm: Array, eps: float) -> None:
    scale = _inverse_rms(source, 2 * half, eps) if len(norm) else 1.0
    for start in range(0, half, LANES):
        count = half - start
        low, high = load(source, start, count), load(source, half + start, count)
        if len(norm):
            low, high = low * scale * load(norm, start, count), high * scale * load(norm, half + start, count)
        cos, sin = load(angles, start, count), load(angles, half + start, count)
        store(target, start, low * cos - high * sin, count)
        store(target, half + start, high * cos + low * sin, count)


@compiled
def rope_store(row: int, qkv: Array, rotary: Rotary, kv: Array, position: Array, slot: Array, query: Array) -> None:
    heads, kv_heads, size = query.shape[1], kv.shape[1], kv.shape[3]
    angles = at(rotary.table, (position[row], 0))
    for head in range(heads):
        source = at(qkv, (row, head * size))
        _rotate(at(query, (row, head, 0)), source, angles, size // 2, rotary.query_norm, rotary.eps)
    for head in range(kv_heads):
        source = at(qkv, (row, (heads + head) * size))
        _rotate(at(kv, (0, head, slot[row], 0)), source, angles, size // 2, rotary.key_norm, rotary.eps)
        for start in range(0, size, LANES):
            values = load(source, kv_heads * size + start, size - start)
            store(kv, (1, head, slot[row], start), values, size - start)
