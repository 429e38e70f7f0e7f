"""How ops sit in `shard_map` and on meshes: varying axes, sharded operands and replica groups."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from jax.core import ShapedArray

from jax_nki import compat
from jax_nki.backends.world import World
from jax_nki.ir.values import Groups
from jax_nki.jaxpr.varying import result_type, tracked_axes, vary, varying_axes

__all__ = ["result_type", "tracked_axes", "vary", "varying_axes"]  # The ops import these from here.

AxisName = Hashable | Sequence[Hashable]


def refuse_sharded(op: str, operands: Sequence[ShapedArray]) -> None:
    """Refuses an operand split over an explicit mesh, which XLA would silently gather."""
    for position, aval in enumerate(operands):
        sharding = aval.sharding
        entries = compat.spec_entries(sharding.spec)
        split_over = [axis for entry in entries if entry is not None for axis in axis_names(entry)]
        if any(sharding.mesh.shape[axis] > 1 for axis in split_over):
            raise ValueError(
                f"{op}: array argument {position}, {aval.str_short()}, is sharded as "
                f"{sharding.spec}, but a kernel runs on one device's data; call it inside "
                "jax.shard_map, or gather the array with jax.sharding.reshard(x, jax.P())"
            )


def axis_names(axis_name: AxisName) -> tuple[Hashable, ...]:
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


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
