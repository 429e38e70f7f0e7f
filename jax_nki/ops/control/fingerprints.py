"""Hashable values that are equal for two jaxprs only if they compile to the same program.

JAX's caches compare jaxprs by identity, and each transformation of a loop makes new ones. A
fingerprint leaves out custom rules, so it may stand for a jaxpr only where that is run as it is.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jax_nki.codegen.lower.rules.calls import callee
from jax_nki.codegen.lower.rules.lines import line_of
from jax_nki.ops.control.jaxprs import CALLS_WITH_RULES, cached_on_jaxpr, split, trace
from jax_nki.ops.statics import Identity

_ONLY_FOR_TRANSFORMATIONS = ("call_jaxpr", "lanes")


def of_control_params(params: Mapping[str, Any]) -> Hashable:
    """The fingerprint of a `ControlPrimitive`'s parameters."""
    return _of_value({k: v for k, v in params.items() if k not in _ONLY_FOR_TRANSFORMATIONS})


@cached_on_jaxpr
def _of_jaxpr(jaxpr: Jaxpr) -> Hashable:
    """The fingerprint of a jaxpr, apart from the values of its constants."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    numbers = {variable: number for number, variable in enumerate(inputs)}

    def read(atom: Any) -> Hashable:
        return (atom.aval, _of_value(atom.val)) if isinstance(atom, Literal) else numbers[atom]

    equations = []
    for equation in jaxpr.eqns:
        equations.append((of_equation(equation), *map(read, equation.invars)))
        for variable in equation.outvars:
            numbers[variable] = len(numbers)
    types = tuple(variable.aval for variable in inputs)
    return len(jaxpr.constvars), types, tuple(equations), tuple(map(read, jaxpr.outvars))


def of_equation(equation: JaxprEqn) -> Hashable:
    """The fingerprint of an equation, apart from its operands."""
    results = tuple(variable.aval for variable in equation.outvars)
    # A kernel's faults name the user's lines, so those are part of the program.
    return equation.primitive, _of_params(equation), results, equation.ctx, line_of(equation)


def _of_params(equation: JaxprEqn) -> Hashable:
    name, params = equation.primitive.name, equation.params
    if name in CALLS_WITH_RULES:
        return _of_value(callee(equation))
    if name == "nki_tangent":
        linear, types = params["linear"], [variable.aval for variable in equation.invars]
        with params["mode"].restored():
            return _of_value(
                trace(lambda *xs: linear.forward(*split(xs, linear.num_primals)), types)
            )
    is_control = name in ("nki_loop", "nki_cond", "nki_apart")
    return of_control_params(params) if is_control else _of_value(params)


def _of_value(value: Any) -> Hashable:
    if isinstance(value, ClosedJaxpr | Jaxpr):
        consts = getattr(value, "consts", ())
        return _of_jaxpr(getattr(value, "jaxpr", value)), tuple(map(_of_value, consts))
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
