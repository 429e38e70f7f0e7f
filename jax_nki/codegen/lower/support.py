"""Finds the equations that cannot be compiled, after inlining and decomposition."""

from collections.abc import Iterator

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_nki import compat
from jax_nki.codegen.lower import errors, limits
from jax_nki.codegen.lower.registry import DTYPES, NARROWED, RULES
from jax_nki.ir.errors import KernelError
from jax_nki.jaxpr.compound_types import CONVERSIONS, is_compound, is_key
from jax_nki.jaxpr.decompositions.registry import DECOMPOSITIONS, why_not_decomposed
from jax_nki.jaxpr.inlining import bodies


def find_unsupported(jaxpr: ClosedJaxpr, platform: str | None) -> Iterator[KernelError]:
    """Yields an error for each such equation, but none for a loop whose body already has one."""
    for equation in jaxpr.eqns:
        inside = [error for body in bodies(equation) for error in find_unsupported(body, platform)]
        if inside:
            yield from inside
        elif error := _error(equation, platform):
            yield error


def _error(equation: JaxprEqn, platform: str | None) -> KernelError | None:
    name, params = equation.primitive.name, equation.params
    if name in CONVERSIONS:  # It is left only if something else is unsupported.
        return None
    if rule := RULES.get(name):
        problem = (
            compat.unknown_parameter(name, params, rule.parameters)
            or rule.unsupported_reason(equation)
            or limits.size_problem(equation)
            or _dtype_problem(equation)
        )
    elif name in DECOMPOSITIONS:
        problem = why_not_decomposed(equation, platform)
    elif (problem := compat.unknown_parameter(name, params)) is None:
        # A call is left here only if it has an unknown parameter, so this is something else.
        return errors.not_supported(equation)
    return errors.cannot_compile(equation, problem) if problem else None


def _dtype_problem(equation: JaxprEqn) -> str | None:
    for variable in (*equation.invars, *equation.outvars):
        dtype = getattr(variable.aval, "dtype", None)
        # A float0, which is the tangent of an integer, is never computed.
        if dtype is None or not (dtype.name in DTYPES | NARROWED or dtype == jax.dtypes.float0):
            remedy = f"cast that to one of {', '.join(DTYPES)}"
            if is_compound(variable.aval):
                parts = (
                    "jax.random.key_data" if is_key(variable.aval) else "real and imaginary parts"
                )
                remedy = f"write it in terms of {parts}"
            return f"it works on {variable.aval.str_short()}; {remedy}"
    return None
