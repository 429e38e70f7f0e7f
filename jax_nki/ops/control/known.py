"""Partial evaluation: the part of a loop or a branch that needs only some of its operands.

Our own derivatives never split a loop. A user's `custom_jvp` rule does, if one loop or branch there
computes both values and tangents: reverse mode must have the values before it has the tangents.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.ad_checkpoint
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive
from jax.interpreters import partial_eval

from jax_nki.ops.control.jaxprs import Mask, evaluate, merged, picked, trace
from jax_nki.ops.control.primitive import part_of_equation

# From a mask of the unknown operands and the parameters: masks of the operands and of the results
# that the known part has, and its parameters. None if nothing is known.
Part = tuple[Mask, Mask, dict[str, Any]] | None
KNOWN_PARTS: dict[Primitive, Callable[..., Part]] = {}


def negated(mask: Mask) -> list[bool]:
    return [not each for each in mask]


def partially_evaluated(jaxpr: ClosedJaxpr, unknown: Mask, known: Any) -> tuple[list[Any], Any]:
    """The results, with None for those that depend on an unknown input, and the effects left."""
    blanks = [partial_eval.PartialVal.unknown(aval) for aval in jaxpr.in_avals]
    inputs = merged(negated(unknown), map(partial_eval.PartialVal.known, known), blanks)

    def run(*args: Any) -> list[Any]:
        return evaluate(jaxpr, *args)

    info = jax.api_util.debug_info("partial evaluation", run, jaxpr.in_avals, {})
    wrapped = linear_util.wrap_init(run, debug_info=info)
    rest, results, _ = partial_eval.trace_to_jaxpr_nounits(wrapped, inputs)
    return [result.get_known() for result in results], rest.effects


def unknown_outputs(jaxpr: ClosedJaxpr, unknown: Mask) -> list[bool]:
    found: list[bool] = []

    def note(*known: Any) -> list[Any]:
        found.extend(result is None for result in partially_evaluated(jaxpr, unknown, known)[0])
        return []

    trace(note, picked(negated(unknown), jaxpr.in_avals))
    return found


def known_jaxpr(jaxpr: ClosedJaxpr, unknown: Mask, outputs: Mask) -> ClosedJaxpr:
    """From the known inputs to the masked outputs."""
    return trace(
        lambda *known: picked(outputs, partially_evaluated(jaxpr, unknown, known)[0]),
        picked(negated(unknown), jaxpr.in_avals),
    )


def define_partial_eval(primitive: Primitive, known_part: Callable[..., Part]) -> None:
    """The known part runs first. The rest is the whole op, which computes that part again."""

    def part_of(unknown: Mask, params: dict[str, Any], types: list[Any]) -> Part:
        if not any(unknown) or unknown[0] or primitive.abstract_eval(*types, **params)[1]:
            return None  # The first operand decides what runs, and an effect must not repeat.
        with params["mode"].restored():
            return known_part(unknown, **params)

    def on_tracers(outer: Any, *tracers: Any, **params: Any) -> Any:
        values = [tracer.pval.get_known() for tracer in tracers]
        part = part_of([each is None for each in values], params, [t.aval for t in tracers])
        whole = outer.default_process_primitive(primitive, tracers, params)
        if part is None:
            return whole
        inputs, outputs, known_params = part
        return merged(outputs, primitive.bind(*picked(inputs, values), **known_params), whole)

    def under_remat(policy: Any, unknown: Mask, is_recomputed: Mask, equation: JaxprEqn) -> Any:
        operands, results = equation.invars, equation.outvars
        saved = [v for v in picked(negated(is_recomputed), operands) if not isinstance(v, Literal)]
        every = [True] * len(results)
        if not any(unknown):
            verdict = policy(primitive, *(each.aval for each in operands), **equation.params)
            if equation.effects or verdict is True or verdict is jax.ad_checkpoint.Saveable:
                return equation, None, negated(every), negated(every), []
            return equation, equation, negated(every), every, saved
        part = part_of(unknown, equation.params, [each.aval for each in operands])
        if part is None:
            return None, equation, every, every, saved
        inputs, outputs, params = part
        first = part_of_equation(equation, inputs, outputs, params)
        return first, equation, negated(outputs), every, saved

    KNOWN_PARTS[primitive] = known_part
    partial_eval.custom_partial_eval_rules[primitive] = on_tracers
    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = under_remat
