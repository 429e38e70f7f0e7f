"""The blocked matrix product inside the collective matmuls.

Both operands reach the tensor engine as panels: SBUF tiles `[partitions, tiles, width]`, which
hold position `tile * 128 + partition` of the depth.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import nki.isa as nisa
import nki.language as nl

from .ring_memory import PARTITIONS, Place, ceil_div, item_bytes, pieces
from .ring_plans import MOVING_COLUMNS, STREAM_BYTES, Plan, Product, core_part

# Gives the panel for a range of the depth, and a range of the left's rows or the right's columns.
Panels = Callable[[range, range], Any]
_TRANSPOSES_PER_BANK = 4


def _new_panel(depth: int, width: int, dtype: Any) -> Any:
    shape = (min(depth, PARTITIONS), ceil_div(depth, PARTITIONS), width)
    return nl.ndarray(shape, dtype=dtype, buffer=nl.sbuf)


def _runs(depth: int, most_tiles: int) -> Iterator[tuple[range, int]]:
    """Runs of a panel's tiles, and the partitions that they fill; a ragged last tile is alone."""
    full, left_over = divmod(depth, PARTITIONS)
    for tiles in pieces(range(full), most_tiles):
        yield tiles, PARTITIONS
    if left_over:
        yield range(full, full + 1), left_over


def load_panel(matrix: Place, depth: range, span: range) -> Any:
    """The panel `matrix[depth, span]`."""
    return load_stacked(lambda _: matrix, [depth.stop], matrix.dtype, depth, span)


def load_stacked(
    matrix_at: Callable[[int], Place], heights: Sequence[int], dtype: Any, depth: range, span: range
) -> Any:
    """The panel `[depth, span]` of some matrices, one above another, of the given `heights`."""
    panel = _new_panel(len(depth), len(span), dtype)
    most_tiles = max(1, 2 * STREAM_BYTES // len(span))
    for i, (top, bottom) in enumerate(itertools.pairwise([0, *itertools.accumulate(heights)])):
        row, stop = max(top, depth.start), min(bottom, depth.stop)
        while row < stop:
            matrix, (tile, first) = matrix_at(i), divmod(row - depth.start, PARTITIONS)
            partitions = min(PARTITIONS - first, stop - row)
            tiles = min((stop - row) // PARTITIONS, most_tiles) if partitions == PARTITIONS else 1
            stride = matrix.stride
            pattern = [[stride, partitions], [PARTITIONS * stride, tiles], [1, len(span)]]
            nisa.dma_copy(
                dst=panel[nl.ds(first, partitions), nl.ds(tile, tiles), :],
                src=matrix.ap(pattern, (row - top) * stride + span.start),
            )
            row += partitions * tiles
    return panel


def load_transposed(matrix: Place, depth: range, rows: range, panel: Any = None) -> Any:
    """The panel `matrix[rows, depth].T`, in `panel` if that is given.

    It uses the tensor engine, since a transposing DMA is not documented at a run-time offset.
    """
    dtype = matrix.dtype
    panel = _new_panel(len(depth), len(rows), dtype) if panel is None else panel
    for band in pieces(range(len(rows)), PARTITIONS):
        for part in pieces(range(len(depth)), STREAM_BYTES // item_bytes(dtype)):
            loaded = nl.ndarray((len(band), len(part)), dtype=dtype, buffer=nl.sbuf)
            block = matrix.block(rows[band.start : band.stop], depth[part.start : part.stop])
            nisa.dma_copy(dst=loaded, src=block)
            for tiles, partitions in _runs(len(part), _TRANSPOSES_PER_BANK):
                bank = nl.ndarray((partitions, len(tiles), PARTITIONS), dtype=dtype, buffer=nl.psum)
                for i, tile in enumerate(tiles):
                    square = loaded[:, nl.ds(tile * PARTITIONS, partitions)]
                    nisa.nc_transpose(dst=bank[:, i, : len(band)], data=square)
                into = nl.ds(part.start // PARTITIONS + tiles.start, len(tiles))
                nisa.tensor_copy(
                    dst=panel[:partitions, into, band.start : band.stop],
                    src=bank[:, :, : len(band)],
                )
    return panel


def keeping_last(panels: Panels) -> Panels:
    """Asked for the same panel twice running, it loads it once."""
    return functools.lru_cache(maxsize=1)(panels)


def multiply(out: Place, left: Panels, right: Panels, product: Product, plan: Plan) -> None:
    """Stores this core's part of one matrix product, summed in float32 and rounded once."""
    own_rows, own_columns = core_part(product, plan.splits_rows)
    left = keeping_last(left)
    for rows in pieces(own_rows, plan.rows):
        for columns in pieces(own_columns, plan.columns):
            block = _Block(out, rows, columns)
            for depth in pieces(range(product.depth), plan.depth):
                is_last = depth.stop == product.depth
                block.add(left(depth, rows), right(depth, columns), len(depth), is_last)


class _Block:
    """A block of the result, and its sums so far if the depth takes several panels."""

    def __init__(self, out: Place, rows: range, columns: range) -> None:
        self._out, self._rows, self._columns = out, rows, columns
        self._sums: dict[tuple[range, range], Any] = {}

    def add(self, left: Any, right: Any, depth: int, is_last: bool) -> None:
        dtype = self._out.dtype if is_last else nl.float32
        strips = pieces(range(len(self._columns)), STREAM_BYTES // item_bytes(self._out.dtype))
        for band in pieces(range(len(self._rows)), PARTITIONS):
            for strip in strips:
                before = self._sums.get((band, strip))
                after: Any = before
                if before is None or is_last:
                    after = nl.ndarray((len(band), len(strip)), dtype=dtype, buffer=nl.sbuf)
                for span in pieces(strip, MOVING_COLUMNS):
                    tile = _tile_product(left, right, depth, band, span)
                    at = nl.ds(span.start - strip.start, len(span))
                    if before is None:
                        nisa.tensor_copy(dst=after[:, at], src=tile)
                    else:
                        nisa.tensor_tensor(
                            dst=after[:, at], data1=before[:, at], data2=tile, op=nl.add
                        )
                self._sums[band, strip] = after
                if is_last:
                    rows = self._rows[band.start : band.stop]
                    columns = self._columns[strip.start : strip.stop]
                    nisa.dma_copy(dst=self._out.block(rows, columns), src=after)


def _tile_product(left: Any, right: Any, depth: int, band: range, span: range) -> Any:
    total = nl.ndarray((len(band), len(span)), dtype=nl.float32, buffer=nl.psum)
    for tile, part in enumerate(pieces(range(depth), PARTITIONS)):
        nisa.nc_matmul(
            dst=total,
            stationary=left[: len(part), tile, band.start : band.stop],
            moving=right[: len(part), tile, span.start : span.stop],
            accumulate=tile > 0,
        )
    return total
