"""Compiling kernels, and laying out their arguments.

A kernel is a function `kernel(task, *args)` over tensors, numbers and records of them. It sees each tensor as an array,
allocates nothing and checks no bounds. Its entry point takes the task and the address of the arguments.
"""

import functools
import hashlib
import inspect
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, TypeAlias

import torch
from numba import types
from numba.extending import register_jitable
from torch import Tensor

from forerun.ops.cpu.kernel_cache import compile_cfunc
from forerun.ops.cpu.vector import BFLOAT, HALF, PAIR, TARGET

Array: TypeAlias = Any
Pointer: TypeAlias = Any
Lanes: TypeAlias = Any

_ELEMENTS = {
    torch.bfloat16: BFLOAT,
    torch.float16: HALF,
    torch.uint32: PAIR,
    torch.float32: types.float32,
    torch.int8: types.int8,
    torch.uint8: types.uint8,
    torch.int32: types.int32,
    torch.int64: types.int64,
}
_OPTIONS = {"_nrt": False, "error_model": "numpy"}  # no reference counts, and no exceptions


def compiled(function: Callable[..., Any]) -> Any:
    """A kernel, or a function that kernels call."""
    _sources(function.__module__)  # now, while the files still hold what was imported
    return register_jitable(forceinline=False, **_OPTIONS)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """A function for kernels that is too small to be worth a call."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)


def flatten(value: Any, words: list[int], tensors: list[Tensor]) -> Any:
    """Append a value as Numba lays it out in memory, note its tensors, and return a hashable form of its type."""
    if isinstance(value, Tensor):
        dtype, shape = value.dtype, value.shape
        size = dtype.itemsize
        words += (0, 0, value.numel(), size, value.data_ptr(), *shape, *[stride * size for stride in value.stride()])
        tensors.append(value)
        return dtype, len(shape)
    if isinstance(value, tuple):
        return type(value), *[flatten(field, words, tensors) for field in value]
    if isinstance(value, float):
        words += struct.unpack("q", struct.pack("d", value))
        return float
    words.append(value)
    return int


def _numba_type(form: Any) -> types.Type:
    if form in (int, float):
        return types.int64 if form is int else types.float64
    kind, *details = form
    if isinstance(kind, torch.dtype):
        return types.Array(_ELEMENTS[kind], details[0], "A")
    return types.BaseTuple.from_types([_numba_type(field) for field in details], kind)


def _enter(task: int, args: Pointer) -> None:
    kernel(task, *args[0])  # type: ignore[name-defined]  # noqa: F821


def _enter_bare(word: int) -> None:
    kernel(word)  # type: ignore[name-defined]  # noqa: F821


@functools.cache
def entry_point(kernel: Any, form: tuple | None) -> Any:
    """The kernel as a C function, from the disk cache if it is there. Without a form, it takes only the first word."""
    if form is None:
        code, signature = _enter_bare.__code__, types.void(types.int64)
    else:
        code, signature = _enter.__code__, types.void(types.int64, types.CPointer(_numba_type(form)))
    # The kernel is bound as a global because Numba keys a closure's cache by values that differ in each process.
    entry = FunctionType(code, {"kernel": kernel, "__name__": __name__})
    # The name is the cache key.
    identity = repr((str(signature), TARGET, _sources(kernel.__module__)))
    entry.__qualname__ = f"{kernel.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    return compile_cfunc(entry, signature, _OPTIONS)


@functools.cache
def _sources(module: str) -> str:
    """A digest of a module and of everything in this package that it imports."""
    text = Path(inspect.getfile(sys.modules[module])).read_text(encoding="utf-8")
    imported = [line.split()[1] for line in text.splitlines() if line.startswith("from forerun.")]
    return hashlib.sha256("".join([text, *map(_sources, imported)]).encode()).hexdigest()
