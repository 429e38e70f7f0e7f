"""Operations on bits that XLA does with wider types than the chip has."""

import jax.numpy as jnp
from jax import Array, lax

from jax_nki.jaxpr.decompositions.registry import DecompositionContext, Section, decomposition
from jax_nki.jaxpr.tracing import avals_of


@decomposition(Section.ARITHMETIC, "mulhi")
def _high_half_of_product(_: DecompositionContext, x: Array, y: Array) -> Array:
    is_signed, bits = jnp.issubdtype(x.dtype, jnp.signedinteger), 8 * x.dtype.itemsize
    if bits < 32:
        wide = jnp.int32 if is_signed else jnp.uint32
        return ((x.astype(wide) * y.astype(wide)) >> bits).astype(x.dtype)
    (a, b), (c, d) = (
        (each >> 16, each & 0xFFFF) for each in (x.view(jnp.uint32), y.view(jnp.uint32))
    )
    middle = a * d + (b * d >> 16)
    high = (a * c + (middle >> 16) + ((b * c + (middle & 0xFFFF)) >> 16)).view(x.dtype)
    return high - jnp.where(x < 0, y, 0) - jnp.where(y < 0, x, 0) if is_signed else high


def _keeps_width(context: DecompositionContext) -> str | None:
    (operand,) = avals_of(context.equation.invars)
    widths = {operand.dtype.itemsize, context.result.dtype.itemsize}
    is_ours = len(widths) == 2 and max(widths) <= 4 and operand.ndim != context.result.ndim
    return None if is_ours else "its lowering rule decides"


@decomposition(
    Section.CASTS, "bitcast_convert_type", parameters={"new_dtype"}, unsupported_reason=_keeps_width
)
def _bitcast_to_another_width(context: DecompositionContext, x: Array) -> Array:
    dtype = context.result.dtype
    narrow, wide = sorted([x.dtype.itemsize, dtype.itemsize])
    words = lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}").astype(jnp.uint32)
    shifts = jnp.arange(0, 8 * wide, 8 * narrow, dtype=jnp.uint32)
    if x.dtype.itemsize == wide:
        words = words[..., None] >> shifts
    else:
        words = lax.reduce_or(words << shifts, (x.ndim - 1,))
    return lax.bitcast_convert_type(words.astype(f"uint{8 * dtype.itemsize}"), dtype)
