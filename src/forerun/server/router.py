"""SGLang's router, as the one that chooses a replica for each request. Run as a module, it is the router's process.

The router rewrites what passes through it, dropping the fields that it does not know, and buffers streams without
limit. So it gets only a ticket, with the text of the prompt. Its workers are stand-ins in this process, one for each
replica. The stand-in that receives a ticket has its replica serve the request, and answers the router when that is
over, so the router's counts of load are true.
"""

import asyncio
import contextlib
import logging
import os
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import aiohttp
from aiohttp import web

from forerun.server.children import Child, read_orders
from forerun.server.listener import BACKLOG, LOOPBACK, MAX_BODY_BYTES, bind, url_of

# Serves a request on the replica with that URL. False means that nothing was sent to it, so another may be tried.
Errand = Callable[[str], Awaitable[bool]]

_UNHEARD = logging.Logger("stand-ins", logging.CRITICAL)

_SETTINGS = {
    "log_level": "error",
    "host": LOOPBACK,
    "prometheus_host": LOOPBACK,
    "history_backend": "none",
    "cors_allowed_origins": ["none"],  # No page has this origin, and an empty list would admit them all.
    "request_timeout_secs": 7 * 24 * 3600,  # It covers a whole answer, and replicas have watchdogs.
    "worker_startup_check_interval": 1,
    # Follow cached prefixes only while loads are close, since speculation gains most in small batches.
    "policy": "cache_aware",
    "balance_abs_threshold": 1,
    # A stand-in fails only if its replica is lost, so the first retry should go elsewhere.
    "cb_failure_threshold": 1,
    "cb_timeout_duration_secs": 5,
    "health_check_interval_secs": 2,
}


class Router(Child):
    def __init__(self, replicas: Sequence[str], session: aiohttp.ClientSession) -> None:
        self._replicas = replicas
        self._session = session
        self._choices: dict[str, asyncio.Queue[tuple[str, asyncio.Future[bool]] | None]] = {}  # by ticket
        self._stand_ins = bind(LOOPBACK, 0)
        self._stand_ins.listen(BACKLOG)
        with bind(LOOPBACK, 0) as own, bind(LOOPBACK, 0) as metrics:  # Its metrics cannot be turned off.
            port, metrics_port = own.getsockname()[1], metrics.getsockname()[1]
        self._url, self.metrics_url = url_of(LOOPBACK, port), url_of(LOOPBACK, metrics_port)
        key = secrets.token_urlsafe()  # Whoever could add a worker would read prompts.
        self._headers = {"Authorization": f"Bearer {key}"}
        arguments = {
            "worker_urls": [f"{url_of(*self._stand_ins.getsockname())}/{index}" for index in range(len(replicas))],
            "port": port,
            "prometheus_port": metrics_port,
            "api_key": key,
            "control_plane_api_keys": [("admin", "admin", key, "admin")],
        }
        super().__init__("router", __name__, _SETTINGS | arguments)

    @contextlib.asynccontextmanager
    async def standing_in(self) -> AsyncIterator[None]:
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        for index, url in enumerate(self._replicas):
            app.router.add_get(f"/{index}/health", partial(self._health, url))
            app.router.add_post(f"/{index}/v1/completions", partial(self._redeem, url))
        # It would log the router's tries of gRPC as errors.
        runner = web.AppRunner(app, access_log=None, logger=_UNHEARD, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.SockSite(runner, self._stand_ins, backlog=BACKLOG).start()
            yield
        finally:
            await runner.cleanup()

    async def ready(self) -> bool:
        try:
            async with self._session.get(f"{self._url}/workers", headers=self._headers) as reply:
                return sum(worker["is_healthy"] for worker in (await reply.json())["workers"]) == len(self._replicas)
        except aiohttp.ClientError:
            return False

    async def assign(self, errand: Errand, prompt: str) -> bool:
        """Run the errand on the replica that the router chooses, and on its next choice if that one is lost.

        Return False if no replica that it chose could be reached.
        """
        ticket = secrets.token_urlsafe()
        choices = self._choices[ticket] = asyncio.Queue()
        sending = asyncio.create_task(self._send(ticket, prompt))
        try:
            while choice := await choices.get():
                url, outcome = choice
                served = True  # A fault of our own is not the replica's.
                try:
                    if served := await errand(url):
                        return True
                finally:
                    outcome.set_result(served)
            return False
        finally:
            await sending

    async def _send(self, ticket: str, prompt: str) -> None:
        body = {"model": "unknown", "prompt": prompt, "ticket": ticket}  # This route alone keeps unknown fields.
        try:
            with contextlib.suppress(aiohttp.ClientError):
                async with self._session.post(f"{self._url}/v1/completions", json=body, headers=self._headers) as reply:
                    await reply.read()
        finally:
            self._choices.pop(ticket).put_nowait(None)

    async def _redeem(self, url: str, request: web.Request) -> web.Response:
        if (choices := self._choices.get((await request.json())["ticket"])) is None:
            raise web.HTTPNotFound
        outcome = asyncio.get_running_loop().create_future()
        choices.put_nowait((url, outcome))
        return web.Response(status=200 if await asyncio.shield(outcome) else 503)

    async def _health(self, url: str, request: web.Request) -> web.Response:
        try:
            async with self._session.get(f"{url}/health") as reply:
                return web.Response(status=reply.status)
        except aiohttp.ClientError:
            return web.Response(status=503)


def _route(arguments: dict[str, Any]) -> None:
    os.environ["NO_PROXY"] = "*"  # It would send prompts by way of $HTTP_PROXY.
    from sglang_router.router import Router
    from sglang_router.router_args import RouterArgs

    Router.from_args(RouterArgs(**arguments)).start()


if __name__ == "__main__":
    _route(read_orders())
