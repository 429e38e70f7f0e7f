"""Reads the equations that call other jaxprs, in every supported release of JAX."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax

PLAIN_CALLS = (
    "jit closed_call core_call remat2 checkpoint custom_jvp_call custom_vjp_call eval_jaxpr "
    "custom_vmap_call call_hi_primitive nki_apart"
)


def spelled_out(equation: Any) -> Any:
    """The jaxpr behind one of JAX's high-level primitives, such as `jnp.nonzero` in JAX 0.12."""
    expansion = functools.partial(equation.primitive.to_lojax, **equation.params)
    return jax.make_jaxpr(expansion)(*(variable.aval for variable in equation.invars))


def callee(equation: Any) -> list[Any]:
    params = equation.params
    if equation.primitive.name == "call_hi_primitive":
        return [spelled_out(equation)]
    return [next(params[name] for name in ("jaxpr", "call_jaxpr", "call") if name in params)]


def solver_operands(params: Any, operands: Sequence[Any]) -> list[Any]:
    """Those of a `custom_linear_solve`'s operands that its `solve` takes."""
    counts = params["const_lengths"]
    return [*operands[counts.matvec + counts.vecmat :][: counts.solve], *operands[sum(counts) :]]


def scan_counts(equation: Any) -> tuple[int, int]:
    """How many constants and carries a `scan` has. JAX's releases name them differently."""
    body = equation.params["jaxpr"]

    def unscanned(variables: Any, types: Any) -> int:
        return sum(a.aval.ndim == b.ndim for a, b in zip(variables, types, strict=True))

    carried = unscanned(equation.outvars, body.out_avals)
    return unscanned(equation.invars, body.in_avals) - carried, carried
