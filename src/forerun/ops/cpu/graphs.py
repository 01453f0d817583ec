"""Launching kernels, and recording them with the PyTorch calls between them for replay."""

import functools
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from forerun.ops.cpu.runner import Runner, encode


class Launcher:
    """One engine's way to run kernels. One thread uses it at a time."""

    def __init__(self) -> None:
        self._runner = Runner()
        self._pool = _Pool()
        self._nothings: dict[tuple[torch.dtype, int], Tensor] = {}
        self._recording: _Recording | None = None

    def empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Room for a kernel's output."""
        if self._recording is None:
            return torch.empty(shape, dtype=dtype)
        with torch._C._DisableTorchDispatch():
            return self._pool.lend(dtype, prod(shape)).view(shape)

    def nothing(self, dtype: torch.dtype, dimensions: int) -> Tensor:
        """A tensor without elements, to stand for an absent argument. `None` would need a kernel of its own."""
        if (dtype, dimensions) not in self._nothings:
            with torch._C._DisableTorchDispatch():
                self._nothings[dtype, dimensions] = torch.empty((0,) * dimensions, dtype=dtype)
        return self._nothings[dtype, dimensions]

    def launch(self, kernel: Any, tasks: int, *args: Any) -> None:
        """Run `kernel(task, *args)` for each task below `tasks`, in any order."""
        if tasks == 0:
            return
        tensors: list[Tensor] = []
        words = encode(kernel, tasks, args, tensors)
        self._runner.run(array("q", [*words, 0]), torch.get_num_threads() if tasks > 1 else 1)
        if self._recording is not None:
            self._recording.add_launch(words, tensors)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        if self._recording is not None:
            raise RuntimeError("a capture cannot start inside another")
        self._recording = recording = _Recording(self._runner, self._pool)
        try:
            with recording:
                work()
        finally:
            self._recording = None
        recording.end_program()
        return recording.replay


class _Pool:
    """Memory for the tensors made in captures. All graphs share it, since no such tensor outlives its replay.

    A block is lent until the last view of its tensor dies. The latest to come back goes out first, still in cache.
    """

    def __init__(self) -> None:
        self._blocks: dict[int, Tensor] = {}  # by address
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)  # by size

    def lend(self, dtype: torch.dtype, count: int) -> Tensor:
        size = 1 << max(count * dtype.itemsize - 1, 63).bit_length()
        free = self._free[size]
        block = free.pop() if free else torch.empty(size, dtype=torch.uint8)
        self._blocks[block.data_ptr()] = block
        lease = block.numpy()
        weakref.finalize(lease, free.append, block)
        return torch.frombuffer(lease, dtype=dtype)[:count]

    def owns(self, tensor: Tensor) -> bool:
        return _memory(tensor) in self._blocks

    def alias(self, tensor: Tensor) -> Tensor:
        """The same elements, in a tensor that does not keep a block on loan."""
        block = self._blocks.get(_memory(tensor))
        if block is None:
            return tensor.detach()
        return block.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class _Recording(TorchDispatchMode):
    def __init__(self, runner: Runner, pool: _Pool) -> None:
        super().__init__()
        self._runner = runner
        self._pool = pool
        self._steps: list[Callable[[], Any]] = []
        self._words: list[int] = []
        self._held: dict[int, Tensor] = {}  # what the launches point to outside the pool, by id

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first capture would spend seconds importing PyTorch's compiler."""
        return False

    def replay(self) -> None:
        with torch.inference_mode():
            for step in self._steps:
                step()

    def add_launch(self, words: list[int], tensors: list[Tensor]) -> None:
        self._words += words
        for tensor in tensors:
            if id(tensor) not in self._held and not self._pool.owns(tensor):
                self._held[id(tensor)] = tensor

    def end_program(self) -> None:
        if self._words:
            program, runner = array("q", [*self._words, 0]), self._runner
            self._steps.append(lambda: runner.run(program, torch.get_num_threads()))
            self._words = []

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten.lift_fresh.default:
            op = torch.ops.aten.clone.default  # a constant, which the work may go on to change
        if _reads_on_host(op, args):
            raise RuntimeError(f"{op} reads a tensor's contents on the host, so it cannot be captured")
        result = op(*args, **kwargs)
        if torch.Tag.inplace_view in op.tags:
            return result
        if op._schema.is_mutable:
            self._add_call(op, args, kwargs)
            return result
        outputs = [result] if isinstance(result, Tensor) else list(result or ())
        sources = {_memory(arg) for arg in args if isinstance(arg, Tensor)}
        if all(_memory(output) in sources for output in outputs):
            return result  # views

        homes = [self._pool.lend(output.dtype, output.numel()).view(output.shape).copy_(output) for output in outputs]
        writer, names = _out_form(op)
        if writer is None:
            self._add_call(_call_and_copy, (op, homes, *args), kwargs)
        else:
            self._add_call(writer, args, kwargs | dict(zip(names, homes, strict=True)))
        return homes[0] if isinstance(result, Tensor) else type(result)(homes)

    def _add_call(self, function: Callable[..., Any], args: tuple, kwargs: dict) -> None:
        self.end_program()
        args, kwargs = tree_map_only(Tensor, self._pool.alias, (args, kwargs))
        self._steps.append(functools.partial(function, *args, **kwargs))


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _reads_on_host(op: Any, args: tuple) -> bool:
    if op is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if op is torch.ops.aten.is_nonzero.default:
        return True
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _call_and_copy(op: Any, homes: list[Tensor], /, *args: Any, **kwargs: Any) -> None:
    for home, output in zip(homes, tree_leaves(op(*args, **kwargs)), strict=True):
        home.copy_(output)


@functools.cache
def _out_form(op: Any) -> tuple[Any, list[str]]:
    """The overload that takes the same arguments and writes into given tensors, and the names of those."""
    wanted = [(argument.name, str(argument.type)) for argument in op._schema.arguments]
    for overload in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()):
        arguments = overload._schema.arguments
        outputs = [argument for argument in arguments if argument.is_out]
        inputs = [(argument.name, str(argument.type)) for argument in arguments if not argument.is_out]
        if outputs and inputs == wanted and all(str(argument.type) == "Tensor" for argument in outputs):
            return overload, [argument.name for argument in outputs]
    return None, []
