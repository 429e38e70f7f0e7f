"""Knows which matrices can be read straight from HBM, and where there their elements lie."""

from typing import NamedTuple

from jax_nki.codegen import tuning
from jax_nki.codegen.graph import Array, Carry, LoopResult, Node, graph, ops
from jax_nki.codegen.graph.shapes import AccessPattern, coalesce, compose, length, partition_bytes
from jax_nki.ir.chips import PARTITIONS


def by_dma(x: Node) -> Node:
    """The node that says where `x` comes from, even if it is quicker to make it on the engines."""
    return graph().by_dma.get(x, x)


def origin(x: Node) -> tuple[Node, int]:
    """If `x` is one run of another matrix's elements, that matrix and where the run starts."""
    found = by_dma(x)
    if isinstance(found.op, ops.ConcatFlat) and len(found.operands) == 1:
        return found.operands[0], found.op.runs[0][0]
    return found if is_large_window(found) else x, 0


def flat(x: Node) -> Node:
    """A matrix of any shape with the elements of `x` in order, for those who ignore its shape."""
    source, _ = origin(x)
    return source if source.size == x.size else x


def is_large_window(x: Node) -> bool:
    """Whether `x` is a window that is better read again in parts than loaded and rearranged."""
    return isinstance(x.op, ops.Window) and x.size > tuning.TILE_SIZE


def holds(x: Node) -> bool:
    """Whether `x` is sure to be found in HBM, so that any window of it is one DMA away."""
    x, _ = origin(x)
    if isinstance(x.op, LoopResult) and holds(x.op.carry.next_value):
        return True
    if isinstance(x.op, Carry | LoopResult):
        return x.size * x.dtype.itemsize > PARTITIONS * graph().target.chip.sbuf_bytes
    return x.op.is_in_hbm or is_large_window(x)


class Place(NamedTuple):
    """Where a window starts among the elements of `source`. The fields are as for `ops.Window`."""

    source: Node
    offset: int = 0
    shift: Node | None = None
    core_step: int = 0

    def window(self, rows: AccessPattern, columns: AccessPattern) -> Node:
        op = ops.Window(self.offset, coalesce(rows), coalesce(columns), self.core_step)
        source, shape2d = self.source, (length(rows), length(columns))
        operands = [source, self.shift] if self.shift else [source]
        return graph().add(op, operands, shape2d, source.dtype, source.bounds)


def locate(x: Node, offset: int, *patterns: AccessPattern) -> tuple[Place, list[AccessPattern]]:
    """Follows a walk over the elements of `x` back to the matrix that they were taken from."""
    x, start = origin(x)
    if isinstance(op := x.op, ops.Window) and is_large_window(x):
        found = compose(coalesce(op.row_dims + op.column_dims), start + offset, patterns)
        if found is not None:
            shift = x.operands[1] if x.operands[1:] else None
            return Place(x.operands[0], op.offset + found[0], shift, op.core_step), found[1]
    return Place(x, start + offset), list(patterns)


def strides_of(x: Array) -> tuple[Place, dict[int, int]]:
    """Where the first element of `x` lies, and the stride there of each axis in its order."""
    place, dims = locate(x.node, 0, *(x.dims([axis]) for axis in x.order))
    if any(len(each) > 1 for each in dims):
        place, dims = Place(*origin(x.node)), [x.dims([axis]) for axis in x.order]
    return place, {axis: stride for axis, ((_, stride),) in zip(x.order, dims, strict=True)}


def streamed(x: Node, other: Node) -> Node:
    """The operand for a matmul of `x` and `other`: a view, if `x` is best read where it lies.

    A loop's invariant is not, if SBUF could keep it. Nor is a window of something that has been
    written to since, as that would have to be copied first.
    """
    loaded, x = x, by_dma(x)
    if not isinstance(op := x.op, ops.Window | ops.ConcatFlat) or x.size <= tuning.TILE_SIZE:
        return loaded
    could_stay = partition_bytes(x.shape2d, x.dtype) <= graph().budget.invariant_bytes
    if not holds(x) or (could_stay and x.scope.depth < other.scope.depth):
        return loaded
    source = x.operands[0]
    writers = (node for node in graph().scope.nodes if node.op.works_in_place)
    if any(node.operands[:1] == (source,) for node in writers):
        return loaded
    if isinstance(op, ops.Window):
        view = ops.View(op.offset, op.row_dims, op.column_dims, op.core_step)
    elif isinstance(source.op, ops.Window):
        return loaded
    else:
        view = ops.View(op.runs[0][0], ((x.rows, x.columns),), ((x.columns, 1),))
    return graph().add(view, x.operands, x.shape2d, x.dtype, x.bounds)
