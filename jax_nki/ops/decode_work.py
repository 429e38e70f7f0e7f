"""Cuts the live part of a KV cache into windows, and deals those to the kernel's slots."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_nki.ir.chips import MOVING_COLUMNS, PARTITIONS, SATURATING_BYTES, Target
from jax_nki.kernels.flash_decode import ROWS_TO_A_RUN, Tiling
from jax_nki.kernels.lib.ranges import ceil_div
from jax_nki.ops import ragged
from jax_nki.ops.ragged import Shape

_ZERO = np.int32(0)  # Under `jax.enable_x64`, a Python zero would be an int64.
_LONGEST_RUN = 16
_MOST_TILES = 64  # In a trip, on one core.
_MOST_BATCH = 32
_STATE_BYTES = 32 << 10  # What the slots' running sums may take of each partition.


class Windows(NamedTuple):
    """Windows on the cache that cover each stream's live positions, and never pass its end.

    Attributes:
      tiles: The live positions in tiles, with each stream as a segment.
      start: The position at which each tile's window starts. The last one may have moved back.
      lower, upper: Which part of the window is the tile.
    """

    tiles: ragged.Tiles
    start: Array
    lower: Array
    upper: Array


def windows(lengths: Array, cache_length: int, height: int, capacity: int) -> Windows:
    tiles = ragged.cut_into_tiles(lengths, height, capacity)
    start = jnp.minimum(tiles.offset, cache_length - height)
    lower = tiles.offset - start
    return Windows(tiles, start, lower, lower + tiles.size)


class Streams(NamedTuple):
    """How queries are dealt into the kernel's streams, each of which fits the partitions.

    Attributes:
      shape: `(*lanes, B, KV heads, parts of a KV head's group of queries)`.
      part: The queries in a part. The last part is padded.
    """

    shape: Shape
    part: int

    @classmethod
    def of(cls, sequences: Shape, query_heads: int, kv_heads: int) -> Streams:
        group = query_heads // kv_heads
        parts = -(-group // PARTITIONS)
        return cls((*sequences, kv_heads, parts), -(-group // parts))

    def pack(self, q: Array) -> Array:
        """`[..., H, D]` as `[stream, block of the depth, query, depth in a block]`."""
        *sequences, kv_heads, _ = self.shape
        depth, rows = q.shape[-1], min(q.shape[-1], PARTITIONS)
        q = jnp.broadcast_to(q, (*sequences, *q.shape[-2:]))
        q = q.reshape(math.prod(sequences) * kv_heads, -1, depth)
        padding = 0, -q.shape[1] % self.part, -depth % rows
        q = lax.pad(q, jnp.zeros((), q.dtype), [(0, after, 0) for after in padding])
        return q.reshape(math.prod(self.shape), self.part, -1, rows).swapaxes(1, 2)

    def unpack(self, out: Array, query_heads: int) -> Array:
        """`[stream, query, D]` as `[..., H, D]`."""
        *sequences, kv_heads, parts = self.shape
        out = out.reshape(-1, parts * self.part, out.shape[-1])
        return out[:, : query_heads // kv_heads].reshape(*sequences, query_heads, -1)

    def first_rows(self, cache: Shape) -> Array:
        """For each stream, its first row in a cache of this shape, seen as `[rows, D]`."""
        return ragged.lane_numbers((*cache[:-2], 1), self.shape) * cache[-2]


def _tiling(cache: Array, streams: Streams, target: Target) -> tuple[Tiling, tuple[int, ...]]:
    """The tiling, and the tiles in a trip of each loop.

    A long trip hides its own cost, but computes on all its slots, filled or not. So a trip takes at
    most a quarter of the cache, and the last may be one of a shorter loop.
    """
    (length, depth), queries = cache.shape[-2:], streams.part
    saturating = ceil_div(SATURATING_BYTES, depth * cache.dtype.itemsize)
    run = min(saturating, _LONGEST_RUN, MOVING_COLUMNS // queries, ceil_div(length, PARTITIONS))
    runs = min(length // run, PARTITIONS)
    # Shorter windows waste less at a stream's end. trn1 would spread a NaN from one to the other.
    is_halved = runs == PARTITIONS and 4 * queries <= PARTITIONS and target.chip.generation > 2
    slots = 2 if is_halved and 2 * run * queries <= MOVING_COLUMNS else 1
    tiles = ceil_div(math.prod(streams.shape) * ceil_div(length, runs * run), target.lnc)
    most = min(max(tiles // 4, min(tiles, 8)), _MOST_TILES)
    batch = min(PARTITIONS // queries, most, _MOST_BATCH)
    batches = min(most // batch, max(_STATE_BYTES // (4 * slots * (depth + 2)), 1))
    loops = dict.fromkeys(max(batches * batch // share, 1) for share in (1, 2, 4, 16))
    return Tiling(runs, run, slots, queries, batch), tuple(loops)


class Work:
    """The kernel's work list. Each core takes its share of the windows, in order.

    In the first loop each slot takes consecutive ones. Any that are left go to one trip of the
    shortest loop that holds them. A *piece* is what one slot sums up of one stream.

    Attributes:
      tiling, loops, bounds, table_rows: As the kernel takes them.
    """

    def __init__(self, streams: Streams, lengths: Array, cache: Array, target: Target) -> None:
        self._streams, cores = streams, target.lnc
        self.tiling, self.loops = _tiling(cache, streams, target)
        runs, run, slots, queries, _ = self.tiling
        height, count, (most, *fewer) = (
            runs // slots * run,
            lengths.size,
            np.multiply(self.loops, slots).tolist(),
        )
        longest = ceil_div(cache.shape[-2], height)
        capacity = ceil_div(count * longest, cores)
        self._windows = windows(lengths, cache.shape[-2], height, cores * capacity + 1)
        tiles = self._windows.tiles

        share = ragged.ceil_divide(tiles.used, cores)
        trips = lax.div(share + (most - 1 - max(fewer, default=0)), np.int32(most))
        left = share - trips * most
        ends = (trips + (left > n).astype(jnp.int32) for n in [*fewer, 0][1:])
        self.bounds = jnp.stack([_ZERO, trips, *ends])[None]

        # The window of each `[trip, core, slot]`. A spare slot gets the last, which is empty.
        trip, core, slot = np.indices(
            (ceil_div(capacity, most), cores, most), np.int32, sparse=True
        )
        own = jnp.where(trip < trips, slot * trips + trip, trip * most + slot)
        window = core * share + own
        self._is_live = (own < share) & (window < tiles.used)
        self._window = jnp.where(self._is_live, window, np.int32(cores * capacity))

        each, per_core = jnp.arange(len(tiles.size), dtype=jnp.int32), jnp.maximum(share, 1)
        own = lax.rem(each, per_core)
        starts_slot = (own >= trips * most) | (lax.rem(own, jnp.maximum(trips, 1)) == 0)
        self._starts_piece = starts_slot | (tiles.offset == 0)
        self._piece = ragged.running_totals(self._starts_piece.astype(jnp.int32), len(each)) - 1
        self._core_pieces = ragged.take(self._piece, np.arange(cores, dtype=np.int32) * share)
        self._pieces = min(count + most + max(fewer, default=0), capacity)  # On one core.
        self._most_pieces = min(longest, cores * (most + max(fewer, default=0)))  # Of one stream.
        rows, unit = self._pieces * queries, PARTITIONS * ROWS_TO_A_RUN
        unit = unit if rows > unit else PARTITIONS
        self.table_rows = ceil_div(rows, unit) * unit

    def _by_slot(self, values: Array) -> Array:
        """Each slot's entry of the windows' `values`, as `[trip, core, batch, tile, slot]`."""
        shape = (*self._window.shape[:2], -1, self.tiling.batch, self.tiling.slots)
        return ragged.take(values, self._window.reshape(shape))

    def queries(self, packed: Array) -> Array:
        """The kernel's `q`, from what `Streams.pack` gives."""
        q = ragged.take(packed, self._by_slot(self._windows.tiles.segment))
        q = q.transpose(0, 1, 2, 7, 3, 5, 4, 6)
        return q.reshape(len(q), -1, q.shape[3], math.prod(q.shape[4:]))

    def addresses(self, *caches: Shape) -> Array:
        (runs, run, slots, queries, _), (tiles, start, *bounds) = self.tiling, self._windows

        def by_run(values: Array) -> Array:
            """As `[trip, core, batch, run, tile]`."""
            return jnp.repeat(self._by_slot(values).swapaxes(3, 4), runs // slots, 3)

        position = (np.arange(runs, dtype=np.int32) % (runs // slots) * run).reshape(1, 1, 1, -1, 1)
        lower, upper = (jnp.clip(by_run(x) - position, _ZERO, np.int32(run)) for x in bounds)
        firsts = [by_run(tiles.look_up(self._streams.first_rows(x)) + start) for x in caches]
        beyond = [np.int32(math.prod(shape[:-1])) for shape in caches]
        rows = [
            jnp.where(lower < upper, x + position, n) for x, n in zip(firsts, beyond, strict=True)
        ]

        piece = self._by_slot(self._piece) - self._core_pieces.reshape(1, -1, 1, 1, 1)
        first_row = jnp.where(
            self._is_live.reshape(piece.shape), piece * queries, np.int32(self.table_rows)
        )
        continues = self._by_slot(self._starts_piece.astype(jnp.int32) - 1)
        query = (
            np.arange(self.tiling.batch * queries, dtype=np.int32).reshape(1, 1, 1, -1, 1) % queries
        )
        by_query = jnp.repeat(first_row, queries, 3) + query, jnp.repeat(continues, queries, 3)

        def padded(x: Array) -> Array:
            return lax.pad(
                x, _ZERO, [(0, PARTITIONS - n if i == 3 else 0, 0) for i, n in enumerate(x.shape)]
            )

        table = jnp.concatenate(list(map(padded, (*rows, lower, upper, *by_query))), 4)
        return table.swapaxes(2, 3).reshape(*table.shape[:2], PARTITIONS, -1)

    def pieces_by_stream(self, table: Array) -> tuple[Array, Array]:
        """The kernel's result as `[stream, piece, query, column]`, and which pieces exist."""
        ends, queries = self._windows.tiles.ends, self.tiling.queries
        starts = lax.pad(ends, _ZERO, [(1, -1, 0)])
        first, beyond = (ragged.take(self._piece, x)[:, None] for x in (starts, ends))
        piece = first + np.arange(self._most_pieces, dtype=np.int32)[None]
        is_own = piece < beyond
        on_second = (piece >= self._core_pieces[-1]) & (len(table) > 1)
        row = jnp.where(on_second, piece - self._core_pieces[-1] + self._pieces, piece)
        rows = table[:, : self._pieces * queries].reshape(-1, queries, table.shape[-1])
        return ragged.take(rows, jnp.where(is_own, row, _ZERO)), is_own[:, :, None, None]
