"""Computes a temporary that is too large for SBUF in chunks, at the point where it is consumed.

Pairwise distances and attention scores are far larger than what they come from and what they go
to. Such a value is deferred, along with everything computed from it, until an array is needed.
Each equation that reduces a large value is then applied to slices of it, which are made as needed.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jax_nki.codegen import tuning
from jax_nki.codegen.graph import Array, graph, ops
from jax_nki.codegen.graph.shapes import Axes, Shape, long_axes, without
from jax_nki.codegen.lower.builders import hbm, slicing
from jax_nki.codegen.lower.registry import (
    RULES,
    AxisMaps,
    LoweringContext,
    Trait,
    axis_maps,
    has_trait,
)
from jax_nki.ir.chips import PARTITIONS
from jax_nki.ir.errors import Location
from jax_nki.jaxpr.tracing import avals_of
from jax_nki.kernels.lib.ranges import ceil_div

_DEEPEST = 100  # The longest chain of deferred equations, since materializing it recurses.


@dataclasses.dataclass(eq=False)
class Deferred:
    """The result of an equation that has not been applied yet.

    Attributes:
      order: The axes along which it varies.
      depth: The length of the longest chain of deferred equations that leads to it.
      array: The whole result, once something has needed it.
    """

    equation: JaxprEqn
    shape: Shape
    operands: Sequence[Array | Deferred]
    axis_maps: AxisMaps
    location: Location | None
    order: Axes = ()
    depth: int = 0
    array: Array | None = None

    def __post_init__(self) -> None:
        pairs = list(zip(self.operands, self.axis_maps, strict=True))
        varies = lambda axis: any(axis_map.get(axis) in x.order for x, axis_map in pairs)  # noqa: E731
        self.order = tuple(filter(varies, long_axes(self.shape)))
        self.depth = 1 + max((x.depth for x in self.operands if isinstance(x, Deferred)), default=0)

    def apply(self, shape: Shape, operands: Sequence[Array]) -> Array:
        outer, graph().location = graph().location, self.location
        rule = RULES[self.equation.primitive.name]
        result = rule.apply(LoweringContext(self.equation, shape), *operands)
        graph().location = outer
        return result


Operand = Array | Deferred


def defer(equation: JaxprEqn, operands: Sequence[Operand]) -> Deferred | None:
    """Defers an equation whose result is much larger than its operands, or that uses such a result.

    Returns None if the equation should be applied now.
    """
    operands = [x.array or x if isinstance(x, Deferred) else x for x in operands]
    sizes = [_stored_size(x) for x in operands if isinstance(x, Array)]
    has_deferred_operand = len(sizes) < len(operands)
    result, large = avals_of(equation.outvars)[0], graph().budget.chunked_size
    if not has_deferred_operand and result.size * _terms(equation) <= large:
        return None
    maps = axis_maps(equation)
    if maps is None or max(sizes, default=0) > large:
        return None
    deferred = Deferred(equation, result.shape, operands, maps, graph().location)
    grows = _work(deferred) > max(large, tuning.CHUNK_GROWTH * sum(sizes))
    return deferred if (has_deferred_operand or grows) and deferred.depth <= _DEEPEST else None


def _stored_size(x: Operand) -> int:
    return math.prod(x.shape[axis] for axis in x.order)


def _terms(equation: JaxprEqn) -> int:
    """Counts the products stored for each result of an integer matmul, which is elementwise."""
    if equation.primitive.name != "dot_general":
        return 1
    first, _, result = avals_of([*equation.invars, *equation.outvars])
    contracted = equation.params["dimension_numbers"][0][0]
    is_float = jnp.issubdtype(result.dtype, jnp.floating)
    return 1 if is_float else math.prod(first.shape[axis] for axis in contracted)


def _work(x: Deferred) -> int:
    return _stored_size(x) * _terms(x.equation)


def materialize(x: Operand) -> Array:
    """Returns `x` as an array, computing it now if it was deferred."""
    if isinstance(x, Array):
        return x
    if x.array is None:
        x.array = _in_chunks(x) or x.apply(x.shape, [materialize(each) for each in x.operands])
    return x.array


def _is_pending(x: Operand) -> bool:
    return isinstance(x, Deferred) and x.array is None


def _peak(x: Deferred) -> int:
    """Returns the size of the largest value that still has to be computed for `x`."""
    reached = [x]
    for y in reached:
        waiting = (z for z in y.operands if isinstance(z, Deferred) and z.array is None)
        reached += [z for z in dict.fromkeys(waiting) if z not in reached]
    return max(map(_work, reached))


def _in_chunks(x: Deferred) -> Array | None:
    """Computes `x` chunk by chunk, if it is small but comes from something large."""
    limit = graph().budget.chunked_size
    large = [i for i, y in enumerate(x.operands) if _is_pending(y) and _stored_size(y) > limit]
    if _stored_size(x) > limit or not (large or _work(x) > limit):
        return None
    chunks = ceil_div(_peak(x), graph().budget.chunk_size)
    axes = [a for a in x.order if all(x.axis_maps[i].get(a) in x.operands[i].order for i in large)]
    axis = max(axes, key=lambda each: min(x.shape[each], chunks), default=None)
    if (axis is None or x.shape[axis] < chunks) and (in_two_steps := _split_reduction(x)):
        return materialize(in_two_steps)
    if axis is None:
        return None
    size = x.shape[axis]
    step = ceil_div(size, chunks)
    step = ceil_div(step, PARTITIONS) * PARTITIONS if 2 * step >= PARTITIONS else step
    inputs = {y: _copy_to_sbuf(materialize(y)) for y in _inputs(x, axis)}
    found = []
    with graph().no_hoist_or_cse([each.node for each in inputs.values()]):
        for start in range(0, size, step):
            found.append(_chunk(x, axis, start, min(step, size - start), inputs, {}))
            graph().fence()
    return slicing.concatenate(found, axis)


def _copy_to_sbuf(x: Array) -> Array:
    """Copies an array out of HBM once, where each chunk would otherwise read it from there."""
    node = x.node
    if not hbm.holds(node):
        return x
    return x._replace(node=graph().add(ops.Copy(), (node,), node.shape2d, node.dtype, node.bounds))


def _split_reduction(x: Deferred) -> Deferred | None:
    """Splits a reduction over several axes in two, of which the second is over the longest."""
    reduced = x.equation.params.get("axes", ())
    (result,) = avals_of(x.equation.outvars)
    if not has_trait(x.equation, Trait.REDUCTION) or len(reduced) < 2:
        return None
    if result.dtype.itemsize < 4 and jnp.issubdtype(result.dtype, jnp.floating):
        return None  # It would round twice.

    def reduction(y: Operand, axes: Axes) -> Deferred:
        kept = without(range(len(y.shape)), axes)
        equation = x.equation.replace(params=x.equation.params | {"axes": axes})
        shape = tuple(y.shape[axis] for axis in kept)
        return Deferred(equation, shape, [y], [dict(enumerate(kept))], x.location)

    last = max(reduced, key=lambda axis: x.operands[0].shape[axis])
    first = reduction(x.operands[0], without(reduced, [last]))
    return reduction(first, (last - sum(axis < last for axis in reduced),))


def _inputs(x: Deferred, axis: int) -> list[Operand]:
    """Finds what the chunks are made from, and materializes the values that are not sliced."""
    reached: list[tuple[Operand, int | None]] = [(x, axis)]
    for y, along in reached:
        if isinstance(y, Deferred) and y.array is None and along in y.order:
            found = zip(y.operands, (axis_map.get(along) for axis_map in y.axis_maps), strict=True)
            reached += [each for each in dict.fromkeys(found) if each not in reached]
    for y, along in reached:
        if along not in y.order:
            materialize(y)
    return [y for y, _ in reached if not _is_pending(y)]


def _chunk(
    x: Operand,
    axis: int | None,
    start: int,
    count: int,
    inputs: dict[Operand, Array],
    cache: dict[tuple[Deferred, int], Array],
) -> Array:
    """Computes `count` elements of `x` along `axis`, or all of an input that has no such axis."""
    if x in inputs:
        return inputs[x] if axis is None else slicing.slice_axis(inputs[x], axis, start, count)
    assert isinstance(x, Deferred) and axis is not None
    if (x, axis) not in cache:
        pairs = zip(x.operands, x.axis_maps, strict=True)
        operands = [
            _chunk(y, axis_map.get(axis), start, count, inputs, cache) for y, axis_map in pairs
        ]
        cache[x, axis] = x.apply(slicing.resized(x.shape, axis, count), operands)
    return cache[x, axis]
