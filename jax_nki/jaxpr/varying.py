"""Types under `shard_map`, which record the mesh axes along which a value differs by device."""

from collections.abc import Hashable, Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec

from jax_nki.jaxpr.layouts import layout_of

Axes = frozenset[Hashable]


def manual_axes() -> tuple[Hashable, ...]:
    """Returns the axes of the enclosing `shard_map`, in the mesh's order."""
    mesh = jax.sharding.get_abstract_mesh()
    return tuple(name for name in mesh.axis_names if name in mesh.manual_axes)


def varying_axes(*avals: ShapedArray) -> Axes:
    """Returns the manual axes along which any of these types may differ between devices."""
    return frozenset().union(*(aval.manual_axis_type.varying for aval in avals))


def tracked_axes(axes: Iterable[Hashable]) -> Axes:
    """Keeps the `axes` that types record: no `vmap` axis, and none under `check_vma=False`."""
    manual = tuple(axis for axis in axes if axis in manual_axes())
    if not manual:
        return frozenset()
    return varying_axes(*jax.make_jaxpr(lambda: lax.axis_index(manual))().out_avals)


def vary(x: jax.Array, axes: Iterable[Hashable]) -> jax.Array:
    """Types `x` as varying along `axes` too. Its transpose sums over the axes that were added."""
    missing = tracked_axes(set(axes) - varying_axes(jax.typeof(x)))
    ordered = tuple(axis for axis in manual_axes() if axis in missing)
    return lax.pcast(x, ordered, to="varying") if ordered else x


def varying_alike(state: Sequence[jax.Array], *others: jax.Array) -> list[jax.Array]:
    """Types a loop's first state as varying wherever any of it, or what it closes over, does."""
    axes = varying_axes(*map(jax.typeof, [*state, *others]))
    return [vary(x, axes) for x in state]


def result_type(
    shape: Sequence[int], dtype: jax.typing.DTypeLike, operands: Sequence[ShapedArray], axes: Axes
) -> ShapedArray:
    """Returns the type of an unsharded result on the operands' mesh, varying along `axes`."""
    meshes = [jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in operands)]
    mesh = next((each for each in meshes if not each.empty), meshes[0])
    aval = ShapedArray(tuple(shape), dtype, sharding=NamedSharding(mesh, PartitionSpec()))
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=axes))


def with_varying(aval: ShapedArray, axes: Axes) -> ShapedArray:
    """Returns the type that `vary` gives a value of type `aval`."""
    if axes <= varying_axes(aval):
        return aval
    retyped = result_type(aval.shape, aval.dtype, [aval], varying_axes(aval) | axes)
    sharding = retyped.sharding.update(spec=aval.sharding.spec)
    return retyped.update(weak_type=aval.weak_type, sharding=sharding)


def zeros(types: Iterable[ShapedArray]) -> list[jax.Array]:
    def of_type(aval: ShapedArray) -> jax.Array:
        sharding = aval.sharding if any(layout_of(aval)) else None
        return vary(jnp.zeros(aval.shape, aval.dtype, out_sharding=sharding), varying_axes(aval))

    return list(map(of_type, types))
