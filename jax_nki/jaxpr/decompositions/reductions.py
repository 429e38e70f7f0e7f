"""Reductions with a function of the user's, and approximate ones."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from jax_nki import compat
from jax_nki.jaxpr.decompositions.registry import DecompositionContext, Section, decomposition
from jax_nki.jaxpr.interpreter import Interpreter
from jax_nki.jaxpr.masks import split
from jax_nki.jaxpr.tracing import Arrays, types_of
from jax_nki.jaxpr.varying import varying_axes

_MONOIDS = {
    "add": "sum",
    "mul": "prod",
    "max": "max",
    "min": "min",
    "and": "and",
    "or": "or",
    "xor": "xor",
}


def reduce_by(function: ClosedJaxpr, xs: Arrays, initial: Arrays, axes: Sequence[int]) -> Arrays:
    """`lax.reduce`, as a tree of neighbours, so that `function` need only be associative."""
    kept = [size for axis, size in enumerate(xs[0].shape) if axis not in axes]
    count = math.prod(xs[0].shape[axis] for axis in axes)

    interpreter = Interpreter(axes=varying_axes(*types_of([*xs, *initial])))

    def combine(left: Arrays, right: Arrays) -> Arrays:
        each: Callable[..., Any] = interpreter.function(function)
        for _ in left[0].shape:
            each = jax.vmap(each)
        return each(*left, *right)

    initial = [jnp.broadcast_to(each, kept) for each in initial]
    if not count:
        return initial
    if monoid := _monoid(function):
        return combine(initial, [getattr(lax, f"reduce_{monoid}")(xs[0], tuple(axes))])
    xs = [jnp.moveaxis(x, sorted(axes), range(-len(axes), 0)).reshape(*kept, count) for x in xs]
    while count > 1:
        even = count - count % 2
        halves = ([lax.slice_in_dim(x, at, even, 2, x.ndim - 1) for x in xs] for at in (0, 1))
        pairs = zip(combine(*halves), xs, strict=True)
        xs, count = [jnp.concatenate([y, x[..., even:]], -1) for y, x in pairs], count - even // 2
    return combine(initial, [x[..., 0] for x in xs])


def _monoid(function: ClosedJaxpr) -> str | None:
    """Names the reduction in `lax` that does the same, if the function is a single operator."""
    jaxpr = function.jaxpr
    if len(jaxpr.eqns) != 1 or jaxpr.eqns[0].outvars != list(jaxpr.outvars):
        return None
    is_plain = set(map(id, jaxpr.eqns[0].invars)) == set(map(id, jaxpr.invars))
    is_real = not jnp.issubdtype(function.out_avals[0].dtype, jnp.complexfloating)
    return _MONOIDS.get(jaxpr.eqns[0].primitive.name) if is_plain and is_real else None


@decomposition(
    Section.REDUCTIONS,
    "reduce",
    note="`lax.reduce`, with any associative function.",
    parameters={"computation", "dimensions", "jaxpr"},
)
def _reduce(context: DecompositionContext, *operands: Array) -> Arrays:
    xs, initial = split(operands, len(operands) // 2)
    return reduce_by(
        compat.as_closed(context.params["jaxpr"]), xs, initial, context.params["dimensions"]
    )


@decomposition(
    Section.REDUCTIONS,
    "approx_top_k",
    note="It is exact.",
    parameters={
        "aggregate_to_topk",
        "is_max_k",
        "k",
        "recall_target",
        "reduction_dimension",
        "reduction_input_size_override",
    },
)
def _approx_top_k(context: DecompositionContext, x: Array) -> Arrays:
    axis = context.params["reduction_dimension"] % x.ndim
    sign = 1 if context.params["is_max_k"] else -1
    values, positions = lax.top_k(sign * x, context.result.shape[axis], axis=axis)
    return [sign * values, positions]
