"""Cuts the groups of `ragged_dot` into row tiles, for its kernels and for its references."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_nki.ir.chips import MOVING_COLUMNS, PARTITIONS
from jax_nki.kernels.lib.ranges import ceil_div
from jax_nki.kernels.row_tiles import Kind
from jax_nki.ops import ragged
from jax_nki.ops.ragged import Shape

_ZERO = np.int32(0)  # Under `jax.enable_x64`, a Python zero would be an int64.
_SLOTS = (8, 4, 2, 1)  # The tiles that a trip may take.
_AMPLE_TRIP = 512  # Matmul instructions in bfloat16, which take sixteen times a trip's own cost.
MANY_MATMULS = 128  # For one strip. With more, fewer kinds of tile keep the kernel's size down.


class Part(NamedTuple):
    """The rows of each group that go into tiles of one kind: `size` of them from `offset`.

    There are no more than `most_tiles` such tiles, whatever the sizes.
    """

    rows: int
    offset: Array | int
    size: Array
    most_tiles: int


class Groups:
    """The groups of all lanes, with those that share weights next to each other.

    Attributes:
      sizes: The rows in each, with an axis for the groups and for each level of lanes.
      shared: The axes of `sizes` along which the weights are the same. They come last.
    """

    def __init__(self, sizes: Array, m: int, first: Shape, second: Shape, weights: Shape) -> None:
        """Takes groups of `m` rows, and the shapes of the two matrices and the weights."""
        rank = sizes.ndim - 1
        self._lanes = jnp.broadcast_shapes(
            *(x[:rank] for x in (sizes.shape, first, second, weights))
        )
        self._m, self._count, self._shapes = m, sizes.shape[-1], (first, second, weights)
        is_shared = [axis < rank and weights[axis] < self._lanes[axis] for axis in range(rank + 1)]
        self._order = sorted(range(rank + 1), key=is_shared.__getitem__)
        self.shared = tuple(range(rank + 1 - sum(is_shared), rank + 1))
        ends = ragged.running_totals(sizes, m)
        starts = jnp.pad(ends[..., :-1], [(0, 0)] * rank + [(1, 0)], constant_values=_ZERO)
        self._starts, self.sizes = self._ordered(starts), self._ordered(ends - starts)

    def _ordered(self, values: Array | np.ndarray) -> Array:
        return jnp.broadcast_to(values, (*self._lanes, self._count)).transpose(self._order)

    def usual_height(self) -> int:
        """One height for all tiles, which pads a mean group by a quarter at most."""
        taller = (rows for rows in (256, 512, 1024) if self._m >= 2 * rows * self._count)
        return self.fitted(max(taller, default=PARTITIONS))

    def fitted(self, rows: int) -> int:
        """So many rows, or as few strips as hold the whole matrix."""
        return (
            self._m
            if self._m <= PARTITIONS
            else min(rows, ceil_div(self._m, PARTITIONS) * PARTITIONS)
        )

    def heights(self, most_strips: int, matmuls: int) -> list[int]:
        """Evenly spaced heights up to twice the mean group's, so that most groups are one tile."""
        mean = ceil_div(self._m, self._count * PARTITIONS)
        tallest = ceil_div(self.fitted(min(2 * mean, most_strips) * PARTITIONS), PARTITIONS)
        unit = ceil_div(tallest, 8 if matmuls <= MANY_MATMULS else 4)
        steps = range(unit, tallest + unit, unit)
        return [self.fitted(strips * PARTITIONS) for strips in steps]

    def by_height(self, sizes: Array, offset: Array | int, heights: Sequence[int]) -> list[Part]:
        """Puts each of `sizes` in the lowest tile that holds it, if there is one."""
        parts = []
        for low, high in zip([0, *heights], heights, strict=False):
            size = jnp.where((low < sizes) & (sizes <= high), sizes, _ZERO)
            most = math.prod(self._lanes) * min(self._count, self._m // (low + 1))
            parts.append(Part(high, offset, size, most))
        return parts

    def remainder(self, rows: int, parts: Sequence[Part], low: int = 0) -> Part:
        """What `parts` leave of each group. A tile that is not full has more than `low` rows."""
        most = min(self._m // (low + 1), (self._m + self._count * (rows - 1)) // rows)
        return Part(rows, 0, self.sizes - sum(x.size for x in parts), math.prod(self._lanes) * most)

    def rows_left(self, rows: int) -> Part:
        """The rows after each lane's last group."""
        is_last = self._ordered(np.arange(self._count) == self._count - 1)
        size = jnp.where(is_last, self._m - self._starts - self.sizes, _ZERO)
        return Part(rows, self.sizes, size, math.prod(self._lanes) * ceil_div(self._m, rows))

    def empty(self, rows: int) -> Part:
        """One row, which is never read, for each set of weights that has none."""
        is_empty = self.sizes.max(self.shared, keepdims=True) == 0
        is_first = np.indices(self.sizes.shape)[list(self.shared)].sum(0) == 0
        return Part(rows, 0, (is_empty & is_first).astype(jnp.int32), is_empty.size)

    def work(self, parts: Sequence[Part]) -> Work:
        """The tiles of one part after another. The parts must not overlap."""
        heights = np.array([x.rows for x in parts], np.int32).reshape(-1, *[1] * self.sizes.ndim)
        # Only a part that is cut into several tiles can have more than one for each group.
        lowest = min(part.rows for part in parts[-2:])
        capacity = math.prod(self._lanes) * (self._m // lowest + self._count + 2)
        tiles = ragged.cut_into_tiles(jnp.stack([x.size for x in parts]), heights, capacity)

        def look_up(values: Array) -> Array:
            return tiles.look_up(jnp.broadcast_to(values, (len(parts), *self.sizes.shape)))

        row = jnp.arange(heights.max(), dtype=jnp.int32)[None, :]
        starts = jnp.minimum(jnp.stack([self._starts + x.offset for x in parts]), self._m - 1)
        start = look_up(starts) + tiles.offset
        rows = start[:, None] + jnp.minimum(row, jnp.maximum(tiles.size - 1, 0)[:, None])
        *matrices, weights = self._shapes
        lanes = (ragged.lane_numbers(shape, self._lanes)[..., None] for shape in matrices)
        first, second = (look_up(self._ordered(x))[:, None] * self._m + rows for x in lanes)
        which = look_up(self._ordered(ragged.lane_numbers(weights, (*self._lanes, self._count))))
        ends = tiles.ends.reshape(len(parts), -1)[:, -1]
        return Work(ends, first, second, row < tiles.size[:, None], which)


class Work(NamedTuple):
    """Tiles of rows, each within one group. Spare entries follow them.

    Attributes:
      ends: For each part, how many tiles there are up to its end.
      first, second: `[tile, row]`: rows of the two matrices, with lanes flattened. A tile that its
        group does not fill repeats its last row.
      is_own: `[tile, row]`: whether the row is not such a repeat.
      weights: `[tile]`: which weights, with lanes flattened.
    """

    ends: Array
    first: Array
    second: Array
    is_own: Array
    weights: Array

    def skipping(self, rows: Array, beyond: int) -> Array:
        """`first` or `second`, with a row that is out of bounds in place of each repeat."""
        return jnp.where(self.is_own, rows, np.int32(beyond))

    def has_weights_of_neighbour(self, step: int) -> Array:
        """Whether each tile's weights are those of the tile `step` places on."""
        padding = [(-step, step, 0)]
        entry = jnp.arange(len(self.weights), dtype=jnp.int32)
        weights = jnp.where(entry < self.ends[-1], self.weights, np.int32(-1))
        return lax.pad(weights, np.int32(-1), padding) == self.weights

    def for_kernel(self, kinds: Sequence[Kind], groups: Array) -> tuple[Array, Array]:
        """The table and the bounds, as `kernels.row_tiles` describes them."""
        tiles, rows = self.first.shape
        fields = jnp.stack([self.first, self.second, -self.is_own.astype(jnp.int32)], axis=-1)
        fields = lax.pad(fields, _ZERO, [(0, 0, 0), (0, -rows % PARTITIONS, 0), (0, 0, 0)])
        fields = (
            fields.reshape(tiles, -1, PARTITIONS, 3).swapaxes(1, 2).reshape(tiles, PARTITIONS, -1)
        )
        header = jnp.stack([groups, -self.has_weights_of_neighbour(-1).astype(jnp.int32)], axis=-1)
        table = jnp.concatenate(
            [jnp.broadcast_to(header[:, None], (tiles, PARTITIONS, 2)), fields], -1
        )
        loops = np.array(
            [(kind, n) for kind, (_, slots) in enumerate(kinds) for n in slots], np.int32
        )
        counts = self.ends - lax.pad(self.ends, _ZERO, [(1, -1, 0)])
        # Each loop leaves the tiles that do not fill a trip to the next, whose trips are shorter.
        ends, counts = (ragged.take(x, loops[:, 0]) for x in (self.ends, counts))
        return table, lax.pad(ends - lax.rem(counts, loops[:, 1]), _ZERO, [(1, 0, 0)])[None]


def matmuls_per_strip(depth: int, columns: int, itemsize: int) -> int:
    """The tensor engine's time on 128 rows, in instructions as long as one of bfloat16."""
    return ceil_div(depth, PARTITIONS) * ceil_div(columns, MOVING_COLUMNS) * itemsize**2 // 4


def kinds_of(parts: Sequence[Part], matmuls: int) -> tuple[Kind, ...]:
    """A short tile takes as long as two strips, since it must still move its group's weights."""
    kinds = []
    for part in parts:
        most = min(_AMPLE_TRIP // (matmuls * max(part.rows // PARTITIONS, 2)), part.most_tiles)
        kinds.append((part.rows, tuple(n for n in _SLOTS if n <= max(most, 1))))
    return tuple(kinds)
