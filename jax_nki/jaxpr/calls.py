"""Looks inside the equations that call other jaxprs."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

from jax_nki import compat
from jax_nki.jaxpr.masks import split
from jax_nki.jaxpr.tracing import Arrays, evaluate, trace_replacement

# The calls that carry their own rules for differentiation or batching.
CUSTOM_CALLS = {"custom_jvp_call", "custom_vjp_call", "custom_vmap_call", compat.HIGH_LEVEL_CALL}


class CallPrimitive(compat.LowLevelPrimitive):
    """A primitive of ours that computes what a jaxpr does, but has transformation rules of its own.

    Subclass it so that the passes can see inside the primitive without knowing its parameters.
    """

    def callee(self, equation: JaxprEqn) -> ClosedJaxpr:
        """Returns the jaxpr that may be inlined in the equation's place."""
        return equation.params["jaxpr"]

    def untraced_sources(self, equation: JaxprEqn) -> Sequence[Jaxpr]:
        """If the callee is traced only on demand, returns the jaxprs that it is derived from."""
        return ()

    def interpret(
        self, equation: JaxprEqn, operands: Arrays, run: Callable[..., Arrays], retypes: bool
    ) -> Sequence[Array]:
        """Applies the equation for an `Interpreter`, whose `evaluate` method is `run`.

        If it `retypes`, the operands may vary along more mesh axes than the equation's do.
        """
        raise NotImplementedError


def callee(equation: JaxprEqn) -> ClosedJaxpr | None:
    """Returns the jaxpr that computes a call's results from its operands, or None for no call."""
    primitive, params = equation.primitive, equation.params
    if isinstance(primitive, CallPrimitive):
        return primitive.callee(equation)
    if primitive.name not in compat.CALL_PARAMETERS or compat.unknown_parameter(
        primitive.name, params
    ):
        return None
    if primitive.name != "custom_linear_solve":
        return compat.called_jaxpr(equation)

    def solve(*operands: Array) -> Arrays:
        _, _, consts, _, right_side = split(operands, *params["const_lengths"])
        return evaluate(params["jaxprs"].solve, *consts, *right_side)

    return trace_replacement(equation, solve)


def untraced_sources(equation: JaxprEqn) -> Sequence[Jaxpr]:
    primitive = equation.primitive
    return primitive.untraced_sources(equation) if isinstance(primitive, CallPrimitive) else ()


def all_equations(outermost: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """Yields these equations, and those inside them at any depth."""
    for equation in outermost:
        yield equation
        for inner in (*jaxprs_in_params(equation.params), *untraced_sources(equation)):
            yield from all_equations(inner.eqns)
