"""The loop that owns a core: commands in, events out. It is the same in a thread and in a process.

Commands                                  Events
("submit", jobs)                          ("ready", Ready) or ("refused", why), first
("abort", job ids)                        ("updates", updates) after each step, even an empty one
("stats", (call, None))                   ("aborted", job ids)
("flush", (call, timeout))                ("reply", (call, value)) or ("denied", (call, why))
("update", (call, (weights, version)))    ("version", version) before the first step on new weights
("close", None)                           ("stopped", why), last; `why` is None if it was asked to
"""

import gc
import logging
import time
from collections.abc import Callable, Mapping
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from forerun.engine.messages import Job
from forerun.errors import LaunchError, RequestError
from forerun.runtime.host_memory import describe_allocation_failure

if TYPE_CHECKING:
    from forerun.api.mirror import Leader
    from forerun.engine.core import Core

MAX_FLUSH_WAIT = 3600.0
# A large batch keeps thousands of objects alive for two steps. If Python collects more often than this, they count as
# old, and it then walks the whole heap every few seconds. Imports also take half a second less.
_OBJECTS_PER_COLLECTION = 50_000

Message = tuple[str, Any]
Weights = str | Mapping[str, Any]  # a checkpoint's path, or tensors
Emit = Callable[[Message], None]

logger = logging.getLogger("forerun")


def load_core(given: dict[str, Any]) -> "Core":
    # Imported here, so that a server's own process never loads the kernels.
    from forerun.engine.core import Core

    return Core(given)


def run_core(load: Callable[[], "Core | Leader"], commands: SimpleQueue[Message], emit: Emit) -> None:
    """Load a core and serve it until it is closed or fails."""
    last: Message = ("stopped", None)
    core = None
    try:
        if 0 < gc.get_threshold()[0] < _OBJECTS_PER_COLLECTION:
            gc.set_threshold(_OBJECTS_PER_COLLECTION)
        core = load()
        emit(("ready", core.ready))
        Pump(core, commands, emit).run()
    except BaseException as error:
        if core is None and isinstance(error, LaunchError):
            last = ("refused", str(error))
        elif core is None and (message := describe_allocation_failure(error)):
            last = ("refused", message)
        else:
            logger.exception("The engine failed")
            last = ("stopped", f"{type(error).__name__}: {error}")
    try:
        if core is not None:
            core.close()
    finally:
        emit(last)


class Pump:
    def __init__(self, core: "Core | Leader", commands: SimpleQueue[Message], emit: Emit) -> None:
        self._core = core
        self._commands = commands
        self._emit = emit
        self._live: set[int] = set()
        self._flushes: dict[int, float] = {}  # each waiting call's deadline
        self._updates: list[tuple[int, tuple[Weights, str | None]]] = []
        self._held: dict[int, Job] = {}  # jobs that arrived while new weights were waiting

    def run(self) -> None:
        while True:
            while self._core.idle or not self._commands.empty():
                kind, body = self._commands.get()
                if kind == "close":
                    return
                self._obey(kind, body)
                self._settle()
            self._step()
            self._settle()

    def _obey(self, kind: str, body: Any) -> None:
        if kind == "submit":
            self._held.update((job.id, job) for job in body)
        elif kind == "abort":
            for job_id in body:
                if self._held.pop(job_id, None) is None:
                    self._core.abort(job_id)
            self._live.difference_update(body)
            self._emit(("aborted", body))
        elif kind == "stats":
            stats = self._core.stats()
            self._emit(("reply", (body[0], stats | {"num_waiting_reqs": stats["num_waiting_reqs"] + len(self._held)})))
        elif kind == "update":
            self._updates.append(body)
        elif kind == "flush":
            self._flushes[body[0]] = time.monotonic() + body[1]

    def _step(self) -> None:
        updates = self._core.step()
        self._live.difference_update(update.id for update in updates if update.finish)
        self._emit(("updates", updates))

    def _settle(self) -> None:
        if not self._live and (self._flushes or self._updates):
            # A step may still be in flight for jobs that have ended.
            while not self._core.idle:
                self._step()
            if self._flushes:
                self._core.flush()
            while self._updates:
                self._update(*self._updates.pop(0))
        self._answer_flushes()
        if self._held and not self._updates:
            for job in self._held.values():
                self._core.submit(job)
            self._live.update(self._held)
            self._held.clear()

    def _update(self, call: int, request: tuple[Weights, str | None]) -> None:
        weights, version = request
        try:
            if isinstance(weights, str):
                self._core.update_weights_from_disk(weights)
            else:
                self._core.update_weights(weights)
        except RequestError as error:
            self._emit(("denied", (call, str(error))))
            return
        if version is not None:
            self._emit(("version", version))
        self._emit(("reply", (call, None)))

    def _answer_flushes(self) -> None:
        for call, deadline in list(self._flushes.items()):
            if not self._live or time.monotonic() >= deadline:
                del self._flushes[call]
                self._emit(("reply", (call, not self._live)))
