"""What the ring primitives have in common: their types, and the cases that need no collective."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jax_nki.ops import sharding
from jax_nki.ops.lowering import Implementation, register_op
from jax_nki.ops.meshes import register_batching
from jax_nki.ops.rings.numerics import check_chip_dtype


def type_like(primitive: Primitive, shape: Sequence[int], *operands: ShapedArray) -> ShapedArray:
    """The type of a result that has the operands' dtype, and varies wherever they do."""
    result = sharding.checked_type(primitive.name, shape, operands[0].dtype, *operands)
    return result.update(weak_type=all(x.weak_type for x in operands))


def register_ring_op(
    primitive: Primitive,
    batch: Implementation,
    alone: Implementation | None,
    reference: Implementation,
    kernel_form: Implementation,
    *,
    is_joint: bool = False,
) -> None:
    """Registers a batching rule and three lowerings, of which `alone` is for a ring of one rank.

    With no `alone`, the other two take that ring too. An op on empty arrays is lowered to zeros,
    and reaches none of them. `is_joint` says that several results all depend on every operand.
    """

    def lowered(form: Implementation, *operands: jax.Array, **params: Any) -> Any:
        if form is kernel_form or params["mode"].collectives == "xla":
            for x in operands:
                check_chip_dtype(primitive.name, x.dtype)
        # The leaves of a pytree are independent, but one empty factor makes a product zero.
        is_empty = all if primitive.multiple_results and not is_joint else any
        if operands and is_empty(x.size == 0 for x in operands):
            types, _ = primitive.abstract_eval(*map(jax.typeof, operands), **params)
            return jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype), types)
        results = (alone if alone and params["ring"].size == 1 else form)(*operands, **params)
        # JAX 0.11.2's compiler crashes if `shard_map` passes an empty input straight out.
        return jax.tree.map(lambda x: x if x.size else jnp.zeros(x.shape, x.dtype), results)

    register_batching(primitive, batch)
    register_op(
        primitive,
        reference=functools.partial(lowered, reference),
        kernel_form=functools.partial(lowered, kernel_form),
        is_collective=True,
    )
