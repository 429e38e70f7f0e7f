"""Tracing flat functions, and asking what a transformation would do to them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters import partial_eval

from jax_nki.ops.sharding import axis_names, result_type, vary, varying_axes

T = TypeVar("T")
Flat = Callable[..., Sequence[Any]]
Mask = Sequence[bool]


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
    if any(type(each).__name__ in ("ReadEffect", "WriteEffect", "AccumEffect") for each in effects):
        raise TypeError(
            "a jax_nki loop or branch cannot use a jax.Ref; pass its value in as an array, and "
            "return the new one"
        )
    return frozenset(each for each in effects if type(each).__name__ != "NamedAxisEffect")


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


def used_inputs(jaxpr: ClosedJaxpr, outputs: Mask) -> list[bool]:
    return list(partial_eval.dce_jaxpr(jaxpr.jaxpr, list(outputs))[1])


def perturbed_outputs(jaxpr: ClosedJaxpr, inputs: Mask) -> list[bool]:
    """Which outputs have a tangent that is not a symbolic zero, when `inputs` do."""
    found = [False] * len(jaxpr.out_avals)
    probe = jax.custom_jvp(lambda *outputs: ())

    def note(_: Any, tangents: Any) -> Any:
        found[:] = (type(tangent) is not SymbolicZero for tangent in tangents)
        return (), ()

    probe.defjvp(note, symbolic_zeros=True)

    def differentiate(*args: Any) -> list[Any]:
        moving = picked(inputs, args)
        jax.jvp(lambda *xs: probe(*evaluate(jaxpr, *merged(inputs, xs, args))), moving, moving)
        return []

    if any(inputs):
        trace(differentiate, jaxpr.in_avals)
    return [each and is_inexact(aval) for each, aval in zip(found, jaxpr.out_avals, strict=True)]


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
