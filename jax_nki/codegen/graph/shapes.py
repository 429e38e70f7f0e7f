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


def cut_at(dims: AccessPattern, boundary: int) -> AccessPattern | None:
    """The same pattern, with each dimension's steps either all below `boundary` or multiples of it.

    Returns None if a dimension does not divide there.
    """
    result: list[tuple[int, int]] = []
    for count, stride in dims:
        if stride % boundary == 0 or (count - 1) * stride < boundary:
            result.append((count, stride))
        elif boundary % stride == 0 and count * stride % boundary == 0:
            result += (count * stride // boundary, boundary), (boundary // stride, stride)
        else:
            return None
    return tuple(result)


def split_off(dims: AccessPattern, size: int) -> tuple[AccessPattern, AccessPattern] | None:
    """The outer dimensions of a pattern, and the inner ones that visit `size` elements, if any."""
    outer, inner = list(dims), list[tuple[int, int]]()
    while size > 1:
        count, stride = outer.pop()
        taken = min(count, size)
        if count % taken or size % taken:
            return None
        outer += [(count // taken, taken * stride)] * (count > taken)
        inner, size = [(taken, stride), *inner], size // taken
    return tuple(outer), tuple(inner)


def compose(
    inner: AccessPattern, offset: int, patterns: Sequence[AccessPattern]
) -> tuple[int, list[AccessPattern]] | None:
    """Turns a walk over the elements that `inner` visits into one over what it visits them in.

    The walk starts at `offset`, and has the dimensions of all of `patterns`. Returns its new offset
    and patterns, or None if it would not be strided.
    """
    units = [length(inner[i + 1 :]) for i in range(len(inner))]
    reach = [offset // unit % size for unit, (size, _) in zip(units, inner, strict=True)]
    start = sum(index * step for index, (_, step) in zip(reach, inner, strict=True))
    results = []
    for pattern in patterns:
        pieces: AccessPattern | None = pattern
        for unit in units:
            pieces = pieces and cut_at(pieces, unit)
        if pieces is None:
            return None
        dims = []
        for count, stride in pieces:
            at = next((i for i, unit in enumerate(units) if stride >= unit), -1)
            reach[at] += (count - 1) * (stride // units[at])
            dims.append((count, stride // units[at] * inner[at][1]))
        results.append(tuple(dims))
    carries = any(index >= size for index, (size, _) in zip(reach, inner, strict=True))
    return None if carries else (start, results)
