"""Helpers for batching rules. A lane is one element along the axis that `vmap` maps over."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr

from jax_nki.jaxpr.layouts import MeshAxes, layout_of, mesh_among, resharded
from jax_nki.jaxpr.masks import Mask
from jax_nki.jaxpr.tracing import Arrays, evaluate, trace

Dims = Sequence[int | None]  # For each array, the position of its lanes, if it has any.
Batched = tuple[Sequence[Array], Dims]


class AxisData(Protocol):
    """The `vmap` axis that JAX passes to a batching rule."""

    name: Hashable
    size: int
    explicit_mesh_axis: MeshAxes | None


def mesh_axes(axis: AxisData) -> MeshAxes:
    """The explicit mesh axes that the lanes are split over."""
    return axis.explicit_mesh_axis or ()


def leading_dims(mapped: Mask) -> list[int | None]:
    return [0 if each else None for each in mapped]


def move_lanes_first(operands: Sequence[Array], dims: Dims) -> tuple[Arrays, list[bool]]:
    """Makes the lanes the leading axis of the operands that have them, and says which those are."""
    pairs = zip(operands, dims, strict=True)
    moved = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in pairs]
    return moved, [dim is not None for dim in dims]


def vmap_lanes(
    function: Callable[..., Any], axis: AxisData, inputs: Mask, outputs: Mask | None = None
) -> Callable[..., Any]:
    """Maps over `axis`, which leads the masked inputs and outputs (by default, all outputs)."""
    in_axes, out_axes = tuple(leading_dims(inputs)), 0 if outputs is None else leading_dims(outputs)
    return jax.vmap(function, in_axes, out_axes, axis_name=axis.name, axis_size=axis.size)


def batched_outputs(jaxpr: ClosedJaxpr, inputs: Mask, axis: AxisData) -> list[bool]:
    """Finds the outputs that differ between lanes when the masked inputs do."""
    found = [False] * len(jaxpr.out_avals)
    # `jax.vmap` hides which results are batched, but a custom rule is told.
    spy = jax.custom_batching.custom_vmap(lambda lane, outputs: lane)

    @spy.def_vmap
    def record_batched(_: int, batched: list[Any], lane: Array, __: Arrays) -> tuple[Array, bool]:
        found[:] = batched[1]
        return lane, True

    def one_lane(lane: Array, *args: Array) -> Array:
        return spy(lane, evaluate(jaxpr, *args))

    def all_lanes(*args: Array) -> Arrays:
        pairs = zip(args, inputs, strict=True)
        lanes = [jax.lax.broadcast(x, (axis.size,)) if has else x for x, has in pairs]
        return [vmap_lanes(one_lane, axis, [True, *inputs])(jnp.zeros(axis.size), *lanes)]

    trace(all_lanes, jaxpr.in_avals)
    return found


def broadcast_lanes(values: Sequence[Array], mask: Mask, axis: AxisData, like: Arrays) -> Arrays:
    """Repeats the masked values for each lane. `like` has the operands that `vmap` was given."""

    def repeated(x: Array) -> Array:
        layout = mesh_axes(axis), *layout_of(jax.typeof(x))
        return resharded(jax.lax.broadcast(x, (axis.size,)), mesh_among(like), layout)

    return [repeated(x) if wanted else x for x, wanted in zip(values, mask, strict=True)]
