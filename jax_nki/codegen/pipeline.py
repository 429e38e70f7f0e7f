"""The compiler's passes, in order. With `JAX_NKI_DUMP=1`, the program is printed after each."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import TypeVar

from jax.extend.core import ClosedJaxpr

from jax_nki.codegen.emit.kernel import emit_kernel
from jax_nki.codegen.graph import format_graph, verify
from jax_nki.codegen.lower.rules import Expand, translate, unsupported
from jax_nki.codegen.plan.buffers import place_buffers
from jax_nki.codegen.plan.fusion import Schedule
from jax_nki.ir.chips import Target
from jax_nki.lang.tensor import NkiTensor

_Program = TypeVar("_Program")


def kernel_body(
    jaxpr: ClosedJaxpr, expand: Expand, target: Target
) -> Callable[..., list[NkiTensor]]:
    """Compiles a jaxpr, which has no empty inputs or outputs, to an NKI function.

    The function takes an HBM tensor for each input, which it never writes to, and returns a
    `shared_hbm` tensor for each output. A 0-d array has the shape `(1, 1)`, and bool is uint8.

    Raises:
      KernelError: The first that `unsupported` finds.
    """
    for error in unsupported(jaxpr, expand, target):
        raise error
    jaxpr = _after("tracing", jaxpr)
    graph = _after("lowering", translate(jaxpr, expand, target), format_graph)
    verify(graph)
    schedule = _after("fusion", Schedule(graph))
    plan = _after("buffer placement", place_buffers(schedule))
    return functools.partial(emit_kernel, plan, [aval.shape or (1, 1) for aval in jaxpr.out_avals])


def _after(name: str, program: _Program, show: Callable[[_Program], str] = str) -> _Program:
    if os.environ.get("JAX_NKI_DUMP", "0") not in ("", "0"):
        print(f"--- after {name} ---\n{show(program)}", file=sys.stderr)
    return program
