"""The disk cache of compiled Triton kernels. A corrupt entry is a cache miss, and a failed write is a warning."""

import hashlib
import shutil
import tempfile
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from triton import knobs
from triton.runtime.cache import FileCacheManager

_CHECKSUM_SUFFIX = ".sha256"
_KNOBS_LOCK = threading.RLock()  # Triton's knobs are process-wide


@contextmanager
def use_verified_cache() -> Iterator[None]:
    """Make Triton use `VerifiedCacheManager` in this context, unless the user has set TRITON_CACHE_MANAGER."""
    with _KNOBS_LOCK, knobs.cache.scope():
        knobs.cache.manager_class = knobs.cache.manager_class or VerifiedCacheManager
        yield


class VerifiedCacheManager(FileCacheManager):
    """Stores a checksum beside each file. Files that cannot be cached go to a temporary directory."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self._is_override = override  # such files are written by the user, and have no checksums
        with suppress(OSError):  # creating the directory is the last step, and `put` reports the failure
            super().__init__(key, override, dump)

    def has_file(self, filename: str) -> bool:
        return super().has_file(filename) if self._is_override else _has_valid_checksum(self._make_path(filename))

    def get_group(self, filename: str) -> dict[str, str] | None:
        group = super().get_group(filename)
        return group if group and all(map(_has_valid_checksum, group.values())) else None

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        content = data if isinstance(data, bytes) else str(data).encode()
        try:
            super().put(hashlib.sha256(content).hexdigest(), filename + _CHECKSUM_SUFFIX)
            return super().put(content, filename)
        except OSError as error:
            warnings.warn(
                f"GPU kernels will be recompiled at each launch: cannot write to {knobs.cache.dir}: {error.strerror}. "
                "Set TRITON_CACHE_DIR to a writable directory.",
                RuntimeWarning,
                stacklevel=1,
            )
        path = self._temporary_directory / filename
        path.write_bytes(content)
        return str(path)

    @cached_property
    def _temporary_directory(self) -> Path:
        """Triton reads the files back before it releases their manager."""
        directory = tempfile.mkdtemp(prefix="forerun-triton-")
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        return Path(directory)


def _has_valid_checksum(path: str) -> bool:
    try:
        expected = Path(path + _CHECKSUM_SUFFIX).read_bytes()
        return hashlib.sha256(Path(path).read_bytes()).hexdigest().encode() == expected
    except OSError:
        return False
