"""The process that a core runs in, under a server or as one of several ranks. Commands come on standard input."""

import contextlib
import gc
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from queue import SimpleQueue
from typing import TYPE_CHECKING, NoReturn

from forerun.api import meeting, wire
from forerun.api.hosts import Orders
from forerun.api.logs import start_logging
from forerun.api.pump import Message, run_core
from forerun.runtime.ranks import Ranks

if TYPE_CHECKING:
    from forerun.api.mirror import Leader
    from forerun.api.team import Team
    from forerun.engine.core import Core

logger = logging.getLogger("forerun")


class Worker:
    def __init__(self, orders: Orders) -> None:
        self._orders, self._spread = orders, meeting.Spread.of(orders.given)
        for file in filter(None, (orders.events, orders.listener)):
            os.set_inheritable(file, False)  # A compiler that the core starts must not hold them open.
        self._sink = None if orders.events is None else os.fdopen(orders.events, "wb")
        self._team: Team | None = None
        self._ending = threading.Lock()

    def load(self) -> "Core | Leader":
        """On a rank above 0 this follows rank 0, and returns nothing."""
        if self._spread.tp_size == 1:
            return self._load_core(Ranks())
        from forerun.api.mirror import Leader, follow_leader

        team = self._join()
        core = self._load_core(team)
        team.begin_serving()
        if team.rank:
            logger.info("Rank %d is following rank 0", team.rank)
            self._write(("following", None))
            follow_leader(core, team)
        return Leader(core, team)

    def emit(self, event: Message) -> None:
        kind, body = event
        if kind not in ("refused", "stopped"):
            self._write(event)
        elif self._team and body:
            self._end((kind, f"{'Rank' if kind == 'refused' else 'rank'} {self._team.rank}: {body}"))
        else:
            self._end(event)

    def _join(self) -> "Team":
        from forerun.api.team import Team

        orders, spread = self._orders, self._spread
        team = self._team = Team(orders.rank, spread, self._end)
        if orders.listener is None:
            team.add(0, meeting.call((orders.address[0], orders.address[1]), orders.rank, spread))
        else:
            for rank, connection in meeting.arrivals(socket.socket(fileno=orders.listener), spread):
                team.add(rank, connection)
        return team

    def _load_core(self, ranks: Ranks) -> "Core":
        from forerun.engine.core import Core

        core = Core(self._orders.given, ranks)
        core.expect_grammars()
        gc.freeze()  # so that a full collection does not stall a step
        return core

    def _end(self, last: Message) -> NoReturn:
        """From any thread. The first to come has the last word."""
        with self._ending:
            if self._team:
                self._team.take_leave(last)
            self._write(last)
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            os._exit(0)  # Unloading PyTorch would only keep the server waiting.

    def _write(self, event: Message) -> None:
        if self._sink:
            try:
                self._sink.write(wire.encode(event))
                self._sink.flush()
            except BrokenPipeError:
                os._exit(1)


def main() -> None:
    # A supervisor may signal every process of the service. The parent drains its requests and then stops this one.
    for signal_number in signal.SIGTERM, signal.SIGINT:
        signal.signal(signal_number, signal.SIG_IGN)
    # Nothing that this process runs may read the commands, or hold their pipe open.
    incoming = wire.messages(os.fdopen(os.dup(0), "rb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    orders = Orders(*next(incoming)[1])
    start_logging(orders.given, orders.log_level)
    if orders.events is None:
        logger.setLevel(logging.ERROR)  # A machine's first rank says all that the others would.
    commands: SimpleQueue[Message] = SimpleQueue()
    threading.Thread(target=_read, args=(incoming, commands), daemon=True).start()
    worker = Worker(orders)
    run_core(worker.load, commands, worker.emit)


def _read(incoming: Iterator[Message], commands: SimpleQueue[Message]) -> None:
    try:
        for command in incoming:
            commands.put(command)
    finally:
        os._exit(1)  # The server is gone. Leave even if the core is loading or stuck.


if __name__ == "__main__":
    main()
