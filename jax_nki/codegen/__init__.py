"""The compiler from a jaxpr to NKI calls. `pipeline.py` lists its passes."""

from jax_nki.codegen.lower.errors import combine_errors
from jax_nki.codegen.lower.rules.callbacks import call_host
from jax_nki.codegen.lower.rules.kernels import inline_kernel
from jax_nki.codegen.pipeline import has_rule, kernel_body, unsupported
from jax_nki.codegen.spmd import Partitioned, mesh_of, partition_over_mesh

__all__ = [
    "Partitioned",
    "call_host",
    "combine_errors",
    "has_rule",
    "inline_kernel",
    "kernel_body",
    "mesh_of",
    "partition_over_mesh",
    "unsupported",
]
