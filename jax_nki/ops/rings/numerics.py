"""What the ring ops do with each dtype: how it travels, and how it is reduced."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_nki.modes import Mode

Op = Literal["add", "min", "max"]
PAIRWISE: dict[str, Callable] = {"add": jnp.add, "min": jnp.minimum, "max": jnp.maximum}
CHIP_FLOATS = tuple(map(jnp.dtype, ("float32", "bfloat16", "float16")))


def check_op(caller: str, op: Any) -> None:
    if not isinstance(op, str) or op not in PAIRWISE:
        raise ValueError(f"{caller}: op is {op!r}; pass 'add', 'min' or 'max'")


def check_linear(caller: str, op: Op) -> None:
    if op != "add":
        raise ValueError(f"{caller}: op is {op!r}, which has no transpose; use jax.vjp instead")


def reducible(caller: str, x: Array, op: Op) -> Array:
    """`x` in the dtype of its reduction: as in `lax.psum`, adding booleans counts them."""
    if op != "add" and jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(f"{caller}: x is {x.dtype}, which has no {op}; pass real numbers")
    return x.astype(jnp.int32) if op == "add" and x.dtype == jnp.bool_ else x


def check_chip_dtype(caller: str, dtype: Any) -> None:
    if dtype.itemsize > 4:
        raise TypeError(
            f"{caller}: an operand is {dtype}, but the chip has no 64-bit or complex numbers; "
            "cast it to a real dtype of at most 32 bits"
        )


def is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def sum_dtype(dtype: Any) -> Any:
    """Narrow floats are summed in float32, and rounded once."""
    return jnp.dtype(jnp.float32) if is_float(dtype) and dtype.itemsize < 4 else dtype


def widened(x: Array, op: Op) -> Array:
    return x.astype(sum_dtype(x.dtype)) if op == "add" else x


def to_movable(x: Array) -> Array:
    """`x`, flat, in a dtype that every chip has. `from_movable` gives back the same bits."""
    if is_float(x.dtype) and x.dtype not in CHIP_FLOATS:
        x = lax.bitcast_convert_type(x, f"uint{jax.dtypes.itemsize_bits(x.dtype)}")
    is_byte = x.dtype.itemsize == 1 and x.dtype != jnp.int8
    return (x.astype(jnp.uint8) if is_byte else x).reshape(-1)


def from_movable(moved: Array, dtype: Any) -> Array:
    if is_float(dtype) and dtype not in CHIP_FLOATS:
        bits = moved.astype(f"uint{jax.dtypes.itemsize_bits(dtype)}")
        return lax.bitcast_convert_type(bits, dtype)
    return moved.astype(dtype)


def to_reducible(x: Array) -> Array:
    """`x` in a dtype that the chip reduces without loss. Its only exact integers have 32 bits."""
    if x.dtype in CHIP_FLOATS or x.dtype == jnp.uint32:
        return x
    return x.astype(jnp.float32 if is_float(x.dtype) else jnp.int32)


def xla_may_round(dtype: Any, mode: Mode) -> bool:
    """Whether XLA's reducing collectives must be avoided: on Neuron they work in float32."""
    return mode.collectives == "xla" and not is_float(dtype)


def fold(x: Array, op: Op) -> Array:
    """Reduces dimension 0 by elementwise operations, which keep integers exact everywhere."""
    while len(x) > 1:
        half, is_odd = divmod(len(x), 2)
        folded = PAIRWISE[op](x[:half], x[half : 2 * half])
        x = jnp.concatenate([folded, x[-1:]]) if is_odd else folded
    return x[0]


def extremum_tangent(
    is_chosen: Array, tangent: Array, add_over_ranks: Callable[[Array], Array]
) -> Array:
    """The mean tangent of the ranks that hold a minimum or maximum.

    Two tied ranks get a half each, as in `jnp.maximum`; more share equally, in any ring order.
    """
    dtype = sum_dtype(tangent.dtype)
    ties = jnp.maximum(add_over_ranks(is_chosen.astype(dtype)), 1)
    total = add_over_ranks(jnp.where(is_chosen, tangent.astype(dtype), 0))
    return (total / ties).astype(tangent.dtype)


def reduce_in_stages(
    reduce: Callable[[Array, Op], Array], spread: Callable[[Array], Array], lanes: Array, op: Op
) -> Array:
    """Computes `reduce(lanes, op)`, rounding once. Tied values share the derivative equally.

    `spread` turns the result into an array of one lane's shape, to compare each lane with.
    """
    if op == "add" or not is_float(lanes.dtype):
        return reduce(widened(lanes, op), op).astype(lanes.dtype)

    def tangent_of(tangent: Array, result: Array, x: Array) -> Array:
        is_chosen = x == spread(lax.stop_gradient(result))[None]
        return extremum_tangent(is_chosen, tangent, lambda each: reduce(each, "add"))

    extremum = jax.custom_jvp(lambda x: reduce(x, op))
    extremum.defjvps(tangent_of)
    return extremum(lanes)
