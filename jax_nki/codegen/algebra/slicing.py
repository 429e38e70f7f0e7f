"""Slices, concatenation and padding, at positions known when compiling."""

from __future__ import annotations

from collections.abc import Sequence

from jax_nki.codegen.algebra import arrays, matrices
from jax_nki.codegen.algebra.arrays import LARGE, Array, Shape, without
from jax_nki.codegen.graph import footprint


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def slice_axis(x: Array, axis: int, start: int, count: int, step: int = 1) -> Array:
    """`count` positions of one axis."""
    shape = resized(x.shape, axis, count)
    if count == x.shape[axis] or axis not in x.order or not count:
        return Array(shape, x.node, x.order) if count else arrays.full(shape, 0, x.dtype)
    at, stride = x.order.index(axis), x.stride(axis)
    rows, columns = x.split()
    if at == 0 and (step == 1 or count == 1) and (axis in rows or matrices.is_in_hbm(x.node)):
        frame = arrays.usual_frame(tuple(shape[each] for each in x.order))
        node = matrices.splice([(x.node, start * stride, count * stride)], frame)
        return arrays.of(shape, node, x.order)

    def dims(axes: Sequence[int]) -> tuple[tuple[int, int], ...]:
        return tuple((shape[a], x.stride(a) * (step if a == axis else 1)) for a in axes)

    leading = min(at, len(rows))
    passing = (x.extent(x.order[:leading]), x.extent(x.order[leading:]))
    if matrices.is_in_hbm(x.node) or footprint(passing, x.dtype) > LARGE:
        rows, columns = arrays.usual_split(tuple(a for a in x.order if shape[a] > 1))
        node = matrices.window(x.node, start * stride, dims(rows), dims(columns))
    elif at == 0 and columns and axis in rows:  # A step over partitions: turn them into columns.
        turned = Array(x.shape, arrays.matrix(x, columns, rows), columns + rows)
        return slice_axis(turned, axis, start, count, step)
    else:
        node = matrices.columns(x.grouped(leading), start * stride, dims(x.order[leading:]))
    return arrays.of(shape, node, x.order)


def block(x: Array, starts: Sequence[int], shape: Shape, steps: Sequence[int] = ()) -> Array:
    for axis in (*x.order, *without(range(len(shape)), x.order)):
        x = slice_axis(x, axis, starts[axis], shape[axis], steps[axis] if steps else 1)
    return x


def pick(x: Array, axis: int, position: int) -> Array:
    """One position of an axis, which is dropped."""
    return arrays.reshape(slice_axis(x, axis, position, 1), x.shape[:axis] + x.shape[axis + 1 :])


def concatenate(parts: Sequence[Array], axis: int) -> Array:
    shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    parts = [part for part in parts if part.shape[axis]]
    if len(parts) == 1 or all(part[1:] == (parts[0].node, ()) for part in parts):
        return Array(shape, parts[0].node, parts[0].order)
    leader = max(parts, key=lambda part: part.node.size)
    varying = dict.fromkeys(each for part in (leader, *parts) for each in part.order)
    others = without(varying, [axis])
    rows, columns = leader.split()
    if axis in columns or (axis not in rows and 0 < axis == len(shape) - 1):
        rows = without(others, columns) if axis in columns else others
    else:
        rows = rows[: rows.index(axis)] if axis in rows else ()
    if rows or axis in columns:
        columns = (axis, *without(others, rows))
        node = matrices.side_by_side([arrays.matrix(part, rows, columns) for part in parts])
        return arrays.of(shape, node, rows + columns)
    order = (axis, *others)
    nodes = [arrays.in_order(part, tuple(a for a in order if part.shape[a] > 1)) for part in parts]
    frame = arrays.usual_frame(tuple(shape[each] for each in order))
    return arrays.of(shape, matrices.splice([(n, 0, n.size) for n in nodes], frame), order)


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
    before, after = (
        arrays.broadcast(value, resized(x.shape, axis, max(0, n))) for n in (low, high)
    )
    return concatenate([before, slice_axis(x, axis, start, stop - start), after], axis)
