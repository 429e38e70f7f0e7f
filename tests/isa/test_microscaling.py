"""The MX formats, against ml_dtypes."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from instruction_support import on_tiles, tile
from numpy.testing import assert_allclose, assert_array_equal
from on_chip import assert_same, normal

import nki.isa as nisa
import nki.language as nl

FORMATS = {
    nl.float8_e4m3fn_x4: ml_dtypes.float8_e4m3fn,
    nl.float8_e5m2_x4: ml_dtypes.float8_e5m2,
    nl.float4_e2m1fn_x4: ml_dtypes.float4_e2m1fn,
}
SCALE_ROWS = np.r_[0:4, 32:36]


def for_each_element(per_group):
    return per_group.repeat(8, 0).repeat(4, 1)


@pytest.mark.parametrize(("packed", "emax"), [(nl.float8_e4m3fn_x4, 8), (nl.float8_e5m2_x4, 15)])
def test_quantize_mx(packed, emax):
    x = normal(64, 24) * for_each_element(np.float32(2) ** np.arange(-96, 96, 4).reshape(8, 6))
    x[:8, :4], x[:8, 4:8], x[8, 0], x[16, 0], x[24, 0] = 0, 1e-38, np.nan, np.inf, -3.38e38
    x[32:40, :4] = 1 + np.arange(32).reshape(8, 4) / 32  # With ties, and some that round up to 2.
    x = x.astype(ml_dtypes.bfloat16)

    def body(x):
        data, scales = tile(64, 6, dtype=packed), nl.full((64, 6), 9, nl.uint8)
        nisa.quantize_mx(data, x, scales[4:])
        return data, scales

    data, scales = on_tiles(body, x)
    x = x.astype(np.float64)
    largest = abs(x).reshape(8, 8, 6, 4).max((1, 3))
    exponents = np.maximum(np.floor(np.log2(largest)) - (emax - 1), -127)
    exponents[~np.isfinite(largest)] = np.nan
    expected = np.full((64, 6), 9, np.uint8)
    expected[SCALE_ROWS + 4] = np.nan_to_num(exponents + 127, nan=255)
    assert_array_equal(scales, expected)
    quotients = x / for_each_element(2**exponents)
    assert_same(data.view(FORMATS[packed]), quotients.astype(FORMATS[packed]))


def operand(packed, columns, seed):
    """The packed words, their tile of scales, and the values that they stand for."""
    values = (3 * normal(64, 4 * columns, seed=seed)).astype(FORMATS[packed])
    codes = values.view(np.uint8)
    words = (codes[:, ::2] | codes[:, 1::2] << 4) if packed == nl.float4_e2m1fn_x4 else codes
    scales = np.full((64, columns), 255, np.uint8)
    scales[SCALE_ROWS] = np.random.default_rng(seed).integers(124, 130, (8, columns))
    scales[1, seed] = 255
    factors = scales[SCALE_ROWS].view(ml_dtypes.float8_e8m0fnu).astype(np.float64)
    real = values.astype(np.float64) * for_each_element(factors)
    return np.ascontiguousarray(words).view(packed.storage), scales, real.reshape(64, columns, 4)


@pytest.mark.parametrize(("left", "right"), list(itertools.combinations(FORMATS, 2)))
def test_nc_matmul_mx(left, right):
    *stationary, a = operand(left, 6, 0)
    *moving, b = operand(right, 10, 1)

    def body(a, a_scales, b, b_scales):
        dst, b_scales = tile(6, 10, buffer=nl.psum), b_scales.view(nl.float8_e8m0fnu)
        for accumulate in (None, False, None, True):
            nisa.nc_matmul_mx(
                dst, a.view(left), b.view(right), a_scales, b_scales, None, None, accumulate
            )
        return dst

    expected = 3 * np.einsum("kmq,knq->mn", a, b)
    assert np.isnan(expected).sum() == 6 + 10 - 1
    assert_allclose(on_tiles(body, *stationary, *moving), expected, rtol=1e-6)


@pytest.mark.parametrize("weights_move", [False, True])
def test_zero_padding_cancels_what_was_never_written(weights_move):
    packed = nl.float8_e4m3fn_x4
    words, scales, weights = operand(packed, 6, 0)
    words[40:], scales[1] = 0, 0
    weights[8:16] = 0  # Its scale is now 2**-127.
    x = np.round(2 * normal(40, 16)).astype(ml_dtypes.bfloat16)

    def body(words, scales, x):
        padded = tile(64, 16, dtype=x.dtype)
        data, data_scales = tile(64, 4, dtype=packed), tile(64, 4, dtype=nl.uint8)
        nisa.tensor_copy(padded[:40], x)
        nisa.quantize_mx(data, padded, data_scales)
        pairs = [(words.view(packed), scales), (data, data_scales)]
        (a, a_scales), (b, b_scales) = pairs[::-1] if weights_move else pairs
        dst = tile(a.shape[1], b.shape[1], buffer=nl.psum)
        nisa.nc_matmul_mx(dst, a, b, a_scales, b_scales)
        return dst

    expected = np.einsum("kmq,knq->mn", weights[:40], x.astype(np.float64).reshape(40, 4, 4))
    found = on_tiles(body, words, scales, x)
    assert_allclose(found.T if weights_move else found, expected, rtol=1e-6)
