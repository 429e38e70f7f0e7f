"""`ring_all_gather_p`: every rank's `x`, stacked along a new first dimension."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching

from jax_nki.kernels import ring_collectives
from jax_nki.modes import Mode, current_mode
from jax_nki.ops.kernel_function import kernel
from jax_nki.ops.lowering import new_primitive
from jax_nki.ops.rings import numerics, scatter
from jax_nki.ops.rings.axes import Ring, as_bits, batch_at, dimension, from_bits
from jax_nki.ops.rings.registration import register_ring_op, type_like
from jax_nki.ops.sharding import AxisName

ring_all_gather_p = new_primitive("ring_all_gather")
_kernel = kernel(ring_collectives.ring_all_gather)


def ring_all_gather(
    x: Any, axis_name: AxisName, *, axis: int = 0, tiled: bool = False, channels: int = 1
) -> Any:
    """Every rank's `x`, in the order of their axis indices, as `lax.all_gather` gives it.

    >>> import jax, jax.numpy as jnp, jax_nki
    >>> gather = jax.vmap(lambda x: jax_nki.ring_all_gather(x, "i"), axis_name="i")
    >>> gather(jnp.array([5, 7])).tolist()
    [[5, 7], [5, 7]]

    Values arrive bit for bit, whatever the ring's order. It works under `jit`, `vmap` and
    `shard_map`, and has forward and reverse derivatives of any order.

    Args:
      x: An array of any shape and dtype, or a pytree of them.
      axis_name: A mesh or `vmap` axis, or a tuple of them.
      axis: The dimension of the result that runs over the ranks.
      tiled: Whether to join the arrays along `axis`, instead of stacking them in a new dimension.
      channels: How many of the ring's channels share the traffic.
    """
    caller = "ring_all_gather"
    ring, mode = Ring.named(caller, axis_name), current_mode()
    channels = ring.channel_count(caller, channels, mode)

    def gather(leaf: Any) -> jax.Array:
        (bits,) = ring.varied(as_bits(caller, "x", leaf))
        dim = dimension(caller, "axis", axis, jnp.ndim(leaf) + (not tiled))
        stacked = ring_all_gather_p.bind(bits, ring=ring, channels=channels, mode=mode)
        stacked = jnp.moveaxis(stacked, 0, dim)
        return from_bits(lax.collapse(stacked, dim, dim + 2) if tiled else stacked, leaf)

    return jax.tree.map(gather, x)


@ring_all_gather_p.def_abstract_eval
def _abstract_eval(x: Any, *, ring: Ring, **_: Any) -> Any:
    return type_like(ring_all_gather_p, (ring.size, *x.shape), x)


def _transpose(cotangent: jax.Array, _: Any, **params: Any) -> list[jax.Array]:
    return [scatter.ring_reduce_scatter_p.bind(cotangent, op="add", **params)]


def gather_lanes(
    lanes: jax.Array, axis: Hashable, *, ring: Ring, mode: Mode, channels: int = 1
) -> jax.Array:
    """The result, from the lanes of a `vmap` whose `axis` is one of the ring's."""
    others = ring.without(axis)
    if not others.axes:
        return lanes
    gathered = ring_all_gather_p.bind(lanes, ring=others, channels=channels, mode=mode)
    grid = gathered.reshape(others.sizes + lanes.shape)
    return lax.collapse(
        jnp.moveaxis(grid, len(others.axes), ring.axes.index(axis)), 0, len(ring.axes)
    )


def _batch(
    axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], **params: Any
) -> tuple[jax.Array, int | None]:
    (x,), (dim,) = operands, dims
    if axis.name in params["ring"].axes:
        return gather_lanes(batch_at(x, dim, axis.size), axis.name, **params), None
    return ring_all_gather_p.bind(x, **params), None if dim is None else dim + 1


def _kernel_form(x: jax.Array, *, ring: Ring, channels: int, **_: Any) -> jax.Array:
    gathered = _kernel(numerics.to_movable(x), channels, ring.groups)
    return numerics.from_movable(gathered, x.dtype).reshape(ring.size, *x.shape)


ad.deflinear2(ring_all_gather_p, _transpose)
batching.fancy_primitive_batchers[ring_all_gather_p] = _batch
register_ring_op(
    ring_all_gather_p,
    alone=lambda x, **_: x[None],
    reference=lambda x, *, ring, **_: lax.all_gather(x, ring.axes),
    kernel_form=_kernel_form,
)
