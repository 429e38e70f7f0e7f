"""Runs single instructions on NumPy arrays, for the tests of what each one computes."""

import ml_dtypes
import numpy as np
from support import returned

import jax_nki
import nki.isa as nisa
import nki.language as nl

EDGES = np.array(
    [0.0, -0.0, 1, -1, 0.5, -2.5, 3, 1e-40, -1e30, 3e38, np.inf, -np.inf, np.nan], np.float32
)


def computed(body, *arrays, shape=None, dtype=None, buffer=nl.sbuf):
    """`dst` after `body(dst, *tiles)`. It is like the first array unless stated."""

    def kernel(*tensors):
        dst = nl.ndarray(shape or tensors[0].shape, dtype or tensors[0].dtype, buffer)
        body(dst, *map(nl.load, tensors))
        result = nl.ndarray(dst.shape, dst.dtype, nl.sbuf)
        nisa.tensor_copy(result, dst)
        return returned(result)

    return np.asarray(jax_nki.kernel(kernel)(*arrays))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def integers(*shape, dtype=np.float32, seed=0):
    """Small whole numbers, whose sums and products are exact in any order."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


def bits(array):
    return np.ascontiguousarray(array).view(f"u{array.dtype.itemsize}")


def assert_same(found, expected):
    """The same dtype and bits, except that any NaN stands for any other."""
    assert found.dtype == expected.dtype
    if found.dtype.kind in "iub":
        np.testing.assert_array_equal(found, expected, strict=True)
        return
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(expected)
        np.testing.assert_array_equal(np.isnan(found), is_nan, strict=True)
    np.testing.assert_array_equal(bits(found)[~is_nan], bits(expected)[~is_nan])


def rounded(values, dtype):
    """float32 `values` as the chip stores them: to nearest even, and saturating integers."""
    dtype = np.dtype(dtype)
    with np.errstate(all="ignore"):
        if dtype.kind not in "iu":
            return values.astype(dtype)
        limits = ml_dtypes.iinfo(dtype)
        whole = np.nan_to_num(np.rint(values.astype(np.float64)), nan=0)
        return whole.clip(limits.min, limits.max).astype(dtype)
