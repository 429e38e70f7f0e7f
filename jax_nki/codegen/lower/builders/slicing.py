"""Slices, concatenation and padding, at positions known when compiling."""

import math
from collections.abc import Sequence

from jax_nki.codegen.graph import Array, Node, graph
from jax_nki.codegen.graph.shapes import Shape, partition_bytes, without
from jax_nki.kernels.lib.ranges import ceil_div

from . import arrays, hbm, layout, matrices, relayout


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def slice_axis(x: Array, axis: int, start: int, count: int, step: int = 1) -> Array:
    """Takes `count` positions of one axis."""
    shape = resized(x.shape, axis, count)
    if count == x.shape[axis] or axis not in x.order or not count:
        return Array(shape, x.node, x.order) if count else arrays.full(shape, 0, x.dtype)
    at, stride = x.order.index(axis), x.stride(axis)
    rows, columns = layout.split_of(x)
    if at == 0 and (step == 1 or count == 1) and (axis in rows or hbm.holds(x.node)):
        shape2d = layout.default_layout(tuple(shape[each] for each in x.order))
        node = matrices.concat_flat([(x.node, start * stride, count * stride)], shape2d)
        return arrays.of(shape, node, x.order)

    def dims(axes: Sequence[int]) -> tuple[tuple[int, int], ...]:
        return tuple((shape[a], x.stride(a) * (step if a == axis else 1)) for a in axes)

    leading = min(at, len(rows))
    passing = (x.extent(x.order[:leading]), x.extent(x.order[leading:]))
    is_in_hbm = hbm.holds(x.node)
    if not is_in_hbm and layout.lacks_rows(passing, x.dtype):
        node = _runs(x, axis, start, count, step)
    elif is_in_hbm or partition_bytes(passing, x.dtype) > graph().budget.large_bytes:
        rows, columns = layout.default_split(tuple(a for a in x.order if shape[a] > 1))
        node = matrices.window(x.node, start * stride, dims(rows), dims(columns))
    elif at == 0 and columns and axis in rows:  # Only columns can be read with a step.
        transposed = Array(x.shape, relayout.matrix(x, columns, rows), columns + rows)
        return slice_axis(transposed, axis, start, count, step)
    elif layout.is_tall(passing) and x.node.columns % passing[1] == 0:  # It keeps its longer rows.
        pattern = (x.node.columns // passing[1], passing[1]), *dims(x.order[leading:])
        node = matrices.columns(x.node, start * stride, pattern)
    else:
        node = matrices.columns(
            relayout.grouped(x, leading), start * stride, dims(x.order[leading:])
        )
    return arrays.of(shape, node, x.order)


def _runs(x: Array, axis: int, start: int, count: int, step: int) -> Node:
    """Slices by DMA, for an array with too few elements before `axis` to fill the partitions."""
    stride, size = x.stride(axis), x.shape[axis]
    firsts = range(start * stride, x.node.size, size * stride)
    shape = tuple(count if a == axis else x.shape[a] for a in x.order)
    if step == 1 or count == 1:
        runs = [(x.node, first, count * stride) for first in firsts]
        return matrices.concat_flat(runs, layout.default_layout(shape))
    if layout.lacks_rows((len(firsts) * count, step * stride), x.dtype):  # Copy these few singly.
        runs = [(x.node, f + i * step * stride, stride) for f in firsts for i in range(count)]
        return matrices.concat_flat(runs, layout.default_layout(shape))
    # Copy rows of whole steps, then keep the start of each step. The padding is never used.
    span = step * stride
    steps = 1 if len(firsts) > 1 else min(count, max(1, x.node.columns // span))
    rows = ceil_div(count, steps)
    runs = [(x.node, first, min(rows * steps * span, x.node.size - first)) for first in firsts]
    runs = [part for run in runs for part in padded(run, rows * steps * span)]
    node = matrices.concat_flat(runs, (len(firsts) * rows, steps * span))
    node = matrices.columns(node, 0, ((steps, span), (stride, 1)))
    if rows * steps == count:
        return node
    return matrices.concat_flat([(node, 0, count * stride)], layout.default_layout(shape))


def padded(run: matrices.Part, size: int) -> list[matrices.Part]:
    """Pads a run to `size`, with arbitrary elements of its own matrix."""
    node, _, count = run
    fillers = range(count, size, node.size)
    return [run, *((node, 0, min(node.size, size - at)) for at in fillers)]


def block(x: Array, starts: Sequence[int], shape: Shape, steps: Sequence[int] = ()) -> Array:
    for axis in (*x.order, *without(range(len(shape)), x.order)):
        x = slice_axis(x, axis, starts[axis], shape[axis], steps[axis] if steps else 1)
    return x


def pick(x: Array, axis: int, position: int) -> Array:
    """Takes one position of an axis, and drops the axis."""
    return arrays.reshape(slice_axis(x, axis, position, 1), x.shape[:axis] + x.shape[axis + 1 :])


def concatenate(parts: Sequence[Array], axis: int) -> Array:
    shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    parts = [part for part in parts if part.shape[axis]]
    if len(parts) == 1 or all(part[1:] == (parts[0].node, ()) for part in parts):
        return Array(shape, parts[0].node, parts[0].order)
    joined = _joined(parts, axis, shape)
    if all(part.node.scope.depth <= joined.node.scope.depth for part in parts):
        graph().concatenations[joined.node] = joined, axis, parts
    return joined


def _joined(parts: Sequence[Array], axis: int, shape: Shape) -> Array:
    leader = max(parts, key=lambda part: part.node.size)
    varying = dict.fromkeys(each for part in (leader, *parts) for each in part.order)
    others = without(varying, [axis])
    rows, columns = layout.split_of(leader)
    if axis in columns:
        rows = without(others, columns)
    elif axis not in rows and 0 < axis > max(others, default=0):
        is_tall = layout.is_tall((leader.extent(others), shape[axis]))
        rows = without(others, columns) if is_tall and rows else others
    else:
        rows = rows[: rows.index(axis)] if axis in rows else ()
    rest, count = (axis, *without(others, rows)), leader.extent(rows)
    is_wide = layout.is_wide((count, math.prod(shape[a] for a in rest)), leader.dtype)
    if (rows or axis in columns) and not is_wide:
        node = matrices.side_by_side([relayout.matrix(part, rows, rest) for part in parts])
        return arrays.of(shape, node, rows + rest)
    order = rows + rest
    nodes = [
        relayout.in_order(part, tuple(a for a in order if part.shape[a] > 1)) for part in parts
    ]
    runs = [(n, row * n.size // count, n.size // count) for row in range(count) for n in nodes]
    shape2d = layout.default_layout(tuple(shape[each] for each in order))
    return arrays.of(shape, matrices.concat_flat(runs, shape2d), order)


def component(x: Array, axis: int, position: int) -> Array:
    """As `pick`, but looks through a concatenation, whose parts may vary along fewer axes."""
    if x.node in graph().concatenations:
        joined, along, parts = graph().concatenations[x.node]
        names = dict(zip(joined.order, x.order, strict=False))
        sizes = [[y.shape[a] for a in y.order] for y in (joined, x)]
        for part in parts if sizes[0] == sizes[1] and names.get(along) == axis else ():
            if position < part.shape[along]:
                shape = resized(x.shape, axis, part.shape[along])
                return component(arrays.relabel(part, shape, names), axis, position)
            position -= part.shape[along]
    return pick(x, axis, position)


def stack(parts: Sequence[Array], axis: int) -> Array:
    shape = (*parts[0].shape[:axis], 1, *parts[0].shape[axis:])
    return concatenate([arrays.reshape(part, shape) for part in parts], axis)


def pad_axis(x: Array, value: Array, axis: int, low: int, high: int, interior: int = 0) -> Array:
    """Pads with a scalar. Negative padding removes positions."""
    size = x.shape[axis]
    if interior and size > 1:
        apart = (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :])
        gaps = arrays.broadcast(value, resized(apart, axis + 1, interior))
        spaced = concatenate([arrays.reshape(x, apart), gaps], axis + 1)
        x = arrays.reshape(spaced, resized(x.shape, axis, size * (interior + 1)))
        size, high = x.shape[axis], high - interior
    total = low + size + high
    start, stop = max(0, -low), min(size, size + high)
    if start >= stop:
        return arrays.broadcast(value, resized(x.shape, axis, total))
    before, after = (Array(resized(x.shape, axis, max(0, n)), value.node) for n in (low, high))
    return concatenate([before, slice_axis(x, axis, start, stop - start), after], axis)
