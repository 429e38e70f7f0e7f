"""What the ragged ops share: run-time sizes, work lists, and the lanes that `vmap` adds.

An op's primitive takes operands with equally many leading dimensions of lanes, where a dimension
of 1 is shared by all its lanes. A work list spans the lanes, so `vmap` adds no loop and no copy.
Everything here is int32 arithmetic that Neuron's compiler accepts, even under `jax.enable_x64`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

from jax_nki.jaxpr.lanes import Dims
from jax_nki.ops import sharding
from jax_nki.ops.common import Rule, with_lanes_first
from jax_nki.ops.lowering import register_op
from jax_nki.ops.meshes import register_batching

Shape = tuple[int, ...]

_FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)
# Leaves room to round a row number up to whole tiles in int32.
_MOST_ROWS = 2**31 - 2**16


def float_operand(op: str, name: str, value: Any, dimensions: str) -> Array:
    """`value` as an array that the tensor engine takes, with the rank that `dimensions` spells."""
    array = jnp.asarray(value)
    if array.dtype not in _FLOATS:
        raise TypeError(f"{op}: {name} is {array.dtype}; cast it to float32, bfloat16 or float16")
    if array.ndim != len(dimensions.split(",")):
        raise ValueError(
            f"{op}: {name} has shape {array.shape}; give it the dimensions [{dimensions}], and "
            "use jax.vmap for any others"
        )
    return array


def clamped_sizes(op: str, name: str, sizes: Any, limit: int) -> Array:
    """Integers of any width, clamped to `0..limit` before they are narrowed to int32."""
    on_host = not any(isinstance(leaf, Array) for leaf in jax.tree.leaves(sizes))
    module: Any = np if on_host else jnp  # JAX would wrap a 64-bit value before it was clamped.
    array = module.asarray(sizes)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{op}: {name} is {array.dtype}; pass an array of integers")
    if jnp.iinfo(array.dtype).bits < 32:
        array = array.astype(jnp.int32)
    clamped = module.minimum(module.maximum(array, 0), min(limit, _MOST_ROWS))
    return jnp.asarray(clamped.astype(jnp.int32))


def require_indexable(op: str, what: str, count: int) -> None:
    if count > _MOST_ROWS:
        raise ValueError(
            f"{op}: there are {count} {what}, but the chip's indices reach {_MOST_ROWS}; "
            "split the call"
        )


def full_like_operand(shape: Shape, value: float, dtype: Any, operand: Array) -> Array:
    """A constant that varies as `operand` does, so that a loop over that operand can carry it."""
    return sharding.vary(jnp.full(shape, value, dtype), sharding.varying_axes(jax.typeof(operand)))


def lanes_of(sizes: Any, *others: Any) -> Shape:
    """The lanes of a call, given its one-dimensional sizes and its other operands."""
    rank = sizes.ndim - 1
    return np.broadcast_shapes(*(operand.shape[:rank] for operand in (sizes, *others)))


def lane_numbers(own: Shape, lanes: Shape) -> Array:
    """For each of `lanes`, which lane it reads of an operand that leads with the shape `own`."""
    own = own[: len(lanes)]
    return jnp.broadcast_to(jnp.arange(math.prod(own), dtype=jnp.int32).reshape(own), lanes)


def register(
    primitive: Primitive, result_type: Callable, reference: Rule, kernel_form: Rule
) -> None:
    """Registers an op's abstract eval, its batching rule, and its two lowerings."""

    def batch(axis: Any, operands: list[Array], dims: Dims, **params: Any) -> tuple[Array, Any]:
        if all(dim is None for dim in dims):
            return primitive.bind(*operands, **params), None
        if "out_lanes" in params:  # The weight gradient states which lanes its result has.
            params["out_lanes"] = (axis.size, *params["out_lanes"])
        return primitive.bind(*with_lanes_first(operands, dims, size=1), **params), 0

    def lowered(form: Rule, *operands: Array, **params: Any) -> Array:
        if all(operand.size for operand in operands):  # No kernel takes an empty array.
            return form(*operands, **params)
        result = result_type(*map(jax.typeof, operands), **params)
        return full_like_operand(result.shape, 0, result.dtype, operands[0])

    primitive.def_abstract_eval(result_type)
    register_batching(primitive, batch)
    reference, kernel_form = (functools.partial(lowered, form) for form in (reference, kernel_form))
    register_op(primitive, reference=reference, kernel_form=kernel_form)


def pin_to_iteration(iteration: Array, *arrays: Array) -> list[Array]:
    """Returns the arrays, such that XLA cannot hoist work on them out of the enclosing loop.

    XLA on CPU slices bfloat16 by way of float32, and would otherwise cast the whole array before
    the loop, though each iteration reads only a small part of it.
    """
    return list(lax.optimization_barrier((iteration, arrays))[1])


def running_totals(sizes: Array, limit: int) -> Array:
    """The cumulative sums along the last axis of sizes in `0..limit`, stopping at `limit`."""
    return lax.associative_scan(
        lambda a, b: a + jnp.minimum(b, limit - a), sizes, axis=sizes.ndim - 1
    )


class Tiles(NamedTuple):
    """Segments cut into tiles, in order. Entries from `used` on are spare, and have no elements.

    Attributes:
      ends: For each segment, how many tiles there are up to its end.
      segment: For each entry, the segment that it is part of.
      offset: Where in the segment it starts.
      size: How many of the segment's elements it holds.
    """

    ends: Array
    segment: Array
    offset: Array
    size: Array

    @property
    def used(self) -> Array:
        return self.ends[-1]

    def look_up(self, values: Array) -> Array:
        """For each entry, its segment's value."""
        return take(values.ravel(), self.segment)


def take(values: Array, indices: Array | np.ndarray) -> Array:
    return values.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def ceil_divide(x: Array, divisor: int | Array) -> Array:
    return lax.div(x + (divisor - 1), jnp.int32(divisor))


def cut_into_tiles(sizes: Array, tile: int | np.ndarray, capacity: int) -> Tiles:
    """Cuts segments of these sizes, in row-major order, into at most `capacity` tiles.

    `tile` is the size of a tile, and may differ from one segment to another.
    """
    sizes, heights = sizes.ravel(), jnp.broadcast_to(jnp.int32(tile), sizes.shape).ravel()
    counts = ceil_divide(sizes, heights)
    ends = running_totals(counts, capacity)
    entry = jnp.arange(capacity, dtype=jnp.int32)
    # An unrolled binary search for the last segment that starts no later than each entry.
    starts, segment = ends - counts, jnp.zeros_like(entry)
    for bit in reversed(range((sizes.size - 1).bit_length())):
        further = jnp.minimum(segment + (1 << bit), sizes.size - 1)
        segment = jnp.where(take(starts, further) <= entry, further, segment)
    is_live, height = entry < ends[-1], take(heights, segment)
    offset = jnp.where(is_live, entry - take(starts, segment), np.int32(0)) * height
    size = jnp.where(is_live, jnp.minimum(take(sizes, segment) - offset, height), np.int32(0))
    return Tiles(ends, segment, offset, size)
