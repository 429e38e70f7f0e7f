"""The instruction set. Importing this package fills `spec.SPECS`."""

from jax_nki.ir.instructions import (
    collectives,
    cores,
    dma,
    elementwise,
    matmul,
    reductions,
    scalars,
)

__all__ = ["collectives", "cores", "dma", "elementwise", "matmul", "reductions", "scalars"]
