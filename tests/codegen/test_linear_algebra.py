"""Factorizations, held to LAPACK's where they are unique, and otherwise to their definitions."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from codegen_support import assert_near, check_in_a_loop, in_a_loop
from jax import lax

DTYPES = pytest.mark.parametrize("dtype", ["float32", "complex64"])


def normal(shape, dtype="float32", seed=0):
    parts = np.random.default_rng(seed).normal(size=(*shape, 2))
    return (parts @ [1, 1j] if dtype == "complex64" else parts[..., 0]).astype(dtype)


def adjoint(a):
    return np.asarray(a).conj().mT


def assert_orthonormal(q):
    np.testing.assert_allclose(
        adjoint(q) @ q,
        np.broadcast_to(np.eye(q.shape[-1]), (*q.shape[:-2], *q.shape[-1:] * 2)),
        atol=2e-5,
    )


@DTYPES
def test_every_kind_of_triangular_solve(dtype):
    names = ("left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal")
    kinds = [
        dict(zip(names, each, strict=True)) for each in itertools.product([False, True], repeat=5)
    ][::3]
    a, b = normal((2, 3, 3), dtype) + 3 * np.eye(3, dtype=dtype), normal((2, 3, 3), dtype, 1)
    check_in_a_loop(
        lambda a, b: [lax.linalg.triangular_solve(a, b, **each) for each in kinds], a, b
    )


@DTYPES
@pytest.mark.parametrize("shape", [(1, 1), (2, 5, 5), (6, 3), (3, 6)])
def test_lu_and_qr(shape, dtype):
    def fun(a):
        return [lax.linalg.lu(a), jnp.linalg.qr(a), jnp.linalg.qr(a, "complete")]

    check_in_a_loop(fun, normal(shape, dtype))


@DTYPES
def test_cholesky_is_nan_only_where_it_fails(dtype):
    a = normal((3, 5, 5), dtype)
    a = a @ adjoint(a) + np.array([1, -5, 2]).reshape(3, 1, 1).astype(dtype) * np.eye(
        5, dtype=dtype
    )
    check_in_a_loop(jnp.linalg.cholesky, a)


def test_singular_and_already_triangular_matrices():
    a = np.float32(
        [np.zeros((3, 3)), np.eye(3), [[0, 1, 2], [0, 2, 4], [0, 0, 1]], np.triu(-np.ones((3, 3)))]
    )
    check_in_a_loop(lambda a: [lax.linalg.lu(a), jnp.linalg.qr(a)], a)


def test_what_is_built_on_them_and_its_gradient():
    def loss(a, b):
        covariance = a @ a.T + jnp.eye(4)
        density = jax.scipy.stats.multivariate_normal.logpdf(b, b / 2, covariance)
        return (
            jnp.linalg.solve(a, b).sum()
            + jnp.linalg.slogdet(a)[1]
            + jnp.linalg.inv(a)[0, 1]
            + density
        )

    check_in_a_loop(
        jax.value_and_grad(loss, (0, 1)), normal((4, 4)) + 2 * np.eye(4, dtype="f"), normal((4,))
    )


def test_the_largest_size():
    a = normal((256, 256))
    b = a @ a.T / 256 + np.eye(256, dtype="f")
    x, lower, (q, r) = in_a_loop(
        lambda a, b: (jnp.linalg.solve(b, a), jnp.linalg.cholesky(b), jnp.linalg.qr(a))
    )(a, b)
    assert_near([b @ x, lower @ lower.T, q @ r], [a, b, a])
    assert_orthonormal(q)


def awkward(size, dtype):
    """A general matrix, one of rank 1, zero, the identity, and two with extreme scales."""
    a = normal((size, size), dtype)
    return np.stack(
        [a, a[:, :1] * a[:, :1].T.conj(), 0 * a, np.eye(size), 1e25 * a, 1e-25 * a]
    ).astype(dtype)


@pytest.mark.parametrize(
    ("size", "dtype"),
    [(1, "float32"), (2, "float32"), (7, "float32"), (40, "float32"), (6, "complex64")],
)
@pytest.mark.usefixtures("numpy_promotion")
def test_eigh(size, dtype):
    a = awkward(size, dtype)
    a = (a + adjoint(a)) / 2
    values, vectors = in_a_loop(lambda a: tuple(jnp.linalg.eigh(a, "U", False)))(np.triu(a))
    assert_orthonormal(vectors)
    assert_near(list(values), list(np.linalg.eigvalsh(a)))
    assert_near(list(vectors * values[:, None] @ adjoint(vectors)), list(a))


@pytest.mark.parametrize(
    ("rows", "columns", "is_full", "dtype"),
    [
        (1, 1, True, "float32"),
        (7, 4, True, "float32"),
        (3, 8, False, "float32"),
        (33, 33, False, "float32"),
        (4, 5, True, "complex64"),
    ],
)
@pytest.mark.usefixtures("numpy_promotion")
def test_svd(rows, columns, is_full, dtype):
    a, rank = awkward(max(rows, columns), dtype)[:, :rows, :columns], min(rows, columns)
    u, s, vh = in_a_loop(lambda a: tuple(jnp.linalg.svd(a, is_full)))(a)
    assert_orthonormal(u)
    assert_orthonormal(adjoint(vh))
    assert_near(list(s), list(np.linalg.svd(a, compute_uv=False)))
    assert_near(list(u[..., :rank] * s[:, None] @ vh[:, :rank]), list(a))


def test_nan_ends_the_iteration():
    a = np.float32([np.eye(3), np.full((3, 3), np.nan)])
    for values in in_a_loop(lambda a: (jnp.linalg.eigvalsh(a), jnp.linalg.svdvals(a)))(a):
        np.testing.assert_array_equal(values, [[1] * 3, [np.nan] * 3])


def test_spectral_functions_and_their_gradients():
    def loss(a):
        return (
            jnp.linalg.eigvalsh(a.T @ a)[-1] + jnp.linalg.norm(a, "nuc") + jnp.linalg.pinv(a).sum()
        )

    check_in_a_loop(jax.value_and_grad(loss), normal((5, 3)), tolerance=1e-4)


def test_small_eigenvalues_and_singular_values_survive_beside_huge_ones():
    a, b = np.float32([[1e12, 0, 0], [0, 0.01, 0.1], [0, 0.1, 0.01]]), normal((4, 4))
    b[:, 1] *= 1e10
    values, singular = in_a_loop(lambda a, b: (jnp.linalg.eigvalsh(a), jnp.linalg.svdvals(b)))(a, b)
    np.testing.assert_allclose(values, [-0.09, 0.11, 1e12], rtol=1e-5)
    np.testing.assert_allclose(singular, np.linalg.svd(b.astype(np.float64))[1], rtol=1e-4)
