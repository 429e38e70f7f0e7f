"""The pass that merges a loop and the loop inside it into one, since nests are a hazard on Neuron.

Each trip of the merged loop takes one step of the inner loop. It computes that loop's operands
again, and if the step is the last, it also finishes the outer loop's step.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_nki.jaxpr.calls import all_equations
from jax_nki.jaxpr.control_flow import (
    LoopParams,
    Stepper,
    bind_loop,
    constant_count,
    loop_p,
    switch,
)
from jax_nki.jaxpr.inlining import inline_calls, map_bodies, substitute
from jax_nki.jaxpr.interpreter import Interpreter
from jax_nki.jaxpr.masks import split
from jax_nki.jaxpr.predication import GuardedPrimitive
from jax_nki.jaxpr.tracing import Arrays, avals_of, trace_replacement
from jax_nki.jaxpr.varying import zeros


class Nest(NamedTuple):
    """A loop whose body has one other loop.

    Attributes:
      before: Maps the outer body's inputs to the inner loop's operands.
      after: Maps those inputs and the inner loop's results to the outer body's results.
    """

    outer: JaxprEqn
    inner: JaxprEqn
    before: ClosedJaxpr
    after: ClosedJaxpr


def flatten_nests(jaxpr: ClosedJaxpr, should_flatten: Callable[[Nest], bool]) -> ClosedJaxpr:
    """Flattens the nests that `should_flatten`, from the innermost outwards."""

    def replace(equation: JaxprEqn) -> ClosedJaxpr | None:
        if (nest := _nest(equation)) is None or not should_flatten(nest):
            return None
        return trace_replacement(equation, functools.partial(_flattened, nest))

    if not any(each.primitive is loop_p for each in all_equations(jaxpr.eqns)):
        return jaxpr
    inside = functools.partial(flatten_nests, should_flatten=should_flatten)
    equations = [map_bodies(each, inside) for each in jaxpr.eqns]
    return substitute(ClosedJaxpr(jaxpr.jaxpr.replace(eqns=equations), jaxpr.consts), replace)


def _nest(outer: JaxprEqn) -> Nest | None:
    if (
        outer.primitive is not loop_p
        or sum(e.primitive is loop_p for e in all_equations([outer])) != 2
    ):
        return None
    body = outer.params["body"].jaxpr
    at = next((i for i, each in enumerate(body.eqns) if each.primitive is loop_p), None)
    if at is None:
        return None
    inner, others = body.eqns[at], body.eqns[:at] + body.eqns[at + 1 :]
    test = outer.params["cond"].eqns if outer.params["cond"] else []
    # These must run once for each outer step: they print, or may wait for other devices.
    if any(isinstance(each.primitive, GuardedPrimitive) for each in all_equations(others + test)):
        return None
    if inner.params["cond"] and any(
        isinstance(e.primitive, GuardedPrimitive) for e in all_equations(inner.params["cond"].eqns)
    ):
        return None
    before = body.replace(eqns=body.eqns[:at], outvars=inner.invars)
    after = body.replace(eqns=others, invars=[*body.invars, *inner.outvars])
    return Nest(outer, inner, *(inline_calls(ClosedJaxpr(each, ())) for each in (before, after)))


def _flattened(nest: Nest, *operands: Array) -> Arrays:
    interpreter = Interpreter.for_pass()
    retype, run = interpreter.retype, interpreter.evaluate
    outer = Stepper(LoopParams(**nest.outer.params), list(map(retype, operands)), run)

    def trip(state: Arrays) -> Arrays:
        (_, is_starting), outer_state, inner_state = split(state, 2, len(outer.start))
        inputs = outer.body_inputs(outer_state)
        inner = Stepper(LoopParams(**nest.inner.params), run(nest.before, *inputs), run)
        inner_state = [
            lax.select(is_starting, *pair) for pair in zip(inner.start, inner_state, strict=True)
        ]

        def finish_outer_step(state: Arrays) -> Arrays:
            return outer.advance(state, run(nest.after, *inputs, *inner_state))

        if constant_count(nest.inner):
            inner_state = inner.advance(inner_state)
        else:  # The inner loop may take no steps at all.
            inner_state = _apply_if(inner.proceeds(inner_state), inner.advance, inner_state)
        has_ended = ~inner.proceeds(inner_state)
        outer_state = _apply_if(has_ended, finish_outer_step, outer_state)
        return [~has_ended | outer.proceeds(outer_state), has_ended, *outer_state, *inner_state]

    unused = zeros(avals_of(nest.inner.outvars))
    start = [outer.proceeds(outer.start), jnp.bool_(True), *outer.start, *unused]
    final = bind_loop(lambda state: state[0], trip, list(map(retype, start)))
    return split(final, 2, len(outer.start))[1]


def _apply_if(pred: Array, function: Callable[[Arrays], Arrays], state: Arrays) -> Arrays:
    branches = [lambda *xs: xs, lambda *xs: function(list(xs))]
    return switch(pred.astype(jnp.int32), branches, state, None)
