"""Launching and losing the server's two processes."""

import signal
import socket
import subprocess
import sys

import httpx
import psutil
import pytest

from tests.api.scripted import eventually
from tests.server.launch import ended, events, launched, pause_processes

PLAIN = ["--speculative-algorithm", "NONE"]  # which has no costs to measure at launch
LONG = {"text": "a", "sampling_params": {"ignore_eos": True, "max_new_tokens": 500, "n": 32}, "stream": True}


def refusal(*flags):
    done = subprocess.run(
        [sys.executable, "-m", "forerun", "serve", *flags], capture_output=True, text=True, timeout=99
    )
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    return line


def test_a_busy_port_or_a_missing_model_is_one_line(tmp_path):
    absent = str(tmp_path / "absent")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Cannot listen on 127.0.0.1 port {port}" in refusal(absent, "--port", str(port))
    assert absent in refusal(absent, "--port", "0")


@pytest.mark.parametrize(("mishap", "message"), [("kill", "killed by signal 9"), ("suspend", "no progress in 1 s")])
def test_a_lost_core_fails_waiting_requests_and_ends_the_server(folder, mishap, message):
    with launched(folder, *PLAIN, "--watchdog-timeout", "1" if mishap == "suspend" else "300") as server:
        if mishap == "suspend":  # before the request, so that no step has to finish within the timeout
            server.core.suspend()
        with httpx.stream("POST", f"{server.url}/generate", json=LONG, timeout=60) as response:
            lines = filter(None, response.iter_lines())
            if mishap == "kill":
                next(lines)
                server.core.kill()
            *_, error, done = lines
        assert message in error and done == "data: [DONE]"
        assert server.process.wait(30) == 1
        assert message in server.log.read_text().splitlines()[-1] and "Traceback" not in server.log.read_text()
        eventually(lambda: ended(server.core))


def test_a_request_survives_a_pause_of_all_processes_and_sigterm_to_all(folder):
    body = {"text": "a", "sampling_params": {"ignore_eos": True, "max_new_tokens": 4}, "stream": True}
    with launched(folder, *PLAIN, "--watchdog-timeout", "4") as server:
        processes = [psutil.Process(server.process.pid), server.core]
        server.core.suspend()  # The request cannot finish before the signals arrive.
        with httpx.stream("POST", f"{server.url}/generate", json=body, timeout=60) as response:
            for process in processes:
                process.terminate()
            pause_processes(processes, seconds=4.5)
            assert len(events(response)[-1]["output_ids"]) == 4
        assert server.process.wait(30) == 0 and ended(server.core)


def test_ctrl_c_drains_and_a_second_ends_running_requests(folder):
    with launched(folder, *PLAIN) as server:
        server.core.suspend()  # Held still, it cannot finish before the signals arrive.
        with httpx.stream("POST", f"{server.url}/generate", json=LONG, timeout=60) as response:
            for _ in range(2):
                server.process.send_signal(signal.SIGINT)
                eventually(lambda: "Finishing running requests" in server.log.read_text())
            server.core.resume()
            assert "shut down" in events(response)[-1]["message"]
        assert server.process.wait(30) == 130
        assert ended(server.core) and "Traceback" not in server.log.read_text()
