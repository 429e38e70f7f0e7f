"""Builds functions of float32 values, valid everywhere, from the few that the engines have.

The scalar engine's roots, sine and arctangent are valid only on a limited range. So every
argument, even a NaN, is first reduced to that range. Its logarithm is too inaccurate to use.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes

from jax_nki.codegen.graph import ops
from jax_nki.codegen.graph.ops import SMALLEST_NORMAL
from jax_nki.ir.dtypes import DType, float16, float32, int32, uint16, uint32

from .values import Value, bits_of, constant, extremum, in_float32, maximum, minimum, select, unary

INF, NAN = math.inf, math.nan
_SIGN, _MANTISSA, _ONE = 0x80000000, 0x007FFFFF, 0x3F800000
# The binary expansion of 1 / (2 pi), 32 bits at a time, from the 32 before the point.
_TURNS_PER_RADIAN = (
    *(0x00000000, 0x28BE60DB, 0x9391054A, 0x7F09D5F4),
    *(0x7D4D3770, 0x36D8A566, 0x4F10E410, 0x7F9458EA),
)
# A Chebyshev fit of log(erfc(x) / t) + x**2 in t = 1 / (1 + x / 2), highest power first.
_ERFC = (
    *(0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807),
    *(-0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223),
)


magnitude = functools.partial(unary, "abs")
reciprocal = functools.partial(unary, "reciprocal")
exp = functools.partial(unary, "exp")


def power(x: Value, y: Value) -> Value:
    return in_float32("power", x, y, float32)


def is_finite(x: Value) -> Value:
    return magnitude(x) < INF


def _flipped(x: Value, sign_from: Value) -> Value:
    """`x`, negated where the top bit of `sign_from` is set."""
    return (bits_of(x) ^ (sign_from.view(uint32) & _SIGN)).view(float32)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def sign(x: Value) -> Value:
    size = magnitude(x)
    return select(size.equals(size), _flipped((size >= SMALLEST_NORMAL).to(float32), x), x)


def signed_extremum(op: str, x: Value, y: Value) -> Value:
    """The "maximum" or "minimum", with -0 below 0, whichever of two zeros the engine prefers."""
    one, constants = extremum(op, x, y), [each.constant for each in (x, y)]
    if any(constants):
        return one
    if op == "maximum" and any(c == 0 and math.copysign(1, c) > 0 for c in constants):
        return one + 0.0
    a, b = bits_of(one), bits_of(extremum(op, y, x))
    return (a & b if op == "maximum" else a | b).view(float32)


def divide(x: Value, y: Value, dtype: DType = float32) -> Value:
    """A product with the reciprocal, which for a result in float32 is corrected: 49 / 49 is 1."""
    if y.constant is not None and abs(math.frexp(y.constant)[0]) == 0.5 and abs(y.constant) < 1e37:
        return x * reciprocal(y)
    if x.constant == 1:
        return reciprocal(y)
    if dtype is not float16:  # The reciprocal of the largest floats is subnormal.
        # The test need not wait for a flush, since that does not change its answer.
        size = magnitude(Value(y.node.operands[0]) if y.node.op == ops.Unary("flush") else y)
        scale = maximum(in_float32("less_equal", size, size.like(2.0**125), float32), 0.125)
        x, y = x * scale, y * scale
    quotient = x * (inverse := reciprocal(y))
    if dtype is not float32:  # Rounding to 16 bits hides the product's error.
        return quotient
    # If the quotient is a unit off an exact one, the rounded residual gives from 2/3 to 2 units.
    # Three quarters of that rounds to one.
    residual = x - quotient * y
    # It is as large only if something was zero, was not finite, or underflowed.
    is_sound = magnitude(residual) < magnitude(x)
    return select(is_sound, quotient + residual * (inverse * 0.75), quotient)


def _rounded_magnitude(size: Value) -> Value:
    # From 2**23 up, floats are the integers.
    return select(size < 2.0**23, size + 2.0**23 - 2.0**23, size)


def _truncated_magnitude(size: Value) -> Value:
    nearest = _rounded_magnitude(size)
    return nearest - (nearest > size).to(float32)


def round_to_even(x: Value) -> Value:
    return _flipped(_rounded_magnitude(magnitude(x)), x)


def round_away(x: Value) -> Value:
    size = magnitude(x)
    whole = _truncated_magnitude(size)
    return _flipped(whole + (size - whole >= 0.5).to(float32), x)


def floor(x: Value) -> Value:
    nearest = round_to_even(x)
    return nearest - (nearest > x).to(float32)


def ceil(x: Value) -> Value:
    return -floor(-x)


def truncate_to(x: Value, dtype: DType) -> Value:
    """JAX's cast to an integer: toward zero, saturating, and 0 for NaN."""
    return select(x.equals(x), _flipped(_truncated_magnitude(magnitude(x)), x), 0.0).to(dtype)


def with_fewer_bits(x: Value, exponent_bits: int, mantissa_bits: int) -> Value:
    """`lax.reduce_precision`, on a float of any dtype. The narrower format has no subnormals."""
    own = ml_dtypes.finfo(x.dtype.storage)
    carrier = uint32 if own.bits == 32 else uint16
    bits, top = x.view(carrier).to(uint32), 1 << (own.bits - 1)
    if (dropped := own.nmant - mantissa_bits) > 0:  # To nearest, and ties to even.
        bits = (bits + ((bits >> dropped) & 1) + ((1 << (dropped - 1)) - 1)) & -(1 << dropped)
    if exponent_bits < own.nexp:
        exponent, signs = (bits & (top - 1)) >> own.nmant, bits & top
        bias, reach = 2 ** (own.nexp - 1) - 1, 2 ** (exponent_bits - 1) - 1
        bits = select(exponent > bias + reach, signs | (top - (1 << own.nmant)), bits)
        bits = select(exponent <= bias - reach, signs, bits)
    return select(x.equals(x), bits.to(carrier).view(x.dtype), x)


def _on_positives(x: Value, result: Value, at_zero: Value | float, at_inf: float) -> Value:
    """`result` for positive normal `x`, the given limits at its ends, and otherwise NaN."""
    result = select(x.equals(INF), at_inf, select(x > 0.0, result, NAN))
    return select(magnitude(x) < SMALLEST_NORMAL, at_zero, result)


def _logarithm(x: Value, of_two: float, of_e: float) -> Value:
    # x = 2**exponent * m with m near 1, so that nothing cancels there.
    half_root = 0x3F3504F3
    shifted = bits_of(x) + (_ONE - half_root)
    m = ((shifted & _MANTISSA) + half_root).view(float32)
    # log(m) = 2 atanh(s). The series' first term, 2s, is written as `excess - s * excess`, which
    # keeps the rounding of s out of the leading digits.
    excess = m - 1.0
    s = excess * reciprocal(m + 1.0)
    square = s * s
    rest = square * _polynomial(square, [2 / 9, 2 / 7, 2 / 5, 2 / 3])
    of_mantissa = excess - s * (excess - rest)
    logarithm = ((shifted >> 23).to(float32) - 127.0) * of_two + of_mantissa * of_e
    return _on_positives(x, logarithm, -INF, INF)


def log(x: Value) -> Value:
    return _logarithm(x, math.log(2), 1.0)


def log2(x: Value) -> Value:
    return _logarithm(x, 1.0, math.log2(math.e))


def _split_for_root(x: Value) -> tuple[Value, Value]:
    """`x` as `m * scale**2`, where `m` is from 1/2 to 2 and `scale` a power of two.

    This is for accuracy as well as range: there the engine's roots are within 7 units in the last
    place, and far from 1 they are off by tens of thousands.
    """
    bits = bits_of(x)
    m = ((bits & 0x00FFFFFF) | 0x3F000000).view(float32)
    return m, (((bits >> 24) + 64) << 23).view(float32)


def sqrt(x: Value) -> Value:
    m, scale = _split_for_root(x)
    return _on_positives(x, unary("sqrt", m) * scale, x * 0.0, INF)


def rsqrt(x: Value) -> Value:
    m, scale = _split_for_root(x)
    inverse_scale = (2 * _ONE - bits_of(scale)).view(float32)
    return _on_positives(x, unary("rsqrt", m) * inverse_scale, _flipped(x.like(INF), x), 0.0)


def cbrt(x: Value) -> Value:
    size = magnitude(x)
    root = power(size, x.like(1 / 3))
    step = (size * reciprocal(root * root) - root) * (1 / 3)  # Newton's step, as 1/3 is inexact.
    return _flipped(select(magnitude(step) < root, root + step, root), x)


def exp2(x: Value) -> Value:
    return power(x.like(2.0), x)


def expm1(x: Value) -> Value:
    series = x * _polynomial(x, [1 / math.factorial(n) for n in range(8, 0, -1)])
    return select(magnitude(x) < 0.5, series, exp(x) - 1.0)


def log1p(x: Value) -> Value:
    total = x + 1.0
    lost = (x - (total - 1.0)) * reciprocal(total)
    logarithm = log(total)
    return select(x.equals(0), x, select(magnitude(lost) < 1.0, logarithm + lost, logarithm))


def erfc(x: Value) -> Value:
    size = magnitude(x)
    t = reciprocal(size * 0.5 + 1.0)
    tail = t * exp(_polynomial(t, _ERFC) - size * size)
    return select(x < 0.0, 2.0 - tail, tail)


class _Turns(NamedTuple):
    """The fraction of a turn in an angle, as two overlapping runs of 32 of its bits.

    Attributes:
      coarse: In units of 2**-32, and within 3 of the truth.
      fine: In units of 2**-60. Near a zero of the sine or the cosine, these are what is left.
    """

    coarse: Value
    fine: Value


def _turns(size: Value) -> _Turns:
    """The fraction of a turn in an angle of at least 1/2, by Payne and Hanek's method.

    The angle is an integer times a power of two, so only the 92 bits of 1 / (2 pi) from that
    power on matter: earlier ones make whole turns.
    """
    bits = bits_of(size)
    integer = (bits & _MANTISSA) | (_MANTISSA + 1)
    place = maximum(bits >> 23, 118) - 118
    word, shift = place >> 5, place & 31
    words = [bits.like(each) for each in _TURNS_PER_RADIAN[:4]]
    for i in range(1, len(_TURNS_PER_RADIAN) - 3):
        words = [select(word >= i, _TURNS_PER_RADIAN[i + j], old) for j, old in enumerate(words)]
    a, b, c = ((words[j] << shift) | (words[j + 1] >> 1 >> (shift ^ 31)) for j in range(3))

    def fraction(high: Value, low: Value) -> Value:
        return integer * high + (integer.to(float32) * low.to(float32) * 2.0**-32).to(uint32)

    return _Turns(fraction(a, b), fraction((a << 28) | (b >> 4), (b << 28) | (c >> 4)))


def _sine_of_turns(turns: _Turns, quarters: int) -> Value:
    """The sine of the angle plus so many quarter turns."""
    fine = turns.fine.view(int32)
    # What is above `fine`, in units of 2**-28. Rounding off the overlap removes the coarse error.
    whole = (turns.coarse + (quarters * 2**30 + 16) - ((turns.fine ^ _SIGN) >> 28)) >> 4
    from_half_turn = (whole << 5).view(int32).to(float32) + fine.to(float32) * 2.0**-27
    return _flipped(unary("sin", from_half_turn * (math.pi * 2.0**-32)), (whole << 4) + 2**30)


def sin(x: Value) -> Value:
    size = magnitude(x)
    is_near = size < 1.0
    near = unary("sin", select(is_near, size, 0.0))
    sine = select(is_near, near, _sine_of_turns(_turns(size), 0))
    return select(size < INF, _flipped(sine, x), NAN)


def cos(x: Value) -> Value:
    size = magnitude(x)
    is_near = size < 1.0
    near = unary("sin", select(is_near, size, 0.0) + math.pi / 2)
    return select(size < INF, select(is_near, near, _sine_of_turns(_turns(size), 1)), NAN)


def tan(x: Value) -> Value:
    return sin(x) * reciprocal(cos(x))


def atan2(y: Value, x: Value) -> Value:
    across, up = magnitude(x), magnitude(y)
    larger = maximum(across, up)
    ratio = divide(minimum(across, up), larger)
    # The ratio is NaN for 0 / 0 and for inf / inf.
    angle = unary("arctan", select(ratio.equals(ratio), ratio, (larger > 0.0).to(float32)))
    angle = select(up > across, math.pi / 2 - angle, angle)
    angle = select((bits_of(x) >> 31).equals(1), math.pi - angle, angle)
    return select(larger.equals(larger), _flipped(angle, y), NAN)


def atan(x: Value) -> Value:
    return atan2(x, x.like(1.0))


def asin(x: Value) -> Value:
    return atan2(x, sqrt((1.0 - x) * (x + 1.0)))


def acos(x: Value) -> Value:
    return atan2(sqrt((1.0 - x) * (x + 1.0)), x)


def _half_exp(size: Value) -> Value:
    root = exp(size * 0.5)  # The whole would overflow before its half does.
    return root * 0.5 * root


def sinh(x: Value) -> Value:
    size = magnitude(x)
    rise = expm1(size)
    near = (rise + rise * reciprocal(rise + 1.0)) * 0.5
    return _flipped(select(size < 20.0, near, _half_exp(size)), x)


def cosh(x: Value) -> Value:
    half = _half_exp(magnitude(x))
    return half + reciprocal(half) * 0.25


def asinh(x: Value) -> Value:
    size = magnitude(x)
    is_far = size > 2.0**20
    square = size * size
    near = size + square * reciprocal(sqrt(square + 1.0) + 1.0)
    return _flipped(log1p(select(is_far, size, near)) + is_far.to(float32) * math.log(2), x)


def acosh(x: Value) -> Value:
    is_far = x > 2.0**20
    excess = x - 1.0
    near = excess + sqrt(excess) * sqrt(x + 1.0)
    return log1p(select(is_far, excess, near)) + is_far.to(float32) * math.log(2)


def atanh(x: Value) -> Value:
    size = magnitude(x)
    return _flipped(log1p(size * 2.0 * reciprocal(1.0 - size)) * 0.5, x)


def logaddexp(x: Value, y: Value) -> Value:
    gap = x - y
    return select(gap.equals(gap), maximum(x, y) + log1p(exp(-magnitude(gap))), x + y)


def remainder(x: Value, y: Value) -> Value:
    """C's `fmod`, which is exact: it is worked out on the mantissas, as integers."""
    size, divisor = magnitude(x), magnitude(y)
    a, b = (bits_of(each).view(int32) for each in (size, divisor))
    integer, modulus = ((bits & _MANTISSA) | (_MANTISSA + 1) for bits in (a, b))
    inverse = reciprocal(modulus.to(float32))

    def product(first: Value, second: Value) -> Value:
        """`first * second`, less a multiple of the modulus that leaves it no larger than that."""
        multiple = (first.to(float32) * second.to(float32) * inverse).to(int32)
        rough = first * second - multiple * modulus
        return rough - (rough.to(float32) * inverse).to(int32) * modulus

    gap = ((a >> 23) - (b >> 23)) & 255
    one = constant(1, int32)
    scale = one << (gap >> 4)
    for place in (3, 2, 1, 0):
        scale = product(scale, scale << ((gap >> place) & 1))
    rest = product(integer, scale)
    rest = select(rest < 0, rest + modulus, rest)
    result = rest.to(float32) * 2.0**-23 * (b & 0x7F800000).view(float32)
    result = select(size < divisor, size, result)
    return select((size < INF) & (divisor >= SMALLEST_NORMAL), _flipped(result, x), NAN)
