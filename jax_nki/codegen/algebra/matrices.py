"""Makes the nodes that move a matrix's elements without changing them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from jax_nki.codegen.graph import (
    LARGE,
    Bounds,
    Dims,
    Frame,
    Kind,
    Node,
    footprint,
    graph,
    length,
    merged,
)
from jax_nki.ir import dtypes
from jax_nki.ir.chips import PARTITIONS
from jax_nki.ir.dtypes import DType

# Beyond this many bytes a partition, a pattern is made again on each trip rather than kept.
_WORTH_KEEPING = 8 << 10
_MOVES = (Kind.SPLICE, Kind.TRANSPOSE, Kind.COLUMNS, Kind.COPY)

Part = tuple[Node, int, int]  # A matrix, and the start and length of a run of its elements.


def hull(nodes: Sequence[Node]) -> Bounds:
    return min(node.bounds[0] for node in nodes), max(node.bounds[1] for node in nodes)


def _pattern(
    kind: Kind, operands: Sequence[Node], params: Any, frame: Frame, dtype: DType, bounds: Any
) -> Node:
    hoist = footprint(frame, dtype) <= _WORTH_KEEPING
    return graph().add(kind, operands, params, frame, dtype, bounds, hoist=hoist)


def fill(value: float, dtype: DType, frame: Frame = (1, 1)) -> Node:
    """A constant. `value` must be one that `dtype` holds."""
    if dtype.is_integer:
        return _pattern(Kind.FILL, (), (int(value), 1), frame, dtype, (int(value),) * 2)
    value = math.nan if math.isnan(value) else float(value)
    # The sign tells -0.0 from 0.0, which are equal as keys.
    return _pattern(Kind.FILL, (), (value, math.copysign(1, value)), frame, dtype, None)


def iota(frame: Frame, row_step: int, column_step: int) -> Node:
    highest = (frame[0] - 1) * row_step + (frame[1] - 1) * column_step
    return _pattern(Kind.IOTA, (), (row_step, column_step), frame, dtypes.int32, (0, highest))


def broadcast(x: Node, frame: Frame) -> Node:
    """`x`, which may have one column, or one block of the rows, at full size."""
    if x.frame == frame:
        return x
    if x.is_constant:
        return fill(x.params[0], x.dtype, frame)
    if x.kind is Kind.IOTA and (x.rows == frame[0] or not x.params[0]):
        return iota(frame, x.params[0], x.params[1] * (x.columns > 1))
    return _pattern(Kind.COPY, (x,), (), frame, x.dtype, x.bounds)


def origin(x: Node) -> tuple[Node, int]:
    """The matrix whose elements, from some start, are those of `x` in order."""
    if x.kind is Kind.SPLICE and len(x.operands) == 1:
        return x.operands[0], x.params[0][0]
    return x, 0


def is_in_hbm(x: Node) -> bool:
    """Whether `x` is sure to have a copy in HBM, from which any window is one DMA away."""
    return origin(x)[0].is_born_in_hbm


def flat(x: Node) -> Node:
    """A matrix of any frame with the elements of `x` in order, for those who ignore frames."""
    source, _ = origin(x)
    return source if source.size == x.size else x


def splice(parts: Sequence[Part], frame: Frame) -> Node:
    """Runs of elements, end to end."""
    sources, runs = [], []
    for x, start, count in parts:
        source, offset = origin(x)
        sources.append(source)
        runs.append((offset + start, count))
    first = sources[0]
    if len(parts) == 1:
        if first.is_constant:
            return fill(first.params[0], first.dtype, frame)
        if first.frame == frame and not first.is_born_in_hbm:
            return first
    return graph().add(Kind.SPLICE, sources, tuple(runs), frame, first.dtype, hull(sources))


def regroup(x: Node, frame: Frame) -> Node:
    """The same elements in the same order, in rows of another length."""
    if x.frame == frame:
        return x
    if x.kind is Kind.IOTA and merged(tuple(zip(x.frame, x.params, strict=True))) == ((x.size, 1),):
        return iota(frame, frame[1], 1)
    if x.frame == frame[::-1] and 1 in frame and not is_in_hbm(x):
        return transpose(x)
    return splice([(x, 0, x.size)], frame)


def transpose(x: Node) -> Node:
    frame = (x.columns, x.rows)
    if x.size == 1:
        return x
    if x.is_constant or (1 in frame and is_in_hbm(x)):
        return splice([(x, 0, x.size)], frame)
    if x.kind is Kind.IOTA:
        return iota(frame, *x.params[::-1])
    if x.kind is Kind.TRANSPOSE:
        return x.operands[0]
    return graph().add(Kind.TRANSPOSE, (x,), (), frame, x.dtype, x.bounds)


def columns(x: Node, offset: int, dims: Dims) -> Node:
    """A strided walk over the columns of each row."""
    dims = merged(dims)
    if dims == ((x.columns, 1),):
        return x
    if x.columns == 1 or x.is_constant:
        return broadcast(x, (x.rows, length(dims)))
    frame = (x.rows, length(dims))
    return graph().add(Kind.COLUMNS, (x,), ((offset, dims),), frame, x.dtype, x.bounds)


def side_by_side(parts: Sequence[Node]) -> Node:
    walks = tuple((0, ((part.columns, 1),)) for part in parts)
    frame = (parts[0].rows, sum(part.columns for part in parts))
    return graph().add(Kind.COLUMNS, parts, walks, frame, parts[0].dtype, hull(parts))


def effort(x: Node, source: Node) -> float:
    """About how many instructions move `source` to `x`, or infinity if SBUF is too small."""
    total, seen, pending = 0.0, {source, origin(source)[0]}, [x]
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if node.kind is Kind.WINDOW or footprint(node.frame, node.dtype) > LARGE:
            return math.inf
        blocks = -(-node.rows // PARTITIONS)
        if node.kind is Kind.SPLICE:
            runs = zip(node.operands, node.params, strict=True)
            total += blocks + sum(
                count / part.columns / PARTITIONS + 1 for part, (_, count) in runs
            )
        elif node.kind is Kind.TRANSPOSE:
            total += 1.5 * blocks * -(-node.columns // PARTITIONS)
        total += footprint(node.frame, node.dtype) / _WORTH_KEEPING
        pending += node.operands if node.kind in _MOVES else ()
    return total


def window(x: Node, offset: int | Node, row_dims: Dims, column_dims: Dims) -> Node:
    """A strided walk over all the elements of `x`, read from HBM."""
    frame = (length(row_dims), length(column_dims))
    source, start = origin(x)
    if not isinstance(offset, int):
        operands = [source, offset]
    elif merged(row_dims + column_dims) == ((frame[0] * frame[1], 1),):
        return splice([(x, offset, frame[0] * frame[1])], frame)
    else:
        operands, start = [source], start + offset
    params = (start, merged(row_dims), merged(column_dims))
    return graph().add(Kind.WINDOW, operands, params, frame, x.dtype, x.bounds)


def update_window(
    x: Node, update: Node, offset: int | Node, row_dims: Dims, column_dims: Dims
) -> Node:
    """`x`, in HBM, with `update` in place of the window."""
    x = flat(x)
    operands, start = ([x, update], offset) if isinstance(offset, int) else ([x, update, offset], 0)
    params = (start, merged(row_dims), merged(column_dims))
    return graph().add(Kind.UPDATE_WINDOW, operands, params, x.frame, x.dtype, hull([x, update]))
