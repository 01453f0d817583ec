"""What a gated delta layer does to each row before and after the scan. One variant of each kernel serves every row."""

import triton
import triton.language as tl

from forerun.ops import records, recurrence
from forerun.ops.cuda.launch import begin, kernel, release_if, wait
from forerun.ops.records import Batch
from forerun.ops.recurrence import Walk

_PADDING = tl.constexpr(records.PADDING)
# With more rows the scan is long, so it must start on an empty GPU, where its programs spread evenly.
_FEW_ROWS = tl.constexpr(32)
_RATES = tl.constexpr(recurrence.RATES)
_UNIT_EPS = tl.constexpr(recurrence.UNIT_EPS)


@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))


@kernel("projected", "filter", "window", "inputs", "kept", "queries", "operands")
def prepare(
    projected: tl.tensor,
    logits: tl.tensor,
    filter: tl.tensor,
    log_rate: tl.tensor,
    time_bias: tl.tensor,
    window: tl.tensor,
    inputs: tl.tensor,
    kept: tl.tensor,
    queries: tl.tensor,
    operands: tl.tensor,
    walk: Walk,
    batch: Batch,
    trees: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    LINE: tl.constexpr,
    PLACES: tl.constexpr,
    STRIDE: tl.constexpr,
    PARTS: tl.constexpr,
    LOGITS_STRIDE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
) -> None:
    """A program takes one key head of one row, with its value heads.

    The first `trees` entries are pending, so their operands are `kept`.
    """
    GROUP: tl.constexpr = VALUE_HEADS // KEY_HEADS
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    VALUES: tl.constexpr = VALUE_HEADS * VALUE_SIZE
    CHANNELS: tl.constexpr = 2 * KEYS + VALUES
    release_if(tl.num_programs(0) <= _FEW_ROWS)
    wait()
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    request, place = tl.load(batch.request + row).to(tl.int64), tl.load(batch.place + row)
    pending = row < tl.load(batch.offset + trees)
    first = tl.load(walk.first + request, pending, 0)
    inputs += request * PLACES * CHANNELS
    window += (request + 1) * (TAPS - 1) * CHANNELS  # its end

    in_key, in_value = tl.arange(0, KEY_BLOCK) < KEY_SIZE, tl.arange(0, VALUE_BLOCK) < GROUP * VALUE_SIZE
    key_at, value_at = head * KEY_SIZE + tl.arange(0, KEY_BLOCK), head * GROUP * VALUE_SIZE + tl.arange(0, VALUE_BLOCK)
    served, in_group = head * GROUP + tl.arange(0, HEAD_BLOCK), tl.arange(0, HEAD_BLOCK) < GROUP
    beta, time = tl.zeros((HEAD_BLOCK,), tl.float32), tl.load(time_bias + served, in_group, 0.0)
    for part in tl.static_range(PARTS):
        at = logits + (part * tl.num_programs(0) + row) * LOGITS_STRIDE + served
        beta += tl.load(at, in_group, 0.0).to(tl.float32)
        time += tl.load(at + VALUE_HEADS, in_group, 0.0).to(tl.float32)
    rate = tl.exp(tl.load(log_rate + served, in_group, 0.0))

    query, key = tl.zeros((KEY_BLOCK,), tl.float32), tl.zeros((KEY_BLOCK,), tl.float32)
    value, node = tl.zeros((VALUE_BLOCK,), tl.float32), place
    for back in tl.static_range(TAPS):
        if node >= first:
            source = projected + (row - place + node) * STRIDE
        elif node >= 0:
            source = inputs + node * CHANNELS
        else:
            source = window + node * CHANNELS
        tap = filter + (TAPS - 1 - back) * CHANNELS
        seen_query, seen_key = tl.load(source + key_at, in_key, 0.0), tl.load(source + KEYS + key_at, in_key, 0.0)
        seen_value = tl.load(source + 2 * KEYS + value_at, in_value, 0.0)
        query = tl.fma(seen_query.to(tl.float32), tl.load(tap + key_at, in_key, 0.0), query)
        key = tl.fma(seen_key.to(tl.float32), tl.load(tap + KEYS + key_at, in_key, 0.0), key)
        value = tl.fma(seen_value.to(tl.float32), tl.load(tap + 2 * KEYS + value_at, in_value, 0.0), value)
        if back == 0:
            own_query, own_key, own_value = seen_query, seen_key, seen_value
        if back < TAPS - 1:
            node = tl.load(walk.parent + request * PLACES + node, pending & (node >= 0), node - 1)

    query, key = _silu(query), _silu(key)
    query *= tl.rsqrt((tl.sum(query * query) + _UNIT_EPS) * KEY_SIZE)
    key *= tl.rsqrt(tl.sum(key * key) + _UNIT_EPS)
    softplus = tl.maximum(time, 0.0) + tl.log(1 + tl.exp(-tl.abs(time)))
    if pending:
        line = kept + (request * PLACES + place) * LINE
        tl.store(inputs + place * CHANNELS + key_at, own_query, in_key)
        tl.store(inputs + place * CHANNELS + KEYS + key_at, own_key, in_key)
        tl.store(inputs + place * CHANNELS + 2 * KEYS + value_at, own_value, in_value)
    else:
        line = operands + row * LINE
    tl.store(queries + row * KEYS + key_at, query, in_key)
    tl.store(line + key_at, key, in_key)
    tl.store(line + KEYS + value_at, _silu(value), in_value)
    line += KEYS + VALUES + served * _RATES
    tl.store(line, tl.exp(-rate * softplus), in_group)
    tl.store(line + 1, 1 / (1 + tl.exp(-beta)), in_group)
    tl.store(line + 2, tl.sum(query * key), in_group)


@kernel("mixed", "gates", "norm", "out")
def gate(
    mixed: tl.tensor,
    gates: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    requests: tl.tensor,
    eps: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    begin()
    row = tl.program_id(0).to(tl.int64)
    head, column = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None], tl.arange(0, BLOCK)[None, :]
    at, inside = head * SIZE + column, (head < HEADS) & (column < SIZE)
    x, z = tl.load(mixed + row * HEADS * SIZE + at, inside, 0.0), tl.load(gates + row * STRIDE + at, inside, 0.0)
    gain, padding = tl.load(norm + column, column < SIZE), tl.load(requests + row) == _PADDING
    x, z = tl.where(padding, 0.0, x), tl.where(padding, 0.0, z.to(tl.float32))
    normed = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps) * gain
    tl.store(out + row * HEADS * SIZE + at, normed * _silu(z), inside)
