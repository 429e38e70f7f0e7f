"""All-gather, reduce-scatter and all-reduce. The first two are each other's transposes.

`ring_all_gather_p` stacks the ranks' arrays along a new first dimension, and
`ring_reduce_scatter_p` deals out its operand's first dimension. The wrappers move other dimensions.
"""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad

from jax_nki.jaxpr.lanes import Dims
from jax_nki.jaxpr.tracing import Arrays
from jax_nki.kernels import ring_collectives
from jax_nki.modes import Mode
from jax_nki.ops import sharding
from jax_nki.ops.common import Rule, with_lanes_first
from jax_nki.ops.kernel_function import kernel
from jax_nki.ops.lowering import new_primitive
from jax_nki.ops.meshes import Labels, on_parts
from jax_nki.ops.rings import numerics
from jax_nki.ops.rings.axes import Ring, as_array, as_bits, collective_params, dimension, from_bits
from jax_nki.ops.rings.numerics import Op
from jax_nki.ops.rings.registration import register_ring_op, type_like
from jax_nki.ops.sharding import AxisName

ring_all_gather_p = new_primitive("ring_all_gather")
ring_reduce_scatter_p = new_primitive("ring_reduce_scatter")
ring_all_reduce_p = new_primitive("ring_all_reduce")

_gather_kernel = kernel(ring_collectives.ring_all_gather)
_scatter_kernel = kernel(ring_collectives.ring_reduce_scatter)
_reduce_kernel = kernel(ring_collectives.ring_all_reduce)
_XLA_COLLECTIVES = {"add": lax.psum, "min": lax.pmin, "max": lax.pmax}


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
    ring, params = collective_params(caller, axis_name, channels)

    def gather(leaf: Any) -> Array:
        bits = as_bits(caller, "x", leaf)
        dim = dimension(caller, "axis", axis, jnp.ndim(leaf) + (not tiled))

        def local(bits: Array) -> Array:
            stacked = jnp.moveaxis(ring_all_gather_p.bind(bits, **params), 0, dim)
            return lax.collapse(stacked, dim, dim + 2) if tiled else stacked

        others = list(range(bits.ndim - tiled))
        joined = _with_whole(others, dim)
        return from_bits(
            _on_parts(caller, local, ring, bits, joined if tiled else others, joined), leaf
        )

    return jax.tree.map(gather, x)


def _with_whole(labels: Labels, dim: int) -> Labels:
    return [*labels[:dim], None, *labels[dim:]]


def _on_parts(caller: str, local: Rule, ring: Ring, x: Array, of_x: Labels, result: Labels) -> Any:
    """Where only some mesh axes are manual, the explicit ones may split the other dimensions."""
    operands, splittable = {"x": (x, of_x)}, "those that the ring neither joins nor deals out"
    return on_parts(caller, lambda _, x: local(*ring.varied(x)), operands, result, splittable)


@ring_all_gather_p.def_abstract_eval
def _gather_type(x: ShapedArray, *, ring: Ring, **_: Any) -> ShapedArray:
    return type_like(ring_all_gather_p, (ring.size, *x.shape), x)


def gather_lanes(lanes: Array, axis: Hashable, *, ring: Ring, **params: Any) -> Array:
    """Gathers over a ring that includes the `vmap` axis `axis`, which leads `lanes`."""
    others = ring.without(axis)
    if not others.axes:
        return lanes
    grid = ring_all_gather_p.bind(lanes, ring=others, **params).reshape(others.sizes + lanes.shape)
    grid = jnp.moveaxis(grid, len(others.axes), ring.axes.index(axis))
    return lax.collapse(grid, 0, len(ring.axes))


def _batch_gather(axis: Any, xs: Arrays, dims: Dims, **params: Any) -> tuple[Array, int | None]:
    if axis.name in params["ring"].axes:
        return gather_lanes(with_lanes_first(xs, dims, axis.size)[0], axis.name, **params), None
    return ring_all_gather_p.bind(*xs, **params), None if dims[0] is None else dims[0] + 1


def _gather_in_kernel(x: Array, *, ring: Ring, channels: int, **_: Any) -> Array:
    gathered = _gather_kernel(numerics.to_movable(x), channels, ring.groups)
    return numerics.from_movable(gathered, x.dtype).reshape(ring.size, *x.shape)


ad.deflinear2(
    ring_all_gather_p, lambda ct, _, **params: [ring_reduce_scatter_p.bind(ct, op="add", **params)]
)
register_ring_op(
    ring_all_gather_p,
    _batch_gather,
    alone=lambda x, **_: x[None],
    reference=lambda x, *, ring, **_: lax.all_gather(x, ring.axes),
    kernel_form=_gather_in_kernel,
)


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
    ring, params = collective_params(caller, axis_name, channels)
    numerics.check_op(caller, op)

    def scatter(leaf: Any) -> Array:
        leaf = numerics.reducible(caller, as_array(caller, "x", leaf), op)
        dim = dimension(caller, "scatter_dimension", scatter_dimension, leaf.ndim)
        share, left_over = divmod(leaf.shape[dim], ring.size)
        if left_over or (share != 1 and not tiled):
            remedy = "pad it to a multiple of that" if tiled else "match that, or pass tiled=True"
            raise ValueError(
                f"{caller}: x has shape {leaf.shape}, so scatter_dimension {dim} has size "
                f"{leaf.shape[dim]}, but the ring has {ring.size} ranks; {remedy}"
            )

        def local(x: Array) -> Array:
            x = x.reshape(*x.shape[:dim], ring.size, share, *x.shape[dim + 1 :]) if tiled else x
            return ring_reduce_scatter_p.bind(jnp.moveaxis(x, dim, 0), op=op, **params)

        others = list(range(leaf.ndim - 1))
        dealt = _with_whole(others, dim)
        return _on_parts(caller, local, ring, leaf, dealt, dealt if tiled else others)

    return jax.tree.map(scatter, x)


def _scatter_jvp(tangent: Array, result: Array, x: Array, *, op: Op, **params: Any) -> Any:
    add = functools.partial(ring_reduce_scatter_p.bind, op="add", **params)
    if op == "add":
        return add(tangent)
    is_chosen = x == ring_all_gather_p.bind(lax.stop_gradient(result), **params)
    return numerics.extremum_tangent(is_chosen, tangent, add)


def _transpose_scatter(cotangent: Any, x: Any, *, op: Op, **params: Any) -> list[Any]:
    numerics.check_linear(ring_reduce_scatter_p.name, op)
    if type(cotangent) is ad.Zero:
        return [None]
    return [ring_all_gather_p.bind(cotangent, **params)]


def scatter_lanes(lanes: Array, axis: Hashable, *, op: Op, ring: Ring, **params: Any) -> Array:
    """Reduce-scatters over a ring that includes the `vmap` axis `axis`, which leads `lanes`."""
    others = ring.without(axis)

    def reduce(x: Array, op: Op) -> Array:
        folded = numerics.fold(x, op)
        if not others.axes:
            return folded
        grid = folded.reshape(ring.sizes + folded.shape[1:])
        grid = jnp.moveaxis(grid, ring.axes.index(axis), len(others.axes))
        chunks = lax.collapse(grid, 0, len(others.axes))
        return ring_reduce_scatter_p.bind(chunks, op=op, ring=others, **params)

    spread = functools.partial(gather_lanes, axis=axis, ring=ring, **params)
    return numerics.reduce_in_stages(reduce, spread, lanes, op)


def _batch_scatter(axis: Any, xs: Arrays, dims: Dims, **params: Any) -> tuple[Array, int | None]:
    if axis.name in params["ring"].axes:
        return scatter_lanes(with_lanes_first(xs, dims, axis.size)[0], axis.name, **params), 0
    if dims[0] is None:
        return ring_reduce_scatter_p.bind(*xs, **params), None
    return ring_reduce_scatter_p.bind(jnp.moveaxis(xs[0], dims[0], 1), **params), 0


def _scatter_reference(x: Array, *, op: Op, ring: Ring, mode: Mode, **_: Any) -> Array:
    if op == "add" and not numerics.xla_may_round(x.dtype, mode):
        return lax.psum_scatter(numerics.widened(x, op), ring.axes).astype(x.dtype)
    return numerics.fold(lax.all_to_all(x, ring.axes, 0, 0, tiled=True), op)


def _scatter_in_kernel(x: Array, *, op: Op, ring: Ring, channels: int, **_: Any) -> Array:
    chunks = numerics.to_reducible(x).reshape(ring.size, -1)
    return _scatter_kernel(chunks, op, channels, ring.groups).astype(x.dtype).reshape(x.shape[1:])


ring_reduce_scatter_p.def_abstract_eval(
    lambda x, **_: type_like(ring_reduce_scatter_p, x.shape[1:], x)
)
ad.defjvp2(ring_reduce_scatter_p, _scatter_jvp)
ad.primitive_transposes[ring_reduce_scatter_p] = _transpose_scatter
register_ring_op(
    ring_reduce_scatter_p,
    _batch_scatter,
    alone=lambda x, **_: x.reshape(x.shape[1:]),
    reference=_scatter_reference,
    kernel_form=_scatter_in_kernel,
)


def ring_all_reduce(x: Any, axis_name: AxisName, *, op: Op = "add", channels: int = 1) -> Any:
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
    ring, params = collective_params(caller, axis_name, channels)
    numerics.check_op(caller, op)

    def reduce(leaf: Any) -> Array:
        leaf = numerics.reducible(caller, as_array(caller, "x", leaf), op)
        local = functools.partial(ring_all_reduce_p.bind, op=op, **params)
        return _on_parts(caller, local, ring, leaf, range(leaf.ndim), range(leaf.ndim))

    return jax.tree.map(reduce, x)


@ring_all_reduce_p.def_abstract_eval
def _reduce_type(x: ShapedArray, *, ring: Ring, **_: Any) -> ShapedArray:
    sharding.refuse_sharded(ring_all_reduce_p.name, [x])
    varying = sharding.varying_axes(x) - set(ring.axes)
    return sharding.result_type(x.shape, x.dtype, [x], varying).update(weak_type=x.weak_type)


def _reduce_jvp(tangent: Array, result: Array, x: Array, *, op: Op, **params: Any) -> Any:
    add = functools.partial(ring_all_reduce_p.bind, op="add", **params)
    return add(tangent) if op == "add" else numerics.extremum_tangent(x == result, tangent, add)


def _transpose_reduce(cotangent: Any, x: Any, *, op: Op, ring: Ring, **params: Any) -> list[Any]:
    """As for `lax.psum`: where types say that the result is one value, it has one cotangent."""
    numerics.check_linear(ring_all_reduce_p.name, op)
    if type(cotangent) is ad.Zero:
        return [None]
    varying = sharding.varying_axes(x.aval)
    untracked = ring.without(*varying)
    if untracked.axes:
        cotangent = ring_all_reduce_p.bind(cotangent, op=op, ring=untracked, **params)
    return [sharding.vary(cotangent, varying)]


def _batch_reduce(
    axis: Any, xs: Arrays, dims: Dims, *, op: Op, ring: Ring, **params: Any
) -> tuple[Array, int | None]:
    if axis.name not in ring.axes:
        return ring_all_reduce_p.bind(*xs, op=op, ring=ring, **params), dims[0]
    others, (lanes,) = ring.without(axis.name), with_lanes_first(xs, dims, axis.size)

    def reduce(lanes: Array, op: Op) -> Array:
        x = numerics.fold(lanes, op)
        return ring_all_reduce_p.bind(x, op=op, ring=others, **params) if others.axes else x

    return numerics.reduce_in_stages(reduce, lambda result: result, lanes, op), None


def _reduce_reference(x: Array, *, op: Op, ring: Ring, mode: Mode, **_: Any) -> Array:
    if numerics.xla_may_round(x.dtype, mode):
        return numerics.fold(lax.all_gather(x, ring.axes), op)
    result = _XLA_COLLECTIVES[op](numerics.widened(x, op), ring.axes).astype(x.dtype)
    if op == "add" or not numerics.is_float(x.dtype):
        return result

    # XLA's minimum and maximum may drop a NaN, which the kernel and `jnp.maximum` keep.
    def with_nans(result: Array) -> Array:
        return jnp.where(lax.pmax(jnp.isnan(x).astype(jnp.float32), ring.axes) > 0, jnp.nan, result)

    if mode.collectives == "xla":  # Neuron has no `cond`.
        return with_nans(result)
    may_have_nans = jnp.isnan(lax.psum(x.sum(dtype=jnp.float32), ring.axes))
    return lax.cond(may_have_nans, with_nans, lambda result: result, result)


def _reduce_in_kernel(x: Array, *, op: Op, ring: Ring, channels: int, **_: Any) -> Array:
    flat = numerics.to_reducible(x).reshape(-1)
    if padding := -x.size % ring.size:
        flat = lax.pad(flat, jnp.zeros((), flat.dtype), [(0, padding, 0)])
    reduced = _reduce_kernel(flat.reshape(ring.size, -1), op, channels, ring.groups)
    return reduced.reshape(-1)[: x.size].astype(x.dtype).reshape(x.shape)


ad.defjvp2(ring_all_reduce_p, _reduce_jvp)
ad.primitive_transposes[ring_all_reduce_p] = _transpose_reduce
register_ring_op(
    ring_all_reduce_p, _batch_reduce, lambda x, **_: x, _reduce_reference, _reduce_in_kernel
)
