"""Makes the nodes that move a matrix's elements without changing them."""

import math
from collections.abc import Iterable, Iterator, Sequence

from jax_nki.codegen import tuning
from jax_nki.codegen.graph import Node, graph, ops, shapes
from jax_nki.codegen.graph.shapes import AccessPattern, Shape2D, coalesce, length, partition_bytes
from jax_nki.ir import dtypes
from jax_nki.ir.chips import PARTITIONS, SATURATING_BYTES
from jax_nki.ir.dtypes import DType

from . import hbm, move_costs, shuffles

Part = tuple[Node, int, int]  # A matrix, and the start and length of a run of its elements.


def hull(nodes: Sequence[Node]) -> shapes.Bounds:
    return min(node.bounds[0] for node in nodes), max(node.bounds[1] for node in nodes)


def _pattern(
    op: ops.Op,
    operands: Sequence[Node],
    shape2d: Shape2D,
    dtype: DType,
    bounds: shapes.Bounds | None,
) -> Node:
    """A node that costs one instruction to make. A large one is made on each trip, and not kept."""
    hoist = partition_bytes(shape2d, dtype) <= tuning.TILE_BYTES
    return graph().add(op, operands, shape2d, dtype, bounds, hoist=hoist)


def fill(value: float, dtype: DType, shape2d: Shape2D = (1, 1)) -> Node:
    """A constant. `value` must be one that `dtype` holds."""
    if dtype.is_integer:
        return _pattern(ops.Fill(int(value)), (), shape2d, dtype, (int(value), int(value)))
    value = math.nan if math.isnan(value) else float(value)
    return _pattern(ops.Fill(value), (), shape2d, dtype, None)


def iota(shape2d: Shape2D, row_step: int, column_step: int) -> Node:
    highest = (shape2d[0] - 1) * row_step + (shape2d[1] - 1) * column_step
    return _pattern(ops.Iota(row_step, column_step), (), shape2d, dtypes.int32, (0, highest))


def iota_step(x: Node) -> int | None:
    """If `x` is an iota that rises evenly in row-major order, the step by which it does."""
    if not isinstance(x.op, ops.Iota):
        return None
    dims = coalesce(((x.rows, x.op.row_step), (x.columns, x.op.column_step)))
    return dims[0][1] if len(dims) == 1 else None


def broadcast(x: Node, shape2d: Shape2D) -> Node:
    """Broadcasts `x`, which may have one column or one block of the rows, to its full size."""
    if x.shape2d == shape2d:
        return x
    if x.is_constant:
        return fill(x.value, x.dtype, shape2d)
    if isinstance(x.op, ops.Iota) and (x.rows == shape2d[0] or not x.op.row_step):
        return iota(shape2d, x.op.row_step, x.op.column_step * (x.columns > 1))
    return _pattern(ops.Copy(), (x,), shape2d, x.dtype, x.bounds)


def concat_flat(parts: Sequence[Part], shape2d: Shape2D) -> Node:
    """Runs of elements, end to end."""
    sources, runs = [], []
    for x, start, count in parts:
        source, offset = hbm.origin(x)
        sources.append(source)
        runs.append((offset + start, count))
    first, dims = sources[0], _dense(shape2d)
    if len(parts) == 1:
        if first.is_constant:
            return fill(first.value, first.dtype, shape2d)
        if first.shape2d == shape2d and not first.op.is_in_hbm:
            return first
        if hbm.is_large_window(first):
            place, found = hbm.locate(first, runs[0][0], *dims)
            if place.source is not first:
                return window_at(place, *found)
    node = graph().add(ops.ConcatFlat(tuple(runs)), sources, shape2d, first.dtype, hull(sources))
    if len(parts) == 1 and hbm.holds(first):
        return _loaded(node, hbm.Place(first, runs[0][0]), *dims)
    return _quickest(node, sources, _joined_otherwise(node, parts))


def _dense(shape2d: Shape2D) -> tuple[AccessPattern, AccessPattern]:
    return ((shape2d[0], shape2d[1]),), ((shape2d[1], 1),)


def _joined_otherwise(x: Node, parts: Sequence[Part]) -> Iterator[Node]:
    """Ways to make `x`, a `ConcatFlat` of these parts, that spare DMA its short rows."""
    assert isinstance(x.op, ops.ConcatFlat)
    if joined := x.operands[0] if hbm.flat(x) is not x else _whole_blocks(parts):
        yield from shuffles.ways(joined, *_dense(x.shape2d))
    if move_costs.cycles(x, *x.operands) > tuning.SLOW_DMA_CYCLES:
        sources = list(map(for_storing, x.operands))
        for shape2d in x.shape2d, *_longer_rows(x):
            copied = graph().add(x.op, sources, shape2d, x.dtype, x.bounds)
            yield from shuffles.ways(copied, *_dense(x.shape2d))


def _whole_blocks(parts: Sequence[Part]) -> Node | None:
    """Joins runs without changing their partitions, if each is some whole blocks of its matrix."""
    width = parts[0][0].columns
    rows = sum(count for _, _, count in parts) // width
    height = shapes.block_height(max(rows, 1))
    for x, start, count in parts:
        is_alike = (shuffles.heights(x.rows)[0], x.columns) == (height, width)
        if hbm.holds(x) or not is_alike or start % (height * width) or count % (height * width):
            return None
    walks = [
        (shuffles.reblock(x, height), start // height, ((count // height, 1),))
        for x, start, count in parts
    ]
    return shuffles.reblock(shuffles.columns(walks), rows)


def _quickest(by_dma: Node, sources: Sequence[Node], others: Iterable[Node]) -> Node:
    """Chooses among equal nodes. Whichever it is, `hbm.origin` sees where the first comes from."""
    best = min([by_dma, *others], key=lambda node: move_costs.cycles(node, *sources))
    if best is not by_dma and best not in sources:
        graph().by_dma.setdefault(best, by_dma)
    return best


def _longer_rows(x: Node) -> list[Shape2D]:
    """Shapes in which DMA might move the elements of `x` faster."""
    if x.columns * x.dtype.itemsize >= SATURATING_BYTES or x.rows <= PARTITIONS:
        return []
    height = shuffles.heights(x.rows)[0]
    return [(rows, x.size // rows) for rows in {height, x.rows // height} if height < x.rows]


def _loaded(x: Node, place: hbm.Place, row_dims: AccessPattern, column_dims: AccessPattern) -> Node:
    """`x`, which is this window of HBM. Short rows may be loaded several to a partition."""
    if partition_bytes(x.shape2d, x.dtype) > graph().budget.large_bytes:
        return x
    others: list[Node] = []
    for _, width in _longer_rows(x):
        if split := shapes.split_off(coalesce(row_dims + column_dims), width):
            others += shuffles.ways(place.window(*split), *_dense(x.shape2d))
    return _quickest(x, x.operands[:1], others)


def for_storing(x: Node) -> Node:
    """A matrix of any shape with the elements of `x` in order, from which DMA can store them."""
    x = hbm.flat(x)
    shapes2d = [] if hbm.holds(x) else _longer_rows(x)
    others = (way for shape2d in shapes2d for way in shuffles.ways(x, *_dense(shape2d)))
    return min([x, *others], key=lambda y: move_costs.cycles(y, x) + move_costs.transfer(y))


def regroup(x: Node, shape2d: Shape2D) -> Node:
    """The same elements in the same order, in rows of another length."""
    if x.shape2d == shape2d:
        return x
    if iota_step(x) == 1:
        return iota(shape2d, shape2d[1], 1)
    if x.shape2d == shape2d[::-1] and 1 in shape2d and not hbm.holds(x):
        return transpose(x)
    return concat_flat([(x, 0, x.size)], shape2d)


def transpose(x: Node) -> Node:
    shape2d = (x.columns, x.rows)
    if x.size == 1:
        return x
    if x.is_constant or (1 in shape2d and hbm.holds(x)):
        return concat_flat([(x, 0, x.size)], shape2d)
    if isinstance(x.op, ops.Iota):
        return iota(shape2d, x.op.column_step, x.op.row_step)
    if x.op == ops.Transpose():
        return x.operands[0]
    return graph().add(ops.Transpose(), (x,), shape2d, x.dtype, x.bounds)


def matmul(x: Node, y: Node, batch: int, dtype: DType) -> Node:
    """`x.T @ y` for each of `batch` groups of columns. The result may be either of `ops.Matmul`'s.

    If `x` is a large transpose, the matmul may do the transposing, so that it is never stored. On
    trn1 it cannot, because the tensor engine would spread NaNs.
    """
    rows, width = x.columns // batch, y.columns // batch
    is_narrow = width < tuning.FEW_PARTITIONS
    if x.op == ops.Transpose() and graph().target.chip.generation > 2:
        stored = hbm.streamed(x.operands[0], y)
        is_streamed = isinstance(stored.op, ops.View)
        is_large = is_streamed or partition_bytes(x.shape2d, x.dtype) > tuning.CROWDED_BYTES
        # An invariant is transposed once, unless doing so on every trip hides behind its DMA.
        is_hidden = is_streamed and is_narrow and x.dtype.itemsize == 2
        # Each group must begin a block of rows, but a view can be cut into blocks of any height.
        height = shapes.block_height(rows) if is_streamed and is_narrow else PARTITIONS
        begins_blocks = batch == 1 or rows % height == 0
        if is_large and begins_blocks and (is_hidden or x.scope.depth >= y.scope.depth):
            op = ops.Matmul(batch, transposes_x=True, stacks_rows=not is_narrow)
            shape2d = (rows, y.columns) if is_narrow else (x.columns, width)
            return graph().add(op, (stored, hbm.streamed(y, x)), shape2d, dtype)
    operands = hbm.streamed(x, y), hbm.streamed(y, x)
    return graph().add(ops.Matmul(batch), operands, (rows, y.columns), dtype)


def columns(x: Node, offset: int, dims: AccessPattern) -> Node:
    """A strided walk over the columns of each row."""
    if x.columns == 1 or x.is_constant:
        return broadcast(x, (x.rows, length(dims)))
    return shuffles.columns([(x, offset, dims)])


def side_by_side(parts: Sequence[Node]) -> Node:
    return shuffles.columns([(part, 0, ((part.columns, 1),)) for part in parts])


def window(x: Node, offset: int, row_dims: AccessPattern, column_dims: AccessPattern) -> Node:
    """A strided walk over all the elements of `x`, read from HBM."""
    shape2d = (length(row_dims), length(column_dims))
    if coalesce(row_dims + column_dims) == ((shape2d[0] * shape2d[1], 1),):
        return concat_flat([(x, offset, shape2d[0] * shape2d[1])], shape2d)
    place, dims = hbm.locate(x, offset, row_dims, column_dims)
    return window_at(place, *dims)


def window_at(place: hbm.Place, row_dims: AccessPattern, column_dims: AccessPattern) -> Node:
    return _loaded(place.window(row_dims, column_dims), place, row_dims, column_dims)


def update_window(
    x: Node, update: Node, offset: Node, row_dims: AccessPattern, column_dims: AccessPattern
) -> Node:
    """`x`, in HBM, with `update` in place of the window."""
    x = hbm.flat(x)
    operands, start = (
        ([x, update], offset.value) if offset.is_constant else ([x, update, offset], 0)
    )
    op = ops.UpdateWindow(ops.Window(int(start), coalesce(row_dims), coalesce(column_dims)))
    return graph().add(op, operands, x.shape2d, x.dtype, hull([x, update]))
