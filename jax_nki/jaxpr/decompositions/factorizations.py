"""Triangular solves, and the Cholesky, LU and QR factorizations, with LAPACK's conventions.

Each is a static loop over the columns, whose steps work on the whole matrix under a mask. That
suits matrices which fit in SBUF, up to about 256 by 256.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_nki.jaxpr.decompositions.registry import DecompositionContext, Section, decomposition
from jax_nki.jaxpr.tracing import Arrays
from jax_nki.jaxpr.varying import varying_alike


def on_each_matrix(function: Callable[..., Any], batch_rank: int, *operands: Array) -> Any:
    """Maps over the leading axes. It computes in 32 bits, and rounds the results once."""
    dtype = operands[0].dtype
    wide = jnp.promote_types(dtype, jnp.float32)
    for _ in range(batch_rank):
        function = jax.vmap(function)
    results = function(*(x.astype(wide) for x in operands))
    return jax.tree.map(lambda x: x.astype(dtype) if x.dtype == wide else x, results)


def _for_each(
    count: int, step: Callable[..., Arrays], state: Arrays, *others: Array, reverse: bool = False
) -> Arrays:
    """Applies `step(k, *state)` for each `k` below `count`. It may close over `others`."""
    indices, start = _indices(count), varying_alike(state, *others)
    if not count:
        return state
    return lax.scan(lambda state, k: (step(k, *state), None), start, indices, reverse=reverse)[0]


def _indices(count: int) -> Array:
    return lax.iota(jnp.int32, count)


def _pick(x: Array, k: Array, axis: int = 0) -> Array:
    """Takes one position of an axis, by a mask and a sum, which need no change of layout."""
    return jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, axis) == k, x, 0).sum(
        axis, dtype=x.dtype
    )


def _minus_outer(
    a: Array, rows: Array, column: Array, row: Array, columns: Array | bool = True
) -> Array:
    """Subtracts an outer product from the chosen rows and columns, and from no others."""
    mask = rows[:, None] & jnp.atleast_2d(columns)
    return jnp.where(mask, a - column[:, None] * row[None], a)


def _with_column(a: Array, k: Array, column: Array) -> Array:
    return jnp.where(_indices(a.shape[1])[None] == k, column[:, None], a)


def norm(x: Array, axis: int = 0) -> Array:
    """The Euclidean norm, scaled so that no square overflows or underflows."""
    size = jnp.abs(x)
    largest = size.max(axis, keepdims=True, initial=0)
    scale = jnp.where(largest > 0, largest, 1)
    return scale.squeeze(axis) * jnp.sqrt(jnp.square(size / scale).sum(axis))


_factorization = functools.partial(decomposition, Section.LINEAR_ALGEBRA)


@_factorization(
    "triangular_solve",
    parameters={"conjugate_a", "left_side", "lower", "transpose_a", "unit_diagonal"},
)
def _triangular_solve(context: DecompositionContext, a: Array, b: Array) -> Array:
    params = context.params
    # Solving from the right is solving from the left, with everything transposed.
    is_transposed = params["transpose_a"] == params["left_side"]
    is_lower = params["lower"] != is_transposed

    def solve(a: Array, b: Array) -> Array:
        a, rows = a.T if is_transposed else a, _indices(len(a))
        a = a.conj() if params["conjugate_a"] else a

        def substitute(k: Array, b: Array) -> Arrays:
            column, row = _pick(a, k, 1), _pick(b, k)
            row = row if params["unit_diagonal"] else row / _pick(column, k)
            b = _minus_outer(b, rows > k if is_lower else rows < k, column, row)
            return [jnp.where(rows[:, None] == k, row[None], b)]

        (x,) = _for_each(
            len(a), substitute, [b if params["left_side"] else b.T], a, reverse=not is_lower
        )
        return x if params["left_side"] else x.T

    return on_each_matrix(solve, a.ndim - 2, a, b)


@_factorization("cholesky", note="A matrix that is not positive definite gives NaN.")
def _cholesky(_: DecompositionContext, a: Array) -> Array:
    def factor(a: Array) -> Array:
        rows = _indices(len(a))

        def eliminate(k: Array, a: Array, is_definite: Array) -> Arrays:
            column = _pick(a, k, 1)
            pivot = _pick(column, k).real
            root = jnp.sqrt(pivot).astype(a.dtype)
            column = jnp.where(rows == k, root, column / root)
            a = _minus_outer(a, rows > k, column, column.conj(), rows > k)
            return [_with_column(a, k, column), is_definite & (pivot > 0)]

        a, is_definite = _for_each(len(a), eliminate, [a, jnp.bool_(True)])
        return jnp.where(is_definite, jnp.tril(a), jnp.nan)

    return on_each_matrix(factor, a.ndim - 2, a)


def _swapped(x: Array, i: Array, j: Array) -> Array:
    rows = lax.broadcasted_iota(jnp.int32, x.shape, 0)
    return jnp.where(rows == i, _pick(x, j)[None], jnp.where(rows == j, _pick(x, i)[None], x))


@_factorization("lu", note="With partial pivoting.")
def _lu(_: DecompositionContext, a: Array) -> Arrays:
    def factor(a: Array) -> Arrays:
        rows, columns = map(_indices, a.shape)

        def eliminate(k: Array, a: Array, pivots: Array, permutation: Array) -> Arrays:
            column = _pick(a, k, 1)
            size = (
                jnp.abs(column.real) + jnp.abs(column.imag)
                if jnp.iscomplexobj(a)
                else jnp.abs(column)
            )
            best = lax.argmax(jnp.where(rows >= k, size, -1), 0, jnp.int32)
            a, column, permutation = (_swapped(x, k, best) for x in (a, column, permutation))
            pivot = _pick(column, k)
            column = jnp.where((rows > k) & (pivot != 0), column / pivot, column)
            a = _minus_outer(a, rows > k, column, _pick(a, k), columns > k)
            pivots = jnp.where(_indices(len(pivots)) == k, best, pivots)
            return [_with_column(a, k, column), pivots, permutation]

        return _for_each(min(a.shape), eliminate, [a, _indices(min(a.shape)), rows])

    return on_each_matrix(factor, a.ndim - 2, a)


def householder_qr(a: Array) -> Arrays:
    """Returns R with the reflectors below its diagonal, and each reflector's scale."""
    rows, columns = map(_indices, a.shape)

    def reflect(k: Array, a: Array, taus: Array) -> Arrays:
        column = _pick(a, k, 1)
        alpha, tail = _pick(column, k), jnp.where(rows > k, column, 0)
        is_done = ~(tail != 0).any() & (alpha.imag == 0)
        length = norm(jnp.where(rows >= k, column, 0))
        beta = jnp.where(is_done, alpha.real, -jnp.copysign(length, alpha.real)).astype(a.dtype)
        tau = jnp.where(is_done, 0, (beta - alpha) / beta)
        v = jnp.where(rows == k, 1, jnp.where(is_done, 0, tail / (alpha - beta)))
        a = _minus_outer(a, rows >= k, tau.conj() * v, (v.conj()[:, None] * a).sum(0), columns > k)
        column = jnp.where(rows > k, v, jnp.where(rows == k, beta, column))
        return [_with_column(a, k, column), jnp.where(_indices(len(taus)) == k, tau, taus)]

    return _for_each(min(a.shape), reflect, [a, jnp.zeros(min(a.shape), a.dtype)])


def householder_product(a: Array, taus: Array, columns: int | None = None) -> Array:
    """Returns the first columns of Q: by default, as many as `a` has."""
    rows = _indices(len(a))

    def reflect(k: Array, q: Array) -> Arrays:
        v = jnp.where(rows > k, _pick(a, k, 1), (rows == k).astype(a.dtype))
        return [_minus_outer(q, rows >= k, _pick(taus, k) * v, (v.conj()[:, None] * q).sum(0))]

    identity = jnp.eye(len(a), a.shape[1] if columns is None else columns, dtype=a.dtype)
    return _for_each(len(taus), reflect, [identity], a, taus, reverse=True)[0]


_QR = "`jnp.linalg.qr`, without pivoting."


@_factorization("geqrf", note=_QR)
def _geqrf(_: DecompositionContext, a: Array) -> Arrays:
    return on_each_matrix(householder_qr, a.ndim - 2, a)


@_factorization("householder_product", note=_QR)
def _householder_product(_: DecompositionContext, a: Array, taus: Array) -> Array:
    return on_each_matrix(householder_product, a.ndim - 2, a, taus)
