"""Finds which of a scatter's updates land where, by comparing their keys.

A key is the place that an update is for, or -1 if it is dropped. Keys are listed along one axis,
and each position of the other axes is a separate scatter.
"""

import math
from collections.abc import Callable, Sequence

from jax_nki.codegen import tuning
from jax_nki.codegen.graph import Array, Node, graph
from jax_nki.codegen.graph.shapes import Axes, without
from jax_nki.ir.chips import PARTITIONS
from jax_nki.ir.dtypes import float16, float32, int32, uint32

from . import (
    arrays,
    contractions,
    gathers,
    integers,
    layout,
    matrices,
    reductions,
    relayout,
    slicing,
)
from .arrays import elementwise
from .values import Value, clamp_index, select


def combined(op: str, x: Array, y: Array) -> Array:
    """Combines the update `y`, which may be of a wider type, into `x`."""

    def combine(old: Value, new: Value) -> Value:
        if old.is_float:
            return reductions.combine(op, old, new).to(x.dtype)
        wide = reductions.combine(op, *map(integers.widened, (old, new)))
        return integers.wrapped(wide, x.dtype)

    return elementwise(combine, x, y)


def _over_pairs(
    op: str,
    function: Callable[..., Value],
    firsts: Sequence[Array],
    seconds: Sequence[Array],
    axes: tuple[int, int],
) -> Array:
    """Reduces `function(*firsts, *seconds)` along `axes[1]`, for each position of `axes[0]`.

    `firsts` vary along the first of those, and `seconds` along the second. The pairs exist only a
    tile at a time.
    """
    xs, shape = [*firsts, *seconds], firsts[0].shape
    largest_first = sorted(xs, key=lambda x: -x.node.size)
    rows = without(dict.fromkeys(axis for x in largest_first for axis in x.order), axes)
    kept: Axes = axes[:1]
    summed: Axes = axes[1:]
    own: Axes = ()  # The parts of `kept` and of `summed` that move into the rows.
    shares: Axes = ()
    copies = PARTITIONS // xs[0].extent(rows)
    if copies > 1 and shape[axes[1]] > tuning.TILE_ELEMENTS:  # Idle partitions take a share.
        sharers = max(copies, shape[axes[1]] // tuning.TILE_ELEMENTS)
        xs, shares, summed = layout.cut(xs, summed, sharers)
    elif not rows:
        own, kept = kept, ()
    elif copies > 1 and layout.parts_for(copies, shape[axes[0]]) <= 2 * copies:
        xs, own, kept = layout.cut(xs, kept, copies)
    top, runs, count = rows + own + shares, xs[0].extent(kept), xs[0].extent(summed)
    lay_out = relayout.arrange if runs == 1 else relayout.matrix
    nodes = [lay_out(x, top, kept if i < len(firsts) else summed) for i, x in enumerate(xs)]

    def repeated(position: int, node: Node) -> Value:
        if node.is_constant:
            return Value(matrices.fill(node.value, node.dtype))
        walk = ((runs, 1), (count, 0)) if position < len(firsts) else ((runs, 0), (count, 1))
        return Value(node if runs == 1 else matrices.columns(node, 0, walk))

    with graph().no_hoist_or_cse(nodes):
        pairs = function(*map(repeated, range(len(nodes)), nodes)).node
        pairs = matrices.broadcast(pairs, (xs[0].extent(top), runs * count))
        node = reductions.reduce_runs(op, pairs, runs)
    if not shares:
        return arrays.of(shape, node, (*rows, axes[0]))
    parts = arrays.of(xs[0].shape, node, top + kept)
    total = reductions.reduce(op, parts, shares, keep=True)
    return Array(shape, total.node, total.order)


def _last_alike(keys: Array, axis: int, *, earlier: bool) -> Array:
    """For each key, the index of the last equal key; with `earlier`, the last before it or -1."""
    shape, twin = (*keys.shape, keys.shape[axis]), len(keys.shape)

    def candidate(mine: Value, key: Value, number: Value, other: Value) -> Value:
        is_alike = key.equals(other)
        return select(is_alike & (number < mine) if earlier else is_alike, number, -1)

    firsts = [arrays.iota(shape, axis), arrays.broadcast(keys, shape)]
    seconds = [arrays.renamed(x, shape, axis, twin) for x in firsts]
    last = _over_pairs("maximum", candidate, firsts, seconds, (axis, twin))
    return arrays.broadcast(last, keys.shape)


def last_at_places(keys: Array, axis: int, places: int, is_unique: bool, width: int) -> Array:
    """For each position of the axis `places`, the number of the last key that names it, or -1.

    If it can, it lays the result out in rows of `width`, as the caller's array is.
    """
    shape, numbers = keys.shape, arrays.iota(keys.shape, axis)
    batch = without(keys.order, [axis])
    if shape[places] <= tuning.TILE_ELEMENTS or keys.extent(batch) > tuning.FEW_PIECES:
        return _over_pairs(
            "maximum",
            lambda place, key, number: select(place.equals(key), number, -1),
            [arrays.iota(shape, places)],
            [keys, numbers],
            (places, axis),
        )
    wins = elementwise(lambda key: key >= 0, keys)
    if not is_unique:
        last = _last_alike(keys, axis, earlier=False)
        wins = gathers.both(wins, elementwise(Value.equals, last, numbers))
    # Fold the places into a matrix. A matmul of one-hot rows and columns then marks each key's.
    size = shape[places]
    suits = size % width == 0 and max(width, size // width) <= tuning.TILE_ELEMENTS
    height, width = (size // width, width) if suits else gathers.folded(size, math.isqrt(size))
    larger, row, column = (*shape, height, width), len(shape), len(shape) + 1
    marks = elementwise(lambda won, number: select(won, number + 1, 0), wins, numbers)
    keys = arrays.clamped(keys, shape[places] - 1)
    parts = gathers.quotient_and_remainder(keys, width, height)

    def one_hot(part: Array, along: int, mark: Array) -> Array:
        return elementwise(
            lambda a, b, value: select(a.equals(b), value.to(float16), 0),
            *(arrays.broadcast(x, larger) for x in (part, arrays.iota(larger, along), mark)),
            split=((axis,), (*batch, along)),
        )

    rows = one_hot(parts[0], row, arrays.cast(marks, float16))
    columns = one_hot(parts[1], column, arrays.full((), 1, float16))
    found = contractions.contract(rows, columns, (axis,))
    found = elementwise(lambda mark: (mark - 1.0).to(int32), found)
    node = relayout.in_order(found, (*batch, row, column))
    found = arrays.of(slicing.resized(shape, places, height * width), node, (*batch, places))
    return slicing.slice_axis(found, places, 0, shape[places])


def _totals(op: str, wanted: Array, keys: Array, updates: Array, axes: tuple[int, int]) -> Array:
    """For each key in `wanted`, combines the updates that have it."""
    dtype = updates.dtype
    if op not in ("maximum", "minimum") or not dtype.is_integer or dtype.itemsize < 4:

        def entry(place: Value, key: Value, value: Value) -> Value:
            chosen = select(place.equals(key), value, Value(reductions.neutral(op, dtype).node))
            return chosen if chosen.is_float else integers.widened(chosen)

        return _over_pairs(op, entry, [wanted], [keys, updates], axes)
    # The engines would round these extremes, so the high halves decide, and then the low ones.
    flip, loser = 2**31 * (dtype is int32), 0xFFFF * (op == "minimum")
    highs = elementwise(lambda value: (value.view(uint32) ^ flip) >> 16, updates)
    lows = elementwise(lambda value: value.view(uint32) & 0xFFFF, updates)

    def high(place: Value, key: Value, value: Value) -> Value:
        return select(place.equals(key), value, loser)

    def low(place: Value, best: Value, key: Value, upper: Value, value: Value) -> Value:
        return select(place.equals(key) & best.equals(upper), value, loser)

    first = _over_pairs(op, high, [wanted], [keys, highs], axes)
    second = _over_pairs(op, low, [wanted, first], [keys, highs, lows], axes)
    return elementwise(lambda a, b: (((a << 16) | b) ^ flip).view(dtype), first, second)


def totals_at_places(op: str, keys: Array, updates: Array, axis: int, places: int) -> Array:
    """For each position of the axis `places`, combines all of its updates."""
    return _totals(op, arrays.iota(keys.shape, places), keys, updates, (places, axis))


def totals_in_pairs(op: str, keys: Array, updates: Array, axis: int) -> Array:
    """Combines each update with all the others that have its key, by comparing every pair."""
    shape, twin = (*keys.shape, keys.shape[axis]), len(keys.shape)
    others, entries = (arrays.renamed(x, shape, axis, twin) for x in (keys, updates))
    totals = _totals(op, arrays.broadcast(keys, shape), others, entries, (axis, twin))
    return arrays.broadcast(totals, keys.shape)


def totals_in_rounds(op: str, keys: Array, updates: Array, axis: int) -> Array:
    """Combines each update with the earlier ones that have its key, by following chains."""
    earlier = _last_alike(keys, axis, earlier=True)
    rows = without(dict.fromkeys((*updates.order, *keys.order)), [axis])
    updates = arrays.of(updates.shape, relayout.matrix(updates, rows, (axis,)), (*rows, axis))
    return chained_totals(op, updates, earlier, axis)


def chained_totals(op: str, updates: Array, earlier: Array, axis: int) -> Array:
    """Combines into each update the chain of those that `earlier` points to, which ends at -1.

    This is pointer jumping: every round doubles the length of the links.
    """
    count = updates.shape[axis]
    totals = updates if updates.dtype.is_integer else arrays.cast(updates, float32)
    # Every chain is made to end at one more update, which changes nothing and points to itself.
    totals = slicing.pad_axis(totals, reductions.neutral(op, totals.dtype), axis, 0, 1)
    earlier = elementwise(lambda at: clamp_index(select(at < 0, count, at), count), earlier)
    earlier = slicing.pad_axis(earlier, arrays.full((), count, int32), axis, 0, 1)
    for _ in range((count - 1).bit_length()):
        at = {axis: earlier}
        totals = combined(op, gathers.take_along(totals, totals.shape, at), totals)
        earlier = gathers.take_along(earlier, earlier.shape, at)
    return slicing.slice_axis(totals, axis, 0, count)
