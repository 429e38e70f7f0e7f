"""Sums of products, on the tensor engine where that pays."""

from jax_nki.codegen import tuning
from jax_nki.codegen.graph import Array, graph
from jax_nki.codegen.graph.shapes import Axes, block_height, partition_bytes, without
from jax_nki.ir.chips import PARTITIONS, SATURATING_BYTES
from jax_nki.ir.dtypes import DType, float32

from . import arrays, hbm, layout, matrices, reductions, relayout, slicing


def contract(x: Array, y: Array, axes: Axes, dtype: DType = float32) -> Array:
    """The sum of `x * y` along `axes`, in float32, with those left at size 1.

    The two must have one shape, so each is broadcast along the other's free axes. The tensor
    engine's sums are rounded to `dtype`, which costs nothing as they leave PSUM.
    """
    inner = tuple(a for a in dict.fromkeys((*x.order, *y.order, *axes)) if a in axes)
    batch = tuple(axis for axis in x.order if axis in y.order and axis not in axes)
    left, right = (without(each.order, batch + inner) for each in (x, y))
    if not left or _is_better_swapped(x, y, left, inner, right):
        x, y, left, right = y, x, right, left
        inner = tuple(a for a in dict.fromkeys((*x.order, *inner)) if a in axes)
    if x.extent(inner) == 1 or (not right and _multiplies_in_place(x, y, batch, left, inner)):
        return reductions.reduce_keeping("add", arrays.elementwise(lambda a, b: a * b, x, y), axes)
    if x.dtype is not y.dtype:
        x, y = arrays.cast(x, float32), arrays.cast(y, float32)
    few, many = min(x.extent(inner), x.extent(left)), x.extent(batch + right)
    if (
        right
        and layout.is_wide((few, many), float32)
        and partition_bytes((few, many), float32) > graph().budget.large_bytes
    ):
        # The tensor engine fixes these few rows, so only a few columns fit in SBUF at a time.
        axis = max(batch + right, key=x.shape.__getitem__)
        most = max(1, x.shape[axis] * tuning.WIDE_BYTES // partition_bytes((few, many), float32))
        with graph().no_hoist_or_cse([x.node, y.node]):
            return _by_halves(x, y, axes, axis, range(x.shape[axis]), most)
    if run := _rows_per_partition(x, batch, left, inner, x.extent(right)):
        return _in_long_runs(x, y, batch, left, inner, right, run, dtype)
    return _product(x, y, batch, left, inner, right, dtype)


def _is_better_swapped(x: Array, y: Array, left: Axes, inner: Axes, right: Axes) -> bool:
    """Whether the result's rows should come from `y`, and its columns from `x`."""
    if x.extent(right) < PARTITIONS:
        return False
    if _is_streamed(y) and y.order[-1] in inner and y.node.size > x.node.size:
        return True  # Only the first operand can be transposed as it streams past.
    # If a loop's state has its features in the rows, its product with weights should too.
    is_turned = x.order[:1] == inner[:1] and x.node.scope.depth > y.node.scope.depth
    return x.extent(left) < tuning.FEW_PARTITIONS or is_turned


def _is_streamed(x: Array) -> bool:
    return x.node.size > tuning.TILE_SIZE and hbm.holds(x.node)


def _multiplies_in_place(x: Array, vector: Array, batch: Axes, left: Axes, inner: Axes) -> bool:
    """Whether the vector engine should multiply `x` where it lies, and so save transposing it."""
    is_ample = min(x.extent(left), x.extent(inner)) >= PARTITIONS // 2
    if (
        is_ample
        and _is_streamed(x)
        and x.dtype is vector.dtype
        and graph().target.chip.generation > 2
    ):
        return False  # The tensor engine keeps up with DMA, and the vector engine does not.
    is_used_once = x.node.scope.depth >= vector.node.scope.depth and x.order[-1:] == inner[-1:]
    return bool(batch) or not left or is_used_once


def _product(
    x: Array, y: Array, batch: Axes, left: Axes, inner: Axes, right: Axes, dtype: DType
) -> Array:
    shape = tuple(1 if axis in inner else size for axis, size in enumerate(x.shape))
    operands = relayout.matrix(x, inner, batch + left), relayout.matrix(y, inner, batch + right)
    node = matrices.matmul(*operands, x.extent(batch), dtype)
    rows = left + batch if node.rows == x.extent(left) else batch + left
    return arrays.of(shape, node, rows + right)


def _rows_per_partition(x: Array, batch: Axes, left: Axes, inner: Axes, width: int) -> int | None:
    """If `x` streams from HBM in short rows, as a KV cache does: how many to load as one run.

    That permutes the other operand or the result, which is worthwhile only if they are smaller.
    """
    if len(x.order) < 2 or not _is_streamed(x):
        return None
    *_, axis, last = x.order
    _, strides = hbm.strides_of(x)
    row, size = x.shape[last], x.shape[axis]
    wanted = SATURATING_BYTES // (row * x.dtype.itemsize)
    is_dense = (strides[last], strides[axis]) == (1, row) and size % block_height(size) == 0
    if wanted < 2 or 4 * width > row or not is_dense or {left, inner} != {(axis,), (last,)}:
        return None
    run = layout.least_divisor(size // block_height(size), wanted)
    return run if 1 < run <= 4 * wanted else None


def _in_long_runs(
    x: Array, y: Array, batch: Axes, left: Axes, inner: Axes, right: Axes, run: int, dtype: DType
) -> Array:
    """Takes the rows of `x` in an order in which `run` adjacent ones fall to each partition."""
    shape, axis = x.shape, x.order[-2]
    spans, partitions = len(shape), len(shape) + 1
    x, y = layout.divide([x, y], axis, shape[axis] // (run * block_height(shape[axis])))
    x, y = layout.divide([x, y], axis, block_height(shape[axis]))
    x, y = (arrays.of(each.shape, each.node, each.order) for each in (x, y))
    permuted = tuple(a for a in (spans, axis, partitions) if x.shape[a] > 1)
    result_shape = tuple(1 if a in inner else size for a, size in enumerate(shape))
    if inner == (axis,):
        result = _product(x, y, batch, left, permuted, right, dtype)
        return arrays.of(result_shape, result.node, result.order)
    result = _product(x, y, batch, permuted, inner, right, dtype)
    along = tuple(a for a in (spans, partitions, axis) if x.shape[a] > 1)
    (result,), rows, columns = layout.choose_layout([result], batch + right, along)
    return arrays.of(result_shape, relayout.matrix(result, rows, columns), (*batch, *right, axis))


def _by_halves(x: Array, y: Array, axes: Axes, axis: int, part: range, most: int) -> Array:
    """Contracts `most` positions of `axis` at a time. Each join spreads them over more rows."""
    if len(part) <= most:
        x, y = (slicing.slice_axis(each, axis, part.start, len(part)) for each in (x, y))
        return contract(x, y, axes)
    halves = part[: len(part) // 2], part[len(part) // 2 :]
    return slicing.concatenate([_by_halves(x, y, axes, axis, half, most) for half in halves], axis)
