"""Loops and branches whose bodies are ordinary JAX, and which run on the chip as one kernel.

`jax_nki.jaxpr.control_flow` defines their primitives. The modules here add the public functions
and, when they are imported, the rules for JAX's transformations.
"""

from jax_nki.ops.control import (  # noqa: F401
    branch_batching,
    checkify,
    decompositions,
    loop_batching,
    loop_derivatives,
    lowering,
)
from jax_nki.ops.control.api import cond, fori_loop, switch, while_loop
from jax_nki.ops.control.on_chip import on_chip

__all__ = ["cond", "fori_loop", "on_chip", "switch", "while_loop"]
