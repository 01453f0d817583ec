"""The hardware that figures were taken on, and how fast it reads memory."""

import platform
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from forerun.errors import LaunchError
from forerun.runtime.cgroups import apply_cpu_quota

_READ_SECONDS = 1.5  # new threads can share a core for a while before the system spreads them


def cpu_threads(given: Mapping[str, Any]) -> int:
    return given.get("cpu_threads", apply_cpu_quota(torch.get_num_threads()))


def choose_device(given: Mapping[str, Any]) -> torch.device:
    """Also gives PyTorch the threads that were asked for."""
    torch.set_num_threads(cpu_threads(given))
    kind, index = given.get("device", "cuda" if torch.cuda.is_available() else "cpu"), given.get("base_gpu_id", 0)
    if kind == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or index >= torch.cuda.device_count():
        raise LaunchError(f"this machine has no {kind} device {index}")
    return torch.device("cuda", index)


def describe(given: Mapping[str, Any]) -> dict[str, Any]:
    device = choose_device(given)
    return {
        "device": device.type,
        "name": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        "cpu_threads": cpu_threads(given),
        "host_memory_bytes": psutil.virtual_memory().total,
        "read_bytes_per_second": read_bandwidth(device),
        "system": platform.platform(),
        "python": platform.python_version(),
        "torch": torch.__version__,
    }


def raise_bandwidth(hardware: dict[str, Any]) -> None:
    """A CPU's bandwidth drifts with its neighbours, so it is measured again, and the best reading stands."""
    if hardware["device"] == "cpu":
        hardware["read_bytes_per_second"] = max(hardware["read_bytes_per_second"], read_bandwidth(torch.device("cpu")))


def _processor() -> str:
    match = (
        re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE) if psutil.LINUX else None
    )
    return match[1] if match else platform.processor() or platform.machine()


def read_bandwidth(device: torch.device) -> float:
    """Bytes a second, in the best of several sums over a buffer far larger than any cache."""
    if device.type == "cuda":
        buffer = torch.ones(min(2**30, torch.cuda.mem_get_info(device)[0] // 8), device=device)
    else:
        buffer = torch.from_numpy(np.ones(2**28, np.float32))  # NumPy asks for huge pages, as the kernels do
    passes = 20 if device.type == "cuda" else 1  # enough to hide a launch and the wait for it
    best, deadline = 0.0, time.perf_counter() + _READ_SECONDS
    while (began := time.perf_counter()) < deadline:
        sums = [buffer.sum() for _ in range(passes)]
        sums[-1].item()
        best = max(best, passes * buffer.nbytes / (time.perf_counter() - began))
    del buffer, sums
    torch.cuda.empty_cache()
    return best
