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
from jax_nki.ir.dtypes import DType, bfloat16, float32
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


def is_better_transposed(shape2d: Shape2D) -> bool:
    """Whether so few long rows would leave the engines idle, though they do not crowd SBUF."""
    rows, columns = shape2d
    is_long = columns >= tuning.LONG_ROW and columns % PARTITIONS == 0
    fits = partition_bytes(shape2d, float32) <= tuning.WIDE_BYTES
    return rows < tuning.FEW_PARTITIONS and is_long and fits and graph().target.chip.generation > 2


def is_tall(shape2d: Shape2D) -> bool:
    """Whether transposing a matrix would take many small instructions, one for each block."""
    return shape2d[0] > tuning.TALL_ROWS and shape2d[1] < tuning.TALL_COLUMNS


def ample_rows(size: int) -> int:
    """Enough rows for `size` elements to use every partition, with at most a tile in each row."""
    return max(PARTITIONS, size // tuning.TILE_ELEMENTS)


def _divisors(size: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(size) + 1) if size % d == 0]
    return sorted({*small, *(size // d for d in small)})


def least_divisor(size: int, least: float) -> int:
    """The first divisor of `size` from `least` up, or else `size`."""
    return next((d for d in _divisors(size) if d >= least), size)


def parts_for(rows: int, size: int, present: int = 1) -> int:
    """A divisor of `size` that, times `present`, gives about `rows` rows.

    It is the least that gives so many, unless another fills the blocks of rows better. One that
    leaves whole blocks in each part is preferred, since the engines can then transpose the parts.
    """
    divisors, fewest = _divisors(size), least_divisor(size, rows / present)
    if rows < PARTITIONS:
        return fewest

    def per_partition(parts: int) -> float:
        return ceil_div(present * parts, PARTITIONS) / parts

    near = [d for d in divisors if rows <= 2 * present * d <= 8 * rows]
    best = fewest if present * fewest == rows else min(near, key=per_partition, default=fewest)
    aligned = (d for d in divisors if size // d % PARTITIONS == 0 and 2 * present * d >= rows)
    return next((d for d in aligned if per_partition(d) <= 1.1 * per_partition(best)), best)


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
        if rows % PARTITIONS == 0:
            return with_more_rows((1, rows))
        widths = range(min(rows // PARTITIONS, tuning.TILE_ELEMENTS), 0, -1)
        columns = next(width for width in widths if rows % width == 0)
        return rows // columns, columns
    if not could_fit(rows * columns, bfloat16) and columns < tuning.DMA_ELEMENTS:
        run = least_divisor(rows, tuning.DMA_ELEMENTS / columns)  # In HBM, regrouping is free.
        if columns * run <= tuning.TILE_ELEMENTS:
            return rows // run, columns * run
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
    outer = parts_for(rows, first.shape[axis], first.extent(order[:at]))
    if outer in (1, first.shape[axis]):
        at += outer > 1
        return list(xs), order[:at], order[at:]
    return divide(xs, axis, outer), (*order[:at], new), order[at:]


def divide(xs: Sequence[Array], axis: int, outer: int) -> list[Array]:
    """Divides an axis of arrays of one shape. Its outer part, of this size, is a new last axis."""
    old = xs[0].shape
    shape = (*old[:axis], old[axis] // outer, *old[axis + 1 :], outer)
    return [Array(shape, x.node, _with_outer(x.order, axis, len(old))) for x in xs]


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
