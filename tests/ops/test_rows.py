"""Layout, the accept walk and the KV move, against loops over Python lists."""

import random

import pytest
import torch

from forerun.ops.records import Entries, Shape
from forerun.ops.torch import trees
from forerun.runtime.tables import make_places
from tests.ops.scenes import CPU, copy_to, ints, lineage, random_forest, tables_of, tree_of

DEPTH, WIDTH, POSITIONS = 5, 7, 40


def scene(seed, speculating):
    """Three trees, a padding tree, two chunks and a padding chunk."""
    rng = random.Random(seed)
    lengths = [rng.randrange(20) for _ in range(5)]
    tables = tables_of([[rng.randrange(3) for _ in range(30)] for _ in lengths], lengths, POSITIONS)
    request = rng.sample(range(1, 6), 5)
    request = [*request[:3], 0, *request[3:], 0]
    entries = Entries(ints(request), ints([1, 1, 1, 0, rng.randint(1, 9), rng.randint(1, 9), 0]))
    roots = [int(tables.tokens[row, tables.length[row]]) for row in request[:3]]
    forests = [*(random_forest(rng, root, 14 if speculating else 1, 3, DEPTH) for root in roots), []]
    tree = tree_of(forests)
    places = make_places(tree)
    picks = trees.rank(tree, places, WIDTH, True, False)
    picks.count[0] = min(picks.count[0], 3)  # as when the row budget is short
    shape = Shape(4, WIDTH if speculating else 1, DEPTH, 3, 9, 44, 26, POSITIONS)
    chosen = [picks.node[entry, : picks.count[entry]].tolist() for entry in range(4)]
    return rng, tables, entries, shape, (tree, places, picks) if speculating else None, forests, chosen


@pytest.mark.parametrize("speculating", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_lay_out(backend, seed, speculating):
    _, tables, entries, shape, grown, forests, chosen = scene(seed, speculating)
    batch = copy_to(
        backend.ops().lay_out(*copy_to((tables, entries, tables.length, shape, grown), backend.device)), CPU
    )

    rows, samples, offset, sample_offset = [], [], [0], [0]
    for entry, request in enumerate(entries.request.tolist()):
        start, slots = int(tables.length[request]), tables.slots[request].tolist()
        if entry < shape.trees:
            for place, node in enumerate(chosen[entry]):
                path = [chosen[entry].index(ancestor) for ancestor in lineage(forests[entry], node)]
                trail, depth = [slots[start + step] for step in path[1:]], len(path) - 1
                token, parent = forests[entry][node][1], path[-2] if depth else -1
                samples.append((len(rows), request, start + depth + 1))
                rows.append(
                    (request, token, start + depth, slots[start + place], start + 1, depth, trail, node, place, parent)
                )
        elif request:
            for at in range(start, start + int(entries.count[entry])):
                rows.append((request, int(tables.tokens[request, at]), at, slots[at], at + 1, 0, [], 0, at - start, -1))
            samples.append((len(rows) - 1, request, at + 1))
        offset.append(len(rows))
        sample_offset.append(len(samples))
    rows += [(0, 0, 0, 0, 0, 0, [], 0, 0, -1)] * (shape.rows - len(rows))
    rows = [(*row[:6], row[6] + [0] * (DEPTH - len(row[6])), *row[7:]) for row in rows]
    samples += [(0, 0, 0)] * (shape.samples - len(samples))

    assert (batch.offset.tolist(), batch.sample_offset.tolist()) == (offset, sample_offset)
    assert torch.equal(batch.start, tables.length[entries.request])
    assert list(zip(*(field.tolist() for field in batch[2:12]), strict=True)) == rows
    assert list(zip(*(field.tolist() for field in (batch.sampled, *batch.draws)), strict=True)) == samples
    assert {field.dtype for field in (*batch[:-1], *batch.draws)} == {torch.int32}


def test_a_later_level_follows_earlier_places(backend):
    ops = backend.ops()
    tables = tables_of([[7] * 9], [4], POSITIONS)
    tree = tree_of([[(-1, 7, 0), (0, 1, 5), (0, 2, 1), (2, 3, 1), (1, 4, 1)]])
    places = make_places(tree)
    trees.rank(tree, places, 1, True, True)
    trees.rank(tree, places, 2, False, True)
    grown = tree, places, trees.rank(tree, places, 2, False, True)
    arguments = tables, Entries(ints([1]), ints([1])), tables.length, Shape(1, 2, 2, 0, 1, 2, 2, POSITIONS), grown
    batch = ops.lay_out(*copy_to(arguments, ops.device))
    slots = tables.slots[1].tolist()
    assert (batch.token.tolist(), batch.position.tolist(), batch.parent.tolist()) == ([3, 4], [6, 6], [1, 2])
    assert batch.trail.tolist() == [[slots[5], slots[7]], [slots[6], slots[8]]]
    assert batch.slot.tolist() == slots[7:9]


@pytest.mark.parametrize("speculating", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_accept_and_move(backend, seed, speculating):
    ops = backend.ops()
    rng, tables, entries, shape, grown, forests, chosen = scene(seed, speculating)
    tables.adjusted[1:] = ints([rng.randrange(2) for _ in range(5)])
    if seed % 3 == 0:
        tables.limit[entries.request[1]] = tables.length[entries.request[1]] + 1
    emit = ints([0, 0, 0, 0, 1, 0, 0])
    samples = ints([rng.randrange(3) for _ in range(shape.samples)])
    kv = torch.randn(2, 2, 3, 5 * POSITIONS + 1, 8)

    after, entries_there, grown, moved = copy_to((tables, entries, grown, kv), ops.device)
    batch = ops.lay_out(after, entries_there, after.length, shape, grown)
    outcome = ops.accept(after, entries_there, emit.to(ops.device), batch, shape, samples.to(ops.device))
    ops.move(moved, after.slots, entries_there, batch, shape, outcome)

    for entry, request in enumerate(entries.request.tolist()):
        start, own = int(tables.length[request]), samples[int(batch.sample_offset[entry]) :].tolist()
        if entry < shape.trees:
            path = [0] if start + 1 < tables.limit[request] else []
            for place, node in enumerate(chosen[entry]):
                if path and forests[entry][node][:2] == (chosen[entry][path[-1]], own[path[-1]]):
                    path.append(place)
            advance = len(path)
            for step, place in enumerate(path):
                kv[:, :, :, tables.slots[request, start + step]] = kv[:, :, :, tables.slots[request, start + place]]
        else:
            path, advance = [0] * int(emit[entry]), int(entries.count[entry])
        tokens, spare = [own[place] for place in path], [0] * (DEPTH + 1 - len(path))
        assert [field[entry].tolist() for field in outcome] == [advance, len(path), tokens + spare, path + spare]
        tables.length[request] += advance
        for position, token in enumerate(tokens, start + advance + 1 - len(tokens)):
            tables.tokens[request, position] = token
            tables.counts[request, token] += tables.adjusted[request]
    for got, expected in zip(after, tables, strict=True):
        assert torch.equal(got.cpu(), expected)
    assert torch.equal(moved.cpu()[:, :, :, 1:], kv[:, :, :, 1:])
