"""The types of `cond_p`'s results, its meaning as a `lax.switch`, and its derivatives."""

import functools
from typing import Any

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Effect

from jax_nki import compat
from jax_nki.jaxpr.control_flow import Branches, Types, cond_p, switch
from jax_nki.jaxpr.masks import Mask, mask_not, mask_or, merge_by_mask, split
from jax_nki.jaxpr.tracing import Arrays, FlatFunction, evaluate
from jax_nki.jaxpr.varying import varying_axes, with_varying
from jax_nki.modes import Mode
from jax_nki.ops.control import lockstep, partial_eval, replay
from jax_nki.ops.control.analysis import effects_of, jvp_of
from jax_nki.ops.control.lax_forms import LAX_FORMS
from jax_nki.ops.control.tangent import Cotangents, TangentFlow, define_jvp
from jax_nki.ops.sharding import refuse_unreduced


def as_functions(branches: Branches) -> list[FlatFunction]:
    return [functools.partial(evaluate, branch) for branch in branches]


@cond_p.def_effectful_abstract_eval
def _abstract_eval(
    *operands: ShapedArray, branches: Branches, **_: object
) -> tuple[Types, frozenset[Effect]]:
    refuse_unreduced("a jax_nki branch", [*operands, *branches[0].out_avals])
    # As in `lax`, the first branch says which results are weakly typed.
    results = [with_varying(aval, varying_axes(operands[0])) for aval in branches[0].out_avals]
    return results, effects_of(branches)


def select_from_all(index: Array, *operands: Array, branches: Branches) -> Arrays:
    """Runs every branch in full, and keeps the results of one."""
    results = zip(*(evaluate(branch, *operands) for branch in branches), strict=True)
    return [compat.select_n(index, *cases) for cases in results]


def _as_lax(index: Array, *operands: Array, branches: Branches, **_: object) -> Arrays:
    return list(lax.switch(index, as_functions(branches), *operands))


def reference(index: Array, *operands: Array, branches: Branches, **_: object) -> Arrays:
    """Runs the branch with `lax`, in a way that leaves no device of a mesh waiting."""
    may_diverge = lockstep.divergent_axes(jax.typeof(index), branches)
    return (select_from_all if may_diverge else _as_lax)(index, *operands, branches=branches)


def _tangent_flow(nonzero: Mask, *, branches: Branches, **_: object) -> TangentFlow:
    jvps = [jvp_of(branch, nonzero[1:]) for branch in branches]
    return TangentFlow(
        nonzero,
        mask_or(*(jvp.outputs for jvp in jvps)),
        lambda used: [False, *mask_or(*(jvp.inputs_needed(used) for jvp in jvps))],
        frozenset().union(*(replay.tangent_effects(branch, nonzero[1:]) for branch in branches)),
    )


def _primal(
    primals: Arrays, inputs: Mask, *, branches: Branches, mode: Mode, **_: object
) -> Arrays:
    first_runs = tuple(replay.with_rules_applied(branch, inputs[1:]) for branch in branches)
    if first_runs == branches:
        return list(cond_p.bind(*primals, branches=branches, mode=mode))
    return switch(primals[0], as_functions(first_runs), primals[1:], mode)


def _forward(primals: Arrays, seeds: Arrays, inputs: Mask, outputs: Mask, **params: Any) -> Arrays:
    index, *operands = primals

    def derivative(branch: ClosedJaxpr, *args: Array) -> Arrays:
        point, seeds = split(args, len(operands))
        return replay.replay_jvp(branch, point, inputs[1:], outputs, seeds)[1]

    functions = [functools.partial(derivative, each) for each in params["branches"]]
    return switch(index, functions, operands + seeds, params["mode"])


def _transposed(
    primals: Arrays, cotangents: Cotangents, inputs: Mask, outputs: Mask, **params: Any
) -> Arrays:
    index, *operands = primals
    live = merge_by_mask(outputs, [each is not None for each in cotangents], outputs)

    def pull_back(branch: ClosedJaxpr, *args: Array) -> Arrays:
        point, seeds = split(args, len(operands))
        return replay.replay_vjp(branch, point, inputs[1:], live, seeds)

    functions = [functools.partial(pull_back, each) for each in params["branches"]]
    given = [each for each in cotangents if each is not None]
    return switch(index, functions, operands + given, params["mode"])


def _known_part(
    unknown: Mask, *, branches: Branches, mode: Mode, **_: object
) -> partial_eval.KnownPart | None:
    outputs = mask_not(mask_or(*(partial_eval.unknown_outputs(b, unknown[1:]) for b in branches)))
    if not any(outputs):
        return None
    known = tuple(partial_eval.known_jaxpr(branch, unknown[1:], outputs) for branch in branches)
    return partial_eval.KnownPart(mask_not(unknown), outputs, {"branches": known, "mode": mode})


LAX_FORMS[cond_p] = _as_lax
partial_eval.define_partial_eval(cond_p, _known_part)
define_jvp(cond_p, _tangent_flow, _primal, _forward, _transposed)
