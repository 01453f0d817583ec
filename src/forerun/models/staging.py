"""New values for a model's tensors, held outside the device until all of them are ready."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from tempfile import SpooledTemporaryFile, gettempdir
from typing import IO

import torch
from torch import Tensor

from forerun.errors import RequestError


class StagedWeights:
    def __init__(self, buffer: IO[bytes]) -> None:
        self._buffer = buffer
        self._destinations: list[Tensor] = []
        self._scratch = torch.empty(0, dtype=torch.uint8)  # reused, so that `commit` allocates no host memory

    def add_tensor(self, destination: Tensor, values: Tensor) -> None:
        """Keep a copy of `values`, which `commit` writes to `destination`."""
        if destination.nbytes > len(self._scratch):
            self._scratch = torch.empty(destination.nbytes, dtype=torch.uint8)
        scratch_tensor, scratch_bytes = self._view_scratch(destination)
        scratch_tensor.copy_(values)
        try:
            self._buffer.write(scratch_bytes)
            self._buffer.flush()
        except OSError as error:
            raise RequestError(
                f"The new weights fit neither in free memory nor in {gettempdir()}: {error.strerror}. "
                "Launch with TMPDIR set to a directory that has space for them."
            ) from error
        self._destinations.append(destination)

    def commit(self) -> None:
        self._buffer.seek(0)
        for destination in self._destinations:
            scratch_tensor, scratch_bytes = self._view_scratch(destination)
            self._buffer.readinto(scratch_bytes)  # type: ignore[attr-defined]
            destination.copy_(scratch_tensor)

    def _view_scratch(self, like: Tensor) -> tuple[Tensor, memoryview]:
        """The same memory as a tensor with the dtype and shape of `like`, and as bytes."""
        scratch = self._scratch[: like.nbytes]
        return scratch.view(like.dtype).view(like.shape), scratch.numpy().data


@contextmanager
def open_staging_buffer(byte_count: int, max_memory_bytes: int) -> Iterator[StagedWeights]:
    """In host memory if `byte_count` is at most `max_memory_bytes`, else in an unlinked temporary file."""
    # A max_size of 0 never rolls over to a file.
    buffer = SpooledTemporaryFile(max_size=0 if byte_count <= max_memory_bytes else 1)  # noqa: SIM115
    try:
        yield StagedWeights(buffer)
    finally:
        with suppress(OSError):  # closing repeats a failed flush, which `add_tensor` has reported
            buffer.close()
