"""Tracing flat functions, and asking what a transformation would do to them."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters import partial_eval

from jax_nki.ops.sharding import axis_names, result_type, vary, varying_axes

T = TypeVar("T")
Flat = Callable[..., Sequence[Any]]
Mask = Sequence[bool]

CALLS_WITH_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "call_hi_primitive")
_ON_REFS = ("ReadEffect", "WriteEffect", "AccumEffect", "InternalMutableArrayEffect")


def cached_on_jaxpr(function: Callable[..., T]) -> Callable[..., T]:
    """Caches a function of a jaxpr and hashable arguments, for as long as that jaxpr lives."""
    caches: weakref.WeakKeyDictionary[Any, dict[Any, T]] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def cached(jaxpr: Any, *args: Hashable) -> T:
        cache = caches.setdefault(jaxpr, {})
        if args not in cache:
            cache[args] = function(jaxpr, *args)
        return cache[args]

    return cached


def checks_floats() -> bool:
    """Whether JAX raises on a NaN or an infinity in any result, even one that nothing reads."""
    return bool(jax.debug_nans.value or jax.debug_infs.value)


def runs_in_python(*values: Any) -> bool:
    """Whether `jax.disable_jit` is in force, and Python can see all these values."""
    tracers = (each for each in values if isinstance(each, jax.core.Tracer))
    is_disabled = getattr(jax.config, "jax_disable_jit")  # noqa: B009 (mypy cannot see the options)
    return is_disabled and all(each.to_concrete_value() is not None for each in tracers)


def types_of(values: Iterable[Any]) -> list[Any]:
    return [jax.typeof(value) for value in values]


def trace(function: Flat, types: Sequence[Any]) -> ClosedJaxpr:
    jaxpr: ClosedJaxpr = jax.make_jaxpr(lambda *args: list(function(*args)))(*types)
    return jaxpr


def evaluate(jaxpr: ClosedJaxpr, *args: Any, consts: Sequence[Any] | None = None) -> list[Any]:
    return jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts if consts is None else consts, *args)


def equations(outermost: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """These equations, and those inside them at any depth."""
    for equation in outermost:
        yield equation
        differentiated = getattr(equation.params.get("linear"), "jaxprs", ())
        for inner in (*jaxprs_in_params(equation.params), *differentiated):
            yield from equations(inner.eqns)


def axes_of(equation: JaxprEqn) -> tuple[Hashable, ...]:
    """The axes that an equation names. Those of a plain reduction are among them, as ints."""
    params = equation.params
    ring = params["ring"].axes if "ring" in params else ()
    return (*ring, *axis_names(params.get("axis_name", ())), *axis_names(params.get("axes", ())))


def named_axes(jaxprs: Iterable[Any]) -> set[Hashable]:
    return {axis for jaxpr in jaxprs for each in equations(jaxpr.eqns) for axis in axes_of(each)}


def effects_of(jaxprs: Iterable[ClosedJaxpr]) -> frozenset[Any]:
    """Their effects, less those that only mark the use of a named axis, which `vmap` may bind."""
    effects = [effect for jaxpr in jaxprs for effect in jaxpr.effects]
    if any(type(each).__name__ in _ON_REFS for each in effects):
        raise TypeError(
            "a jax_nki loop or branch cannot use a jax.Ref; pass its value in as an array, and "
            "return the new one"
        )
    return frozenset(each for each in effects if type(each).__name__ != "NamedAxisEffect")


def observable(effects: Iterable[Any]) -> frozenset[Any]:
    """The effects that a user would notice if they happened twice."""
    unseen = ("NamedAxisEffect", *_ON_REFS)
    return frozenset(each for each in effects if type(each).__name__ not in unseen)


def split(values: Sequence[T], *counts: int) -> list[list[T]]:
    """Consecutive pieces of those sizes, and then the rest."""
    bounds = [0, *itertools.accumulate(counts), len(values)]
    return [list(values[start:stop]) for start, stop in itertools.pairwise(bounds)]


def picked(mask: Mask, values: Iterable[T]) -> list[T]:
    return [value for value, wanted in zip(values, mask, strict=True) if wanted]


def merged(mask: Mask, chosen: Iterable[Any], others: Iterable[Any]) -> list[Any]:
    """`others`, with the places in `mask` taken by `chosen`: the inverse of `picked`."""
    remaining = iter(chosen)
    return [next(remaining) if m else other for m, other in zip(mask, others, strict=True)]


def either(first: Mask, second: Mask) -> list[bool]:
    return [a or b for a, b in zip(first, second, strict=True)]


def closure(mask: Mask, spread: Callable[[list[bool]], Mask]) -> list[bool]:
    """The smallest mask that includes `mask` and that `spread` adds nothing to."""
    current = list(mask)
    while (wider := either(current, spread(current))) != current:
        current = wider
    return current


def restricted(function: Flat, args: Sequence[Any], inputs: Mask, outputs: Mask) -> Flat:
    """`function` of only the `inputs`, with the rest held at `args`, giving only the `outputs`."""
    return lambda *chosen: picked(outputs, function(*merged(inputs, chosen, args)))


def with_varying(aval: Any, axes: frozenset[Hashable]) -> Any:
    if axes <= varying_axes(aval):
        return aval
    retyped = result_type(aval.shape, aval.dtype, [aval], varying_axes(aval) | axes)
    return retyped.update(weak_type=aval.weak_type)


def zeros(types: Iterable[Any]) -> list[Any]:
    return [vary(jnp.zeros(aval.shape, aval.dtype), varying_axes(aval)) for aval in types]


def is_inexact(aval: Any) -> bool:
    return bool(jnp.issubdtype(aval.dtype, jnp.inexact))


class Jvp(NamedTuple):
    """A jaxpr's forward derivative, when the masked `inputs` have tangents.

    Attributes:
      jaxpr: From all the inputs and then those tangents, all the outputs and then their tangents.
      outputs: Those with a tangent that is not a symbolic zero. `jaxpr` gives only theirs.
    """

    jaxpr: ClosedJaxpr
    inputs: Mask
    outputs: Mask

    def reaching(self, wanted: Mask) -> list[bool]:
        """The inputs on whose tangents those of the `wanted` outputs depend."""
        results = [False] * len(wanted) + picked(self.outputs, wanted)
        _, used = partial_eval.dce_jaxpr(self.jaxpr.jaxpr, results)
        return merged(self.inputs, used[len(self.inputs) :], self.inputs)


def jvp_of(jaxpr: ClosedJaxpr, inputs: Mask) -> Jvp:
    return _jvp_of(jaxpr, tuple(inputs))


@cached_on_jaxpr
def _jvp_of(jaxpr: ClosedJaxpr, inputs: Mask) -> Jvp:
    types, outputs = list(jaxpr.in_avals), [False] * len(jaxpr.out_avals)
    identity = jax.custom_jvp(lambda *results: results)

    def note(results: Any, tangents: Any) -> Any:
        pairs = zip(tangents, jaxpr.out_avals, strict=True)
        outputs[:] = (type(each) is not SymbolicZero and is_inexact(aval) for each, aval in pairs)
        return results, tangents

    identity.defjvp(note, symbolic_zeros=True)

    def differentiate(*args: Any) -> list[Any]:
        point, seeds = split(args, len(types))
        step = lambda *xs: identity(*evaluate(jaxpr, *merged(inputs, xs, point)))  # noqa: E731
        results, tangents = jax.jvp(step, picked(inputs, point), seeds)
        return [*results, *picked(outputs, tangents)]

    seed_types = [aval.to_tangent_aval() for aval in picked(inputs, types)]
    return Jvp(trace(differentiate, types + seed_types), inputs, outputs)


def perturbed_outputs(jaxpr: ClosedJaxpr, inputs: Mask) -> list[bool]:
    """Which outputs have a tangent that is not a symbolic zero, when `inputs` do."""
    return list(jvp_of(jaxpr, inputs).outputs)


def batched_outputs(jaxpr: ClosedJaxpr, inputs: Mask, axis: Any) -> list[bool]:
    """Which outputs differ along a `vmap` axis, when `inputs` do."""
    found = [False] * len(jaxpr.out_avals)
    probe = jax.custom_batching.custom_vmap(lambda lane, outputs: lane)

    @probe.def_vmap
    def note(_: int, batched: Any, lane: Any, outputs: Any) -> Any:
        found[:] = batched[1]
        return lane, True

    def one_lane(lane: Any, *args: Any) -> Any:
        return probe(lane, evaluate(jaxpr, *args))

    def all_lanes(*args: Any) -> list[Any]:
        lanes = [spread(x, axis) if m else x for x, m in zip(args, inputs, strict=True)]
        return [over_lanes(one_lane, axis, [True, *inputs])(jnp.zeros(axis.size), *lanes)]

    trace(all_lanes, jaxpr.in_avals)
    return found


def spread(x: Any, axis: Any) -> Any:
    """`x` repeated for each lane."""
    return jax.lax.broadcast(x, (axis.size,))


def over_lanes(function: Any, axis: Any, inputs: Mask, outputs: Mask | None = None) -> Any:
    """`vmap` over the axis that a batching rule was given, which leads the masked values."""
    out_axes = 0 if outputs is None else [0 if each else None for each in outputs]
    in_axes = tuple(0 if each else None for each in inputs)
    return jax.vmap(function, in_axes, out_axes, axis_name=axis.name, axis_size=axis.size)


def lanes_first(operands: Sequence[Any], dims: Sequence[int | None]) -> tuple[list[Any], Mask]:
    pairs = zip(operands, dims, strict=True)
    moved = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in pairs]
    return moved, [dim is not None for dim in dims]
