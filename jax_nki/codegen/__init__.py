"""The compiler from a jaxpr to NKI calls. `pipeline.py` lists its passes."""

from jax_nki.codegen.lower.errors import combine_errors
from jax_nki.codegen.lower.rules.callbacks import call_host
from jax_nki.codegen.lower.rules.kernels import inline_kernel
from jax_nki.codegen.pipeline import has_rule, kernel_body, unsupported

__all__ = ["call_host", "combine_errors", "has_rule", "inline_kernel", "kernel_body", "unsupported"]
