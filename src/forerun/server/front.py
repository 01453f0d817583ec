"""The public port of several replicas. A request reaches its replica as it was sent, and the reply returns unread."""

import asyncio
import contextlib
import io
import json
from collections.abc import Callable
from types import SimpleNamespace
from typing import Protocol

import aiohttp
from fastapi import FastAPI, HTTPException, Request, Response
from starlette.types import Receive, Scope, Send
from yarl import URL  # which is aiohttp's own

from forerun.errors import EngineError
from forerun.server.dialects import dialect_of
from forerun.server.guards import add_guards, departure
from forerun.server.joins import JOINS
from forerun.server.json_limits import parse_json
from forerun.server.keys import HEALTH_PATHS, MANAGEMENT_PATHS, Keys
from forerun.server.origins import HostPolicy
from forerun.server.preparation import Preparer
from forerun.server.router import Errand
from forerun.server.uploads import release_upload

MAX_ROUTED_CHARACTERS = 2**20

_POLL_SECONDS = 0.1
_REPLICA_LOST = "The engine has stopped: this request's replica was lost or shut down"
_PASSED_ON = ("host", "content-type", "authorization", "x-api-key")
_NOT_PASSED_BACK = (b"connection", b"date", b"server", b"transfer-encoding")
# In the order in which they reach a prompt. With the salt first, tenants do not draw each other to a replica.
_PROMPT_FIELDS = ("cache_salt", "tools", "system", "messages", "prompt", "text", "input_ids")


class Replicas(Protocol):
    @property
    def urls(self) -> dict[int, str]:
        """Of those that are still serving, by their numbers."""

    @property
    def responsive_urls(self) -> dict[int, str]:
        """`urls` without the replicas that have stopped answering health checks, unless all have."""

    async def assign(self, errand: Errand, prompt: str) -> None: ...


def open_session() -> aiohttp.ClientSession:
    """Return a session that calls `trace_request_ctx["on_sent"]`, if given, when it starts to send a request."""

    async def notify_sent(session: aiohttp.ClientSession, context: SimpleNamespace, params: object) -> None:
        if context.trace_request_ctx:
            context.trace_request_ctx["on_sent"]()

    tracing = aiohttp.TraceConfig()
    tracing.on_request_headers_sent.append(notify_sent)
    connector = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(), trace_configs=[tracing])


def make_front(replicas: Replicas, session: aiohttp.ClientSession, keys: Keys, hosts: HostPolicy) -> FastAPI:
    preparer = Preparer()

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        if not scope["raw_path"].startswith(b"/"):
            raise HTTPException(404)
        request = Request(scope, receive)
        relay = Relay(request, await request.body(), send, session)
        if scope["path"] in HEALTH_PATHS:
            await (await relay.first_success(replicas.urls))(scope, receive, send)
        elif scope["path"] in MANAGEMENT_PATHS:  # An unresponsive replica may recover, so it must not miss a change.
            await (await relay.joined(lambda: replicas.urls))(scope, receive, send)
        elif scope["path"] in JOINS:
            await (await relay.joined(lambda: replicas.responsive_urls))(scope, receive, send)
        else:
            prompt = await preparer.parse_body(_prompt, await request.body())
            release_upload(scope)
            await replicas.assign(relay.serve, prompt)

    app = FastAPI(openapi_url=None)
    app.router.default = route
    add_guards(app, keys, hosts)
    return app


class Relay:
    """One request, which may be put to any replica."""

    def __init__(self, request: Request, body: bytes, send: Send, session: aiohttp.ClientSession) -> None:
        self._request = request
        self._body = body
        self._send = send
        self._session = session
        self._was_sent = False

    async def serve(self, url: str) -> bool:
        """Return False if the replica could not be reached, so that no part of the request was sent."""
        passing, left = asyncio.create_task(self._pass(url)), asyncio.create_task(departure(self._request.receive))
        try:
            await asyncio.wait([passing, left], return_when=asyncio.FIRST_COMPLETED)
            return passing.result() if passing.done() else True
        finally:
            passing.cancel()  # That closes the connection, so the replica aborts the request.
            left.cancel()

    async def first_success(self, urls: dict[int, str]) -> Response:
        asked, failures = [asyncio.create_task(self._ask(url)) for url in urls.values()], []
        try:
            for coming in asyncio.as_completed(asked):
                if reply := await coming:
                    if reply.status_code == 200:
                        return reply
                    failures.append(reply)
        finally:
            for task in asked:
                task.cancel()
        if not failures:
            raise EngineError("No replica answers")
        return failures[0]

    async def joined(self, get_urls: Callable[[], dict[int, str]]) -> Response:
        """Every replica's reply as one, or the first failure. A replica that leaves `get_urls()` is not awaited."""
        tasks = {rank: asyncio.create_task(self._ask(url)) for rank, url in get_urls().items()}
        try:
            while pending := [tasks[rank] for rank in tasks.keys() & get_urls().keys() if not tasks[rank].done()]:
                await asyncio.wait(pending, timeout=_POLL_SECONDS)
            replies = {rank: reply for rank, task in tasks.items() if task.done() and (reply := task.result())}
        finally:
            for task in tasks.values():
                task.cancel()
        if not replies:
            raise EngineError("No replica answers")
        failure = next((reply for reply in replies.values() if reply.status_code != 200), None)
        return failure or JOINS[self._request.scope["path"]](replies)

    async def _ask(self, url: str) -> Response | None:
        with contextlib.suppress(aiohttp.ClientError):
            async with self._sent(url) as reply:
                return await _whole(reply)
        return None

    async def _pass(self, url: str) -> bool:
        request = self._request
        try:
            async with self._sent(url) as reply:
                if reply.content_length is None:  # an event stream, or a large response
                    await self._stream(reply)
                else:
                    await (await _whole(reply))(request.scope, request.receive, self._send)
        except aiohttp.ClientError:
            if self._was_sent:  # The request may be what killed the replica, and would then kill the others.
                raise EngineError(_REPLICA_LOST) from None
            return False
        return True

    def _mark_sent(self) -> None:
        self._was_sent = True

    async def _stream(self, reply: aiohttp.ClientResponse) -> None:
        await self._send({"type": "http.response.start", "status": reply.status, "headers": _headers(reply)})
        last = ""
        try:
            # Sending waits while the client's buffer is full, and so in turn does the replica.
            async for data in reply.content.iter_any():
                await self._send({"type": "http.response.body", "body": data, "more_body": True})
        except aiohttp.ClientError:
            dialect = dialect_of(self._request.scope)
            error = dialect.error(503, _REPLICA_LOST)
            last = f"\n\n{dialect.frame(error)}{dialect.farewell}"  # It may have been cut off within an event.
        await self._send({"type": "http.response.body", "body": last.encode()})

    def _sent(self, url: str) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        scope, headers = self._request.scope, self._request.headers
        return self._session.request(
            scope["method"],
            URL(f"{url}{scope['raw_path'].decode()}?{scope['query_string'].decode()}", encoded=True),
            headers=[(name, value) for name, value in headers.items() if name in _PASSED_ON and value.isprintable()],
            skip_auto_headers=["Content-Type"],
            data=io.BytesIO(self._body) if self._body else None,
            allow_redirects=False,
            trace_request_ctx={"on_sent": self._mark_sent},
        )


async def _whole(reply: aiohttp.ClientResponse) -> Response:
    response = Response(await reply.read(), reply.status)
    response.raw_headers = _headers(reply)
    return response


def _headers(reply: aiohttp.ClientResponse) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, value in reply.raw_headers if name.lower() not in _NOT_PASSED_BACK]


def _prompt(body: bytes) -> str:
    """A text that begins as another request's does if their prompts do. A bad body is for the replica to refuse."""
    if len(body) > MAX_ROUTED_CHARACTERS:  # Its first bytes identify it as well, without parsing.
        return body[:MAX_ROUTED_CHARACTERS].decode("ascii", "ignore")
    try:
        fields = parse_json(body)
        return "".join(json.dumps(fields[name]) for name in _PROMPT_FIELDS if fields.get(name))[:MAX_ROUTED_CHARACTERS]
    except (ValueError, AttributeError, RecursionError):
        return ""
