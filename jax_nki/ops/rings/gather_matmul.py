"""`all_gather_matmul_p`: every rank's `x`, times this rank's `w`."""

from __future__ import annotations

from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike

from jax_nki.kernels import ring_matmuls
from jax_nki.modes import current_mode
from jax_nki.ops.kernel_function import kernel
from jax_nki.ops.lowering import new_primitive
from jax_nki.ops.rings import gather_outer, matmul_scatter
from jax_nki.ops.rings.axes import Ring
from jax_nki.ops.rings.products import matrices, register_product
from jax_nki.ops.sharding import AxisName

all_gather_matmul_p = new_primitive("all_gather_matmul")


def all_gather_matmul(
    x: ArrayLike, w: ArrayLike, axis_name: AxisName, *, channels: int = 1
) -> jax.Array:
    """`lax.all_gather(x, axis_name, tiled=True) @ w`, multiplying each chunk as it travels.

    >>> import jax, jax.numpy as jnp, jax_nki
    >>> x, w = jnp.array([[[1.0]], [[2.0]]]), jnp.array([[[10.0]], [[100.0]]])
    >>> jax.vmap(lambda x, w: jax_nki.all_gather_matmul(x, w, "i"), axis_name="i")(x, w).tolist()
    [[[10.0], [20.0]], [[100.0], [200.0]]]

    Sums are float32, rounded once. It works under `jit`, `vmap` and `shard_map`, and has forward
    and reverse derivatives of any order, which are ring kernels too.

    Args:
      x: `[m, ..., k]`, this rank's rows: float32, bfloat16 or float16.
      w: `[k, n]`. If its dtype is another, both are promoted.
      axis_name: A mesh or `vmap` axis, or a tuple of them.
      channels: How many of the ring's channels share the traffic.

    Returns:
      `[ranks * m, ..., n]`, in the operands' dtype.
    """
    caller = "all_gather_matmul"
    ring, mode = Ring.named(caller, axis_name), current_mode()
    channels = ring.channel_count(caller, channels, mode)
    x, w = matrices(caller, x, w, ring)
    rows = lax.collapse(x, 0, x.ndim - 1)
    chunks = all_gather_matmul_p.bind(rows[None], w[None], ring=ring, channels=channels, mode=mode)
    return chunks.reshape(ring.size * x.shape[0], *x.shape[1:-1], w.shape[1])


def _x_cotangent(cotangent: jax.Array, w: jax.Array, **params: Any) -> jax.Array:
    return matmul_scatter.matmul_reduce_scatter_p.bind(cotangent, w.mT, **params)


def _w_cotangent(cotangent: jax.Array, x: jax.Array, **params: Any) -> jax.Array:
    return gather_outer.all_gather_outer_p.bind(x, cotangent, **params)


register_product(
    all_gather_matmul_p,
    "bmk,bkp->bnmp",
    kernel(ring_matmuls.all_gather_matmul),
    _x_cotangent,
    _w_cotangent,
)
