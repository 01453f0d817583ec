"""Servers that the benchmark starts on loopback, and stops."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import httpx

from forerun.bench.contestant import Contestant, Profile
from forerun.bench.endpoint import Endpoint
from forerun.bench.processes import Family, Frozen
from forerun.errors import EngineError, LaunchError

_HOST = "127.0.0.1"
_START_SECONDS = 1800  # enough to download a model


@contextmanager
def forerun_server(given: Mapping[str, Any]) -> Iterator[Contestant]:
    with tempfile.TemporaryDirectory() as folder:
        settings = Path(folder, "settings.yaml")
        settings.write_text(json.dumps(given, ensure_ascii=False), "utf-8")
        with serve([sys.executable, "-m", "forerun", "serve", "--config", str(settings)]) as server:
            yield server


@contextmanager
def serve(command: Sequence[str], known: Profile | None = None) -> Iterator[Contestant]:
    """The command must take --host and --port, and answer /health once it is ready."""
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                [*command, "--host", _HOST, "--port", str(port)], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        except OSError as error:
            raise LaunchError(f"cannot run {command[0]}: {error.strerror}") from None
        family = Family(process.pid)
        try:
            url = f"http://{_HOST}:{port}"
            if not _becomes_ready(process, url):
                raise LaunchError(f"the server did not start: {_last_lines(log)}")
            yield Frozen(Endpoint(url, known), family)
        except EngineError as error:
            if process.poll() is None:
                raise
            raise EngineError(f"{error}; {command[0]} ended with {process.returncode}: {_last_lines(log)}") from None
        finally:
            with suppress(subprocess.TimeoutExpired):
                family.stop(process.wait)
            process.wait()


def _last_lines(log: IO[bytes]) -> str:
    log.seek(0)
    return " | ".join(log.read().decode(errors="replace").strip().splitlines()[-5:])


def _becomes_ready(process: subprocess.Popen[bytes], url: str) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    with httpx.Client(trust_env=False) as client:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if client.get(f"{url}/health").is_success:
                    return True
            time.sleep(0.2)
    return False
