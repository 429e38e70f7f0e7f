"""Records a product of matrices with the tile library's matmul, in scratch tiles from the pool."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jax_nki.codegen import tuning
from jax_nki.codegen.emit.memory import Memory, Scratch
from jax_nki.codegen.emit.tiles import Matrix, Tile
from jax_nki.codegen.graph import ops
from jax_nki.codegen.graph.shapes import block_height
from jax_nki.ir.dtypes import DType, float32
from jax_nki.kernels.lib import matmul as lib
from jax_nki.kernels.lib.blocking import Problem, possible_plans
from jax_nki.kernels.lib.hbm import Pointer
from jax_nki.kernels.lib.panels import load_rows, panel_tiles
from jax_nki.kernels.lib.ranges import BANK_COLUMNS, PARTITIONS, as_slice, ceil_div, shifted, split
from jax_nki.kernels.lib.sbuf import Allocator, column_tiles, load, psum, rotating, transpose
from jax_nki.lang.nki import isa as nisa
from jax_nki.lang.tensor import NkiTensor

# Scratch is taken in *pages* of one of these sizes, so that later nodes can reuse it.
_PAGE_BYTES = (tuning.TILE_BYTES, tuning.TILE_BYTES // 2, tuning.TILE_BYTES // 4)
_copy = functools.partial(nisa.tensor_copy, engine=nisa.vector_engine)


class _Need(NamedTuple):
    """The scratch for one purpose: so many tiles, each of so many elements a partition."""

    tiles: int
    width: int
    dtype: DType

    def pages(self, page_bytes: int) -> int:
        return ceil_div(self.tiles, page_bytes // self.nbytes)

    @property
    def nbytes(self) -> int:
        return self.width * self.dtype.itemsize

    def allocator(self, scratch: Scratch, page_bytes: int) -> Allocator:
        def tiles() -> Iterator[NkiTensor]:
            for group in split(self.tiles, page_bytes // self.nbytes):
                is_large = 2 * len(group) * self.nbytes > page_bytes
                width = page_bytes // self.dtype.itemsize if is_large else len(group) * self.width
                page = scratch.tile(Tile(0, 1, PARTITIONS, 0, width), self.dtype).operand
                yield from column_tiles(page, self.width)[: len(group)]

        unused = tiles()
        return rotating(self.tiles, (PARTITIONS, self.width), lambda _: next(unused))


def _needs(problem: Problem, blocks: lib.Blocks, page: int, x: Matrix, dst: Matrix) -> list[_Need]:
    """The scratch for lhs, rhs, rows that await a transpose, partial sums and results."""

    def streamed(width: int, least: int) -> _Need:
        """Enough tiles for DMA to run ahead of the tensor engine."""
        ahead = min(3 * (page // (width * problem.itemsize)), tuning.TILES_AHEAD)
        return _Need(max(ahead, least), width, x.dtype)

    def panels(width: int, total: int) -> _Need:
        """Two panels, unless one is all there is. Each is in parts that about fill a page."""
        tiles = ceil_div(blocks.depth, PARTITIONS)
        together = min(max(page // (width * problem.itemsize), 1), tiles)
        parts = ceil_div(tiles, together)
        if (problem.batch, problem.depth, total) == (1, blocks.depth, width):
            return _Need(parts, together * width, x.dtype)
        return streamed(together * width, 2 * parts)

    nothing = _Need(0, 1, x.dtype)
    sums = ceil_div(blocks.rows, PARTITIONS) * ceil_div(blocks.columns, BANK_COLUMNS)
    has_partial_sums = blocks.depth < problem.depth and not blocks.in_psum
    return [
        nothing if x.on_chip and not problem.transposes_lhs else panels(blocks.rows, problem.rows),
        nothing if problem.rhs_in_sbuf else panels(blocks.columns, problem.columns),
        streamed(blocks.depth, 2) if problem.transposes_lhs and not x.on_chip else nothing,
        _Need(sums * has_partial_sums, min(blocks.columns, BANK_COLUMNS), float32),
        _Need(2 * (not dst.on_chip), min(blocks.columns, page // dst.dtype.itemsize), dst.dtype),
    ]


def _choose(problem: Problem, x: Matrix, dst: Matrix, memory: Memory) -> tuple[lib.Blocks, int]:
    """Chooses the blocks and the page size, from those that the pool can supply."""
    choices = []
    for (cycles, traffic, blocks, _), page in itertools.product(
        possible_plans(problem._replace(batch=1)), _PAGE_BYTES
    ):
        needs = [need for need in _needs(problem, blocks, page, x, dst) if need.tiles]
        if all(need.nbytes <= page for need in needs):
            pages = sum(need.pages(page) for need in needs)
            lacking = page * max(pages - memory.spare_tiles(page), 0)
            # A split depth costs additions, or else holds banks that transposes could be using.
            is_free = blocks.in_psum and not problem.transposes_lhs
            splits = 0 if is_free else ceil_div(problem.depth, blocks.depth) - 1
            size = blocks.rows * blocks.depth * blocks.columns
            choices.append(((lacking, traffic, cycles, splits, -page, pages, -size), blocks, page))
    return min(choices)[1:]


def _window(matrix: Matrix, rows: range, columns: range) -> NkiTensor:
    """A view of some columns of rows that lie in one block."""
    if matrix.on_chip:
        block = rows.start // block_height(matrix.shape2d[0])
        return matrix.view(Tile(block, 1, len(rows), columns.start, len(columns))).operand
    return _pointer(matrix).window(rows, columns)


def _pointer(matrix: Matrix) -> Pointer:
    dtype = None if matrix.dtype is matrix.tensor.dtype else matrix.dtype
    return Pointer(matrix.tensor, matrix.offset, matrix.shape2d[1], view_dtype=dtype)


class _Panels:
    """Provides the panels of an operand, in parts from `allocate` unless they lie in SBUF."""

    def __init__(self, matrix: Matrix, depth: int, need: _Need, allocate: Allocator) -> None:
        self._matrix, self._height = matrix, block_height(depth)
        self._width, self._allocate = need.width, allocate

    def _parts(self, depth: range, width: int) -> Iterator[tuple[range, NkiTensor]]:
        for part in split(depth, self._width // width * self._height):
            shape = self._height, ceil_div(len(part), self._height), width
            yield part, self._allocate((shape[0], shape[1] * width)).reshape(shape)

    def as_stored(self, depth: range, span: range) -> Iterator[NkiTensor]:
        if self._matrix.on_chip:
            yield from (_window(self._matrix, rows, span) for rows in split(depth, self._height))
            return
        for part, panel in self._parts(depth, len(span)):
            load_rows(panel, _pointer(self._matrix), part, span)
            yield from panel_tiles(panel, len(part))

    def transposed(
        self, staging: Allocator, height: int, depth: range, span: range
    ) -> list[NkiTensor]:
        parts = list(self._parts(depth, len(span)))
        for rows in split(span, height):
            src = _window(self._matrix, rows, depth)
            src = src if self._matrix.on_chip else load(src, staging)
            for part, panel in parts:
                tiles = column_tiles(src[:, as_slice(part, depth.start)], self._height)
                transpose(panel[:, :, as_slice(rows, span.start)], tiles, psum(src.dtype), _copy)
        return [tile for part, panel in parts for tile in panel_tiles(panel, len(part))]


def _output(dst: Matrix, top: int, left: int, need: _Need, allocate: Allocator) -> lib.Output:
    """Writes to `dst`, whose first element is at `(top, left)` in the operands' indices."""

    def window(rows: range, columns: range) -> NkiTensor:
        return _window(dst, shifted(rows, -top), shifted(columns, -left))

    if dst.on_chip:
        return lib.Output(lambda *at: contextlib.nullcontext(window(*at)), dst.shape2d[1], _copy)
    return lib.to_hbm(window, allocate, need.width)._replace(epilogue=_copy)


def matmul(dst: Matrix, x: Matrix, y: Matrix, op: ops.Matmul, memory: Memory) -> None:
    depth, columns = y.shape2d[0], y.shape2d[1] // op.batch
    rows, size = x.size // (depth * op.batch), x.dtype.itemsize
    problem = Problem(
        op.batch, rows, depth, columns, size, 1, op.transposes_x, x.on_chip, y.on_chip
    )
    blocks, page = _choose(problem, x, dst, memory)
    needs, height = _needs(problem, blocks, page, x, dst), block_height(rows)
    # The plan counts in tiles of 128 rows, but the blocks of a matrix may have fewer.
    blocks = blocks._replace(
        rows=ceil_div(blocks.rows, PARTITIONS) * height,
        depth=ceil_div(blocks.depth, PARTITIONS) * block_height(depth),
        tile_rows=height,
    )
    with Scratch(memory) as scratch:
        for_x, for_y, staging, sums, results = (need.allocator(scratch, page) for need in needs)
        of_x, of_y = _Panels(x, depth, needs[0], for_x), _Panels(y, depth, needs[1], for_y)
        transposed = functools.partial(of_x.transposed, staging, height)
        lhs, rhs = transposed if op.transposes_x else of_x.as_stored, lib.reused(of_y.as_stored)
        for group in range(op.batch):
            top, left = group * rows, group * columns
            origin = (0, left) if op.transposes_x else (top, 0)
            extent = range(top, top + rows), range(depth), range(left, left + columns)
            out = _output(dst, *origin, needs[-1], results)
            lib.matmul(lhs, rhs, out, extent, blocks, partial_sums=sums)
