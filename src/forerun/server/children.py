"""Processes that end with their parent, and get their orders through a pipe, so that no key is in a command line."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import IO, Any

_COLOUR = re.compile(r"\x1b\[[\d;]*m")  # The router colours its lines wherever they go.


class Child:
    """Runs a module that calls `read_orders`. Each line of its output goes to the log, under its name."""

    def __init__(self, name: str, module: str, orders: dict[str, Any], sockets: Sequence[int] = ()) -> None:
        self.name = name
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=sockets,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,  # Ctrl-C is for the parent, which stops its children in order.
        )
        assert self.process.stdin is not None
        self._lifeline = self.process.stdin
        self._lifeline.write(json.dumps(orders).encode() + b"\n")
        self._lifeline.flush()
        self._relay = threading.Thread(target=self._copy, args=(self.process.stdout,), daemon=True)
        self._relay.start()

    @property
    def ending(self) -> str | None:
        """How it ended, if it has."""
        if (status := self.process.poll()) is None:
            return None
        return f"{self.name} " + (f"was killed by signal {-status}" if status < 0 else f"exited with status {status}")

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._lifeline.close()
        self._relay.join(5)  # for its last words

    def _copy(self, output: IO[bytes]) -> None:
        with output:
            for line in output:
                sys.stderr.write(f"[{self.name}] {_COLOUR.sub('', line.decode(errors='replace'))}")


def read_orders() -> dict[str, Any]:
    """A child's first act. From here on it dies with its parent, however the parent ends."""
    # A supervisor may signal every process of the service, and the parent needs its children while it drains.
    # Ignoring the signals would not do: uvicorn and the router install their own handlers.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
    orders = json.loads(sys.stdin.buffer.readline())
    if os.fork() == 0:  # A thread could not keep watch, since the router never lets go of the interpreter.
        os.closerange(1, os.sysconf("SC_OPEN_MAX"))
        sys.stdin.buffer.read()
        os.killpg(0, signal.SIGKILL)
    return orders
