"""Partial evaluation: splits off the part of a loop or a branch that needs only known operands.

Our own derivatives never need this. A user's `custom_jvp` rule does, if one loop or branch in it
computes both values and tangents, because reverse mode must have the values before the tangents.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.ad_checkpoint
from jax import Array
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, Effect, JaxprEqn, Literal, Primitive
from jax.interpreters import partial_eval

from jax_nki.jaxpr.control_flow import Types
from jax_nki.jaxpr.masks import Mask, compress, mask_not, merge_by_mask
from jax_nki.jaxpr.tracing import Arrays, avals_of, evaluate, trace, types_of
from jax_nki.ops.control.lax_forms import prune_equation


class KnownPart(NamedTuple):
    """A smaller operation of the same primitive, which has the masked operands and results."""

    inputs: Mask
    outputs: Mask
    params: dict[str, Any]


# Each function takes a mask of the unknown operands, and the primitive's parameters.
KNOWN_PARTS: dict[Primitive, Callable[..., KnownPart | None]] = {}


def evaluate_known(
    jaxpr: ClosedJaxpr, unknown: Mask, known: Sequence[Array]
) -> tuple[list[Any], Iterable[Effect]]:
    """Returns the results, with None for those that need an unknown input, and the effects left."""
    blanks = [partial_eval.PartialVal.unknown(aval) for aval in jaxpr.in_avals]
    inputs = merge_by_mask(mask_not(unknown), map(partial_eval.PartialVal.known, known), blanks)

    def run(*args: Array) -> Arrays:
        return evaluate(jaxpr, *args)

    info = jax.api_util.debug_info("partial evaluation", run, jaxpr.in_avals, {})
    wrapped = linear_util.wrap_init(run, debug_info=info)
    rest, results, _ = partial_eval.trace_to_jaxpr_nounits(wrapped, inputs)
    return [result.get_known() for result in results], rest.effects


def unknown_outputs(jaxpr: ClosedJaxpr, unknown: Mask) -> list[bool]:
    found: list[bool] = []

    def record_unknown(*known: Array) -> Arrays:
        found.extend(result is None for result in evaluate_known(jaxpr, unknown, known)[0])
        return []

    trace(record_unknown, compress(mask_not(unknown), jaxpr.in_avals))
    return found


def known_jaxpr(jaxpr: ClosedJaxpr, unknown: Mask, outputs: Mask) -> ClosedJaxpr:
    """Returns the jaxpr that computes the masked outputs from the known inputs."""
    return trace(
        lambda *known: compress(outputs, evaluate_known(jaxpr, unknown, known)[0]),
        compress(mask_not(unknown), jaxpr.in_avals),
    )


def define_partial_eval(primitive: Primitive, known_part: Callable[..., KnownPart | None]) -> None:
    """Registers rules that run the known part first, and leave the whole operation for later."""

    def part_of(unknown: Mask, params: dict[str, Any], types: Types) -> KnownPart | None:
        if not any(unknown) or unknown[0] or primitive.abstract_eval(*types, **params)[1]:
            return None  # The first operand decides what runs, and an effect must not repeat.
        with params["mode"].restored():
            return known_part(unknown, **params)

    def on_tracers(outer: Any, *tracers: partial_eval.JaxprTracer, **params: Any) -> Arrays:
        values = [tracer.pval.get_known() for tracer in tracers]
        part = part_of([each is None for each in values], params, types_of(tracers))
        whole = outer.default_process_primitive(primitive, tracers, params)
        if part is None:
            return whole
        inputs, outputs, known_params = part
        return merge_by_mask(
            outputs, primitive.bind(*compress(inputs, values), **known_params), whole
        )

    def under_remat(policy: Any, unknown: Mask, is_recomputed: Mask, equation: JaxprEqn) -> tuple:
        # Returns the known and the later equation, the unknown and the recomputed results, and
        # the operands to save.
        operands, results = equation.invars, equation.outvars
        saved = [
            v for v in compress(mask_not(is_recomputed), operands) if not isinstance(v, Literal)
        ]
        every = [True] * len(results)
        if not any(unknown):
            verdict = policy(primitive, *avals_of(operands), **equation.params)
            if equation.effects or verdict is True or verdict is jax.ad_checkpoint.Saveable:
                return equation, None, mask_not(every), mask_not(every), []
            return equation, equation, mask_not(every), every, saved
        part = part_of(unknown, equation.params, avals_of(operands))
        if part is None:
            return None, equation, every, every, saved
        return prune_equation(equation, *part), equation, mask_not(part.outputs), every, saved

    KNOWN_PARTS[primitive] = known_part
    partial_eval.custom_partial_eval_rules[primitive] = on_tracers
    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = under_remat
