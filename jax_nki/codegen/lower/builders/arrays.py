"""Makes arrays, changes their shapes, and applies elementwise functions to them.

Broadcasting, transposing and most reshaping only relabel axes, and cost nothing. Elements move only
when an operation needs particular axes in the rows and the columns.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from jax_nki.codegen import tuning
from jax_nki.codegen.graph import Array, Node, graph, ops
from jax_nki.codegen.graph.shapes import (
    Axes,
    Shape,
    Shape2D,
    block_height,
    long_axes,
    partition_bytes,
)
from jax_nki.codegen.lower.builders import layout, matrices, values
from jax_nki.codegen.lower.builders.values import Value
from jax_nki.ir.chips import PARTITIONS
from jax_nki.ir.dtypes import DType, float32


def without(axes: Iterable[int], dropped: Iterable[int]) -> Axes:
    dropped = set(dropped)
    return tuple(axis for axis in axes if axis not in dropped)


def default_split(order: Axes) -> tuple[Axes, Axes]:
    """Puts the last axis in the columns. A vector is one column, as the tensor engine wants it."""
    return (order[:-1], order[-1:]) if len(order) > 1 else (order, ())


def split_of(x: Array) -> tuple[Axes, Axes]:
    """The axes in the node's rows and in its columns, or the default if a row ends mid-axis."""
    for at in range(len(x.order) + 1):
        if x.extent(x.order[:at]) == x.node.rows:
            return x.order[:at], x.order[at:]
    return default_split(x.order)


def grouped(x: Array, leading: int) -> Node:
    """The node of `x`, with this many of its axes in the rows."""
    rows = x.extent(x.order[:leading])
    return matrices.regroup(x.node, (rows, x.node.size // rows))


def default_layout(shape: Shape) -> Shape2D:
    """The matrix that holds an array of this shape, unless an operation needs another."""
    rows, columns = (math.prod(shape[a] for a in axes) for axes in default_split(long_axes(shape)))
    if columns == 1 and rows > tuning.LONG_VECTOR:  # DMA is quicker with rows of many elements.
        widths = range(min(rows // PARTITIONS, tuning.TILE_ELEMENTS), 0, -1)
        columns = next(width for width in widths if rows % width == 0)
        return rows // columns, columns
    shape2d = rows, columns
    return layout.with_more_rows(shape2d) if layout.is_wide(shape2d, float32) else shape2d


def cut(xs: Sequence[Array], order: Axes, rows: int) -> tuple[list[Array], Axes, Axes]:
    """Splits `order` so that the leading axes make about `rows` rows, dividing an axis if need be.

    Returns:
      `xs`, which have one shape, with the outer part of a divided axis as a new last axis; then the
      axes for the rows; then those for the columns.
    """
    first = xs[0]
    at = next((i for i in range(len(order)) if first.extent(order[: i + 1]) > rows), len(order))
    if at == len(order) or first.extent(order[:at]) == rows:
        return list(xs), order[:at], order[at:]
    axis, new = order[at], len(first.shape)
    size = first.shape[axis]
    outer = layout.parts_for(rows, size, first.extent(order[:at]))
    if outer in (1, size):
        at += outer > 1
        return list(xs), order[:at], order[at:]
    shape = (*first.shape[:axis], size // outer, *first.shape[axis + 1 :], outer)
    divided = [Array(shape, x.node, _with_outer(x.order, axis, new)) for x in xs]
    return divided, (*order[:at], new), order[at:]


def _with_outer(order: Axes, axis: int, outer: int) -> Axes:
    return tuple(each for a in order for each in ((outer, a) if a == axis else (a,)))


def choose_layout(xs: Sequence[Array], rows: Axes, columns: Axes) -> tuple[list[Array], Axes, Axes]:
    """Chooses the axes for the rows and the columns of `xs`, and returns them as `cut` does.

    It keeps the requested split, unless that would leave most partitions idle or make many tiny
    tiles. Then it reuses the layout of `xs[0]`, or divides an axis to fill the partitions.
    """
    first = xs[0]
    shape2d, present = (first.extent(rows), first.extent(columns)), first.node.rows
    size = shape2d[0] * shape2d[1]
    grows_tall = layout.is_tall(shape2d) and first.node.columns > shape2d[1]
    if not grows_tall and not layout.is_wide(shape2d, float32):
        return list(xs), rows, columns
    kept = present, size // present
    is_sound = not layout.is_tall(kept) and not layout.is_wide(kept, float32)
    if not (is_sound or grows_tall) and partition_bytes(shape2d, float32) <= tuning.CROWDED_BYTES:
        return list(xs), rows, columns
    return cut(xs, rows + columns, present if is_sound else layout.ample_rows(size))


def of(shape: Shape, node: Node, order: Axes | None = None) -> Array:
    """Views `node` as an array. By default its elements are in row-major order."""
    if node.is_constant:
        return Array(shape, matrices.fill(node.value, node.dtype))
    order = long_axes(shape) if order is None else tuple(a for a in order if shape[a] > 1)
    return Array(shape, node, order)


def stored(shape: Shape, node: Node) -> Array:
    """Views a node in HBM as an array in row-major order, in the default layout."""
    return of(shape, matrices.concat_flat([(node, 0, node.size)], default_layout(shape)))


def full(shape: Shape, value: float, dtype: DType) -> Array:
    return Array(shape, values.constant(value, dtype).node)


def iota(shape: Shape, axis: int) -> Array:
    if shape[axis] == 1:
        return Array(shape, matrices.fill(0, values.int32))
    shape2d = default_layout((shape[axis],))
    return Array(shape, matrices.iota(shape2d, shape2d[1], 1), (axis,))


def relabel(x: Array, shape: Shape, new_axes: Sequence[int] | dict[int, int]) -> Array:
    """Makes each axis `a` of `x` the axis `new_axes[a]` of `shape`, and broadcasts the rest."""
    return Array(shape, x.node, tuple(new_axes[axis] for axis in x.order))


def renamed(x: Array, shape: Shape, old: int, new: int) -> Array:
    """Like `relabel`, but only the axis `old` changes, to `new`."""
    return Array(shape, x.node, tuple(new if axis == old else axis for axis in x.order))


def broadcast(x: Array, shape: Shape) -> Array:
    """Broadcasts a scalar, or an array of the same rank as `shape`."""
    return Array(shape, x.node, x.order)


def transpose(x: Array, permutation: Sequence[int]) -> Array:
    shape = tuple(x.shape[axis] for axis in permutation)
    return relabel(x, shape, {old: new for new, old in enumerate(permutation)})


def reshape(x: Array, shape: Sequence[int]) -> Array:
    shape = tuple(shape)
    if not x.order:
        return Array(shape, x.node)
    becomes: dict[Axes, Axes] = {}  # The shortest runs of axes that hold the same elements.
    old, new = list(x.axes), list(long_axes(shape))
    while old:
        before, after = [old.pop(0)], [new.pop(0)]
        while (have := x.extent(before)) != (want := math.prod(shape[axis] for axis in after)):
            before.append(old.pop(0)) if have < want else after.append(new.pop(0))
        becomes[tuple(before)] = tuple(after)
    run_of = {axis: run for run in becomes for axis in run}
    runs = list(dict.fromkeys(run_of[axis] for axis in x.order))
    order = sum(runs, ())
    node = x.node
    if order != x.order:
        (y,), rows, columns = choose_layout([x], *default_split(order))
        node = _relayout(y, rows, columns)
    return of(shape, node, sum((becomes[run] for run in runs), ()))


def arrange(x: Array, rows: Axes, columns: Axes) -> Node:
    """Lays out an elementwise operand. It leaves to the instruction any broadcast that can."""
    if x.node.is_constant:
        return x.node
    if not set(columns) & set(x.order):
        columns = ()
    if not rows or set(rows) & set(x.order):
        return _relayout(x, rows, columns)
    height = block_height(x.extent(rows))
    if matrices.is_in_hbm(x.node) and columns[-1:] == x.order[-1:]:
        return matrices.window(x.node, 0, ((height, 0),), x.dims(columns))
    column = _relayout(x, columns, ())
    return matrices.transpose(matrices.broadcast(column, (column.rows, height)))


def matrix(x: Array, rows: Axes, columns: Axes) -> Node:
    """Lays `x` out in full with these axes. It must be constant along any others."""
    rows, columns = (tuple(a for a in axes if x.shape[a] > 1) for axes in (rows, columns))
    return matrices.broadcast(arrange(x, rows, columns), (x.extent(rows), x.extent(columns)))


def in_order(x: Array, order: Axes | None = None, shape2d: Shape2D | None = None) -> Node:
    """A matrix with all the elements of `x`, with its axes in `order` or else row-major."""
    order = x.axes if order is None else order
    if not x.order:
        shape2d = shape2d or default_layout(tuple(x.shape[axis] for axis in order))
        return matrices.broadcast(_spread(x.node, shape2d), shape2d)
    node = x.node
    if x.order != order:  # Go straight to `shape2d` if the axes divide into it and it is not tall.
        (y,), rows, columns = cut([x], order, shape2d[0]) if shape2d else ([x], (), ())
        if not shape2d or y.extent(rows) != shape2d[0] or (layout.is_tall(shape2d) and y is not x):
            (y,), rows, columns = choose_layout([x], *default_split(order))
        node = matrix(y, rows, columns)
    return matrices.regroup(node, shape2d or node.shape2d)


def _spread(scalar: Node, shape2d: Shape2D) -> Node:
    return arrange(Array(shape2d, scalar), (0,) if shape2d[0] > 1 else (), ())


def _relayout(x: Array, rows: Axes, columns: Axes) -> Node:
    """Moves the elements so that these axes lie in the rows and the columns.

    On the chip it can regroup rows, transpose, and copy columns in any order. It goes through HBM
    only if `x` is already there, or if those steps would need a matrix that is too large.
    """
    order, shape2d = rows + columns, (x.extent(rows), x.extent(columns))
    if order == x.order:
        return matrices.regroup(x.node, shape2d)
    repeats = shape2d[0] * shape2d[1] // x.node.size
    keeps_runs = order[-1:] == x.order[-1:]
    if keeps_runs and matrices.is_in_hbm(x.node):
        return matrices.window(x.node, 0, x.dims(rows), x.dims(columns))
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
        best = min(nodes, key=lambda node: matrices.relayout_cost(node, x.node))
        if matrices.relayout_cost(best, x.node) < math.inf:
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
    return _relayout(Array(x.shape, matrices.transpose(node), rest + leading), rows, columns)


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
    (x, target), top, rest = cut([x, x._replace(order=rows + columns)], x.order, x.node.rows)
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
    (x, target), before, _ = cut(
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
        return min(PARTITIONS, -(-2 * size * x.dtype.itemsize // tuning.WIDE_BYTES))

    (x, target), first, _ = cut([x, x._replace(order=rows + columns)], x.order, enough(x.node.size))
    count = x.extent(first)
    (x, target), last, rest = cut([x, target], target.order, enough(x.extent(target.order)))
    _, first, others = cut([x], x.order, count)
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
    present, _ = split_of(x)
    return present if 0 < len(present) <= len(before) else before


def elementwise(
    function: Callable[..., Value], *operands: Array, split: tuple[Axes, Axes] | None = None
) -> Array:
    """Applies `function` to operands that broadcast together.

    Unless `split` gives the layout, the unbroadcast operand of the innermost loop keeps its own.
    """
    shape = max((x.shape for x in operands), key=len)
    if any(x.shape not in ((), shape) for x in operands):
        shape = tuple(map(max, zip(*(x.shape for x in operands if x.shape), strict=True)))
    arrays = [broadcast(x, shape) for x in operands]
    axes = {axis for x in arrays for axis in x.order}
    whole = [x for x in arrays if len(x.order) == len(axes)]
    leader = max(whole, key=_layout_priority, default=None)
    if leader and not split and all(len(x.order) in (0, len(axes)) for x in arrays):
        order, shape2d = leader.order, leader.node.shape2d
        nodes = [
            in_order(x, order, shape2d) if x.order else _spread(x.node, shape2d) for x in arrays
        ]
    else:
        split = split or (split_of(leader) if leader else default_split(tuple(sorted(axes))))
        rows, columns = (tuple(axis for axis in each if axis in axes) for each in split)
        order, largest = rows + columns, leader or max(arrays, key=lambda x: x.node.size)
        (_, *arrays), rows, columns = choose_layout([largest, *arrays], rows, columns)
        shape2d = arrays[0].extent(rows), arrays[0].extent(columns)
        nodes = [arrange(x, rows, columns) for x in arrays]
    result = function(*map(Value, nodes)).node
    return of(shape, result if result.is_constant else matrices.broadcast(result, shape2d), order)


def _layout_priority(x: Array) -> tuple[int, bool, int]:
    can_move_freely = isinstance(x.node.op, ops.Iota)
    return x.node.scope.depth, not can_move_freely, -partition_bytes(x.node.shape2d, x.dtype)


def cast(x: Array, dtype: DType) -> Array:
    """Casts as the chip does, which rounds to nearest even for integers too."""
    return elementwise(lambda value: value.to(dtype), x)


def where(predicate: Array, on_true: Array, on_false: Array) -> Array:
    return elementwise(values.select, predicate, on_true, on_false)
