"""One rank of several: its connections to the others, and noticing when one of them is lost.

Rank 0 has a connection to each other rank, which carries the messages of `wire`. Threads listen to them
and send a beat, so a rank hears of a failure even while its own work is stuck in a collective.
"""

import contextlib
import io
import socket
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from functools import reduce
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed import TCPStore

from forerun.api import wire
from forerun.api.meeting import Spread
from forerun.api.pump import Message
from forerun.api.watchdog import WatchdogTimer, get_heartbeat_timeout
from forerun.errors import EngineError, LaunchError
from forerun.runtime.collectives import CpuCollectives, DeviceCollectives, Membership, host_store
from forerun.runtime.ranks import Ranks, Value

_BEAT_SECONDS = 0.5


class _Link(io.RawIOBase):
    """A connection whose transfers raise TimeoutError after `timeout_seconds` without progress, excluding pauses."""

    def __init__(self, connection: socket.socket, timeout_seconds: float) -> None:
        self.connection = connection
        self.inbox: SimpleQueue[Message] = SimpleQueue()
        self.set_timeout(timeout_seconds)

    def set_timeout(self, timeout_seconds: float) -> None:
        self.timeout_seconds = timeout_seconds
        self.connection.settimeout(WatchdogTimer(timeout_seconds).interval_seconds)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._transfer_bytes(self.connection.recv_into, buffer)

    def _transfer_bytes(self, operation: Callable[[Any], int], buffer: Any) -> int:
        timer = WatchdogTimer(self.timeout_seconds)
        while not timer.expired:
            try:
                return operation(buffer)
            except TimeoutError:
                timer.count_interval()
            if timer.timeout_seconds != self.timeout_seconds:  # Another thread has called `set_timeout`.
                timer = WatchdogTimer(self.timeout_seconds)
        raise TimeoutError

    def send(self, piece: bytes) -> None:
        try:
            unsent = memoryview(piece)
            while unsent:
                unsent = unsent[self._transfer_bytes(self.connection.send, unsent) :]
        except OSError:
            # Half a message may have gone. The listening thread says why, after any last words that have come.
            with contextlib.suppress(OSError):
                self.connection.shutdown(socket.SHUT_RDWR)


class Team(Ranks):
    def __init__(self, rank: int, spread: Spread, end: Callable[[Message], NoReturn]) -> None:
        """`end` is called from another thread with the last event, once the ranks cannot go on or are done."""
        self.rank, self.size, self.local = rank, spread.tp_size, spread.here.index(rank)
        self._spread, self._end = spread, end
        self._links: dict[int, _Link] = {}
        self._serving = False
        self._sending = threading.Lock()
        threading.Thread(target=self._beat, name="forerun-beat", daemon=True).start()

    def add(self, rank: int, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self._sending:
            self._links[rank] = link = _Link(connection, self._spread.dist_timeout)
        threading.Thread(target=self._listen, args=(rank, link), name="forerun-listen", daemon=True).start()

    def begin_serving(self) -> None:
        """Waits until every rank is ready. From then on, a rank may not fall silent for long."""
        self.poll("ready", None)
        self._serving = True
        for link in self._links.values():
            link.set_timeout(get_heartbeat_timeout(self._spread.watchdog_timeout))

    def send(self, message: Message) -> None:
        """From rank 0 to all the others, or from another to rank 0."""
        with self._sending:
            for piece in wire.pieces(message):
                for link in self._links.values():
                    link.send(piece)

    def receive(self) -> Message:
        """Rank 0's next message, however long it is idle."""
        return self._links[0].inbox.get()

    def take_leave(self, last: Message) -> None:
        """Pass the last event on, to those that can take it at once. Nothing can be sent after it."""
        if self._sending.acquire(timeout=_BEAT_SECONDS):
            for link in self._links.values():
                link.set_timeout(_BEAT_SECONDS)
                link.send(wire.encode(last))

    def connect(self, device: torch.device) -> None:
        spread, link = self._spread, next(iter(self._links.values()))
        address = link.connection.getsockname()[0]
        # Compiling a kernel can keep a rank waiting in a collective. Other means notice a lost rank sooner.
        timeout = timedelta(seconds=max(spread.dist_timeout, spread.watchdog_timeout))
        store = None if self.rank else host_store(address, timeout)
        port = self.decide("store", store.port if store else 0)
        store = store or TCPStore(link.connection.getpeername()[0], port, timeout=timeout)
        member = self._member = Membership(store, self.rank, self.size, address, timeout)  # keeps the store open
        self._collectives = CpuCollectives(member) if device.type == "cpu" else DeviceCollectives(member, device)

    def gather(self, parts: Tensor) -> Tensor:
        # One addition after another, since the order of `sum` follows the shape.
        own = reduce(torch.add, parts.split(1)).contiguous()
        every = own.new_empty(self.size, *own.shape[1:])
        self._collectives.all_gather(every, own)
        return every

    def adopt(self, *tensors: Tensor) -> None:
        if len(tensors) == 1:
            self._collectives.broadcast(tensors[0])
            return
        packed = torch.cat([tensor.view(-1) for tensor in tensors])
        self._collectives.broadcast(packed)
        if self.rank:
            for tensor, values in zip(tensors, packed.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.view(-1).copy_(values)

    def decide(self, topic: str, value: Value) -> Value:
        if self.rank:
            return self._expect(0, topic)
        self.send(("value", (topic, value)))
        return value

    def poll(self, topic: str, value: Any) -> list[Any]:
        if self.rank:
            self.send(("value", (topic, value)))
            return self._expect(0, topic)
        return self.decide(topic, [value, *(self._expect(rank, topic) for rank in range(1, self.size))])

    def _expect(self, rank: int, topic: str) -> Any:
        timeout = self._spread.dist_timeout
        try:
            kind, body = self._links[rank].inbox.get(timeout=None if self._serving else timeout)
        except Empty:
            raise LaunchError(f"Rank {rank} was not ready in {timeout:g} s (--dist-timeout)") from None
        found = body[0] if kind == "value" else kind
        if found != topic:
            raise EngineError(f"the ranks are out of step: rank {rank} is at {found}, and rank {self.rank} at {topic}")
        return body[1]

    def _beat(self) -> None:
        while True:
            time.sleep(_BEAT_SECONDS)
            self.send(("beat", None))

    def _listen(self, rank: int, link: _Link) -> None:
        why = "its connection closed"
        try:
            with io.BufferedReader(link) as source:
                for kind, body in wire.messages(source):
                    if kind in ("stopped", "refused"):
                        self._end((kind, body))
                    if kind != "beat":
                        link.inbox.put((kind, body))
        except TimeoutError:
            why = f"it was silent for {link.timeout_seconds:g} s"
        except ConnectionError:
            pass
        except Exception as error:  # Whatever it is, nobody would be listening any more.
            why = f"{type(error).__name__}: {error}"
        self._end(("stopped", f"rank {rank} was lost: {why}"))
