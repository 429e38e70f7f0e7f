"""Instructions and views that move elements about, against NumPy."""

import numpy as np
import pytest
from instruction_support import on_tiles, run, tile
from numpy.testing import assert_array_equal
from on_chip import EDGES, assert_same, bits, integers, rounded
from support import returned

import jax_nki
import nki.isa as nisa
import nki.language as nl

RNG = np.random.default_rng(0)
# Random bits, so with NaNs of every payload, which a move must keep.
DATA = RNG.integers(2**32, size=(64, 300), dtype=np.uint32).view(np.float32)


def snaked(offsets, group):
    """The index tile that gives each group of partitions its row of `offsets`."""
    by_group = offsets.reshape(len(offsets), -1, group).transpose(0, 2, 1)
    return by_group.reshape(len(offsets) * group, -1).astype(np.uint16)


def test_nc_n_gather():
    indices = RNG.integers(300, size=(64, 2, 9), dtype=np.uint32)

    def body(data, indices):
        nisa.nc_n_gather(dst := tile(64, 18), data.reshape((64, 3, 100)), indices)
        return dst

    expected = np.take_along_axis(DATA, indices.reshape(64, 18), 1)
    assert_array_equal(bits(on_tiles(body, DATA, indices)), bits(expected))
    indices[5, 1, 2] = 300
    with pytest.raises(RuntimeError, match=r"partition 5 of data .* index 300 of 300"):
        on_tiles(body, DATA, indices)


@pytest.mark.parametrize(("length", "count"), [(1, None), (4, 21)])
def test_local_gather(length, count):
    offsets, n = RNG.integers(296, size=(4, 32)), count or 32

    def body(data, index):
        nisa.local_gather(dst := tile(64, n, length), data, index, length, count)
        return dst

    positions = np.repeat(offsets[:, :n], 16, 0)[..., None] + np.arange(length)
    expected = DATA[np.arange(64)[:, None, None], positions]
    assert_array_equal(bits(on_tiles(body, DATA, snaked(offsets, 16))), bits(expected))


def test_nc_stream_shuffle_in_place_and_from_one_partition():
    mask = [255, *RNG.integers(32, size=31).tolist()]

    def body(data):
        nisa.nc_stream_shuffle(spread := tile(20, 300), data[32:33], [0] * 32)
        nisa.nc_stream_shuffle(data, data, mask)
        return data, spread

    shuffled, spread = on_tiles(body, DATA)
    expected = DATA.reshape(2, 32, 300)[:, [0, *mask[1:]]].reshape(64, 300)
    assert_array_equal(bits(shuffled), bits(expected))
    assert_array_equal(bits(spread), bits(np.tile(DATA[32], (20, 1))))


def test_indirect_views_gather_and_scatter():
    offsets = np.stack([RNG.permutation(100)[:32] for _ in range(4)])
    x = integers(64, 300)

    def body(x, index):
        gathered, scattered = tile(64, 30), nl.zeros((64, 100), nl.bfloat16)
        nisa.tensor_copy(gathered, x[:, 50:250:2].indirect(index, 30))
        nisa.tensor_scalar(scattered.indirect(index, num_elem=30), gathered, nl.add, 1.0)
        return gathered, scattered

    gathered, scattered = on_tiles(body, x, snaked(offsets, 16))
    positions = np.repeat(offsets[:, :30], 16, 0)
    assert_same(gathered, np.take_along_axis(x[:, 50:250:2], positions, 1))
    expected = np.zeros((64, 100), np.float32)
    np.put_along_axis(expected, positions, gathered + 1, 1)
    assert_same(scattered, rounded(expected, "bfloat16"))
    offsets[2, 17] = 100
    with pytest.raises(RuntimeError, match=r"src is out of bounds: index 100, .* of size 100"):
        on_tiles(body, x, snaked(offsets, 16))


def test_the_tensor_engine_shares_offsets_among_32_partitions():
    offsets = np.tile(RNG.permutation(90)[:64], (2, 1))
    x = integers(64, 90, dtype=np.float16)

    def body(x, index):
        product, turned = tile(64, 90, buffer=nl.psum), tile(40, 64, dtype=x.dtype, buffer=nl.psum)
        for _ in range(2):
            nisa.nc_matmul(product.indirect(index, 40), x[:, :64], x.indirect(index, 40))
        nisa.nc_matmul(turned, x.indirect(index, 40), x[:, :64], is_transpose=True)
        return product, turned

    product, turned = on_tiles(body, x, snaked(offsets, 32))
    picked, x = offsets[0, :40], x.astype(np.float32)
    expected = np.full((64, 90), np.nan, np.float32)
    expected[:, picked] = 2 * x[:, :64].T @ x[:, picked]
    assert_array_equal(product, expected)
    assert_array_equal(turned, x[:, picked].T)


def test_a_wide_index_tile_is_read_down_its_columns():
    table = integers(50, 8, dtype=np.float16)
    indices = RNG.integers(50, size=(128, 2), dtype=np.uint32)

    def kernel(table, indices):
        turned, batched, first = (
            tile(*s, dtype=nl.float16) for s in [(8, 144), (128, 16), (128, 8)]
        )
        index = nl.load(indices)
        nisa.dma_transpose(turned, table.ap([[8, 144], [1, 8]], vector_offset=index))
        nisa.dma_copy(batched, table.ap([[8, 256], [1, 8]], vector_offset=index))
        nisa.dma_copy(first, table.ap([[8, 128], [1, 8]], vector_offset=index))
        return returned(turned), returned(batched), returned(first)

    turned, batched, first = run(kernel, table, indices)
    assert_same(turned, table[indices.T.ravel()[:144]].T)
    assert_same(batched, table[indices.T.ravel()].reshape(128, 16))
    assert_same(first, table[indices[:, 0]])


@pytest.mark.parametrize(
    ("partitions", "step", "dtype", "scatters", "message"),
    [
        (128, 1, nl.float32, True, "can only gather"),
        (64, 1, nl.float32, False, "needs all 128 partitions"),
        (128, 2, nl.float32, False, "needs contiguous rows, but src"),
        (128, 1, nl.bfloat16, False, "cannot cast float32 to bfloat16"),
    ],
)
def test_the_limits_of_a_wide_index_tile(partitions, step, dtype, scatters, message):
    def kernel(table, indices):
        rows = table.ap([[8, 2 * partitions], [step, 4]], vector_offset=nl.load(indices))
        held = nl.zeros((partitions, 8), dtype)
        nisa.dma_copy(*((rows, held) if scatters else (held, rows)))
        return table

    with pytest.raises(jax_nki.KernelError, match=message):
        run(kernel, np.zeros((50, 8), np.float32), np.zeros((partitions, 2), np.uint32))


def test_dma_compute_adds_in_float32_and_rounds_once():
    a, b = np.meshgrid(EDGES, EDGES)
    c = rounded(integers(13, 13) / 256, "bfloat16")

    def kernel(a, b, c):
        outs = [tile(13, 13, dtype=dtype, buffer=nl.shared_hbm) for dtype in (nl.bfloat16, nl.int8)]
        for out in outs:
            nisa.dma_compute(out, [a, nl.load(b), c], nl.add, scales=[1.0] * 3)
        return outs

    for found in run(kernel, a, b, c):
        assert_same(found, rounded(a + b + c.astype(np.float32), found.dtype))


def test_dma_compute_adds_into_and_out_of_chosen_rows():
    table, update = integers(6, 5), integers(3, 5, seed=1)

    def kernel(table, update, rows):
        chosen = table.ap([[5, 3], [1, 5]], vector_offset=nl.load(rows))
        total, skip = nl.load(update), nisa.oob_mode.skip
        nisa.dma_compute(total, [total, chosen], nl.add, oob_mode=skip)
        nisa.dma_compute(chosen, [chosen, nl.load(update)], nl.add, oob_mode=skip)
        return table, returned(total)

    scattered, gathered = run(kernel, table, update, np.array([[4], [6], [0]], np.int32))
    assert_array_equal(gathered, update + np.stack([table[4], np.zeros(5), table[0]]))
    table[[4, 0]] += update[[0, 2]]
    assert_array_equal(scattered, table)


def test_an_indirect_view_is_only_an_operand():
    def body(x, index):
        return x.indirect(index, 4)[:, :2]

    with pytest.raises(jax_nki.KernelError, match="cannot be viewed again"):
        on_tiles(body, DATA, np.zeros((64, 1), np.uint16))
