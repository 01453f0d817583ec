"""A checkpoint that changes while it loads gives one whole checkpoint or an error, and loaded weights are private."""

import os
import random
import resource
import shutil
from contextlib import closing
from itertools import count

import pytest
import torch
from safetensors.torch import load_file

from forerun.engine import agreement
from forerun.errors import LaunchError, RequestError
from forerun.models import snapshot
from forerun.models.checkpoint import Checkpoint
from forerun.models.weights import StoredWeights
from tests import tiny
from tests.engine.driving import job, start, together

SETTINGS = {"speculative_algorithm": "NONE", "kernel_backend": "torch", "dtype": "bfloat16"}


def generate(core):
    core.flush()
    return together(core, [job(0, range(20), 2)])


def pair_weight_files(directory, replacement):
    return [(path, replacement / path.name) for path in sorted(directory.glob("*.safetensors"))]


def replace_files(directory, replacement):
    for path, source in pair_weight_files(directory, replacement):
        shutil.copy(source, directory / "temporary").replace(path)


def rewrite_files(directory, replacement):
    """As `rsync --inplace --times` does: the inode, size and mtime stay the same."""
    for path, source in pair_weight_files(directory, replacement):
        status = path.stat()
        while path.stat().st_ctime_ns == status.st_ctime_ns:  # timestamps advance once per clock tick
            with path.open("r+b") as file:
                file.write(source.read_bytes())
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def truncate_files(directory, replacement):
    for path, _ in pair_weight_files(directory, replacement):
        os.truncate(path, 100)


def delete_directory(directory, replacement):
    shutil.rmtree(directory.resolve())


def swap_directory(directory, replacement):
    actual_directory = directory.resolve()
    actual_directory.rename(directory.with_name("previous"))
    shutil.copytree(replacement, actual_directory)


def swap_symlink(directory, replacement):
    directory.unlink()
    directory.symlink_to(replacement)


CHANGES = [replace_files, rewrite_files, truncate_files, delete_directory, swap_directory, swap_symlink]


@pytest.fixture(scope="module", params=["1GB", "60kB"], ids=["one file", "shards"])
def checkpoints(request, tmp_path_factory):
    """Three checkpoints of one shape: served, loading, and written over the one that is loading."""
    root = tmp_path_factory.mktemp("checkpoints")
    for seed in range(3):
        model = tiny.save_model(root / "scratch", seed=seed)
        model.bfloat16().save_pretrained(root / str(seed), max_shard_size=request.param)
    return [root / str(seed) for seed in range(3)]


@pytest.fixture(scope="module")
def core(checkpoints):
    with closing(start(checkpoints[0], "cpu", **SETTINGS)) as core:
        yield core


@pytest.fixture
def directory(checkpoints, tmp_path):
    (tmp_path / "latest").symlink_to(shutil.copytree(checkpoints[1], tmp_path / "checkpoint"))
    return tmp_path / "latest"


def call_before_read(monkeypatch, read_index, callback):
    """Call `callback` just before the tensor read with that index."""
    take, indices = StoredWeights.take, count()

    def take_after_callback(self, *args, **kwargs):
        if next(indices) == read_index:
            callback()
        return take(self, *args, **kwargs)

    monkeypatch.setattr(StoredWeights, "take", take_after_callback)


@pytest.mark.parametrize("change", CHANGES)
def test_change_during_update_keeps_old_weights(core, checkpoints, directory, monkeypatch, change):
    expected, read_index = generate(core), random.Random(change.__name__).randrange(21)
    call_before_read(monkeypatch, read_index, lambda: change(directory, checkpoints[2]))
    with pytest.raises(RequestError, match=f"{directory}/.* changed while|Cannot read {directory}/"):
        core.update_weights_from_disk(str(directory))
    assert generate(core) == expected


def test_rewrite_without_timestamp_change_keeps_old_weights(core, checkpoints, directory, monkeypatch):
    expected = generate(core)
    monkeypatch.setattr(snapshot, "_SAMPLE_BYTES", 0)  # Only the whole-file checksums can detect the change.
    call_before_read(monkeypatch, 10, lambda: rewrite_files(directory, checkpoints[2]))
    with pytest.raises(RequestError, match="changed while"):
        core.update_weights_from_disk(str(directory))
    assert generate(core) == expected


def test_truncation_inside_a_read_keeps_old_weights(core, directory, monkeypatch):
    def truncate_and_read(*args, preadv=os.preadv):
        truncate_files(directory, directory)
        return preadv(*args)

    expected = generate(core)
    monkeypatch.setattr(os, "preadv", truncate_and_read)
    with pytest.raises(RequestError, match="changed while"):
        core.update_weights_from_disk(str(directory))
    assert generate(core) == expected


@pytest.mark.parametrize("free_bytes", [1 << 40, 0], ids=["in memory", "on disk"])
def test_commit_does_not_read_the_checkpoint(checkpoints, directory, monkeypatch, free_bytes):
    monkeypatch.setattr(agreement, "free_and_total", lambda device: (free_bytes, 1 << 40))
    with (
        closing(start(checkpoints[0], "cpu", **SETTINGS)) as updated,
        closing(start(directory, "cpu", **SETTINGS)) as expected,
    ):
        monkeypatch.setattr(updated._ranks, "poll", lambda topic, value: delete_directory(directory, None) or [value])
        updated.update_weights_from_disk(str(directory))
        assert not directory.exists()
        assert generate(updated) == generate(expected)


def test_full_staging_disk_keeps_old_weights(core, directory, monkeypatch):
    expected, limits = generate(core), resource.getrlimit(resource.RLIMIT_FSIZE)
    monkeypatch.setattr(agreement, "free_and_total", lambda device: (0, 1 << 40))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(RequestError, match="TMPDIR"):
            core.update_weights_from_disk(str(directory))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert generate(core) == expected


def test_failed_allocation_keeps_old_weights(core, directory, monkeypatch):
    expected = generate(core)
    call_before_read(monkeypatch, 10, lambda: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(RequestError, match="Cannot stage"):
        core.update_weights_from_disk(str(directory))
    assert generate(core) == expected


@pytest.mark.parametrize("change", CHANGES)
def test_change_during_launch_raises_launch_error(checkpoints, directory, monkeypatch, change):
    call_before_read(monkeypatch, 10, lambda: change(directory, checkpoints[2]))
    with pytest.raises(LaunchError, match=f"{directory}/.* changed while|Cannot read {directory}/"):
        start(directory, "cpu", **SETTINGS)


def link_and_chmod_files(directory):
    for path in list(directory.iterdir()):
        ctime_ns = path.stat().st_ctime_ns
        os.link(path, directory.with_name(path.name))
        while path.stat().st_ctime_ns == ctime_ns:  # timestamps advance once per clock tick
            path.chmod(0o444)


def renumber_inodes(directory):
    """As a FUSE file system does after it has evicted its cached entries."""
    for path in list(directory.iterdir()):
        shutil.copy2(path, directory / "temporary").replace(path)


@pytest.mark.parametrize("change", [link_and_chmod_files, renumber_inodes])
def test_metadata_change_during_launch_is_accepted(checkpoints, directory, monkeypatch, change):
    with closing(start(checkpoints[1], "cpu", **SETTINGS)) as core:
        expected = generate(core)
    call_before_read(monkeypatch, 10, lambda: change(directory))
    with closing(start(directory, "cpu", **SETTINGS)) as core:
        assert generate(core) == expected


def test_rewrite_after_launch_does_not_change_the_output(checkpoints, directory):
    with closing(start(directory, "cpu", **SETTINGS)) as core:
        expected = generate(core)
        rewrite_files(directory, checkpoints[2])
        assert generate(core) == expected


def test_multithreaded_partial_reads_match_safetensors(checkpoints, monkeypatch):
    expected = {}
    for path in checkpoints[0].glob("*.safetensors"):
        expected |= load_file(path)
    monkeypatch.setattr(snapshot, "_CHUNK_BYTES", 1000)
    monkeypatch.setattr(os, "preadv", lambda fd, buffers, offset, read=os.preadv: read(fd, [buffers[0][:333]], offset))
    weights = StoredWeights(Checkpoint.find(str(checkpoints[0])))
    for rows in slice(None), slice(17, 200):
        actual = weights.take("lm_head.weight", tiny.VOCABULARY, 64, rows=rows)
        assert torch.equal(actual[rows], expected["lm_head.weight"][rows])


def test_fifo_in_place_of_a_file_is_rejected(core, directory):
    path = min(directory.glob("*.safetensors"))
    path.unlink()
    os.mkfifo(path)
    with pytest.raises(RequestError, match=f"{path}: it is not a regular file"):
        core.update_weights_from_disk(str(directory))
