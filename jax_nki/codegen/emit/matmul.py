"""Records a product of matrices with the tile library's matmul, in scratch tiles from the pool."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jax_nki.codegen import tuning
from jax_nki.codegen.emit.memory import Memory, Scratch
from jax_nki.codegen.emit.tiles import Matrix, Tile
from jax_nki.codegen.emit.transfers import HbmView
from jax_nki.codegen.graph import Node, ops
from jax_nki.codegen.graph.shapes import block_height
from jax_nki.ir.dtypes import DType, float32
from jax_nki.kernels.lib import matmul as lib
from jax_nki.kernels.lib.blocking import Problem, possible_plans
from jax_nki.kernels.lib.hbm import Pointer
from jax_nki.kernels.lib.panels import panel_tiles
from jax_nki.kernels.lib.portable import dma_copy
from jax_nki.kernels.lib.ranges import BANK_COLUMNS, PARTITIONS, as_slice, ceil_div, shifted, split
from jax_nki.kernels.lib.sbuf import (
    Allocator,
    alternating,
    column_tiles,
    copy_on_scalar_engine,
    psum,
    rotating,
    transpose,
)
from jax_nki.lang.nki import isa as nisa
from jax_nki.lang.tensor import NkiTensor

# Scratch is taken in *pages* of one of these sizes, so that later nodes can reuse it.
_PAGE_BYTES = (tuning.TILE_BYTES, tuning.TILE_BYTES // 2, tuning.TILE_BYTES // 4)
_copy = functools.partial(nisa.tensor_copy, engine=nisa.vector_engine)
_Source = Matrix | HbmView  # An operand in SBUF, or in HBM.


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


def _needs(
    problem: Problem, blocks: lib.Blocks, page: int, dtype: DType, dst: Matrix
) -> list[_Need]:
    """The scratch for lhs, rhs, rows that await a transpose, partial sums and results."""

    def streamed(width: int, least: int) -> _Need:
        """Enough tiles for DMA to run ahead of the tensor engine."""
        ahead = min(3 * (page // (width * problem.itemsize)), tuning.TILES_AHEAD)
        return _Need(max(ahead, least), width, dtype)

    def panels(width: int, total: int) -> _Need:
        """Two panels, unless one is all there is. Each is in parts that about fill a page."""
        tiles = ceil_div(blocks.depth, PARTITIONS)
        together = min(max(page // (width * problem.itemsize), 1), tiles)
        parts = ceil_div(tiles, together)
        if (problem.batch, problem.depth, total) == (1, blocks.depth, width):
            return _Need(parts, together * width, dtype)
        return streamed(together * width, 2 * parts)

    nothing = _Need(0, 1, dtype)
    sums = ceil_div(blocks.rows, PARTITIONS) * ceil_div(blocks.columns, BANK_COLUMNS)
    has_partial_sums = blocks.depth < problem.depth and not blocks.in_psum
    strips = min(page // (blocks.depth * problem.itemsize), ceil_div(blocks.rows, PARTITIONS))
    is_staged = problem.transposes_lhs and not problem.lhs_in_sbuf
    is_ready = problem.lhs_in_sbuf and not problem.transposes_lhs
    return [
        nothing if is_ready else panels(blocks.rows, problem.rows),
        nothing if problem.rhs_in_sbuf else panels(blocks.columns, problem.columns),
        streamed(max(strips, 1) * blocks.depth, 2) if is_staged else nothing,
        _Need(sums * has_partial_sums, min(blocks.columns, BANK_COLUMNS), float32),
        _Need(2 * (not dst.on_chip), min(blocks.columns, page // dst.dtype.itemsize), dst.dtype),
    ]


def _choose(problem: Problem, dtype: DType, dst: Matrix, memory: Memory) -> tuple[lib.Blocks, int]:
    """Chooses the blocks and the page size, from those that the pool can supply."""
    choices = []
    for (cycles, traffic, blocks, _), page in itertools.product(
        possible_plans(problem._replace(batch=1)), _PAGE_BYTES
    ):
        lhs, _, staging, *_ = needs = _needs(problem, blocks, page, dtype, dst)
        needs = [need for need in needs if need.tiles]
        if all(need.nbytes <= page for need in needs):
            pages = sum(need.pages(page) for need in needs)
            lacking = page * max(pages - memory.spare_tiles(page), 0)
            # A split depth costs additions, or else holds banks that transposes could be using.
            is_free = blocks.in_psum and not problem.transposes_lhs
            splits = 0 if is_free else ceil_div(problem.depth, blocks.depth) - 1
            size = blocks.rows * blocks.depth * blocks.columns
            # Short rows may lie end to end in HBM, and then a larger load has longer runs.
            loaded = 0 if problem.lhs_in_sbuf else (staging if staging.tiles else lhs).nbytes
            key = lacking, traffic, cycles, splits, -page, -min(loaded, page // 2), pages, -size
            choices.append((key, blocks, page))
    return min(choices)[1:]


def _window(matrix: Matrix, rows: range, columns: range) -> NkiTensor:
    """A view of some columns of rows that lie in one block."""
    if matrix.on_chip:
        block = rows.start // block_height(matrix.shape2d[0])
        return matrix.view(Tile(block, 1, len(rows), columns.start, len(columns))).operand
    dtype = None if matrix.dtype is matrix.tensor.dtype else matrix.dtype
    start = Pointer(matrix.tensor, matrix.offset, matrix.shape2d[1], view_dtype=dtype)
    return start.window(rows, columns)


def _load(panel: NkiTensor, source: HbmView, rows: range, columns: range) -> None:
    """Fills a tile `[partitions, blocks, columns]` with some rows, which begin a block."""
    height = panel.shape[0]
    source = source._replace(height=height)
    first, (whole, rest) = rows.start // height, divmod(len(rows), height)
    for at, blocks, partitions in (0, whole, height), (whole, bool(rest), rest):
        tile = Tile(first + at, blocks, partitions, columns.start, len(columns))
        for part, place in source.pieces(tile) if blocks else ():
            region = part.partitions, shifted(part.blocks, at), part.columns
            dma_copy(dst=panel[tuple(map(as_slice, region))], src=place)


class _Panels:
    """Provides the panels of an operand, in parts from `allocate` unless they lie in SBUF."""

    def __init__(self, source: _Source, depth: int, need: _Need, allocate: Allocator) -> None:
        self._source, self._height = source, block_height(depth)
        self._need, self._allocate = need, allocate
        # The scalar engine may flush subnormals, but in a product they count as zero anyway.
        self._copy = alternating(_copy, copy_on_scalar_engine)

    def _parts(self, depth: range, width: int) -> Iterator[tuple[range, NkiTensor]]:
        for part in split(depth, self._need.width // width * self._height):
            shape = self._height, ceil_div(len(part), self._height), width
            yield part, self._allocate((shape[0], shape[1] * width)).reshape(shape)

    def as_stored(self, depth: range, span: range) -> Iterator[NkiTensor]:
        if isinstance(self._source, Matrix):
            yield from (_window(self._source, rows, span) for rows in split(depth, self._height))
            return
        for part, panel in self._parts(depth, len(span)):
            _load(panel, self._source, part, span)
            yield from panel_tiles(panel, len(part))

    def _strips(
        self, staging: Allocator, room: int, height: int, depth: range, span: range
    ) -> Iterator[tuple[range, list[NkiTensor]]]:
        """Groups of rows of the stored matrix, each as a tile in SBUF for each block of them."""
        for rows in split(span, max(room // len(depth), 1) * height):
            if isinstance(self._source, Matrix):
                yield rows, [_window(self._source, each, depth) for each in split(rows, height)]
                continue
            shape = height, ceil_div(len(rows), height), len(depth)
            staged = staging((height, shape[1] * shape[2])).reshape(shape)
            _load(staged, self._source, rows, depth)
            yield rows, panel_tiles(staged, len(rows))

    def transposed(
        self, staging: Allocator, room: int, height: int, depth: range, span: range
    ) -> list[NkiTensor]:
        parts, banks = list(self._parts(depth, len(span))), psum(self._need.dtype)
        for rows, strips in self._strips(staging, room, height, depth, span):
            if len(depth) <= self._height and len(rows) % height == 0:  # Strips can share a bank.
                dst = parts[0][1][:, 0, as_slice(rows, span.start)]
                transpose(
                    dst.reshape((self._height, len(strips), height)), strips, banks, self._copy
                )
                continue
            for own, strip in zip(split(rows, height), strips, strict=True):
                for part, panel in parts:
                    tiles = column_tiles(strip[:, as_slice(part, depth.start)], self._height)
                    transpose(panel[:, :, as_slice(own, span.start)], tiles, banks, self._copy)
        return [tile for part, panel in parts for tile in panel_tiles(panel, len(part))]


def _output(dst: Matrix, top: int, left: int, need: _Need, allocate: Allocator) -> lib.Output:
    """Writes to `dst`, whose first element is at `(top, left)` in the operands' indices."""

    def window(rows: range, columns: range) -> NkiTensor:
        return _window(dst, shifted(rows, -top), shifted(columns, -left))

    if dst.on_chip:
        return lib.Output(lambda *at: contextlib.nullcontext(window(*at)), dst.shape2d[1], _copy)
    return lib.to_hbm(window, allocate, need.width)._replace(epilogue=_copy)


def _source(node: Node, matrices: Mapping[Node, Matrix], scratch: Scratch) -> _Source:
    if isinstance(node.op, ops.View):
        return HbmView.of(node.op, [matrices[each] for each in node.operands], scratch)
    return matrices[node] if matrices[node].on_chip else HbmView.whole(matrices[node])


def matmul(node: Node, op: ops.Matmul, matrices: Mapping[Node, Matrix], memory: Memory) -> None:
    dst, (left_node, right_node) = matrices[node], node.operands
    depth, columns, dtype = right_node.rows, right_node.columns // op.batch, left_node.dtype
    rows = left_node.size // (depth * op.batch)
    with memory.streaming(*map(matrices.__getitem__, node.reads)), Scratch(memory) as scratch:
        x, y = (_source(each, matrices, scratch) for each in node.operands)
        in_sbuf = isinstance(x, Matrix), isinstance(y, Matrix)
        sizes = op.batch, rows, depth, columns, dtype.itemsize
        problem = Problem(*sizes, 1, op.transposes_x, *in_sbuf)
        blocks, page = _choose(problem, dtype, dst, memory)
        needs, height = _needs(problem, blocks, page, dtype, dst), block_height(rows)
        # The plan counts in tiles of 128 rows, but the blocks of a matrix may have fewer.
        blocks = blocks._replace(
            rows=ceil_div(blocks.rows, PARTITIONS) * height,
            depth=ceil_div(blocks.depth, PARTITIONS) * block_height(depth),
            tile_rows=height,
        )
        for_x, for_y, staging, sums, results = (need.allocator(scratch, page) for need in needs)
        of_x, of_y = _Panels(x, depth, needs[0], for_x), _Panels(y, depth, needs[1], for_y)
        room = page // dtype.itemsize if in_sbuf[0] else needs[2].width
        transposed = functools.partial(of_x.transposed, staging, room, height)
        lhs, rhs = transposed if op.transposes_x else of_x.as_stored, lib.reused(of_y.as_stored)
        shares_banks = dst.on_chip and depth <= PARTITIONS and 4 * columns <= BANK_COLUMNS
        for group in range(op.batch):
            top, left = group * rows, group * columns
            origin = (0, left) if op.stacks_rows else (top, 0)
            extent = range(top, top + rows), range(depth), range(left, left + columns)
            if shares_banks and rows % height == 0 and rows > height:
                _shallow_matmul(lhs, rhs, dst, origin, extent, blocks)
            else:
                out = _output(dst, *origin, needs[-1], results)
                lib.matmul(lhs, rhs, out, extent, blocks, partial_sums=sums)


def _shallow_matmul(
    lhs: lib.Operand,
    rhs: lib.Operand,
    dst: Matrix,
    origin: tuple[int, int],
    extent: tuple[range, range, range],
    blocks: lib.Blocks,
) -> None:
    """If one instruction makes each narrow tile of the result, many can leave PSUM in one copy."""
    (rows, depth, columns), height = extent, blocks.tile_rows
    for band in split(rows, blocks.rows):
        (stationary,), (moving,) = lhs(depth, band), rhs(depth, columns)
        for part in split(band, BANK_COLUMNS // len(columns) * height):
            bank = psum(float32)((height, len(part) // height, len(columns)))
            for i, own in enumerate(split(part, height)):
                lib.matmul_tiles(
                    bank[:, i, :], [stationary[:, as_slice(own, band.start)]], [moving]
                )
            block, left = (part.start - origin[0]) // height, columns.start - origin[1]
            _copy(dst.view(Tile(block, bank.shape[1], height, left, len(columns))).operand, bank)
