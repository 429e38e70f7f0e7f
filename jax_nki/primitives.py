"""The primitives themselves, for `jax.checkpoint` policies and tools that read jaxprs.

Their identities are stable. Their parameters are private, and may change in any release.
"""

from jax_nki.ops.kernel import kernel_p

__all__ = ["kernel_p"]
