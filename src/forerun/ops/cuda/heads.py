"""What the attention kernels read and write."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from forerun.ops.cuda.launch import COMPILED


class Sight(NamedTuple):
    """What decides the keys that a row sees."""

    offset: Tensor
    request: Tensor
    prefix: Tensor
    branch: Tensor
    trail: Tensor
    slots: Tensor


@triton.jit
def load_heads(
    base: tl.tensor, index: tl.tensor, live: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    column = tl.arange(0, PADDED)[None, :]
    return tl.load(base + index.to(tl.int64)[:, None] * SIZE + column, live[:, None] & (column < SIZE), 0.0)


@triton.jit
def load_cached(base: tl.tensor, slot: tl.tensor, live: tl.tensor, queries: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Keys or values, as wide as the queries and in their dtype."""
    heads = load_heads(base, slot, live, SIZE, queries.shape[1])
    if heads.dtype.is_fp8():
        heads = heads.to(queries.dtype)
        if COMPILED and not heads.dtype.is_fp32():
            # A product that Triton can trace back to 8-bit loads sums in another order, and only in some tiles.
            heads = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [heads], heads.dtype, is_pure=False, pack=2)
    return heads


@triton.jit
def store_heads(base: tl.tensor, index: tl.tensor, live: tl.tensor, heads: tl.tensor, SIZE: tl.constexpr) -> None:
    column = tl.arange(0, heads.shape[1])[None, :]
    tl.store(base + index.to(tl.int64)[:, None] * SIZE + column, heads, live[:, None] & (column < SIZE))


@triton.jit
def first_seen(first: tl.tensor, row: tl.tensor, live: tl.tensor) -> tl.tensor:
    position = tl.zeros_like(row)
    if first is not None:
        position = tl.maximum(tl.load(first + row, live, 0), 0)
    return position
