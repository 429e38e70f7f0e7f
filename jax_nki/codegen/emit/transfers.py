"""Moves tiles and matrices between HBM and SBUF, and between partitions."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_nki.codegen import tuning
from jax_nki.codegen.emit.memory import Memory, Scratch
from jax_nki.codegen.emit.tiles import (
    Matrix,
    Piece,
    Region,
    Tile,
    TileView,
    split_pattern,
    tiles_of,
)
from jax_nki.codegen.graph import ops
from jax_nki.codegen.graph.shapes import AccessPattern, block_height, coalesce, length
from jax_nki.ir.chips import SATURATING_BYTES
from jax_nki.kernels.lib.portable import dma_copy, swap_with_other_core
from jax_nki.kernels.lib.ranges import ceil_div, shifted
from jax_nki.lang.nki import isa as nisa
from jax_nki.lang.nki import language as nl
from jax_nki.lang.tensor import NkiTensor

ONE_ELEMENT = Tile(0, 1, 1, 0, 1)
_SPAN_BYTES = 4 * SATURATING_BYTES  # A partition's bytes that take as long as a load and a copy.
_LEAST_GAIN = 4  # A smaller one is not worth the many instructions that sparse spans take.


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
    """A strided view of a matrix in HBM, which is itself seen as a matrix.

    Attributes:
      height: The rows in each of its blocks, if not as many as usual.
    """

    matrix: Matrix
    offset: int
    row_dims: AccessPattern
    column_dims: AccessPattern
    shift: NkiTensor | None = None
    height: int | None = None

    @classmethod
    def whole(cls, matrix: Matrix) -> HbmView:
        rows, columns = matrix.shape2d
        return cls(matrix, 0, ((rows, columns),), ((columns, 1),))

    @classmethod
    def of(cls, op: ops.Window, operands: Sequence[Matrix], scratch: Scratch) -> HbmView:
        """This core's window of the first of `operands`. A second is its run-time offset."""
        shift = read_scalar(operands[1], scratch) if operands[1:] else None
        offset = op.offset + (op.core_step and op.core_step * nl.program_id(0))
        return cls(operands[0], offset, op.row_dims, op.column_dims, shift)

    def load(self, tile: Tile, view: TileView) -> None:
        for part, place in self.pieces(tile):
            dma_copy(dst=part.of(view), src=place)

    def store(self, tile: Tile, view: TileView) -> None:
        for part, place in self.pieces(tile):
            dma_copy(dst=place, src=part.of(view))

    def copy_from_hbm(self, src: Matrix) -> bool:
        """Fills the view with one DMA that does not pass through SBUF, if its pattern allows."""
        dims = coalesce(self.row_dims + self.column_dims)
        if self.shift is not None or len(dims) > 2:
            return False
        dense = tuple((count, length(dims[i + 1 :])) for i, (count, _) in enumerate(dims))
        dma_copy(dst=_hbm_operand(self.matrix, self.offset, dims), src=_hbm_operand(src, 0, dense))
        return True

    def pieces(self, tile: Tile) -> Iterator[tuple[Region, NkiTensor]]:
        """The parts of a tile that one DMA each can move, with their places in HBM."""
        spans = list(split_pattern(self.column_dims, tile.left, tile.left + tile.width, 2))
        for partitions, blocks, rows in self._bands(tile):
            for span in spans:
                left = span.start - tile.left
                part = Region(partitions, blocks, range(left, left + length(span.dims)))
                offset = self.offset + rows.offset + span.offset
                dims = (rows.dims[0], *coalesce(rows.dims[1:] + span.dims))
                yield part, _hbm_operand(self.matrix, offset, dims, self.shift)

    def _bands(self, tile: Tile) -> Iterator[tuple[range, range, Piece]]:
        height = self.height or block_height(length(self.row_dims))
        count, stride = self.row_dims[-1]
        if len(self.row_dims) == 1 or count % height == 0:  # Every block has the same pattern.
            by_block = coalesce((*self.row_dims[:-1], (ceil_div(count, height), height * stride)))
            for start, offset, dims in split_pattern(
                by_block, tile.block, tile.block + tile.blocks, 1
            ):
                blocks = shifted(range(length(dims)), start - tile.block)
                yield range(tile.height), blocks, Piece(0, offset, ((tile.height, stride), *dims))
            return
        for block in range(tile.blocks):
            top = (tile.block + block) * height
            for piece in split_pattern(self.row_dims, top, top + tile.height, 2):
                partitions = shifted(range(length(piece.dims)), piece.start - top)
                yield partitions, range(block, block + 1), piece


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


def read_columns(
    src: Matrix, offset: int, dims: AccessPattern, tile: Tile, dst: TileView, memory: Memory
) -> None:
    """Fills `dst` with a tile of a strided view of the columns of `src`."""
    pieces = list(split_pattern(dims, tile.left, tile.left + tile.width, 3))
    if src.on_chip:
        rows = src.view(tile._replace(left=offset))
        for piece in pieces:
            part = dst.columns(piece.start - tile.left, length(piece.dims))
            copy_tile(part, rows.strided(piece.offset, (rows.dims[0], *piece.dims)))
        return
    spans = [span for piece in pieces for span in _Span.of(piece).within(tile.width)]
    if not _is_quicker_in_spans(pieces, spans, tile.blocks, src.dtype.itemsize):
        HbmView(src, offset, (src.shape2d,), dims).load(tile, dst)
        return
    for span in spans:
        with Scratch(memory) as scratch:
            room = scratch.tile(tile, src.dtype).columns(0, span.width)
            HbmView.whole(src).load(
                tile._replace(left=offset + span.offset, width=span.width), room
            )
            places = coalesce(tuple(zip((n for n, _ in span.dims), span.steps, strict=True)))
            copy_tile(
                dst.strided(span.start - tile.left, (dst.dims[0], *places)),
                room.strided(0, (room.dims[0], *span.dims)),
            )


class _Span(NamedTuple):
    """Part of a strided view. Its elements go to the positions from `start`, `steps` apart."""

    start: int
    offset: int
    dims: AccessPattern
    steps: tuple[int, ...]

    @classmethod
    def of(cls, piece: Piece) -> _Span:
        return cls(*piece, tuple(length(piece.dims[i + 1 :]) for i in range(len(piece.dims))))

    @property
    def width(self) -> int:
        """The columns from its first element to its last."""
        return 1 + sum((count - 1) * stride for count, stride in self.dims)

    def within(self, width: int) -> Iterator[_Span]:
        """Cuts it, along its longest strides, into spans that are no wider."""
        if self.width <= width:
            yield self
            return
        stride, count, dim = max((s, n, i) for i, (n, s) in enumerate(self.dims) if n > 1)
        at_once = max(1, count - ceil_div(self.width - width, stride))
        for at in range(0, count, at_once):
            dims = (*self.dims[:dim], (min(at_once, count - at), stride), *self.dims[dim + 1 :])
            start, offset = self.start + at * self.steps[dim], self.offset + at * stride
            yield from _Span(start, offset, dims, self.steps).within(width)


def _is_quicker_in_spans(
    pieces: Sequence[Piece], spans: Sequence[_Span], blocks: int, itemsize: int
) -> bool:
    """DMA is slow on short runs, so it may be better to load the gaps too and stride in SBUF."""

    def charged(run: int) -> int:
        return blocks * max(run * itemsize, SATURATING_BYTES)

    direct = 0
    for piece in pieces:
        run = piece.dims[-1][0] if piece.dims[-1][1] == 1 else 1
        direct += length(piece.dims) // run * charged(run)
    return _LEAST_GAIN * sum(charged(span.width) + _SPAN_BYTES for span in spans) < direct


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


def reblock(dst: Matrix, src: Matrix, memory: Memory) -> None:
    """Does what takes no instruction if both matrices are in SBUF."""
    height = block_height(src.shape2d[0])

    def side_by_side(x: Matrix) -> HbmView:
        rows, columns = x.shape2d
        blocks = coalesce(((rows // height, height * columns), (columns, 1)))
        return HbmView(x, 0, ((height, columns),), blocks)

    shape2d = height, src.size // height
    for tile in tiles_of(shape2d, tuning.FIXED_TILE_ELEMENTS):
        with Scratch(memory) as scratch:
            own = next((x._replace(shape2d=shape2d) for x in (dst, src) if x.on_chip), None)
            view = own.view(tile) if own else scratch.tile(tile, src.dtype)
            if not src.on_chip:
                side_by_side(src).load(tile, view)
            if not dst.on_chip:
                side_by_side(dst).store(tile, view)


def exchange(dst: Matrix, src: Matrix, memory: Memory) -> None:
    """Puts both cores' matrices side by side. They can be swapped only from SBUF."""
    columns, core = src.shape2d[1], nl.program_id(0)
    with memory.streaming(dst, src):
        for tile in tiles_of(src.shape2d, tuning.TILE_ELEMENTS):
            own, other = (tile._replace(left=tile.left + at * columns) for at in (core, 1 - core))
            with Scratch(memory) as scratch:
                mine = read(src, tile, scratch)
                is_direct = dst.on_chip and tile.blocks == 1  # DMA is slow to write rows apart.
                theirs = dst.view(other) if is_direct else scratch.tile(tile, src.dtype)
                swap_with_other_core(theirs.operand, mine.operand)
                write(dst, own, mine)
                if not is_direct:
                    write(dst, other, theirs)
