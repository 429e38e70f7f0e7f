"""Places in HBM, and the streaming copies and reductions that the ring kernels share."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import nki.isa as nisa
import nki.language as nl

PARTITIONS = 128
_TILE_COLUMNS = 2048  # Enough for a DMA to reach its full rate, at any dtype that is reduced.
_COPY_COLUMNS = 16384


class Place(NamedTuple):
    """Where a run of elements, or a row-major matrix, starts in an HBM tensor.

    Attributes:
      offset, stride: In elements: to the start, and from one row of a matrix to the next.
      rank: A run-time index along `rank_dim` of the tensor, which moves the start.
      seen_as: The dtype of the elements, if it is not the tensor's own.
    """

    tensor: Any
    offset: int = 0
    stride: int = 0
    rank: Any = None
    rank_dim: int = 0
    seen_as: Any = None

    @property
    def dtype(self) -> Any:
        return self.tensor.dtype if self.seen_as is None else self.seen_as

    def advanced(self, elements: int) -> Place:
        return self._replace(offset=self.offset + elements)

    def ap(self, pattern: list[list[int]], offset: int) -> Any:
        return self.tensor.ap(
            pattern=pattern,
            offset=self.offset + offset,
            scalar_offset=self.rank,
            indirect_dim=self.rank_dim,
            dtype=self.seen_as,
        )

    def block(self, rows: range, columns: range) -> Any:
        pattern = [[self.stride, len(rows)], [1, len(columns)]]
        return self.ap(pattern, rows.start * self.stride + columns.start)


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


def pieces(span: range, size: int) -> list[range]:
    """`span` cut into ranges of `size`, of which the last may be shorter."""
    return [span[at : at + size] for at in range(0, len(span), size)]


def share(total: int, unit: int = 1, core: int | None = None) -> range:
    """A core's part of `range(total)`, cut at a multiple of `unit` if that leaves work for both."""
    core = nl.program_id(0) if core is None else core
    unit = unit if total > unit else 1
    size = ceil_div(total, nl.num_programs(0) * unit) * unit
    return range(total)[core * size : (core + 1) * size]


def item_bytes(dtype: Any) -> int:
    if dtype in (nl.float32, nl.int32, nl.uint32):
        return 4
    return 2 if dtype in (nl.bfloat16, nl.float16, nl.int16, nl.uint16) else 1


def is_float(dtype: Any) -> bool:
    return dtype in (nl.float32, nl.bfloat16, nl.float16)


def operator(op: str) -> Any:
    return {"add": nl.add, "min": nl.minimum, "max": nl.maximum}[op]


def _windows(size: int, most_columns: int) -> Iterator[tuple[list[list[int]], int]]:
    """The patterns and offsets of dense tiles that cover this core's share of `size` elements."""
    for piece in pieces(share(size, PARTITIONS), PARTITIONS * most_columns):
        columns, left_over = divmod(len(piece), PARTITIONS)
        if columns:
            yield [[columns, PARTITIONS], [1, columns]], piece.start
        if left_over:
            yield [[left_over, 1], [1, left_over]], piece.stop - left_over


def copy(dst: Place, src: Place, size: int) -> None:
    """Copies this core's share of `size` elements, casting if the dtypes differ."""
    for window in _windows(size, _COPY_COLUMNS):
        nisa.dma_copy(dst=dst.ap(*window), src=src.ap(*window))


def combine(dst: Place, first: Place, second: Place, size: int, op: str) -> None:
    """`dst = op(first, second)` for this core's share: in float32, or exactly in 32-bit ints."""
    for pattern, offset in _windows(size, _TILE_COLUMNS):
        shape = (pattern[0][1], pattern[1][1])
        result, left, right = (
            nl.ndarray(shape, dtype=place.dtype, buffer=nl.sbuf) for place in (dst, first, second)
        )
        nisa.dma_copy(dst=left, src=first.ap(pattern, offset))
        nisa.dma_copy(dst=right, src=second.ap(pattern, offset))
        nisa.tensor_tensor(dst=result, data1=left, data2=right, op=operator(op))
        nisa.dma_copy(dst=dst.ap(pattern, offset), src=result)
