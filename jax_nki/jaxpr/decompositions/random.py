"""Random numbers. JAX's own lowerings give all the rest, and so exactly JAX's bits."""

import math
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from jax_nki.jaxpr.decompositions.registry import DecompositionContext, Section, decomposition
from jax_nki.jaxpr.stablehlo.lowering import expand
from jax_nki.jaxpr.tracing import Arrays, evaluate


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


def _has_no_lowering(context: DecompositionContext) -> str | None:
    if _is_threefry(context) or expand(context.equation).jaxpr:
        return None
    return "make the key outside the loop or branch, or use the default generator"


def _is_threefry(context: DecompositionContext) -> bool:
    return context.params["impl"].name == "threefry2x32"


@decomposition(
    Section.RANDOM,
    "random_seed",
    note="`jax.random.key`.",
    parameters={"impl"},
    unsupported_reason=_has_no_lowering,
)
def _seed(context: DecompositionContext, seed: Array) -> Any:
    """Under `jax_enable_x64` JAX splits the seed in 64 bits, but one that compiles fits in 32."""
    if not _is_threefry(context):
        return evaluate(cast(ClosedJaxpr, expand(context.equation).jaxpr), seed)
    low = seed.astype(jnp.int32)
    high = low >> np.int32(31) if seed.dtype == jnp.int64 else jnp.zeros_like(low)
    words = jnp.stack([high, low], -1).astype(jnp.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")
