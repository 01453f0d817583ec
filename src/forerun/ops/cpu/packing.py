"""Laying matrices out in panels, and quantising them in groups.

A gated matrix's panel is LANES columns of the gate beside the same columns of the up projection.
"""

import contextlib
import math
import mmap
import sys

import torch
from numba import float32, int32
from torch import Tensor
from torch.nn import functional

from forerun.ops.cpu.compiler import Array, Lanes, Pointer, compiled, inlined
from forerun.ops.cpu.graphs import Launcher
from forerun.ops.cpu.maths import nearest
from forerun.ops.cpu.tiles import GROUP, PANEL, can_pair, operand_type, transpose
from forerun.ops.cpu.vector import HALF, LANES, at, convert, fma, full, larger, load, recast, stack, store, where
from forerun.ops.quantize import BITS, EVEN_SHARE, NUDGES, Matrix, Quantized, widen
from forerun.ops.records import Linear, Role, WeightFormat

_HUGE_PAGE = 1 << 21
_REGION = 32 * _HUGE_PAGE

# A group of a panel is this many words of levels for each bit of a level, and then a fp16 scale per column.
WORDS_PER_BIT = GROUP * PANEL // 32
SCALE_WORDS = PANEL // 2

# Eight bits need no clipping. Scales that are a level apart err independently, so the luckiest of them is kept.
_WIDE_NUDGES = (0.0, -1.5, -3.0, -4.5, -6.0)


class Packer:
    """Packs matrices one after another into regions of huge pages, each freed with its last matrix."""

    def __init__(self, launcher: Launcher, dtype: torch.dtype) -> None:
        self._launcher = launcher
        self._dtype = dtype
        self._spare = torch.empty(0, dtype=torch.uint8)

    def pack(self, weight: Matrix, bias: Tensor | None, role: Role, format: WeightFormat, fine: bool) -> Linear:
        """There are no FP8 kernels, so that format is held in the model's dtype."""
        format = "full" if format == "fp8" else format
        if not (isinstance(weight, Quantized) and weight.format == format):
            weight = widen(weight, self._dtype).detach().cpu().contiguous()
        gated = role is Role.GATED
        stored, inputs = weight.shape
        outputs = stored // 2 if gated else stored
        source = _source_rows(outputs, gated)
        panels = len(source)
        if format == "full":
            assert isinstance(weight, Tensor)
            weight = as_steps(weight)
            packed = self._allocate(weight.dtype, panels, weight.shape[1], PANEL)
            self._launcher.launch(_pack_full, panels, weight, source, packed)
        else:
            bits = BITS[format]
            packed = self._allocate(torch.int32, panels, -(-inputs // GROUP), bits * WORDS_PER_BIT + SCALE_WORDS)
            if isinstance(weight, Tensor):
                self._launcher.launch(_pack_levels, panels, weight, source, bits, packed)
            else:
                _copy_levels(weight, source, packed)
        if bias is not None:
            bias = bias.detach().to("cpu", torch.float32)[source]
        # The last norm's output has large outliers. Rounded once, it would be a sixth of an int8 target's divergence.
        passes = 2 if fine and format == "int8" and role is Role.SCORES else 1
        return Linear(packed, None, bias, inputs, outputs, format, role, passes=passes)

    def unpack(self, matrix: Linear) -> tuple[Tensor, Tensor | None]:
        source = _source_rows(matrix.outputs, matrix.role is Role.GATED).flatten()
        column = torch.empty(int(source.max()) + 1, dtype=torch.int64)
        column[source] = torch.arange(len(source))
        weight = matrix.weight.transpose(1, 2).contiguous().view(self._dtype).flatten(0, 1)[column]
        return weight, None if matrix.bias is None else matrix.bias.flatten()[column]

    def _allocate(self, dtype: torch.dtype, *shape: int) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._spare):
            memory = mmap.mmap(-1, max(size, _REGION) + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            if sys.platform == "linux":
                with contextlib.suppress(OSError):  # a kernel built without huge pages
                    memory.madvise(mmap.MADV_HUGEPAGE)
            region = torch.frombuffer(memory, dtype=torch.uint8)
            self._spare = region[-region.data_ptr() % _HUGE_PAGE :]
        taken, self._spare = self._spare[:size], self._spare[size:]
        return taken.view(dtype).view(shape)


def as_steps(tensor: Tensor) -> Tensor:
    """The tensor with one element per step of a sum along its last dimension."""
    return tensor.view(torch.uint32) if tensor.dtype == torch.bfloat16 and can_pair(tensor.shape[-1]) else tensor


def _source_rows(outputs: int, gated: bool) -> Tensor:
    """The matrix row [panels, PANEL] behind each column. Padding repeats the last."""
    width = LANES if gated else PANEL
    rows = torch.arange(-(-outputs // width) * width, dtype=torch.int32).clamp(max=outputs - 1).view(-1, width)
    return torch.cat([rows, rows + outputs], 1) if gated else rows


def _copy_levels(weight: Quantized, source: Tensor, packed: Tensor) -> None:
    """What `_pack_levels` writes, for levels that are given."""
    bits, groups, rows = BITS[weight.format], packed.shape[1], source.flatten()
    levels = weight.levels.view(torch.uint8) + (1 << bits - 1)  # wraps around
    words = functional.pad(levels, (0, groups * GROUP - levels.shape[1])).contiguous().view(torch.int32)
    if bits == 4:
        words = words[:, 0::2] | words[:, 1::2] << 4
    lines, scales = packed.split([bits * WORDS_PER_BIT, SCALE_WORDS], 2)
    lines.unflatten(2, (bits, PANEL)).copy_(words[rows].view(-1, PANEL, groups, bits).permute(0, 2, 3, 1))
    scales.view(torch.float16).copy_(weight.regrouped(GROUP).scale[rows].view(-1, PANEL, groups).transpose(1, 2))


@compiled
def _read_columns(weight: Array, source: Array, start: int, count: int, steps: Array) -> None:
    """Fill steps [LANES, PANEL] from `count` inputs of the panel's source rows, and then with zeros."""
    rows = stack(operand_type(weight), PANEL, LANES)
    for column in range(PANEL):
        store(rows, (column, 0), load(weight, (source[column], start), count))
    for column in range(0, PANEL, LANES):
        transpose(at(steps, (0, column)), PANEL, at(rows, (column, 0)), LANES)


@compiled
def _pack_full(panel: int, weight: Array, source: Array, packed: Array) -> None:
    steps = stack(operand_type(weight), LANES, PANEL)
    for start in range(0, weight.shape[1], LANES):
        count = min(weight.shape[1] - start, LANES)
        _read_columns(weight, source[panel], start, count, steps)
        for step in range(count):
            for column in range(0, PANEL, LANES):
                store(packed, (panel, start + step, column), load(steps, (step, column)))


@inlined
def _levels(values: Lanes, inverse: Lanes, half: int) -> Lanes:
    scaled = larger(values * inverse, -half)
    return nearest(where(scaled < half - 1, scaled, half - 1))


@inlined
def _fit_group(steps: Pointer, half: int) -> tuple[Lanes, Lanes]:
    """For LANES columns: what to multiply weights by before rounding, and the scale that best undoes it."""
    high = negated_low = power = fourth_power = full(float32, 0)
    for step in range(GROUP):
        values = load(steps, step * PANEL)
        high, negated_low = larger(values, high), larger(0.0 - values, negated_low)
        power, fourth_power = fma(values, values, power), fma(values * values, values * values, fourth_power)
    extreme = where(high > negated_low, high, 0.0 - negated_low)
    # At 4 bits this is the rule of `quantize._best_scale`. At 8 it is plain least squares.
    floor = power * (EVEN_SHARE / GROUP)
    energy = fma(floor, power, fourth_power)
    best_inverse = best_scale = best_fit = full(float32, 0)
    for nudge in NUDGES if half == 8 else _WIDE_NUDGES:
        inverse = where(extreme == 0.0, 0.0, -(half + nudge) / extreme)
        products = squares = full(float32, 0)
        for step in range(GROUP):
            values = load(steps, step * PANEL)
            levels = convert(_levels(values, inverse, half), float32)
            weighted = fma(values, values, floor) * levels if half == 8 else levels
            products, squares = fma(weighted, values, products), fma(weighted, levels, squares)
        closest = products / larger(squares, 1e-30)
        scale, fit = energy / products if half == 8 else closest, closest * products
        better = fit > best_fit
        best_inverse, best_scale = where(better, inverse, best_inverse), where(better, scale, best_scale)
        best_fit = larger(fit, best_fit)
    return best_inverse, best_scale


@inlined
def _four_levels(steps: Pointer, inverse: Lanes, half: int) -> Lanes:
    """Unsigned levels of four steps, one to a byte."""
    word = full(int32, 0)
    for byte in range(4):
        word |= _levels(load(steps, byte * PANEL), inverse, half) + half << 8 * byte
    return word


@compiled
def _pack_levels(panel: int, weight: Array, source: Array, bits: int, packed: Array) -> None:
    half = 1 << bits - 1
    steps = stack(float32, GROUP, PANEL)
    for group in range(packed.shape[1]):
        for step in range(0, GROUP, LANES):
            start = group * GROUP + step
            _read_columns(weight, source[panel], start, weight.shape[1] - start, steps[step:])
        words = at(packed, (panel, group, 0))
        for column in range(0, PANEL, LANES):
            inverse, scale = _fit_group(at(steps, (0, column)), half)
            store(recast(at(words, bits * WORDS_PER_BIT), HALF), column, scale)
            for line in range(bits):
                step = line * GROUP // bits
                levels = _four_levels(at(steps, (step, column)), inverse, half)
                if bits == 4:
                    levels |= _four_levels(at(steps, (step + 4, column)), inverse, half) << 4
                store(words, line * PANEL + column, levels)
