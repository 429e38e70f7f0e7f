"""64-bit values, which kernels lack, are held in 32 bits where that changes no result.

Under `jax_enable_x64`, Python's numbers, `iota` and `argmax` are 64-bit even in float32 code.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jax_nki.codegen.graph import Array
from jax_nki.codegen.graph.shapes import Bounds
from jax_nki.codegen.lower.registry import NARROWED, RULES, Section

_INT32 = np.iinfo(np.int32)

# Each element of the result is an element of an operand, so narrowing it first is the same.
_MOVING = "select_n copy stop_gradient name pvary pcast dynamic_slice dynamic_update_slice"
# On integers that fit, these agree with their 64-bit forms.
_CLOSED = "iota argmax argmin min max clamp sign rem eq ne lt le gt ge and or xor not cummin cummax"


def _products(x: Bounds, y: Bounds) -> Sequence[int]:
    return [a * b for a, b in itertools.product(x, y)]


# From the operands' bounds, integers between which the exact result lies.
_REACH: dict[str, Callable[..., Sequence[int]]] = {
    "add": lambda x, y: (x[0] + y[0], x[1] + y[1]),
    "sub": lambda x, y: (x[0] - y[1], x[1] - y[0]),
    "mul": _products,
    "square": lambda x: _products(x, x),
    "neg": lambda x: (-x[0],),
    "abs": lambda x: (-x[0],),
    "div": lambda x, y: (-x[0],) if y[0] < 0 else (),
}


def is_wide(aval: Any) -> bool:
    return getattr(getattr(aval, "dtype", None), "name", None) in NARROWED


def has_wide_values(equation: JaxprEqn) -> bool:
    return any(is_wide(variable.aval) for variable in (*equation.invars, *equation.outvars))


def can_hold(constant: Any) -> bool:
    """A float is only ever cast, and rounding it to float32 first must not tip that another way."""
    if constant.dtype == np.int64:
        return _fits((constant.min(), constant.max()))
    with np.errstate(over="ignore"):
        twice, once = constant.astype(np.float32).astype(np.float16), constant.astype(np.float16)
    return np.array_equal(twice, once, equal_nan=True)


def _fits(integers: Any) -> bool:
    return all(_INT32.min <= each <= _INT32.max for each in integers)


def problem(aval: Any) -> str:
    narrow = NARROWED[aval.dtype.name].storage.name
    return f"it works on {aval.str_short()}, which a generated kernel lacks; cast that to {narrow}"


def unsupported_reason(equation: JaxprEqn, operands: Sequence[Array]) -> str | None:
    """Why 32 bits might give an equation with wide values another result, if they might."""
    types: list[Any] = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    wide = sorted(filter(is_wide, types), key=lambda aval: aval.dtype != np.float64)
    if _only_moves(equation):
        return None
    if wide[0].dtype == np.float64:
        is_cast = equation.primitive.name == "convert_element_type"
        of_floats = all(jnp.issubdtype(aval.dtype, jnp.floating) for aval in types)
        return None if is_cast and of_floats else problem(wide[0])
    reach = _reach(equation, operands)
    return None if reach is not None and _fits(reach) else problem(wide[0])


def _only_moves(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    if name == "nki_loop":  # A carry's values are not known beforehand.
        return not any(is_wide(variable.aval) for variable in equation.outvars)
    rule = RULES.get(name)
    if rule is None or rule.inner is not None:  # The equations inside it are checked.
        return True
    if not equation.outvars:  # It at most shows its operands to the host.
        return True
    return name in _MOVING.split() or (rule.section is Section.SHAPES and name != "iota")


def _reach(equation: JaxprEqn, operands: Sequence[Array]) -> Sequence[int] | None:
    """Integers that fit if the 64-bit result does, or None if there is no telling."""
    name = equation.primitive.name
    bounds = [x.node.bounds for x in operands]
    if name in _CLOSED.split():
        return ()
    if name in _REACH:
        return _REACH[name](*bounds)
    if name in ("reduce_min", "reduce_max"):
        return () if operands[0].size else None
    if name in ("reduce_sum", "cumsum"):
        axes = equation.params["axes"] if name == "reduce_sum" else [equation.params["axis"]]
        return _products(bounds[0], (0, math.prod(operands[0].shape[axis] for axis in axes)))
    takes_indices = RULES[name].section is Section.INDEXING
    if (takes_indices or name == "convert_element_type") and not is_wide(equation.outvars[0].aval):
        return ()
    return bounds[0] if name == "convert_element_type" and operands[0].dtype.is_integer else None
