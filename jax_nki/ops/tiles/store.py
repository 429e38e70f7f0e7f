"""`store_tile_p`: an array with the in-bounds part of one tile for each lane written into it.

Lanes that `vmap` adds each have their own copy of the array, so they never overlap. Those of a
load may, so its transpose sets `accumulate`, which adds the tiles instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching
from jax.typing import ArrayLike

from jax_nki.kernels.tiles import store_tiles
from jax_nki.modes import Mode, current_mode
from jax_nki.ops.kernel_function import kernel
from jax_nki.ops.lowering import new_primitive, register_op
from jax_nki.ops.tiles import arguments, reference
from jax_nki.ops.tiles.arguments import Bounds, Start
from jax_nki.ops.tiles.window import (
    Window,
    alike,
    batch_in_front,
    for_kernel,
    lanes_of,
    one_lane_for_each,
    result_type,
)

store_tile_p = new_primitive("store_tile")
_kernel = kernel(store_tiles)


def store_tile(x: ArrayLike, tile: ArrayLike, start: Start, *, bounds: Bounds = None) -> jax.Array:
    """`x` with the in-bounds elements of `tile` written at `start`, and the rest dropped.

    `out[start + i] = tile[i]` where `0 <= start + i < min(bounds, x.shape)` in every dimension.
    Unlike `lax.dynamic_update_slice`, the window never slides back or wraps.

    >>> import jax.numpy as jnp
    >>> import jax_nki
    >>> jax_nki.store_tile(jnp.zeros(5, int), jnp.array([1, 2, 3]), 3).tolist()
    [0, 0, 0, 1, 2]

    Values are moved exactly. The update is in place wherever XLA can reuse `x`, as in a loop's
    carry or when it is donated; the caller's array never changes. It works under `jit`,
    `shard_map` and `vmap` (of any argument, in one kernel call), and is differentiable to any
    order in `x` and `tile`; its transpose is `load_tile`.

    Args:
      x: An array of any rank. The kernel takes NKI's dtypes.
      tile: An array of the same rank and dtype, which may be larger than `x`.
      start: An integer for each dimension, as a sequence or a vector; for one dimension, also a
        scalar. It may be traced, and have any value.
      bounds: Where the data ends, given like `start`. An entry of None is the whole extent.

    Returns:
      An array like `x`.
    """
    return store("store_tile", x, tile, start, bounds)


def store(op: str, x: Any, tile: Any, start: Start, bounds: Bounds) -> jax.Array:
    """`store_tile`, with errors that name `op`."""
    x = arguments.as_array(op, "x", x)
    tile = arguments.as_tile(op, "tile", tile, x)
    if tile.ndim != x.ndim:
        raise ValueError(
            f"{op}: tile has shape {tile.shape} and x has {x.shape}; give them the same rank"
        )
    window, indices = arguments.place(op, x.shape, tile.shape, start, bounds)
    return bind_store(x, tile, indices, window=window, accumulate=False, mode=current_mode())


def bind_store(x: jax.Array, tiles: jax.Array, indices: Sequence[Any], **params: Any) -> jax.Array:
    result: jax.Array = store_tile_p.bind(*alike([x, tiles], indices), *indices, **params)
    return result


@store_tile_p.def_abstract_eval
def _abstract_eval(x: Any, *others: Any, **_: Any) -> Any:
    return result_type("store_tile", x.shape, x, *others)


def _batch(
    axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, window: Window, **params: Any
) -> tuple[jax.Array, int | None]:
    x, tiles, *indices = operands
    if all(dim is None for dim in dims):
        return bind_store(x, tiles, indices, window=window, **params), None
    x, tiles = batch_in_front(x, dims[0], axis.size), batch_in_front(tiles, dims[1], axis.size)
    if all(dim is None for dim in dims[2:]):
        tiles = jnp.moveaxis(tiles, 0, len(lanes_of(indices)))
        return bind_store(x, tiles, indices, window=window.with_leading(axis.size), **params), 0
    indices = [batch_in_front(*each, axis.size) for each in zip(indices, dims[2:], strict=True)]
    window, indices = one_lane_for_each(window, indices)
    tiles = lax.expand_dims(tiles, [indices[0].ndim])
    return bind_store(x, tiles, indices, window=window, **params), 0


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[jax.Array, Any]:
    x, tiles, *indices = primals
    result = bind_store(x, tiles, indices, **params)
    is_constant = all(type(tangent) is ad.Zero for tangent in tangents[:2])
    if is_constant or not jnp.issubdtype(x.dtype, jnp.inexact):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    x_dot, tiles_dot = map(ad.instantiate_zeros, tangents[:2])
    return result, bind_store(x_dot, tiles_dot, indices, **params)


def _reference(
    x: jax.Array, tiles: jax.Array, *indices: Any, window: Window, accumulate: bool, mode: Mode
) -> jax.Array:
    if not x.size or not tiles.size:
        return x
    return reference.store(x, tiles, indices, window, accumulate)


def _kernel_form(
    x: jax.Array, tiles: jax.Array, *indices: Any, window: Window, accumulate: bool, mode: Mode
) -> Any:
    if not x.size or not tiles.size:
        return x
    target, (shape, moved, bounded), rows = for_kernel(x, window, indices)
    tiles = tiles.reshape(-1, *shape)
    return _kernel(target, tiles, moved, bounded, accumulate, *rows).reshape(x.shape)


batching.fancy_primitive_batchers[store_tile_p] = _batch
ad.primitive_jvps[store_tile_p] = _jvp
register_op(store_tile_p, reference=_reference, kernel_form=_kernel_form)
