"""Records transposes, on the tensor engine where that keeps every bit."""

import itertools

from jax_nki.codegen import tuning
from jax_nki.codegen.emit.memory import Memory, Scratch
from jax_nki.codegen.emit.tiles import Matrix, Tile, TileView, tiles_of
from jax_nki.codegen.emit.transfers import copy_tile, read, writing
from jax_nki.codegen.graph.shapes import block_height
from jax_nki.ir import dtypes
from jax_nki.ir.chips import MOVING_COLUMNS, PARTITIONS, SATURATING_BYTES
from jax_nki.kernels.lib.ranges import split
from jax_nki.lang.nki import isa as nisa
from jax_nki.lang.nki import language as nl

_VECTOR_TRANSPOSE = 32  # The side of the largest square that the vector engine transposes.


def transpose(dst: Matrix, src: Matrix, batch: int, memory: Memory) -> None:
    rows, width = src.shape2d[0], dst.shape2d[0]
    height, side = block_height(rows), block_height(width)
    # PSUM is written in whole words, so 16-bit blocks of odd height cannot lie side by side.
    together = MOVING_COLUMNS // height if src.dtype.itemsize == 4 or height % 2 == 0 else 1
    if src.on_chip and rows <= PARTITIONS:  # The groups can be taken together, as if blocks.
        as_blocks = src._replace(shape2d=(batch * rows, width))
        together = min(together, MOVING_COLUMNS // side) if src.dtype.itemsize == 1 else together
        for groups, part in itertools.product(split(batch, together), split(width, side)):
            tile = Tile(groups.start, len(groups), rows, part.start, len(part))
            place = Tile(part.start // side, 1, len(part), groups.start * rows, len(groups) * rows)
            with writing(dst, place, memory) as result:
                _transpose_tile(result, as_blocks.view(tile), tile, memory)
        return
    blocks, squares = min(together, MOVING_COLUMNS // side), 1
    if not src.on_chip:  # DMA is quicker with long runs.
        room = 4 * memory.tile_elements(3, tuning.TILE_ELEMENTS) // blocks
        squares = max(1, min(room, SATURATING_BYTES) // (side * src.dtype.itemsize))
    wide_tiles = tiles_of((rows, width), squares * side, blocks)
    for group, wide in itertools.product(range(batch), wide_tiles):
        with memory.streaming(dst, src), Scratch(memory) as scratch:
            view = read(src, wide._replace(left=group * width + wide.left), scratch)
            for left in range(0, wide.width, side):
                tile = wide._replace(left=wide.left + left, width=min(side, wide.width - left))
                top, count = group * rows + tile.block * height, tile.blocks * tile.height
                transposed = Tile(tile.left // side, 1, tile.width, top, count)
                with writing(dst, transposed, memory) as result:
                    _transpose_tile(result, view.columns(left, tile.width), tile, memory)


def _transpose_tile(dst: TileView, src: TileView, tile: Tile, memory: Memory) -> None:
    is_small = max(tile.height, tile.width) <= _VECTOR_TRANSPOSE and tile.blocks == 1
    # On trn1 the tensor engine's transpose spreads NaN and infinity.
    if is_small or nisa.get_nc_version() < nisa.nc_version.gen3:
        _transpose_on_vector_engine(dst, src, tile)
    else:
        with Scratch(memory) as scratch:
            _transpose_on_tensor_engine(dst, src, tile, scratch)


def _transpose_on_vector_engine(dst: TileView, src: TileView, tile: Tile) -> None:
    squares = split(tile.height, _VECTOR_TRANSPOSE), split(tile.width, _VECTOR_TRANSPOSE)
    for block, rows, columns in itertools.product(range(tile.blocks), *squares):
        square = src.block(block).partitions(rows.start, len(rows))
        place = dst.partitions(columns.start, len(columns))
        nisa.nc_transpose(
            dst=place.columns(block * tile.height + rows.start, len(rows)).operand,
            data=square.columns(columns.start, len(columns)).operand,
            engine=nisa.vector_engine,
        )


def _transpose_on_tensor_engine(dst: TileView, src: TileView, tile: Tile, scratch: Scratch) -> None:
    """The engine takes only floats. 8-bit types are cast to one, and others are viewed as one."""
    carrier = dtypes.float32 if src.dtype.itemsize == 4 else dtypes.bfloat16
    if src.dtype.itemsize == 1:
        copy_tile(wide := scratch.tile(tile, carrier), src)
        src = wide
    else:
        src, dst = src.typed(carrier), dst.typed(carrier)
    columns = tile.blocks * tile.height
    tensor = nl.ndarray((tile.width, columns), carrier, nl.psum)
    transposed = TileView(tensor, carrier, tile.width, 0, ((1, columns), (columns, 1)))
    for block in range(tile.blocks):
        part = transposed.columns(block * tile.height, tile.height)
        nisa.nc_transpose(
            dst=part.operand, data=src.block(block).operand, engine=nisa.tensor_engine
        )
    copy_tile(dst, transposed)
