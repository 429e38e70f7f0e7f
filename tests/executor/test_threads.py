"""Sharing a kernel's tasks, or a vmap's lanes, among threads changes no result and no fault."""

import itertools

import jax
import numpy as np
import pytest
from on_chip import integers
from recording import recorded
from support import returned

import jax_nki
import nki.isa as nisa
import nki.language as nl
from jax_nki.backends.cpu import footprints, tasks
from jax_nki.backends.cpu.memory_plan import auto_accumulate_tiles
from jax_nki.ir.enums import SHARED_HBM
from jax_nki.ir.values import Tensor, View


def tasks_in_each_region(kernel, *shapes):
    program = recorded(kernel, *shapes)
    return [
        len(f.starts) for f in tasks.find(program.cores[0], auto_accumulate_tiles(program)).regions
    ]


def bands(x):
    return [slice(top, top + 128) for top in range(0, x.shape[0], 128)]


def scaled_by_first_band(x):
    out, first = nl.ndarray(x.shape, x.dtype, nl.shared_hbm), nl.load(x[:128])
    tile = nl.ndarray(first.shape, x.dtype)
    for band in bands(x):
        nisa.dma_copy(tile, x[band])
        nl.store(out[band], nl.multiply(tile, first))
    return out


def running_sums_in_sbuf(x):
    out, total = nl.ndarray(x.shape, x.dtype, nl.shared_hbm), nl.zeros((128, 512), x.dtype)
    for band in bands(x):
        nisa.tensor_tensor(total, total, nl.load(x[band]), nl.add)
        nl.store(out[band], total)
    return out


def running_sums_in_hbm(x):
    for earlier, band in itertools.pairwise(bands(x)):
        nl.store(x[band], nl.add(nl.load(x[earlier]), nl.load(x[band])))
    return x


def running_sums_in_accumulators(x):
    out = nl.ndarray((x.shape[0], 1), x.dtype, nl.shared_hbm)
    for band in bands(x):
        tile, sums = nl.load(x[band]), nl.ndarray((128, 1), x.dtype)
        command = nisa.reduce_cmd.reduce if band.start else nisa.reduce_cmd.reset_reduce
        nisa.activation(tile, nl.copy, tile, reduce_op=nl.add, reduce_res=sums, reduce_cmd=command)
        nl.store(out[band], sums)
    return out


@pytest.mark.parametrize(
    "kernel, expected, regions",
    [
        (scaled_by_first_band, lambda x: x * x[0], [31]),
        (running_sums_in_sbuf, lambda x: x.cumsum(0), []),
        (running_sums_in_hbm, lambda x: x.cumsum(0), []),
        (running_sums_in_accumulators, lambda x: x.cumsum(0).sum(2), []),
    ],
)
def test_only_independent_tasks_run_in_parallel(kernel, expected, regions):
    x = integers(32 * 128, 512)
    assert tasks_in_each_region(kernel, x.shape) == regions
    found = jax_nki.kernel(kernel)(x)
    np.testing.assert_array_equal(found.ravel(), expected(x.reshape(32, 128, 512)).ravel())


@pytest.mark.parametrize("seed", range(8))
def test_random_windows_that_may_overlap(seed):
    random = np.random.default_rng(seed)
    x = integers(2048, 4096, seed=seed)
    grain = 64 if seed % 2 else 128
    corners = grain * random.integers(0, (1920 // grain, 3584 // grain), (96, 3, 2))
    steps = [[np.s_[i : i + 128, j : j + 512] for i, j in step] for step in corners.tolist()]

    def kernel(x):
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        for source, changed, copied in steps:
            tile = nl.add(nl.load(x[source]), 1.0)
            nl.store(x[changed], tile)
            nl.store(out[copied], tile)
        return x, out

    expected = x.copy(), np.full_like(x, np.nan)
    for source, changed, copied in steps:
        expected[0][changed] = expected[1][copied] = expected[0][source] + 1
    assert tasks_in_each_region(lambda x: kernel(x)[1], x.shape)
    np.testing.assert_array_equal(jax_nki.kernel(kernel)(x), expected)


def random_view(random, tensor):
    """A view, and the elements that it reaches."""
    while True:
        shape = tuple(random.integers(1, 5, random.integers(1, 4)).tolist())
        strides = tuple(random.choice([0, 1, 1, -1, 2, 6, -6, 7, 24], len(shape)).tolist())
        offset = int(random.integers(72))
        elements = {offset + int(np.dot(at, strides)) for at in np.ndindex(*shape)}
        if min(elements) >= 0 and max(elements) < 72:
            return View(tensor, tensor.dtype, offset, shape, strides), elements


def test_footprints_conflict_whenever_views_share_an_element():
    random, tensor = np.random.default_rng(0), Tensor(0, (3, 4, 6), nl.float32, SHARED_HBM)
    apart = 0
    for _ in range(2000):
        (a, in_a), (b, in_b) = random_view(random, tensor), random_view(random, tensor)
        writer, reader = footprints.Footprint(), footprints.Footprint()
        writer.add(a, is_write=True)
        reader.add(b, is_write=False)
        assert reader.conflicts(writer) or not in_a & in_b
        apart += not reader.conflicts(writer)
    assert apart > 1000


@pytest.mark.parametrize("last", [0, 1, 2, 3])
def test_an_output_is_nan_wherever_it_is_not_written(last):
    columns = [slice(start, None, 4) for start in (0, 1, 2, last)]

    def kernel(x):
        out = nl.ndarray((8, 16), x.dtype, nl.shared_hbm)
        for each in columns:
            nl.store(out[:, each], nl.load(x))
        return out

    expected = np.full((8, 16), np.nan, np.float32)
    for each in columns:
        expected[:, each] = 1
    assert bool(footprints.fully_overwritten(recorded(kernel, (8, 4)))) == (last == 3)
    np.testing.assert_array_equal(jax_nki.kernel(kernel)(np.ones((8, 4), np.float32)), expected)


def test_memory_that_is_read_before_it_is_all_written_is_nan():
    def kernel(x):
        halves = nl.ndarray((2, 4), x.dtype, nl.private_hbm)
        nl.store(halves[:1], nl.load(x))
        early = nl.load(halves)
        nl.store(halves[1:], nl.load(x))
        return returned(early)

    found = jax_nki.kernel(kernel)(np.ones((1, 4), np.float32))
    np.testing.assert_array_equal(found, [[1] * 4, [np.nan] * 4])


def picked(x, indices):
    out = nl.ndarray((indices.shape[1], *x.shape[1:]), x.dtype, nl.shared_hbm)
    for i in range(indices.shape[1]):
        index = nl.load(indices[:, i : i + 1])
        nl.store(out[i], nl.load(x.ap([[512, 128], [1, 512]], scalar_offset=index)))
    return out


@pytest.mark.parametrize("first", [0, 20, 62])
def test_the_fault_is_the_one_that_comes_first(first):
    x, indices = integers(4, 128, 512), np.where(np.arange(64) < first, 3, 100 + np.arange(64))
    by_tasks = jax_nki.kernel(picked)
    by_lanes = jax.vmap(by_tasks, (None, 0))
    for run, shape in 3 * [(by_tasks, (1, 64)), (by_lanes, (64, 1, 1))]:
        with pytest.raises((RuntimeError, ValueError), match=f"index {100 + first} "):
            run(x, np.int32(indices).reshape(shape)).block_until_ready()
        found = run(x, np.int32(indices % 4).reshape(shape))
        np.testing.assert_array_equal(found.reshape(64, 128, 512), x[indices % 4])


def test_a_fault_in_one_lane_ends_a_later_lane_that_would_not_end():
    @jax_nki.kernel
    def kernel(x, row):
        index = nl.load(row)
        tile = nl.load(x[nl.ds(nisa.scalar_load(index), 1)])
        nl.while_loop(nisa.register_alloc(1), lambda _: nisa.scalar_load(index))
        return returned(tile)

    with pytest.raises((RuntimeError, ValueError), match=r"index 9.*lane 1 of"):
        rows = np.int32([0, 9, 1, 1]).reshape(4, 1, 1)
        jax.vmap(kernel, (None, 0))(integers(2, 4), rows).block_until_ready()
