"""Moves tiles and matrices between HBM and SBUF, and between partitions."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax_nki.codegen.emit.memory import TILE_ELEMENTS, Buffer, Memory, Scratch
from jax_nki.codegen.emit.tiles import Box, Tile, TileView, boxes, tiles_of
from jax_nki.codegen.graph import AccessPattern, block_height, coalesce, length
from jax_nki.ir import dtypes
from jax_nki.ir.chips import MOVING_COLUMNS, SATURATING_BYTES
from jax_nki.lang.nki import isa as nisa
from jax_nki.lang.nki import language as nl

ONE_ELEMENT = Tile(0, 1, 1, 0, 1)
_VECTOR_TRANSPOSE = 32  # The side of the largest square that the vector engine transposes.


def hbm_view(
    buffer: Buffer, offset: int, dims: AccessPattern, shift: TileView | None = None
) -> Any:
    """A walk over a matrix in HBM, moved on by `shift` elements at run time."""
    tensor, pattern = buffer.storage.tensor, [(stride, count) for count, stride in dims]
    dtype = None if buffer.dtype is tensor.dtype else buffer.dtype
    if shift is None:
        return tensor.ap(pattern, buffer.offset + offset, dtype=dtype)
    elements = tensor.reshape((tensor.size, 1))
    return elements.ap(pattern, buffer.offset + offset, scalar_offset=shift.view, dtype=dtype)


class Window(NamedTuple):
    """A matrix that is a strided walk over another, in HBM."""

    buffer: Buffer
    offset: int
    row_dims: AccessPattern
    column_dims: AccessPattern
    shift: TileView | None = None

    @classmethod
    def whole(cls, buffer: Buffer) -> Window:
        rows, columns = buffer.shape2d
        return cls(buffer, 0, ((rows, columns),), ((columns, 1),))

    def load(self, tile: Tile, patch: TileView) -> None:
        for part, view in self._pieces(tile, patch):
            nisa.dma_copy(dst=part.view, src=view)

    def store(self, tile: Tile, patch: TileView) -> None:
        for part, view in self._pieces(tile, patch):
            nisa.dma_copy(dst=view, src=part.view)

    def _pieces(self, tile: Tile, patch: TileView) -> Iterator[tuple[TileView, Any]]:
        """The parts of a tile that one DMA each can move, with their places in HBM."""
        spans = list(boxes(self.column_dims, tile.left, tile.left + tile.width, 2))
        for band, rows in self._bands(tile, patch):
            for span in spans:
                part = band.columns(span.start - tile.left, length(span.dims))
                offset = self.offset + rows.offset + span.offset
                dims = (rows.dims[0], *coalesce(rows.dims[1:] + span.dims))
                yield part, hbm_view(self.buffer, offset, dims, self.shift)

    def _bands(self, tile: Tile, patch: TileView) -> Iterator[tuple[TileView, Box]]:
        height = block_height(length(self.row_dims))
        if len(self.row_dims) == 1:
            stride = self.row_dims[0][1]
            dims = (tile.height, stride), (tile.blocks, height * stride)
            yield patch, Box(0, tile.block * height * stride, dims)
            return
        for block in range(tile.blocks):
            top = (tile.block + block) * height
            for box in boxes(self.row_dims, top, top + tile.height, 2):
                yield patch.block(block).partitions(box.start - top, length(box.dims)), box


def copy_patch(dst: TileView, src: TileView) -> None:
    """Bit for bit if the dtypes agree, which the scalar engine would not promise."""
    nisa.tensor_copy(dst=dst.view, src=src.view, engine=nisa.vector_engine)


def read(buffer: Buffer, tile: Tile, scratch: Scratch) -> TileView:
    """A tile of a matrix, where it lies if that is in SBUF."""
    if buffer.on_chip:
        return buffer.patch(tile)
    patch = scratch.tile(tile, buffer.dtype)
    Window.whole(buffer).load(tile, patch)
    return patch


def write(buffer: Buffer, tile: Tile, patch: TileView) -> None:
    if buffer.on_chip:
        copy_patch(buffer.patch(tile), patch)
    else:
        Window.whole(buffer).store(tile, patch)


@contextlib.contextmanager
def writing(buffer: Buffer, tile: Tile, memory: Memory) -> Iterator[TileView]:
    """Where to compute a tile of a matrix."""
    if buffer.on_chip:
        yield buffer.patch(tile)
        return
    with Scratch(memory) as scratch:
        yield (patch := scratch.tile(tile, buffer.dtype))
        write(buffer, tile, patch)


def read_columns(src: Buffer, offset: int, dims: AccessPattern, tile: Tile, dst: TileView) -> None:
    """Fills `dst` with a tile of a walk over the columns of `src`."""
    if not src.on_chip:
        Window(src, offset, (src.shape2d,), dims).load(tile, dst)
        return
    rows = src.patch(tile._replace(left=offset))
    for box in boxes(dims, tile.left, tile.left + tile.width, 3):
        part = dst.columns(box.start - tile.left, length(box.dims))
        copy_patch(part, rows.walk(box.offset, (rows.dims[0], *box.dims)))


def copy_matrix(dst: Buffer, src: Buffer) -> None:
    """Copies the elements in row-major order, whatever the two frames."""
    if dst.on_chip and (not src.on_chip or src.shape2d == dst.shape2d):
        source = src._replace(shape2d=dst.shape2d)
        for tile in tiles_of(dst.shape2d, dst.size):
            if src.on_chip:
                copy_patch(dst.patch(tile), src.patch(tile))
            else:
                Window.whole(source).load(tile, dst.patch(tile))
    elif src.on_chip and not dst.on_chip:
        for tile in tiles_of(src.shape2d, src.size):
            write(dst._replace(shape2d=src.shape2d), tile, src.patch(tile))
    else:
        copy_run(dst, 0, src, 0, src.size)


def copy_run(dst: Buffer, to: int, src: Buffer, start: int, count: int) -> None:
    """Copies `count` consecutive elements by DMA, in as few pieces as the partitions allow."""
    stop = start + count
    while start < stop:
        sides = ((dst, to), (src, start))
        runs = [_longest_run(*side) for side in sides]
        grain = math.lcm(*(each for _, each in runs))
        size = min(stop - start, *(most for most, _ in runs))
        if size >= grain:
            size -= size % grain
        else:  # Whole rows on one side at most, and part of a row on the other.
            widest, narrowest = max(each for _, each in runs), min(each for _, each in runs)
            size = min(size, widest)
            size -= size % narrowest if size > narrowest else 0
        nisa.dma_copy(dst=_run_view(dst, to, size), src=_run_view(src, start, size))
        to, start = to + size, start + size


def _longest_run(buffer: Buffer, start: int) -> tuple[int, int]:
    """How many elements from `start` one operand can hold, and in what steps beyond one row."""
    if not buffer.on_chip:
        return buffer.size - start, 1
    rows, columns = buffer.shape2d
    row, column = divmod(start, columns)
    if column:
        return columns - column, 1
    height = block_height(rows)
    return (height - row % height) * columns, columns


def _run_view(buffer: Buffer, start: int, size: int) -> Any:
    if not buffer.on_chip:
        return hbm_view(buffer, start, ((size, 1),))
    rows, columns = buffer.shape2d
    row, column = divmod(start, columns)
    block, top = divmod(row, block_height(rows))
    tile = Tile(block, 1, 1, column, min(size, columns))
    return buffer.patch(tile).partitions(top, max(1, size // columns)).view


def update_window(window: Window, update: Buffer, memory: Memory) -> None:
    for tile in tiles_of(update.shape2d, update.size if update.on_chip else TILE_ELEMENTS):
        with Scratch(memory) as scratch:
            window.store(tile, read(update, tile, scratch))


def transpose(dst: Buffer, src: Buffer, memory: Memory) -> None:
    height, side = block_height(src.shape2d[0]), block_height(dst.shape2d[0])
    # PSUM is written in whole words, so 16-bit blocks of odd height cannot lie side by side.
    together = MOVING_COLUMNS // height if src.dtype.itemsize == 4 or height % 2 == 0 else 1
    blocks, squares = min(together, MOVING_COLUMNS // side), 1
    if not src.on_chip:  # DMA is quicker with long runs.
        room = 4 * memory.tile_elements(3, TILE_ELEMENTS) // blocks
        squares = max(1, min(room, SATURATING_BYTES) // (side * src.dtype.itemsize))
    for wide in tiles_of(src.shape2d, squares * side, blocks):
        with memory.streaming(dst, src), Scratch(memory) as scratch:
            patch = read(src, wide, scratch)
            for left in range(0, wide.width, side):
                tile = wide._replace(left=wide.left + left, width=min(side, wide.width - left))
                top, rows = tile.block * height, tile.blocks * tile.height
                turned = Tile(tile.left // side, 1, tile.width, top, rows)
                with writing(dst, turned, memory) as result:
                    _transpose_tile(result, patch.columns(left, tile.width), tile, memory)


def _transpose_tile(dst: TileView, src: TileView, tile: Tile, memory: Memory) -> None:
    is_small = max(tile.height, tile.width) <= _VECTOR_TRANSPOSE and tile.blocks == 1
    # On trn1 the tensor engine's transpose spreads NaN and infinity.
    if is_small or nisa.get_nc_version() < nisa.nc_version.gen3:
        _transpose_on_vector_engine(dst, src, tile)
    else:
        with Scratch(memory) as scratch:
            _transpose_on_tensor_engine(dst, src, tile, scratch)


def _transpose_on_vector_engine(dst: TileView, src: TileView, tile: Tile) -> None:
    side = _VECTOR_TRANSPOSE
    for block in range(tile.blocks):
        for top in range(0, tile.height, side):
            for left in range(0, tile.width, side):
                height, width = min(side, tile.height - top), min(side, tile.width - left)
                nisa.nc_transpose(
                    dst=dst.partitions(left, width).columns(block * tile.height + top, height).view,
                    data=src.block(block).partitions(top, height).columns(left, width).view,
                    engine=nisa.vector_engine,
                )


def _transpose_on_tensor_engine(dst: TileView, src: TileView, tile: Tile, scratch: Scratch) -> None:
    """The engine takes floats. Other types pass as their bits, or if 8 bits wide, by value."""
    carrier = dtypes.float32 if src.dtype.itemsize == 4 else dtypes.bfloat16
    if src.dtype.itemsize == 1:
        copy_patch(wide := scratch.tile(tile, carrier), src)
        src = wide
    else:
        src, dst = src.typed(carrier), dst.typed(carrier)
    columns = tile.blocks * tile.height
    tensor = nl.ndarray((tile.width, columns), carrier, nl.psum)
    turned = TileView(tensor, carrier, tile.width, 0, ((1, columns), (columns, 1)))
    for block in range(tile.blocks):
        part = turned.columns(block * tile.height, tile.height)
        nisa.nc_transpose(dst=part.view, data=src.block(block).view, engine=nisa.tensor_engine)
    copy_patch(dst, turned)
