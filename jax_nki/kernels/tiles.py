"""Bounds-clamped tile loads and stores: two helpers for kernel authors, and the ops' kernels.

Any int32 is safe as a start or a bound. Nothing here uses a dynamic loop, so the helpers may be
called inside one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import nki
import nki.isa as nisa
import nki.language as nl

from .lib.dtypes import Shape, Tensor
from .lib.portable import dma_copy
from .lib.ranges import PARTITIONS
from .tiles_blocks import Block, block_view, read_in_bounds, write_in_bounds
from .tiles_indices import Index, IndexLike, Indices, add, as_index, clip, subtract

__all__ = ["load_clamped", "store_clamped"]

Bounds: TypeAlias = "Sequence[IndexLike | None] | None"
_Blocks = list[tuple[Shape, Block]]  # Each block, with its origin in the tile.

_COLUMNS = 2048  # A block and its temporaries then take under a third of a partition.
_FREE_DIMS = 2  # AWS's own gathers have patterns of three dimensions at most.


def load_clamped(
    x: Tensor,
    start: Sequence[IndexLike],
    shape: Sequence[int],
    bounds: Bounds = None,
    fill: float = 0,
) -> Tensor:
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
    start, limits = _clamp_indices(x, start, bounds, block.shape, block.partitions)
    tile = block.allocate(x.dtype)
    _fill(tile, fill)
    read_in_bounds(tile, x, start, limits, block)
    return tile.reshape(tuple(shape)) if len(shape) > 1 else tile


def store_clamped(
    x: Tensor, tile: Tensor, start: Sequence[IndexLike], bounds: Bounds = None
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
    start, limits = _clamp_indices(x, start, bounds, block.shape, block.partitions)
    # Partitions cannot be shifted on chip, so the tile goes through HBM.
    in_hbm = nl.ndarray((1, *block.shape), dtype=x.dtype, buffer=nl.private_hbm)
    dma_copy(dst=in_hbm.reshape(tuple(tile.shape)), src=tile)
    window = Block(_clipped_shape(block.shape, x), block.axis)
    _store_blocks(x, in_hbm, 0, start, limits, [((0,) * len(x.shape), window)], accumulate=False)


@nki.jit
def load_tiles(
    x: Tensor,
    shape: Shape,
    start_dims: tuple[int, ...],
    bound_dims: tuple[int, ...],
    fill: tuple[str, tuple[int, ...]],
    *indices: Tensor,
) -> Tensor:
    """Loads a clamped tile of `x` for each lane of a `vmap`, and returns `[lanes, *shape]`.

    Args:
      x: The source. A vector counts as a matrix of one row.
      shape: The shape of one tile, of two or more dimensions.
      start_dims: The dimensions that have a start. The others start at 0.
      bound_dims: The dimensions that have a bound.
      fill: The name of a signed integer type, and the fill value's bits as words of that type.
      indices: An `int32[1, lanes]` for each of `start_dims`, and then for each of `bound_dims`.
    """
    lanes = indices[0].shape[1] if indices else 1
    out = nl.ndarray((lanes, *shape), dtype=x.dtype, buffer=nl.shared_hbm)
    x, tiles, (word_type, words) = _as_words(_at_least_2d(x)), _as_words(out), fill
    shape = tuple(tiles.shape[1:])
    for lane, blocks in _own_blocks(lanes, shape, nl.num_programs()):
        start, limits = _lane_indices(x, shape, start_dims, bound_dims, indices, lane, blocks)
        for origin, block in blocks:
            tile = block.allocate(x.dtype)
            for i, word in enumerate(words):
                _fill(tile.view(getattr(nl, word_type))[:, i :: len(words)], word)
            read_in_bounds(tile, x, list(map(add, start, origin)), limits, block)
            in_out = Block((1, *block.shape), 1 + block.axis)
            dma_copy(dst=block_view(tiles, (lane, *origin), in_out), src=tile)
    return out


@nki.jit
def store_tiles(
    x: Tensor,
    tiles: Tensor,
    start_dims: tuple[int, ...],
    bound_dims: tuple[int, ...],
    accumulate: bool,
    *indices: Tensor,
) -> Tensor:
    """Writes `tiles[lanes, *shape]` into `x` in place, or adds them to it, and returns `x`.

    The other arguments are those of `load_tiles`. Only tiles that are added may overlap.
    """
    result, x = x, _at_least_2d(x)
    if not accumulate:
        x, tiles = _as_words(x), _as_words(tiles)
    lanes, shape = tiles.shape[0], tuple(tiles.shape[1:])
    # One window's blocks are disjoint, but two lanes' sums would race, so one core does those.
    cores = 1 if accumulate and lanes > 1 else nl.num_programs()
    for lane, blocks in _own_blocks(lanes, _clipped_shape(shape, x), cores):
        start, limits = _lane_indices(x, shape, start_dims, bound_dims, indices, lane, blocks)
        _store_blocks(x, tiles, lane, start, limits, blocks, accumulate=accumulate)
    return result


def _at_least_2d(x: Tensor) -> Tensor:
    return x.reshape((1, x.size)) if len(x.shape) == 1 else x


def _as_words(x: Tensor) -> Tensor:
    """The engines cannot hold an int64, so each moves as a last dimension of two words."""
    return x.view(nl.int32).reshape((*x.shape, 2)) if x.dtype == nl.int64 else x


def _store_blocks(
    x: Tensor,
    tiles: Tensor,
    lane: int,
    start: Indices,
    limits: Indices,
    blocks: _Blocks,
    accumulate: bool,
) -> None:
    """Updates `blocks` of the window inside `x` that is nearest to the tile `tiles[lane]`."""
    corner, in_tile, tile_limits = [], [], []
    for at, limit, size, extent in zip(start, limits, tiles.shape[1:], x.shape, strict=True):
        corner.append(clip(at, 0, extent - min(size, extent)))
        in_tile.append(subtract(corner[-1], at))
        is_whole = isinstance(limit, int) and limit == extent
        tile_limits.append(size if is_whole else clip(subtract(limit, at), 0, size))
    for origin, block in blocks:
        at, source = (list(map(add, each, origin)) for each in (corner, in_tile))
        write_in_bounds(x, at, block, tiles, [lane, *source], [lane + 1, *tile_limits], accumulate)


def _clipped_shape(shape: Sequence[int], x: Tensor) -> Shape:
    return tuple(map(min, shape, x.shape))


def _tile_block(x: Tensor, shape: Sequence[int]) -> Block:
    axis = len(x.shape) - len(shape)
    if axis < 0 or not min(2, len(x.shape)) <= len(shape) <= 1 + _FREE_DIMS:
        raise ValueError(
            f"the tile's shape is {tuple(shape)} and x's is {tuple(x.shape)}; give the tile 2 to "
            f"{1 + _FREE_DIMS} dimensions, and no more than x has"
        )
    return Block((1,) * axis + tuple(shape), axis)


def _clamp_indices(
    x: Tensor, start: Sequence[IndexLike], bounds: Bounds, shape: Shape, partitions: int
) -> tuple[list[Index], list[Index]]:
    """Clamps a tile's start and bounds so that no sum overflows. They select the same data."""
    bounds = [None] * len(x.shape) if bounds is None else bounds
    if len(start) != len(x.shape) or len(bounds) != len(x.shape):
        raise ValueError(
            f"start has {len(start)} entries and bounds has {len(bounds)}; give each one entry "
            f"for each dimension of x, whose shape is {tuple(x.shape)}"
        )
    starts = [
        clip(as_index(at, partitions), -size, extent)
        for at, size, extent in zip(start, shape, x.shape, strict=True)
    ]
    limits = [
        extent if bound is None else clip(as_index(bound, partitions), 0, extent)
        for bound, extent in zip(bounds, x.shape, strict=True)
    ]
    return starts, limits


def _lane_indices(
    x: Tensor,
    shape: Shape,
    start_dims: tuple[int, ...],
    bound_dims: tuple[int, ...],
    indices: Sequence[Tensor],
    lane: int,
    blocks: _Blocks,
) -> tuple[list[Index], list[Index]]:
    own = (index[:, lane : lane + 1] for index in indices)
    start = [next(own) if dim in start_dims else 0 for dim in range(len(shape))]
    bounds = [next(own) if dim in bound_dims else None for dim in range(len(shape))]
    return _clamp_indices(x, start, bounds, shape, max(block.partitions for _, block in blocks))


def _own_blocks(lanes: int, shape: Shape, cores: int) -> Iterator[tuple[int, _Blocks]]:
    """Yields this core's blocks for each lane. The cores take the blocks in turn."""
    blocks = _split_into_blocks(shape)
    core = nl.program_id(0)
    for lane in range(lanes):
        numbered = enumerate(blocks, start=lane * len(blocks))
        if own := [block for number, block in numbered if number % cores == core]:
            yield lane, own


def _split_into_blocks(shape: Shape) -> _Blocks:
    """Cuts `shape` into blocks that fit SBUF."""
    last = len(shape) - 1
    axis = max(range(last), key=lambda dim: min(shape[dim], PARTITIONS))
    steps = [1] * len(shape)
    steps[axis] = min(shape[axis], PARTITIONS)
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


def _fill(tile: Tensor, value: float) -> None:
    """Fills a tile. Of the two ways, only `iota` is documented as exact for all of int32."""
    if tile.dtype in (nl.int32, nl.uint32) and abs(value) > 2**24:
        signed = (int(value) + 2**31) % 2**32 - 2**31
        pattern = [[0, math.prod(tile.shape[1:])]]
        nisa.iota(dst=tile.view(nl.int32), pattern=pattern, offset=signed, channel_multiplier=0)
    else:
        nisa.memset(dst=tile, value=value)
