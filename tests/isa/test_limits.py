"""Each instruction refuses what the reference rules out, on the chips where it does."""

import pytest
from instruction_support import recorded, tile

import jax_nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl
import nki.lnc

pytestmark = pytest.mark.filterwarnings("ignore:.*nothing has written, so")

CMD, ENGINE, DGE = nisa.reduce_cmd, nisa.engine, nisa.dge_mode
GROUP = ncc.ReplicaGroup([[0, 1]])


def f32(columns=8, rows=32, dtype=nl.float32, buffer=nl.sbuf):
    return tile(rows, columns, dtype=dtype, buffer=buffer)


def of(dtype, columns=8, rows=32):
    return f32(columns, rows, dtype)


def psum(columns=8, rows=8, dtype=nl.float32):
    return f32(columns, rows, dtype, nl.psum)


def hbm(rows=32, dtype=nl.float32):
    return f32(8, rows, dtype, nl.private_hbm)


def rows_of(table, index):
    return table.ap([[8, index.shape[0]], [1, 8]], vector_offset=index)


def mx(columns=8, rows=32):
    return of(nl.float8_e5m2_x4, columns, rows)


def picked():
    return f32().indirect(of(nl.uint16), 8)


def fp8_matmul(left, right):
    nisa.nc_matmul(psum(), of(left), of(right))


def split_twice():
    for _ in range(2):
        ncc.all_to_all_v_prepare([hbm()], [hbm()], GROUP, hbm(3, nl.uint32))


FIRST_CHIP = {
    "trn2": [
        lambda: nisa.range_select(f32(), f32(), nl.less, nl.less, f32(1), f32(1)),
        lambda: nisa.nonzero_with_count(of(nl.int32, 9), f32()),
        lambda: nisa.topk(of(nl.bfloat16), of(nl.uint32), of(nl.bfloat16), 8),
        lambda: nisa.rng(of(nl.int8), ENGINE.gpsimd),
        lambda: nisa.rand_get_state(of(nl.uint32, 6)),
        lambda: nisa.activation(f32(), nl.reciprocal, f32(), f32(1)),
        lambda: nisa.nc_matmul(psum(), f32(), f32(), tile_position=(96, 0), tile_size=(32, 128)),
        lambda: nisa.dma_transpose(
            of(nl.int16, 32, 8), rows_of(hbm(9, nl.int16), of(nl.uint32, 1))
        ),
    ],
    "trn3": [
        lambda: nisa.activate2(f32(), nl.exp, f32(), 1.0, 1.0, nl.multiply, nl.add),
        lambda: nisa.activation(f32(), nl.log1p, f32(), engine=ENGINE.gpsimd),
        lambda: nisa.exponential(f32(), f32()),
        lambda: nisa.rand2(f32(), 0.0, 1.0),
        lambda: nisa.rand_set_state(of(nl.uint32, 24), ENGINE.vector),
        lambda: nisa.quantize_mx(mx(), of(nl.float16, 32), of(nl.uint8, 8, 4)),
        lambda: nisa.nc_matmul_mx(psum(), mx(), mx(), of(nl.uint8), of(nl.uint8)),
        lambda: nisa.tensor_copy(f32(), picked()),
        lambda: nisa.tensor_tensor(f32(), f32(), f32(), nl.abs_max),
        lambda: nisa.tensor_scalar(f32(), f32(), nl.square, None),
        lambda: fp8_matmul(nl.float8_e4m3fn, nl.float8_e5m2),
    ],
}


@pytest.mark.parametrize(
    ("chip", "call"), [(chip, call) for chip, calls in FIRST_CHIP.items() for call in calls]
)
def test_the_first_chip_that_has_it(chip, call):
    recorded(call, chip=chip)
    with pytest.raises(jax_nki.KernelError, match=f"needs {chip} or later"):
        recorded(call, chip={"trn2": "trn1", "trn3": "trn2"}[chip])


def test_only_trn1_transposes_into_float32():
    def call():
        nisa.nc_transpose(psum(32), of(nl.bfloat16))

    recorded(call, chip="trn1")
    with pytest.raises(jax_nki.KernelError, match="does not cast"):
        recorded(call, chip="trn2")


REFUSED = {
    "use nl.add": lambda: nisa.activation_reduce(f32(), nl.exp, f32(), nl.max, f32(1)),
    "needs a slope": lambda: nisa.activation(f32(), nl.prelu, f32()),
    "only on gpsimd": lambda: nisa.activation(f32(), nl.log1p, f32()),
    "no accumulators": lambda: nisa.activation(
        f32(), nl.exp, f32(), reduce_res=f32(1), engine=ENGINE.gpsimd
    ),
    "use one of: multiply add": lambda: nisa.activate2(f32(), nl.exp, f32(), 1, 1, nl.add, nl.add),
    "pass reduce_init": lambda: nisa.tensor_scalar_reduce(
        f32(), f32(), nl.add, 1.0, nl.add, reduce_cmd=CMD.load_reduce
    ),
    "src is int32": lambda: nisa.tensor_scalar_cumulative(f32(), of(nl.int32), nl.add, nl.add, 0),
    "comp_op0 is nl.not_equal": lambda: nisa.range_select(
        f32(), f32(), nl.not_equal, nl.less, f32(1), f32(1)
    ),
    "predicate is uint32": lambda: nisa.select_reduce(f32(), of(nl.uint32), f32(), 0.0),
    "use one of: vector": lambda: nisa.tensor_scalar(
        of(nl.int8), of(nl.int8), nl.bitwise_or, 1, engine=ENGINE.scalar
    ),
    "only DMA and scalars": lambda: nisa.memset(of(nl.int64), 0),
    "16385; keep it from 8 to 16384": lambda: nisa.max8(f32(), f32(16385)),
    "pad it to 8": lambda: nisa.nc_find_index8(of(nl.uint32), f32(7), f32()),
    "dst_idx is int32": lambda: nisa.nc_match_replace8(f32(), f32(), f32(), 0.0, of(nl.int32)),
    "n is 129": lambda: nisa.topk(of(nl.bfloat16), of(nl.uint32), of(nl.bfloat16), 129),
    "one partition at a time": lambda: nisa.sequence_bounds(f32(16), f32()),
    "513; keep it from 1 to 512": lambda: nisa.bn_stats(f32(6), f32(513)),
    "whole triples": lambda: nisa.bn_aggr(f32(2), f32()),
    "must be in sbuf": lambda: nisa.tensor_partition_reduce(f32(8, 1), nl.add, psum()),
    "indices is int32": lambda: nisa.nc_n_gather(f32(), f32(), of(nl.int32)),
    "power of 2": lambda: nisa.local_gather(f32(48), f32(), of(nl.uint16, 1), 3),
    "give 32 entries": lambda: nisa.nc_stream_shuffle(f32(), f32(), [0]),
    "a shuffle over 64": lambda: nisa.nc_stream_shuffle(f32(8, 64), f32(8, 64)[32:], [0] * 32),
    "or use nl.rand": lambda: nisa.rng(f32()),
    "make min the smaller": lambda: nisa.rand2(f32(), 1.0, 1.0),
    "prob is float16": lambda: nisa.dropout(of(nl.int8), of(nl.int8), of(nl.float16, 1)),
    "lie in 36 partition": lambda: nisa.quantize_mx(
        mx(8, 64), of(nl.float16, 32, 64), of(nl.uint8, 8, 8)
    ),
    "even number of columns": lambda: nisa.nc_matmul_mx(
        psum(8, 7), mx(7), mx(), of(nl.uint8, 7), of(nl.uint8)
    ),
    "do not mix": lambda: fp8_matmul(nl.float8_e4m3fn, nl.float8_e4m3),
    "give a pair for both": lambda: nisa.nc_matmul(psum(), f32(), f32(), tile_size=(32, 32)),
    "multiples of tile_size": lambda: nisa.nc_matmul(
        psum(), f32(), f32(), tile_position=(32, 0), tile_size=(64, 128)
    ),
    "data2 cannot be an .indirect": lambda: nisa.tensor_tensor(f32(), f32(), picked(), nl.add),
    "src cannot be an .indirect": lambda: nisa.dma_copy(f32(), picked()),
    "pass num_elem": lambda: nisa.tensor_copy(f32(256), f32().indirect(of(nl.uint16))),
    "cannot scatter into psum": lambda: nisa.activation(
        psum(8, 32).indirect(of(nl.uint16), 8), nl.exp, f32()
    ),
    "a packed type cannot be cast": lambda: nisa.dma_copy(mx(), of(nl.uint32)),
    "hwdge cannot cast": lambda: nisa.dma_copy(of(nl.float16), hbm(), dge_mode=DGE.hwdge),
    "goes with dge_mode.hwdge": lambda: nisa.dma_copy(f32(), hbm(), engine=ENGINE.sync),
    "2-byte elements": lambda: nisa.dma_transpose(f32(16, 8), hbm(16), dge_mode=DGE.hwdge),
    "must be all 1": lambda: nisa.dma_compute(f32(), [hbm(), hbm()], nl.add, [1.0, 2.0]),
    "adds into dst": lambda: nisa.dma_compute(f32(), [rows_of(hbm(), of(nl.uint32, 1))], nl.add),
    "no other core": lambda: nisa.sendrecv(f32(), f32(), 1, 1, 0),
    "gpsimd_dma has none": lambda: nki.lnc.sendrecv(
        f32(), f32(), 1, 1, nisa.dma_engine.gpsimd_dma, priority=0
    ),
    "in the ratio 1:2": lambda: ncc.all_gather([hbm()], [hbm()], GROUP, 0),
    "in private_hbm use 0": lambda: ncc.reduce_scatter([hbm()], [hbm(16)], GROUP, 1, nl.add),
    "works on HBM": lambda: ncc.all_to_all([f32()], [f32()], GROUP, 0),
    "one at a time": lambda: ncc.all_reduce([f32(), f32()], [f32(), f32()], GROUP, nl.add),
    "receive once": lambda: ncc.collective_permute([hbm()], [hbm()], [(0, 1), (2, 1)]),
    "make it uint32": lambda: ncc.all_to_all_v([hbm()], [hbm()], GROUP, hbm(3, nl.uint32)),
    "is still waiting": split_twice,
    "never closed": lambda: nl.profiler_region_open("loop"),
    "no profiler region is open": lambda: nl.profiler_region_close(),
}


@pytest.mark.parametrize("words", REFUSED)
def test_refused_at_the_users_line(words):
    with pytest.raises(jax_nki.KernelError) as caught:
        recorded(REFUSED[words])
    assert words in caught.value.problem
    assert caught.value.location.file == __file__


def test_profiler_regions_nest_and_record_nothing():
    def kernel():
        nl.profiler_region_open("outer", color="red")
        nl.profiler_region_open("inner")
        nl.profiler_region_close()
        nl.profiler_region_close()

    assert recorded(kernel).size == 0


@pytest.mark.parametrize(
    ("feature", "call"),
    [
        ("dma_copy(dma_engines=)", lambda: nisa.dma_copy(f32(), hbm(), dma_engines=4)),
        ("tensor_reduce(engine=)", lambda: nisa.tensor_reduce(f32(1), nl.add, f32(), 1, engine=3)),
    ],
)
def test_what_came_with_nki_08_is_noted(feature, call):
    assert list(recorded(call).needs_nki_08) == [feature]
