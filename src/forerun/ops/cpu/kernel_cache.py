"""The disk cache of compiled CPU kernels. A corrupt entry is a cache miss, and a failed write is a warning.

Numba's own cache files have no checksum, and corrupt object code crashes the process that loads it. This module keeps
Numba's choice of directory and its serialisation, and replaces the file format.
"""

import hashlib
import pickle
import sys
import uuid
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.serialize import dumps

_TOOLCHAIN = f"{sys.implementation.cache_tag}-numba{numba.__version__}-llvmlite{llvmlite.__version__}"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def compile_cfunc(function: Callable[..., None], signature: Any, options: Mapping[str, Any]) -> Any:
    """As `numba.cfunc(cache=True)`. `function.__qualname__` must identify the source, `signature` and the CPU."""
    cfunc: Any = CFunc(function, (signature.args, signature.return_type), locals={}, options=dict(options))
    try:
        cache = FunctionCache(function)
    except RuntimeError:  # raised when no candidate directory is writable
        _warn_not_cached("no cache directory is writable")
    else:
        cache._cache_file = _CacheEntry(Path(cache.cache_path, f"{function.__qualname__}.{_TOOLCHAIN}.kernel"))
        # Numba probes the directory before each write and raises if that fails. `_CacheEntry.save` handles failures.
        cache._impl.locator.ensure_cache_path = lambda: None
        cfunc._cache = cache
    cfunc.compile()
    return cfunc


class _CacheEntry:
    """One kernel's file: a SHA-256 checksum and a pickle. The methods are those of Numba's `IndexDataCacheFile`."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def load(self, key: object) -> Any:
        try:
            content = self._path.read_bytes()
        except OSError:
            return None
        checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        return pickle.loads(payload) if checksum == self._compute_checksum(payload) else None

    def save(self, key: object, data: Any) -> None:
        payload, temporary_path = dumps(data), self._path.with_name(f"{uuid.uuid4().hex}.tmp")
        try:
            temporary_path.write_bytes(self._compute_checksum(payload) + payload)
            temporary_path.replace(self._path)
        except OSError as error:
            _warn_not_cached(f"cannot write to {self._path.parent}: {error.strerror}")
            with suppress(OSError):
                temporary_path.unlink()

    def _compute_checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(self._path.name.encode() + payload).digest()


def _warn_not_cached(reason: str) -> None:
    message = f"CPU kernels will be recompiled at each launch: {reason}. Set NUMBA_CACHE_DIR to a writable directory."
    warnings.warn(message, RuntimeWarning, stacklevel=1)
