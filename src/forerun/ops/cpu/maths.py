"""Elementary functions on vectors, good to about one unit in the last place. Each lane depends only on itself."""

import math

from numba import float32, int32

from forerun.ops.cpu.compiler import Lanes, inlined
from forerun.ops.cpu.vector import bits_as, convert, fma, larger, where

# Adding this leaves a small number, rounded to the nearest even integer, in the low bits.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000
_LN2 = math.log(2)
_LN2_HIGH = 355 / 512  # short enough that its multiples are exact
_SQRT_HALF_BITS = 0x3F3504F3


@inlined
def nearest(x: Lanes) -> Lanes:
    """The nearest integers, for magnitudes below 2 ** 22."""
    return bits_as(x + _ROUNDER, int32) - _ROUNDER_BITS


@inlined
def exp(x: Lanes) -> Lanes:
    """For x up to 88. It is zero below -87, so that it never makes a slow subnormal number."""
    bounded = larger(-87.0, x)
    shifted = fma(bounded, 1 / _LN2, _ROUNDER)
    power = shifted - _ROUNDER
    r = fma(power, _LN2_HIGH - _LN2, fma(power, -_LN2_HIGH, bounded))
    series = fma(fma(fma(fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6), r, 0.5), r, 1.0), r, 1.0)
    return where(x < -87.0, 0.0, series * bits_as((bits_as(shifted, int32) + 127) << 23, float32))


@inlined
def rough_exp(x: Lanes, scale: float) -> Lanes:
    """exp(x * scale) for x up to 0, to four digits and never below 2 ** -100: enough for a bf16 weight."""
    bits = larger(-100.0, x * (scale / _LN2))
    shifted = bits + (_ROUNDER + 127)
    r = bits - (shifted - (_ROUNDER + 127))
    series = fma(fma(fma(fma(r, _LN2**4 / 24, _LN2**3 / 6), r, _LN2**2 / 2), r, _LN2), r, 1.0)
    return series * bits_as(bits_as(shifted, int32) << 23, float32)


@inlined
def log_near_one(offset: Lanes) -> Lanes:
    """log(1 + offset), for offsets from -0.3 to 0.42."""
    s = offset / (offset + 2.0)
    z = s * s
    return s * fma(fma(fma(fma(z, 2 / 9, 2 / 7), z, 2 / 5), z, 2 / 3), z, 2.0)


@inlined
def log(x: Lanes) -> Lanes:
    """For positive, normal x."""
    bits = bits_as(x, int32)
    power = (bits - _SQRT_HALF_BITS) >> 23
    return fma(convert(power, float32), _LN2, log_near_one(bits_as(bits - (power << 23), float32) - 1.0))
