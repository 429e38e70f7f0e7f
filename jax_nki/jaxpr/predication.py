"""Predication: runs code whether or not it is wanted, and makes it harmless when it is not.

`vmap` needs this when its lanes take different branches or numbers of trips, and the compiler
needs it for a `cond` inside a loop or a branch. A boolean, `active`, says whether the results are
wanted. When it is false the operands may be anything, so no inner loop may keep going, and an
in-place update must write the old values back. Predicated code is never differentiated.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jax_nki import compat
from jax_nki.jaxpr import control_flow
from jax_nki.jaxpr.calls import all_equations, callee, untraced_sources
from jax_nki.jaxpr.control_flow import Branches, LoopParams, cond_p, loop_p, switch
from jax_nki.jaxpr.inlining import map_bodies, substitute
from jax_nki.jaxpr.inplace_updates import Chains, shared_chains, update_if, updates_in
from jax_nki.jaxpr.interpreter import Interpreter
from jax_nki.jaxpr.masks import split
from jax_nki.jaxpr.tracing import Arrays, trace_replacement
from jax_nki.jaxpr.varying import manual_axes, tracked_axes, vary, varying_axes


class GuardedPrimitive(compat.LowLevelPrimitive):
    """A primitive that is unsafe to run on unwanted operands, so it is told when they are.

    Bind it with True as its first operand, which predication replaces with `active`.
    """


def predicate_nested_conds(
    jaxpr: ClosedJaxpr, should_skip: Callable[[JaxprEqn], bool]
) -> ClosedJaxpr:
    """The pass that predicates each `cond_p` inside a loop or a branch, unless it `should_skip`."""

    def replace(equation: JaxprEqn) -> ClosedJaxpr | None:
        if equation.primitive is not cond_p or should_skip(equation):
            return None
        run = functools.partial(predicated_switch, branches=equation.params["branches"])
        return trace_replacement(equation, run)

    equations = [map_bodies(each, lambda body: substitute(body, replace)) for each in jaxpr.eqns]
    return ClosedJaxpr(jaxpr.jaxpr.replace(eqns=equations), jaxpr.consts)


def predicated_switch(
    index: Array,
    *args: Array,
    branches: Branches,
    per_lane: bool = False,
    enclosing: Array | None = None,
) -> Arrays:
    """Runs every branch under predication, and returns the results of branch `index`.

    An array that the branches only update passes through each in turn, and needs no select.
    `enclosing` is the predicate of the code around the branches, if that is predicated too.
    """
    operands, chains = list(args), shared_chains(branches)
    results: Arrays = []
    for number, branch in enumerate(branches):
        taken = index == number
        active = taken if enclosing is None else enclosing & taken
        earlier, results = results, evaluate_if(active, branch, operands, chains, per_lane)
        for position, result in enumerate(results):
            if position in chains:
                operands[chains[position].source] = result
            elif earlier:
                results[position] = compat.select_n(taken, earlier[position], result)
    return [vary(result, varying_axes(jax.typeof(index))) for result in results]


def evaluate_if(
    active: Array, jaxpr: ClosedJaxpr, args: Arrays, chains: Chains, per_lane: bool
) -> Arrays:
    """Evaluates `jaxpr` under the predicate `active`.

    If that is false, the results in `chains` equal their sources, and the rest are meaningless.
    `per_lane` says that `vmap` will batch the predicate, so that other lanes may keep a loop going.
    """
    updates = updates_in(chains.values())
    if not per_lane:  # The compiler's jaxprs do not track what varies, so let everything vary.
        axes = tracked_axes(manual_axes())
    elif updates or _needs_guard(jaxpr.eqns):
        axes = varying_axes(jax.typeof(active))
    else:
        axes = frozenset()
    return _Predicator(active, updates, per_lane, axes=axes).evaluate(jaxpr, *args)


def _needs_guard(outermost: Iterable[JaxprEqn]) -> bool:
    """Whether these equations have a guarded primitive, a loop, or code that may turn out to."""
    return any(
        each.primitive.name in (loop_p.name, "while")
        or isinstance(each.primitive, GuardedPrimitive)
        or untraced_sources(each)
        for each in all_equations(outermost)
    )


@jax.custom_batching.custom_vmap
def _zero_unless(active: Array, decision: Array) -> Array:
    """Guards a loop's trip count or condition."""
    return jnp.where(active, decision, jnp.zeros_like(decision))


@_zero_unless.def_vmap
def _batch_guard(_: int, mapped: list[bool], active: Array, decision: Array) -> tuple[Array, bool]:
    # A decision that the lanes share stays shared, because such a loop needs no masking.
    return _zero_unless.fun(active if mapped[1] else active.any(), decision), mapped[1]


@dataclasses.dataclass(frozen=True, eq=False)
class _Predicator(Interpreter):
    active: Array
    updates: frozenset[Var]
    per_lane: bool

    def apply(self, equation: JaxprEqn, operands: Arrays) -> Sequence[Array]:
        primitive, params = equation.primitive, equation.params
        if not self.updates.isdisjoint(equation.outvars):
            return update_if(equation, self.active, *operands)
        if isinstance(primitive, GuardedPrimitive):
            return compat.bind(equation, [self.active, *operands[1:]])
        if self._leaves_unchanged(equation):
            retype = Interpreter(axes=self.axes).apply if self.axes else compat.bind
            return retype(equation, operands)
        if primitive is loop_p:
            return self._loop(equation, operands)
        if primitive is cond_p and not self.per_lane:
            return predicated_switch(*operands, branches=params["branches"], enclosing=self.active)
        if primitive.name in (cond_p.name, "cond") and params.get("branches_platforms") is None:
            functions = [self.function(branch) for branch in params["branches"]]
            if primitive is cond_p:
                return switch(operands[0], functions, operands[1:], params["mode"])
            return lax.switch(operands[0], functions, *operands[1:])
        if primitive.name == "while":
            test, step, init = control_flow.while_loop_arguments(self.evaluate, operands, params)
            return lax.while_loop(lambda carry: _zero_unless(self.active, test(carry)), step, init)
        if primitive.name == "scan":
            return self._scan(equation, operands)
        inner = callee(equation)
        return self.evaluate(inner, *operands) if inner else compat.bind(equation, operands)

    def _leaves_unchanged(self, equation: JaxprEqn) -> bool:
        name = equation.primitive.name
        # A `custom_vmap` says itself what the lanes do, and rebuilding would lose a new parameter.
        if name == "custom_vmap_call" or compat.unknown_parameter(name, equation.params):
            return True
        defined = (variable for each in all_equations([equation]) for variable in each.outvars)
        return self.updates.isdisjoint(defined) and not _needs_guard([equation])

    def _loop(self, equation: JaxprEqn, operands: Arrays) -> Arrays:
        loop = LoopParams(**equation.params)
        (count,), consts, carry, xs = loop.split_operands(operands)
        if not self.per_lane:  # A loop with no trips does nothing, so its body needs no guards.
            count = self.active if loop.cond else _zero_unless(self.active, count)
            return compat.bind(equation, [count, *operands[1:]])

        def body(k: Array, consts: Arrays, carry: Arrays, x: Arrays) -> list[Arrays]:
            return split(self.evaluate(loop.body, k, *consts, *carry, *x), loop.num_carry)

        def cond(consts: Arrays, carry: Arrays) -> Array:
            assert loop.cond is not None
            return _zero_unless(self.active, self.evaluate(loop.cond, *consts, *carry)[0])

        if not isinstance(equation.invars[0], Literal):
            count = _zero_unless(self.active, count)
        steps, carry, ys = loop.run_with(body, cond, count, consts, carry, xs)
        return steps + carry + ys

    def _scan(self, equation: JaxprEqn, operands: Arrays) -> Arrays:
        params = equation.params
        consts, init, xs = split(operands, *compat.scan_counts(equation))

        def step(carry: Arrays, x: Arrays) -> tuple[Arrays, Arrays]:
            carry, y = split(self.evaluate(params["jaxpr"], *consts, *carry, *x), len(init))
            return carry, y

        options = {key: params[key] for key in ("length", "reverse", "unroll")}
        carry, ys = lax.scan(step, init, xs, **options)
        return [*carry, *ys]
