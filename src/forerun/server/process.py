"""One model behind one port. Run as a module, it is a replica."""

import asyncio
import contextlib
import logging
import os
import resource
import signal
import socket
import sys
from typing import Any

from forerun.api.hosts import ProcessHost
from forerun.api.logs import start_logging
from forerun.errors import EngineError, LaunchError
from forerun.server.children import read_orders
from forerun.server.keys import Keys
from forerun.server.listener import DRAIN_SECONDS

_OPEN_FILES = 2**16  # The usual 1,024 are fewer than the requests that may wait.

logger = logging.getLogger("forerun")


def prepare_process(given: dict[str, Any]) -> None:
    start_logging(given, "info")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS may have a lower limit than the one that it reports.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def defer_sigterm() -> None:
    """On a node above 0, delay the exit after SIGTERM while node 0 drains, because its requests need every rank."""

    def schedule_exit(*_: object) -> None:
        for signal_number in signal.SIGTERM, signal.SIGALRM:
            signal.signal(signal_number, lambda *_: sys.exit(0))
        signal.alarm(DRAIN_SECONDS)
        logger.info("Waiting up to %d s for node 0 to shut down. A second SIGTERM exits now", DRAIN_SECONDS)

    signal.signal(signal.SIGTERM, schedule_exit)


def serve_model(given: dict[str, Any], listener: socket.socket, keys: Keys) -> None:
    with contextlib.ExitStack() as stack:
        host = ProcessHost(given, "info")
        stack.callback(host.stop, 0)
        if not given.get("trust_remote_code"):
            _do_without_torch()

        # These take seconds, which the core spends loading.
        from forerun.api.frontend import Frontend
        from forerun.server.app import make_app
        from forerun.server.run import serve

        frontend = Frontend(host)
        stack.callback(frontend.close)
        # Only the public port is announced with "Serving", for which scripts wait.
        greeting = "Ready" if given.get("dp_size", 1) > 1 else f"Serving {frontend.settings['served_model_name']}"
        asyncio.run(serve(make_app(frontend, keys), listener, frontend.dispatcher, greeting))


def _do_without_torch() -> None:
    """This process only tokenises, and transformers would load PyTorch, at 250 MB, merely because it is there."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # Python's way to make a module absent
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"


def _be_replica(given: dict[str, Any], keys: dict[str, Any], listener: int, cpus: list[int]) -> None:
    if cpus:
        os.sched_setaffinity(0, cpus)
    prepare_process(given)
    try:
        serve_model(given, socket.socket(fileno=listener), Keys(**keys))
    except (LaunchError, EngineError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _be_replica(**read_orders())
