"""The instruction set. Importing this package fills `spec.SPECS`."""

from jax_nki.ir.instructions import (
    accumulating,
    collectives,
    cores,
    dma,
    elementwise,
    functions,
    gathers,
    group_collectives,
    matmul,
    microscaling,
    random,
    reductions,
    scalars,
    searching,
)

__all__ = [
    "accumulating",
    "collectives",
    "cores",
    "dma",
    "elementwise",
    "functions",
    "gathers",
    "group_collectives",
    "matmul",
    "microscaling",
    "random",
    "reductions",
    "scalars",
    "searching",
]
