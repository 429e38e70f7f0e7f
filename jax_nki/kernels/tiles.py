"""Bounds-clamped tile loads and stores: two helpers for kernel authors, and the ops' kernels.

No start or bound faults, the int32 extremes included, and none of it uses a dynamic loop, so the
helpers may be called inside one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl

from .tiles_blocks import Block, hbm_view, overlay, update
from .tiles_integers import Integer, add, clip, is_static, spread, subtract

__all__ = ["load_clamped", "store_clamped"]

_PARTITIONS = 128
_COLUMNS = 2048  # A block and its temporaries then take under a third of a partition.
_FREE_DIMS = 2  # AWS's own gathers have patterns of three dimensions at most.

Dims = tuple[int, ...]


def load_clamped(
    x: Any,
    start: Sequence[Any],
    shape: Sequence[int],
    bounds: Sequence[Any] | None = None,
    fill: float = 0,
) -> Any:
    """In a kernel: a new SBUF tile of `x[start + i]` where that is in bounds, else `fill`.

    Args:
      x: A whole HBM tensor, or a reshape of one.
      start: An entry for each dimension of `x`: an int, a loop variable, an `NkiScalar`, or an
        int32 tensor of one element, in SBUF or HBM. Ints cost no instructions.
      shape: The tile's two or three sizes, the first being its partitions. They belong to the last
        dimensions of `x`; any earlier dimension gives only the position that `start` names. A
        vector `x` takes one size, and gives a column.
      bounds: Where the data ends, with entries like `start`'s, or None for the whole extent.
      fill: A number that `x`'s dtype can hold.
    """
    block = _tile_block(x, shape)
    start, limits = _clamped(x, start, bounds, block.shape, block.partitions)
    tile = block.allocate(x.dtype)
    _set(tile, fill)
    overlay(tile, x, start, limits, block)
    return tile.reshape(tuple(shape)) if len(shape) > 1 else tile


def store_clamped(
    x: Any, tile: Any, start: Sequence[Any], bounds: Sequence[Any] | None = None
) -> None:
    """In a kernel: sets `x[start + i] = tile[i]` where that is in bounds, and nothing else.

    The arguments are those of `load_clamped`, and `tile` has `x`'s dtype. It rewrites the nearest
    window wholly inside `x`, which at an edge reaches back past `start`. So at LNC2, call it from
    one core, or keep the cores' tiles a tile's length apart, or put a `core_barrier` between them.
    """
    if tile.dtype != x.dtype:
        raise ValueError(f"tile is {tile.dtype} but x is {x.dtype}; cast it with nisa.tensor_copy")
    is_column = len(x.shape) == 1 and tile.size == tile.shape[0]
    block = _tile_block(x, tile.shape[:1] if is_column else tile.shape)
    start, limits = _clamped(x, start, bounds, block.shape, block.partitions)
    # Partitions cannot be shifted on chip, so the tile goes through HBM.
    staged = nl.ndarray((1, *block.shape), dtype=x.dtype, buffer=nl.private_hbm)
    nisa.dma_copy(dst=staged.reshape(tuple(tile.shape)), src=tile)
    window = Block(_inside(block.shape, x), block.axis)
    _store_blocks(x, staged, 0, start, limits, [((0,) * len(x.shape), window)], accumulate=False)


@nki.jit
def load_tiles(
    x: Any, shape: Dims, moved: Dims, bounded: Dims, fill: tuple[str, Dims], *indices: Any
) -> Any:
    """`[lanes, *shape]`: one clamped tile of `x` for each lane, shared out between the cores.

    Args:
      x: The source. A vector counts as a matrix of one row.
      shape: The shape of one tile, of two or more dimensions.
      moved: The dimensions that have a start. The others start at 0.
      bounded: The dimensions that have a bound.
      fill: The fill's bits: the name of a signed integer type, and one element as words of it.
      indices: An `int32[1, lanes]` for each of `moved`, and then for each of `bounded`.
    """
    lanes = indices[0].shape[1] if indices else 1
    out = nl.ndarray((lanes, *shape), dtype=x.dtype, buffer=nl.shared_hbm)
    x, tiles, (word_type, words) = _in_words(_as_matrix(x)), _in_words(out), fill
    shape = tuple(tiles.shape[1:])
    for lane, blocks in _own_blocks(lanes, shape, nl.num_programs()):
        start, limits = _of_lane(x, shape, moved, bounded, indices, lane, blocks)
        for origin, block in blocks:
            tile = block.allocate(x.dtype)
            for i, word in enumerate(words):
                _set(tile.view(getattr(nl, word_type))[:, i :: len(words)], word)
            overlay(tile, x, list(map(add, start, origin)), limits, block)
            in_out = Block((1, *block.shape), 1 + block.axis)
            nisa.dma_copy(dst=hbm_view(tiles, (lane, *origin), in_out), src=tile)
    return out


@nki.jit
def store_tiles(
    x: Any, tiles: Any, moved: Dims, bounded: Dims, accumulate: bool, *indices: Any
) -> Any:
    """Writes `tiles[lanes, *shape]` into `x` in place, or adds them to it, and returns `x`.

    The other arguments are those of `load_tiles`. Only tiles that are added may overlap.
    """
    result, x = x, _as_matrix(x)
    if not accumulate:
        x, tiles = _in_words(x), _in_words(tiles)
    lanes, shape = tiles.shape[0], tuple(tiles.shape[1:])
    # One window's blocks are disjoint, but two lanes' sums would race, so one core does those.
    cores = 1 if accumulate and lanes > 1 else nl.num_programs()
    for lane, blocks in _own_blocks(lanes, _inside(shape, x), cores):
        start, limits = _of_lane(x, shape, moved, bounded, indices, lane, blocks)
        _store_blocks(x, tiles, lane, start, limits, blocks, accumulate=accumulate)
    return result


def _as_matrix(x: Any) -> Any:
    return x.reshape((1, x.size)) if len(x.shape) == 1 else x


def _in_words(x: Any) -> Any:
    """The engines cannot hold an int64, so each moves as a last dimension of two words."""
    return x.view(nl.int32).reshape((*x.shape, 2)) if x.dtype == nl.int64 else x


def _store_blocks(
    x: Any,
    tiles: Any,
    lane: int,
    start: Sequence[Integer],
    limits: Sequence[Integer],
    blocks: Sequence[tuple[Dims, Block]],
    *,
    accumulate: bool,
) -> None:
    """Updates `blocks` of the window inside `x` that is nearest to the tile `tiles[lane]`."""
    corner, in_tile, tile_limits = [], [], []
    for at, limit, size, extent in zip(start, limits, tiles.shape[1:], x.shape, strict=True):
        corner.append(clip(at, 0, extent - min(size, extent)))
        in_tile.append(subtract(corner[-1], at))
        is_whole = is_static(limit) and limit == extent
        tile_limits.append(size if is_whole else clip(subtract(limit, at), 0, size))
    for origin, block in blocks:
        at, source = (list(map(add, each, origin)) for each in (corner, in_tile))
        update(
            x, at, block, tiles, [lane, *source], [lane + 1, *tile_limits], accumulate=accumulate
        )


def _inside(shape: Sequence[int], x: Any) -> Dims:
    return tuple(map(min, shape, x.shape))


def _tile_block(x: Any, shape: Sequence[int]) -> Block:
    axis = len(x.shape) - len(shape)
    if axis < 0 or not min(2, len(x.shape)) <= len(shape) <= 1 + _FREE_DIMS:
        raise ValueError(
            f"the tile's shape is {tuple(shape)} and x's is {tuple(x.shape)}; give the tile 2 to "
            f"{1 + _FREE_DIMS} dimensions, and no more than x has"
        )
    return Block((1,) * axis + tuple(shape), axis)


def _clamped(
    x: Any, start: Sequence[Any], bounds: Sequence[Any] | None, shape: Dims, partitions: int
) -> tuple[list[Integer], list[Integer]]:
    """The same tile's start and limits, brought close enough to `x` that no sum overflows."""
    bounds = [None] * len(x.shape) if bounds is None else bounds
    if len(start) != len(x.shape) or len(bounds) != len(x.shape):
        raise ValueError(
            f"start has {len(start)} entries and bounds has {len(bounds)}; give each one entry "
            f"for each dimension of x, whose shape is {tuple(x.shape)}"
        )
    starts = [
        clip(spread(at, partitions), -size, extent)
        for at, size, extent in zip(start, shape, x.shape, strict=True)
    ]
    limits = [
        extent if bound is None else clip(spread(bound, partitions), 0, extent)
        for bound, extent in zip(bounds, x.shape, strict=True)
    ]
    return starts, limits


def _of_lane(
    x: Any,
    shape: Dims,
    moved: Dims,
    bounded: Dims,
    indices: Sequence[Any],
    lane: int,
    blocks: Sequence[tuple[Dims, Block]],
) -> tuple[list[Integer], list[Integer]]:
    own = (index[:, lane : lane + 1] for index in indices)
    start = [next(own) if dim in moved else 0 for dim in range(len(shape))]
    bounds = [next(own) if dim in bounded else None for dim in range(len(shape))]
    return _clamped(x, start, bounds, shape, max(block.partitions for _, block in blocks))


def _own_blocks(
    lanes: int, shape: Dims, cores: int
) -> Iterator[tuple[int, list[tuple[Dims, Block]]]]:
    """For each lane, the blocks that fall to this core when they are dealt out to `cores`."""
    blocks = _blocks(shape)
    core = nl.program_id(0)
    for lane in range(lanes):
        numbered = enumerate(blocks, start=lane * len(blocks))
        if own := [block for number, block in numbered if number % cores == core]:
            yield lane, own


def _blocks(shape: Dims) -> list[tuple[Dims, Block]]:
    """Blocks that fit SBUF and cover `shape` once, each with its origin."""
    last = len(shape) - 1
    axis = max(range(last), key=lambda dim: min(shape[dim], _PARTITIONS))
    steps = [1] * len(shape)
    steps[axis] = min(shape[axis], _PARTITIONS)
    # The last dimension comes first, since it makes each transfer contiguous.
    others = sorted(set(range(last)) - {axis}, key=lambda dim: -shape[dim])
    room = _COLUMNS
    for dim in [dim for dim in (last, *others) if shape[dim] > 1][:_FREE_DIMS]:
        steps[dim] = min(shape[dim], room)
        room //= steps[dim]
    origins = itertools.product(*map(range, [0] * len(shape), shape, steps))
    return [
        (origin, Block(tuple(map(min, steps, map(subtract, shape, origin))), axis))
        for origin in origins
    ]


def _set(tile: Any, value: float) -> None:
    """Fills a tile. Of the two ways, only `iota` is documented as exact for all of int32."""
    if tile.dtype in (nl.int32, nl.uint32) and abs(value) > 2**24:
        signed = (int(value) + 2**31) % 2**32 - 2**31
        pattern = [[0, math.prod(tile.shape[1:])]]
        nisa.iota(dst=tile.view(nl.int32), pattern=pattern, offset=signed, channel_multiplier=0)
    else:
        nisa.memset(dst=tile, value=value)
