"""The sandbox's subprocess. It loads llguidance and the tokenizer once, and forks a child for each call.

Standard input is a Unix socket, over which each call arrives as a connected socket. On that socket the client sends one
line of JSON and reads one: the child's response or, if the child died without one, its exit code. The server exits when
standard input closes, and a child exits when its socket closes.
"""

import contextlib
import json
import os
import resource
import selectors
import signal
import socket
import sys
import time
from typing import Any, NoReturn

import psutil
from llguidance import LLTokenizer

from forerun.errors import RequestError
from forerun.grammar import operations


class ForkServer:
    def __init__(self, tokenizer_args: list[Any] | None) -> None:
        self._tokenizer: LLTokenizer | RequestError = RequestError("a grammar needs the model's tokenizer.json")
        if tokenizer_args:
            try:
                self._tokenizer = operations.load_tokenizer(*tokenizer_args)
            except RequestError as error:
                self._tokenizer = error
        self._control = socket.socket(fileno=sys.stdin.fileno())
        self._selector = selectors.PollSelector()
        self._selector.register(self._control, selectors.EVENT_READ)
        # The pid and socket of each child, by a pipe that reaches EOF when the child exits.
        self._children: dict[int, tuple[int, socket.socket]] = {}

    def serve(self) -> None:
        while True:
            for key, _ in self._selector.select():
                if key.fileobj is not self._control:
                    self._reap_child(key.fd)
                elif descriptors := socket.recv_fds(self._control, 1, 1)[1]:
                    self._fork_child(socket.socket(fileno=descriptors[0]))
                else:
                    return

    def _fork_child(self, connection: socket.socket) -> None:
        exit_reader, exit_writer = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                self._run_child(connection)
            finally:
                os._exit(1)
        os.close(exit_writer)
        self._children[exit_reader] = pid, connection
        self._selector.register(exit_reader, selectors.EVENT_READ)

    def _reap_child(self, exit_reader: int) -> None:
        pid, connection = self._children.pop(exit_reader)
        self._selector.unregister(exit_reader)
        os.close(exit_reader)
        with connection:
            if exit_code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
                _send_response(connection, {"exit_code": exit_code})

    def _run_child(self, connection: socket.socket) -> None:
        self._control.close()
        for _, other_connection in self._children.values():
            other_connection.close()
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # Rust prints its panics there.
        request = json.loads(connection.makefile("rb").readline())
        os.nice(request["niceness"])
        _limit_memory(request["memory_bytes"])
        signal.setitimer(signal.ITIMER_PROF, request["cpu_seconds"])  # SIGPROF ends the process, even in native code.
        operations.start_thread(lambda: self._respond(connection, request), request["stack_bytes"])
        connection.recv(1)

    def _respond(self, connection: socket.socket, request: dict[str, Any]) -> NoReturn:
        try:
            response = {"result": self._run_operation(request["operation"], request["argument"])}
        except BaseException as error:  # A Rust panic is not an Exception.
            response = {"error": str(error) or type(error).__name__}
        signal.setitimer(signal.ITIMER_PROF, 0)
        _send_response(connection, response)
        os._exit(0)

    def _run_operation(self, operation: str, argument: Any) -> Any:
        if operation == "validate_grammars":
            return operations.validate_grammars(argument)
        if operation == "convert_gbnf":
            return operations.convert_gbnf(argument)
        if isinstance(self._tokenizer, RequestError):
            raise self._tokenizer
        operations.compile_grammar(self._tokenizer, argument)
        return time.thread_time()


def _limit_memory(extra_bytes: int) -> None:
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    limit = psutil.Process().memory_info().vms + extra_bytes
    if soft_limit == resource.RLIM_INFINITY or limit < soft_limit:
        resource.setrlimit(resource.RLIMIT_AS, (limit, hard_limit))


def _send_response(connection: socket.socket, response: dict[str, Any]) -> None:
    with contextlib.suppress(ConnectionError):  # The client has cancelled the call.
        connection.sendall(json.dumps(response).encode() + b"\n")


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A server that is draining still has grammars to compile.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # An inherited SIG_IGN would discard the exit codes.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ForkServer(json.loads(sys.argv[1])).serve()


if __name__ == "__main__":
    main()
