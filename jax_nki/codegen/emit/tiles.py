"""The geometry of tiles: which part of a matrix, and where it lies in memory."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jax_nki.codegen.graph.shapes import AccessPattern, Shape2D, block_height, coalesce, length
from jax_nki.ir.dtypes import DType
from jax_nki.lang.tensor import NkiTensor


class Tile(NamedTuple):
    """A part of a matrix that one instruction can take.

    It has `height` rows of each of `blocks` blocks from `block`, and `width` columns from `left`.
    """

    block: int
    blocks: int
    height: int
    left: int
    width: int

    def within(self, shape2d: Shape2D, whole: Shape2D) -> Tile:
        """The part of a matrix of `shape2d` that broadcasts to this tile of `whole`."""
        tile = self if shape2d[0] == whole[0] else self._replace(block=0, blocks=1)
        return tile if shape2d[1] == whole[1] else tile._replace(left=0, width=1)


@functools.lru_cache(maxsize=1024)
def tiles_of(shape2d: Shape2D, elements: int, most_blocks: int | None = None) -> tuple[Tile, ...]:
    """Tiles of at most `elements` a partition that cover a matrix, in row-major order."""
    rows, columns = shape2d
    height = block_height(rows)
    full, rest = divmod(rows, height)
    step = most_blocks or max(1, elements // columns)
    bands = [(block, min(step, full - block), height) for block in range(0, full, step)]
    return tuple(
        Tile(*band, left, min(elements, columns - left))
        for band in bands + [(full, 1, rest)] * bool(rest)
        for left in range(0, columns, elements)
    )


def row_blocks(rows: int) -> tuple[Tile, ...]:
    """A tile of one column for each block of so many rows."""
    return tiles_of((rows, 1), 1)


class Piece(NamedTuple):
    """The part of an access pattern from position `start`, as an offset and a pattern."""

    start: int
    offset: int
    dims: AccessPattern


def split_pattern(dims: AccessPattern, start: int, stop: int, most_dims: int) -> Iterator[Piece]:
    """Covers positions `start` to `stop` with few patterns of at most `most_dims` dimensions."""
    (_, stride), inner = dims[0], dims[1:]
    size, at = length(inner), start
    while at < stop:
        outer, within = divmod(at, size)
        whole = 0 if within or len(dims) > most_dims else (stop - at) // size
        if whole:
            yield Piece(at, outer * stride, coalesce(((whole, stride), *inner)))
            at += whole * size
            continue
        base = outer * size
        at = min(stop, base + size)
        for piece in split_pattern(inner, within, at - base, most_dims):
            yield Piece(base + piece.start, outer * stride + piece.offset, piece.dims)


@dataclasses.dataclass(slots=True)
class TileView:
    """Part of an on-chip tensor: `height` partitions from `top`, and a pattern within each.

    The pattern of a tile has two dimensions, for its blocks and its columns.
    """

    tensor: NkiTensor
    dtype: DType
    height: int
    offset: int
    dims: AccessPattern
    top: int = 0
    _operand: NkiTensor | None = None

    @property
    def operand(self) -> NkiTensor:
        """The view as an operand of an instruction."""
        if self._operand is None:
            self._operand = self.shaped(coalesce(self.dims))
        return self._operand

    def shaped(self, dims: AccessPattern) -> NkiTensor:
        """The view as an operand with just these dimensions."""
        tensor, dtype = self.tensor, self.dtype
        pitch = tensor.shape[1] * tensor.dtype.itemsize // dtype.itemsize
        pattern = [(pitch, self.height), *((stride, count) for count, stride in dims)]
        offset = self.top * pitch + self.offset
        return tensor.ap(pattern, offset, dtype=None if dtype is tensor.dtype else dtype)

    @property
    def elements(self) -> int:
        return math.prod(count for count, _ in self.dims)

    def strided(self, offset: int, dims: AccessPattern) -> TileView:
        return TileView(self.tensor, self.dtype, self.height, self.offset + offset, dims, self.top)

    def part(self, dim: int, start: int, count: int) -> TileView:
        stride = self.dims[dim][1]
        dims = (*self.dims[:dim], (count, stride), *self.dims[dim + 1 :])
        return self.strided(start * stride, dims)

    def block(self, index: int) -> TileView:
        return self.part(0, index, 1)

    def columns(self, start: int, count: int) -> TileView:
        return self.part(1, start, count)

    def partitions(self, start: int, count: int) -> TileView:
        return TileView(self.tensor, self.dtype, count, self.offset, self.dims, self.top + start)

    def typed(self, dtype: DType) -> TileView:
        return TileView(self.tensor, dtype, self.height, self.offset, self.dims, self.top)

    def broadcast_to(self, tile: Tile) -> TileView:
        """Repeats a single block or column to fill `tile`."""
        (blocks, apart), (width, step) = self.dims
        if (blocks, width) == (tile.blocks, tile.width):
            return self
        dims = (tile.blocks, apart * (blocks > 1)), (tile.width, step * (width > 1))
        return self.strided(0, dims)


class Region(NamedTuple):
    """A part of a tile, counted from the tile's own corner."""

    partitions: range
    blocks: range
    columns: range

    def of(self, view: TileView) -> NkiTensor:
        partitions, blocks, columns = ((each.start, len(each)) for each in self)
        return view.partitions(*partitions).part(0, *blocks).columns(*columns).operand


class Matrix(NamedTuple):
    """A buffer of the plan, with this core's tensor for it."""

    tensor: NkiTensor
    on_chip: bool
    shape2d: Shape2D
    dtype: DType
    offset: int = 0

    @property
    def size(self) -> int:
        return self.shape2d[0] * self.shape2d[1]

    def view(self, tile: Tile) -> TileView:
        """Where a tile lies, if the matrix is in SBUF."""
        columns = self.shape2d[1]
        dims = (tile.blocks, columns), (tile.width, 1)
        offset = tile.block * columns + tile.left
        return TileView(self.tensor, self.dtype, tile.height, offset, dims)
