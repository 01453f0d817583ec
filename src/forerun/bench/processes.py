"""Contestants in processes of their own: each has its own peak memory, and is frozen while another is timed."""

import multiprocessing
import re
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from forerun.bench.contestant import Contestant, Profile
from forerun.bench.figures import Trace
from forerun.bench.workload import Wave
from forerun.errors import EngineError, LaunchError, RequestError

_EXIT_SECONDS = 15


class Family:
    """A process that the benchmark started, and its descendants."""

    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)

    def members(self) -> list[psutil.Process]:
        try:
            return [self._root, *self._root.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def each(self, action: Callable[[psutil.Process], object]) -> None:
        for process in self.members():
            with suppress(psutil.NoSuchProcess):
                action(process)

    def peak_bytes(self) -> int | None:
        """Only Linux keeps another process's peak."""
        if not psutil.LINUX:
            return None
        status = "".join(Path(f"/proc/{process.pid}/status").read_text() for process in self.members())
        return 1024 * sum(map(int, re.findall(r"^VmHWM:\s*(\d+)", status, re.MULTILINE)))

    def stop(self, wait: Callable[[float], object]) -> None:
        """Ask the root to end, give `wait` some time for that, and kill whatever is left."""
        members = self.members()
        self.each(psutil.Process.resume)
        with suppress(psutil.NoSuchProcess):
            self._root.terminate()
        try:
            wait(_EXIT_SECONDS)
        finally:
            for process in members:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


class Frozen:
    """Lets a contestant's processes run only during calls to it, since idle thread pools spin."""

    def __init__(self, contestant: Contestant, family: Family) -> None:
        self._contestant, self._family = contestant, family
        family.each(psutil.Process.suspend)

    @contextmanager
    def _awake(self) -> Iterator[None]:
        self._family.each(psutil.Process.resume)
        yield
        self._family.each(psutil.Process.suspend)

    def run(self, wave: Wave) -> list[Trace]:
        with self._awake():
            return self._contestant.run(wave)

    def flush(self) -> bool:
        with self._awake():
            return self._contestant.flush()

    def profile(self) -> Profile:
        with self._awake():
            profile = self._contestant.profile()
        return replace(profile, peak_bytes=self._family.peak_bytes()) if profile.device == "cpu" else profile


Start = Callable[[], AbstractContextManager[Contestant]]


class _Remote:
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def call(self, method: str, *arguments: object) -> Any:
        with suppress(BrokenPipeError):  # its last reply, or the lack of one, says why
            self._pipe.send((method, arguments))
        try:
            reply = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise EngineError("its process ended, with the error above or for lack of memory") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def run(self, wave: Wave) -> list[Trace]:
        return self.call("run", wave)

    def flush(self) -> bool:
        return self.call("flush")

    def profile(self) -> Profile:
        return self.call("profile")


@contextmanager
def in_worker(start: Start) -> Iterator[Contestant]:
    """The contestant is built and timed in a new process. `start` must pickle."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_work, args=(start, theirs))
    process.start()
    theirs.close()
    assert process.pid
    family = Family(process.pid)
    try:
        remote = _Remote(ours)
        remote.profile()  # answered once it has started
        yield Frozen(remote, family)
    finally:
        family.stop(process.join)
        process.join()
        ours.close()


def _work(start: Start, pipe: Connection) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with start() as contestant:
            methods: dict[str, Callable[..., object]]
            methods = {"run": contestant.run, "flush": contestant.flush, "profile": contestant.profile}
            while True:
                method, arguments = pipe.recv()
                pipe.send(methods[method](*arguments))
    except (LaunchError, RequestError, EngineError) as error:
        pipe.send(error)
    except (EOFError, KeyboardInterrupt):
        pass
