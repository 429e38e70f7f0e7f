"""The geometry of tiles: which part of a matrix, and where it lies in memory."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax_nki.codegen.graph import AccessPattern, Shape2D, block_height, coalesce, length
from jax_nki.ir.dtypes import DType


class Tile(NamedTuple):
    """`height` partitions of each of `blocks` blocks of rows, and `width` columns of those."""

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


class Box(NamedTuple):
    """The positions from `start` of a walk that `dims` visits from `offset`."""

    start: int
    offset: int
    dims: AccessPattern


def boxes(dims: AccessPattern, start: int, stop: int, most_dims: int) -> Iterator[Box]:
    """Positions `start` to `stop` of a walk, as few walks of at most `most_dims` dimensions."""
    (_, stride), inner = dims[0], dims[1:]
    size, at = length(inner), start
    while at < stop:
        outer, within = divmod(at, size)
        whole = 0 if within or len(dims) > most_dims else (stop - at) // size
        if whole:
            yield Box(at, outer * stride, coalesce(((whole, stride), *inner)))
            at += whole * size
            continue
        base = outer * size
        at = min(stop, base + size)
        for box in boxes(inner, within, at - base, most_dims):
            yield Box(base + box.start, outer * stride + box.offset, box.dims)


@dataclasses.dataclass(slots=True)
class TileView:
    """Part of an on-chip tensor: `height` partitions from `top`, and a walk along each.

    The patch of a tile has two dimensions, for its blocks and its columns.
    """

    tensor: Any
    dtype: DType
    height: int
    offset: int
    dims: AccessPattern
    top: int = 0
    _view: Any = None

    @property
    def view(self) -> Any:
        """The patch as an operand."""
        if self._view is None:
            self._view = self.shaped(coalesce(self.dims))
        return self._view

    def shaped(self, dims: AccessPattern) -> Any:
        """The patch as an operand with just these dimensions."""
        tensor, dtype = self.tensor, self.dtype
        pitch = tensor.shape[1] * tensor.dtype.itemsize // dtype.itemsize
        pattern = [(pitch, self.height), *((stride, count) for count, stride in dims)]
        offset = self.top * pitch + self.offset
        return tensor.ap(pattern, offset, dtype=None if dtype is tensor.dtype else dtype)

    @property
    def elements(self) -> int:
        return math.prod(count for count, _ in self.dims)

    def walk(self, offset: int, dims: AccessPattern) -> TileView:
        return TileView(self.tensor, self.dtype, self.height, self.offset + offset, dims, self.top)

    def part(self, dim: int, start: int, count: int) -> TileView:
        stride = self.dims[dim][1]
        return self.walk(start * stride, (*self.dims[:dim], (count, stride), *self.dims[dim + 1 :]))

    def block(self, index: int) -> TileView:
        return self.part(0, index, 1)

    def columns(self, start: int, count: int) -> TileView:
        return self.part(1, start, count)

    def partitions(self, start: int, count: int) -> TileView:
        return TileView(self.tensor, self.dtype, count, self.offset, self.dims, self.top + start)

    def typed(self, dtype: DType) -> TileView:
        return TileView(self.tensor, dtype, self.height, self.offset, self.dims, self.top)

    def stretched(self, tile: Tile) -> TileView:
        """Repeats a single block or column to fill `tile`."""
        (blocks, apart), (width, step) = self.dims
        if (blocks, width) == (tile.blocks, tile.width):
            return self
        dims = (tile.blocks, apart * (blocks > 1)), (tile.width, step * (width > 1))
        return self.walk(0, dims)
