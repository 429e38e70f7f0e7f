"""Makes arrays, changes their shapes, and applies elementwise functions to them.

Broadcasting, transposing and most reshaping only relabel axes, and cost nothing. Elements move only
when an operation needs particular axes in the rows and the columns.
"""

import math
from collections.abc import Callable, Sequence

from jax_nki.codegen.graph import Array, Node, ops
from jax_nki.codegen.graph.shapes import Axes, Shape, long_axes, partition_bytes
from jax_nki.ir.dtypes import DType

from . import layout, matrices, relayout, values
from .values import Value


def of(shape: Shape, node: Node, order: Axes | None = None) -> Array:
    """Views `node` as an array. By default its elements are in row-major order."""
    if node.is_constant:
        return Array(shape, matrices.fill(node.value, node.dtype))
    order = long_axes(shape) if order is None else tuple(a for a in order if shape[a] > 1)
    return Array(shape, node, order)


def stored(shape: Shape, node: Node) -> Array:
    """Views a node in HBM as an array in row-major order, in the default layout."""
    return of(shape, matrices.concat_flat([(node, 0, node.size)], layout.default_layout(shape)))


def full(shape: Shape, value: float, dtype: DType) -> Array:
    return Array(shape, values.constant(value, dtype).node)


def iota(shape: Shape, axis: int) -> Array:
    if shape[axis] == 1:
        return Array(shape, matrices.fill(0, values.int32))
    shape2d = layout.default_layout((shape[axis],))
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
        (y,), rows, columns = layout.choose_layout([x], *layout.default_split(order))
        node = relayout.relayout(y, rows, columns)
    return of(shape, node, sum((becomes[run] for run in runs), ()))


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
    if leader and not split and layout.is_better_transposed(leader.node.shape2d):
        rows, columns = layout.split_of(leader)
        if leader.extent(rows) == leader.node.rows:
            turned = Array(shape, matrices.transpose(leader.node), columns + rows)
            arrays, leader = [turned if x is leader else x for x in arrays], turned
    if leader and not split and all(len(x.order) in (0, len(axes)) for x in arrays):
        order, shape2d = leader.order, leader.node.shape2d
        nodes = [
            relayout.in_order(x, order, shape2d) if x.order else relayout.spread(x.node, shape2d)
            for x in arrays
        ]
    else:
        split = split or (
            layout.split_of(leader) if leader else layout.default_split(tuple(sorted(axes)))
        )
        rows, columns = (tuple(axis for axis in each if axis in axes) for each in split)
        order, largest = rows + columns, leader or max(arrays, key=lambda x: x.node.size)
        (_, *arrays), rows, columns = layout.choose_layout([largest, *arrays], rows, columns)
        shape2d = arrays[0].extent(rows), arrays[0].extent(columns)
        nodes = [relayout.arrange(x, rows, columns) for x in arrays]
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


def clamped(index: Array, highest: int) -> Array:
    """Clamps integers of any type to int32 from 0 to `highest`."""
    return elementwise(lambda value: values.clamp_index(value, highest), index)
