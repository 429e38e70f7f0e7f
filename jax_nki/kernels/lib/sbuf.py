"""Allocates, fills and transposes tiles on the chip."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import nki.isa as nisa
import nki.language as nl

from .dtypes import DType, Shape, Tensor, itemsize
from .portable import dma_copy
from .ranges import BANK_COLUMNS, PARTITIONS, as_slice, split

Allocator = Callable[[Shape], Tensor]  # Returns a tile of the given shape to work in.
Copy = Callable[[Tensor, Tensor], object]  # Takes the destination first, as `tensor_copy` does.
# The squares that one bank of PSUM can receive from the tensor engine's transposes.
TRANSPOSE_BANK = (PARTITIONS, BANK_COLUMNS // PARTITIONS, PARTITIONS)


def sbuf(dtype: DType) -> Allocator:
    """An allocator that makes a new SBUF tile each time."""
    return lambda shape: nl.ndarray(shape, dtype, buffer=nl.sbuf)


def psum(dtype: DType) -> Allocator:
    """An allocator that makes a new PSUM tile each time."""
    return lambda shape: nl.ndarray(shape, dtype, buffer=nl.psum)


def rotating(copies: int, largest: Shape, allocate: Allocator) -> Allocator:
    """An allocator that hands out the corners of `copies` tiles of the shape `largest`, in turn.

    Every tile that a dynamic loop touches holds its memory for the whole loop, so a loop's body
    must reuse a few. With several, DMA can fill one while an engine reads another.
    """
    tiles = itertools.cycle(allocate(largest) for _ in range(copies))
    return lambda shape: next(tiles)[tuple(slice(size) for size in shape)]


def reserved(copies: int, largest: Shape, allocate: Allocator) -> Allocator:
    """As `rotating`, but it allocates now: a tile that is made in a branch does not outlive it."""
    tiles = [allocate(largest) for _ in range(copies)]
    return rotating(copies, largest, lambda _: tiles.pop())


def load(src: Tensor, allocate: Allocator | None = None) -> Tensor:
    """Copies `src` into an SBUF tile by DMA, which casts it if the tile has another dtype."""
    tile = (allocate or sbuf(src.dtype))(tuple(src.shape))
    dma_copy(dst=tile, src=src)
    return tile


def partition_iota(shape: Shape, first: int = 0, step: int = 1) -> Tensor:
    """An int32 matrix that holds `first + step * p` throughout partition `p`."""
    tile = nl.ndarray(shape, nl.int32, buffer=nl.sbuf)
    nisa.iota(dst=tile, pattern=[[0, shape[1]]], offset=first, channel_multiplier=step)
    return tile


def mask_rows(tile: Tensor, mask: Tensor) -> None:
    """Zeroes the rows of a float tile whose int32 `mask` is 0, and keeps those where it is -1.

    This clears bits, so unlike a product with zero it also removes NaN and infinity.
    """
    if itemsize(tile.dtype) == 4 or all(n % 2 == 0 for n in (tile.shape[1], tile.strides[0])):
        bits = tile.view(nl.int32)
    else:
        bits, mask = tile.view(nl.int16), mask.view(nl.int16)[:, :1]
    mask = mask[: tile.shape[0], :]
    nisa.tensor_scalar(bits, bits, op0=nl.bitwise_and, operand0=mask, engine=nisa.engine.vector)


def copy_on_scalar_engine(dst: Tensor, src: Tensor) -> None:
    """Copies floats, and leaves the vector engine free for other work."""
    nisa.activation(dst=dst, op=nl.copy, data=src)


def alternating(*copies: Copy) -> Copy:
    """A copy that uses each of `copies` in turn, to share the work between their engines."""
    turns = itertools.cycle(copies)
    return lambda dst, src: next(turns)(dst, src)


def column_tiles(tile: Tensor, width: int = PARTITIONS) -> list[Tensor]:
    """Cuts a tile into views of at most `width` columns."""
    return [tile[:, as_slice(span)] for span in split(tile.shape[1], width)]


def transpose(dst: Tensor, tiles: Sequence[Tensor], banks: Allocator, copy: Copy) -> None:
    """Writes each `tiles[i].T`, of at most 128 by 128, to the corner of `dst[:, i, :]`.

    The tensor engine transposes into PSUM from `banks`, and `copy` empties a whole bank at a time.
    On trn1 the engine does this by multiplying, so a NaN or an infinity spreads along its column.
    """
    done = 0
    for (rows, columns), group in itertools.groupby(tiles, lambda tile: tile.shape):
        alike = list(group)
        for span in split(len(alike), TRANSPOSE_BANK[1]):
            bank = banks((columns, len(span), PARTITIONS))[:, :, :rows]
            for i, tile in enumerate(alike[as_slice(span)]):
                nisa.nc_transpose(dst=bank[:, i, :], data=tile)
            copy(dst[:columns, done : done + len(span), :rows], bank)
            done += len(span)


def transpose_squares(dst: Tensor, src: Tensor, banks: Allocator, on_engine: int = 0) -> None:
    """Writes the transpose of each square of `src[128, n * 128]` to `dst[128, n, 128]`.

    The tensor engine takes the last `on_engine` squares, and DMA the others. It takes them all on
    trn1, or if they are not 16-bit, since DMA is not known to be quick at those.
    """
    count = dst.shape[1]
    is_quick = itemsize(src.dtype) == 2 and nisa.get_nc_version() != nisa.nc_version.gen2
    by_dma = max(count - on_engine, 0) if is_quick else 0
    if by_dma:
        squares = src[:, : by_dma * PARTITIONS].reshape_dim(1, (1, by_dma, PARTITIONS))
        nisa.dma_transpose(dst=dst[:, :by_dma].expand_dim(1), src=squares)
    if by_dma < count:
        transpose(dst[:, by_dma:], column_tiles(src)[by_dma:], banks, copy_on_scalar_engine)
