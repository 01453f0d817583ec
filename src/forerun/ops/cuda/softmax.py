"""The order in which attention sums its keys, which is the same for a chunk, a lone root and a node of a tree.

Keys are folded in blocks by logical position. Runs of blocks, called spans, each start from an empty state and are
merged in order. Spans are 2, 2, 3, 3, 4, ... blocks long, so both their number and their length grow with the square
root of the context. Folding keys that a row does not see, or merging an empty state, leaves its bits as they were.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

NO_SCORE = tl.constexpr(-1e30)


class State(NamedTuple):
    best: tl.tensor  # [rows] the greatest score so far, whose weight is 1
    total: tl.tensor  # [rows] the sum of weights
    mixed: tl.tensor  # [rows, d] the weighted sum of values


def count_spans(blocks: int) -> int:
    return math.isqrt(4 * blocks + 7) - 2


@triton.jit
def span_of(block: tl.tensor) -> tl.tensor:
    # The operand is never a square, so an approximate root is good enough.
    return tl.sqrt(4.0 * block + 11).to(tl.int32) - 3


@triton.jit
def span_start(span: tl.tensor) -> tl.tensor:
    return (span + 3) * (span + 3) // 4 - 2


@triton.jit
def empty(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> State:
    return State(
        tl.full((ROWS,), NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    )


@triton.jit
def score(query: tl.tensor, keys: tl.tensor) -> tl.tensor:
    return tl.dot(query, keys.T, input_precision="ieee")


@triton.jit
def fold(state: State, scores: tl.tensor, values: tl.tensor, SIZE: tl.constexpr) -> State:
    """Take in one block. Its unscaled `scores` are -inf for the keys that a row does not see."""
    SCALE: tl.constexpr = SIZE**-0.5 * 1.4426950408889634  # for powers of 2
    best = tl.maximum(state.best, tl.max(scores, 1) * SCALE)
    weights = tl.exp2(tl.fma(scores, SCALE, -best[:, None]))
    decay = tl.exp2(state.best - best)
    # The order of a float sum would follow the tile. The mantissa of 1 + weight is an integer, and adds exactly.
    units = tl.sum((weights + 1).to(tl.int32, bitcast=True) - 0x3F800000, 1)
    total = tl.fma(state.total, decay, units.to(tl.float32) * 2.0**-23)
    mixed = tl.dot(weights.to(values.dtype), values, state.mixed * decay[:, None], input_precision="ieee")
    return State(best, total, mixed)


@triton.jit
def merge(state: State, later: State) -> State:
    best = tl.maximum(state.best, later.best)
    old, new = tl.exp2(state.best - best), tl.exp2(later.best - best)
    total = tl.fma(state.total, old, later.total * new)
    return State(best, total, tl.fma(state.mixed, old[:, None], later.mixed * new[:, None]))


@triton.jit
def close_span(whole: State, state: State, block: tl.tensor) -> tl.tuple:
    """If `block` starts a span, merge the last one into the whole."""
    if block == span_start(span_of(block)):
        whole, state = merge(whole, state), empty(state.mixed.shape[0], state.mixed.shape[1])
    return whole, state


@triton.jit
def repeat(state: State, TIMES: tl.constexpr) -> State:
    ROWS: tl.constexpr = state.mixed.shape[0]
    COLUMNS: tl.constexpr = state.mixed.shape[1]
    return State(
        state.best[None, :].broadcast_to(TIMES, ROWS).reshape(TIMES * ROWS),
        state.total[None, :].broadcast_to(TIMES, ROWS).reshape(TIMES * ROWS),
        state.mixed[None, :, :].broadcast_to(TIMES, ROWS, COLUMNS).reshape(TIMES * ROWS, COLUMNS),
    )


@triton.jit
def conclude(state: State) -> tl.tensor:
    return state.mixed * tl.div_rn(1.0, tl.maximum(state.total, 2.0**-23))[:, None]
