"""`TileLoader` against its definition, one element at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiles import oracle
from tiles.oracle import assert_same, numbered

from jax_nki import TileLoader, col_major, row_major

X = numbered((11, 21))


def dealt(tile, order, rows, columns, fill, num_threads=None, warp_size=None, vector=1):
    shape = (num_threads or rows * columns, tile.shape[0] // rows, tile.shape[1] // columns)
    out = np.full(shape, fill, tile.dtype)
    for thread, m, column in np.ndindex(shape):
        worker = thread % warp_size if warp_size else thread
        if worker < rows * columns:
            r, c = divmod(worker, columns) if order is row_major else divmod(worker, rows)[::-1]
            n, v = divmod(column, vector)
            out[thread, m, column] = tile[r + rows * m, (c + columns * n) * vector + v]
    return out


def test_workers_are_numbered_by_their_layout():
    x = jnp.arange(6).reshape(2, 3)
    assert TileLoader(x, row_major(2, 3)).load((0, 0), (2, 3)).ravel().tolist() == [
        0,
        1,
        2,
        3,
        4,
        5,
    ]
    assert TileLoader(x, col_major(2, 3)).load((0, 0), (2, 3)).ravel().tolist() == [
        0,
        3,
        1,
        4,
        2,
        5,
    ]


@pytest.mark.parametrize(
    ("order", "rows", "columns", "shape", "options"),
    [
        (row_major, 2, 3, (4, 12), {"vector": 2, "num_threads": 9}),
        (col_major, 3, 2, (9, 12), {"vector": 3, "num_threads": 20, "warp_size": 8}),
        (row_major, 8, 8, (16, 8), {"num_threads": 128, "warp_size": 64}),
        (col_major, 16, 8, (16, 32), {"vector": 2}),
    ],
)
def test_fragments_round_trip(form, order, rows, columns, shape, options):
    @jax.jit
    def run(start, bounds, fragments):
        scope = {"warp_scope": "warp_size" in options}
        loader = TileLoader(X, order(rows, columns), bounds=bounds, fill=-1, **options, **scope)
        loaded = loader.load(start, shape)
        return loaded, loader.store(loaded, start), loader.store(fragments, start)

    rng, tile = np.random.default_rng(0), -numbered(shape)
    fragments = dealt(tile, order, rows, columns, np.nan, **options)
    fragments[rows * columns :] = np.nan  # Only the first warp's workers are stored.
    for _ in range(10):
        start, bounds = oracle.draw_indices(rng, X.shape, shape)
        loaded, unchanged, stored = run(start, bounds, fragments)
        expected = oracle.load(X, start, shape, bounds, -1)
        assert_same(loaded, dealt(expected, order, rows, columns, -1, **options))
        assert_same(unchanged, X)
        assert_same(stored, oracle.store(X, tile, start, bounds))


def test_a_loader_is_a_pytree_whose_bounds_are_data():
    traces = []

    @jax.jit
    def total(loader):
        traces.append(loader)
        return jnp.nansum(loader.load((1, 0), (4, 2)))

    for rows in 2, 4:
        loader = TileLoader(X, row_major(2, 2), bounds=(rows, None), fill=float("nan"))
        assert total(loader) == X[1:rows, :2].sum()
    assert len(traces) == 1
    assert repr(loader) == "<TileLoader of (11, 21): row_major(2, 2) on 4 threads, vector=1>"


def test_loaders_batch_and_differentiate(form):
    def make(rows, fill):
        return TileLoader(X, col_major(2, 1), bounds=(rows, 9), fill=fill, num_threads=3)

    loaders = jax.vmap(make)(jnp.array([1, 2]), jnp.array([-1.0, -2.0]))
    loaded = jax.vmap(lambda loader: loader.load((0, 1), (2, 1)))(loaders)
    assert loaded.reshape(2, 3).tolist() == [[2, -1, -1], [2, 23, -2]]

    weights = numbered((4, 2))
    loader = TileLoader(X, col_major(2, 2), num_threads=8, warp_scope=True, warp_size=4)
    scale = dealt(weights, col_major, 2, 2, 0, num_threads=8, warp_size=4)
    gradient = jax.grad(lambda loader: (loader.load((9, 3), (4, 2)) * scale).sum())(loader)
    assert_same(*jax.tree.leaves(gradient), oracle.store(0 * X, 2 * weights, (9, 3)))


def test_an_empty_tile():
    loader = TileLoader(X, row_major(2, 2), num_threads=5)
    fragments = loader.load((1, 1), (0, 4))
    assert fragments.shape == (5, 0, 2)
    assert_same(loader.store(fragments, (1, 1)), X)


def loader(**options):
    return TileLoader(X, row_major(4, 2), **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: loader().load((0, 0), (6, 2)), ValueError, r"\(6, 2\), which row_major\(4, 2\)"),
        (lambda: loader(vector=2).load((0, 0), (4, 6)), ValueError, r"multiples of \(4, 4\)"),
        (lambda: loader(num_threads=129), ValueError, "num_threads is 129 .* at most 128"),
        (lambda: TileLoader(X, col_major(16, 16)), ValueError, "256 .* at most 128"),
        (lambda: loader(num_threads=7), ValueError, "num_threads is 7, but .* has 8 workers"),
        (lambda: loader(warp_scope=True, warp_size=4), ValueError, "warp_size is 4, but .* 8"),
        (lambda: loader(vector=0), ValueError, "vector is 0"),
        (lambda: loader(bounds=3), ValueError, "TileLoader: bounds is 3"),
        (lambda: loader().load(0, (4, 2)), ValueError, "TileLoader.load: start is 0"),
        (lambda: loader().store(X[:4, None], (0, 0)), ValueError, r"pass \(8, rows, columns\)"),
        (lambda: loader(vector=2).store(X[:8, None], (0, 0)), ValueError, "multiple of vector=2"),
        (lambda: TileLoader(X[0], row_major(1, 1)), ValueError, "pass a matrix"),
        (lambda: TileLoader(X, (2, 2)), TypeError, r"layout is \(2, 2\)"),
        (lambda: row_major(0, 2), ValueError, "row_major: rows is 0"),
        (lambda: col_major(2, 1.5), TypeError, "col_major: columns is 1.5"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
