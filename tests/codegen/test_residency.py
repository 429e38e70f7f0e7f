"""Loops over arrays that fit in SBUF: their HBM bytes must not depend on the trip count."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from codegen_support import whole_numbers
from jax import lax

import jax_nki

SIDE = 256


def lanes(x):
    return x.reshape(4, -1, SIDE)


def heads(x):
    return x.reshape(4, -1, 8, SIDE // 8)


def rope(x):
    even, odd = x[:, ::2], x[:, 1::2]
    return jnp.stack([even - odd, even + odd], -1).reshape(x.shape)


def windows(x, ids, shape, axis=0):
    def read(x, start):
        return lax.dynamic_slice(x, [start // (1 + i) for i in range(x.ndim)], shape)

    return jax.vmap(read, (axis, 0))(x, ids)


# Each takes the carry, and indices that repeat, change with the trip, and may be out of bounds.
BODIES = {
    "strides": lambda x, ids: x[1::3, ::2],
    "set strides": lambda x, ids: x.at[::2, ::2].set(x[1::2, 1::2]),
    "add strides": lambda x, ids: heads(x).at[1:, ::-3, ::2].add(1.0),
    "rows": lambda x, ids: x[ids],
    "columns": lambda x, ids: x[:, ids],
    "grid": lambda x, ids: x[ids[:99, None], ids[None, 50:]],
    "points": lambda x, ids: x[ids, ids[::-1]],
    "set points": lambda x, ids: x.at[ids, ids // 2].set(x[0]),
    "labels": lambda x, ids: x[jnp.arange(SIDE), ids],
    "along": lambda x, ids: jnp.take_along_axis(x, (ids[:, None] + ids[None, :9]) % SIDE, 1),
    "flat": lambda x, ids: x.ravel()[ids * 251],
    "lookup": lambda x, ids: x[0][x.astype("int32") & 63],
    "histogram": lambda x, ids: jnp.zeros(16).at[x.astype("int32") & 15].add(x),
    "segments": lambda x, ids: jax.ops.segment_sum(x, ids // 30, 7),
    "window of each row": lambda x, ids: windows(x, ids, (32,)),
    "window of each lane": lambda x, ids: windows(lanes(x), ids[:4] // 4, (16, 32)),
    "patches": lambda x, ids: windows(x, ids[:9], (8, 8), None),
    "write each lane": lambda x, ids: jax.vmap(
        lambda x, at: lax.dynamic_update_slice(x, -x[:9, :40], (at // 4, at))
    )(lanes(x), ids[:4]),
    "long window": lambda x, ids: lax.dynamic_slice(x.ravel(), [ids[0] * 99], [40000]),
    "long flip": lambda x, ids: x.ravel()[::-1],
    "long cumsum": lambda x, ids: x.cumsum(),
    "interleave": lambda x, ids: x.reshape(2, -1).T.ravel(),
    "stack": lambda x, ids: jnp.stack([lanes(x), -lanes(x)], 1),
    "broadcast": lambda x, ids: heads(x) * heads(x)[:1, :, :1],
    "attention": lambda x, ids: jnp.einsum("bqhd,bkhd->bhqk", heads(x), heads(x[::-1])),
    "few long rows": lambda x, ids: x[:3, :3] @ x[:240].reshape(3, -1),
    "one long row": lambda x, ids: x.reshape(2, -1)[ids[0] & 1],
    "many points": lambda x, ids: x.ravel()[ids[:, None] * 251 + ids[None, :20]],
}


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize("is_gradient", [False, True], ids=["value", "gradient"])
def test_hbm_bytes_do_not_depend_on_trips(name, is_gradient):
    rng = np.random.default_rng(0)
    x, ids = whole_numbers(rng, (SIDE, SIDE), size=2), rng.integers(-9, SIDE + 9, SIDE, np.int32)
    y = whole_numbers(rng, jax.eval_shape(BODIES[name], x, ids).shape, size=2)

    def run(control, x, y, ids, trips):
        def step(i, state):
            x, y = state
            result, pull_back = jax.vjp(lambda x: BODIES[name](x, ids + i), x)
            return (pull_back(y)[0] - x, -y) if is_gradient else (-x, result - y)

        return control.fori_loop(0, trips, step, (x, y))

    on_chip = jax.jit(functools.partial(run, jax_nki))
    short, long = (jax_nki.profile(on_chip, x, y, ids, trips) for trips in (1, 2))
    expected = jax.jit(functools.partial(run, lax))(x, y, ids, 2)
    jax.tree.map(np.testing.assert_array_equal, long.result, expected)
    assert short.hbm_bytes == long.hbm_bytes
    assert long.instructions < 1500


@pytest.mark.parametrize(
    "update",
    [rope, lambda x: x.at[::2, ::2].set(x[1::2, 1::2]), lambda x: x.at[1::3, ::-2].add(1.0)],
)
def test_strides_in_a_large_array_take_few_instructions(update):
    x = whole_numbers(np.random.default_rng(0), (1104, 1000))
    report = jax_nki.profile(
        jax.jit(lambda x: jax_nki.fori_loop(0, 1, lambda i, c: update(c), x)), x
    )
    np.testing.assert_array_equal(report.result, update(jnp.asarray(x)))
    assert report.instructions < 300


@pytest.mark.parametrize("step", [1, 3])
def test_a_backward_stride_costs_a_forward_one_and_a_reversal(step):
    x = whole_numbers(np.random.default_rng(0), 70000)

    def instructions(update):
        run = jax.jit(lambda x: jax_nki.fori_loop(0, 1, lambda i, c: update(c), x))
        report = jax_nki.profile(run, x)
        np.testing.assert_array_equal(report.result, update(jnp.asarray(x)))
        return report.instructions

    backward = instructions(lambda c: c.at[::-step].set(2 * c[::step]))
    assert backward < 1.5 * instructions(lambda c: c.at[::step].set(2 * c[::step][::-1]))


@pytest.mark.parametrize("shape", [(40,), (40, 300), (5000,)], ids=str)
def test_a_scatter_keeps_the_sign_of_zero(shape):
    x, ids = np.full(shape, -0.0, "float32"), np.arange(200, dtype=np.int32) % 30

    def step(_, x):
        return x.at[ids].add(x[:1])

    with jax_nki.simulate():
        assert np.signbit(jax_nki.fori_loop(0, 1, step, x)).all()


def test_a_large_invariant_that_vectors_give_is_made_again_on_each_trip():
    rng = np.random.default_rng(0)
    x, places = whole_numbers(rng, 2048), whole_numbers(rng, 2048, size=99)

    def run(control, x, places, trips):
        def step(_, x):
            return (abs(places[:, None] - places[None]) + x[None]).min(1)

        return control.fori_loop(0, trips, step, x)

    on_chip = jax.jit(functools.partial(run, jax_nki))
    short, long = (jax_nki.profile(on_chip, x, places, trips) for trips in (1, 2))
    np.testing.assert_array_equal(long.result, run(lax, x, places, 2))
    assert short.hbm_bytes == long.hbm_bytes
