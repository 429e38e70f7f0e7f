"""Symmetric eigenvalues and the SVD, by Jacobi's method of plane rotations.

A round rotates each column of the left half with its partner in the right half, and then moves the
columns on, as players move in a round-robin tournament. After a sweep of `n - 1` rounds every pair
has met, and the columns are back in place. One flat loop runs rounds until a sweep changes nothing.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_nki.jaxpr.decompositions.factorizations import (
    householder_product,
    householder_qr,
    norm,
    on_each_matrix,
)
from jax_nki.jaxpr.decompositions.registry import DecompositionContext, Section, decomposition
from jax_nki.jaxpr.tracing import Arrays, avals_of
from jax_nki.jaxpr.varying import varying_alike, zeros

_MOST_SWEEPS = 40  # About 10 are usual. With no convergence the results are NaN, as LAPACK's are.
_EPSILON = float(np.finfo(np.float32).eps)
_HEADROOM = 2.0**48  # The SVD squares its columns, so it starts high to keep the small ones.
_SMALLEST_SQUARE = 2.0**-90  # Below this, squares lose their precision to underflow.

Rotation = tuple[Array, Array]  # A cosine and a sine for each pair. The sine may be complex.


def _rotation(left: Array, right: Array, between: Array, is_needed: Array) -> Rotation:
    """Finds the smaller rotation that diagonalizes `[[left, between], [conj(between), right]]`."""
    size, half_gap = jnp.abs(between), (right - left) / 2
    reach = jnp.copysign(jnp.abs(half_gap) + jnp.hypot(half_gap, size), half_gap)
    tangent = jnp.where(is_needed, between / reach.astype(between.dtype), 0)
    cosine = lax.rsqrt(1 + jnp.square(jnp.abs(tangent))).astype(between.dtype)
    return cosine, cosine * tangent


def _moved_on(left: Any, right: Any) -> list[Any]:
    """Gives every column of the two halves its next partner. Returns the new order in pieces."""
    if left.shape[1] == 1:
        return [left, right]
    return [left[:, :1], right[:, :1], left[:, 1:-1], right[:, 1:], left[:, -1:]]


def _rotate_columns(x: Array, rotation: Rotation) -> Array:
    """Rotates each pair of columns, and then moves them on."""
    (left, right), (cosine, sine) = jnp.split(x, 2, 1), (each[None] for each in rotation)
    return jnp.concatenate(
        _moved_on(cosine * left - sine.conj() * right, sine * left + cosine * right), 1
    )


def _converge(one_round: Callable[..., Arrays], a: Array) -> Arrays:
    """Repeats `one_round(a, v)`, which also says whether it rotated. `v` starts as the identity."""
    size = a.shape[1]

    def proceeds(state: Arrays) -> Array:
        rounds, quiet, *_ = state
        return (rounds % (size - 1) != 0) | (
            (quiet < size - 1) & (rounds < _MOST_SWEEPS * (size - 1))
        )

    def advance(state: Arrays) -> Arrays:
        rounds, quiet, *matrices = state
        has_rotated, *matrices = one_round(*matrices)
        return [rounds + 1, jnp.where(has_rotated, 0, quiet + 1), *matrices]

    start = varying_alike([jnp.int32(0), jnp.int32(0), a, jnp.eye(size, dtype=a.dtype)])
    _, quiet, a, v = lax.while_loop(proceeds, advance, start)
    is_sound = (quiet >= size - 1) & jnp.isfinite(a).all()
    return [jnp.where(is_sound, x, jnp.nan) for x in (a, v)]


def _diagonal(a: Array) -> Array:
    return jnp.where(jnp.eye(len(a), dtype=bool), a, 0).sum(1)


def _normalized(a: Array) -> tuple[Array, Array]:
    """Divides by a power of two, so that no square overflows, and returns that too."""
    largest = jnp.abs(a).max()
    scale = jnp.where(
        largest > 0,
        jnp.ldexp(jnp.ones_like(largest), jnp.clip(jnp.frexp(largest)[1], -126, 126)),
        1,
    )
    return a * (1 / scale).astype(a.dtype), scale


def _sorted_columns(keys: Array, *matrices: Array) -> Arrays:
    keys, order = lax.sort([keys, lax.iota(jnp.int32, len(keys))])
    return [keys, *(jnp.take(x, order, 1, mode="clip") for x in matrices)]


def _eigh(a: Array) -> Arrays:
    size, (a, scale) = len(a), _normalized(a)
    half = (size + 1) // 2
    pairs = np.hstack(_moved_on(*[np.arange(half)[None]] * 2))
    were_partners = (pairs == pairs.T) & ~np.eye(2 * half, dtype=bool)

    def one_round(a: Array, v: Array) -> Arrays:
        (left, right), between = jnp.split(_diagonal(a).real, 2), _diagonal(a[:half, half:])
        is_needed = jnp.abs(between) > _EPSILON * jnp.sqrt(jnp.abs(left)) * jnp.sqrt(jnp.abs(right))
        rotation = _rotation(left, right, between, is_needed)
        a = _rotate_columns(_rotate_columns(a, rotation).T.conj(), rotation)
        # What is left between partners is rounding error, which could be rotated for ever.
        a = jnp.where(were_partners, 0, (a + a.T.conj()) / 2)
        return [is_needed.any(), a, _rotate_columns(v, rotation)]

    # A row and a column of zeros make the size even. They are never rotated.
    a, v = _converge(one_round, jnp.pad(a, (0, size % 2)))
    lengths = norm(v[:size, :size])  # Rounding has stretched the vectors, and so their values.
    values = _diagonal(a).real[:size] / jnp.square(lengths) * scale
    values, v = _sorted_columns(values, v[:size, :size] / lengths[None].astype(v.dtype))
    return [v, values]


def _svd(a: Array, full_matrices: bool) -> Arrays:
    """Rotates the columns of a tall matrix until they are orthogonal. Returns `s, u, v`."""
    (height, size), (a, scale) = a.shape, _normalized(a)

    def one_round(a: Array, v: Array) -> Arrays:
        left, right = jnp.split((a.conj() * a).real.sum(0), 2)
        between = (a[:, : len(left)].conj() * a[:, len(left) :]).sum(0)
        tolerance = 2 * _EPSILON * height**0.25
        is_needed = jnp.abs(between) > tolerance * jnp.sqrt(left) * jnp.sqrt(right)
        is_needed &= jnp.minimum(left, right) > _SMALLEST_SQUARE
        rotation = _rotation(left, right, between, is_needed)
        return [is_needed.any(), _rotate_columns(a, rotation), _rotate_columns(v, rotation)]

    a, v = _converge(one_round, jnp.pad(a * _HEADROOM, ((0, 0), (0, size % 2))))
    lengths = norm(v[:size, :size])  # Rounding has stretched each column of both alike.
    v = v[:size, :size] / lengths[None].astype(v.dtype)
    negated, a, v = _sorted_columns(-norm(a[:, :size]) / lengths, a[:, :size], v)
    # Unlike a division by the singular values, QR gives orthogonal columns for the zero ones too.
    r, taus = householder_qr(a)
    u = householder_product(r, taus, height if full_matrices else size)
    signs = jnp.where(_diagonal(r[:size]).real < 0, -1, 1).astype(a.dtype)
    return [-negated / _HEADROOM * scale, u, v * signs[None]]


_by_jacobi = functools.partial(
    decomposition,
    Section.LINEAR_ALGEBRA,
    note="By Jacobi's method, in an on-chip loop. A vector's sign may differ from LAPACK's.",
)


def _subset(context: DecompositionContext) -> slice:
    return slice(*context.params["subset_by_index"] or (None,))


@_by_jacobi("eigh", parameters={"algorithm", "lower", "sort_eigenvalues", "subset_by_index"})
def _eigh_primitive(context: DecompositionContext, a: Array) -> Arrays:
    if not a.size:
        return zeros(avals_of(context.equation.outvars))
    a = a if context.params["lower"] else a.mT.conj()
    a = jnp.where(jnp.tri(a.shape[-1], dtype=bool), a, a.mT.conj())
    return [x[..., _subset(context)] for x in on_each_matrix(_eigh, a.ndim - 2, a)]


@_by_jacobi("svd", parameters={"algorithm", "compute_uv", "full_matrices", "subset_by_index"})
def _svd_primitive(context: DecompositionContext, a: Array) -> Arrays:
    if not a.size:
        types = avals_of(context.equation.outvars)
        return zeros(types[:1]) + [
            jnp.broadcast_to(jnp.eye(t.shape[-2], t.shape[-1], dtype=t.dtype), t.shape)
            for t in types[1:]
        ]
    is_wide = a.shape[-2] < a.shape[-1]
    factor = functools.partial(_svd, full_matrices=context.params["full_matrices"])
    results = on_each_matrix(factor, a.ndim - 2, a.mT.conj() if is_wide else a)
    s, u, v = (x[..., _subset(context)] for x in results)
    u, v = (v, u) if is_wide else (u, v)
    return [s, u, v.mT.conj()] if context.params["compute_uv"] else [s]
