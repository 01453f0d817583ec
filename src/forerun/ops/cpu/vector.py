"""Vectors of sixteen lanes for Numba, written as LLVM IR. LLVM splits them to fit narrower registers.

Numba has no half floats, so an array's integer type stands for one: see BFLOAT, HALF and PAIR. Loads widen half floats
to fp32, and stores round them. Operators work lane by lane, and a scalar operand is copied to every lane.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from forerun.ops.cpu.soft_half import emit_float_to_half, emit_half_to_float

LANES = 16

BFLOAT = types.uint16
HALF = types.int16
PAIR = types.uint32  # two bf16 values that are neighbours along a product's sum

TARGET = cpu_target.target_context.codegen().magic_tuple()  # triple, CPU name, features
HAS_AVX512, HAS_BF16, HAS_VNNI = (f"+avx512{name}" in TARGET[2].split(",") for name in ("bw", "bf16", "vnni"))
HAS_AVX2 = "+avx2" in TARGET[2].split(",")
# Elsewhere LLVM lowers fp16 conversions to compiler-rt calls such as __truncsfhf2, which its JIT cannot resolve.
HAS_HALF_CONVERSION = TARGET[0].startswith(("aarch64", "arm64")) or "+f16c" in TARGET[2].split(",")

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


class Vector(types.Type):
    def __init__(self, element: types.Type) -> None:
        self.element = element
        super().__init__(f"Vector({element})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, wide(manager.lookup(vector.element).get_value_type()))


class BrainFloat(ir.Type):
    """LLVM's bf16, which llvmlite lacks."""

    def __str__(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BrainFloat)

    def __hash__(self) -> int:
        return hash(BrainFloat)


class Value(NamedTuple):
    """An argument of a primitive."""

    ir: Any
    type: Any


FLOATS, INTS, MASK = Vector(types.float32), Vector(types.int32), Vector(types.boolean)


def wide(element: ir.Type, lanes: int = LANES) -> ir.VectorType:
    return ir.VectorType(element, lanes)


class Emitter(ir.IRBuilder):
    """An IR builder that also knows Numba's types."""

    def __init__(self, context: Any, block: ir.Block) -> None:
        super().__init__(block)
        self.context = context

    def invoke_named(self, name: str, result: ir.Type, *args: Any) -> Any:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        return self.call(cgutils.get_or_insert_function(self.module, signature, name), args)

    def integer(self, value: Value) -> Any:
        return self.context.cast(self, value.ir, value.type, types.int64)

    def shuffle(self, first: Any, second: Any, order: list[int]) -> Any:
        return self.shuffle_vector(first, second, wide(I32, len(order))(order))

    def spread(self, scalar: Any) -> Any:
        single = self.insert_element(wide(scalar.type)(None), scalar, I32(0))
        return self.shuffle(single, single, [0] * LANES)

    def vector(self, value: Value, like: Vector) -> Any:
        if isinstance(value.type, Vector):
            return value.ir
        return self.spread(self.context.cast(self, value.ir, value.type, like.element))

    def address(self, source: Value, index: Value) -> Any:
        """Of an array's element or a pointer's offset. Nothing is checked, and negative indices do not wrap."""
        if isinstance(source.type, types.CPointer):
            return self.gep(source.ir, [self.integer(index)])
        parts = [index]
        if isinstance(index.type, types.BaseTuple):
            parts = list(map(Value, cgutils.unpack_tuple(self, index.ir), index.type))
        array = self.context.make_array(source.type)(self.context, self, source.ir)
        return cgutils.get_item_pointer(self.context, self, source.type, array, [self.integer(part) for part in parts])

    def read(self, pointer: Any, element: types.Type, count: Any = None) -> Any:
        kind = wide(pointer.type.pointee)
        pointer = self.bitcast(pointer, kind.as_pointer())
        if count is None:
            raw = self.load(pointer, align=1)
        else:
            held = cgutils.alloca_once(self, kind)
            name = f"llvm.masked.load.v16{kind.element.intrinsic_name}.p0"
            self._whole_or_part(
                count,
                lambda: self.store(self.load(pointer, align=1), held),
                lambda mask: self.store(self.invoke_named(name, kind, pointer, I32(1), mask, kind(None)), held),
            )
            raw = self.load(held)
        if element == BFLOAT:
            return self.bitcast(self.shl(self.zext(raw, wide(I32)), self.spread(I32(16))), wide(ir.FloatType()))
        if element == HALF:
            return self._extend_half(raw)
        return self.zext(raw, wide(I32)) if element.bitwidth == 8 else raw

    def write(self, pointer: Any, element: types.Type, vector: Any, count: Any = None) -> None:
        kind = wide(pointer.type.pointee)
        pointer = self.bitcast(pointer, kind.as_pointer())
        if element == BFLOAT:
            vector = self._round_to_bfloat(vector)
        elif element == HALF:
            vector = self._round_to_half(vector)
        raw = self.trunc(vector, kind) if element.bitwidth == 8 else self.bitcast(vector, kind)
        if count is None:
            self.store(raw, pointer, align=1)
        else:
            name = f"llvm.masked.store.v16{kind.element.intrinsic_name}.p0"
            self._whole_or_part(
                count,
                lambda: self.store(raw, pointer, align=1),
                lambda mask: self.invoke_named(name, ir.VoidType(), raw, pointer, I32(1), mask),
            )

    def prefetch(self, pointer: Any) -> None:
        """Ask for a line in the second-level cache. Any address will do: a prefetch never faults."""
        line = self.bitcast(pointer, I8.as_pointer())
        self.invoke_named("llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))

    def _whole_or_part(self, count: Any, whole: Callable[[], Any], part: Callable[[Any], Any]) -> None:
        with self.if_else(self.icmp_signed(">=", count, I64(LANES)), likely=True) as (enough, short):
            with enough:
                whole()
            with short:
                part(self.icmp_signed("<", wide(I32)(list(range(LANES))), self.spread(self.trunc(count, I32))))

    def _extend_half(self, half_bits: Any) -> Any:
        if HAS_HALF_CONVERSION:
            return self.fpext(self.bitcast(half_bits, wide(ir.HalfType())), wide(ir.FloatType()))
        return emit_half_to_float(self, half_bits)

    def _round_to_half(self, vector: Any) -> Any:
        return self.fptrunc(vector, wide(ir.HalfType())) if HAS_HALF_CONVERSION else emit_float_to_half(self, vector)

    def _round_to_bfloat(self, vector: Any) -> Any:
        if HAS_BF16:
            return self.invoke_named("llvm.x86.avx512bf16.cvtneps2bf16.512", wide(BrainFloat()), vector)
        bits, sixteen = self.bitcast(vector, wide(I32)), self.spread(I32(16))
        to_even = self.add(self.and_(self.lshr(bits, sixteen), self.spread(I32(1))), self.spread(I32(0x7FFF)))
        rounded = self.trunc(self.lshr(self.add(bits, to_even), sixteen), wide(I16))
        return self.select(self.fcmp_unordered("uno", vector, vector), self.spread(I16(0x7FC0)), rounded)


def primitive(result: Any, name: Any = None, operands: tuple = (types.VarArg(types.Any),)) -> Callable[..., Any]:
    """Make `emit(emitter, *values)` callable in kernels, without the emitter.

    `result` is its type, or a function from the arguments' types to that.
    """

    def define(emit: Callable[..., Any]) -> Any:
        class Template(AbstractTemplate):
            key = name or emit
            prefer_literal = True

            def generic(self, args: tuple, _: dict) -> Any:
                returned = result if isinstance(result, types.Type) else result(*args)
                return None if returned is None else returned(*args)

        def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: tuple) -> Any:
            emitter = Emitter(context, builder.block)
            value = emit(emitter, *map(Value, args, signature.args))
            builder.position_at_end(emitter.block)
            return context.get_dummy_value() if value is None else value

        infer_global(Template.key, types.Function(Template))
        lower_builtin(Template.key, *operands)(lower)
        return emit

    return define


def _first_vector(*kinds: types.Type) -> Any:
    return next((kind for kind in kinds if isinstance(kind, Vector)), None)


def _define_operator(function: Any, on_floats: str, on_signed: str, on_unsigned: str, comparison: str = "") -> None:
    def result(*kinds: types.Type) -> Vector | None:
        return MASK if comparison and _first_vector(*kinds) else _first_vector(*kinds)

    def emit(e: Emitter, left: Value, right: Value) -> Any:
        kind = _first_vector(left.type, right.type)
        method = on_floats if kind == FLOATS else on_unsigned if kind.element == types.uint32 else on_signed
        operands = e.vector(left, kind), e.vector(right, kind)
        return operator.methodcaller(method, *([comparison] if comparison else []), *operands)(e)

    for operands in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        primitive(result, function, operands)(emit)


for _functions, _methods in {
    (operator.add, operator.iadd): ("fadd", "add", "add"),
    (operator.sub, operator.isub): ("fsub", "sub", "sub"),
    (operator.mul, operator.imul): ("fmul", "mul", "mul"),
    (operator.truediv,): ("fdiv", "", ""),
    (operator.and_, operator.iand): ("", "and_", "and_"),
    (operator.or_, operator.ior): ("", "or_", "or_"),
    (operator.xor,): ("", "xor", "xor"),
    (operator.lshift,): ("", "shl", "shl"),
    (operator.rshift,): ("", "ashr", "lshr"),
}.items():
    for _function in _functions:
        _define_operator(_function, *_methods)
for _function, _symbol in (operator.lt, "<"), (operator.gt, ">"), (operator.ge, ">="), (operator.eq, "=="):
    _define_operator(_function, "fcmp_ordered", "icmp_signed", "icmp_unsigned", _symbol)
_define_operator(operator.ne, "fcmp_unordered", "icmp_signed", "icmp_unsigned", "!=")


def _loaded(source: Any, *_: Any) -> Vector:
    return FLOATS if source.dtype in (BFLOAT, HALF) else INTS if source.dtype.bitwidth == 8 else Vector(source.dtype)


@primitive(_loaded)
def load(e: Emitter, source: Value, index: Value, count: Value | None = None) -> Any:
    """Lanes from `source[index]` on. Those from `count` on are not read, and are zero."""
    return e.read(e.address(source, index), source.type.dtype, count and e.integer(count))


@primitive(types.void)
def store(e: Emitter, target: Value, index: Value, vector: Value, count: Value | None = None) -> None:
    """Between types of 32 bits, this keeps the bits."""
    e.write(e.address(target, index), target.type.dtype, vector.ir, count and e.integer(count))


@primitive(lambda source, _: types.CPointer(source.dtype))
def at(e: Emitter, source: Value, index: Value) -> Any:
    return e.address(source, index)


@primitive(lambda _, element: types.CPointer(element.instance_type))
def recast(e: Emitter, pointer: Value, element: Value) -> Any:
    return e.bitcast(pointer.ir, e.context.get_data_type(element.type.instance_type).as_pointer())


@primitive(types.int64)
def distance(e: Emitter, start: Value, end: Value) -> Any:
    """The bytes from one pointer to another."""
    return e.sub(e.ptrtoint(end.ir, I64), e.ptrtoint(start.ir, I64))


@primitive(types.void)
def prefetch(e: Emitter, source: Value, index: Value) -> None:
    e.prefetch(e.address(source, index))


def _stack_array(element: Any, *sizes: Any) -> types.Array:
    return types.Array(element.instance_type, len(sizes), "C")


@primitive(_stack_array)
def stack(e: Emitter, element: Value, *sizes: Value) -> Any:
    """An uninitialised array of constant shape that lasts until the function returns."""
    kind = _stack_array(element.type, *sizes)
    shape = [size.type.literal_value for size in sizes]
    strides = [kind.dtype.bitwidth // 8]
    for size in reversed(shape):
        strides.insert(0, strides[0] * size)
    with e.goto_entry_block():
        memory = e.alloca(ir.ArrayType(I8, strides[0]))
        memory.align = 64
    array = e.context.make_array(kind)(e.context, e)
    data = e.bitcast(memory, array.data.type)
    extents, steps = list(map(I64, shape)), list(map(I64, strides[1:]))
    e.context.populate_array(array, data=data, shape=extents, strides=steps, itemsize=strides[-1], meminfo=None)
    return array._getvalue()


@primitive(lambda element, _: Vector(element.instance_type))
def full(e: Emitter, element: Value, scalar: Value) -> Any:
    return e.vector(scalar, Vector(element.type.instance_type))


@primitive(INTS)
def lane_numbers(e: Emitter) -> Any:
    return wide(I32)(list(range(LANES)))


@primitive(lambda _, *choices: _first_vector(*choices))
def where(e: Emitter, mask: Value, chosen: Value, other: Value) -> Any:
    kind = _first_vector(chosen.type, other.type)
    return e.select(mask.ir, e.vector(chosen, kind), e.vector(other, kind))


@primitive(FLOATS)
def fma(e: Emitter, *terms: Value) -> Any:
    """a * b + c, rounded once on any CPU that can."""
    return e.invoke_named("llvm.fmuladd.v16f32", wide(ir.FloatType()), *(e.vector(term, FLOATS) for term in terms))


@primitive(FLOATS)
def larger(e: Emitter, new: Value, old: Value) -> Any:
    """`old`, if either is NaN."""
    first, second = e.vector(new, FLOATS), e.vector(old, FLOATS)
    return e.select(e.fcmp_ordered(">", first, second), first, second)


@primitive(lambda _, element: Vector(element.instance_type))
def convert(e: Emitter, vector: Value, element: Value) -> Any:
    """Integers to floats, or floats in range to integers, toward zero."""
    kind = wide(e.context.get_value_type(element.type.instance_type))
    if vector.type == FLOATS:
        return e.fptosi(vector.ir, kind)
    return e.sitofp(vector.ir, kind) if vector.type.element.signed else e.uitofp(vector.ir, kind)


@primitive(lambda _, element: Vector(element.instance_type))
def bits_as(e: Emitter, vector: Value, element: Value) -> Any:
    return e.bitcast(vector.ir, wide(e.context.get_value_type(element.type.instance_type)))


def _fold(e: Emitter, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    for distance in 8, 4, 2, 1:
        vector = combine(vector, e.shuffle(vector, vector, [lane ^ distance for lane in range(LANES)]))
    return e.extract_element(vector, I32(0))


@primitive(lambda vector: vector.element)
def lane_sum(e: Emitter, vector: Value) -> Any:
    return _fold(e, vector.ir, e.fadd if vector.type == FLOATS else e.add)


@primitive(types.float32)
def lane_max(e: Emitter, vector: Value) -> Any:
    return _fold(e, vector.ir, lambda first, second: e.select(e.fcmp_ordered(">", first, second), first, second))


@primitive(types.boolean)
def any_lane(e: Emitter, mask: Value) -> Any:
    return e.icmp_unsigned("!=", e.bitcast(mask.ir, I16), I16(0))


@primitive(lambda vector, _: vector.element)
def lane(e: Emitter, vector: Value, index: Value) -> Any:
    return e.extract_element(vector.ir, e.integer(index))
