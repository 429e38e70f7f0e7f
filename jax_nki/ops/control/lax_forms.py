"""Our control-flow primitives written with `lax`'s own, for JAX's debugging tools to read."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Primitive

from jax_nki import compat
from jax_nki.jaxpr.masks import Mask, compress
from jax_nki.jaxpr.tracing import FlatFunction, avals_of, trace

# Each function takes the primitive's operands and parameters.
LAX_FORMS: dict[Primitive, FlatFunction] = {}


def with_call_jaxpr(
    primitive: Primitive, params: dict[str, Any], types: Sequence[ShapedArray]
) -> dict[str, Any]:
    """Sets the parameter `call_jaxpr` to the `lax` form, if this JAX's `checkify` looks there."""
    params = {name: value for name, value in params.items() if name != "call_jaxpr"}
    if compat.CHECKIFY_FOLLOWS_CALLS:
        params["call_jaxpr"] = _LazyJaxpr(primitive, tuple(params.items()), tuple(types))
    return params


def prune_equation(
    equation: JaxprEqn, operands: Mask, results: Mask, params: dict[str, Any]
) -> JaxprEqn:
    """Returns a control-flow equation with only the masked variables, and with new parameters."""
    invars, outvars = compress(operands, equation.invars), compress(results, equation.outvars)
    params = with_call_jaxpr(equation.primitive, params, avals_of(invars))
    return equation.replace(invars=invars, outvars=outvars, params=params)


@dataclasses.dataclass(frozen=True, repr=False)
class _LazyJaxpr:
    """Stands for the jaxpr of a `lax` form, which is traced only if something looks inside it."""

    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    types: tuple[ShapedArray, ...]

    def __repr__(self) -> str:
        return "..."

    @functools.cached_property
    def _traced(self) -> Jaxpr:
        params = dict(self.params)
        with params["mode"].restored():
            # `jit` keeps any constants to itself, so the open jaxpr is complete.
            as_lax = jax.jit(functools.partial(LAX_FORMS[self.primitive], **params))
            return trace(as_lax, self.types).jaxpr

    def __getattr__(self, name: str) -> object:
        if name not in ("constvars", "invars", "outvars", "eqns", "debug_info"):
            raise AttributeError(name)
        return getattr(self._traced, name)
