"""Evaluates a jaxpr with some equations replaced, at any depth and in custom rules too."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jax_nki import compat
from jax_nki.jaxpr import custom_rules
from jax_nki.jaxpr.calls import CallPrimitive
from jax_nki.jaxpr.source_info import has_own_line
from jax_nki.jaxpr.tracing import Arrays, Atom, FlatFunction, avals_of, trace, types_of
from jax_nki.jaxpr.varying import Axes, manual_axes, tracked_axes, vary, varying_axes, with_varying


@dataclasses.dataclass(frozen=True, kw_only=True)
class Interpreter:
    """Binds each equation of a jaxpr again. A subclass replaces equations by overriding `apply`.

    Attributes:
      axes: Every value is retyped as varying along these mesh axes.
    """

    axes: Axes = frozenset()

    @classmethod
    def for_pass(cls, *args: Any) -> Self:
        """Makes an interpreter that types every value as varying along all `shard_map` axes.

        A pass can then mix values freely, since the compiler ignores what varies.
        """
        return cls(*args, axes=tracked_axes(manual_axes()))

    def retype(self, value: Array) -> Array:
        if not self.axes or jax.typeof(value).dtype == jax.dtypes.float0:
            return value
        return vary(value, self.axes)

    def trace(self, function: FlatFunction, types: Sequence[ShapedArray]) -> ClosedJaxpr:
        """Traces the user's Python code, whose jaxpr this will then evaluate."""
        return trace(function, types)

    def evaluate(self, jaxpr: Jaxpr | ClosedJaxpr, *args: Array) -> Arrays:
        closed = compat.as_closed(jaxpr)
        values = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
        values.update(zip(closed.jaxpr.invars, args, strict=True))

        def read(atom: Atom) -> Array:
            return self.retype(atom.val if isinstance(atom, Literal) else values[atom])

        for equation in closed.eqns:
            source = equation.source_info
            names = source_info_util.current_name_stack() + source.name_stack
            # An equation deep in JAX or another library keeps the line of the call that led to it.
            traceback = (
                source.traceback if has_own_line(source, source_info_util.current()) else None
            )
            with source_info_util.user_context(traceback, name_stack=names), equation.ctx.manager:
                operands = [read(each) for each in equation.invars]
                interpreter = self._widened_for(operands, avals_of(equation.invars))
                results = interpreter.apply(equation, list(map(interpreter.retype, operands)))
            values.update(zip(equation.outvars, results, strict=True))
        return [read(each) for each in closed.jaxpr.outvars]

    def evaluate_backward(self, jaxpr: ClosedJaxpr, saved: Arrays, cotangents: Arrays) -> Arrays:
        """Evaluates the backward rule of a `custom_vjp`."""
        return self.evaluate(jaxpr, *saved, *cotangents)

    def _widened_for(self, operands: Arrays, types: list[ShapedArray]) -> Interpreter:
        """Adds the axes along which an earlier replacement has made an operand vary."""
        pairs = zip(types_of(operands), types, strict=True)
        axes = self.axes.union(*(varying_axes(now) - varying_axes(was) for now, was in pairs))
        return self if axes == self.axes else dataclasses.replace(self, axes=axes)

    def function(self, jaxpr: Jaxpr | ClosedJaxpr) -> FlatFunction:
        return functools.partial(self.evaluate, jaxpr)

    def apply(self, equation: JaxprEqn, operands: Arrays) -> Sequence[Array]:
        """Binds one equation, after interpreting the jaxprs inside it."""
        primitive, params = equation.primitive, equation.params
        if primitive.name == "pvary":
            return [vary(operand, params["axes"]) for operand in operands]
        if isinstance(primitive, CallPrimitive):
            return primitive.interpret(equation, operands, self.evaluate, bool(self.axes))
        if primitive.name in custom_rules.WRAPPERS:
            return custom_rules.WRAPPERS[primitive.name](self, equation)(*operands)
        if primitive.name == "shard_map":
            return jax.shard_map(
                lambda *args: tuple(self.evaluate(params["jaxpr"], *args)),
                mesh=params["mesh"],
                in_specs=tuple(params["in_specs"]),
                out_specs=tuple(params["out_specs"]),
                axis_names=compat.shard_map_axes(params),
                check_vma=params["check_vma"],
            )(*operands)
        return compat.bind(equation.replace(params=self.retrace_params(params)), operands)

    def retrace(self, jaxpr: Jaxpr | ClosedJaxpr) -> Jaxpr | ClosedJaxpr:
        """Interprets an open or closed jaxpr into another of the same kind."""
        types = [with_varying(aval, self.axes) for aval in compat.as_closed(jaxpr).in_avals]
        closed = trace(self.function(jaxpr), types)
        return closed if isinstance(jaxpr, ClosedJaxpr) else closed.jaxpr

    def retrace_params(self, params: dict[str, Any]) -> dict[str, Any]:
        def retraced(value: object) -> object:
            if isinstance(value, ClosedJaxpr | Jaxpr):
                return self.retrace(value)
            if isinstance(value, tuple) and any(isinstance(each, ClosedJaxpr) for each in value):
                items: Any = map(retraced, value)
                return tuple(items) if type(value) is tuple else type(value)(*items)
            return value

        return {name: retraced(value) for name, value in params.items()}
