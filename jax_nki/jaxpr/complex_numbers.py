"""Operations on complex numbers, in terms of their real and imaginary parts.

Each function takes an equation and its operands. What is not here, such as `sin` and `integer_pow`,
is lowered by JAX to what is.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_nki import compat
from jax_nki.jaxpr.compound_types import from_parts, to_parts
from jax_nki.jaxpr.tracing import Arrays, avals_of

# These only move or add their operands, and so treat the two parts alike.
_LINEAR = (
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "reduce_window_sum", "select_n"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "split", "unstack"),
    *("concatenate", "stack", "tile", "pad", "dynamic_slice", "dynamic_update_slice", "gather"),
    *("scatter-add", "scatter-sub", "copy", "stop_gradient", "optimization_barrier", "name"),
    *("device_put", "all_gather", "reduce_scatter", *compat.PSUM, *compat.PVARY, *compat.RESHARD),
)


def _on_each_part(equation: JaxprEqn, *operands: Array) -> Arrays:
    def on(part: Callable[[Any], Any]) -> Arrays:
        params = dict(equation.params)
        if params.get("fill_value") is not None:
            params["fill_value"] = part(complex(params["fill_value"]))
        parts = [part(x) if jnp.iscomplexobj(x) else x for x in operands]
        return compat.bind(equation.replace(params=params), parts)

    results = zip(
        avals_of(equation.outvars), on(lambda x: x.real), on(lambda x: x.imag), strict=True
    )
    return [from_parts([aval], parts)[0] for aval, *parts in results]


def _convert(equation: JaxprEqn, x: Array) -> Array:
    dtype = equation.params["new_dtype"]
    if not jnp.issubdtype(dtype, jnp.complexfloating):
        return x != 0 if dtype == np.bool_ else x.real.astype(dtype)
    real = jnp.finfo(dtype).dtype
    return lax.complex(x.real.astype(real), x.imag.astype(real))


def _from_real(equation: JaxprEqn) -> Array:
    (aval,) = avals_of(equation.outvars)
    params = equation.params | {"dtype": jnp.finfo(aval.dtype).dtype}
    return compat.bind(equation.replace(params=params), [])[0].astype(aval.dtype)


def _bilinear(equation: JaxprEqn, x: Array, y: Array) -> Array:
    dtype = avals_of(equation.outvars)[0].dtype
    typed = {"preferred_element_type", "out_dtype"} & equation.params.keys()
    on_reals = equation.replace(params=equation.params | dict.fromkeys(typed))
    a, b, c, d = to_parts([x.astype(dtype), y.astype(dtype)])
    ac, bd, ad, bc = (compat.bind(on_reals, pair)[0] for pair in ((a, c), (b, d), (a, d), (b, c)))
    return lax.complex(ac - bd, ad + bc)


def _sort(equation: JaxprEqn, *xs: Array) -> Arrays:
    num_keys = len(to_parts(xs[: equation.params["num_keys"]]))
    parts = lax.sort(to_parts(xs), equation.params["dimension"], num_keys=num_keys)
    return from_parts(avals_of(equation.outvars), parts)


def _divide(x: Array, y: Array) -> Array:
    """Smith's method, which forms no square that could overflow."""
    a, b, c, d = to_parts([x, y])
    is_flat = jnp.abs(c) >= jnp.abs(d)
    long, short, a, b = (jnp.where(is_flat, *pair) for pair in ((c, d), (d, -c), (a, b), (b, -a)))
    slope = jnp.where(short == 0, 0, short / long)
    scale = long + short * slope
    return lax.complex((a + b * slope) / scale, (b - a * slope) / scale)


def _polar(radius: Array, angle: Array) -> Array:
    return lax.complex(
        radius * jnp.cos(angle), jnp.where(angle == 0, angle, radius * jnp.sin(angle))
    )


def _expm1(z: Array) -> Array:
    real = jnp.expm1(z.real) * jnp.cos(z.imag) - 2 * jnp.square(jnp.sin(z.imag / 2))
    return lax.complex(real, jnp.exp(z).imag)


def _log1p(z: Array) -> Array:
    a, b = z.real, z.imag
    near = jnp.log1p(a * (2 + a) + b * b) / 2
    return lax.complex(
        jnp.where(jnp.abs(z) < 0.5, near, jnp.log(jnp.abs(1 + z))), jnp.atan2(b, 1 + a)
    )


def _sqrt(z: Array) -> Array:
    larger = jnp.sqrt(jnp.abs(z) / 2 + jnp.abs(z.real) / 2)
    smaller = jnp.where(larger == 0, 0, jnp.abs(z.imag) / (2 * larger))
    real, imag = (jnp.where(z.real >= 0, *pair) for pair in ((larger, smaller), (smaller, larger)))
    return lax.complex(real, jnp.copysign(imag, z.imag))


def _power(x: Array, y: Array) -> Array:
    y = y.astype(x.dtype)
    return jnp.where(y == 0, 1, jnp.where((x == 0) & (y.real > 0), 0, jnp.exp(y * jnp.log(x))))


def _tanh(z: Array) -> Array:
    """Kahan's formula, which does not cancel. Beyond 15, a float32 result no longer changes."""
    t, s = jnp.tan(z.imag), jnp.sinh(jnp.clip(z.real, -15, 15))
    stretch = 1 + t * t
    scale = 1 + stretch * s * s
    return lax.complex(stretch * s * jnp.sqrt(1 + s * s) / scale, t / scale)


def _times_i(z: Array, sign: int) -> Array:
    return lax.complex(-sign * z.imag, sign * z.real)


def _is_less(x: Array, y: Array) -> Array:
    return jnp.where(x.real == y.real, x.imag < y.imag, x.real < y.real)


_ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "abs": lambda z: jnp.hypot(z.real, z.imag),
    "conj": lambda z: lax.complex(z.real, -z.imag),
    "div": _divide,
    "eq": lambda x, y: (x.real == y.real) & (x.imag == y.imag),
    "exp": lambda z: _polar(jnp.exp(z.real), z.imag),
    "exp2": lambda z: _polar(jnp.exp2(z.real), z.imag * math.log(2)),
    "expm1": _expm1,
    "log": lambda z: lax.complex(jnp.log(jnp.abs(z)), jnp.atan2(z.imag, z.real)),
    "log1p": _log1p,
    "log2": lambda z: jnp.log(z) / math.log(2),
    "max": lambda x, y: jnp.where(_is_less(x, y), y, x),
    "min": lambda x, y: jnp.where(_is_less(x, y), x, y),
    "ne": lambda x, y: ~(x == y),
    "pow": _power,
    "rsqrt": lambda z: 1 / _sqrt(z),
    "sign": lambda z: jnp.where(z == 0, 0, z / jnp.abs(z).astype(z.dtype)),
    "sqrt": _sqrt,
    "tan": lambda z: _times_i(_tanh(_times_i(z, 1)), -1),
    "tanh": _tanh,
}


def _elementwise(function: Callable[..., Array], _: JaxprEqn, *operands: Array) -> Array:
    return function(*operands)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys((*_LINEAR, "scatter"), _on_each_part),
    **dict.fromkeys(("mul", "dot_general"), _bilinear),
    **dict.fromkeys(("iota", *compat.EMPTY), _from_real),
    **{name: functools.partial(_elementwise, each) for name, each in _ELEMENTWISE.items()},
    "convert_element_type": _convert,
    "cumprod": lambda e, x: lax.associative_scan(lax.mul, x, e.params["reverse"], e.params["axis"]),
    "reduce_prod": lambda e, x: lax.reduce(
        x, np.ones((), x.dtype), lambda a, b: a * b, e.params["axes"]
    ),
    "sort": _sort,
}
