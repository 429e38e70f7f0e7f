"""Collectives and collective matmuls over the chip's implicit ring, for use inside `shard_map`."""

from jax_nki.ops.rings.all_reduce import ring_all_reduce
from jax_nki.ops.rings.gather import ring_all_gather
from jax_nki.ops.rings.gather_matmul import all_gather_matmul
from jax_nki.ops.rings.matmul_scatter import matmul_reduce_scatter
from jax_nki.ops.rings.permute import ring_permute
from jax_nki.ops.rings.permute_reduce import ring_permute_reduce
from jax_nki.ops.rings.scatter import ring_reduce_scatter
from jax_nki.ops.rings.source import ring_source

__all__ = [
    "all_gather_matmul",
    "matmul_reduce_scatter",
    "ring_all_gather",
    "ring_all_reduce",
    "ring_permute",
    "ring_permute_reduce",
    "ring_reduce_scatter",
    "ring_source",
]
