"""Attention over a prefix and a trail.

A task is one KV head for a block of one entry's queries, which share each load of a key or value. The softmax is
folded over fixed spans of logical positions, a score is one sum along the head, and an output is one sum along the
positions. A hidden key adds an exact zero. So the bits do not depend on which queries share a task, or on whether a
key came through the page table or the trail.
"""

from typing import NamedTuple

import torch
from numba import float32, int32, int64, uint32
from torch import Tensor

from forerun.ops.cpu.compiler import Array, Lanes, Pointer, compiled, inlined
from forerun.ops.cpu.graphs import Launcher
from forerun.ops.cpu.maths import exp, rough_exp
from forerun.ops.cpu.packing import as_steps
from forerun.ops.cpu.products import multiply_rows
from forerun.ops.cpu.tiles import PANEL, operand_type, store_zipped, transpose, values_per_step
from forerun.ops.cpu.vector import (
    BFLOAT,
    LANES,
    any_lane,
    at,
    bits_as,
    distance,
    fma,
    full,
    lane_max,
    lane_numbers,
    lane_sum,
    larger,
    load,
    prefetch,
    recast,
    stack,
    store,
    where,
)
from forerun.ops.records import Batch, Shape

MAX_HEAD_SIZE = 256

_SPAN = 256
_QUERIES = 64  # the most in one task
_STRIDE = 304  # of scratch rows: a span or a head, a panel's overhang, and an odd count of cache lines
_VALUE_KEYS = 64  # gathered at once
_LOWEST = -1e30


class _Keys(NamedTuple):
    """What each row sees, as in `Batch`."""

    slots: Array
    request: Array
    prefix: Array
    branch: Array
    trail: Array
    first: Array  # empty if nothing is hidden


class _Grid(NamedTuple):
    """The entries of each kind, and the tasks that one of them has for each KV head."""

    trees: int
    tree_blocks: int
    chunks: int
    chunk_blocks: int
    block: int  # queries in one task


class _Upcoming(NamedTuple):
    """The keys that will be read next."""

    key: Pointer
    slots: Pointer
    length: int


def attend(
    launcher: Launcher, query: Tensor, kv: Tensor, slots: Tensor, batch: Batch, shape: Shape, first: Tensor | None
) -> Tensor:
    rows, heads, size = query.shape
    if size > MAX_HEAD_SIZE:
        raise ValueError(f"the CPU kernels take head sizes up to {MAX_HEAD_SIZE}, not {size}")
    kv_heads = kv.shape[1]
    grid = _plan_grid(shape, heads // kv_heads, kv_heads)
    first = launcher.nothing(torch.int32, 1) if first is None else first
    keys = _Keys(slots, batch.request, batch.prefix, batch.branch, batch.trail, first)
    out = launcher.empty(query.dtype, rows, heads * size)
    tasks = kv_heads * (grid.trees * grid.tree_blocks + grid.chunks * grid.chunk_blocks)
    launcher.launch(_attend, tasks, as_steps(query), as_steps(kv), keys, batch.offset, grid, out)
    return out


def _plan_grid(shape: Shape, group: int, kv_heads: int) -> _Grid:
    """The largest blocks that leave no thread without a task. Smaller ones repeat the work on keys and values."""
    for block in _QUERIES, _QUERIES // 2, _QUERIES // 4, _QUERIES // 8:
        tree_blocks, chunk_blocks = (max(-(-rows * group // block), 1) for rows in (shape.width, shape.span))
        if kv_heads * (shape.trees * tree_blocks + shape.chunks * chunk_blocks) >= torch.get_num_threads():
            break
    return _Grid(shape.trees, tree_blocks, shape.chunks, chunk_blocks, block)


@inlined
def _first(keys: _Keys, row: int) -> int:
    return max(keys.first[row], 0) if len(keys.first) else 0


@inlined
def _locate(found: Pointer, keys: _Keys, row: int, begin: int, end: int, low: int) -> None:
    """The slots of a row's positions from `begin` to `end`, with -1 for those below `low` and for one past the end."""
    prefix = keys.prefix[row]
    table, trail = at(keys.slots, (keys.request[row], 0)), at(keys.trail, (row, 0))
    for position in range(begin, min(end, prefix)):
        found[position - begin] = table[position]
    for position in range(max(begin, prefix), end):
        found[position - begin] = trail[position - prefix]
    for position in range(begin, min(low, end)):
        found[position - begin] = -1
    found[end - begin] = -1


@inlined
def _is_run(slots: Pointer) -> bool:
    """Whether LANES slots are neighbours, none of them hidden."""
    return slots[0] >= 0 and not any_lane(load(slots, 0) != lane_numbers() + slots[0])


@inlined
def _plan_prefetch(rows: Pointer, steps: int, slots: Pointer, count: int) -> tuple[Pointer, int]:
    """Where these slots' rows start, and their bytes, for a product to prefetch as it goes.

    Scattered rows are asked for at once instead, which overlaps less well.
    """
    if count > 0 and slots[count - 1] - slots[0] == count - 1:
        return at(rows, slots[0] * steps), count * distance(rows, at(rows, steps))
    for index in range(count):
        for step in range(0, steps, LANES):
            prefetch(rows, slots[index] * steps + step)
    return rows, 0


@compiled
def _score(
    scores: Pointer, queries: Pointer, count: int, key: Pointer, value: Pointer, steps: int, found: Pointer, keys: int
) -> None:
    """scores[count, keys] = queries @ the keys in the slots `found`. Their values are prefetched meanwhile."""
    gathered = at(stack(operand_type(key), LANES, LANES), (0, 0))
    panel = at(stack(operand_type(key), MAX_HEAD_SIZE, PANEL), (0, 0))
    for begin in range(0, keys, PANEL):
        for column in range(begin, min(keys, begin + PANEL), LANES):
            if keys - column >= LANES and steps % LANES == 0 and _is_run(at(found, column)):
                for step in range(0, steps, LANES):
                    source = at(key, found[column] * steps + step)
                    transpose(at(panel, step * PANEL + column - begin), PANEL, source, steps)
                continue
            for step in range(0, steps, LANES):
                for index in range(min(keys - column, LANES)):
                    store(
                        gathered, index * LANES, load(key, max(found[column + index], 0) * steps + step, steps - step)
                    )
                transpose(at(panel, step * PANEL + column - begin), PANEL, gathered, LANES)
        upcoming, size = _plan_prefetch(value, steps, at(found, begin), min(keys - begin, PANEL))
        ahead, pace = distance(panel, upcoming), size // steps
        multiply_rows(at(scores, begin), queries, panel, count, steps, _STRIDE, _STRIDE, True, ahead, pace)


@inlined
def _gather_step(target: Pointer, first: Pointer, first_count: int, second: Pointer, second_count: int) -> None:
    """One step of a panel of values, from one row or, for a pair, from two."""
    if values_per_step(target) == 2:
        store_zipped(target, load(first, 0, first_count), load(second, 0, second_count))
    else:
        store(target, 0, load(first, 0, first_count))
        store(target, LANES, load(first, LANES, first_count - LANES))


@compiled
def _mix(
    sums: Pointer, weights: Pointer, count: int, value: Pointer, steps: int, found: Pointer, keys: int, then: _Upcoming
) -> None:
    """sums[count, d] += weights @ the values in the slots `found`. The next keys are prefetched meanwhile."""
    pack = values_per_step(value)
    panel = at(stack(operand_type(value), _VALUE_KEYS, PANEL), (0, 0))
    panels = (steps * pack + PANEL - 1) // PANEL
    for begin in range(0, keys, _VALUE_KEYS):
        end = min(keys, begin + _VALUE_KEYS)
        depth = (end - begin + pack - 1) // pack
        upcoming, size = _plan_prefetch(then.key, steps, at(then.slots, begin), min(then.length, end) - begin)
        ahead, pace = distance(panel, upcoming), size // (depth * panels)
        for step in range(0, steps, PANEL // pack):
            for start in range(begin, end, LANES):
                target = at(panel, (start - begin) // pack * PANEL)
                if end - start >= LANES and steps - step >= PANEL // pack and _is_run(at(found, start)):
                    run = at(value, found[start] * steps + step)
                    for index in range(LANES // pack):
                        first = at(run, index * pack * steps)
                        _gather_step(at(target, index * PANEL), first, PANEL, at(first, steps), PANEL)
                    continue
                for index in range((min(end - start, LANES) + pack - 1) // pack):
                    slot, other = found[start + index * pack], found[start + index * pack + 1]
                    first, second = at(value, slot * steps + step), at(value, other * steps + step)
                    # A hidden slot may hold NaN, so it is not read at all.
                    counts = (steps - step) * (slot >= 0), (steps - step) * (other >= 0)
                    _gather_step(at(target, index * PANEL), first, counts[0], second, counts[1])
            totals, source = at(sums, step * pack), at(weights, begin // pack)
            multiply_rows(totals, source, panel, count, depth, _STRIDE, _STRIDE, False, ahead, pace)
            ahead += depth * pace


@inlined
def _weigh(
    weights: Pointer, scores: Pointer, begin: int, end: int, low: int, high: int, best: float, scale: float
) -> tuple[float, Lanes]:
    """Turn scores from `begin` to `end` into weights, which are zero outside `low` to `high`.

    Returns the best score so far, and the weights' sum in each lane.
    """
    seen = uint32(max(high - low, 0))
    peak = full(float32, best)
    for start in range(begin, end, LANES):
        visible = bits_as(lane_numbers() + (start - low), uint32) < seen
        peak = where(visible, larger(load(scores, start), peak), peak)
    best = lane_max(peak)
    total = full(float32, 0)
    for start in range(begin, end, LANES):
        visible = bits_as(lane_numbers() + (start - low), uint32) < seen
        if values_per_step(weights) == 2:
            weight = where(visible, rough_exp(load(scores, start) - best, scale), 0.0)
            store(recast(weights, BFLOAT), start, weight)
        else:
            weight = where(visible, exp((load(scores, start) - best) * scale), 0.0)
            store(weights, start, weight)
        total += weight
    return best, total


@inlined
def _assignment(task: int, grid: _Grid) -> tuple[int, int, int]:
    """A task's KV head, its entry, and which block of the entry's queries it has."""
    tree_tasks = grid.trees * grid.tree_blocks
    head, index = divmod(task, tree_tasks + grid.chunks * grid.chunk_blocks)
    if index < tree_tasks:
        return head, index // grid.tree_blocks, index % grid.tree_blocks
    return head, grid.trees + (index - tree_tasks) // grid.chunk_blocks, (index - tree_tasks) % grid.chunk_blocks


@inlined
def _keys_from(kv: Array, keys: _Keys, head: int, row: int, position: int) -> _Upcoming:
    slots = at(keys.slots, (keys.request[row], position))
    return _Upcoming(at(kv, (0, head, 0, 0)), slots, keys.prefix[row] - position)


@compiled
def _attend(task: int, query: Array, kv: Array, keys: _Keys, offset: Array, grid: _Grid, out: Array) -> None:
    head, entry, block = _assignment(task, grid)
    # Queries are numbered by row, and then by head within this KV head's group.
    group, steps, pack = query.shape[1] // kv.shape[1], query.shape[2], values_per_step(kv)
    origin = offset[entry] * group + block * grid.block
    count = min(offset[entry + 1] * group - origin, grid.block)
    if count <= 0:
        return
    first_row, end_row = origin // group, (origin + count - 1) // group + 1
    size = steps * pack
    scale = float32(size**-0.5)
    key, value = at(kv, (0, head, 0, 0)), at(kv, (1, head, 0, 0))

    # Positions from `low` to `shared` are the same for all rows. Those from there to `high` are each row's own.
    low, high, longest = _first(keys, first_row), 0, first_row
    for row in range(first_row, end_row):
        low, high = min(low, _first(keys, row)), max(high, keys.prefix[row] + keys.branch[row])
        longest = row if keys.prefix[row] > keys.prefix[longest] else longest
    shared = high if high == keys.prefix[longest] or end_row == first_row + 1 else keys.prefix[longest] // pack * pack

    queries, weights = stack(operand_type(kv), _QUERIES, _STRIDE), stack(operand_type(kv), _QUERIES, _STRIDE)
    scores, sums = stack(float32, _QUERIES, _STRIDE), stack(float32, _QUERIES, _STRIDE)
    best, totals = stack(float32, _QUERIES), stack(float32, _QUERIES, LANES)
    found, own = at(stack(int32, _STRIDE), 0), at(stack(int32, _STRIDE), 0)
    for index in range(count):
        row, member = divmod(origin + index, group)
        for step in range(0, steps, LANES):
            store(queries, (index, step), load(query, (row, head * group + member, step), steps - step))
        for start in range(0, size + LANES, LANES):
            store(sums, (index, start), full(float32, 0))
        store(totals, (index, 0), full(float32, 0))
        best[index] = _LOWEST

    for base in range(low // _SPAN * _SPAN, high, _SPAN):
        begin, end = max(low - base, 0) // LANES * LANES, min(high - base, _SPAN)
        split = min(max(shared - base, begin), end)
        owners = end_row if split < end else first_row
        _locate(found, keys, longest, base + begin, base + split, low)
        _score(at(scores, (0, begin)), at(queries, (0, 0)), count, key, value, steps, found, split - begin)
        for row in range(first_row, owners):
            index, stop = max(row * group - origin, 0), min((row + 1) * group - origin, count)
            length = max(min(keys.prefix[row] + keys.branch[row] - base, end) - split, 0)
            _locate(own, keys, row, base + split, base + split + length, _first(keys, row))
            _score(at(scores, (index, split)), at(queries, (index, 0)), stop - index, key, value, steps, own, length)

        for row in range(first_row, end_row):
            sees_from, sees_to = _first(keys, row) - base, min(keys.prefix[row] + keys.branch[row] - base, end)
            for index in range(max(row * group - origin, 0), min((row + 1) * group - origin, count)):
                target, source = at(weights, (index, 0)), at(scores, (index, 0))
                peak, total = _weigh(target, source, begin, end, sees_from, sees_to, best[index], scale)
                fade = exp(full(float32, (best[index] - peak) * scale))
                best[index] = peak
                store(totals, (index, 0), fma(load(totals, (index, 0)), fade, total))
                for start in range(0, size, LANES):
                    store(sums, (index, start), load(sums, (index, start)) * fade)

        then = _keys_from(kv, keys, head, longest, base + _SPAN)
        if then.length <= 0:  # this thread will probably take the next task
            next_head, next_entry, _ = _assignment(task + 1, grid)
            next_row = min(offset[next_entry], len(query) - 1)
            then = _keys_from(kv, keys, min(next_head, kv.shape[1] - 1), next_row, _first(keys, next_row))
        source = at(weights, (0, begin // pack))
        _mix(at(sums, (0, 0)), source, count, value, steps, found, split - begin, then)
        for row in range(first_row, owners):
            index, stop = max(row * group - origin, 0), min((row + 1) * group - origin, count)
            length = max(min(keys.prefix[row] + keys.branch[row] - base, end) - split, 0)
            _locate(own, keys, row, base + split, base + split + length, _first(keys, row))
            source = at(weights, (index, split // pack))
            _mix(at(sums, (index, 0)), source, stop - index, value, steps, own, length, _Upcoming(key, own, int64(0)))

    for index in range(count):
        row, member = divmod(origin + index, group)
        inverse = float32(1) / lane_sum(load(totals, (index, 0)))
        for start in range(0, size, LANES):
            column = (head * group + member) * size + start
            store(out, (row, column), load(sums, (index, start)) * inverse, size - start)
