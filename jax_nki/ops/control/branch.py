"""`cond_p`: runs one of several jaxprs of the same signature, chosen by an index in range."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr

from jax_nki.modes import Mode
from jax_nki.ops import sharding
from jax_nki.ops.control import lockstep
from jax_nki.ops.control.jaxprs import (
    Flat,
    Mask,
    effects_of,
    either,
    evaluate,
    jvp_of,
    merged,
    picked,
    split,
    trace,
    types_of,
    with_varying,
)
from jax_nki.ops.control.known import (
    Part,
    define_partial_eval,
    known_jaxpr,
    negated,
    unknown_outputs,
)
from jax_nki.ops.control.primitive import ControlPrimitive
from jax_nki.ops.control.replay import replay_jvp, replay_vjp, tangent_effects, with_rules_applied
from jax_nki.ops.control.tangent import Dependence, define_jvp
from jax_nki.ops.sharding import vary, varying_axes

cond_p = ControlPrimitive("nki_cond")

Branches = tuple[ClosedJaxpr, ...]


def captured_by(jaxprs: Sequence[ClosedJaxpr]) -> tuple[list[Any], tuple[tuple[int, ...], ...]]:
    """The jaxprs' constants, each once, and the places among those of each jaxpr's own."""
    captured = {id(const): const for jaxpr in jaxprs for const in jaxpr.consts}
    place = {key: position for position, key in enumerate(captured)}
    places = tuple(tuple(place[id(const)] for const in jaxpr.consts) for jaxpr in jaxprs)
    return list(captured.values()), places


def unify(jaxprs: Sequence[ClosedJaxpr]) -> tuple[Branches, list[Any]]:
    """Branches that take all the jaxprs' constants first and give the same types; the constants."""
    captured, places = captured_by(jaxprs)
    results = list(zip(*(jaxpr.out_avals for jaxpr in jaxprs), strict=True))
    axes = [varying_axes(*avals) for avals in results]

    def branch(position: int, *args: Any) -> list[Any]:
        consts = [args[place] for place in places[position]]
        values = evaluate(jaxprs[position], *args[len(captured) :], consts=consts)
        return list(map(vary, values, axes))

    if not captured and not any(axes):
        return tuple(jaxprs), []
    types = types_of(captured) + list(jaxprs[0].in_avals)
    return tuple(trace(functools.partial(branch, i), types) for i in range(len(jaxprs))), captured


def switch(index: Any, functions: Sequence[Flat], operands: Sequence[Any], mode: Mode) -> list[Any]:
    branches, captured = unify([trace(function, types_of(operands)) for function in functions])
    results: list[Any] = cond_p.bind(index, *captured, *operands, branches=branches, mode=mode)
    return results


def as_functions(branches: Branches) -> list[Flat]:
    return [functools.partial(evaluate, branch) for branch in branches]


@cond_p.def_effectful_abstract_eval
def _abstract_eval(index: Any, *operands: Any, branches: Branches, **_: Any) -> Any:
    sharding.refuse_sharded("jax_nki.cond", (index, *operands))
    # As in `lax`, the first branch says which results are weakly typed.
    results = [with_varying(aval, varying_axes(index)) for aval in branches[0].out_avals]
    return results, effects_of(branches)


def selected(index: Any, *operands: Any, branches: Branches) -> list[Any]:
    """Runs every branch, and keeps the results of one."""
    results = zip(*(evaluate(branch, *operands) for branch in branches), strict=True)
    return [lax.select_n(index, *cases) for cases in results]


def _as_lax(index: Any, *operands: Any, branches: Branches, **_: Any) -> list[Any]:
    return list(lax.switch(index, as_functions(branches), *operands))


def reference(index: Any, *operands: Any, branches: Branches, **_: Any) -> list[Any]:
    may_part = lockstep.parting_axes(jax.typeof(index), branches)
    return (selected if may_part else _as_lax)(index, *operands, branches=branches)


def _dependence(moving: Mask, *, branches: Branches, **_: Any) -> Dependence:
    jvps = [jvp_of(branch, moving[1:]) for branch in branches]
    return Dependence(
        moving,
        functools.reduce(either, (jvp.outputs for jvp in jvps)),
        lambda used: [False, *functools.reduce(either, (jvp.reaching(used) for jvp in jvps))],
        frozenset().union(*(tangent_effects(branch, moving[1:]) for branch in branches)),
    )


def _primal(primals: Any, inputs: Mask, *, branches: Branches, mode: Mode, **_: Any) -> list[Any]:
    ruled = tuple(with_rules_applied(branch, inputs[1:]) for branch in branches)
    if ruled == branches:
        return list(cond_p.bind(*primals, branches=branches, mode=mode))
    return switch(primals[0], as_functions(ruled), primals[1:], mode)


def _forward(primals: Any, seeds: Any, inputs: Mask, outputs: Mask, **params: Any) -> list[Any]:
    index, *operands = primals

    def derivative(branch: ClosedJaxpr, *args: Any) -> Any:
        point, seeds = split(args, len(operands))
        return replay_jvp(branch, point, inputs[1:], outputs, seeds)[1]

    functions = [functools.partial(derivative, each) for each in params["branches"]]
    return switch(index, functions, operands + seeds, params["mode"])


def _transposed(
    primals: Any, cotangents: Any, inputs: Mask, outputs: Mask, **params: Any
) -> list[Any]:
    index, *operands = primals
    given = [cotangent is not None for cotangent in cotangents]
    live = merged(outputs, given, outputs)

    def pull_back(branch: ClosedJaxpr, *args: Any) -> Any:
        point, seeds = split(args, len(operands))
        return replay_vjp(branch, point, inputs[1:], live, seeds)

    functions = [functools.partial(pull_back, each) for each in params["branches"]]
    return switch(index, functions, operands + picked(given, cotangents), params["mode"])


def _known_part(unknown: Mask, *, branches: Branches, mode: Mode, **_: Any) -> Part:
    outputs = negated(functools.reduce(either, (unknown_outputs(b, unknown[1:]) for b in branches)))
    if not any(outputs):
        return None
    known = tuple(known_jaxpr(branch, unknown[1:], outputs) for branch in branches)
    return negated(unknown), outputs, {"branches": known, "mode": mode}


cond_p.as_lax = _as_lax
define_partial_eval(cond_p, _known_part)
define_jvp(cond_p, _dependence, _primal, _forward, _transposed)
