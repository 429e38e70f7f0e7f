"""The rule for each primitive that compiles. Importing a module registers its rules."""

from jax_nki.codegen.lower.rules import (  # noqa: F401
    callbacks,
    control,
    elementwise,
    indexing,
    kernels,
    reductions,
    shapes,
)
