"""`ring_reduce_scatter_p`: this rank's entry of `x[ranks, ...]`, reduced over the ranks."""

from __future__ import annotations

import functools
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
from jax_nki.ops.rings import gather, numerics
from jax_nki.ops.rings.axes import Ring, as_array, batch_at, dimension
from jax_nki.ops.rings.numerics import Op
from jax_nki.ops.rings.registration import register_ring_op, type_like
from jax_nki.ops.sharding import AxisName

ring_reduce_scatter_p = new_primitive("ring_reduce_scatter")
_kernel = kernel(ring_collectives.ring_reduce_scatter)


def ring_reduce_scatter(
    x: Any,
    axis_name: AxisName,
    *,
    scatter_dimension: int = 0,
    tiled: bool = False,
    op: Op = "add",
    channels: int = 1,
) -> Any:
    """This rank's share of `x` reduced over the ranks, as `lax.psum_scatter` gives it.

    >>> import jax, jax.numpy as jnp, jax_nki
    >>> scatter = jax.vmap(lambda x: jax_nki.ring_reduce_scatter(x, "i"), axis_name="i")
    >>> scatter(jnp.array([[1, 2], [10, 20]])).tolist()
    [11, 22]

    Floats are summed in at least float32, in an order that depends on the ring, and rounded once.
    Integers are exact, and wrap. It works under `jit`, `vmap` and `shard_map`, and has forward and
    reverse derivatives of any order; ranks that tie for a minimum or maximum share its derivative.

    Args:
      x: An array, or a pytree of them.
      axis_name: A mesh or `vmap` axis, or a tuple of them.
      scatter_dimension: The dimension that is dealt out to the ranks.
      tiled: Whether each rank gets an equal run of that dimension. Otherwise it has one entry for
        each rank, and the result lacks it.
      op: `"add"`, `"min"` or `"max"`.
      channels: How many of the ring's channels share the traffic.
    """
    caller = "ring_reduce_scatter"
    ring, mode = Ring.named(caller, axis_name), current_mode()
    numerics.check_op(caller, op)
    channels = ring.channel_count(caller, channels, mode)

    def scatter(leaf: Any) -> jax.Array:
        (leaf,) = ring.varied(numerics.reducible(caller, as_array(caller, "x", leaf), op))
        dim = dimension(caller, "scatter_dimension", scatter_dimension, leaf.ndim)
        share, left_over = divmod(leaf.shape[dim], ring.size)
        if left_over or (share != 1 and not tiled):
            remedy = "pad it to a multiple of that" if tiled else "match that, or pass tiled=True"
            raise ValueError(
                f"{caller}: x has shape {leaf.shape}, so scatter_dimension {dim} has size "
                f"{leaf.shape[dim]}, but the ring has {ring.size} ranks; {remedy}"
            )
        if tiled:
            leaf = leaf.reshape(*leaf.shape[:dim], ring.size, share, *leaf.shape[dim + 1 :])
        chunks = jnp.moveaxis(leaf, dim, 0)
        return ring_reduce_scatter_p.bind(chunks, op=op, ring=ring, channels=channels, mode=mode)

    return jax.tree.map(scatter, x)


@ring_reduce_scatter_p.def_abstract_eval
def _abstract_eval(x: Any, **_: Any) -> Any:
    return type_like(ring_reduce_scatter_p, x.shape[1:], x)


def _jvp(tangent: jax.Array, result: jax.Array, x: jax.Array, *, op: Op, **params: Any) -> Any:
    add = functools.partial(ring_reduce_scatter_p.bind, op="add", **params)
    if op == "add":
        return add(tangent)
    is_chosen = x == gather.ring_all_gather_p.bind(lax.stop_gradient(result), **params)
    return numerics.extremum_tangent(is_chosen, tangent, add)


def _transpose(cotangent: Any, x: Any, *, op: Op, **params: Any) -> list[Any]:
    numerics.check_linear(ring_reduce_scatter_p.name, op)
    if type(cotangent) is ad.Zero:
        return [None]
    return [gather.ring_all_gather_p.bind(cotangent, **params)]


def scatter_lanes(
    lanes: jax.Array, axis: Hashable, *, op: Op, ring: Ring, mode: Mode, channels: int = 1
) -> jax.Array:
    """The result in each lane of a `vmap` whose `axis` is one of the ring's."""
    others = ring.without(axis)

    def reduce(x: jax.Array, op: Op) -> jax.Array:
        folded = numerics.fold(x, op)
        if not others.axes:
            return folded
        grid = folded.reshape(ring.sizes + folded.shape[1:])
        grid = jnp.moveaxis(grid, ring.axes.index(axis), len(others.axes))
        chunks = lax.collapse(grid, 0, len(others.axes))
        return ring_reduce_scatter_p.bind(chunks, op=op, ring=others, channels=channels, mode=mode)

    spread = functools.partial(
        gather.gather_lanes, axis=axis, ring=ring, mode=mode, channels=channels
    )
    return numerics.reduce_in_stages(reduce, spread, lanes, op)


def _batch(
    axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], **params: Any
) -> tuple[jax.Array, int | None]:
    (x,), (dim,) = operands, dims
    if axis.name in params["ring"].axes:
        return scatter_lanes(batch_at(x, dim, axis.size), axis.name, **params), 0
    if dim is None:
        return ring_reduce_scatter_p.bind(x, **params), None
    return ring_reduce_scatter_p.bind(jnp.moveaxis(x, dim, 1), **params), 0


def _reference(x: jax.Array, *, op: Op, ring: Ring, mode: Mode, **_: Any) -> jax.Array:
    if op == "add" and not numerics.xla_may_round(x.dtype, mode):
        return lax.psum_scatter(numerics.widened(x, op), ring.axes).astype(x.dtype)
    return numerics.fold(lax.all_to_all(x, ring.axes, 0, 0, tiled=True), op)


def _kernel_form(x: jax.Array, *, op: Op, ring: Ring, channels: int, **_: Any) -> jax.Array:
    chunks = numerics.to_reducible(x).reshape(ring.size, -1)
    return _kernel(chunks, op, channels, ring.groups).astype(x.dtype).reshape(x.shape[1:])


ad.defjvp2(ring_reduce_scatter_p, _jvp)
ad.primitive_transposes[ring_reduce_scatter_p] = _transpose
batching.fancy_primitive_batchers[ring_reduce_scatter_p] = _batch
register_ring_op(
    ring_reduce_scatter_p,
    alone=lambda x, **_: x.reshape(x.shape[1:]),
    reference=_reference,
    kernel_form=_kernel_form,
)
