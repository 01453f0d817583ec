"""Products and norms."""

import torch
from torch import Tensor
from torch.nn import functional

from forerun.ops.quantize import Matrix, Quantized, quantize, widen
from forerun.ops.records import Linear, Role


def pack(weight: Matrix, bias: Tensor | None, role: Role) -> Linear:
    stored, inputs = weight.shape
    outputs = stored // 2 if role is Role.GATED else stored
    if isinstance(weight, Tensor):
        return Linear(weight.contiguous(), None, bias, inputs, outputs, "full", role)
    levels, scale = weight.levels.contiguous(), weight.scale.contiguous()
    return Linear(levels, scale, bias, inputs, outputs, weight.format, role, group=weight.group)


def _held(matrix: Linear) -> Matrix:
    if matrix.scale is None:
        return matrix.weight
    return Quantized(matrix.weight, matrix.scale, matrix.group, matrix.format)


def embed(matrix: Linear, tokens: Tensor) -> Tensor:
    return widen(_held(matrix)[tokens], torch.float32)


def linear(x: Tensor, matrix: Linear) -> Tensor:
    # FP8 weights meet FP8 rows, each rounded by its own largest value.
    rows = widen(quantize(x, "fp8"), x.dtype) if matrix.format == "fp8" else x
    y = functional.linear(rows, widen(_held(matrix), x.dtype)).float()
    if matrix.bias is not None:
        y = y + matrix.bias
    match matrix.role:
        case Role.PLAIN:
            return y.to(x.dtype)
        case Role.GATED:
            gate, up = y.chunk(2, dim=1)
            activated = functional.gelu(gate, approximate="tanh") if matrix.gelu else functional.silu(gate)
            return (activated * up).to(x.dtype)
        case Role.PARTIAL:
            return y[None]
        case Role.SCORES:
            return y


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight
