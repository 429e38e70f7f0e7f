"""Products in loop bodies, at sizes that take each path through the library's matmul."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_nki


def profile_loop(body, c, w, trips, chip="trn2"):
    def loop(c, w, trips):
        return jax_nki.fori_loop(0, trips, lambda _, c: body(c, w), c)

    with jax_nki.target(chip, lnc=1):
        return jax_nki.profile(jax.jit(loop), c, w, trips)


def small_integers(seed, shape, dtype):
    """Their float32 sums are exact in any order, so a product is rounded just once."""
    return np.random.default_rng(seed).integers(-1, 2, shape).astype(dtype)


def product(x, y):
    return (x.astype(np.float32) @ y.astype(np.float32)).astype(x.dtype)


def test_a_trip_of_a_large_product_is_near_the_tensor_engines_limit():
    c, w = (small_integers(seed, (2048, 2048), jnp.bfloat16) for seed in range(2))
    none, one = (profile_loop(jnp.matmul, c, w, trips) for trips in range(2))
    assert np.array_equal(one.result, product(c, w))
    assert one.macs == 2048**3
    assert one.estimated_seconds - none.estimated_seconds <= 0.28e-3
    # Both operands stay in SBUF, so only the result passes through HBM on its way to the carry.
    assert one.hbm_bytes - none.hbm_bytes <= 2 * c.nbytes


BODIES = {
    "c @ w": lambda dot, c, w: dot(c, w),
    "w @ c": lambda dot, c, w: dot(w, c),
    "c.T @ w": lambda dot, c, w: dot(c.mT, w),
    "c @ w @ w.T": lambda dot, c, w: dot(dot(c, w), w.mT),
}


@pytest.mark.parametrize(
    "name, c_shape, w_shape, dtype, chip",
    [
        ("c @ w", (1301, 1301), (1301, 1301), "float32", "trn2"),  # Blocks of 119 rows.
        ("c @ w", (1301, 1301), (1301, 1301), "float32", "trn1"),  # A separate transpose.
        ("c @ w", (1100, 3300), (3300, 3300), "float32", "trn2"),  # Partial sums in SBUF.
        ("c @ w", (3, 1024, 1100), (3, 1100, 1100), "bfloat16", "trn2"),
        ("c @ w", (3, 300, 1500), (3, 1500, 1500), "float16", "trn3"),
        ("c @ w", (5, 3100), (3100, 3100), "bfloat16", "trn2"),  # The sums stay in PSUM.
        ("w @ c", (3100, 3), (3100, 3100), "float32", "trn2"),
        ("c.T @ w", (2300, 2300), (2300, 2300), "float32", "trn1"),
        ("c @ w @ w.T", (3001, 1499), (1499, 2500), "bfloat16", "trn2"),
    ],
)
def test_large_products_equal_numpys(name, c_shape, w_shape, dtype, chip):
    c, w = (
        small_integers(0, c_shape, jnp.dtype(dtype)),
        small_integers(1, w_shape, jnp.dtype(dtype)),
    )
    report = profile_loop(lambda c, w: BODIES[name](jnp.matmul, c, w), c, w, 1, chip)
    assert np.array_equal(report.result, BODIES[name](product, c, w))


def test_a_nan_in_a_transposed_operand_stays_in_its_row():
    c, w = (small_integers(seed, (1300, 1300), np.float32) for seed in range(2))
    c[7, 200] = np.nan
    for chip in "trn1", "trn2":
        np.testing.assert_array_equal(profile_loop(jnp.matmul, c, w, 1, chip).result, c @ w)
