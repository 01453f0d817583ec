"""The processes that torchrun starts. Each holds the whole target and trains on its own share of the data.

Only the first reads and writes the output, so the machines need no common disk.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from forerun.errors import LaunchError

Value = TypeVar("Value")

_PATIENCE = timedelta(hours=2)  # one process may still be downloading the target


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1  # of those on this machine

    @classmethod
    def from_environment(cls) -> "Team":
        if "WORLD_SIZE" not in os.environ or "RANK" not in os.environ:
            return cls()
        names = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
        return cls(*(int(os.environ.get(name, default)) for name, default in names.items()))

    @contextmanager
    def joined(self, device: torch.device) -> Iterator[None]:
        if self.size == 1:
            yield
            return
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
        try:
            yield
        finally:
            distributed.destroy_process_group()

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text, flush=True)

    def share(self, items: list[Value]) -> list[Value]:
        return items[self.rank :: self.size]

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def first(self, work: Callable[[], Value]) -> Value:
        """The first process does the work. All get its result, or its error."""
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [work()]
            except LaunchError as error:
                outcome = [error]
        if self.size > 1:
            distributed.broadcast_object_list(outcome, 0)
        if isinstance(outcome[0], LaunchError):
            raise outcome[0]
        return outcome[0]

    def copy_first(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            distributed.broadcast(tensor.detach(), 0)

    def add_up(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            for pending in [distributed.all_reduce(tensor, async_op=True) for tensor in tensors]:
                pending.wait()
