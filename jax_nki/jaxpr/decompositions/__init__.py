"""Primitives that the compiler rewrites in terms of other JAX operations.

To add one, write a function with `@decomposition` in a module that is imported here.
"""

from jax_nki.jaxpr.decompositions import debugging

__all__ = ["debugging"]
