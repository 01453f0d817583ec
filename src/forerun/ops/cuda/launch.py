"""Launching kernels so that each starts before the last has ended, and so that few variants get compiled.

On Hopper and later GPUs a kernel may start as soon as every program of the one before has called `release`. Every
program must call `wait`, which returns once the kernel before has ended, before it touches memory that an unfinished
kernel may use. It must also do so before it ends, so that the end of one kernel implies the end of all before it.
A kernel that waits before it releases is a fence: later ones may read, without waiting, what was written before it.
"""

import inspect
from collections.abc import Callable, Hashable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq
from triton.tools.tensor_descriptor import TensorDescriptor

from forerun.ops.cuda.kernel_cache import use_verified_cache

# Triton's interpreter runs kernels on the CPU, and has no inline assembly.
COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


class Kernel:
    """A Triton kernel whose variants depend on types and constants, but not on the values of its arguments.

    Triton alone would compile again for a count of 1 or a multiple of 16, and for each alignment of each tensor of
    a record. Here only the tensors named in `wide` are told apart by alignment, which allows 16-byte accesses.
    """

    def __init__(self, function: Callable[..., None], wide: tuple[str, ...]) -> None:
        parameters = inspect.signature(function).parameters
        names = [name for name, parameter in parameters.items() if parameter.annotation is not tl.constexpr]
        self._function = triton.jit(function, do_not_specialize=[name for name in names if name not in wide])
        self._wide = [names.index(name) for name in wide]
        self._variants: dict[Hashable, Any] = {}

    def __call__(
        self,
        grid: tuple[int, ...],
        *args: Any,
        warps: int = 4,
        stages: int = 1,
        **constants: Any,
    ) -> None:
        if not COMPILED:
            self._function[grid](*args, **constants)
            return
        if not self._variants:
            with use_verified_cache():  # the first use of the driver builds a C module, which is cached too
                triton.runtime.driver.active.get_current_device()
        aligned = [args[i] is not None and args[i].data_ptr() % 16 == 0 for i in self._wide]
        kinds = [arg.dtype if type(arg) is Tensor else _kind(arg) for arg in args]
        device = triton.runtime.driver.active.get_current_device()
        key = (device, warps, stages, *aligned, *kinds, *constants.values())
        variant = self._variants.get(key)
        if variant is None:
            with use_verified_cache():
                variant = self._function.warmup(
                    *(_unaligned(arg) if isinstance(arg, tuple) else arg for arg in args),
                    **constants,
                    grid=grid,
                    num_warps=warps,
                    num_stages=stages,
                    launch_pdl=cuda_capability_geq(9),
                    # Otherwise two kernels could round the same expression differently.
                    enable_fp_fusion=False,
                )
                variant[(*grid, 1, 1)]  # loads the binary; some versions of Triton build and cache a launcher here
            self._variants[key] = variant
        variant[(*grid, 1, 1)](*args, *constants.values())


def kernel(*wide: str) -> Callable[[Callable[..., None]], Kernel]:
    return lambda function: Kernel(function, wide)


def _kind(arg: Any) -> object:
    if isinstance(arg, Tensor):
        return arg.dtype
    return arg.base.dtype if isinstance(arg, TensorDescriptor) else type(arg)


def _unaligned(record: Any) -> Any:
    """A stand-in for a record of tensors, to compile with."""
    if isinstance(record, Tensor):
        return torch.empty(2, dtype=record.dtype)[1:]
    return record._make(map(_unaligned, record))


# Triton's own versions of these two are slow to call from the host.
def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


@triton.constexpr_function
def overlaps() -> bool:
    return bool(COMPILED) and cuda_capability_geq(9)


@triton.jit
def release() -> None:
    if overlaps():
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def release_if(now: tl.tensor) -> None:
    """For the inside of a pipelined loop, since it does not branch."""
    if overlaps():
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.s32 p, $1, 0; @p griddepcontrol.launch_dependents; mov.b32 $0, 0; }",
            "=r,r",
            [tl.where(now, 1, 0)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def wait() -> None:
    if overlaps():
        tl.extra.cuda.gdc_wait()


@triton.jit
def begin() -> None:
    """How a small kernel starts: the ones after it are then in place, and fetching weights, by the time it ends."""
    release()
    wait()


@triton.jit
def pause(nanoseconds: tl.tensor) -> None:
    if overlaps():
        tl.inline_asm_elementwise(
            "nanosleep.u32 $1; mov.b32 $0, 0;", "=r,r", [nanoseconds], dtype=tl.int32, is_pure=False, pack=1
        )


@triton.jit
def prefetch(address: tl.tensor, size: tl.tensor) -> None:
    """Ask L2 for `size` bytes at each address, both multiples of 16. It reads no value, so it may precede `wait`."""
    if overlaps():
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
            "=r,l,r",
            [address, size],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
