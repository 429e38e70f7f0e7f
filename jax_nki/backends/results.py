"""Turns the arrays that a back end produced into a kernel's results, and checks their types."""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_nki.ir.errors import KernelError
from jax_nki.ir.lanes import Lanes
from jax_nki.ir.values import View
from jax_nki.lang.recorder import TensorType


def broadcast_to_lanes(operand: jax.Array, i: int, lanes: Lanes) -> jax.Array:
    """Gives input `i`, which the kernel returns unchanged, every lane dimension of an output."""
    shared = [dim for dim, is_mapped in enumerate(lanes.mapped[i]) if not is_mapped]
    operand = lax.expand_dims(operand, shared)
    return jnp.broadcast_to(operand, lanes.shape + operand.shape[len(lanes.shape) :])


def as_result(array: jax.Array, view: View, lanes: Lanes) -> jax.Array:
    """Gives a whole tensor the shape and dtype of the view of it that the kernel returns."""
    if array.dtype != view.dtype.storage:
        array = array.reshape(*lanes.shape, -1).view(view.dtype.storage)
    return array.reshape(lanes.shape + view.shape)


def format_types(types: Iterable[tuple[Sequence[int], object]]) -> str:
    return "(" + ", ".join(f"{dtype}{list(shape)}" for shape, dtype in types) + ")"


def check_results(
    name: str,
    results: Sequence[jax.Array],
    expected: Sequence[TensorType],
    source: str = "its recording",
) -> None:
    """Raises unless AWS's `nki.jit` returned the shapes and dtypes that JAX was promised."""
    found = format_types((each.shape, each.dtype) for each in results)
    promised = format_types((shape, dtype.storage) for shape, dtype in expected)
    if found != promised:
        raise KernelError(
            f"AWS's nki.jit gave the results {found}, but {source} says {promised}; "
            "give jax_nki.kernel an out_shape that matches the first",
            name,
        )
