"""Collectives and collective matmuls over the chip's implicit ring, for use inside `shard_map`."""

from jax_nki.ops.rings.all_reduce import ring_all_reduce, ring_all_reduce_p
from jax_nki.ops.rings.gather import ring_all_gather, ring_all_gather_p
from jax_nki.ops.rings.gather_matmul import all_gather_matmul, all_gather_matmul_p
from jax_nki.ops.rings.gather_outer import all_gather_outer_p
from jax_nki.ops.rings.matmul_scatter import matmul_reduce_scatter, matmul_reduce_scatter_p
from jax_nki.ops.rings.permute import ring_permute, ring_permute_p
from jax_nki.ops.rings.permute_reduce import ring_permute_reduce, ring_permute_reduce_p
from jax_nki.ops.rings.scatter import ring_reduce_scatter, ring_reduce_scatter_p
from jax_nki.ops.rings.source import ring_source, ring_source_p

__all__ = [
    "all_gather_matmul",
    "all_gather_matmul_p",
    "all_gather_outer_p",
    "matmul_reduce_scatter",
    "matmul_reduce_scatter_p",
    "ring_all_gather",
    "ring_all_gather_p",
    "ring_all_reduce",
    "ring_all_reduce_p",
    "ring_permute",
    "ring_permute_p",
    "ring_permute_reduce",
    "ring_permute_reduce_p",
    "ring_reduce_scatter",
    "ring_reduce_scatter_p",
    "ring_source",
    "ring_source_p",
]
