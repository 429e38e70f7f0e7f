"""Runs a step or a branch for one lane of a `vmap`, which may be idle and want none of it.

An idle lane's operands may be anything, so it must not keep an inner loop going. And where a step
only updates part of an array, an idle lane writes the old values back, which saves selecting
between two copies of the whole. Nothing here is differentiated; `apart` sees to that.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jax_nki.backends.world import World
from jax_nki.codegen.lower.parameters import unknown_parameter
from jax_nki.codegen.lower.registry import RULES
from jax_nki.codegen.lower.rules.calls import scan_counts, solver_operands
from jax_nki.codegen.lower.rules.updates import Chain, update_if, updates_in
from jax_nki.ops.control.branch import switch
from jax_nki.ops.control.jaxprs import equations, named_axes, split
from jax_nki.ops.control.lax_loops import while_parts
from jax_nki.ops.control.loop import Loop, Values
from jax_nki.ops.control.rewriting import Rewriter, bind
from jax_nki.ops.sharding import varying_axes


def may_idle(jaxprs: Iterable[ClosedJaxpr], axis: Any) -> bool:
    """Not if lanes of this or any `vmap` read each other, and so would see what one left out."""
    named = {each for each in named_axes(jaxprs) if not isinstance(each, int)}
    return axis.name not in named and named <= set(World.current().manual)


def evaluate_if(active: Any, jaxpr: ClosedJaxpr, args: Values, kept: Iterable[Chain]) -> Values:
    """The results. Unless `active`, those of `kept` are their sources, and the rest are junk."""
    updates = updates_in(kept)
    axes = varying_axes(jax.typeof(active)) if updates or _has_loop(jaxpr.eqns) else frozenset()
    return _OnlyIf(active, updates, axes=axes).evaluate(jaxpr, *args)


def _has_loop(outermost: Iterable[JaxprEqn]) -> bool:
    names = ("nki_loop", "while")
    return any(
        each.primitive.name in names or getattr(each.params.get("linear"), "name", "") in names
        for each in equations(outermost)
    )


@jax.custom_batching.custom_vmap
def _gated(active: Any, decision: Any) -> Any:
    """A loop's count or condition, or zero for an idle lane."""
    return jnp.where(active, decision, jnp.zeros_like(decision))


@_gated.def_vmap
def _gate_lanes(_: int, mapped: list[bool], active: Any, decision: Any) -> Any:
    # Lanes that agree stay in step, which is cheaper.
    return _gated.fun(active if mapped[1] else active.any(), decision), mapped[1]


@dataclasses.dataclass(frozen=True, eq=False)
class _OnlyIf(Rewriter):
    active: Any
    updates: frozenset[Any]

    def apply(self, equation: JaxprEqn, operands: Values) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        if not self.updates.isdisjoint(equation.outvars):
            return update_if(equation, self.active, *operands)
        inside = (variable for each in equations([equation]) for variable in each.outvars)
        is_plain = self.updates.isdisjoint(inside) and not _has_loop([equation])
        # A `custom_vmap` rule says what the lanes do, and rebuilding would lose a new parameter.
        is_new = not name.startswith("nki_") and unknown_parameter(name, params)
        if is_plain or is_new or name == "custom_vmap_call":
            plain = Rewriter(axes=self.axes)
            return plain.apply(equation, operands) if self.axes else bind(equation, operands)
        if name == "nki_loop":
            return self._loop(Loop(**params), operands, isinstance(equation.invars[0], Literal))
        if name == "while":
            test, step, init = while_parts(self, operands, params)
            return lax.while_loop(lambda carry: _gated(self.active, test(carry)), step, init)
        if name in ("nki_cond", "cond") and params.get("branches_platforms") is None:
            functions = [self.function(branch) for branch in params["branches"]]
            if name == "cond":
                return list(lax.switch(operands[0], functions, *operands[1:]))
            return switch(operands[0], functions, operands[1:], params["mode"])
        if name == "scan":
            return self._scan(equation, operands)
        if name == "nki_tangent":
            return self.spell_out_tangent(equation, operands)
        if name == "custom_linear_solve":
            return self.evaluate(params["jaxprs"].solve, *solver_operands(params, operands))
        if name in RULES and (inner := RULES[name].inner):  # A call.
            return self.evaluate(inner(equation)[0], *operands)
        return bind(equation, operands)

    def _loop(self, loop: Loop, operands: Values, is_constant: bool) -> Values:
        def body(k: Any, consts: Values, carry: Values, x: Values) -> Any:
            return split(self.evaluate(loop.body, k, *consts, *carry, *x), loop.num_carry)

        def cond(consts: Values, carry: Values) -> Any:
            return _gated(self.active, self.evaluate(loop.cond, *consts, *carry)[0])

        (count,), consts, carry, xs = loop.operands(operands)
        count = count if is_constant else _gated(self.active, count)
        steps, carry, ys = loop.run(body, cond, count, consts, carry, xs)
        return steps + carry + ys

    def _scan(self, equation: JaxprEqn, operands: Values) -> Values:
        params = equation.params
        consts, init, xs = split(operands, *scan_counts(equation))

        def step(carry: Values, x: Values) -> Any:
            return split(self.evaluate(params["jaxpr"], *consts, *carry, *x), len(init))

        options = {key: params[key] for key in ("length", "reverse", "unroll")}
        carry, ys = lax.scan(step, init, xs, **options)
        return [*carry, *ys]
