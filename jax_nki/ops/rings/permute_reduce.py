"""`ring_permute_reduce_p`: the predecessor's `op(x, y)`. Its operands are every x, then every y."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad, batching

from jax_nki.kernels import ring_hops
from jax_nki.modes import current_mode
from jax_nki.ops.kernel_function import kernel
from jax_nki.ops.lowering import new_primitive
from jax_nki.ops.rings import numerics, permute
from jax_nki.ops.rings.axes import Ring, as_array, batch_at
from jax_nki.ops.rings.numerics import Op
from jax_nki.ops.rings.registration import register_ring_op, type_like
from jax_nki.ops.sharding import AxisName

ring_permute_reduce_p = new_primitive("ring_permute_reduce", multiple_results=True)
_kernel = kernel(ring_hops.ring_permute_reduce)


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
    channels = permute.leaf_channels(caller, x, by_channel, ring, mode)
    tree: Any  # JAX's stubs lose this type.
    (placed, tree), (ys, y_tree) = jax.tree.flatten_with_path(x), jax.tree.flatten(y)
    if tree != y_tree:
        raise ValueError(f"{caller}: x is a {tree} but y is a {y_tree}; give them one structure")
    pairs = [
        ring.varied(*_matching(caller, jax.tree_util.keystr(path), first, second, op))
        for (path, first), second in zip(placed, ys, strict=True)
    ]
    if not pairs:
        return x
    results = ring_permute_reduce_p.bind(
        *_unpaired(pairs), op=op, channels=channels, ring=ring, mode=mode
    )
    return tree.unflatten(results)


def _matching(caller: str, path: str, x: Any, y: Any, op: Op) -> list[jax.Array]:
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


def _unpaired(pairs: Sequence[Sequence[Any]]) -> list[Any]:
    return [pair[side] for side in (0, 1) for pair in pairs]


def _combined(*operands: jax.Array, op: Op, **_: Any) -> list[jax.Array]:
    return [numerics.PAIRWISE[op](x, y) for x, y in _paired(operands)]


@ring_permute_reduce_p.def_abstract_eval
def _abstract_eval(*operands: Any, **_: Any) -> list[Any]:
    return [type_like(ring_permute_reduce_p, x.shape, x, y) for x, y in _paired(operands)]


def _local_tangent(op: Op, pair: tuple[Any, Any], tangents: tuple[Any, Any]) -> Any:
    moving = [side for side in (0, 1) if type(tangents[side]) is not ad.Zero]
    if not moving:
        return tangents[0]

    def of_moving(*values: jax.Array) -> jax.Array:
        operands = dict(enumerate(pair)) | dict(zip(moving, values, strict=True))
        return numerics.PAIRWISE[op](*operands.values())

    return jax.jvp(of_moving, [pair[i] for i in moving], [tangents[i] for i in moving])[1]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, op: Op, **params: Any) -> Any:
    pairs = zip(_paired(primals), _paired(tangents), strict=True)
    local = [_local_tangent(op, *each) for each in pairs]
    results = ring_permute_reduce_p.bind(*primals, op=op, **params)
    return results, permute.permute_some(local, hops=1, **params)


def _transpose(cotangents: Sequence[Any], *operands: Any, op: Op, ring: Ring, **params: Any) -> Any:
    numerics.check_linear(ring_permute_reduce_p.name, op)
    returned = permute.permute_some(cotangents, hops=ring.size - 1, ring=ring, **params)
    return permute.for_linear(returned * 2, operands)


def _batch(
    axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, op: Op, **params: Any
) -> tuple[Sequence[jax.Array], Sequence[int | None]]:
    result_dims = [None if pair == (None, None) else 0 for pair in _paired(dims)]
    aligned = [
        x if result_dim is None else batch_at(x, dim, axis.size)
        for x, dim, result_dim in zip(operands, dims, result_dims * 2, strict=True)
    ]
    if axis.name in params["ring"].axes:
        return permute.batch(axis, _combined(*aligned, op=op), result_dims, hops=1, **params)
    return ring_permute_reduce_p.bind(*aligned, op=op, **params), result_dims


def _reference(*operands: jax.Array, op: Op, **params: Any) -> list[jax.Array]:
    return permute.reference(*_combined(*operands, op=op), hops=1, **params)


def _kernel_form(
    *operands: jax.Array, op: Op, channels: permute.Channels, ring: Ring, **_: Any
) -> list[jax.Array]:
    flat = [numerics.to_reducible(x).reshape(-1) for x in operands]
    count = len(channels)
    moved = permute.hop_in_kernel(
        lambda *args: _kernel(*args, op, ring.groups), channels, flat[:count], flat[count:]
    )
    return [
        each.astype(x.dtype).reshape(x.shape)
        for each, x in zip(moved, operands[:count], strict=True)
    ]


ad.primitive_jvps[ring_permute_reduce_p] = _jvp
ad.primitive_transposes[ring_permute_reduce_p] = _transpose
batching.fancy_primitive_batchers[ring_permute_reduce_p] = _batch
register_ring_op(
    ring_permute_reduce_p, alone=_combined, reference=_reference, kernel_form=_kernel_form
)
