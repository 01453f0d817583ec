"""Gated delta layers with random weights, and ways to run tokens through them."""

from types import SimpleNamespace

import torch
from transformers import Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from forerun.cache.recurrent import RecurrentCache, RecurrentShape
from forerun.models.architecture import Delta
from forerun.models.delta import GatedDelta
from forerun.models.weights import Loader
from forerun.ops.backends import load_backend
from forerun.ops.records import PADDING, Entries, Outcome, Shape
from forerun.ops.recurrence import Heads
from forerun.ops.torch import layers, rows, trees
from forerun.runtime.layout import Layout
from forerun.runtime.ranks import Ranks
from forerun.runtime.tables import make_places
from tests.ops.scenes import CPU, copy_to, error, ints, lineage, tables_of, tree_of

HIDDEN, TOKENS, POSITIONS, PLACES, DEPTH = 24, 64, 160, 16, 6
# Triton's interpreter is slow, so it gets few tiles. No size fills its last vector or tile.
SMALL, LARGER = Heads(1, 2, 12, 6, 4), Heads(2, 4, 40, 52, 3)


def original(heads, seed=0):
    names = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    sizes = {f"linear_{name}": size for name, size in zip(names, heads, strict=True)}
    module = Qwen3_5GatedDeltaNet(Qwen3_5TextConfig(hidden_size=HIDDEN, **sizes), 0).requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in module.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        # Slow decay, so that a wrong state shows for long.
        parameter.copy_(
            noise * HIDDEN**-0.5 if "proj" in name else noise * 0.5 + {"A_log": -2, "norm.weight": 1}.get(name, 0)
        )
    return module


class Stored:
    def __init__(self, module):
        self.tensors = module.state_dict()

    def take(self, name, *shape, rows=None):
        assert self.tensors[name].shape == shape
        return self.tensors[name]


class Bench:
    """Layers side by side on the same tokens, with their cache. Table rows count from 1."""

    def __init__(self, ops, heads, count=1, requests=3, ranks=None, format="full", places=PLACES):
        self.ops, self.originals = ops, [original(heads, seed) for seed in range(count)]
        sizes = SimpleNamespace(delta=Delta((), *heads), hidden=HIDDEN, eps=1e-6, ranks=ranks or Ranks())
        self.layers = [GatedDelta.load(Loader(ops, Stored(module), format), sizes) for module in self.originals]
        self.cache = RecurrentCache(ops, RecurrentShape(count, *self.layers[0].heads), requests + 1, 4, places)
        self.embedding = torch.randn(TOKENS, HIDDEN, generator=torch.Generator().manual_seed(9)).to(ops.dtype)
        self.tables = tables_of([[]] * requests, [0] * requests, POSITIONS)

    def text(self, row):
        return self.tables.tokens[row, : self.tables.length[row]].tolist()

    def lay_out(self, roots, chunks, grown=None):
        """Trees and chunks each end in a padding entry, and the rows in one of padding."""
        for row, tokens in (roots | chunks).items():
            self.tables.tokens[row, self.tables.length[row] :][: len(tokens)] = ints(tokens)
        tree_rows, chunk_rows = ([*given, PADDING] if given else [] for given in (roots, chunks))
        counts = [len((roots | chunks).get(row, ())) for row in tree_rows + chunk_rows]
        width, span = grown[2].node.shape[1] if grown else 1, max(map(len, chunks.values()), default=1)
        total = len(roots) * width + sum(map(len, chunks.values())) + 1
        shape = Shape(len(tree_rows), width, DEPTH, len(chunk_rows), span, total, total, POSITIONS)
        entries = Entries(ints(tree_rows + chunk_rows), ints(counts))
        batch = rows.lay_out(self.tables, entries, self.tables.length, shape, grown)
        return copy_to(entries, self.ops.device), Layout(copy_to(batch, self.ops.device), shape, None)

    def forward(self, layout, cache=None):
        """[T, layers, H]"""
        x = self.embedding.to(self.ops.device)[layout.batch.token]
        parts = [layer(x, (cache or self.cache).layer(index), layout) for index, layer in enumerate(self.layers)]
        return torch.stack([part.sum(0) for part in parts], 1).cpu()

    def run(self, roots, chunks):
        """Advance in place, and return the outputs by table row."""
        _, layout = self.lay_out({row: [token] for row, token in roots.items()}, chunks)
        out, request = self.forward(layout), layout.batch.request.cpu()
        assert not out[request == PADDING].any()
        for row in roots | chunks:
            self.tables.length[row] += (request == row).sum()
        return {row: out[request == row] for row in roots | chunks}

    def scan(self, tokens, row=3):
        self.cache.clear(row)
        self.tables.length[row] = 0
        return self.run({}, {row: tokens})[row]

    def state(self, row):
        memories = [self.cache.layer(index).memory for index in range(len(self.layers))]
        return torch.cat([kept[0, row].flatten().float() for it in memories for kept in (it.state, it.window)]).cpu()

    def verify(self, forests, chunks, accepted):
        """Run whole trees, and commit the paths to their `accepted` nodes.

        Returns the nodes' outputs by (table row, node), and the chunks' by table row.
        """
        tree = tree_of([*forests.values(), []])
        places = make_places(tree)
        grown = tree, places, trees.rank(tree, places, max(map(len, forests.values())), True, False)
        entries, layout = self.lay_out({row: [nodes[0][1]] for row, nodes in forests.items()}, chunks, grown)
        out = self.forward(layout)
        advance, path = entries.count.cpu().clone(), torch.zeros(len(entries.count), DEPTH + 1, dtype=torch.int32)
        for entry, (row, nodes) in enumerate(forests.items()):
            kept = lineage(nodes, accepted[row])
            advance[entry], path[entry, : len(kept)] = len(kept), places.place[entry, kept]
            self.tables.tokens[row, self.tables.length[row] :][: len(kept)] = ints([nodes[node][1] for node in kept])
        self.cache.commit(entries, layout, copy_to(Outcome(advance, advance, path, path), self.ops.device))
        self.tables.length[entries.request.cpu()] += advance
        return by_node(layout, out, forests) | {row: out[layout.batch.request.cpu() == row] for row in chunks}

    def draft(self, row, nodes, width, past_root):
        """Run one tree in passes of `width` nodes."""
        tree, found = tree_of([nodes, []]), {}
        places, view = make_places(tree), self.cache.drafting(past_root)
        if past_root:
            trees.rank(tree, places, 1, True, False)
        while (picks := trees.rank(tree, places, width, False, False)).count[0]:
            _, layout = self.lay_out({row: [nodes[0][1]]}, {}, (tree, places, picks))
            found |= by_node(layout, self.forward(layout, view), [row])
        return found


def by_node(layout, out, wanted):
    pairs = zip(layout.batch.request.tolist(), layout.batch.node.tolist(), strict=True)
    return {pair: result for pair, result in zip(pairs, out, strict=True) if pair[0] in wanted}


def some_tokens(rng, count):
    return [rng.randrange(TOKENS) for _ in range(count)]


def some_tree(rng, count, depth=DEPTH):
    """Bushy or deep, and with costs that interleave its branches."""
    nodes, reach = [(-1, rng.randrange(TOKENS), 0)], rng.choice([2, 4, count])
    while len(nodes) < count:
        parent = rng.randrange(max(len(nodes) - reach, 0), len(nodes))
        parent = parent if len(lineage(nodes, parent)) <= depth else 0
        nodes.append((parent, rng.randrange(TOKENS), rng.randint(1, 4)))
    return nodes


def spelled(nodes, node):
    return [nodes[it][1] for it in lineage(nodes, node)]


def agree(backend, got, expected):
    return error(got, expected) < 1e-5 if backend.kernels == "torch" else torch.equal(got, expected)


def bench_for(backend, dtype=torch.float32, **more):
    """The products have tests of their own, and take long to compile or interpret."""
    ops = backend.ops(dtype)
    if backend.device == CPU:
        ops.pack, ops.linear = load_backend("torch", "torch", CPU, dtype)[0].pack, by_row
    return Bench(ops, more.pop("heads", SMALL if backend.interpreted else LARGER), **more)


def by_row(x, matrix):
    """So that a row's bits do not depend on the others. Partial products come in two parts."""
    y = torch.cat([layers.linear(row[None].clone(), matrix) for row in x], -2)
    return torch.cat([y / 4, y * 0.75]) if y.dim() == 3 else y
