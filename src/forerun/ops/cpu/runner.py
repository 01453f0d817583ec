"""Running a list of launches on PyTorch's threads, without the interpreter.

A program is an array of words. Each launch is its entry point, its count of tasks, its length and then its arguments,
and a zero ends the list.
"""

import ctypes
from array import array
from typing import Any

import torch
from llvmlite import ir
from numba import types

from forerun.ops.cpu.compiler import Pointer, compiled, entry_point, flatten
from forerun.ops.cpu.vector import I8, I32, I64, Emitter, Value, at, primitive

_HEADER = 3
_SPINS = 4000  # before a waiting thread starts to offer its core to others

# A run's state, in words. Counters lie far enough apart that no two share a cache line.
_APART = 16
_PROGRAM, _THREADS, _JOINED = range(3)
_FINISHED = _APART
_CURSORS = 2 * _APART


def encode(kernel: Any, tasks: int, args: tuple, tensors: list[torch.Tensor]) -> list[int]:
    """One launch. The tensors that it points to are added to `tensors`."""
    words = [0] * _HEADER
    form = flatten(args, words, tensors)
    words[:_HEADER] = entry_point(kernel, form).address, tasks, len(words)
    return words


class Runner:
    def __init__(self) -> None:
        # The OpenMP runtime that PyTorch links: a second pool of threads would fight the first for the cores.
        self._parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
        self._parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        self._parallel.restype = None
        self._start = entry_point(_work, None)

    def run(self, program: array, threads: int) -> None:
        state = array("q", bytes(8 * (_CURSORS + threads * _APART)))
        state[_PROGRAM], state[_THREADS] = program.buffer_info()[0], threads
        self._parallel(self._start.address, state.buffer_info()[0], threads, 0)


@primitive(types.CPointer(types.int64))
def _words_at(e: Emitter, address: Value) -> Any:
    return e.inttoptr(address.ir, I64.as_pointer())


@primitive(types.int64)
def _read(e: Emitter, counter: Value) -> Any:
    return e.load_atomic(counter.ir, "acquire", 8)


@primitive(types.int64)
def fetch_add(e: Emitter, counter: Value, amount: Value) -> Any:
    """Add atomically, and return the value from before."""
    before = e.atomic_rmw("add", counter.ir, e.trunc(e.integer(amount), counter.ir.type.pointee), "acq_rel")
    return e.sext(before, I64)


@primitive(types.boolean)
def _replace(e: Emitter, counter: Value, old: Value, new: Value) -> Any:
    return e.extract_value(e.cmpxchg(counter.ir, old.ir, new.ir, "acq_rel", "acquire"), 1)


@primitive(types.void)
def _call(e: Emitter, entry: Value, task: Value, args: Value) -> None:
    signature = ir.FunctionType(ir.VoidType(), [I64, I8.as_pointer()])
    e.call(e.inttoptr(entry.ir, signature.as_pointer()), [task.ir, e.bitcast(args.ir, I8.as_pointer())])


@primitive(types.void)
def _yield_core(e: Emitter) -> None:
    e.invoke_named("sched_yield", I32)


@compiled
def _work(address: int) -> None:
    """Each thread takes tasks from its own run of neighbours, and then from the others' runs.

    It waits only for tasks that some thread has begun, so any number of threads can finish the program. Tasks are
    numbered through the whole program, so no counter is ever reset.
    """
    state = _words_at(address)
    launch: Pointer = _words_at(state[_PROGRAM])
    threads = state[_THREADS]
    me = fetch_add(at(state, _JOINED), 1)
    finished = at(state, _FINISHED)
    base = 0
    while launch[0]:
        tasks = launch[1]
        for turn in range(threads):
            owner = (me + turn) % threads
            cursor = at(state, _CURSORS + owner * _APART)
            begin = base + (tasks * owner + threads - 1) // threads
            end = base + (tasks * (owner + 1) + threads - 1) // threads
            done = 0
            while begin < end:
                seen = _read(cursor)
                task = max(seen, begin)
                if task >= end:
                    break
                if _replace(cursor, seen, task + 1):
                    _call(launch[0], task - base, at(launch, _HEADER))
                    done += 1
            if done:
                fetch_add(finished, done)
            if _read(finished) >= base + tasks:
                break
        base += tasks
        spins = 0
        while _read(finished) < base:
            spins += 1
            if spins > _SPINS:
                _yield_core()
        launch = at(launch, launch[2])
