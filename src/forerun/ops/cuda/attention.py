"""Attention, in the order that `softmax` defines.

`_whole` takes a tile of rows through all its keys. That fills the GPU if there is a long chunk, or many entries of
which none is long. Otherwise trees and short chunks divide their keys among programs.

The kernels find their keys' slots before they wait. That is safe because `lay_out` and every product are fences.
"""

import torch
import triton.language as tl
from torch import Tensor

from forerun.ops.cuda.heads import Sight, first_seen, load_cached, load_heads, store_heads
from forerun.ops.cuda.launch import cdiv, kernel, power_of_two, release, wait
from forerun.ops.cuda.softmax import close_span, conclude, count_spans, empty, fold, merge, score
from forerun.ops.cuda.split_attention import finish, share
from forerun.ops.cuda.tiles import Gpu
from forerun.ops.records import Batch, Shape

# Chunks of at most this many rows are treated like trees.
_SHORT_CHUNK = 64
# Up to this many keys, one program for an entry does not keep the others waiting.
SHORT_CONTEXT = 2048
# Floats of workspace for each of the GPU's processors.
_WORKSPACE = 3 << 18


def make_workspace(gpu: Gpu, device: torch.device) -> Tensor:
    """Room for the states between `share` and `finish`. More rows than fit take several passes."""
    return torch.empty(_WORKSPACE * gpu.processors, dtype=torch.float32, device=device)


def attend(
    query: Tensor,
    kv: Tensor,
    slots: Tensor,
    batch: Batch,
    shape: Shape,
    first: Tensor | None,
    gpu: Gpu,
    workspace: Tensor,
) -> Tensor:
    rows, heads, size = query.shape
    kv_heads = kv.shape[1]
    group = heads // kv_heads
    padded = max(power_of_two(size), 16)
    # A block of keys takes at most 16 KiB of shared memory. Its length changes bits, so it ignores the GPU.
    key_bytes = padded * query.itemsize
    block = min(16384 // key_bytes, 64)
    tall = 64 if query.itemsize == 2 else 16  # rows of a tile, counting each head; fp32 has no matrix units to feed
    stages = 3 if gpu.shared_memory >= 128 << 10 else 2
    out = query.new_empty(rows, heads * size)
    sight = Sight(batch.offset, batch.request, batch.prefix, batch.branch, batch.trail.contiguous(), slots)
    common = (query.contiguous(), kv, sight, first, kv.stride(0) // size, kv.stride(1) // size, slots.stride(0))
    sizes = {"HEADS": heads, "GROUP": group, "SIZE": size, "PADDED": padded, "BLOCK": block}

    depth, warps = batch.trail.shape[1], 4 if padded <= 128 else 8
    entries, longest = shape.trees, shape.width if shape.trees else 0
    if shape.chunks and shape.span <= _SHORT_CHUNK:
        entries, longest = entries + shape.chunks, max(longest, shape.span)
    elif shape.chunks:
        grid = (kv_heads * shape.chunks, cdiv(shape.span * group, tall))
        _whole(grid, *common, out, shape.trees, depth, **sizes, TILE=tall, BRANCHES=False, warps=warps, stages=stages)
    most = min(rows, entries * longest)
    if most == 0:
        return out

    if shape.context <= SHORT_CONTEXT and entries * kv_heads >= gpu.processors:
        tile = min(max(power_of_two(cdiv(most, entries) * group), 16), tall)  # that of an average entry
        grid = (kv_heads * entries, cdiv(longest * group, tile))
        _whole(grid, *common, out, 0, depth, **sizes, TILE=tile, BRANCHES=True, warps=warps, stages=stages)
        return out

    spans = count_spans(cdiv(slots.shape[1], block))
    at_once = min(most, workspace.shape[0] // (spans * heads * (padded + 2)))
    mixed, sums = workspace, workspace[at_once * spans * heads * padded :]  # [rows, spans, heads] of d, and of 2
    tile = 16 if longest * group <= 16 else tall
    tiles = cdiv(longest * group, tile)
    # Enough programs to fill the GPU, and always a few to an entry, since one may be far longer than the rest.
    filling_lanes = max(2 * gpu.processors // (entries * tiles * kv_heads), 1)
    lanes = max(filling_lanes, 4)
    members = power_of_two(group)
    last_tile = {"TILE": max(members, 16), "MEMBERS": members, "warps": 2 if key_bytes <= 256 and group <= 8 else 4}
    for low in range(0, most, at_once):
        states = (mixed, sums, spans, low, low + at_once)
        share((kv_heads * entries, tiles, lanes), *common, *states, filling_lanes, **sizes, TILE=tile, stages=stages)
        grid = (min(at_once, most - low), kv_heads)
        finish(grid, *common, *states, out, entries, depth, **sizes, **last_tile)
    return out


@kernel("query", "kv", "out")
def _whole(
    query: tl.tensor,
    kv: tl.tensor,
    sight: Sight,
    first: tl.tensor,
    to_values: tl.tensor,
    to_next_head: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    first_entry: tl.tensor,
    depth: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    BRANCHES: tl.constexpr,
) -> None:
    release()
    entry, kv_head = first_entry + tl.program_id(0) // (HEADS // GROUP), tl.program_id(0) % (HEADS // GROUP)
    top, bottom = tl.load(sight.offset + entry), tl.load(sight.offset + entry + 1)
    skipped = (tl.num_programs(1) - 1 - tl.program_id(1)) * TILE  # the longest tiles go first
    if top + skipped // GROUP >= bottom:
        wait()
        return
    item = skipped + tl.arange(0, TILE)
    live = top + item // GROUP < bottom
    row = tl.minimum(top + item // GROUP, bottom - 1)
    head = row * HEADS + kv_head * GROUP + item % GROUP
    low, high = first_seen(first, row, row >= 0), tl.load(sight.prefix + row)
    lowest, highest = tl.min(low), tl.max(high)
    all_low, all_high = tl.max(low), tl.min(high)
    slots = sight.slots + tl.load(sight.request + top).to(tl.int64) * positions
    keys = kv + kv_head.to(tl.int64) * to_next_head * SIZE
    values = keys + to_values.to(tl.int64) * SIZE

    whole, state = empty(TILE, PADDED), empty(TILE, PADDED)
    upcoming = lowest // BLOCK * BLOCK + tl.arange(0, BLOCK)
    next_slot = tl.load(slots + upcoming, upcoming < highest, 0)
    shared = tl.cdiv(highest, BLOCK)
    if BRANCHES:
        branch = tl.load(sight.branch + row)
        deepest = tl.max(branch)
        shared = tl.where(deepest > 0, highest // BLOCK, shared)
    wait()
    queries = load_heads(query, head, live, SIZE, PADDED)
    for block in range(lowest // BLOCK, shared):
        position = block * BLOCK + tl.arange(0, BLOCK)
        needed = (position >= lowest) & (position < highest)
        slot = next_slot
        next_slot = tl.load(slots + position + BLOCK, position + BLOCK < highest, 0)
        scores = score(queries, load_cached(keys, slot, needed, queries, SIZE))
        whole, state = close_span(whole, state, block)
        if (block * BLOCK < all_low) | ((block + 1) * BLOCK > all_high):
            seen = (position[None, :] >= low[:, None]) & (position[None, :] < high[:, None])
            scores = tl.where(seen, scores, -float("inf"))
        state = fold(state, scores, load_cached(values, slot, needed, queries, SIZE), SIZE)

    if BRANCHES:
        # The last blocks differ from path to path. Gathering one for a leaf serves its ancestors too.
        own = tl.load(sight.trail + row * depth + branch - 1, branch > 0, 0)
        for block in range(shared, tl.where(deepest > 0, tl.cdiv(highest + deepest, BLOCK), 0)):
            whole, state = close_span(whole, state, block)
            position = block * BLOCK + tl.arange(0, BLOCK)
            waiting = tl.where(high + branch > block * BLOCK, branch * TILE + (row - tl.min(row)), -1)
            best = tl.max(waiting)
            while best >= 0:
                trail, length = sight.trail + (tl.min(row) + best % TILE) * depth, best // TILE
                needed = (position >= lowest) & (position < highest + length)
                slot = tl.load(tl.where(position < highest, slots + position, trail + (position - highest)), needed, 0)
                scores = score(queries, load_cached(keys, slot, needed, queries, SIZE))
                served = (waiting >= 0) & (tl.load(trail + branch - 1, (branch > 0) & (branch <= length), 0) == own)
                end = tl.where(served, high + branch, 0)
                seen = (position[None, :] >= low[:, None]) & (position[None, :] < end[:, None])
                scores = tl.where(seen, scores, -float("inf"))
                state = fold(state, scores, load_cached(values, slot, needed, queries, SIZE), SIZE)
                waiting = tl.where(served, -1, waiting)
                best = tl.max(waiting)
    store_heads(out, head, live, conclude(merge(whole, state)), SIZE)
