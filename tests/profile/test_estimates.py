"""The estimate, on kernels whose time follows by hand from AWS's published figures."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx
from support import mesh_of, per_rank, returned

import jax_nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl

pytestmark = pytest.mark.filterwarnings("ignore:.*whatever was in memory")

# trn2, the default.
TENSOR, VECTOR, SCALAR, DMA = 2.4e9, 0.96e9, 1.2e9, 368e9
DMA_WAIT, VECTOR_WAIT, TRIP = 1.3e-6, 100 / VECTOR, 7e-6
X = np.ones((128, 4096), np.float32)


def nothing():
    """An output that keeps a call alive and costs no instruction."""
    return nl.ndarray((1, 1), nl.int32, nl.shared_hbm)


def profiled(kernel, x=X, chip="trn2", lnc=1):
    def with_output(x):
        kernel(x)
        return nothing()

    with jax_nki.target(chip, lnc=lnc):
        return jax_nki.profile(jax_nki.kernel(with_output), x)


def tile(columns=960, dtype=nl.float32, space=nl.sbuf, **options):
    return nl.ndarray((128, columns), dtype, space, **options)


def on_vector(view):
    nisa.memset(view, 0)


def on_scalar(view):
    nisa.activation(view, nl.exp, view)


@pytest.mark.parametrize(
    "chip, dma, vector", [("trn1", 272e9, 1.12e9), ("trn2", DMA, VECTOR), ("trn3", 528e9, 1.2e9)]
)
def test_a_chain_takes_the_sum_of_its_steps(chip, dma, vector):
    def double(x):
        data = nl.load(x)
        returned(nl.add(data, data))

    report = profiled(double, chip=chip)
    moving, adding = X.nbytes / dma, 2 * 4096 / vector
    assert report.estimated_seconds == approx(2 * (DMA_WAIT + moving) + 100 / vector + adding)
    assert report.busy_seconds["DMA"] == approx(2 * moving)
    assert report.busy_seconds["Vector"] == approx(adding)


def test_independent_tiles_overlap_so_that_dma_is_the_bound():
    def stream(x):
        for i in range(0, 4096, 512):
            for _ in range(4):
                returned(nl.exp(nl.load(x[:, i : i + 512])))

    report = profiled(stream)
    assert report.estimated_seconds == approx(DMA_WAIT + 8 * X.nbytes / DMA)
    assert report.bound == "DMA"


@pytest.mark.parametrize("dtype, cycles", [(nl.bfloat16, 512), (nl.float32, 2048)])
def test_matmuls_into_one_tile_run_at_the_peak_rate(dtype, cycles):
    def multiply(_):
        a, b, total = tile(128, dtype), tile(512, dtype), tile(512, space=nl.psum)
        for _ in range(20):
            nisa.nc_matmul(total, a, b)

    report = profiled(multiply)
    assert report.estimated_seconds == approx((100 + 20 * cycles) / TENSOR)
    assert report.bound == "Tensor"


@pytest.mark.parametrize(
    "view, pieces, nbytes",
    [
        (lambda x: x[:, :1024], 8, 4096),  # Each engine moves eight partitions.
        (lambda x: x[:, :16], 8, 2048),  # A short piece costs as much as 2 KiB.
        (lambda x: x[:4, :2048], 4, 8192),  # One engine; AWS measures 1,416 ns for this.
        (lambda x: x[:, :32:2], 8 * 16, 2048),
    ],
)
def test_dma_pays_for_few_partitions_and_short_pieces(view, pieces, nbytes):
    report = profiled(lambda x: nl.load(view(x)))
    assert report.busy_seconds["DMA"] == approx(pieces * nbytes / 23e9)


@pytest.mark.parametrize("chip, hertz, speedup", [("trn1", 1.12e9, 1), ("trn2", VECTOR, 4)])
def test_bfloat16_is_faster_on_the_vector_engine_after_trn1(chip, hertz, speedup):
    def scale(_):
        data = tile(4096, nl.bfloat16)
        nisa.tensor_scalar(data, data, nl.multiply, 2.0, engine=nisa.engine.vector)

    assert profiled(scale, chip=chip).busy_seconds["Vector"] == approx(4096 / speedup / hertz)


def test_a_copy_goes_to_whichever_engine_is_free():
    def copies(_):
        source = tile()
        for _ in range(9):
            nisa.tensor_copy(tile(), source)

    busy = profiled(copies).busy_seconds
    assert (busy["Vector"], busy["Scalar"]) == approx((4 * 960 / VECTOR, 5 * 960 / SCALAR))


def in_blocks(data):
    return data.reshape((128, 2, 960))


@pytest.mark.parametrize(
    "first, second, overlap",
    [
        (lambda t: t[:, :960], lambda t: t[:, 960:], False),
        (lambda t: t[:, :960], lambda t: t[:, 959:1919], True),
        (lambda t: t[:64, :960], lambda t: t[64:, :960], False),
        (lambda t: t[:, 0::2], lambda t: t[:, 1::2], False),
        (lambda t: in_blocks(t)[:, :, :480], lambda t: in_blocks(t)[:, :, 480:], False),
        (lambda t: in_blocks(t)[:, :, :480], lambda t: t[:, 480:1440], True),
        (lambda t: tile(address=(0, 0)), lambda t: tile(address=(0, 3840)), False),
        (lambda t: tile(address=(0, 0)), lambda t: tile(address=(0, 3836)), True),
    ],
)
def test_only_overlapping_regions_wait_for_each_other(first, second, overlap):
    def two_engines(_):
        data = tile(1920)
        on_vector(first(data))
        on_scalar(second(data))

    expected = 1060 / VECTOR + overlap * 1060 / SCALAR
    assert profiled(two_engines).estimated_seconds == approx(expected)


def test_a_write_waits_for_earlier_reads():
    def overwrite(_):
        data = tile()
        nisa.activation(tile(), nl.exp, data)
        on_vector(data)

    assert profiled(overwrite).estimated_seconds == approx(1060 / SCALAR + 1060 / VECTOR)


def test_a_dependence_outlives_hundreds_of_other_regions():
    def many(_):
        data = tile(1000)
        for i in range(1000):
            on_vector(data[:, i : i + 1])
        on_scalar(data)

    assert profiled(many).estimated_seconds == approx((100 + 64_000) / VECTOR + 1100 / SCALAR)


def test_later_work_fills_the_gap_in_which_an_engine_waits():
    def reordered(x):
        data = nl.load(x)
        nisa.tensor_tensor(data, data, data, nl.add)
        on_vector(tile())

    expected = DMA_WAIT + X.nbytes / DMA + VECTOR_WAIT + 2 * 4096 / VECTOR
    assert profiled(reordered).estimated_seconds == approx(expected)


@pytest.mark.parametrize("columns, overlaps", [(28_000, True), (29_000, False)])
def test_work_moves_ahead_only_if_its_tiles_fit(columns, overlaps):
    def two_tiles(_):
        on_vector(tile(columns))
        on_scalar(tile(columns))

    expected = (100 + columns) * (1 / VECTOR + (not overlaps) / SCALAR)
    assert profiled(two_tiles).estimated_seconds == approx(expected)


@jax_nki.kernel
def repeated(n):
    data = tile()
    nl.fori_loop(0, nisa.scalar_load(nl.load(n)), lambda _: on_vector(data))
    return nothing()


def test_each_trip_and_each_lane_costs_the_same():
    def seconds(*trips):
        counts = np.array(trips, np.int32).reshape(-1, 1, 1)
        return jax_nki.profile(jax.vmap(repeated), counts).estimated_seconds

    start, trip = DMA_WAIT + 2048 / 23e9 + 64 / SCALAR, TRIP + 1060 / VECTOR
    assert seconds(0) == approx(start)
    assert seconds(3000) == approx(start + 3000 * trip)
    assert seconds(2, 0, 5) == approx(3 * start + 7 * trip)


def test_only_the_branch_taken_counts():
    def choose(x):
        data, flag = tile(), nisa.scalar_load(nl.load(x))
        nl.if_else(flag, lambda: on_vector(data), lambda: on_scalar(data))

    for flag in (0, 1):
        busy = profiled(choose, np.full((1, 1), flag, np.int32)).busy_seconds
        assert (busy["Vector"] > 0, busy["Scalar"] > 0) == (flag == 1, flag == 0)


@pytest.mark.parametrize("meet", [False, True])
def test_two_cores_run_side_by_side_until_they_meet(meet):
    def cores(_):
        shared, data = tile(space=nl.shared_hbm), tile()
        if nl.program_id(0) == 0:
            nl.store(shared, data)
        if meet:
            nisa.core_barrier(shared, (0, 1))
        if nl.program_id(0) == 1:
            nl.load(shared)

    move = DMA_WAIT + 128 * 960 * 4 / DMA
    expected = 2 * move + 250 / SCALAR if meet else move  # GpSimd waits 100 and starts in 150.
    assert profiled(cores, lnc=2).estimated_seconds == approx(expected)


@pytest.mark.parametrize("lnc", [1, 2])
def test_a_hop_is_sent_once_and_overlaps_other_work(lnc):
    @jax_nki.kernel(lnc=lnc)
    def hop(x):
        space = nl.shared_hbm if lnc == 2 else nl.private_hbm
        sent, received = tile(4096, space=space, name="a"), tile(4096, space=space, name="b")
        ncc.collective_permute_implicit([[sent]], [[received]], ncc.ReplicaGroup([[0, 1]]))
        on_vector(tile())
        return nothing()

    report = jax_nki.profile(per_rank(hop, mesh_of(x=2)), np.stack([X, X]))
    assert report.estimated_seconds == approx(1.5e-6 + X.nbytes / 256e9)
    assert report.bound == "ring"


def test_the_estimate_is_the_busiest_devices_and_calls_add_up():
    counts = np.array([1, 9, 4], np.int32).reshape(3, 1, 1)
    alone = sum(jax_nki.profile(repeated, counts[1] + i).estimated_seconds for i in (0, 1))
    twice = per_rank(lambda n: (repeated(n), repeated(n + 1)), mesh_of(x=3))
    assert jax_nki.profile(twice, counts).estimated_seconds == approx(alone)


def test_what_bounds_a_kernel():
    assert profiled(lambda x: returned(nl.load(x[:1, :1]))).bound == "latency"
    assert jax_nki.profile(repeated, np.full((1, 1), 5, np.int32)).bound == "loop"
    plain = jax_nki.profile(jnp.sin, X)
    assert (plain.bound, plain.estimated_seconds, plain.lines) == (None, 0, ())


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
def test_a_row_is_broadcast_on_the_tensor_engine(dtype):
    row = np.random.default_rng(0).normal(size=(1, 700)).astype(dtype)
    row[0, :3] = np.nan, np.inf, -np.inf
    spread = jax_nki.kernel(lambda x: returned(nl.broadcast_to(nl.load(x), (100, 700))))
    report = jax_nki.profile(spread, row)
    found, expected = np.float32(report.result), np.float32(np.broadcast_to(row, (100, 700)))
    np.testing.assert_array_equal(found, expected)
    assert report.busy_seconds["Tensor"] == approx(700 * (2 if dtype is np.float32 else 1) / TENSOR)
