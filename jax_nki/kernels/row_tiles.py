"""The work list of the grouped matmul and its weight gradient, and the loops that walk it.

A *row tile* is some rows of one group, in *strips* of at most 128. A loop has no branches, so tiles
are sorted by *kind*, and each kind has loops of its own. A tile lists its rows one by one, so no
row of another group is read or written. The two cores of an LNC2 device make the same trips, each
for half of the result's columns.

The work list has two parts:
  table: `int32[tiles, 128, 2 + 3 * strips]`. The first column has the tile's group, or one past the
    last group if nothing is to be stored there, and the second a mask that is 0 in a group's first
    tile. Then each strip has three: its rows in the first matrix, its rows in the second, and a
    mask that is -1 for a row of the group and 0 for padding. DMA skips a row past a matrix's end.
  bounds: `int32[1, loops + 1]`. Each loop's first tile, and then the number of tiles.

With `staged`, the loops store to private HBM, and the result is copied from there afterwards. One
release of AWS's compiler refused two kernels that both stored to their results in a dynamic loop.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import nki.isa as nisa
import nki.language as nl

from .lib import sbuf as chip
from .lib.blocking import STAGING_BYTES
from .lib.dtypes import DType, Shape, Tensor
from .lib.hbm import Pointer, as_matrix, indexed_rows
from .lib.portable import dma_copy
from .lib.ranges import PARTITIONS, as_slice, core_share

FIRST, SECOND, MASK = range(3)  # A strip's three columns in the table.
# The rows in each tile of a kind, and for each of its loops, the tiles that a trip takes.
Kind = tuple[int, tuple[int, ...]]


class RowTile:
    """One entry of the work list, loaded into SBUF."""

    def __init__(self, table: Tensor, index: nisa.NkiScalar, slot: int, rows: int) -> None:
        self.rows, self.height = range(rows), min(rows, PARTITIONS)
        self.strips, columns = rows // self.height, table.shape[2]
        entry = Pointer(table, slot * PARTITIONS * columns, columns, index)
        self._entry = chip.load(entry.window(range(PARTITIONS), range(2 + 3 * self.strips)))
        self.group, self.continues_group = self._entry[:, 0:1], self._entry[:, 1:2]

    def field(self, strip: range, field: int) -> Tensor:
        return self._entry[: self.height, nl.ds(2 + 3 * (strip.start // self.height) + field, 1)]

    def window(self, matrix: Tensor, field: int, strip: range, columns: range) -> Tensor:
        """A view of a strip's rows of an HBM matrix."""
        return indexed_rows(matrix, self.field(strip, field), columns)

    def group_matrix(self, weights: Tensor) -> Pointer:
        """Points to `weights[group]`."""
        return Pointer(weights, 0, weights.shape[2], self.group[0:1, :])


class WorkList:
    """Runs the loops of one kind after another. A core that `is_idle` only makes the trips."""

    def __init__(self, table: Tensor, bounds: Tensor, kinds: Sequence[Kind], is_idle: bool) -> None:
        self._is_idle = is_idle
        self._table, self._bounds, self._kinds = table, chip.load(bounds), kinds

    def for_each_trip(self, kind: int, work_on: Callable[[list[RowTile]], None]) -> None:
        """Several tiles in a trip share its cost, and one's loads overlap another's products."""
        rows, loops = self._kinds[kind]
        for at, slots in enumerate(loops, sum(len(each) for _, each in self._kinds[:kind])):

            def trip(index: nisa.NkiScalar, slots: int = slots) -> None:
                tiles = [RowTile(self._table, index, slot, rows) for slot in range(slots)]
                if not self._is_idle:
                    work_on(tiles)

            lower, upper = (nisa.scalar_load(self._bounds[:, i : i + 1]) for i in (at, at + 1))
            nl.fori_loop(lower, upper, trip, step=slots)


def skipping(dst: Tensor, src: Tensor) -> None:
    """Copies the rows that the work list does not place out of bounds."""
    dma_copy(dst=dst, src=src, oob_mode=nisa.oob_mode.skip)


def new_result(shape: Shape, dtype: str, staged: bool) -> Tensor:
    """The tensor that the loops store to."""
    return nl.ndarray(shape, getattr(nl, dtype), buffer=nl.private_hbm if staged else nl.shared_hbm)


def as_output(stored: Tensor) -> Tensor:
    """Copies what the loops stored to shared HBM, unless it is there already."""
    if stored.buffer == nl.shared_hbm:
        return stored
    out = nl.ndarray(stored.shape, stored.dtype, nl.shared_hbm)
    if own := core_share(stored.shape[-1]):
        dma_copy(dst=as_matrix(out)[:, as_slice(own)], src=as_matrix(stored)[:, as_slice(own)])
    return out


def zeros(columns: int, dtype: DType) -> Tensor:
    """A tile to store from, which is no wider than DMA needs."""
    tile = nl.ndarray((PARTITIONS, min(columns, STAGING_BYTES // 2)), dtype, buffer=nl.sbuf)
    nisa.memset(dst=tile, value=0.0)
    return tile
