"""How ops sit in `shard_map` and on meshes: varying axes, sharded operands and replica groups."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray

from jax_nki.backends.world import World
from jax_nki.ir.values import Groups
from jax_nki.jaxpr.layouts import is_sharded
from jax_nki.jaxpr.varying import result_type, tracked_axes, vary, varying_axes

__all__ = ["result_type", "tracked_axes", "vary", "varying_axes"]  # The ops import these from here.

AxisName = Hashable | Sequence[Hashable]


def refuse_sharded(op: str, operands: Sequence[ShapedArray]) -> None:
    """Refuses an operand split over an explicit mesh, which XLA would silently gather."""
    for position, aval in enumerate(operands):
        if is_sharded(aval):
            raise ValueError(
                f"{op}: array argument {position}, {aval.str_short()}, is sharded as "
                f"{aval.sharding.spec}, but a kernel runs on one device's data; call it inside "
                "jax.shard_map, or under a jax.vmap of the sharded dimension, or gather the array "
                "with jax.sharding.reshard(x, jax.P())"
            )


def refuse_unreduced(op: str, types: Iterable[ShapedArray]) -> None:
    for aval in types:
        if aval.sharding.spec.unreduced:
            raise ValueError(
                f"{op} takes or returns {aval.str_short()}, an unreduced sum; complete that with "
                "jax.sharding.reshard, or keep each device's term inside jax.shard_map"
            )


def checked_type(
    op: str, shape: Sequence[int], dtype: jax.typing.DTypeLike, *operands: ShapedArray
) -> ShapedArray:
    """Refuses sharded operands, and returns the type of a result that varies wherever they do."""
    refuse_sharded(op, operands)
    return result_type(shape, dtype, operands, varying_axes(*operands))


def vary_alike(*arrays: jax.Array, axes: Iterable[Hashable] = ()) -> list[jax.Array]:
    """Types each array as varying along `axes`, and along every mesh axis that another does."""
    everywhere = varying_axes(*map(jax.typeof, arrays)).union(axes)
    return [vary(x, everywhere) for x in arrays]


def axis_names(axis_name: AxisName) -> tuple[Hashable, ...]:
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def per_rank(function: Callable[..., Any], mesh: jax.sharding.Mesh) -> Callable[..., Any]:
    """Runs `function` on each device. Arguments and results lead with one entry for each device."""

    def on_rank(*blocks: Any) -> Any:
        return jax.tree.map(lambda result: result[None], function(*(block[0] for block in blocks)))

    spec = jax.P(mesh.axis_names)
    return jax.jit(jax.shard_map(on_rank, mesh=mesh, in_specs=spec, out_specs=spec))


def replica_groups(axis_name: AxisName) -> Groups:
    """Inside `shard_map`, the groups of ranks along a mesh axis, for `ncc.ReplicaGroup`.

    A rank is a position in `mesh.devices.flat`. Pass the result to a kernel as a static argument.

    Args:
      axis_name: A manual mesh axis, or a tuple of them.

    Returns:
      A tuple of groups, each a tuple of ranks in the order of `lax.axis_index(axis_name)`. On a
      2x4 mesh, the second axis gives `((0, 1, 2, 3), (4, 5, 6, 7))`.
    """
    world, axes = World.current(), axis_names(axis_name)
    if not axes or len(set(axes)) < len(axes) or not set(axes) <= set(world.manual):
        raise ValueError(
            f"replica_groups: axis_name is {axis_name!r}, but the manual mesh axes here are "
            f"{world.manual}; call it inside jax.shard_map, naming each axis once"
        )
    return world.groups(axes)
