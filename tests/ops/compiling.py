"""Compiling Triton kernels for a GPU that is not here."""

import os
import re
import subprocess
import sys
import tempfile

# Compute capability: processors, and bytes of shared memory for one program.
GPUS = {86: (84, 99 << 10), 90: (132, 227 << 10)}


def run_compiler(script, *args):
    """The script's output. It gets a process of its own, as this one may have defined kernels for the interpreter."""
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    ran = subprocess.run([sys.executable, script, *map(str, args)], env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def pretend(capability, check):
    """From now on, kernels are compiled for this GPU, and go to `check(kernel, grid)` in place of being launched."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import CompiledKernel

    from forerun.ops.cuda import backend, tiles

    class Driver:
        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

    triton.runtime.driver.set_active(Driver())
    CompiledKernel.__getitem__ = lambda kernel, grid: lambda *args: check(kernel, grid)
    backend._INTERPRETER = tiles.Gpu(*GPUS[capability], hopper=capability == 90, fp8=capability >= 89)


def registers_and_spills(kernel):
    import triton

    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()))
