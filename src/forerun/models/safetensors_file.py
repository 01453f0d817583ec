"""Reading safetensors files through a `FileSnapshot`.

The safetensors package memory-maps a file to parse its header, with its `pread` back end too, so a concurrent
truncation would kill the process.
"""

import json
import os
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from forerun.errors import LaunchError
from forerun.models.fused_experts import Index
from forerun.models.snapshot import FileSnapshot

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_MAX_DIMENSIONS = 64
_MAX_ELEMENTS = 2**48
_MAX_READ_THREADS = 8
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


@dataclass(frozen=True)
class StoredTensor:
    """The location of a contiguous tensor in a file. Calling it reads the tensor into private memory."""

    snapshot: FileSnapshot
    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def byte_count(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def select(self, index: Index) -> "StoredTensor":
        """`index` holds integers and then at most one slice without a step, so the result is contiguous."""
        offset, shape = self.offset, self.shape
        for item in index:
            selected, shape = range(shape[0])[item], shape[1:]
            stride = prod(shape) * self.dtype.itemsize
            if isinstance(selected, range):
                offset, shape = offset + selected.start * stride, (len(selected), *shape)
            else:
                offset += selected * stride
        return replace(self, offset=offset, shape=shape)

    def __call__(self, rows: slice | None = None) -> Tensor:
        """With `rows`, the other rows of the result are uninitialised."""
        if not self.byte_count:
            return torch.empty(self.shape, dtype=self.dtype)
        part = self if rows is None else self.select((rows,))
        try:
            buffer = np.empty(self.byte_count, np.uint8)  # NumPy requests huge pages, which makes page faults rare
        except MemoryError:
            raise LaunchError(
                f"Insufficient memory to read a tensor of {self.byte_count} bytes from {self.path}."
            ) from None
        destination = buffer[part.offset - self.offset :][: part.byte_count].data
        self.snapshot.read_into(self.path, part.offset, destination, min(torch.get_num_threads(), _MAX_READ_THREADS))
        return torch.from_numpy(buffer).view(self.dtype).view(self.shape)


def read_header(snapshot: FileSnapshot, path: Path) -> dict[str, StoredTensor]:
    """The file's tensors by name. They must cover its data section exactly."""
    with snapshot.open_file(path) as file:
        file_size = os.fstat(file.fileno()).st_size
        header_size = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        data_offset = _LENGTH_BYTES + header_size
        if header_size > _MAX_HEADER_BYTES or data_offset > file_size:
            raise LaunchError(f"Cannot read {path}: invalid header size {header_size} in a file of {file_size} bytes.")
        content = file.read(header_size)
    try:
        header = json.loads(content.decode())
        if not isinstance(header, dict):
            raise ValueError("the header is not a JSON object")
        header.pop("__metadata__", None)
        tensors = {name: _parse_entry(name, entry, snapshot, path, data_offset) for name, entry in header.items()}
        end = data_offset
        for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].byte_count)):
            if tensor.offset != end:
                raise ValueError(f"the data_offsets of {name!r:.200} leave a gap or overlap another tensor")
            end += tensor.byte_count
        if end != file_size:
            raise ValueError(f"the header describes {end} bytes, but the file has {file_size}")
    except (ValueError, RecursionError) as error:
        raise LaunchError(f"Cannot read {path}: {error}.") from error
    return tensors


def _parse_entry(name: str, entry: Any, snapshot: FileSnapshot, path: Path, data_offset: int) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [start, end]} if (
            len(shape) <= _MAX_DIMENSIONS
            and all(type(number) is int and number >= 0 for number in (*shape, start, end))
            and prod(filter(None, shape)) <= _MAX_ELEMENTS
        ):
            if dtype not in _DTYPES:
                raise ValueError(f"{name!r:.200} has the unsupported dtype {dtype!r:.40}")
            tensor = StoredTensor(snapshot, path, data_offset + start, _DTYPES[dtype], tuple(shape))
            if tensor.byte_count == end - start:
                return tensor
    raise ValueError(f"{name!r:.200} has an invalid dtype, shape or data_offsets")
