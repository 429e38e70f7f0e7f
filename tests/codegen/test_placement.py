"""A value is in the memory that its next user needs, and a large one is not moved for nothing."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from codegen_support import whole_numbers
from jax import lax
from support import mesh_of, per_rank, returned

import jax_nki
import nki.isa as nisa
import nki.language as nl


@jax_nki.kernel
def doubled(x):
    return returned(nl.multiply(nl.load(x), 2.0))


@jax_nki.kernel
def doubled_in_place(x):
    twice = nl.multiply(nl.load(x), 2.0)
    if nl.num_programs() > 1:  # The other core must have read it first.
        nisa.core_barrier(x, (0, 1))
    nl.store(x, twice)
    return x


# Each is ours, and then the same in `lax`.
USERS = {
    "load_tile": (lambda c: jax_nki.load_tile(c, (0, 0), c.shape), lambda c: c),
    "kernel": (doubled, lambda c: 2 * c),
    "kernel that writes": (doubled_in_place, lambda c: 2 * c),
    "ragged_dot": (
        lambda c: jax_nki.ragged_dot(c, c[None], jnp.array([5])) % 7,
        lambda c: c @ c % 7,
    ),
    "psum": (lambda c: lax.psum(c, "x") - c,) * 2,
}


@pytest.mark.filterwarnings("ignore::jax_nki.KernelWarning")
@pytest.mark.parametrize("lnc", [1, 2])
@pytest.mark.parametrize("name", USERS)
def test_an_inner_loops_result_reaches_what_reads_hbm(name, lnc):
    def run(control, use, x):
        def step(i, c):
            c = use(control.fori_loop(0, i, lambda _, d: d + 1, c))
            return use(control.while_loop(lambda d: d[0, 0] < 3, lambda d: d + 2, c))

        return control.fori_loop(0, 3, step, x)

    x, mesh = whole_numbers(np.random.default_rng(0), (2, 5, 5)), mesh_of(x=2)
    with jax_nki.simulate(check_races=True), jax_nki.target("trn2", lnc=lnc):
        found = per_rank(functools.partial(run, jax_nki, USERS[name][0]), mesh)(x)
    np.testing.assert_array_equal(
        found, per_rank(functools.partial(run, lax, USERS[name][1]), mesh)(x)
    )


def test_an_inner_loops_vector_reaches_load_tile():
    def step(i, c):
        return jax_nki.load_tile(jax_nki.fori_loop(0, i, lambda _, d: d + 1, c), 0, 128)

    with jax_nki.simulate():
        assert (jax.jit(lambda n: jax_nki.fori_loop(0, n, step, jnp.zeros(128)))(3) == 3).all()


def set_rows(control, i, c):
    return control.fori_loop(0, (i + 3) // (i + 2), lambda j, d: d.at[i + j].set(1.0), c)


def through(inner):
    return lambda control, i, c: control.fori_loop(0, 2, lambda _, d: inner(control, i, d), c)


def read_rows(control, i, c):
    _, total = control.fori_loop(0, 2, lambda j, s: (s[0], s[1] + s[0][j + i]), (c, jnp.zeros(512)))
    return c.at[i].set(total)


def beside_a_count(control, i, c):
    c, count = control.fori_loop(0, i % 2 + 1, lambda _, s: (s[0], s[1] + 1), (c, 0.0))
    return c.at[i].set(count)


def in_a_while_loop(control, i, c):
    def step(state):
        return state[0] + 1, lax.dynamic_update_slice(state[1], jnp.ones((1, 512)), (i, 0))

    return control.while_loop(lambda state: state[0] < 2, step, (0, c))[1]


ROW_UPDATES = {
    "inner loop": set_rows,
    "two deep": through(set_rows),
    "two in turn": lambda control, i, c: set_rows(control, i + 1, set_rows(control, i, c)),
    "in a branch": lambda control, i, c: control.cond(
        i < 9, lambda c: set_rows(control, i, c), lambda c: c, c
    ),
    "reshaped": lambda control, i, c: set_rows(control, i, c.reshape(8192, 256)).reshape(c.shape),
    "read": read_rows,
    "passed through": beside_a_count,
    "while": in_a_while_loop,
    "lanes": lambda control, i, c: jax.vmap(lambda c, i: set_rows(control, i, c))(
        c.reshape(2, -1, 512), i + jnp.arange(2)
    ).reshape(c.shape),
}


@pytest.mark.parametrize("lnc", [1, 2])
@pytest.mark.parametrize("name", ROW_UPDATES)
def test_an_inner_loop_moves_only_the_rows_that_it_touches(name, lnc):
    x = whole_numbers(np.random.default_rng(0), (4096, 512))

    def run(control, x, n):
        return control.fori_loop(0, n, functools.partial(ROW_UPDATES[name], control), x)

    on_chip = jax.jit(functools.partial(run, jax_nki))
    with jax_nki.target("trn2", lnc=lnc):
        short, long = (jax_nki.profile(on_chip, x, trips) for trips in (2, 3))
    np.testing.assert_array_equal(long.result, jax.jit(functools.partial(run, lax))(x, 3))
    assert long.hbm_bytes - short.hbm_bytes <= lnc * 16 * 2048
