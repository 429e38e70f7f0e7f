"""What the control-flow primitives have in common: a form in `lax`, which `checkify` can read."""

from __future__ import annotations

import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import checkify
from jax.extend.core import JaxprEqn, Primitive

from jax_nki.codegen.lower.rules.lines import current_line
from jax_nki.ir.errors import KernelWarning
from jax_nki.ops.control.jaxprs import Mask, picked, trace, types_of

# `checkify` has no public way to add a rule. Until JAX 0.12 it takes a primitive with a parameter
# named `call_jaxpr` for a call of that jaxpr, and binds it again with the checked function.
_CHECKIFY_FOLLOWS_CALLS = jax.__version_info__ < (0, 12)


class ControlPrimitive(Primitive):
    """A loop or a branch, or a transformation of one. Its rules are also passed `call_jaxpr`.

    Attributes:
      as_lax: Computes the op from its operands and parameters, with `lax`'s own control flow.
      call_on_chip: From a function made of that, its arguments and the op's parameters, the
        function's results, with its control flow turned into ours again.
    """

    multiple_results = True
    as_lax: Callable[..., Sequence[Any]]
    call_on_chip: Callable[[Callable[..., Any], Sequence[Any], dict[str, Any]], Sequence[Any]]

    def bind(self, *operands: Any, subfuns: Sequence[Any] = (), **params: Any) -> Any:
        if subfuns:
            return self.call_on_chip(subfuns[0].call_wrapped, operands, params)
        caller = sys._getframe(1).f_code.co_filename
        if not _CHECKIFY_FOLLOWS_CALLS and caller == checkify.checkify.__code__.co_filename:
            message = (
                f"on JAX {jax.__version__}, checkify cannot see inside a jax_nki loop or branch, "
                "so nothing there is checked; use JAX 0.11, or check the function written with lax"
            )
            warnings.warn_explicit(message, KernelWarning, *current_line())
        return super().bind(*operands, **_with_call_jaxpr(self, params, types_of(operands)))

    def is_high(self, *_: Any, **__: Any) -> bool:
        """JAX would take a high-level primitive in the body for this one's. Lowering expands it."""
        return False


def part_of_equation(
    equation: JaxprEqn, operands: Mask, results: Mask, params: dict[str, Any]
) -> JaxprEqn:
    """An equation of a `ControlPrimitive`, with only the masked variables, and new parameters."""
    invars, outvars = picked(operands, equation.invars), picked(results, equation.outvars)
    params = _with_call_jaxpr(equation.primitive, params, [each.aval for each in invars])
    return equation.replace(invars=invars, outvars=outvars, params=params)


def _with_call_jaxpr(primitive: Any, params: dict[str, Any], types: list[Any]) -> dict[str, Any]:
    params = {name: value for name, value in params.items() if name != "call_jaxpr"}
    if _CHECKIFY_FOLLOWS_CALLS:
        params["call_jaxpr"] = _LaxJaxpr(primitive, tuple(params.items()), tuple(types))
    return params


@dataclasses.dataclass(frozen=True, repr=False)
class _LaxJaxpr:
    """Stands for the jaxpr of `as_lax`, which is traced only if something looks inside it."""

    primitive: ControlPrimitive
    params: tuple[tuple[str, Any], ...]
    types: tuple[Any, ...]

    def __repr__(self) -> str:
        return "..."

    @functools.cached_property
    def _traced(self) -> Any:
        params = dict(self.params)
        with params["mode"].restored():
            # `jit` keeps any constants to itself, so the open jaxpr is complete.
            as_lax = jax.jit(functools.partial(self.primitive.as_lax, **params))
            return trace(as_lax, self.types).jaxpr

    def __getattr__(self, name: str) -> Any:
        if name not in ("constvars", "invars", "outvars", "eqns", "debug_info"):
            raise AttributeError(name)
        return getattr(self._traced, name)
