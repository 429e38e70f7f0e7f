"""Passes values between the two cores, which run one graph on different halves of the data."""

from jax_nki.codegen.graph import Array, Loop, Node, Scope, graph, ops
from jax_nki.codegen.graph.builder import dependencies
from jax_nki.codegen.graph.shapes import block_height
from jax_nki.ir.dtypes import float32, int32

from . import arrays, gathers, hbm, indexing, matrices, shuffles, slicing
from .values import Value


def _by_core(first: Value, second: Value) -> Value:
    nodes = first.node, second.node
    if nodes[0] is nodes[1]:
        return first
    shape2d = max(node.rows for node in nodes), max(node.columns for node in nodes)
    return Value(graph().add(ops.ByCore(), nodes, shape2d, first.dtype, matrices.hull(nodes)))


def _exchanged(x: Node) -> Node:
    return graph().add(ops.Exchange(), (x,), (x.rows, 2 * x.columns), x.dtype, x.bounds)


def both(x: Array) -> tuple[Array, Array]:
    """The first core's value of `x`, and the second's, on each of them."""
    if x.node.is_constant:
        return x, x
    pair, width = _exchanged(x.node), x.node.columns
    first, second = (matrices.columns(pair, at, ((width, 1),)) for at in (0, width))
    return x._replace(node=first), x._replace(node=second)


def join(x: Array, axis: int) -> Array:
    """The two cores' values of `x`, end to end along `axis`."""
    height = shuffles.heights(x.node.rows)[0]
    if x.order[:1] == (axis,) and block_height(2 * x.node.rows) == height:  # Blocks follow blocks.
        node = shuffles.reblock(_exchanged(shuffles.reblock(x.node, height)), 2 * x.node.rows)
        return Array(slicing.resized(x.shape, axis, 2 * x.shape[axis]), node, x.order)
    return slicing.concatenate(both(x), axis)


def agreed(decision: Array) -> Array:
    """The first core's copy of a count or a flag, where two that differed could hang the cores."""
    return both(decision)[0] if graph().target.lnc > 1 else decision


def drop_needless_agreements(scope: Scope) -> None:
    """Lets each core use its own copy of a decision that is sure to be the same on both.

    That can be told only from a whole graph, since a decision may depend on any loop's carries.
    """

    def own(decision: Node) -> Node:
        if decision.is_constant:
            return decision
        (copy,) = decision.operands[0].operands
        return decision if _may_differ(copy) else copy

    for loop in (node.op for node in scope.nodes if isinstance(node.op, Loop)):
        loop.count = loop.count and own(loop.count)
        if flag := loop.flag:
            flag.initial, flag.next_value = flag.initial and own(flag.initial), own(flag.next_value)
        drop_needless_agreements(loop.body)


def _may_differ(x: Node) -> bool:
    """Whether `x` needs a core's own data, a kernel, or floats, which may be rounded at random.

    Float32 values that only carry integers through the engines do not count.
    """
    for node in dependencies([x]):
        is_half = isinstance(node.op, ops.Window) and node.op.core_step > 0
        if is_half or isinstance(node.op, ops.ByCore | ops.Call):
            return True
        is_source = not node.operands and not node.is_constant
        if not node.dtype.is_integer and (is_source or node.dtype is not float32):
            return True
    return False


def own_half(x: Array, axis: int) -> Array:
    half = x.shape[axis] // 2
    counter = x.node.operands[0] if isinstance(x.node.op, ops.Bitcast) else x.node
    if axis in x.order and matrices.iota_step(counter) == 1:  # As random bits are made from.
        shape = slicing.resized(x.shape, axis, half)
        starts = (arrays.full((), at * x.stride(axis), int32) for at in (0, half))
        terms = [(arrays.iota(shape, each), x.stride(each)) for each in x.order]
        counts = gathers.weighted_sum(shape, [(arrays.elementwise(_by_core, *starts), 1), *terms])
        return arrays.elementwise(lambda value: value.view(x.dtype), counts)
    if axis not in x.order or not hbm.holds(x.node):
        halves = (slicing.slice_axis(x, axis, start, half) for start in (0, half))
        return arrays.elementwise(_by_core, *halves)
    (place, strides), shape = hbm.strides_of(x), slicing.resized(x.shape, axis, half)
    place = place._replace(core_step=place.core_step + half * strides[axis])
    return arrays.of(
        shape, matrices.window_at(place, *indexing.window_dims(strides, shape)), x.order
    )
