"""Types on an explicit mesh, which record the mesh axes that each dimension is split over."""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence

import jax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jax_nki import compat

MeshAxes = tuple[Hashable, ...]  # The slowest first.
Layout = tuple[MeshAxes, ...]  # An entry for each dimension, which is empty if that is whole.


def from_spec(spec: PartitionSpec, rank: int) -> Layout:
    entries = compat.partitions(spec)
    named = (() if x is None else x if isinstance(x, tuple) else (x,) for x in entries)
    return (*named, *[()] * (rank - len(entries)))


def to_spec(layout: Iterable[MeshAxes]) -> PartitionSpec:
    return jax.P(*(axes[0] if len(axes) == 1 else axes or None for axes in layout))


def layout_of(aval: ShapedArray) -> Layout:
    return from_spec(aval.sharding.spec, aval.ndim)


def axes_in(layout: Iterable[MeshAxes]) -> MeshAxes:
    return tuple(axis for axes in layout for axis in axes)


def count_devices(mesh: AbstractMesh | Mesh, axes: Iterable[Hashable]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def is_sharded(aval: ShapedArray) -> bool:
    """Whether the type says that one device has less than the whole value."""
    axes = (*axes_in(layout_of(aval)), *aval.sharding.spec.unreduced)
    return count_devices(aval.sharding.mesh, axes) > 1


def local_shape(mesh: AbstractMesh | Mesh, shape: Sequence[int], layout: Layout) -> tuple[int, ...]:
    return tuple(n // count_devices(mesh, axes) for n, axes in zip(shape, layout, strict=True))


def stacked_type(aval: ShapedArray, size: int, axes: MeshAxes = ()) -> ShapedArray:
    """The type with one more dimension in front, which is split over `axes`."""
    return _retyped(aval, (size, *aval.shape), (axes, *layout_of(aval)))


def row_type(aval: ShapedArray) -> ShapedArray:
    """The type without its first dimension."""
    return _retyped(aval, aval.shape[1:], layout_of(aval)[1:])


def unsharded_type(aval: ShapedArray) -> ShapedArray:
    return _retyped(aval, aval.shape, ()) if any(layout_of(aval)) else aval


def _retyped(aval: ShapedArray, shape: Sequence[int], layout: Layout) -> ShapedArray:
    spec = aval.sharding.spec.update(partitions=to_spec(layout))
    return aval.update(shape=shape, sharding=aval.sharding.update(spec=spec))


def mesh_among(values: Iterable[object]) -> AbstractMesh | Mesh:
    """The mesh that these values are on, with its devices if one of them is not traced."""
    arrays = [x for x in values if isinstance(x, jax.Array) and any(layout_of(jax.typeof(x)))]
    typed = (jax.typeof(x).sharding.mesh for x in arrays)
    placed = (x.sharding.mesh for x in arrays if not isinstance(x, jax.core.Tracer))  # type: ignore[attr-defined]
    ambient = jax.sharding.get_abstract_mesh()
    return next(itertools.chain(placed, typed), ambient) if ambient.empty else ambient


def resharded(x: jax.Array, mesh: AbstractMesh | Mesh, layout: Layout) -> jax.Array:
    """`x` in this layout. If it has that already, no mesh is needed."""
    if layout_of(jax.typeof(x)) == layout:
        return x
    return jax.sharding.reshard(x, jax.NamedSharding(mesh, to_spec(layout)))
