"""Arithmetic on the shapes of matrices, on strided access patterns and on integer ranges."""

import math
from collections.abc import Iterable, Sequence

from jax_nki.ir.chips import PARTITIONS
from jax_nki.ir.dtypes import DType

Shape = tuple[int, ...]
Axes = tuple[int, ...]
Shape2D = tuple[int, int]  # Rows and columns.
AccessPattern = tuple[tuple[int, int], ...]  # (count, stride) for each dimension, outermost first.
Bounds = tuple[int, int]  # The lowest and highest value of an integer, both included.


def block_height(rows: int) -> int:
    """The rows in each block: as few as give the least number of blocks."""
    return math.ceil(rows / math.ceil(rows / PARTITIONS))


def partition_bytes(shape2d: Shape2D, dtype: DType) -> int:
    """The bytes that a matrix takes in each partition of SBUF."""
    rows, columns = shape2d
    return math.ceil(rows / PARTITIONS) * columns * dtype.itemsize


def range_of(dtype: DType) -> Bounds:
    count = 2 ** (8 * dtype.itemsize)
    return (0, count - 1) if dtype.family == "unsigned" else (-count // 2, count // 2 - 1)


def coalesce(dims: Sequence[tuple[int, int]]) -> AccessPattern:
    """The same access pattern in the fewest dimensions, but at least one."""
    result: list[tuple[int, int]] = []
    for count, stride in dims:
        if result and result[-1][1] == count * stride:
            result[-1] = (result[-1][0] * count, stride)
        elif count > 1:
            result.append((count, stride))
    return tuple(result) or ((1, 1),)


def length(dims: AccessPattern) -> int:
    """How many elements an access pattern visits."""
    return math.prod(count for count, _ in dims)


def long_axes(shape: Shape) -> Axes:
    return tuple(axis for axis, size in enumerate(shape) if size > 1)


def without(axes: Iterable[int], dropped: Iterable[int]) -> Axes:
    dropped = set(dropped)
    return tuple(axis for axis in axes if axis not in dropped)
