"""Makes the nodes that move a matrix's elements without changing them."""

import math
from collections.abc import Sequence

from jax_nki.codegen import tuning
from jax_nki.codegen.graph import Node, graph, ops, shapes
from jax_nki.codegen.graph.shapes import AccessPattern, Shape2D, coalesce, length, partition_bytes
from jax_nki.ir import dtypes
from jax_nki.ir.chips import PARTITIONS
from jax_nki.ir.dtypes import DType
from jax_nki.kernels.lib.ranges import ceil_div

_MOVES = (ops.ConcatFlat, ops.Transpose, ops.StridedCopy, ops.Copy)

Part = tuple[Node, int, int]  # A matrix, and the start and length of a run of its elements.


def hull(nodes: Sequence[Node]) -> shapes.Bounds:
    return min(node.bounds[0] for node in nodes), max(node.bounds[1] for node in nodes)


def _pattern(
    op: ops.Op,
    operands: Sequence[Node],
    shape2d: Shape2D,
    dtype: DType,
    bounds: shapes.Bounds | None,
) -> Node:
    """A node that costs one instruction to make. A large one is made on each trip, and not kept."""
    hoist = partition_bytes(shape2d, dtype) <= tuning.TILE_BYTES
    return graph().add(op, operands, shape2d, dtype, bounds, hoist=hoist)


def fill(value: float, dtype: DType, shape2d: Shape2D = (1, 1)) -> Node:
    """A constant. `value` must be one that `dtype` holds."""
    if dtype.is_integer:
        return _pattern(ops.Fill(int(value)), (), shape2d, dtype, (int(value), int(value)))
    value = math.nan if math.isnan(value) else float(value)
    return _pattern(ops.Fill(value), (), shape2d, dtype, None)


def iota(shape2d: Shape2D, row_step: int, column_step: int) -> Node:
    highest = (shape2d[0] - 1) * row_step + (shape2d[1] - 1) * column_step
    return _pattern(ops.Iota(row_step, column_step), (), shape2d, dtypes.int32, (0, highest))


def iota_step(x: Node) -> int | None:
    """If `x` is an iota that rises evenly in row-major order, the step by which it does."""
    if not isinstance(x.op, ops.Iota):
        return None
    dims = coalesce(((x.rows, x.op.row_step), (x.columns, x.op.column_step)))
    return dims[0][1] if len(dims) == 1 else None


def broadcast(x: Node, shape2d: Shape2D) -> Node:
    """Broadcasts `x`, which may have one column or one block of the rows, to its full size."""
    if x.shape2d == shape2d:
        return x
    if x.is_constant:
        return fill(x.value, x.dtype, shape2d)
    if isinstance(x.op, ops.Iota) and (x.rows == shape2d[0] or not x.op.row_step):
        return iota(shape2d, x.op.row_step, x.op.column_step * (x.columns > 1))
    return _pattern(ops.Copy(), (x,), shape2d, x.dtype, x.bounds)


def origin(x: Node) -> tuple[Node, int]:
    """If `x` is one run of another matrix's elements, that matrix and where the run starts."""
    if isinstance(x.op, ops.ConcatFlat) and len(x.operands) == 1:
        return x.operands[0], x.op.runs[0][0]
    return x, 0


def is_in_hbm(x: Node) -> bool:
    """Whether `x` is sure to have a copy in HBM, from which any window is one DMA away."""
    return origin(x)[0].op.is_in_hbm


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
            return fill(first.value, first.dtype, shape2d)
        if first.shape2d == shape2d and not first.op.is_in_hbm:
            return first
    return graph().add(ops.ConcatFlat(tuple(runs)), sources, shape2d, first.dtype, hull(sources))


def regroup(x: Node, shape2d: Shape2D) -> Node:
    """The same elements in the same order, in rows of another length."""
    if x.shape2d == shape2d:
        return x
    if iota_step(x) == 1:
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
    if isinstance(x.op, ops.Iota):
        return iota(shape2d, x.op.column_step, x.op.row_step)
    if isinstance(x.op, ops.Transpose):
        return x.operands[0]
    return graph().add(ops.Transpose(), (x,), shape2d, x.dtype, x.bounds)


def matmul(x: Node, y: Node, batch: int, dtype: DType) -> Node:
    """`x.T @ y` for each of `batch` groups of columns.

    If `x` is a large transpose that would be made only now, the matmul does the transposing, so
    that it is never stored. On trn1 it cannot, because the tensor engine would spread NaNs.
    """
    rows = x.columns // batch
    if (
        isinstance(x.op, ops.Transpose)
        and x.scope.depth >= y.scope.depth
        and partition_bytes(x.shape2d, x.dtype) > tuning.CROWDED_BYTES
        and (batch == 1 or rows % PARTITIONS == 0)  # Each group must begin a block of rows.
        and graph().target.chip.generation > 2
    ):
        op, shape2d = ops.Matmul(batch, transposes_x=True), (x.columns, y.columns // batch)
        return graph().add(op, (x.operands[0], y), shape2d, dtype)
    return graph().add(ops.Matmul(batch), (x, y), (rows, y.columns), dtype)


def columns(x: Node, offset: int, dims: AccessPattern) -> Node:
    """A strided walk over the columns of each row."""
    dims = coalesce(dims)
    if dims == ((x.columns, 1),):
        return x
    if x.columns == 1 or x.is_constant:
        return broadcast(x, (x.rows, length(dims)))
    shape2d = (x.rows, length(dims))
    return graph().add(ops.StridedCopy(((offset, dims),)), (x,), shape2d, x.dtype, x.bounds)


def side_by_side(parts: Sequence[Node]) -> Node:
    whole = tuple((0, ((part.columns, 1),)) for part in parts)
    shape2d = (parts[0].rows, sum(part.columns for part in parts))
    return graph().add(ops.StridedCopy(whole), parts, shape2d, parts[0].dtype, hull(parts))


def relayout_cost(x: Node, source: Node) -> float:
    """About how many instructions move `source` to `x`, or infinity if SBUF is too small."""
    total, seen, pending = 0.0, {source, origin(source)[0]}, [x]
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        nbytes = partition_bytes(node.shape2d, node.dtype)
        if isinstance(node.op, ops.Window) or nbytes > graph().budget.large_bytes:
            return math.inf
        blocks = ceil_div(node.rows, PARTITIONS)
        if isinstance(node.op, ops.ConcatFlat):
            runs = zip(node.operands, node.op.runs, strict=True)
            total += blocks + sum(
                count / part.columns / PARTITIONS + 1 for part, (_, count) in runs
            )
        elif isinstance(node.op, ops.Transpose):
            total += 1.5 * blocks * ceil_div(node.columns, PARTITIONS)
        total += nbytes / tuning.TILE_BYTES
        pending += node.operands if isinstance(node.op, _MOVES) else ()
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
    op = ops.Window(start, coalesce(row_dims), coalesce(column_dims))
    return graph().add(op, operands, shape2d, x.dtype, x.bounds)


def update_window(
    x: Node, update: Node, offset: int | Node, row_dims: AccessPattern, column_dims: AccessPattern
) -> Node:
    """`x`, in HBM, with `update` in place of the window."""
    x = flat(x)
    operands, start = ([x, update], offset) if isinstance(offset, int) else ([x, update, offset], 0)
    op = ops.UpdateWindow(ops.Window(start, coalesce(row_dims), coalesce(column_dims)))
    return graph().add(op, operands, x.shape2d, x.dtype, hull([x, update]))
