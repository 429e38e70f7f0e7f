"""The compiler from a jaxpr to NKI calls. `pipeline.py` lists its passes."""

from jax_nki.codegen.lower.rules.callbacks import call_host
from jax_nki.codegen.lower.rules.kernels import inline_kernel
from jax_nki.codegen.pipeline import kernel_body, unsupported

__all__ = ["call_host", "inline_kernel", "kernel_body", "unsupported"]
