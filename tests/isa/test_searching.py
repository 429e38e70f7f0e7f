"""Searches, statistics and reductions across partitions, against NumPy."""

import numpy as np
import pytest
from instruction_support import on_tiles, tile
from numpy.testing import assert_allclose, assert_array_equal
from on_chip import EDGES, assert_same, integers, normal, rounded

import nki.isa as nisa
import nki.language as nl

TIED = np.array([[1, 2, 3, 4, 8, 8, 8, 8, 8, 8, 8]], np.float32)
WANTED = np.array([[3, 8, 8, 8, 8, 8, 8, 8]], np.float32)


def test_max8_keeps_ties_and_puts_nan_first():
    x = np.stack([EDGES, np.resize(np.float32([5, -np.inf, 5]), 13), *normal(3, 13)])

    def body(x):
        nisa.max8(dst := tile(5, 8, dtype=nl.float16), x)
        return dst

    assert_array_equal(on_tiles(body, x), rounded(np.sort(x)[:, :-9:-1], np.float16))


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32])
def test_nc_find_index8(dtype):
    data = np.vstack([TIED, EDGES[2:]])
    wanted = np.vstack([WANTED, np.float32([np.inf, -np.inf, np.nan, 7, 3, 3, -1, 1])])

    def body(data, wanted):
        nisa.nc_find_index8(dst := tile(2, 8, dtype=dtype), data, wanted)
        return dst

    expected = [[2, 4, 5, 6, 7, 8, 9, 10], [8, 9, -1, -1, 4, -1, 1, 0]]
    assert_same(on_tiles(body, data, wanted), np.array(expected).astype(dtype))


def test_nc_match_replace8_pairs_repeats_in_descending_order():
    data = np.vstack([TIED, EDGES[2:]])
    wanted = np.vstack([WANTED, np.float32([np.inf, 9, np.nan, 7, 3, 3, 9, 9])])

    def body(data, wanted):
        positions = tile(2, 8, dtype=nl.uint32)
        nisa.nc_match_replace8(data, data, wanted, -np.inf, positions)
        return data, positions

    replaced, positions = on_tiles(body, data, wanted)
    assert positions.view(np.int32).tolist() == [
        [2, 10, 9, 8, 7, 6, 5, 4],
        [8, -1, -1, -1, -1, 4, -1, -1],
    ]
    data[0, [2, *range(4, 11)]] = data[1, [4, 8]] = -np.inf
    assert_same(replaced, data)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_topk_reads_and_writes_snakes(is_sorted):
    n, k = 42, 20
    snakes = rounded(integers(2, 48) / 2, "bfloat16")
    snakes[:, [3, 9, n]] = np.inf, -np.inf, np.inf

    def body(src):
        values, indices = nl.zeros((32, k), nl.bfloat16), nl.zeros((32, k), nl.uint32)
        nisa.topk(values, indices, src, n, is_sorted)
        return values, indices

    tiles = on_tiles(body, snakes.reshape(2, 3, 16).transpose(0, 2, 1).reshape(32, 3))
    values, indices = (x.reshape(2, 16, k).transpose(0, 2, 1).reshape(2, -1) for x in tiles)
    order = np.argsort(-snakes[:, :n].astype(np.float32), kind="stable")[:, :k]
    order = order if is_sorted else order[:, ::-1]
    assert_array_equal(indices[:, :k], order)
    assert_same(values[:, :k], np.take_along_axis(snakes, order, 1))
    assert np.isnan(values[:, k:32]).all()
    assert not values[:, 32:].any()


def test_nonzero_with_count_touches_every_16th_partition():
    x = np.tile(EDGES, (33, 1))
    x[16], x[32] = 0, 1

    def body(x):
        nisa.nonzero_with_count(dst := nl.full((33, 14), 77, nl.int32), x, 100, -5)
        return dst

    expected = np.full((33, 14), 77, np.int32)
    for row in (0, 16, 32):
        (found,) = np.nonzero(x[row])
        expected[row] = [*(found + 100), *[-5] * (13 - len(found)), len(found)]
    assert_same(on_tiles(body, x), expected)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_sequence_bounds(dtype):
    def body(ids):
        nisa.sequence_bounds(dst := tile(1, 2, 10, dtype=dtype), ids)
        return dst

    found = on_tiles(body, np.array([[0, 1, 1, 2, 2, 2, 0, 3, 3, 1]], dtype))
    starts, ends = [10, 1, 1, 3, 3, 3, 10, 7, 7, 9], [-1, 3, 3, 6, 6, 6, -1, 9, 9, 10]
    assert_same(found, np.array([[starts, ends]], dtype))


def test_bn_stats_and_bn_aggr():
    x = normal(5, 814) + np.float32(1000)
    x[1, 3], x[2, 600] = np.nan, np.inf
    parts = [(0, 512), (512, 813), (813, 814)]

    def body(x):
        stats, moments = tile(5, 3, 6), tile(5, 2)
        for i, (start, stop) in enumerate(parts):
            nisa.bn_stats(stats[:, i], x[:, start:stop])
        nisa.bn_aggr(moments, stats)
        return stats, moments

    stats, moments = on_tiles(body, x)
    x = x.astype(np.float64)
    for first, triples in enumerate([stats[:, 1, :3], stats[:, 1, 3:]]):
        half = x[:, 512 + first : 813 : 2]
        expected = [np.full(5, half.shape[1]), half.mean(1), half.var(1) * half.shape[1]]
        assert_allclose(triples.T, expected, rtol=1e-6)
    assert not stats[:, 2, 3:].any()
    assert_allclose(moments.T, [x.mean(1), x.var(1)], rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "reduce"),
    [("add", np.sum), ("average", np.mean), ("maximum", np.max)]
    + [(name, getattr(np, name).reduce) for name in ("bitwise_or", "bitwise_and", "bitwise_xor")],
)
def test_tensor_partition_reduce(name, reduce):
    x = np.vstack([EDGES, integers(7, 13)])
    x = x.view(np.int32) if name.startswith("bitwise") else x

    def body(x):
        nisa.tensor_partition_reduce(dst := tile(1, 13, dtype=x.dtype), getattr(nl, name), x)
        return dst

    assert_array_equal(on_tiles(body, x)[0], reduce(x, 0))
