"""How ranks find each other: rank 0 listens, and every other rank calls it."""

import contextlib
import ipaddress
import json
import logging
import socket
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

from forerun import __version__
from forerun.config.settings import OPTIONS
from forerun.errors import LaunchError

_RETRY_SECONDS = 0.2
_GREETING_SECONDS, _GREETING_BYTES = 5.0, 256
_LONGEST_WAIT = 1e6  # seconds; sockets and queues refuse much more

Address = tuple[str, int]

logger = logging.getLogger("forerun")


@dataclass(frozen=True)
class Spread:
    """The settings that are needed before the others can be resolved."""

    tp_size: int
    nnodes: int
    node_rank: int
    dist_init_addr: str | None
    dist_timeout: float
    watchdog_timeout: float

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        values = {name: given.get(name, OPTIONS[name].default) for name in cls.__dataclass_fields__}
        for name in "dist_timeout", "watchdog_timeout":
            values[name] = min(values[name], _LONGEST_WAIT)
        return cls(**values)

    @property
    def here(self) -> range:
        """The ranks on this machine."""
        each = self.tp_size // self.nnodes
        return range(self.node_rank * each, (self.node_rank + 1) * each)

    @property
    def address(self) -> Address:
        """Where rank 0 listens. On one machine that is any free port of the loopback."""
        if self.nnodes == 1:
            return "127.0.0.1", 0
        with contextlib.suppress(ValueError):
            parts = urlsplit(f"//{(self.dist_init_addr or '').strip().removeprefix('tcp://')}")
            if parts.hostname and parts.port:
                return parts.hostname, parts.port
        raise LaunchError(f"--dist-init-addr must be HOST:PORT or [IPv6]:PORT, not {self.dist_init_addr!r:.80}")


def open_listener(spread: Spread) -> socket.socket:
    host, port = spread.address
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        if ipaddress.ip_address(address[0]).is_unspecified:
            raise LaunchError(f"--dist-init-addr must name the address at which others reach this machine, not {host}")
        return socket.create_server(address, family=family, backlog=max(spread.tp_size, 128))
    except (OSError, UnicodeError) as error:
        raise LaunchError(f"Cannot listen for other ranks on {host} port {port} (--dist-init-addr): {error}") from None


def arrivals(listener: socket.socket, spread: Spread) -> Iterator[tuple[int, socket.socket]]:
    """Each other rank as it calls. The listener closes after the last."""
    awaited, deadline = set(range(1, spread.tp_size)), time.monotonic() + spread.dist_timeout
    if spread.nnodes > 1:
        logger.info("Waiting for the other machines' ranks on %s port %d", *listener.getsockname()[:2])
    with listener:
        while awaited:
            try:
                listener.settimeout(max(deadline - time.monotonic(), 1e-3))
                connection, _ = listener.accept()
            except TimeoutError:
                missing = ", ".join(map(str, sorted(awaited)))
                raise LaunchError(
                    f"Rank {missing} did not join in {spread.dist_timeout:g} s (--dist-timeout)"
                ) from None
            if (greeting := _read_greeting(connection)) is None:
                connection.close()
                continue
            if problem := _objection(greeting, spread, awaited):
                with connection, contextlib.suppress(OSError):
                    connection.sendall(json.dumps(["refused", problem]).encode() + b"\n")
                raise LaunchError(problem)
            awaited.remove(greeting["rank"])
            yield greeting["rank"], connection


def call(address: Address, rank: int, spread: Spread) -> socket.socket:
    """Machines may start in any order, so this keeps trying."""
    deadline = time.monotonic() + spread.dist_timeout
    while True:
        try:
            connection = socket.create_connection(address, _GREETING_SECONDS)
            connection.sendall(json.dumps(_greeting(rank, spread)).encode().ljust(_GREETING_BYTES))
            return connection
        except (OSError, UnicodeError) as error:
            if time.monotonic() > deadline or isinstance(error, UnicodeError):
                raise LaunchError(
                    f"Rank {rank} could not reach rank 0 on {address[0]} port {address[1]} "
                    f"in {spread.dist_timeout:g} s (--dist-timeout): {error}"
                ) from None
            time.sleep(_RETRY_SECONDS)


def _greeting(rank: int, spread: Spread) -> dict[str, Any]:
    return {"rank": rank, "Forerun": __version__, "--tp-size": spread.tp_size, "--nnodes": spread.nnodes}


def _read_greeting(connection: socket.socket) -> dict[str, Any] | None:
    """None if the caller is no rank, but a port scan or a client at the wrong port."""
    received, deadline = b"", time.monotonic() + _GREETING_SECONDS
    with contextlib.suppress(OSError, ValueError):
        while len(received) < _GREETING_BYTES:
            connection.settimeout(max(deadline - time.monotonic(), 1e-3))
            if not (more := connection.recv(_GREETING_BYTES - len(received))):
                return None
            received += more
        greeting = json.loads(received)
        if isinstance(greeting, dict) and "Forerun" in greeting and isinstance(greeting.get("rank"), int):
            return greeting
    return None


def _objection(greeting: dict[str, Any], spread: Spread, awaited: set[int]) -> str | None:
    rank = greeting["rank"]
    for name, own in _greeting(rank, spread).items():
        if greeting.get(name) != own:
            return f"Rank {rank} has {name} {greeting.get(name)!r}, and rank 0 has {own!r}"
    if rank not in awaited:
        return f"Rank {rank} joined twice. Each machine needs a --node-rank of its own"
    return None
