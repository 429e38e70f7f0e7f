"""`ring_all_reduce_p`: `x` reduced over the ranks, and so the same on all of them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching

from jax_nki.kernels import ring_collectives
from jax_nki.modes import Mode, current_mode
from jax_nki.ops import sharding
from jax_nki.ops.kernel_function import kernel
from jax_nki.ops.lowering import new_primitive
from jax_nki.ops.rings import numerics
from jax_nki.ops.rings.axes import Ring, as_array, batch_at
from jax_nki.ops.rings.numerics import Op
from jax_nki.ops.rings.registration import register_ring_op, type_like

ring_all_reduce_p = new_primitive("ring_all_reduce")
_kernel = kernel(ring_collectives.ring_all_reduce)
_XLA_COLLECTIVES = {"add": lax.psum, "min": lax.pmin, "max": lax.pmax}


def ring_all_reduce(
    x: Any, axis_name: sharding.AxisName, *, op: Op = "add", channels: int = 1
) -> Any:
    """`x` reduced over the ranks, as `lax.psum`, `lax.pmin` or `lax.pmax` gives it.

    >>> import jax, jax.numpy as jnp, jax_nki
    >>> largest = jax.vmap(lambda x: jax_nki.ring_all_reduce(x, "i", op="max"), axis_name="i")
    >>> largest(jnp.array([3, 8, 5])).tolist()
    [8, 8, 8]

    Every rank gets the same bits, and `shard_map` knows it: `out_specs` may leave the axis out.
    Precision, transforms and derivatives are those of `ring_reduce_scatter`.

    Args:
      x: An array of any shape, or a pytree of them.
      axis_name: A mesh or `vmap` axis, or a tuple of them.
      op: `"add"`, `"min"` or `"max"`.
      channels: How many of the ring's channels share the traffic.
    """
    caller = "ring_all_reduce"
    ring, mode = Ring.named(caller, axis_name), current_mode()
    numerics.check_op(caller, op)
    channels = ring.channel_count(caller, channels, mode)

    def reduce(leaf: Any) -> jax.Array:
        (leaf,) = ring.varied(numerics.reducible(caller, as_array(caller, "x", leaf), op))
        return ring_all_reduce_p.bind(leaf, op=op, ring=ring, channels=channels, mode=mode)

    return jax.tree.map(reduce, x)


@ring_all_reduce_p.def_abstract_eval
def _abstract_eval(x: Any, *, ring: Ring, **_: Any) -> Any:
    return type_like(ring_all_reduce_p, x.shape, x, invariant=ring.axes)


def _jvp(tangent: jax.Array, result: jax.Array, x: jax.Array, *, op: Op, **params: Any) -> Any:
    add = functools.partial(ring_all_reduce_p.bind, op="add", **params)
    return add(tangent) if op == "add" else numerics.extremum_tangent(x == result, tangent, add)


def _transpose(cotangent: Any, x: Any, *, op: Op, ring: Ring, **params: Any) -> list[Any]:
    """As for `lax.psum`: where types say that the result is one value, it has one cotangent."""
    numerics.check_linear(ring_all_reduce_p.name, op)
    if type(cotangent) is ad.Zero:
        return [None]
    varying = sharding.varying_axes(x.aval)
    untracked = ring.without(*varying)
    if untracked.axes:
        cotangent = ring_all_reduce_p.bind(cotangent, op=op, ring=untracked, **params)
    return [sharding.vary(cotangent, varying)]


def _batch(
    axis: Any,
    operands: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    op: Op,
    ring: Ring,
    **params: Any,
) -> tuple[jax.Array, int | None]:
    (x,), (dim,) = operands, dims
    if axis.name not in ring.axes:
        return ring_all_reduce_p.bind(x, op=op, ring=ring, **params), dim
    others, lanes = ring.without(axis.name), batch_at(x, dim, axis.size)

    def reduce(lanes: jax.Array, op: Op) -> jax.Array:
        folded = numerics.fold(lanes, op)
        if not others.axes:
            return folded
        return ring_all_reduce_p.bind(folded, op=op, ring=others, **params)

    return numerics.reduce_in_stages(reduce, lambda result: result, lanes, op), None


def _reference(x: jax.Array, *, op: Op, ring: Ring, mode: Mode, **_: Any) -> jax.Array:
    if numerics.xla_may_round(x.dtype, mode):
        return numerics.fold(lax.all_gather(x, ring.axes), op)
    result = _XLA_COLLECTIVES[op](numerics.widened(x, op), ring.axes).astype(x.dtype)
    if op == "add" or not numerics.is_float(x.dtype):
        return result

    # XLA's minimum and maximum may drop a NaN, which the kernel and `jnp.maximum` keep.
    def with_nans(result: jax.Array) -> jax.Array:
        return jnp.where(lax.pmax(jnp.isnan(x).astype(jnp.float32), ring.axes) > 0, jnp.nan, result)

    if mode.collectives == "xla":  # Neuron has no `cond`.
        return with_nans(result)
    may_have_nans = jnp.isnan(lax.psum(x.sum(dtype=jnp.float32), ring.axes))
    return lax.cond(may_have_nans, with_nans, lambda result: result, result)


def _kernel_form(x: jax.Array, *, op: Op, ring: Ring, channels: int, **_: Any) -> jax.Array:
    flat = numerics.to_reducible(x).reshape(-1)
    if padding := -x.size % ring.size:
        flat = lax.pad(flat, jnp.zeros((), flat.dtype), [(0, padding, 0)])
    reduced = _kernel(flat.reshape(ring.size, -1), op, channels, ring.groups)
    return reduced.reshape(-1)[: x.size].astype(x.dtype).reshape(x.shape)


ad.defjvp2(ring_all_reduce_p, _jvp)
ad.primitive_transposes[ring_all_reduce_p] = _transpose
batching.fancy_primitive_batchers[ring_all_reduce_p] = _batch
register_ring_op(
    ring_all_reduce_p, alone=lambda x, **_: x, reference=_reference, kernel_form=_kernel_form
)
