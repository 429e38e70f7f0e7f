"""The grouped matmul's weight gradient, over the work list that `row_tiles.py` describes."""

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
from .lib.hbm import full
from .lib.matmul import Blocks, Operand, Output, matmul, reused
from .lib.portable import dma_copy
from .lib.ranges import BANK_COLUMNS, PARTITIONS, PSUM_BANKS, as_slice, ceil_div, core_share, split
from .row_tiles import (
    FIRST,
    MASK,
    SECOND,
    Kind,
    RowTile,
    WorkList,
    as_output,
    new_result,
    skipping,
    zeros,
)

SUMMED_STRIPS = 8  # The most in a tile that shares SBUF with a running sum, or has wide panels.

# These are bytes in each partition, and are chosen so that the kernel fits SBUF at any size.
_RESIDENT_SUM_BYTES, _RESIDENT_SUM_BYTES_ON_TRN1 = 128 << 10, 96 << 10


def _running_sum(rows: int, columns: int) -> Tensor:
    """Float32 zeros for a matrix, with its tiles of 128 rows side by side, in SBUF if they fit."""
    shape = (min(rows, PARTITIONS), ceil_div(rows, PARTITIONS) * columns)
    is_trn1 = nisa.get_nc_version() == nisa.nc_version.gen2
    room = _RESIDENT_SUM_BYTES_ON_TRN1 if is_trn1 else _RESIDENT_SUM_BYTES
    return full(shape, 0.0, columns, in_sbuf=4 * shape[1] <= room)


def _masked_strips(tile: RowTile, matrix: Tensor, field: int, tiles: chip.Allocator) -> Operand:
    """An operand whose depth is the tile's rows, with zeros in place of the padding."""

    def strips(rows: range, columns: range) -> Iterator[Tensor]:
        for strip in split(rows, PARTITIONS):
            loaded = tiles((len(strip), len(columns)))
            skipping(loaded, tile.window(matrix, field, strip, columns))
            chip.mask_rows(loaded, tile.field(strip, MASK))
            yield loaded

    return reused(strips)


class _Results:
    """Stores the products of a trip's tiles, after adding them to `running` if there is one."""

    def __init__(self, out: Tensor, width: int, running: Tensor | None) -> None:
        self._out, self._width, self._running = out, width, running
        self._fetched = chip.rotating(4, (PARTITIONS, width), chip.sbuf(nl.float32))
        copies = 6 if running is None and width <= 2 * BANK_COLUMNS else 2
        self._results = chip.rotating(copies, (PARTITIONS, width), chip.sbuf(out.dtype))
        self._cast = chip.alternating(chip.copy_on_scalar_engine, nisa.tensor_copy)

    def of(self, tile: RowTile) -> Output:
        if self._running is None:
            return Output(functools.partial(self._stored, tile), self._width, self._cast)
        add = lambda total, new: nisa.tensor_tensor(total, total, new, nl.add)  # noqa: E731
        return Output(functools.partial(self._summed, tile, self._running), self._width, add)

    @contextlib.contextmanager
    def _stored(self, tile: RowTile, rows: range, columns: range) -> Iterator[Tensor]:
        yield (result := self._results((len(rows), len(columns))))
        store = dma_copy if self._running is None else skipping
        store(tile.group_matrix(self._out).window(rows, columns), result)

    @contextlib.contextmanager
    def _summed(
        self, tile: RowTile, running: Tensor, rows: range, columns: range
    ) -> Iterator[Tensor]:
        own, in_hbm = core_share(self._out.shape[2]), running.buffer != nl.sbuf
        origin = own.start - rows.start // PARTITIONS * len(own)
        stored = running[: len(rows), as_slice(columns, origin)]
        total = chip.load(stored, self._fetched) if in_hbm else stored
        chip.mask_rows(total, tile.continues_group)  # A new group starts from zero.
        yield total
        if in_hbm:
            dma_copy(dst=stored, src=total)
        with self._stored(tile, rows, columns) as result:
            chip.copy_on_scalar_engine(result, total)


@nki.jit
def grouped_outer_product(
    lhs: Tensor,
    rhs: Tensor,
    table: Tensor,
    bounds: Tensor,
    kinds: tuple[Kind, ...],
    out_groups: int,
    out_dtype: str,
    staged: bool,
) -> Tensor:
    """`out[group]` is the sum of `lhs[first rows].T @ rhs[second rows]` over the group's tiles.

    Args:
      lhs: `[m, k]`.
      rhs: `[m', n]`.
      table, bounds, kinds: The work list. A tile of the last kind names a group with no rows. In
        the kind before, a group has consecutive tiles, and only the last names it. In the others,
        a group is one tile, and so needs no running sum.

    Returns:
      `[out_groups, k, n]` in `out_dtype`, summed in float32.
    """
    k, n, dtype = lhs.shape[1], rhs.shape[1], matmul_dtype(lhs, rhs)
    out, own = new_result((out_groups, k, n), out_dtype, staged), core_share(n)

    def multiply(tiles: list[RowTile], running: Tensor | None = None) -> None:
        height, strips = tiles[0].height, tiles[0].strips
        half, copies = STAGING_BYTES // 2 // itemsize(dtype), strips + min(strips, 4)
        width = min(len(own), half if strips > SUMMED_STRIPS else 2 * half)
        blocks = Blocks(min(k, half), len(tiles[0].rows), width)
        left_tiles = chip.rotating(copies, (height, blocks.rows), chip.sbuf(dtype))
        right_tiles = chip.rotating(copies, (height, width), chip.sbuf(dtype))
        banks = chip.rotating(PSUM_BANKS, (PARTITIONS, BANK_COLUMNS), chip.psum(nl.float32))
        results = _Results(out, width, running)
        for tile, columns in itertools.product(tiles, split(own, width)):
            left = _masked_strips(tile, lhs, FIRST, left_tiles)
            right = _masked_strips(tile, rhs, SECOND, right_tiles)  # It is loaded only once.
            matmul(left, right, results.of(tile), (range(k), tile.rows, columns), blocks, banks)

    def clear(tiles: list[RowTile]) -> None:
        zero = zeros(len(own), out.dtype)
        for tile, rows, columns in itertools.product(
            tiles, split(k, PARTITIONS), split(own, zero.shape[1])
        ):
            dma_copy(
                tile.group_matrix(out).window(rows, columns), zero[: len(rows), : len(columns)]
            )

    work = WorkList(table, bounds, kinds, is_idle=not own)
    for kind in range(len(kinds) - 2):
        work.for_each_trip(kind, multiply)
    running = _running_sum(k, len(own)) if own else None
    work.for_each_trip(-2, functools.partial(multiply, running=running))
    work.for_each_trip(-1, clear)
    return as_output(out)
