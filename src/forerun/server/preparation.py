"""Where a request is parsed, validated and tokenised, so that an expensive one delays no cheaper one."""

import asyncio
import contextlib
from bisect import bisect_left
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute

from forerun.errors import RequestError
from forerun.server.bodies import Body
from forerun.server.json_limits import parse_json
from forerun.server.uploads import SMALL_BODY_BYTES, release_upload

T = TypeVar("T")

# A cost is in bytes of body. A sequence or a grammar counts as the bytes that take about as long to tokenise.
SEQUENCE_COST = 256
GRAMMAR_COST = 8192
MAX_INLINE_COST = 4096 + SEQUENCE_COST  # Below this, switching to a thread costs about as much as the work.

# The upper bounds of the small and the medium size class. The tuples below have entries for small, medium and large.
SIZE_CLASS_BOUNDS = (SMALL_BODY_BYTES, 2**20)
PLAIN_THREAD_COUNTS = (8, 4, 1)
GRAMMAR_THREAD_COUNTS = (16, 4, 1)  # A short grammar can be slow too, but is compiled without the GIL.
PARSED_BODY_COUNTS = (None, 16, 1)  # that await preparation; a parsed body takes up to 25 times its size


class Preparer:
    """Has a thread pool for each size class, with and without a grammar. Threads start on demand."""

    def __init__(self) -> None:
        self._parser = ThreadPoolExecutor(1, "forerun-parse")
        self._plain_pools = [ThreadPoolExecutor(count, "forerun-prepare") for count in PLAIN_THREAD_COUNTS]
        self._grammar_pools = [ThreadPoolExecutor(count, "forerun-prepare-grammar") for count in GRAMMAR_THREAD_COUNTS]
        self._parsing_slots = [asyncio.Semaphore(count) if count else None for count in PARSED_BODY_COUNTS]

    def get_parsing_slot(self, body_bytes: int) -> contextlib.AbstractAsyncContextManager[None]:
        return self._parsing_slots[bisect_left(SIZE_CLASS_BOUNDS, body_bytes)] or contextlib.nullcontext()

    async def parse_body(self, parse: Callable[[bytes], T], body: bytes) -> T:
        if len(body) <= SMALL_BODY_BYTES:
            return parse(body)
        return await asyncio.get_running_loop().run_in_executor(self._parser, parse, body)

    async def run_preparation(self, prepare: Callable[[], T], body: Body, body_bytes: int) -> T:
        grammar_count = body.count_grammars()
        cost = body_bytes + SEQUENCE_COST * body.count_sequences() + GRAMMAR_COST * grammar_count
        if cost <= MAX_INLINE_COST:
            return prepare()
        pool = (self._grammar_pools if grammar_count else self._plain_pools)[bisect_left(SIZE_CLASS_BOUNDS, cost)]
        return await asyncio.get_running_loop().run_in_executor(pool, prepare)


class JsonRoute(APIRoute):
    """Parses bodies with `app.state.preparer`. A request holds its parsing slot until `prepare_request` returns."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle_request(original: Request) -> Response:
            request = _JsonRequest(original.scope, original.receive)
            async with contextlib.AsyncExitStack() as request.state.parsing_slot:
                return await handler(request)

        return handle_request


class _JsonRequest(Request):
    async def json(self) -> Any:
        preparer, body = self.app.state.preparer, await self.body()
        await self.state.parsing_slot.enter_async_context(preparer.get_parsing_slot(len(body)))
        try:
            return await preparer.parse_body(parse_json, body)
        except RequestError as error:  # FastAPI would replace its message.
            raise HTTPException(400, str(error)) from None


async def prepare_request(request: Request, body: Body, prepare: Callable[[], T]) -> T:
    """Return `prepare()`, computed where the cost of `body` belongs. `request` must come from a `JsonRoute`."""
    result = await request.app.state.preparer.run_preparation(prepare, body, len(await request.body()))
    await request.state.parsing_slot.aclose()
    release_upload(request.scope)
    return result
