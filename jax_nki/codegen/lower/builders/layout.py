"""Chooses which of an array's axes lie in the rows of its matrix, and which in the columns.

A wide matrix, with few rows, leaves partitions idle and fills the rest. A tall one, with few
columns, takes many small instructions.
"""

import math
from collections.abc import Sequence

from jax_nki.codegen import tuning
from jax_nki.codegen.graph import Array, graph
from jax_nki.codegen.graph.shapes import Axes, Shape, Shape2D, long_axes, partition_bytes
from jax_nki.ir.chips import PARTITIONS
from jax_nki.ir.dtypes import DType, float32
from jax_nki.kernels.lib.ranges import ceil_div


def could_fit(size: int, dtype: DType) -> bool:
    """Whether SBUF could hold so many elements, if they were spread over all its partitions."""
    return size * dtype.itemsize <= graph().budget.large_bytes * PARTITIONS


def lacks_rows(shape2d: Shape2D, dtype: DType) -> bool:
    """Whether a matrix that could fit in SBUF would crowd it, with most partitions idle."""
    is_crowding = partition_bytes(shape2d, dtype) > tuning.WIDE_BYTES
    return is_crowding and 2 * shape2d[0] < PARTITIONS and could_fit(shape2d[0] * shape2d[1], dtype)


def is_wide(shape2d: Shape2D, dtype: DType) -> bool:
    """Whether a matrix lacks rows, and SBUF has room for the copy that would give it more."""
    return lacks_rows(shape2d, dtype) and could_fit(2 * shape2d[0] * shape2d[1], dtype)


def is_tall(shape2d: Shape2D) -> bool:
    """Whether transposing a matrix would take many small instructions, one for each block."""
    return shape2d[0] > tuning.TALL_ROWS and shape2d[1] < tuning.TALL_COLUMNS


def ample_rows(size: int) -> int:
    """Enough rows for `size` elements to use every partition, with at most a tile in each row."""
    return max(PARTITIONS, size // tuning.TILE_ELEMENTS)


def _divisors(size: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(size) + 1) if size % d == 0]
    return sorted({*small, *(size // d for d in small)})


def parts_for(rows: int, size: int, present: int = 1) -> int:
    """A divisor of `size` that, times `present`, gives about `rows` rows.

    It is the least that gives so many, unless one nearby fills the blocks of rows better.
    """
    divisors = _divisors(size)
    fewest = next((d for d in divisors if present * d >= rows), size)
    if rows < PARTITIONS or present * fewest == rows:
        return fewest
    near = [d for d in divisors if rows <= 2 * present * d <= 8 * rows]
    return min(near, key=lambda d: ceil_div(present * d, PARTITIONS) / d, default=fewest)


def with_more_rows(shape2d: Shape2D) -> Shape2D:
    """The same elements, with each row divided so that all partitions are used."""
    rows, columns = shape2d
    parts = parts_for(ample_rows(rows * columns), columns, rows)
    return rows * parts, columns // parts


def default_split(order: Axes) -> tuple[Axes, Axes]:
    """Puts the last axis in the columns. A vector is one column, as the tensor engine wants it."""
    return (order[:-1], order[-1:]) if len(order) > 1 else (order, ())


def split_of(x: Array) -> tuple[Axes, Axes]:
    """The axes in the node's rows and in its columns, or the default if a row ends mid-axis."""
    for at in range(len(x.order) + 1):
        if x.extent(x.order[:at]) == x.node.rows:
            return x.order[:at], x.order[at:]
    return default_split(x.order)


def default_layout(shape: Shape) -> Shape2D:
    """The matrix that holds an array of this shape, unless an operation needs another."""
    rows, columns = (math.prod(shape[a] for a in axes) for axes in default_split(long_axes(shape)))
    if columns == 1 and rows > tuning.LONG_VECTOR:  # DMA is quicker with rows of many elements.
        widths = range(min(rows // PARTITIONS, tuning.TILE_ELEMENTS), 0, -1)
        columns = next(width for width in widths if rows % width == 0)
        return rows // columns, columns
    shape2d = rows, columns
    return with_more_rows(shape2d) if is_wide(shape2d, float32) else shape2d


def cut(xs: Sequence[Array], order: Axes, rows: int) -> tuple[list[Array], Axes, Axes]:
    """Splits `order` so that the leading axes make about `rows` rows, dividing an axis if need be.

    Returns:
      `xs`, which have one shape, with the outer part of a divided axis as a new last axis; then the
      axes for the rows; then those for the columns.
    """
    first = xs[0]
    at = next((i for i in range(len(order)) if first.extent(order[: i + 1]) > rows), len(order))
    if at == len(order) or first.extent(order[:at]) == rows:
        return list(xs), order[:at], order[at:]
    axis, new = order[at], len(first.shape)
    size = first.shape[axis]
    outer = parts_for(rows, size, first.extent(order[:at]))
    if outer in (1, size):
        at += outer > 1
        return list(xs), order[:at], order[at:]
    shape = (*first.shape[:axis], size // outer, *first.shape[axis + 1 :], outer)
    divided = [Array(shape, x.node, _with_outer(x.order, axis, new)) for x in xs]
    return divided, (*order[:at], new), order[at:]


def _with_outer(order: Axes, axis: int, outer: int) -> Axes:
    return tuple(each for a in order for each in ((outer, a) if a == axis else (a,)))


def choose_layout(xs: Sequence[Array], rows: Axes, columns: Axes) -> tuple[list[Array], Axes, Axes]:
    """Chooses the axes for the rows and the columns of `xs`, and returns them as `cut` does.

    It keeps the requested split, unless that would leave most partitions idle or make many tiny
    tiles. Then it reuses the layout of `xs[0]`, or divides an axis to fill the partitions.
    """
    first = xs[0]
    shape2d, present = (first.extent(rows), first.extent(columns)), first.node.rows
    size = shape2d[0] * shape2d[1]
    grows_tall = is_tall(shape2d) and first.node.columns > shape2d[1]
    if not grows_tall and not is_wide(shape2d, float32):
        return list(xs), rows, columns
    kept = present, size // present
    is_sound = not is_tall(kept) and not is_wide(kept, float32)
    if not (is_sound or grows_tall) and partition_bytes(shape2d, float32) <= tuning.CROWDED_BYTES:
        return list(xs), rows, columns
    return cut(xs, rows + columns, present if is_sound else ample_rows(size))
