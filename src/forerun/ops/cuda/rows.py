"""From entries to rows, and from the rows' samples back to committed state. A program serves one entry."""

import triton
import triton.language as tl
from torch import Tensor

from forerun.ops.cuda.launch import begin, cdiv, kernel, power_of_two, wait
from forerun.ops.records import MAX_DEPTH, MAX_WIDTH, Batch, Draws, Entries, Outcome, Picks, Places, Shape, Tables, Tree

_BLOCK = tl.constexpr(128)
_DEPTH = tl.constexpr(MAX_DEPTH)
_WIDTH = tl.constexpr(MAX_WIDTH)
# Elements of each slot that one program of `move` copies.
_MOVED_AT_ONCE = 512


def lay_out(
    tables: Tables, entries: Entries, starts: Tensor, shape: Shape, grown: tuple[Tree, Places, Picks] | None
) -> Batch:
    count, rows, samples = entries.request.shape[0], shape.rows, shape.samples
    new = entries.request.new_empty
    batch = Batch(
        offset=new(count + 1),
        start=new(count),
        request=new(rows),
        token=new(rows),
        position=new(rows),
        slot=new(rows),
        prefix=new(rows),
        branch=new(rows),
        trail=new(rows, shape.depth),
        node=new(rows),
        place=new(rows),
        parent=new(rows),
        sample_offset=new(count + 1),
        sampled=new(samples),
        draws=Draws(new(samples), new(samples)),
    )
    tree, places, picks = grown or (None, None, None)
    _lay_out(
        (count + 1, cdiv(max(shape.width, shape.span, 1), _BLOCK.value)),
        tables.tokens,
        tables.slots,
        entries,
        starts,
        tree,
        places,
        picks,
        batch,
        tables.tokens.stride(0),
        tables.slots.stride(0),
        0 if tree is None else tree.token.shape[1],
        0 if picks is None else picks.node.stride(0),
        shape.trees,
        shape.depth,
        rows,
        samples,
    )
    return batch


@triton.jit
def _count_rows(entries: Entries, picks: Picks, entry: tl.tensor, trees: tl.tensor, live: tl.tensor) -> tl.tensor:
    count = tl.load(entries.count + entry, live, 0)
    if picks is not None:
        count = tl.where(entry < trees, tl.load(picks.count + entry, live & (entry < trees), 0), count)
    return count


@kernel()
def _lay_out(
    tokens: tl.tensor,
    slot_table: tl.tensor,
    entries: Entries,
    starts: tl.tensor,
    tree: Tree,
    places: Places,
    picks: Picks,
    batch: Batch,
    tokens_stride: tl.tensor,
    slots_stride: tl.tensor,
    capacity: tl.tensor,
    picks_stride: tl.tensor,
    trees: tl.tensor,
    depth: tl.tensor,
    rows: tl.tensor,
    samples: tl.tensor,
) -> None:
    """The programs after the last entry's write the padding."""
    wait()  # and no early release, since attention reads the batch before it waits
    entry = tl.program_id(0)
    real = entry < tl.num_programs(0) - 1
    request = tl.load(entries.request + entry, real, 0)
    count = _count_rows(entries, picks, entry, trees, real)
    root = tl.load(starts + request, real, 0)
    first_row, first_sample = 0, 0
    for skipped in range(0, entry, _BLOCK):
        earlier = skipped + tl.arange(0, _BLOCK)
        counts = _count_rows(entries, picks, earlier, trees, earlier < entry)
        first_row += tl.sum(counts)
        first_sample += tl.sum(tl.where(earlier < trees, counts, tl.minimum(counts, 1)))
    if tl.program_id(1) == 0:
        tl.store(batch.offset + entry, first_row)
        tl.store(batch.sample_offset + entry, first_sample)
        tl.store(batch.start + entry, root, real)

    slots = slot_table + request.to(tl.int64) * slots_stride
    steps = tl.where(real, count, tl.maximum(rows - first_row, samples - first_sample))
    for skipped in range(tl.program_id(1) * _BLOCK, steps, tl.num_programs(1) * _BLOCK):
        step = skipped + tl.arange(0, _BLOCK)
        row = first_row + step
        live, written = step < count, (step < steps) & (row < rows)

        # A chunk's rows, and a lone root, follow the token table.
        position = tl.where(live, root + step, 0)
        place = position
        token = tl.load(tokens + request.to(tl.int64) * tokens_stride + position, live, 0)
        prefix = tl.where(live, position + 1, 0)
        node, branch, parent = tl.zeros_like(step), tl.zeros_like(step), tl.zeros_like(step) - 1
        if picks is not None:
            in_tree, own = live & (entry < trees), entry * capacity
            node = tl.load(picks.node + entry * picks_stride + step, in_tree, 0)
            branch = tl.load(tree.depth + own + node, in_tree, 0)
            above = tl.load(tree.parent + own + node, in_tree, 0)
            token = tl.where(in_tree, tl.load(tree.token + own + node, in_tree, 0), token)
            place = tl.where(in_tree, root + tl.load(places.place + own + node, in_tree, 0), place)
            position = tl.where(in_tree, root + branch, position)
            prefix = tl.where(in_tree, root + 1, prefix)
            parent = tl.load(places.place + own + above, branch > 0, -1)

        ancestor = node
        for level in range(depth - 1, -1, -1):
            slot = tl.zeros_like(step)
            if picks is not None:
                reaches = branch > level
                slot = tl.load(slots + root + tl.load(places.place + own + ancestor, reaches, 0), reaches, 0)
                ancestor = tl.where(reaches, tl.load(tree.parent + own + ancestor, reaches, 0), ancestor)
            tl.store(batch.trail + row * depth + level, slot, written)
        tl.store(batch.request + row, request, written)
        tl.store(batch.token + row, token, written)
        tl.store(batch.position + row, position, written)
        tl.store(batch.slot + row, tl.load(slots + place, live, 0), written)
        tl.store(batch.prefix + row, prefix, written)
        tl.store(batch.branch + row, branch, written)
        tl.store(batch.node + row, node, written)
        tl.store(batch.place + row, tl.where(live, place - root, 0), written)
        tl.store(batch.parent + row, parent, written)

        is_chunk = real & (entry >= trees)
        sample = first_sample + tl.where(is_chunk, 0, step)
        is_sample = tl.where(is_chunk, step == count - 1, step < steps) & (sample < samples)
        tl.store(batch.sampled + sample, tl.where(live, row, 0), is_sample)
        tl.store(batch.draws.request + sample, request, is_sample)
        tl.store(batch.draws.position + sample, tl.where(live, position + 1, 0), is_sample)


def accept(tables: Tables, entries: Entries, emit: Tensor, batch: Batch, shape: Shape, samples: Tensor) -> Outcome:
    count, new = entries.request.shape[0], entries.request.new_empty
    outcome = Outcome(new(count), new(count), new(count, shape.depth + 1), new(count, shape.depth + 1))
    strides = tables.tokens.stride(0), tables.counts.stride(0)
    _accept(
        (count,), tables, entries.request, emit, batch, samples, outcome, *strides, shape.trees, shape.depth, warps=1
    )
    return outcome


@kernel()
def _accept(
    tables: Tables,
    requests: tl.tensor,
    emit: tl.tensor,
    batch: Batch,
    samples: tl.tensor,
    outcome: Outcome,
    positions: tl.tensor,
    vocabulary: tl.tensor,
    trees: tl.tensor,
    depth: tl.tensor,
) -> None:
    begin()
    entry = tl.program_id(0)
    request, start = tl.load(requests + entry).to(tl.int64), tl.load(batch.start + entry)
    first_row = tl.load(batch.offset + entry)
    count = tl.load(batch.offset + entry + 1) - first_row
    own_samples = samples + tl.load(batch.sample_offset + entry)
    is_tree = entry < trees
    emits = tl.where(is_tree, start + 1 < tl.load(tables.limit + request), tl.load(emit + entry) > 0)
    adjusted = tl.load(tables.adjusted + request) > 0

    place = tl.arange(0, _WIDTH)
    parent = tl.load(batch.parent + first_row + place, is_tree & (place < count), -1)
    token = tl.load(batch.token + first_row + place, is_tree & (place < count), 0)
    right = token == tl.load(own_samples + parent, parent >= 0, -1)

    column = tl.arange(0, 2 * _DEPTH)
    path, produced = tl.zeros_like(column), 0
    at = tl.where((count > 0) & emits, 0, _WIDTH)
    while (at < _WIDTH) & (produced <= depth):
        path = tl.where(column == produced, at, path)
        produced += 1
        at = tl.min(tl.where(right & (parent == at), place, _WIDTH))

    new = column < produced
    chosen = tl.load(own_samples + path, new, 0)
    advance = tl.where(is_tree, produced, count)
    tl.store(tables.tokens + request * positions + start + advance - produced + 1 + column, chosen, new)
    tl.atomic_add(tables.counts + request * vocabulary + chosen, 1, new & adjusted, sem="relaxed")
    tl.store(tables.length + request, start + advance)
    tl.store(outcome.advance + entry, advance)
    tl.store(outcome.produced + entry, produced)
    tl.store(outcome.token + entry * (depth + 1) + column, chosen, column <= depth)
    tl.store(outcome.path + entry * (depth + 1) + column, path, column <= depth)


def move(kv: Tensor, slots: Tensor, entries: Entries, batch: Batch, shape: Shape, outcome: Outcome) -> None:
    if shape.trees == 0 or kv.numel() == 0:
        return
    heads = kv.view(-1, *kv.shape[3:])
    size = kv.shape[4]
    padded = power_of_two(size)
    at_once = max(_MOVED_AT_ONCE // padded, 1)
    _move(
        (shape.trees, cdiv(heads.shape[0], at_once)),
        heads,
        slots,
        entries.request,
        batch.start,
        outcome,
        heads.shape[0],
        heads.stride(0) // size,
        slots.stride(0),
        outcome.path.stride(0),
        SIZE=size,
        PADDED=padded,
        AT_ONCE=at_once,
    )


@kernel("kv")
def _move(
    kv: tl.tensor,
    slot_table: tl.tensor,
    requests: tl.tensor,
    starts: tl.tensor,
    outcome: Outcome,
    heads: tl.tensor,
    to_next_head: tl.tensor,
    positions: tl.tensor,
    path_stride: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    begin()
    entry = tl.program_id(0)
    advance = tl.load(outcome.advance + entry)
    slots = slot_table + tl.load(requests + entry).to(tl.int64) * positions + tl.load(starts + entry)
    head = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[None, :, None]
    column = tl.arange(0, PADDED)[None, None, :]
    cells = kv + head.to(tl.int64) * to_next_head * SIZE + column
    # The root is in place already. A node only moves down, so no later one's source is overwritten.
    for done in range(1, advance, 8):
        level = done + tl.arange(0, 8)[:, None, None]
        place = tl.load(outcome.path + entry * path_stride + level, level < advance, 0)
        moves = (level < advance) & (place != level)
        source, target = tl.load(slots + place, moves, 0), tl.load(slots + level, moves, 0)
        inside = moves & (head < heads) & (column < SIZE)
        moved = tl.load(cells + source.to(tl.int64) * SIZE, inside)
        tl.debug_barrier()
        tl.store(cells + target.to(tl.int64) * SIZE, moved, inside)
