"""The compiler's passes, in order. With `JAX_NKI_DUMP=1`, the program is printed after each."""

import functools
import os
import sys
from collections.abc import Callable
from typing import TypeVar

from jax.extend.core import ClosedJaxpr

from jax_nki.codegen.emit.kernel import emit_kernel
from jax_nki.codegen.graph import Graph, format_graph, verify
from jax_nki.codegen.lower import limits, narrowing, rules  # noqa: F401 (it registers the rules)
from jax_nki.codegen.lower.support import find_unsupported
from jax_nki.codegen.lower.translate import translate
from jax_nki.codegen.plan.buffers import place_buffers
from jax_nki.codegen.plan.fusion import Schedule
from jax_nki.ir.chips import Target
from jax_nki.ir.errors import KernelError, Location
from jax_nki.jaxpr.calls import all_equations
from jax_nki.jaxpr.decompositions.registry import decompose
from jax_nki.jaxpr.inlining import inline_calls
from jax_nki.jaxpr.predication import predicate_nested_conds
from jax_nki.jaxpr.scans import scans_to_loops
from jax_nki.jaxpr.source_info import line_near
from jax_nki.lang.tensor import NkiTensor

_Program = TypeVar("_Program")


def kernel_body(
    jaxpr: ClosedJaxpr, target: Target, platform: str
) -> Callable[..., list[NkiTensor]]:
    """Compiles a jaxpr, which has no empty inputs or outputs, to an NKI function.

    The function takes an HBM tensor for each input, which it never writes to, and returns a
    `shared_hbm` tensor for each output. A 0-d array has the shape `(1, 1)`, and bool is uint8.
    `platform` is where it will run: "neuron", or "cpu" for the executor.

    Raises:
      KernelError: The first that `unsupported` finds.
    """
    jaxpr = _after("tracing", jaxpr)
    jaxpr = _after("inlining", inline_calls(jaxpr))
    jaxpr = _after("decomposition", decompose(jaxpr, platform))
    for error in find_unsupported(jaxpr, platform):
        raise _located(error, jaxpr)
    graph = _lower(jaxpr, target)
    verify(graph)
    schedule = _after("fusion", Schedule(graph))
    plan = _after("buffer placement", place_buffers(schedule))
    return functools.partial(emit_kernel, plan, [aval.shape or (1, 1) for aval in jaxpr.out_avals])


def _lower(jaxpr: ClosedJaxpr, target: Target) -> Graph:
    jaxpr = _after("rolling long scans", scans_to_loops(jaxpr, limits.is_too_long_to_unroll))
    jaxpr = _after("predication", predicate_nested_conds(jaxpr))
    try:
        return _after("lowering", translate(jaxpr, target), format_graph)
    except KernelError as error:
        raise _located(error, jaxpr) from None


def unsupported(jaxpr: ClosedJaxpr, target: Target) -> list[KernelError]:
    """Returns an error for each operation that would not compile, without compiling if it can."""
    jaxpr = decompose(jaxpr, None)
    errors = {(str(each), each.location): each for each in find_unsupported(jaxpr, None)}
    if not errors and any(map(narrowing.has_wide_values, all_equations(jaxpr.eqns))):
        try:
            _lower(jaxpr, target)  # Only that shows whether a 64-bit value fits in 32 bits.
        except KernelError as error:
            return [error]
    return [_located(error, jaxpr) for error in errors.values()]


def _located(error: KernelError, jaxpr: ClosedJaxpr) -> KernelError:
    error.location = error.location or Location(*line_near(jaxpr.jaxpr))
    return error


def _after(name: str, program: _Program, show: Callable[[_Program], str] = str) -> _Program:
    if os.environ.get("JAX_NKI_DUMP", "0") not in ("", "0"):
        print(f"--- after {name} ---\n{show(program)}", file=sys.stderr)
    return program
