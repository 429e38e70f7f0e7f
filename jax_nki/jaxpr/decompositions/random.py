"""Random numbers. JAX's own lowerings give all the rest, and so exactly JAX's bits."""

import math

import jax.numpy as jnp
from jax import lax

from jax_nki.jaxpr.decompositions.registry import DecompositionContext, Section, decomposition
from jax_nki.jaxpr.tracing import Arrays


@decomposition(
    Section.RANDOM,
    "iota_2x32_shape",
    note="Threefry's counters, for up to 2³² numbers at a time.",
    parameters={"shape"},
)
def _counters(context: DecompositionContext) -> Arrays:
    """JAX counts in 64 bits, but the compiler refuses an array long enough to need them."""
    shape = context.params["shape"]
    return [jnp.zeros(shape, jnp.uint32), lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)]
