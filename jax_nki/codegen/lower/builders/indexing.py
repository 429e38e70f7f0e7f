"""Dynamic slices and updates, and reversal, which are all made of gathers."""

from collections.abc import Mapping, Sequence

from jax_nki.codegen import tuning
from jax_nki.codegen.graph import Array, graph
from jax_nki.codegen.graph.shapes import AccessPattern, Shape, Shape2D, coalesce, split_off, without
from jax_nki.ir.chips import PARTITIONS
from jax_nki.ir.dtypes import int32, uint8
from jax_nki.kernels.lib.ranges import ceil_div

from . import arrays, gathers, hbm, layout, matrices, relayout, slicing, values
from .arrays import elementwise
from .gathers import add, both, take_along
from .values import Value


def _take_grid(x: Array, shape: Shape, positions: Mapping[int, Array]) -> Array:
    """Gathers a grid: the positions for each axis vary along that axis alone."""
    if x.extent(positions) * x.dtype.itemsize <= graph().budget.indexed_bytes:
        return take_along(x, shape, positions)
    for axis, position in positions.items():  # Together they are too long for a partition.
        taken = slicing.resized(x.shape, axis, shape[axis])
        x = take_along(x, taken, {axis: arrays.broadcast(position, taken)})
    return arrays.broadcast(x, shape)


def reverse(x: Array, axes: Sequence[int]) -> Array:
    for axis in set(axes) & set(x.order):
        if spacing := gathers.progression(x):  # Keep it evenly spaced, which scatters exploit.
            last = spacing[0] + spacing[1] * (x.shape[axis] - 1)
            steps = gathers.weighted_sum(x.shape, [(arrays.iota(x.shape, axis), -spacing[1])])
            return gathers.add(steps, arrays.full((), last, int32))
        if gathers.is_long(x, axis) and gathers.stays_on_chip(x):
            y = reverse(gathers.fold(x, axis), [axis, axis + 1])
            size, padded = x.shape[axis], y.extent([axis, axis + 1])
            y = arrays.reshape(y, slicing.resized(x.shape, axis, padded))
            x = slicing.slice_axis(y, axis, padded - size, size)
            continue
        end = arrays.full((), x.shape[axis] - 1, int32)
        backwards = elementwise(Value.__sub__, end, arrays.iota(x.shape, axis))
        x = take_along(x, x.shape, {axis: backwards})
    return x


def _clamped(starts: Sequence[Array], shape: Shape, window: Shape) -> list[Array]:
    return [arrays.clamped(x, a - b) for x, a, b in zip(starts, shape, window, strict=True)]


def _offset(strides: Mapping[int, int], starts: Sequence[Array]) -> Array:
    return gathers.weighted_sum((), [(starts[axis], step) for axis, step in strides.items()])


def window_dims(
    strides: Mapping[int, int], window: Shape, shape2d: Shape2D | None = None
) -> list[AccessPattern]:
    """The patterns of a window's rows and columns. They make `shape2d` if they can."""
    order = tuple(axis for axis in strides if window[axis] > 1)
    if len(order) == 1:
        step, size = strides[order[0]], window[order[0]]
        rows, columns = shape2d or layout.default_layout((size,))
        return [((rows, columns * step),), ((columns, step),)]
    dims = [tuple((window[a], strides[a]) for a in axes) for axes in layout.default_split(order)]
    _, columns = shape2d or layout.default_layout(tuple(window[axis] for axis in order))
    return list(split_off(coalesce(dims[0] + dims[1]), columns) or dims)


def _sliced_in_hbm(x: Array, starts: Sequence[Array], shape: Shape) -> Array:
    place, strides = hbm.strides_of(x)
    offset = _offset(strides, starts)
    shift = add(offset, Array((), place.shift)) if place.shift else offset
    node = matrices.window_at(place._replace(shift=shift.node), *window_dims(strides, shape))
    return arrays.of(shape, node, x.order)


def _crowds_sbuf(x: Array) -> bool:
    return x.node.size * x.dtype.itemsize > graph().budget.windowed_total


def _is_quicker_to_load(x: Array, shape: Shape) -> bool:
    """Whether DMA is quick to read a slice that, in SBUF, would take passes over all of `x`."""
    part, run = x._replace(shape=shape), 1
    for axis in reversed(x.order):
        run *= shape[axis]
        if shape[axis] < x.shape[axis]:
            break
    is_ample = part.extent(x.order) >= tuning.LOADED_SLICE and run >= PARTITIONS
    return is_ample and hbm.holds(x.node)


def dynamic_slice(
    x: Array, starts: Sequence[Array], shape: Shape, *, in_hbm: bool = False
) -> Array:
    """As `lax.dynamic_slice`."""
    starts = _clamped(starts, x.shape, shape)
    moving = [axis for axis in x.order if not starts[axis].node.is_constant]
    is_large = not gathers.stays_on_chip(x) or _crowds_sbuf(x)
    if moving and (in_hbm or is_large or _is_quicker_to_load(x, shape)):
        return _sliced_in_hbm(x, starts, shape)
    for axis in without(range(len(shape)), moving):
        x = slicing.slice_axis(x, axis, Value(starts[axis].node).constant or 0, shape[axis])
    for axis in [axis for axis in moving if gathers.is_long(x, axis) and shape[axis] > 1]:
        x = _window_of_long_axis(x, axis, starts[axis], shape[axis])
        moving.remove(axis)
    return _take_grid(x, shape, {a: add(arrays.iota(shape, a), starts[a]) for a in moving})


def _window_of_long_axis(x: Array, axis: int, start: Array, count: int) -> Array:
    """Folds the axis into rows, gathers those that the window touches, and shifts along them."""
    y = gathers.fold(x, axis)
    height, width = y.shape[axis : axis + 2]
    first, shift = gathers.quotient_and_remainder(start, width, height)
    rows = ceil_div(count, width)
    shape = slicing.resized(y.shape, axis, rows + 1)
    wanted = add(arrays.iota(shape, axis), first)
    y = take_along(y, shape, {axis: arrays.clamped(wanted, height - 1)})
    pairs = slicing.concatenate([slicing.slice_axis(y, axis, at, rows) for at in (0, 1)], axis + 1)
    shape = (*shape[:axis], rows, min(width, count), *shape[axis + 2 :])
    y = take_along(pairs, shape, {axis + 1: add(arrays.iota(shape, axis + 1), shift)})
    y = arrays.reshape(y, slicing.resized(x.shape, axis, rows * shape[axis + 1]))
    return slicing.slice_axis(y, axis, 0, count)


def dynamic_update(
    x: Array, update: Array, starts: Sequence[Array], *, in_hbm: bool = False
) -> Array:
    """As `lax.dynamic_update_slice`."""
    if not update.size or (update.shape == x.shape and not in_hbm):
        return update if update.size else x
    starts = _clamped(starts, x.shape, update.shape)
    if in_hbm or not gathers.is_small(x) or _crowds_sbuf(x):
        x = filled_out(x)
        order = tuple(axis for axis in x.order if update.shape[axis] > 1)
        split = layout.default_split(order)
        node = relayout.matrix(update, *split) if len(order) > 1 else relayout.in_order(update)
        node = matrices.for_storing(node) if len(order) == 1 and order == x.order[-1:] else node
        strides = {axis: x.stride(axis) for axis in x.order}
        dims = window_dims(strides, update.shape, node.shape2d)
        node = matrices.update_window(x.node, node, _offset(strides, starts).node, *dims)
        return Array(x.shape, node, x.order)
    inside, positions, zero = arrays.full((), 1, uint8), {}, arrays.full((), 0, x.dtype)
    for axis in x.axes:
        if (size := update.shape[axis]) < x.shape[axis]:
            wanted = elementwise(Value.__sub__, arrays.iota(x.shape, axis), starts[axis])
            positions[axis] = arrays.clamped(wanted, size - 1)
            inside = both(inside, elementwise(Value.equals, wanted, positions[axis]))
    fixed = [axis for axis in update.order if starts[axis].node.is_constant]
    for axis in [axis for axis in without(positions, fixed) if gathers.is_long(update, axis)]:
        room = x.shape[axis] - update.shape[axis]
        padded = slicing.pad_axis(update, zero, axis, room, room)
        start = elementwise(lambda value, room=room: room - value, starts[axis])
        update = _window_of_long_axis(padded, axis, start, x.shape[axis])
        del positions[axis]
    shape = tuple((update if axis in fixed else x).shape[axis] for axis in range(len(x.shape)))
    moving = {axis: arrays.broadcast(positions[axis], shape) for axis in without(positions, fixed)}
    spread = _take_grid(update, shape, moving)
    for axis in fixed:
        before = Value(starts[axis].node).constant
        spread = slicing.pad_axis(spread, zero, axis, before, x.shape[axis] - shape[axis] - before)
    return overwritten(x, inside, spread)


def overwritten(x: Array, where: Array, new: Array) -> Array:
    """Selects `new` over `x`. A whole matrix keeps its layout, since it may well be a carry."""
    split = layout.split_of(x) if x.order == x.axes and len(x.order) > 1 else None
    return elementwise(values.select, where, new, x, split=split)


def filled_out(x: Array) -> Array:
    """Materializes any broadcast in `x`, so that each position can be written separately."""
    return x if len(x.order) == len(x.axes) else Array(x.shape, relayout.in_order(x), x.axes)
