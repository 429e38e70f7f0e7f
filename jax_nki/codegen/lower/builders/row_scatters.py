"""Scatters into an array that is too large for SBUF, moving only the rows that change."""

from collections.abc import Mapping

from jax_nki.codegen import tuning
from jax_nki.codegen.graph import Array, graph, ops
from jax_nki.codegen.graph.shapes import Axes, without
from jax_nki.ir.chips import PARTITIONS
from jax_nki.ir.dtypes import int32

from . import arrays, hbm, reductions, relayout, slicing, values
from .arrays import elementwise
from .gathers import both, gather_rows, row_numbers, take_along
from .indexing import filled_out
from .matching import chained_totals, combined
from .values import Value


def whole_axes(
    axes: Axes, positions: Mapping[int, Array], kept: Mapping[int, int], valid: Array
) -> Axes:
    """Those of `axes` that a scatter's updates span, and its positions do not vary along."""
    varying = {axis for each in (valid, *positions.values()) for axis in each.order}
    return tuple(axis for axis in axes if axis in kept and kept[axis] not in varying)


def _apply_hits(
    op: str | None, x: Array, updates: Array, hits: Array, axis: int, is_unique: bool
) -> Array:
    """Applies the updates that `hits` marks. Both have the axes of `x`, and then `axis`."""
    split = (x.axes, (axis,)) if updates.shape[axis] > 1 else None
    if op is None or (is_unique and split):
        numbers = arrays.iota(hits.shape, axis)
        none = arrays.full((), -1, int32)
        candidates = elementwise(values.select, hits, numbers, none, split=split)
        last = reductions.reduce("maximum", candidates, [axis])
        position = arrays.clamped(last, updates.shape[axis] - 1)
        is_hit = elementwise(lambda value: value >= 0, last)
        new = take_along(updates, x.shape, {axis: position})
        return arrays.where(is_hit, new if op is None else combined(op, x, new), x)
    chosen = elementwise(values.select, hits, updates, reductions.neutral(op, x.dtype), split=split)
    return combined(op, x, reductions.reduce(op, chosen, [axis]))


def _running_totals(op: str, updates: Array, hits: Array) -> Array:
    """Combines into each row of `updates` the earlier ones that `hits[row, 0, other]` marks."""
    others, none = arrays.iota(hits.shape, 2), arrays.full((), -1, int32)
    is_earlier = elementwise(Value.__lt__, others, arrays.iota(hits.shape, 0))
    earlier = reductions.reduce("maximum", arrays.where(both(hits, is_earlier), others, none), [2])
    return chained_totals(op, updates, earlier, 0)


def scatter(
    op: str | None,
    x: Array,
    updates: Array,
    positions: Mapping[int, Array],
    kept: Mapping[int, int],
    valid: Array,
    is_unique: bool,
) -> Array:
    """Reads, changes and writes back a partition's worth of rows at a time.

    If a row is named twice, each copy gets all of that row's updates, so the order of the writes
    does not matter. For the same reason, an update that is out of bounds can write its row too.
    """
    x, shape = filled_out(x), updates.shape
    varying = tuple(axis for each in (valid, *positions.values()) for axis in each.order)
    whole = whole_axes(x.order, positions, kept, valid)
    leading = without(x.order, whole)
    if leading + whole != x.order and tuning.TRANSPOSING_SHARE * updates.size >= x.size:
        x = Array(x.shape, relayout.matrix(x, leading, whole), leading + whole)  # For longer DMAs.
    numbers, within = row_numbers(x, shape, positions, kept, varying)
    picks = without(range(len(shape)), within)
    count, width = updates.extent(picks), updates.extent(within)

    def as_table(y: Array) -> Array:
        ordered = arrays.transpose(arrays.broadcast(y, shape), picks + within)
        return arrays.reshape(ordered, (count, width))

    tables, node = [as_table(each) for each in (numbers, valid, updates)], hbm.flat(x.node)
    for start in range(0, count, PARTITIONS):
        size = min(PARTITIONS, count - start)
        rows, is_valid, new = (slicing.slice_axis(each, 0, start, size) for each in tables)
        column = relayout.matrix(rows, (0,), ())
        old = arrays.of((size, width), gather_rows(node, column, width))
        mine = arrays.relabel(rows, (size, width, size), (0, 1))
        theirs, is_valid = (arrays.relabel(y, mine.shape, (2, 1)) for y in (rows, is_valid))
        hits = both(elementwise(Value.equals, mine, theirs), is_valid)
        last_has_all = is_unique
        if op is not None and not is_unique and size * width >= tuning.LARGE_BLOCK:
            new, last_has_all = _running_totals(op, new, hits), True
        new = arrays.relabel(new, mine.shape, (2, 1))
        changed = relayout.matrix(_apply_hits(op, old, new, hits, 2, last_has_all), (0,), (1,))
        node = graph().add(ops.ScatterRows(), (node, changed, column), node.shape2d, node.dtype)
    return Array(x.shape, node, x.order)
