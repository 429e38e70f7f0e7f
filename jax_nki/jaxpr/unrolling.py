"""The pass that unrolls loops, wholly or in part."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_nki.jaxpr.control_flow import LoopParams, Stepper, bind_loop, constant_count, loop_p
from jax_nki.jaxpr.inlining import inline_calls, substitute
from jax_nki.jaxpr.interpreter import Interpreter
from jax_nki.jaxpr.masks import split
from jax_nki.jaxpr.tracing import Arrays, trace_replacement


def unroll_loops(
    jaxpr: ClosedJaxpr,
    should_unroll: Callable[[JaxprEqn], bool],
    steps_per_trip: Callable[[JaxprEqn], int] = lambda loop: loop.params["unroll"],
) -> ClosedJaxpr:
    """Unrolls the loops with a constant count that `should_unroll`, and the others in part."""

    def replace(equation: JaxprEqn) -> ClosedJaxpr | None:
        if equation.primitive is not loop_p:
            return None
        loop, count = LoopParams(**equation.params), constant_count(equation)
        if count is not None and should_unroll(equation):
            return trace_replacement(equation, functools.partial(_wholly, loop, count))
        if (
            loop.cond is None
            and (loop := loop._replace(unroll=steps_per_trip(equation))).unroll > 1
        ):
            # The new loops are judged in turn, which needs their bodies flat.
            return inline_calls(
                trace_replacement(equation, functools.partial(_in_part, loop, count))
            )
        return None

    return substitute(jaxpr, replace)


def _stepper(loop: LoopParams, operands: tuple[Array, ...]) -> Stepper:
    interpreter = Interpreter.for_pass()
    body = jax.jit(interpreter.function(loop.body))  # It is traced once, however often it runs.
    return Stepper(loop, list(map(interpreter.retype, operands)), lambda _, *args: body(*args))


def _wholly(loop: LoopParams, count: int, *operands: Array) -> Arrays:
    stepper, retype = _stepper(loop, operands), Interpreter.for_pass().retype
    _, carry, stacks = split(stepper.start, 1, loop.num_carry)
    rows = {}
    for k in range(count)[:: -1 if loop.reverse else 1]:
        row = min(k, loop.length - 1)
        x = [lax.index_in_dim(each, row, keepdims=False) for each in stepper.xs]
        results = stepper.run(loop.body, retype(np.int32(k)), *stepper.consts, *carry, *x)  # type: ignore[arg-type]
        carry, rows[row] = split(results, loop.num_carry)
    for i, stack in enumerate(stacks):
        written = [rows[row][i][None] for row in sorted(rows)]
        stacks[i] = jnp.concatenate([*written, stack[len(rows) :]])
    return [operands[0], *carry, *stacks]


def _in_part(loop: LoopParams, count: int | None, *operands: Array) -> Arrays:
    """Makes a loop that takes several steps a trip, and another for the steps that are left."""
    stepper = _stepper(loop, operands)

    def trip(state: Arrays) -> Arrays:
        for _ in range(loop.unroll):
            state = stepper.advance(state)
        return state

    steps: Any = stepper.count if count is None else np.int32(count)  # A literal stays one.
    trips, rest = divmod(steps, np.int32(loop.unroll))
    return bind_loop(rest, stepper.advance, bind_loop(trips, trip, stepper.start))
