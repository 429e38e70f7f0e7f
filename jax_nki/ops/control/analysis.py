"""Questions that the rules of loops and branches ask about a jaxpr, or about JAX's settings."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, Effect, Jaxpr
from jax.interpreters import partial_eval

from jax_nki.compat import is_named_axis_effect, is_ref_effect
from jax_nki.jaxpr.calls import all_equations
from jax_nki.jaxpr.lanes import AxisData
from jax_nki.jaxpr.masks import Mask, compress, merge_by_mask, split
from jax_nki.jaxpr.tracing import Arrays, cached_on_jaxpr, evaluate, trace
from jax_nki.jaxpr.varying import manual_axes
from jax_nki.ops.communication import axes_of


def checks_floats() -> bool:
    """Whether JAX raises on a NaN or an infinity in any result, even one that nothing reads."""
    return bool(jax.debug_nans.value or jax.debug_infs.value)


def runs_in_python(*values: object) -> bool:
    """Whether `jax.disable_jit` is in force, and all these values are concrete."""
    tracers = (each for each in values if isinstance(each, jax.core.Tracer))
    is_disabled = getattr(jax.config, "jax_disable_jit")  # noqa: B009 (mypy cannot see the options)
    return is_disabled and all(each.to_concrete_value() is not None for each in tracers)


def is_inexact(x: Array | jax.core.ShapedArray) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def named_axes(jaxprs: Iterable[Jaxpr | ClosedJaxpr]) -> set[Hashable]:
    equations = (each for jaxpr in jaxprs for each in all_equations(jaxpr.eqns))
    return {axis for each in equations for axis in axes_of(each) if not isinstance(axis, int)}


def lanes_are_independent(jaxprs: Iterable[ClosedJaxpr], axis: AxisData) -> bool:
    """Whether no collective reads across the lanes of this or any other `vmap`.

    Only then may a lane be predicated, since another lane would see what it had left out.
    """
    named = named_axes(jaxprs)
    return axis.name not in named and named <= set(manual_axes())


def effects_of(jaxprs: Iterable[ClosedJaxpr]) -> frozenset[Effect]:
    """Returns the jaxprs' effects, except for the use of a named axis, which `vmap` may bind."""
    effects = [effect for jaxpr in jaxprs for effect in jaxpr.effects]
    if any(map(is_ref_effect, effects)):
        raise TypeError(
            "a jax_nki loop or branch cannot use a jax.Ref; pass its value in as an array, and "
            "return the new one"
        )
    return observable(effects)


def observable(effects: Iterable[Effect]) -> frozenset[Effect]:
    """Keeps the effects that a user would notice if they happened twice."""
    return frozenset(e for e in effects if not (is_named_axis_effect(e) or is_ref_effect(e)))


class Jvp(NamedTuple):
    """A jaxpr's forward derivative, when the masked `inputs` have tangents.

    Attributes:
      jaxpr: Maps all the inputs and then those tangents to all the outputs and then their tangents.
      outputs: The outputs whose tangent is not a symbolic zero. `jaxpr` returns only theirs.
    """

    jaxpr: ClosedJaxpr
    inputs: Mask
    outputs: Mask

    def inputs_needed(self, wanted: Mask) -> list[bool]:
        """Finds the inputs whose tangents are needed for the tangents of the `wanted` outputs."""
        results = [False] * len(wanted) + compress(self.outputs, wanted)
        _, used = partial_eval.dce_jaxpr(self.jaxpr.jaxpr, results)
        return merge_by_mask(self.inputs, used[len(self.inputs) :], self.inputs)


def jvp_of(jaxpr: ClosedJaxpr, inputs: Mask) -> Jvp:
    return _jvp_of(jaxpr, tuple(inputs))


@cached_on_jaxpr
def _jvp_of(jaxpr: ClosedJaxpr, inputs: Mask) -> Jvp:
    types, outputs = list(jaxpr.in_avals), [False] * len(jaxpr.out_avals)
    # `jax.jvp` hides which tangents are symbolic zeros, but a custom rule is told.
    identity = jax.custom_jvp(lambda *results: results)

    def record_nonzeros(results: tuple, tangents: tuple) -> tuple[tuple, tuple]:
        pairs = zip(tangents, jaxpr.out_avals, strict=True)
        outputs[:] = (type(each) is not SymbolicZero and is_inexact(aval) for each, aval in pairs)
        return results, tangents

    identity.defjvp(record_nonzeros, symbolic_zeros=True)

    def differentiate(*args: Array) -> Arrays:
        point, seeds = split(args, len(types))
        step = lambda *xs: identity(*evaluate(jaxpr, *merge_by_mask(inputs, xs, point)))  # noqa: E731
        results, tangents = jax.jvp(step, compress(inputs, point), seeds)
        return [*results, *compress(outputs, tangents)]

    seed_types = [aval.to_tangent_aval() for aval in compress(inputs, types)]
    return Jvp(trace(differentiate, types + seed_types), inputs, outputs)
