"""The grouped matmul, over the work list that `row_tiles.py` describes."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator

import nki
import nki.isa as nisa
import nki.language as nl

from .lib import sbuf as chip
from .lib.blocking import STAGING_BYTES
from .lib.dtypes import Tensor, itemsize, matmul_dtype
from .lib.hbm import as_matrix, indexed_rows
from .lib.matmul import Blocks, Operand, Output, matmul, reused
from .lib.panels import panel_shape, panel_tiles
from .lib.ranges import BANK_COLUMNS, PARTITIONS, PSUM_BANKS, as_slice, ceil_div, core_share, split
from .row_tiles import (
    FIRST,
    SECOND,
    Kind,
    RowTile,
    WorkList,
    as_output,
    new_result,
    skipping,
    zeros,
)

_SUM_BANKS = PSUM_BANKS // 2  # This leaves the rest of PSUM for transposes.
_GATHERED_ROWS = 16  # A transposing DMA gathers a multiple of this many rows.
_KEPT_COLUMNS = 2 * BANK_COLUMNS  # The width of the panels of weights that are kept.

# These are bytes in each partition, and are chosen so that the kernel fits SBUF at any size.
_RESIDENT_ROWS_BYTES = 64 << 10
_RESIDENT_WEIGHTS_BYTES = 32 << 10
_WEIGHTS_AHEAD_BYTES = 32 << 10


def keeps_weights(depth: int, columns: int, size: int) -> bool:
    """Whether a core keeps its columns of a group's weights in SBUF, however tall the tile."""
    steps = min(depth, STAGING_BYTES // size), min(columns, _KEPT_COLUMNS)
    panels = ceil_div(depth, steps[0]) * ceil_div(columns, steps[1])
    return panels * ceil_div(steps[0], PARTITIONS) * steps[1] * size <= _RESIDENT_WEIGHTS_BYTES


class _Operands:
    """Loads the panels of a trip's row tiles, and of their groups' weights.

    Attributes:
      banks: How many banks of PSUM that leaves for the sums.
      blocks: Blocks of the result that fit in those banks.
    """

    def __init__(
        self, tile: RowTile, lhs: Tensor, rhs: Tensor, transposed: bool, columns: int
    ) -> None:
        self._lhs, self._rhs, self._transposed = lhs, rhs, transposed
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
        panels = ceil_div(lhs.shape[1], depth)
        if keeps_weights(lhs.shape[1], columns, size):  # PSUM holds two blocks, or one at least.
            strips, width = min(tile.strips, 2), min(columns, _KEPT_COLUMNS)
            self._kept_weights = panels * ceil_div(columns, width)
            weight_panels = 2 * self._kept_weights
            weight_tiles = weight_panels * ceil_div(depth, PARTITIONS)
        else:
            # Weights that are stored transposed are read along their depth, so may be narrow.
            across = 1 if transposed else min(max(self.banks // tile.strips, 1), _SUM_BANKS)
            strips, width = min(tile.strips, self.banks), min(columns, across * BANK_COLUMNS)
            self._kept_weights, weight_panels = 0, 3
            weight_tiles = min(_WEIGHTS_AHEAD_BYTES // (width * size), 16)
        # Transposed weights arrive a few columns at a time, so each is used before the next.
        in_psum = panels > 1 or not transposed
        self.blocks = Blocks(rows := strips * tile.height, depth, width, in_psum)

        panel_bytes = ceil_div(depth, PARTITIONS) * rows * size
        self._kept_rows = panels if panels * panel_bytes <= _RESIDENT_ROWS_BYTES else 1
        copies = max(self._kept_rows, min(_RESIDENT_ROWS_BYTES // 2 // panel_bytes, 4), 2)
        self._row_panels = chip.rotating(copies, panel_shape(depth, rows), chip.sbuf(dtype))
        self._weight_panels = chip.rotating(
            weight_panels, panel_shape(depth, width), chip.sbuf(dtype)
        )
        self._weight_tiles = chip.rotating(weight_tiles, (PARTITIONS, width), chip.sbuf(dtype))

    def of(self, tile: RowTile) -> tuple[Operand, Operand]:
        rows, weights = (functools.partial(load, tile) for load in (self._rows, self._weights))
        kept = reused(weights, self._kept_weights) if self._kept_weights else weights
        return reused(rows, self._kept_rows), kept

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

    def _rows(self, tile: RowTile, depth: range, rows: range) -> list[Tensor]:
        panel = self._row_panels(panel_shape(len(depth), len(rows)))
        for strip in split(rows, PARTITIONS):
            dst, indices = panel[:, :, as_slice(strip, rows.start)], tile.field(strip, FIRST)
            self._gather_transposed(dst, self._lhs, indices, 0, depth)
        return panel_tiles(panel, len(depth))

    def _weights(self, tile: RowTile, depth: range, columns: range) -> Iterator[Tensor]:
        if not self._transposed:
            for part in split(depth, PARTITIONS):
                window = tile.group_matrix(self._rhs).window(part, columns)
                yield chip.load(window, self._weight_tiles)
            return
        # These are the numbers of the group's first 128 rows, among the rows of all the groups.
        rows = chip.partition_iota((PARTITIONS, 1), self._rhs.shape[1], step=0)
        nisa.tensor_tensor(dst=rows, data1=rows, data2=tile.group, op=nl.multiply)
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
    table: Tensor,
    bounds: Tensor,
    kinds: tuple[Kind, ...],
    out_rows: int,
    out_dtype: str,
    transposed: bool,
    staged: bool,
) -> Tensor:
    """`out[second rows] = lhs[first rows] @ rhs[group]` for each tile.

    Args:
      lhs: `[m, k]`. A tile's first rows must all lie in it, since a transposing DMA cannot skip.
      rhs: `[groups, k, n]`, or `[groups, n, k]` if `transposed`.
      table, bounds, kinds: The work list. Tiles of the last kind have rows to be set to zero.

    Returns:
      `[out_rows, n]` in `out_dtype`, summed in float32.
    """
    n = rhs.shape[1 if transposed else 2]
    out, own = new_result((out_rows, n), out_dtype, staged), core_share(n)

    def multiply(tiles: list[RowTile]) -> None:
        operands = _Operands(tiles[0], lhs, rhs, transposed, len(own))
        height, width = tiles[0].height, operands.blocks.columns
        banks = chip.rotating(operands.banks, (height, BANK_COLUMNS), chip.psum(nl.float32))
        results = chip.rotating(
            max(2, min(tiles[0].strips, 4)), (height, width), chip.sbuf(out.dtype)
        )
        cast = chip.alternating(nisa.tensor_copy, chip.copy_on_scalar_engine)

        @contextlib.contextmanager
        def stored(tile: RowTile, rows: range, columns: range) -> Iterator[Tensor]:
            yield (result := results((len(rows), len(columns))))
            skipping(tile.window(out, SECOND, rows, columns), result)

        for tile in tiles:
            output = Output(functools.partial(stored, tile), width, cast)
            extent = tile.rows, range(lhs.shape[1]), own
            matmul(*operands.of(tile), output, extent, operands.blocks, banks)

    def clear(tiles: list[RowTile]) -> None:
        zero = zeros(len(own), out.dtype)
        for tile, columns in itertools.product(tiles, split(own, zero.shape[1])):
            for strip in split(tile.rows, PARTITIONS):
                skipping(
                    tile.window(out, SECOND, strip, columns), zero[: len(strip), : len(columns)]
                )

    work = WorkList(table, bounds, kinds, is_idle=not own)
    for kind in range(len(kinds) - 1):
        work.for_each_trip(kind, multiply)
    work.for_each_trip(-1, clear)
    return as_output(out)
