"""Sorting, by a bitonic network.

Each stage compares every element with a partner in the same row. A long axis is spread over the
partitions, and the matrices are transposed for the stages whose partners lie in other rows.
"""

import math
from collections.abc import Sequence

from jax_nki.codegen import tuning
from jax_nki.codegen.graph import Array, Node, graph
from jax_nki.codegen.graph.shapes import Shape
from jax_nki.ir.chips import MOVING_COLUMNS, PARTITIONS
from jax_nki.ir.dtypes import float32

from . import arrays, integers, matrices, relayout, slicing, subnormals, values
from .values import Value, select

_STAGE_INSTRUCTIONS = 20  # For each tile.


def _key(x: Value) -> Value:
    """An integer that sorts as `lax.sort` takes `x`: with the zeros equal, and every NaN last."""
    if not x.is_float:
        return integers.widened(x)
    x = subnormals.flushed(x).to(float32)
    return select(x.equals(x), select(x.equals(0), 0, values.order_key(x)), 2**31 - 1)


def instructions(shape: Shape, axis: int) -> int:
    """About how many it takes to sort an array of this shape."""
    bits = (shape[axis] - 1).bit_length()
    return (
        _STAGE_INSTRUCTIONS * bits * (bits + 1) // 2 * max(math.prod(shape) // tuning.TILE_SIZE, 1)
    )


def sort(xs: Sequence[Array], num_keys: int, axis: int) -> list[Array]:
    """As a stable `lax.sort`."""
    shape, size = xs[0].shape, xs[0].shape[axis]
    if size == 1:
        return list(xs)
    others = [each for each in range(len(shape)) if each != axis]
    batch, padded = xs[0].size // size, 1 << (size - 1).bit_length()
    pieces = 1 << max(PARTITIONS // batch, 1).bit_length() - 1 if padded > MOVING_COLUMNS else 1
    columns = max(padded // pieces, min(padded, PARTITIONS))

    def as_matrix(x: Array) -> Node:
        # The padding has the largest key, and so stays at the end, as the sort is stable.
        rows = arrays.reshape(arrays.transpose(x, [*others, axis]), (batch, size))
        padding = arrays.full((), x.node.bounds[1] if x.dtype.is_integer else 0, x.dtype)
        rows = slicing.pad_axis(rows, padding, 1, 0, padded - size)
        return relayout.in_order(rows, shape2d=(batch * padded // columns, columns))

    keys = [as_matrix(arrays.elementwise(_key, x)) for x in xs[:num_keys]]
    nodes = list(map(as_matrix, xs))
    position = relayout.in_order(arrays.iota((batch, padded), 1), shape2d=keys[0].shape2d)
    with graph().no_hoist_or_cse([*keys, *nodes]):
        nodes = _network([*keys, position], nodes, position, padded)

    def as_array(node: Node) -> Array:
        rows = slicing.slice_axis(arrays.of((batch, padded), node), 1, 0, size)
        moved = arrays.reshape(rows, [shape[each] for each in (*others, axis)])
        return arrays.relabel(moved, shape, [*others, axis])

    return list(map(as_array, nodes))


def _network(keys: list[Node], payload: list[Node], position: Node, size: int) -> list[Node]:
    """Sorts each run of `size` elements by `keys`, of which the last has no two alike."""
    nodes, columns, is_transposed = [*keys, *payload], position.columns, False
    for phase in range(1, int(math.log2(size)) + 1):
        for bit in reversed(range(phase)):
            if is_transposed != (2**bit >= columns):
                position, *nodes = map(matrices.transpose, (position, *nodes))
                is_transposed = not is_transposed
            partners = [_partners(x, 2**bit // columns if is_transposed else 2**bit) for x in nodes]
            is_out_of_order = Value(partners[len(keys) - 1]) < Value(nodes[len(keys) - 1])
            for theirs, ours in reversed(list(zip(partners, nodes[: len(keys) - 1], strict=False))):
                a, b = Value(theirs), Value(ours)
                is_out_of_order = (a < b) | (a.equals(b) & is_out_of_order)
            # The upper of two partners wants the larger, and every other run of a phase descends.
            at = Value(position)
            swaps = is_out_of_order ^ (((at >> bit) ^ (at >> phase)) & 1).differs(0)
            pairs = zip(partners, nodes, strict=True)
            nodes = [
                matrices.broadcast(select(swaps, Value(a), Value(b)).node, b.shape2d)
                for a, b in pairs
            ]
        graph().fence()
    return nodes[len(keys) :]


def _partners(x: Node, distance: int) -> Node:
    """Exchanges each run of `distance` columns with its neighbour."""
    pairs, half = x.columns // (2 * distance), x.columns // 2
    halves = [
        matrices.columns(x, at, ((pairs, 2 * distance), (distance, 1))) for at in (distance, 0)
    ]
    return matrices.columns(
        matrices.side_by_side(halves), 0, ((pairs, distance), (2, half), (distance, 1))
    )
