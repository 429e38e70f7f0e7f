"""`matmul_reduce_scatter_p`: this rank's chunk of `x @ w`, summed over the ranks."""

from __future__ import annotations

import math
from typing import Any

import jax
from jax.typing import ArrayLike

from jax_nki.kernels import ring_matmuls
from jax_nki.modes import current_mode
from jax_nki.ops.kernel_function import kernel
from jax_nki.ops.lowering import new_primitive
from jax_nki.ops.rings import gather_matmul, gather_outer
from jax_nki.ops.rings.axes import Ring
from jax_nki.ops.rings.products import matrices, register_product
from jax_nki.ops.sharding import AxisName

matmul_reduce_scatter_p = new_primitive("matmul_reduce_scatter")


def matmul_reduce_scatter(
    x: ArrayLike, w: ArrayLike, axis_name: AxisName, *, channels: int = 1
) -> jax.Array:
    """`lax.psum_scatter(x @ w, axis_name, tiled=True)`, multiplying while the sums travel.

    >>> import jax, jax.numpy as jnp, jax_nki
    >>> x, w = jnp.array([[[1.0], [2.0]], [[3.0], [4.0]]]), jnp.array([[[10.0]], [[100.0]]])
    >>> product = jax.vmap(lambda x, w: jax_nki.matmul_reduce_scatter(x, w, "i"), axis_name="i")
    >>> product(x, w).tolist()
    [[[310.0]], [[420.0]]]

    Sums are float32, also between ranks, and are rounded once. It works under `jit`, `vmap` and
    `shard_map`, and has forward and reverse derivatives of any order, which are ring kernels too.

    Args:
      x: `[ranks * m, ..., k]`: float32, bfloat16 or float16.
      w: `[k, n]`. If its dtype is another, both are promoted.
      axis_name: A mesh or `vmap` axis, or a tuple of them.
      channels: How many of the ring's channels share the traffic.

    Returns:
      `[m, ..., n]`, in the operands' dtype.
    """
    caller = "matmul_reduce_scatter"
    ring, mode = Ring.named(caller, axis_name), current_mode()
    channels = ring.channel_count(caller, channels, mode)
    x, w = matrices(caller, x, w, ring)
    rows, left_over = divmod(x.shape[0], ring.size)
    if left_over:
        raise ValueError(
            f"{caller}: x has shape {x.shape}, but the ring has {ring.size} ranks; "
            "pad its first dimension to a multiple of that"
        )
    shape = (rows, *x.shape[1:-1])
    chunks = x.reshape(1, ring.size, math.prod(shape), x.shape[-1])
    total = matmul_reduce_scatter_p.bind(chunks, w[None], ring=ring, channels=channels, mode=mode)
    return total.reshape(*shape, w.shape[1])


def _x_cotangent(cotangent: jax.Array, w: jax.Array, **params: Any) -> jax.Array:
    return gather_matmul.all_gather_matmul_p.bind(cotangent, w.mT, **params)


def _w_cotangent(cotangent: jax.Array, x: jax.Array, **params: Any) -> jax.Array:
    return gather_outer.all_gather_outer_p.bind(cotangent, x, **params).mT


register_product(
    matmul_reduce_scatter_p,
    "bnmk,bkp->bmp",
    kernel(ring_matmuls.matmul_reduce_scatter),
    _x_cotangent,
    _w_cotangent,
)
