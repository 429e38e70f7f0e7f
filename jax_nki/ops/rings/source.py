"""`ring_source_p`: whose data is here after each of some counts of hops."""

from __future__ import annotations

import numbers
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import batching
from jax.typing import ArrayLike

from jax_nki.kernels import ring_hops
from jax_nki.modes import Mode, current_mode
from jax_nki.ops import sharding
from jax_nki.ops.kernel_function import kernel
from jax_nki.ops.lowering import new_primitive
from jax_nki.ops.rings.axes import Ring, as_array, static_int
from jax_nki.ops.rings.registration import register_ring_op

ring_source_p = new_primitive("ring_source")
_kernel = kernel(ring_hops.ring_source)


def ring_source(hops: ArrayLike, axis_name: sharding.AxisName, *, channel: int = 0) -> jax.Array:
    """The axis index of the rank whose data is here after `hops` calls of `ring_permute`.

    >>> import jax, jax_nki
    >>> jax.vmap(lambda: jax_nki.ring_source(1, "i"), axis_name="i", axis_size=4)().tolist()
    [3, 0, 1, 2]

    Neuron's runtime chooses the ring's order, so use this in place of arithmetic on
    `lax.axis_index`. It works under `jit`, `vmap` and `shard_map`, and sends nothing.

    Args:
      hops: An integer, or an array of them, which may be traced. It counts round the ring: 0 is
        this rank, 1 its predecessor and -1 its successor.
      axis_name: A mesh or `vmap` axis, or a tuple of them.
      channel: Which channel's ring, from 0.

    Returns:
      `int32`, in the shape of `hops`.
    """
    ring, mode = Ring.named("ring_source", axis_name), current_mode()
    channel = static_int("ring_source", "channel", channel)
    ring.check_channels("ring_source", f"channel is {channel}", channel + 1, mode)
    if isinstance(hops, numbers.Integral):
        return _bind((int(hops) % ring.size,), ring, channel, mode).reshape(())
    counts = as_array("ring_source", "hops", hops)
    if not jnp.issubdtype(counts.dtype, jnp.integer):
        raise TypeError(f"ring_source: hops has dtype {counts.dtype}; pass an integer")
    if counts.dtype.itemsize < 4:  # The ring's size might not fit.
        counts = counts.astype(jnp.int32)
    return _bind(tuple(range(ring.size)), ring, channel, mode)[counts % ring.size]


def _bind(hops: tuple[int, ...], ring: Ring, channel: int, mode: Mode) -> jax.Array:
    varying = sharding.tracked_axes(ring.axes)
    return ring_source_p.bind(hops=hops, ring=ring, channel=channel, varying=varying, mode=mode)


@ring_source_p.def_abstract_eval
def _abstract_eval(*, hops: tuple[int, ...], varying: frozenset[Hashable], **_: Any) -> Any:
    return sharding.result_type((len(hops),), jnp.int32, (), varying)


def _table(hops: tuple[int, ...], ring: Ring, channel: int, mode: Mode) -> np.ndarray:
    return np.stack([ring.sources(count, channel, mode) for count in hops], axis=1)


def sources_of_lanes(
    axis: Hashable, *, hops: tuple[int, ...], ring: Ring, channel: int, mode: Mode, **_: Any
) -> jax.Array:
    """The result in each lane of a `vmap` whose `axis` is one of the ring's: `[lanes, hops]`."""
    others = ring.without(axis)
    table = _table(hops, ring, channel, mode).reshape(*ring.sizes, len(hops))
    table = np.moveaxis(table, ring.axes.index(axis), -2).reshape(others.size, -1, len(hops))
    return jnp.asarray(table)[lax.axis_index(others.axes) if others.axes else 0]


def _batch(axis: Any, _: Any, __: Any, **params: Any) -> tuple[jax.Array, int | None]:
    if axis.name in params["ring"].axes:
        return sources_of_lanes(axis.name, **params), 0
    return ring_source_p.bind(**params), None


def _reference(*, hops: tuple[int, ...], ring: Ring, channel: int, mode: Mode, **_: Any) -> Any:
    table = _table(hops, ring, channel, mode)
    return lax.dynamic_index_in_dim(
        table, lax.axis_index(ring.axes), keepdims=False, allow_negative_indices=False
    )


def _kernel_form(*, hops: tuple[int, ...], ring: Ring, channel: int, **_: Any) -> jax.Array:
    indices = np.arange(ring.size, dtype=np.int32).reshape(-1, 1)
    return _kernel(indices, hops, channel, ring.groups).reshape(-1)


batching.fancy_primitive_batchers[ring_source_p] = _batch
register_ring_op(
    ring_source_p,
    alone=lambda *, hops, **_: jnp.zeros(len(hops), jnp.int32),
    reference=_reference,
    kernel_form=_kernel_form,
)
