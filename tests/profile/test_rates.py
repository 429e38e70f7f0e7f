"""Each instruction's cycles, against the formulas in AWS's instruction reference and guides."""

import numpy as np
import pytest
from pytest import approx

import jax_nki
import nki.isa as nisa
import nki.language as nl

pytestmark = pytest.mark.filterwarnings("ignore:.*whatever was in memory")

GIGAHERTZ = {
    "trn1": {"Tensor": 2.8, "Vector": 1.12, "Scalar": 1.4, "GpSimd": 1.4},
    "trn2": {"Tensor": 2.4, "Vector": 0.96, "Scalar": 1.2, "GpSimd": 1.2},
    "trn3": {"Tensor": 2.4, "Vector": 1.2, "Scalar": 1.2, "GpSimd": 1.2},
}
N = 480
F32, BF16, F16, I32 = nl.float32, nl.bfloat16, nl.float16, nl.int32
ON_VECTOR = {"engine": nisa.engine.vector}


def cycles(body, chip="trn2"):
    """The cycles of each compute engine that `body` uses."""

    @jax_nki.kernel
    def kernel(_):
        body()
        return nl.ndarray((1, 1), nl.int32, nl.shared_hbm)

    with jax_nki.target(chip, lnc=1):
        busy = jax_nki.profile(kernel, np.zeros(1)).busy_seconds
    return {name: busy[name] * rate * 1e9 for name, rate in GIGAHERTZ[chip].items() if busy[name]}


def tile(dtype=F32, columns=N, rows=128):
    return nl.ndarray((rows, columns), dtype, nl.sbuf)


def psum(dtype=F32, columns=N, rows=128):
    return nl.ndarray((rows, columns), dtype, nl.psum)


@pytest.mark.parametrize(
    "chip, dtype, op, second, expected",
    [
        ("trn1", F32, nl.add, tile, 2 * N),
        ("trn1", F32, nl.add, psum, N),
        ("trn1", BF16, nl.add, tile, N),
        ("trn1", BF16, nl.subtract, tile, N),
        ("trn1", BF16, nl.multiply, tile, N),
        ("trn1", BF16, nl.maximum, tile, 2 * N),
        ("trn1", F16, nl.add, tile, 2 * N),
        ("trn1", BF16, nl.add, lambda dtype: tile(dtype, 2 * N)[:, ::2], 2 * N),
        ("trn2", F32, nl.add, psum, N),
        ("trn2", BF16, nl.add, tile, N),
        ("trn2", F16, nl.maximum, tile, N),
        ("trn2", I32, nl.maximum, tile, 2 * N),
        ("trn2", I32, nl.add, psum, N),
    ],
)
def test_tensor_tensor_on_the_vector_engine(chip, dtype, op, second, expected):
    found = cycles(lambda: nisa.tensor_tensor(tile(dtype), tile(dtype), second(dtype), op), chip)
    assert found == approx({"Vector": expected})


@pytest.mark.parametrize(
    "dtype, op, options, engine",
    [
        (I32, nl.add, {}, "GpSimd"),
        (I32, nl.subtract, {}, "GpSimd"),
        (nl.uint32, nl.multiply, {}, "GpSimd"),
        (F32, nl.power, {}, "GpSimd"),
        (I32, nl.add, ON_VECTOR, "Vector"),
        (I32, nl.bitwise_and, {}, "Vector"),
        (nl.int16, nl.add, {}, "Vector"),
    ],
)
def test_exact_integer_arithmetic_and_powers_run_on_gpsimd(dtype, op, options, engine):
    found = cycles(lambda: nisa.tensor_tensor(tile(dtype), tile(dtype), tile(dtype), op, **options))
    assert list(found) == [engine]


def reduce(op, dtype, result):
    nisa.tensor_reduce(tile(result, 1), op, tile(dtype), axis=1)


def fused(dtype, op0, columns=N):
    dst, data, other = (tile(dtype, columns) for _ in range(3))
    nisa.scalar_tensor_tensor(dst, data, op0, 1.0, nl.multiply, other)


def copy_at_run_time_offset(columns):
    offset = tile(I32, 1, 1)
    nisa.memset(offset, 0)
    pattern = [[2048, 128], [1, columns]]
    window = tile(columns=2048).ap(pattern, scalar_offset=offset, indirect_dim=1)
    nisa.tensor_copy(tile(columns=columns), window, **ON_VECTOR)


VECTOR_CASES = {
    "bfloat16 sum": (lambda: reduce(nl.add, BF16, BF16), N / 2),
    "bfloat16 max": (lambda: reduce(nl.max, BF16, BF16), N / 2),
    "bfloat16 min": (lambda: reduce(nl.min, BF16, BF16), N),
    "sum into float32": (lambda: reduce(nl.add, BF16, F32), N),
    "16-bit zeros": (lambda: nisa.memset(tile(F16), 0), N / 2),
    "16-bit ones": (lambda: nisa.memset(tile(F16), 1), N),
    "few zeros": (lambda: nisa.memset(tile(F16, 100), 0), 64),
    "reciprocal": (lambda: nisa.reciprocal(tile(), tile()), 8 * N),
    "bn_stats": (lambda: nisa.bn_stats(tile(columns=6), tile()), N),
    "bn_aggr": (lambda: nisa.bn_aggr(tile(columns=2), tile()), 13 * N / 3),
    "max8": (lambda: nisa.max8(tile(columns=8), tile()), N),
    "subtract, multiply": (lambda: fused(BF16, nl.subtract), N),
    "odd subtract, multiply": (lambda: fused(BF16, nl.subtract, 101), 202),
    "add, multiply": (lambda: fused(BF16, nl.add), 2 * N),
    "float32 subtract, multiply": (lambda: fused(F32, nl.subtract), 2 * N),
    "scan": (lambda: nisa.tensor_tensor_scan(tile(), tile(), psum(), 0.0, nl.add, nl.add), 2 * N),
    "predicated": (lambda: nisa.tensor_copy_predicated(tile(), tile(), tile(nl.uint8)), 2 * N),
    "predicated, PSUM": (lambda: nisa.tensor_copy_predicated(tile(), psum(), tile(nl.uint8)), N),
    "tensor_scalar_reduce": (
        lambda: nisa.tensor_scalar_reduce(tile(), tile(), nl.add, 1.0, nl.add, tile(columns=1)),
        N + 64,
    ),
    # The first 64 set the offset.
    "short dynamic copy": (lambda: copy_at_run_time_offset(8), 64 + 600),
    "long dynamic copy": (lambda: copy_at_run_time_offset(1000), 64 + 1000),
}


@pytest.mark.parametrize("chip", ["trn1", "trn2"])
@pytest.mark.parametrize("body, expected", VECTOR_CASES.values(), ids=VECTOR_CASES)
def test_other_vector_instructions(body, expected, chip):
    assert cycles(body, chip) == approx({"Vector": expected})


@pytest.mark.parametrize("step, expected", [(2, N), (8, 2 * N)])
def test_a_stride_of_over_16_bytes_halves_the_rate_on_trn1(step, expected):
    found = cycles(lambda: nisa.tensor_copy(tile(), tile(columns=step * N)[:, ::step]), "trn1")
    assert found == approx({"Vector": expected})


@pytest.mark.parametrize("chip, expected", [("trn2", N), ("trn3", N / 4)])
def test_random_bits(chip, expected):
    assert cycles(lambda: nisa.rng(tile(I32)), chip) == approx({"Vector": expected})


@pytest.mark.parametrize("columns, expected", [(N, N + 64), (8, 64 + 64)])
def test_reading_the_accumulators_is_another_instruction(columns, expected):
    def body():
        data = tile(columns=columns)
        nisa.activation_reduce(data, nl.exp, data, nl.add, tile(columns=1))

    assert cycles(body) == approx({"Scalar": expected})


@pytest.mark.parametrize(
    "body, expected",
    [
        (lambda: nisa.iota(tile(I32), [[1, N]]), 150 + N),
        (lambda: nisa.iota(tile(I32, 1), [[1, 1]]), 150 + 1),
        (lambda: nisa.affine_select(tile(), [[1, N]], 1, tile(), 0.0), 150 + N),
        (
            lambda: nisa.local_gather(tile(columns=64), tile(), tile(nl.uint16, 1), 4),
            150 + 64 * (28 + 4 * 4) / (4 * 4),
        ),
    ],
)
def test_gpsimd_takes_150_cycles_to_start(body, expected):
    assert cycles(body) == approx({"GpSimd": expected})


@pytest.mark.parametrize(
    "dtype, stationary, moving, options, expected",
    [
        (BF16, 128, 1, {}, 64),
        (BF16, 16, 8, {}, 16),
        (BF16, 16, 40, {}, 40),
        (F32, 16, 8, {}, 4 * 16),
        (F32, 128, N, {"is_stationary_onezero": True}, 2 * N),
        (F32, 128, N, {"is_moving_onezero": True}, 2 * N),
        (BF16, 128, N, {"is_moving_onezero": True}, N),
    ],
)
def test_matmul(dtype, stationary, moving, options, expected):
    def body():
        dst = psum(F32, moving, stationary)
        nisa.nc_matmul(dst, tile(dtype, stationary), tile(dtype, moving), **options)

    assert cycles(body) == approx({"Tensor": expected})


@pytest.mark.parametrize("rows, columns, expected", [(128, 8, 128), (8, 128, 64), (8, 40, 40)])
def test_transpose(rows, columns, expected):
    found = cycles(lambda: nisa.nc_transpose(psum(BF16, rows, columns), tile(BF16, columns, rows)))
    assert found == approx({"Tensor": expected})


def spread(columns=N):
    return nl.broadcast_to(tile(columns=columns, rows=1), (128, columns))


def test_a_product_reads_a_broadcast_from_psum():
    def body():
        for _ in range(20):  # More than PSUM has banks.
            nl.multiply(tile(), spread())

    assert cycles(body, "trn1") == approx({"Tensor": 20 * 2 * N, "Vector": 20 * N})


def used_twice():
    row = spread()
    nl.multiply(nl.multiply(tile(), row), row)


def written_out():
    ones, product, row = tile(columns=128, rows=1), psum(), tile()
    nisa.memset(ones, 1)
    nisa.nc_matmul(product, ones, tile(rows=1), is_stationary_onezero=True)
    nisa.tensor_copy(row, product)
    nl.multiply(tile(), row)


@pytest.mark.parametrize(
    "body, tensor, scalar, vector",
    [
        (lambda: nl.multiply(tile(columns=1024), spread(1024)), 2 * 1024, 1024, 2 * 1024),
        (used_twice, 2 * N, N, 4 * N),
        (lambda: nl.multiply(psum(), spread()), 2 * N, N, N),
        (lambda: nl.multiply(spread(), spread()), 4 * N, N, N),
    ],
)
def test_other_broadcasts_are_copied_to_sbuf(body, tensor, scalar, vector):
    assert cycles(body, "trn1") == approx({"Tensor": tensor, "Scalar": scalar, "Vector": vector})


def test_a_broadcast_that_is_written_out_costs_all_its_instructions():
    assert cycles(written_out, "trn1") == approx({"Tensor": 2 * N, "Vector": 128 + N + 2 * N})
