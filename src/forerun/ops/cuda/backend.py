"""The Triton kernels, gathered behind the contract."""

from functools import cached_property

import torch
from torch import Tensor

from forerun.ops.cuda import attention, layers, lookup, products, rows, trees, weights
from forerun.ops.cuda.experts import CudaExperts
from forerun.ops.cuda.prefetch import plan_prefetch
from forerun.ops.cuda.recurrence import CudaRecurrence
from forerun.ops.cuda.tiles import Gpu, Tiles
from forerun.ops.experts import ExpertOps
from forerun.ops.quantize import Matrix, in_format
from forerun.ops.records import Batch, Linear, Role, Shape, WeightFormat
from forerun.ops.recurrence import RecurrentOps
from forerun.ops.torch.backend import TorchOps

# What Triton's interpreter, which runs the kernels on the CPU, is taken for.
_INTERPRETER = Gpu(processors=4, shared_memory=99 << 10, hopper=False)


class CudaOps(TorchOps):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.gpu = _INTERPRETER if device.type == "cpu" else _describe(device)
        self.has_fp8 = self.gpu.fp8
        self.tiles = Tiles(self.gpu, dtype.itemsize)
        self._workspace = attention.make_workspace(self.gpu, device)

    @cached_property
    def experts(self) -> ExpertOps:
        return CudaExperts(self)

    @cached_property
    def recurrence(self) -> RecurrentOps:
        return CudaRecurrence(self)

    def context_bucket(self, context: int) -> int:
        # The kernels read each row's context on the device. They need to know only whether any is long.
        return attention.SHORT_CONTEXT if context <= attention.SHORT_CONTEXT else 1 << 30

    def pack(self, weight: Matrix, bias: Tensor | None, role: Role, format: WeightFormat, fine: bool = False) -> Linear:
        bias = None if bias is None else bias.to(self.device, torch.float32)
        format = "full" if format == "fp8" and not self.has_fp8 else format
        return weights.pack(in_format(weight.to(self.device), format, fine, self.dtype), bias, role, self.dtype)

    def unpack(self, matrix: Linear) -> tuple[Tensor, Tensor | None]:
        return weights.as_given(matrix)

    def linear(self, x: Tensor, matrix: Linear) -> Tensor:
        tile, parts = self.tiles.choose(matrix, x.shape[0])
        prefetch = plan_prefetch(matrix, tile, parts, max(x.shape[0], 1), self.gpu, self.dtype.itemsize)
        return products.multiply(x, matrix, tile, parts, prefetch)

    def add_norm(self, residual: Tensor, parts: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        return layers.add_norm(residual, parts, weight, eps, self.dtype)

    def attend(
        self, query: Tensor, kv: Tensor, slots: Tensor, batch: Batch, shape: Shape, first: Tensor | None
    ) -> Tensor:
        return attention.attend(query, kv, slots, batch, shape, first, self.gpu, self._workspace)

    embed = staticmethod(layers.embed)
    gate = staticmethod(layers.gate)
    rope_store = staticmethod(layers.rope_store)
    lay_out = staticmethod(rows.lay_out)
    accept = staticmethod(rows.accept)
    move = staticmethod(rows.move)
    match = staticmethod(lookup.match)
    graft = staticmethod(trees.graft)
    rank = staticmethod(trees.rank)


def _describe(device: torch.device) -> Gpu:
    found = torch.cuda.get_device_properties(device)
    shared_memory = found.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Gpu(found.multi_processor_count, shared_memory, found.major == 9, (found.major, found.minor) >= (8, 9))
