"""Records the steps that compute one matrix from whole operands, and cannot be fused."""

from __future__ import annotations

import itertools
from typing import Any

from jax_nki.codegen.emit import transfers
from jax_nki.codegen.emit.memory import TILE_ELEMENTS, Buffer, Memory, Scratch
from jax_nki.codegen.emit.tiles import Tile, TileView, tiles_of
from jax_nki.codegen.emit.transfers import copy_patch, read, writing
from jax_nki.codegen.graph import block_height, partition_bytes
from jax_nki.ir.chips import MOVING_COLUMNS, PSUM_BANKS, SATURATING_BYTES
from jax_nki.ir.dtypes import float32
from jax_nki.lang.nki import collectives as ncc
from jax_nki.lang.nki import isa as nisa
from jax_nki.lang.nki import language as nl

_STAGED = 512  # Elements a partition, in the tiles of a step that does not adapt to free memory.


def matmul(dst: Buffer, lhs: Buffer, rhs: Buffer, batch: int, *, memory: Memory) -> None:
    """For each of `batch` groups of columns, `dst = lhs.T @ rhs`."""
    depth, height, width = lhs.shape2d[0], dst.shape2d[0], dst.shape2d[1] // batch
    side, rows = block_height(height), _blocks(height)
    # Several blocks of the result are summed at once, so that DMA reads long runs of `lhs`.
    together = (
        1 if lhs.on_chip else min(SATURATING_BYTES // (side * lhs.dtype.itemsize), PSUM_BANKS)
    )
    bands = tiles_of((depth, 1), 1, max(1, _STAGED // (side * min(together, len(rows)))))
    for group, left in itertools.product(range(batch), range(0, width, MOVING_COLUMNS)):
        columns = {"left": group * width + left, "width": min(MOVING_COLUMNS, width - left)}
        with Scratch(memory) as outer:
            # If there is room, these columns of rhs are read once for all the rows.
            size = partition_bytes((depth, columns["width"]), rhs.dtype)
            panel = None
            if not rhs.on_chip and memory.tile_elements(-(-size // 2048) + 2, 512) >= 512:
                panel = [read(rhs, each._replace(**columns), outer) for each in _blocks(depth)]
            for first in range(0, len(rows), together):
                tiles = [each._replace(**columns) for each in rows[first : first + together]]
                with memory.streaming(dst, lhs, rhs):
                    top = group * height + first * side
                    totals = _products(lhs, rhs, panel, bands, top, tiles, memory)
                    for tile, total in zip(tiles, totals, strict=True):
                        with writing(dst, tile, memory) as result:
                            copy_patch(result, total)


def _blocks(rows: int) -> tuple[Tile, ...]:
    return tiles_of((rows, 1), 1)


def _products(
    lhs: Buffer,
    rhs: Buffer,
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
                        nisa.nc_matmul(bank, own.view, moving.view, accumulate=block > 0)
    return [TileView(bank, float32, bank.shape[0], 0, ((1, width), (width, 1))) for bank in banks]


def scan(dst: Buffer, src: Buffer, op: str, identity: float, *, memory: Memory) -> None:
    """Running totals along the rows. What passes between tiles is the last total, in float32."""
    elements = memory.tile_elements(3, src.shape2d[1])
    for rows in _blocks(src.shape2d[0]):
        with Scratch(memory) as outer:
            last = outer.tile(rows, float32)
            for left in range(0, src.shape2d[1], elements):
                tile = rows._replace(left=left, width=min(elements, src.shape2d[1] - left))
                with Scratch(memory) as scratch, writing(dst, tile, memory) as result:
                    # Of the two operators, the first passes the total on, times one.
                    nisa.memset(dst=(ones := scratch.tile(tile, float32)).view, value=1.0)
                    nisa.tensor_tensor_scan(
                        dst=result.view,
                        data0=ones.view,
                        data1=read(src, tile, scratch).view,
                        initial=last.view if left else identity,
                        op0=nl.multiply,
                        op1=getattr(nl, op),
                    )
                    if left + elements < src.shape2d[1]:
                        copy_patch(last, result.columns(tile.width - 1, 1))


def take(dst: Buffer, src: Buffer, indices: Buffer, *, memory: Memory) -> None:
    for rows in _blocks(dst.shape2d[0]):
        with Scratch(memory) as outer:
            own = rows.within(src.shape2d, dst.shape2d)
            data = read(src, own._replace(width=src.shape2d[1]), outer)
            for left in range(0, dst.shape2d[1], _STAGED):
                tile = rows._replace(left=left, width=min(_STAGED, dst.shape2d[1] - left))
                with Scratch(memory) as scratch, writing(dst, tile, memory) as result:
                    chosen = read(indices, tile.within(indices.shape2d, dst.shape2d), scratch)
                    nisa.nc_n_gather(dst=result.view, data=data.view, indices=chosen.view)


def _rows_of(table: Buffer, width: int, numbers: Buffer, tile: Tile, scratch: Scratch) -> Any:
    """The rows of a table in HBM that one block of `numbers` names."""
    column = read(numbers, tile._replace(left=0, width=1), scratch)
    tensor = table.storage.tensor.reshape((table.size // width, width))
    return tensor.ap(
        [(width, tile.height), (1, tile.width)],
        tile.left,
        vector_offset=column.view,
        dtype=None if table.dtype is tensor.dtype else table.dtype,
    )


def gather_rows(dst: Buffer, table: Buffer, numbers: Buffer, *, memory: Memory) -> None:
    for tile in tiles_of(dst.shape2d, TILE_ELEMENTS, 1):
        with Scratch(memory) as scratch, writing(dst, tile, memory) as result:
            nisa.dma_copy(
                dst=result.view, src=_rows_of(table, dst.shape2d[1], numbers, tile, scratch)
            )


def scatter_rows(table: Buffer, rows: Buffer, numbers: Buffer, *, memory: Memory) -> None:
    for tile in tiles_of(rows.shape2d, TILE_ELEMENTS, 1):
        with Scratch(memory) as scratch:
            place = _rows_of(table, rows.shape2d[1], numbers, tile, scratch)
            nisa.dma_copy(dst=place, src=read(rows, tile, scratch).view)


def rank_entry(dst: Buffer, table: Buffer, *, memory: Memory) -> None:
    """AWS documents a rank only as an offset, so it picks the entry from a table."""
    entries = table.storage.tensor.reshape((table.size, 1))
    with writing(dst, transfers.ONE_ELEMENT, memory) as result:
        nisa.dma_copy(
            dst=result.view, src=entries.ap([(1, 1), (1, 1)], scalar_offset=ncc.rank_id())
        )
