"""The rules that the three collective matmuls share. Each one's transposes are among the three.

Their dimensions are named as in `einsum`: `n` runs over the ranks, and `b` over independent
products, of which there is one until `vmap` maps both operands.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_nki.ops.rings import numerics
from jax_nki.ops.rings.axes import Ring, as_array, batch_at
from jax_nki.ops.rings.gather import gather_lanes
from jax_nki.ops.rings.registration import register_ring_op, type_like
from jax_nki.ops.rings.scatter import scatter_lanes

Rule = Callable[..., jax.Array]


def matrices(caller: str, x: Any, w: Any, ring: Ring) -> list[jax.Array]:
    """Checks a matmul's operands, and gives them one dtype and one set of varying axes."""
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
    return ring.varied(x.astype(dtype), w.astype(dtype))


def _swap_leading(x: jax.Array) -> jax.Array:
    first, second, *rest = x.shape
    return x.reshape(second, first, *rest) if 1 in (first, second) else x.swapaxes(0, 1)


class _Product:
    """One primitive's rules. It gathers a left operand without `n`, or scatters the result."""

    def __init__(self, primitive: Primitive, signature: str) -> None:
        self.primitive = primitive
        self.left, self.right, self.result = signature.replace("->", ",").split(",")
        self.gathers = "n" not in self.left

    def local(self, left: jax.Array, right: jax.Array) -> jax.Array:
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

    def alone(self, left: jax.Array, right: jax.Array, **_: Any) -> jax.Array:
        if self.gathers:
            return self.local(left[:, None], right).astype(left.dtype)
        return self.local(left, right).squeeze(1).astype(left.dtype)

    def reference(self, left: jax.Array, right: jax.Array, *, ring: Ring, **_: Any) -> jax.Array:
        # XLA's collectives get plain matrices: on more dimensions it adds copies to change layout.
        if self.gathers:
            rows = lax.all_gather(lax.collapse(left, 0, 2), ring.axes, tiled=True)
            chunks = _swap_leading(rows.reshape(ring.size, *left.shape))
            return self.local(chunks, right).astype(left.dtype)
        chunks = _swap_leading(self.local(left, right))
        rows = lax.psum_scatter(lax.collapse(chunks, 0, 3), ring.axes, tiled=True)
        return rows.reshape(chunks.shape[1:]).astype(left.dtype)

    def abstract_eval(self, left: Any, right: Any, *, ring: Ring, **_: Any) -> Any:
        sizes = dict(zip(self.left + self.right, left.shape + right.shape, strict=True))
        shape = [ring.size if name == "n" else sizes[name] for name in self.result]
        return type_like(self.primitive, shape, left, right)

    def batch(
        self, axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], **params: Any
    ) -> tuple[jax.Array, int | None]:
        """Folds the lanes into a dimension that only the mapped operands have."""
        if axis.name in params["ring"].axes:
            return self._over_lanes(axis, operands, dims, **params), 0
        mapped = [dim is not None for dim in dims]
        if not any(mapped):
            return self.primitive.bind(*operands, **params), None
        names = (self.left, self.right)
        (host,) = (
            name
            for name in self.result.replace("n", "")
            if [name in each for each in names] == mapped
        )
        folded = list(operands)
        for i, dim in enumerate(dims):
            if dim is not None:
                at = names[i].index(host)
                lanes = jnp.moveaxis(operands[i], dim, at)
                folded[i], extent = lax.collapse(lanes, at, at + 2), lanes.shape[at + 1]
        result, at = self.primitive.bind(*folded, **params), self.result.index(host)
        return result.reshape(*result.shape[:at], axis.size, extent, *result.shape[at + 1 :]), at

    def _over_lanes(
        self, axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], **params: Any
    ) -> jax.Array:
        left, right = (batch_at(x, dim, axis.size) for x, dim in zip(operands, dims, strict=True))
        if self.gathers:
            gathered = gather_lanes(left, axis.name, **params).swapaxes(0, 1)
            return jax.vmap(functools.partial(self.local, gathered))(right).astype(left.dtype)
        products = jax.vmap(self.local)(left, right).swapaxes(1, 2)
        return scatter_lanes(products, axis.name, op="add", **params).astype(left.dtype)


def register_product(
    primitive: Primitive,
    signature: str,
    kernel: Callable[..., jax.Array],
    left_cotangent: Rule,
    right_cotangent: Rule,
) -> None:
    """Registers every rule. Those for cotangents take the result's, and the other operand."""
    product = _Product(primitive, signature)
    primitive.def_abstract_eval(product.abstract_eval)

    def transpose(cotangent: Any, left: Any, right: Any, **params: Any) -> list[Any]:
        if type(cotangent) is ad.Zero:
            return [None, None]
        if ad.is_undefined_primal(left):
            return [left_cotangent(cotangent, right, **params), None]
        return [None, right_cotangent(cotangent, left, **params)]

    ad.defjvp(
        primitive,
        lambda tangent, _, right, **params: primitive.bind(tangent, right, **params),
        lambda tangent, left, _, **params: primitive.bind(left, tangent, **params),
    )
    ad.primitive_transposes[primitive] = transpose
    batching.fancy_primitive_batchers[primitive] = product.batch
    register_ring_op(
        primitive,
        alone=product.alone,
        reference=product.reference,
        kernel_form=lambda *operands, ring, channels, **_: kernel(*operands, channels, ring.groups),
    )
