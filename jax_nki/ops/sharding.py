"""How ops sit in `shard_map` and on meshes: varying axes, result types and replica groups."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec

from jax_nki.backends.world import World
from jax_nki.ir.values import Groups

AxisName = Hashable | Sequence[Hashable]


def varying_axes(*avals: Any) -> frozenset[Hashable]:
    """The manual axes along which any of these types may differ between devices."""
    return frozenset().union(*(aval.manual_axis_type.varying for aval in avals))


def tracked_axes(axes: Iterable[Hashable]) -> frozenset[Hashable]:
    """Those of `axes` that types record: none under `check_vma=False`, and no `vmap` axis."""
    manual = tuple(axis for axis in axes if axis in World.current().manual)
    if not manual:
        return frozenset()
    return varying_axes(*jax.make_jaxpr(lambda: lax.axis_index(manual))().out_avals)


def vary(x: jax.Array, axes: Iterable[Hashable]) -> jax.Array:
    """`x`, typed as varying along `axes` too. Its transpose sums over the axes that were added."""
    missing = tracked_axes(set(axes) - varying_axes(jax.typeof(x)))
    ordered = tuple(axis for axis in World.current().manual if axis in missing)
    return lax.pcast(x, ordered, to="varying") if ordered else x


def result_type(
    shape: Sequence[int], dtype: Any, operands: Sequence[Any], varying: frozenset[Hashable]
) -> ShapedArray:
    """The type of an unsharded result on the operands' mesh, varying along exactly `varying`."""
    meshes = [jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in operands)]
    mesh = next((each for each in meshes if not each.empty), meshes[0])
    aval = ShapedArray(tuple(shape), dtype, sharding=NamedSharding(mesh, PartitionSpec()))
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=varying))


def refuse_sharded(op: str, operands: Sequence[Any]) -> None:
    """XLA would silently gather an operand that an explicit mesh has split, onto every device."""
    for position, aval in enumerate(operands):
        sharding = aval.sharding
        entries = [*(getattr(sharding.spec, "partitions", sharding.spec)), *sharding.spec.unreduced]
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
