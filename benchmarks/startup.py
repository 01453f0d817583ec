"""Seconds from launching a server to its first token, and the memory that it then holds.

    python benchmarks/startup.py HuggingFaceTB/SmolLM2-1.7B-Instruct

It takes the server's flags. For a start with nothing compiled, point NUMBA_CACHE_DIR and TRITON_CACHE_DIR at an
empty folder.
"""

import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil


def peak_bytes(process: psutil.Process) -> int:
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    request = {"input_ids": [5, 6, 7], "sampling_params": {"max_new_tokens": 1}}
    client, start = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600), time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "forerun", "serve", *sys.argv[1:], "--port", str(port)]) as server:
        try:
            while server.poll() is None:
                try:
                    client.post("/generate", json=request).raise_for_status()
                except (httpx.ConnectError, httpx.HTTPStatusError):
                    time.sleep(0.1)
                    continue
                seconds, parent = time.perf_counter() - start, psutil.Process(server.pid)
                peak = sum(map(peak_bytes, [parent, *parent.children()]))
                print(f"first token after {seconds:.1f} s; peak resident memory {peak / 1e9:.2f} GB")
                return
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
