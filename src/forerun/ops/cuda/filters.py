"""Top-k, top-p and min-p without a sort.

The filters allow a run of the likeliest tokens. So take the token with the best noisy score, and count the tokens
and the mass ahead of it. If they rule it out, the answer is among those ahead, and the best of them is next in turn.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.ops import noise
from forerun.ops.cuda.launch import begin, kernel, power_of_two
from forerun.ops.cuda.scores import CHUNK, NO_KEY, column_of, key_of
from forerun.ops.records import Tables

# Turns that spread each row over many programs. The rare row that needs more takes them in one program.
_WIDE_TURNS = 3
_FULL_MASS = tl.constexpr(noise.FULL_MASS)


class _Row(NamedTuple):
    peak: tl.tensor  # the greatest logit
    temperature: tl.tensor
    top_k: tl.tensor
    top_p: tl.tensor
    min_p: tl.tensor


class _Tally(NamedTuple):
    """How some of a row's tokens stand to the candidate."""

    best: tl.tensor  # the best noisy key among those ahead of it
    rank: tl.tensor  # how many are ahead
    ahead: tl.tensor  # their mass
    total: tl.tensor  # the mass of all


_TALLY = tl.constexpr(len(_Tally._fields))


def draw_allowed(
    logits: Tensor, scores: Tensor, leaders: Tensor, peaks: Tensor, tables: Tables, request: Tensor
) -> Tensor:
    """`leaders` and `peaks` [S, chunks] are the best key and the greatest logit of each chunk."""
    rows, chunks = leaders.shape
    tallies = leaders.new_empty(_WIDE_TURNS, rows, chunks, _TALLY.value)
    candidates = request.new_empty(_WIDE_TURNS, rows)
    tokens = torch.empty_like(request)
    common = (logits, scores, leaders, peaks, tables, request, tallies, candidates)
    sizes = {"COLUMNS": logits.shape[1], "CHUNKS": power_of_two(chunks)}
    for turn in range(_WIDE_TURNS):
        _wide_turn((rows, chunks), *common, turn, **sizes)
    _last_turns((rows,), *common, _WIDE_TURNS, tokens, **sizes, warps=16)
    return tokens


@triton.jit
def _mass(logit: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return (tl.exp(tl.div_rn(logit - peak, temperature)) * _FULL_MASS).to(tl.int64)


@triton.jit
def _read_row(
    peaks: tl.tensor, tables: Tables, requests: tl.tensor, COLUMNS: tl.constexpr, CHUNKS: tl.constexpr
) -> _Row:
    row, chunk = tl.program_id(0), tl.arange(0, CHUNKS)
    chunks = tl.cdiv(COLUMNS, CHUNK)
    request = tl.load(requests + row)
    return _Row(
        tl.max(tl.load(peaks + row * chunks + chunk, chunk < chunks, -float("inf"))),
        tl.load(tables.temperature + request),
        tl.load(tables.top_k + request),
        tl.load(tables.top_p + request),
        tl.load(tables.min_p + request),
    )


@triton.jit
def _tally(
    logits: tl.tensor,
    scores: tl.tensor,
    column: tl.tensor,
    candidate: tl.tensor,
    settings: _Row,
    COLUMNS: tl.constexpr,
) -> _Tally:
    """Each column's share of a tally."""
    inside = column < COLUMNS
    logit = tl.load(logits + column, inside, -float("inf"))
    ahead = inside & (key_of(logit, column) > key_of(tl.load(logits + candidate), candidate))
    mass = _mass(logit, settings.peak, settings.temperature)
    key = tl.where(ahead, key_of(tl.load(scores + column, ahead, 0.0), column), NO_KEY)
    return _Tally(key, ahead.to(tl.int32), tl.where(ahead, mass, 0), mass)


@triton.jit
def _judge(logits: tl.tensor, candidate: tl.tensor, tally: _Tally, settings: _Row) -> tl.tensor:
    """The next candidate; or, if this one is allowed, its complement, which is negative."""
    peak, temperature, top_k, top_p, min_p = settings
    rank, mass_ahead, total = tl.sum(tally.rank), tl.sum(tally.ahead), tl.sum(tally.total)
    allowed = (top_k == 0) | (rank < top_k)
    allowed &= (top_p >= 1) | (mass_ahead.to(tl.float32) < top_p * total.to(tl.float32))
    allowed &= _mass(tl.load(logits + candidate), peak, temperature).to(tl.float32) >= min_p * _FULL_MASS
    return tl.where(allowed | (rank == 0), ~candidate, column_of(tl.max(tally.best)))


@triton.jit
def _candidate(
    logits: tl.tensor,
    leaders: tl.tensor,
    tallies: tl.tensor,
    candidates: tl.tensor,
    turn: tl.tensor,
    settings: _Row,
    COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> tl.tensor:
    """This turn's candidate, from the last turn's tallies; or the complement of the answer."""
    row, chunk = tl.program_id(0), tl.arange(0, CHUNKS)
    chunks = tl.cdiv(COLUMNS, CHUNK)
    inside = chunk < chunks
    if turn == 0:
        candidate = column_of(tl.max(tl.load(leaders + row * chunks + chunk, inside, NO_KEY)))
        _, temperature, top_k, top_p, min_p = settings
        if (temperature <= 0) | ((top_k == 0) & (top_p >= 1) & (min_p <= 0)):
            candidate = ~candidate
    else:
        last = (turn - 1) * tl.num_programs(0) + row
        candidate = tl.load(candidates + last)
        if candidate >= 0:
            at = tallies + (last * chunks + chunk) * _TALLY
            tally = _Tally(
                tl.load(at, inside, NO_KEY),
                tl.load(at + 1, inside, 0),
                tl.load(at + 2, inside, 0),
                tl.load(at + 3, inside, 0),
            )
            candidate = _judge(logits, candidate, tally, settings)
    return candidate


@kernel()
def _wide_turn(
    logits: tl.tensor,
    scores: tl.tensor,
    leaders: tl.tensor,
    peaks: tl.tensor,
    tables: Tables,
    requests: tl.tensor,
    tallies: tl.tensor,
    candidates: tl.tensor,
    turn: tl.tensor,
    COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    begin()
    skipped = tl.program_id(0).to(tl.int64) * COLUMNS
    settings = _read_row(peaks, tables, requests, COLUMNS, CHUNKS)
    candidate = _candidate(logits + skipped, leaders, tallies, candidates, turn, settings, COLUMNS, CHUNKS)
    now, chunk = turn * tl.num_programs(0) + tl.program_id(0), tl.program_id(1)
    tl.store(candidates + now, candidate, chunk == 0)
    if candidate >= 0:
        tally = _tally(
            logits + skipped, scores + skipped, chunk * CHUNK + tl.arange(0, CHUNK), candidate, settings, COLUMNS
        )
        at = tallies + (now * tl.num_programs(1) + chunk) * _TALLY
        tl.store(at, tl.max(tally.best))
        for field in tl.static_range(1, _TALLY):
            tl.store(at + field, tl.sum(tally[field]))


@kernel()
def _last_turns(
    logits: tl.tensor,
    scores: tl.tensor,
    leaders: tl.tensor,
    peaks: tl.tensor,
    tables: Tables,
    requests: tl.tensor,
    tallies: tl.tensor,
    candidates: tl.tensor,
    turn: tl.tensor,
    tokens: tl.tensor,
    COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    begin()
    skipped = tl.program_id(0).to(tl.int64) * COLUMNS
    settings = _read_row(peaks, tables, requests, COLUMNS, CHUNKS)
    candidate = _candidate(logits + skipped, leaders, tallies, candidates, turn, settings, COLUMNS, CHUNKS)
    column = tl.arange(0, 4 * CHUNK)
    while candidate >= 0:
        tally = _tally(logits + skipped, scores + skipped, column, candidate, settings, COLUMNS)
        for done in range(4 * CHUNK, COLUMNS, 4 * CHUNK):
            more = _tally(logits + skipped, scores + skipped, done + column, candidate, settings, COLUMNS)
            best = tl.maximum(tally.best, more.best)
            tally = _Tally(best, tally.rank + more.rank, tally.ahead + more.ahead, tally.total + more.total)
        candidate = _judge(logits + skipped, candidate, tally, settings)
    tl.store(tokens + tl.program_id(0), ~candidate)
