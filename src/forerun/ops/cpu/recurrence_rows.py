"""What a gated delta layer does to each row before and after the scan."""

import math

from numba import float32

from forerun.ops.cpu.compiler import Array, Lanes, Pointer, compiled, inlined
from forerun.ops.cpu.maths import exp
from forerun.ops.cpu.vector import LANES, at, fma, full, lane_sum, larger, load, store
from forerun.ops.records import PADDING, Batch
from forerun.ops.recurrence import RATES, UNIT_EPS, DeltaWeights, Heads, Memory


@inlined
def _silu(x: Lanes) -> Lanes:
    return x / (exp(0.0 - larger(-87.0, x)) + 1.0)


@compiled
def _dot(left: Pointer, right: Pointer, size: int) -> float:
    total = full(float32, 0)
    for start in range(0, size, LANES):
        total = fma(load(left, start, size - start), load(right, start, size - start), total)
    return lane_sum(total)


@compiled
def prepare(
    task: int,
    projected: Array,
    logits: Array,
    weights: DeltaWeights,
    heads: Heads,
    memory: Memory,
    batch: Batch,
    trees: int,
    queries: Array,
    operands: Array,
) -> None:
    """A task is one key head of one row, with its value heads. The first `trees` entries are pending."""
    row, head = divmod(task, heads.key_heads)
    if row >= batch.offset[len(batch.start)]:
        return
    request, place, pending = batch.request[row], int(batch.place[row]), row < batch.offset[trees]
    first = memory.walk.first[request] if pending else 0
    line = at(memory.operands, (0, request, place, 0)) if pending else at(operands, (row, 0))
    keys, values = heads.key_heads * heads.key_size, heads.value_heads * heads.value_size
    query, key = at(queries, (row, head * heads.key_size)), at(line, head * heads.key_size)

    for part in range(3):
        size = values // heads.key_heads if part == 2 else heads.key_size
        target = query if part == 0 else key if part == 1 else at(line, keys + head * size)
        channel, node = part * keys + head * size, place
        for back in range(heads.taps):
            if node >= first:
                source = at(projected, (row - place + node, channel))
            elif node >= 0:
                source = at(memory.inputs, (0, request, node, channel))
            else:
                source = at(memory.window, (0, request, heads.taps - 1 + node, channel))
            tap = at(weights.filter, (heads.taps - 1 - back, channel))
            for start in range(0, size, LANES):
                count = size - start
                seen = load(source, start, count)
                if pending and back == 0:
                    store(memory.inputs, (0, request, place, channel + start), seen, count)
                total = fma(seen, load(tap, start, count), load(target, start, count) if back else full(float32, 0))
                store(target, start, _silu(total) if back == heads.taps - 1 else total, count)
            node = int(memory.walk.parent[request, node]) if pending and node >= 0 else node - 1
        if part < 2:
            scale = 1 / math.sqrt((_dot(target, target, size) + UNIT_EPS) * (1 if part else size))
            for start in range(0, size, LANES):
                store(target, start, load(target, start, size - start) * scale, size - start)

    overlap, count = _dot(query, key, heads.key_size), heads.value_heads
    for served in range(head * count // heads.key_heads, (head + 1) * count // heads.key_heads):
        beta, time = 0.0, float(weights.time_bias[served])
        for part in range(len(logits)):
            beta += lane_sum(load(logits, (part, row, served), 1))
            time += lane_sum(load(logits, (part, row, count + served), 1))
        softplus = max(time, 0.0) + math.log1p(math.exp(-abs(time)))
        rates = at(line, keys + values + RATES * served)
        rates[0] = math.exp(-math.exp(weights.log_rate[served]) * softplus)
        rates[1], rates[2] = 1 / (1 + math.exp(-beta)), overlap


@compiled
def gate(row: int, mixed: Array, gates: Array, norm: Array, eps: float, request: Array, out: Array) -> None:
    size = len(norm)
    for first in range(0, mixed.shape[1], size):
        head = at(mixed, (row, first))
        scale = 1 / math.sqrt(_dot(head, head, size) / size + eps)
        for start in range(0, size, LANES):
            count = size - start
            normed = load(head, start, count) * scale * load(norm, start, count)
            gated = normed * _silu(load(gates, (row, first + start), count))
            store(out, (row, first + start), full(float32, 0) if request[row] == PADDING else gated, count)
