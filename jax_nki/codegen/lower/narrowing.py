"""Decides whether a 64-bit value, which kernels lack, can be held in 32 bits with the same result.

Under `jax_enable_x64`, Python's numbers, `iota` and `argmax` are 64-bit even in float32 code. This
is no jaxpr pass because it needs the integer bounds that the graph tracks, through unrolled loops.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import jax.numpy as jnp
import numpy as np
from jax.core import AbstractValue, ShapedArray
from jax.extend.core import JaxprEqn

from jax_nki.codegen.graph import Array
from jax_nki.codegen.graph.shapes import Bounds
from jax_nki.codegen.lower.registry import NARROWED, Trait, has_trait
from jax_nki.jaxpr.control_flow import loop_p
from jax_nki.jaxpr.inlining import bodies
from jax_nki.jaxpr.tracing import avals_of

_INT32 = np.iinfo(np.int32)

# If the integer operands of these fit in 32 bits, so do the results.
_KEEP_RANGE = {
    *("iota", "argmax", "argmin", "min", "max", "clamp", "sign", "rem", "cummin", "cummax"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not"),
}


def _products(x: Bounds, y: Bounds) -> Sequence[int]:
    return [a * b for a, b in itertools.product(x, y)]


# Each maps the operands' bounds to the results that could be the furthest from zero.
_EXTREMES: dict[str, Callable[..., Sequence[int]]] = {
    "add": lambda x, y: (x[0] + y[0], x[1] + y[1]),
    "sub": lambda x, y: (x[0] - y[1], x[1] - y[0]),
    "mul": _products,
    "square": lambda x: _products(x, x),
    "neg": lambda x: (-x[0],),
    "abs": lambda x: (-x[0],),
    "div": lambda x, y: (-x[0],) if y[0] < 0 else (),
}


def is_wide(aval: AbstractValue) -> bool:
    return getattr(getattr(aval, "dtype", None), "name", None) in NARROWED


def has_wide_values(equation: JaxprEqn) -> bool:
    return any(is_wide(variable.aval) for variable in (*equation.invars, *equation.outvars))


def can_hold(constant: np.ndarray) -> bool:
    """Whether 32 bits are enough for a 64-bit constant."""
    if constant.dtype == np.int64:
        return _fits((constant.min(), constant.max()))
    # A float64 is only ever cast. Going through float32 must not change how it rounds to float16.
    with np.errstate(over="ignore"):
        twice, once = constant.astype(np.float32).astype(np.float16), constant.astype(np.float16)
    return np.array_equal(twice, once, equal_nan=True)


def _fits(integers: Iterable[int]) -> bool:
    return all(_INT32.min <= each <= _INT32.max for each in integers)


def problem(aval: ShapedArray) -> str:
    narrow = NARROWED[aval.dtype.name].storage.name
    return f"it works on {aval.str_short()}, which a generated kernel lacks; cast that to {narrow}"


def unsupported_reason(equation: JaxprEqn, operands: Sequence[Array]) -> str | None:
    """Says so if an equation with 64-bit values might give another result in 32 bits."""
    types = avals_of([*equation.invars, *equation.outvars])
    wide = sorted(filter(is_wide, types), key=lambda aval: aval.dtype != np.float64)
    if _computes_nothing(equation):
        return None
    if wide[0].dtype == np.float64:
        is_cast = equation.primitive.name == "convert_element_type"
        of_floats = all(jnp.issubdtype(aval.dtype, jnp.floating) for aval in types)
        return None if is_cast and of_floats else problem(wide[0])
    extremes = _extremes(equation, operands)
    return None if extremes is not None and _fits(extremes) else problem(wide[0])


def _computes_nothing(equation: JaxprEqn) -> bool:
    if equation.primitive is loop_p:  # The range of a carry is not known beforehand.
        return not any(is_wide(variable.aval) for variable in equation.outvars)
    # The equations in a body are checked themselves, and one with no results is a host callback.
    return bool(bodies(equation)) or not equation.outvars or has_trait(equation, Trait.MOVES_DATA)


def _extremes(equation: JaxprEqn, operands: Sequence[Array]) -> Sequence[int] | None:
    """Returns integers such that the result fits in 32 bits if they do, or None if unknown."""
    name = equation.primitive.name
    bounds = [x.node.bounds for x in operands]
    if name in _KEEP_RANGE:
        return ()
    if name in _EXTREMES:
        return _EXTREMES[name](*bounds)
    if name in ("reduce_min", "reduce_max"):
        return () if operands[0].size else None
    if name in ("reduce_sum", "cumsum"):
        axes = equation.params["axes"] if name == "reduce_sum" else [equation.params["axis"]]
        return _products(bounds[0], (0, math.prod(operands[0].shape[axis] for axis in axes)))
    takes_indices = has_trait(equation, Trait.INDEXES)
    if (takes_indices or name == "convert_element_type") and not is_wide(equation.outvars[0].aval):
        return ()
    return bounds[0] if name == "convert_element_type" and operands[0].dtype.is_integer else None
