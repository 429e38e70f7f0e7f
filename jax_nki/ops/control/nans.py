"""Finds the lines inside a loop or a branch that made the NaN which `jax.debug_nans` has seen."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxprs_in_params

from jax_nki import compat
from jax_nki.jaxpr.calls import CUSTOM_CALLS
from jax_nki.jaxpr.interpreter import Interpreter
from jax_nki.jaxpr.source_info import current_line
from jax_nki.jaxpr.tracing import Arrays, trace, types_of
from jax_nki.ops.control.analysis import is_inexact
from jax_nki.ops.control.lax_forms import LAX_FORMS
from jax_nki.ops.control.replay import without_effects

_MOST_NAMED = 5


def raise_invalid_value(jaxpr: ClosedJaxpr, operands: Sequence[Array]) -> NoReturn:
    """Runs `jaxpr` again, watching each operation, and raises as JAX does for its own."""
    kinds = [kind for kind in ("nan", "inf") if getattr(jax, f"debug_{kind}s").value]
    watcher = _Watcher(tuple(kinds), {})
    with jax.debug_nans(False), jax.debug_infs(False):
        results = jax.jit(watcher.function(without_effects(jaxpr)))(*operands)
        jax.block_until_ready(results)
        jax.effects_barrier()
        kind = next((each for each in kinds if _contains(each, results)), kinds[0])
    origins = [origin for each, origin in watcher.origins if each == kind][:_MOST_NAMED]
    where = f"the jax_nki loop or branch at {current_line()}"
    if origins:
        where = f"{', then in '.join(origins)}, inside {where}"
    raise FloatingPointError(f"invalid value ({kind}) encountered in {where}")


def _contains(kind: str, values: Sequence[Array]) -> Array:
    test = jnp.isnan if kind == "nan" else jnp.isinf
    found = [test(value).any() for value in values if is_inexact(jax.typeof(value))]
    return functools.reduce(jnp.logical_or, found, jnp.bool_(False))


@dataclasses.dataclass(frozen=True, eq=False)
class _Watcher(Interpreter):
    """Evaluates with `lax`'s control flow, and notes each operation that makes an invalid value.

    Attributes:
      origins: The kind of value and the operation's name and line, in the order of their first
        appearance. There may be several, since a `where` can discard a NaN.
    """

    kinds: tuple[str, ...]
    origins: dict[tuple[str, str], None]

    def apply(self, equation: JaxprEqn, operands: Arrays) -> Sequence[Array]:
        primitive, params = equation.primitive, equation.params
        if primitive in LAX_FORMS:
            as_lax = functools.partial(LAX_FORMS[primitive], **params)
            return self.evaluate(trace(as_lax, types_of(operands)), *operands)
        if primitive.name in (*CUSTOM_CALLS, "jit"):
            return self.evaluate(compat.called_jaxpr(equation), *operands)
        results = super().apply(equation, operands)
        if not any(jaxprs_in_params(params)) or primitive.name.startswith("scatter"):
            for kind in self.kinds:
                origin = kind, f"{primitive.name} at {current_line()}"
                note = functools.partial(self.origins.setdefault, origin)
                is_new = _contains(kind, results) & ~_contains(kind, operands)
                lax.cond(is_new, functools.partial(jax.debug.callback, note), lambda: None)
        return results
