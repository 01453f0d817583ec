"""Vector conversions between fp16 and fp32 as LLVM IR, for CPUs that have no instructions for them.

The results equal those of F16C bit for bit: ties round to even, and a NaN is quieted and keeps its upper payload bits.
"""

from typing import Any

from llvmlite import ir

_MANTISSA_SHIFT = 23 - 10
_EXPONENT_BIAS_DIFFERENCE = (127 - 15) << 23
_HALF_SIGN, _HALF_INFINITY, _HALF_QUIET_NAN, _HALF_MIN_NORMAL = 0x8000, 0x7C00, 0x7E00, 0x0400
_FLOAT_INFINITY, _FLOAT_QUIET_NAN = 0x7F800000, 0x7FC00000
_FLOAT_ONE_HALF = 0x3F000000
_FLOAT_HALF_MIN_NORMAL = 0x38800000  # 2 ** -14


def emit_half_to_float(builder: ir.IRBuilder, half_bits: Any) -> Any:
    """Convert a vector of i16 that holds fp16 values to a vector of fp32."""
    ints, floats = (ir.VectorType(element, half_bits.type.count) for element in (ir.IntType(32), ir.FloatType()))
    bits = builder.zext(half_bits, ints)
    magnitude = builder.and_(bits, ints(_HALF_SIGN - 1))
    shifted = builder.shl(magnitude, ints(_MANTISSA_SHIFT))
    result = builder.add(shifted, ints(_EXPONENT_BIAS_DIFFERENCE))
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(magnitude, floats), floats(2.0**-24)), ints)
    for comparison, bound, value in (
        ("<", _HALF_MIN_NORMAL, subnormal),
        ("==", _HALF_INFINITY, ints(_FLOAT_INFINITY)),
        (">", _HALF_INFINITY, builder.or_(shifted, ints(_FLOAT_QUIET_NAN))),
    ):
        result = builder.select(builder.icmp_signed(comparison, magnitude, ints(bound)), value, result)
    sign = builder.shl(builder.and_(bits, ints(_HALF_SIGN)), ints(16))
    return builder.bitcast(builder.or_(result, sign), floats)


def emit_float_to_half(builder: ir.IRBuilder, values: Any) -> Any:
    """Convert a vector of fp32 to a vector of i16 that holds fp16 values."""
    floats, ints = values.type, ir.VectorType(ir.IntType(32), values.type.count)
    bits = builder.bitcast(values, ints)
    magnitude = builder.and_(bits, ints(0x7FFFFFFF))
    truncated = builder.lshr(magnitude, ints(_MANTISSA_SHIFT))
    # Adding just under half a unit, plus the lowest retained bit, rounds ties to even.
    offset = builder.add(builder.and_(truncated, ints(1)), ints(0xFFF - _EXPONENT_BIAS_DIFFERENCE))
    result = builder.lshr(builder.add(magnitude, offset), ints(_MANTISSA_SHIFT))
    result = builder.select(builder.icmp_signed(">", result, ints(_HALF_INFINITY)), ints(_HALF_INFINITY), result)
    # The spacing of fp32 values above 0.5 is 2 ** -24, as that of fp16 subnormals is, so the addition rounds.
    aligned = builder.bitcast(builder.fadd(builder.bitcast(magnitude, floats), floats(0.5)), ints)
    for comparison, bound, value in (
        ("<", _FLOAT_HALF_MIN_NORMAL, builder.sub(aligned, ints(_FLOAT_ONE_HALF))),
        (">", _FLOAT_INFINITY, builder.or_(builder.and_(truncated, ints(_HALF_MIN_NORMAL - 1)), ints(_HALF_QUIET_NAN))),
    ):
        result = builder.select(builder.icmp_signed(comparison, magnitude, ints(bound)), value, result)
    sign = builder.and_(builder.lshr(bits, ints(16)), ints(_HALF_SIGN))
    return builder.trunc(builder.or_(result, sign), ir.VectorType(ir.IntType(16), ints.count))
