"""The tile ops as they are defined, in NumPy and Python's unbounded integers."""

import numpy as np

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


def _overlap(extents, start, shape, bounds):
    """The in-bounds box, as slices of the array and of the tile."""
    in_array, in_tile = [], []
    for dim, (extent, at, size) in enumerate(zip(extents, map(int, start), shape, strict=True)):
        limit = extent if bounds is None or bounds[dim] is None else min(int(bounds[dim]), extent)
        low, high = max(at, 0), min(at + size, limit)
        in_array.append(slice(low, high) if low < high else slice(0))
        in_tile.append(slice(low - at, high - at) if low < high else slice(0))
    return tuple(in_array), tuple(in_tile)


def load(x, start, shape, bounds=None, fill=0):
    in_array, in_tile = _overlap(x.shape, start, shape, bounds)
    out = np.full(shape, fill, x.dtype)
    out[in_tile] = x[in_array]
    return out


def store(x, tile, start, bounds=None):
    in_array, in_tile = _overlap(x.shape, start, tile.shape, bounds)
    out = np.array(x)
    out[in_array] = tile[in_tile]
    return out


def numbered(shape, dtype=np.float32):
    """An array of distinct, nonzero values."""
    return np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape).astype(dtype)


def draw_indices(rng, extents, shape):
    """A start and bounds that mostly meet the array, and sometimes hold an int32 extreme."""
    start = [rng.integers(1 - size, extent) for size, extent in zip(shape, extents, strict=True)]
    bounds = [rng.integers(extent // 2, extent + 3) for extent in extents]
    if extents and rng.random() < 0.4:
        dim = rng.integers(len(extents))
        edges = [INT32_MIN, INT32_MIN + 1, -shape[dim], -1, 0, extents[dim], INT32_MAX]
        for indices in [start], [bounds], [start, bounds]:
            if rng.random() < 0.4:
                for each in indices:
                    each[dim] = rng.choice(edges)
    return np.array(start, np.int32), np.array(bounds, np.int32)


def assert_same(actual, expected):
    """Equal in shape, dtype and value; NaNs are equal, and zeros of different sign are not."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.dtype.kind not in "biuc":
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        np.testing.assert_array_equal(
            np.signbit(actual[actual == 0]), np.signbit(expected[expected == 0])
        )
    np.testing.assert_array_equal(actual, expected)
