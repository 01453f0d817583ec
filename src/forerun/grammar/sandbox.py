"""Runs llguidance on untrusted input in a subprocess, with limits on CPU time, memory and stack depth."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

from forerun.errors import EngineError, RequestError

# "measure_compilation" compiles a grammar for the tokenizer, and returns the CPU seconds that this took.
Operation = Literal["validate_grammars", "convert_gbnf", "measure_compilation"]


class Tier(NamedTuple):
    cpu_seconds: float
    concurrency: int
    niceness: int


# A call that exceeds a tier's CPU time restarts in the next, so that cheap calls never queue behind expensive ones.
TIERS = (Tier(0.03, 8, 0), Tier(0.3, 2, 10), Tier(5.0, 1, 10))
MEMORY_BYTES = 512 * 2**20
# Masks recurse only on the conditions of parametric rules. The deepest that compile in this stack need under 1 MiB.
STACK_BYTES = 8 * 2**20


class CpuLimitError(RequestError):
    """A call exceeded the CPU time of the last tier that it was allowed."""


class Sandbox:
    """A thread-safe client of `fork_server`, which it starts at the first call and restarts if it has died."""

    def __init__(self, tokenizer_args: tuple[str, int, list[int]] | None = None) -> None:
        """`tokenizer_args` are the arguments of `operations.load_tokenizer`."""
        self._tokenizer_args = tokenizer_args
        self._tiers = [(tier, ThreadPoolExecutor(tier.concurrency, "forerun-sandbox")) for tier in TIERS]
        self._lock = threading.Lock()
        self._server: _ServerProcess | None = None
        self._closed = False

    def submit(self, operation: Operation, argument: Any, *, skip_last_tier: bool = False) -> Future[Any]:
        """Cancelling the future ends the call's process. A crash or an exceeded limit is a RequestError."""
        future: Future[Any] = Future()  # It stays pending, because a running future cannot be cancelled.
        request = {"operation": operation, "argument": argument}
        self._enqueue_call(future, request, self._tiers[:-1] if skip_last_tier else self._tiers)
        return future

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._server:
                self._server.stop()
        for _, executor in self._tiers:
            executor.shutdown(wait=False)

    def _enqueue_call(
        self, future: Future[Any], request: dict[str, Any], tiers: list[tuple[Tier, ThreadPoolExecutor]]
    ) -> None:
        (tier, executor), *later_tiers = tiers

        def run_call() -> None:
            if future.cancelled():
                return
            with contextlib.suppress(InvalidStateError):  # The future can be cancelled at any time.
                try:
                    future.set_result(_parse_response(self._send_request(future, request, tier), tier))
                except Exception as error:
                    if isinstance(error, CpuLimitError) and later_tiers:
                        self._enqueue_call(future, request, later_tiers)
                    else:
                        future.set_exception(error)

        try:
            executor.submit(run_call)
        except RuntimeError as error:
            future.set_exception(EngineError(f"The grammar sandbox is unavailable: {error}"))

    def _send_request(self, future: Future[Any], request: dict[str, Any], tier: Tier) -> bytes:
        """Return the response line, which is incomplete if the server died."""
        limits = tier._asdict() | {"memory_bytes": MEMORY_BYTES, "stack_bytes": STACK_BYTES}
        connection, child_connection = socket.socketpair()
        try:
            with connection, connection.makefile("rb") as reader:
                with child_connection:
                    self._pass_connection(child_connection)
                connection.settimeout(None)
                future.add_done_callback(lambda _: _shut_down(connection))
                connection.sendall(json.dumps(request | limits).encode() + b"\n")
                return reader.readline()
        except OSError as error:
            raise RequestError(f"the grammar compiler's process is unavailable: {error}") from error

    def _pass_connection(self, connection: socket.socket) -> None:
        connection.settimeout(None)  # The application may have called socket.setdefaulttimeout.
        with self._lock:
            if self._closed:
                raise EngineError("The grammar sandbox is closed")
            if self._server is None or self._server.process.poll() is not None:
                self._server = _ServerProcess(self._tokenizer_args)
            socket.send_fds(self._server.control, [b"\0"], [connection.fileno()])


class _ServerProcess:
    def __init__(self, tokenizer_args: tuple[str, int, list[int]] | None) -> None:
        self.control, server_control = socket.socketpair()
        with server_control:
            server_control.settimeout(None)
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "forerun.grammar.fork_server", json.dumps(tokenizer_args)],
                stdin=server_control.fileno(),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # It must not receive the terminal's Ctrl-C, and is killed together with its children.
            )
        self.stop = weakref.finalize(self, _stop_server, self.process, self.control, os.getpid())


def _stop_server(process: subprocess.Popen[bytes], control: socket.socket, owner_pid: int) -> None:
    control.close()
    if os.getpid() == owner_pid and process.poll() is None:  # A fork of the application also runs its finalizers.
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _shut_down(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):  # The call has finished, and its socket is closed.
        connection.shutdown(socket.SHUT_RDWR)


def _parse_response(line: bytes, tier: Tier) -> Any:
    match json.loads(line) if line.endswith(b"\n") else None:
        case {"result": result}:
            return result
        case {"error": message}:
            raise RequestError(message)
        case {"exit_code": code} if code == -signal.SIGPROF:
            raise CpuLimitError(f"compiling it takes more than the limit of {tier.cpu_seconds:g} s of CPU time")
        case {"exit_code": code} if code in (-signal.SIGSEGV, -signal.SIGBUS):
            raise RequestError("its rules or $refs are nested too deeply, and overflow the grammar compiler's stack")
        case {"exit_code": code} if code == -signal.SIGABRT:  # Rust aborts when an allocation fails.
            raise RequestError(f"compiling it takes more than the limit of {MEMORY_BYTES // 2**20} MiB of memory")
        case {"exit_code": code}:
            raise RequestError(f"the grammar compiler's process ended with exit code {code}")
    raise RequestError("the grammar compiler's process ended without a response")
