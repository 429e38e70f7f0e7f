"""Finds the largest elements along an axis, exactly as `lax.top_k` orders them."""

import math
from collections.abc import Callable

from jax_nki.codegen import tuning
from jax_nki.codegen.graph import Array, Node, graph, ops
from jax_nki.codegen.graph.shapes import Shape, without
from jax_nki.ir.chips import PARTITIONS
from jax_nki.ir.dtypes import float32, int16, int32, uint8, uint32
from jax_nki.kernels.lib.ranges import ceil_div

from . import (
    arrays,
    gathers,
    integers,
    layout,
    matrices,
    reductions,
    relayout,
    slicing,
    sorting,
    values,
)
from .arrays import elementwise
from .values import Value, select

_AT_ONCE = 8  # The elements that one `max8` finds.
_PASS_INSTRUCTIONS = 8  # For each tile and each result.
_ROUND_INSTRUCTIONS = 5  # For each block of rows and each eight results.
_Method = Callable[[Array, int, int], tuple[Array, Array]]


def top_k(x: Array, count: int, axis: int) -> tuple[Array, Array]:
    """The `count` largest along `axis`, and their positions."""
    estimates = costs(x.shape, count, axis)
    return min(estimates, key=estimates.__getitem__)(x, count, axis)


def costs(shape: Shape, count: int, axis: int) -> dict[_Method, int]:
    """About how many instructions each method takes."""
    size = math.prod(shape)
    passes = max(size // tuning.TILE_SIZE, 1) * _PASS_INSTRUCTIONS
    found: dict[_Method, int] = {_by_passes: passes * count}
    found[_by_sorting] = max(sorting.instructions(shape, axis), 2 * passes)
    if count <= tuning.MOST_SELECTED:
        blocks = max(size // tuning.TILE_SIZE, size // max(shape[axis], 1) // PARTITIONS, 1)
        found[_by_max8] = passes + blocks * (ceil_div(count, _AT_ONCE) + 1) * _ROUND_INSTRUCTIONS
    return found


def _by_passes(x: Array, count: int, axis: int) -> tuple[Array, Array]:
    """The values and positions, with a few passes over the array for each."""
    keys, places = elementwise(values.order_key, x), arrays.iota(x.shape, axis)
    lowest = arrays.full((), reductions.identity("maximum", keys.dtype), keys.dtype)
    last = arrays.full((), x.shape[axis] - 1, int32)
    is_left, found = arrays.full(x.shape, 1, uint8), []
    for _ in range(count):
        best = reductions.reduce("maximum", arrays.where(is_left, keys, lowest), [axis], keep=True)
        is_best = gathers.both(is_left, elementwise(Value.equals, keys, best))
        candidates = arrays.where(is_best, places, last)
        found.append(reductions.reduce("minimum", candidates, [axis], keep=True))
        is_left = gathers.both(is_left, elementwise(Value.differs, places, found[-1]))
    positions = slicing.concatenate(found, axis)
    return gathers.take_along(x, positions.shape, {axis: positions}), positions


def _by_sorting(x: Array, count: int, axis: int) -> tuple[Array, Array]:
    """The values and positions, as the start of a stable sort."""
    keys = elementwise(lambda value: _key(value) ^ -1, x)
    _, *found = sorting.sort([keys, x, arrays.iota(x.shape, axis)], 1, axis)
    largest, positions = (slicing.slice_axis(each, axis, 0, count) for each in found)
    return largest, positions


def _by_max8(x: Array, count: int, axis: int) -> tuple[Array, Array]:
    """The values and positions, eight at a time.

    A long axis is cut into parts, which fill the partitions. The best of each part go on to the
    next round, until one part is left. Equal elements stay in their order throughout.
    """
    others = without(range(len(x.shape)), [axis])
    rows, kept = x.extent(others), ceil_div(count, _AT_ONCE) * _AT_ONCE
    table = arrays.reshape(arrays.transpose(x, [*others, axis]), (rows, x.shape[axis]))
    keys, positions, parts = table, None, 0
    while parts != 1:
        parts, width = _parts(rows, keys.shape[1], kept)
        shape2d = rows * parts, width
        matrix = _keys_of(table, shape2d) if positions is None else _folded_keys(keys, shape2d)
        chosen = _choose(Value(matrix), kept, must_sort=parts == 1)
        if positions is None:
            places = arrays.of((rows, parts, kept), chosen)
            steps = [(arrays.iota(places.shape, 1), width), (_as_int32(places), 1)]
            positions = gathers.weighted_sum(places.shape, steps)
        else:
            positions = arrays.of(chosen.shape2d, _take(_folded(positions, 0, shape2d), chosen))
        positions = arrays.reshape(positions, (rows, parts * kept))
        keys = arrays.of((rows, parts * kept), _take(matrix, chosen))

    def as_result(y: Array) -> Array:
        shape = slicing.resized(x.shape, axis, count)
        y = arrays.reshape(slicing.slice_axis(y, 1, 0, count), [shape[a] for a in (*others, axis)])
        return arrays.relabel(y, shape, [*others, axis])

    assert positions is not None
    return elementwise(lambda key: _from_key(key, x), as_result(keys)), as_result(positions)


def _key(x: Value) -> Value:
    """An int32 that sorts as `x` does."""
    key = integers.widened(values.order_key(x))
    if x.is_float and x.dtype.itemsize == 2:
        key.node.narrow(-(2**15), 2**15 - 1)
    return (key ^ 2**31).view(int32) if x.dtype is uint32 else key.view(int32)


def _from_key(key: Value, like: Array) -> Value:
    if like.dtype.is_integer:
        return integers.wrapped(key ^ -(2**31) if like.dtype is uint32 else key, like.dtype)
    bits = select(key < 0, key ^ (2 ** (8 * like.dtype.itemsize - 1) - 1), key)
    return (bits if like.dtype is float32 else bits.to(int16)).view(like.dtype)


def _as_int32(x: Array) -> Array:
    return elementwise(lambda value: value.view(int32), x)


def _parts(rows: int, size: int, kept: int) -> tuple[int, int]:
    """Into how many parts, and of what width, to cut `size` elements."""
    widest, narrowest = max(tuning.TILE_ELEMENTS, 4 * kept), max(tuning.LONG_ROW // 2, 4 * kept)
    parts = max(ceil_div(size, widest), min(PARTITIONS // rows, size // narrowest))
    if parts <= 1:
        return 1, max(size, kept)
    unit = PARTITIONS if size % PARTITIONS == 0 else 1  # The engines can then transpose the parts.
    if size // (exact := layout.least_divisor(size // unit, parts)) >= 3 * narrowest // 4:
        return exact, size // exact
    return parts, ceil_div(size, parts * unit) * unit


def _keys_of(x: Array, shape2d: tuple[int, int]) -> Node:
    """The folded keys of `x`. If it is tall, they are computed only once it has long rows."""
    if x.shape[0] > 1 or not layout.is_tall(x.node.shape2d):
        return _folded_keys(elementwise(_key, x), shape2d)
    keys = _key(Value(_folded(x, 0, shape2d)))
    if keys.node.size == x.size:
        return keys.node
    is_own = Value(matrices.iota(shape2d, shape2d[1], 1)) < x.size
    return select(is_own, keys, keys.node.bounds[0]).node


def _folded_keys(keys: Array, shape2d: tuple[int, int]) -> Node:
    """The padding has the least key and comes last, so it loses to every element."""
    return _folded(keys, keys.node.bounds[0], shape2d)


def _folded(x: Array, padding: int, shape2d: tuple[int, int]) -> Node:
    """`x`, with each row padded and then cut into rows of `shape2d`."""
    extra = shape2d[0] * shape2d[1] // x.shape[0] - x.shape[1]
    x = slicing.pad_axis(x, arrays.full((), padding, x.dtype), 1, 0, extra) if extra else x
    parts = arrays.reshape(x, (x.shape[0], shape2d[0] // x.shape[0], shape2d[1]))
    return relayout.matrix(parts, (0, 1), (2,))


def _choose(keys: Value, count: int, must_sort: bool) -> Node:
    """The columns of each row's largest keys, which are in descending order if they `must_sort`.

    The engine compares in float32, which holds only the upper 24 bits of a key. Those give the
    threshold, and the lower 8 decide among the keys that meet it.
    """
    if keys.is_small:
        return _largest(keys, count, positions=True)
    upper = (keys ^ -(2**31)) >> 8
    least = Value(matrices.columns(_largest(upper, count, positions=False), count - 1, ((1, 1),)))
    side = values.in_float32("subtract", upper, least, float32)
    side = values.minimum(values.maximum(side, -1.0), 1.0) * 256.0
    chosen = _largest(values.in_float32("add", side, keys & 0xFF, float32), count, positions=True)
    if not must_sort:
        return chosen
    # Keys with equal upper bits are now in order, and a stable sort by those bits keeps them so.
    return _take(chosen, _largest(Value(_take(upper.node, chosen)), count, positions=True))


def _largest(x: Value, count: int, *, positions: bool) -> Node:
    shape2d, op = (x.node.rows, count), ops.Largest(positions)
    if positions:
        return graph().add(op, (x.node,), shape2d, uint32, (0, x.node.columns - 1))
    return graph().add(op, (x.node,), shape2d, float32)


def _take(x: Node, columns: Node) -> Node:
    return graph().add(ops.Take(), (x, columns), columns.shape2d, x.dtype, x.bounds)
