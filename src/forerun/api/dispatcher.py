"""The link to a running core: it sends jobs, routes the events that come back, and notices when the core is lost."""

import itertools
import logging
import math
import os
import threading
import time
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Protocol

from forerun.api.answer import Answer
from forerun.api.generation import Generation
from forerun.api.hosts import Host
from forerun.api.pacing import Pacer
from forerun.api.pump import Message, Weights
from forerun.api.watchdog import WatchdogTimer
from forerun.engine.messages import Ready, Update
from forerun.errors import EngineError, LaunchError, QueueFullError, RequestError

CLOSING_SECONDS = 30.0
SHUT_DOWN = "The engine has been shut down"

logger = logging.getLogger("forerun")


class Observer(Protocol):
    """Called under the dispatcher's lock, so it must be quick."""

    def advanced(self, tokens: int, seconds: float, first: bool) -> None:
        """An answer gained tokens, that long after its last ones or its arrival."""

    def retired(self, answer: Answer) -> None: ...


class Dispatcher:
    def __init__(self, host: Host) -> None:
        """Blocks until the core is ready."""
        self.failure: str | None = None  # why no request can be served any more
        self.observer: Observer | None = None
        self._host = host
        self._lock = threading.Lock()
        self._live: dict[int, tuple[Generation, Answer]] = {}
        self._calls: dict[int, Future[Any]] = {}
        self._call_numbers = itertools.count()
        self._has_progressed = False  # whether the core sent an event, or left idle, since the watchdog's last poll
        self._owner_pid = os.getpid()
        self._over = threading.Event()
        self._launch: Future[Ready] = Future()
        host.start(self._deliver)
        try:
            self.ready = self._launch.result()
        except BaseException:
            host.stop(0)
            raise
        settings = self.ready.settings
        self.weight_version: str = settings["weight_version"]
        self._pacer = Pacer(settings["max_stream_events"])
        self._queue_limit: int | None = settings["max_queued_requests"]
        self._log_requests: bool = settings["log_requests"]
        threading.Thread(
            target=self._watch, args=(settings["watchdog_timeout"],), name="forerun-watchdog", daemon=True
        ).start()

    @property
    def busy(self) -> bool:
        """Whether the core owes an answer to anything."""
        return bool(self._live or self._calls)

    def check_process(self) -> None:
        """Raise EngineError in a forked child. Call this before taking a lock, which the fork may have copied held."""
        if os.getpid() != self._owner_pid:
            raise EngineError(
                f"This engine belongs to process {self._owner_pid} and cannot be used after fork(), which does not "
                "copy its threads. Use threads, or create an Engine in each process with the spawn start method"
            )

    def submit(self, answers: list[Answer], streaming: bool, most_logprobs: float = math.inf) -> Generation:
        self.check_process()
        generation = Generation(answers, streaming, most_logprobs, self._lock, self._abort)
        wanted = [answer for answer in answers if answer.job.max_new_tokens]
        with self._lock:
            self._expect_work()
            self._check_room(len(wanted))
            for answer in answers:
                if answer.job.max_new_tokens:
                    self._live[answer.job.id] = generation, answer
                else:
                    answer.weight_version = self.weight_version
                    answer.end({"type": "length", "length": 0})
                    if generation.note(answer):
                        Generation.wake([generation])
            if wanted:
                jobs = [replace(answer.job, group_id=wanted[0].job.id) for answer in wanted]
                self._host.commands.put(("submit", jobs))
        return generation

    def stats(self) -> Future[dict[str, Any]]:
        return self._call("stats", None)

    def flush(self, timeout: float) -> Future[bool]:
        """False if requests were still running after that many seconds."""
        return self._call("flush", timeout)

    def update_weights(self, source: Weights, version: str | None) -> Future[None]:
        """Running requests finish on the old weights, and later ones wait for the new."""
        return self._call("update", (source, version))

    def abort_named(self, rid: str | None) -> None:
        """The answers of the request with this id, or with None, of every request."""
        with self._lock:
            names = {job_id: answer.name for job_id, (_, answer) in self._live.items()}
        self._abort([job_id for job_id, name in names.items() if rid is None or f"{name}_".startswith(f"{rid}_")])

    def abort_answers(self, answers: list[Answer]) -> None:
        """Answers that have finished, or were never submitted, are unaffected."""
        self._abort([answer.job.id for answer in answers])

    def probe(self) -> None:
        """Raise if the core is lost. An idle core is asked something, so that the watchdog can tell if it is stuck."""
        if self.failure is not None or not self.busy:
            self.stats()

    def close(self) -> None:
        if os.getpid() != self._owner_pid:  # A forked child runs the parent's finalizers when it exits.
            return
        stuck = self.failure is not None
        self._host.stop(0 if stuck else CLOSING_SECONDS)
        self._fail(SHUT_DOWN)

    def _abort(self, job_ids: list[int]) -> None:
        # No lock: the garbage collector can call this on a thread that holds it. The core's echo ends the answers.
        self._host.commands.put(("abort", job_ids))

    def _call(self, kind: str, argument: Any) -> Future[Any]:
        self.check_process()
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        with self._lock:
            self._expect_work()
            number = next(self._call_numbers)
            self._calls[number] = future
            self._host.commands.put((kind, (number, argument)))
        return future

    def _expect_work(self) -> None:
        if self.failure is not None:
            raise EngineError(self.failure)
        if not self.busy:
            self._has_progressed = True

    def _check_room(self, jobs: int) -> None:
        if self._queue_limit is not None:
            running = self.ready.settings["max_running_requests"]
            if len(self._live) + jobs > running + self._queue_limit:
                raise QueueFullError(
                    f"The queue is full: {running} sequences may run and {self._queue_limit} may wait, "
                    f"{len(self._live)} do, and this request has {jobs}"
                )

    def _deliver(self, event: Message) -> None:
        kind, body = event
        self._has_progressed = True
        if kind == "updates":
            self._advance(body)
        elif kind == "aborted":
            self._end_aborted(body)
        elif kind in ("reply", "denied"):
            with self._lock:
                future = self._calls.pop(body[0], None)
            if future and kind == "reply":
                future.set_result(body[1])
            elif future:
                future.set_exception(RequestError(body[1]))
        elif kind == "version":
            self.weight_version = body
        elif kind == "ready":
            self._launch.set_result(body)
        elif not self._launch.done():
            self.failure = body if kind == "refused" else f"The engine failed to start: {body}"
            self._launch.set_exception(LaunchError(self.failure))
        elif body is None:
            self._fail(SHUT_DOWN)
        else:
            self._fail(f"The engine has stopped: {body}")

    def _advance(self, updates: list[Update]) -> None:
        woken, stopped = [], []
        now = time.perf_counter()
        with self._lock:
            for update in updates:
                # An answer that met a stop, or whose request failed, gets updates until the core hears of it.
                found = self._live.get(update.id)
                if found is None or found[0].failure:
                    continue
                generation, answer = found
                before = answer.completion_tokens
                answer.weight_version = self.weight_version
                answer.add(update)
                gained = answer.completion_tokens - before
                if self.observer and gained:
                    self.observer.advanced(gained, now - answer.advanced, not before)
                answer.advanced = now
                if answer.finish is not None:
                    self._retire(answer)
                    if update.finish is None:
                        stopped.append(update.id)
                if generation.note(answer, gained, first=not before):
                    woken.append(generation)
                elif generation.streaming and answer.due:
                    self._pacer.owe(generation)
            if stopped:
                self._abort(stopped)
            woken += self._pacer.release(now, idle=not self._live)
        Generation.wake(woken)

    def _end_aborted(self, job_ids: list[int]) -> None:
        woken = []
        with self._lock:
            for job_id in job_ids:
                if found := self._live.get(job_id):
                    generation, answer = found
                    answer.abort()
                    self._retire(answer)
                    if generation.note(answer):
                        woken.append(generation)
        Generation.wake(woken)

    def _retire(self, answer: Answer) -> None:
        del self._live[answer.job.id]
        if self.observer:
            self.observer.retired(answer)
        if self._log_requests:
            logger.info(
                "Request %a: %d tokens in (%d cached), %d out, %.3f s, seed %d, finish %a",
                answer.name,
                len(answer.job.prompt),
                answer.cached_tokens,
                answer.completion_tokens,
                answer.seconds,
                answer.job.sampling.seed,
                answer.finish,
            )

    def _fail(self, reason: str) -> None:
        if self.failure is not None:
            return
        with self._lock:
            self.failure = reason = self.failure or reason
            generations = {generation for generation, _ in self._live.values()}
            calls = list(self._calls.values())
            self._live.clear()
            self._calls.clear()
            for generation in generations:
                generation.failure = EngineError(reason)
        if reason != SHUT_DOWN:
            logger.error("%s", reason)
        self._over.set()
        Generation.wake(generations)
        for future in calls:
            future.set_exception(EngineError(reason))

    def _watch(self, timeout: float) -> None:
        timer = WatchdogTimer(timeout)
        while not self._over.wait(timer.interval_seconds):
            timer.count_interval()
            if self._has_progressed or not self.busy:
                self._has_progressed = False
                timer.reset()
            elif timer.expired:
                self._fail(f"The engine has stopped: it made no progress in {timeout:g} s (watchdog_timeout)")
                self._host.stop(0)
