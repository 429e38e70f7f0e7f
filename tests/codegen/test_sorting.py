"""Sorts, held to NumPy's stable sort."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from codegen_support import as_kernel, check_in_a_loop
from jax import lax


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((1,), 0),
        ((2,), 0),
        ((37,), 0),
        ((5, 3, 9), 1),
        ((300, 6), 1),
        ((130, 2), 0),
        ((3, 700), 1),
        ((5000,), 0),
    ],
)
def test_any_shape_sorts_stably(shape, axis):
    x = np.random.default_rng(0).integers(-20, 20, shape).astype(np.float32)

    def fun(x):
        return [jnp.sort(x, axis), jnp.argsort(x, axis)]

    values, order = as_kernel(fun, x)(x)
    np.testing.assert_array_equal(values, np.sort(x, axis))
    np.testing.assert_array_equal(order, np.argsort(x, axis, stable=True))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_special_floats_keep_their_bits(dtype):
    x = np.array([0.0, np.nan, -0.0, np.inf, -np.nan, 1, 0.0, -np.inf, -0.0, -2, np.inf]).astype(
        dtype
    )
    (found,) = as_kernel(lambda x: [jnp.sort(x)], x)(x)
    assert found.tobytes() == x[np.argsort(x.astype(np.float64), stable=True)].tobytes()


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int8", "uint16", "bool"])
def test_integers_sort_exactly(dtype):
    words = np.random.default_rng(1).integers(0, 3, 21) + np.array([0, 2**31 - 2, 2**32 - 3] * 7)
    x = (words % 2 if dtype == "bool" else words).astype(dtype)

    def fun(x):
        return [jnp.sort(x), jnp.argsort(x)]

    values, order = as_kernel(fun, x)(x)
    np.testing.assert_array_equal(values, np.sort(x))
    np.testing.assert_array_equal(order, np.argsort(x, stable=True))


@pytest.mark.usefixtures("numpy_promotion")
def test_several_keys_and_what_is_built_on_sorting():
    rng = np.random.default_rng(2)
    a, b, c = rng.integers(0, 3, (4, 19)), rng.integers(0, 3, (4, 19)) / 2, rng.normal(size=(4, 19))

    def fun(a, b, c):
        return [
            lax.sort([a, b, c], num_keys=2),
            lax.sort([jnp.ones_like(a), jnp.broadcast_to(c[0], c.shape)]),
            jnp.lexsort([b[0], a[0]]),
            jnp.argsort(b, descending=True),
            jnp.median(c, 1),
            jnp.unique(a, size=4, fill_value=-1),
            jax.grad(lambda c: (jnp.sort(c) * jnp.arange(19)).sum())(c),
            lax.approx_min_k(c, 3),
        ]

    check_in_a_loop(fun, a.astype(np.int32), b.astype(np.float32), c.astype(np.float32))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "uint32", "int8"])
def test_top_k_of_many_sorts(dtype):
    x = np.random.default_rng(3).integers(-50, 50, (2, 300)).astype(dtype)
    if "float" in dtype:
        x[:, :5] = [np.nan, -0.0, 0.0, np.inf, -np.inf]
    check_in_a_loop(lambda x: lax.top_k(x, 290), x, tolerance=0)
