"""`all_gather_outer_p`: `all_gather(x).T @ y`, the gradient of either collective matmul's `w`."""

from __future__ import annotations

from typing import Any

import jax

from jax_nki.kernels import ring_matmuls
from jax_nki.ops.kernel_function import kernel
from jax_nki.ops.lowering import new_primitive
from jax_nki.ops.rings import gather_matmul, matmul_scatter
from jax_nki.ops.rings.products import register_product

all_gather_outer_p = new_primitive("all_gather_outer")


def _x_cotangent(cotangent: jax.Array, y: jax.Array, **params: Any) -> jax.Array:
    return matmul_scatter.matmul_reduce_scatter_p.bind(y, cotangent.mT, **params)


def _y_cotangent(cotangent: jax.Array, x: jax.Array, **params: Any) -> jax.Array:
    return gather_matmul.all_gather_matmul_p.bind(x, cotangent, **params)


register_product(
    all_gather_outer_p,
    "bmk,bnmp->bkp",
    kernel(ring_matmuls.all_gather_outer),
    _x_cotangent,
    _y_cotangent,
)
