"""Rules for dynamic slices, gathers and scatters."""

import functools
from collections.abc import Sequence

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jax_nki import compat
from jax_nki.codegen.graph import Array
from jax_nki.codegen.graph.shapes import Shape, without
from jax_nki.codegen.lower.limits import tiles
from jax_nki.codegen.lower.registry import LoweringContext, Section, Trait, rule
from jax_nki.ir.dtypes import int32
from jax_nki.jaxpr.inplace_updates import window_shape

from ..builders import arrays, gathers, indexing, integers, scatters, slicing, subnormals
from ..builders.arrays import elementwise
from ..builders.scatters import Addresses
from ..builders.values import Value

_IN_HBM = "An array of more than 4 MiB stays in HBM, and only the window moves."
_INDEX_OPTIONS = ("indices_are_sorted", "mode", "unique_indices")
_MOVES_WINDOW = Trait.INDEXES | Trait.MOVES_DATA

# Only the part of the array that is read or written costs instructions.
_read = functools.partial(rule, Section.INDEXING, fewest_instructions=lambda e: tiles(e.outvars))
_write = functools.partial(
    rule, Section.INDEXING, fewest_instructions=lambda e: tiles(e.invars[1:])
)


@_read("dynamic_slice", note=_IN_HBM, parameters={"slice_sizes"}, traits=_MOVES_WINDOW)
def _dynamic_slice(ctx: LoweringContext, x: Array, *starts: Array) -> Array:
    return indexing.dynamic_slice(x, starts, ctx.shape)


@_write("dynamic_update_slice", note=_IN_HBM, traits=_MOVES_WINDOW)
def _dynamic_update_slice(_: LoweringContext, x: Array, update: Array, *starts: Array) -> Array:
    return indexing.dynamic_update(x, update, starts)


def _is_unclamped(start: Value, clamped: Value) -> Value:
    return integers.widened(start).view(int32).equals(clamped)


def _addresses(
    operand: Shape,
    indices: Array,
    shape: Shape,
    window_axes: Sequence[int],
    dropped: Sequence[int],
    started: Sequence[int],
    batching: tuple[Sequence[int], Sequence[int]],
) -> Addresses:
    """Reads XLA's dimension numbers, which mean the same for a gather and a scatter."""
    outer = without(range(len(shape)), window_axes)
    windowed = without(range(len(operand)), (*dropped, *batching[0]))
    windows = dict(zip(windowed, map(int, window_axes), strict=True))
    components = {int(axis): component for component, axis in enumerate(started)}
    kept = {int(axis): outer[index] for axis, index in zip(*batching, strict=True)}
    positions, checks, runs = {}, [], {}
    for axis in without(range(len(operand)), kept):
        extent = shape[windows[axis]] if axis in windows else 1
        position = arrays.iota(shape, windows[axis]) if extent > 1 else arrays.full(shape, 0, int32)
        if axis in components:
            start = arrays.relabel(
                slicing.component(indices, len(outer), components[axis]), shape, outer
            )
            clamped = arrays.clamped(start, operand[axis] - extent)
            if not 0 <= start.node.bounds[0] <= start.node.bounds[1] <= operand[axis] - extent:
                checks.append(elementwise(_is_unclamped, start, clamped))
            if 1 < extent < operand[axis]:
                runs[axis] = clamped, windows[axis]
            position = gathers.add(position, clamped)
        if extent < operand[axis]:
            positions[axis] = position
        elif extent > 1:
            kept[axis] = windows[axis]
    return Addresses(positions, {a: b for a, b in kept.items() if operand[a] > 1}, checks, runs)


@_read(
    "gather",
    note="Any dimension numbers and mode. No index can fault.",
    parameters={"dimension_numbers", "fill_value", "slice_sizes", *_INDEX_OPTIONS},
    traits=Trait.INDEXES,
)
def _gather(ctx: LoweringContext, x: Array, indices: Array) -> Array:
    numbers = ctx.params["dimension_numbers"]
    at = _addresses(
        x.shape,
        indices,
        ctx.shape,
        numbers.offset_dims,
        numbers.collapsed_slice_dims,
        numbers.start_index_map,
        (numbers.operand_batching_dims, numbers.start_indices_batching_dims),
    )
    result = gathers.take(x, ctx.shape, at.positions, at.kept)
    if ctx.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return result
    fill = arrays.full((), ctx.params["fill_value"], x.dtype)
    return arrays.where(at.valid(ctx.shape), result, fill)


def _applies_function(equation: JaxprEqn) -> str | None:
    jaxpr = equation.params["update_jaxpr"]
    if equation.primitive.name == "scatter" and jaxpr and (jaxpr.eqns or jaxpr.constvars):
        return "it applies a function; write x.at[i].set(f(x[i])) in place of x.at[i].apply(f)"
    return None


def _scatter(
    op: str | None, ctx: LoweringContext, x: Array, indices: Array, updates: Array
) -> Array:
    if op is None and (function := ctx.params["update_jaxpr"]) is not None:
        # This is `x.at[i].apply(f)`, where `f` returns a constant or its argument.
        (result,), (old, _) = function.outvars, function.invars
        if result is old:
            return x
        if isinstance(result, Literal):
            updates = arrays.full(updates.shape, np.asarray(result.val).item(), x.dtype)
    if not updates.size:
        return x
    if op == "multiply":
        updates = subnormals.flushed_array(updates)
    numbers = ctx.params["dimension_numbers"]
    at = _addresses(
        x.shape,
        indices,
        updates.shape,
        numbers.update_window_dims,
        numbers.inserted_window_dims,
        numbers.scatter_dims_to_operand_dims,
        (numbers.operand_batching_dims, numbers.scatter_indices_batching_dims),
    )
    clips = ctx.params["mode"] == lax.GatherScatterMode.CLIP
    if clips:
        at = at._replace(checks=())
    if op == "subtract":
        op, updates = "add", elementwise(_negated, updates)
    if ctx.result.dtype == np.bool_ and op is not None:
        op = "bitwise_or" if op in ("add", "maximum") else "bitwise_and"
    started = list(map(int, numbers.scatter_dims_to_operand_dims))
    if indices.size == len(started) and updates.size > updates.extent(at.kept.values()):
        # One window, as in `x.at[1:-1]`, with more than one position along some axis.
        window = window_shape(numbers, len(x.shape), updates.shape)
        starts = [arrays.full((), 0, int32)] * len(window)
        for component, axis in enumerate(started):
            starts[axis] = slicing.pick(arrays.reshape(indices, [indices.size]), 0, component)
        update = arrays.reshape(updates, window)
        return scatters.scatter_window(
            op, x, update, starts, Array((), at.valid(updates.shape).node)
        )
    is_unique = ctx.params["unique_indices"] and not clips
    return scatters.scatter(op, x, updates, at, is_unique)


def _negated(x: Value) -> Value:
    return (-x).to(x.dtype) if x.is_float else integers.wrapped(-integers.widened(x), x.dtype)


for _name, _op in {
    "scatter": None,
    "scatter-add": "add",
    "scatter-sub": "subtract",
    "scatter-mul": "multiply",
    "scatter-min": "minimum",
    "scatter-max": "maximum",
}.items():
    _write(
        _name,
        note="Any dimension numbers and mode. Indices may repeat, and none can fault.",
        parameters=compat.PARAMETERS["scatter"],
        traits=Trait.INDEXES,
        unsupported_reason=_applies_function,
    )(functools.partial(_scatter, _op))
