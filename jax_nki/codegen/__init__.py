"""The compiler from a jaxpr to NKI calls. `pipeline.py` lists its passes."""

from jax_nki.codegen.lower.rules import unsupported
from jax_nki.codegen.pipeline import kernel_body

__all__ = ["kernel_body", "unsupported"]
