"""A server of the scripts' own, on loopback."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil


@contextlib.contextmanager
def serving(settings):
    """The server's process, and its address."""
    with tempfile.TemporaryDirectory() as folder:
        config, log = Path(folder, "settings.yaml"), Path(folder, "log")
        config.write_text(json.dumps(settings | {"host": "127.0.0.1", "port": 0, "log_level": "info"}))
        command = [sys.executable, "-m", "forerun", "serve", "--config", str(config)]
        with log.open("w") as sink, subprocess.Popen(command, stderr=sink) as process:
            try:
                while not (found := re.search(r"Serving .* at http://(\S+):(\d+)", log.read_text())):
                    if process.poll() is not None:
                        sys.exit(log.read_text())
                    time.sleep(0.2)
                yield psutil.Process(process.pid), (found[1], int(found[2]))
            finally:
                process.terminate()


def measure_memory(server):
    """Return the resident bytes of the server's process and its descendants."""
    total = 0
    for process in [server, *server.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):  # Each grammar compiles in a short-lived process.
            total += process.memory_info().rss
    return total
