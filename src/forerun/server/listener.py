"""The server's socket and its limits. It imports nothing heavy, so that a busy port is reported at once."""

import contextlib
import socket
import sys
from collections.abc import Iterator

from forerun.errors import LaunchError

LOOPBACK = "127.0.0.1"
BACKLOG = 2048
MAX_BODY_BYTES = 16 * 2**20
DRAIN_SECONDS = 30  # for running requests to finish after SIGTERM or SIGINT
SILENT_SECONDS = 120  # after which a client that acknowledges nothing, or reads nothing, is dropped


def bind(host: str, port: int) -> socket.socket:
    """Clients are refused until `listen`, so none waits on a model that is still loading."""
    with _explained(host, port):
        # IPv4 first, where a name has both. Only a socket whose protocol is given as TCP gets TCP_NODELAY from asyncio.
        family, kind, protocol, _, address = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM))
        listener = socket.socket(family, kind, protocol)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if sys.platform == "linux":  # Connections inherit these.
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, SILENT_SECONDS // 2)
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SILENT_SECONDS * 1000)
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    return listener


def listen(listener: socket.socket) -> str:
    """Returns the server's URL."""
    host, port = listener.getsockname()[:2]
    with _explained(host, port):
        listener.listen(BACKLOG)
    return url_of(host, port)


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.contextmanager
def _explained(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise LaunchError(f"Cannot listen on {host} port {port}: {error}. Choose another --port or --host") from None
