"""Integer operations that the engines lack. Each gives XLA's result, in edge cases too."""

from jax_nki.codegen.graph.shapes import range_of
from jax_nki.ir.dtypes import DType, float32, int32, uint32

from .values import Value, select, unary


def widened(x: Value) -> Value:
    """An integer of 32 bits with the same value."""
    return x if x.dtype.itemsize == 4 else x.to(int32)


def wrapped(x: Value, dtype: DType) -> Value:
    """Casts between integer types, keeping the low bits."""
    if x.dtype is dtype:
        return x
    if dtype.itemsize == 4:
        return widened(x).view(dtype)
    low, high = range_of(dtype)
    if x.bounds[0] < low or x.bounds[1] > high:
        x = ((widened(x).view(int32) & (high - low)) ^ -low) + low
    return x.to(dtype)


def magnitude(x: Value) -> Value:
    return select(x < 0, -x, x)


def sign(x: Value) -> Value:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _divide_unsigned(x: Value, y: Value) -> tuple[Value, Value]:
    if y.constant and y.constant.bit_count() == 1:
        return x >> (y.constant.bit_length() - 1), x & (y.constant - 1)
    # Each estimate is a little low, so the remainder never wraps, and gains about 20 bits.
    scale = unary("reciprocal", y.to(float32)) * (1 - 2.0**-21)
    quotient, remainder = x.like(0), x
    for _ in range(1 if x.bounds[1] < 2**18 else 2):
        estimate = (remainder.to(float32) * scale - 0.5).to(uint32)
        quotient, remainder = quotient + estimate, remainder - estimate * y
    one_more = (remainder >= y).to(uint32)
    return quotient + one_more, remainder - one_more * y


def _divide_magnitudes(x: Value, y: Value) -> tuple[Value, Value]:
    quotient, remainder = _divide_unsigned(magnitude(x).view(uint32), magnitude(y).view(uint32))
    return quotient.view(x.dtype), remainder.view(x.dtype)


def _within(x: Value, low: int, high: int) -> Value:
    x.node.narrow(low, high)
    return x


def divide(x: Value, y: Value) -> Value:
    """Rounds toward zero. Dividing by zero sets every bit."""
    quotient, _ = _divide_magnitudes(x, y)
    quotient = select(y.equals(0), -1, select((x < 0) ^ (y < 0), -quotient, quotient))
    if y.bounds[0] <= 0:
        return quotient
    return _within(quotient, min(x.bounds[0], 0), max(x.bounds[1], 0) // y.bounds[0])


def remainder(x: Value, y: Value) -> Value:
    """Has the sign of `x`, and is `x` if `y` is zero."""
    _, rest = _divide_magnitudes(x, y)
    rest = select(y.equals(0), x, select(x < 0, -rest, rest))
    if y.bounds[0] > 0:
        _within(rest, 1 - y.bounds[1], y.bounds[1] - 1)
    return _within(rest, min(x.bounds[0], 0), max(x.bounds[1], 0))


def _unsigned(x: Value, bits: int) -> Value:
    return x.view(uint32) if bits == 32 else x.view(uint32) & (2**bits - 1)


def shift_left(x: Value, by: Value, bits: int) -> Value:
    return select(by.view(uint32) < bits, x << (by & 31), 0)


def shift_right_logical(x: Value, by: Value, bits: int) -> Value:
    shifted = _unsigned(x, bits) >> (by.view(uint32) & 31)
    return select(by.view(uint32) < bits, shifted, 0).view(x.dtype)


def shift_right_arithmetic(x: Value, by: Value, bits: int) -> Value:
    signs = -(_unsigned(x, bits) >> (bits - 1)).view(x.dtype)
    return shift_right_logical(x ^ signs, by, bits) ^ signs


def population_count(x: Value, bits: int) -> Value:
    count = _unsigned(x, bits)
    count = count - ((count >> 1) & 0x55555555)
    count = (count & 0x33333333) + ((count >> 2) & 0x33333333)
    count = (count + (count >> 4)) & 0x0F0F0F0F
    return ((count * 0x01010101) >> 24).view(x.dtype)


def leading_zeros(x: Value, bits: int) -> Value:
    smeared = _unsigned(x, bits)
    for places in (1, 2, 4, 8, 16):
        smeared = smeared | (smeared >> places)
    return (bits - population_count(smeared, 32)).view(x.dtype)
