"""Loads a matmul's panels from HBM, each into one SBUF tile `[partitions, tiles, width]`."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import nki.isa as nisa
import nki.language as nl

from .blocking import STAGING_BYTES
from .dtypes import DType, Shape, Tensor, itemsize
from .hbm import Pointer
from .portable import dma_copy
from .ranges import PARTITIONS, as_slice, ceil_div, shifted, split
from .sbuf import Allocator, column_tiles, load, psum, sbuf, transpose


def panel_shape(depth: int, width: int) -> Shape:
    return min(depth, PARTITIONS), ceil_div(depth, PARTITIONS), width


def panel_tiles(panel: Tensor, depth: int) -> list[Tensor]:
    """The tiles of a panel, as `matmul` takes them. The last may not fill the partitions."""
    return [panel[: len(part), i, :] for i, part in enumerate(split(depth, panel.shape[0]))]


def load_rows(panel: Tensor, matrix: Pointer, depth: range, span: range, at: int = 0) -> None:
    """Loads `matrix[depth, span]` into a panel, from position `at` of the panel's depth."""
    height, most_tiles = panel.shape[0], max(1, 2 * STAGING_BYTES // len(span))
    while depth:
        tile, first = divmod(at, height)
        partitions = min(height - first, len(depth))
        tiles = min(len(depth) // height, most_tiles) if partitions == height else 1
        pattern = [[matrix.stride, partitions], [height * matrix.stride, tiles], [1, len(span)]]
        dma_copy(
            dst=panel[nl.ds(first, partitions), nl.ds(tile, tiles), :],
            src=matrix.ap(pattern, depth.start * matrix.stride + span.start),
        )
        depth, at = depth[partitions * tiles :], at + partitions * tiles


def load_panel(allocate: Allocator, matrix: Pointer, depth: int, span: range) -> list[Tensor]:
    """Loads `matrix[:depth, span]` into a panel from `allocate`, and returns its tiles."""
    load_rows(panel := allocate(panel_shape(depth, len(span))), matrix, range(depth), span)
    return panel_tiles(panel, depth)


def store_panel(matrix: Pointer, tiles: list[Tensor], span: range) -> None:
    """Undoes `load_panel`."""
    for i, tile in enumerate(tiles):
        rows = shifted(range(tile.shape[0]), i * PARTITIONS)
        dma_copy(dst=matrix.window(rows, span), src=tile)


def load_stacked(
    matrix: Callable[[int], Pointer], heights: list[int], dtype: DType, depth: range, span: range
) -> list[Tensor]:
    """Loads `[depth, span]` of a stack of matrices, where `matrix(i)` has `heights[i]` rows."""
    panel = sbuf(dtype)(panel_shape(len(depth), len(span)))
    for i, (top, bottom) in enumerate(itertools.pairwise([0, *itertools.accumulate(heights)])):
        if rows := range(max(top, depth.start) - top, min(bottom, depth.stop) - top):
            load_rows(panel, matrix(i), rows, span, at=top + rows.start - depth.start)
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
