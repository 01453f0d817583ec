"""From entries to rows, and from the rows' samples back to committed state."""

from forerun.ops.cpu.compiler import Array, compiled
from forerun.ops.cpu.vector import LANES, load, store
from forerun.ops.records import Batch, Entries, Outcome, Picks, Places, Tables, Tree


@compiled
def lay_out(
    _: int,
    tables: Tables,
    entries: Entries,
    starts: Array,
    trees: int,
    tree: Tree,
    places: Places,
    picks: Picks,
    batch: Batch,
) -> None:
    """One task. `picks` has no entries if nothing was grown."""
    for row in range(len(batch.request)):
        batch.request[row] = batch.token[row] = batch.position[row] = batch.slot[row] = 0
        batch.prefix[row] = batch.branch[row] = batch.node[row] = batch.place[row] = 0
        batch.parent[row] = -1
        for level in range(batch.trail.shape[1]):
            batch.trail[row, level] = 0
    for sample in range(len(batch.sampled)):
        batch.sampled[sample] = batch.draws.request[sample] = batch.draws.position[sample] = 0

    batch.offset[0] = batch.sample_offset[0] = 0
    for entry in range(len(entries.request)):
        request, first = entries.request[entry], int(batch.offset[entry])
        root = batch.start[entry] = starts[request]
        grown = entry < len(picks.count)
        count = int(picks.count[entry] if grown else entries.count[entry])
        for row in range(first, min(first + count, len(batch.request))):
            batch.request[row] = request
            if grown:
                node = batch.node[row] = picks.node[entry, row - first]
                depth = batch.branch[row] = tree.depth[entry, node]
                batch.token[row] = tree.token[entry, node]
                batch.position[row], batch.prefix[row] = root + depth, root + 1
                place = batch.place[row] = places.place[entry, node]
                batch.slot[row] = tables.slots[request, root + place]
                if depth > 0:
                    batch.parent[row] = places.place[entry, tree.parent[entry, node]]
                for level in range(min(int(depth), batch.trail.shape[1]) - 1, -1, -1):
                    batch.trail[row, level] = tables.slots[request, root + places.place[entry, node]]
                    node = tree.parent[entry, node]
            else:
                position = batch.position[row] = root + row - first
                batch.token[row], batch.slot[row] = tables.tokens[request, position], tables.slots[request, position]
                batch.prefix[row], batch.place[row] = position + 1, row - first
        batch.offset[entry + 1] = first + count

        end = int(batch.sample_offset[entry]) + (count if entry < trees else min(count, 1))
        batch.sample_offset[entry + 1] = end
        for sample in range(batch.sample_offset[entry], min(end, len(batch.sampled))):
            row = batch.sampled[sample] = first + count - (end - sample)
            batch.draws.request[sample], batch.draws.position[sample] = request, batch.position[row] + 1


@compiled
def accept(
    _: int, tables: Tables, requests: Array, emit: Array, batch: Batch, trees: int, samples: Array, outcome: Outcome
) -> None:
    """One task."""
    for entry in range(len(requests)):
        request, start, first = requests[entry], batch.start[entry], batch.offset[entry]
        count = batch.offset[entry + 1] - first
        is_tree = entry < trees
        walking = count > 0 and (start + 1 < tables.limit[request] if is_tree else emit[entry] > 0)
        place = produced = 0
        for column in range(outcome.token.shape[1]):
            outcome.token[entry, column] = outcome.path[entry, column] = 0
            if not walking:
                continue
            sample = outcome.token[entry, column] = samples[batch.sample_offset[entry] + place]
            outcome.path[entry, column] = place
            produced += 1
            walking = False
            for child in range(count if is_tree else 0):
                if batch.parent[first + child] == place and batch.token[first + child] == sample:
                    walking, place = True, child
                    break

        advance = produced if is_tree else count
        for column in range(produced):
            token = outcome.token[entry, column]
            tables.tokens[request, start + advance - produced + 1 + column] = token
            if tables.adjusted[request] > 0:
                tables.counts[request, token] += 1
        tables.length[request] = start + advance
        outcome.advance[entry], outcome.produced[entry] = advance, produced


@compiled
def move(layer: int, kv: Array, slots: Array, requests: Array, starts: Array, trees: int, outcome: Outcome) -> None:
    """`kv` is viewed as bytes. Places grow along a path, so no copy overwrites the source of a later one."""
    size = kv.shape[4]
    for entry in range(trees):
        request, start = requests[entry], starts[entry]
        for column in range(outcome.advance[entry]):
            source, target = slots[request, start + outcome.path[entry, column]], slots[request, start + column]
            for kind in range(2 if source != target else 0):
                for head in range(kv.shape[2]):
                    for byte in range(0, size, LANES):
                        values = load(kv, (layer, kind, head, source, byte), size - byte)
                        store(kv, (layer, kind, head, target, byte), values, size - byte)
