"""Moving data and time readings between the host and the device, without making either wait."""

import time
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

# The name, shape and type of each array in a parcel.
Manifest = tuple[tuple[str, tuple[int, ...], type], ...]


def staged(values: np.ndarray | Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A host tensor that a non-blocking copy can read. PyTorch holds pinned memory until the copy is done."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor if device.type == "cpu" else tensor.pin_memory()


def upload(values: np.ndarray | Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    return staged(values, dtype, device).to(device, non_blocking=True)


def write(target: Tensor, values: np.ndarray | Sequence[Any]) -> None:
    target.copy_(staged(values, target.dtype, target.device), non_blocking=True)


class Moment:
    """The point in the device's work at which this was made."""

    def __init__(self, device: torch.device) -> None:
        self._host_time = time.perf_counter()
        self._event = None if device.type == "cpu" else torch.get_device_module(device).Event(enable_timing=True)
        if self._event is not None:
            self._event.record()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "Moment") -> float:
        if self._event is None or earlier._event is None:
            return self._host_time - earlier._host_time
        return earlier._event.elapsed_time(self._event) / 1000


class Outbox:
    """Gathers a step's int32 and fp32 results, so that one copy brings them to the host."""

    def __init__(self, words: int, device: torch.device) -> None:
        self._buffer = torch.empty(words, dtype=torch.int32, device=device)

    def fill(self, tensors: Mapping[str, Tensor]) -> Manifest:
        parts = [tensor.flatten().view(torch.int32) for tensor in tensors.values()]
        torch.cat(parts, out=self._buffer.narrow(0, 0, sum(map(len, parts))))
        return tuple(
            (name, tuple(tensor.shape), np.float32 if tensor.is_floating_point() else np.int32)
            for name, tensor in tensors.items()
        )

    def send(self, manifest: Manifest) -> "Parcel":
        words = self._buffer[: sum(prod(shape) for _, shape, _ in manifest)]
        return Parcel(manifest, words.to("cpu", non_blocking=True, copy=True), Moment(words.device))


class Parcel:
    def __init__(self, manifest: Manifest, words: Tensor, sent: Moment) -> None:
        self._manifest, self._words, self.sent = manifest, words, sent

    def open(self) -> dict[str, np.ndarray]:
        """Waits for the device to get this far."""
        self.sent.wait()
        words, arrays = self._words.numpy(), dict[str, np.ndarray]()
        for name, shape, dtype in self._manifest:
            size = prod(shape)
            arrays[name], words = words[:size].view(dtype).reshape(shape), words[size:]
        return arrays
