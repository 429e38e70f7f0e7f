"""Rules for the primitives that make arrays or rearrange them."""

import functools
import itertools
import math

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jax_nki import compat
from jax_nki.codegen.graph import Array, graph, ops
from jax_nki.codegen.graph.shapes import long_axes
from jax_nki.codegen.lower.registry import AxisMaps, LoweringContext, Section, Trait, rule
from jax_nki.codegen.lower.rules.elementwise import convert
from jax_nki.ir.dtypes import int32
from jax_nki.jaxpr.tracing import avals_of

from ..builders import arrays, indexing, slicing

# Most of these only relabel axes, and so may take no instructions at all.
_shape_rule = functools.partial(
    rule, Section.SHAPES, traits=Trait.MOVES_DATA, fewest_instructions=lambda _: 0
)


@_shape_rule("iota", parameters={"dimension", "dtype", "shape"}, traits=Trait.NONE)
def _iota(ctx: LoweringContext) -> Array:
    return convert(arrays.iota(ctx.shape, ctx.params["dimension"]), ctx.dtype)


@_shape_rule(*compat.EMPTY, parameters={"dtype", "memory_space", "shape"})
def _empty(ctx: LoweringContext) -> Array:
    return arrays.full(ctx.shape, 0, ctx.dtype)


@_shape_rule("axis_index", note="For the axes of `shard_map`'s mesh.", parameters={"axis_name"})
def _axis_index(ctx: LoweringContext) -> Array:
    mesh, names = jax.sharding.get_abstract_mesh(), ctx.params["axis_name"]
    dims = list(map(mesh.axis_names.index, names if isinstance(names, tuple) else [names]))
    coordinates = np.indices(mesh.axis_sizes)[dims].reshape(len(dims), -1)
    indices = np.ravel_multi_index(tuple(coordinates), [mesh.axis_sizes[dim] for dim in dims])
    data = indices.astype(np.int32).tobytes()
    table = graph().add(ops.Constant(data), (), (1, indices.size), int32)
    bounds = (0, int(indices.max()))
    return Array((), graph().add(ops.RankEntry(), (table,), (1, 1), int32, bounds))


def _broadcast_axes(equation: JaxprEqn) -> AxisMaps:
    dims, shape = equation.params["broadcast_dimensions"], avals_of(equation.invars)[0].shape
    return [{dims[axis]: axis for axis in long_axes(shape)}]


@_shape_rule(
    "broadcast_in_dim", parameters={"broadcast_dimensions", "shape"}, axis_maps=_broadcast_axes
)
def _broadcast_in_dim(ctx: LoweringContext, x: Array) -> Array:
    return arrays.relabel(x, ctx.shape, ctx.params["broadcast_dimensions"])


def _squeeze_axes(equation: JaxprEqn) -> AxisMaps:
    result, operand = avals_of([*equation.outvars, *equation.invars])
    return [dict(zip(long_axes(result.shape), long_axes(operand.shape), strict=True))]


@_shape_rule("squeeze", parameters={"dimensions"}, axis_maps=_squeeze_axes)
@_shape_rule("reshape", parameters={"dimensions", "new_sizes"})
def _reshape(ctx: LoweringContext, x: Array) -> Array:
    if ctx.equation.primitive.name == "reshape" and ctx.params["dimensions"] is not None:
        x = arrays.transpose(x, ctx.params["dimensions"])
    return arrays.reshape(x, ctx.shape)


@_shape_rule(
    "transpose",
    parameters={"permutation"},
    axis_maps=lambda equation: [dict(enumerate(equation.params["permutation"]))],
)
def _transpose(ctx: LoweringContext, x: Array) -> Array:
    return arrays.transpose(x, ctx.params["permutation"])


@_shape_rule("rev", parameters={"dimensions"})
def _rev(ctx: LoweringContext, x: Array) -> Array:
    return indexing.reverse(x, ctx.params["dimensions"])


@_shape_rule("slice", parameters={"limit_indices", "start_indices", "strides"})
def _slice(ctx: LoweringContext, x: Array) -> Array:
    starts, steps = ctx.params["start_indices"], ctx.params["strides"] or ()
    return slicing.block(x, list(map(int, starts)), ctx.shape, list(map(int, steps)))


@_shape_rule("split", parameters={"axis", "sizes"})
def _split(ctx: LoweringContext, x: Array) -> list[Array]:
    sizes = list(map(int, ctx.params["sizes"]))
    pieces = zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
    return [slicing.slice_axis(x, ctx.params["axis"], start, size) for start, size in pieces]


@_shape_rule("unstack", parameters={"axis"})
def _unstack(ctx: LoweringContext, x: Array) -> list[Array]:
    axis = ctx.params["axis"]
    return [slicing.pick(x, axis, position) for position in range(x.shape[axis])]


@_shape_rule("concatenate", parameters={"dimension"})
def _concatenate(ctx: LoweringContext, *parts: Array) -> Array:
    return slicing.concatenate(parts, ctx.params["dimension"])


@_shape_rule("stack", parameters={"axis"})
def _stack(ctx: LoweringContext, *parts: Array) -> Array:
    return slicing.stack(parts, ctx.params["axis"])


@_shape_rule("tile", parameters={"reps"})
def _tile(ctx: LoweringContext, x: Array) -> Array:
    interleaved = tuple(itertools.chain(*zip(ctx.params["reps"], x.shape, strict=True)))
    return arrays.reshape(arrays.relabel(x, interleaved, range(1, len(interleaved), 2)), ctx.shape)


@_shape_rule("pad", parameters={"padding_config"})
def _pad(ctx: LoweringContext, x: Array, value: Array) -> Array:
    for axis, padding in enumerate(ctx.params["padding_config"]):
        if not math.prod(x.shape):
            return arrays.broadcast(value, ctx.shape)
        x = slicing.pad_axis(x, value, axis, *map(int, padding))
    return x
