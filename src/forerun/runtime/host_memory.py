"""The host memory that this process may use, given the machine, its cgroups and its resource limits."""

import errno
import resource
import sys

import psutil

from forerun.errors import LaunchError
from forerun.runtime.cgroups import MemoryLimit, read_memory_limits

_MIB = 2**20
# For each resource limit: its shell command, the field of `memory_info` that it bounds, and the bytes to keep free for
# thread stacks, malloc arenas, the kernel compiler and the tokenizer. Those abort the process if an allocation fails.
_RESOURCE_LIMITS = {
    resource.RLIMIT_AS: ("ulimit -v", "vms", 1280 * _MIB),
    resource.RLIMIT_DATA: ("ulimit -d", "data", 768 * _MIB),
}
# PyTorch's allocator, the dynamic loader and `threading` report a failed allocation with no specific exception type.
_ALLOCATION_MESSAGES = ("allocate memory", "bad_alloc", "failed to map segment", "can't start new thread")


def get_host_memory() -> MemoryLimit:
    """Return the smallest free size and the smallest total size among all limits."""
    machine = psutil.virtual_memory()
    limits = [MemoryLimit(machine.available, machine.total), *read_memory_limits(), *_read_resource_limits().values()]
    free_bytes, total_bytes = map(min, zip(*limits, strict=True))
    return MemoryLimit(max(free_bytes, 0), total_bytes)


def check_resource_limits() -> None:
    """Raise LaunchError if a resource limit leaves less than its reserve."""
    for command, limit in _read_resource_limits().items():
        if limit.free_bytes < 0:
            raise LaunchError(
                f"The memory limit of {limit.total_bytes // _MIB} MiB ({command}) is too low: the libraries alone "
                f"need at least {(limit.total_bytes - limit.free_bytes) // _MIB} MiB, and the model needs more."
            )


def describe_resource_limits() -> str:
    """Return a sentence to append to an out-of-memory message, or "" if no resource limit is set."""
    limits = [f"{limit.total_bytes // _MIB} MiB ({command})" for command, limit in _read_resource_limits().items()]
    return f" This process is limited to {' and '.join(limits)}." if limits else ""


def describe_allocation_failure(error: BaseException) -> str | None:
    """Return a message for the user if `error` is a failed allocation of host memory, and otherwise None."""
    is_memory_error = isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
    if is_memory_error or any(message in str(error) for message in _ALLOCATION_MESSAGES):
        return f"Out of memory: {error!r:.200}.{describe_resource_limits()}"
    return None


def _read_resource_limits() -> dict[str, MemoryLimit]:
    """Return the limits that are set, by shell command. `free_bytes` excludes the reserve and may be negative."""
    limits = {}
    for resource_id, (command, field, reserve_bytes) in _RESOURCE_LIMITS.items():
        soft_limit, _ = resource.getrlimit(resource_id)
        if sys.platform == "linux" and soft_limit != resource.RLIM_INFINITY:
            used_bytes = getattr(psutil.Process().memory_info(), field)
            limits[command] = MemoryLimit(soft_limit - used_bytes - reserve_bytes, soft_limit)
    return limits
