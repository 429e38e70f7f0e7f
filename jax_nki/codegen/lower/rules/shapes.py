"""Rules for the primitives that make arrays or rearrange them."""

from __future__ import annotations

import itertools
import math

import jax
import numpy as np

from jax_nki.codegen.graph import Array, graph, ops
from jax_nki.codegen.lower.builders import arrays, indexing, slicing
from jax_nki.codegen.lower.registry import Section, rule
from jax_nki.codegen.lower.rules.elementwise import convert
from jax_nki.codegen.lower.translate import LoweringContext
from jax_nki.ir.dtypes import int32


@rule("iota", Section.SHAPES)
def _iota(ctx: LoweringContext) -> Array:
    return convert(arrays.iota(ctx.shape, ctx.params["dimension"]), ctx.dtype)


@rule("empty empty2", Section.SHAPES)
def _empty(ctx: LoweringContext) -> Array:
    return arrays.full(ctx.shape, 0, ctx.dtype)


@rule("axis_index", Section.SHAPES, "For the axes of `shard_map`'s mesh.")
def _axis_index(ctx: LoweringContext) -> Array:
    mesh, names = jax.sharding.get_abstract_mesh(), ctx.params["axis_name"]
    dims = [
        mesh.axis_names.index(name) for name in (names if isinstance(names, tuple) else [names])
    ]
    coordinates = np.indices(mesh.axis_sizes)[dims].reshape(len(dims), -1)
    indices = np.ravel_multi_index(tuple(coordinates), [mesh.axis_sizes[dim] for dim in dims])
    data = indices.astype(np.int32).tobytes()
    table = graph().add(ops.Constant(data), (), (1, indices.size), int32)
    bounds = (0, int(indices.max()))
    return Array((), graph().add(ops.RankEntry(), (table,), (1, 1), int32, bounds))


@rule("broadcast_in_dim", Section.SHAPES)
def _broadcast_in_dim(ctx: LoweringContext, x: Array) -> Array:
    return arrays.relabel(x, ctx.shape, ctx.params["broadcast_dimensions"])


@rule("reshape squeeze", Section.SHAPES)
def _reshape(ctx: LoweringContext, x: Array) -> Array:
    if ctx.equation.primitive.name == "reshape" and ctx.params["dimensions"] is not None:
        x = arrays.transpose(x, ctx.params["dimensions"])
    return arrays.reshape(x, ctx.shape)


@rule("transpose", Section.SHAPES)
def _transpose(ctx: LoweringContext, x: Array) -> Array:
    return arrays.transpose(x, ctx.params["permutation"])


@rule("rev", Section.SHAPES)
def _rev(ctx: LoweringContext, x: Array) -> Array:
    return indexing.reverse(x, ctx.params["dimensions"])


@rule("slice", Section.SHAPES)
def _slice(ctx: LoweringContext, x: Array) -> Array:
    starts, steps = ctx.params["start_indices"], ctx.params["strides"] or ()
    return slicing.block(x, list(map(int, starts)), ctx.shape, list(map(int, steps)))


@rule("split", Section.SHAPES)
def _split(ctx: LoweringContext, x: Array) -> list[Array]:
    sizes = list(map(int, ctx.params["sizes"]))
    pieces = zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
    return [slicing.slice_axis(x, ctx.params["axis"], start, size) for start, size in pieces]


@rule("unstack", Section.SHAPES)
def _unstack(ctx: LoweringContext, x: Array) -> list[Array]:
    axis = ctx.params["axis"]
    return [slicing.pick(x, axis, position) for position in range(x.shape[axis])]


@rule("concatenate", Section.SHAPES)
def _concatenate(ctx: LoweringContext, *parts: Array) -> Array:
    return slicing.concatenate(parts, ctx.params["dimension"])


@rule("stack", Section.SHAPES)
def _stack(ctx: LoweringContext, *parts: Array) -> Array:
    return slicing.stack(parts, ctx.params["axis"])


@rule("tile", Section.SHAPES)
def _tile(ctx: LoweringContext, x: Array) -> Array:
    apart = tuple(itertools.chain(*zip(ctx.params["reps"], x.shape, strict=True)))
    return arrays.reshape(arrays.relabel(x, apart, range(1, len(apart), 2)), ctx.shape)


@rule("pad", Section.SHAPES)
def _pad(ctx: LoweringContext, x: Array, value: Array) -> Array:
    for axis, padding in enumerate(ctx.params["padding_config"]):
        if not math.prod(x.shape):
            return arrays.broadcast(value, ctx.shape)
        x = slicing.pad_axis(x, value, axis, *map(int, padding))
    return x
