"""Turns positions and segment ids into what ring attention's kernels can mask with.

A rank sorts its keys by segment and then by position. Any query then attends to one run of them,
whose ends are found here, in exact integers and once for all the heads. Constants have
types, since under `jax.enable_x64` a Python number has 64 bits, which Neuron does not take.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_nki.kernels.ring_attention_blocks import Tiling
from jax_nki.modes import Mode
from jax_nki.ops.rings.axes import Ring
from jax_nki.ops.rings.collectives import ring_all_gather_p

_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Masking(NamedTuple):
    """Which of an op's `positions` and `segment_ids` matter.

    Attributes:
      is_contiguous: Whether the mask is only causal, and each rank holds one block of the sequence.
    """

    is_causal: bool
    has_segments: bool
    is_contiguous: bool

    def labels(self, positions: Array, segment_ids: Array) -> list[Array]:
        """Those that matter, the more significant first."""
        return [segment_ids] * self.has_segments + [positions] * self.is_causal

    def allows(self, queries: Sequence[Array], keys: Sequence[Array]) -> Array:
        """Whether queries attend to keys, given `labels` of both that broadcast together."""
        same_segment = queries[0] == keys[0] if self.has_segments else True
        return jnp.logical_and(same_segment, keys[-1] <= queries[-1] if self.is_causal else True)


def pad_to(x: Array, axis: int, size: int, value: float = 0) -> Array:
    """Lengthens one axis to `size`, with `value`."""
    widths = [(0, size - extent if i == axis else 0, 0) for i, extent in enumerate(x.shape)]
    return lax.pad(x, np.array(value, x.dtype), widths)


def take_tokens(x: Array, order: Array | None) -> Array:
    """`x[b, order[b]]` for each `b`, where `order[b]` is a permutation. None keeps the order."""
    if order is None:
        return x
    return jax.vmap(lambda x, at: x.at[at].get(**_IN_BOUNDS))(x, order)


def stable_order(labels: Sequence[Array]) -> Array:
    """The permutation that sorts each row. Neuron sorts by one key at a time."""
    order = None
    for label in reversed(labels):
        step = jnp.argsort(take_tokens(label, order), axis=1, stable=True, dtype=jnp.int32)
        order = step if order is None else take_tokens(order, step)
    assert order is not None
    return order


def _precedes(keys: Sequence[Array], query: Sequence[Array], or_equal: bool) -> Array:
    """Compares labels as Python compares tuples."""
    result = keys[-1] <= query[-1] if or_equal else keys[-1] < query[-1]
    for key, own in zip(keys[-2::-1], query[-2::-1], strict=True):
        result = (key < own) | ((key == own) & result)
    return result


def _count_preceding(keys: Sequence[Array], queries: Sequence[Array], or_equal: bool) -> Array:
    """For each query, how many of the sorted keys precede it. All the labels are vectors.

    It finds the row in a square of the keys, and then the place in that row. A binary search would
    gather single numbers, which the chip does slowly.
    """
    count = len(keys[0])
    width = math.isqrt(count - 1) + 1
    height = -(-count // width)
    padding = height * width - count
    squares = [
        jnp.concatenate([x, jnp.broadcast_to(x[-1:], (padding,))]).reshape(height, width)
        for x in keys
    ]
    columns = [x[:, None] for x in queries]
    passed = _precedes([x[None, :, -1] for x in squares], columns, or_equal)
    row = jnp.minimum(passed.sum(1, dtype=jnp.int32), np.int32(height - 1))
    within = _precedes([x.at[row].get(**_IN_BOUNDS) for x in squares], columns, or_equal)
    return jnp.minimum(row * np.int32(width) + within.sum(1, dtype=jnp.int32), np.int32(count))


def key_runs(
    labels: Sequence[Array], order: Array | None, masking: Masking, ring: Ring, mode: Mode
) -> tuple[Array, Array]:
    """Where each query's run of each rank's sorted keys starts and stops: `[batch, ranks, T]`."""
    batch, tokens = labels[0].shape
    if masking.is_contiguous:
        firsts = np.int32(tokens) * lax.broadcasted_iota(jnp.int32, (batch, ring.size, tokens), 1)
        stops = lax.clamp(np.int32(0), labels[0][:, None] + np.int32(1) - firsts, np.int32(tokens))
        return jnp.zeros_like(stops), stops

    def everyones(label: Array) -> Array:
        own = take_tokens(label, order)
        if ring.size == 1:
            return own[:, None]
        return ring_all_gather_p.bind(own, ring=ring, channels=1, mode=mode).swapaxes(0, 1)

    def run(keys: Sequence[Array], queries: Sequence[Array]) -> tuple[Array, Array]:
        stops = _count_preceding(keys, queries, or_equal=True)
        if not masking.has_segments:
            return jnp.zeros_like(stops), stops
        return _count_preceding(keys[:1], queries[:1], or_equal=False), stops

    return jax.vmap(jax.vmap(run, (0, None)))([everyones(x) for x in labels], list(labels))


def live_pairs(starts: Array, stops: Array, tiling: Tiling) -> Array:
    """Whether each pair of blocks has anything unmasked, as `int32[batch, ranks, 1, pairs]`."""
    blocks = -(-tiling.padded // tiling.query_block), -(-tiling.padded // tiling.key_block)
    shape = (*starts.shape[:2], blocks[0], 1, tiling.query_block)
    starts, stops = (pad_to(x, 2, shape[2] * shape[4]).reshape(shape) for x in (starts, stops))
    width = np.int32(tiling.key_block)
    firsts = width * lax.broadcasted_iota(jnp.int32, (1, 1, 1, blocks[1], 1), 3)
    overlaps = jnp.maximum(starts, firsts) < jnp.minimum(stops, firsts + width)
    return overlaps.any(-1).astype(jnp.int32).reshape(*shape[:2], 1, -1)
