"""The grouped matmul and its weight gradient: one trip of a dynamic loop for each tile of rows.

A tile belongs to one group. It names its rows one by one, and where the group ends early it
repeats the last of them, so no row of another group is ever read or written. The two cores of an
LNC2 device make the same trips, each on half of the result's columns.

Both kernels take the same work list:
  rows: `int32[tiles, height, 3 * strips]`. A tile is `strips` strips of at most 128 rows. For each
    strip in turn: the rows of the first matrix, those of the second, and -1, or 0 for a repeat.
  groups: `int32[tiles, 1, 2]`: which weights, and -1, or 0 if no earlier tile has used them.
  count: `int32[1, 1]`: how many tiles to work on.

With `staged`, the loop stores to private HBM, and the result is copied from there afterwards. One
release of AWS's compiler refused two kernels that both stored to their results in a dynamic loop.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl

from .streaming import (
    BANK_COLUMNS,
    PARTITIONS,
    Span,
    Transposer,
    as_matrix,
    block_count,
    column_blocks,
    copy_on_scalar_engine,
    counting,
    fill_columns,
    itemsize,
    keep_rows,
    load_count,
    load_entry,
    matmul_dtype,
    own_share,
    rotating,
    spans,
)

_FIRST, _SECOND, _MASK = range(3)
_SUM_BANKS = 4
_GATHERED_ROWS = 16  # A transposing gather takes a multiple of this many.

# Bytes in each partition. With these, either kernel fits SBUF at any size.
_TRANSFER_BYTES = 4 << 10
_RESIDENT_ROWS_BYTES = 64 << 10
_WEIGHTS_AHEAD_BYTES = 32 << 10
_RESIDENT_SUM_BYTES, _RESIDENT_SUM_BYTES_ON_TRN1 = 128 << 10, 96 << 10


class _Tile:
    """One entry of the work list, on the chip."""

    def __init__(self, rows: Any, groups: Any, index: Any) -> None:
        self._rows = load_entry(rows, index)
        self._group = load_entry(groups, index, row=0, partitions=PARTITIONS)
        self.height, self.strips = rows.shape[1], rows.shape[2] // 3
        self.continues = self._group[:, 1:2]

    def field(self, strip: int, field: int) -> Any:
        return self._rows[:, 3 * strip + field : 3 * strip + field + 1]

    def rows_of(self, matrix: Any, strip: int, field: int, columns: Span) -> Any:
        """A strip's rows of an HBM matrix."""
        pattern = [[matrix.shape[1], self.height], [1, columns.size]]
        return matrix.ap(pattern, offset=columns.start, vector_offset=self.field(strip, field))

    def first_rows_of(self, weights: Any) -> Any:
        """The numbers of this group's first 128 rows in `as_matrix(weights)`."""
        rows = counting((PARTITIONS, 1), weights.shape[1], step=0)
        nisa.tensor_tensor(dst=rows, data1=rows, data2=self._group[:, 0:1], op=nl.multiply)
        nisa.tensor_tensor(dst=rows, data1=rows, data2=counting((PARTITIONS, 1)), op=nl.add)
        return rows

    def window_of(self, weights: Any, rows: Span, columns: Span) -> Any:
        """Part of this group's matrix in `weights[groups, :, :]`."""
        pitch = weights.shape[2]
        return weights.ap(
            [[pitch, rows.size], [1, columns.size]],
            offset=rows.start * pitch + columns.start,
            scalar_offset=self._group[0:1, 0:1],
        )


def _zeros(shape: tuple[int, ...], dtype: str, staged: bool) -> Any:
    """Where the loop stores a result, with this core's columns set to zero."""
    out = nl.ndarray(shape, getattr(nl, dtype), buffer=nl.private_hbm if staged else nl.shared_hbm)
    fill_columns(as_matrix(out), own_share(shape[-1]), 0.0)
    return out


def _shared(stored: Any) -> Any:
    """What the loop stored, as the kernel's result."""
    if stored.buffer == nl.shared_hbm:
        return stored
    out, own = nl.ndarray(stored.shape, stored.dtype, nl.shared_hbm), own_share(stored.shape[-1])
    if own.size:
        nisa.dma_copy(dst=as_matrix(out)[:, own.slice], src=as_matrix(stored)[:, own.slice])
    return out


class _Factors:
    """Brings a tile's rows and weights on chip, with the contracted dimension on the partitions.

    Attributes:
      banks: How many banks of PSUM that leaves for the sums.
      width: How many columns of the result to work on at a time.
    """

    def __init__(self, tile: _Tile, lhs: Any, rhs: Any, transposed: bool, columns: int) -> None:
        self._tile, self._lhs, self._rhs, self._transposed = tile, lhs, rhs, transposed
        dtype, depth = matmul_dtype(lhs, rhs), lhs.shape[1]
        chunk = min(depth, _TRANSFER_BYTES // itemsize(dtype))
        self.chunks = spans(depth, chunk)
        self._transposer = Transposer(dtype, use_vector_engine=True)
        self._staging = rotating(3, (PARTITIONS, chunk), dtype)
        self._transposes_in_dma = (
            nisa.get_nc_version() != nisa.nc_version.gen2
            and itemsize(dtype) == 2
            and depth % PARTITIONS == 0
            and tile.height % _GATHERED_ROWS == 0
            and not (transposed and columns % _GATHERED_ROWS)
        )
        self.banks = 2 * _SUM_BANKS if self._transposes_in_dma else _SUM_BANKS
        # Weights that are stored transposed are read along their depth, so a panel can be narrow.
        pieces = 1 if transposed else min(max(self.banks // tile.strips, 1), _SUM_BANKS)
        self.width = width = min(columns, BANK_COLUMNS * pieces)

        shape = (PARTITIONS, block_count(chunk), tile.strips * tile.height)
        self._keeps_rows = (
            len(self.chunks) * shape[1] * shape[2] * itemsize(dtype) <= _RESIDENT_ROWS_BYTES
        )
        self._row_tiles = rotating(len(self.chunks) if self._keeps_rows else 2, shape, dtype)
        self._kept: dict[Span, Any] = {}
        if transposed:
            self._weight_tiles = rotating(3, (PARTITIONS, block_count(chunk), width), dtype)
        else:
            copies = min(_WEIGHTS_AHEAD_BYTES // (width * itemsize(dtype)), 16)
            self._weight_tiles = rotating(copies, (PARTITIONS, width), dtype)

    def _load_transposed(self, dst: Any, matrix: Any, rows: Any, first: int, chunk: Span) -> None:
        """Puts a chunk of `matrix[first + rows]` in `dst[depth in a block, block, row]`."""
        pitch, height = matrix.shape[1], rows.shape[0]
        offset = first * pitch + chunk.start
        if self._transposes_in_dma:
            blocks = chunk.size // PARTITIONS
            pattern = [[pitch, height], [1, 1], [PARTITIONS, blocks], [1, PARTITIONS]]
            nisa.dma_transpose(
                dst=dst[:, :blocks, :height].expand_dim(1),
                src=matrix.ap(pattern, offset=offset, vector_offset=rows.view(nl.uint32)),
                axes=(3, 1, 2, 0),
            )
        else:
            staged = next(self._staging)[:height, : chunk.size]
            pattern = [[pitch, height], [1, chunk.size]]
            nisa.dma_copy(dst=staged, src=matrix.ap(pattern, offset=offset, vector_offset=rows))
            self._transposer.transpose(dst, column_blocks(staged))

    def rows(self, chunk: Span) -> Any:
        """A chunk of the tile's rows, as `[depth in a block, block, row]`."""
        if chunk in self._kept:
            return self._kept[chunk]
        tile, rows = self._tile, next(self._row_tiles)
        for strip, span in enumerate(spans(rows.shape[2], tile.height)):
            indices = tile.field(strip, _FIRST)
            self._load_transposed(rows[:, :, span.slice], self._lhs, indices, 0, chunk)
        if self._keeps_rows:
            self._kept[chunk] = rows
        return rows

    def weights(self, chunk: Span, panel: Span) -> Iterator[Any]:
        """The weights for each block of a chunk, as `[depth in the block, column]`."""
        blocks = spans(chunk.size, PARTITIONS, chunk.start)
        if self._transposed:
            turned, matrix = next(self._weight_tiles), as_matrix(self._rhs)
            rows = self._tile.first_rows_of(self._rhs)
            for span in spans(panel.size, PARTITIONS):
                dst, first = turned[:, :, span.slice], panel.start + span.start
                self._load_transposed(dst, matrix, rows[: span.size, :], first, chunk)
            for i, block in enumerate(blocks):
                yield turned[: block.size, i, : panel.size]
        else:
            for block in blocks:
                weights = next(self._weight_tiles)[: block.size, : panel.size]
                nisa.dma_copy(dst=weights, src=self._tile.window_of(self._rhs, block, panel))
                yield weights

    def multiply(self, panel: Span, sums: dict[tuple[Span, Span], Any]) -> None:
        """Makes the product in each tile of PSUM, which is keyed by its rows and panel columns."""
        for chunk in self.chunks:
            stationary = self.rows(chunk)
            for block, weights in enumerate(self.weights(chunk, panel)):
                for (strip, piece), total in sums.items():
                    nisa.nc_matmul(
                        dst=total,
                        stationary=stationary[: weights.shape[0], block, strip.slice],
                        moving=weights[:, piece.slice],
                        accumulate=chunk.start > 0 or block > 0,
                    )


@nki.jit
def grouped_matmul(
    lhs: Any,
    rhs: Any,
    rows: Any,
    groups: Any,
    count: Any,
    out_rows: int,
    out_dtype: str,
    transposed: bool,
    staged: bool,
) -> Any:
    """`out[second rows] = lhs[first rows] @ rhs[group]` for each tile, and zero elsewhere.

    Args:
      lhs: `[m, k]`.
      rhs: `[groups, k, n]`, or `[groups, n, k]` if `transposed`.
      rows, groups, count: The work list.

    Returns:
      `[out_rows, n]` in `out_dtype`, summed in float32.
    """
    n = rhs.shape[1 if transposed else 2]
    out, own = _zeros((out_rows, n), out_dtype, staged), own_share(n)

    def multiply_tile(index: Any) -> None:
        tile = _Tile(rows, groups, index)
        if not own.size:
            return
        factors = _Factors(tile, lhs, rhs, transposed, own.size)
        banks = rotating(factors.banks, (tile.height, BANK_COLUMNS), nl.float32, nl.psum)
        results = rotating(max(2, min(tile.strips, 4)), (tile.height, factors.width), out.dtype)
        copies = itertools.cycle([nisa.tensor_copy, copy_on_scalar_engine])
        all_strips = spans(tile.strips * tile.height, tile.height)

        for panel in spans(own.size, factors.width, own.start):
            pieces = spans(panel.size, BANK_COLUMNS)
            for batch in spans(tile.strips, factors.banks):
                strips = all_strips[batch.slice]
                sums = {(s, p): next(banks)[:, : p.size] for s in strips for p in pieces}
                factors.multiply(panel, sums)
                for i, strip in enumerate(strips, batch.start):
                    result = next(results)[:, : panel.size]
                    for piece in pieces:
                        next(copies)(result[:, piece.slice], sums[strip, piece])
                    nisa.dma_copy(dst=tile.rows_of(out, i, _SECOND, panel), src=result)

    nl.fori_loop(0, load_count(count), multiply_tile)
    return _shared(out)


def _running_sum(rows: int, columns: int) -> Any:
    """Zeros for a float32 matrix, with its blocks of rows side by side; in SBUF if they fit."""
    shape = (min(rows, PARTITIONS), block_count(rows) * columns)
    is_trn1 = nisa.get_nc_version() == nisa.nc_version.gen2
    if 4 * shape[1] <= (_RESIDENT_SUM_BYTES_ON_TRN1 if is_trn1 else _RESIDENT_SUM_BYTES):
        total = nl.ndarray(shape, nl.float32, buffer=nl.sbuf)
        nisa.memset(dst=total, value=0.0)
    else:
        total = nl.ndarray(shape, nl.float32, buffer=nl.private_hbm)
        fill_columns(total.reshape((total.size // columns, columns)), Span(0, columns), 0.0)
    return total


def _load_strips(tile: _Tile, matrix: Any, field: int, columns: Span, into: Iterator[Any]) -> Any:
    """Some columns of each strip's rows, with zeros in place of the repeated rows."""
    strips = [next(into)[:, : columns.size] for _ in range(tile.strips)]
    for i, strip in enumerate(strips):
        nisa.dma_copy(dst=strip, src=tile.rows_of(matrix, i, field, columns))
        keep_rows(strip, tile.field(i, _MASK))
    return strips


def _add_product(total: Any, lefts: Any, rights: Any, banks: Iterator[Any]) -> None:
    """`total += left.T @ right`, over the strips of a tile."""
    for piece in spans(total.shape[1], BANK_COLUMNS):
        product, part = next(banks)[: total.shape[0], : piece.size], total[:, piece.slice]
        for i, (left, right) in enumerate(zip(lefts, rights, strict=True)):
            nisa.nc_matmul(product, stationary=left, moving=right[:, piece.slice], accumulate=i > 0)
        nisa.tensor_tensor(dst=part, data1=part, data2=product, op=nl.add)


@nki.jit
def grouped_outer_product(
    lhs: Any,
    rhs: Any,
    rows: Any,
    groups: Any,
    count: Any,
    out_groups: int,
    out_dtype: str,
    staged: bool,
) -> Any:
    """`out[group]` is the sum of `lhs[first rows].T @ rhs[second rows]` over the group's tiles.

    A group's tiles must be consecutive. Each trip stores the sum so far, so the last one stands.

    Args:
      lhs: `[m, k]`.
      rhs: `[m', n]`.
      rows, groups, count: The work list.

    Returns:
      `[out_groups, k, n]` in `out_dtype`, summed in float32. A group without tiles is zero.
    """
    k, n, dtype = lhs.shape[1], rhs.shape[1], matmul_dtype(lhs, rhs)
    out, own = _zeros((out_groups, k, n), out_dtype, staged), own_share(n)
    running = _running_sum(k, own.size) if own.size else None

    def add_tile(index: Any) -> None:
        tile = _Tile(rows, groups, index)
        if running is None:
            return
        limit, copies = _TRANSFER_BYTES // itemsize(dtype), tile.strips + min(tile.strips, 4)
        depth, width = min(k, limit // 2), min(own.size, limit)
        left_tiles = rotating(copies, (tile.height, depth), dtype)
        right_tiles = rotating(copies, (tile.height, width), dtype)
        banks = rotating(_SUM_BANKS, (PARTITIONS, BANK_COLUMNS), nl.float32, nl.psum)
        fetched = rotating(4, (PARTITIONS, width), nl.float32)
        results = rotating(2, (PARTITIONS, width), out.dtype)
        is_resident = running.buffer == nl.sbuf

        for panel in spans(own.size, width, own.start):
            rights = _load_strips(tile, rhs, _SECOND, panel, right_tiles)
            for chunk in spans(k, depth):
                lefts = _load_strips(tile, lhs, _FIRST, chunk, left_tiles)
                for span in spans(chunk.size, PARTITIONS):
                    block = Span(chunk.start + span.start, span.size)
                    at = block.start // PARTITIONS * own.size + panel.start - own.start
                    total = home = running[: block.size, at : at + panel.size]
                    if not is_resident:
                        total = next(fetched)[: block.size, : panel.size]
                        nisa.dma_copy(dst=total, src=home)
                    keep_rows(total, tile.continues)
                    _add_product(total, [left[:, span.slice] for left in lefts], rights, banks)
                    if not is_resident:
                        nisa.dma_copy(dst=home, src=total)
                    result = next(results)[: block.size, : panel.size]
                    copy_on_scalar_engine(result, total)
                    nisa.dma_copy(dst=tile.window_of(out, block, panel), src=result)

    nl.fori_loop(0, load_count(count), add_tile)
    return _shared(out)
