"""What the contract's tests are too small to reach: real sizes, every shipped tile, and kernels that overlap."""

import json
import random
from importlib import resources

import pytest
import torch

from forerun.ops.quantize import quantize
from forerun.ops.records import FP8, Draws, Entries, Guesses, Outcome, Role, Rotary
from forerun.ops.torch import trees
from forerun.ops.torch.backend import TorchOps
from forerun.ops.torch.sampler import TorchSampler
from forerun.runtime.tables import make_places, make_tables, make_tree
from tests.ops.conftest import FUSED, GPU, NEEDS_GPU, REFERENCE, Backend
from tests.ops.scenes import CPU, TOLERANCE, batch_of, copy_to, error, ints, random_forest, tables_of

pytest.importorskip("triton")

TRITON = Backend("triton", torch.device("cuda" if GPU else "cpu"))
TABLE = json.loads(resources.files("forerun.ops.cuda").joinpath("hopper_tiles.json").read_text())


@NEEDS_GPU
@pytest.mark.parametrize("key", TABLE)
def test_every_measured_tile_gives_the_same_bits(key):
    ops, (format, role, size) = TRITON.ops(torch.bfloat16), key.split()
    outputs, inputs = map(int, size.split("x"))
    torch.manual_seed(0)
    weight = torch.randn(outputs, inputs, device="cuda", dtype=ops.dtype) * inputs**-0.5
    format, _, group = format.partition("/")
    if format == "fp8" and group:
        weight = quantize(weight, "fp8").regrouped(int(group))
    matrix = ops.pack(weight, None, Role[role], format, fine=bool(group))
    x = torch.randn(1100, inputs, device="cuda", dtype=ops.dtype)
    whole = ops.linear(x, matrix)
    for rows in map(int, TABLE[key]):
        for _ in range(10):  # a race need not show at once
            assert torch.equal(ops.linear(x[: rows - 1], matrix), whole[..., : rows - 1, :]), rows


@pytest.mark.parametrize(("format", "bits"), [("int8", 8), ("int4", 4)])
def test_every_level_unpacks_exactly(format, bits, dtype):
    ops, half = TRITON.ops(dtype), 1 << bits - 1
    weight = torch.randint(-half, half, (70, 192), generator=torch.Generator().manual_seed(0)).float()
    weight[:, 5::64] = -half  # so that every scale is 1
    got = ops.linear(torch.eye(192, dtype=dtype, device=ops.device), ops.pack(weight, None, Role.SCORES, format))
    assert torch.equal(got.cpu(), weight.T)


def attention_scene(heads, kv_heads, size, dtype, lengths):
    torch.manual_seed(0)
    rng, positions = random.Random(0), max(lengths) + 100
    tables = tables_of([[0]] * 3, lengths, positions)
    batch, shape = batch_of(tables, {1: random_forest(rng, 0, 14, 9, 8), 2: [(-1, 0, 0)]}, {3: 70})
    query = torch.randn(shape.rows, heads, size).to(dtype) * 2
    return query, torch.randn(2, kv_heads, 3 * positions + 1, size).to(dtype), tables.slots, batch, shape


@NEEDS_GPU
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(14, 2, 80), (4, 2, 256), (32, 1, 64), (9, 3, 192)])
@pytest.mark.parametrize("window", [None, 1500])
def test_attention_at_long_context(heads, kv_heads, size, window, dtype):
    scene = copy_to(attention_scene(heads, kv_heads, size, dtype, [9000, 2555, 5000]), TRITON.device)
    first = None if window is None else (scene[3].position - window + 1).clamp(min=0)
    expected = TorchOps.attend(scene[0].float(), scene[1].float(), *scene[2:], first)
    assert error(TRITON.ops(dtype).attend(*scene, first), expected.cpu()) < TOLERANCE[dtype]


WITH_FP8 = pytest.mark.parametrize("backend", [*REFERENCE, FUSED[1]])


@WITH_FP8
def test_an_fp8_cache_saturates(backend):
    ops = backend.ops(torch.float16)
    torch.manual_seed(0)
    batch, _ = batch_of(tables_of([[0] * 20], [3], 20), {}, {1: 5})
    qkv = torch.randn(5, 6 * 16).half()
    qkv[1], qkv[2, 70:] = qkv[1] * 3000, -60_000
    rotary = Rotary(torch.rand(20, 16), None, None, 1e-5)
    wide, narrow = (torch.zeros(2, 2, 21, 16, device=ops.device).to(dtype) for dtype in (torch.float32, FP8))
    given = copy_to((qkv, rotary, batch), ops.device)
    queries = [ops.rope_store(given[0].float(), given[1], kv, given[2]) for kv in (wide, narrow)]
    assert torch.equal(*queries)
    assert (wide.abs() > 448).sum() > 40
    assert torch.equal(narrow.float(), wide.clamp(-448, 448).to(FP8).float())


@WITH_FP8
@pytest.mark.parametrize("context", [2048, 1 << 30])
def test_attention_reads_an_fp8_cache_as_if_it_were_wide(backend, context):
    """Bit for bit, so that chunks, roots and trees agree as they do there."""
    ops = backend.ops(torch.float16 if backend.interpreted else torch.bfloat16)
    sizes = (8, 2, 128, ops.dtype, [2000, 70, 900]) if GPU else (4, 2, 24, ops.dtype, [130, 60, 3])
    query, kv, slots, batch, shape = copy_to(attention_scene(*sizes), ops.device)
    shape = shape._replace(context=context) if backend.kernels == "triton" else shape
    kv[:, :, slots[:, -1]] = torch.nan
    narrow, wide = (ops.attend(query, it, slots, batch, shape, None) for it in (kv.to(FP8), kv.to(FP8).to(kv.dtype)))
    assert torch.equal(narrow, wide)


@WITH_FP8
def test_an_fp8_cache_moves(backend):
    ops, tables = backend.ops(), tables_of([[0]], [5], 20)
    batch, shape = batch_of(tables, {1: [(-1, 0, 0), (0, 1, 1), (0, 2, 1), (2, 3, 2)]}, {})
    path = ints([[0, 2, 3] + [0] * (shape.depth - 2)])
    outcome = Outcome(ints([3]), ints([3]), torch.zeros_like(path), path)
    before = torch.randn(2, 2, 2, 21, 16, generator=torch.Generator().manual_seed(0)).to(FP8)
    kv, expected, slots = before.to(ops.device, copy=True), before.float(), tables.slots[1]
    ops.move(kv, *copy_to((tables.slots, Entries(ints([1]), ints([1])), batch, shape, outcome), ops.device))
    expected[:, :, :, slots[6:8]] = before.float()[:, :, :, slots[7:9]]
    assert torch.equal(kv.float().cpu(), expected)


def test_attention_in_several_passes(monkeypatch):
    monkeypatch.setattr("forerun.ops.cuda.attention.make_workspace", lambda _, device: torch.empty(1500, device=device))
    scene = attention_scene(4, 2, 16, torch.float32, [380, 1900, 130])
    divided = scene[4]._replace(context=TRITON.ops().context_bucket(5000))
    got = TRITON.ops().attend(*copy_to(scene[:4], TRITON.device), divided, None)
    assert error(got, TorchOps.attend(*scene, None)) < 1e-5


@pytest.mark.parametrize(("capacity", "groups"), [(64, 9), (256, 30), pytest.param(1024, 150, marks=NEEDS_GPU)])
def test_large_trees(capacity, groups):
    """More guesses than one turn takes, some under nodes that the same call adds."""
    ops, rng = TRITON.ops(), random.Random(0)
    torch.manual_seed(0)
    expected = make_tree(1, capacity, 2, CPU)
    expected.size[:], expected.room[:] = 1, 20
    expected.price.random_(1, 300)
    tree = copy_to(expected, ops.device)
    for voter, chain, count, width in (0, False, groups, 10), (1, True, 3, 35), (1, False, groups // 3, 7):
        under = ints([rng.randint(0, min(group, 8)) for group in range(count)])
        token = torch.randint(150_000, 150_030, (count, width), dtype=torch.int32)
        guesses = Guesses(ints([0, count]), under, token, torch.rand(count, width), count)
        if voter == 0:
            token[0] = torch.arange(width)  # so that the nodes named above exist
        got = ops.graft(tree, copy_to(guesses, ops.device), voter, chain)
        assert torch.equal(got.cpu(), trees.graft(expected, guesses, voter, chain))
        size = int(expected.size)
        assert all(torch.equal(a[:, :size].cpu(), b[:, :size]) for a, b in zip(tree[2:7], expected[2:7], strict=True))
    picks = ops.rank(tree, make_places(tree), 50, True, False)
    assert torch.equal(picks.node.cpu(), trees.rank(expected, make_places(expected), 50, True, False).node)


def test_match_across_blocks_of_text():
    ops, rng = TRITON.ops(), random.Random(0)
    lengths = [20_000 if GPU else 2500, 1024]
    tables = tables_of([[rng.randrange(5) for _ in range(n + 1)] for n in lengths], lengths, lengths[0] + 9)
    scene = (tables, ints([1, 2]), make_tree(2, 16, 1, CPU), ints([0, 0]), 4, 12)
    for got, expected in zip(ops.match(*copy_to(scene, ops.device)), trees.match(*scene), strict=True):
        assert torch.equal(got.cpu(), expected)


@NEEDS_GPU
@pytest.mark.parametrize("vocabulary", [32_000, 151_665])
def test_sampler_at_real_vocabularies(vocabulary):
    torch.manual_seed(0)
    rows, sampler, reference = 96, TRITON.sampler(), TorchSampler()
    tables, row = make_tables(rows, 1, 1, TRITON.device), torch.arange(rows, dtype=torch.int32, device="cuda")
    tables.seed.random_()
    for field, values in [
        (tables.temperature, [0, 0.7, 1, 1.5, 1]),
        (tables.top_k, [0, 1, 50, 0]),
        (tables.top_p, [1, 0.9, 0.2]),
        (tables.min_p, [0, 0, 0, 0, 0, 0.05, 0.5]),
    ]:
        field.copy_(torch.tensor(values * rows)[:rows])
    logits, draws = torch.randn(rows, vocabulary, device="cuda") * 2, Draws(row, row * 7)
    for filtered in False, True:
        assert torch.equal(*(each.draw(logits, tables, draws, filtered) for each in (sampler, reference)))
    got, expected = (each.top(logits, 20, (tables, draws), None) for each in (sampler, reference))
    assert torch.equal(got.token, expected.token)
    torch.testing.assert_close(got.logprob, expected.logprob)


@NEEDS_GPU
def test_overlapped_layers_equal_layers_run_one_kernel_at_a_time():
    ops, hidden = TRITON.ops(torch.bfloat16), 2048
    _, kv, slots, batch, shape = copy_to(attention_scene(16, 4, 128, ops.dtype, [600, 70, 300]), ops.device)
    sizes = (3072, Role.PLAIN), (hidden, Role.PARTIAL), (2 * hidden, Role.GATED)
    qkv, out, up = (ops.pack(torch.randn(n, hidden) * hidden**-0.5, None, role, "full") for n, role in sizes)
    rotary = Rotary(torch.rand(700, 128, device="cuda"), None, None, 1e-5)
    gain, start = torch.ones(hidden, device="cuda"), torch.randn(shape.rows, hidden, device="cuda")

    def layers(done):
        residual, parts = start, None
        for _ in range(12):
            residual, x = done(ops.add_norm(residual, parts, gain, 1e-5))
            query = done(ops.rope_store(done(ops.linear(x, qkv)), rotary, kv, batch))
            parts = done(ops.linear(done(ops.attend(query, kv, slots, batch, shape, None)), out))
            residual, x = done(ops.add_norm(residual, parts, gain, 1e-5))
            parts = done(ops.linear(done(ops.linear(x, up)), out))
        return residual

    expected = layers(lambda result: torch.cuda.synchronize() or result)
    got = torch.empty_like(expected)
    replay = ops.capture(lambda: got.copy_(layers(lambda result: result)))
    for _ in range(50):
        replay()
        assert torch.equal(got, expected)
