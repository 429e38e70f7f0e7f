"""The pass that turns `scan`s into `loop_p`, so that the compiler does not unroll them."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jax_nki import compat
from jax_nki.jaxpr.control_flow import LoopParams
from jax_nki.jaxpr.inlining import substitute
from jax_nki.jaxpr.tracing import Arrays, trace_replacement


def scans_to_loops(jaxpr: ClosedJaxpr, should_roll: Callable[[JaxprEqn], bool]) -> ClosedJaxpr:
    """Replaces each `scan` for which `should_roll` is true by a loop with a constant trip count."""

    def as_loop(scan: JaxprEqn) -> ClosedJaxpr | None:
        if scan.primitive.name != "scan" or not should_roll(scan):
            return None
        body, length, reverse = (scan.params[key] for key in ("jaxpr", "length", "reverse"))
        inputs = [Var(ShapedArray((), jnp.int32)), *body.jaxpr.invars]
        body = ClosedJaxpr(body.jaxpr.replace(invars=inputs), body.consts)
        loop = LoopParams(body, None, *compat.scan_counts(scan), length, reverse)

        def run(*operands: Array) -> Arrays:
            _, carry, ys = loop.bind(jnp.int32(length), *operands)
            return carry + ys

        return trace_replacement(scan, run)

    return substitute(jaxpr, as_loop)
