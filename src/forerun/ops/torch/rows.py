"""From entries to rows, and from the rows' samples back to committed state."""

import torch
from torch import Tensor
from torch.nn import functional

from forerun.ops.records import PADDING, Batch, Draws, Entries, Outcome, Picks, Places, Shape, Tables, Tree


def lay_out(
    tables: Tables, entries: Entries, starts: Tensor, shape: Shape, grown: tuple[Tree, Places, Picks] | None
) -> Batch:
    count = entries.count if grown is None else torch.cat([grown[2].count, entries.count[shape.trees :]])
    start = starts[entries.request]
    offset, entry, step, live = _spread(count, shape.rows)
    request = entries.request[entry] * live
    root = start[entry]

    # A chunk's rows, and a lone root, follow the token table.
    position = place = (root + step) * live
    token = tables.tokens[request, position]
    prefix = position + 1
    branch = node = torch.zeros_like(position)
    parent = node - 1
    trail = position.new_zeros(shape.rows, shape.depth)

    if grown is not None:
        tree, places, picks = grown
        in_tree = live & (entry < shape.trees)
        owner = entry * in_tree
        node = picks.node[owner, step * in_tree] * in_tree
        branch = tree.depth[owner, node] * in_tree
        token = torch.where(in_tree, tree.token[owner, node], token)
        position = torch.where(in_tree, root + branch, position)
        place = torch.where(in_tree, root + places.place[owner, node], place)
        prefix = torch.where(in_tree, root + 1, prefix)
        parent = torch.where(branch > 0, places.place[owner, tree.parent[owner, node]], -1)
        ancestor = node
        for level in reversed(range(shape.depth)):
            reaches = branch > level
            trail[:, level] = tables.slots[request, (root + places.place[owner, ancestor]) * reaches] * reaches
            ancestor = torch.where(reaches, tree.parent[owner, ancestor], ancestor)

    samples = torch.cat([count[: shape.trees], count[shape.trees :].clamp(max=1)])
    sample_offset, sample_entry, sample_step, sample_live = _spread(samples, shape.samples)
    sampled = (offset[sample_entry + 1] - samples[sample_entry] + sample_step) * sample_live
    return Batch(
        offset=offset,
        start=start,
        request=request,
        token=token * live,
        position=position,
        slot=tables.slots[request, place] * live,
        prefix=prefix * live,
        branch=branch,
        trail=trail,
        node=node,
        place=(place - root) * live,
        parent=parent,
        sample_offset=sample_offset,
        sampled=sampled,
        draws=Draws(request[sampled] * sample_live, (position[sampled] + 1) * sample_live),
    )


def _spread(count: Tensor, total: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Offsets of runs with these counts; and for each of `total` items its run, its step in it, and if it exists."""
    offset = functional.pad(count.cumsum(0, dtype=torch.int32), (1, 0))
    item = torch.arange(total, dtype=torch.int32, device=count.device)
    run = torch.searchsorted(offset[1:], item, right=True, out_int32=True).clamp(max=len(count) - 1)
    return offset, run, item - offset[run], item < offset[-1]


def accept(tables: Tables, entries: Entries, emit: Tensor, batch: Batch, shape: Shape, samples: Tensor) -> Outcome:
    request, start = entries.request, batch.start
    count = batch.offset.diff()
    is_tree = torch.arange(len(request), device=request.device) < shape.trees
    place = torch.arange(max(shape.width, 1), device=request.device)
    row = (batch.offset[:-1, None] + place).clamp(max=shape.rows - 1)
    parent = torch.where(is_tree[:, None] & (place < count[:, None]), batch.parent[row], -1)

    walking = (count > 0) & torch.where(is_tree, start + 1 < tables.limit[request], emit > 0)
    at = torch.zeros_like(request)
    tokens, path, produced = [], [], torch.zeros_like(request)
    for _ in range(shape.depth + 1):
        sample = samples[(batch.sample_offset[:-1] + at) * walking] * walking
        tokens.append(sample)
        path.append(at * walking)
        produced = produced + walking
        found, child = ((parent == at[:, None]) & (batch.token[row] == sample[:, None])).max(1)
        walking, at = walking & found, child.int()
    token = torch.stack(tokens, 1)

    advance = torch.where(is_tree, produced, count)
    column = torch.arange(shape.depth + 1, device=request.device)
    new = column < produced[:, None]
    owner = torch.where(new, request[:, None], PADDING)
    tables.tokens[owner, ((start + advance - produced + 1)[:, None] + column) * new] = token
    counted = new & (tables.adjusted[owner] > 0)
    tables.counts.index_put_((owner * counted, token * counted), counted.int(), accumulate=True)
    tables.length[request] = start + advance
    return Outcome(advance, produced, token, torch.stack(path, 1))


def move(kv: Tensor, slots: Tensor, entries: Entries, batch: Batch, shape: Shape, outcome: Outcome) -> None:
    request, start = entries.request[: shape.trees, None], batch.start[: shape.trees, None]
    column = torch.arange(shape.depth + 1, device=kv.device)
    kept = column < outcome.advance[: shape.trees, None]
    source = slots[request, (start + outcome.path[: shape.trees]) * kept] * kept
    kv[:, :, :, slots[request, (start + column) * kept] * kept] = kv[:, :, :, source]
