"""Attention for trees and short chunks, whose rows are too few to fill the GPU.

`share` folds the whole blocks below the prefix for all of an entry's rows at once, and leaves a state per span.
`finish` merges those, and folds the last blocks, which differ from node to node.
"""

import triton
import triton.language as tl

from forerun.ops.cuda.heads import Sight, first_seen, load_cached, load_heads, store_heads
from forerun.ops.cuda.launch import COMPILED, kernel, release, wait
from forerun.ops.cuda.softmax import (
    NO_SCORE,
    State,
    close_span,
    conclude,
    empty,
    fold,
    merge,
    repeat,
    score,
    span_of,
    span_start,
)

# Once the GPU is full, an entry is divided only into runs of at least this many blocks.
_LONG_QUOTA = tl.constexpr(16)
_FAR = tl.constexpr(1 << 30)


@kernel("query", "kv", "mixed", "sums")
def share(
    query: tl.tensor,
    kv: tl.tensor,
    sight: Sight,
    first: tl.tensor,
    to_values: tl.tensor,
    to_next_head: tl.tensor,
    positions: tl.tensor,
    mixed: tl.tensor,
    sums: tl.tensor,
    spans: tl.tensor,
    first_row: tl.tensor,
    end_row: tl.tensor,
    filling_lanes: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The grid is (entry and key head, tile of rows, lane). `filling_lanes` of the lanes are enough to fill the GPU."""
    entry, kv_head = tl.program_id(0) // (HEADS // GROUP), tl.program_id(0) % (HEADS // GROUP)
    top = tl.maximum(tl.load(sight.offset + entry), first_row)
    bottom = tl.minimum(tl.load(sight.offset + entry + 1), end_row)
    if top + tl.program_id(1) * TILE // GROUP >= bottom:
        wait()
        return
    item = tl.program_id(1) * TILE + tl.arange(0, TILE)
    row, head = top + item // GROUP, kv_head * GROUP + item % GROUP
    live = row < bottom
    slots = sight.slots + tl.load(sight.request + top).to(tl.int64) * positions
    low, high = first_seen(first, row, live), tl.load(sight.prefix + row, live, 0) // BLOCK * BLOCK
    lowest, blocks = 0, tl.max(high) // BLOCK
    if first is not None:
        lowest = tl.min(tl.where(live, low, _FAR))
    keys = kv + kv_head.to(tl.int64) * to_next_head * SIZE
    values = keys + to_values.to(tl.int64) * SIZE

    # A lane takes the spans that start within its quota of blocks.
    first_block = tl.minimum(lowest // BLOCK, blocks)
    work = blocks - first_block
    quota = tl.maximum(tl.cdiv(work, tl.num_programs(2)), tl.minimum(tl.cdiv(work, filling_lanes), _LONG_QUOTA))
    start = first_block + tl.program_id(2) * quota
    stop = tl.minimum(span_start(span_of(start + quota - 1) + 1), blocks)
    if tl.program_id(2) > 0:
        start = span_start(span_of(start - 1) + 1)
    if start >= stop:
        wait()
        return

    cell = (row - first_row) * spans * HEADS + head
    state = empty(TILE, PADDED)
    next_slot = tl.load(slots + start * BLOCK + tl.arange(0, BLOCK))
    wait()
    release()  # only now, so that `finish` may read the queries and the cache before it waits
    queries = load_heads(query, row * HEADS + head, live, SIZE, PADDED)
    for block in range(start, stop):
        position = block * BLOCK + tl.arange(0, BLOCK)
        needed = position >= lowest
        slot = next_slot
        next_slot = tl.load(slots + position + BLOCK, block + 1 < stop, 0)
        scores = score(queries, load_cached(keys, slot, needed, queries, SIZE))
        if (block > start) & (block == span_start(span_of(block))):
            _store_state(mixed, sums, cell + span_of(block - 1) * HEADS, live, state)
            state = empty(TILE, PADDED)
        seen = block * BLOCK < high[:, None]
        if first is not None:
            seen &= position[None, :] >= low[:, None]
        scores = tl.where(seen, scores, -float("inf"))
        state = fold(state, scores, load_cached(values, slot, needed, queries, SIZE), SIZE)
    _store_state(mixed, sums, cell + span_of(stop - 1) * HEADS, live, state)


@triton.jit
def _store_state(mixed: tl.tensor, sums: tl.tensor, cell: tl.tensor, live: tl.tensor, state: State) -> None:
    ROWS: tl.constexpr = state.mixed.shape[0]
    COLUMNS: tl.constexpr = state.mixed.shape[1]
    even, odd = state.mixed.reshape(ROWS, COLUMNS // 2, 2).split()
    _store_pairs(mixed + cell[:, None] * COLUMNS + 2 * tl.arange(0, COLUMNS // 2)[None, :], even, odd, live[:, None])
    _store_pairs(sums + 2 * cell, state.best, state.total, live)


@triton.jit
def _store_pairs(address: tl.tensor, even: tl.tensor, odd: tl.tensor, live: tl.tensor) -> None:
    """`tl.store` would regroup the floats through shared memory, and leave no room for a second program."""
    if COMPILED:
        code: tl.constexpr = (
            "{ .reg .pred p; setp.ne.s32 p, $4, 0; @p st.global.v2.f32 [$1], {$2, $3}; mov.b32 $0, 0; }"
        )
        operands = [address.to(tl.int64), even, odd, live.to(tl.int32)]
        tl.inline_asm_elementwise(code, "=r,l,f,f,r", operands, tl.int32, is_pure=False, pack=1)
    else:
        tl.store(address, even, live)
        tl.store(address + 1, odd, live)


@triton.jit
def _load_state(mixed: tl.tensor, sums: tl.tensor, cell: tl.tensor, live: tl.tensor, PADDED: tl.constexpr) -> State:
    best, total = tl.load(sums + 2 * cell, live, NO_SCORE), tl.load(sums + 2 * cell + 1, live, 0.0)
    return State(best, total, load_heads(mixed, cell, live, PADDED, PADDED))


@kernel("query", "kv", "mixed", "sums", "out")
def finish(
    query: tl.tensor,
    kv: tl.tensor,
    sight: Sight,
    first: tl.tensor,
    to_values: tl.tensor,
    to_next_head: tl.tensor,
    positions: tl.tensor,
    mixed: tl.tensor,
    sums: tl.tensor,
    spans: tl.tensor,
    first_row: tl.tensor,
    end_row: tl.tensor,
    out: tl.tensor,
    entries: tl.tensor,
    depth: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    MEMBERS: tl.constexpr,
) -> None:
    """A program serves the GROUP heads of one row that share a key. MEMBERS is GROUP, padded to a power of two."""
    release()
    row, kv_head = first_row + tl.program_id(0), tl.program_id(1)
    prefix, low = tl.load(sight.prefix + row), first_seen(first, row, row >= 0)
    end = prefix + tl.load(sight.branch + row)
    slots = sight.slots + tl.load(sight.request + row).to(tl.int64) * positions
    if row >= tl.load(sight.offset + entries):
        wait()
        return
    live = tl.arange(0, TILE) < GROUP
    head = kv_head * GROUP + tl.arange(0, TILE)
    queries = load_heads(query, row * HEADS + head, live, SIZE, PADDED)
    keys = kv + kv_head.to(tl.int64) * to_next_head * SIZE
    values = keys + to_values.to(tl.int64) * SIZE
    trail = sight.trail + row * depth
    shared = prefix // BLOCK
    scores, block_values = _gather(queries, keys, values, slots, trail, shared, low, prefix, end, SIZE, BLOCK)
    wait()

    # The last shared span stays open, since the next block may belong to it.
    last = span_of(shared - 1)
    cell = tl.program_id(0) * spans * HEADS
    state = _load_state(mixed, sums, cell + last * HEADS + head, live & (low // BLOCK < shared), PADDED)
    member = tl.arange(0, MEMBERS)
    whole = empty(MEMBERS, PADDED)
    for done in range(span_of(low // BLOCK), last, 4):
        for step in tl.static_range(4):  # so that the loads overlap
            at = cell + (done + step) * HEADS + kv_head * GROUP + member
            whole = merge(whole, _load_state(mixed, sums, at, (member < GROUP) & (done + step < last), PADDED))
    whole = repeat(whole, TILE // MEMBERS)

    whole, state = close_span(whole, state, shared)
    state = fold(state, scores, block_values, SIZE)
    for block in range(shared + 1, tl.cdiv(end, BLOCK)):
        scores, block_values = _gather(queries, keys, values, slots, trail, block, low, prefix, end, SIZE, BLOCK)
        whole, state = close_span(whole, state, block)
        state = fold(state, scores, block_values, SIZE)
    store_heads(out, row * HEADS + head, live, conclude(merge(whole, state)), SIZE)


@triton.jit
def _gather(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    trail: tl.tensor,
    block: tl.tensor,
    low: tl.tensor,
    prefix: tl.tensor,
    end: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """The scores and values of a block as one row sees it: the end of the prefix, and then its own trail."""
    position = block * BLOCK + tl.arange(0, BLOCK)
    seen = (position >= low) & (position < end)
    slot = tl.load(tl.where(position < prefix, slots + position, trail + (position - prefix)), seen, 0)
    block_keys = load_cached(keys, slot, seen, queries, SIZE)
    block_values = load_cached(values, slot, seen, queries, SIZE)
    return tl.where(seen[None, :], score(queries, block_keys), -float("inf")), block_values
