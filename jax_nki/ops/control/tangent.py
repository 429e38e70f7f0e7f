"""`tangent_p`: the derivative of a loop or a branch, as a linear map that knows its transpose.

The JVP of a loop binds the loop again for its value, and this for its tangents. Left alone, it
lowers to a loop that carries both. Transposed, it becomes a loop that saves its states and one that
goes back over them. So forward mode saves nothing, and no loop has to be partially evaluated.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Effect, Jaxpr, JaxprEqn, Primitive, jaxprs_in_params
from jax.interpreters import ad, batching

from jax_nki import compat
from jax_nki.jaxpr.calls import CallPrimitive
from jax_nki.jaxpr.control_flow import Types
from jax_nki.jaxpr.interpreter import Interpreter
from jax_nki.jaxpr.lanes import AxisData, Batched, Dims, mesh_axes, move_lanes_first, vmap_lanes
from jax_nki.jaxpr.layouts import stacked_type
from jax_nki.jaxpr.masks import Mask, compress, merge_by_mask, split
from jax_nki.jaxpr.tracing import Arrays, avals_of, trace_replacement, types_of
from jax_nki.jaxpr.varying import manual_axes, vary, varying_axes
from jax_nki.modes import Mode
from jax_nki.ops.control.analysis import named_axes
from jax_nki.ops.control.lax_forms import LAX_FORMS, prune_equation
from jax_nki.ops.lowering import register_lowering


class _Tangent(CallPrimitive):
    def callee(self, equation: JaxprEqn) -> ClosedJaxpr:
        return trace_replacement(equation, functools.partial(_apply, **equation.params))

    def untraced_sources(self, equation: JaxprEqn) -> Sequence[Jaxpr]:
        return equation.params["linear"].jaxprs

    def interpret(
        self, equation: JaxprEqn, operands: Arrays, run: Callable[..., Arrays], retypes: bool
    ) -> Sequence[Array]:
        # The types of its results are fixed, so it has to be inlined for them to change.
        return run(self.callee(equation), *operands) if retypes else compat.bind(equation, operands)


tangent_p = _Tangent("nki_tangent")

Cotangents = Sequence[Array | None]  # None stands for a symbolic zero.


class TangentFlow(NamedTuple):
    """Says which operands and results of an operation have tangents.

    Attributes:
      inputs: The operands that need a tangent.
      outputs: The results that get one.
      inputs_needed: Given a mask of results, finds the operands whose tangents they need.
      effects: The effects that depend on tangents.
    """

    inputs: Mask
    outputs: Mask
    inputs_needed: Callable[[Mask], Mask]
    effects: frozenset[Effect]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LinearMap:
    """A linear map and its transpose. Each is traced only if it is needed."""

    name: str
    forward: Callable[[Arrays, Arrays], Sequence[Array]]  # Takes the primals and the tangents.
    transposed: Callable[[Arrays, Cotangents], Cotangents]  # Takes the primals first too.
    inputs_needed: Callable[[Mask], Mask]  # Finds the tangents that the masked results need.
    num_primals: int
    result_types: Types
    effects: frozenset[Effect]
    jaxprs: tuple[Jaxpr, ...]  # The jaxprs of the loop or branch that was differentiated.

    def __repr__(self) -> str:
        return self.name


def define_jvp(
    primitive: Primitive,
    tangent_flow: Callable[..., TangentFlow],
    primal: Callable[..., Sequence[Array]],
    forward: Callable[..., Sequence[Array]],
    transposed: Callable[..., Cotangents],
    *,
    is_control_flow: bool = True,
) -> None:
    """Gives a primitive derivatives of any order, and a transpose for where it is linear.

    Args:
      tangent_flow: Takes a mask of the operands with nonzero tangents. Like the other functions,
        it is also passed the primitive's parameters.
      primal: Computes the results from `(primals, inputs)`, as the custom rules inside give them.
      forward: Computes the results' tangents from `(primals, tangents, inputs, outputs)`. The masks
        are those of `TangentFlow`, and the lists of tangents have only the masked entries.
      transposed: The same, but maps the results' cotangents to the operands'.
      is_control_flow: Whether devices may differ in how often they run what is transposed.
    """

    def pull_back(
        primals: Arrays, seeds: Cotangents, inputs: Mask, outputs: Mask, types: Types, params: Any
    ) -> Cotangents:
        _refuse_reduced(compress(inputs, types_of(primals)))
        if not is_control_flow:
            return transposed(primals, seeds, inputs, outputs, **params)
        return _transpose_with_one_psum(transposed, primals, seeds, inputs, outputs, types, params)

    def rule(primals: Arrays, tangents: Arrays, **params: Any) -> tuple[Sequence[Array], list]:
        nonzero = [type(each) is not ad.Zero for each in tangents]
        with params["mode"].restored():
            inputs, outputs, inputs_needed, effects = tangent_flow(nonzero, **params)
            results = primal(list(primals), inputs, **params)
        types = [aval.to_tangent_aval() for aval in types_of(results)]
        zeros = [ad.Zero(aval) for aval in types]
        if not any(outputs) and not effects:
            return results, zeros

        def backward(primals: Arrays, cotangents: Cotangents) -> Cotangents:
            return pull_back(primals, cotangents, inputs, outputs, types, params)

        linear = LinearMap(
            primitive.name,
            lambda primals, tangents: forward(primals, tangents, inputs, outputs, **params),
            backward,
            lambda used: compress(inputs, inputs_needed(merge_by_mask(outputs, used, outputs))),
            len(primals),
            compress(outputs, types),
            effects,
            tuple(jaxprs_in_params(params)),
        )
        seeds = map(ad.instantiate_zeros, compress(inputs, tangents))
        found = tangent_p.bind(*primals, *seeds, linear=linear, mode=params["mode"])
        return results, merge_by_mask(outputs, found, zeros)

    def transpose(cotangents: Arrays, *operands: Any, **params: Any) -> Cotangents:
        """A linear operation equals its own derivative at any point, so this takes it at zero."""
        linear = [ad.is_undefined_primal(operand) for operand in operands]
        origin = [ad.zeros_like_aval(operand.aval) for operand in compress(linear, operands)]
        primals, nothing = merge_by_mask(linear, origin, operands), [None] * len(operands)
        with params["mode"].restored():
            inputs, outputs, *_ = tangent_flow(linear, **params)
        given = [None if type(each) is ad.Zero else each for each in compress(outputs, cotangents)]
        if all(each is None for each in given):
            return nothing
        types, _ = primitive.abstract_eval(*types_of(primals), **params)
        with params["mode"].restored():
            found = pull_back(primals, given, inputs, outputs, types, params)
        return merge_by_mask(linear, compress(linear, merge_by_mask(inputs, found)))

    ad.primitive_jvps[primitive] = rule
    ad.primitive_transposes[primitive] = transpose


def _refuse_reduced(operands: Types) -> None:
    for aval in operands:
        if aval.sharding.spec.reduced:
            raise ValueError(
                f"a jax_nki operation cannot give {aval.str_short()} an unreduced gradient; leave "
                "out reduced=, since a loop sums a gradient over devices only once anyway"
            )


def _transpose_with_one_psum(
    transposed: Callable[..., Cotangents],
    primals: Arrays,
    cotangents: Cotangents,
    inputs: Mask,
    outputs: Mask,
    result_types: Types,
    params: dict[str, Any],
) -> Cotangents:
    """Transposes under `shard_map`, with one `psum` after the loop instead of one on each trip.

    A replicated weight's cotangent is a sum over devices. Inside the loop that sum could not be
    compiled, and would hang if the devices took different numbers of trips.
    """
    axes = varying_axes(*types_of(primals), *result_types)
    if not axes:
        return transposed(primals, cotangents, inputs, outputs, **params)

    def missing(value: Array) -> tuple[Hashable, ...]:
        lacking = axes - varying_axes(jax.typeof(value))
        return tuple(axis for axis in manual_axes() if axis in lacking)

    def as_partial_sum(cotangent: Array | None) -> Array | None:
        if cotangent is None or not (replicated := missing(cotangent)):
            return cotangent
        return jnp.where(lax.axis_index(replicated) == 0, vary(cotangent, axes), 0)

    retyped = Interpreter(axes=axes)
    found = transposed(
        [retyped.retype(primal) for primal in primals],
        [as_partial_sum(cotangent) for cotangent in cotangents],
        inputs,
        outputs,
        **retyped.retrace_params(params),
    )
    pairs = zip(found, compress(inputs, primals), strict=True)
    return [
        each if each is None or not missing(primal) else lax.psum(each, missing(primal))
        for each, primal in pairs
    ]


def _apply(*operands: Array, linear: LinearMap, mode: Mode, **_: object) -> Arrays:
    with mode.restored():
        return list(linear.forward(*split(operands, linear.num_primals)))


@tangent_p.def_effectful_abstract_eval
def _abstract_eval(*_: object, linear: LinearMap, **__: object) -> tuple[Types, frozenset[Effect]]:
    return list(linear.result_types), linear.effects


def _transpose(
    cotangents: Arrays, *operands: Array, linear: LinearMap, mode: Mode, **_: object
) -> Cotangents:
    primals, tangents = split(operands, linear.num_primals)
    given = [None if type(each) is ad.Zero else each for each in cotangents]
    if all(each is None for each in given):
        return [None] * len(operands)
    with mode.restored():
        found = linear.transposed(primals, given)
    wanted = [ad.is_undefined_primal(tangent) for tangent in tangents]
    return [None] * len(primals) + merge_by_mask(wanted, compress(wanted, found))


def _jvp(primals: Arrays, tangents: Arrays, **params: Any) -> tuple[Sequence[Array], Arrays]:
    nonzero = [type(tangent) is not ad.Zero for tangent in tangents]
    return jax.jvp(
        lambda *xs: _apply(*merge_by_mask(nonzero, xs, primals), **params),
        compress(nonzero, primals),
        compress(nonzero, tangents),
    )


def _batch(
    axis: AxisData, operands: Arrays, dims: Dims, *, linear: LinearMap, mode: Mode, **_: object
) -> Batched:
    operands, mapped = move_lanes_first(operands, dims)
    if not any(mapped) and axis.name not in named_axes(linear.jaxprs):
        results = tangent_p.bind(*operands, linear=linear, mode=mode)
        return results, [None] * len(results)
    of_primals, of_tangents = split(mapped, linear.num_primals)

    def forward(primals: Arrays, tangents: Arrays) -> Arrays:
        lane = lambda *args: _apply(*args, linear=linear, mode=mode)  # noqa: E731
        return vmap_lanes(lane, axis, mapped)(*primals, *tangents)

    def transposed(primals: Arrays, cotangents: Cotangents) -> Cotangents:
        def lane(*args: Array) -> Cotangents:
            return list(linear.transposed(*split(args, linear.num_primals)))

        found = vmap_lanes(lane, axis, of_primals + [True] * len(cotangents))(*primals, *cotangents)
        pairs = zip(found, of_tangents, strict=True)
        return [each if has or each is None else each.sum(0) for each, has in pairs]

    types = [stacked_type(aval, axis.size, mesh_axes(axis)) for aval in linear.result_types]
    lanes = dataclasses.replace(linear, forward=forward, transposed=transposed, result_types=types)
    return tangent_p.bind(*operands, linear=lanes, mode=mode), [0] * len(types)


def _eliminate_dead_tangents(used: Mask, equation: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    """Drops the tangents that no used result needs.

    Transposition would give each a cotangent of zero, which the code before could turn into NaN.
    """
    linear: LinearMap = equation.params["linear"]
    if not any(used) and not linear.effects:
        return [False] * len(equation.invars), None
    needed = [True] * (len(equation.invars) - linear.num_primals)
    needed = needed if linear.effects else list(linear.inputs_needed(used))
    if all(used) and all(needed):
        return [True] * len(equation.invars), equation
    types = avals_of(equation.invars[linear.num_primals :])

    def forward(primals: Arrays, tangents: Arrays) -> Arrays:
        pairs = zip(types, needed, strict=True)
        zeros = [None if has else ad.zeros_like_aval(aval) for aval, has in pairs]
        return compress(used, linear.forward(primals, merge_by_mask(needed, tangents, zeros)))

    def transposed(primals: Arrays, cotangents: Cotangents) -> Cotangents:
        return compress(needed, linear.transposed(primals, merge_by_mask(used, cotangents)))

    pruned = dataclasses.replace(
        linear,
        forward=forward,
        transposed=transposed,
        inputs_needed=lambda wanted: compress(
            needed, linear.inputs_needed(merge_by_mask(used, wanted, used))
        ),
        result_types=compress(used, linear.result_types),
    )
    kept = [True] * linear.num_primals + needed
    return kept, prune_equation(equation, kept, used, equation.params | {"linear": pruned})


LAX_FORMS[tangent_p] = _apply
tangent_p.def_impl(_apply)
ad.primitive_transposes[tangent_p] = _transpose
compat.register_dce_rule(tangent_p, _eliminate_dead_tangents)
ad.primitive_jvps[tangent_p] = _jvp
batching.fancy_primitive_batchers[tangent_p] = _batch
register_lowering(tangent_p, lambda *_, **__: _apply)
