"""Reading a set of files that another process may replace, delete, truncate or rewrite at any time.

No file is memory-mapped: truncating a mapped file raises SIGBUS, and rewriting one changes the tensors that view it.
"""

import os
import stat
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from forerun.errors import LaunchError

_CHUNK_BYTES = 8 << 20
_SAMPLE_BYTES = 16 << 10


@dataclass
class _FileRecord:
    """What was observed of one file.

    A different size or mtime is a change. A different device, inode or ctime is one only if the sampled bytes differ:
    chmod and link set the ctime, and network and FUSE file systems can renumber inodes.
    """

    version: tuple[int, int]  # size and mtime
    identities: set[tuple[int, int, int]] = field(default_factory=set)  # each device, inode and ctime that was seen
    samples: set[tuple[int, int, int]] = field(default_factory=set)  # offset, length and CRC-32 of bytes that were read

    def add_sample(self, offset: int, content: bytes | memoryview) -> None:
        self.samples.add((offset, len(content), zlib.crc32(content)))

    def matches_samples(self, descriptor: int) -> bool:
        return all(
            zlib.crc32(os.pread(descriptor, length, offset)) == checksum
            for offset, length, checksum in sorted(self.samples)
        )


class FileSnapshot:
    """Records the version of each file at its first use. Using any other version raises LaunchError.

    A change that preserves the size and mtime is reported only by `check_unchanged`, so a load must end with it.
    """

    def __init__(self) -> None:
        self._existence: dict[Path, bool] = {}
        self._records: dict[Path, _FileRecord] = {}

    def has_file(self, path: Path) -> bool:
        exists = os.path.exists(path)
        if self._existence.setdefault(path, exists) != exists:
            raise _make_changed_error(path)
        return exists

    def check_unchanged(self) -> None:
        """If this passes, all recorded versions existed at the same time."""
        for path in self._existence:
            self.has_file(path)
        for path, record in self._records.items():
            with self.open_file(path) as file:
                if len(record.identities) > 1 and not record.matches_samples(file.fileno()):
                    raise _make_changed_error(path)

    @contextmanager
    def open_file(self, path: Path) -> Iterator[BinaryIO]:
        """The version is checked before and after the body. An OSError in the body becomes a LaunchError."""
        try:
            # Without O_NONBLOCK, opening a FIFO would wait for a writer.
            with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
                self._check_version(path, file.fileno())
                try:
                    yield file
                finally:  # a concurrent change is the cause of any error in the body
                    self._check_version(path, file.fileno())
        except OSError as error:
            raise LaunchError(f"Cannot read {path}: {error.strerror}.") from error

    def read_into(self, path: Path, offset: int, buffer: memoryview, max_threads: int) -> None:
        """Fill `buffer` with the bytes of `path` from `offset` on."""
        with self.open_file(path) as file:

            def read_chunk(start: int) -> None:
                chunk, filled_bytes = buffer[start : start + _CHUNK_BYTES], 0
                while filled_bytes < len(chunk):
                    byte_count = os.preadv(file.fileno(), [chunk[filled_bytes:]], offset + start + filled_bytes)
                    if not byte_count:
                        raise _make_changed_error(path)
                    filled_bytes += byte_count
                self._records[path].add_sample(offset + start, chunk[:_SAMPLE_BYTES])

            if len(buffer) <= _CHUNK_BYTES:
                read_chunk(0)
                return
            with ThreadPoolExecutor(max_threads) as pool:
                list(pool.map(read_chunk, range(0, len(buffer), _CHUNK_BYTES)))

    def compute_checksum(self, path: Path) -> int:
        """The CRC-32 of the whole file."""
        checksum = 0
        with self.open_file(path) as file:
            while chunk := file.read(1 << 20):
                checksum = zlib.crc32(chunk, checksum)
        return checksum

    def check_checksum(self, path: Path, expected: int) -> None:
        """Detects writes that leave the timestamps unchanged: through a shared mapping, or within one clock tick."""
        if self.compute_checksum(path) != expected:
            raise _make_changed_error(path)

    def _check_version(self, path: Path, descriptor: int) -> None:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise LaunchError(f"Cannot read {path}: it is not a regular file.")
        version = status.st_size, status.st_mtime_ns
        if path not in self._records:
            self._records[path] = _FileRecord(version)
            for offset in 0, max(status.st_size - _SAMPLE_BYTES, 0):  # A PyTorch file ends with its tensors' CRCs.
                self._records[path].add_sample(offset, os.pread(descriptor, _SAMPLE_BYTES, offset))
        if self._records[path].version != version:
            raise _make_changed_error(path)
        self._records[path].identities.add((status.st_dev, status.st_ino, status.st_ctime_ns))


def _make_changed_error(path: Path) -> LaunchError:
    return LaunchError(f"{path} changed while the checkpoint was loading. Retry after it has been completely written.")
