"""Makes the nodes that move a matrix's elements without changing them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from jax_nki.codegen.graph import (
    LARGE,
    AccessPattern,
    Bounds,
    Node,
    Opcode,
    Shape2D,
    coalesce,
    graph,
    length,
    partition_bytes,
)
from jax_nki.ir import dtypes
from jax_nki.ir.chips import PARTITIONS
from jax_nki.ir.dtypes import DType

# Beyond this many bytes a partition, a pattern is made again on each trip rather than kept.
_WORTH_KEEPING = 8 << 10
_MOVES = (Opcode.CONCAT_FLAT, Opcode.TRANSPOSE, Opcode.STRIDED_COPY, Opcode.COPY)

Part = tuple[Node, int, int]  # A matrix, and the start and length of a run of its elements.


def hull(nodes: Sequence[Node]) -> Bounds:
    return min(node.bounds[0] for node in nodes), max(node.bounds[1] for node in nodes)


def _pattern(
    opcode: Opcode,
    operands: Sequence[Node],
    params: Any,
    shape2d: Shape2D,
    dtype: DType,
    bounds: Any,
) -> Node:
    hoist = partition_bytes(shape2d, dtype) <= _WORTH_KEEPING
    return graph().add(opcode, operands, params, shape2d, dtype, bounds, hoist=hoist)


def fill(value: float, dtype: DType, shape2d: Shape2D = (1, 1)) -> Node:
    """A constant. `value` must be one that `dtype` holds."""
    if dtype.is_integer:
        return _pattern(Opcode.FILL, (), (int(value), 1), shape2d, dtype, (int(value),) * 2)
    value = math.nan if math.isnan(value) else float(value)
    # The sign tells -0.0 from 0.0, which are equal as keys.
    return _pattern(Opcode.FILL, (), (value, math.copysign(1, value)), shape2d, dtype, None)


def iota(shape2d: Shape2D, row_step: int, column_step: int) -> Node:
    highest = (shape2d[0] - 1) * row_step + (shape2d[1] - 1) * column_step
    return _pattern(Opcode.IOTA, (), (row_step, column_step), shape2d, dtypes.int32, (0, highest))


def broadcast(x: Node, shape2d: Shape2D) -> Node:
    """`x`, which may have one column, or one block of the rows, at full size."""
    if x.shape2d == shape2d:
        return x
    if x.is_constant:
        return fill(x.params[0], x.dtype, shape2d)
    if x.opcode is Opcode.IOTA and (x.rows == shape2d[0] or not x.params[0]):
        return iota(shape2d, x.params[0], x.params[1] * (x.columns > 1))
    return _pattern(Opcode.COPY, (x,), (), shape2d, x.dtype, x.bounds)


def origin(x: Node) -> tuple[Node, int]:
    """The matrix whose elements, from some start, are those of `x` in order."""
    if x.opcode is Opcode.CONCAT_FLAT and len(x.operands) == 1:
        return x.operands[0], x.params[0][0]
    return x, 0


def is_in_hbm(x: Node) -> bool:
    """Whether `x` is sure to have a copy in HBM, from which any window is one DMA away."""
    return origin(x)[0].is_born_in_hbm


def flat(x: Node) -> Node:
    """A matrix of any shape with the elements of `x` in order, for those who ignore its shape."""
    source, _ = origin(x)
    return source if source.size == x.size else x


def concat_flat(parts: Sequence[Part], shape2d: Shape2D) -> Node:
    """Runs of elements, end to end."""
    sources, runs = [], []
    for x, start, count in parts:
        source, offset = origin(x)
        sources.append(source)
        runs.append((offset + start, count))
    first = sources[0]
    if len(parts) == 1:
        if first.is_constant:
            return fill(first.params[0], first.dtype, shape2d)
        if first.shape2d == shape2d and not first.is_born_in_hbm:
            return first
    return graph().add(
        Opcode.CONCAT_FLAT, sources, tuple(runs), shape2d, first.dtype, hull(sources)
    )


def regroup(x: Node, shape2d: Shape2D) -> Node:
    """The same elements in the same order, in rows of another length."""
    if x.shape2d == shape2d:
        return x
    if x.opcode is Opcode.IOTA and coalesce(tuple(zip(x.shape2d, x.params, strict=True))) == (
        (x.size, 1),
    ):
        return iota(shape2d, shape2d[1], 1)
    if x.shape2d == shape2d[::-1] and 1 in shape2d and not is_in_hbm(x):
        return transpose(x)
    return concat_flat([(x, 0, x.size)], shape2d)


def transpose(x: Node) -> Node:
    shape2d = (x.columns, x.rows)
    if x.size == 1:
        return x
    if x.is_constant or (1 in shape2d and is_in_hbm(x)):
        return concat_flat([(x, 0, x.size)], shape2d)
    if x.opcode is Opcode.IOTA:
        return iota(shape2d, *x.params[::-1])
    if x.opcode is Opcode.TRANSPOSE:
        return x.operands[0]
    return graph().add(Opcode.TRANSPOSE, (x,), (), shape2d, x.dtype, x.bounds)


def columns(x: Node, offset: int, dims: AccessPattern) -> Node:
    """A strided walk over the columns of each row."""
    dims = coalesce(dims)
    if dims == ((x.columns, 1),):
        return x
    if x.columns == 1 or x.is_constant:
        return broadcast(x, (x.rows, length(dims)))
    shape2d = (x.rows, length(dims))
    return graph().add(Opcode.STRIDED_COPY, (x,), ((offset, dims),), shape2d, x.dtype, x.bounds)


def side_by_side(parts: Sequence[Node]) -> Node:
    walks = tuple((0, ((part.columns, 1),)) for part in parts)
    shape2d = (parts[0].rows, sum(part.columns for part in parts))
    return graph().add(Opcode.STRIDED_COPY, parts, walks, shape2d, parts[0].dtype, hull(parts))


def relayout_cost(x: Node, source: Node) -> float:
    """About how many instructions move `source` to `x`, or infinity if SBUF is too small."""
    total, seen, pending = 0.0, {source, origin(source)[0]}, [x]
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if node.opcode is Opcode.WINDOW or partition_bytes(node.shape2d, node.dtype) > LARGE:
            return math.inf
        blocks = -(-node.rows // PARTITIONS)
        if node.opcode is Opcode.CONCAT_FLAT:
            runs = zip(node.operands, node.params, strict=True)
            total += blocks + sum(
                count / part.columns / PARTITIONS + 1 for part, (_, count) in runs
            )
        elif node.opcode is Opcode.TRANSPOSE:
            total += 1.5 * blocks * -(-node.columns // PARTITIONS)
        total += partition_bytes(node.shape2d, node.dtype) / _WORTH_KEEPING
        pending += node.operands if node.opcode in _MOVES else ()
    return total


def window(
    x: Node, offset: int | Node, row_dims: AccessPattern, column_dims: AccessPattern
) -> Node:
    """A strided walk over all the elements of `x`, read from HBM."""
    shape2d = (length(row_dims), length(column_dims))
    source, start = origin(x)
    if not isinstance(offset, int):
        operands = [source, offset]
    elif coalesce(row_dims + column_dims) == ((shape2d[0] * shape2d[1], 1),):
        return concat_flat([(x, offset, shape2d[0] * shape2d[1])], shape2d)
    else:
        operands, start = [source], start + offset
    params = (start, coalesce(row_dims), coalesce(column_dims))
    return graph().add(Opcode.WINDOW, operands, params, shape2d, x.dtype, x.bounds)


def update_window(
    x: Node, update: Node, offset: int | Node, row_dims: AccessPattern, column_dims: AccessPattern
) -> Node:
    """`x`, in HBM, with `update` in place of the window."""
    x = flat(x)
    operands, start = ([x, update], offset) if isinstance(offset, int) else ([x, update, offset], 0)
    params = (start, coalesce(row_dims), coalesce(column_dims))
    return graph().add(
        Opcode.UPDATE_WINDOW, operands, params, x.shape2d, x.dtype, hull([x, update])
    )
