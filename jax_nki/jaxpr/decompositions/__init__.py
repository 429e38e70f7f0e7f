"""Primitives that the compiler rewrites in terms of other JAX operations.

To add one, write a function with `@decomposition` in a module that is imported here.
"""

from jax_nki.jaxpr.decompositions import (  # noqa: F401
    debugging,
    factorizations,
    fourier,
    integers,
    jacobi,
    random,
    reductions,
    scans,
    windows,
)
