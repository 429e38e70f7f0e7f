"""The collective matmuls, and `all_gather(x).T @ y`, which is the gradient of their weights.

Each primitive's transposes are among these three. Their dimensions are named as in `einsum`: `n`
runs over the ranks, and `b` over independent products, of which there is one until `vmap` maps
both operands.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from jax_nki.jaxpr.lanes import Dims
from jax_nki.jaxpr.tracing import Arrays
from jax_nki.kernels import ring_matmuls
from jax_nki.ops.common import Rule, define_bilinear, reshape, with_lanes_first
from jax_nki.ops.kernel_function import kernel
from jax_nki.ops.lowering import new_primitive
from jax_nki.ops.meshes import Labels, Splits, on_parts
from jax_nki.ops.rings import numerics
from jax_nki.ops.rings.axes import Ring, as_array, collective_params, dimension
from jax_nki.ops.rings.collectives import gather_lanes, scatter_lanes
from jax_nki.ops.rings.registration import register_ring_op, type_like
from jax_nki.ops.sharding import AxisName

all_gather_matmul_p = new_primitive("all_gather_matmul")
matmul_reduce_scatter_p = new_primitive("matmul_reduce_scatter")
all_gather_outer_p = new_primitive("all_gather_outer")


def all_gather_matmul(
    x: ArrayLike, w: ArrayLike, axis_name: AxisName, *, axis: int = 0, channels: int = 1
) -> Array:
    """`lax.all_gather(x, axis_name, axis=axis, tiled=True) @ w`, multiplying chunks as they travel.

    >>> import jax, jax.numpy as jnp, jax_nki
    >>> x, w = jnp.array([[[1.0]], [[2.0]]]), jnp.array([[[10.0]], [[100.0]]])
    >>> jax.vmap(lambda x, w: jax_nki.all_gather_matmul(x, w, "i"), axis_name="i")(x, w).tolist()
    [[[10.0], [20.0]], [[100.0], [200.0]]]

    Sums are float32, rounded once. It works under `jit`, `vmap` and `shard_map`, and has forward
    and reverse derivatives of any order, which are ring kernels too.

    Args:
      x: `[..., k]`, this rank's rows: float32, bfloat16 or float16.
      w: `[k, n]`. If its dtype is another, both are promoted.
      axis_name: A mesh or `vmap` axis, or a tuple of them.
      axis: The dimension of `x` that is gathered: any but the last.
      channels: How many of the ring's channels share the traffic.

    Returns:
      `[..., n]`, `ranks` times as long as `x` along `axis`, in the operands' dtype.
    """
    caller = "all_gather_matmul"
    ring, params = collective_params(caller, axis_name, channels)
    x, w = _matrices(caller, x, w)
    dim = _row_dimension(caller, axis, x)

    def local(_: Splits, x: Array, w: Array) -> Array:
        x, w = ring.varied(x, w)
        chunks = all_gather_matmul_p.bind(lax.collapse(x, 0, x.ndim - 1)[None], w[None], **params)
        by_rank = reshape(chunks, ring.size, *x.shape[:-1], w.shape[1])
        return lax.collapse(jnp.moveaxis(by_rank, 0, dim), dim, dim + 2)

    return _on_parts(caller, local, x, w, dim)


def matmul_reduce_scatter(
    x: ArrayLike, w: ArrayLike, axis_name: AxisName, *, axis: int = 0, channels: int = 1
) -> Array:
    """`lax.psum_scatter` of `x @ w`, tiled along `axis`, multiplying while the sums travel.

    >>> import jax, jax.numpy as jnp, jax_nki
    >>> x, w = jnp.array([[[1.0], [2.0]], [[3.0], [4.0]]]), jnp.array([[[10.0]], [[100.0]]])
    >>> product = jax.vmap(lambda x, w: jax_nki.matmul_reduce_scatter(x, w, "i"), axis_name="i")
    >>> product(x, w).tolist()
    [[[310.0]], [[420.0]]]

    Sums are float32, also between ranks, and are rounded once. It works under `jit`, `vmap` and
    `shard_map`, and has forward and reverse derivatives of any order, which are ring kernels too.

    Args:
      x: `[..., k]`: float32, bfloat16 or float16.
      w: `[k, n]`. If its dtype is another, both are promoted.
      axis_name: A mesh or `vmap` axis, or a tuple of them.
      axis: The dimension that is dealt out to the ranks: any but the last.
      channels: How many of the ring's channels share the traffic.

    Returns:
      `[..., n]`, with this rank's share of `axis`, in the operands' dtype.
    """
    caller = "matmul_reduce_scatter"
    ring, params = collective_params(caller, axis_name, channels)
    x, w = _matrices(caller, x, w)
    dim = _row_dimension(caller, axis, x)
    share, left_over = divmod(x.shape[dim], ring.size)
    if left_over:
        raise ValueError(
            f"{caller}: x has shape {x.shape}, but the ring has {ring.size} ranks; "
            f"pad its dimension {dim} to a multiple of that"
        )

    def local(_: Splits, x: Array, w: Array) -> Array:
        x, w = ring.varied(x, w)
        shares = reshape(x, *x.shape[:dim], ring.size, share, *x.shape[dim + 1 :])
        by_rank = jnp.moveaxis(shares, dim, 0)
        chunks = lax.collapse(by_rank, 1, x.ndim)[None]
        total = matmul_reduce_scatter_p.bind(chunks, w[None], **params)
        return reshape(total, *by_rank.shape[1:-1], w.shape[1])

    return _on_parts(caller, local, x, w, dim)


def _row_dimension(caller: str, axis: int, x: Array) -> int:
    dim = dimension(caller, "axis", axis, x.ndim)
    if dim == x.ndim - 1:
        raise ValueError(
            f"{caller}: axis is {axis}, the last dimension of x{list(x.shape)}, which the product "
            f"sums over; pass one from 0 to {x.ndim - 2}"
        )
    return dim


def _on_parts(caller: str, local: Rule, x: Array, w: Array, dim: int) -> Array:
    """Where only some mesh axes are manual, the explicit ones may split the other dimensions."""
    rows = [None if each == dim else each for each in range(x.ndim - 1)]
    operands: dict[str, tuple[Array, Labels]] = {"x": (x, [*rows, None]), "w": (w, [None, "n"])}
    return on_parts(caller, local, operands, [*rows, "n"], "the columns of w, and x's other rows")


def _matrices(caller: str, x: Any, w: Any) -> Arrays:
    """Checks a matmul's operands, and gives them one dtype."""
    x, w = as_array(caller, "x", x), as_array(caller, "w", w)
    if x.ndim < 2 or w.ndim != 2 or x.shape[-1] != w.shape[0]:
        raise ValueError(
            f"{caller}: x has shape {x.shape} and w has shape {w.shape}; pass x[m, ..., k] and "
            "w[k, n], and use jax.vmap for a batch of weights"
        )
    for name, each in (("x", x), ("w", w)):
        if each.dtype not in (*numerics.CHIP_FLOATS, jnp.float64):
            raise TypeError(
                f"{caller}: {name} has dtype {each.dtype}, but the tensor engine multiplies "
                "floats; cast it to float32, bfloat16 or float16"
            )
    dtype = jnp.result_type(x, w)
    return [x.astype(dtype), w.astype(dtype)]


def _swap_leading(x: Array) -> Array:
    first, second, *rest = x.shape
    return x.reshape(second, first, *rest) if 1 in (first, second) else x.swapaxes(0, 1)


class _Product:
    """One primitive's rules. It gathers the left operand if that lacks `n`, or else scatters."""

    def __init__(self, primitive: Primitive, signature: str, run_kernel: Rule) -> None:
        self.primitive, self._run_kernel = primitive, run_kernel
        self.left, self.right, self.result = signature.replace("->", ",").split(",")
        self.gathers = "n" not in self.left

    def local(self, left: Array, right: Array) -> Array:
        """The product on one rank, unrounded. What is gathered or scattered has `n` after `b`."""
        sums_chunks = "n" in self.right
        # With the ranks' chunks stacked along `m`, it is a plain matrix product.
        product = lax.dot_general(
            lax.collapse(left, 1, 3),
            lax.collapse(right, 1, right.ndim - 1),
            (((1 if sums_chunks else 2,), (1,)), ((0,), (0,))),
            preferred_element_type=numerics.sum_dtype(left.dtype),
        )
        return product if sums_chunks else product.reshape(*left.shape[:3], right.shape[2])

    def alone(self, left: Array, right: Array, **_: Any) -> Array:
        if self.gathers:
            return self.local(left[:, None], right).astype(left.dtype)
        return self.local(left, right).squeeze(1).astype(left.dtype)

    def reference(self, left: Array, right: Array, *, ring: Ring, **_: Any) -> Array:
        # XLA's collectives get plain matrices: on more dimensions it adds copies to change layout.
        if self.gathers:
            rows = lax.all_gather(lax.collapse(left, 0, 2), ring.axes, tiled=True)
            chunks = _swap_leading(rows.reshape(ring.size, *left.shape))
            return self.local(chunks, right).astype(left.dtype)
        chunks = _swap_leading(self.local(left, right))
        rows = lax.psum_scatter(lax.collapse(chunks, 0, 3), ring.axes, tiled=True)
        return rows.reshape(chunks.shape[1:]).astype(left.dtype)

    def in_kernel(self, *operands: Array, ring: Ring, channels: int, **_: Any) -> Array:
        return self._run_kernel(*operands, channels, ring.groups)

    def abstract_eval(self, left: ShapedArray, right: ShapedArray, *, ring: Ring, **_: Any) -> Any:
        sizes = dict(zip(self.left + self.right, left.shape + right.shape, strict=True))
        shape = [ring.size if name == "n" else sizes[name] for name in self.result]
        return type_like(self.primitive, shape, left, right)

    def batch(
        self, axis: Any, operands: Arrays, dims: Dims, **params: Any
    ) -> tuple[Array, int | None]:
        """Folds the lanes into a dimension that only the mapped operands have."""
        if axis.name in params["ring"].axes:
            return self._over_lanes(axis, operands, dims, **params), 0
        mapped = [dim is not None for dim in dims]
        if not any(mapped):
            return self.primitive.bind(*operands, **params), None
        names = (self.left, self.right)
        candidates = self.result.replace("n", "")
        (host,) = (name for name in candidates if [name in each for each in names] == mapped)
        folded = list(operands)
        for i, dim in enumerate(dims):
            if dim is not None:
                at = names[i].index(host)
                lanes = jnp.moveaxis(operands[i], dim, at)
                folded[i], extent = lax.collapse(lanes, at, at + 2), lanes.shape[at + 1]
        result, at = self.primitive.bind(*folded, **params), self.result.index(host)
        return result.reshape(*result.shape[:at], axis.size, extent, *result.shape[at + 1 :]), at

    def _over_lanes(self, axis: Any, operands: Arrays, dims: Dims, **params: Any) -> Array:
        left, right = with_lanes_first(operands, dims, axis.size)
        if self.gathers:
            gathered = gather_lanes(left, axis.name, **params).swapaxes(0, 1)
            return jax.vmap(functools.partial(self.local, gathered))(right).astype(left.dtype)
        products = jax.vmap(self.local)(left, right).swapaxes(1, 2)
        return scatter_lanes(products, axis.name, op="add", **params).astype(left.dtype)


def _register(
    primitive: Primitive, signature: str, nki_kernel: Rule, left_rule: Rule, right_rule: Rule
) -> None:
    product = _Product(primitive, signature, kernel(nki_kernel))
    primitive.def_abstract_eval(product.abstract_eval)
    define_bilinear(primitive, left_rule, right_rule)
    register_ring_op(primitive, product.batch, product.alone, product.reference, product.in_kernel)


_register(
    all_gather_matmul_p,
    "bmk,bkp->bnmp",
    ring_matmuls.all_gather_matmul,
    lambda ct, _, w, **params: matmul_reduce_scatter_p.bind(ct, w.mT, **params),
    lambda ct, x, _, **params: all_gather_outer_p.bind(x, ct, **params),
)
_register(
    matmul_reduce_scatter_p,
    "bnmk,bkp->bmp",
    ring_matmuls.matmul_reduce_scatter,
    lambda ct, _, w, **params: all_gather_matmul_p.bind(ct, w.mT, **params),
    lambda ct, x, _, **params: all_gather_outer_p.bind(ct, x, **params).mT,
)
_register(
    all_gather_outer_p,
    "bmk,bnmp->bkp",
    ring_matmuls.all_gather_outer,
    lambda ct, _, y, **params: matmul_reduce_scatter_p.bind(y, ct.mT, **params),
    lambda ct, x, _, **params: all_gather_matmul_p.bind(x, ct, **params),
)
