"""Fourier transforms, as products with constant matrices."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_nki.jaxpr.decompositions.registry import DecompositionContext, Section, decomposition

_LONGEST_MATRIX = 128  # A longer transform is made of two shorter ones, if its length has factors.


def _roots(rows: int, columns: int, period: int, sign: int, like: Array) -> np.ndarray:
    turns = np.outer(np.arange(rows), np.arange(columns)) % period / period
    return np.exp(2j * np.pi * sign * turns).astype(like.dtype)


def _transform(x: Array, axis: int, sign: int) -> Array:
    """The unscaled transform along one axis, by Cooley and Tukey's splitting."""
    x = jnp.moveaxis(x, axis, -1)
    *batch, size = x.shape
    rows = max(each for each in range(1, math.isqrt(size) + 1) if size % each == 0)
    if size <= _LONGEST_MATRIX or rows == 1:
        return jnp.moveaxis(x @ _roots(size, size, size, sign, x), -1, axis)
    y = _transform(x.reshape(*batch, rows, size // rows), -2, sign)
    y = _transform(y * lax.broadcast(_roots(rows, size // rows, size, sign, x), batch), -1, sign)
    return jnp.moveaxis(y.mT.reshape(x.shape), -1, axis)


@decomposition(
    Section.LINEAR_ALGEBRA,
    "fft",
    note="By matmuls, so a length with a large prime factor is costly.",
    parameters={"fft_lengths", "fft_type"},
)
def _fft(context: DecompositionContext, x: Array) -> Array:
    kind, lengths, result = (
        context.params["fft_type"].name,
        context.params["fft_lengths"],
        context.result,
    )
    if not result.size or not x.size:
        return jnp.zeros(result.shape, result.dtype)
    sign = 1 if kind.startswith("I") else -1
    x = x.astype(jnp.promote_types(x.dtype, jnp.complex64))
    for axis in range(-len(lengths), -1):
        x = _transform(x, axis, sign)
    if kind == "IRFFT":  # Restore the half that symmetry implies.
        x = jnp.concatenate([x, jnp.flip(x[..., 1 : (lengths[-1] + 1) // 2], -1).conj()], -1)
    x = _transform(x, -1, sign)[..., : result.shape[-1]]
    x = x.real if kind == "IRFFT" else x
    return x * (1 / math.prod(lengths)) if sign > 0 else x
