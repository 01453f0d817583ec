"""The memory limits and CPU quotas of this process's Linux control groups, in cgroup v1 and v2."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

PROC_SELF = Path("/proc/self")


class MemoryLimit(NamedTuple):
    free_bytes: int
    total_bytes: int


def read_memory_limits() -> list[MemoryLimit]:
    """Return the limits of this process's cgroup and its ancestors. Reclaimable page cache counts as free."""
    limits = []
    for directory, version in _find_cgroups("memory"):
        statistics = dict(line.split() for line in _read_text(directory / "memory.stat").splitlines())
        if version == 2:
            # Above memory.high the kernel throttles the process until it is unusable.
            values = [_read_text(directory / name) for name in ("memory.max", "memory.high")]
            usage_file, prefix = "memory.current", ""
        else:
            # hierarchical_memory_limit includes ancestors that are not mounted in a container.
            values = [_read_text(directory / "memory.limit_in_bytes"), statistics.get("hierarchical_memory_limit", "")]
            usage_file, prefix = "memory.usage_in_bytes", "total_"
        cache_bytes = sum(int(statistics.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
        used_bytes = max(int(_read_text(directory / usage_file) or 0) - cache_bytes, 0)
        limits += [MemoryLimit(max(int(value) - used_bytes, 0), int(value)) for value in values if value.isdigit()]
    return limits


def apply_cpu_quota(core_count: int) -> int:
    """Return `core_count`, or the smallest CPU quota of this process's cgroup and its ancestors, rounded up."""
    for directory, version in _find_cgroups("cpu"):
        if version == 2:
            quota, _, period = _read_text(directory / "cpu.max").partition(" ")
        else:
            quota, period = (_read_text(directory / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
        if quota.isdigit() and period.isdigit():  # No quota is "max" in v2 and -1 in v1.
            core_count = min(core_count, -(-int(quota) // int(period)))
    return core_count


def _find_cgroups(controller: str) -> Iterator[tuple[Path, int]]:
    """Yield the directory and the cgroup version of this process's cgroup and of each mounted ancestor."""
    cgroup_paths: dict[str, PurePosixPath] = {}  # by controller; the v2 hierarchy has the empty name
    for line in _read_text(PROC_SELF / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        cgroup_paths |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    version = 1 if controller in cgroup_paths else 2
    cgroup_path = cgroup_paths.get(controller if version == 1 else "")
    if cgroup_path is None:
        return
    for line in _read_text(PROC_SELF / "mountinfo").splitlines():
        fields = line.split(" ")
        filesystem, options = fields[-3], fields[-1].split(",")
        if filesystem == "cgroup2" if version == 2 else filesystem == "cgroup" and controller in options:
            mount_root, mount_point = map(_unescape_path, fields[3:5])
            if cgroup_path.is_relative_to(mount_root) and ".." not in cgroup_path.parts:
                relative_path = cgroup_path.relative_to(mount_root)
                yield from ((Path(mount_point, path), version) for path in (relative_path, *relative_path.parents))


def _unescape_path(field: str) -> str:
    """mountinfo writes whitespace and backslashes as octal escapes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read_text(path: Path) -> str:
    """Return "" for a file that is absent, as it is without Linux or where a controller is disabled."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
