"""Loops and branches whose bodies are ordinary JAX, and which run on the chip as one kernel."""

from jax_nki.ops.control import branch_batching, compiled, loop_batching, loop_derivatives
from jax_nki.ops.control.api import cond, fori_loop, while_loop
from jax_nki.ops.control.branch import cond_p
from jax_nki.ops.control.loop import loop_p
from jax_nki.ops.control.on_chip import on_chip
from jax_nki.ops.control.tangent import tangent_p

__all__ = [
    "branch_batching",
    "compiled",
    "cond",
    "cond_p",
    "fori_loop",
    "loop_batching",
    "loop_derivatives",
    "loop_p",
    "on_chip",
    "tangent_p",
    "while_loop",
]
