"""Defaults follow cgroup limits, read from fake cgroup trees, and resource limits."""

import mmap
import random
import resource
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch

from forerun import Engine
from forerun.config.resolve import resolve
from forerun.engine.launch import gather_facts
from forerun.engine.memory import allowance, free_and_total, used
from forerun.errors import LaunchError
from forerun.runtime.cgroups import apply_cpu_quota
from forerun.server.replicas import share_out
from tests import tiny
from tests.config.facts import CPU, GIB, GPU, facts, settings

HOST = torch.device("cpu")
MIB = 2**20
V1_UNLIMITED = 2**63 - 4096
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="memory resource limits are read only on Linux")


@pytest.fixture
def mount_cgroups(tmp_path, monkeypatch):
    """Fake a machine with 60 of 64 GiB free. Return a function that writes one cgroup per level, outermost first."""
    monkeypatch.setattr("forerun.runtime.cgroups.PROC_SELF", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=60 * GIB, total=64 * GIB))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)

    def mount(version, levels, mount_root="/"):
        directory = mount_point = tmp_path / f"cgroup v{version}"
        for files in levels:
            directory.mkdir(exist_ok=True)
            for name, value in files.items():
                (directory / name).write_text(f"{value}\n")
            directory /= "a:b"
        path = mount_root.rstrip("/") + "/a:b" * (len(levels) - 1) or "/"
        (tmp_path / "cgroup").write_text(f"4:cpu,cpuacct,memory:{path}\n0::/\n" if version == 1 else f"0::{path}\n")
        filesystem = "cgroup cgroup rw,cpu,cpuacct,memory" if version == 1 else "cgroup2 cgroup2 rw"
        escaped_mount_point = str(mount_point).replace(" ", r"\040")
        (tmp_path / "mountinfo").write_text(
            "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
            f"30 20 0:26 {mount_root} {escaped_mount_point} rw shared:4 - {filesystem}\n"
        )

    return mount


def make_cgroup(version, limit=None, anonymous=0, cache=0, quota=None):
    """Return a cgroup's files. `anonymous` bytes, half of them shared memory, cannot be reclaimed."""
    statistics = {"active_file": cache // 2, "inactive_file": cache // 2, "shmem": anonymous // 2}
    prefix = "total_" if version == 1 else ""
    files = {"memory.stat": "\n".join(f"{prefix}{name} {value}" for name, value in statistics.items())}
    if version == 1:
        files |= {"memory.limit_in_bytes": limit or V1_UNLIMITED, "memory.usage_in_bytes": anonymous + cache}
        return files | {"cpu.cfs_quota_us": int(quota * 50_000) if quota else -1, "cpu.cfs_period_us": 50_000}
    files |= {"memory.max": limit or "max", "memory.high": "max", "memory.current": anonymous + cache}
    return files | {"cpu.max": f"{int(quota * 50_000) if quota else 'max'} 50000"}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("mount_root", ["/", "/docker/abc"])
def test_the_tightest_ancestor_sets_each_limit(mount_cgroups, version, mount_root):
    rng = random.Random(0)
    for _ in range(20):
        limits = [rng.choice([None, 4 * GIB, 8 * GIB, 100 * GIB]) for _ in range(3)]
        usages = [rng.randrange(6) * GIB for _ in range(3)]
        quotas = [rng.choice([None, 2, 5, 64]) for _ in range(3)]
        levels = list(zip(limits, usages, [3 * GIB] * 3, quotas, strict=True))
        mount_cgroups(version, [make_cgroup(version, *level) for level in levels], mount_root)
        expected_free = min([60 * GIB, *(max(limit - usage, 0) for limit, usage, *_ in levels if limit)])
        assert free_and_total(HOST) == (expected_free, min([64 * GIB, *filter(None, limits)]))
        assert apply_cpu_quota(16) == min([16, *filter(None, quotas)])


@pytest.mark.parametrize(
    ("version", "files", "expected_gib"),
    [
        (2, {}, (60, 64)),
        (2, {"memory.max": 8 * GIB, "memory.high": 2 * GIB, "memory.current": GIB}, (1, 2)),
        (1, {"memory.limit_in_bytes": V1_UNLIMITED, "memory.stat": f"hierarchical_memory_limit {GIB}"}, (1, 1)),
    ],
)
def test_missing_files_throttling_limits_and_hidden_ancestors(mount_cgroups, version, files, expected_gib):
    mount_cgroups(version, [files])
    assert free_and_total(HOST) == tuple(size * GIB for size in expected_gib)


def test_a_system_without_cgroups_has_the_whole_machine(mount_cgroups):
    assert (free_and_total(HOST), apply_cpu_quota(16)) == ((60 * GIB, 64 * GIB), 16)


def test_a_container_sets_the_thread_count_and_the_memory_budget(mount_cgroups, tmp_path, monkeypatch):
    mount_cgroups(2, [make_cgroup(2, limit=4 * GIB, cache=3 * GIB, quota=3.5)])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    model_config = tiny.save_model(tmp_path / "model").config
    arguments = {"model_path": str(tmp_path / "model"), "device": "cpu"}
    launch_facts = gather_facts(arguments)
    resolved = resolve(arguments, launch_facts).settings
    assert (resolved.cpu_threads, resolved.mem_fraction_static, launch_facts.device.memory_bytes) == (4, 0.75, 4 * GIB)
    kv_values = 2 * model_config.num_hidden_layers * model_config.num_key_value_heads * model_config.head_dim
    assert launch_facts.model.kv_token_bytes == 2 * kv_values
    cores = [[core] for core in range(64)]
    assert [replica["cpu_threads"] for replica, _ in share_out({"dp_size": 2}, cores)] == [2, 2]


@pytest.mark.parametrize(
    ("device", "weight_mib", "context_length", "arguments", "expected_mib"),
    [
        (CPU, 10, 512, {}, 1024),
        (CPU, 512, 8192, {}, 4 * 512),
        (CPU, 512, 32768, {}, 3 * 1024),
        (CPU, 512, 32768, {"dtype": "float32", "tp_size": 2}, 3 * 1024),
        (CPU, 512, 8192, {"mem_fraction_static": 0.5}, 32 * 1024),
        (CPU, 512, 8192, {"max_total_tokens": 10**6}, 48 * 1024),
        (GPU, 512, 8192, {}, 56 * 1024),
    ],
)
def test_only_the_default_cpu_cache_is_bounded(
    mount_cgroups, device, weight_mib, context_length, arguments, expected_mib
):
    device = replace(device, memory_bytes=64 * GIB, free_bytes=64 * GIB)
    model = {"weight_bytes": weight_mib * MIB, "context_length": context_length, "kv_token_bytes": 32 * 1024}
    budget = allowance(settings(facts(device, **model), **arguments), HOST, used_at_launch=used(HOST) + GIB)
    assert budget.left == expected_mib * MIB


@linux_only
@pytest.mark.parametrize(("resource_id", "field"), [(resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")])
def test_a_resource_limit_bounds_free_memory(mount_cgroups, monkeypatch, resource_id, field):
    limit = getattr(psutil.Process().memory_info(), field) + 4 * GIB
    monkeypatch.setattr(
        resource, "getrlimit", lambda key: (limit if key == resource_id else resource.RLIM_INFINITY, -1)
    )
    assert 2 * GIB < free_and_total(HOST)[0] < 3.5 * GIB


@linux_only
@pytest.mark.parametrize(("command", "option"), [("serve", "-v"), ("serve", "-d"), ("config", "-v")])
def test_a_low_ulimit_is_a_one_line_error(tmp_path, command, option):
    script = f'ulimit {option} 204800 && exec "$0" -m forerun {command} "$1" --port 0'
    result = subprocess.run(["sh", "-c", script, sys.executable, tmp_path], capture_output=True, text=True, timeout=99)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and f"200 MiB (ulimit {option})" in line


@pytest.mark.parametrize(
    "allocate", [lambda: bytearray(2**62), lambda: torch.empty(2**60), lambda: mmap.mmap(-1, 2**62)]
)
def test_a_failed_allocation_at_launch_logs_no_traceback(monkeypatch, caplog, allocate):
    monkeypatch.setattr("forerun.api.engine.load_core", lambda _: allocate())
    with pytest.raises(LaunchError, match=r"^Out of memory"):
        Engine()
    assert not caplog.records
