"""Moves one SBUF-sized block of a clamped tile, without ever addressing outside the tensor.

What the chip does with a window that is partly out of range is not documented. So a read takes the
nearest window that is wholly inside, shifts it into place in SBUF, and selects what is in bounds;
and a write is a read-modify-write of that same inside window.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import nki.isa as nisa
import nki.language as nl

from .tiles_integers import Integer, add, clip, counting, is_static, scale, subtract

_INT32_MAX = 2**31 - 1


class Block(NamedTuple):
    """A box of a tensor, held in SBUF with dimension `axis` over the partitions."""

    shape: tuple[int, ...]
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

    def allocate(self, dtype: Any) -> Any:
        return nl.ndarray((self.partitions, self.columns), dtype=dtype, buffer=nl.sbuf)


def hbm_view(x: Any, corner: Sequence[Integer], block: Block, *, gather: bool = False) -> Any:
    """The block of `x` at `corner`, which must be wholly inside it.

    With `gather`, `corner[block.axis]` names each partition's own position.
    """
    strides = [math.prod(x.shape[dim + 1 :]) for dim in range(len(x.shape))]
    free = [[strides[dim], block.shape[dim]] for dim in block.free_dims] or [[1, 1]]
    offset = sum(at * stride for at, stride in zip(corner, strides, strict=True) if is_static(at))
    dynamic = [dim for dim, at in enumerate(corner) if not is_static(at)]
    if not dynamic:
        return x.ap([[strides[block.axis], block.partitions], *free], offset=offset)

    # An access has one run-time index. Counting it in the largest unit keeps it small.
    unit = strides[dynamic[-1]]
    if x.size // unit > _INT32_MAX:
        raise ValueError(
            f"a tensor of shape {tuple(x.shape)} has too many positions for the chip's 32-bit "
            "index; split it, or start its last dimensions at a constant 0"
        )
    index: Integer = 0
    for dim in dynamic:
        index = add(index, scale(corner[dim], strides[dim] // unit))
    units = x.reshape((x.size // unit, unit))
    if gather:
        pattern = [[unit, block.partitions], *free]
        return units.ap(pattern, offset=offset, vector_offset=index, indirect_dim=0)
    pattern = [[strides[block.axis], block.partitions], *free]
    return units.ap(pattern, offset=offset, scalar_offset=index[0:1, :], indirect_dim=0)


def overlay(
    dst: Any, x: Any, start: Sequence[Integer], limits: Sequence[Integer], block: Block
) -> None:
    """Sets `dst[i] = x[start + i]` where `0 <= start + i < limits`, and leaves the rest of `dst`.

    `limits` must not exceed `x.shape`, and `limits - start` must fit in an int32.
    """
    keep = _in_bounds(start, limits, block)
    if keep is None:
        nisa.dma_copy(dst=dst, src=hbm_view(x, start, block))
    else:
        nisa.tensor_copy_predicated(dst=dst, src=_read_inside(x, start, block), predicate=keep)


def _read_inside(x: Any, start: Sequence[Integer], block: Block) -> Any:
    """A tile that holds `x[start + i]` where that is inside `x`, and anything elsewhere."""
    partitions, columns, axis = block.partitions, block.columns, block.axis
    sizes = [min(pair) for pair in zip(block.shape, x.shape, strict=True)]
    first = start[axis]
    gather = partitions > 1 and not (is_static(first) and 0 <= first <= x.shape[axis] - partitions)
    corner = []
    for dim, at in enumerate(start):
        if gather and dim == axis:  # Partitions cannot be shifted, so each clamps its own row.
            rows = clip(add(at, counting(partitions)), 0, x.shape[dim] - 1)
            corner.append(counting(partitions, rows, step=0) if is_static(rows) else rows)
        else:
            corner.append(clip(at, 0, x.shape[dim] - sizes[dim]))
    sizes[axis] = partitions
    window = Block(tuple(sizes), axis)
    source = hbm_view(x, corner, window, gather=gather)

    shift: Integer = 0
    for dim in block.free_dims:
        shift = add(shift, scale(subtract(start[dim], corner[dim]), block.column_stride(dim)))
    margin = 0 if is_static(shift) and shift == 0 else columns

    # Laid out with the block's strides, the window is one flat shift from its place.
    width = columns + 2 * margin
    frame = nl.ndarray((partitions, width), dtype=x.dtype, buffer=nl.sbuf)
    free = [[block.column_stride(dim), sizes[dim]] for dim in window.free_dims] or [[1, 1]]
    nisa.dma_copy(dst=frame.ap([[width, partitions], *free], offset=margin), src=source)
    if not margin:
        return frame
    first = clip(add(shift, margin), 0, 2 * margin)  # Beyond that, nothing is in bounds.
    if is_static(first):
        return frame[:, first : first + columns]
    shifted = block.allocate(x.dtype)
    pattern = [[width, partitions], [1, columns]]
    moved = frame.ap(pattern, offset=0, scalar_offset=first[0:1, :], indirect_dim=1)
    nisa.tensor_copy(dst=shifted, src=moved, engine=nisa.engine.vector)
    return shifted


def _in_bounds(start: Sequence[Integer], limits: Sequence[Integer], block: Block) -> Any:
    """A predicate tile of `0 <= start + i < limits` in every dimension; None if that is certain."""
    free = [block.shape[dim] for dim in block.free_dims] or [1]
    keep = None
    for dim, (at, limit) in enumerate(zip(start, limits, strict=True)):
        if is_static(at) and is_static(limit) and 0 <= at <= limit - block.shape[dim]:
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


def _between(low: Integer, high: Integer, block: Block, dim: int) -> Any:
    """`low <= i < high` for each position `i` of the block along `dim`.

    Positions are small, so rounding a large `low` or `high` to float32 changes no comparison.
    """
    shape = (block.partitions, 1 if dim == block.axis else block.shape[dim])
    position = nl.ndarray(shape, dtype=nl.float32, buffer=nl.sbuf)
    step = 1 if dim == block.axis else 0
    nisa.iota(dst=position, pattern=[[1, shape[1]]], offset=0, channel_multiplier=step)
    mask = nl.ndarray(shape, dtype=nl.uint8, buffer=nl.sbuf)
    nisa.tensor_scalar(dst=mask, data=position, op0=nl.less, operand0=_as_float(high, block))
    if not (is_static(low) and low <= 0):
        nisa.scalar_tensor_tensor(
            dst=mask,
            data=position,
            op0=nl.greater_equal,
            operand0=_as_float(low, block),
            op1=nl.multiply,
            operand1=mask,
        )
    return mask


def _as_float(value: Integer, block: Block) -> Any:
    if is_static(value):
        return float(value)
    column = nl.ndarray((block.partitions, 1), dtype=nl.float32, buffer=nl.sbuf)
    nisa.tensor_copy(dst=column, src=value[0 : block.partitions, :])
    return column


def update(
    x: Any,
    corner: Sequence[Integer],
    block: Block,
    tiles: Any,
    start: Sequence[Integer],
    limits: Sequence[Integer],
    *,
    accumulate: bool = False,
) -> None:
    """Overlays the block of `x` at `corner` with `tiles` at `start`, or adds that to it.

    `tiles` is in HBM, and may have more leading dimensions than `x`.
    """
    window = hbm_view(x, corner, block)
    values = block.allocate(x.dtype)
    nisa.dma_copy(dst=values, src=window)
    extra = len(tiles.shape) - len(x.shape)
    source = Block((1,) * extra + block.shape, extra + block.axis)
    if accumulate:
        addend = block.allocate(x.dtype)
        nisa.memset(dst=addend, value=0)
        overlay(addend, tiles, start, limits, source)
        nisa.tensor_tensor(dst=values, data1=values, data2=addend, op=nl.add)
    else:
        overlay(values, tiles, start, limits, source)
    nisa.dma_copy(dst=window, src=values)
