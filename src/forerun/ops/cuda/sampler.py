"""The sampler's operations. Many programs survey each row, and one then reads their summaries."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.ops.cuda.filters import draw_allowed
from forerun.ops.cuda.launch import begin, cdiv, kernel, power_of_two
from forerun.ops.cuda.scores import CHUNK, NO_KEY, column_of, key_of, score_of, survey
from forerun.ops.records import MAX_TOP, Batch, Draws, Tables, Top

_TOP = tl.constexpr(MAX_TOP)


class CudaSampler:
    def adjust(self, logits: Tensor, tables: Tables, batch: Batch) -> Tensor:
        rows, columns = logits.shape
        out = torch.empty_like(logits)
        grid = (rows, cdiv(columns, CHUNK.value))
        _adjust(grid, logits, tables, batch, out, batch.start.shape[0], tables.counts.stride(0), COLUMNS=columns)
        return out

    def draw(self, logits: Tensor, tables: Tables, draws: Draws, filtered: bool) -> Tensor:
        rows, columns = logits.shape
        chunks = cdiv(columns, CHUNK.value)
        leaders = logits.new_empty((rows, chunks), dtype=torch.int64)
        scores, peaks = (torch.empty_like(logits), logits.new_empty(rows, chunks)) if filtered else (None, None)
        outputs = (scores, leaders, peaks, None)
        survey((rows, chunks), logits, tables, draws, None, *outputs, COLUMNS=columns, SEGMENT=CHUNK.value)
        if scores is not None and peaks is not None:
            return draw_allowed(logits, scores, leaders, peaks, tables, draws.request)
        tokens = torch.empty_like(draws.request)
        _take_best((rows,), leaders, tokens, chunks, CHUNKS=power_of_two(chunks), warps=1)
        return tokens

    def top(self, logits: Tensor, k: int, noise: tuple[Tables, Draws] | None, vocabulary: Tensor | None) -> Top:
        rows, columns = logits.shape
        chunks = cdiv(columns, CHUNK.value)
        # This makes the two searches of `_take_top` about equally long.
        segment = max(power_of_two(math.isqrt(columns // MAX_TOP)), 8)
        leaders = logits.new_empty((rows, chunks * CHUNK.value // segment), dtype=torch.int64)
        sums = logits.new_empty(rows, chunks, 2)
        scores = logits if noise is None else torch.empty_like(logits)
        keyed_by = (None, None, None, None) if noise is None else (*noise, vocabulary, scores)
        survey((rows, chunks), logits, *keyed_by, leaders, None, sums, COLUMNS=columns, SEGMENT=segment)
        top = Top(logits.new_empty((rows, k), dtype=torch.int32), logits.new_empty(rows, k), logits.new_empty(rows))
        sizes = {"COLUMNS": columns, "SEGMENT": segment, "CHUNKS": power_of_two(chunks)}
        _take_top((rows,), scores, leaders, sums, vocabulary, top, k, **sizes, warps=8)
        return top


@kernel()
def _adjust(
    logits: tl.tensor,
    tables: Tables,
    batch: Batch,
    out: tl.tensor,
    entries: tl.tensor,
    vocabulary: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    begin()
    sample = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    inside = column < COLUMNS
    score = tl.load(logits + sample * COLUMNS + column, inside)
    request = tl.load(batch.draws.request + sample)
    if tl.load(tables.adjusted + request) > 0:
        own = request.to(tl.int64) * vocabulary + column
        counts = tl.load(tables.counts + own, inside, 0)
        # A node's place is its row within its entry, and the root is counted already.
        row, root_row = tl.load(batch.sampled + sample), 0
        for done in range(0, entries, 128):
            entry = done + tl.arange(0, 128)
            offset = tl.load(batch.offset + entry, entry < entries, 0)
            root_row = tl.maximum(root_row, tl.max(tl.where(offset <= row, offset, 0)))
        parent = tl.load(batch.parent + row)
        while parent >= 0:
            counts += (column == tl.load(batch.token + row)).to(tl.int32)
            row = root_row + parent
            parent = tl.load(batch.parent + row)

        score -= tl.load(tables.frequency_penalty + request) * counts
        score -= tl.where(counts > 0, tl.load(tables.presence_penalty + request), 0.0)
        repetition = tl.where(counts > 0, tl.load(tables.repetition_penalty + request), 1.0)
        score = tl.where(score > 0, tl.div_rn(score, repetition), score * repetition)
        score += tl.load(tables.bias + own, inside)
        too_soon = tl.load(batch.draws.position + sample) < tl.load(tables.min_length + request)
        score = tl.where(tl.load(tables.ends + own, inside & too_soon, 0) > 0, -float("inf"), score)
    tl.store(out + sample * COLUMNS + column, score, inside)


@kernel()
def _take_best(leaders: tl.tensor, tokens: tl.tensor, chunks: tl.tensor, CHUNKS: tl.constexpr) -> None:
    begin()
    row, chunk = tl.program_id(0), tl.arange(0, CHUNKS)
    tl.store(tokens + row, column_of(tl.max(tl.load(leaders + row * chunks + chunk, chunk < chunks, NO_KEY))))


@triton.jit
def _greatest(keys: tl.tensor, k: tl.tensor) -> tl.tensor:
    place = tl.arange(0, _TOP)
    found = tl.full((_TOP,), NO_KEY, tl.int64)
    for turn in range(k):
        best = tl.max(keys)
        keys, found = tl.where(keys == best, NO_KEY, keys), tl.where(place == turn, best, found)
    return found


@kernel()
def _take_top(
    scores: tl.tensor,
    leaders: tl.tensor,
    sums: tl.tensor,
    vocabulary: tl.tensor,
    top: Top,
    k: tl.tensor,
    COLUMNS: tl.constexpr,
    SEGMENT: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """The best k tokens lie in the k segments that have the best leaders."""
    begin()
    row, chunk = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNKS)
    chunks = tl.cdiv(COLUMNS, CHUNK)
    peaks = tl.load(sums + 2 * (row * chunks + chunk), chunk < chunks, -float("inf"))
    below = tl.load(sums + 2 * (row * chunks + chunk) + 1, chunk < chunks, 0.0)
    segment, segments = tl.arange(0, CHUNKS * CHUNK // SEGMENT), chunks * (CHUNK // SEGMENT)
    leading = _greatest(tl.load(leaders + row * segments + segment, segment < segments, NO_KEY), k)

    column = (column_of(leading) // SEGMENT * SEGMENT)[:, None] + tl.arange(0, SEGMENT)[None, :]
    inside = (leading != NO_KEY)[:, None] & (column < COLUMNS)
    keys = tl.where(inside, key_of(tl.load(scores + row * COLUMNS + column, inside, 0.0), column), NO_KEY)
    best = _greatest(keys, k)

    peak = tl.max(peaks)
    log_total = peak + tl.log(tl.sum(below * tl.exp(peaks - peak)))
    place, token = tl.arange(0, _TOP), column_of(best)
    if vocabulary is not None:
        token = tl.load(vocabulary + token, place < k)
    tl.store(top.token + row * k + place, token, place < k)
    tl.store(top.logprob + row * k + place, score_of(best) - log_total, place < k)
    tl.store(top.log_total + row, log_total)
