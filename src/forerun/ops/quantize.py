"""Weights of 8 or 4 bits in no back end's layout: as a checkpoint stores them, or as they are rounded at load."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from forerun.ops.records import FP8, FP8_LARGEST, WeightFormat

BITS: dict[WeightFormat, int] = {"full": 16, "fp8": 8, "int8": 8, "int4": 4}
SMALLEST_GROUP = 32  # the kernels hold groups of any multiple of this

# A group's largest weight goes near the lowest level. Of these offsets from it, the one with the least error is kept.
NUDGES = (0.0, -0.8, -0.4, 0.4, 0.8)
# An error counts by its weight's square, plus this many times the group's mean square. Large weights matter most.
EVEN_SHARE = 3.0

# Inputs that share a scale: for drafts, and where a target asks for fine rounding.
_GROUPS: dict[WeightFormat, tuple[int, int]] = {"fp8": (0, 0), "int8": (0, 64), "int4": (64, 32)}
# Bounds fp32 temporaries, in elements.
_AT_ONCE = 1 << 25


@dataclass(frozen=True)
class Quantized:
    """A matrix [N, K] whose every weight is its level times its group's scale."""

    levels: Tensor  # [N, K] FP8, or signed in int8
    scale: Tensor  # [N, groups] fp32
    group: int  # inputs that share a scale, but for a short last group; 0 if all do
    format: WeightFormat

    @property
    def shape(self) -> torch.Size:
        return self.levels.shape

    def __getitem__(self, rows: slice | Tensor) -> "Quantized":
        return replace(self, levels=self.levels.view(torch.int8)[rows].view(self.levels.dtype), scale=self.scale[rows])

    def columns(self, kept: slice) -> "Quantized":
        start, stop, _ = kept.indices(self.shape[1])
        if not self.group:
            return replace(self, levels=self.levels[:, kept])
        whole = self.regrouped(math.gcd(self.group, start))
        scale = whole.scale[:, start // whole.group : -(-stop // whole.group)]
        return replace(whole, levels=self.levels[:, kept], scale=scale)

    def regrouped(self, group: int) -> "Quantized":
        """The same weights in groups that divide the present ones."""
        if group == self.group:
            return self
        count = -(-self.shape[1] // group)
        scale = self.scale.repeat_interleave(self.group // group if self.group else count, 1)
        return replace(self, scale=scale[:, :count], group=group)

    def to(self, device: torch.device) -> "Quantized":
        return replace(self, levels=self.levels.to(device), scale=self.scale.to(device))


Matrix = Tensor | Quantized


def widen(weight: Matrix, dtype: torch.dtype) -> Tensor:
    if isinstance(weight, Tensor):
        return weight.to(dtype)
    levels, scale, group = weight.levels, weight.scale, weight.group
    return (levels.float() * (scale.repeat_interleave(group, 1)[:, : levels.shape[1]] if group else scale)).to(dtype)


def stack(parts: Sequence[Matrix], dtype: torch.dtype) -> Matrix:
    """One above the other. Parts of several formats are widened to `dtype`."""
    if len(parts) == 1:
        return parts[0]
    quantized = [part for part in parts if isinstance(part, Quantized)]
    if len(quantized) < len(parts) or len({part.format for part in quantized}) > 1:
        return torch.cat([widen(part, dtype) for part in parts])
    alike = [part.regrouped(math.gcd(*(each.group for each in quantized))) for part in quantized]
    levels = torch.cat([part.levels.view(torch.int8) for part in alike]).view(alike[0].levels.dtype)
    return replace(alike[0], levels=levels, scale=torch.cat([part.scale for part in alike]))


def slab_rows(inputs: int) -> int:
    """How many rows of a large matrix to work on at once."""
    return max(_AT_ONCE // inputs, 1)


def in_format(weight: Matrix, format: WeightFormat, fine: bool, dtype: torch.dtype) -> Matrix:
    """Weights that have the format already stay as they are. Others are rounded to it, from the model's `dtype`."""
    if isinstance(weight, Quantized) and weight.format == format:
        return weight
    weight = widen(weight, dtype)
    if format == "full":
        return weight
    return stack([quantize(slab, format, fine) for slab in weight.split(slab_rows(weight.shape[1]))], dtype)


def quantize(weight: Tensor, format: WeightFormat, fine: bool = False) -> Quantized:
    """A group's largest weight lands on the lowest integer level, so the one extra negative level is not wasted."""
    inputs, group = weight.shape[1], _GROUPS[format][fine]
    if format == "fp8":
        scale = weight.float().abs().amax(1, keepdim=True).clamp(min=1e-30) / FP8_LARGEST
        return Quantized((weight / scale).to(FP8), scale, group, format)
    size, half = group or inputs, 1 << BITS[format] - 1
    groups = functional.pad(weight, (0, -inputs % size)).float().unflatten(1, (-1, size))
    low, high = groups.aminmax(dim=2, keepdim=True)
    scale = torch.where(high > -low, high, low) / -half
    if fine:
        scale = (_best_scale(groups, scale, half) if format == "int4" else scale).to(weight.dtype).float()
    levels = _levels(groups, scale, half).to(torch.int8).flatten(1)
    return Quantized(levels[:, :inputs], scale.squeeze(2), group, format)


def _levels(groups: Tensor, scale: Tensor, half: int) -> Tensor:
    return (groups / torch.where(scale == 0, 1, scale)).round_().clamp_(-half, half - 1)


def _best_scale(groups: Tensor, plain: Tensor, half: int) -> Tensor:
    """For the levels that fit best, the scale that keeps the group's gain. Least squares would shrink it."""
    power = groups.square()
    importance = power + EVEN_SHARE * power.mean(2, keepdim=True)
    energy, best, best_fit = (importance * power).sum(2, keepdim=True), plain, torch.zeros_like(plain)
    for nudge in NUDGES:
        levels = _levels(groups, plain * (half / (half + nudge)), half)
        weighted = importance * levels
        products, squares = ((weighted * factor).sum(2, keepdim=True) for factor in (groups, levels))
        fit = products / squares.clamp(min=1e-30) * products
        best, best_fit = torch.where(fit > best_fit, energy / products, best), best_fit.maximum(fit)
    return best
