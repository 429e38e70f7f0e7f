"""Rearranges a matrix within SBUF, on the engines.

DMA is slow to move short rows, and a kernel that streams weights has none of it to spare. The
engines can reorder what lies in a partition, and can transpose. So any rearrangement takes two
rounds of transposes at most: one if the axes that come to the partitions are not there already.
"""

import itertools
from collections.abc import Iterator, Sequence

from jax_nki.codegen.graph import Array, Node, graph, ops
from jax_nki.codegen.graph.shapes import (
    AccessPattern,
    Axes,
    block_height,
    coalesce,
    cut_at,
    length,
    split_off,
    without,
)


def heights(rows: int) -> list[int]:
    """The rows that can be treated as one unit: all of them, or a block if all blocks are alike."""
    height = block_height(rows)
    return [rows] if height == rows or rows % height else [height, rows]


def reblock(x: Node, rows: int) -> Node:
    """What lies in SBUF where `x` does, as a matrix of so many rows."""
    x = x.operands[0] if isinstance(x.op, ops.Reblock) else x
    if x.rows == rows:
        return x
    return graph().add(ops.Reblock(), (x,), (rows, x.size // rows), x.dtype, x.bounds)


def columns(parts: Sequence[tuple[Node, int, AccessPattern]]) -> Node:
    """Strided walks over the columns of some matrices, each from an offset, side by side."""
    nodes = [x for x, _, _ in parts]
    walks = tuple((offset, coalesce(dims)) for _, offset, dims in parts)
    if walks == ((0, ((nodes[0].columns, 1),)),):
        return nodes[0]
    shape2d = nodes[0].rows, sum(length(dims) for _, dims in walks)
    bounds = min(x.bounds[0] for x in nodes), max(x.bounds[1] for x in nodes)
    return graph().add(ops.StridedCopy(walks), nodes, shape2d, nodes[0].dtype, bounds)


def ways(x: Node, row_dims: AccessPattern, column_dims: AccessPattern) -> Iterator[Node]:
    """Ways to make the matrix that visits every element of `x` in this order, if there are any."""
    rows = length(row_dims)
    for old, new in itertools.product(heights(x.rows), heights(rows)):
        if (split := split_off(coalesce(row_dims), new)) is None:
            continue
        inner: AccessPattern | None = split[1]
        rest: AccessPattern | None = coalesce(split[0] + column_dims)
        for boundary in x.columns, x.columns * old:
            inner, rest = inner and cut_at(inner, boundary), rest and cut_at(rest, boundary)
        if inner is not None and rest is not None:
            yield reblock(_shuffled(x, old, inner, rest), rows)


def _shuffled(x: Node, height: int, rows: AccessPattern, rest: AccessPattern) -> Node:
    """Treats each dimension of the two patterns as an axis. None straddles rows of `height`."""
    shape, strides = zip(*rows, *rest, strict=True)
    stored = (axis for axis, size in enumerate(shape) if size > 1 and strides[axis])
    order = sorted(stored, key=lambda axis: -strides[axis])
    held = tuple(axis for axis in order if x.columns <= strides[axis] < x.columns * height)
    y, wanted = (
        Array(shape, reblock(x, height), held + without(order, held)),
        tuple(range(len(rows))),
    )
    if held != wanted and set(held) & set(wanted):
        middle = without(order, held + wanted)
        y, held = _transposed(y, held, middle), middle
    if held != wanted:
        y = _transposed(y, held, wanted)
    return columns([(y.node, 0, y.dims(range(len(rows), len(shape))))])


def _transposed(x: Array, old: Axes, new: Axes) -> Array:
    """Brings the axes `new` to the rows, where the axes `old` are."""
    others = without(x.order, old + new)
    node, batch = columns([(x.node, 0, x.dims(others + new))]), x.extent(others)
    shape2d = x.extent(new), batch * node.rows
    node = graph().add(ops.Transpose(batch), (node,), shape2d, node.dtype, node.bounds)
    return Array(x.shape, node, new + others + old)
