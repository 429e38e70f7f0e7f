"""The compiler from a jaxpr to NKI calls.

`rules` translate each equation, with the help of `algebra`, into the `graph` of matrix
operations; `schedule` fuses those into steps; and `emit` records each step, tile by tile.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jax_nki.codegen.emit.kernel import emit_kernel
from jax_nki.codegen.lower.rules import Expand, translate, unsupported
from jax_nki.codegen.plan.fusion import Schedule

__all__ = ["kernel_body", "unsupported"]


def kernel_body(jaxpr: Any, expand: Expand) -> Callable[..., list[Any]]:
    """An NKI function that computes a closed jaxpr.

    Args:
      jaxpr: It has no empty inputs or outputs.
      expand: For an equation that has no rule here, an equivalent closed jaxpr, or None.

    Returns:
      A function to be recorded. It takes an HBM tensor for each input, which it never writes to,
      and returns a `shared_hbm` tensor for each output. A 0-d array has the shape `(1, 1)`, and
      bool travels as uint8.

    Raises:
      KernelError: The first that `unsupported` finds.
    """
    for error in unsupported(jaxpr, expand):
        raise error
    schedule = Schedule(translate(jaxpr, expand))
    shapes = [aval.shape or (1, 1) for aval in jaxpr.out_avals]

    def body(*tensors: Any) -> list[Any]:
        return emit_kernel(schedule, tensors, shapes)

    return body
