"""Every conversion between dtypes, against NumPy and ml_dtypes."""

import jax
import numpy as np
import pytest
from on_chip import EDGES, assert_same, bits, computed, rounded

import jax_nki
import nki.isa as nisa
import nki.language as nl
from jax_nki.ir import dtypes

NUMERIC = [
    each for each in dtypes.BY_NAME.values() if each.family != "packed" and each.itemsize < 8
]


def samples(dtype):
    """Every value of a narrow type; for a wide one, the narrow ones' ties and neighbours."""
    if dtype is dtypes.bool_:
        return np.array([False, True])
    if dtype.itemsize < 4:
        return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype.storage)
    high = np.arange(2**16, dtype=np.uint32) << 16
    low = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    return (high[:, None] | low).ravel().view(dtype.storage)


@jax_nki.kernel
def cast_by_dma(x, targets):
    outs = [nl.ndarray(x.shape, dtype, nl.shared_hbm) for dtype in targets]
    for out in outs:
        nisa.dma_copy(out, x)
    return outs


@pytest.mark.parametrize("source", NUMERIC)
def test_every_cast_goes_through_float32(source):
    x = samples(source)
    with np.errstate(invalid="ignore"):
        wide = x.astype(np.float32)
    for target, found in zip(NUMERIC, cast_by_dma(x, NUMERIC), strict=True):
        if target is source:
            np.testing.assert_array_equal(bits(np.asarray(found)), bits(x))
        else:
            assert_same(np.asarray(found), rounded(wide, target.storage))


def test_int64_saturates():
    x = np.array([2.5, -3.5, 2.0**62, 2.0**63, -(2.0**64), np.nan], np.float32)
    with jax.enable_x64():
        (found,) = cast_by_dma(x, [dtypes.int64])
        assert found.tolist() == [2, -4, 2**62, 2**63 - 1, -(2**63), 0]


def test_a_cast_between_strided_views():
    x = np.resize(EDGES, (3, 3000))

    def body(dst, x):
        nisa.memset(dst, 7)
        nisa.tensor_copy(dst[:, 1::3], x[:, ::2])

    expected = np.full((3, 4500), 7, np.float16)
    expected[:, 1::3] = rounded(x[:, ::2], np.float16)
    assert_same(computed(body, x, shape=(3, 4500), dtype=nl.float16), expected)


@pytest.mark.parametrize(
    "dtype, value, expected",
    [
        ("int32", 2**31 - 1, 2**31 - 1),
        ("uint32", 2**32 - 1, 2**32 - 1),
        ("int8", 2.5, 2),
        ("uint8", 1e9, 255),
        ("bfloat16", 257, 256),
        ("float32", 1e-40, np.float32(1e-40)),
        ("float32", 2**70, 2.0**70),
        ("float16", -np.inf, -np.inf),
        ("bool", True, True),
        ("float8_e4m3fn_x4", 0, 0),
    ],
)
def test_memset(dtype, value, expected):
    found = computed(lambda dst, _: nisa.memset(dst, value), np.ones((2, 3), "f4"), dtype=dtype)
    assert_same(found, np.full((2, 3), expected, dtypes.as_dtype(dtype).storage))


@pytest.mark.filterwarnings("ignore:.*nothing has written")
@pytest.mark.parametrize("dtype", NUMERIC)
def test_fresh_memory_is_nan_or_four(dtype):
    found = computed(lambda dst, _: None, np.ones((2, 3), "f4"), dtype=dtype)
    assert_same(found, np.full((2, 3), 4 if dtype.is_integer else np.nan).astype(dtype.storage))
