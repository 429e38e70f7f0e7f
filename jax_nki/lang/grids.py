"""Tensors seen as grids of tiles, or of blocks of tiles. A grid is a view, and records nothing."""

from __future__ import annotations

import dataclasses
import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from jax_nki.ir.dtypes import DType, DTypeLike
from jax_nki.ir.enums import SBUF, RegionLike
from jax_nki.ir.errors import KernelError, KernelIndexError
from jax_nki.ir.instructions.dma import TRANSPOSE_AXES
from jax_nki.ir.values import Guard, Index, Shape, View
from jax_nki.lang import indexing, memory
from jax_nki.lang.recorder import current
from jax_nki.lang.scalars import RunTimeInteger
from jax_nki.lang.tensor import NkiTensor


class GridError(KernelError, ValueError, TypeError):
    """A mistake with a grid, for which AWS documents either a `ValueError` or a `TypeError`."""


class _Axis(NamedTuple):
    """One dimension of the source, and the tiles selected along it.

    Attributes:
      tile: Elements in a whole tile; 0 for a leading dimension that is not tiled.
      step, tile_step: The strides between elements, and between tiles, in the storage.
      block: Tiles for each coordinate.
      is_open: Whether it still takes a coordinate, which an integer index uses up.
    """

    extent: int
    tile: int
    step: int
    tile_step: int
    selected: tuple[int, ...]
    block: int = 1
    is_open: bool = True

    @classmethod
    def whole(cls, extent: int, tile: int, step: int, tile_step: int | None = None) -> _Axis:
        size = max(tile, 1)
        return cls(extent, tile, step, tile_step or size * step, tuple(range(-(-extent // size))))

    @property
    def sizes(self) -> list[int]:
        size = max(self.tile, 1)
        return [min(size, self.extent - i * size) for i in self.selected]

    @property
    def cells(self) -> list[tuple[int, ...]]:
        return [self.selected[i : i + self.block] for i in range(0, len(self.selected), self.block)]

    def pattern(self, *, may_merge: bool) -> list[list[int]] | None:
        """The `[stride, count]` across tiles, if needed, and within one; None if there is none."""
        gaps = {b - a for a, b in itertools.pairwise(self.selected)} or {1}
        across, sizes = min(gaps) * self.tile_step, self.sizes
        if len(gaps) > 1:
            return None
        if not self.tile:
            return [[across, len(sizes)]] * self.is_open
        if len(sizes) == 1 or (may_merge and across == self.tile * self.step):
            return [[self.step, sum(sizes)]]
        return [[across, len(sizes)], [self.step, self.tile]] if sizes[-1] == self.tile else None


@dataclasses.dataclass(frozen=True, repr=False)
class NkiGrid:
    """A selection of tiles, from `nl.tiles` or `nl.blocks`. Indexing it gives another."""

    _source: NkiTensor
    _axes: tuple[_Axis, ...]

    @property
    def shape(self) -> Shape:
        """How many coordinates each dimension that can still be indexed has."""
        return tuple(len(axis.cells) for axis in self._axes if axis.is_open)

    @property
    def tile_shape(self) -> Shape:
        return tuple(axis.tile for axis in self._axes if axis.tile)

    @property
    def element_shape(self) -> Shape:
        """How many elements are selected along each dimension of the source."""
        return tuple(sum(axis.sizes) for axis in self._kept)

    @property
    def index_step_elements(self) -> Shape:
        """How many elements of the source one step of each coordinate moves on."""
        steps = []
        for axis in (axis for axis in self._axes if axis.is_open):
            first, *others = (cell[0] for cell in axis.cells)
            steps.append((others[0] - first if others else axis.block) * max(axis.tile, 1))
        return tuple(steps)

    @property
    def dtype(self) -> DType:
        return self._source.dtype

    @property
    def buffer(self) -> RegionLike:
        return self._source.buffer

    @property
    def is_remainder(self) -> bool:
        """Whether a selected tile is cut short by the edge of the source."""
        return any(axis.sizes[-1] < axis.tile for axis in self._axes)

    @property
    def is_data_representable(self) -> bool:
        return self._pattern() is not None

    @property
    def data(self) -> NkiTensor:
        """The selection as a tensor. A tile's rows come first, and then the rows of tiles."""
        pattern = self._pattern()
        if pattern is None:
            raise GridError(
                f"no access pattern covers {self!r}, whose tiles are unequal or unevenly spaced; "
                "take its whole tiles and its remainder separately"
            )
        return self._source.ap(pattern, sum(x.selected[0] * x.tile_step for x in self._axes))

    @property
    def _kept(self) -> list[_Axis]:
        return [axis for axis in self._axes if axis.tile or axis.is_open]

    def _pattern(self) -> list[list[int]] | None:
        rows = next(i for i, axis in enumerate(self._axes) if axis.tile)
        parts = [axis.pattern(may_merge=i != rows) for i, axis in enumerate(self._axes)]
        if None in parts:
            return None
        pairs = [pair for part in parts for pair in part or ()]
        partitions = sum(len(part or ()) for part in parts[: rows + 1]) - 1
        return [pairs.pop(partitions), *pairs]

    def __getitem__(self, key: object) -> Self:
        keys = list(key) if isinstance(key, tuple) else [key]
        open_axes = [i for i, axis in enumerate(self._axes) if axis.is_open]
        if ellipses := [i for i, each in enumerate(keys) if each is ...]:
            keys[ellipses[0] : ellipses[0] + 1] = [slice(None)] * (len(open_axes) - len(keys) + 1)
        if len(keys) > len(open_axes):
            raise KernelIndexError(f"{len(keys)} indices for {self!r}; give one for each dimension")
        source, axes = self._source._ir, list(self._axes)
        for i, each in zip(open_axes, keys, strict=False):
            if isinstance(each, NkiTensor) and each.size > 1:
                source, axes[i] = self._gathering(source, i, each)
            elif isinstance(each, NkiTensor | RunTimeInteger):
                source, axes[i] = self._at_run_time(source, i, each)
            else:
                axes[i] = self._selecting(axes[i], each)
        return type(self)(NkiTensor._of(source), tuple(axes))

    def _selecting(self, axis: _Axis, key: object) -> _Axis:
        cells = axis.cells
        if isinstance(key, slice):
            chosen = cells[key] if (key.step or 1) > 0 else []
        elif isinstance(key, numbers.Integral):
            chosen = [cells[int(key)]] if -len(cells) <= int(key) < len(cells) else []
        else:
            raise GridError(
                f"a grid's index is {key!r}; pass an int, a slice, an NkiScalar or an integer tile"
            )
        if not chosen:
            raise KernelIndexError(f"{key!r} picks nothing of {self!r}; stay inside its shape")
        return axis._replace(selected=sum(chosen, ()), is_open=isinstance(key, slice))

    def _at_run_time(self, source: View, dim: int, key: object) -> tuple[View, _Axis]:
        """Selects the first coordinate of `dim`, and moves the source on by `key` of them.

        One pattern serves every coordinate, so a last one that is cut short is out of bounds.
        """
        axis = self._axes[dim]
        sizes = [axis._replace(selected=cell).sizes for cell in axis.cells]
        cells = axis.cells[: sizes.count(sizes[0])]
        gaps = {b - a for pair in itertools.pairwise(cells) for a, b in zip(*pair, strict=True)}
        if len(gaps) > 1:
            raise GridError(f"the tiles of {self!r} are unevenly spaced; index it with an int")
        stride = max(gaps, default=1) * axis.tile_step
        if source.tensor.on_chip and stride >= source.strides[0] and len(cells) > 1:
            current().forbid(indexing.DYNAMIC_PARTITION)
        position = indexing.index_source(key, "a grid's index")
        index = indexing.with_index(source, Index(position, stride))
        guards = (*source.guards, Guard(position, dim, 1, len(cells)))
        moved = dataclasses.replace(source, index=index, guards=guards)
        return moved, axis._replace(selected=cells[0], is_open=False)

    def _gathering(self, source: View, dim: int, key: NkiTensor) -> tuple[View, _Axis]:
        """Selects one tile, made of the rows of the source that a column of indices names."""
        axis, rows = self._axes[dim], key.shape[0]
        if dim != len(self._axes) - len(self.tile_shape) or key.size != rows:
            raise GridError(
                f"index {dim} of {self!r} is {key!r}; a tile of several indices must be one "
                "column, and can pick only rows"
            )
        like = dataclasses.replace(source, shape=(rows,), strides=(axis.step,))
        index = indexing.pattern_index(like, None, key, 0, axis.step, axis.extent)
        first = axis.selected[0] * axis.tile_step
        indexed = dataclasses.replace(
            source, offset=source.offset + first, index=indexing.with_index(source, index)
        )
        return indexed, _Axis.whole(rows, rows, axis.step)._replace(is_open=False)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {list(self.shape)} of {list(self.tile_shape)} tiles>"


class NkiTileGrid(NkiGrid):
    """A grid whose coordinates count tiles."""


class NkiBlockGrid(NkiGrid):
    """A grid whose coordinates count blocks of `block_shape` tiles."""

    @property
    def block_shape(self) -> Shape:
        return tuple(axis.block for axis in self._axes if axis.tile)


def _checked(name: str, shape: Any, lowest_rank: int, highest_rank: float = math.inf) -> Shape:
    if (
        not isinstance(shape, tuple)
        or not lowest_rank <= len(shape) <= highest_rank
        or not all(type(size) is int and size > 0 for size in shape)
    ):
        most = "" if highest_rank == math.inf else f" and at most {highest_rank}"
        raise GridError(
            f"{name} is {shape!r}; pass a tuple of at least {lowest_rank}{most} positive ints"
        )
    return shape


def _padded(tile_shape: Any, rank: int) -> Shape:
    """`tile_shape`, after a 0 for each leading dimension."""
    return (0,) * (rank - len(_checked("tile_shape", tile_shape, 2, rank))) + tile_shape


def _retiled(grid: NkiGrid, tile_shape: Any) -> NkiTileGrid:
    source, axes = grid._source, []
    offset = sum(axis.selected[0] * axis.tile_step for axis in grid._axes)
    for axis, tile in zip(grid._kept, _padded(tile_shape, len(grid._kept)), strict=True):
        pattern = axis._replace(is_open=True).pattern(may_merge=True)
        if pattern is not None and len(pattern) == 1:
            axes.append(_Axis.whole(pattern[0][1], tile, pattern[0][0]))
        elif tile == axis.tile:
            axes.append(axis._replace(block=1, is_open=True))
            offset -= axis.selected[0] * axis.tile_step
        else:
            raise GridError(
                f"the elements of {grid!r} are not evenly spaced, so it cannot be cut into "
                f"{tile_shape}; retile it one tile at a time"
            )
    return NkiTileGrid(source.ap([[source.strides[0], 1], [1, 1]], offset), tuple(axes))


def tiles(source: NkiTensor | NkiGrid, tile_shape: Shape | None = None) -> NkiTileGrid:
    """`source` as a grid of tiles. Those at its far edges are cut short."""
    if isinstance(source, NkiGrid):
        if tile_shape is not None:
            return _retiled(source, tile_shape)
        if isinstance(source, NkiTileGrid):
            return source
        axes = (x._replace(block=1, is_open=x.is_open or x.tile > 0) for x in source._axes)
        return NkiTileGrid(source._source, tuple(axes))
    if not isinstance(source, NkiTensor) or source.is_indirect():
        raise GridError(f"source is {source!r}; pass a grid, or a tensor with no run-time index")
    sizes = _padded(tile_shape, source.ndim)
    if memory.is_on_chip(source.buffer) and not sizes[0]:
        raise GridError(f"tile_shape is {tile_shape}; on chip give it all {source.ndim} dimensions")
    return NkiTileGrid(source, tuple(map(_Axis.whole, source.shape, sizes, source.strides)))


def blocks(
    source: NkiTensor | NkiGrid, tile_shape: Shape | None = None, block_shape: Shape | None = None
) -> NkiBlockGrid:
    """`source` as a grid of blocks, each of `block_shape` tiles."""
    grid = tiles(source, tile_shape)
    rank = len(grid.tile_shape)
    counts = iter(_checked("block_shape", block_shape, rank, rank))
    axes = (x._replace(block=next(counts), is_open=True) if x.tile else x for x in grid._axes)
    return NkiBlockGrid(grid._source, tuple(axes))


def alloc_tiles(
    tile_shape: Shape,
    element_shape: Shape,
    buffer: RegionLike,
    dtype: DTypeLike,
    address: tuple[int, int] | None = None,
    name: str = "",
) -> NkiTileGrid:
    """A grid over a new tensor. On chip, its rows of tiles lie side by side in the partitions."""
    sizes = _padded(tile_shape, len(_checked("element_shape", element_shape, 2)))
    if memory.is_hbm(buffer):
        return tiles(memory.ndarray(element_shape, dtype, buffer, name, address), tile_shape)
    rows = len(sizes) - len(tile_shape)
    # Each partition has room for whole tiles. The rows of tiles take the place of the rows.
    room = [-(-n // (t or 1)) * (t or 1) for n, t in zip(element_shape, sizes, strict=True)]
    room[rows] //= sizes[rows]
    width = math.prod(room)
    axes = []
    for dim, (extent, tile) in enumerate(zip(element_shape, sizes, strict=True)):
        step = math.prod(room[dim + 1 :])
        axes.append(_Axis.whole(extent, tile, *((width, step) if dim == rows else (step,))))
    shape = (min(sizes[rows], element_shape[rows]), width)
    return NkiTileGrid(memory.ndarray(shape, dtype, buffer, name, address), tuple(axes))


def alloc_blocks(
    tile_shape: Shape,
    block_shape: Shape,
    element_shape: Shape,
    buffer: RegionLike,
    dtype: DTypeLike,
    address: tuple[int, int] | None = None,
    name: str = "",
) -> NkiBlockGrid:
    """`alloc_tiles`, grouped into blocks."""
    grid = alloc_tiles(tile_shape, element_shape, buffer, dtype, address, name)
    return blocks(grid, None, block_shape)


def _transposed(shape: Shape, order: Sequence[int] | None, rank: int) -> Shape:
    """`shape` with its last `rank` dimensions in `order`."""
    if order is None:
        return shape
    return shape[:-rank] + tuple(shape[-rank:][dim] for dim in order)


def empty_like(
    x: NkiTensor | NkiGrid,
    dtype: DTypeLike | None = None,
    buffer: RegionLike | None = None,
    name: str = "",
    transpose_axes: Shape | None = None,
    address: tuple[int, int] | None = None,
) -> Any:
    """A new tensor or grid like `x`, whose contents are undefined.

    With `transpose_axes`, it is what `nisa.dma_transpose` of `x` fills, in SBUF.
    """
    if not isinstance(x, NkiTensor | NkiGrid):
        raise GridError(f"empty_like: x must be a tensor or a grid, not {x!r}")
    dtype, buffer = dtype or x.dtype, buffer or x.buffer
    rank = len(x.tile_shape if isinstance(x, NkiGrid) else x.shape)
    if transpose_axes is not None and (
        transpose_axes != TRANSPOSE_AXES.get(rank) or buffer != SBUF
    ):
        raise GridError(
            f"empty_like: transpose_axes is {transpose_axes!r} for {x!r}; pass buffer=nl.sbuf, and "
            f"the one of {', '.join(map(str, TRANSPOSE_AXES.values()))} that has its rank"
        )
    if isinstance(x, NkiTensor):
        shape = _transposed(x.shape, transpose_axes, rank)
        return memory.ndarray(shape, dtype, buffer, name, address)
    tile_shape, element_shape, counts, are_open = (
        _transposed(each, transpose_axes, rank)
        for each in (
            x.tile_shape,
            x.element_shape,
            tuple(axis.block for axis in x._kept),
            tuple(axis.is_open for axis in x._kept),
        )
    )
    fresh = alloc_tiles(tile_shape, element_shape, buffer, dtype, address, name)
    axes = (
        axis._replace(block=count, is_open=bool(is_open))
        for axis, count, is_open in zip(fresh._axes, counts, are_open, strict=True)
    )
    return type(x)(fresh._source, tuple(axes))
