"""Gathers: reading an array at positions that are known only when the kernel runs.

An array that fits in SBUF is indexed there, by `nc_n_gather`, so that a loop does not touch HBM.
A larger one stays in HBM, and only the rows wanted move. Every position that reaches these
functions has been clamped, so none can fault.
"""

import functools
import math
import operator
from collections.abc import Mapping, Sequence

from jax_nki.codegen import tuning
from jax_nki.codegen.graph import Array, Node, graph, ops
from jax_nki.codegen.graph.shapes import Axes, Shape, Shape2D, block_height, without
from jax_nki.ir import dtypes
from jax_nki.ir.chips import PARTITIONS
from jax_nki.ir.dtypes import int32, uint8, uint32
from jax_nki.kernels.lib.ranges import ceil_div

from . import arrays, hbm, integers, layout, matrices, reductions, relayout, slicing
from .arrays import elementwise
from .values import Value, clamp_index

_UNSIGNED = {1: uint8, 2: dtypes.uint16, 4: uint32}


def is_small(x: Array) -> bool:
    return x.size * x.dtype.itemsize <= graph().budget.indexed_total


def stays_on_chip(x: Array) -> bool:
    """Whether to index `x` in SBUF. Outside loops, it is not worth loading only for that."""
    is_read_once = not graph().scope.depth and hbm.holds(x.node)
    return x.node.size * x.dtype.itemsize <= graph().budget.indexed_total and not is_read_once


add = functools.partial(elementwise, operator.add)
both = functools.partial(elementwise, operator.and_)


def weighted_sum(shape: Shape, terms: Sequence[tuple[Array, int]]) -> Array:
    scaled = [elementwise(functools.partial(operator.mul, w), x) for x, w in terms]
    scaled.sort(key=lambda x: x.node.size)  # The small ones are added while they are small.
    return functools.reduce(add, scaled, arrays.full(shape, 0, int32))


def flat_position(x: Array, axes: Axes, positions: Mapping[int, Array], shape: Shape) -> Array:
    """The row-major position among `axes` of `x`."""
    terms = [(positions[axis], x.extent(axes[i + 1 :])) for i, axis in enumerate(axes)]
    return weighted_sum(shape, terms)


def take(x: Array, shape: Shape, positions: Mapping[int, Array], kept: Mapping[int, int]) -> Array:
    """Gathers the elements of `x` at the given positions into an array of `shape`.

    Args:
      positions: For some axes of `x`, an int32 array that broadcasts to `shape`.
      kept: For each other axis longer than 1, the axis of the result that runs along it.
    """
    if stays_on_chip(x):
        x, positions, kept = _without_progressions(x, shape, positions, kept)
    indexed = without(x.order, kept)
    if not indexed:
        return arrays.relabel(x, shape, dict(kept))
    varying = {axis for each in indexed for axis in positions[each].order}
    picks = without(sorted(varying), (kept[axis] for axis in without(x.order, indexed)))
    is_mostly_read = 8 * math.prod(shape[axis] for axis in picks) >= x.extent(indexed)
    fits_partition = x.extent(indexed) * x.dtype.itemsize <= graph().budget.indexed_bytes
    is_tall = layout.is_tall((x.node.size // x.extent(indexed), x.extent(indexed)))
    if stays_on_chip(x) and not varying and (is_tall or not fits_partition):
        return arrays.relabel(_take_one(x, indexed, positions), shape, dict(kept))
    if fits_partition and (stays_on_chip(x) or (is_mostly_read and x.order[-1] in indexed)):
        return _take_in_partitions(x, shape, positions, kept)
    if not stays_on_chip(x):
        return _take_from_hbm(x, shape, positions, kept, tuple(varying))
    if len(indexed) > 1:
        return _take_in_stages(x, shape, positions, kept)
    return _take_from_long_axis(x, shape, positions[indexed[0]], kept)


def progression(position: Array) -> tuple[int, int] | None:
    """If the positions are evenly spaced along their one axis, their start and step."""
    node = position.node
    stages: tuple[ops.ScalarStage, ...] = ()
    while isinstance(node.op, ops.WithScalars) and node.dtype is int32 and Value(node).is_small:
        stages, node = node.op.stages + stages, node.operands[0]
    start, step = 0, matrices.iota_step(node)
    if len(position.order) != 1 or step is None or node.shape2d != position.node.shape2d:
        return None
    for op, constant, is_reversed in stages:
        if op not in ("add", "subtract", "multiply") or constant.value % 1:
            return None
        number = int(constant.value)
        if op == "multiply":
            start, step = start * number, step * number
        elif op == "subtract" and is_reversed:
            start, step = number - start, -step
        else:
            start += number if op == "add" else -number
    return (start, step) if step else None


def _without_progressions(
    x: Array, shape: Shape, positions: Mapping[int, Array], kept: Mapping[int, int]
) -> tuple[Array, Mapping[int, Array], Mapping[int, int]]:
    """Turns evenly rising positions into a slice, after which that axis counts as kept."""
    for axis in without(x.order, kept):
        start, step = progression(positions[axis]) or (0, 0)
        if step > 0 and (along := positions[axis].order[0]) not in kept.values():
            x, kept = slicing.slice_axis(x, axis, start, shape[along], step), {**kept, axis: along}
    return x, positions, kept


def _take_in_partitions(
    x: Array, shape: Shape, positions: Mapping[int, Array], kept: Mapping[int, int]
) -> Array:
    """Gathers within each partition, which must hold all the elements that it chooses among."""
    indexed = without(x.order, kept)
    along = without(x.order, indexed)
    position = flat_position(x, indexed, positions, shape)
    if layout.is_tall((x.extent(along), x.extent(indexed))):  # Index within longer rows.
        count = next(i for i in range(len(along) + 1) if x.extent(along[:i]) >= PARTITIONS)
        if x.extent(along[count:] + indexed) * x.dtype.itemsize <= tuning.WIDE_BYTES:
            along = along[:count]
            indexed = without(x.order, along)
            counters = {axis: arrays.iota(shape, kept[axis]) for axis in indexed if axis in kept}
            position = flat_position(x, indexed, {**positions, **counters}, shape)
    rows = tuple(kept[axis] for axis in along)
    picks = without(position.order, rows)
    unsigned, order = elementwise(lambda value: value.view(uint32), position), rows + picks
    table = relayout.matrix(x, along, indexed)
    shape2d = table.rows, position.extent(picks)
    if layout.is_wide(shape2d, uint32):  # Idle partitions get copies, and share the positions.
        if not rows:
            block = arrays.of((block_height(unsigned.node.rows), table.size), table, (1,))
            node = _take_node(relayout.matrix(block, (0,), (1,)), unsigned.node, unsigned.node.rows)
            return arrays.of(shape, node, unsigned.order)
        least = ceil_div(shape2d[1] * uint32.itemsize, tuning.POSITION_BYTES)
        (divided,), shared, rest = layout.cut([unsigned], picks, least)
        if divided.extent(shared) <= 4 * least:
            unsigned, rows, picks = divided, rows + shared, rest
            copies = arrays.of((table.rows, divided.extent(shared), table.columns), table, (0, 2))
            table = relayout.matrix(copies, (0, 1), (2,))
    chosen = (relayout.arrange if position.order else relayout.matrix)(unsigned, rows, picks)
    return arrays.of(shape, _take_node(table, chosen, table.rows), order)


def _take_node(table: Node, chosen: Node, rows: int) -> Node:
    shape2d = rows, chosen.columns
    return graph().add(ops.Take(), (table, chosen), shape2d, table.dtype, table.bounds)


def _take_in_stages(
    x: Array, shape: Shape, positions: Mapping[int, Array], kept: Mapping[int, int]
) -> Array:
    """Gathers along one indexed axis while keeping the others whole, and then along those."""
    indexed = without(x.order, kept)
    spanned = {kept[axis] for axis in x.order if axis in kept}

    def left_by(axis: int) -> int:
        picks = without(positions[axis].order, spanned)
        return x.node.size // x.shape[axis] * math.prod(shape[each] for each in picks)

    first = min(reversed(indexed), key=left_by)
    most = max(tuning.TILE_SIZE, x.node.size, math.prod(shape))
    if left_by(first) > most:
        axis = without(positions[first].order, spanned)[0]
        step = max(1, shape[axis] * most // left_by(first))

        def part(start: int) -> Array:
            count = min(step, shape[axis] - start)
            whole = {each: arrays.broadcast(positions[each], shape) for each in indexed}
            some = {each: slicing.slice_axis(y, axis, start, count) for each, y in whole.items()}
            return take(x, slicing.resized(shape, axis, count), some, kept)

        with graph().no_hoist_or_cse([x.node]):
            return slicing.concatenate(list(map(part, range(0, shape[axis], step))), axis)
    others = {axis: len(shape) + i for i, axis in enumerate(without(indexed, [first]))}
    longer = (*shape, *(x.shape[axis] for axis in others))
    y = take(x, longer, {first: arrays.broadcast(positions[first], longer)}, {**kept, **others})
    rest = {new: positions[axis] for axis, new in others.items()}
    return take(y, shape, rest, {axis: axis for axis in without(y.order, rest)})


def _take_from_long_axis(x: Array, shape: Shape, position: Array, kept: Mapping[int, int]) -> Array:
    """Gathers along an axis that is too long for a partition, by folding it into two."""
    (axis,) = without(x.order, kept)
    x = fold(x, axis)
    height, width = x.shape[axis : axis + 2]
    high, low = quotient_and_remainder(position, width, height)
    kept = {old + (old > axis): new for old, new in kept.items()}
    return take(x, shape, {axis: high, axis + 1: low}, kept)


def is_long(x: Array, axis: int) -> bool:
    return axis in x.order and x.shape[axis] * x.dtype.itemsize > graph().budget.indexed_bytes


def fold(x: Array, axis: int) -> Array:
    """Reshapes one axis into two, after padding it if its size does not divide well."""
    height, width = folded(x.shape[axis], layout.ample_rows(x.shape[axis]))
    x = slicing.pad_axis(x, arrays.full((), 0, x.dtype), axis, 0, height * width - x.shape[axis])
    return arrays.reshape(x, (*x.shape[:axis], height, width, *x.shape[axis + 1 :]))


def folded(size: int, rows: int) -> Shape2D:
    """A shape of about so many rows that holds `size` elements, exactly if possible."""
    height = layout.parts_for(rows, size)
    height = height if height <= 4 * rows else rows
    return height, ceil_div(size, height)


def quotient_and_remainder(x: Array, divisor: int, limit: int) -> tuple[Array, Array]:
    """`divmod(x, divisor)`, where `0 <= x < divisor * limit`."""
    high = elementwise(lambda v: clamp_index(integers.divide(v, v.like(divisor)), limit - 1), x)
    return high, elementwise(lambda v, q: clamp_index(v - q * divisor, divisor - 1), x, high)


def _take_one(x: Array, axes: Axes, positions: Mapping[int, Array]) -> Array:
    """Reads one position with no change of layout, by zeroing the rest and ORing the bits."""
    bits = elementwise(lambda value: value.view(_UNSIGNED[x.dtype.itemsize]), x)
    for axis in axes:
        wanted = Array((), positions[axis].node)
        is_wanted = elementwise(Value.equals, arrays.iota(x.shape, axis), wanted)
        bits = arrays.where(is_wanted, bits, arrays.full((), 0, bits.dtype))
    merged = reductions.reduce("bitwise_or", bits, axes, keep=True)
    return elementwise(lambda value: value.view(x.dtype), merged)


def row_numbers(
    x: Array, shape: Shape, positions: Mapping[int, Array], kept: Mapping[int, int], varying: Axes
) -> tuple[Array, Axes]:
    """Views `x` as a table whose rows are the longest runs that are gathered whole.

    Returns:
      The row number of each position, and the axes of the result that run along a row.
    """
    leading = x.order
    while leading and leading[-1] in kept and kept[leading[-1]] not in varying:
        leading = leading[:-1]
    everywhere = {**positions, **{a: arrays.iota(shape, kept[a]) for a in leading if a in kept}}
    within = tuple(kept[axis] for axis in x.order[len(leading) :])
    return flat_position(x, leading, everywhere, shape), within


def gather_rows(table: Node, numbers: Node, width: int) -> Node:
    operands = (hbm.flat(table), numbers)
    shape2d = (numbers.rows, width)
    return graph().add(ops.GatherRows(), operands, shape2d, table.dtype, table.bounds)


def _take_from_hbm(
    x: Array, shape: Shape, positions: Mapping[int, Array], kept: Mapping[int, int], varying: Axes
) -> Array:
    numbers, within = row_numbers(x, shape, positions, kept, varying)
    column = relayout.matrix(numbers, numbers.order, ())
    node = gather_rows(x.node, column, math.prod(shape[axis] for axis in within))
    return arrays.of(shape, node, numbers.order + within)


def take_along(x: Array, shape: Shape, positions: Mapping[int, Array]) -> Array:
    return take(x, shape, positions, {axis: axis for axis in without(x.order, positions)})
