"""DMA, run-time addresses and their faults."""

import jax
import numpy as np
import pytest
from on_chip import assert_same, computed
from support import marked_line, returned

import jax_nki
import nki.isa as nisa
import nki.language as nl
from jax_nki.backends import cpu

TABLE = np.arange(40, dtype=np.float32).reshape(10, 4)
ERROR, SKIP = nisa.oob_mode.error, nisa.oob_mode.skip


def indices(*values):
    return np.array(values, np.int32).reshape(-1, 1)


def fault_of(kernel, *args):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError)) as caught:
        jax.block_until_ready(kernel(*args))
    return str(caught.value)


@jax_nki.kernel
def gather(table, rows, mode):
    tile = nl.full((rows.shape[0], 4), -1, nl.float32)
    pattern = [[4, rows.shape[0]], [1, 4]]
    nisa.dma_copy(tile, table.ap(pattern, vector_offset=nl.load(rows)), oob_mode=mode)
    return returned(tile)


@jax_nki.kernel
def two_rows(table, start, mode):
    tile = nl.full((2, 4), -1, nl.float32)
    nisa.dma_copy(tile, table.ap([[4, 2], [1, 4]], scalar_offset=nl.load(start)), oob_mode=mode)
    return returned(tile)


def one_column(table, column, mode):
    tile = nl.full((9, 1), -1, nl.float32)
    at = nl.ds(nisa.scalar_load(nl.load(column)), 1)
    nisa.dma_copy(tile, table[:9, at], oob_mode=mode)  # here
    return returned(tile)


def test_gather():
    assert_same(np.asarray(gather(TABLE, indices(9, 0, 9), ERROR)), TABLE[[9, 0, 9]])
    message = fault_of(gather, TABLE, indices(9, 10, 9), ERROR)
    assert "row 1 of src is out of bounds: index 10 reaches elements 40 to 43" in message


def test_skipped_rows_keep_their_values_and_are_counted():
    with cpu.recorded_runs() as runs:
        found = gather(TABLE, indices(-1, 2, 10, 2**31 - 1), SKIP).tolist()
    assert found == [[-1] * 4, TABLE[2].tolist(), [-1] * 4, [-1] * 4]
    assert [run.skipped_hbm_bytes for run in runs] == [3 * 4 * 4]


def test_scatter_casts_and_skips():
    @jax_nki.kernel
    def scatter(table, values, rows):
        dst = table.ap([[4, 3], [1, 4]], vector_offset=nl.load(rows))
        nisa.dma_copy(dst, nl.load(values), oob_mode=SKIP)
        return table

    values, expected = -TABLE[1:4].astype(np.int8), TABLE.copy()
    expected[[7, 1]] = values[[0, 2]]
    assert_same(np.asarray(scatter(TABLE, values, indices(7, 99, 1))), expected)


@pytest.mark.parametrize("start", [-1, 10, -(2**31)])
def test_a_window_that_starts_outside(start):
    assert (two_rows(TABLE, indices(start), SKIP) == -1).all()
    assert f"index {start} reaches" in fault_of(two_rows, TABLE, indices(start), ERROR)


@pytest.mark.parametrize("mode", [ERROR, SKIP])
def test_a_window_that_only_ends_outside_always_faults(mode):
    assert "elements 36 to 43 of float32[10, 4]" in fault_of(two_rows, TABLE, indices(9), mode)
    assert_same(np.asarray(two_rows(TABLE, indices(8), mode)), TABLE[8:])


def test_an_index_may_not_run_into_the_next_row():
    kernel = jax_nki.kernel(one_column)
    message = fault_of(kernel, TABLE, indices(4), ERROR)
    assert f"kernel 'one_column' at {marked_line(one_column)}: " in message
    assert "index 4, dimension 1 of size 4" in message
    assert (kernel(TABLE, indices(4), SKIP) == -1).all()


@pytest.mark.parametrize("axes", [(1, 0), (2, 1, 0), (3, 1, 2, 0)])
def test_dma_transpose(axes):
    shape = (2, 3, 4, 5)[: len(axes)]
    x = np.arange(np.prod(shape), dtype=np.int16).reshape(shape)
    expected = x.transpose(axes)
    assert_same(computed(nisa.dma_transpose, x, shape=expected.shape), expected)


@pytest.mark.filterwarnings("ignore::jax_nki.KernelWarning")
def test_a_gathering_transpose():
    @jax_nki.kernel(check="warn")
    def kernel(table, rows):
        tile = nl.full((4, 3), -1, nl.float32)
        src = table.ap([[4, 3], [1, 4]], vector_offset=nl.load(rows))
        nisa.dma_transpose(tile, src, oob_mode=SKIP)
        return returned(tile)

    expected = np.stack([TABLE[5], np.full(4, -1, np.float32), TABLE[0]], 1)
    assert_same(np.asarray(kernel(TABLE, indices(5, 10, 0))), expected)


@jax_nki.kernel
def divide(pair):
    tile = nl.load(pair)
    a, b = nisa.scalar_load(tile[:, :1]), nisa.scalar_load(tile[:, 1:])
    nisa.scalar_store(tile[:, :1], nisa.scalar_alu(a, b, nl.divide))
    nisa.scalar_store(tile[:, 1:], nisa.scalar_alu(a, b, nl.fmod))
    return returned(tile)


def test_scalar_division():
    assert divide(indices(-7, 2).T).tolist() == [[-3, -1]]
    assert divide(indices(-(2**31), -1).T).tolist() == [[-(2**31), 0]]
    assert "it divides 5 by 0" in fault_of(divide, indices(5, 0).T)


def test_a_loop_whose_last_step_would_overflow_ends():
    def body(dst, _):
        nisa.memset(dst, 0)
        for _ in nl.dynamic_range(2**31 - 10, 2**31 - 1, 7):
            nisa.tensor_scalar(dst, dst, nl.add, 1)

    assert computed(body, TABLE[:1, :1]).item() == 2


def test_a_float_passes_through_a_register_as_its_bits():
    def body(dst, x):
        register = nisa.register_alloc()
        nisa.register_load(register, x)
        nisa.register_store(dst, register)

    assert computed(body, np.float32([[-2.0]]), dtype=nl.uint32).item() == 0xC0000000
