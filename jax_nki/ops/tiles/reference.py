"""The tile ops in plain JAX. Like the kernels, they touch only a window wholly inside the array.

Every index is clamped here, before XLA sees it: its own clamping is not dependable.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_nki.ops.tiles.arguments import Fill, Shape, Window, lanes_of


def _clip(value: Any, low: int, high: int) -> Any:
    return lax.clamp(np.int32(low), value, np.int32(high))


class Placement:
    """One tile against an array of shape `extents`.

    Attributes:
      start: The tile's start in each moved dimension, near enough that no sum overflows.
      limit: Where the data ends, in each bounded dimension.
      sizes: The shape of the nearest window that is wholly inside the array.
      corner: That window's start, in each moved dimension.
    """

    def __init__(self, extents: Shape, window: Window, indices: Sequence[Any]) -> None:
        self.extents, self.shape = extents, window.shape
        self.sizes = tuple(map(min, window.shape, extents))
        given = iter(indices)
        self.start = {d: _clip(next(given), -self.shape[d], extents[d]) for d in window.moved}
        self.limit = {d: _clip(next(given), 0, extents[d]) for d in window.bounded}
        self.corner = {d: _clip(at, 0, extents[d] - self.sizes[d]) for d, at in self.start.items()}

    def corners(self) -> list[Any]:
        return [self.corner.get(dim, np.int32(0)) for dim in range(len(self.shape))]

    def read(self, x: Array) -> Array:
        return lax.dynamic_slice(x, self.corners(), self.sizes, allow_negative_indices=False)

    def in_bounds(self) -> Array:
        """Which elements of the tile are in bounds."""
        ends = dict(enumerate(self.extents)) | self.limit
        return _within(self.shape, self.start, ends)

    def to_tile(self, window: Array) -> Array:
        """The window's elements, at their places in the tile."""
        shifts = {dim: at - self.corner[dim] for dim, at in self.start.items()}
        return _shifted(window, shifts, self.shape)

    def over_window(self, tile: Array, window: Array) -> Array:
        """`window`, with the tile's in-bounds elements in their places."""
        shifts = {dim: self.corner[dim] - at for dim, at in self.start.items()}
        ends = dict(enumerate(self.shape))
        for dim, limit in self.limit.items():
            ends[dim] = _clip(limit - self.start.get(dim, np.int32(0)), 0, self.shape[dim])
        covered = _within(self.sizes, shifts, ends)
        return lax.select(covered, _shifted(tile, shifts, self.sizes), window)


def _within(shape: Shape, starts: dict[int, Any], ends: dict[int, Any]) -> Array:
    """`0 <= starts + i < ends` in every dimension; a missing start is 0."""
    mask = jnp.ones(shape, bool)
    for dim, size in enumerate(shape):
        if dim in starts or not isinstance(ends[dim], int) or size > ends[dim]:
            position = lax.iota(jnp.int32, size) + starts.get(dim, 0)
            mask &= lax.broadcast_in_dim((position >= 0) & (position < ends[dim]), shape, (dim,))
    return mask


def _shifted(x: Array, shifts: dict[int, Any], shape: Shape) -> Array:
    """`x[shifts + i]` for each `i` in `shape`, and anything where that is outside `x`."""
    for dim, size in enumerate(shape):
        length = x.shape[dim]
        padding = [(0, 0, 0)] * x.ndim
        padding[dim] = (size, size, 0) if dim in shifts else (0, size - length, 0)
        if padding[dim] != (0, 0, 0):
            x = lax.pad(x, np.zeros((), x.dtype), padding)
        if dim in shifts:
            first = _clip(shifts[dim], -size, length) + size
            x = lax.dynamic_slice_in_dim(x, first, size, dim, allow_negative_indices=False)
    return x


def _over_lanes(fun: Callable[..., Any], lanes: Shape) -> Callable[..., Any]:
    return functools.reduce(lambda inner, _: jax.vmap(inner), lanes, fun)


def load(x: Array, *indices: Array, window: Window, fill: Fill, **_: Any) -> Array:
    if 0 in x.shape + (shape := lanes_of(indices) + window.shape):
        return lax.full(shape, fill.value, x.dtype)

    def one_tile(*indices: Array) -> Array:
        place = Placement(x.shape, window, indices)
        filled = lax.full(window.shape, fill.value, x.dtype)
        return lax.select(place.in_bounds(), place.to_tile(place.read(x)), filled)

    return jnp.asarray(_over_lanes(one_tile, lanes_of(indices))(*indices))


def store(
    x: Array, tiles: Array, *indices: Array, window: Window, accumulate: bool, **_: Any
) -> Array:
    if not x.size or not tiles.size:
        return x

    def one_window(tile: Array, *indices: Array) -> tuple[Array, list[Any]]:
        place = Placement(x.shape, window, indices)
        under = jnp.zeros(place.sizes, x.dtype) if accumulate else place.read(x)
        return place.over_window(tile, under), place.corners()

    lanes = lanes_of(indices)
    windows, corners = _over_lanes(one_window, lanes)(tiles, *indices)
    if not lanes and not accumulate:
        return lax.dynamic_update_slice(x, windows, corners, allow_negative_indices=False)
    dims = tuple(range(x.ndim))
    numbers = lax.ScatterDimensionNumbers(tuple(len(lanes) + dim for dim in dims), (), dims)
    scatter = lax.scatter_add if accumulate else lax.scatter
    return scatter(x, jnp.stack(corners, axis=-1), windows, numbers, mode="promise_in_bounds")
