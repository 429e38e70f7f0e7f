"""The grouped matmul and its weight gradient, with one trip of a dynamic loop for each row tile.

A *row tile* is up to 1,024 rows of one group, in *strips* of at most 128. It lists its rows one by
one, and if the group ends early it repeats the last, so no row of another group is read or written.
The two cores of an LNC2 device make the same trips, each for half of the result's columns.

Both kernels take the same work list:
  rows: `int32[tiles, strip height, 3 * strips]`. Each strip has three columns: its rows in the
    first matrix, its rows in the second, and a mask that is 0 for a repeated row and otherwise -1.
  groups: `int32[tiles, 1, 2]`. The tile's group, and a mask that is 0 in a group's first tile.
  count: `int32[1, 1]`. How many tiles to work on.

With `staged`, the loop stores to private HBM, and the result is copied from there afterwards. One
release of AWS's compiler refused two kernels that both stored to their results in a dynamic loop.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import nki
import nki.isa as nisa
import nki.language as nl

from .lib import sbuf as chip
from .lib.blocking import STAGING_BYTES
from .lib.dtypes import Shape, Tensor, itemsize, matmul_dtype
from .lib.hbm import Pointer, as_matrix, fill_columns, full, indexed_rows, load_entry, load_row
from .lib.matmul import Blocks, Operand, Output, matmul, reused, to_hbm
from .lib.panels import panel_shape, panel_tiles
from .lib.portable import dma_copy
from .lib.ranges import BANK_COLUMNS, PARTITIONS, PSUM_BANKS, as_slice, ceil_div, core_share, split

_FIRST, _SECOND, _MASK = range(3)  # A strip's three columns in the work list.
_SUM_BANKS = PSUM_BANKS // 2  # This leaves the rest of PSUM for transposes.
_GATHERED_ROWS = 16  # A transposing DMA gathers a multiple of this many rows.

# These are bytes in each partition, and are chosen so that either kernel fits SBUF at any size.
_RESIDENT_ROWS_BYTES = 64 << 10
_WEIGHTS_AHEAD_BYTES = 32 << 10
_RESIDENT_SUM_BYTES, _RESIDENT_SUM_BYTES_ON_TRN1 = 128 << 10, 96 << 10


class _RowTile:
    """One entry of the work list, loaded into SBUF."""

    def __init__(self, rows: Tensor, groups: Tensor, index: nisa.NkiScalar) -> None:
        self._table = load_entry(rows, index)
        self.height, self.strips = rows.shape[1], rows.shape[2] // 3
        self.rows = range(self.strips * self.height)
        group = load_row(groups, index, 0, PARTITIONS)
        self.group, self.continues_group = chip.column_tiles(group, 1)

    def field(self, strip: range, field: int) -> Tensor:
        return self._table[:, nl.ds(3 * (strip.start // self.height) + field, 1)]

    def window(self, matrix: Tensor, field: int, strip: range, columns: range) -> Tensor:
        """A view of a strip's rows of an HBM matrix."""
        return indexed_rows(matrix, self.field(strip, field), columns)

    def group_matrix(self, weights: Tensor) -> Pointer:
        """Points to `weights[group]`."""
        return Pointer(weights, 0, weights.shape[2], self.group[0:1, :])


def _zeroed_result(shape: Shape, dtype: str, staged: bool) -> Tensor:
    """The tensor that the loop stores to, with this core's columns set to zero."""
    out = nl.ndarray(shape, getattr(nl, dtype), buffer=nl.private_hbm if staged else nl.shared_hbm)
    fill_columns(as_matrix(out), core_share(shape[-1]), 0.0)
    return out


def _as_output(stored: Tensor) -> Tensor:
    """Copies what the loop stored to shared HBM, unless it is there already."""
    if stored.buffer == nl.shared_hbm:
        return stored
    out = nl.ndarray(stored.shape, stored.dtype, nl.shared_hbm)
    if own := core_share(stored.shape[-1]):
        dma_copy(dst=as_matrix(out)[:, as_slice(own)], src=as_matrix(stored)[:, as_slice(own)])
    return out


class _TileOperands:
    """Loads the panels of a row tile and of its group's weights.

    Attributes:
      banks: How many banks of PSUM that leaves for the sums.
      blocks: Blocks of the result that fit in those banks.
      rows: The left operand. The method `weights` is the right one.
    """

    def __init__(
        self, tile: _RowTile, lhs: Tensor, rhs: Tensor, transposed: bool, columns: int
    ) -> None:
        self._tile, self._lhs, self._rhs, self._transposed = tile, lhs, rhs, transposed
        dtype = matmul_dtype(lhs, rhs)
        size, depth = itemsize(dtype), min(lhs.shape[1], STAGING_BYTES // itemsize(dtype))
        self._transposes_in_dma = (
            nisa.get_nc_version() != nisa.nc_version.gen2
            and size == 2
            and lhs.shape[1] % PARTITIONS == 0
            and tile.height % _GATHERED_ROWS == 0
            and not (transposed and columns % _GATHERED_ROWS)
        )
        self._staging = chip.rotating(3, (PARTITIONS, depth), chip.sbuf(dtype))
        self._transpose_banks = chip.rotating(2, chip.TRANSPOSE_BANK, chip.psum(dtype))
        self._copy = chip.alternating(chip.copy_on_scalar_engine, nisa.tensor_copy)
        self.banks = PSUM_BANKS if self._transposes_in_dma else _SUM_BANKS
        # Weights that are stored transposed are read along their depth, so a panel can be narrow.
        across = 1 if transposed else min(max(self.banks // tile.strips, 1), _SUM_BANKS)
        rows = min(tile.strips, self.banks) * tile.height
        width = min(columns, across * BANK_COLUMNS)
        self.blocks = Blocks(rows, depth, width, in_psum=True)

        panels = ceil_div(lhs.shape[1], depth)
        keeps_rows = panels * ceil_div(depth, PARTITIONS) * rows * size <= _RESIDENT_ROWS_BYTES
        kept = panels if keeps_rows else 1
        self._row_panels = chip.rotating(max(kept, 2), panel_shape(depth, rows), chip.sbuf(dtype))
        self.rows = reused(self._load_rows, kept)
        self._weight_panels = chip.rotating(3, panel_shape(depth, width), chip.sbuf(dtype))
        copies = min(_WEIGHTS_AHEAD_BYTES // (width * size), 16)
        self._weight_tiles = chip.rotating(copies, (PARTITIONS, width), chip.sbuf(dtype))

    def _gather_transposed(
        self, panel: Tensor, matrix: Tensor, indices: Tensor, first: int, depth: range
    ) -> None:
        """Fills `panel` with `matrix[first + indices, depth].T`."""
        stride = matrix.shape[1]
        columns = range(first * stride + depth.start, first * stride + depth.stop)
        if self._transposes_in_dma:
            tiles = [PARTITIONS, len(depth) // PARTITIONS]
            pattern = [[stride, indices.shape[0]], [1, 1], tiles, [1, PARTITIONS]]
            src = matrix.ap(pattern, offset=columns.start, vector_offset=indices.view(nl.uint32))
            nisa.dma_transpose(dst=panel.expand_dim(1), src=src, axes=(3, 1, 2, 0))
        else:
            rows = chip.load(indexed_rows(matrix, indices, columns), self._staging)
            chip.transpose(panel, chip.column_tiles(rows), self._transpose_banks, self._copy)

    def _load_rows(self, depth: range, rows: range) -> list[Tensor]:
        panel = self._row_panels(panel_shape(len(depth), len(rows)))
        for strip in split(rows, PARTITIONS):
            dst, indices = panel[:, :, as_slice(strip, rows.start)], self._tile.field(strip, _FIRST)
            self._gather_transposed(dst, self._lhs, indices, 0, depth)
        return panel_tiles(panel, len(depth))

    def weights(self, depth: range, columns: range) -> Iterator[Tensor]:
        if not self._transposed:
            for part in split(depth, PARTITIONS):
                window = self._tile.group_matrix(self._rhs).window(part, columns)
                yield chip.load(window, self._weight_tiles)
            return
        # These are the numbers of the group's first 128 rows, among the rows of all the groups.
        rows = chip.partition_iota((PARTITIONS, 1), self._rhs.shape[1], step=0)
        nisa.tensor_tensor(dst=rows, data1=rows, data2=self._tile.group, op=nl.multiply)
        nisa.tensor_tensor(rows, rows, chip.partition_iota((PARTITIONS, 1)), op=nl.add)
        panel = self._weight_panels(panel_shape(len(depth), len(columns)))
        for span in split(columns, PARTITIONS):
            dst, indices = panel[:, :, as_slice(span, columns.start)], rows[: len(span), :]
            self._gather_transposed(dst, as_matrix(self._rhs), indices, span.start, depth)
        yield from panel_tiles(panel, len(depth))


@nki.jit
def grouped_matmul(
    lhs: Tensor,
    rhs: Tensor,
    rows: Tensor,
    groups: Tensor,
    count: Tensor,
    out_rows: int,
    out_dtype: str,
    transposed: bool,
    staged: bool,
) -> Tensor:
    """`out[second rows] = lhs[first rows] @ rhs[group]` for each tile, and zero elsewhere.

    Args:
      lhs: `[m, k]`.
      rhs: `[groups, k, n]`, or `[groups, n, k]` if `transposed`.
      rows, groups, count: The work list.

    Returns:
      `[out_rows, n]` in `out_dtype`, summed in float32.
    """
    n = rhs.shape[1 if transposed else 2]
    out, own = _zeroed_result((out_rows, n), out_dtype, staged), core_share(n)

    def multiply_tile(index: nisa.NkiScalar) -> None:
        tile = _RowTile(rows, groups, index)
        if not own:
            return
        operands = _TileOperands(tile, lhs, rhs, transposed, len(own))
        banks = chip.rotating(operands.banks, (tile.height, BANK_COLUMNS), chip.psum(nl.float32))
        width, copies = operands.blocks.columns, max(2, min(tile.strips, 4))
        results = chip.rotating(copies, (tile.height, width), chip.sbuf(out.dtype))
        output = to_hbm(functools.partial(tile.window, out, _SECOND), results, width)
        cast = chip.alternating(nisa.tensor_copy, chip.copy_on_scalar_engine)
        output = output._replace(epilogue=cast)
        extent = tile.rows, range(lhs.shape[1]), own
        matmul(operands.rows, operands.weights, output, extent, operands.blocks, banks)

    nl.fori_loop(0, nisa.scalar_load(chip.load(count)), multiply_tile)
    return _as_output(out)


def _running_sum(rows: int, columns: int) -> Tensor:
    """Float32 zeros for a matrix, with its tiles of 128 rows side by side, in SBUF if they fit."""
    shape = (min(rows, PARTITIONS), ceil_div(rows, PARTITIONS) * columns)
    is_trn1 = nisa.get_nc_version() == nisa.nc_version.gen2
    room = _RESIDENT_SUM_BYTES_ON_TRN1 if is_trn1 else _RESIDENT_SUM_BYTES
    return full(shape, 0.0, columns, in_sbuf=4 * shape[1] <= room)


def _masked_strips(tile: _RowTile, matrix: Tensor, field: int, tiles: chip.Allocator) -> Operand:
    """An operand whose depth is the tile's rows, with zeros in place of the repeated rows."""

    def strips(rows: range, columns: range) -> Iterator[Tensor]:
        for strip in split(rows, PARTITIONS):
            loaded = chip.load(tile.window(matrix, field, strip, columns), tiles)
            chip.mask_rows(loaded, tile.field(strip, _MASK))
            yield loaded

    return reused(strips)


def _adding_to_group(tile: _RowTile, running: Tensor, out: Tensor, width: int) -> Output:
    """An output that adds to the group's running sum, and stores the sum so far in `out`."""
    own, in_hbm = core_share(out.shape[2]), running.buffer != nl.sbuf
    fetched = chip.rotating(4, (PARTITIONS, width), chip.sbuf(nl.float32))
    results = chip.rotating(2, (PARTITIONS, width), chip.sbuf(out.dtype))

    @contextlib.contextmanager
    def total_of(rows: range, columns: range) -> Iterator[Tensor]:
        origin = own.start - rows.start // PARTITIONS * len(own)
        stored = running[: len(rows), as_slice(columns, origin)]
        total = chip.load(stored, fetched) if in_hbm else stored
        chip.mask_rows(total, tile.continues_group)  # A new group starts from zero.
        yield total
        if in_hbm:
            dma_copy(dst=stored, src=total)
        chip.copy_on_scalar_engine(result := results(total.shape), total)
        dma_copy(dst=tile.group_matrix(out).window(rows, columns), src=result)

    return Output(total_of, width, lambda total, new: nisa.tensor_tensor(total, total, new, nl.add))


@nki.jit
def grouped_outer_product(
    lhs: Tensor,
    rhs: Tensor,
    rows: Tensor,
    groups: Tensor,
    count: Tensor,
    out_groups: int,
    out_dtype: str,
    staged: bool,
) -> Tensor:
    """`out[group]` is the sum of `lhs[first rows].T @ rhs[second rows]` over the group's tiles.

    A group's tiles must be consecutive. Each trip overwrites `out[group]` with the sum so far.

    Args:
      lhs: `[m, k]`.
      rhs: `[m', n]`.
      rows, groups, count: The work list.

    Returns:
      `[out_groups, k, n]` in `out_dtype`, summed in float32. A group without tiles is zero.
    """
    k, n, dtype = lhs.shape[1], rhs.shape[1], matmul_dtype(lhs, rhs)
    out, own = _zeroed_result((out_groups, k, n), out_dtype, staged), core_share(n)
    running = _running_sum(k, len(own)) if own else None

    def add_tile(index: nisa.NkiScalar) -> None:
        tile = _RowTile(rows, groups, index)
        if running is None:
            return
        longest, copies = STAGING_BYTES // itemsize(dtype), tile.strips + min(tile.strips, 4)
        blocks = Blocks(min(k, longest // 2), len(tile.rows), min(len(own), longest))
        left_tiles = chip.rotating(copies, (tile.height, blocks.rows), chip.sbuf(dtype))
        right_tiles = chip.rotating(copies, (tile.height, blocks.columns), chip.sbuf(dtype))
        banks = chip.rotating(_SUM_BANKS, (PARTITIONS, BANK_COLUMNS), chip.psum(nl.float32))
        output = _adding_to_group(tile, running, out, blocks.columns)
        for columns in split(own, blocks.columns):  # The wider operand is loaded only once.
            left = _masked_strips(tile, lhs, _FIRST, left_tiles)
            right = _masked_strips(tile, rhs, _SECOND, right_tiles)
            matmul(left, right, output, (range(k), tile.rows, columns), blocks, banks)

    nl.fori_loop(0, nisa.scalar_load(chip.load(count)), add_tile)
    return _as_output(out)
