import random

import pytest
import torch

from forerun.ops.records import Rotary
from tests.ops.scenes import TOLERANCE, batch_of, copy_to, error, lineage, random_forest, tables_of


@pytest.mark.parametrize(("heads", "normed"), [(6, False), (6, True), (0, True)])
def test_rope_store(backend, dtype, heads, normed):
    ops, size = backend.ops(dtype), 24
    torch.manual_seed(0)
    batch, _ = batch_of(tables_of([[0] * 20] * 2, [3, 11], 20), {}, {1: 4, 2: 1})
    wide = torch.randn(5, (heads + 4) * size + 16).to(dtype)
    angle = torch.randn(20, size // 2)
    norms = (torch.randn(size), torch.randn(size)) if normed else (None, None)
    rotary = Rotary(torch.cat([angle.cos(), angle.sin()], 1), *norms, 0.01)
    kv = torch.zeros(2, 2, 41, size, dtype=dtype, device=ops.device)
    query = ops.rope_store(wide.to(ops.device)[:, 16:], copy_to(rotary, ops.device), kv, copy_to(batch, ops.device))

    def rotated(x, norm):
        x = x if norm is None else torch.nn.functional.rms_norm(x, (size,), norm.double(), 0.01)
        turned = torch.complex(*x.chunk(2, -1)) * (1j * angle[batch.position, None].double()).exp()
        return torch.cat([turned.real, turned.imag], -1)

    q, k, v = wide[:, 16:].double().unflatten(1, (-1, size)).split([heads, 2, 2], 1)
    expected = torch.zeros(kv.shape, dtype=torch.float64)
    expected[:, :, batch.slot] = torch.stack([rotated(k, norms[1]), v]).transpose(1, 2)
    assert error(kv, expected) < TOLERANCE[dtype]
    assert query.shape == (5, heads, size)
    assert not heads or error(query, rotated(q, norms[0])) < TOLERANCE[dtype]


def attend(ops, query, kv, tables, batch, shape, first):
    return ops.attend(
        query.to(ops.device), kv.to(ops.device), *copy_to((tables.slots, batch, shape, first), ops.device)
    ).cpu()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "span", "window", "bidirectional"),
    [(6, 2, 16, 70, None, False), (2, 2, 64, 5, None, True), (7, 1, 24, 40, 9, False), (4, 1, 32, 3, 2, False)],
)
def test_attention_over_trees_and_chunks(backend, dtype, heads, kv_heads, size, span, window, bidirectional):
    ops, rng = backend.ops(dtype), random.Random(0)
    torch.manual_seed(0)
    tables = tables_of([[0]] * 5, [0, 61, 130, 0, 59], 160)
    forests = {1: random_forest(rng, 0, 6, 9, 8), 2: random_forest(rng, 0, 12, 9, 8), 3: [(-1, 0, 0)]}
    batch, shape = batch_of(tables, forests, {4: 2, 5: span}, padding=2)
    live = shape.rows - 2
    if bidirectional:
        batch.prefix[live - span : live] = 59 + span
    first = None if window is None else (batch.position - window + 1).clamp(min=0)
    query = torch.randn(shape.rows, heads, size).to(dtype) * 2
    kv = torch.full((2, kv_heads, 801, size), torch.nan, dtype=dtype)

    seen = []
    for row in range(live):
        slots = torch.cat(
            [tables.slots[batch.request[row], : batch.prefix[row]], batch.trail[row, : batch.branch[row]]]
        )
        seen.append(slots[0 if first is None else first[row] :])
        kv[:, :, seen[-1]] = torch.randn(2, kv_heads, len(seen[-1]), size).to(dtype)
    expected = [
        torch.nn.functional.scaled_dot_product_attention(
            query[None, row, :, None].double(), *kv[:, None, :, slots].double(), enable_gqa=True
        ).flatten()
        for row, slots in enumerate(seen)
    ]
    for context in shape.context, ops.context_bucket(5000):
        got = attend(ops, query, kv, tables, batch, shape._replace(context=context), first)
        assert got.dtype == dtype
        assert max(error(got[row], expected[row]) for row in range(live)) < 2 * TOLERANCE[dtype]


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(8, 2, 128), (3, 3, 64), (3, 1, 256)])
def test_chunks_roots_and_nodes_have_the_same_bits(fused, dtype, window, heads, kv_heads, size):
    if fused.interpreted:
        pytest.skip("interpreted products are NumPy's")
    ops, rng, length = fused.ops(dtype), random.Random(0), 2200
    torch.manual_seed(0)
    tables = tables_of([[0]], [0], length + 64)
    query = torch.randn(length, heads, size).to(dtype) * 2
    kv = torch.randn(2, kv_heads, length + 65, size).to(dtype)

    def run(start, forests, chunks):
        """Each row gets the query, and its slot the KV, of the position where it stands."""
        tables.length[1] = start
        batch, shape = batch_of(tables, forests, chunks)
        moved = kv.clone()
        moved[:, :, batch.slot] = kv[:, :, tables.slots[1, batch.position]]
        first = None if window is None else (batch.position - window + 1).clamp(min=0)
        return attend(ops, query[batch.position], moved, tables, batch, shape, first), batch.position

    whole, _ = run(0, {}, {1: length})
    for start in 0, 13, 60, 63, 64, 125, 255, 509, 1020, 1024, 1500, 2044, 2110:
        forest = random_forest(rng, 0, 20, 50, 8)
        assert max(len(lineage(forest, node)) for node in range(len(forest))) > 5
        for forests, chunks in ({1: forest}, {}), ({1: forest[:1]}, {}), ({}, {1: 3}), ({}, {1: 77}):
            got, position = run(start, forests, chunks)
            assert torch.equal(got, whole[position]), (start, len(position))


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize(("heads", "kv_heads", "size", "nodes"), [(32, 8, 128, 20), (8, 8, 64, 1), (21, 3, 64, 8)])
def test_a_crowd_of_trees_has_the_bits_of_each_alone(fused, dtype, window, heads, kv_heads, size, nodes):
    if fused.interpreted:
        pytest.skip("interpreted products are NumPy's")
    ops, rng, crowd = fused.ops(dtype), random.Random(0), 48
    torch.manual_seed(0)
    tables = tables_of([[0]] * crowd, [rng.choice([0, 56, 120, 250]) + row // 4 for row in range(crowd)], 300)
    forests = {row: random_forest(rng, 0, nodes, 3, 8) for row in range(1, crowd + 1)}
    query = torch.randn(crowd + 1, 32, heads, size).to(dtype)  # by table row and node
    kv = torch.randn(2, kv_heads, crowd * 300 + 1, size).to(ops.device, dtype)

    def run(forests):
        batch, shape = batch_of(tables, forests, {})
        first = None if window is None else (batch.position - window + 1).clamp(min=0)
        return attend(ops, query[batch.request, batch.node], kv, tables, batch, shape, first)

    assert torch.equal(run(forests), torch.cat([run({row: forest}) for row, forest in forests.items()]))
