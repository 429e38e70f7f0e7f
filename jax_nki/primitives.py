"""The primitives themselves, for `jax.checkpoint` policies and tools that read jaxprs.

Their identities are stable. Their parameters are private, and may change in any release.
"""

from jax_nki.jaxpr.control_flow import cond_p, loop_p
from jax_nki.ops.control.tangent import tangent_p
from jax_nki.ops.decode_attention import decode_attention_p
from jax_nki.ops.kernel import kernel_p
from jax_nki.ops.ragged_dot import ragged_dot_p, ragged_outer_p
from jax_nki.ops.rings.attention import ring_attention_jvp_p, ring_attention_p, ring_attention_vjp_p
from jax_nki.ops.rings.collectives import (
    ring_all_gather_p,
    ring_all_reduce_p,
    ring_reduce_scatter_p,
)
from jax_nki.ops.rings.hops import ring_permute_p, ring_permute_reduce_p, ring_source_p
from jax_nki.ops.rings.matmuls import (
    all_gather_matmul_p,
    all_gather_outer_p,
    matmul_reduce_scatter_p,
)
from jax_nki.ops.tiles.load_store import load_tile_p, store_tile_p

__all__ = [
    "all_gather_matmul_p",
    "all_gather_outer_p",
    "cond_p",
    "decode_attention_p",
    "kernel_p",
    "load_tile_p",
    "loop_p",
    "matmul_reduce_scatter_p",
    "ragged_dot_p",
    "ragged_outer_p",
    "ring_all_gather_p",
    "ring_all_reduce_p",
    "ring_attention_jvp_p",
    "ring_attention_p",
    "ring_attention_vjp_p",
    "ring_permute_p",
    "ring_permute_reduce_p",
    "ring_reduce_scatter_p",
    "ring_source_p",
    "store_tile_p",
    "tangent_p",
]
