"""Re-evaluates a jaxpr with some equations replaced, at any depth and in derivative rules too."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jax_nki.codegen.lower.rules.calls import spelled_out
from jax_nki.codegen.lower.rules.lines import line_of
from jax_nki.ops.control.jaxprs import Flat, merged, picked, split, trace, types_of, with_varying
from jax_nki.ops.sharding import vary, varying_axes


def bind(equation: JaxprEqn, operands: Sequence[Any], params: Any = None) -> list[Any]:
    primitive = equation.primitive
    bound: Any = primitive.get_bind_params(equation.params if params is None else params)
    functions, bound = bound if isinstance(bound, tuple) else ((), bound)
    results = primitive.bind(*functions, *operands, **bound)
    return list(results) if primitive.multiple_results else [results]


def operand_types(equation: JaxprEqn) -> list[Any]:
    return [variable.aval for variable in equation.invars]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rewriter:
    """Evaluates jaxprs, with every value retyped as varying along `axes`.

    Subclasses replace equations by overriding `apply`.
    """

    axes: frozenset[Hashable] = frozenset()

    def adapt(self, value: Any) -> Any:
        if not self.axes or jax.typeof(value).dtype == jax.dtypes.float0:
            return value
        return vary(value, self.axes)

    def tracing(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which to trace Python code whose jaxpr this will evaluate."""
        return contextlib.nullcontext()

    def _trace(self, function: Flat, types: Sequence[Any]) -> ClosedJaxpr:
        with self.tracing():
            return trace(function, types)

    def evaluate(self, jaxpr: Any, *args: Any) -> list[Any]:
        inner = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip(inner.constvars, getattr(jaxpr, "consts", ()), strict=True))
        values.update(zip(inner.invars, args, strict=True))

        def read(variable: Any) -> Any:
            return self.adapt(variable.val if isinstance(variable, Literal) else values[variable])

        for equation in inner.eqns:
            source = equation.source_info
            names = source_info_util.current_name_stack() + source.name_stack
            # An equation deep in JAX's own code keeps the line of the call that led to it.
            traceback = source.traceback if line_of(equation) else None
            with source_info_util.user_context(traceback, name_stack=names), equation.ctx.manager:
                operands = [read(each) for each in equation.invars]
                rewriter = self._covering(operands, operand_types(equation))
                results = rewriter.apply(equation, list(map(rewriter.adapt, operands)))
            values.update(zip(equation.outvars, results, strict=True))
        return [read(each) for each in inner.outvars]

    def _covering(self, operands: list[Any], types: list[Any]) -> Rewriter:
        """A replacement may vary where the original did not, and then so must whatever uses it."""
        pairs = zip(types_of(operands), types, strict=True)
        axes = self.axes.union(*(varying_axes(now) - varying_axes(was) for now, was in pairs))
        return self if axes == self.axes else dataclasses.replace(self, axes=axes)

    def function(self, jaxpr: Any) -> Flat:
        return functools.partial(self.evaluate, jaxpr)

    def apply(self, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        name = equation.primitive.name
        if name == "pvary":
            return [vary(operand, equation.params["axes"]) for operand in operands]
        if name == "nki_tangent" and self.axes:  # Its types are fixed, so spell it out.
            return self.spell_out_tangent(equation, operands)
        if name == "nki_apart":
            return equation.params["lanes"].rewritten(self.function)(*operands)
        if name == "custom_jvp_call":
            return self._custom_jvp(equation, equation.params["call_jaxpr"])(*operands)
        if name == "call_hi_primitive":  # It has rules of its own, as `lax.custom_root` does.
            return self._custom_jvp(equation, spelled_out(equation))(*operands)
        if name == "custom_vjp_call":
            return self._custom_vjp(equation)(*operands)
        if name == "custom_vmap_call":
            return self._custom_vmap(equation)(*operands)
        if name == "shard_map":
            return self._shard_map(equation.params)(*operands)
        return bind(equation, operands, self.params(equation.params))

    def spell_out_tangent(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        linear = equation.params["linear"]
        forward = lambda *args: linear.forward(*split(args, linear.num_primals))  # noqa: E731
        return self.evaluate(trace(forward, operand_types(equation)), *operands)

    def params(self, params: dict[str, Any]) -> dict[str, Any]:
        return {name: self._param(value) for name, value in params.items()}

    def rewritten(self, jaxpr: Any) -> Any:
        """An open or closed jaxpr, rewritten as one of the same kind."""
        types = [with_varying(v.aval, self.axes) for v in getattr(jaxpr, "jaxpr", jaxpr).invars]
        closed = trace(self.function(jaxpr), types)
        return closed if isinstance(jaxpr, ClosedJaxpr) else closed.jaxpr

    def _param(self, value: Any) -> Any:
        if isinstance(value, ClosedJaxpr | Jaxpr):
            return self.rewritten(value)
        if isinstance(value, tuple) and any(isinstance(each, ClosedJaxpr) for each in value):
            items = map(self._param, value)
            return tuple(items) if type(value) is tuple else type(value)(*items)
        return value

    def _shard_map(self, params: dict[str, Any]) -> Flat:
        return jax.shard_map(
            lambda *args: tuple(self.evaluate(params["jaxpr"], *args)),
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=tuple(params["out_specs"]),
            axis_names=params.get("newly_manual_axes") or params.get("manual_axes", frozenset()),
            check_vma=params["check_vma"],
        )

    # A custom rule is Python, out of reach until it is needed. So the call is transformed as it
    # stands, when the time comes, and that jaxpr is rewritten.

    def _custom_jvp(self, equation: JaxprEqn, callee: Any) -> Flat:
        call = jax.custom_jvp(lambda *args: self.evaluate(callee, *args))
        types = operand_types(equation)

        def rule(primals: Any, tangents: Any) -> Any:
            moving = [type(tangent) is not SymbolicZero for tangent in tangents]

            def original(*args: Any) -> list[Any]:
                given, seeds = args[: len(types)], list(args[len(types) :])
                results, derivatives = jax.jvp(
                    lambda *xs: bind(equation, merged(moving, xs, given)),
                    picked(moving, given),
                    seeds,
                )
                return [*results, *derivatives]

            seed_types = [aval.to_tangent_aval() for aval in picked(moving, types)]
            jaxpr = self._trace(original, types + seed_types)
            both = self.evaluate(jaxpr, *primals, *picked(moving, tangents))
            return both[: len(both) // 2], both[len(both) // 2 :]

        call.defjvp(rule, symbolic_zeros=True)
        return call

    def _custom_vjp(self, equation: JaxprEqn) -> Flat:
        call = jax.custom_vjp(lambda *args: self.evaluate(equation.params["call_jaxpr"], *args))
        count = len(equation.outvars)

        def forward(*primals: Any) -> Any:
            moving = tuple(primal.perturbed for primal in primals)
            backward = _Backward(moving)

            def original(*given: Any) -> list[Any]:
                results, pullback = jax.vjp(
                    lambda *xs: bind(equation, merged(moving, xs, given)), *picked(moving, given)
                )
                residuals, backward.tree = jax.tree.flatten(pullback)
                backward.types = types_of(residuals)
                return [*results, *residuals]

            jaxpr = self._trace(original, operand_types(equation))
            both = self.evaluate(jaxpr, *(primal.value for primal in primals))
            return both[:count], (backward, both[count:])

        def pull_back(saved: Any, cotangents: Any) -> tuple[Any, ...]:
            backward, residuals = saved
            result_types = [variable.aval.to_tangent_aval() for variable in equation.outvars]
            given = [type(each) is not SymbolicZero for each in cotangents]

            def original(*args: Any) -> Any:
                pullback = jax.tree.unflatten(backward.tree, args[: len(residuals)])
                zeros = [jax.interpreters.ad.zeros_like_aval(aval) for aval in result_types]
                return pullback(merged(given, args[len(residuals) :], zeros))

            jaxpr = self._trace(original, backward.types + picked(given, result_types))
            found = self.evaluate_backward(jaxpr, residuals, picked(given, cotangents))
            return tuple(merged(backward.moving, found, [None] * len(backward.moving)))

        call.defvjp(forward, pull_back, symbolic_zeros=True)
        return call

    def evaluate_backward(
        self, jaxpr: ClosedJaxpr, residuals: list[Any], cotangents: list[Any]
    ) -> list[Any]:
        """Evaluates the backward rule of a `custom_vjp`."""
        return self.evaluate(jaxpr, *residuals, *cotangents)

    def _custom_vmap(self, equation: JaxprEqn) -> Flat:
        call = jax.custom_batching.custom_vmap(self.function(equation.params["call"]))

        def rule(size: int, mapped: list[bool], *operands: Any) -> Any:
            def original(*args: Any) -> Any:
                in_axes = tuple(0 if each else None for each in mapped)
                return jax.vmap(lambda *xs: bind(equation, xs), in_axes, axis_size=size)(*args)

            jaxpr = self._trace(original, types_of(operands))
            return self.evaluate(jaxpr, *operands), [True] * len(equation.outvars)

        call.def_vmap(rule)
        return call


@jax.tree_util.register_static
class _Backward:
    """What a rewritten `custom_vjp`'s backward rule needs to know of its forward rule."""

    def __init__(self, moving: tuple[bool, ...]) -> None:
        self.moving = moving
        self.tree: Any = None
        self.types: list[Any] = []
