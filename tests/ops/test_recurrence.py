"""The gated delta layer: against transformers, and the same bits however its tokens are run."""

import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from forerun.cache.recurrent import RecurrentCache, RecurrentShape
from forerun.errors import LaunchError
from forerun.ops.backends import load_backend
from forerun.ops.records import MAX_DEPTH, MAX_WIDTH, Outcome
from forerun.ops.recurrence import ENTER, RESTART, TURN, Heads
from forerun.ops.torch import trees
from forerun.runtime.tables import make_places
from tests.ops.delta_bench import (
    DEPTH,
    LARGER,
    PLACES,
    SMALL,
    TOKENS,
    Bench,
    agree,
    bench_for,
    by_node,
    some_tokens,
    some_tree,
    spelled,
)
from tests.ops.scenes import CPU, TOLERANCE, error, lineage, tree_of


def test_matches_transformers(backend, dtype):
    if (backend.kernels, dtype) == ("numba", torch.float16) or (backend.interpreted and dtype == torch.float32):
        pytest.skip("slow, and only a conversion away from another case")
    bench, rng = bench_for(backend, dtype), random.Random(0)
    prompt, root, nodes = some_tokens(rng, 6), 5, some_tree(rng, 5)
    got = [*bench.run({}, {1: prompt})[1], *bench.run({1: root}, {})[1]]
    found = bench.verify({1: nodes}, {}, {1: 4})
    got += [found[1, node] for node in lineage(nodes, 4)]
    got += bench.run({1: root}, {})[1]
    expected = bench.originals[0](bench.embedding[bench.text(1)][None].float())[0]
    assert error(torch.cat(got), expected) < 2 * TOLERANCE[dtype]


def test_matches_transformers_across_tiles(fused):
    bench, tokens = bench_for(fused, heads=Heads(2, 2, 40, 36 if fused.kernels == "numba" else 12, 2)), [3, 1, 4]
    expected = bench.originals[0](bench.embedding[tokens][None])[0]
    assert error(bench.scan(tokens)[:, 0], expected) < 1e-5


def test_any_way_of_running_tokens_equals_one_scan(backend):
    """Rows 1 and 2 take turns at chunks, lone roots and trees, side by side. Row 3 scans their texts afresh."""
    for seed in range(1 if backend.interpreted else 6):
        bench, rng = bench_for(backend, count=1 if backend.interpreted else 2), random.Random(seed)
        marks = {row: rng.randint(1, 2 if backend.interpreted else 9) for row in (1, 2)}
        for row, position in marks.items():
            bench.cache.mark(row, position, row)
        seen = {1: [], 2: []}
        for turn in range(backend.interpreted, 4 - backend.interpreted):
            row, other = (1, 2) if turn % 2 else (2, 1)
            chunk = {other: some_tokens(rng, rng.randint(1, 4))}
            if turn < 2:
                for it, out in bench.run({row: rng.randrange(TOKENS)}, chunk).items():
                    seen[it] += out
                continue
            nodes = some_tree(rng, 6)
            accepted = rng.randrange(len(nodes))
            found = bench.verify({row: nodes}, chunk, {row: accepted})
            seen[row] += [found[row, node] for node in lineage(nodes, accepted)]
            seen[other] += found[other]
        for row, outputs in seen.items():
            text = bench.text(row)
            whole = bench.scan(text)
            assert all(agree(backend, got, it) for got, it in zip(outputs, whole, strict=True))
            assert agree(backend, bench.state(row), bench.state(3))
            if marks[row] <= len(text):
                bench.scan(text[: marks[row]])
                bench.cache.restore(row, row)
                assert agree(backend, bench.state(row), bench.state(3))


def test_every_node_sees_its_own_ancestors(backend):
    """Verified whole, drafted in passes, and drafted below a root that has run. None of them changes the state."""
    for seed in range(1 if backend.interpreted else 8):
        bench, rng = bench_for(backend), random.Random(seed)
        prompt, nodes = some_tokens(rng, 1 + seed % 4), some_tree(rng, 6 if backend.interpreted else PLACES)
        bench.run({}, {1: prompt, 2: [*prompt, nodes[0][1]]})
        before = bench.state(1), bench.state(2)
        drafted = bench.draft(1, nodes, 3 - seed % 3, False) | bench.draft(2, nodes, 3 + seed % 3, True)
        verified = bench.verify({1: nodes}, {}, {1: -1})
        assert torch.equal(bench.state(1), before[0]) and torch.equal(bench.state(2), before[1])
        for leaf in set(range(len(nodes))) - {parent for parent, _, _ in nodes}:
            whole = bench.scan(prompt + spelled(nodes, leaf))[len(prompt) :]
            for node, expected in zip(lineage(nodes, leaf), whole, strict=True):
                assert agree(backend, verified[1, node], expected) and agree(backend, drafted[1, node], expected)
                assert node == 0 or agree(backend, drafted[2, node], expected)


def test_a_mark_is_met_in_a_chunk_at_a_root_and_along_a_path(backend):
    bench, chain = bench_for(backend, count=2), [(-1, 4, 0), (0, 9, 1), (0, 5, 2), (2, 6, 1)]
    bench.cache.mark(1, 2, 0)
    bench.run({}, {1: [0, 1, 2]})
    bench.cache.mark(1, 4, 1)
    bench.run({1: 3}, {})
    bench.cache.mark(1, 6, 2)
    bench.verify({1: chain}, {}, {1: 3})
    assert bench.text(1) == list(range(7))
    for snapshot in range(3):
        bench.cache.mark(2, 1, 3)
        bench.cache.restore(2, snapshot)
        bench.run({}, {3: [2 * snapshot, 2 * snapshot + 1]})
        assert agree(backend, bench.state(2), bench.state(3))

    # Restoring and clearing drop the mark, so its snapshot stays empty.
    bench.cache.mark(1, 8, 3)
    bench.cache.clear(1)
    bench.run({1: 0, 2: 0}, {})
    bench.cache.restore(1, 3)
    assert not bench.state(1).any()


def test_a_walk_takes_few_steps(fused):
    """One for each node, and a path again only for a further branch that is more than a leaf."""
    bench = bench_for(fused)
    comb = [(-1, 0, 0)] + [(max(node - 2 + node % 2, 0) // 2 * 2, node, 1) for node in range(1, 11)]
    chains = [(-1, 0, 0)] + [(max(node - 3, 0), node, 1) for node in range(1, 13)]
    tree, walk = tree_of([comb, chains, []]), bench.cache.layer(0).memory.walk
    places = make_places(tree)
    _, layout = bench.lay_out({1: [0], 2: [0]}, {}, (tree, places, trees.rank(tree, places, PLACES, True, False)))
    bench.ops.recurrence.plot(walk, layout.batch, layout.shape, False)
    assert walk.turns[1:3].tolist() == [len(comb), len(chains) + 2]


def test_a_route_reaches_each_node_from_its_parent(fused):
    """Up to the widest and deepest trees, whole and in two passes."""
    bench, rng = bench_for(fused, places=MAX_WIDTH), random.Random(0)
    walk = bench.cache.layer(0).memory.walk
    for seed in range(6 if fused.interpreted else 40):
        nodes, past_root = some_tree(rng, MAX_WIDTH >> seed % 4, MAX_DEPTH), seed % 3 == 1
        tree = tree_of([nodes, []], MAX_WIDTH)
        places = make_places(tree)
        trees.rank(tree, places, past_root, True, False)
        for width in rng.randint(1, len(nodes) - 2), MAX_WIDTH:
            picks = trees.rank(tree, places, width, False, False)
            _, layout = bench.lay_out({1: [0]}, {}, (tree, places, picks))
            bench.ops.recurrence.plot(walk, layout.batch, layout.shape, past_root)
            node_at = {place: node for node, place in enumerate(places.place[0].tolist())}
            start, here, reached = 0 if past_root else -1, None, set()
            for turn in walk.route[1, : walk.turns[1]].tolist():
                node, here = node_at[turn // TURN], start if turn & RESTART else here
                assert nodes[node][0] == here
                reached.add(node)
                here = node if turn & ENTER else here
            assert reached >= set(picks.node[0, : picks.count[0]].tolist())


def test_quantising_leaves_the_rates_alone(backend):
    bench, tokens = bench_for(backend, format="int8"), [3, 1, 4]
    (layer,), (module,) = bench.layers, bench.originals
    assert (layer.projection.format, layer.rates.format) == ("int8", "full")
    # Give transformers the rounded matrices. It keeps its own for the rates.
    for matrix, stored in (
        (layer.projection, (module.in_proj_qkv, module.in_proj_z)),
        (layer.output, (module.out_proj,)),
    ):
        rounded = bench.ops.linear(torch.eye(matrix.inputs, device=backend.device), matrix).cpu()
        rounded = rounded.view(-1, matrix.inputs, matrix.outputs).sum(0).T
        for linear, weight in zip(stored, rounded.split([it.out_features for it in stored]), strict=True):
            linear.weight.copy_(weight)
    assert error(bench.scan(tokens)[:, 0], module(bench.embedding[tokens][None])[0]) < 1e-4


def test_a_graph_replays_with_other_rows(backend):
    if backend.interpreted:
        pytest.skip("the interpreter records nothing")
    ops, rng = backend.ops(), random.Random(0)
    graphed, eager = Bench(ops, LARGER), Bench(ops, LARGER)
    # The graph has more rows than the eager pass, and PyTorch's products on a GPU then sum in another order.
    same = torch.equal if backend.device == CPU else partial(agree, backend)
    replay = None
    for row, other in (1, 2), (2, 3), (3, 1):
        nodes, chunk = some_tree(rng, 9), {other: some_tokens(rng, 3)}
        expected = eager.verify({row: nodes}, chunk, {row: 0})
        tree = tree_of([nodes, []])
        places = make_places(tree)
        grown = tree, places, trees.rank(tree, places, PLACES, True, False)
        entries, layout = graphed.lay_out({row: [nodes[0][1]]}, chunk, grown)
        x = graphed.embedding.to(ops.device)[layout.batch.token]
        if replay is None:
            fixed, out = (entries, layout, x), torch.zeros_like(x)
            path = entries.count.new_zeros(len(entries.count), DEPTH + 1)

            def work(fixed=fixed, out=out, path=path):
                entries, layout, x = fixed
                out.copy_(graphed.layers[0](x, graphed.cache.layer(0), layout).sum(0))
                graphed.cache.commit(entries, layout, Outcome(entries.count, entries.count, path, path))

            replay = ops.capture(work)
        else:
            for old, new in zip(
                (*fixed[0], *fixed[1].batch[:-1], fixed[2]), (*entries, *layout.batch[:-1], x), strict=True
            ):
                old.copy_(new)
            replay()
        graphed.tables.length.copy_(eager.tables.length)
        assert all(same(got, expected[key][0]) for key, got in by_node(layout, out.cpu(), [row]).items())
        assert all(same(graphed.state(it), eager.state(it)) for it in (row, other))


def test_the_parts_of_ranks_add_up():
    ops, tokens, parts = load_backend("torch", "torch", CPU, torch.float32)[0], [3, 1, 4, 1, 5], []
    for rank in range(2):
        ranks = SimpleNamespace(
            size=2, share=lambda total, rank=rank: slice(total * rank // 2, total * (rank + 1) // 2)
        )
        bench = Bench(ops, LARGER, ranks=ranks)
        parts.append(bench.scan(tokens)[:, 0])
    assert error(sum(parts), bench.originals[0](bench.embedding[tokens][None])[0]) < 1e-5


def test_the_cache_takes_the_bytes_that_it_says():
    ops, shape = load_backend("torch", "torch", CPU, torch.bfloat16)[0], RecurrentShape(3, *LARGER)
    *fields, walk = RecurrentCache(ops, shape, 5, 2, PLACES).layer(0).memory
    taken = sum(field.untyped_storage().nbytes() for field in (*fields, *walk))
    assert taken == 2 * shape.state_bytes(ops.dtype) + 5 * shape.row_bytes(ops.dtype, PLACES)


def test_misuse_is_refused():
    ops = load_backend("torch", "torch", CPU, torch.float32)[0]
    bench = Bench(ops, SMALL)
    _, layout = bench.lay_out({1: [0]}, {2: [0]})
    with pytest.raises(ValueError, match="drafting must leave alone"):
        bench.forward(layout, bench.cache.drafting())
    with pytest.raises(ValueError, match="does not fit 16 places"):
        bench.forward(layout._replace(shape=layout.shape._replace(width=PLACES + 1)))
    with pytest.raises(IndexError, match="no snapshot 4"):
        bench.cache.mark(1, 1, 4)
    with pytest.raises(LaunchError, match="linear_key_head_dim at most 256"):
        Bench(ops, SMALL._replace(key_size=272))
