"""Chooses which of an array's axes lie in the rows of its matrix, and which in the columns.

A wide matrix, with few rows, leaves partitions idle and fills the rest. A tall one, with few
columns, takes many small instructions.
"""

from __future__ import annotations

import math

from jax_nki.codegen import tuning
from jax_nki.codegen.graph import graph
from jax_nki.codegen.graph.shapes import Shape2D, partition_bytes
from jax_nki.ir.chips import PARTITIONS
from jax_nki.ir.dtypes import DType


def could_fit(size: int, dtype: DType) -> bool:
    """Whether SBUF could hold so many elements, if they were spread over all its partitions."""
    return size * dtype.itemsize <= graph().budget.large_bytes * PARTITIONS


def lacks_rows(shape2d: Shape2D, dtype: DType) -> bool:
    """Whether a matrix that could fit in SBUF would crowd it, with most partitions idle."""
    is_crowding = (
        partition_bytes(shape2d, dtype) > tuning.WIDE_BYTES and 2 * shape2d[0] < PARTITIONS
    )
    return is_crowding and could_fit(shape2d[0] * shape2d[1], dtype)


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
    return min(near, key=lambda d: -(-present * d // PARTITIONS) / d, default=fewest)


def with_more_rows(shape2d: Shape2D) -> Shape2D:
    """The same elements, with each row divided so that all partitions are used."""
    rows, columns = shape2d
    parts = parts_for(ample_rows(rows * columns), columns, rows)
    return rows * parts, columns // parts
