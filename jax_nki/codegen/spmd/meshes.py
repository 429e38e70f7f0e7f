"""Finds the mesh that a jaxpr must be partitioned over."""

import jax
from jax.extend.core import ClosedJaxpr
from jax.sharding import AbstractMesh, Mesh

from jax_nki.codegen.lower.errors import cannot_compile
from jax_nki.jaxpr.calls import all_equations
from jax_nki.jaxpr.layouts import is_sharded


def mesh_of(jaxpr: ClosedJaxpr) -> AbstractMesh | Mesh | None:
    """Returns None unless an input or an output is sharded, or there is a `shard_map` inside."""
    typed = [x.sharding.mesh for x in (*jaxpr.in_avals, *jaxpr.out_avals) if is_sharded(x)]
    maps = [each for each in all_equations(jaxpr.eqns) if each.primitive.name == "shard_map"]
    if not typed and not maps:
        return None
    meshes = [*typed, *(each.params["mesh"] for each in maps)]
    mesh = next((each for each in meshes if isinstance(each, Mesh)), meshes[0])
    for equation in maps:
        if not _has_same_devices(other := equation.params["mesh"], mesh):
            raise cannot_compile(
                equation,
                f"its shard_map is over {other}, but the rest of the loop or branch is on {mesh}; "
                "use one mesh, with the same devices in the same order",
            )
    ambient = jax.sharding.get_abstract_mesh()
    return mesh if ambient.empty or ambient == mesh.abstract_mesh else ambient


def _has_same_devices(a: AbstractMesh | Mesh, b: AbstractMesh | Mesh) -> bool:
    are_concrete = isinstance(a, Mesh) and isinstance(b, Mesh)
    in_order = not are_concrete or a.device_ids.tolist() == b.device_ids.tolist()
    return a.shape_tuple == b.shape_tuple and in_order
