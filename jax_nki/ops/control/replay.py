"""Replays a body for a derivative, with the values and the effects that `lax` would have.

`lax` differentiates a body in one pass, in which each custom rule takes the place of its function
and each effect happens once. We run the body several times. So every run must take its values from
the custom rules, and only the first may have effects, apart from those that depend on tangents.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Effect, Jaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters import ad, partial_eval

from jax_nki import compat
from jax_nki.ir.errors import KernelWarning
from jax_nki.jaxpr.calls import CUSTOM_CALLS, all_equations, callee, untraced_sources
from jax_nki.jaxpr.interpreter import Interpreter
from jax_nki.jaxpr.masks import Mask, compress, merge_by_mask, split
from jax_nki.jaxpr.source_info import current_line
from jax_nki.jaxpr.tracing import Arrays, cached_on_jaxpr, evaluate, trace, types_of
from jax_nki.jaxpr.varying import vary, varying_axes
from jax_nki.ops.control.analysis import jvp_of, observable
from jax_nki.ops.control.partial_eval import evaluate_known


def with_rules_applied(jaxpr: ClosedJaxpr, inputs: Mask) -> ClosedJaxpr:
    """Returns the primal half of `jaxpr`'s derivative, with its effects, for the first run."""
    return _split_jvp(jaxpr, tuple(inputs))[0] if _has_rules(jaxpr) else jaxpr


def tangent_effects(jaxpr: ClosedJaxpr, inputs: Mask) -> frozenset[Effect]:
    """Returns the effects that depend on the tangents of `inputs`. Only custom rules have any."""
    quiet = without_effects(jaxpr, keeps_rules=True)
    return _split_jvp(quiet, tuple(inputs))[1] if _has_rules(quiet) else frozenset()


def _has_rules(jaxpr: ClosedJaxpr) -> bool:
    return any(each.primitive.name in CUSTOM_CALLS for each in all_equations(jaxpr.eqns))


@cached_on_jaxpr
def _split_jvp(jaxpr: ClosedJaxpr, inputs: Mask) -> tuple[ClosedJaxpr, frozenset[Effect]]:
    """Returns the part of the derivative that needs no tangents, and the effects of the rest."""
    jvp, count = jvp_of(jaxpr, inputs).jaxpr, len(jaxpr.out_avals)
    types, seed_types = split(jvp.in_avals, len(inputs))
    remaining: set[Effect] = set()

    def primal(*point: Array) -> Arrays:
        unknown = [False] * len(types) + [True] * len(seed_types)
        results, effects = evaluate_known(jvp, unknown, point)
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
    """Returns the primal half of `jaxpr`'s derivative, without effects, for a later run."""
    return _as_replay(with_rules_applied(jaxpr, inputs))


def replay_jvp(
    jaxpr: ClosedJaxpr, point: Sequence[Array], inputs: Mask, outputs: Mask, seeds: Sequence[Array]
) -> tuple[Arrays, Arrays]:
    """Returns the results at `point` and the tangents of `outputs`, given those of `inputs`."""
    step, primal = _differentiable(jaxpr, point, inputs, outputs)
    perturbed = compress(inputs, point)
    if observable(primal.effects):  # Drop these, but keep the effects that depend on tangents.
        linearize = functools.partial(jax.linearize, step, has_aux=True)
        _, push_forward, results = _call_as_replay(linearize, perturbed)
        return results, push_forward(*seeds)
    _, tangents, results = jax.jvp(step, perturbed, list(seeds), has_aux=True)
    return results, tangents


def replay_vjp(
    jaxpr: ClosedJaxpr, point: Sequence[Array], inputs: Mask, outputs: Mask, seeds: Sequence[Array]
) -> Arrays:
    """Returns the cotangents of `inputs` at `point`, given `seeds`, the cotangents of `outputs`."""
    step, primal = _differentiable(jaxpr, point, inputs, outputs)
    forward: Callable[..., Any] = functools.partial(jax.vjp, step, has_aux=True)
    perturbed, is_plain = compress(inputs, point), _as_replay(primal) is primal
    _, pull_back, _ = forward(*perturbed) if is_plain else _call_as_replay(forward, perturbed)
    return list(pull_back(list(seeds)))


def _differentiable(
    jaxpr: ClosedJaxpr, point: Sequence[Array], inputs: Mask, outputs: Mask
) -> tuple[Callable[..., Any], ClosedJaxpr]:
    """Returns `jaxpr` as a function to differentiate, and the primal half of its derivative.

    The function has no effects outside custom rules. It takes the masked inputs, and returns the
    masked outputs, with all the outputs as auxiliary data.
    """
    quiet = without_effects(jaxpr, keeps_rules=True)

    def step(*perturbed: Array) -> tuple[Arrays, Arrays]:
        results = evaluate(quiet, *merge_by_mask(inputs, perturbed, point))
        return compress(outputs, results), results

    return step, with_rules_applied(quiet, inputs)


def _call_as_replay(function: Callable[..., Any], args: Sequence[Array]) -> Any:
    """Calls `function`, which may return any pytree, with `_as_replay` applied to its jaxpr."""
    trees = []

    def flat(*args: Array) -> Arrays:
        leaves, tree = jax.tree.flatten(function(*args))
        trees.append(tree)
        return leaves

    results = evaluate(_as_replay(trace(flat, types_of(args))), *args)
    return jax.tree.unflatten(trees[0], results)


def _as_replay(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """Prepares `jaxpr` for a later run, in which neither it nor its derivative has effects."""
    quiet = without_effects(jaxpr)
    return _with_linearity_checks(quiet) if _has_custom_vjp(quiet.eqns) else quiet


def _has_custom_vjp(outermost: Sequence[JaxprEqn]) -> bool:
    return any(each.primitive.name == "custom_vjp_call" for each in all_equations(outermost))


@cached_on_jaxpr
def _with_linearity_checks(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    return trace(_LinearityChecker().function(jaxpr), jaxpr.in_avals)


class _LinearityChecker(Interpreter):
    """Warns if a `custom_vjp` that remains after the first derivative has a nonlinear backward.

    A second reverse pass gives each run of the body its own share of that call's cotangent. The
    results add up to `lax`'s only if the backward rule is linear, as a true derivative is.
    """

    def apply(self, equation: JaxprEqn, operands: Arrays) -> Sequence[Array]:
        apply = super().apply if _has_custom_vjp([equation]) else compat.bind
        return apply(equation, operands)

    def evaluate_backward(self, jaxpr: ClosedJaxpr, saved: Arrays, cotangents: Arrays) -> Arrays:
        quiet = without_effects(jaxpr)
        if not _is_linear(quiet, len(saved)):
            message = (
                "this derivative of a derivative of a jax_nki loop or branch applies a "
                "custom_vjp's bwd function to parts of a cotangent, and adds the results. That "
                "function is not seen to be linear, and if it is not, the sum differs from lax's; "
                "have the fwd function compute its result without calling the custom_vjp"
            )
            warnings.warn_explicit(message, KernelWarning, *current_line())
        return evaluate(quiet, *saved, *cotangents)


def _is_linear(jaxpr: ClosedJaxpr, fixed: int) -> bool:
    """Whether JAX can transpose `jaxpr` in all but its first `fixed` inputs."""

    def transpose(*args: Array) -> Arrays:
        residuals, cotangents = split(args, fixed)
        linear = functools.partial(evaluate, jaxpr, *residuals)
        return list(jax.linear_transpose(linear, *cotangents)(linear(*cotangents)))

    try:
        trace(transpose, jaxpr.in_avals)
    except (AssertionError, NotImplementedError, TypeError, ValueError):
        return False
    return True


def without_effects(jaxpr: ClosedJaxpr, *, keeps_rules: bool = False) -> ClosedJaxpr:
    """Removes prints, checks and callbacks. With `keeps_rules`, those in custom rules stay."""
    return _silenced(jaxpr, keeps_rules) if observable(jaxpr.effects) else jaxpr


@cached_on_jaxpr
def _silenced(jaxpr: ClosedJaxpr, keeps_rules: bool) -> ClosedJaxpr:
    return trace(_Silencer(keeps_rules).function(jaxpr), jaxpr.in_avals)


@dataclasses.dataclass(frozen=True)
class _Silencer(Interpreter):
    """Skips each equation that has an effect, unless its results are used."""

    keeps_rules: bool
    used: frozenset[int] = frozenset()  # The ids of the variables that the jaxpr reads.

    def evaluate(self, jaxpr: Jaxpr | ClosedJaxpr, *args: Array) -> Arrays:
        inner = compat.as_closed(jaxpr).jaxpr
        read = (*(atom for each in inner.eqns for atom in each.invars), *inner.outvars)
        silencer = dataclasses.replace(self, used=frozenset(map(id, read)))
        return Interpreter.evaluate(silencer, jaxpr, *args)

    def apply(self, equation: JaxprEqn, operands: Arrays) -> Sequence[Any]:
        name = equation.primitive.name
        has_rules = name in CUSTOM_CALLS
        if not observable(equation.effects) or (has_rules and self.keeps_rules):
            return compat.bind(equation, operands)
        if untraced_sources(equation) and (inner := callee(equation)):
            return self.evaluate(inner, *operands)
        if has_rules or any(jaxprs_in_params(equation.params)):
            return super().apply(equation, operands)
        if self.used.isdisjoint(map(id, equation.outvars)):
            return [None] * len(equation.outvars)
        message = (
            f"a derivative runs a jax_nki loop or branch again, and with it this {name}, whose "
            "result it needs; call that outside, or use jax.pure_callback if it may be repeated"
        )
        warnings.warn_explicit(message, KernelWarning, *current_line())
        return compat.bind(equation, operands)
