"""Running an HTTP server until it is told to stop."""

import asyncio
import gc
import logging
import socket
import sys
import time
from typing import Protocol

import uvicorn
from starlette.types import ASGIApp

from forerun.errors import EngineError
from forerun.server.connections import HeaderTimeoutProtocol
from forerun.server.listener import BACKLOG, DRAIN_SECONDS, listen

KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that none reuses one as it closes
FAREWELL_SECONDS = 2  # for clients to read their errors
# The event loop waits this long for the GIL after each system call while a thread prepares a large request.
SWITCH_INTERVAL_SECONDS = 0.0005

logger = logging.getLogger("forerun")


class Engines(Protocol):
    """What is behind a server: one engine, or replicas."""

    @property
    def failure(self) -> str | None:
        """Why no request can be served any more."""

    def close(self) -> None:
        """Running requests get an error."""


class DrainingServer(uvicorn.Server):
    """Requests that outlast the drain, or a second Ctrl-C, get an error. Uvicorn alone would cut them off."""

    def __init__(self, config: uvicorn.Config, engines: Engines) -> None:
        super().__init__(config)
        self._engines = engines
        self.lost: str | None = None  # why the engines stopped by themselves

    async def on_tick(self, counter: int) -> bool:
        self.lost = self._engines.failure
        return await super().on_tick(counter) or self.lost is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.tasks and not self.lost:
            logger.info("Finishing running requests, for up to %d s. Ctrl-C ends them now", DRAIN_SECONDS)
        closing = asyncio.create_task(super().shutdown(sockets))
        deadline = time.monotonic() + DRAIN_SECONDS
        while not (closing.done() or self.force_exit or self._engines.failure) and time.monotonic() < deadline:
            await asyncio.wait([closing], timeout=0.1)
        await asyncio.to_thread(self._engines.close)
        await asyncio.wait([closing, *self.server_state.tasks], timeout=FAREWELL_SECONDS)


async def serve(app: ASGIApp, listener: socket.socket, engines: Engines, greeting: str) -> None:
    """SIGINT or SIGTERM lets running requests finish, and is then raised again. A lost engine is an error."""
    config = uvicorn.Config(
        app,
        http=HeaderTimeoutProtocol,  # It uses h11, which bounds the size of headers; httptools does not.
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS + FAREWELL_SECONDS,
    )
    config.load()
    gc.freeze()  # A full collection would otherwise walk every imported object, and stall every stream.
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    logger.info("%s at %s", greeting, listen(listener))
    server = DrainingServer(config, engines)
    await server.serve(sockets=[listener])
    if server.lost:
        raise EngineError(server.lost)
