"""`forerun serve` as a user runs it, on a free loopback port."""

import contextlib
import json
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.api.scripted import eventually

# The reference kernels need no compiling, which keeps each launch short.
QUICK = ["--kernel-backend", "torch", "--max-total-tokens", "4096", "--cpu-threads", "1", "--skip-server-warmup"]
SERVING = re.compile(r"Serving .* at (\S+)")


@dataclass
class Server:
    process: subprocess.Popen
    core: psutil.Process
    url: str
    log: Path


@contextlib.contextmanager
def launched(folder, *flags):
    log = folder / "server.log"
    command = [sys.executable, "-m", "forerun.launch_server", "--model-path", str(folder), "--port", "0"]
    with log.open("w") as sink, subprocess.Popen([*command, *QUICK, *flags], stderr=sink) as process:
        try:
            eventually(lambda: process.poll() is not None or SERVING.search(log.read_text()), 200)
            found = SERVING.search(log.read_text())
            assert found, log.read_text()
            yield Server(process, psutil.Process(process.pid).children()[0], found[1], log)
        finally:
            process.kill()


def events(response):
    *lines, done = filter(None, response.iter_lines())
    assert done == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def pause_processes(processes, seconds):
    """Stop all processes for at least `seconds`. Resume them in order, so that each first finds the next one silent."""
    for process in reversed(processes):
        process.suspend()
    time.sleep(seconds)
    for process in processes:
        process.resume()
        time.sleep(0.1)


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
