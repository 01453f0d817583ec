"""The reference operations, gathered behind the contract. The other back ends start from this class."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from forerun.ops.experts import ExpertOps
from forerun.ops.quantize import Matrix, in_format
from forerun.ops.records import Linear, Role, WeightFormat
from forerun.ops.recurrence import RecurrentOps
from forerun.ops.torch import attention, layers, rows, trees
from forerun.ops.torch.experts import TorchExperts
from forerun.ops.torch.graphs import DeviceGraphs
from forerun.ops.torch.recurrence import TorchRecurrence


class TorchOps:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.has_fp8 = device.type != "npu"
        self._graphs = None if device.type == "cpu" else DeviceGraphs(device)

    @cached_property
    def experts(self) -> ExpertOps:
        return TorchExperts(self)

    @cached_property
    def recurrence(self) -> RecurrentOps:
        return TorchRecurrence(self)

    def row_bucket(self, rows: int) -> int:
        if self._graphs is None:
            return rows
        step = 1 << max(rows.bit_length() - 3, 0)  # four sizes per doubling
        return -(-rows // step) * step

    def context_bucket(self, context: int) -> int:
        return max(64, 1 << context.bit_length())

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        work()
        return work if self._graphs is None else self._graphs.record(work)

    def pack(self, weight: Matrix, bias: Tensor | None, role: Role, format: WeightFormat, fine: bool = False) -> Linear:
        bias = None if bias is None else bias.to(self.device, torch.float32)
        if format == "fp8" and not self.has_fp8:  # nor may the device be able to hold it
            weight, format = in_format(weight, "full", fine, self.dtype), "full"
        return layers.pack(in_format(weight.to(self.device), format, fine, self.dtype), bias, role)

    def unpack(self, matrix: Linear) -> tuple[Tensor, Tensor | None]:
        return matrix.weight, matrix.bias

    def add_norm(self, residual: Tensor, parts: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        total = residual if parts is None else sum(parts, residual)
        return total, layers.rms_norm(total, weight, eps).to(self.dtype)

    def gate(self, x: Tensor, logits: Tensor) -> Tensor:
        return (x * logits.float().sigmoid()).to(x.dtype)

    embed = staticmethod(layers.embed)
    linear = staticmethod(layers.linear)
    rope_store = staticmethod(attention.rope_store)
    attend = staticmethod(attention.attend)
    lay_out = staticmethod(rows.lay_out)
    accept = staticmethod(rows.accept)
    move = staticmethod(rows.move)
    match = staticmethod(trees.match)
    graft = staticmethod(trees.graft)
    rank = staticmethod(trees.rank)
