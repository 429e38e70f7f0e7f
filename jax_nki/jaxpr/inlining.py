"""The pass that inlines calls, and the substitution of equations on which other passes build."""

from collections.abc import Callable, Sequence

from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var, new_jaxpr_eqn, no_effects
from jax.extend.source_info_util import SourceInfo
from jax.interpreters import partial_eval

from jax_nki.jaxpr.calls import callee
from jax_nki.jaxpr.control_flow import LoopParams, cond_p, loop_p
from jax_nki.jaxpr.source_info import inherit
from jax_nki.jaxpr.tracing import Atom

Replace = Callable[[JaxprEqn], ClosedJaxpr | None]


def inline_calls(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """Inlines `jit`, `remat`, custom derivatives and other calls, and removes dead code."""
    return substitute(jaxpr, lambda _: None)


def substitute(
    jaxpr: ClosedJaxpr, replace: Replace, caller: SourceInfo | None = None
) -> ClosedJaxpr:
    """Puts the jaxpr `replace(equation)` in the place of each equation for which it is not None.

    This applies to the replacements too, and inside our loops and branches. Calls are inlined,
    dead code is removed, and constants become literals. Nothing is traced again, and
    every equation keeps its types and its source line, or takes the line of what it was inside.
    """
    equations: list[JaxprEqn] = []

    def splice(inner: ClosedJaxpr, operands: Sequence[Atom], at: SourceInfo | None) -> list[Atom]:
        constants = zip(inner.jaxpr.constvars, inner.consts, strict=True)
        atoms: dict[Var, Atom] = {each: Literal(value, each.aval) for each, value in constants}
        atoms.update(zip(inner.jaxpr.invars, operands, strict=True))

        def read(atom: Atom) -> Atom:
            return atom if isinstance(atom, Literal) else atoms[atom]

        used = [True] * len(inner.out_avals)
        for old in partial_eval.dce_jaxpr(inner.jaxpr, used, instantiate=True)[0].eqns:
            source = inherit(old.source_info, at)
            results = [Var(each.aval) for each in old.outvars]
            new = old.replace(list(map(read, old.invars)), results, source_info=source)
            atoms.update(zip(old.outvars, emit(new), strict=True))
        return list(map(read, inner.jaxpr.outvars))

    def emit(equation: JaxprEqn) -> Sequence[Atom]:
        source = equation.source_info
        if (replacement := callee(equation) or replace(equation)) is None:
            equations.append(map_bodies(equation, lambda body: substitute(body, replace, source)))
            return equation.outvars
        results = splice(replacement, equation.invars, source)
        for i, variable in enumerate(equation.outvars):
            if results[i].aval != variable.aval:  # It is weakly typed, or varies along other axes.
                copy = new_jaxpr_eqn([results[i]], [variable], lax.copy_p, {}, no_effects, source)
                equations.append(copy)
                results[i] = variable
        return results

    outputs = splice(jaxpr, jaxpr.jaxpr.invars, caller)
    flat = jaxpr.jaxpr.replace(constvars=[], eqns=equations, outvars=outputs)
    return ClosedJaxpr(flat, ())


def bodies(equation: JaxprEqn) -> Sequence[ClosedJaxpr]:
    """Returns the jaxprs in a `loop_p` or a `cond_p`: the only ones that stay nested."""
    if equation.primitive is loop_p:
        return LoopParams(**equation.params).jaxprs
    return equation.params["branches"] if equation.primitive is cond_p else ()


def map_bodies(equation: JaxprEqn, function: Callable[[ClosedJaxpr], ClosedJaxpr]) -> JaxprEqn:
    """Returns the equation with `function` applied to each of its `bodies`."""
    if not (mapped := tuple(map(function, bodies(equation)))):
        return equation
    is_cond = equation.primitive is cond_p
    new = {"branches": mapped} if is_cond else dict(zip(("body", "cond"), mapped, strict=False))
    return equation.replace(params=equation.params | new)
