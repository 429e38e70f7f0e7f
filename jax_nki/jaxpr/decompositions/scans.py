"""A `scan` is a `loop_p` whose count is a constant. A later pass unrolls the small ones."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Var

from jax_nki import compat
from jax_nki.jaxpr.control_flow import LoopParams
from jax_nki.jaxpr.decompositions.registry import DecompositionContext, Section, decomposition
from jax_nki.jaxpr.tracing import Arrays


@decomposition(
    Section.CONTROL,
    "scan",
    note="Also `lax.fori_loop` with static bounds. "
    "[A small one is unrolled](control-flow.md#nested-loops).",
    parameters=compat.PARAMETERS["scan"],
)
def _scan(context: DecompositionContext, *operands: Array) -> Arrays:
    body, length, reverse, unroll = (
        context.params[key] for key in ("jaxpr", "length", "reverse", "unroll")
    )
    inputs = [Var(ShapedArray((), jnp.int32)), *body.jaxpr.invars]
    body = ClosedJaxpr(body.jaxpr.replace(invars=inputs), body.consts)
    counts = compat.scan_counts(context.equation)
    loop = LoopParams(body, None, *counts, length, reverse, unroll=min(unroll or length, length))
    _, carry, ys = loop.bind(np.int32(min(length, 2**31 - 1)), *operands)
    return carry + ys
