"""Computes a temporary that is too large for SBUF a part at a time, where it is used up.

Pairwise distances and attention scores are far larger than what they come from and what they go
to. Such a value is put off, with all that follows from it, until something needs an array. Then
each equation that consumes a large value is applied to slices of it, which are made on the spot.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jax_nki.codegen import tuning
from jax_nki.codegen.graph import Array, graph, ops
from jax_nki.codegen.graph.shapes import Axes, Shape, long_axes
from jax_nki.codegen.lower.builders import matrices, slicing
from jax_nki.codegen.lower.builders.arrays import without
from jax_nki.codegen.lower.registry import RULES, Section
from jax_nki.ir.chips import PARTITIONS
from jax_nki.ir.errors import Location

_DEEPEST = 100  # Equations put off in a row, since making them recurses.

_ELEMENTWISE = (Section.ARITHMETIC, Section.FUNCTIONS, Section.LOGIC, Section.CASTS)

Apply = Callable[[JaxprEqn, Shape, Sequence[Array]], Array]
Sources = list[dict[int, int]]  # For each operand, its axis behind each of the result's.


@dataclasses.dataclass(eq=False)
class Deferred:
    """The result of an equation that has not been applied yet.

    Attributes:
      order: The axes along which it varies.
      depth: The length of the longest chain of equations put off that leads to it.
      whole: The array, once something has needed it.
    """

    equation: JaxprEqn
    shape: Shape
    operands: Sequence[Array | Deferred]
    sources: Sources
    apply: Apply
    location: Location | None
    order: Axes = ()
    depth: int = 0
    whole: Array | None = None

    def __post_init__(self) -> None:
        pairs = list(zip(self.operands, self.sources, strict=True))
        varies = lambda axis: any(source.get(axis) in x.order for x, source in pairs)  # noqa: E731
        self.order = tuple(filter(varies, long_axes(self.shape)))
        self.depth = 1 + max((x.depth for x in self.operands if isinstance(x, Deferred)), default=0)

    def applied(self, shape: Shape, operands: Sequence[Array]) -> Array:
        outer, graph().location = graph().location, self.location
        result = self.apply(self.equation, shape, operands)
        graph().location = outer
        return result


Operand = Array | Deferred


def defer(equation: JaxprEqn, operands: Sequence[Operand], apply: Apply) -> Deferred | None:
    """The result, put off, if it is a large one of small operands or follows from one."""
    operands = [x.whole or x if isinstance(x, Deferred) else x for x in operands]
    at_hand = [_stored(x) for x in operands if isinstance(x, Array)]
    follows = len(at_hand) < len(operands)
    result: Any = equation.outvars[0].aval
    if not follows and result.size * _terms(equation) <= graph().budget.chunked_size:
        return None
    sources = _sources(equation)
    if sources is None or max(at_hand, default=0) > graph().budget.chunked_size:
        return None
    staged = Deferred(equation, result.shape, operands, sources, apply, graph().location)
    grows = _work(staged) > max(graph().budget.chunked_size, tuning.CHUNK_GROWTH * sum(at_hand))
    return staged if (follows or grows) and staged.depth <= _DEEPEST else None


def _stored(x: Operand) -> int:
    return math.prod(x.shape[axis] for axis in x.order)


def _terms(equation: JaxprEqn) -> int:
    """A product of integers holds all its terms, since it cannot use the tensor engine."""
    first: Any = equation.invars[0].aval if equation.primitive.name == "dot_general" else None
    result: Any = equation.outvars[0].aval
    if first is None or jnp.issubdtype(result.dtype, jnp.floating):
        return 1
    return math.prod(first.shape[axis] for axis in equation.params["dimension_numbers"][0][0])


def _work(x: Deferred) -> int:
    return _stored(x) * _terms(x.equation)


def _sources(equation: JaxprEqn) -> Sources | None:
    """None unless a slice of the result needs only slices of the operands."""
    name, params = equation.primitive.name, equation.params
    *shapes, shape = (
        getattr(each.aval, "shape", ()) for each in (*equation.invars, equation.outvars[0])
    )
    if equation.primitive.multiple_results or name not in RULES or 0 in shape:
        return None
    if RULES[name].section in _ELEMENTWISE:
        return [{axis: axis for axis in long_axes(each)} for each in shapes]
    if name == "broadcast_in_dim":
        return [{params["broadcast_dimensions"][axis]: axis for axis in long_axes(shapes[0])}]
    if name == "transpose":
        return [dict(enumerate(params["permutation"]))]
    if name == "squeeze":
        return [dict(zip(long_axes(shape), long_axes(shapes[0]), strict=True))]
    if RULES[name].section is Section.REDUCTIONS and "axes" in params:
        return [dict(enumerate(without(range(len(shapes[0])), params["axes"])))]
    if name != "dot_general":
        return None
    contracted, batch = params["dimension_numbers"]
    free = [without(range(len(shapes[i])), (*batch[i], *contracted[i])) for i in (0, 1)]
    firsts = len(batch[0]), len(batch[0]) + len(free[0])
    return [dict(enumerate(batch[i])) | dict(enumerate(free[i], firsts[i])) for i in (0, 1)]


def materialize(x: Operand) -> Array:
    if isinstance(x, Array):
        return x
    if x.whole is None:
        x.whole = _in_parts(x) or x.applied(x.shape, [materialize(each) for each in x.operands])
    return x.whole


def _is_pending(x: Operand) -> bool:
    return isinstance(x, Deferred) and x.whole is None


def _peak(x: Deferred) -> int:
    """The most elements in any of the values still to be made for `x`."""
    reached = [x]
    for y in reached:
        waiting = (z for z in y.operands if isinstance(z, Deferred) and z.whole is None)
        reached += [z for z in dict.fromkeys(waiting) if z not in reached]
    return max(map(_work, reached))


def _in_parts(x: Deferred) -> Array | None:
    """`x`, if it is small but is made from something large."""
    large = [
        i
        for i, y in enumerate(x.operands)
        if _is_pending(y) and _stored(y) > graph().budget.chunked_size
    ]
    if _stored(x) > graph().budget.chunked_size or not (
        large or _work(x) > graph().budget.chunked_size
    ):
        return None
    parts = -(-_peak(x) // graph().budget.chunk_size)
    axes = [a for a in x.order if all(x.sources[i].get(a) in x.operands[i].order for i in large)]
    axis = max(axes, key=lambda each: min(x.shape[each], parts), default=None)
    if (axis is None or x.shape[axis] < parts) and (twice := _reduced_twice(x)):
        return materialize(twice)
    if axis is None:
        return None
    size = x.shape[axis]
    step = -(-size // parts)
    step = -(-step // PARTITIONS) * PARTITIONS if 2 * step >= PARTITIONS else step
    inputs = {y: _on_chip(materialize(y)) for y in _inputs(x, axis)}
    found = []
    with graph().no_hoist_or_cse([each.node for each in inputs.values()]):
        for start in range(0, size, step):
            found.append(_part(x, axis, start, min(step, size - start), inputs, {}))
            graph().fence()
    return slicing.concatenate(found, axis)


def _on_chip(x: Array) -> Array:
    """A copy made once, of an array that each part would otherwise read from HBM."""
    node = x.node
    if not matrices.is_in_hbm(node):
        return x
    return x._replace(node=graph().add(ops.Copy(), (node,), node.shape2d, node.dtype, node.bounds))


def _reduced_twice(x: Deferred) -> Deferred | None:
    """A reduction over several axes, as one that keeps the longest and then one over that."""
    reduced = x.equation.params.get("axes", ())
    result: Any = x.equation.outvars[0].aval
    if RULES[x.equation.primitive.name].section is not Section.REDUCTIONS or len(reduced) < 2:
        return None
    if result.dtype.itemsize < 4 and jnp.issubdtype(result.dtype, jnp.floating):
        return None  # It would round twice.

    def reduction(y: Operand, axes: Axes) -> Deferred:
        kept = without(range(len(y.shape)), axes)
        equation = x.equation.replace(params=x.equation.params | {"axes": axes})
        shape = tuple(y.shape[axis] for axis in kept)
        return Deferred(equation, shape, [y], [dict(enumerate(kept))], x.apply, x.location)

    last = max(reduced, key=lambda axis: x.operands[0].shape[axis])
    first = reduction(x.operands[0], without(reduced, [last]))
    return reduction(first, (last - sum(axis < last for axis in reduced),))


def _inputs(x: Deferred, axis: int) -> list[Operand]:
    """What the parts are made from. Those that every part needs whole are settled here."""
    reached: list[tuple[Operand, int | None]] = [(x, axis)]
    for y, along in reached:
        if isinstance(y, Deferred) and y.whole is None and along in y.order:
            found = zip(y.operands, (source.get(along) for source in y.sources), strict=True)
            reached += [each for each in dict.fromkeys(found) if each not in reached]
    for y, along in reached:
        if along not in y.order:
            materialize(y)
    return [y for y, _ in reached if not _is_pending(y)]


def _part(
    x: Operand,
    axis: int | None,
    start: int,
    count: int,
    inputs: dict[Operand, Array],
    made: dict[Any, Array],
) -> Array:
    if x in inputs:
        return inputs[x] if axis is None else slicing.slice_axis(inputs[x], axis, start, count)
    assert isinstance(x, Deferred) and axis is not None
    if (x, axis) not in made:
        pairs = zip(x.operands, x.sources, strict=True)
        operands = [_part(y, source.get(axis), start, count, inputs, made) for y, source in pairs]
        made[x, axis] = x.applied(slicing.resized(x.shape, axis, count), operands)
    return made[x, axis]
