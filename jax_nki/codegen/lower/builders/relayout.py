"""Moves an array's elements, so that chosen axes lie in the rows and columns of a matrix."""

import math

from jax_nki.codegen import tuning
from jax_nki.codegen.graph import Array, Node, graph, ops
from jax_nki.codegen.graph.shapes import Axes, Shape2D, block_height, partition_bytes, without
from jax_nki.ir.chips import PARTITIONS
from jax_nki.kernels.lib.ranges import ceil_div

from . import hbm, layout, matrices, move_costs, shuffles


def grouped(x: Array, leading: int) -> Node:
    """The node of `x`, with this many of its axes in the rows."""
    rows = x.extent(x.order[:leading])
    return matrices.regroup(x.node, (rows, x.node.size // rows))


def arrange(x: Array, rows: Axes, columns: Axes) -> Node:
    """Lays out an elementwise operand. It leaves to the instruction any broadcast that can."""
    if x.node.is_constant:
        return x.node
    if not set(columns) & set(x.order):
        columns = ()
    if not rows or set(rows) & set(x.order):
        return relayout(x, rows, columns)
    height = block_height(x.extent(rows))
    if hbm.holds(x.node) and columns[-1:] == x.order[-1:]:
        return matrices.window(x.node, 0, ((height, 0),), x.dims(columns))
    column = relayout(x, columns, ())
    return matrices.transpose(matrices.broadcast(column, (column.rows, height)))


def matrix(x: Array, rows: Axes, columns: Axes) -> Node:
    """Lays `x` out in full with these axes. It must be constant along any others."""
    rows, columns = (tuple(a for a in axes if x.shape[a] > 1) for axes in (rows, columns))
    return matrices.broadcast(arrange(x, rows, columns), (x.extent(rows), x.extent(columns)))


def in_order(x: Array, order: Axes | None = None, shape2d: Shape2D | None = None) -> Node:
    """A matrix with all the elements of `x`, with its axes in `order` or else row-major."""
    order = x.axes if order is None else order
    if not x.order:
        shape2d = shape2d or layout.default_layout(tuple(x.shape[axis] for axis in order))
        return matrices.broadcast(spread(x.node, shape2d), shape2d)
    node = x.node
    if x.order != order:  # Go straight to `shape2d` if the axes divide into it and it is not tall.
        (y,), rows, columns = layout.cut([x], order, shape2d[0]) if shape2d else ([x], (), ())
        if not shape2d or y.extent(rows) != shape2d[0] or (layout.is_tall(shape2d) and y is not x):
            (y,), rows, columns = layout.choose_layout([x], *layout.default_split(order))
        node = matrix(y, rows, columns)
    return matrices.regroup(node, shape2d or node.shape2d)


def spread(scalar: Node, shape2d: Shape2D) -> Node:
    """Copies a scalar to every partition that a matrix of `shape2d` uses."""
    return arrange(Array(shape2d, scalar), (0,) if shape2d[0] > 1 else (), ())


def relayout(x: Array, rows: Axes, columns: Axes) -> Node:
    """Moves the elements so that these axes lie in the rows and the columns."""
    order = rows + columns
    if order == x.order:
        return matrices.regroup(x.node, (x.extent(rows), x.extent(columns)))
    if hbm.holds(x.node) and order[-1:] == x.order[-1:]:
        return matrices.window(x.node, 0, x.dims(rows), x.dims(columns))
    is_transposed = rows[-1:] == x.order[-1:] and len(order) == len(x.order)
    is_ample = x.node.size > tuning.TILE_SIZE and x.extent(rows) >= tuning.FEW_PARTITIONS
    if is_transposed and is_ample and hbm.holds(x.node):
        return matrices.transpose(relayout(x, columns, rows))
    in_steps = _in_steps(x, rows, columns)
    if isinstance(x.node.op, ops.Iota | ops.Fill) and not isinstance(in_steps.op, ops.Move):
        return in_steps
    ways = [in_steps, *shuffles.ways(x.node, x.dims(rows), x.dims(columns))]
    return min(ways, key=lambda node: move_costs.cycles(node, x.node))


def _in_steps(x: Array, rows: Axes, columns: Axes) -> Node:
    """Regroups rows, transposes, and copies columns, which works whatever the sizes.

    It goes through HBM only if those steps would need a matrix that is too large.
    """
    order, shape2d = rows + columns, (x.extent(rows), x.extent(columns))
    repeats = shape2d[0] * shape2d[1] // x.node.size
    keeps_runs = order[-1:] == x.order[-1:]
    if rows and order[-len(x.order) :] == x.order and repeats <= tuning.FEW_PIECES:
        return matrices.concat_flat([(x.node, 0, x.node.size)] * repeats, shape2d)
    leading = _leading_axes(x, rows, order)
    rest = without(order, leading)
    passing = (x.extent(leading), x.extent(rest))
    if passing == shape2d and leading + rest == order:
        return matrices.columns(grouped(x, len(leading)), 0, x.dims(rest))
    ways = [passing] if leading + rest == order else [passing, passing[::-1]]
    crowded = [way for way in ways if partition_bytes(way, x.dtype) > tuning.CROWDED_BYTES]
    if any(layout.is_wide(way, x.dtype) for way in crowded) and not layout.is_wide(
        shape2d, x.dtype
    ):
        found = (
            way(x, rows, columns) for way in (_via_two_transposes, _in_pieces, _via_split_axis)
        )
        nodes = [matrices.regroup(node, shape2d) for node in found if node is not None]
        best = min(nodes, key=lambda node: move_costs.cycles(node, x.node))
        if move_costs.cycles(best, x.node) < math.inf:
            return best
    is_awkward = keeps_runs or min(passing) < tuning.FEW_PARTITIONS
    if (
        is_awkward
        and not isinstance(x.node.op, ops.Iota)
        and partition_bytes(passing, x.dtype) > graph().budget.large_bytes
    ):
        return matrices.window(x.node, 0, x.dims(rows), x.dims(columns))
    node = matrices.columns(grouped(x, len(leading)), 0, x.dims(rest))
    if leading + rest == order:
        return matrices.regroup(node, shape2d)
    return relayout(Array(x.shape, matrices.transpose(node), rest + leading), rows, columns)


def _transposed(x: Array, rows: Axes, columns: Axes) -> Array:
    """Exchanges `rows`, which must be the leading axes of `x`, with `columns`."""
    node = matrices.columns(grouped(x, len(rows)), 0, x.dims(columns))
    return Array(x.shape, matrices.transpose(node), columns + rows)


def _via_two_transposes(x: Array, rows: Axes, columns: Axes) -> Node | None:
    """If no axis changes sides: transposes, reorders what were the rows, and transposes back."""
    top = without(x.order, columns)
    if x.order[: len(top)] != top:
        return None
    rest = x.order[len(top) :]
    x = _transposed(_transposed(x, top, rest), rest, rows)
    return matrices.columns(x.node, 0, x.dims(columns))


def _in_pieces(x: Array, rows: Axes, columns: Axes) -> Node | None:
    """If the old or the new leading axis is short: lays out each of its slices, and joins them."""
    shape2d = x.extent(rows), x.extent(columns)
    (x, target), top, rest = layout.cut([x, x._replace(order=rows + columns)], x.order, x.node.rows)
    first, last = x.order[0], target.order[0]

    def piece(axis: int, position: int) -> Array:
        shape, order = (*x.shape[:axis], 1, *x.shape[axis + 1 :]), without(x.order, [axis])
        start, size = position * x.stride(axis), x.node.size // x.shape[axis]
        if axis not in x.order:
            return x._replace(shape=shape)
        if axis != first:
            dims = x.dims(without(rest, [axis]))
            return Array(shape, matrices.columns(grouped(x, len(top)), start, dims), order)
        width = x.node.columns if size % x.node.columns == 0 else size
        return Array(
            shape, matrices.concat_flat([(x.node, start, size)], (size // width, width)), order
        )

    if x.shape[last] <= tuning.FEW_PIECES and (last == first or last not in top):
        nodes = [in_order(piece(last, i), target.order[1:]) for i in range(x.shape[last])]
        return matrices.concat_flat([(node, 0, node.size) for node in nodes], shape2d)
    if x.shape[first] > tuning.FEW_PIECES or first == last:
        return None
    ahead = target.order[: target.order.index(first)]
    (x, target), before, _ = layout.cut(
        [x, target], ahead, min(shape2d[0], layout.ample_rows(x.node.size))
    )
    after = without(target.order, (*before, first))
    joined = matrices.side_by_side(
        [matrix(piece(first, i), before, after) for i in range(x.shape[first])]
    )
    x = Array(x.shape, joined, (*before, first, *after))
    return matrices.columns(joined, 0, x.dims(without(target.order, before)))


def _via_split_axis(x: Array, rows: Axes, columns: Axes) -> Node:
    """Divides axes so that every matrix on the way has enough rows to fill the partitions.

    The axes that must end in the rows are brought together in the columns, and then transposed.
    """

    def enough(size: int) -> int:
        return min(PARTITIONS, ceil_div(2 * size * x.dtype.itemsize, tuning.WIDE_BYTES))

    (x, target), first, _ = layout.cut(
        [x, x._replace(order=rows + columns)], x.order, enough(x.node.size)
    )
    count = x.extent(first)
    (x, target), last, rest = layout.cut([x, target], target.order, enough(x.extent(target.order)))
    _, first, others = layout.cut([x], x.order, count)
    if x.order[: len(last)] != last:
        wanted, idle = tuple(a for a in last if a in others), without(others, last)
        if wanted == last:
            x = _transposed(x, first, last + idle)
        else:
            x = _transposed(_transposed(x, first, idle + wanted), idle, last + without(first, last))
    return matrices.columns(grouped(x, len(last)), 0, x.dims(rest))


def _leading_axes(x: Array, rows: Axes, order: Axes) -> Axes:
    """The axes of `x` to keep in the rows while the others are put in order."""
    shared = 0
    while shared < min(len(rows), len(x.order)) and rows[shared] == x.order[shared]:
        shared += 1
    if shared or not rows:
        return rows[:shared]
    before = x.order[: x.order.index(order[0])] if order[0] in x.order else x.order
    present, _ = layout.split_of(x)
    return present if 0 < len(present) <= len(before) else before
