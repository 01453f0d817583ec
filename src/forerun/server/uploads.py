"""Limits on request bodies: their size, the time that they take to arrive, and the memory that they take together."""

import asyncio
import contextlib

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forerun.server.listener import MAX_BODY_BYTES

SMALL_BODY_BYTES = 64 * 2**10  # A body up to this size never waits for the budget.
BUDGET_BYTES = 256 * 2**20  # for all bodies that are being received or are waiting for preparation
BUDGET_TIMEOUT_SECONDS = 300
UPLOAD_TIMEOUT_SECONDS = 30  # how far an upload may fall behind MIN_BYTES_PER_SECOND
MIN_BYTES_PER_SECOND = 16 * 2**10

_SCOPE_KEY = "forerun.upload"
_CLOSE = {"Connection": "close"}


class UploadLimits:
    """Middleware. Only received bytes count against the budget, so declaring a large body reserves nothing."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self.used_bytes = 0
        # Its holder may exceed the budget. Otherwise partial bodies that fill the budget would wait for each other.
        self.overflow_lock = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        declared_bytes = int(Headers(raw=scope.get("headers", [])).get("content-length", 0))
        upload = scope[_SCOPE_KEY] = _Upload(self, receive, declared_bytes)
        with upload.resources:
            await self._app(scope, upload.receive_message, send)


def release_upload(scope: Scope) -> None:
    """Return a request's share of the budget before its response ends. From then on, the queue limit applies to it."""
    scope[_SCOPE_KEY].resources.close()


class _Upload:
    def __init__(self, limits: UploadLimits, receive: Receive, declared_bytes: int) -> None:
        self.resources = contextlib.ExitStack()
        self.resources.callback(self._release_budget)
        self._limits = limits
        self._receive = receive
        self._declared_bytes = declared_bytes
        self._received_bytes = 0
        self._remaining_seconds: float = UPLOAD_TIMEOUT_SECONDS
        self._may_overflow = False
        self._complete = False

    async def receive_message(self) -> Message:
        if self._complete:
            return await self._receive()
        if self._received_bytes > SMALL_BODY_BYTES and self._limits.used_bytes > BUDGET_BYTES:
            await self._wait_for_budget()
        message = await self._receive_with_timeout()
        size = len(message.get("body", b""))
        self._received_bytes += size
        self._limits.used_bytes += size
        self._remaining_seconds = min(self._remaining_seconds + size / MIN_BYTES_PER_SECOND, UPLOAD_TIMEOUT_SECONDS)
        self._complete = not message.get("more_body")
        if max(self._declared_bytes, self._received_bytes) > MAX_BODY_BYTES:
            raise HTTPException(413, f"The request's body is over the limit of {MAX_BODY_BYTES} bytes")
        return message

    async def _receive_with_timeout(self) -> Message:
        get_time = asyncio.get_running_loop().time
        deadline = get_time() + self._remaining_seconds
        try:
            async with asyncio.timeout_at(deadline):
                message = await self._receive()
        except TimeoutError:
            reason = f"it fell {UPLOAD_TIMEOUT_SECONDS} s behind a rate of {MIN_BYTES_PER_SECOND} bytes per second"
            raise HTTPException(408, f"The upload of the request body timed out: {reason}", _CLOSE) from None
        self._remaining_seconds = deadline - get_time()
        return message

    async def _wait_for_budget(self) -> None:
        """Meanwhile the socket is not read, so TCP flow control pauses the client."""
        if self._may_overflow:
            return
        lock = self._limits.overflow_lock
        try:
            async with asyncio.timeout(BUDGET_TIMEOUT_SECONDS):
                await lock.acquire()
        except TimeoutError:
            reason = f"other uploads have used the budget of {BUDGET_BYTES} bytes for {BUDGET_TIMEOUT_SECONDS} s"
            raise HTTPException(503, f"The request body cannot be received now: {reason}", _CLOSE) from None
        self._may_overflow = self._limits.used_bytes > BUDGET_BYTES
        if self._may_overflow:
            self.resources.callback(lock.release)
        else:
            lock.release()

    def _release_budget(self) -> None:
        self._limits.used_bytes -= self._received_bytes
