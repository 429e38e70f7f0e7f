"""Runs a body again for a derivative, with the values and the effects that `lax` would have.

`lax` differentiates a body in one pass, in which each custom rule takes the place of its function
and each effect happens once. We run the body several times. So every run takes its values from
the rules, and only the first has the effects, apart from those that act on a derivative.
"""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters import ad, partial_eval

from jax_nki.codegen.lower.rules.lines import current_line
from jax_nki.ir.errors import KernelWarning
from jax_nki.ops.control.jaxprs import (
    CALLS_WITH_RULES,
    Mask,
    cached_on_jaxpr,
    equations,
    evaluate,
    jvp_of,
    merged,
    observable,
    picked,
    split,
    trace,
    types_of,
)
from jax_nki.ops.control.known import partially_evaluated
from jax_nki.ops.control.rewriting import Rewriter, bind
from jax_nki.ops.sharding import vary, varying_axes


def with_rules_applied(jaxpr: ClosedJaxpr, inputs: Mask) -> ClosedJaxpr:
    """The values that `jaxpr` computes, and their effects, when `inputs` have tangents."""
    return _split_jvp(jaxpr, tuple(inputs))[0] if _has_rules(jaxpr) else jaxpr


def tangent_effects(jaxpr: ClosedJaxpr, inputs: Mask) -> frozenset[Any]:
    """The effects that depend on the tangents of `inputs`. Only a custom rule can have any."""
    quiet = without_effects(jaxpr, keeps_rules=True)
    return _split_jvp(quiet, tuple(inputs))[1] if _has_rules(quiet) else frozenset()


def _has_rules(jaxpr: ClosedJaxpr) -> bool:
    return any(each.primitive.name in CALLS_WITH_RULES for each in equations(jaxpr.eqns))


@cached_on_jaxpr
def _split_jvp(jaxpr: ClosedJaxpr, inputs: Mask) -> tuple[ClosedJaxpr, frozenset[Any]]:
    """The part of the derivative that needs no tangents, and the effects of the rest."""
    jvp, count = jvp_of(jaxpr, inputs).jaxpr, len(jaxpr.out_avals)
    types, seed_types = split(jvp.in_avals, len(inputs))
    remaining: set[Any] = set()

    def primal(*point: Any) -> list[Any]:
        unknown = [False] * len(types) + [True] * len(seed_types)
        results, effects = partially_evaluated(jvp, unknown, point)
        remaining.update(observable(effects))
        del results[count:]
        if any(each is None for each in results):
            # A rule computes values and tangents in one operation. Any tangents give those values.
            zeros = map(ad.zeros_like_aval, seed_types)
            whole = evaluate(without_effects(jvp), *point, *zeros)[:count]
            results = [b if a is None else a for a, b in zip(results, whole, strict=True)]
        return list(map(vary, results, map(varying_axes, jaxpr.out_avals)))

    traced = trace(primal, types)
    live, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * count, instantiate=True)
    pruned = trace(functools.partial(jax.core.eval_jaxpr, live, traced.consts), types)
    return pruned, frozenset(remaining)


def replay_primal(jaxpr: ClosedJaxpr, inputs: Mask) -> ClosedJaxpr:
    """The values that `jaxpr` computes when `inputs` have tangents, with no effects."""
    return _as_replay(with_rules_applied(jaxpr, inputs))


def replay_jvp(
    jaxpr: ClosedJaxpr, point: Sequence[Any], inputs: Mask, outputs: Mask, seeds: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """All the results at `point`, and the tangents of `outputs`, from those of `inputs`."""
    step, primal = _replayed(jaxpr, point, inputs, outputs)
    moving = picked(inputs, point)
    if observable(primal.effects):  # They must be parted from those that act on tangents.
        linearize = functools.partial(jax.linearize, step, has_aux=True)
        _, push_forward, results = _replay(linearize, moving)
        return results, push_forward(*seeds)
    _, tangents, results = jax.jvp(step, moving, list(seeds), has_aux=True)
    return results, tangents


def replay_vjp(
    jaxpr: ClosedJaxpr, point: Sequence[Any], inputs: Mask, outputs: Mask, seeds: Sequence[Any]
) -> list[Any]:
    """The cotangents of `inputs` at `point`, from those of `outputs`."""
    step, primal = _replayed(jaxpr, point, inputs, outputs)
    forward: Callable[..., Any] = functools.partial(jax.vjp, step, has_aux=True)
    moving, is_plain = picked(inputs, point), _as_replay(primal) is primal
    _, pull_back, _ = forward(*moving) if is_plain else _replay(forward, moving)
    return list(pull_back(list(seeds)))


def _replayed(
    jaxpr: ClosedJaxpr, point: Sequence[Any], inputs: Mask, outputs: Mask
) -> tuple[Callable[..., Any], ClosedJaxpr]:
    """`jaxpr` as a function to differentiate, and the primal part of its derivative.

    The function has no effects outside custom rules. From the masked inputs it gives the masked
    outputs, and then all of them.
    """
    quiet = without_effects(jaxpr, keeps_rules=True)

    def step(*moving: Any) -> tuple[list[Any], list[Any]]:
        results = evaluate(quiet, *merged(inputs, moving, point))
        return picked(outputs, results), results

    return step, with_rules_applied(quiet, inputs)


def _replay(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """`function(*args)`, which may be any pytree, computed `_as_replay`."""
    trees = []

    def flat(*args: Any) -> list[Any]:
        leaves, tree = jax.tree.flatten(function(*args))
        trees.append(tree)
        return leaves

    results = evaluate(_as_replay(trace(flat, types_of(args))), *args)
    return jax.tree.unflatten(trees[0], results)


def _as_replay(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """`jaxpr` for a run other than the first: with no effects, even in a higher derivative."""
    quiet = without_effects(jaxpr)
    return _with_shared_cotangents(quiet) if _has_custom_vjp(quiet.eqns) else quiet


def _has_custom_vjp(outermost: Sequence[JaxprEqn]) -> bool:
    return any(each.primitive.name == "custom_vjp_call" for each in equations(outermost))


@cached_on_jaxpr
def _with_shared_cotangents(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    return trace(_SharingCotangents().function(jaxpr), jaxpr.in_avals)


class _SharingCotangents(Rewriter):
    """Minds each `custom_vjp` that the first derivative has left in a body.

    A second reverse pass gives each run of the body its own share of that call's cotangent. The
    results add up to `lax`'s only if the backward rule is linear, as a true derivative is.
    """

    def apply(self, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        apply = super().apply if _has_custom_vjp([equation]) else bind
        return apply(equation, operands)

    def evaluate_backward(
        self, jaxpr: ClosedJaxpr, residuals: list[Any], cotangents: list[Any]
    ) -> list[Any]:
        quiet = without_effects(jaxpr)
        if not _is_linear(quiet, len(residuals)):
            message = (
                "this derivative of a derivative of a jax_nki loop or branch applies a "
                "custom_vjp's backward rule to parts of a cotangent, and adds the results. The "
                "rule is not seen to be linear, and if it is not, the sum differs from lax's; "
                "have the forward rule compute its result without calling the custom_vjp"
            )
            warnings.warn_explicit(message, KernelWarning, *current_line())
        return evaluate(quiet, *residuals, *cotangents)


def _is_linear(jaxpr: ClosedJaxpr, fixed: int) -> bool:
    """Whether JAX can transpose `jaxpr` in all but its first `fixed` inputs."""

    def transpose(*args: Any) -> list[Any]:
        residuals, cotangents = split(args, fixed)
        linear = functools.partial(evaluate, jaxpr, *residuals)
        return list(jax.linear_transpose(linear, *cotangents)(linear(*cotangents)))

    try:
        trace(transpose, jaxpr.in_avals)
    except (AssertionError, NotImplementedError, TypeError, ValueError):
        return False
    return True


def without_effects(jaxpr: ClosedJaxpr, *, keeps_rules: bool = False) -> ClosedJaxpr:
    """`jaxpr` with no prints, checks or callbacks, except in custom rules if it `keeps_rules`."""
    return _silenced(jaxpr, keeps_rules) if observable(jaxpr.effects) else jaxpr


@cached_on_jaxpr
def _silenced(jaxpr: ClosedJaxpr, keeps_rules: bool) -> ClosedJaxpr:
    return trace(_Silencer(keeps_rules).function(jaxpr), jaxpr.in_avals)


@dataclasses.dataclass(frozen=True)
class _Silencer(Rewriter):
    keeps_rules: bool
    used: frozenset[int] = frozenset()  # The ids of the variables that the jaxpr reads.

    def evaluate(self, jaxpr: Any, *args: Any) -> list[Any]:
        inner = getattr(jaxpr, "jaxpr", jaxpr)
        read = (*(atom for each in inner.eqns for atom in each.invars), *inner.outvars)
        silencer = dataclasses.replace(self, used=frozenset(map(id, read)))
        return Rewriter.evaluate(silencer, jaxpr, *args)

    def apply(self, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        name = equation.primitive.name
        has_rules = name in CALLS_WITH_RULES
        if not observable(equation.effects) or (has_rules and self.keeps_rules):
            return bind(equation, operands)
        if name == "nki_tangent":
            return self.spell_out_tangent(equation, operands)
        if has_rules or any(jaxprs_in_params(equation.params)):
            return super().apply(equation, operands)
        if self.used.isdisjoint(map(id, equation.outvars)):
            return [None] * len(equation.outvars)
        message = (
            f"a derivative runs a jax_nki loop or branch again, and with it this {name}, whose "
            "result it needs; call that outside, or use jax.pure_callback if it may be repeated"
        )
        warnings.warn_explicit(message, KernelWarning, *current_line())
        return bind(equation, operands)
