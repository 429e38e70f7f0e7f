"""Reading and writing at positions known only when the kernel runs.

An array that fits in SBUF is indexed there, by `nc_n_gather` and by masks, so that a loop does not
touch HBM. A larger one stays in HBM, and only the part concerned moves. Every position that
reaches these functions has been clamped, so none can fault.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping, Sequence

from jax_nki.codegen.algebra import arrays, integers, matrices, reductions, slicing, values
from jax_nki.codegen.algebra.arrays import Array, Axes, Shape, elementwise, without
from jax_nki.codegen.algebra.values import Value, clamp_index
from jax_nki.codegen.graph import Kind, Node, graph
from jax_nki.ir import dtypes
from jax_nki.ir.chips import PARTITIONS
from jax_nki.ir.dtypes import int32, uint8, uint32

_ON_CHIP_BYTES = 4 << 20  # The most that an array indexed in SBUF may hold,
_ROW_BYTES = 32 << 10  # and the most in one partition, among which `nc_n_gather` chooses.
_MASK_ELEMENTS = 4 << 20  # The most pairs of an element and an update that a scatter tries.
_LARGE_BLOCK = 8 << 10  # From so many elements on, a block of updates is too large to try in pairs.
_TURNING_SHARE = 256  # A scatter that changes one element in so many may transpose the array.
_UNSIGNED = {1: uint8, 2: dtypes.uint16, 4: uint32}


def _is_small(x: Array) -> bool:
    return x.size * x.dtype.itemsize <= _ON_CHIP_BYTES


def _stays_on_chip(x: Array) -> bool:
    """Outside loops, there is nothing to gain from loading an array to take a part of it."""
    is_read_once = not graph().scope.depth and matrices.is_in_hbm(x.node)
    return x.node.size * x.dtype.itemsize <= _ON_CHIP_BYTES and not is_read_once


def add(x: Array, y: Array) -> Array:
    return elementwise(lambda a, b: a + b, x, y)


def _weighted_sum(shape: Shape, terms: Sequence[tuple[Array, int]]) -> Array:
    scaled = [elementwise(functools.partial(operator.mul, w), x) for x, w in terms]
    scaled.sort(key=lambda x: x.node.size)  # The small ones are added while they are small.
    return functools.reduce(add, scaled, arrays.full(shape, 0, int32))


def _flat_position(x: Array, axes: Axes, positions: Mapping[int, Array], shape: Shape) -> Array:
    """The row-major position among `axes` of `x`."""
    terms = [(positions[axis], x.extent(axes[i + 1 :])) for i, axis in enumerate(axes)]
    return _weighted_sum(shape, terms)


def take(x: Array, shape: Shape, positions: Mapping[int, Array], kept: Mapping[int, int]) -> Array:
    """The array of `shape` that has `x` at the given positions.

    Args:
      positions: For some axes of `x`, an int32 array that broadcasts to `shape`.
      kept: For each other axis longer than 1, the axis of the result that runs along it.
    """
    indexed = without(x.order, kept)
    if not indexed:
        return arrays.relabel(x, shape, dict(kept))
    along = without(x.order, indexed)
    position = _flat_position(x, indexed, positions, shape)
    picks = without(position.order, (kept[axis] for axis in along))
    is_mostly_read = 8 * math.prod(shape[axis] for axis in picks) >= x.extent(indexed)
    fits_partition = x.extent(indexed) * x.dtype.itemsize <= _ROW_BYTES
    if fits_partition and (_stays_on_chip(x) or (is_mostly_read and x.order[-1] in indexed)):
        rows = tuple(kept[axis] for axis in along)
        unsigned = elementwise(lambda value: value.view(uint32), position)
        operands = arrays.matrix(x, along, indexed), arrays.matrix(unsigned, rows, picks)
        node = graph().add(Kind.TAKE, operands, (), operands[1].frame, x.dtype, x.node.bounds)
        return arrays.of(shape, node, rows + picks)
    if _stays_on_chip(x) and not position.order:
        return arrays.relabel(_take_one(x, indexed, positions), shape, dict(kept))
    return _take_from_hbm(x, shape, positions, kept, position.order)


def _take_one(x: Array, axes: Axes, positions: Mapping[int, Array]) -> Array:
    """One position, in any layout: all else is zeroed, and the bits are merged."""
    bits = elementwise(lambda value: value.view(_UNSIGNED[x.dtype.itemsize]), x)
    for axis in axes:
        wanted = Array((), positions[axis].node)
        is_wanted = elementwise(Value.equals, arrays.iota(x.shape, axis), wanted)
        bits = arrays.where(is_wanted, bits, arrays.full((), 0, bits.dtype))
    merged = reductions.reduce("bitwise_or", bits, axes, keep=True)
    return elementwise(lambda value: value.view(x.dtype), merged)


def _row_numbers(
    x: Array, shape: Shape, positions: Mapping[int, Array], kept: Mapping[int, int], varying: Axes
) -> tuple[Array, Axes]:
    """Sees `x` as a table with the longest rows that are taken whole.

    Returns:
      Each position's row, and the axes of the result that run along a row.
    """
    leading = x.order
    while leading and leading[-1] in kept and kept[leading[-1]] not in varying:
        leading = leading[:-1]
    everywhere = {**positions, **{a: arrays.iota(shape, kept[a]) for a in leading if a in kept}}
    within = tuple(kept[axis] for axis in x.order[len(leading) :])
    return _flat_position(x, leading, everywhere, shape), within


def _gather_rows(table: Node, numbers: Node, width: int) -> Node:
    operands = (matrices.flat(table), numbers)
    frame = (numbers.rows, width)
    return graph().add(Kind.GATHER_ROWS, operands, (), frame, table.dtype, table.bounds)


def _take_from_hbm(
    x: Array, shape: Shape, positions: Mapping[int, Array], kept: Mapping[int, int], varying: Axes
) -> Array:
    numbers, within = _row_numbers(x, shape, positions, kept, varying)
    column = arrays.matrix(numbers, numbers.order, ())
    node = _gather_rows(x.node, column, math.prod(shape[axis] for axis in within))
    return arrays.of(shape, node, numbers.order + within)


def _take_along(x: Array, shape: Shape, positions: Mapping[int, Array]) -> Array:
    return take(x, shape, positions, {axis: axis for axis in without(x.axes, positions)})


def _take_grid(x: Array, shape: Shape, positions: Mapping[int, Array]) -> Array:
    """`_take_along`, where each axis's positions vary along that axis alone."""
    if x.extent(positions) * x.dtype.itemsize <= _ROW_BYTES:
        return _take_along(x, shape, positions)
    for axis, position in positions.items():  # Together they are too long for a partition.
        taken = slicing.resized(x.shape, axis, shape[axis])
        x = _take_along(x, taken, {axis: arrays.broadcast(position, taken)})
    return arrays.broadcast(x, shape)


def largest(x: Array, count: int, axis: int) -> tuple[Array, Array]:
    """The `count` largest along `axis` in the total order, and their positions, as `lax.top_k`."""
    keys, places = elementwise(values.order_key, x), arrays.iota(x.shape, axis)
    lowest = arrays.full((), reductions.identity("maximum", keys.dtype), keys.dtype)
    last = arrays.full((), x.shape[axis] - 1, int32)
    is_left, found = arrays.full(x.shape, 1, uint8), []
    for _ in range(count):
        best = reductions.reduce("maximum", arrays.where(is_left, keys, lowest), [axis], keep=True)
        candidates = arrays.where(
            both(is_left, elementwise(Value.equals, keys, best)), places, last
        )
        found.append(reductions.reduce("minimum", candidates, [axis], keep=True))
        is_left = both(is_left, elementwise(Value.differs, places, found[-1]))
    positions = slicing.concatenate(found, axis)
    return _take_along(x, positions.shape, {axis: positions}), positions


def reverse(x: Array, axes: Sequence[int]) -> Array:
    for axis in set(axes) & set(x.order):
        last = arrays.full((), x.shape[axis] - 1, int32)
        backwards = elementwise(Value.__sub__, last, arrays.iota(x.shape, axis))
        x = _take_along(x, x.shape, {axis: backwards})
    return x


def _clamped(starts: Sequence[Array], shape: Shape, window: Shape) -> list[Array]:
    return [
        elementwise(functools.partial(clamp_index, highest=size - extent), start)
        for start, size, extent in zip(starts, shape, window, strict=True)
    ]


def _offset(x: Array, starts: Sequence[Array]) -> int | Node:
    node = _weighted_sum((), [(starts[axis], x.stride(axis)) for axis in x.order]).node
    return node.params[0] if node.is_constant else node


def dynamic_slice(
    x: Array, starts: Sequence[Array], shape: Shape, *, in_hbm: bool = False
) -> Array:
    """As `lax.dynamic_slice`."""
    starts = _clamped(starts, x.shape, shape)
    moving = [axis for axis in x.order if not starts[axis].node.is_constant]
    if moving and (in_hbm or not _stays_on_chip(x)):
        order = tuple(axis for axis in x.order if shape[axis] > 1)
        frame = arrays.usual_frame(tuple(shape[axis] for axis in order))
        dims = [
            tuple((shape[axis], x.stride(axis)) for axis in axes)
            for axes in arrays.usual_split(order)
        ]
        if len(order) == 1:
            step = x.stride(order[0])
            dims = [((frame[0], frame[1] * step),), ((frame[1], step),)]
        return arrays.of(shape, matrices.window(x.node, _offset(x, starts), *dims), order)
    for axis in without(range(len(shape)), moving):
        x = slicing.slice_axis(x, axis, Value(starts[axis].node).constant or 0, shape[axis])
    return _take_grid(x, shape, {a: add(arrays.iota(shape, a), starts[a]) for a in moving})


def dynamic_update(
    x: Array, update: Array, starts: Sequence[Array], *, in_hbm: bool = False
) -> Array:
    """As `lax.dynamic_update_slice`."""
    if not update.size or (update.shape == x.shape and not in_hbm):
        return update if update.size else x
    starts = _clamped(starts, x.shape, update.shape)
    if in_hbm or not _is_small(x):
        x = _filled_out(x)
        order = tuple(axis for axis in x.order if update.shape[axis] > 1)
        split = arrays.usual_split(order)
        node = arrays.matrix(update, *split) if len(order) > 1 else arrays.in_order(update)
        dims = [tuple((update.shape[axis], x.stride(axis)) for axis in axes) for axes in split]
        if len(order) == 1:
            step = x.stride(order[0])
            dims = [((node.rows, node.columns * step),), ((node.columns, step),)]
        node = matrices.update_window(x.node, node, _offset(x, starts), *dims)
        return Array(x.shape, node, x.order)
    inside, positions = arrays.full((), 1, uint8), {}
    for axis in x.axes:
        if (size := update.shape[axis]) < x.shape[axis]:
            wanted = elementwise(Value.__sub__, arrays.iota(x.shape, axis), starts[axis])
            positions[axis] = elementwise(functools.partial(clamp_index, highest=size - 1), wanted)
            inside = both(inside, elementwise(Value.equals, wanted, positions[axis]))
    fixed = [axis for axis in update.order if starts[axis].node.is_constant]
    shape = tuple((update if axis in fixed else x).shape[axis] for axis in range(len(x.shape)))
    moving = {axis: arrays.broadcast(positions[axis], shape) for axis in without(positions, fixed)}
    spread = _take_grid(update, shape, moving)
    for axis in fixed:
        before, zero = Value(starts[axis].node).constant, arrays.full((), 0, x.dtype)
        spread = slicing.pad_axis(spread, zero, axis, before, x.shape[axis] - shape[axis] - before)
    keeps_split = x.order == x.axes and len(x.order) > 1
    return elementwise(values.select, inside, spread, x, split=x.split() if keeps_split else None)


def both(x: Array, y: Array) -> Array:
    return elementwise(Value.__and__, x, y)


def _filled_out(x: Array) -> Array:
    """`x` with an element for every position, ready to be written to."""
    return x if len(x.order) == len(x.axes) else Array(x.shape, arrays.in_order(x), x.axes)


def _combined(op: str, x: Array, y: Array) -> Array:
    def combine(old: Value, new: Value) -> Value:
        if old.is_float:
            return reductions.combine(op, old, new).to(x.dtype)
        wide = reductions.combine(op, *map(integers.widened, (old, new)))
        return integers.wrapped(wide, x.dtype)

    return elementwise(combine, x, y)


def scatter_window(
    op: str | None, x: Array, update: Array, starts: Sequence[Array], valid: Array
) -> Array:
    """A scatter of one window, which has the rank of `x`."""
    old = dynamic_slice(x, starts, update.shape)
    new = update if op is None else _combined(op, old, update)
    return dynamic_update(x, arrays.where(valid, new, old), starts)


def scatter(
    op: str | None,
    x: Array,
    updates: Array,
    positions: Mapping[int, Array],
    kept: Mapping[int, int],
    valid: Array,
    is_unique: bool,
) -> Array:
    """The converse of `take`: where `valid`, combines `updates` into `x`, or with no `op` sets it.

    Among updates that set one element, the last wins. `is_unique` promises that no two valid
    updates meet.
    """
    shape = updates.shape
    picks = without(range(len(shape)), kept.values())
    count = updates.extent(picks)
    # If one update decides an element, a mask serves all the elements that are hit alike.
    alike = _whole_axes(x.axes, positions, kept, valid) if op is None or is_unique else ()
    if not _is_small(x) or (count > 1 and x.size // x.extent(alike) * count > _MASK_ELEMENTS):
        return _scatter_in_hbm(op, _filled_out(x), updates, positions, kept, valid, is_unique)
    rank, own = len(x.shape), sorted(kept)
    compact = (*(size if axis in kept else 1 for axis, size in enumerate(x.shape)), count)

    def beside(y: Array) -> Array:
        """With the axes of `x`, and one more for the updates."""
        ordered = arrays.transpose(arrays.broadcast(y, shape), [*(kept[a] for a in own), *picks])
        return arrays.broadcast(arrays.reshape(ordered, compact), (*x.shape, count))

    hits = beside(valid)
    for axis, position in positions.items():
        place = arrays.iota(hits.shape, axis)
        hits = both(hits, elementwise(Value.equals, place, beside(position)))
    return _apply_hits(op, x, beside(updates), hits, rank, is_unique)


def _whole_axes(
    axes: Axes, positions: Mapping[int, Array], kept: Mapping[int, int], valid: Array
) -> Axes:
    """Those of `axes` that a scatter's updates span, and its positions do not vary along."""
    varying = {axis for each in (valid, *positions.values()) for axis in each.order}
    return tuple(axis for axis in axes if axis in kept and kept[axis] not in varying)


def _apply_hits(
    op: str | None, x: Array, updates: Array, hits: Array, axis: int, is_unique: bool
) -> Array:
    """`updates` and `hits` have the axes of `x`, and then `axis`, which counts the updates."""
    dtype = x.dtype
    split = (x.axes, (axis,)) if updates.shape[axis] > 1 else None
    if op is None or (is_unique and split):
        numbers = arrays.iota(hits.shape, axis)
        candidates = elementwise(
            values.select, hits, numbers, arrays.full((), -1, int32), split=split
        )
        last = reductions.reduce("maximum", candidates, [axis])
        highest = updates.shape[axis] - 1
        position = elementwise(functools.partial(clamp_index, highest=highest), last)
        is_hit = elementwise(lambda value: value >= 0, last)
        new = _take_along(updates, x.shape, {axis: position})
        return arrays.where(is_hit, new if op is None else _combined(op, x, new), x)
    neutral = -0.0 if op == "add" else reductions.identity(op, dtype)
    chosen = elementwise(values.select, hits, updates, arrays.full((), neutral, dtype), split=split)
    return _combined(op, x, reductions.reduce(op, chosen, [axis]))


def _running_totals(op: str, updates: Array, hits: Array) -> Array:
    """Combines into each row of `updates` the earlier ones that `hits[row, 0, other]` marks.

    Each row points to the last of those, and every round doubles the length of the jump.
    """
    count, none = updates.shape[0], arrays.full((), -1, int32)
    others = arrays.iota(hits.shape, 2)
    is_earlier = elementwise(Value.__lt__, others, arrays.iota(hits.shape, 0))
    earlier = reductions.reduce("maximum", arrays.where(both(hits, is_earlier), others, none), [2])
    totals = updates if updates.dtype.is_integer else arrays.cast(updates, dtypes.float32)
    for _ in range((count - 1).bit_length()):
        exists = elementwise(lambda value: value >= 0, earlier)
        row = {0: elementwise(functools.partial(clamp_index, highest=count - 1), earlier)}
        longer = _combined(op, _take_along(totals, totals.shape, row), totals)
        totals = arrays.where(exists, longer, totals)
        earlier = arrays.where(exists, _take_along(earlier, earlier.shape, row), none)
    return totals


def _scatter_in_hbm(
    op: str | None,
    x: Array,
    updates: Array,
    positions: Mapping[int, Array],
    kept: Mapping[int, int],
    valid: Array,
    is_unique: bool,
) -> Array:
    """Reads, changes and writes back a partition's worth of rows at a time.

    Each copy of a row that occurs twice gets all its updates, so the order of the writes is no
    matter, and an update that is not valid writes back what a valid one or the table has.
    """
    shape = updates.shape
    varying = tuple(axis for each in (valid, *positions.values()) for axis in each.order)
    whole = _whole_axes(x.order, positions, kept, valid)
    leading = without(x.order, whole)
    if leading + whole != x.order and _TURNING_SHARE * updates.size >= x.size:
        x = Array(x.shape, arrays.matrix(x, leading, whole), leading + whole)  # Longer rows.
    numbers, within = _row_numbers(x, shape, positions, kept, varying)
    picks = without(range(len(shape)), within)
    count, width = updates.extent(picks), updates.extent(within)

    def as_table(y: Array) -> Array:
        ordered = arrays.transpose(arrays.broadcast(y, shape), picks + within)
        return arrays.reshape(ordered, (count, width))

    tables, node = [as_table(each) for each in (numbers, valid, updates)], matrices.flat(x.node)
    for start in range(0, count, PARTITIONS):
        size = min(PARTITIONS, count - start)
        rows, is_valid, new = (slicing.slice_axis(each, 0, start, size) for each in tables)
        column = arrays.matrix(rows, (0,), ())
        old = arrays.of((size, width), _gather_rows(node, column, width))
        mine = arrays.relabel(rows, (size, width, size), (0, 1))
        theirs, is_valid = (arrays.relabel(y, mine.shape, (2, 1)) for y in (rows, is_valid))
        hits = both(elementwise(Value.equals, mine, theirs), is_valid)
        last_has_all = is_unique
        if op is not None and not is_unique and size * width >= _LARGE_BLOCK:
            new, last_has_all = _running_totals(op, new, hits), True
        new = arrays.relabel(new, mine.shape, (2, 1))
        changed = arrays.matrix(_apply_hits(op, old, new, hits, 2, last_has_all), (0,), (1,))
        node = graph().add(Kind.SCATTER_ROWS, (node, changed, column), (), node.frame, node.dtype)
    return Array(x.shape, node, x.order)
