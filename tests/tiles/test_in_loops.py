"""Tiles in `jax_nki.fori_loop` bodies, whose last trip is a partial tile."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from neuron_double import assert_neuron_accepts, installed, kernel_calls, lower_for_neuron
from tiles.oracle import INT32_MAX, assert_same, numbered

import jax_nki
from jax_nki import TileLoader, col_major, load_tile, store_tile

LENGTHS = [0, 1, 127, 128, 129, 300]
STEPS = {"step": 128, "max_steps": 3}


def rows_at(x, row, length):
    """The start, shape and bounds of 128 whole rows."""
    others = x.ndim - 1
    return (row, *[0] * others), (128, *x.shape[1:]), (length, *[None] * others)


def tiled_sum(x, length):
    def add_tile(row, total):
        start, shape, bounds = rows_at(x, row, length)
        return total + load_tile(x, start, shape, bounds=bounds).sum()

    return jax_nki.fori_loop(0, length, add_tile, jnp.float32(0), **STEPS)


def tiled_copy(x, target, length):
    def copy_tile(row, target):
        start, shape, bounds = rows_at(x, row, length)
        return store_tile(target, load_tile(x, start, shape), start, bounds=bounds)

    return jax_nki.fori_loop(0, length, copy_tile, target, **STEPS)


def first_rows(x, others, length):
    return np.concatenate([x[:length], others[length:]])


@pytest.mark.parametrize("shape", [(300,), (310, 3)], ids=str)
def test_a_tiled_sum_and_its_gradient(form, shape):
    x, value, gradient = numbered(shape), jax.jit(tiled_sum), jax.jit(jax.grad(tiled_sum))
    for length in LENGTHS:
        padded = first_rows(x, np.nan * x, length)
        assert value(padded, length) == x[:length].sum()
        assert_same(gradient(padded, length), first_rows(np.ones_like(x), 0 * x, length))


@pytest.mark.parametrize("shape", [(300,), (310, 3)], ids=str)
def test_a_tiled_copy_and_its_gradient(form, shape):
    x, copy = numbered(shape), jax.jit(tiled_copy)

    @jax.jit
    def pullback(x, target, length, cotangent):
        return jax.vjp(lambda *arrays: tiled_copy(*arrays, length), x, target)[1](cotangent)

    for length in LENGTHS:
        assert_same(copy(x, -x, length), first_rows(x, -x, length))
        to_x, to_target = pullback(x, -x, length, 2 * x)
        assert_same(to_x, first_rows(2 * x, 0 * x, length))
        assert_same(to_target, first_rows(0 * x, 2 * x, length))


def test_a_tiled_maximum(form):
    @jax.jit
    def maximum(x, length):
        def with_tile(row, best):
            return jnp.maximum(best, load_tile(x, row, 128, bounds=length, fill=-np.inf).max())

        return jax_nki.fori_loop(0, length, with_tile, jnp.float32(-np.inf), step=128)

    x = numbered((300,)) - 1000
    for length in LENGTHS[1:]:
        assert maximum(x, length) == x[length - 1]


def test_a_batch_of_lengths(form):
    x, lengths = numbered((310, 3)), np.array(LENGTHS, np.int32)
    sums = jax.jit(jax.vmap(tiled_sum, (None, 0)))(x, lengths)
    assert sums.tolist() == [x[:length].sum() for length in LENGTHS]
    copies = jax.jit(jax.vmap(tiled_copy, (None, None, 0)))(x, -x, lengths)
    assert_same(copies, np.stack([first_rows(x, -x, length) for length in LENGTHS]))


def test_a_traced_fill_at_the_integer_extremes(form):
    @jax.jit
    def minimum(x, length, fill):
        def with_tile(row, best):
            return jnp.minimum(best, load_tile(x, row, 128, bounds=length, fill=fill))

        return jax_nki.fori_loop(0, length, with_tile, jnp.full(128, fill), step=128).min()

    x = INT32_MAX - numbered((300,), np.int32)
    for length in LENGTHS[1:]:
        assert minimum(x, length, np.int32(INT32_MAX)) == INT32_MAX - length


def test_a_loader_in_a_loop(form):
    @jax.jit
    def doubled(x, length):
        options = {"bounds": (length, None), "num_threads": 40, "vector": 2}
        source = TileLoader(x, col_major(16, 2), **options)

        def one_tile(row, out):
            fragments = 2 * source.load((row, 0), (128, 8))
            return TileLoader(out, col_major(16, 2), **options).store(fragments, (row, 0))

        return jax_nki.fori_loop(0, length, one_tile, x, step=128)

    x = numbered((310, 7))
    for length in LENGTHS:
        assert_same(doubled(x, length), first_rows(2 * x, x, length))


def test_a_trip_moves_a_tile_and_not_the_source():
    def bytes_per_trip(fun, *arrays):
        one, two = (jax_nki.profile(jax.jit(fun), *arrays, n).hbm_bytes for n in (128, 256))
        return two - one

    small, large = (np.ones((rows, 64), np.float32) for rows in (1000, 4000))
    assert bytes_per_trip(tiled_sum, small) == bytes_per_trip(tiled_sum, large) > 0
    assert bytes_per_trip(tiled_copy, small, small) == bytes_per_trip(tiled_copy, large, large) > 0


def test_on_neuron_a_loop_of_tiles_is_one_kernel_call():
    x = numbered((310, 3))
    with installed("0.7.0", lnc=2):
        for fun, args in (tiled_sum, (x, 5)), (tiled_copy, (x, x, 5)):
            text = lower_for_neuron(fun, *args)
            assert_neuron_accepts(text)
            assert len(kernel_calls(text)) == 1
        assert_neuron_accepts(lower_for_neuron(jax.grad(tiled_sum), x, 5))
