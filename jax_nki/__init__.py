"""NKI kernels as JAX primitives, on AWS Trainium and on CPU.

Without AWS's `nki` package, importing this one also makes `import nki` work.
"""

from jax_nki import aliases  # noqa: F401 (first, because our own kernels import `nki`)

# isort: split
from jax_nki import primitives
from jax_nki.faults import check_faults
from jax_nki.ir.errors import KernelError, KernelWarning
from jax_nki.modes import simulate, target
from jax_nki.ops import kernel_derivatives, parts_derivatives  # noqa: F401 (they register rules)
from jax_nki.ops.check_kernel import check_kernel
from jax_nki.ops.control import cond, fori_loop, on_chip, switch, while_loop
from jax_nki.ops.decode_attention import decode_attention
from jax_nki.ops.kernel_function import kernel
from jax_nki.ops.ragged_dot import ragged_dot
from jax_nki.ops.rings.attention import ring_attention
from jax_nki.ops.rings.collectives import ring_all_gather, ring_all_reduce, ring_reduce_scatter
from jax_nki.ops.rings.hops import ring_permute, ring_permute_reduce, ring_source
from jax_nki.ops.rings.matmuls import all_gather_matmul, matmul_reduce_scatter
from jax_nki.ops.sharding import replica_groups
from jax_nki.ops.tiles.load_store import load_tile, store_tile
from jax_nki.ops.tiles.loader import TileLoader, col_major, row_major
from jax_nki.profiling import Report, profile

__all__ = [
    "KernelError",
    "KernelWarning",
    "Report",
    "TileLoader",
    "all_gather_matmul",
    "check_faults",
    "check_kernel",
    "col_major",
    "cond",
    "decode_attention",
    "fori_loop",
    "kernel",
    "load_tile",
    "matmul_reduce_scatter",
    "on_chip",
    "primitives",
    "profile",
    "ragged_dot",
    "replica_groups",
    "ring_all_gather",
    "ring_all_reduce",
    "ring_attention",
    "ring_permute",
    "ring_permute_reduce",
    "ring_reduce_scatter",
    "ring_source",
    "row_major",
    "simulate",
    "store_tile",
    "switch",
    "target",
    "while_loop",
]
