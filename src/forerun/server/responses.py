"""A generation as an HTTP response, whole or streamed. Either way, a client that leaves aborts it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from itertools import chain
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from forerun.api.answer import Piece
from forerun.api.generation import Generation
from forerun.errors import EngineError, RequestError
from forerun.server.dialects import Dialect, get_error_status
from forerun.server.guards import departure
from forerun.server.serialization import iter_chunks, iter_json, join_fragments, pause_after_chunk

MAX_BUFFERED_BYTES = 2**20


@contextlib.contextmanager
def tied_to_client(generation: Generation, receive: Receive) -> Iterator[asyncio.Task[None]]:
    """Yields a task that is done once the client has disconnected."""

    async def abort_on_disconnect() -> None:
        await departure(receive)
        generation.abort()

    watcher = asyncio.create_task(abort_on_disconnect())
    try:
        yield watcher
    finally:
        watcher.cancel()
        generation.abort()


class EventStream(StreamingResponse):
    def __init__(self, generation: Generation, events: Callable[[Piece], list[Any]], dialect: Dialect) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(self._write(events, dialect), media_type="text/event-stream", headers=headers)
        self._generation = generation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with tied_to_client(self._generation, receive) as self._disconnected:
            if any(answer.job.grammar for answer in self._generation.answers):
                await self._generation.news()  # Only the core can tell that some grammars are bad, and that is a 400.
            await self.stream_response(send)

    async def _write(self, events: Callable[[Piece], list[Any]], dialect: Dialect) -> AsyncIterator[str]:
        try:
            # Sending waits while the client's buffer is full, and what arrives meanwhile becomes one piece.
            async for pieces in self._generation.async_pieces():
                frames = (dialect.iter_frame(event) for piece in pieces for event in events(piece))
                # Starting an asynchronous generator such as `iter_chunks` for each event would be slower.
                for chunk in join_fragments(chain.from_iterable(frames)):
                    if self._disconnected.done():
                        return
                    yield chunk
                    await pause_after_chunk(chunk)
        except (RequestError, EngineError) as error:
            yield dialect.frame(dialect.error(get_error_status(error), str(error)))
        yield dialect.farewell


async def build_json_response(content: Any) -> Response:
    """A response of over `MAX_BUFFERED_BYTES` has no Content-Length, and is encoded as the client reads it."""
    fragments = iter_json(content)
    buffered = bytearray()
    for chunk in join_fragments(fragments):
        buffered += chunk.encode()
        await pause_after_chunk(chunk)
        if len(buffered) > MAX_BUFFERED_BYTES:
            return StreamingResponse(iter_chunks(chain([buffered.decode()], fragments)), media_type="application/json")
    return Response(bytes(buffered), media_type="application/json")
