"""The compiler's passes, in order. With `JAX_NKI_DUMP=1`, the program is printed after each."""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

from jax.extend.core import ClosedJaxpr

from jax_nki.codegen import control_costs, tuning
from jax_nki.codegen.emit.kernel import emit_kernel
from jax_nki.codegen.graph import Graph, format_graph, verify
from jax_nki.codegen.graph.shapes import Shape
from jax_nki.codegen.lower import narrowing, rules  # noqa: F401 (it registers the rules)
from jax_nki.codegen.lower.errors import combine_errors
from jax_nki.codegen.lower.registry import RULES
from jax_nki.codegen.lower.support import find_unsupported
from jax_nki.codegen.lower.translate import translate
from jax_nki.codegen.partition import partition
from jax_nki.codegen.plan.buffers import place_buffers
from jax_nki.codegen.plan.commands import Plan
from jax_nki.codegen.plan.fusion import Schedule
from jax_nki.ir.chips import PARTITIONS, Target
from jax_nki.ir.errors import KernelError, Location
from jax_nki.jaxpr.calls import all_equations
from jax_nki.jaxpr.checks import Check, functionalize_checks
from jax_nki.jaxpr.compound_types import cancel_conversions
from jax_nki.jaxpr.decompositions.registry import decompose
from jax_nki.jaxpr.flattening import flatten_nests
from jax_nki.jaxpr.inlining import inline_calls
from jax_nki.jaxpr.predication import predicate_nested_conds
from jax_nki.jaxpr.source_info import line_near
from jax_nki.jaxpr.unrolling import unroll_loops
from jax_nki.jaxpr.updated_stacks import update_stacks_in_place
from jax_nki.lang.tensor import NkiTensor

_Program = TypeVar("_Program")


@dataclasses.dataclass(frozen=True, eq=False)
class KernelBody:
    """An NKI function, which takes an HBM tensor for each input and never writes to it.

    It returns a `shared_hbm` tensor for each output. A 0-d array has the shape `(1, 1)`, and bool
    is uint8. If there are `checks`, one more result holds their error code.
    """

    plan: Plan
    shapes: Sequence[Shape]
    checks: Sequence[Check]

    def __call__(self, *inputs: NkiTensor) -> list[NkiTensor]:
        return emit_kernel(self.plan, self.shapes, *inputs)


def kernel_body(jaxpr: ClosedJaxpr, target: Target, platform: str) -> KernelBody:
    """Compiles a jaxpr whose inputs and outputs are not empty, and not keys or complex numbers.

    `platform` is where it will run: "neuron", or "cpu" for the executor.

    Raises:
      KernelError: It lists all that is unsupported.
    """
    jaxpr, checks = _simplify(jaxpr, platform)
    if errors := _unsupported(jaxpr, platform):
        raise combine_errors(errors)
    plan = _plan(_prepare(jaxpr, target), target)
    return KernelBody(plan, [aval.shape or (1, 1) for aval in jaxpr.out_avals], checks)


def _simplify(jaxpr: ClosedJaxpr, platform: str | None) -> tuple[ClosedJaxpr, list[Check]]:
    """Runs the passes after which every primitive has a lowering rule, or is unsupported."""
    after = _after if platform else lambda _, program: program
    jaxpr = after("tracing", jaxpr)
    jaxpr = after("inlining", inline_calls(jaxpr))
    jaxpr = after("decomposition", decompose(jaxpr, platform, has_rule))
    jaxpr = after("removing keys and complex numbers", cancel_conversions(jaxpr))
    jaxpr, checks = functionalize_checks(jaxpr, may_call=platform is not None)
    return after("functionalizing checks", jaxpr), checks


def _prepare(jaxpr: ClosedJaxpr, target: Target) -> ClosedJaxpr:
    """Runs the passes that fit the control flow, and the work, to the target."""
    should_flatten = functools.partial(control_costs.should_flatten, target)
    steps_per_trip = functools.partial(control_costs.steps_per_trip, target)
    should_skip = functools.partial(control_costs.should_skip, target)
    jaxpr = _after("updating stacks in place", update_stacks_in_place(jaxpr, tuning.TILE_SIZE))
    jaxpr = _after("unrolling", unroll_loops(jaxpr, control_costs.should_unroll, steps_per_trip))
    jaxpr = _after("flattening", flatten_nests(jaxpr, should_flatten))
    jaxpr = _after("predication", predicate_nested_conds(jaxpr, should_skip))
    return _after("partitioning", partition(jaxpr)) if target.lnc > 1 else jaxpr


def _lower(jaxpr: ClosedJaxpr, target: Target, is_crowded: bool = False) -> Graph:
    try:
        graph = translate(jaxpr, target, is_crowded=is_crowded)
    except KernelError as error:
        raise _located(error, jaxpr) from None
    verify(_after("lowering", graph, format_graph))
    return graph


def _plan(jaxpr: ClosedJaxpr, target: Target) -> Plan:
    """A loop keeps its weights in SBUF, unless its own values would then have to leave."""

    def attempt(is_crowded: bool) -> Plan:
        schedule = _after("fusion", Schedule(_lower(jaxpr, target, is_crowded)))
        return _after("buffer placement", place_buffers(schedule))

    input_bytes = sum(aval.size * aval.dtype.itemsize for aval in jaxpr.in_avals)
    if input_bytes > tuning.MOSTLY_STREAMED * PARTITIONS * target.chip.sbuf_bytes:
        return attempt(is_crowded=True)
    plan = attempt(is_crowded=False)
    if plan.displaced_bytes:
        plan = min(plan, attempt(is_crowded=True), key=lambda each: each.displaced_bytes)
    return plan


def has_rule(name: str) -> bool:
    """Whether the primitive of this name compiles as it is, with no decomposition."""
    return name in RULES


def unsupported(jaxpr: ClosedJaxpr, target: Target | None = None) -> list[KernelError]:
    """Returns an error for each operation that would not compile.

    Given a `target`, it also lowers a jaxpr with 64-bit values, to see whether they fit 32 bits.
    """
    jaxpr, _ = _simplify(jaxpr, None)
    errors = _unsupported(jaxpr, None)
    if target and not errors and any(map(narrowing.has_wide_values, all_equations(jaxpr.eqns))):
        try:
            _lower(_prepare(jaxpr, target), target)
        except KernelError as error:
            return [error]
    return errors


def _unsupported(jaxpr: ClosedJaxpr, platform: str | None) -> list[KernelError]:
    errors = (_located(error, jaxpr) for error in find_unsupported(jaxpr, platform))
    return list({(error.problem, error.location): error for error in errors}.values())


def _located(error: KernelError, jaxpr: ClosedJaxpr) -> KernelError:
    error.location = error.location or Location(*line_near(jaxpr.jaxpr))
    return error


def _after(name: str, program: _Program, show: Callable[[_Program], str] = str) -> _Program:
    if os.environ.get("JAX_NKI_DUMP", "0") not in ("", "0"):
        print(f"--- after {name} ---\n{show(program)}", file=sys.stderr)
    return program
