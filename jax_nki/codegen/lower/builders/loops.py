"""Builds loops, and chooses how their state is laid out."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jax_nki.codegen.graph import Array, Carry, Loop, LoopResult, Node, Scope, graph, ops
from jax_nki.codegen.graph.shapes import Axes, Bounds, Shape, Shape2D, long_axes
from jax_nki.ir.chips import PARTITIONS
from jax_nki.ir.dtypes import DType

from . import arrays, cores, hbm, layout, move_costs, relayout

Step = Callable[..., Sequence[Array]]


class State(NamedTuple):
    """One array of a loop's state. With no `initial` value, it starts undefined."""

    shape: Shape
    dtype: DType
    initial: Array | None
    bounds: Bounds | None = None
    is_stack: bool = False


class _Layout(NamedTuple):
    """How a carry lies in its matrix."""

    order: Axes
    shape2d: Shape2D

    def of(self, x: Array) -> Node:
        return relayout.in_order(x, self.order, self.shape2d)


_Layouts = Mapping[int, _Layout]  # For each array of the state that is not empty.


class _Body(NamedTuple):
    """A loop's body, built for one choice of layouts."""

    layouts: _Layouts
    scope: Scope
    carries: Mapping[int, Carry]
    results: Sequence[Array]
    effects: list[Node]

    def needed(self) -> list[Node]:
        needed = {carry.next_value for carry in self.carries.values()}
        for node in reversed(self.scope.nodes):
            if node in needed and isinstance(node.op, Loop):
                needed.update(carry.initial for carry in node.op.carries if carry.initial)
            needed.update(node.operands if node in needed else ())
        return [node for node in self.scope.nodes if node in needed]


def build_loop(
    count: Array | None, states: Sequence[State], step: Step, *, is_branch: bool = False
) -> list[Array]:
    """Returns the final state. With no count, the loop runs while its last array is nonzero."""
    if count:
        count = cores.agreed(count)
    else:
        states, step = _agreeing_on_flag(states, step)
    layouts = {
        i: _Layout(long_axes(state.shape), layout.default_layout(state.shape))
        for i, state in enumerate(states)
        if math.prod(state.shape)
    }
    body = _build_body(states, layouts, step, is_branch)
    if not is_branch and (proposed := _other_layouts(body)):
        other = _build_body(states, layouts | proposed, step, is_branch)
        body = min(body, other, key=lambda each: sum(map(move_costs.of_node, each.needed())))
    flag = None if count else body.carries[len(states) - 1]
    op = Loop(body.scope, list(body.carries.values()), count and count.node, flag, is_branch)
    loop = graph().append(op)
    graph().effects += [*body.effects, loop] if body.effects else []
    return _define(states, body.layouts, {i: LoopResult(x) for i, x in body.carries.items()}, loop)


def _agreeing_on_flag(states: Sequence[State], step: Step) -> tuple[list[State], Step]:
    def agreeing(*state: Array) -> list[Array]:
        *results, flag = step(*state)
        return [*results, cores.agreed(flag)]

    *others, flag = states
    return [*others, flag._replace(initial=flag.initial and cores.agreed(flag.initial))], agreeing


def _define(
    states: Sequence[State], layouts: _Layouts, made_by: Mapping[int, ops.Op], *operands: Node
) -> list[Array]:
    found = [arrays.full(state.shape, 0, state.dtype) for state in states]
    for i, op in made_by.items():
        node = graph().append(op, operands, layouts[i].shape2d, states[i].dtype, states[i].bounds)
        found[i] = arrays.of(states[i].shape, node, layouts[i].order)
    return found


def _build_body(states: Sequence[State], layouts: _Layouts, step: Step, is_branch: bool) -> _Body:
    carries = {}
    for i, chosen in layouts.items():
        initial = states[i].initial
        carries[i] = Carry(initial and chosen.of(initial), states[i].is_stack)
    outer_effects, graph().effects = graph().effects, []
    with graph().inside(hoists=not is_branch) as scope:
        inputs = _define(states, layouts, carries)
        results = step(*inputs)
        for i, carry in carries.items():
            carry.node, carry.next_value = inputs[i].node, layouts[i].of(results[i])
            if hbm.holds(carry.next_value):  # It stays there, so the engines need not lay it out.
                carry.next_value = hbm.by_dma(carry.next_value)
                carry.initial = carry.initial and hbm.by_dma(carry.initial)
    effects, graph().effects = graph().effects, outer_effects
    return _Body(layouts, scope, carries, results, effects)


def _other_layouts(body: _Body) -> dict[int, _Layout]:
    """Layouts that might spare the body some work: those it leaves, or those its matmuls take."""
    matmuls = [node for node in body.needed() if isinstance(node.op, ops.Matmul)]
    transposed = {x.shape2d[::-1] for node in matmuls for x in node.operands if _is_turned(x)}
    transposed |= {x.operands[0].shape2d for x in matmuls if getattr(x.op, "transposes_x", False)}
    proposed = {}
    for i, (order, shape2d) in body.layouts.items():
        x = body.results[i]
        if len(x.order) < len(order) or x.size < PARTITIONS or hbm.holds(x.node):
            continue
        if (x.order, x.node.shape2d) != (order, shape2d):
            proposed[i] = _Layout(x.order, x.node.shape2d)
        elif shape2d in transposed and shape2d[1] == x.shape[order[-1]]:
            proposed[i] = _Layout((order[-1], *order[:-1]), shape2d[::-1])
    return proposed


def _is_turned(x: Node) -> bool:
    return x.op == ops.Transpose() and x.scope.depth > graph().scope.depth
