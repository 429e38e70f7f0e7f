"""Moves one SBUF-sized block of a clamped tile, without ever addressing outside the tensor.

What the chip does with a window that is partly out of range is not documented. So a read takes the
nearest window that is wholly inside, shifts it into place in SBUF, and selects what is in bounds;
and a write is a read-modify-write of that same inside window.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import nki.isa as nisa
import nki.language as nl

from .lib.dtypes import DType, Shape, Tensor
from .lib.portable import dma_copy
from .lib.sbuf import partition_iota
from .tiles_indices import Index, Indices, add, as_column, clip, scale, subtract

_INT32_MAX = 2**31 - 1


class Block(NamedTuple):
    """The shape of part of a tensor in SBUF, whose dimension `axis` lies across the partitions."""

    shape: Shape
    axis: int

    @property
    def partitions(self) -> int:
        return self.shape[self.axis]

    @property
    def columns(self) -> int:
        return math.prod(self.shape) // self.partitions

    @property
    def free_dims(self) -> list[int]:
        """The dimensions that lie along each partition."""
        return [dim for dim, size in enumerate(self.shape) if dim != self.axis and size > 1]

    def column_stride(self, dim: int) -> int:
        return math.prod(self.shape[later] for later in self.free_dims if later > dim)

    def allocate(self, dtype: DType) -> Tensor:
        return nl.ndarray((self.partitions, self.columns), dtype=dtype, buffer=nl.sbuf)


def block_view(x: Tensor, corner: Indices, block: Block, *, gather: bool = False) -> Tensor:
    """The block of `x` at `corner`, which must be wholly inside it.

    With `gather`, `corner[block.axis]` names each partition's own position.
    """
    strides = [math.prod(x.shape[dim + 1 :]) for dim in range(len(x.shape))]
    free = [[strides[dim], block.shape[dim]] for dim in block.free_dims] or [[1, 1]]
    offset = sum(at * strides[dim] for dim, at in enumerate(corner) if isinstance(at, int))
    dynamic = [dim for dim, at in enumerate(corner) if not isinstance(at, int)]
    if not dynamic:
        return x.ap([[strides[block.axis], block.partitions], *free], offset=offset)

    # An access has one run-time index. Counting it in the largest unit keeps it small.
    unit = strides[dynamic[-1]]
    if x.size // unit > _INT32_MAX:
        raise ValueError(
            f"a tensor of shape {tuple(x.shape)} has too many positions for the chip's 32-bit "
            "index; split it, or start its last dimensions at a constant 0"
        )
    index: Index = 0
    for dim in dynamic:
        index = add(index, scale(corner[dim], strides[dim] // unit))
    units = x.reshape((x.size // unit, unit))
    assert not isinstance(index, int)
    if gather:
        pattern = [[unit, block.partitions], *free]
        return units.ap(pattern, offset=offset, vector_offset=index, indirect_dim=0)
    pattern = [[strides[block.axis], block.partitions], *free]
    return units.ap(pattern, offset=offset, scalar_offset=index[0:1, :], indirect_dim=0)


def read_in_bounds(dst: Tensor, x: Tensor, start: Indices, limits: Indices, block: Block) -> None:
    """Sets `dst[i] = x[start + i]` where `0 <= start + i < limits`, and leaves the rest of `dst`.

    `limits` must not exceed `x.shape`, and `limits - start` must fit in an int32.
    """
    keep = _in_bounds(start, limits, block)
    if keep is None:
        dma_copy(dst=dst, src=block_view(x, start, block))
    else:
        nisa.tensor_copy_predicated(dst=dst, src=_read_inside(x, start, block), predicate=keep)


def _read_inside(x: Tensor, start: Indices, block: Block) -> Tensor:
    """A tile that holds `x[start + i]` where that is inside `x`, and anything elsewhere."""
    partitions, columns, axis = block.partitions, block.columns, block.axis
    sizes = [min(pair) for pair in zip(block.shape, x.shape, strict=True)]
    first = start[axis]
    is_inside = isinstance(first, int) and 0 <= first <= x.shape[axis] - partitions
    gather = partitions > 1 and not is_inside
    corner = []
    for dim, at in enumerate(start):
        if gather and dim == axis:  # Partitions cannot be shifted, so each clamps its own row.
            rows = clip(add(at, partition_iota((partitions, 1))), 0, x.shape[dim] - 1)
            corner.append(as_column(rows, partitions))
        else:
            corner.append(clip(at, 0, x.shape[dim] - sizes[dim]))
    sizes[axis] = partitions
    window = Block(tuple(sizes), axis)
    source = block_view(x, corner, window, gather=gather)

    shift: Index = 0
    for dim in block.free_dims:
        shift = add(shift, scale(subtract(start[dim], corner[dim]), block.column_stride(dim)))
    margin = 0 if isinstance(shift, int) and shift == 0 else columns

    # If the window is given the block's strides, one shift along the partition aligns it.
    width = columns + 2 * margin
    padded = nl.ndarray((partitions, width), dtype=x.dtype, buffer=nl.sbuf)
    free = [[block.column_stride(dim), sizes[dim]] for dim in window.free_dims] or [[1, 1]]
    dma_copy(dst=padded.ap([[width, partitions], *free], offset=margin), src=source)
    if not margin:
        return padded
    first = clip(add(shift, margin), 0, 2 * margin)  # Beyond that, nothing is in bounds.
    if isinstance(first, int):
        return padded[:, first : first + columns]
    shifted = block.allocate(x.dtype)
    pattern = [[width, partitions], [1, columns]]
    moved = padded.ap(pattern, offset=0, scalar_offset=first[0:1, :], indirect_dim=1)
    nisa.tensor_copy(dst=shifted, src=moved, engine=nisa.engine.vector)
    return shifted


def _in_bounds(start: Indices, limits: Indices, block: Block) -> Tensor | None:
    """A predicate tile of `0 <= start + i < limits` in every dimension; None if that is certain."""
    free = [block.shape[dim] for dim in block.free_dims] or [1]
    keep = None
    for dim, (at, limit) in enumerate(zip(start, limits, strict=True)):
        if isinstance(at, int) and isinstance(limit, int) and 0 <= at <= limit - block.shape[dim]:
            continue
        mask = _between(subtract(0, at), subtract(limit, at), block, dim)
        own = [block.shape[each] if each == dim else 1 for each in block.free_dims] or [1]
        mask = mask.reshape((block.partitions, *own))
        for position, size in enumerate(free, start=1):
            if mask.shape[position] != size:
                mask = mask.broadcast(position, size)
        if keep is None:
            keep = nl.ndarray((block.partitions, *free), dtype=nl.uint8, buffer=nl.sbuf)
            nisa.tensor_copy(dst=keep, src=mask)
        else:
            nisa.tensor_tensor(dst=keep, data1=keep, data2=mask, op=nl.multiply)
    return None if keep is None else keep.reshape((block.partitions, block.columns))


def _between(low: Index, high: Index, block: Block, dim: int) -> Tensor:
    """`low <= i < high` for each position `i` of the block along `dim`.

    Positions are small, so rounding a large `low` or `high` to float32 changes no comparison.
    """
    shape = (block.partitions, 1 if dim == block.axis else block.shape[dim])
    position = nl.ndarray(shape, dtype=nl.float32, buffer=nl.sbuf)
    step = 1 if dim == block.axis else 0
    nisa.iota(dst=position, pattern=[[1, shape[1]]], offset=0, channel_multiplier=step)
    mask = nl.ndarray(shape, dtype=nl.uint8, buffer=nl.sbuf)
    nisa.tensor_scalar(dst=mask, data=position, op0=nl.less, operand0=_as_float(high, block))
    if not (isinstance(low, int) and low <= 0):
        least = _as_float(low, block)  # The next line is `mask *= position >= least`.
        nisa.scalar_tensor_tensor(mask, position, nl.greater_equal, least, nl.multiply, mask)
    return mask


def _as_float(value: Index, block: Block) -> float | Tensor:
    if isinstance(value, int):
        return float(value)
    column = nl.ndarray((block.partitions, 1), dtype=nl.float32, buffer=nl.sbuf)
    nisa.tensor_copy(dst=column, src=value[0 : block.partitions, :])
    return column


def write_in_bounds(
    x: Tensor,
    corner: Indices,
    block: Block,
    tiles: Tensor,
    start: Indices,
    limits: Indices,
    accumulate: bool,
) -> None:
    """Sets `x[corner + i] = tiles[start + i]`, or adds it, where `0 <= start + i < limits`.

    `tiles` is in HBM, and may have more leading dimensions than `x`.
    """
    window = block_view(x, corner, block)
    values = block.allocate(x.dtype)
    dma_copy(dst=values, src=window)
    extra = len(tiles.shape) - len(x.shape)
    source = Block((1,) * extra + block.shape, extra + block.axis)
    if accumulate:
        addend = block.allocate(x.dtype)
        nisa.memset(dst=addend, value=0)
        read_in_bounds(addend, tiles, start, limits, source)
        nisa.tensor_tensor(dst=values, data1=values, data2=addend, op=nl.add)
    else:
        read_in_bounds(values, tiles, start, limits, source)
    dma_copy(dst=window, src=values)
