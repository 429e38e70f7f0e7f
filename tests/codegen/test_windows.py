"""Convolutions, windowed reductions and `lax.reduce`, with their derivatives, held to XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from codegen_support import check_in_a_loop, whole_numbers
from jax import lax


def with_derivatives(fun):
    def all_three(*args):
        y, pull_back = jax.vjp(fun, *args)
        return y, pull_back(y + 1), jax.jvp(fun, args, tuple(x * x for x in args))[1]

    return all_three


@pytest.mark.parametrize("seed", range(12))
def test_random_convolutions(seed):
    rng = np.random.default_rng(seed)
    rank, groups = 1 + seed % 3, [(1, 1), (2, 1), (1, 2), (3, 1)][seed % 4]

    def draw(low, high):
        return tuple(rng.integers(low, high, rank).tolist())

    x_shape = (2 * groups[1], 2 * groups[0], *draw(5, 8))
    w_shape = (2 * max(groups), 2, *draw(1, 4))
    specs = [tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)]
    x, w = (
        whole_numbers(rng, np.array(s)[np.argsort(spec)], size=2)
        for s, spec in zip([x_shape, w_shape], specs, strict=False)
    )
    options = draw(1, 3), list(zip(draw(-1, 3), draw(1, 3), strict=True)), draw(1, 3), draw(1, 3)
    numbers = lax.ConvDimensionNumbers(*specs)

    def fun(x, w):
        return lax.conv_general_dilated(x, w, *options, numbers, *groups)

    check_in_a_loop(with_derivatives(fun), x, w, tolerance=0)


@pytest.mark.usefixtures("numpy_promotion")
def test_long_empty_narrow_and_complex_convolutions():
    rng = np.random.default_rng(0)
    x, w = whole_numbers(rng, (1, 2, 100), size=1), whole_numbers(rng, (3, 2, 40), size=1)

    def fun(x, w):
        def conv(x, w, **options):
            return lax.conv_general_dilated(x, w, (1,), "VALID", **options)

        narrow = [
            conv(x.astype(t), w.astype(t), preferred_element_type=u)
            for t, u in [("bfloat16", "float32"), ("int8", "int32")]
        ]
        return conv(x, w), conv(x[..., :9], w), narrow, conv(x + 1j, w[..., :3] * (1 + 2j))

    check_in_a_loop(fun, x, w, tolerance=0)


@pytest.mark.parametrize(("initial", "op"), [(0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min)])
@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [((1, 2, 2), (1, 2, 2), "VALID"), ((2, 3, 4), (1, 2, 1), "SAME")],
)
def test_pooling(initial, op, window, strides, padding):
    x = whole_numbers(np.random.default_rng(0), (3, 7, 6), size=2)  # It has many ties.

    def pool(x):
        return lax.reduce_window(x, initial, op, window, strides, padding)

    check_in_a_loop(with_derivatives(pool), x, tolerance=0)


def test_dilated_windows_of_integers_and_of_pairs():
    x = np.random.default_rng(0).permutation(54).reshape(6, 9).astype(np.int32)
    window = (2, 3), (2, 1), [(1, 0), (2, 2)], (2, 1), (1, 2)

    def larger(a, b):
        return jax.tree.map(lambda u, v: jnp.where(a[0] > b[0], u, v), a, b)

    def fun(x):
        pairs = lax.reduce_window((x, -x), (np.int32(-1), np.int32(0)), larger, *window)
        return lax.reduce_window(x, np.iinfo(np.int32).min, lax.max, *window), pairs

    check_in_a_loop(fun, x)


def test_reduce_with_a_function_of_the_users():
    x = np.random.default_rng(0).normal(size=(5, 3, 7)).astype(np.float32)
    compose = lambda f, g: (f[0] * g[0], f[1] * g[0] + g[1])  # noqa: E731 (it does not commute)

    def fun(x):
        return [
            lax.reduce(x, -np.inf, jnp.logaddexp, (0, 2)),
            lax.reduce((x, x + 1), (1.0, 0.0), compose, (2,)),
            lax.reduce(x, x[0, 0, 0], lax.max, (1,)),
            lax.reduce(x[:, :0], 0.0, jnp.hypot, (1,)),
        ]

    check_in_a_loop(fun, x)
