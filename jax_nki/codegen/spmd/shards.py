"""One device's part of a value, and the collectives that change which part that is."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_nki.jaxpr.layouts import Layout, MeshAxes, axes_in
from jax_nki.jaxpr.varying import manual_axes

_ALL_REDUCE = {"add": lax.psum, "maximum": lax.pmax, "minimum": lax.pmin}


class Partial(NamedTuple):
    """What is left of a reduction: to combine the devices along `axes`, and cast to `dtype`."""

    axes: MeshAxes
    operator: str
    dtype: Any


class Shard(NamedTuple):
    local: Array
    layout: Layout
    partial: Partial | None = None

    def only_combining(self, axes: MeshAxes) -> "Shard":
        """Gives up what is left of a reduction, except along `axes`."""
        if self.partial is None:
            return self
        kept = tuple(axis for axis in self.partial.axes if axis in axes)
        return self._replace(partial=self.partial._replace(axes=kept))


def first_term(x: Array, axes: MeshAxes) -> Array:
    """Terms, one on each device, whose sum along `axes` is `x`."""
    return jnp.where(lax.axis_index(axes) == 0, x, jnp.zeros_like(x)) if axes else x


def reshard(shard: Shard, wanted: Layout) -> Shard:
    x, layout = shard.local, list(shard.layout)

    def lacking(dim: int) -> MeshAxes:
        """The axes that would split a dimension further, if it is split right so far."""
        count = len(layout[dim])
        return wanted[dim][count:] if wanted[dim][:count] == layout[dim] else ()

    def cut(is_ready: Callable[[MeshAxes], bool]) -> None:
        nonlocal x
        for dim in range(len(layout)):
            if (axes := lacking(dim)) and is_ready(axes):
                size = x.shape[dim] // lax.axis_size(axes)
                start = lax.axis_index(axes) * size
                x = lax.dynamic_slice_in_dim(x, start, size, dim, allow_negative_indices=False)
                layout[dim] += axes

    if shard.partial:
        axes, operator, dtype = shard.partial
        for dim in range(len(layout)) if operator == "add" else ():
            if dealt := tuple(itertools.takewhile(axes.__contains__, lacking(dim))):
                x = lax.psum_scatter(x, dealt, scatter_dimension=dim, tiled=True)
                layout[dim] += dealt
                axes = tuple(axis for axis in axes if axis not in dealt)
        # In the mesh's order, the ranks are likelier to form a ring.
        axes = tuple(axis for axis in manual_axes() if axis in axes)
        x = (_ALL_REDUCE[operator](x, axes) if axes else x).astype(dtype)
    cut(lambda axes: set(axes).isdisjoint(axes_in(layout)))  # First, so that less is gathered.
    for dim, axes in enumerate(layout):
        kept = max(n for n in range(len(axes) + 1) if axes[:n] == wanted[dim][:n])
        if not (surplus := axes[kept:]):
            continue
        takers = [i for i in range(len(layout)) if lacking(i)[: len(surplus)] == surplus]
        if takers:
            x = lax.all_to_all(x, surplus, takers[0], dim, tiled=True)
            layout[takers[0]] += surplus
        else:
            x = lax.all_gather(x, surplus, axis=dim, tiled=True)
        layout[dim] = axes[:kept]
    cut(lambda _: True)
    return Shard(x, wanted)
