"""Single hops of the ring, and the query that says whose data has arrived.

`ring_permute_p` gives the operands of the rank `hops` places back, each on its own channel's ring.
The ring has no reverse, so its transpose goes the rest of the way round. The operands of
`ring_permute_reduce_p` are every `x`, and then every `y`.
"""

import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad
from jax.typing import ArrayLike

from jax_nki.backends.world import World
from jax_nki.jaxpr.lanes import Dims
from jax_nki.jaxpr.masks import compress, merge_by_mask
from jax_nki.jaxpr.tracing import Arrays
from jax_nki.kernels import ring_hops
from jax_nki.modes import Mode, current_mode
from jax_nki.ops import sharding
from jax_nki.ops.common import static_int, with_lanes_first
from jax_nki.ops.kernel_function import kernel
from jax_nki.ops.lowering import new_primitive
from jax_nki.ops.rings import numerics
from jax_nki.ops.rings.axes import Ring, as_array, as_bits, from_bits
from jax_nki.ops.rings.collectives import gather_lanes
from jax_nki.ops.rings.numerics import Op
from jax_nki.ops.rings.registration import register_ring_op, type_like
from jax_nki.ops.sharding import AxisName

Channels = tuple[int, ...]  # The channel of each leaf.
Counts = tuple[int, ...]  # Numbers of hops.

ring_source_p = new_primitive("ring_source")
ring_permute_p = new_primitive("ring_permute", multiple_results=True)
ring_permute_reduce_p = new_primitive("ring_permute_reduce", multiple_results=True)

_source_kernel = kernel(ring_hops.ring_source)
_permute_kernel = kernel(ring_hops.ring_permute)
_reduce_kernel = kernel(ring_hops.ring_permute_reduce)


def ring_source(hops: ArrayLike, axis_name: AxisName, *, channel: int = 0) -> Array:
    """The axis index of the rank whose data is here after `hops` calls of `ring_permute`.

    >>> import jax, jax_nki
    >>> jax.vmap(lambda: jax_nki.ring_source(1, "i"), axis_name="i", axis_size=4)().tolist()
    [3, 0, 1, 2]

    Neuron's runtime chooses the ring's order, so use this in place of arithmetic on
    `lax.axis_index`. It works under `jit`, `vmap` and `shard_map`, and sends nothing.

    Args:
      hops: An integer, or an array of them, which may be traced. It counts round the ring: 0 is
        this rank, 1 its predecessor and -1 its successor.
      axis_name: A mesh or `vmap` axis, or a tuple of them.
      channel: Which channel's ring, from 0.

    Returns:
      `int32`, in the shape of `hops`.
    """
    ring, mode = Ring.named("ring_source", axis_name), current_mode()
    channel = static_int("ring_source", "channel", channel)
    ring.check_channels("ring_source", f"channel is {channel}", channel + 1, mode)
    if isinstance(hops, numbers.Integral):
        return _bind_source((int(hops) % ring.size,), ring, channel, mode).reshape(())
    counts = as_array("ring_source", "hops", hops)
    if not jnp.issubdtype(counts.dtype, jnp.integer):
        raise TypeError(f"ring_source: hops has dtype {counts.dtype}; pass an integer")
    if counts.dtype.itemsize < 4:  # The ring's size might not fit.
        counts = counts.astype(jnp.int32)
    return _bind_source(tuple(range(ring.size)), ring, channel, mode)[counts % ring.size]


def _bind_source(hops: Counts, ring: Ring, channel: int, mode: Mode) -> Array:
    varying = sharding.tracked_axes(ring.axes)
    return ring_source_p.bind(hops=hops, ring=ring, channel=channel, varying=varying, mode=mode)


@ring_source_p.def_abstract_eval
def _source_type(*, hops: Counts, varying: frozenset[Hashable], **_: Any) -> ShapedArray:
    return sharding.result_type((len(hops),), jnp.int32, (), varying)


def _source_table(hops: Counts, ring: Ring, channel: int, mode: Mode) -> np.ndarray:
    return np.stack([ring.sources(count, channel, mode) for count in hops], axis=1)


def _sources_of_lanes(
    axis: Hashable, *, hops: Counts, ring: Ring, channel: int, mode: Mode, **_: Any
) -> Array:
    """The result in each lane of a `vmap` whose `axis` is one of the ring's: `[lanes, hops]`."""
    others = ring.without(axis)
    table = _source_table(hops, ring, channel, mode).reshape(*ring.sizes, len(hops))
    table = np.moveaxis(table, ring.axes.index(axis), -2).reshape(others.size, -1, len(hops))
    return jnp.asarray(table)[lax.axis_index(others.axes) if others.axes else 0]


def _batch_source(axis: Any, _: Any, __: Any, **params: Any) -> tuple[Array, int | None]:
    if axis.name in params["ring"].axes:
        return _sources_of_lanes(axis.name, **params), 0
    return ring_source_p.bind(**params), None


def _source_reference(*, hops: Counts, ring: Ring, channel: int, mode: Mode, **_: Any) -> Any:
    table, rank = _source_table(hops, ring, channel, mode), lax.axis_index(ring.axes)
    return lax.dynamic_index_in_dim(table, rank, keepdims=False, allow_negative_indices=False)


def _source_in_kernel(*, hops: Counts, ring: Ring, channel: int, **_: Any) -> Array:
    indices = np.arange(ring.size, dtype=np.int32).reshape(-1, 1)
    return _source_kernel(indices, hops, channel, ring.groups).reshape(-1)


register_ring_op(
    ring_source_p,
    _batch_source,
    alone=lambda *, hops, **_: jnp.zeros(len(hops), jnp.int32),
    reference=_source_reference,
    kernel_form=_source_in_kernel,
)


def ring_permute(x: Any, axis_name: AxisName, *, by_channel: bool = False) -> Any:
    """The `x` of this rank's predecessor in the ring.

    >>> import jax, jax.numpy as jnp, jax_nki
    >>> hop = jax.vmap(lambda x: jax_nki.ring_permute(x, "i"), axis_name="i")
    >>> hop(jnp.arange(4)).tolist()
    [3, 0, 1, 2]

    Neuron's runtime chooses the ring's order; `ring_source` tells who the predecessor is. Values
    arrive bit for bit. It works under `jit`, `vmap` and `shard_map`, and has forward and reverse
    derivatives of any order. On `n` ranks its transpose takes `n - 1` hops.

    Args:
      x: A pytree of arrays of any shapes and dtypes. They all come from the same rank.
      axis_name: A mesh or `vmap` axis, or a tuple of them.
      by_channel: Whether `x` is a list or tuple with a pytree for each channel. Each channel may
        have its own order.
    """
    caller = "ring_permute"
    ring, mode = Ring.named(caller, axis_name), current_mode()
    channels = _leaf_channels(caller, x, by_channel, ring, mode)
    leaves, tree = jax.tree.flatten(x)
    bits = [ring.varied(as_bits(caller, "x", leaf))[0] for leaf in leaves]
    moved = _permute_nonzero(bits, channels=channels, hops=1, ring=ring, mode=mode)
    return jax.tree.unflatten(tree, map(from_bits, moved, leaves))


def _leaf_channels(caller: str, x: Any, by_channel: bool, ring: Ring, mode: Mode) -> Channels:
    if by_channel and not isinstance(x, list | tuple):
        raise TypeError(
            f"{caller}: by_channel is set, but x is a {type(x).__name__}; pass a list or tuple "
            "with an entry for each channel"
        )
    entries = x if by_channel else [x]
    ring.check_channels(caller, f"x has entries for {len(entries)} channels", len(entries), mode)
    return tuple(i for i, entry in enumerate(entries) for _ in jax.tree.leaves(entry))


def _permute_nonzero(values: Sequence[Any], *, channels: Channels, **params: Any) -> list[Any]:
    """Binds `ring_permute_p` to those values that are not symbolic zeros, and keeps the rest."""
    live = [type(value) is not ad.Zero for value in values]
    if not any(live):
        return list(values)
    used = tuple(compress(live, channels))
    moved = ring_permute_p.bind(*compress(live, values), channels=used, **params)
    return merge_by_mask(live, moved, values)


def _permute_jvp(primals: Arrays, tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    return ring_permute_p.bind(*primals, **params), _permute_nonzero(tangents, **params)


def _for_linear(cotangents: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    """The cotangents of the operands that are being transposed, and `None` for the others."""
    pairs = zip(cotangents, operands, strict=True)
    return [cotangent if ad.is_undefined_primal(x) else None for cotangent, x in pairs]


def _transpose_permute(cts: Sequence[Any], *xs: Any, hops: int, ring: Ring, **params: Any) -> Any:
    return _for_linear(_permute_nonzero(cts, hops=ring.size - hops, ring=ring, **params), xs)


def _batch_permute(
    axis: Any, xs: Arrays, dims: Dims, *, channels: Channels, hops: int, **params: Any
) -> tuple[Arrays, Dims]:
    if axis.name not in params["ring"].axes:
        return ring_permute_p.bind(*xs, channels=channels, hops=hops, **params), dims
    results = []
    for lanes, channel in zip(with_lanes_first(xs, dims, axis.size), channels, strict=True):
        sources = _sources_of_lanes(axis.name, hops=(hops,), channel=channel, **params)[:, 0]
        everyone = gather_lanes(lanes, axis.name, channels=1, **params)
        results.append(everyone.at[sources].get(mode="promise_in_bounds", unique_indices=True))
    return results, [0] * len(results)


def _permute_reference(*xs: Array, channels: Channels, hops: int, ring: Ring, mode: Mode) -> Arrays:
    # `lax.ppermute` numbers the ranks of several axes in the mesh's order, whatever it is given.
    axes = tuple(axis for axis in World.current().manual if axis in ring.axes)
    order = [ring.axes.index(axis) for axis in axes]
    number = np.argsort(np.arange(ring.size).reshape(ring.sizes).transpose(order), axis=None)

    def pairs(channel: int) -> list[tuple[int, int]]:
        senders = number[ring.sources(hops, channel, mode)]
        return list(zip(senders.tolist(), number.tolist(), strict=True))

    return [
        lax.ppermute(x, axes, pairs(channel)) if x.size else x
        for x, channel in zip(xs, channels, strict=True)
    ]


def _hop_in_kernel(run: Callable[..., Arrays], channels: Channels, *operands: Arrays) -> Arrays:
    """Calls `run(*operands, channels)` without the empty leaves, which a kernel cannot take.

    A hop must use every channel below its highest, so an idle one carries a single zero.
    """
    live = [x.size > 0 for x in operands[0]]
    used = tuple(compress(live, channels))
    idle = tuple(channel for channel in range(max(used)) if channel not in used)
    fillers = [np.zeros(1, np.float32)] * len(idle)
    moved = run(*([*compress(live, each), *fillers] for each in operands), used + idle)
    return merge_by_mask(live, moved, operands[0])


def _permute_in_kernel(*xs: Array, channels: Channels, hops: int, ring: Ring, **_: Any) -> Arrays:
    flat = [numerics.to_movable(x) for x in xs]
    moved = _hop_in_kernel(lambda *args: _permute_kernel(*args, hops, ring.groups), channels, flat)
    pairs = zip(moved, xs, strict=True)
    return [numerics.from_movable(each, x.dtype).reshape(x.shape) for each, x in pairs]


ring_permute_p.def_abstract_eval(
    lambda *xs, **_: [type_like(ring_permute_p, x.shape, x) for x in xs]
)
ad.primitive_jvps[ring_permute_p] = _permute_jvp
ad.primitive_transposes[ring_permute_p] = _transpose_permute
register_ring_op(
    ring_permute_p,
    _batch_permute,
    alone=lambda *xs, **_: list(xs),
    reference=_permute_reference,
    kernel_form=_permute_in_kernel,
)


def ring_permute_reduce(
    x: Any, y: Any, axis_name: AxisName, *, op: Op = "add", by_channel: bool = False
) -> Any:
    """The `op(x, y)` of this rank's predecessor in the ring: one step of a ring reduction.

    >>> import jax, jax.numpy as jnp, jax_nki
    >>> step = jax.vmap(lambda x, y: jax_nki.ring_permute_reduce(x, y, "i"), axis_name="i")
    >>> step(jnp.arange(4), 10 * jnp.arange(4)).tolist()
    [33, 0, 11, 22]

    Floats are reduced in at least float32 and rounded once; integers are exact, and wrap. The
    ring's order and the transforms are as for `ring_permute`. Where `x` and `y` tie for a minimum
    or maximum, each gets half of the derivative, as in `jnp.maximum`.

    Args:
      x: A pytree of arrays. They all come from the same rank.
      y: A pytree of the same structure, shapes and dtypes.
      axis_name: A mesh or `vmap` axis, or a tuple of them.
      op: `"add"`, `"min"` or `"max"`.
      by_channel: Whether `x` and `y` are lists or tuples with a pytree for each channel.
    """
    caller = "ring_permute_reduce"
    ring, mode = Ring.named(caller, axis_name), current_mode()
    numerics.check_op(caller, op)
    channels = _leaf_channels(caller, x, by_channel, ring, mode)
    tree: Any  # JAX's stubs lose this type.
    (placed, tree), (y_leaves, y_tree) = jax.tree.flatten_with_path(x), jax.tree.flatten(y)
    if tree != y_tree:
        raise ValueError(f"{caller}: x is a {tree} but y is a {y_tree}; give them one structure")
    pairs = [
        ring.varied(*_matching(caller, jax.tree_util.keystr(path), first, second, op))
        for (path, first), second in zip(placed, y_leaves, strict=True)
    ]
    if not pairs:
        return x
    xs, ys = zip(*pairs, strict=True)
    results = ring_permute_reduce_p.bind(*xs, *ys, op=op, channels=channels, ring=ring, mode=mode)
    return tree.unflatten(results)


def _matching(caller: str, path: str, x: Any, y: Any, op: Op) -> Arrays:
    x, y = as_array(caller, f"x{path}", x), as_array(caller, f"y{path}", y)
    if x.weak_type or y.weak_type:
        dtype = jax.dtypes.result_type(x, y)
        x, y = (each.astype(dtype) if each.weak_type else each for each in (x, y))
    if (x.shape, x.dtype) != (y.shape, y.dtype):
        raise ValueError(
            f"{caller}: x{path} is {x.dtype}{list(x.shape)} but y{path} is "
            f"{y.dtype}{list(y.shape)}; broadcast or cast them to one shape and dtype"
        )
    return [numerics.reducible(caller, each, op) for each in (x, y)]


def _paired(values: Sequence[Any]) -> list[tuple[Any, Any]]:
    half = len(values) // 2
    return list(zip(values[:half], values[half:], strict=True))


def _combined(*operands: Array, op: Op, **_: Any) -> Arrays:
    return [numerics.PAIRWISE[op](x, y) for x, y in _paired(operands)]


@ring_permute_reduce_p.def_abstract_eval
def _reduce_type(*operands: ShapedArray, **_: Any) -> list[ShapedArray]:
    return [type_like(ring_permute_reduce_p, x.shape, x, y) for x, y in _paired(operands)]


def _local_tangent(op: Op, pair: tuple[Any, Any], tangents: tuple[Any, Any]) -> Any:
    """The tangent of `op(*pair)`, where either of `tangents` may be a symbolic zero."""
    nonzero = [type(tangent) is not ad.Zero for tangent in tangents]
    if not any(nonzero):
        return tangents[0]

    def of_perturbed(*values: Array) -> Array:
        return numerics.PAIRWISE[op](*merge_by_mask(nonzero, values, pair))

    return jax.jvp(of_perturbed, compress(nonzero, pair), compress(nonzero, tangents))[1]


def _reduce_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, op: Op, **params: Any) -> Any:
    pairs = zip(_paired(primals), _paired(tangents), strict=True)
    local = [_local_tangent(op, *each) for each in pairs]
    results = ring_permute_reduce_p.bind(*primals, op=op, **params)
    return results, _permute_nonzero(local, hops=1, **params)


def _transpose_reduce(cts: Sequence[Any], *operands: Any, op: Op, ring: Ring, **params: Any) -> Any:
    numerics.check_linear(ring_permute_reduce_p.name, op)
    returned = _permute_nonzero(cts, hops=ring.size - 1, ring=ring, **params)
    return _for_linear(returned * 2, operands)


def _batch_reduce(axis: Any, xs: Arrays, dims: Dims, *, op: Op, **params: Any) -> tuple[Any, Dims]:
    out_dims = [None if pair == (None, None) else 0 for pair in _paired(dims)]
    mapped = [dim is not None for dim in out_dims] * 2
    lanes = with_lanes_first(compress(mapped, xs), compress(mapped, dims), axis.size)
    xs = merge_by_mask(mapped, lanes, xs)
    if axis.name in params["ring"].axes:
        return _batch_permute(axis, _combined(*xs, op=op), out_dims, hops=1, **params)
    return ring_permute_reduce_p.bind(*xs, op=op, **params), out_dims


def _reduce_reference(*operands: Array, op: Op, **params: Any) -> Arrays:
    return _permute_reference(*_combined(*operands, op=op), hops=1, **params)


def _reduce_in_kernel(*operands: Array, op: Op, channels: Channels, ring: Ring, **_: Any) -> Arrays:
    flat = [numerics.to_reducible(x).reshape(-1) for x in operands]
    xs, ys = flat[: len(channels)], flat[len(channels) :]
    moved = _hop_in_kernel(lambda *args: _reduce_kernel(*args, op, ring.groups), channels, xs, ys)
    return [each.astype(x.dtype).reshape(x.shape) for each, x in zip(moved, operands, strict=False)]


ad.primitive_jvps[ring_permute_reduce_p] = _reduce_jvp
ad.primitive_transposes[ring_permute_reduce_p] = _transpose_reduce
register_ring_op(
    ring_permute_reduce_p, _batch_reduce, _combined, _reduce_reference, _reduce_in_kernel
)
