"""Compile the gated delta kernels for an H100 that is not here, at the sizes of Qwen3.5-9B."""

import pytest
import torch

from forerun.cache.recurrent import RecurrentCache, RecurrentShape
from forerun.ops.records import Entries, Outcome, Shape
from forerun.ops.recurrence import DeltaWeights
from forerun.ops.torch.rows import lay_out
from forerun.runtime.layout import Layout
from forerun.runtime.tables import make_tables
from tests.ops.compiling import pretend, registers_and_spills, run_compiler

pytest.importorskip("triton")


def test_kernels_compile_and_keep_their_state_in_registers():
    assert run_compiler(__file__).split() == ["plot", "prepare", "explore", "advance", "gate", "advance"]


def check(kernel, grid):
    registers, spilled = registers_and_spills(kernel)
    assert registers <= 128 and spilled == 0, (kernel.name, registers, spilled)
    assert "griddepcontrol.wait" in kernel.asm["ptx"], kernel.name
    assert ("cp.async" in kernel.asm["ptx"]) == (kernel.name in ("explore", "advance")), kernel.name
    print(kernel.name)


def compile_all():
    from forerun.ops.cuda.backend import CudaOps

    def ints(*shape):
        return torch.zeros(shape, dtype=torch.int32)

    pretend(90, check)
    ops, sizes = CudaOps(torch.device("cpu"), torch.bfloat16), RecurrentShape(24, 16, 32, 128, 128, 4)
    cache, tables = RecurrentCache(ops, sizes, 3, 1, 64), make_tables(3, 64, 8, ops.device)
    entries, shape = Entries(ints(2), ints(2)), Shape(1, 16, 8, 1, 16, 32, 17, 64)
    batch, memory = lay_out(tables, entries, tables.length, shape, None), cache.layer(0).memory
    weights = DeltaWeights(torch.ones(4, 8192), torch.ones(32), torch.ones(32), torch.ones(128), 1e-6)
    projected = torch.ones(32, 12352, dtype=ops.dtype)

    ops.recurrence.plot(memory.walk, batch, shape, False)
    ops.recurrence.mix(projected, projected[None, :, -64:], weights, sizes.heads, memory, batch, shape, True)
    cache.commit(entries, Layout(batch, shape, tables.slots), Outcome(ints(2), ints(2), ints(2, 9), ints(2, 9)))


if __name__ == "__main__":
    compile_all()
