"""Records a product of matrices."""

from __future__ import annotations

import itertools

from jax_nki.codegen import tuning
from jax_nki.codegen.emit.memory import Memory, Scratch
from jax_nki.codegen.emit.tiles import Matrix, Tile, TileView, row_blocks, tiles_of
from jax_nki.codegen.emit.transfers import copy_tile, read, writing
from jax_nki.codegen.graph.shapes import block_height, partition_bytes
from jax_nki.ir.chips import MOVING_COLUMNS, PSUM_BANKS, SATURATING_BYTES
from jax_nki.ir.dtypes import float32
from jax_nki.lang.nki import isa as nisa
from jax_nki.lang.nki import language as nl


def matmul(dst: Matrix, lhs: Matrix, rhs: Matrix, batch: int, memory: Memory) -> None:
    """For each of `batch` groups of columns, `dst = lhs.T @ rhs`."""
    depth, height, width = lhs.shape2d[0], dst.shape2d[0], dst.shape2d[1] // batch
    side, rows = block_height(height), row_blocks(height)
    # Several blocks of the result are summed at once, so that DMA reads long runs of `lhs`.
    together = (
        1 if lhs.on_chip else min(SATURATING_BYTES // (side * lhs.dtype.itemsize), PSUM_BANKS)
    )
    bands = tiles_of(
        (depth, 1), 1, max(1, tuning.FIXED_TILE_ELEMENTS // (side * min(together, len(rows))))
    )
    for group, left in itertools.product(range(batch), range(0, width, MOVING_COLUMNS)):
        columns = {"left": group * width + left, "width": min(MOVING_COLUMNS, width - left)}
        with Scratch(memory) as outer:
            # If there is room, these columns of rhs are read once for all the rows.
            size = partition_bytes((depth, columns["width"]), rhs.dtype)
            panel = None
            if not rhs.on_chip and memory.tile_elements(-(-size // 2048) + 2, 512) >= 512:
                panel = [read(rhs, each._replace(**columns), outer) for each in row_blocks(depth)]
            for first in range(0, len(rows), together):
                tiles = [each._replace(**columns) for each in rows[first : first + together]]
                with memory.streaming(dst, lhs, rhs):
                    top = group * height + first * side
                    totals = _products(lhs, rhs, panel, bands, top, tiles, memory)
                    for tile, total in zip(tiles, totals, strict=True):
                        with writing(dst, tile, memory) as result:
                            copy_tile(result, total)


def _products(
    lhs: Matrix,
    rhs: Matrix,
    panel: list[TileView] | None,
    bands: tuple[Tile, ...],
    top: int,
    tiles: list[Tile],
    memory: Memory,
) -> list[TileView]:
    """Tiles of a product that lie one above another, each in a bank of PSUM."""
    left, width, side = tiles[0].left, tiles[0].width, tiles[0].height
    banks = [nl.ndarray((tile.height, width), float32, nl.psum) for tile in tiles]
    rows = sum(tile.height for tile in tiles)
    for band in bands:
        with Scratch(memory) as outer:
            stationary = read(lhs, band._replace(left=top, width=rows), outer)
            for block in range(band.block, band.block + band.blocks):
                with Scratch(memory) as scratch:
                    part = Tile(block, 1, band.height, left, width)
                    moving = panel[block] if panel else read(rhs, part, scratch)
                    for i, bank in enumerate(banks):
                        own = stationary.block(block - band.block).columns(i * side, bank.shape[0])
                        nisa.nc_matmul(bank, own.operand, moving.operand, accumulate=block > 0)
    return [TileView(bank, float32, bank.shape[0], 0, ((1, width), (width, 1))) for bank in banks]
