import os
import platform
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from forerun.ops.cpu.backend import CpuOps
from forerun.ops.cpu.sampler import CpuSampler
from forerun.ops.records import Draws, Role
from forerun.ops.torch.backend import TorchOps
from forerun.ops.torch.sampler import TorchSampler
from tests.ops.scenes import CPU, TOLERANCE, batch_of, error, ints, random_forest, tables_of

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("format", ["full", "int8", "int4"])
def test_products_of_awkward_sizes(format):
    ops, reference, rng = CpuOps(CPU, torch.bfloat16), TorchOps(CPU, torch.float32), random.Random(0)
    torch.manual_seed(0)
    for inputs in 1, 7, 8, 40, 64, 577, 4130:
        outputs, rows, role = 2 * rng.randint(9, 70), rng.choice([2, 9, 17, 131]), rng.choice(list(Role))
        # Every format can hold these weights exactly.
        weight, bias = torch.randint(-7, 8, (outputs, inputs)) / 64, torch.randn(outputs)
        weight[:, ::32] = -8 / 64
        x = torch.randn(rows, inputs).bfloat16()
        got = ops.linear(x, ops.pack(weight, bias, role, format))
        assert error(got, reference.linear(x.float(), reference.pack(weight, bias, role, "full"))) < 0.015


@pytest.mark.parametrize(("format", "bits"), [("int8", 8), ("int4", 4)])
def test_weights_round_better_than_the_reference_rule(format, bits):
    ops = CpuOps(CPU, torch.bfloat16)
    torch.manual_seed(0)
    weight = torch.randn(50, 96).bfloat16()
    weight[3] = 0
    groups, half = weight.float().view(50, 3, 32), 1 << bits - 1
    scale = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -half
    levels = (groups / scale).nan_to_num().round().clamp(max=half - 1)
    got = ops.linear(torch.eye(96, dtype=torch.bfloat16), ops.pack(weight, None, Role.SCORES, format)).T
    ours, plain = ((rounded - weight).norm() for rounded in (got, (levels * scale).flatten(1)))
    assert ours < 0.98 * plain
    assert not got[3].any()


def test_a_fine_head_loses_next_to_nothing_of_its_rows():
    ops = CpuOps(CPU, torch.bfloat16)
    torch.manual_seed(0)
    weight, x = torch.randn(40, 200), torch.randn(11, 200).bfloat16()
    x[:, ::32] *= 50
    once, twice = (ops.pack(weight, None, Role.SCORES, "int8", fine) for fine in (False, True))
    expected = x.double() @ ops.embed(twice, ints(range(40))).double().T
    assert error(ops.linear(x, twice), expected) < 1e-4 < 3e-3 < error(ops.linear(x, once), expected)
    assert torch.equal(ops.linear(x[4:5].clone(), twice), ops.linear(x, twice)[4:5])


def test_an_outlier_spoils_only_its_group_and_nan_only_its_row():
    ops = CpuOps(CPU, torch.bfloat16)
    torch.manual_seed(0)
    weight, x = torch.randn(64, 256).bfloat16(), torch.randn(3, 256).bfloat16()
    weight[:, :32] = 0
    x[:, 5], x[2, 100] = 5000, torch.nan
    got = ops.linear(x, ops.pack(weight, None, Role.SCORES, "int8"))
    assert error(got[:2], x[:2].double() @ weight.double().T) < 0.02
    assert got[2].isnan().all()


@pytest.mark.parametrize("size", [8, 40, 64, 80, 256])
@pytest.mark.parametrize("window", [None, 70])
def test_attention_is_the_same_in_runs_of_slots_as_in_scattered_ones(size, window, monkeypatch):
    ops, rng = CpuOps(CPU, torch.bfloat16), random.Random(size)
    torch.manual_seed(0)
    by_position = torch.randn(2, 2, 2 * 600, size).bfloat16()
    forest, query = random_forest(rng, 0, 25, 9, 8), torch.randn(25 + 50, 6, size).bfloat16()
    results = []
    for in_runs in False, True:
        tables = tables_of([[0]] * 2, [508, 230], 600)
        if in_runs:
            monkeypatch.setattr(torch, "get_num_threads", lambda: 40)  # which also makes the blocks of queries small
            pages = torch.randperm(30)[:, None] * 40 + torch.arange(40)
            tables.slots[1:] = pages.view(2, 600) + 1
        kv = torch.full((2, 2, 1201, size), torch.nan, dtype=torch.bfloat16)
        kv[:, :, tables.slots[1:].flatten()] = by_position
        batch, shape = batch_of(tables, {1: forest + [(0, 9 + n, 1) for n in range(25 - len(forest))]}, {2: 50})
        first = None if window is None else (batch.position - window + 1).clamp(min=0)
        results.append(ops.attend(query, kv, tables.slots, batch, shape, first))
    assert torch.equal(*results)
    expected = TorchOps(CPU, torch.bfloat16).attend(query, kv, tables.slots, batch, shape, first)
    assert error(results[1], expected) < TOLERANCE[torch.bfloat16]


def test_draws_from_a_large_odd_vocabulary_match_the_reference():
    sampler, rows = CpuSampler(CpuOps(CPU, torch.float32)), 6
    torch.manual_seed(0)
    tables = tables_of([[0]] * rows, [0] * rows, 4)
    tables.seed.random_().neg_()
    tables.temperature[1:] = torch.tensor([0, 1, 2, 0.7, 5, 1])
    tables.top_k[1:] = ints([0, 0, 3, 0, 50, 0])
    tables.top_p[1:] = torch.tensor([1, 1, 1, 0.3, 0.9, 1])
    tables.min_p[1:] = torch.tensor([0, 0, 0, 0, 0, 0.2])
    for position in range(4):
        logits, draws = torch.randn(rows, 151665) * 2, Draws(ints(range(1, rows + 1)), ints([position] * rows))
        assert torch.equal(sampler.draw(logits, tables, draws, True), TorchSampler().draw(logits, tables, draws, True))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="targets an older x86 CPU")
def test_a_cpu_with_only_avx2():
    features = "+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+sse4.2,+popcnt"
    chosen = "awkward or the_reference or scattered or (numba and bf16 and (bits or rope or embed or norm))"
    files = [f"tests/ops/test_{name}.py" for name in ("cpu_kernels", "layers", "attention")]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files, "-k", chosen],
        cwd=ROOT,
        env=os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": features},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0, run.stdout + run.stderr


def test_a_second_process_compiles_nothing(tmp_path):
    program = (
        "import torch; from forerun.ops.cpu.backend import CpuOps; from numba.core import event\n"
        "with event.install_recorder('numba:run_pass') as passes:\n"
        "    CpuOps(torch.device('cpu'), torch.float32).add_norm(torch.ones(1, 4), None, torch.ones(4), 0.0)\n"
        "print(len(passes.buffer))"
    )
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(ROOT / "src")}
    first, second = (int(subprocess.check_output([sys.executable, "-c", program], env=env)) for _ in range(2))
    assert first > second == 0
