"""`top_k`, by each of its methods, bit for bit against `lax`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from codegen.bodies import choose
from codegen_support import as_kernel, splitting_at_random
from jax import lax

import jax_nki

DTYPES = ["float32", "float32", "bfloat16", "float16", "int32", "uint32", "int8", "uint16"]
SHAPES = [(1, 5), (3, 40), (130, 77), (1, 3001), (8, 4096), (3, 32000), (2, 3, 2500), (1, 70001)]


def hard_values(rng, shape, dtype):
    """Any bits at all, or else a few neighbours of one value, so that most of them tie."""
    unsigned = np.dtype(f"u{jnp.dtype(dtype).itemsize}")
    anything = rng.integers(0, np.iinfo(unsigned).max, shape, unsigned, endpoint=True)
    base = choose(rng, [0, anything.flat[0], np.iinfo(unsigned).max // 2 - 2])
    near = (base + rng.integers(0, choose(rng, [2, 5, 700]), shape)).astype(unsigned)
    return choose(rng, [anything, near, near]).view(jnp.dtype(dtype))


def check_top_k(seed):
    rng = np.random.default_rng(seed)
    shape = SHAPES[seed % len(SHAPES)]
    x, k = (
        hard_values(rng, shape, choose(rng, DTYPES)),
        min(choose(rng, [1, 2, 5, 8, 40, 300]), shape[-1]),
    )
    is_turned = len(shape) == 2 and rng.random() < 0.3

    def fun(x):
        return list(lax.top_k(x.T if is_turned else x, k))

    chip, lnc = choose(rng, [("trn2", 1), ("trn2", 2), ("trn1", 1)])
    operand = np.ascontiguousarray(x.T) if is_turned else x
    with jax_nki.target(chip, lnc=lnc), splitting_at_random(seed):
        values, positions = as_kernel(fun, operand)(operand)
    bits = x.view(f"{'u' if x.dtype.kind == 'u' else 'i'}{x.itemsize}").astype(np.int64)
    if jnp.issubdtype(x.dtype, jnp.floating):  # IEEE 754's total order.
        bits = np.where(bits < 0, bits ^ (2 ** (8 * x.itemsize - 1) - 1), bits)
    expected = np.argsort(-bits, -1, stable=True)[..., :k]
    np.testing.assert_array_equal(positions, expected)
    assert values.tobytes() == np.take_along_axis(x, expected, -1).tobytes()


@pytest.mark.parametrize("seed", range(24))
def test_top_k(seed):
    check_top_k(seed)


def test_the_largest_of_a_vocabulary_are_found_in_sbuf():
    x = np.random.default_rng(0).standard_normal((8, 128256), np.float32)

    def run(control, n, x):
        step = lambda _, top: lax.top_k(jnp.where(x < top[0][:, -1:], x, -jnp.inf), 40)  # noqa: E731
        return control.fori_loop(
            0, n, step, [jnp.full((8, 40), jnp.inf), jnp.zeros((8, 40), "int32")]
        )

    with jax_nki.target("trn2", lnc=2):
        short, long = (
            jax_nki.profile(jax.jit(lambda *xs: run(jax_nki, *xs)), n, x) for n in (1, 2)
        )
    np.testing.assert_array_equal(long.result[1], np.argsort(-x, -1)[:, 40:80])
    assert "max8" in long.kernels[0].source
    assert long.hbm_bytes - short.hbm_bytes <= x.nbytes


@pytest.mark.parametrize("size", [100003, 50000])
@pytest.mark.parametrize("fill", [None, -np.inf])
def test_one_row_of_awkward_length_is_quick(size, fill):
    x = -np.abs(np.random.default_rng(0).standard_normal((1, size), np.float32))
    x = x if fill is None else np.full_like(x, fill)

    def run(n, x):
        start = jnp.zeros((1, 64), "int32")
        return jax_nki.fori_loop(0, n, lambda *_: lax.top_k(x, 64)[1], start)

    with jax_nki.target("trn2", lnc=2):
        report = jax_nki.profile(jax.jit(run), 1, x)
    np.testing.assert_array_equal(report.result, np.argsort(-x, stable=True)[:, :64])
    assert report.estimated_seconds < 5e-4
