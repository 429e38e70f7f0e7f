"""`divergent_batch_p`: a batched loop or branch whose lanes take different trips or branches.

Every lane runs every step, and the unwanted results are masked out. Differentiating that masked
form would multiply zero by whatever the unwanted steps produced, which may be NaN. So the
primitive also stores the unbatched operation, and each rule transforms that and then batches it.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Effect, JaxprEqn, Primitive
from jax.interpreters import ad, batching

from jax_nki.jaxpr import lanes
from jax_nki.jaxpr.calls import CallPrimitive
from jax_nki.jaxpr.control_flow import Types
from jax_nki.jaxpr.masks import Mask, compress, merge_by_mask, split
from jax_nki.jaxpr.tracing import Arrays, FlatFunction, evaluate, trace, types_of
from jax_nki.modes import Mode
from jax_nki.ops.control.analysis import effects_of, named_axes
from jax_nki.ops.control.lax_forms import LAX_FORMS
from jax_nki.ops.control.partial_eval import KNOWN_PARTS, KnownPart, define_partial_eval


class _DivergentBatch(CallPrimitive):
    def interpret(
        self, equation: JaxprEqn, operands: Arrays, run: Callable[..., Arrays], retypes: bool
    ) -> Sequence[Array]:
        op: LaneOp = equation.params["op"]
        return op.vmap(lambda *args: run(trace(op.bind, types_of(args)), *args))(*operands)


divergent_batch_p = _DivergentBatch("nki_divergent_batch")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LaneOp:
    """The operation of one lane, and masks of the operands and results that are batched."""

    primitive: Primitive
    params: dict[str, Any]
    axis: lanes.AxisData
    inputs: Mask
    outputs: Mask

    def __repr__(self) -> str:
        return f"{self.axis.size} of {self.primitive.name}"

    def bind(self, *operands: Array) -> Arrays:
        return self.primitive.bind(*operands, **self.params)

    def vmap(self, function: FlatFunction) -> FlatFunction:
        """Maps a function with the operation's signature over all the lanes."""
        return lanes.vmap_lanes(function, self.axis, self.inputs, self.outputs)


def bind_divergent(batched: FlatFunction, op: LaneOp, operands: Sequence[Array]) -> Arrays:
    """Calls `batched`, the masked form of `op`, but takes derivatives from `op` itself."""
    jaxpr = trace(batched, types_of(operands))
    return divergent_batch_p.bind(*operands, jaxpr=jaxpr, op=op, mode=op.params["mode"])


def run_masked(*operands: Array, jaxpr: ClosedJaxpr, **_: object) -> Arrays:
    return evaluate(jaxpr, *operands)


def _lane_by_lane(*operands: Array, jaxpr: ClosedJaxpr, op: LaneOp, **_: object) -> Arrays:
    """Runs the lanes in turn, so that a debugging tool sees no step that was masked out."""
    if op.axis.name in named_axes([jaxpr]) or not any(op.inputs):
        return evaluate(jaxpr, *operands)

    def lane(own: Sequence[Array]) -> Sequence[Array]:
        return op.bind(*merge_by_mask(op.inputs, own, operands))

    return _unbatch_shared(lax.map(lane, compress(op.inputs, operands)), op.outputs)


def _unbatch_shared(values: Sequence[Array], differs: Mask) -> Arrays:
    """Drops the leading axis of the values that are the same in every lane."""
    return [x if has else x[0] for x, has in zip(values, differs, strict=True)]


@divergent_batch_p.def_effectful_abstract_eval
def _abstract_eval(*_: object, jaxpr: ClosedJaxpr, **__: object) -> tuple[Types, frozenset[Effect]]:
    return list(jaxpr.out_avals), effects_of([jaxpr])


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, op: LaneOp, mode: Mode, **_: object
) -> tuple[Arrays, Arrays]:
    nonzero = [type(tangent) is not ad.Zero for tangent in tangents]
    nonzero_results: list[bool] = []

    def lane(*args: Array) -> tuple[Arrays, Arrays]:
        given, seeds = split(args, len(primals))
        zeros = [ad.Zero(aval.to_tangent_aval()) for aval in types_of(given)]
        rule = ad.primitive_jvps[op.primitive]
        results, found = rule(given, merge_by_mask(nonzero, seeds, zeros), **op.params)
        nonzero_results[:] = (type(each) is not ad.Zero for each in found)
        return results, compress(nonzero_results, found)

    inputs = [*op.inputs, *compress(nonzero, op.inputs)]
    with mode.restored():
        results, found = lanes.vmap_lanes(lane, op.axis, inputs)(
            *primals, *compress(nonzero, tangents)
        )
    results = _unbatch_shared(results, op.outputs)
    found = _unbatch_shared(found, compress(nonzero_results, op.outputs))
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in types_of(results)]
    return results, merge_by_mask(nonzero_results, found, zeros)


def _transpose(cotangents: Arrays, *operands: Any, **params: Any) -> list[Array | None]:
    """A linear operation equals its own derivative at any point, so this differentiates at zero."""
    linear = [ad.is_undefined_primal(operand) for operand in operands]
    origin = [ad.zeros_like_aval(operand.aval) for operand in compress(linear, operands)]
    given = [type(each) is not ad.Zero for each in cotangents]

    def of_linear(*xs: Array) -> Arrays:
        results = divergent_batch_p.bind(*merge_by_mask(linear, xs, operands), **params)
        return compress(given, results)

    return merge_by_mask(linear, jax.vjp(of_linear, *origin)[1](compress(given, cotangents)))


def _batch(
    axis: lanes.AxisData, operands: Arrays, dims: lanes.Dims, **params: Any
) -> lanes.Batched:
    jaxpr = params["jaxpr"]
    operands, mapped = lanes.move_lanes_first(operands, dims)
    if not any(mapped) and axis.name not in named_axes([jaxpr]):
        return divergent_batch_p.bind(*operands, **params), [None] * len(jaxpr.out_avals)
    with params["mode"].restored():
        op = LaneOp(
            divergent_batch_p, params, axis, mapped, lanes.batched_outputs(jaxpr, mapped, axis)
        )
        batched = op.vmap(functools.partial(evaluate, jaxpr))
        results = bind_divergent(batched, op, operands) if axis.size != 0 else batched(*operands)
    return results, lanes.leading_dims(op.outputs)


def _known_part(
    unknown: Mask, *, jaxpr: ClosedJaxpr, op: LaneOp, mode: Mode, **_: object
) -> KnownPart | None:
    parts: list[KnownPart | None] = []

    def find_part() -> Arrays:  # It runs under `vmap`, since the operation may name that axis.
        parts.append(KNOWN_PARTS[op.primitive](unknown, **op.params))
        return []

    trace(lanes.vmap_lanes(find_part, op.axis, []), [])
    if (part := parts[0]) is None:
        return None
    inputs, outputs, params = part
    masks = compress(inputs, op.inputs), compress(outputs, op.outputs)
    known = LaneOp(op.primitive, params, op.axis, *masks)
    jaxpr = trace(known.vmap(known.bind), compress(inputs, jaxpr.in_avals))
    return KnownPart(inputs, outputs, {"jaxpr": jaxpr, "op": known, "mode": mode})


LAX_FORMS[divergent_batch_p] = _lane_by_lane
ad.primitive_jvps[divergent_batch_p] = _jvp
ad.primitive_transposes[divergent_batch_p] = _transpose
batching.fancy_primitive_batchers[divergent_batch_p] = _batch
define_partial_eval(divergent_batch_p, _known_part)
