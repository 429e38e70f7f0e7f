"""Loads a matmul's panels from HBM, each into one SBUF tile `[partitions, tiles, width]`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import nki.isa as nisa
import nki.language as nl

from .blocking import STAGING_BYTES
from .dtypes import DType, Shape, Tensor, itemsize
from .hbm import Pointer
from .ranges import PARTITIONS, as_slice, ceil_div, split
from .sbuf import column_tiles, load, psum, sbuf, transpose


def panel_shape(depth: int, width: int) -> Shape:
    return min(depth, PARTITIONS), ceil_div(depth, PARTITIONS), width


def panel_tiles(panel: Tensor, depth: int) -> list[Tensor]:
    """The tiles of a panel, as `matmul` takes them. The last may not fill the partitions."""
    return [panel[: len(part), i, :] for i, part in enumerate(split(depth, panel.shape[0]))]


def load_panel(
    matrix: Callable[[int], Pointer],
    heights: Sequence[int],
    dtype: DType,
    depth: range,
    span: range,
) -> list[Tensor]:
    """Loads `[depth, span]` of a stack of matrices, where `matrix(i)` has `heights[i]` rows."""
    panel = sbuf(dtype)(panel_shape(len(depth), len(span)))
    most_tiles = max(1, 2 * STAGING_BYTES // len(span))
    for i, (top, bottom) in enumerate(itertools.pairwise([0, *itertools.accumulate(heights)])):
        row, stop = max(top, depth.start), min(bottom, depth.stop)
        while row < stop:
            src, (tile, first) = matrix(i), divmod(row - depth.start, PARTITIONS)
            partitions = min(PARTITIONS - first, stop - row)
            tiles = min((stop - row) // PARTITIONS, most_tiles) if partitions == PARTITIONS else 1
            pattern = [[src.stride, partitions], [PARTITIONS * src.stride, tiles], [1, len(span)]]
            nisa.dma_copy(
                dst=panel[nl.ds(first, partitions), nl.ds(tile, tiles), :],
                src=src.ap(pattern, (row - top) * src.stride + span.start),
            )
            row += partitions * tiles
    return panel_tiles(panel, len(depth))


def load_transposed(panel: Tensor, matrix: Pointer, depth: range, rows: range) -> list[Tensor]:
    """Fills `panel` with `matrix[rows, depth].T`, and returns its tiles.

    It uses the tensor engine, since AWS does not document a transposing DMA at a run-time offset.
    """
    for band in split(rows, PARTITIONS):
        for part in split(depth, STAGING_BYTES // itemsize(panel.dtype)):
            dst = panel[:, (part.start - depth.start) // PARTITIONS :, as_slice(band, rows.start)]
            tiles = column_tiles(load(matrix.window(band, part)))
            transpose(dst, tiles, psum(panel.dtype), nisa.tensor_copy)
    return panel_tiles(panel, len(depth))
