"""The primitives that hold a tile in registers: the inner loops of products, and the shuffles that feed them.

A panel is a matrix of PANEL columns, stored one step of the sum after another. A step is one value per column, or a
PAIR where the CPU multiplies bf16 itself.
"""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from forerun.ops.cpu.vector import (
    HAS_AVX2,
    HAS_AVX512,
    HAS_BF16,
    HAS_VNNI,
    I8,
    I16,
    I32,
    I64,
    LANES,
    PAIR,
    BrainFloat,
    Emitter,
    Value,
    primitive,
    wide,
)

PANEL = 2 * LANES
TILE_ROWS = 8 if HAS_AVX512 else 2

# Quantised values come in groups that share a scale. A group of activations is its levels, four to a word, then its
# fp32 scale, then the sum that cancels the offset of the weights' unsigned levels.
GROUP = 32
GROUP_SCALE = GROUP // 4
GROUP_CORRECTION = GROUP_SCALE + 1
GROUP_WORDS = GROUP_CORRECTION + 1

_FLOATS = wide(ir.FloatType())
_LINE_BYTES = 64
_TALL = TILE_ROWS - 1


def can_pair(size: int) -> bool:
    """Whether a bf16 sum of this many terms goes by PAIRs."""
    return HAS_BF16 and size % 2 == 0


@primitive(lambda array: types.NumberClass(PAIR if array.dtype == PAIR else types.float32))
def operand_type(e: Emitter, array: Value) -> None:
    """What `multiply_tile` needs this array's values to be held as."""


@primitive(types.int64)
def values_per_step(e: Emitter, array: Value) -> Any:
    return I64(2 if array.type.dtype == PAIR else 1)


@primitive(types.void)
def multiply_tile(e: Emitter, sums: Value, x: Value, panel: Value, *sizes: Value) -> None:
    """sums[rows, PANEL] += x[rows, steps] @ panel[steps, PANEL], for up to TILE_ROWS rows, step by step.

    A `fresh` tile starts from zero. Step i prefetches `ahead + i * pace` bytes past the start of the panel.
    """
    rows, steps, sums_stride, x_stride, fresh, ahead, pace = map(e.integer, sizes)
    upcoming = e.gep(e.bitcast(panel.ir, I8.as_pointer()), [ahead])
    done = e.append_basic_block()
    # A needless second prefetch costs a seventh of the arithmetic on Zen 4, so tall tiles have a loop without it.
    two_lines = e.or_(e.icmp_signed(">", pace, I64(_LINE_BYTES)), e.icmp_signed("<", rows, I64(_TALL)))
    switch = e.switch(e.add(e.shl(rows, I64(1)), e.zext(two_lines, I64)), done)
    for height, second_line in product(range(1, TILE_ROWS + 1), (False, True)):
        if height < _TALL and not second_line:
            continue
        case = e.append_basic_block()
        switch.add_case(I64(2 * height + second_line), case)
        e.position_at_end(case)
        cells = [(row, half) for row in range(height) for half in range(2)]
        homes = [e.gep(sums.ir, [e.add(e.mul(sums_stride, I64(row)), I64(half * LANES))]) for row, half in cells]
        totals = [cgutils.alloca_once_value(e, _FLOATS(None)) for _ in cells]
        with e.if_then(e.icmp_signed("==", fresh, I64(0))):
            for home, total in zip(homes, totals, strict=True):
                e.store(e.read(home, types.float32), total)
        with cgutils.for_range(e, steps) as loop:
            line = e.gep(upcoming, [e.mul(loop.index, pace)])
            e.prefetch(line)
            if second_line:
                e.prefetch(e.gep(line, [e.lshr(pace, I64(1))]))
            step = e.gep(panel.ir, [e.mul(loop.index, I64(PANEL))])
            columns = [e.read(e.gep(step, [I64(half * LANES)]), panel.type.dtype) for half in range(2)]
            for (row, half), total in zip(cells, totals, strict=True):
                factor = e.spread(e.load(e.gep(x.ir, [e.add(e.mul(x_stride, I64(row)), loop.index)])))
                e.store(_multiply_add(e, e.load(total), columns[half], factor), total)
        for home, total in zip(homes, totals, strict=True):
            e.write(home, types.float32, e.load(total))
        e.branch(done)
    e.position_at_end(done)


def _multiply_add(e: Emitter, total: Any, column: Any, factor: Any) -> Any:
    if column.type == _FLOATS:
        return e.invoke_named("llvm.fmuladd.v16f32", _FLOATS, column, factor, total)
    column, factor = (e.bitcast(pairs, wide(BrainFloat(), 2 * LANES)) for pairs in (column, factor))
    return e.invoke_named("llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, total, column, factor)


@primitive(types.void)
def multiply_group(e: Emitter, sums: Value, x: Value, levels: Value, rows: Value, bits: Value, *scales: Value) -> None:
    """sums[rows, PANEL] += one group of activations x[rows, GROUP_WORDS] @ one group of a panel's levels.

    A word of `levels` holds four steps of one column. At 4 `bits`, a constant, each byte also holds the level from
    four steps later in its upper half. `scales` are two vectors.
    """
    vectors = 2 * bits.type.literal_value
    words = [e.read(e.gep(levels.ir, [I64(index * LANES)]), types.int32) for index in range(vectors)]
    quads = [words[index : index + 2] for index in range(0, vectors, 2)]
    if bits.type.literal_value == 4:
        nibbles = e.spread(I32(0x0F0F0F0F))
        shifts = e.spread(I32(0)), e.spread(I32(4))
        quads = [[e.and_(e.lshr(word, shift), nibbles) for word in quad] for quad in quads for shift in shifts]
    with cgutils.for_range(e, e.integer(rows)) as loop:
        group = e.gep(x.ir, [e.mul(loop.index, I64(GROUP_WORDS))])
        fields = [e.spread(e.load(e.gep(group, [I64(index)]))) for index in range(GROUP_WORDS)]
        for half in range(2):
            terms = [(quad[half], factor) for quad, factor in zip(quads, fields, strict=False)]
            if bits.type.literal_value == 4 and HAS_AVX2 and not HAS_VNNI:
                total = e.add(fields[GROUP_CORRECTION], _multiply_nibbles(e, terms))
            else:
                total = fields[GROUP_CORRECTION]
                for unsigned, signed in terms:
                    total = _multiply_bytes(e, total, unsigned, signed)
            scale = e.fmul(e.bitcast(fields[GROUP_SCALE], _FLOATS), scales[half].ir)
            home = e.gep(sums.ir, [e.add(e.mul(loop.index, I64(PANEL)), I64(half * LANES))])
            total = _multiply_add(e, e.read(home, types.float32), e.sitofp(total, _FLOATS), scale)
            e.write(home, types.float32, total)


def _multiply_bytes(e: Emitter, total: Any, unsigned: Any, signed: Any) -> Any:
    """Add to each lane the four products of its bytes."""
    if HAS_VNNI:
        return e.invoke_named("llvm.x86.avx512.vpdpbusd.512", wide(I32), total, unsigned, signed)
    shorts, ints = wide(I16, 2 * LANES), wide(I32, 2 * LANES)
    eight = shorts([8] * 2 * LANES)
    for lift in eight, shorts(None):
        left = e.lshr(e.shl(e.bitcast(unsigned, shorts), lift), eight)
        right = e.ashr(e.shl(e.bitcast(signed, shorts), lift), eight)
        # LLVM recognises a sum of neighbouring 16-bit products as one instruction.
        products = e.mul(e.sext(left, ints), e.sext(right, ints))
        even, odd = (e.shuffle(products, products, list(range(start, 2 * LANES, 2))) for start in range(2))
        total = e.add(total, e.add(even, odd))
    return total


def _multiply_nibbles(e: Emitter, terms: list[tuple[Any, Any]]) -> Any:
    """The sum of `_multiply_bytes` over a 4-bit group, in AVX2. Half a group's products fit in 16 bits."""
    shorts, halves = wide(I16), []
    for start in 0, LANES // 2:
        lanes, total = list(range(start, start + LANES // 2)), shorts(None)
        for term in terms:
            operands = (e.bitcast(e.shuffle(words, words, lanes), wide(I8, 2 * LANES)) for words in term)
            total = e.add(total, e.invoke_named("llvm.x86.avx2.pmadd.ub.sw", shorts, *operands))
        halves.append(e.invoke_named("llvm.x86.avx2.pmadd.wd", wide(I32, LANES // 2), total, shorts([1] * LANES)))
    return e.shuffle(halves[0], halves[1], list(range(LANES)))


def _zip_halves(e: Emitter, first: Any, second: Any) -> list[Any]:
    lanes = first.type.count
    order = [index // 2 + index % 2 * lanes for index in range(2 * lanes)]
    return [e.shuffle(first, second, order[:lanes]), e.shuffle(first, second, order[lanes:])]


@primitive(types.void)
def transpose(e: Emitter, target: Value, target_stride: Value, source: Value, source_stride: Value) -> None:
    """Copy a square of LANES by LANES values, swapping rows and columns."""
    starts = [e.gep(source.ir, [e.mul(e.integer(source_stride), I64(row))]) for row in range(LANES)]
    rows = [e.read(start, source.type.dtype) for start in starts]
    for _ in range(4):
        rows = [mixed for row in range(LANES // 2) for mixed in _zip_halves(e, rows[row], rows[row + LANES // 2])]
    for index, row in enumerate(rows):
        e.write(e.gep(target.ir, [e.mul(e.integer(target_stride), I64(index))]), target.type.dtype, row)


@primitive(types.void)
def store_zipped(e: Emitter, target: Value, first: Value, second: Value) -> None:
    """Make one step of a panel from two rows of PANEL bf16 values."""
    halves = _zip_halves(e, *(e.bitcast(row.ir, wide(I16, PANEL)) for row in (first, second)))
    for index, half in enumerate(halves):
        e.write(e.gep(target.ir, [I64(index * LANES)]), target.type.dtype, half)
