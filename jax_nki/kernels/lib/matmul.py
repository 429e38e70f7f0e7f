"""The one blocked matrix multiplication, for hand-written kernels and generated code alike.

The tensor engine computes `lhs.T @ rhs` for tiles whose *depth*, the contracted dimension, lies
across the partitions. A *panel* is the list of such tiles that covers a range of the depth. The
caller says where panels come from, where results go, and who allocates the working tiles.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import nki.isa as nisa
import nki.language as nl

from .dtypes import Tensor
from .portable import dma_copy
from .ranges import BANK_COLUMNS, PARTITIONS, as_slice, ceil_div, split
from .sbuf import Allocator, Copy, psum, sbuf

# Returns the panel for a range of the depth and a range of the result's rows (lhs) or columns
# (rhs). It may be a generator, which loads each tile just before the tile is used.
Operand = Callable[[range, range], Iterable[Tensor]]


class Blocks(NamedTuple):
    """The size of the blocks that a product is computed in. `blocking.py` can choose them.

    Attributes:
      in_psum: Whether a whole block of the result stays in PSUM while the depth streams past.
        Otherwise its tiles are computed one by one, and wait in SBUF for the next panels.
      tile_rows: The rows in one tile of the result.
    """

    rows: int
    depth: int
    columns: int
    in_psum: bool = False
    tile_rows: int = PARTITIONS


class Output(NamedTuple):
    """Where the result goes.

    Attributes:
      tile: Given some rows and columns, a context that provides the SBUF tile to compute them in.
      width: The most columns to ask `tile` for. It is rounded up to whole banks of PSUM.
      epilogue: Writes finished float32 sums to their part of that tile. By default it casts them.
    """

    tile: Callable[[range, range], contextlib.AbstractContextManager[Tensor]]
    width: int
    epilogue: Copy | None = None


def to_hbm(window: Callable[[range, range], Tensor], allocate: Allocator, width: int) -> Output:
    """An output that stores each tile to the HBM view `window(rows, columns)`."""

    @contextlib.contextmanager
    def stored(rows: range, columns: range) -> Iterator[Tensor]:
        yield (tile := allocate((len(rows), len(columns))))
        dma_copy(dst=window(rows, columns), src=tile)

    return Output(stored, width)


def reused(operand: Operand, panels: int = 1) -> Operand:
    """An operand that keeps its last few panels, and does not load them again."""
    return functools.lru_cache(panels)(lambda depth, span: list(operand(depth, span)))


def matmul(
    lhs: Operand,
    rhs: Operand,
    out: Output | None,
    extent: tuple[range, range, range],
    blocks: Blocks,
    banks: Allocator | None = None,
    partial_sums: Allocator | None = None,
) -> None:
    """Computes `lhs.T @ rhs` a row of blocks at a time, summing in float32 and rounding once.

    Args:
      lhs, rhs: The operands. If the depth is one block, a row of blocks shares one `lhs` panel.
      out: Where the result goes. With None, it is left in the tiles that `banks` provided.
      extent: The rows, depth and columns to compute over.
      blocks: How much of that to work on at a time.
      banks: Allocates a float32 PSUM tile for each tile of the result, in row-major order.
      partial_sums: Allocates float32 SBUF tiles, for a block whose sums do not stay in PSUM.
    """
    rows, depth, columns = extent
    lhs, depths = reused(lhs), split(depth, blocks.depth)
    for top, left in itertools.product(split(rows, blocks.rows), split(columns, blocks.columns)):
        block = _ResultBlock(top, left, blocks.tile_rows, banks or psum(nl.float32))
        panels = (zip(lhs(part, top), rhs(part, left), strict=True) for part in depths)
        if blocks.in_psum:
            block.sum_in_psum(itertools.chain.from_iterable(panels))
        else:
            for pairs in itertools.islice(panels, len(depths) - 1):
                block.add_to_partial_sums(list(pairs), partial_sums or sbuf(nl.float32))
        if out is not None:
            block.finish(list(next(panels, ())), out)


def matmul_tiles(dst: Tensor, lhs: Iterable[Tensor], rhs: Iterable[Tensor]) -> None:
    """Computes a product that is a single PSUM tile, from panels that are already in SBUF."""
    rows, columns = map(range, dst.shape)
    _ResultBlock(rows, columns, PARTITIONS, lambda _: dst).sum_in_psum(zip(lhs, rhs, strict=True))


_Pairs = Iterable[tuple[Tensor, Tensor]]  # Tiles of the two operands, at the same depths.
_Position = tuple[range, range]  # The rows and columns of one tile of the result.


class _ResultBlock:
    """One block of the result, and the sums that it has in PSUM or SBUF so far."""

    def __init__(self, rows: range, columns: range, tile_rows: int, banks: Allocator) -> None:
        self._rows, self._columns, self._banks = rows, columns, banks
        self._bands = split(rows, tile_rows)
        self._positions = list(itertools.product(self._bands, split(columns, BANK_COLUMNS)))
        self._in_psum: dict[_Position, Tensor] = {}
        self._in_sbuf: dict[_Position, Tensor] = {}

    def _multiply(self, pairs: _Pairs, positions: list[_Position]) -> dict[_Position, Tensor]:
        """Sums the products of `pairs` in a bank of PSUM for each of `positions`."""
        sums = {at: self._banks((len(at[0]), len(at[1]))) for at in positions}
        for i, (lhs, rhs) in enumerate(pairs):
            for (rows, columns), total in sums.items():
                stationary = lhs[:, as_slice(rows, self._rows.start)]
                moving = rhs[:, as_slice(columns, self._columns.start)]
                nisa.nc_matmul(dst=total, stationary=stationary, moving=moving, accumulate=i > 0)
        return sums

    def sum_in_psum(self, pairs: _Pairs) -> None:
        self._in_psum = self._multiply(pairs, self._positions)

    def add_to_partial_sums(self, pairs: _Pairs, allocate: Allocator) -> None:
        for at in self._positions:
            total = self._multiply(pairs, [at])[at]
            if (partial := self._in_sbuf.get(at)) is None:
                self._in_sbuf[at] = allocate(tuple(total.shape))
                nisa.tensor_copy(dst=self._in_sbuf[at], src=total)
            else:
                nisa.tensor_tensor(dst=partial, data1=partial, data2=total, op=nl.add)

    def finish(self, pairs: _Pairs, out: Output) -> None:
        """Adds the last panels' product to any tile that is not yet whole, and writes the block."""
        width = ceil_div(out.width, BANK_COLUMNS) * BANK_COLUMNS
        for rows, strip in itertools.product(self._bands, split(self._columns, width)):
            with out.tile(rows, strip) as tile:
                for columns in split(strip, BANK_COLUMNS):
                    at, dst = (rows, columns), tile[:, as_slice(columns, strip.start)]
                    total = (self._in_psum or self._multiply(pairs, [at]))[at]
                    if (partial := self._in_sbuf.get(at)) is None:
                        (out.epilogue or nisa.tensor_copy)(dst, total)
                    elif out.epilogue is None:  # The addition casts, which saves a copy.
                        nisa.tensor_tensor(dst=dst, data1=partial, data2=total, op=nl.add)
                    else:
                        nisa.tensor_tensor(dst=partial, data1=partial, data2=total, op=nl.add)
                        out.epilogue(dst, partial)
