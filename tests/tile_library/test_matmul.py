"""The library's matmul and its choice of blocks, apart from the kernels that use them."""

import contextlib
import functools

import jax.numpy as jnp
import numpy as np
import pytest

import jax_nki
from jax_nki.kernels.lib.blocking import Problem, plan_blocks, possible_plans
from jax_nki.kernels.lib.hbm import Pointer
from jax_nki.kernels.lib.matmul import Blocks, Output, matmul, reused, to_hbm
from jax_nki.kernels.lib.panels import load_stacked, load_transposed, panel_shape
from jax_nki.kernels.lib.ranges import core_share, split
from jax_nki.kernels.lib.sbuf import load, psum, rotating, sbuf

import nki.isa as nisa  # isort: skip
import nki.language as nl  # isort: skip

M, K, N = 300, 390, 1100
BLOCKS = [
    Blocks(M, K, N),
    Blocks(128, K, 512),
    Blocks(256, 128, 1024),  # Partial sums wait in SBUF.
    Blocks(256, 256, 1024, in_psum=True),
    Blocks(200, 128, 512, in_psum=True, tile_rows=100),
]


def pointer(matrix):
    return Pointer(matrix, stride=matrix.shape[1])


def as_stored(matrix):
    return functools.partial(
        load_stacked, lambda _: pointer(matrix), matrix.shape[:1], matrix.dtype
    )


def operands(dtype):
    random = np.random.default_rng(0)
    return [random.integers(-3, 4, shape).astype(dtype) for shape in [(M, K), (K, N)]]


def exact(x, y):
    return x.astype(np.float32) @ y.astype(np.float32)


@jax_nki.kernel
def product(x, y, blocks):
    def transposed(depth, rows):
        panel = sbuf(x.dtype)(panel_shape(len(depth), len(rows)))
        return load_transposed(panel, pointer(x), depth, rows)

    out = nl.ndarray((M, N), x.dtype, nl.shared_hbm)
    output = to_hbm(pointer(out).window, sbuf(x.dtype), 1024)
    extent = range(M), range(K), core_share(N)
    matmul(transposed, reused(as_stored(y)), output, extent, blocks)
    return out


@pytest.mark.parametrize("blocks", BLOCKS)
@pytest.mark.parametrize("dtype, lnc", [(np.float32, 1), (jnp.bfloat16, 2)])
def test_any_blocks_give_the_product_rounded_once(blocks, dtype, lnc):
    x, y = operands(dtype)
    with jax_nki.target(lnc=lnc):
        report = jax_nki.profile(product, x, y, blocks)
    assert np.array_equal(report.result, exact(x, y).astype(dtype))
    assert report.macs == M * K * N


@pytest.mark.parametrize(
    "blocks, x_reads, y_reads", [(BLOCKS[0], 1, 1), (Blocks(128, K, N), 1, 1), (BLOCKS[1], 1, 3)]
)
def test_a_panel_is_loaded_again_only_after_another_has_replaced_it(blocks, x_reads, y_reads):
    x, y = operands(np.float32)
    with jax_nki.target(lnc=1):
        report = jax_nki.profile(product, x, y, blocks)
    assert report.hbm_bytes == x_reads * x.nbytes + y_reads * y.nbytes + 4 * M * N


@pytest.mark.parametrize("blocks", BLOCKS[2:4])
def test_an_epilogue_accumulates_in_the_callers_own_tiles(blocks):
    @jax_nki.kernel(lnc=1)
    def subtract_product(total, x_t, y):
        @contextlib.contextmanager
        def updated(rows, columns):
            yield (tile := load(pointer(total).window(rows, columns)))
            nisa.dma_copy(dst=pointer(total).window(rows, columns), src=tile)

        out = Output(
            updated, 512, lambda dst, sums: nisa.tensor_tensor(dst, dst, sums, nl.subtract)
        )
        banks = rotating(4, (128, 512), psum(nl.float32))
        partial_sums = rotating(4, (128, 512), sbuf(nl.float32))
        extent = range(M), range(K), range(N)
        matmul(as_stored(x_t), as_stored(y), out, extent, blocks, banks, partial_sums)
        return total

    x, y = operands(np.float32)
    total = np.arange(M * N, dtype=np.float32).reshape(M, N)
    assert np.array_equal(subtract_product(total, x.T, y), total - exact(x, y))


def test_with_enough_room_each_operand_is_read_once():
    plan = plan_blocks(Problem(1, 2048, 2048, 2048, itemsize=2, passes=4), room=200 << 10)
    assert plan.keeps_rhs and plan.traffic == (4 + 1) * 2 * 2048**2


def test_less_room_costs_more_traffic_until_nothing_fits():
    problem = Problem(1, 4096, 4096, 4096, itemsize=2)
    traffic = [plan_blocks(problem, kib << 10).traffic for kib in (1024, 200, 50, 4)]
    assert traffic == sorted(set(traffic)) and plan_blocks(problem, 1 << 10) is None


def test_a_block_that_stays_in_psum_fits_its_eight_banks():
    plans = possible_plans(Problem(1, 3000, 1500, 2500, itemsize=4))
    kept = [plan.blocks for plan in plans if plan.blocks.in_psum]
    assert max(len(split(each.rows, 128)) * len(split(each.columns, 512)) for each in kept) == 8
