"""Moves tiles and matrices between HBM and SBUF, and between partitions."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_nki.codegen import tuning
from jax_nki.codegen.emit.memory import Memory, Scratch
from jax_nki.codegen.emit.tiles import Matrix, Piece, Tile, TileView, split_pattern, tiles_of
from jax_nki.codegen.graph import ops
from jax_nki.codegen.graph.shapes import AccessPattern, block_height, coalesce, length
from jax_nki.ir import dtypes
from jax_nki.ir.chips import MOVING_COLUMNS, SATURATING_BYTES
from jax_nki.kernels.lib.portable import dma_copy
from jax_nki.kernels.lib.ranges import split
from jax_nki.lang.nki import isa as nisa
from jax_nki.lang.nki import language as nl
from jax_nki.lang.tensor import NkiTensor

ONE_ELEMENT = Tile(0, 1, 1, 0, 1)
_VECTOR_TRANSPOSE = 32  # The side of the largest square that the vector engine transposes.


def _hbm_operand(
    matrix: Matrix, offset: int, dims: AccessPattern, shift: NkiTensor | None = None
) -> NkiTensor:
    """An access pattern on a matrix in HBM, moved on by `shift` elements at run time."""
    tensor, pattern = matrix.tensor, [(stride, count) for count, stride in dims]
    dtype = None if matrix.dtype is tensor.dtype else matrix.dtype
    if shift is None:
        return tensor.ap(pattern, matrix.offset + offset, dtype=dtype)
    elements = tensor.reshape((tensor.size, 1))
    return elements.ap(pattern, matrix.offset + offset, scalar_offset=shift, dtype=dtype)


class HbmView(NamedTuple):
    """A strided view of a matrix in HBM, which is itself seen as a matrix."""

    matrix: Matrix
    offset: int
    row_dims: AccessPattern
    column_dims: AccessPattern
    shift: NkiTensor | None = None

    @classmethod
    def whole(cls, matrix: Matrix) -> HbmView:
        rows, columns = matrix.shape2d
        return cls(matrix, 0, ((rows, columns),), ((columns, 1),))

    @classmethod
    def of(cls, op: ops.Window, operands: Sequence[Matrix], scratch: Scratch) -> HbmView:
        """A window of the first of `operands`. A second is its run-time offset."""
        shift = read_scalar(operands[1], scratch) if operands[1:] else None
        return cls(operands[0], op.offset, op.row_dims, op.column_dims, shift)

    def load(self, tile: Tile, view: TileView) -> None:
        for part, place in self._pieces(tile, view):
            dma_copy(dst=part.operand, src=place)

    def store(self, tile: Tile, view: TileView) -> None:
        for part, place in self._pieces(tile, view):
            dma_copy(dst=place, src=part.operand)

    def _pieces(self, tile: Tile, view: TileView) -> Iterator[tuple[TileView, NkiTensor]]:
        """The parts of a tile that one DMA each can move, with their places in HBM."""
        spans = list(split_pattern(self.column_dims, tile.left, tile.left + tile.width, 2))
        for band, rows in self._bands(tile, view):
            for span in spans:
                part = band.columns(span.start - tile.left, length(span.dims))
                offset = self.offset + rows.offset + span.offset
                dims = (rows.dims[0], *coalesce(rows.dims[1:] + span.dims))
                yield part, _hbm_operand(self.matrix, offset, dims, self.shift)

    def _bands(self, tile: Tile, view: TileView) -> Iterator[tuple[TileView, Piece]]:
        height = block_height(length(self.row_dims))
        if len(self.row_dims) == 1:
            stride = self.row_dims[0][1]
            dims = (tile.height, stride), (tile.blocks, height * stride)
            yield view, Piece(0, tile.block * height * stride, dims)
            return
        for block in range(tile.blocks):
            top = (tile.block + block) * height
            for piece in split_pattern(self.row_dims, top, top + tile.height, 2):
                yield view.block(block).partitions(piece.start - top, length(piece.dims)), piece


def copy_tile(dst: TileView, src: TileView) -> None:
    """Copies on the vector engine, which unlike the scalar one keeps every bit."""
    nisa.tensor_copy(dst=dst.operand, src=src.operand, engine=nisa.vector_engine)


def read(matrix: Matrix, tile: Tile, scratch: Scratch) -> TileView:
    """A tile of a matrix. One that is in HBM is loaded into scratch."""
    if matrix.on_chip:
        return matrix.view(tile)
    view = scratch.tile(tile, matrix.dtype)
    HbmView.whole(matrix).load(tile, view)
    return view


def read_scalar(matrix: Matrix, scratch: Scratch) -> NkiTensor:
    return read(matrix, ONE_ELEMENT, scratch).operand


def write(matrix: Matrix, tile: Tile, view: TileView) -> None:
    if matrix.on_chip:
        copy_tile(matrix.view(tile), view)
    else:
        HbmView.whole(matrix).store(tile, view)


@contextlib.contextmanager
def writing(matrix: Matrix, tile: Tile, memory: Memory) -> Iterator[TileView]:
    """Yields the place in which to compute a tile, and stores it if the matrix is in HBM."""
    if matrix.on_chip:
        yield matrix.view(tile)
        return
    with Scratch(memory) as scratch:
        yield (view := scratch.tile(tile, matrix.dtype))
        write(matrix, tile, view)


def read_columns(src: Matrix, offset: int, dims: AccessPattern, tile: Tile, dst: TileView) -> None:
    """Fills `dst` with a tile of a strided view of the columns of `src`."""
    if not src.on_chip:
        HbmView(src, offset, (src.shape2d,), dims).load(tile, dst)
        return
    rows = src.view(tile._replace(left=offset))
    for piece in split_pattern(dims, tile.left, tile.left + tile.width, 3):
        part = dst.columns(piece.start - tile.left, length(piece.dims))
        copy_tile(part, rows.strided(piece.offset, (rows.dims[0], *piece.dims)))


def copy_matrix(dst: Matrix, src: Matrix) -> None:
    """Copies the elements in row-major order, whatever the two shapes."""
    if dst.on_chip and (not src.on_chip or src.shape2d == dst.shape2d):
        source = src._replace(shape2d=dst.shape2d)
        for tile in tiles_of(dst.shape2d, dst.size):
            if src.on_chip:
                copy_tile(dst.view(tile), src.view(tile))
            else:
                HbmView.whole(source).load(tile, dst.view(tile))
    elif src.on_chip and not dst.on_chip:
        for tile in tiles_of(src.shape2d, src.size):
            write(dst._replace(shape2d=src.shape2d), tile, src.view(tile))
    else:
        copy_run(dst, 0, src, 0, src.size)


def copy_run(dst: Matrix, to: int, src: Matrix, start: int, count: int) -> None:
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
        dma_copy(dst=_run_view(dst, to, size), src=_run_view(src, start, size))
        to, start = to + size, start + size


def _longest_run(matrix: Matrix, start: int) -> tuple[int, int]:
    """How many elements from `start` one DMA can reach, and of what a run must be a multiple."""
    if not matrix.on_chip:
        return matrix.size - start, 1
    rows, columns = matrix.shape2d
    row, column = divmod(start, columns)
    if column:
        return columns - column, 1
    height = block_height(rows)
    return (height - row % height) * columns, columns


def _run_view(matrix: Matrix, start: int, size: int) -> NkiTensor:
    if not matrix.on_chip:
        return _hbm_operand(matrix, start, ((size, 1),))
    rows, columns = matrix.shape2d
    row, column = divmod(start, columns)
    block, top = divmod(row, block_height(rows))
    tile = Tile(block, 1, 1, column, min(size, columns))
    return matrix.view(tile).partitions(top, max(1, size // columns)).operand


def transpose(dst: Matrix, src: Matrix, memory: Memory) -> None:
    height, side = block_height(src.shape2d[0]), block_height(dst.shape2d[0])
    # PSUM is written in whole words, so 16-bit blocks of odd height cannot lie side by side.
    together = MOVING_COLUMNS // height if src.dtype.itemsize == 4 or height % 2 == 0 else 1
    blocks, squares = min(together, MOVING_COLUMNS // side), 1
    if not src.on_chip:  # DMA is quicker with long runs.
        room = 4 * memory.tile_elements(3, tuning.TILE_ELEMENTS) // blocks
        squares = max(1, min(room, SATURATING_BYTES) // (side * src.dtype.itemsize))
    for wide in tiles_of(src.shape2d, squares * side, blocks):
        with memory.streaming(dst, src), Scratch(memory) as scratch:
            view = read(src, wide, scratch)
            for left in range(0, wide.width, side):
                tile = wide._replace(left=wide.left + left, width=min(side, wide.width - left))
                top, rows = tile.block * height, tile.blocks * tile.height
                transposed = Tile(tile.left // side, 1, tile.width, top, rows)
                with writing(dst, transposed, memory) as result:
                    _transpose_tile(result, view.columns(left, tile.width), tile, memory)


def _transpose_tile(dst: TileView, src: TileView, tile: Tile, memory: Memory) -> None:
    is_small = max(tile.height, tile.width) <= _VECTOR_TRANSPOSE and tile.blocks == 1
    # On trn1 the tensor engine's transpose spreads NaN and infinity.
    if is_small or nisa.get_nc_version() < nisa.nc_version.gen3:
        _transpose_on_vector_engine(dst, src, tile)
    else:
        with Scratch(memory) as scratch:
            _transpose_on_tensor_engine(dst, src, tile, scratch)


def _transpose_on_vector_engine(dst: TileView, src: TileView, tile: Tile) -> None:
    squares = split(tile.height, _VECTOR_TRANSPOSE), split(tile.width, _VECTOR_TRANSPOSE)
    for block, rows, columns in itertools.product(range(tile.blocks), *squares):
        square = src.block(block).partitions(rows.start, len(rows))
        place = dst.partitions(columns.start, len(columns))
        nisa.nc_transpose(
            dst=place.columns(block * tile.height + rows.start, len(rows)).operand,
            data=square.columns(columns.start, len(columns)).operand,
            engine=nisa.vector_engine,
        )


def _transpose_on_tensor_engine(dst: TileView, src: TileView, tile: Tile, scratch: Scratch) -> None:
    """The engine takes only floats. 8-bit types are cast to one, and others are viewed as one."""
    carrier = dtypes.float32 if src.dtype.itemsize == 4 else dtypes.bfloat16
    if src.dtype.itemsize == 1:
        copy_tile(wide := scratch.tile(tile, carrier), src)
        src = wide
    else:
        src, dst = src.typed(carrier), dst.typed(carrier)
    columns = tile.blocks * tile.height
    tensor = nl.ndarray((tile.width, columns), carrier, nl.psum)
    transposed = TileView(tensor, carrier, tile.width, 0, ((1, columns), (columns, 1)))
    for block in range(tile.blocks):
        part = transposed.columns(block * tile.height, tile.height)
        nisa.nc_transpose(
            dst=part.operand, data=src.block(block).operand, engine=nisa.tensor_engine
        )
    copy_tile(dst, transposed)
