"""The primitives that partitioning adds, to pass between replicated values and split ones."""

import functools
import math

from jax.extend.core import Primitive

from jax_nki.codegen.graph import Array, graph, ops
from jax_nki.codegen.graph.shapes import coalesce, split_off
from jax_nki.codegen.lower.registry import LoweringContext, Section, rule
from jax_nki.codegen.lower.rules.elementwise import convert
from jax_nki.ir.dtypes import int32

from ..builders import (
    arrays,
    cores,
    gathers,
    matrices,
    reductions,
    relayout,
    selection,
    slicing,
    subnormals,
)

own_half_p = Primitive("own_half")  # This core's half of a replicated value.
join_p = Primitive("join_halves")  # The whole of a split value.
combine_p = Primitive("combine_cores")  # The total of the cores' partial results.
search_p = Primitive("search_halves")  # An `argmax`, `argmin` or `top_k` along a split axis.
output_half_p = Primitive("output_half")  # The whole, as an output that each core writes half of.
search_p.multiple_results = True


@rule(Section.INTERNAL, own_half_p.name)
def _own_half(ctx: LoweringContext, x: Array) -> Array:
    return cores.own_half(x, ctx.params["axis"])


@rule(Section.INTERNAL, join_p.name)
def _join(ctx: LoweringContext, x: Array) -> Array:
    return cores.join(x, ctx.params["axis"])


@rule(Section.INTERNAL, combine_p.name)
def _combine(ctx: LoweringContext, x: Array) -> Array:
    """Both cores take the two in the same order, and so get the same bits."""
    combine = functools.partial(reductions.combine, ctx.params["operator"])
    return arrays.cast(arrays.elementwise(combine, *cores.both(x)), ctx.dtype)


@rule(Section.INTERNAL, search_p.name)
def _search(ctx: LoweringContext, x: Array) -> list[Array]:
    """Each core finds the best of its half, and then both choose among those of the two."""
    name, axis = ctx.params["name"], ctx.params["axis"]

    def best(y: Array) -> tuple[Array, Array]:
        if name == "top_k":
            return selection.top_k(y, ctx.shape[axis], axis)
        op = "maximum" if name == "argmax" else "minimum"
        value = reductions.reduce(op, y, [axis], keep=True)
        return value, arrays.reshape(reductions.position_of_extreme(op, y, axis), value.shape)

    flush = subnormals.flushed_if_computed if name == "top_k" else subnormals.flushed_array
    found, places = best(flush(x))
    first, second = cores.both(places)
    second = gathers.add(second, arrays.full((), x.shape[axis], int32))
    found, chosen = best(cores.join(found, axis))
    places = gathers.take_along(
        slicing.concatenate([first, second], axis), found.shape, {axis: chosen}
    )
    return (
        [found, places]
        if name == "top_k"
        else [convert(arrays.reshape(places, ctx.shape), ctx.dtype)]
    )


@rule(Section.INTERNAL, output_half_p.name)
def _output_half(ctx: LoweringContext, x: Array) -> Array:
    run = math.prod(x.shape[ctx.params["axis"] :])
    dims = coalesce(((x.size // run, 2 * run), (run, 1)))
    whole = relayout.in_order(x)
    # The last of these has a run in each row, which is sure to divide the pattern.
    parts = matrices.for_storing(whole), whole, matrices.regroup(whole, (x.size // run, run))
    part, (rows, columns) = next((y, found) for y in parts if (found := split_off(dims, y.columns)))
    op = ops.OwnPart(ops.Window(0, coalesce(rows), coalesce(columns), core_step=run))
    return arrays.of(ctx.shape, graph().append(op, [part], (1, 2 * x.size), x.dtype))
