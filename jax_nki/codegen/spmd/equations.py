"""Splits one equation over a mesh: chooses among its ways, and computes one device's part."""

import math
from collections.abc import Hashable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_nki import compat
from jax_nki.codegen.graph.shapes import Shape
from jax_nki.codegen.lower.errors import cannot_compile
from jax_nki.codegen.lower.registry import RULES, Trait, has_trait
from jax_nki.codegen.spmd.shards import Partial, Shard
from jax_nki.codegen.ways import COMBINERS, SEARCH, Way, divided_params, types_in, ways_of
from jax_nki.jaxpr.decompositions.registry import DECOMPOSITIONS, Section
from jax_nki.jaxpr.layouts import Layout, MeshAxes, axes_in, count_devices, local_shape
from jax_nki.jaxpr.tracing import Arrays, avals_of

Splits = dict[Way, MeshAxes]  # The ways that were chosen, and the mesh axes that each is over.

# A gather or scatter along the dimension that it indexes. A device serves the rows that it holds.
_LOOKUP = "lookup"
# `lax`'s collectives, with the parameters that name the dimensions which each cuts or joins.
_COLLECTIVES = dict.fromkeys(("psum", "pmin", "pmax", "ppermute"), tuple[str, ...]()) | {
    "all_gather": ("all_gather_dimension",),
    "reduce_scatter": ("scatter_dimension",),
    "all_to_all": ("split_axis", "concat_axis"),
}
_OF_BOOLS = {"reduce_or": "maximum", "reduce_and": "minimum"}


def is_identity(equation: JaxprEqn) -> bool:
    """Whether each result is an operand: it has both traits, and is not a choice among several."""
    moves = Trait.ELEMENTWISE | Trait.MOVES_DATA
    has_one_each = len(equation.invars) == len(equation.outvars)
    return has_one_each and equation.primitive.name in RULES and has_trait(equation, moves)


def collective_axes(equation: JaxprEqn) -> MeshAxes:
    """The mesh axes of one of `lax`'s collectives, unless it is over a `vmap`'s lanes too."""
    if equation.primitive.name not in _COLLECTIVES:
        return ()
    named = equation.params.get("axis_name") or equation.params["axes"]
    axes = named if isinstance(named, tuple) else (named,)
    return () if any(isinstance(axis, int) for axis in axes) else axes


def is_our_op(equation: JaxprEqn) -> bool:
    entry = DECOMPOSITIONS.get(equation.primitive.name)
    return entry is not None and entry.section is Section.INTERNAL


def is_indexed(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "gather" or equation.primitive.name.startswith("scatter")


def mesh_ways(equation: JaxprEqn) -> list[Way]:
    if collective_axes(equation):
        return list(_beside_collective(equation))
    if equation.primitive.name not in RULES:
        return []
    return [*ways_of(equation), *(_lookups(equation) if is_indexed(equation) else ())]


def _beside_collective(equation: JaxprEqn) -> Iterator[Way]:
    """Axes that are not manual may split the dimensions that a collective leaves alone."""
    operand, result, *others = types_in(equation)
    touched = [equation.params[key] for key in _COLLECTIVES[equation.primitive.name]]
    dims = [
        [dim for dim in range(x.ndim) if dim not in touched or x.ndim < other.ndim]
        for x, other in ((operand, result), (result, operand))
    ]
    for before, after in zip(*dims, strict=True) if not others else ():
        yield Way((before,), (after,))


def _lookups(equation: JaxprEqn) -> Iterator[Way]:
    _, dropped, started, *_ = equation.params["dimension_numbers"]
    for dim in map(int, started):
        if equation.primitive is not lax.gather_p:
            yield from [Way((dim, None, None), (dim,), _LOOKUP)] if dim in dropped else ()
        elif equation.params["slice_sizes"][dim] == 1:
            yield Way((dim, None), (None,), _LOOKUP)


def choose(equation: JaxprEqn, operands: Sequence[Layout], wished: Layout) -> Splits:
    """Gives mesh axes to ways. `wished` is for the first result."""
    ways, sizes = mesh_ways(equation), [aval.size for aval in avals_of(equation.invars)]

    def held(way: Way) -> list[tuple[int, MeshAxes]]:
        """The size of each operand that the way splits, and the axes that it has there."""
        parts = zip(sizes, operands, way.operands, strict=True)
        return [(size, layout[dim]) for size, layout, dim in parts if dim is not None]

    def wish(way: Way) -> MeshAxes:
        return () if way.results[0] is None else wished[way.results[0]]

    reductions = [way for way in ways if way.combines and len({x for _, x in held(way)}) == 1]
    as_they_are = [(size, way, axes) for way in ways for size, axes in held(way)]
    as_they_are.sort(key=lambda each: (each[2] != wish(each[1]), -each[0]))
    candidates = [  # Those that move the least data come first.
        *((way, held(way)[0][1]) for way in reductions),
        *((way, axes) for _, way, axes in as_they_are),
        *((way, wish(way)) for way in ways),
    ]
    splits: Splits = {}
    for way, axes in candidates:
        is_free = axes and way not in splits and set(axes).isdisjoint(axes_in(splits.values()))
        if is_free and way.fits(types_in(equation), lax.axis_size(axes)):
            splits[way] = axes
    return splits


def reshaped_in_place(equation: JaxprEqn, held: Sequence[Layout], wished: Layout) -> Shape | None:
    """For a reshape after which each device has the same elements, the shape of its part."""
    if equation.primitive is not lax.reshape_p or equation.params["dimensions"] is not None:
        return None
    mesh, (operand, result) = jax.sharding.get_abstract_mesh(), types_in(equation)

    def strides(shape: Shape, layout: Layout) -> dict[Hashable, float]:
        """For each mesh axis, how far apart the first elements of neighbouring devices are."""
        return {
            axis: math.prod(shape[dim:]) / count_devices(mesh, axes[: i + 1])
            for dim, axes in enumerate(layout)
            for i, axis in enumerate(axes)
        }

    part = local_shape(mesh, result.shape, wished)
    is_even = math.prod(part) * count_devices(mesh, axes_in(wished)) == result.size
    is_same = strides(operand.shape, held[0]) == strides(result.shape, wished)
    return part if any(wished) and is_even and is_same else None


def layouts_for(equation: JaxprEqn, splits: Splits) -> tuple[list[Layout], list[Layout]]:
    """The layouts of the operands, and of the results."""
    types = types_in(equation)
    layouts: list[list[MeshAxes]] = [[()] * aval.ndim for aval in types]
    for way, axes in splits.items():
        for layout, dim in zip(layouts, way.operands + way.results, strict=True):
            if dim is not None:
                layout[dim] = axes
    found, count = list(map(tuple, layouts)), len(equation.invars)
    return found[:count], found[count:]


def compute(equation: JaxprEqn, splits: Splits, operands: Arrays) -> list[Shard]:
    """Applies the equation to operands that have the layouts of `layouts_for`."""
    layouts = layouts_for(equation, splits)[1]
    for way, axes in splits.items():
        if way.combines is None:
            params = divided_params(equation, way, lax.axis_size(axes))
            equation = equation.replace(params=equation.params | params)
    shared = {way: axes for way, axes in splits.items() if way.combines}
    if not shared:
        return list(map(Shard, compat.bind(equation, operands), layouts))
    axes, operator = axes_in(shared.values()), next(iter(shared)).combines
    if operator == SEARCH:
        return list(map(Shard, _search(equation, operands[0], axes), layouts))
    if operator == _LOOKUP:
        dims = {way.operands[0] or 0: each for way, each in shared.items()}
        return [_look_up(equation, dims, layouts[0], *operands)]
    return [_reduce(equation, axes, str(operator), layouts[0], operands)]


def _widened(dtype: np.dtype) -> np.dtype:
    """The dtype in which partial results travel, so that a sum is rounded once."""
    if dtype.itemsize >= 4:
        return dtype
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32)


def _reduce(
    equation: JaxprEqn, axes: MeshAxes, operator: str, layout: Layout, operands: Arrays
) -> Shard:
    dtype = avals_of(equation.outvars)[0].dtype
    wide = _widened(dtype)
    if dtype.itemsize > 4:
        problem = f"its {dtype} result spans devices, which exchange 32 bits; pass a 32-bit dtype"
        raise cannot_compile(equation, problem)
    if dtype == np.bool_:
        (local,) = compat.bind(equation, operands)
        operator = "maximum" if operator == "add" else _OF_BOOLS.get(operator, operator)
    elif equation.primitive is lax.dot_general_p:
        params = equation.params | {"preferred_element_type": wide}
        (local,) = compat.bind(equation.replace(params=params), operands)
    else:
        (local,) = compat.bind(equation, [x.astype(wide) for x in operands])
    if operator in COMBINERS.values():
        return Shard(local.astype(wide), layout, Partial(axes, operator, dtype))
    over_devices = equation.replace(params=equation.params | {"axes": (0,)})
    return Shard(compat.bind(over_devices, [lax.all_gather(local, axes)])[0].astype(dtype), layout)


def _search(equation: JaxprEqn, x: Array, axes: MeshAxes) -> Arrays:
    """Searches each device's part, and then the best of every device."""
    params, is_top_k = equation.params, equation.primitive is lax.top_k_p
    (dim,) = [params["axis"]] if is_top_k else params["axes"]
    if is_top_k:
        at_most = params | {"k": min(params["k"], x.shape[dim])}
        best, places = compat.bind(equation.replace(params=at_most), [x])
    else:
        best = (x.max if equation.primitive is lax.argmax_p else x.min)(dim, keepdims=True)
        places = jnp.expand_dims(compat.bind(equation, [x])[0], dim)
    places = places.astype(np.int32) + lax.axis_index(axes) * x.shape[dim]
    best, places = lax.all_gather((best, places), axes, axis=dim, tiled=True)
    *values, chosen = compat.bind(equation, [best])
    chosen = chosen if is_top_k else jnp.expand_dims(chosen, dim)
    found = jnp.take_along_axis(places, chosen, dim, mode="promise_in_bounds").astype(chosen.dtype)
    return [*values, found if is_top_k else found.squeeze(dim)]


def _look_up(
    equation: JaxprEqn, dims: dict[int, MeshAxes], layout: Layout, *operands: Array
) -> Shard:
    x, indices, *updates = operands
    params, whole = equation.params, avals_of(equation.invars)[0].shape
    windows, _, started, *_ = params["dimension_numbers"]
    columns = list(jnp.unstack(indices.astype(_widened(indices.dtype)), axis=-1))
    is_own = jnp.ones(indices.shape[:-1], bool)
    for dim, axes in dims.items():
        position = list(started).index(dim)
        index = columns[position]
        clamped = jnp.clip(index, 0, whole[dim] - 1)
        first = (lax.axis_index(axes) * x.shape[dim]).astype(index.dtype)
        is_own &= (first <= clamped) & (clamped < first + x.shape[dim])
        # An index that is out of bounds stays so, on the device that holds the nearest row.
        columns[position] = (
            clamped if params["mode"] == lax.GatherScatterMode.CLIP else index
        ) - first
    promises = {"indices_are_sorted": False, "unique_indices": False}
    if updates:
        if params["mode"] == lax.GatherScatterMode.CLIP:
            columns = _clipped(columns, equation, dims, x, updates[0])
        dropping = params | promises | {"mode": lax.GatherScatterMode.FILL_OR_DROP}
        local = [x, jnp.stack(columns, -1), *updates]
        return Shard(compat.bind(equation.replace(params=dropping), local)[0], layout)
    if params["mode"] == lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        params = params | {"mode": lax.GatherScatterMode.CLIP}
    (found,) = compat.bind(equation.replace(params=params | promises), [x, jnp.stack(columns, -1)])
    wide = found.astype(_widened(found.dtype))
    # Unlike 0.0, adding -0.0 changes no float.
    nothing = jnp.array(-0.0 if jnp.issubdtype(wide.dtype, jnp.floating) else 0, wide.dtype)
    own = jnp.where(lax.expand_dims(is_own, windows), wide, nothing)
    return Shard(own, layout, Partial(axes_in(dims.values()), "add", found.dtype))


def _clipped(
    columns: Arrays, scatter: JaxprEqn, skipped: dict[int, MeshAxes], x: Array, updates: jax.Array
) -> Arrays:
    """Clips a scatter's indices as its mode would, except those into the `skipped` dimensions."""
    windows, dropped, started, batched, _ = scatter.params["dimension_numbers"]
    spanned = [dim for dim in range(x.ndim) if dim not in (*dropped, *batched)]
    sizes = dict(zip(spanned, (updates.shape[dim] for dim in windows), strict=True))
    return [
        index if dim in skipped else jnp.clip(index, 0, x.shape[dim] - sizes.get(dim, 1))
        for index, dim in zip(columns, started, strict=True)
    ]
