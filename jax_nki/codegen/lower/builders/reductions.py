"""Reductions and cumulative reductions."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from jax_nki.codegen import tuning
from jax_nki.codegen.graph import Array, Node, graph, ops, shapes
from jax_nki.codegen.graph.shapes import Axes, Bounds, block_height, without
from jax_nki.ir.chips import PARTITIONS
from jax_nki.ir.dtypes import DType, float32, int32, uint32
from jax_nki.kernels.lib.ranges import ceil_div

from . import arrays, integers, layout, matrices, relayout, slicing, values
from .arrays import elementwise
from .values import EXACT, Value, select

_IDEMPOTENT = ("maximum", "minimum", "bitwise_and", "bitwise_or")


def identity(op: str, dtype: DType) -> float:
    low, high = shapes.range_of(dtype) if dtype.is_integer else (-math.inf, math.inf)
    return {"multiply": 1, "maximum": low, "minimum": high, "bitwise_and": -1}.get(op, 0)


def neutral(op: str, dtype: DType) -> Array:
    """The scalar that changes nothing it is combined with, not even the sign of a zero."""
    return arrays.full((), -0.0 if op == "add" else identity(op, dtype), dtype)


def combine(op: str, x: Value, y: Value) -> Value:
    """One step of a reduction, for floats or 32-bit integers."""
    if op in ("add", "multiply"):
        return values.arithmetic(op, x, y)
    return values.extremum(op, x, y) if op in ("maximum", "minimum") else values.bitwise(op, x, y)


def _total_bounds(op: str, x: Node, count: int) -> Bounds | None:
    """The bounds of a reduction of integers, or None if float32 could round some step of it."""
    low, high = x.bounds
    if op == "add":
        low, high = min(low, low * count), max(high, high * count)
    return (low, high) if op != "multiply" and low > -EXACT and high < EXACT else None


def _reduce_matrix(kind: type[ops.Reduction], op: str, x: Node, runs: int = 1) -> Node:
    if kind is ops.ReduceColumns:
        shape2d, count = (x.rows, runs), x.columns // runs
    else:
        shape2d, count = (block_height(x.rows), x.columns), ceil_div(x.rows, PARTITIONS)
    if count == 1:
        return x
    if not x.dtype.is_integer:
        return graph().add(kind(op), (x,), shape2d, float32)
    if op.startswith("bitwise"):
        return graph().add(kind(op), (x,), shape2d, x.dtype)
    bounds = _total_bounds(op, x, count)
    return graph().add(kind(op, is_exact=bounds is None), (x,), shape2d, x.dtype, bounds)


def reduce_runs(op: str, x: Node, runs: int) -> Node:
    """Reduces each of `runs` equal parts of every row. A maximum or minimum must fit float32."""
    return _reduce_matrix(ops.ReduceColumns, op, x, runs)


def _reduce_rows(op: str, x: Node) -> Node:
    """Reduces over the rows. The result is a column, with an entry for each column of `x`."""
    block = _reduce_matrix(ops.ReduceBlocks, op, x)
    is_tall = block.rows > tuning.FEW_PARTITIONS and block.dtype is float32
    if is_tall and block.columns <= PARTITIONS and graph().target.chip.generation > 2:
        return graph().add(ops.ReduceRows(op), (block,), (block.columns, 1), float32)
    return _reduce_matrix(ops.ReduceColumns, op, matrices.transpose(block))


def reduce_keeping(op: str, x: Array, axes: Axes) -> Array:
    """The reduction, with the reduced axes left at size 1."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    missing = without((axis for axis in axes if x.shape[axis] > 1), x.order)
    if missing and op not in _IDEMPOTENT:
        split = x.order, missing
        x = Array(x.shape, relayout.matrix(x, *split), x.order + missing)
    if not without(x.order, axes):
        column = _reduce_matrix(ops.ReduceColumns, op, x.node)
        return arrays.of(shape, _reduce_rows(op, column), ())
    while (kept := without(x.order, axes)) != x.order:
        rows, columns = layout.split_of(x)
        is_wide = layout.is_wide((x.extent(rows), x.extent(columns)), x.dtype)
        if rows and not set(rows) & set(kept) and not is_wide:
            x = Array(x.shape, _reduce_rows(op, relayout.grouped(x, len(rows))), columns)
            continue
        runs, left_over = divmod(x.extent(kept), x.node.rows)
        is_ample = x.node.rows >= PARTITIONS // 2 and runs and not left_over
        if is_ample and x.order[: len(kept)] == kept:  # Each row holds whole runs to reduce.
            x = Array(x.shape, reduce_runs(op, x.node, runs), kept)
            continue
        if not columns or set(columns) & set(kept):
            rows, columns = kept, without(x.order, kept)
        (y,), top, rest = layout.choose_layout([x], rows, columns)
        if not rest:  # No other layout leaves anything in the columns.
            y, top, rest = x, rows, columns
        runs = y.extent(rest) // x.extent(columns)
        node = reduce_runs(op, relayout.matrix(y, top, rest), runs or 1)
        if runs:
            x = Array(x.shape, node, rows)
        else:  # Part of what is reduced lies in the rows, and is left for the next round.
            x = Array(y.shape, node, top)
            axes += tuple(range(len(shape), len(y.shape)))
    return arrays.of(shape, x.node, x.order)


def _extreme_integer(op: str, x: Array, axes: Axes) -> Array:
    """Compares the high 16 bits and then the low ones, since float32 holds each half exactly."""
    flip = 2**31 if x.dtype is int32 else 0
    ordered = elementwise(lambda value: value.view(uint32) ^ flip, x)
    high = reduce_keeping(op, elementwise(lambda value: value >> 16, ordered), axes)
    loser = 0 if op == "maximum" else 0xFFFF
    lows = elementwise(
        lambda v, best: select((v >> 16).equals(best), v & 0xFFFF, loser), ordered, high
    )
    low = reduce_keeping(op, lows, axes)
    return elementwise(lambda a, b: (((a << 16) | b) ^ flip).view(x.dtype), high, low)


def reduce(op: str, x: Array, axes: Sequence[int], *, keep: bool = False) -> Array:
    """Reduces floats in float32, and integers exactly. The result has the dtype of `x`."""
    axes, dtype = tuple(axes), x.dtype
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    if not x.size:
        result = arrays.full(shape, identity(op, dtype), dtype)
    elif not dtype.is_integer:
        result = arrays.cast(reduce_keeping(op, x, axes), dtype)
    elif op in ("maximum", "minimum") and not Value(x.node).is_small:
        result = _extreme_integer(op, x, axes)
    elif op in ("add", "multiply"):
        total = reduce_keeping(op, elementwise(integers.widened, x), axes)
        result = elementwise(lambda value: integers.wrapped(value, dtype), total)
    else:
        result = reduce_keeping(op, x, axes)
    kept = without(range(len(shape)), axes)
    return result if keep else arrays.reshape(result, [shape[axis] for axis in kept])


def position_of_extreme(op: str, x: Array, axis: int) -> Array:
    """The first position of the maximum or minimum, or of the first NaN."""
    last = x.shape[axis] - 1

    def candidate(value: Value, best: Value, position: Value) -> Value:
        found = value.equals(best)
        return select(found | value.differs(value) if value.is_float else found, position, last)

    best = reduce(op, x, [axis], keep=True)
    return reduce("minimum", elementwise(candidate, x, best, arrays.iota(x.shape, axis)), [axis])


def running(op: str, x: Array, axis: int) -> Array:
    """The reduction of each prefix along `axis`."""
    dtype, count = x.dtype, x.shape[axis]
    if count == 1:
        return x
    if not dtype.is_integer:
        return arrays.cast(_scan(op, x, axis, float32, None), dtype)
    x = elementwise(integers.widened, x)
    if bounds := _total_bounds(op, x.node, count):
        x = _scan(op, x, axis, x.dtype, bounds)
    else:
        x = running_by_doubling(functools.partial(combine, op), identity(op, x.dtype), x, axis)
    return elementwise(lambda value: integers.wrapped(value, dtype), x)


def _scan(op: str, x: Array, axis: int, dtype: DType, bounds: Bounds | None) -> Array:
    rows = without(x.order, [axis])
    shape2d = x.extent(rows), x.shape[axis]
    if layout.is_tall(shape2d) and x.node.columns > shape2d[1]:  # Add the few slices in turn.
        x = arrays.cast(x, dtype)
        slices = (slicing.slice_axis(x, axis, at, 1) for at in range(x.shape[axis]))
        step = functools.partial(elementwise, functools.partial(combine, op))
        return slicing.concatenate(list(itertools.accumulate(slices, step)), axis)
    if layout.lacks_rows(shape2d, dtype):
        (y,), top, rest = layout.cut([x], (*rows, axis), PARTITIONS)
        if rest and y is not x:  # Scan each piece of a row, then add the pieces before it.
            within, outer = _scan(op, y, axis, dtype, bounds), top[-1]
            ends = slicing.slice_axis(within, axis, y.shape[axis] - 1, 1)
            totals = _scan(op, ends, outer, dtype, bounds)
            before = slicing.pad_axis(totals, neutral(op, dtype), outer, 1, -1)
            total = elementwise(functools.partial(combine, op), before, within)
            return arrays.of(x.shape, relayout.in_order(total, top + rest), (*rows, axis))
    node = relayout.matrix(x, rows, (axis,))
    node = graph().add(ops.Scan(op, identity(op, float32)), (node,), node.shape2d, dtype, bounds)
    return arrays.of(x.shape, node, (*rows, axis))


def running_by_doubling(
    function: Callable[[Value, Value], Value], padding: float, x: Array, axis: int
) -> Array:
    """A running total under any associative function, in a logarithmic number of steps."""
    distance = 1
    while distance < x.shape[axis]:
        earlier = slicing.pad_axis(x, arrays.full((), padding, x.dtype), axis, distance, -distance)
        x, distance = elementwise(function, x, earlier), 2 * distance
    return x
