"""`load_clamped` and `store_clamped`, in kernels such as their users would write."""

import jax
import numpy as np
import pytest
from neuron_double import assert_neuron_accepts, installed, lower_for_neuron
from support import returned
from tiles import oracle
from tiles.oracle import INT32_MAX, assert_same, numbered

import jax_nki
import nki.isa as nisa
import nki.language as nl
from jax_nki.kernels.tiles import load_clamped, store_clamped


def entries(row, kind):
    """A `[1, n]` tensor's elements, as one of the kinds of run-time index."""
    row = row if kind == "hbm" else nl.load(row)
    cells = [row[:, i : i + 1] for i in range(row.shape[1])]
    return [nisa.scalar_load(cell) for cell in cells] if kind == "scalar" else cells


@jax_nki.kernel
def exchange(x, tile, start, bounds, shape, kind):
    """Loads a tile, and then stores another in its place."""
    if kind != "int":
        start, bounds = entries(start, kind), entries(bounds, kind)
    loaded = returned(load_clamped(x, start, shape, bounds, fill=INT32_MAX))
    store_clamped(x, nl.load(tile), start, bounds)
    return loaded, x


def check(run, extents, shape, trials):
    rng, full = np.random.default_rng(0), (1,) * (len(extents) - len(shape)) + shape
    x, tile = numbered(extents, np.int32), -numbered(shape + (1,) * (len(shape) == 1), np.int32)
    for _ in range(trials):
        start, bounds = oracle.draw_indices(rng, extents, full)
        loaded, stored = run(x, tile, start, bounds)
        assert_same(loaded, oracle.load(x, start, full, bounds, INT32_MAX).reshape(tile.shape))
        assert_same(stored, oracle.store(x, tile.reshape(full), start, bounds))


@pytest.mark.parametrize(
    ("extents", "shape", "kind"),
    [
        ((300, 9), (128, 4), "sbuf"),
        ((3, 2), (5, 7), "scalar"),
        ((10,), (4,), "hbm"),
        ((2, 3, 9, 5), (4, 6), "sbuf"),
        ((5, 6, 7), (2, 8, 3), "hbm"),
        ((4, 5), (1, 3), "sbuf"),
    ],
)
def test_run_time_indices(extents, shape, kind):
    run = jax.jit(lambda x, tile, at, end: exchange(x, tile, at[None], end[None], shape, kind))
    check(run, extents, shape, trials=80)


def test_constant_indices():
    def run(x, tile, start, bounds):
        return exchange(x, tile, start.tolist(), bounds.tolist(), tile.shape, "int")

    check(run, (6, 5), (4, 3), trials=20)


@jax_nki.kernel
def double_first_rows(x, count):
    rows = nl.load(count)

    def one_tile(row):
        tile = load_clamped(x, (row, 0), (128, x.shape[1]), bounds=(rows, None))
        store_clamped(x, nl.add(tile, tile), (row, 0), bounds=(rows, None))

    nl.fori_loop(0, nisa.scalar_load(rows), one_tile, step=128)
    return x


def test_inside_a_dynamic_loop():
    x = numbered((310, 3))
    for count in 0, 1, 127, 128, 129, 300, 400:
        expected = np.concatenate([2 * x[:count], x[count:]])
        assert_same(double_first_rows(x, np.array([[count]], np.int32)), expected)
    with installed("0.7.0"):
        assert_neuron_accepts(lower_for_neuron(double_first_rows, x, np.ones((1, 1), np.int32)))


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda x: load_clamped(x, (0,), (2, 2)), ValueError, "start has 1 entries"),
        (lambda x: load_clamped(x, (0, 0), (2, 2, 2)), ValueError, "no more than x has"),
        (lambda x: load_clamped(x, (0, 0), (2,)), ValueError, "give the tile 2 to 3"),
        (lambda x: load_clamped(x, (0, 0.5), (2, 2)), TypeError, "an index is 0.5"),
        (lambda x: load_clamped(x, (0, x[:1, :1]), (2, 2)), ValueError, "an int32 tensor"),
        (lambda x: store_clamped(x, nl.zeros((2, 2), nl.int8), (0, 0)), ValueError, "tile is int8"),
    ],
)
def test_bad_arguments(body, error, message):
    with pytest.raises(error, match=message):
        jax_nki.kernel(body)(numbered((4, 4)))
