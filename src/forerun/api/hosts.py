"""Where a core runs: in a thread of this process, or in a process of its own for each rank."""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from forerun.api import wire
from forerun.api.meeting import Address, Spread, open_listener
from forerun.api.pump import Emit, Message, run_core
from forerun.errors import EngineError, LaunchError

if TYPE_CHECKING:
    from forerun.engine.core import Core

_LAST_WORDS_SECONDS = 2.0


class Orders(NamedTuple):
    """What a rank's process is told first."""

    given: dict[str, Any]
    log_level: str
    rank: int
    address: Address  # of rank 0
    # Files that it inherits: the first of a machine has a pipe, and rank 0 of several a socket.
    events: int | None
    listener: int | None


class Host(Protocol):
    # Putting never blocks and takes no lock, so a finaliser or an event loop may do it.
    commands: SimpleQueue[Message]

    def start(self, deliver: Emit) -> None:
        """Begin passing the core's events to `deliver`, from one thread."""

    def stop(self, patience: float) -> None:
        """Close the core, and wait up to that many seconds for it."""


class ThreadHost:
    def __init__(self, load: Callable[[], "Core"]) -> None:
        self.commands: SimpleQueue[Message] = SimpleQueue()
        self._load = load

    def start(self, deliver: Emit) -> None:
        self._thread = threading.Thread(
            target=run_core, args=(self._load, self.commands, deliver), name="forerun-core", daemon=True
        )
        self._thread.start()

    def stop(self, patience: float) -> None:
        self.commands.put(("close", None))
        if self._thread is not threading.current_thread():
            self._thread.join(patience)


class ProcessHost:
    """A process for each of this machine's ranks, which start loading as soon as this is made.

    Commands and events pass through the first. Each leaves when its pipe from here closes, so none outlives this
    process; and when the first has left, the rest are killed.
    """

    def __init__(self, given: dict[str, Any], log_level: str) -> None:
        self.commands: SimpleQueue[Message] = SimpleQueue()
        spread = Spread.of(given)
        self._ranks, self._alone = spread.here, spread.tp_size == 1
        self._loss: str | None = None
        with contextlib.ExitStack() as stack:
            address, listener = spread.address, None
            if spread.tp_size > 1 and spread.node_rank == 0:
                meeting = stack.enter_context(open_listener(spread))
                address, listener = meeting.getsockname()[:2], meeting.fileno()
            self._events, their_events = os.pipe()
            stack.callback(os.close, their_events)
            orders = Orders(given, log_level, self._ranks[0], address, their_events, listener)
            others = orders._replace(events=None, listener=None)
            self._processes = [_spawn(orders), *(_spawn(others._replace(rank=rank)) for rank in self._ranks[1:])]
        self.process = self._processes[0]
        threading.Thread(target=self._write, name="forerun-commands", daemon=True).start()
        for rank, process in zip(self._ranks[1:], self._processes[1:], strict=True):
            threading.Thread(target=self._mind, args=(rank, process), name="forerun-rank", daemon=True).start()

    def start(self, deliver: Emit) -> None:
        threading.Thread(target=self._read, args=(deliver,), name="forerun-events", daemon=True).start()

    def stop(self, patience: float) -> None:
        self.commands.put(("close", None))
        self._end(patience)

    def _end(self, patience: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()

    def _write(self) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError), self.process.stdin as sink:
            kind = ""
            while kind != "close":
                kind, body = self.commands.get()
                sink.writelines(wire.pieces((kind, body)))
                sink.flush()
            self.process.wait()  # Closing the pipe sooner would tell it that the server has died.

    def _mind(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        """The other ranks cannot miss one that has not joined them yet."""
        assert process.stdin
        with contextlib.suppress(BrokenPipeError), process.stdin:
            status = process.wait()
        if status and self.process.returncode is None:
            self._loss = self._loss or f"the process of rank {rank} {_fate(status)}"
            self._end(_LAST_WORDS_SECONDS)

    def _read(self, deliver: Emit) -> None:
        with os.fdopen(self._events, "rb") as source:
            for event in wire.messages(source):
                deliver(event)
        status = self.process.wait()
        self._end(0)
        whose = "its process" if self._alone else f"the process of rank {self._ranks[0]}"
        deliver(("stopped", self._loss or f"{whose} {_fate(status)}"))


def follow(given: dict[str, Any], on_ready: Callable[[], None]) -> None:
    """Run the ranks of a machine other than the first, until that one shuts down.

    `on_ready` is called on this thread when all ranks have loaded.
    """
    host, events = ProcessHost(given, "info"), SimpleQueue[Message]()
    try:
        host.start(events.put)
        kind, why = events.get()
        if kind == "following":
            on_ready()
            kind, why = events.get()
    finally:
        host.stop(0)
    if kind == "refused":
        raise LaunchError(why)
    if why is not None:
        raise EngineError(f"The engine has stopped: {why}")


def _spawn(orders: Orders) -> subprocess.Popen[bytes]:
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "forerun.api.worker"],
        stdin=subprocess.PIPE,
        pass_fds=[file for file in (orders.events, orders.listener) if file is not None],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        process_group=0,  # Ctrl-C is for the server, which finishes its requests first.
    )
    assert process.stdin
    with contextlib.suppress(BrokenPipeError):
        process.stdin.write(wire.encode(("load", orders)))
        process.stdin.flush()
    return process


def _fate(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
