"""Partitions a loop or branch over a mesh, into the jaxpr that each device runs.

`annotation.py` turns the shardings in types, and each `shard_map`, into marks in a jaxpr of
unsharded types, which is then decomposed like any other. `wishes.py` carries the marks' layouts
back to the values that lack one. `rewriting.py` splits each equation, and inserts the collectives,
which `partial_sums.py` puts off where it can.
"""

from jax_nki.codegen.spmd.meshes import mesh_of
from jax_nki.codegen.spmd.partitioner import Partitioned, partition_over_mesh

__all__ = ["Partitioned", "mesh_of", "partition_over_mesh"]
