"""A corrupt or unwritable kernel cache costs a compilation, and never stops a launch."""

import ctypes
import errno
import os
import resource
import tempfile
from pathlib import Path

import numba
import pytest
from numba import types

from forerun.ops.cpu.kernel_cache import compile_cfunc

CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "garbage": lambda content: b"\x80garbage" * 100,
    "object code": lambda content: content.replace(b"\x7fELF", b"\x7fELG") + b"\0" * (b"\x7fELF" not in content),
}


def increment(pointer):
    pointer[0] += 1


def count_cache_hits():
    """Compiles or loads the kernel, and checks its result."""
    cfunc, value = compile_cfunc(increment, types.void(types.CPointer(types.int64)), {}), ctypes.c_int64(41)
    cfunc.ctypes(ctypes.pointer(value))
    assert value.value == 42
    return cfunc.cache_hits


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    yield tmp_path / "cache"
    monkeypatch.undo()
    numba.config.reload_config()


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


def test_corrupt_cpu_kernel_is_recompiled_and_replaced(cache_directory):
    assert count_cache_hits() == 0
    for corrupt in CORRUPTIONS.values():
        (path,) = list_files(cache_directory)
        path.write_bytes(corrupt(path.read_bytes()))
        assert [count_cache_hits(), count_cache_hits()] == [0, 1]


def test_cpu_kernel_runs_when_the_disk_is_full(cache_directory):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.warns(RuntimeWarning, match="File too large. Set NUMBA_CACHE_DIR"):
            assert count_cache_hits() == 0
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list_files(cache_directory)


def test_cpu_kernel_runs_when_no_directory_is_writable(monkeypatch):
    def raise_read_only(**_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(tempfile, "TemporaryFile", raise_read_only)  # permissions do not restrict root
    with pytest.warns(RuntimeWarning, match="no cache directory is writable"):
        assert count_cache_hits() == 0


@pytest.fixture
def open_triton_cache():
    pytest.importorskip("triton")
    from triton import knobs
    from triton.runtime.cache import get_cache_manager

    from forerun.ops.cuda.kernel_cache import use_verified_cache

    def open_triton_cache():
        with use_verified_cache():
            return get_cache_manager("abcd")

    yield open_triton_cache
    assert knobs.cache.manager_class is None


def put_triton_kernel(cache):
    """The calls that `triton.compile` makes."""
    group = {"k.cubin": cache.put(b"\x7fELF binary", "k.cubin"), "k.json": cache.put("{}", "k.json", binary=False)}
    cache.put_group("k.json", group)
    return group


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_triton_file_is_a_cache_miss(open_triton_cache, cache_directory, corruption):
    group = put_triton_kernel(open_triton_cache())
    for path in list_files(cache_directory):
        assert open_triton_cache().get_group("k.json") == group
        path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
        assert open_triton_cache().get_group("k.json") is None
        assert open_triton_cache().get_file(path.name.removesuffix(".sha256")) is None
        put_triton_kernel(open_triton_cache())


def test_unwritable_triton_cache_uses_a_temporary_directory(open_triton_cache, cache_directory):
    cache_directory.touch()  # a file, so that no directory can be created there
    cache = open_triton_cache()
    with pytest.warns(RuntimeWarning, match="Set TRITON_CACHE_DIR"):
        path = Path(put_triton_kernel(cache)["k.cubin"])
    assert path.read_bytes() == b"\x7fELF binary"
    del cache
    assert not path.parent.exists()
