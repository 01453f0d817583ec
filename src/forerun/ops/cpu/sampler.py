"""The sampling rule of `ops/torch/sampler.py`, without a sort. A task is one row of logits."""

import math

import torch
from numba import float32, int32, int64, uint32
from torch import Tensor

from forerun.ops.cpu.backend import CpuOps
from forerun.ops.cpu.compiler import Array, Lanes, Pointer, compiled, inlined
from forerun.ops.cpu.maths import exp, log, log_near_one
from forerun.ops.cpu.vector import (
    LANES,
    any_lane,
    at,
    bits_as,
    convert,
    full,
    lane,
    lane_max,
    lane_numbers,
    lane_sum,
    larger,
    load,
    recast,
    store,
    where,
)
from forerun.ops.noise import BELOW_ONE, FULL_MASS, GOLDEN, MIX_FIRST, MIX_SECOND
from forerun.ops.records import Batch, Draws, Tables, Top

_LN2 = math.log(2)
_MASSLESS = -28.0  # this far below the best, a token's mass rounds to nothing


class CpuSampler:
    def __init__(self, ops: CpuOps) -> None:
        self._launcher = ops.launcher

    def adjust(self, logits: Tensor, tables: Tables, batch: Batch) -> Tensor:
        out = self._launcher.empty(torch.float32, *logits.shape)
        self._launcher.launch(_adjust, len(logits), logits, tables, batch, out)
        return out

    def draw(self, logits: Tensor, tables: Tables, draws: Draws, filtered: bool) -> Tensor:
        out = self._launcher.empty(torch.int32, len(logits))
        self._launcher.launch(_draw, len(logits), logits, tables, draws, filtered, out)
        return out

    def top(self, logits: Tensor, k: int, noise: tuple[Tables, Draws] | None, vocabulary: Tensor | None) -> Top:
        launcher, rows = self._launcher, len(logits)
        if not 0 < k <= logits.shape[1]:
            raise ValueError(f"cannot take the best {k} of {logits.shape[1]} tokens")
        vocabulary = launcher.nothing(torch.int32, 1) if vocabulary is None else vocabulary
        scores = logits
        if noise is not None:
            tables, draws = noise
            scores = launcher.empty(torch.float32, *logits.shape)
            launcher.launch(_perturb, rows, logits, tables.seed, tables.temperature, draws, vocabulary, scores)
        token, logprob = launcher.empty(torch.int32, rows, k), launcher.empty(torch.float32, rows, k)
        top = Top(token, logprob, launcher.empty(torch.float32, rows))
        launcher.launch(_top, rows, scores, vocabulary, top)
        return top


@inlined
def _penalize(logits: Lanes, counts: Lanes, tables: Tables, request: int, start: int, count: int, early: bool) -> Lanes:
    seen = counts > 0
    scores = logits - convert(counts, float32) * tables.frequency_penalty[request]
    scores = where(seen, scores - tables.presence_penalty[request], scores)
    repetition = tables.repetition_penalty[request]
    scores = where(seen, where(scores > 0.0, scores / repetition, scores * repetition), scores)
    scores += load(tables.bias, (request, start), count)
    return where(load(tables.ends, (request, start), count) > 0, -math.inf, scores) if early else scores


@compiled
def _adjust(sample: int, logits: Array, tables: Tables, batch: Batch, out: Array) -> None:
    request, size = batch.draws.request[sample], logits.shape[1]
    adjusted = tables.adjusted[request] > 0
    early = batch.draws.position[sample] < tables.min_length[request]
    # Until a token's score is written, its place holds its count.
    counts = recast(at(out, (sample, 0)), int32)
    if adjusted:
        for start in range(0, size, LANES):
            store(counts, start, load(tables.counts, (request, start), size - start), size - start)
        row, entry = batch.sampled[sample], 0
        while entry + 1 < len(batch.offset) and batch.offset[entry + 1] <= row:
            entry += 1
        # A node's place is its row within its entry, and the root is counted already.
        for _ in range(batch.trail.shape[1]):
            if batch.parent[row] >= 0:
                counts[batch.token[row]] += 1
                row = batch.offset[entry] + batch.parent[row]
    for start in range(0, size, LANES):
        count = size - start
        scores = load(logits, (sample, start), count)
        if adjusted:
            scores = _penalize(scores, load(counts, start, count), tables, request, start, count, early)
        store(out, (sample, start), scores, count)


@inlined
def _mix(x: Lanes) -> Lanes:
    x = (x ^ x >> 16) * MIX_FIRST
    x = (x ^ x >> 13) * MIX_SECOND
    return x ^ x >> 16


@inlined
def _noise_keys(seed: int, position: int) -> tuple[Lanes, Lanes]:
    first = _mix(_mix(_mix(full(uint32, position) + GOLDEN) ^ seed) ^ seed >> 32)
    return first, _mix(_mix(first + position) + seed)


@inlined
def _uniform(keys: tuple[Lanes, Lanes], token: Lanes) -> Lanes:
    bits = _mix(_mix(bits_as(token, uint32) ^ keys[0]) + keys[1])
    uniform = (convert(bits, float32) + 0.5) * 2.0**-32
    return where(uniform < BELOW_ONE, uniform, BELOW_ONE)


@inlined
def _gumbel(uniform: Lanes) -> Lanes:
    return 0.0 - log(0.0 - where(uniform < 0.25, log_near_one(0.0 - uniform), log(1.0 - uniform)))


@inlined
def _gumbel_bound(uniform: Lanes) -> Lanes:
    """The noise is below -log(uniform), and a float's bits, read as a number, never exceed its logarithm."""
    return (127.01 - convert(bits_as(uniform, int32), float32) * 2.0**-23) * _LN2


@inlined
def _read(row: Pointer, start: int, size: int) -> Lanes:
    """Logits, with the lowest value past the end of the row."""
    if start + LANES <= size:
        return load(row, start)
    return where(lane_numbers() < size - start, load(row, start, size - start), -math.inf)


@inlined
def _mass(below_best: Lanes) -> Lanes:
    return convert(where(below_best > _MASSLESS, exp(below_best) * FULL_MASS, 0.0), int64)


@inlined
def _ranks_ahead(logits: Lanes, start: int, logit: float, token: int) -> Lanes:
    return (logits > logit) | (logits == logit) & (lane_numbers() + start < token)


@compiled
def _best(row: Pointer, size: int, temperature: float, keys: tuple[Lanes, Lanes], logit: float, token: int) -> int:
    """The token with the best score among those that rank ahead of `token`, which has this logit."""
    best, winner = float32(-math.inf), 0
    for start in range(0, size, LANES):
        scores = logits = _read(row, start, size)
        if temperature > 0:
            scores = where(_ranks_ahead(logits, start, logit, token), logits / temperature, -math.inf)
            uniform = _uniform(keys, lane_numbers() + start)
            if not any_lane(scores + _gumbel_bound(uniform) > best):
                continue
            scores += _gumbel(uniform)
        if any_lane(scores > best):
            for index in range(LANES):
                if lane(scores, index) > best:
                    best, winner = lane(scores, index), start + index
    return winner


@compiled
def _tally(row: Pointer, size: int, peak: float, temperature: float, logit: float, token: int) -> tuple[int, int]:
    """The count and the mass of the tokens that rank ahead of `token`, which has this logit."""
    count, mass = full(int32, 0), full(int64, 0)
    for start in range(0, size, LANES):
        logits = _read(row, start, size)
        ahead = _ranks_ahead(logits, start, logit, token)
        if any_lane(ahead):
            count = where(ahead, count + 1, count)
            mass += _mass(where(ahead, (logits - peak) / temperature, -math.inf))
    return lane_sum(count), lane_sum(mass)


@compiled
def _draw(sample: int, logits: Array, tables: Tables, draws: Draws, filtered: bool, out: Array) -> None:
    """The allowed tokens are the first few by rank. So if the winner is not allowed, they all rank ahead of it."""
    request, row, size = draws.request[sample], at(logits, (sample, 0)), logits.shape[1]
    temperature = tables.temperature[request]
    top_k, top_p, min_p = tables.top_k[request], tables.top_p[request], tables.min_p[request]
    keys = _noise_keys(tables.seed[request], draws.position[sample])
    lowest, nobody = float32(-math.inf), int64(0)
    token = _best(row, size, temperature, keys, lowest, nobody)
    if filtered and temperature > 0 and (top_k > 0 or top_p < 1 or min_p > 0):
        peaks = full(float32, lowest)
        for start in range(0, size, LANES):
            peaks = larger(_read(row, start, size), peaks)
        peak = lane_max(peaks)
        total = _tally(row, size, peak, temperature, lowest, nobody)[1] if top_p < 1 else 0
        while True:
            rank, ahead = _tally(row, size, peak, temperature, row[token], token)
            own = lane(_mass(full(float32, (row[token] - peak) / temperature)), 0)
            allowed = (top_k == 0 or rank < top_k) and float32(own) >= min_p * float32(FULL_MASS)
            if rank == 0 or (allowed and (top_p >= 1 or float32(ahead) < top_p * float32(total))):
                break
            rival = _best(row, size, temperature, keys, row[token], token)
            if rival == token or not row[rival] >= row[token]:
                break  # every score ahead overflowed to the lowest value
            token = rival
    out[sample] = token


@compiled
def _perturb(
    sample: int, logits: Array, seeds: Array, temperatures: Array, draws: Draws, vocabulary: Array, out: Array
) -> None:
    request, size = draws.request[sample], logits.shape[1]
    temperature, keys = temperatures[request], _noise_keys(seeds[request], draws.position[sample])
    for start in range(0, size, LANES):
        scores = load(logits, (sample, start), size - start)
        if temperature > 0:
            token = load(vocabulary, start, size - start) if len(vocabulary) else lane_numbers() + start
            scores = scores / temperature + _gumbel(_uniform(keys, token))
        store(out, (sample, start), scores, size - start)


@compiled
def _top(sample: int, scores: Array, vocabulary: Array, top: Top) -> None:
    row, size, k = at(scores, (sample, 0)), scores.shape[1], top.token.shape[1]
    columns, best = at(top.token, (sample, 0)), at(top.logprob, (sample, 0))
    kept, broken = 0, False
    for start in range(0, size, LANES):
        values = _read(row, start, size)
        if kept == k and not any_lane((values > best[k - 1]) | (values != values)):
            continue
        for column in range(start, min(start + LANES, size)):
            score = row[column]
            broken |= math.isnan(score)
            if kept < k or score > best[k - 1]:
                kept = min(kept + 1, k)
                index = kept - 1
                while index > 0 and best[index - 1] < score:
                    columns[index], best[index] = columns[index - 1], best[index - 1]
                    index -= 1
                columns[index], best[index] = column, score

    peak, mass = best[0], full(int64, 0)
    for start in range(0, size, LANES):
        mass += _mass(_read(row, start, size) - peak)
    log_total = float32(math.nan if broken else peak + math.log(lane_sum(mass) / FULL_MASS))
    top.log_total[sample] = log_total
    for index in range(k):
        best[index] -= log_total
        if len(vocabulary):
            columns[index] = vocabulary[columns[index]]
