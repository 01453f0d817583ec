"""Device state for the tests of single operations, built from Python lists."""

import torch

from forerun.ops.records import Entries, Shape
from forerun.ops.torch import rows, trees
from forerun.runtime.tables import make_places, make_tables, make_tree

CPU = torch.device("cpu")
TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5}


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def copy_to(record, device):
    """A deep copy of tensors in nested tuples."""
    if isinstance(record, torch.Tensor):
        return record.to(device, copy=True)
    if not isinstance(record, tuple):
        return record
    fields = [copy_to(field, device) for field in record]
    return tuple(fields) if type(record) is tuple else type(record)(*fields)


def error(got, expected):
    return float((got.cpu().double() - expected.double()).norm() / expected.double().norm())


def tables_of(texts, lengths, positions, vocabulary=16):
    """Request i is in row i + 1, with its slots scattered."""
    tables = make_tables(len(texts) + 1, positions, vocabulary, CPU)
    order = torch.randperm(len(texts) * positions, generator=torch.Generator().manual_seed(1))
    tables.slots[1:] = order.view(len(texts), positions) + 1
    tables.limit[1:] = positions
    for row, (text, length) in enumerate(zip(texts, lengths, strict=True), 1):
        tables.tokens[row, : len(text)] = ints(text)
        tables.length[row] = length
    return tables


def tree_of(forests, capacity=32, voters=2):
    """Each forest lists (parent, token, own cost), root first."""
    tree = make_tree(len(forests), capacity, voters, CPU)
    for entry, nodes in enumerate(forests):
        tree.size[entry], tree.room[entry] = len(nodes), 8
        for node, (parent, token, cost) in enumerate(nodes):
            tree.parent[entry, node], tree.token[entry, node] = parent, token
            if node:
                tree.depth[entry, node] = tree.depth[entry, parent] + 1
                tree.cost[entry, node] = tree.cost[entry, parent] + cost
    return tree


def random_forest(rng, root, nodes, tokens, depth):
    forest, depths = [(-1, root, 0)], [0]
    for _ in range(nodes - 1):
        parent, token = rng.randrange(max(len(forest) - 3, 0), len(forest)), rng.randrange(tokens)
        if depths[parent] < depth and all((parent, token) != node[:2] for node in forest):
            forest.append((parent, token, rng.randint(1, 4)))
            depths.append(depths[parent] + 1)
    return forest


def lineage(forest, node):
    """The nodes from the root down to this one."""
    return [] if node < 0 else [*lineage(forest, forest[node][0]), node]


def batch_of(tables, forests, chunks, padding=0):
    """`forests` and `chunks` map table rows to their nodes and their row counts."""
    entries = Entries(ints([*forests, *chunks]), ints([1] * len(forests) + list(chunks.values())))
    nodes = sum(map(len, forests.values()))
    shape = Shape(
        trees=len(forests),
        width=max(map(len, forests.values()), default=1),
        depth=8,
        chunks=len(chunks),
        span=max(chunks.values(), default=1),
        rows=nodes + sum(chunks.values()) + padding,
        samples=nodes + len(chunks) + padding,
        context=tables.tokens.shape[1],
    )
    grown = None
    if forests:
        tree = tree_of(list(forests.values()))
        places = make_places(tree)
        grown = tree, places, trees.rank(tree, places, shape.width, True, False)
    return rows.lay_out(tables, entries, tables.length, shape, grown), shape
