"""The small kernels of a layer. A program's share of the work never depends on the number of rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.ops.cuda.launch import begin, cdiv, kernel, power_of_two, prefetch, release, wait
from forerun.ops.cuda.weights import byte_levels, to_fp8
from forerun.ops.records import FP8_LARGEST, Batch, Linear, Rotary

_FP8_LARGEST = tl.constexpr(FP8_LARGEST)


def embed(matrix: Linear, tokens: Tensor) -> Tensor:
    if matrix.format not in ("full", "int8"):
        raise ValueError(f"embeddings need a matrix in full precision or int8, not {matrix.format}")
    out = tokens.new_empty((tokens.shape[0], matrix.inputs), dtype=torch.float32)
    stored, words = matrix.weight.shape
    _embed(
        (tokens.shape[0], cdiv(matrix.inputs, 1024)),
        matrix.weight,
        matrix.scale,
        tokens.contiguous(),
        out,
        SIZE=matrix.inputs,
        STORED=stored,
        STRIDE=words,
        GROUP=matrix.group or matrix.inputs,
        BLOCK=1024,
    )
    return out


@kernel("weight", "out")
def _embed(
    weight: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    STORED: tl.constexpr,
    STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin()
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(tokens + row).to(tl.int64)
    if scale is None:
        values = tl.load(weight + token * STRIDE + column, column < SIZE)
    else:
        levels = byte_levels(weight + token * STRIDE, column, column < SIZE)
        values = levels * tl.load(scale + column // GROUP * STORED + token, column < SIZE).to(tl.float32)
    tl.store(out + row * SIZE + column, values, column < SIZE)


def add_norm(
    residual: Tensor, parts: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    residual = residual.contiguous()
    rows, size = residual.shape
    total = residual if parts is None else torch.empty_like(residual)
    normed = torch.empty_like(residual, dtype=dtype)
    block = power_of_two(size)
    _add_norm(
        (rows,),
        residual,
        None if parts is None else parts.contiguous(),
        weight,
        total,
        normed,
        eps,
        PARTS=0 if parts is None else parts.shape[0],
        SIZE=size,
        BLOCK=block,
        warps=min(cdiv(block, 256), 16),
    )
    return total, normed


@kernel("residual", "parts", "weight", "total", "normed")
def _add_norm(
    residual: tl.tensor,
    parts: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    eps: tl.tensor,
    PARTS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    release()
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    if SIZE % 4 == 0:
        start = weight.to(tl.int64)
        prefetch(start, tl.where((row == 0) & (start % 16 == 0), SIZE * 4, 0))
    wait()
    inside = column < SIZE
    gain = tl.load(weight + column, inside)
    x = tl.load(residual + row * SIZE + column, inside, 0.0)
    for part in tl.static_range(PARTS):
        x += tl.load(parts + (part * tl.num_programs(0) + row) * SIZE + column, inside, 0.0)
    if PARTS > 0:
        tl.store(total + row * SIZE + column, x, inside)
    tl.store(normed + row * SIZE + column, x * tl.rsqrt(tl.sum(x * x) / SIZE + eps) * gain, inside)


def gate(x: Tensor, logits: Tensor) -> Tensor:
    out, (rows, size) = torch.empty_like(x), x.shape
    _gate((rows, cdiv(size, 1024)), x, logits, out, SIZE=size, STRIDE=logits.stride(0), BLOCK=1024)
    return out


@kernel("x", "logits", "out")
def _gate(
    x: tl.tensor, logits: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    begin()
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < SIZE
    logit = tl.load(logits + row * STRIDE + column, inside).to(tl.float32)
    values = tl.load(x + row * SIZE + column, inside).to(tl.float32)
    tl.store(out + row * SIZE + column, values / (1 + tl.exp(-logit)), inside)


def rope_store(qkv: Tensor, rotary: Rotary, kv: Tensor, batch: Batch) -> Tensor:
    _, kv_heads, _, size = kv.shape
    rows, all_heads = qkv.shape[0], qkv.shape[1] // size
    query = qkv.new_empty(rows, all_heads - 2 * kv_heads, size)
    half = power_of_two(size // 2)
    heads_at_once = max(1024 // half, 1)
    _rope_store(
        (rows, cdiv(all_heads, heads_at_once)),
        qkv,
        rotary.table,
        query,
        kv,
        rotary.query_norm,
        rotary.key_norm,
        batch.position,
        batch.slot,
        rotary.eps,
        kv.stride(0) // size,
        kv.stride(1) // size,
        STRIDE=qkv.stride(0),
        HEADS=query.shape[1],
        KV_HEADS=kv_heads,
        SIZE=size,
        HALF=half,
        AT_ONCE=heads_at_once,
    )
    return query


@kernel("qkv", "table", "query", "kv")
def _rope_store(
    qkv: tl.tensor,
    table: tl.tensor,
    query: tl.tensor,
    kv: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    eps: tl.tensor,
    to_values: tl.tensor,
    to_next_head: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    begin()
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    column = tl.arange(0, HALF)[None, :]
    in_half = column < SIZE // 2
    inside = in_half & (head < HEADS + 2 * KV_HEADS)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS

    angles = table + tl.load(positions + row).to(tl.int64) * SIZE + column
    slot = tl.load(slots + row)
    source = qkv + row * STRIDE + head * SIZE + column
    low, high = tl.load(source, inside, 0.0).to(tl.float32), tl.load(source + SIZE // 2, inside, 0.0).to(tl.float32)
    cos, sin = tl.load(angles, in_half), tl.load(angles + SIZE // 2, in_half)

    shrink = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / SIZE + eps)
    if query_norm is not None:
        low = tl.where(is_query, low * shrink * tl.load(query_norm + column, in_half), low)
        high = tl.where(is_query, high * shrink * tl.load(query_norm + SIZE // 2 + column, in_half), high)
    if key_norm is not None:
        low = tl.where(is_query | is_value, low, low * shrink * tl.load(key_norm + column, in_half))
        high = tl.where(is_query | is_value, high, high * shrink * tl.load(key_norm + SIZE // 2 + column, in_half))
    low, high = tl.where(is_value, low, low * cos - high * sin), tl.where(is_value, high, high * cos + low * sin)

    cell = ((head - HEADS) % KV_HEADS).to(tl.int64) * to_next_head + tl.where(is_value, to_values, 0) + slot
    to_cache, to_query = kv + cell * SIZE + column, query + (row * HEADS + head) * SIZE + column
    tl.store(to_cache, _in_range(low, kv), inside & ~is_query)
    tl.store(to_cache + SIZE // 2, _in_range(high, kv), inside & ~is_query)
    tl.store(to_query, low, inside & is_query)
    tl.store(to_query + SIZE // 2, high, inside & is_query)


@triton.jit
def _in_range(values: tl.tensor, kv: tl.tensor) -> tl.tensor:
    """FP8 has no infinity, so a value too large for it becomes the largest."""
    if kv.dtype.element_ty.is_fp8():
        values = to_fp8(tl.clamp(values, -_FP8_LARGEST, _FP8_LARGEST))
    return values
