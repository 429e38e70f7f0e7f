"""`load_tile_p` and `store_tile_p`, which are each other's transposes.

Their last operands are int32 indices, all of one shape. That shape is the *lanes*: `vmap` adds to
it, and one tile is moved for each lane. The lanes that `vmap` adds to a store each have their own
copy of the array, so they never overlap. Those of a load may, so its transpose sets `accumulate`,
which adds the tiles instead.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad
from jax.typing import ArrayLike

from jax_nki.jaxpr.lanes import Dims
from jax_nki.jaxpr.layouts import count_devices, layout_of
from jax_nki.jaxpr.tracing import Arrays
from jax_nki.kernels.tiles import load_tiles, store_tiles
from jax_nki.modes import Mode, current_mode
from jax_nki.ops import sharding
from jax_nki.ops.common import as_array, with_lanes_first
from jax_nki.ops.kernel_function import kernel
from jax_nki.ops.lowering import new_primitive, register_op
from jax_nki.ops.meshes import Labels, Splits, on_parts, register_batching
from jax_nki.ops.tiles import arguments, reference
from jax_nki.ops.tiles.arguments import Bounds, Fill, Start, Window, lanes_of

load_tile_p = new_primitive("load_tile")
store_tile_p = new_primitive("store_tile")
_load_kernel, _store_kernel = kernel(load_tiles), kernel(store_tiles)
_SPLITTABLE = "one that the tile spans whole, with a Python 0 for its start and no bound"


def load_tile(
    x: ArrayLike,
    start: Start,
    shape: int | Sequence[int],
    *,
    bounds: Bounds = None,
    fill: ArrayLike = 0,
) -> Array:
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
    order in `x` and `fill`; its transpose is `store_tile`. An explicit mesh may split the
    dimensions that the tile spans whole.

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


def load(op: str, x: Any, start: Start, shape: Any, bounds: Bounds, fill: Any) -> Array:
    """`load_tile`, with errors that name `op`."""
    x = as_array(op, "x", x)
    sizes = arguments.as_shape(op, shape, x.ndim)
    window, indices = arguments.place(op, x.shape, sizes, start, bounds)
    fill = arguments.as_fill(op, fill, x.dtype)
    labels, mode = _untouched(x, window), current_mode()

    def local(_: Splits, part: Array, *scalars: Array) -> Array:
        own = _within(window, x, part)
        if isinstance(fill, Fill):
            return _bind_load(part, scalars, own, mode, fill)
        *indices, value = scalars
        tile = _bind_load(part, indices, own, mode)
        in_bounds = reference.Placement(part.shape, own, indices).in_bounds()
        return lax.select(in_bounds, tile, lax.broadcast(value, own.shape))

    scalars = _named(indices if isinstance(fill, Fill) else [*indices, fill])
    return on_parts(op, local, {"x": (x, labels), **scalars}, labels, _SPLITTABLE)


def _untouched(x: Array, window: Window) -> Labels:
    """Labels the dimensions that a mesh may split: with one device, or spanned by the window."""
    aval, placed = jax.typeof(x), {*window.moved, *window.bounded}
    is_spanned = [
        a == b and i not in placed
        for i, (a, b) in enumerate(zip(x.shape, window.shape, strict=True))
    ]
    is_nominal = [axes and count_devices(aval.sharding.mesh, axes) == 1 for axes in layout_of(aval)]
    return [dim if is_spanned[dim] or is_nominal[dim] else None for dim in range(x.ndim)]


def _within(window: Window, x: Array, part: Array) -> Window:
    """The window in one device's part of `x`."""
    sizes = zip(window.shape, x.shape, part.shape, strict=True)
    return window._replace(
        shape=tuple(size if own == extent else own for size, extent, own in sizes)
    )


def _named(scalars: Sequence[Any]) -> dict[str, tuple[Any, Labels]]:
    return {f"scalar {i}": (each, ()) for i, each in enumerate(scalars)}


def store_tile(x: ArrayLike, tile: ArrayLike, start: Start, *, bounds: Bounds = None) -> Array:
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
    order in `x` and `tile`; its transpose is `load_tile`. An explicit mesh may split the
    dimensions that the tile spans whole.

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


def store(op: str, x: Any, tile: Any, start: Start, bounds: Bounds) -> Array:
    """`store_tile`, with errors that name `op`."""
    x = as_array(op, "x", x)
    tile = arguments.as_tile(op, "tile", tile, x)
    if tile.ndim != x.ndim:
        raise ValueError(
            f"{op}: tile has shape {tile.shape} and x has {x.shape}; give them the same rank"
        )
    window, indices = arguments.place(op, x.shape, tile.shape, start, bounds)
    labels, mode = _untouched(x, window), current_mode()

    def local(_: Splits, part: Array, tile: Array, *indices: Array) -> Array:
        return _bind_store(part, tile, indices, _within(window, x, part), mode, accumulate=False)

    operands = {"x": (x, labels), "tile": (tile, labels), **_named(indices)}
    return on_parts(op, local, operands, labels, _SPLITTABLE)


def _varied(arrays: Arrays, indices: Sequence[Any]) -> Arrays:
    """Types `arrays` as varying wherever any operand does, so that their cotangents get summed."""
    return sharding.vary_alike(*arrays, axes=sharding.varying_axes(*map(jax.typeof, indices)))


def _bind_load(
    x: Array, indices: Sequence[Any], window: Window, mode: Mode, fill: Fill | None = None
) -> Array:
    fill = Fill.zero(x.dtype) if fill is None else fill
    return load_tile_p.bind(*_varied([x], indices), *indices, window=window, fill=fill, mode=mode)


def _bind_store(
    x: Array, tiles: Array, indices: Sequence[Any], window: Window, mode: Mode, accumulate: bool
) -> Array:
    operands = *_varied([x, tiles], indices), *indices
    return store_tile_p.bind(*operands, window=window, accumulate=accumulate, mode=mode)


@load_tile_p.def_abstract_eval
def _load_type(x: ShapedArray, *indices: ShapedArray, window: Window, **_: Any) -> ShapedArray:
    shape = lanes_of(indices) + window.shape
    return sharding.checked_type("load_tile", shape, x.dtype, x, *indices)


@store_tile_p.def_abstract_eval
def _store_type(x: ShapedArray, *others: ShapedArray, **_: Any) -> ShapedArray:
    return sharding.checked_type("store_tile", x.shape, x.dtype, x, *others)


def _one_lane_for_each(window: Window, indices: Sequence[Array]) -> tuple[Window, Arrays]:
    """For an array batched like its indices: the lanes of element `b` address only `x[b]`."""
    element = lax.broadcasted_iota(jnp.int32, lanes_of(indices), 0)
    return window.with_leading(1, moved=True), [element, *indices]


def _batch_load(
    axis: Any, operands: Arrays, dims: Dims, *, window: Window, **params: Any
) -> tuple[Array, int | None]:
    (x, *indices), (x_dim, *index_dims) = operands, dims
    if x_dim is not None:
        x = jnp.moveaxis(x, x_dim, 0)
    if all(dim is None for dim in index_dims):
        if x_dim is None:
            return _bind_load(x, indices, window, **params), None
        taller = window.with_leading(axis.size)
        return _bind_load(x, indices, taller, **params), len(lanes_of(indices))
    indices = with_lanes_first(indices, index_dims, axis.size)
    if x_dim is None:
        return _bind_load(x, indices, window, **params), 0
    window, indices = _one_lane_for_each(window, indices)
    return lax.squeeze(_bind_load(x, indices, window, **params), [indices[0].ndim]), 0


def _batch_store(
    axis: Any, operands: Arrays, dims: Dims, *, window: Window, **params: Any
) -> tuple[Array, int | None]:
    x, tiles, *indices = operands
    if all(dim is None for dim in dims):
        return _bind_store(x, tiles, indices, window, **params), None
    x, tiles = with_lanes_first([x, tiles], dims[:2], axis.size)
    if all(dim is None for dim in dims[2:]):
        tiles = jnp.moveaxis(tiles, 0, len(lanes_of(indices)))
        return _bind_store(x, tiles, indices, window.with_leading(axis.size), **params), 0
    window, indices = _one_lane_for_each(window, with_lanes_first(indices, dims[2:], axis.size))
    return _bind_store(x, lax.expand_dims(tiles, [indices[0].ndim]), indices, window, **params), 0


def _load_jvp(primals: Arrays, tangents: Sequence[Any], *, fill: Fill, **params: Any) -> Any:
    x, *indices = primals
    tiles = _bind_load(x, indices, fill=fill, **params)
    if type(tangents[0]) is ad.Zero or not jnp.issubdtype(x.dtype, jnp.inexact):
        return tiles, ad.Zero(jax.typeof(tiles).to_tangent_aval())
    return tiles, _bind_load(tangents[0], indices, **params)


def _store_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Array, Any]:
    x, tiles, *indices = primals
    result = _bind_store(x, tiles, indices, **params)
    is_constant = all(type(tangent) is ad.Zero for tangent in tangents[:2])
    if is_constant or not jnp.issubdtype(x.dtype, jnp.inexact):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    x_dot, tiles_dot = map(ad.instantiate_zeros, tangents[:2])
    return result, _bind_store(x_dot, tiles_dot, indices, **params)


def _transpose_load(ct: Any, x: Any, *indices: Array, window: Window, mode: Mode, **_: Any) -> Any:
    result = None
    if type(ct) is not ad.Zero:
        zeros = jnp.zeros(x.aval.shape, x.aval.dtype)
        result = _bind_store(zeros, ct, indices, window, mode, accumulate=bool(lanes_of(indices)))
    return [result, *[None] * len(indices)]


def _transpose_store(
    ct: Any, x: Any, tiles: Any, *indices: Array, window: Window, accumulate: bool, mode: Mode
) -> list[Array | None]:
    results: list[Array | None] = [None] * (2 + len(indices))
    if type(ct) is ad.Zero:
        return results
    if ad.is_undefined_primal(tiles):
        results[1] = _bind_load(ct, indices, window, mode)
    if ad.is_undefined_primal(x) and accumulate:
        results[0] = ct
    elif ad.is_undefined_primal(x):
        zeros = jnp.zeros(lanes_of(indices) + window.shape, ct.dtype)
        results[0] = _bind_store(ct, zeros, indices, window, mode, accumulate=False)
    return results


def _for_kernel(x: Array, window: Window, indices: Sequence[Array]) -> tuple[Any, ...]:
    """Reshapes the arguments as the kernels take them. XLA may copy an `x` that is reshaped."""
    rows = [index.reshape(1, -1) for index in indices]
    return x.reshape(x.shape or (1,)), window.as_matrix(), rows


def _load_in_kernel(x: Array, *indices: Array, window: Window, fill: Fill, mode: Mode) -> Array:
    shape = lanes_of(indices) + window.shape
    if 0 in x.shape + shape:
        return lax.full(shape, fill.value, x.dtype)
    x, window, rows = _for_kernel(x, window, indices)
    word_type = f"int{8 * min(x.dtype.itemsize, 4)}"
    bits = word_type, tuple(np.frombuffer(fill.bits, word_type).tolist())
    return _load_kernel(x, *window, bits, *rows).reshape(shape)


def _store_in_kernel(
    x: Array, tiles: Array, *indices: Array, window: Window, accumulate: bool, mode: Mode
) -> Array:
    if not x.size or not tiles.size:
        return x
    target, (shape, moved, bounded), rows = _for_kernel(x, window, indices)
    tiles = tiles.reshape(-1, *shape)
    return _store_kernel(target, tiles, moved, bounded, accumulate, *rows).reshape(x.shape)


register_batching(load_tile_p, _batch_load)
register_batching(store_tile_p, _batch_store)
ad.primitive_jvps[load_tile_p] = _load_jvp
ad.primitive_jvps[store_tile_p] = _store_jvp
ad.primitive_transposes[load_tile_p] = _transpose_load
ad.primitive_transposes[store_tile_p] = _transpose_store
register_op(load_tile_p, reference=reference.load, kernel_form=_load_in_kernel)
register_op(store_tile_p, reference=reference.store, kernel_form=_store_in_kernel)
