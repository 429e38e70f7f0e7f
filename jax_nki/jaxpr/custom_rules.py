"""Lets an `Interpreter` reach into the rules of `custom_jvp`, `custom_vjp` and `custom_vmap`.

Such a rule is a Python function that JAX traces only when it is needed. So each call is wrapped in
a new one, whose rule transforms the original call, traces that, and interprets the result.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax import Array
from jax.core import ShapedArray
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.interpreters import ad

from jax_nki.compat import HIGH_LEVEL_CALL, bind, called_jaxpr
from jax_nki.jaxpr.masks import Mask, compress, merge_by_mask, split
from jax_nki.jaxpr.tracing import Arrays, FlatFunction, avals_of, types_of


class _Interpreter(Protocol):
    def trace(self, function: FlatFunction, types: Sequence[ShapedArray]) -> ClosedJaxpr: ...
    def function(self, jaxpr: ClosedJaxpr) -> FlatFunction: ...
    def evaluate_backward(
        self, jaxpr: ClosedJaxpr, saved: Arrays, cotangents: Arrays
    ) -> Arrays: ...


def _of_perturbed(equation: JaxprEqn, perturbed: Mask, point: Sequence[Array]) -> FlatFunction:
    """Returns the original call as a function of only the operands that are differentiated."""
    return lambda *xs: bind(equation, merge_by_mask(perturbed, xs, point))


def _custom_jvp(interpreter: _Interpreter, equation: JaxprEqn) -> FlatFunction:
    function, types = interpreter.function(called_jaxpr(equation)), avals_of(equation.invars)
    call = jax.custom_jvp(lambda *args: function(*args))

    def rule(primals: Arrays, tangents: Arrays) -> Any:
        nonzero = [type(tangent) is not SymbolicZero for tangent in tangents]

        def original(*args: Array) -> Arrays:
            point, seeds = split(args, len(types))
            of_perturbed = _of_perturbed(equation, nonzero, point)
            results, derivatives = jax.jvp(of_perturbed, compress(nonzero, point), seeds)
            return [*results, *derivatives]

        seed_types = [aval.to_tangent_aval() for aval in compress(nonzero, types)]
        jvp = interpreter.function(interpreter.trace(original, [*types, *seed_types]))
        return tuple(split(jvp(*primals, *compress(nonzero, tangents)), len(equation.outvars)))

    call.defjvp(rule, symbolic_zeros=True)
    return call


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class _Pullback:
    """The static part of the original call's pullback, passed from forward to backward rule."""

    perturbed: Mask
    tree: Any = None
    residual_types: Sequence[ShapedArray] = ()


def _custom_vjp(interpreter: _Interpreter, equation: JaxprEqn) -> FlatFunction:
    function = interpreter.function(called_jaxpr(equation))
    call = jax.custom_vjp(lambda *args: function(*args))

    def forward(*primals: CustomVJPPrimal) -> tuple[Arrays, tuple[_Pullback, Arrays]]:
        static = _Pullback([primal.perturbed for primal in primals])

        def original(*point: Array) -> Arrays:
            of_perturbed = _of_perturbed(equation, static.perturbed, point)
            results, pullback = jax.vjp(of_perturbed, *compress(static.perturbed, point))
            residuals, static.tree = jax.tree.flatten(pullback)
            static.residual_types = types_of(residuals)
            return [*results, *residuals]

        vjp = interpreter.function(interpreter.trace(original, avals_of(equation.invars)))
        results, residuals = split(vjp(*(each.value for each in primals)), len(equation.outvars))
        return results, (static, residuals)

    def backward(saved: tuple[_Pullback, Arrays], cotangents: Arrays) -> tuple[Array | None, ...]:
        static, residuals = saved
        types = [aval.to_tangent_aval() for aval in avals_of(equation.outvars)]
        nonzero = [type(each) is not SymbolicZero for each in cotangents]

        def original(*args: Array) -> Arrays:
            leaves, given = split(args, len(residuals))
            pullback = jax.tree.unflatten(static.tree, leaves)
            return pullback(merge_by_mask(nonzero, given, map(ad.zeros_like_aval, types)))

        jaxpr = interpreter.trace(original, [*static.residual_types, *compress(nonzero, types)])
        found = interpreter.evaluate_backward(jaxpr, residuals, compress(nonzero, cotangents))
        return tuple(merge_by_mask(static.perturbed, found))

    call.defvjp(forward, backward, symbolic_zeros=True)
    return call


def _custom_vmap(interpreter: _Interpreter, equation: JaxprEqn) -> FlatFunction:
    call = jax.custom_batching.custom_vmap(interpreter.function(called_jaxpr(equation)))

    @call.def_vmap
    def rule(size: int, mapped: list[bool], *operands: Array) -> tuple[Sequence[Array], Mask]:
        in_axes = tuple(0 if each else None for each in mapped)
        original = jax.vmap(lambda *xs: bind(equation, xs), in_axes, axis_size=size)
        batched = interpreter.function(interpreter.trace(original, types_of(operands)))
        return batched(*operands), [True] * len(equation.outvars)

    return call


WRAPPERS: dict[str, Callable[[_Interpreter, JaxprEqn], FlatFunction]] = {
    "custom_jvp_call": _custom_jvp,
    HIGH_LEVEL_CALL: _custom_jvp,  # It has derivatives of its own, as `lax.custom_root` does.
    "custom_vjp_call": _custom_vjp,
    "custom_vmap_call": _custom_vmap,
}
