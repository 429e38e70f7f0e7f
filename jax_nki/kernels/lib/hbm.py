"""Addresses windows of HBM tensors, and copies, combines or fills long runs of their elements."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import nki.isa as nisa
import nki.language as nl

from .dtypes import DType, Shape, Tensor
from .integers import extremum
from .portable import dma_copy
from .ranges import PARTITIONS, as_slice, core_share, split
from .sbuf import load

Pattern = list[list[int]]  # An access pattern: a stride and a count for each dimension.

_TILE_COLUMNS = 2048  # Enough for a DMA to reach its full rate at any dtype.
_COPY_COLUMNS = 16384
_FILL_REPEATS = 1024


class Pointer(NamedTuple):
    """The start of a run of elements, or of a row-major matrix, in an HBM tensor.

    Attributes:
      offset, stride: The elements before the start, and those from one row to the next.
      position, dim: A run-time index along that dimension of the tensor, which moves the start.
      view_dtype: The dtype of the elements, if it is not the tensor's own.
    """

    tensor: Tensor
    offset: int = 0
    stride: int = 0
    position: Tensor | nisa.NkiScalar | None = None
    dim: int = 0
    view_dtype: DType | None = None

    def advanced(self, elements: int) -> Pointer:
        return self._replace(offset=self.offset + elements)

    def ap(self, pattern: Pattern, offset: int) -> Tensor:
        """The view that `tensor.ap` would give if the tensor began here."""
        return self.tensor.ap(
            pattern=pattern,
            offset=self.offset + offset,
            scalar_offset=self.position,
            indirect_dim=self.dim,
            dtype=self.view_dtype,
        )

    def window(self, rows: range, columns: range) -> Tensor:
        """The view `matrix[rows, columns]`."""
        pattern = [[self.stride, len(rows)], [1, len(columns)]]
        return self.ap(pattern, rows.start * self.stride + columns.start)


def indexed_rows(matrix: Tensor, indices: Tensor, columns: range) -> Tensor:
    """The view `matrix[indices, columns]`, where `indices` is a column of int32 in SBUF."""
    pattern = [[matrix.shape[1], indices.shape[0]], [1, len(columns)]]
    return matrix.ap(pattern, offset=columns.start, vector_offset=indices)


def load_entry(table: Tensor, index: Tensor | nisa.NkiScalar) -> Tensor:
    """Loads `table[index]` of a `table[entries, rows, columns]`, at a run-time index."""
    _, rows, columns = table.shape
    return load(Pointer(table, 0, columns, index).window(range(rows), range(columns)))


def load_row(table: Tensor, index: Tensor | nisa.NkiScalar, row: int, partitions: int) -> Tensor:
    """Loads `table[index, row]`, at a run-time index, into each of several partitions."""
    columns = table.shape[2]
    return load(Pointer(table, row * columns, 0, index).window(range(partitions), range(columns)))


def as_matrix(tensor: Tensor) -> Tensor:
    """A whole HBM tensor, with all but its last dimension merged."""
    return tensor.reshape((tensor.size // tensor.shape[-1], tensor.shape[-1]))


def fill_columns(matrix: Tensor, columns: range, value: float) -> None:
    """Sets some columns of a whole HBM matrix to `value`, by repeating one tile down its rows."""
    rows, stride = matrix.shape
    height = min(rows, PARTITIONS)
    for span in split(columns, _TILE_COLUMNS):
        tile = nl.ndarray((height, len(span)), matrix.dtype, buffer=nl.sbuf)
        nisa.memset(dst=tile, value=value)
        for repeats in split(rows // height, _FILL_REPEATS):
            pattern = [[stride, height], [height * stride, len(repeats)], [1, len(span)]]
            dma_copy(
                dst=matrix.ap(pattern, offset=repeats.start * height * stride + span.start),
                src=tile.ap([[len(span), height], [0, len(repeats)], [1, len(span)]]),
            )
        if rest := rows % height:
            dma_copy(dst=matrix[rows - rest :, as_slice(span)], src=tile[:rest, :])


def full(shape: Shape, value: float, width: int, in_sbuf: bool) -> Tensor:
    """A float32 tensor of `value`, in SBUF or in private HBM, where it is filled `width` wide."""
    tensor = nl.ndarray(shape, nl.float32, buffer=nl.sbuf if in_sbuf else nl.private_hbm)
    if in_sbuf:
        nisa.memset(dst=tensor, value=value)
    else:
        fill_columns(tensor.reshape((tensor.size // width, width)), range(width), value)
    return tensor


def _dense_tiles(size: int, most_columns: int) -> Iterator[tuple[Pattern, int]]:
    """The patterns and offsets of dense tiles that cover this core's share of `size` elements."""
    for run in split(core_share(size, PARTITIONS), PARTITIONS * most_columns):
        columns, left_over = divmod(len(run), PARTITIONS)
        if columns:
            yield [[columns, PARTITIONS], [1, columns]], run.start
        if left_over:
            yield [[left_over, 1], [1, left_over]], run.stop - left_over


def copy(dst: Pointer, src: Pointer, size: int) -> None:
    """Copies this core's share of `size` elements, casting them if the dtypes differ."""
    for tile in _dense_tiles(size, _COPY_COLUMNS):
        dma_copy(dst=dst.ap(*tile), src=src.ap(*tile))


def nki_operator(op: str) -> Any:
    return {"add": nl.add, "min": nl.minimum, "max": nl.maximum}[op]


def combine(dst: Pointer, first: Pointer, second: Pointer, size: int, op: str) -> None:
    """Sets this core's share of `dst` to `op(first, second)`, in float32 or in exact integers."""
    for tile in _dense_tiles(size, _TILE_COLUMNS):
        target, left, right = dst.ap(*tile), load(first.ap(*tile)), load(second.ap(*tile))
        result = nl.ndarray(target.shape, dtype=target.dtype, buffer=nl.sbuf)
        if op != "add" and target.dtype in (nl.int32, nl.uint32):
            extremum(result, left, right, op)
        else:
            nisa.tensor_tensor(dst=result, data1=left, data2=right, op=nki_operator(op))
        dma_copy(dst=target, src=result)
