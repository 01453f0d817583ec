"""How matrices are stored, and how a product turns quantised ones back into floats.

A matrix is [outputs, inputs], row by row, with its inputs padded to whole groups. A gated one alternates PAIR rows
of gate and of up, which the matrix units leave in the same thread. Integer levels fill 16-bit words: field j of
each of 16 words in a row holds the j-th run of 16 inputs, so that unpacking moves nothing between threads.
"""

import math
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from forerun.ops.cuda.launch import COMPILED
from forerun.ops.quantize import Matrix, slab_rows
from forerun.ops.records import FP8, Linear, Role, WeightFormat

PAIR = tl.constexpr(8)
# Inputs in one element of the stored matrix.
FIELDS: dict[WeightFormat, int] = {"full": 1, "fp8": 1, "int8": 2, "int4": 4}
_PADDED_TO = 64
# Scales of larger groups are repeated. Integer levels are scaled one by one, and FP8 ones once a group is summed.
_LARGEST_GROUP: dict[WeightFormat, int] = {"fp8": 128, "int8": 64, "int4": 64}


def pack(weight: Matrix, bias: Tensor | None, role: Role, dtype: torch.dtype) -> Linear:
    outputs, inputs = weight.shape
    if role is Role.GATED:
        outputs //= 2
        bias = None if bias is None else _pair_up(bias[:, None]).flatten()

    def arranged(rows: Tensor, columns: int) -> Tensor:
        rows = _pair_up(rows) if role is Role.GATED else rows
        return (rows if rows.shape[1] == columns else functional.pad(rows, (0, columns - rows.shape[1]))).contiguous()

    if isinstance(weight, Tensor):
        return Linear(arranged(weight, inputs + -inputs % _PADDED_TO), None, bias, inputs, outputs, "full", role)
    format = weight.format
    if weight.group or format == "int4":
        weight = weight.regrouped(math.gcd(weight.group, _LARGEST_GROUP[format]))
        weight = weight if format == "fp8" else replace(weight, scale=weight.scale.to(dtype))
    padded = inputs + -inputs % max(_PADDED_TO, weight.group)
    levels = arranged(weight.levels.view(torch.int8), padded)
    if format == "fp8":
        words = levels.view(FP8)
    else:
        words = torch.cat([_words(slab, format) for slab in levels.split(slab_rows(padded))])
    scale = arranged(weight.scale, padded // (weight.group or padded)).T.contiguous()  # [groups, outputs]
    return Linear(words, scale, bias, inputs, outputs, format, role, group=weight.group)


def as_given(matrix: Linear) -> tuple[Tensor, Tensor | None]:
    def in_order(rows: Tensor) -> Tensor:
        if matrix.role is not Role.GATED:
            return rows
        return rows.unflatten(0, (-1, 2, PAIR.value)).transpose(0, 1).flatten(1, 2)[:, : matrix.outputs].flatten(0, 1)

    return in_order(matrix.weight[:, : matrix.inputs]), None if matrix.bias is None else in_order(matrix.bias)


def _pair_up(rows: Tensor) -> Tensor:
    halves = rows.unflatten(0, (2, -1))
    halves = functional.pad(halves, (0, 0, 0, -halves.shape[1] % PAIR.value))
    return halves.unflatten(1, (-1, PAIR.value)).transpose(0, 1).flatten(0, 2)


def _words(levels: Tensor, format: WeightFormat) -> Tensor:
    fields = levels.short() & 0xFF if format == "int8" else levels.short() + 8
    runs = fields.unflatten(1, (-1, FIELDS[format], 16))
    shift = torch.arange(0, 16, 16 // FIELDS[format], dtype=torch.int16, device=levels.device)
    return (runs << shift[:, None]).sum(2, dtype=torch.int16).flatten(1)


@triton.constexpr_function
def _unpacking(bits: int, field: int, bfloat: bool) -> str:
    """PTX for one field of two words. Converting integers is slow, so it writes them into a float's mantissa."""
    # In `base`, which is 128 or 1024, the mantissa's last bit is worth 1.
    kind, base, one = ("bf16x2", 0x4300, 0x3F80) if bfloat else ("f16x2", 0x6400, 0x3C00)
    both, minus, and_or = 0x10001, 0x8000, 0xEA
    if bits == 4:
        offset = f"mov.b32 offset, {(minus | base | 8) * both};"
    else:  # the sign bit is worth -128
        offset = f"lop3.b32 offset, word, {0x80 * both}, {(minus | base) * both}, {and_or};"
    return f"""{{
        .reg .b32 word, level, offset, one;
        shr.u32 word, $1, {field * bits};
        lop3.b32 level, word, {(0xF if bits == 4 else 0x7F) * both}, {base * both}, {and_or};
        {offset}
        mov.b32 one, {one * both};
        fma.rn.{kind} $0, level, one, offset;
    }}"""


@triton.jit
def _field(words: tl.tensor, BITS: tl.constexpr, FIELD: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    if COMPILED and not DTYPE.is_fp32():
        code: tl.constexpr = _unpacking(BITS, FIELD, DTYPE.is_bf16())
        levels = tl.inline_asm_elementwise(code, "=r,r", [words], dtype=DTYPE.value, is_pure=True, pack=2)
    elif BITS == 4:
        levels = ((words >> 4 * FIELD & 15) - 8).to(DTYPE)
    else:
        levels = (words >> 8 * FIELD).to(tl.int8).to(DTYPE)
    return levels


@triton.jit
def unpack(words: tl.tensor, PER_WORD: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """The signed levels [n, k] in words [n, k / PER_WORD]."""
    N: tl.constexpr = words.shape[0]
    WORDS: tl.constexpr = words.shape[1]
    if PER_WORD == 2:
        fields = tl.join(_field(words, 8, 0, DTYPE), _field(words, 8, 1, DTYPE))
    else:
        even = tl.join(_field(words, 4, 0, DTYPE), _field(words, 4, 2, DTYPE))
        fields = tl.join(even, tl.join(_field(words, 4, 1, DTYPE), _field(words, 4, 3, DTYPE)))
    return fields.reshape(N, WORDS // 16, 16, PER_WORD).permute(0, 1, 3, 2).reshape(N, WORDS * PER_WORD)


@triton.jit
def byte_levels(words: tl.tensor, column: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Some of the 8-bit levels of the row at `words`, in fp32."""
    word = tl.load(words + column // 32 * 16 + column % 16, live, 0)
    return (word >> column // 16 % 2 * 8).to(tl.int8).to(tl.float32)


@triton.jit
def to_fp8(values: tl.tensor) -> tl.tensor:
    """The nearest FP8 values to fp32 ones that are in its range."""
    if not COMPILED:  # the interpreter loses the carry when it rounds, so an addition rounds first
        power = (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        shift = tl.maximum(power, 2.0**-6) * (1.5 * 2.0**20)
        values = values + shift - shift
    return values.to(tl.float8e4nv)
