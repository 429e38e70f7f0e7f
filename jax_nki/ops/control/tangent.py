"""`tangent_p`: the derivative of a loop or a branch, as a linear map that knows its transpose.

The JVP of a loop binds the loop again for its value, and this for its tangents. Left alone, it
lowers to a loop that carries both. Transposed, it becomes a loop that saves its states and one that
goes back over them. So forward mode saves nothing, and no loop has to be partially evaluated.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive, jaxprs_in_params
from jax.interpreters import ad, batching, partial_eval

from jax_nki.backends.world import World
from jax_nki.modes import Mode
from jax_nki.ops.control.jaxprs import (
    Mask,
    lanes_first,
    merged,
    named_axes,
    over_lanes,
    picked,
    split,
    types_of,
)
from jax_nki.ops.control.primitive import ControlPrimitive, part_of_equation
from jax_nki.ops.control.rewriting import Rewriter
from jax_nki.ops.lowering import register_op
from jax_nki.ops.sharding import vary, varying_axes

tangent_p = ControlPrimitive("nki_tangent")

# Both take the primals first. A cotangent is None where it is a symbolic zero.
Forward = Callable[[list[Any], list[Any]], Sequence[Any]]
Transposed = Callable[[list[Any], list[Any]], Sequence[Any]]


class Dependence(NamedTuple):
    """Where the tangents of an op go.

    Attributes:
      inputs: The operands that need a tangent.
      outputs: The results that get one.
      reaching: From a mask of the results, the operands on whose tangents theirs depend.
      effects: The effects that depend on tangents.
    """

    inputs: Mask
    outputs: Mask
    reaching: Callable[[Mask], Mask]
    effects: frozenset[Any]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LinearMap:
    """A linear map and its transpose. Each is traced only if it is needed."""

    name: str
    forward: Forward
    transposed: Transposed
    reaching: Callable[[Mask], Mask]  # From a mask of its results, the tangents that they need.
    num_primals: int
    result_types: Sequence[Any]
    effects: frozenset[Any]
    jaxprs: tuple[Any, ...]  # Those of the op that it is the derivative of.

    def __repr__(self) -> str:
        return self.name


def define_jvp(
    primitive: Primitive,
    dependence: Callable[..., Dependence],
    primal: Callable[..., Sequence[Any]],
    forward: Callable[..., Sequence[Any]],
    transposed: Callable[..., Sequence[Any]],
) -> None:
    """Gives a primitive derivatives of any order, and a transpose for where it is linear.

    Args:
      dependence: From a mask of the operands with tangents and the parameters, where those go.
      primal: From `(primals, inputs)` and the parameters, the results, as the custom rules inside
        the op give them.
      forward: From `(primals, tangents, inputs, outputs)` and the parameters, the results'
        tangents. `inputs` and `outputs` are those of `Dependence`, and select the lists' entries.
      transposed: The same, from cotangents to cotangents.
    """

    def rule(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        moving = [type(each) is not ad.Zero for each in tangents]
        with params["mode"].restored():
            inputs, outputs, reaching, effects = dependence(moving, **params)
            results = primal(list(primals), inputs, **params)
        types = [aval.to_tangent_aval() for aval in types_of(results)]
        zeros = [ad.Zero(aval) for aval in types]
        if not any(outputs) and not effects:
            return results, zeros

        def backward(primals: list[Any], cotangents: list[Any]) -> Sequence[Any]:
            return _summing_once(transposed, primals, cotangents, inputs, outputs, types, params)

        linear = LinearMap(
            primitive.name,
            lambda primals, tangents: forward(primals, tangents, inputs, outputs, **params),
            backward,
            lambda used: picked(inputs, reaching(merged(outputs, used, outputs))),
            len(primals),
            picked(outputs, types),
            effects,
            tuple(jaxprs_in_params(params)),
        )
        seeds = map(ad.instantiate_zeros, picked(inputs, tangents))
        found = tangent_p.bind(*primals, *seeds, linear=linear, mode=params["mode"])
        return results, merged(outputs, found, zeros)

    def transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
        """An op that is linear is its own derivative at any point, such as zero."""
        linear = [ad.is_undefined_primal(operand) for operand in operands]
        origin = [ad.zeros_like_aval(operand.aval) for operand in picked(linear, operands)]
        primals, nothing = merged(linear, origin, operands), [None] * len(operands)
        with params["mode"].restored():
            inputs, outputs, *_ = dependence(linear, **params)
        given = [None if type(each) is ad.Zero else each for each in picked(outputs, cotangents)]
        if all(each is None for each in given):
            return nothing
        types, _ = primitive.abstract_eval(*types_of(primals), **params)
        with params["mode"].restored():
            found = _summing_once(transposed, primals, given, inputs, outputs, types, params)
        return merged(linear, picked(linear, merged(inputs, found, nothing)), nothing)

    ad.primitive_jvps[primitive] = rule
    ad.primitive_transposes[primitive] = transpose


def _summing_once(
    transposed: Callable[..., Sequence[Any]],
    primals: list[Any],
    cotangents: list[Any],
    inputs: Mask,
    outputs: Mask,
    result_types: list[Any],
    params: dict[str, Any],
) -> Sequence[Any]:
    """Transposes under `shard_map`, with one `psum` after the loop instead of one on each trip.

    A replicated weight's cotangent is a sum over devices. Inside the loop that sum could not be
    compiled, and would hang if the devices took different numbers of trips.
    """
    axes = varying_axes(*types_of(primals), *result_types)
    if not axes:
        return transposed(primals, cotangents, inputs, outputs, **params)

    def missing(value: Any) -> tuple[Any, ...]:
        lacking = axes - varying_axes(jax.typeof(value))
        return tuple(axis for axis in World.current().manual if axis in lacking)

    def as_partial_sum(cotangent: Any) -> Any:
        if cotangent is None or not (replicated := missing(cotangent)):
            return cotangent
        return jnp.where(lax.axis_index(replicated) == 0, vary(cotangent, axes), 0)

    retyped = Rewriter(axes=axes)
    found = transposed(
        [retyped.adapt(primal) for primal in primals],
        [as_partial_sum(cotangent) for cotangent in cotangents],
        inputs,
        outputs,
        **retyped.params(params),
    )
    pairs = zip(found, picked(inputs, primals), strict=True)
    return [
        each if each is None or not missing(primal) else lax.psum(each, missing(primal))
        for each, primal in pairs
    ]


def _apply(*operands: Any, linear: LinearMap, mode: Mode, **_: Any) -> list[Any]:
    with mode.restored():
        return list(linear.forward(*split(operands, linear.num_primals)))


@tangent_p.def_effectful_abstract_eval
def _abstract_eval(*_: Any, linear: LinearMap, **__: Any) -> Any:
    return list(linear.result_types), linear.effects


def _transpose(
    cotangents: Sequence[Any], *operands: Any, linear: LinearMap, mode: Mode, **_: Any
) -> Any:
    primals, tangents = split(operands, linear.num_primals)
    given = [None if type(each) is ad.Zero else each for each in cotangents]
    if all(each is None for each in given):
        return [None] * len(operands)
    with mode.restored():
        found = linear.transposed(primals, given)
    wanted = [ad.is_undefined_primal(tangent) for tangent in tangents]
    return [None] * len(primals) + merged(wanted, picked(wanted, found), [None] * len(tangents))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    moving = [type(tangent) is not ad.Zero for tangent in tangents]
    return jax.jvp(
        lambda *xs: _apply(*merged(moving, xs, primals), **params),
        picked(moving, primals),
        picked(moving, tangents),
    )


def _batch(axis: Any, operands: Any, dims: Any, *, linear: LinearMap, mode: Mode, **_: Any) -> Any:
    operands, mapped = lanes_first(operands, dims)
    if not any(mapped) and axis.name not in named_axes(linear.jaxprs):
        return tangent_p.bind(*operands, linear=linear, mode=mode), [None] * len(
            linear.result_types
        )
    of_primals, of_tangents = split(mapped, linear.num_primals)

    def forward(primals: list[Any], tangents: list[Any]) -> Any:
        lane = lambda *args: _apply(*args, linear=linear, mode=mode)  # noqa: E731
        return over_lanes(lane, axis, mapped)(*primals, *tangents)

    def transposed(primals: list[Any], cotangents: list[Any]) -> Any:
        def lane(*args: Any) -> Any:
            return list(linear.transposed(*split(args, linear.num_primals)))

        found = over_lanes(lane, axis, of_primals + [True] * len(cotangents))(*primals, *cotangents)
        pairs = zip(found, of_tangents, strict=True)
        return [each if has or each is None else each.sum(0) for each, has in pairs]

    types = [_with_lanes(aval, axis.size) for aval in linear.result_types]
    lanes = dataclasses.replace(linear, forward=forward, transposed=transposed, result_types=types)
    return tangent_p.bind(*operands, linear=lanes, mode=mode), [0] * len(types)


def _eliminate_dead_tangents(used: Mask, equation: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    """Drops the tangents that no used result needs.

    Transposed, each would get a zero, and what made it could turn that into NaN.
    """
    linear: LinearMap = equation.params["linear"]
    if not any(used) and not linear.effects:
        return [False] * len(equation.invars), None
    needed = [True] * (len(equation.invars) - linear.num_primals)
    needed = needed if linear.effects else list(linear.reaching(used))
    if all(used) and all(needed):
        return [True] * len(equation.invars), equation
    types = [variable.aval for variable in equation.invars[linear.num_primals :]]

    def forward(primals: list[Any], tangents: list[Any]) -> Any:
        zeros = [
            None if has else ad.zeros_like_aval(t) for t, has in zip(types, needed, strict=True)
        ]
        return picked(used, linear.forward(primals, merged(needed, tangents, zeros)))

    def transposed(primals: list[Any], cotangents: list[Any]) -> Any:
        return picked(
            needed, linear.transposed(primals, merged(used, cotangents, [None] * len(used)))
        )

    pruned = dataclasses.replace(
        linear,
        forward=forward,
        transposed=transposed,
        reaching=lambda wanted: picked(needed, linear.reaching(merged(used, wanted, used))),
        result_types=picked(used, linear.result_types),
    )
    kept = [True] * linear.num_primals + needed
    return kept, part_of_equation(equation, kept, used, equation.params | {"linear": pruned})


def _with_lanes(aval: Any, size: int) -> Any:
    sharding = aval.sharding.update(spec=jax.P(None, *aval.sharding.spec))
    return aval.update(shape=(size, *aval.shape), sharding=sharding)


tangent_p.as_lax = _apply
tangent_p.def_impl(_apply)
ad.primitive_transposes[tangent_p] = _transpose
# JAX 0.12 passes one more argument before the equation, which concerns only `jax.Ref`.
partial_eval.dce_rules[tangent_p] = lambda used, *rest: _eliminate_dead_tangents(used, rest[-1])
ad.primitive_jvps[tangent_p] = _jvp
batching.fancy_primitive_batchers[tangent_p] = _batch
register_op(tangent_p, reference=_apply, kernel_form=_apply)
