"""The tensor engine, against NumPy."""

import itertools

import numpy as np
import pytest
from on_chip import assert_same, bits, computed, integers, rounded
from support import run_python

import jax_nki
import nki.isa as nisa
import nki.language as nl

A, B = integers(20, 8), integers(20, 12, seed=1)
PRODUCT = A.T @ B


def in_psum(body, a=A, b=B, dtype=nl.float32):
    return computed(body, a, b, shape=PRODUCT.shape, dtype=dtype, buffer=nl.psum)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e4m3"])
def test_each_input_type(dtype):
    np.testing.assert_array_equal(
        in_psum(nisa.nc_matmul, A.astype(dtype), B.astype(dtype)), PRODUCT
    )


def check_large_products():
    """Sizes on both sides of the executor's blocks, with and without a sum to add to."""
    shapes = [(128, 128, 512), (127, 125, 509), (65, 13, 481), (33, 128, 97), (128, 6, 512)]
    for (depth, rows, columns), dtype in itertools.product(shapes, ("float32", "bfloat16")):
        a, b = integers(depth, rows + 3), integers(depth, columns + 5, seed=1)

        def twice(dst, a, b):
            for adds in False, True:
                nisa.nc_matmul(dst, a[:, 3:], b[:, 5:], accumulate=adds)

        operands = a.astype(dtype), b.astype(dtype)
        found = computed(twice, *operands, shape=(rows, columns), dtype=nl.float32, buffer=nl.psum)
        np.testing.assert_array_equal(found, 2 * a[:, 3:].T @ b[:, 5:])


def test_large_products():
    check_large_products()


@pytest.mark.parametrize("level", ["baseline", "avx2"])
def test_large_products_at_another_cpu_level(level):
    script = f"import runpy; runpy.run_path({__file__!r})['check_large_products']()"
    done = run_python("-c", script, JAX_NKI_CPU_LEVEL=level)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("edge", [2.0**-130, 2.0**-70, np.inf, np.nan])
def test_a_large_bfloat16_product_keeps_subnormals_and_what_is_not_finite(edge):
    a, b = np.zeros((127, 128), "bfloat16"), np.zeros((127, 512), "bfloat16")
    a[126, 5], b[126, 7] = edge, edge if edge == 2.0**-70 else 1
    found = computed(nisa.nc_matmul, a, b, shape=(128, 512), dtype=nl.float32, buffer=nl.psum)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(found, np.outer(np.float32(a[126]), np.float32(b[126])))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(128, 128), (17, 100), (127, 9), (8, 8), (1, 33)], ids=str)
def test_transposes_of_any_size(shape, dtype):
    x = integers(shape[0], shape[1] + 2).astype(dtype)
    found = computed(
        lambda dst, x: nisa.nc_transpose(dst, x[:, 2:]), x, shape=shape[::-1], buffer=nl.psum
    )
    assert_same(found, x[:, 2:].T)


def test_strided_operands():
    a, b = integers(20, 16), integers(20, 30, seed=1)
    found = in_psum(lambda dst, a, b: nisa.nc_matmul(dst, a[:, ::2], b[:, 3:15]), a, b)
    np.testing.assert_array_equal(found, a[:, ::2].T @ b[:, 3:15])


def test_double_row_contracts_two_rows_a_partition():
    a, b = (x.astype("float8_e5m2").reshape(10, 2, -1) for x in (A, B))
    mode = nisa.matmul_perf_mode.double_row
    found = in_psum(lambda dst, a, b: nisa.nc_matmul(dst, a, b, perf_mode=mode), a, b)
    np.testing.assert_array_equal(found, PRODUCT)


@pytest.mark.parametrize(
    "flags, times",
    [
        ((None, None, None), 3),
        ((False, True, None), 3),
        ((None, None, False), 1),
        ((True,), np.nan),
    ],
)
@pytest.mark.filterwarnings("ignore:.*which nothing has written")
def test_accumulate(flags, times):
    def body(dst, a, b):
        for flag in flags:
            nisa.nc_matmul(dst, a, b, accumulate=flag)

    np.testing.assert_array_equal(in_psum(body), times * PRODUCT)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_first_matmul_to_reach_each_element_overwrites_it(dtype):
    windows = [slice(0, 4), slice(6, 8), slice(2, 7), slice(0, 4), slice(1, 11, 3)]

    def body(dst, a, b):
        for window in windows:
            nisa.nc_matmul(dst[:, window], a, b[:, window])

    times = np.zeros(12, np.float32)
    for window in windows:
        times[window] += 1
    with jax_nki.target("trn3"):
        found = in_psum(body, dtype=dtype)
    expected = rounded(PRODUCT * np.where(times, times, np.nan), dtype)
    np.testing.assert_array_equal(found.astype(np.float32), expected.astype(np.float32))


@pytest.mark.filterwarnings("ignore:.*keeps state only in")
def test_an_allocation_in_a_loop_starts_a_new_accumulation_each_trip():
    def body(dst, a, b):
        for _ in nl.dynamic_range(3):
            fresh = nl.ndarray(dst.shape, nl.float32, nl.psum)
            nisa.nc_matmul(fresh, a, b)
            nisa.nc_matmul(dst, a, b)
            last = nl.copy(fresh)
            nisa.tensor_tensor(dst, dst, last, nl.add)

    np.testing.assert_array_equal(in_psum(body), 6 * PRODUCT)


@pytest.mark.parametrize("by_matmul", [False, True])
def test_a_transpose_keeps_every_bit(by_matmul):
    x = np.random.default_rng(0).integers(0, 2**16, (100, 3, 40), np.uint16).view("bfloat16")

    def body(dst, x, identity):
        if by_matmul:
            nisa.nc_matmul(dst, x, identity, is_transpose=True)
        else:
            nisa.nc_transpose(dst, x)

    found = computed(body, x, np.eye(100, dtype=x.dtype), shape=(120, 100), buffer=nl.psum)
    assert_same(bits(found), bits(x.reshape(100, 120).T))


def test_a_transpose_in_place():
    def body(dst, x):
        nisa.tensor_copy(dst, x)
        nisa.nc_transpose(dst, dst)

    assert_same(computed(body, A[:8]), A[:8].T)
