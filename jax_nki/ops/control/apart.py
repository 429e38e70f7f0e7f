"""`apart_p`: a batched loop or branch whose lanes go different ways.

Every lane runs every step, and selects. Differentiating or transposing that as it stands would
multiply a zero by whatever the unwanted steps produce, which may be NaN. So this keeps the op of
one lane beside the batched `jaxpr`, and each rule transforms the lane and batches the result.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import ad, batching

from jax_nki.modes import Mode
from jax_nki.ops.control.jaxprs import (
    Flat,
    Mask,
    batched_outputs,
    effects_of,
    evaluate,
    lanes_first,
    merged,
    named_axes,
    over_lanes,
    picked,
    restricted,
    split,
    trace,
    types_of,
)
from jax_nki.ops.control.known import KNOWN_PARTS, Part, define_partial_eval
from jax_nki.ops.control.primitive import ControlPrimitive
from jax_nki.ops.lowering import register_lowering

apart_p = ControlPrimitive("nki_apart")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Lanes:
    """One lane's op, and which of its operands and results have the lanes leading."""

    primitive: Primitive
    params: dict[str, Any]
    axis: Any
    inputs: Mask
    outputs: Mask

    def __repr__(self) -> str:
        return f"{self.axis.size} of {self.primitive.name}"

    def one(self, *operands: Any) -> Sequence[Any]:
        results: Sequence[Any] = self.primitive.bind(*operands, **self.params)
        return results

    def over(self, function: Flat) -> Flat:
        """`function`, which has the signature of `one`, for all lanes."""
        lanes: Flat = over_lanes(function, self.axis, self.inputs, self.outputs)
        return lanes

    def rewritten(self, rewrite: Callable[[ClosedJaxpr], Flat]) -> Flat:
        return self.over(lambda *args: rewrite(trace(self.one, types_of(args)))(*args))


def bind_apart(batched: Flat, lanes: Lanes, operands: Sequence[Any]) -> list[Any]:
    """`batched(*operands)`, which computes `lanes`, with each lane's own derivatives."""
    jaxpr = trace(batched, types_of(operands))
    return list(apart_p.bind(*operands, jaxpr=jaxpr, lanes=lanes, mode=lanes.params["mode"]))


def _run(*operands: Any, jaxpr: ClosedJaxpr, **_: Any) -> list[Any]:
    return evaluate(jaxpr, *operands)


def _lane_by_lane(*operands: Any, jaxpr: ClosedJaxpr, lanes: Lanes, **_: Any) -> list[Any]:
    """The op with no idle lanes, in whose junk a debugging tool would find errors."""
    if lanes.axis.name in named_axes([jaxpr]) or not any(lanes.inputs):
        return evaluate(jaxpr, *operands)

    def lane(own: Sequence[Any]) -> Sequence[Any]:
        return lanes.one(*merged(lanes.inputs, own, operands))

    return _common(lax.map(lane, picked(lanes.inputs, operands)), lanes.outputs)


def _common(values: Sequence[Any], differs: Mask) -> list[Any]:
    """`values`, less the leading axis of those that are the same in every lane."""
    return [x if has else x[0] for x, has in zip(values, differs, strict=True)]


@apart_p.def_effectful_abstract_eval
def _abstract_eval(*_: Any, jaxpr: ClosedJaxpr, **__: Any) -> Any:
    return list(jaxpr.out_avals), effects_of([jaxpr])


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, lanes: Lanes, mode: Mode, **_: Any
) -> Any:
    moving = [type(tangent) is not ad.Zero for tangent in tangents]
    kept: list[bool] = []

    def lane(*args: Any) -> Any:
        given, seeds = split(args, len(primals))
        zeros = [ad.Zero(aval.to_tangent_aval()) for aval in types_of(given)]
        rule = ad.primitive_jvps[lanes.primitive]
        results, found = rule(given, merged(moving, seeds, zeros), **lanes.params)
        kept[:] = (type(each) is not ad.Zero for each in found)
        return results, picked(kept, found)

    inputs = [*lanes.inputs, *picked(moving, lanes.inputs)]
    with mode.restored():
        results, found = over_lanes(lane, lanes.axis, inputs)(*primals, *picked(moving, tangents))
    results, found = _common(results, lanes.outputs), _common(found, picked(kept, lanes.outputs))
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in types_of(results)]
    return results, merged(kept, found, zeros)


def _transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    """An op that is linear is its own derivative at any point, such as zero."""
    linear = [ad.is_undefined_primal(operand) for operand in operands]
    origin = [ad.zeros_like_aval(operand.aval) for operand in picked(linear, operands)]
    given = [type(each) is not ad.Zero for each in cotangents]
    function = restricted(functools.partial(apart_p.bind, **params), operands, linear, given)
    found = jax.vjp(function, *origin)[1](picked(given, cotangents))
    return merged(linear, found, [None] * len(operands))


def _batch(axis: Any, operands: Any, dims: Any, **params: Any) -> Any:
    jaxpr = params["jaxpr"]
    operands, mapped = lanes_first(operands, dims)
    if not any(mapped) and axis.name not in named_axes([jaxpr]):
        return apart_p.bind(*operands, **params), [None] * len(jaxpr.out_avals)
    with params["mode"].restored():
        lanes = Lanes(apart_p, params, axis, mapped, batched_outputs(jaxpr, mapped, axis))
        batched = lanes.over(functools.partial(evaluate, jaxpr))
        results = bind_apart(batched, lanes, operands) if axis.size != 0 else batched(*operands)
    return results, [0 if each else None for each in lanes.outputs]


def _known_part(unknown: Mask, *, jaxpr: ClosedJaxpr, lanes: Lanes, mode: Mode, **_: Any) -> Part:
    parts: list[Part] = []

    def note(*_: Any) -> list[Any]:  # Under `vmap`, since the op may name its axis.
        parts.append(KNOWN_PARTS[lanes.primitive](unknown, **lanes.params))
        return []

    trace(over_lanes(note, lanes.axis, []), [])
    if (part := parts[0]) is None:
        return None
    inputs, outputs, params = part
    masks = picked(inputs, lanes.inputs), picked(outputs, lanes.outputs)
    known = Lanes(lanes.primitive, params, lanes.axis, *masks)
    jaxpr = trace(known.over(known.one), picked(inputs, jaxpr.in_avals))
    return inputs, outputs, {"jaxpr": jaxpr, "lanes": known, "mode": mode}


apart_p.as_lax = _lane_by_lane
ad.primitive_jvps[apart_p] = _jvp
ad.primitive_transposes[apart_p] = _transpose
batching.fancy_primitive_batchers[apart_p] = _batch
define_partial_eval(apart_p, _known_part)
register_lowering(apart_p, lambda *_, **__: _run)
