"""Moving tensors between ranks with torch.distributed, in ways that our graphs can record."""

import contextlib
import ipaddress
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from forerun.errors import EngineError

# A failed transfer is the effect of a lost rank. In this time the process hears which, and ends with that for a reason.
_INQUEST_SECONDS = 2.0


class Membership(NamedTuple):
    store: dist.Store
    rank: int
    size: int
    address: str  # the only one that this rank may listen on
    timeout: timedelta


def host_store(address: str, timeout: timedelta) -> dist.TCPStore:
    """Left to make its own socket, the store would listen on every address."""
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port = listener.getsockname()[1]
    return dist.TCPStore(address, port, is_master=True, timeout=timeout, master_listen_fd=listener.detach())


class CpuCollectives:
    """Gloo, behind PyTorch operators, which a CPU graph records like any others.

    Each rank sends straight to every other. Gloo's own all-gather goes round a ring, on a further thread.
    """

    def __init__(self, member: Membership) -> None:
        gloo: Any = dist.ProcessGroupGloo  # its options have no public form
        with _unhurried_threads():
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname=member.address)]
            options._threads, options._timeout = 1, member.timeout
            self._group = gloo(member.store, member.rank, member.size, options)
        self._rank, self._others = member.rank, [rank for rank in range(member.size) if rank != member.rank]
        self._library = torch.library.Library("forerun", "DEF")
        self.all_gather = self._operator("all_gather", "(Tensor(a!) every, Tensor own) -> ()", self._all_gather)
        self.broadcast = self._operator("broadcast", "(Tensor(a!) tensor) -> ()", self._broadcast)

    def _operator(self, name: str, schema: str, function: Callable[..., None]) -> Callable[..., None]:
        def run(*tensors: Tensor) -> None:
            try:
                function(*tensors)
            except RuntimeError as error:
                time.sleep(_INQUEST_SECONDS)
                raise EngineError(f"the ranks could not exchange a tensor: {error}") from error

        self._library.define(name + schema)
        self._library.impl(name, run, "CPU")
        return getattr(torch.ops.forerun, name).default

    def _all_gather(self, every: Tensor, own: Tensor) -> None:
        transfers = [self._group.recv([every[rank]], rank, 0) for rank in self._others]
        transfers += [self._group.send([own], rank, 0) for rank in self._others]
        every[self._rank : self._rank + 1] = own
        for transfer in transfers:
            transfer.wait()

    def _broadcast(self, tensor: Tensor) -> None:
        if self._rank:
            self._group.recv([tensor], 0, 0).wait()
            return
        for transfer in [self._group.send([tensor], rank, 0) for rank in self._others]:
            transfer.wait()


class DeviceCollectives:
    """The device's own library: NCCL for CUDA. It queues its kernels on the current stream, so they can be captured."""

    def __init__(self, member: Membership, device: torch.device) -> None:
        backend = dist.get_default_backend_for_device(device)
        os.environ.setdefault(f"{backend.upper()}_SOCKET_IFNAME", f"={_interface(member.address)}")  # = is "exactly"
        os.environ.setdefault("NCCL_SOCKET_FAMILY", "AF_INET6" if ":" in member.address else "AF_INET")
        dist.init_process_group(
            backend, timeout=member.timeout, world_size=member.size, rank=member.rank, store=member.store
        )
        # The first is the name from PyTorch 2.13 on.
        self.all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        # Buffers are allocated at first use, which must come before the free memory is measured.
        own = torch.zeros(1 << 20, device=device)
        self.all_gather(own.repeat(member.size), own)
        self.broadcast(own)

    def broadcast(self, tensor: Tensor) -> None:
        dist.broadcast(tensor, 0)


@contextlib.contextmanager
def _unhurried_threads() -> Iterator[None]:
    """Threads that start meanwhile will not take a core from a running thread when they wake.

    Gloo's socket thread spins for a lock that a sender holds. If it has taken that sender's core, a whole time slice
    is lost, and a transfer takes milliseconds.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _interface(address: str) -> str:
    """The name of the network interface that has this address."""
    wanted = ipaddress.ip_address(address.partition("%")[0])
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family in (socket.AF_INET, socket.AF_INET6):
                found = ipaddress.ip_address(entry.address.partition("%")[0])
                if found == wanted or (found.is_loopback and wanted.is_loopback):
                    return name
    raise EngineError(f"no network interface has the address {address}")
