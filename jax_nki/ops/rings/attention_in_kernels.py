"""The forms of ring attention's primitives that call its kernels, and how they cut up the work.

A kernel takes some heads of one sequence. The others are lanes of its call, so that the time to
record it does not grow with the batch, and hardly with the heads.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_nki.ir.checks.limits import MAX_STATEMENTS
from jax_nki.ir.chips import PARTITIONS, Target
from jax_nki.jaxpr.tracing import Arrays
from jax_nki.kernels import ring_attention, ring_attention_backward
from jax_nki.kernels.lib.ranges import ceil_div
from jax_nki.kernels.ring_attention_blocks import Tiling
from jax_nki.modes import Mode
from jax_nki.ops.kernel_function import kernel
from jax_nki.ops.rings.attention_masks import (
    Masking,
    key_runs,
    live_pairs,
    pad_to,
    stable_order,
    take_tokens,
)
from jax_nki.ops.rings.attention_reference import normalizing_shifts
from jax_nki.ops.rings.axes import Ring

_forward_kernel = kernel(ring_attention.ring_attention)
_tangent_kernel = kernel(ring_attention.ring_attention_tangent)
_backward_kernel = kernel(ring_attention_backward.ring_attention_backward)

_MOST_DEPTH = 1024
# What SBUF has room for, in tiles of tokens, with 16-bit heads of 128 on trn2.
_FORWARD_KEY_TILES, _DERIVATIVE_KEY_TILES, _STRIP_TILES = 32, 16, 8
# Squares of 128 queries by 128 keys. With this many to a core, a lane's start and end cost little.
_SQUARES_TO_A_LANE = 1 << 15


def _tiling(q: Array, masking: Masking, target: Target, most_key_tiles: int) -> Tiling:
    _, tokens, _, depth = q.shape
    tiles = ceil_div(tokens, PARTITIONS)
    size = ceil_div(depth, PARTITIONS) * q.dtype.itemsize // 2  # Against a 16-bit head of 128.
    size *= 2 if target.chip.generation < 3 else 1  # Its SBUF is smaller, and it masks with more.
    key_blocks, query_blocks = ceil_div(tiles, max(most_key_tiles // size, 1)), 1
    if _skips_at_run_time(masking, target):
        # A zigzag layout masks whole halves. Smaller blocks would cost more DMA than they save.
        query_blocks = 2 * ceil_div(tiles, 2 * _DERIVATIVE_KEY_TILES)
        if not masking.is_contiguous:
            key_blocks = 2 * ceil_div(max(key_blocks, query_blocks), 2)
    query_block, key_block = ceil_div(tiles, query_blocks), ceil_div(tiles, key_blocks)
    sizes = query_block, key_block, min(query_block, max(_STRIP_TILES // size, 1))
    query_block, key_block, strip = (PARTITIONS * each for each in sizes)
    return Tiling(tokens, query_block, key_block, strip, masking.is_contiguous)


def _skips_at_run_time(masking: Masking, target: Target) -> bool:
    return (masking.is_causal or masking.has_segments) and target.has_nki_08


class _Call:
    """Lays out `[B, T, heads, columns]` arrays for a kernel, calls it, and undoes that."""

    def __init__(
        self,
        q: Array,
        k: Array,
        positions: Array,
        segment_ids: Array,
        most_key_tiles: int,
        *,
        masking: Masking,
        scale: float,
        ring: Ring,
        mode: Mode,
    ) -> None:
        self._tiling = tiling = _tiling(q, masking, mode.target, most_key_tiles)
        self._scale, self._groups = scale, ring.groups if ring.size > 1 else ((0,),)
        self._lanes = _lanes(q, k, ring, mode.target)
        self.key_order = self._bounds = self._live = None
        if labels := masking.labels(positions, segment_ids):
            self.key_order = None if masking.is_contiguous else stable_order(labels)
            starts, stops = key_runs(labels, self.key_order, masking, ring, mode)
            runs = jnp.stack([starts, stops], -1).astype(jnp.float32).swapaxes(1, 2)
            self._bounds = self._by_token(runs)
            if _skips_at_run_time(masking, mode.target) and tiling.padded > PARTITIONS:
                self._live = live_pairs(starts, stops, tiling)

    def _padded(self, x: Array) -> Array:
        return pad_to(x, 1, self._tiling.padded)

    def _in_lanes(self, x: Array) -> Array:
        return x.reshape(x.shape[0], self._lanes, -1, *x.shape[2:])

    def _by_token(self, x: Array) -> Array:
        batch, _, heads, columns = x.shape
        tiles = self._padded(x).reshape(batch, -1, PARTITIONS, heads, columns)
        return tiles.transpose(0, 3, 2, 1, 4).reshape(batch, heads, PARTITIONS, -1)

    def by_depth(self, x: Array) -> Array:
        return self._in_lanes(self._padded(x).transpose(0, 2, 3, 1))

    def keys(self, x: Array) -> Array:
        return self.by_depth(take_tokens(x, self.key_order))

    def values(self, x: Array, last_column: float) -> Array:
        wider = pad_to(take_tokens(x, self.key_order), 3, x.shape[3] + 1, last_column)
        return self._in_lanes(self._by_token(wider))

    def statistics(self, *columns: Array) -> Array:
        """Numbers for each query and head, with all of a lane's heads in one tile."""
        by_head = self._in_lanes(self._by_token(jnp.stack(columns, -1)))
        return by_head.swapaxes(2, 3).reshape(*by_head.shape[:2], PARTITIONS, -1)

    def from_depth(self, x: Array) -> Array:
        heads = x.reshape(x.shape[0], -1, *x.shape[3:])
        return heads.transpose(0, 3, 1, 2)[:, : self._tiling.tokens]

    def from_tokens(self, x: Array) -> Array:
        batch, heads, padded = x.shape[0], x.shape[1] * x.shape[2], self._tiling.padded
        tiles = x.reshape(batch, heads, PARTITIONS, padded // PARTITIONS, -1)
        tokens = tiles.transpose(0, 3, 2, 1, 4).reshape(batch, padded, heads, -1)
        return tokens[:, : self._tiling.tokens]

    def run(self, nki_kernel: Callable[..., Any], *operands: Array) -> Any:
        def sequence(bounds: Array | None, live: Array | None, *operands: Array) -> Any:
            static = tuple(self._tiling), self._scale, self._groups
            return jax.vmap(lambda *xs: nki_kernel(*xs, bounds, live, *static))(*operands)

        return jax.vmap(sequence)(self._bounds, self._live, *operands)


def _lanes(q: Array, k: Array, ring: Ring, target: Target) -> int:
    """Among how many lanes to divide the heads. Refuses what no kernel could hold."""
    (_, tokens, heads, depth), kv_heads = q.shape, k.shape[2]
    if depth > _MOST_DEPTH:
        raise ValueError(
            f"ring_attention: q has shape {q.shape}, but the kernel has room for heads of "
            f"{_MOST_DEPTH} at most; use smaller heads"
        )
    squares = heads * ring.size * ceil_div(tokens, PARTITIONS) ** 2 // target.lnc
    lanes = next(
        count
        for count in range(kv_heads, 0, -1)
        if count == 1
        or (kv_heads % (count * target.lnc) == 0 and squares // count >= _SQUARES_TO_A_LANE)
    )
    instructions = 2 * squares // lanes  # An unmasked square takes a little over two.
    if instructions > MAX_STATEMENTS:
        raise ValueError(
            f"ring_attention: q has shape {q.shape} on each of {ring.size} ranks, which would "
            f"unroll to about {instructions:,} instructions a core, but the limit is "
            f"{MAX_STATEMENTS:,}; split the sequence or the heads over more devices"
        )
    return lanes


def attend(q: Array, k: Array, v: Array, *labels: Array, **params: Any) -> Arrays:
    call = _Call(q, k, labels[0], labels[1], _FORWARD_KEY_TILES, **params)
    results = call.run(_forward_kernel, call.by_depth(q), call.keys(k), call.values(v, 1))
    out, statistics = map(call.from_tokens, results)
    return [out, normalizing_shifts(statistics[..., 1], statistics[..., 0])]


def tangent(*operands: Array, **params: Any) -> Arrays:
    q, k, v, positions, segment_ids, out, shifts, dq, dk, dv = operands
    call = _Call(q, k, positions, segment_ids, _DERIVATIVE_KEY_TILES, **params)
    primals = call.by_depth(q), call.keys(k), call.values(v, 1)
    tangents = call.by_depth(dq), call.keys(dk), call.values(dv, 0)
    sums = call.from_tokens(call.run(_tangent_kernel, *primals, *tangents, call.statistics(shifts)))
    return [(sums[..., :-1] - sums[..., -1:] * out.astype(jnp.float32)).astype(q.dtype)]


def cotangents(*operands: Array, **params: Any) -> Arrays:
    q, k, v, positions, segment_ids, out, shifts, do = operands
    call = _Call(q, k, positions, segment_ids, _DERIVATIVE_KEY_TILES, **params)
    means = (out.astype(jnp.float32) * do.astype(jnp.float32)).sum(-1)
    arrays = call.by_depth(q), call.keys(k), call.keys(v), call.by_depth(do)
    results = call.run(_backward_kernel, *arrays, call.statistics(shifts, means))
    dq, *sorted_cotangents = map(call.from_depth, results)
    places = None if call.key_order is None else stable_order([call.key_order])
    return [dq, *map(functools.partial(take_tokens, order=places), sorted_cotangents)]
