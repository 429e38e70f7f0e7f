"""Grids of tiles and blocks pick the elements that NumPy's slices do."""

import itertools

import numpy as np
import pytest
from instruction_support import recorded, run
from numpy.testing import assert_array_equal
from support import returned

import nki.isa as nisa
import nki.language as nl

X = np.arange(2 * 10 * 14, dtype=np.float32).reshape(2, 10, 14)
TILE = (4, 3)


def rows_of_tiles(x):
    """A tile's rows first, and then the rows of tiles."""
    return x.reshape(-1, 4, *x.shape[1:]).swapaxes(0, 1)


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        (lambda x: nl.tiles(x, TILE)[1, 1, 2], X[1, 4:8, 6:9]),
        (lambda x: nl.tiles(x, TILE)[0][-1][-1], X[0, 8:, 12:]),
        (lambda x: nl.tiles(x, TILE)[0, 1], X[0, 4:8]),
        (lambda x: nl.tiles(x, TILE)[..., 0, 0], X[:, :4, :3].swapaxes(0, 1)),
        (lambda x: nl.tiles(x[1], TILE)[:2, 1:3], rows_of_tiles(X[1, :8, 3:9])),
        (lambda x: nl.tiles(x[1], TILE)[0, :4:2], X[1, :4, :12].reshape(4, 4, 3)[:, ::2]),
        (lambda x: nl.blocks(x[1], TILE, (2, 2))[0, 1], rows_of_tiles(X[1, :8, 6:12])),
        (lambda x: nl.tiles(nl.blocks(x, TILE, (2, 2))[1, 0, 1])[1, 1], X[1, 4:8, 9:12]),
        (lambda x: nl.tiles(nl.tiles(x, TILE)[1, 1:, 1:], (5, 2))[1, 1], X[1, 9:, 5:7]),
    ],
)
def test_selections(select, expected):
    assert_array_equal(run(lambda x: returned(select(x).data), X), expected, strict=True)


def test_what_a_grid_says_about_itself():
    def kernel(x):
        grid = nl.blocks(x, tile_shape=TILE, block_shape=(2, 3))
        assert (grid.shape, grid.tile_shape, grid.block_shape) == ((2, 2, 2), TILE, (2, 3))
        assert (grid.element_shape, grid.index_step_elements) == (X.shape, (1, 8, 9))
        assert (grid.dtype, grid.buffer) == (nl.float32, nl.shared_hbm)
        assert (grid[0, 1, 1].element_shape, nl.tiles(grid[0, 1, 1]).shape) == ((2, 5), (1, 2))
        assert [grid[0, i, 0].is_remainder for i in range(2)] == [False, True]
        assert [grid[0].is_data_representable, grid[0, 0].is_data_representable] == [False, True]
        like = nl.empty_like(grid[0, :, 1], nl.int8, nl.sbuf)
        assert (type(like), like.shape, like.element_shape) == (nl.NkiBlockGrid, (2,), (10, 5))
        with pytest.raises(ValueError, match="no access pattern covers"):
            _ = grid.data
        with pytest.raises(TypeError, match="tile_shape is None"):
            nl.tiles(x)
        with pytest.raises(IndexError, match="picks nothing"):
            grid[2]

    recorded(kernel, [X])


def test_on_chip_grids_fold_rows_into_the_partitions():
    def kernel(x):
        out = nl.empty_like(x)
        sources, results = nl.tiles(x, TILE), nl.tiles(out, TILE)
        staged = nl.alloc_tiles(TILE, x.shape, nl.sbuf, x.dtype)
        nisa.dma_copy(staged[:, :2].data, sources[:, :2].data)
        nisa.dma_copy(staged[:, 2].data, sources[:, 2].data)
        for at in itertools.product(*map(range, staged.shape)):
            nl.store(results[at].data, nl.multiply(staged[at].data, 2.0))
        return out

    assert_array_equal(run(kernel, X), 2 * X)


def test_allocated_blocks_and_transposed_destinations():
    def kernel(x):
        block = nl.alloc_blocks(TILE, (2, 2), (8, 6), nl.sbuf, x.dtype)
        nisa.dma_copy(block.data, nl.blocks(x, TILE, (2, 2))[0, 0, 1].data)
        corner = nl.tiles(block[0, 0])[1, 1]
        turned = nl.empty_like(corner, transpose_axes=(1, 0))
        nisa.dma_transpose(turned.data, corner.data)
        whole = nl.empty_like(x[1], buffer=nl.sbuf, transpose_axes=(1, 0))
        nisa.dma_transpose(whole.data, x[1])
        return returned(turned.data), returned(whole)

    corner, whole = run(kernel, X)
    assert_array_equal(corner, X[0, 4:8, 9:12].T)
    assert_array_equal(whole, X[1].T)
