"""Noisy scores, and the first pass over logits that both `draw` and `top` start from.

A key is one int64 that orders tokens by falling score and then rising column, so a plain maximum finds the best.
"""

import triton
import triton.language as tl

from forerun.ops import noise
from forerun.ops.cuda.launch import begin, kernel
from forerun.ops.records import Draws, Tables

# Columns of one program. Sums of floats follow it, so it must not depend on the number of rows.
CHUNK = tl.constexpr(1024)
NO_KEY = tl.constexpr(-(1 << 63))

_MIX_FIRST = tl.constexpr(noise.MIX_FIRST)
_MIX_SECOND = tl.constexpr(noise.MIX_SECOND)
_GOLDEN = tl.constexpr(noise.GOLDEN)
_BELOW_ONE = tl.constexpr(noise.BELOW_ONE)


@triton.jit
def key_of(score: tl.tensor, column: tl.tensor) -> tl.tensor:
    bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))  # -0 equals 0
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64) << 32 | (0x7FFFFFFF - column).to(tl.int64)


@triton.jit
def column_of(key: tl.tensor) -> tl.tensor:
    return 0x7FFFFFFF - key.to(tl.int32)


@triton.jit
def score_of(key: tl.tensor) -> tl.tensor:
    bits = (key >> 32).to(tl.int32)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.float32, bitcast=True)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * _MIX_FIRST
    x = (x ^ x >> 13) * _MIX_SECOND
    return x ^ x >> 16


@triton.jit
def _gumbel(seed: tl.tensor, position: tl.tensor, token: tl.tensor) -> tl.tensor:
    low, high, position = seed.to(tl.uint32), (seed >> 32).to(tl.uint32), position.to(tl.uint32)
    first = _mix(_mix(_mix(position + _GOLDEN) ^ low) ^ high)
    second = _mix(_mix(first + position) + low)
    bits = _mix(_mix(token.to(tl.uint32) ^ first) + second)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, _BELOW_ONE)
    # -log1p(-uniform): the quotient undoes the rounding of `rest`.
    rest = 1 - uniform
    return -tl.log(uniform * tl.where(rest == 1, 1.0, tl.log(rest) / tl.minimum(rest - 1, -(2.0**-24))))


@kernel("logits", "scores")
def survey(
    logits: tl.tensor,
    tables: Tables,
    draws: Draws,
    vocabulary: tl.tensor,
    scores: tl.tensor,
    leaders: tl.tensor,
    peaks: tl.tensor,
    sums: tl.tensor,
    COLUMNS: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> None:
    """Write the best key of each segment into `leaders`, and whichever of these is not None.

    `scores`: every score. `peaks`: each chunk's greatest logit. `sums`: each chunk's log(sum(exp(score))), as its
    greatest score and the sum below that. Without `tables`, the scores are the logits.
    """
    begin()
    row = tl.program_id(0).to(tl.int64)
    chunk = row * tl.num_programs(1) + tl.program_id(1)
    column = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    inside = column < COLUMNS
    score = tl.load(logits + row * COLUMNS + column, inside, -float("inf"))
    if peaks is not None:
        tl.store(peaks + chunk, tl.max(score))
    if tables is not None:
        request, position = tl.load(draws.request + row), tl.load(draws.position + row)
        temperature, seed = tl.load(tables.temperature + request), tl.load(tables.seed + request)
        if temperature > 0:
            token = column
            if vocabulary is not None:
                token = tl.load(vocabulary + column, inside, 0)
            score = tl.div_rn(score, temperature) + _gumbel(seed, position, token)
    if scores is not None:
        tl.store(scores + row * COLUMNS + column, score, inside)
    keys = tl.where(inside, key_of(score, column), NO_KEY).reshape(CHUNK // SEGMENT, SEGMENT)
    tl.store(leaders + chunk * (CHUNK // SEGMENT) + tl.arange(0, CHUNK // SEGMENT), tl.max(keys, 1))
    if sums is not None:
        best = tl.maximum(tl.max(score), -3e38)
        tl.store(sums + 2 * chunk, best)
        tl.store(sums + 2 * chunk + 1, tl.sum(tl.exp(score - best)))
