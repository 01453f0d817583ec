"""Compile the experts' kernels at the shapes of real models, for a GPU that is not here. For other cases:

PYTHONPATH=. python tests/ops/test_experts_compile.py 90 qwen3-30b-a3b:int4:256 qwen3-30b-a3b:fp8/128:8192
"""

import re
import sys

import pytest
import torch

from forerun.ops.experts import Bank, Stack
from forerun.ops.quantize import quantize
from forerun.ops.records import Role
from tests.ops.compiling import GPUS, pretend, registers_and_spills, run_compiler

pytest.importorskip("triton")

# Experts, hidden size, an expert's width, and whether there is a shared one.
MODELS = {"qwen3-30b-a3b": (128, 2048, 768, False), "qwen3.5-35b-a3b": (256, 2048, 512, True)}


def test_kernels_compile_without_spilling():
    output = run_compiler(__file__, 90, "qwen3.5-35b-a3b:full:1")
    assert re.findall(r"^ +(\w+)", output, re.MULTILINE) == ["_route", *["_multiply_experts"] * 2, "_combine"]


def compile_cases(capability, cases):
    """A case is MODEL:FORMAT:ROWS, and a format may end in /GROUP."""
    from forerun.ops.cuda.backend import CudaOps

    def check(kernel, grid):
        (registers, spilled), ptx = registers_and_spills(kernel), kernel.asm["ptx"]
        print(f"  {kernel.name} {grid[:2]}: {registers} registers, {kernel.metadata.shared} bytes shared")
        assert spilled == 0 and kernel.metadata.shared <= GPUS[capability][1]
        assert ("griddepcontrol.wait" in ptx) == (capability >= 90)
        if kernel.name == "_multiply_experts":
            assert ("wgmma" in ptx) == (capability == 90)
            # Weights and gathered rows are loaded by the pipeline, and operands keep the dense product's order.
            assert "cp.async.cg" in ptx and not re.search(r"tt\.load .* tensor<\d{2,}x\d{2,}x", kernel.asm["ttgir"])
            assert capability < 90 or set(re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"])) <= {"2"}

    def stack(experts, weight, role, kind):
        format, _, group = kind.partition("/")
        matrix = ops.pack(quantize(weight, format).regrouped(int(group)) if group else weight, None, role, format)
        return Stack((matrix,) * experts, matrix)  # nothing runs, so one matrix stands for all

    pretend(capability, check)
    ops = CudaOps(torch.device("cpu"), torch.bfloat16)
    for case in cases:
        print(case)
        model, kind, rows = case.split(":")
        (experts, hidden, width, shared), rows = MODELS[model], int(rows)
        up = stack(experts, torch.ones(2 * width, hidden), Role.GATED, kind)
        down = stack(experts, torch.ones(hidden, width), Role.PLAIN, kind)
        x, logits = torch.empty(rows, hidden, dtype=ops.dtype), torch.empty(4, rows, experts + shared)
        parts, request = torch.empty(1, rows, hidden) if shared else None, torch.ones(rows, dtype=torch.int32)
        ops.experts.mix(x, logits, Bank(up, down, 0, experts, 8, True), parts, request)


if __name__ == "__main__":
    compile_cases(int(sys.argv[1]), sys.argv[2:])
