"""Rules for the primitives that make arrays or rearrange them."""

from __future__ import annotations

import itertools
import math

import jax
import numpy as np

from jax_nki.codegen.algebra import arrays, indexing, slicing
from jax_nki.codegen.algebra.arrays import Array
from jax_nki.codegen.graph import Kind, graph
from jax_nki.codegen.rules.elementwise import convert
from jax_nki.codegen.rules.registry import Section, rule
from jax_nki.codegen.rules.walk import Site
from jax_nki.ir.dtypes import int32


@rule("iota", Section.SHAPES)
def _iota(site: Site) -> Array:
    return convert(arrays.iota(site.shape, site.params["dimension"]), site.dtype)


@rule("empty empty2", Section.SHAPES)
def _empty(site: Site) -> Array:
    return arrays.full(site.shape, 0, site.dtype)


@rule("axis_index", Section.SHAPES, "For the axes of `shard_map`'s mesh.")
def _axis_index(site: Site) -> Array:
    mesh, names = jax.sharding.get_abstract_mesh(), site.params["axis_name"]
    dims = [
        mesh.axis_names.index(name) for name in (names if isinstance(names, tuple) else [names])
    ]
    coordinates = np.indices(mesh.axis_sizes)[dims].reshape(len(dims), -1)
    indices = np.ravel_multi_index(tuple(coordinates), [mesh.axis_sizes[dim] for dim in dims])
    data = (indices.astype(np.int32).tobytes(),)
    table = graph().add(Kind.CONSTANT, (), data, (1, indices.size), int32)
    bounds = (0, int(indices.max()))
    return Array((), graph().add(Kind.RANK_ENTRY, (table,), (), (1, 1), int32, bounds))


@rule("broadcast_in_dim", Section.SHAPES)
def _broadcast_in_dim(site: Site, x: Array) -> Array:
    return arrays.relabel(x, site.shape, site.params["broadcast_dimensions"])


@rule("reshape squeeze", Section.SHAPES)
def _reshape(site: Site, x: Array) -> Array:
    if site.equation.primitive.name == "reshape" and site.params["dimensions"] is not None:
        x = arrays.transpose(x, site.params["dimensions"])
    return arrays.reshape(x, site.shape)


@rule("transpose", Section.SHAPES)
def _transpose(site: Site, x: Array) -> Array:
    return arrays.transpose(x, site.params["permutation"])


@rule("rev", Section.SHAPES)
def _rev(site: Site, x: Array) -> Array:
    return indexing.reverse(x, site.params["dimensions"])


@rule("slice", Section.SHAPES)
def _slice(site: Site, x: Array) -> Array:
    starts, steps = site.params["start_indices"], site.params["strides"] or ()
    return slicing.block(x, list(map(int, starts)), site.shape, list(map(int, steps)))


@rule("split", Section.SHAPES)
def _split(site: Site, x: Array) -> list[Array]:
    sizes = list(map(int, site.params["sizes"]))
    pieces = zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
    return [slicing.slice_axis(x, site.params["axis"], start, size) for start, size in pieces]


@rule("unstack", Section.SHAPES)
def _unstack(site: Site, x: Array) -> list[Array]:
    axis = site.params["axis"]
    return [slicing.pick(x, axis, position) for position in range(x.shape[axis])]


@rule("concatenate", Section.SHAPES)
def _concatenate(site: Site, *parts: Array) -> Array:
    return slicing.concatenate(parts, site.params["dimension"])


@rule("stack", Section.SHAPES)
def _stack(site: Site, *parts: Array) -> Array:
    return slicing.stack(parts, site.params["axis"])


@rule("tile", Section.SHAPES)
def _tile(site: Site, x: Array) -> Array:
    apart = tuple(itertools.chain(*zip(site.params["reps"], x.shape, strict=True)))
    return arrays.reshape(arrays.relabel(x, apart, range(1, len(apart), 2)), site.shape)


@rule("pad", Section.SHAPES)
def _pad(site: Site, x: Array, value: Array) -> Array:
    for axis, padding in enumerate(site.params["padding_config"]):
        if not math.prod(x.shape):
            return arrays.broadcast(value, site.shape)
        x = slicing.pad_axis(x, value, axis, *map(int, padding))
    return x
