"""Hashable values that are equal for two jaxprs only if they compile to the same program.

JAX's caches compare jaxprs by identity, and each transformation of a loop makes new ones. A
fingerprint leaves out custom rules, so it may stand only for a jaxpr that is not transformed.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jax_nki import compat
from jax_nki.jaxpr.calls import CUSTOM_CALLS, callee, untraced_sources
from jax_nki.jaxpr.source_info import line_of
from jax_nki.jaxpr.tracing import Atom, cached_on_jaxpr
from jax_nki.ops.control.lax_forms import LAX_FORMS
from jax_nki.ops.statics import Identity

_ONLY_FOR_TRANSFORMATIONS = ("call_jaxpr", "op")


def of_control_params(params: Mapping[str, Any]) -> Hashable:
    """Returns the fingerprint of the parameters of one of our loops or branches."""
    return _of_value({k: v for k, v in params.items() if k not in _ONLY_FOR_TRANSFORMATIONS})


@cached_on_jaxpr
def _of_jaxpr(jaxpr: Jaxpr) -> Hashable:
    """Returns the fingerprint of a jaxpr, apart from the values of its constants."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    numbers = {variable: number for number, variable in enumerate(inputs)}

    def read(atom: Atom) -> Hashable:
        return (atom.aval, _of_value(atom.val)) if isinstance(atom, Literal) else numbers[atom]

    equations = []
    for equation in jaxpr.eqns:
        equations.append((of_equation(equation), *map(read, equation.invars)))
        for variable in equation.outvars:
            numbers[variable] = len(numbers)
    types = tuple(variable.aval for variable in inputs)
    return len(jaxpr.constvars), types, tuple(equations), tuple(map(read, jaxpr.outvars))


def of_equation(equation: JaxprEqn) -> Hashable:
    """Returns the fingerprint of an equation, apart from its operands."""
    results = tuple(variable.aval for variable in equation.outvars)
    # A kernel's faults name the user's lines, so those are part of the program.
    return equation.primitive, _of_params(equation), results, equation.ctx, line_of(equation)


def _of_params(equation: JaxprEqn) -> Hashable:
    hides_python = equation.primitive.name in CUSTOM_CALLS or untraced_sources(equation)
    if hides_python and (jaxpr := callee(equation)):
        return _of_value(jaxpr)
    return (of_control_params if equation.primitive in LAX_FORMS else _of_value)(equation.params)


def _of_value(value: object) -> Hashable:
    if isinstance(value, ClosedJaxpr | Jaxpr):
        closed = compat.as_closed(value)
        return _of_jaxpr(closed.jaxpr), tuple(map(_of_value, closed.consts))
    if isinstance(value, Mapping):
        return tuple((key, _of_value(each)) for key, each in value.items())
    if isinstance(value, tuple | list):
        return type(value), *map(_of_value, value)
    if isinstance(value, jax.Array):
        return Identity(value)
    if isinstance(value, float | complex) or hasattr(value, "__array__"):
        array = np.asarray(value)  # By its bits, since 0.0 equals -0.0 and NaN equals nothing.
        return array.dtype, array.shape, array.tobytes()
    try:
        hash(value)
    except TypeError:
        return Identity(value)
    return type(value).__name__, value  # True is not 1.
