"""Kernels in a body, whose small operands and results stay in SBUF where their tiles allow."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from codegen_support import whole_numbers
from jax import lax

import jax_nki
import nki.isa as nisa
import nki.language as nl

SHAPE = 256, 64
BY_BLOCK = [[64, 128], [128 * 64, 2], [1, 64]]
# For each core, the tiles that the kernel goes through. Only the first three can be forwarded.
TILES = {
    "blocks": lambda x: [x[:128], x[128:]],
    "columns": lambda x: [x[i : i + 128, j : j + 32] for i in (0, 128) for j in (0, 32)],
    "all at once": lambda x: [x.ap(BY_BLOCK)],
    "quarters": lambda x: [x[i : i + 64] for i in range(0, 256, 64)],
    "every other row": lambda x: [x[0::2], x[1::2]],
    "regrouped": lambda x: [x.reshape((128, 128))],
    "by core": lambda x: [x[:128], x[128:]][nl.program_id(0) :: nl.num_programs()],
}


def run(control, step, n, x, y):
    return control.fori_loop(0, n, lambda i, x: jnp.clip(step(x - 1, y), -9, 9), x)


@pytest.mark.parametrize("lnc", [1, 2])
@pytest.mark.parametrize("name", TILES)
def test_a_kernel_in_a_loop(name, lnc):
    @jax_nki.kernel
    def product(x, y):
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        for dst, left, right in zip(*map(TILES[name], (out, x, y)), strict=True):
            nl.store(dst, nl.multiply(nl.load(left), nl.load(right)))
        return out

    x, y = whole_numbers(np.random.default_rng(0), (2, *SHAPE))
    with jax_nki.target("trn2", lnc=lnc):
        on_chip = jax.jit(functools.partial(run, jax_nki, product))
        short, long = (jax_nki.profile(on_chip, n, x, y) for n in (1, 3))
    np.testing.assert_array_equal(long.result, run(lax, jnp.multiply, 3, x, y))
    is_forwarded = name in list(TILES)[:3] or (name, lnc) == ("by core", 1)
    assert (short.hbm_bytes == long.hbm_bytes) == is_forwarded


def test_a_result_that_a_kernel_reads_back_or_stores_in_a_loop():
    @jax_nki.kernel
    def twice(x, n):
        first, second = (nl.ndarray(x.shape, x.dtype, nl.shared_hbm) for _ in range(2))
        nl.store(first, nl.load(x))
        nl.store(second, nl.add(nl.load(first), 1.0))
        for _ in nl.dynamic_range(nisa.scalar_load(nl.load(n))):
            nl.store(second, nl.add(nl.load(x), 2.0))
        return first, second

    def step(i, x):
        return sum(twice(x, (i % 2).reshape(1, 1)))

    with jax_nki.simulate(), jax_nki.target("trn2", lnc=1):
        found = jax.jit(lambda n: jax_nki.fori_loop(0, n, step, jnp.ones((4, 8))))(3)
    np.testing.assert_array_equal(found, np.full((4, 8), ((1 * 2 + 1) * 2 + 2) * 2 + 1))
