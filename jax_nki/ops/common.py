"""The argument checks and transformation rules that the ring, tile and ragged ops share."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad

from jax_nki.jaxpr.lanes import Dims, move_lanes_first

Rule = Callable[..., jax.Array]


def as_array(op: str, name: str, value: Any) -> jax.Array:
    array = jnp.asarray(value)
    if jnp.issubdtype(array.dtype, jax.dtypes.extended):
        raise TypeError(
            f"{op}: {name} has dtype {array.dtype}; pass numbers or bools (for PRNG keys, "
            "jax.random.key_data)"
        )
    return array


def static_int(op: str, name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{op}: {name} is {value!r}; pass a Python int")
    return int(value)


def static_scale(op: str, scale: Any) -> float:
    if isinstance(scale, jax.core.Tracer):
        raise TypeError(
            f"{op}: scale is traced, but the kernel holds it as a constant; pass a Python number "
            "(under jit, with static_argnames), or multiply q by it and pass scale=1"
        )
    if np.ndim(scale) or not hasattr(scale, "__float__") or not math.isfinite(scale):
        raise ValueError(f"{op}: scale is {scale!r}; pass one finite number, or None")
    return float(scale)


def reshape(x: jax.Array, *shape: int) -> jax.Array:
    """For an unsharded array. Under `vmap` of a sharded axis, JAX infers only simple reshapes."""
    mesh = jax.typeof(x).sharding.mesh
    whole = jax.NamedSharding(mesh, jax.P()) if mesh.explicit_axes else None
    return jax.lax.reshape(x, shape, out_sharding=whole)


def with_lanes_first(operands: Sequence[jax.Array], dims: Dims, size: int) -> list[jax.Array]:
    """Makes the lanes of `vmap` lead every operand. One without lanes is repeated `size` times."""
    pairs = zip(*move_lanes_first(operands, dims), strict=True)
    return [x if is_mapped else jax.lax.broadcast(x, (size,)) for x, is_mapped in pairs]


def define_bilinear(
    primitive: Primitive, left_rule: Rule, right_rule: Rule, extra: int = 0
) -> None:
    """Registers the derivatives of a primitive that is linear in each of its first two operands.

    A rule takes the result's cotangent and the operands, and returns one operand's cotangent. The
    primitive may have `extra` integer operands after those two.
    """

    def transpose(cotangent: Any, left: Any, right: Any, *rest: Any, **params: Any) -> list[Any]:
        cotangents: list[Any] = [None] * (2 + extra)
        if type(cotangent) is not ad.Zero:
            side, rule = (0, left_rule) if ad.is_undefined_primal(left) else (1, right_rule)
            cotangents[side] = rule(cotangent, left, right, *rest, **params)
        return cotangents

    ad.defjvp(
        primitive,
        lambda tangent, _, *rest, **params: primitive.bind(tangent, *rest, **params),
        lambda tangent, left, _, *rest, **params: primitive.bind(left, tangent, *rest, **params),
        *[None] * extra,
    )
    ad.primitive_transposes[primitive] = transpose
