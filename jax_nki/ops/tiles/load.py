"""`load_tile_p`: one bounds-clamped tile of an array for each lane."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad, batching
from jax.typing import ArrayLike

from jax_nki.kernels.tiles import load_tiles
from jax_nki.modes import Mode, current_mode
from jax_nki.ops.kernel_function import kernel
from jax_nki.ops.lowering import new_primitive, register_op
from jax_nki.ops.tiles import arguments, reference
from jax_nki.ops.tiles.arguments import Bounds, Fill, Start
from jax_nki.ops.tiles.window import (
    Window,
    alike,
    batch_in_front,
    for_kernel,
    lanes_of,
    one_lane_for_each,
    result_type,
)

load_tile_p = new_primitive("load_tile")
_kernel = kernel(load_tiles)


def load_tile(
    x: ArrayLike,
    start: Start,
    shape: int | Sequence[int],
    *,
    bounds: Bounds = None,
    fill: ArrayLike = 0,
) -> jax.Array:
    """The tile of `x` at `start`, with `fill` for every element that is out of bounds.

    `out[i] = x[start + i]` where `0 <= start + i < min(bounds, x.shape)` in every dimension. Unlike
    `lax.dynamic_slice`, the window never slides back, and a negative start never wraps.

    >>> import jax.numpy as jnp
    >>> import jax_nki
    >>> jax_nki.load_tile(jnp.arange(10), 8, 4).tolist()
    [8, 9, 0, 0]
    >>> jax_nki.load_tile(jnp.arange(10), -2, 6, bounds=3, fill=-1).tolist()
    [-1, -1, 0, 1, 2, -1]

    Values are moved exactly, and only a tile's worth of `x` is read. It works under `jit`,
    `shard_map` and `vmap` (of any argument, in one kernel call), and is differentiable to any
    order in `x` and `fill`; its transpose is `store_tile`.

    Args:
      x: An array of any rank. The kernel takes NKI's dtypes.
      start: An integer for each dimension, as a sequence or a vector; for one dimension, also a
        scalar. It may be traced, and have any value.
      shape: The tile's static shape, which may exceed `x`'s.
      bounds: Where the data ends, given like `start`. An entry of None is the whole extent.
      fill: A scalar that `x`'s dtype can hold. It may be traced.

    Returns:
      An array of `shape`, in `x`'s dtype.
    """
    return load("load_tile", x, start, shape, bounds, fill)


def load(op: str, x: Any, start: Start, shape: Any, bounds: Bounds, fill: Any) -> jax.Array:
    """`load_tile`, with errors that name `op`."""
    x = arguments.as_array(op, "x", x)
    sizes = arguments.as_shape(op, shape, x.ndim)
    window, indices = arguments.place(op, x.shape, sizes, start, bounds)
    fill = arguments.as_fill(op, fill, x.dtype)
    if isinstance(fill, Fill):
        return bind_load(x, indices, window, current_mode(), fill)
    tile = bind_load(x, indices, window, current_mode())
    in_bounds = reference.Placement(x.shape, window, indices).in_bounds()
    return lax.select(in_bounds, tile, lax.broadcast(fill, sizes))


def bind_load(
    x: jax.Array, indices: Sequence[Any], window: Window, mode: Mode, fill: Fill | None = None
) -> jax.Array:
    fill = Fill.zero(x.dtype) if fill is None else fill
    tiles: jax.Array = load_tile_p.bind(
        *alike([x], indices), *indices, window=window, fill=fill, mode=mode
    )
    return tiles


@load_tile_p.def_abstract_eval
def _abstract_eval(x: Any, *indices: Any, window: Window, **_: Any) -> Any:
    return result_type("load_tile", lanes_of(indices) + window.shape, x, *indices)


def _batch(
    axis: Any,
    operands: Sequence[Any],
    dims: Sequence[int | None],
    *,
    window: Window,
    fill: Fill,
    mode: Mode,
) -> tuple[jax.Array, int | None]:
    (x, *indices), (x_dim, *index_dims) = operands, dims
    if x_dim is not None:
        x = jnp.moveaxis(x, x_dim, 0)
    if all(dim is None for dim in index_dims):
        if x_dim is None:
            return bind_load(x, indices, window, mode, fill), None
        taller = window.with_leading(axis.size)
        return bind_load(x, indices, taller, mode, fill), len(lanes_of(indices))
    indices = [batch_in_front(*each, axis.size) for each in zip(indices, index_dims, strict=True)]
    if x_dim is None:
        return bind_load(x, indices, window, mode, fill), 0
    window, indices = one_lane_for_each(window, indices)
    return lax.squeeze(bind_load(x, indices, window, mode, fill), [indices[0].ndim]), 0


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, window: Window, fill: Fill, mode: Mode
) -> tuple[jax.Array, Any]:
    x, *indices = primals
    tiles = bind_load(x, indices, window, mode, fill)
    if type(tangents[0]) is ad.Zero or not jnp.issubdtype(x.dtype, jnp.inexact):
        return tiles, ad.Zero(jax.typeof(tiles).to_tangent_aval())
    return tiles, bind_load(tangents[0], indices, window, mode)


def _moves_nothing(x: jax.Array, indices: Sequence[jax.Array], window: Window) -> bool:
    return 0 in (*x.shape, *lanes_of(indices), *window.shape)


def _reference(x: jax.Array, *indices: jax.Array, window: Window, fill: Fill, mode: Mode) -> Any:
    if _moves_nothing(x, indices, window):
        return lax.full(lanes_of(indices) + window.shape, fill.value, x.dtype)
    return reference.load(x, indices, window, fill.value)


def _kernel_form(x: jax.Array, *indices: jax.Array, window: Window, fill: Fill, mode: Mode) -> Any:
    shape = lanes_of(indices) + window.shape
    if _moves_nothing(x, indices, window):
        return lax.full(shape, fill.value, x.dtype)
    x, window, rows = for_kernel(x, window, indices)
    word_type = f"int{8 * min(x.dtype.itemsize, 4)}"
    bits = word_type, tuple(np.frombuffer(fill.bits, word_type).tolist())
    return _kernel(x, *window, bits, *rows).reshape(shape)


batching.fancy_primitive_batchers[load_tile_p] = _batch
ad.primitive_jvps[load_tile_p] = _jvp
register_op(load_tile_p, reference=_reference, kernel_form=_kernel_form)
