"""A running request: the core's events are written into it on one thread, and it is read on another."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from typing import TypeVar

from forerun.api.answer import Answer, Piece
from forerun.errors import RequestError

T = TypeVar("T")

MAX_INLINE_VALUES = 2048  # token ids and logprobs that are converted on the event loop at once


class Generation:
    """Has one reader, a thread or a task. One that falls behind gets fewer and larger pieces, and holds nobody up."""

    def __init__(
        self,
        answers: list[Answer],
        streaming: bool,
        most_logprobs: float,
        lock: threading.Lock,
        abort: Callable[[list[int]], None],
    ) -> None:
        self.answers = answers
        self.streaming = streaming
        self._lock = lock
        self._abort = abort
        self._unfinished = len(answers)
        self._unread: dict[int, Answer] = {}
        self.failure: Exception | None = None  # set under the lock
        self._news = threading.Event()
        self._waiter: asyncio.Future[None] | None = None
        self._most_logprobs = most_logprobs
        self._logprobs = sum(answer.logprobs_each * answer.scored_prompt for answer in answers)
        if excess := self._excess():
            raise excess

    def abort(self) -> None:
        """End the answers that are still running. Safe at any time, from any thread."""
        if running := [answer.job.id for answer in self.answers if answer.finish is None]:
            self._abort(running)

    def whole(self) -> list[Piece]:
        return [piece for pieces in self.pieces() for piece in pieces]

    async def async_whole(self) -> list[Piece]:
        return [piece async for pieces in self.async_pieces() for piece in pieces]

    def pieces(self) -> Generator[list[Piece], None, None]:
        """Unless it is streaming, there is one list, with each answer whole. Leaving early aborts."""
        try:
            finished = False
            while not finished:
                self._news.wait()
                pieces, finished = self._take()
                if pieces:
                    yield pieces
        finally:
            self.abort()

    async def news(self) -> None:
        """Wait until there is something to read. Raises if that is a failure."""
        waiter = self._waiter = asyncio.get_running_loop().create_future()
        if self._news.is_set():
            await asyncio.sleep(0)  # Without this, a reader that is slower than the core never lets other tasks run.
        else:
            await waiter
        self._waiter = None
        if self.failure is not None:
            raise self.failure

    async def async_pieces(self) -> AsyncGenerator[list[Piece], None]:
        try:
            finished = False
            while not finished:
                await self.news()
                pieces, finished = self._take()
                if pieces:
                    yield pieces
        finally:
            self.abort()

    def note(self, answer: Answer, gained: int = 0, first: bool = False) -> bool:
        """Under the lock, after an answer has changed. Returns whether the reader must be woken at once."""
        self._unread[answer.index] = answer
        self._unfinished -= answer.finish is not None
        self._logprobs += answer.logprobs_each * gained
        failure = answer.error or self._excess()
        if failure:
            self.failure = failure
            self.abort()
            return True
        return first or answer.finish is not None if self.streaming else not self._unfinished

    @staticmethod
    def wake(generations: Iterable["Generation"]) -> None:
        """Each event loop is interrupted once, however many streams it serves."""
        waiting: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
        for generation in generations:
            generation._news.set()
            if waiter := generation._waiter:
                waiting.setdefault(waiter.get_loop(), []).append(waiter)
        for loop, waiters in waiting.items():
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_resolve, waiters)

    def _excess(self) -> RequestError | None:
        if self._logprobs <= self._most_logprobs:
            return None
        return RequestError(
            f"A request may have at most {self._most_logprobs} logprobs: answers, times positions, times alternatives"
        )

    def _take(self) -> tuple[list[Piece], bool]:
        with self._lock:
            if self.failure is not None:
                raise self.failure
            self._news.clear()
            unread, self._unread = self._unread, {}
            return [unread[index].take() for index in sorted(unread)], not self._unfinished


async def convert_pieces(convert: Callable[[list[Piece]], T], pieces: list[Piece]) -> T:
    """Return `convert(pieces)`, computed in a thread if it would block the event loop."""
    value_count = 0
    for piece in pieces:
        is_first = piece.completion_tokens == len(piece.tokens)
        position_count = len(piece.tokens) + (piece.answer.scored_prompt if is_first else 0)
        value_count += position_count * (1 + piece.answer.logprobs_each)
    return convert(pieces) if value_count <= MAX_INLINE_VALUES else await asyncio.to_thread(convert, pieces)


def _resolve(waiters: list[asyncio.Future[None]]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)
