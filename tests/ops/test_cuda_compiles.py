"""Compile the kernels for GPUs that are not here. The interpreter accepts much that the compiler does not."""

import re
import sys

import pytest
import torch

from forerun.ops.quantize import quantize
from forerun.ops.records import FP8, Entries, Guesses, Role, Rotary, Shape
from forerun.ops.torch.rows import lay_out
from forerun.runtime.tables import make_places, make_tables, make_tree
from tests.ops.compiling import GPUS, pretend, run_compiler

pytest.importorskip("triton")


@pytest.mark.parametrize("capability", GPUS)
def test_kernels_compile_and_fit(capability):
    compiled = run_compiler(__file__, capability).split()
    assert {"_multiply", "_gate", "_whole", "share", "finish", "_graft", "_last_turns"} <= set(compiled)


def compile_for(capability):
    from forerun.ops.cuda.backend import CudaOps
    from forerun.ops.cuda.sampler import CudaSampler

    def check(kernel, grid):
        assert kernel.metadata.shared <= GPUS[capability][1], kernel.name
        assert ("griddepcontrol.wait" in kernel.asm["ptx"]) == (capability >= 90), kernel.name
        operand_widths.update(re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"]))
        # Keys and activations are loaded in pipelines, whose first loads the compiler must not move up.
        assert "griddepcontrol.wait" not in kernel.asm["ttgir"].partition("async_copy")[2], kernel.name
        print(kernel.name)

    operand_widths = set()
    pretend(capability, check)
    ops = CudaOps(torch.device("cpu"), torch.bfloat16)
    # An operand's kWidth sets the order of summation, so every tile of one matrix must have the same. Triton 3.7
    # chooses 4 for quantised weights before Hopper, and 2 for everything else.
    call_everything(ops, CudaSampler())
    assert operand_widths <= {"2"}
    for format, role in ("int8", Role.PARTIAL), ("int4", Role.PLAIN):
        operand_widths.clear()
        matrix = ops.pack(torch.ones(4096, 1024, dtype=ops.dtype), None, role, format)
        for row_count in 1, 256:
            ops.linear(torch.ones(row_count, 1024, dtype=ops.dtype), matrix)
        assert len(operand_widths) <= 1, (format, operand_widths)


def call_everything(ops, sampler):
    def floats(*shape):
        return torch.ones(shape, dtype=ops.dtype)

    def ints(*shape):
        return torch.zeros(shape, dtype=torch.int32)

    ops.linear(floats(1024, 1024), ops.pack(floats(4096, 1024), None, Role.GATED, "full")._replace(gelu=True))
    ops.gate(floats(2, 960), floats(2, 2000)[:, :960])
    for weight, rows in (floats(4096, 1024), 16), (quantize(floats(4096, 1024), "fp8").regrouped(128), 256):
        if ops.has_fp8:
            ops.linear(floats(rows, 1024), ops.pack(weight, None, Role.GATED, "fp8"))
    ops.add_norm(torch.ones(2, 960), torch.ones(2, 2, 960), torch.ones(960), 1e-5)
    for format in "full", "int8":
        ops.embed(ops.pack(floats(8, 960), None, Role.SCORES, format, fine=True), ints(2))

    tables, tree = make_tables(2, 512, 5000, ops.device), make_tree(1, 64, 2, ops.device)
    entries, shape, places = Entries(ints(2), ints(2)), Shape(1, 16, 8, 1, 100, 116, 17, 512), make_places(tree)
    batch, kv = lay_out(tables, entries, tables.length, shape, None), floats(1, 2, 2, 64, 128)
    query = ops.rope_store(floats(116, 12 * 128), Rotary(torch.ones(512, 128), None, None, 1e-5), kv[0], batch)
    ops.attend(query, kv[0], tables.slots, batch, shape, ints(116))
    for width in 1, 16:
        ops.attend(query, kv[0], tables.slots, batch, shape._replace(trees=100, width=width, chunks=0), None)
    if ops.has_fp8:
        narrow = kv[0].to(FP8)
        ops.rope_store(floats(116, 12 * 128), Rotary(torch.ones(512, 128), None, None, 1e-5), narrow, batch)
        ops.attend(query, narrow, tables.slots, batch, shape._replace(width=1, chunks=0), None)
    ops.match(tables, ints(1), tree, ints(1), 2, 8)
    for chain in False, True:
        ops.graft(tree, Guesses(ints(2), ints(3), ints(3, 4), torch.ones(3, 4), 3), 0, chain)
    ops.lay_out(tables, entries, tables.length, shape, (tree, places, ops.rank(tree, places, 16, True, False)))
    ops.move(kv, tables.slots, entries, batch, shape, ops.accept(tables, entries, ints(2), batch, shape, ints(17)))

    logits = sampler.adjust(torch.ones(17, 5000), tables, batch)
    sampler.top(logits, 4, (tables, batch.draws), None)
    for filtered in False, True:
        sampler.draw(logits, tables, batch.draws, filtered)


if __name__ == "__main__":
    compile_for(int(sys.argv[1]))
