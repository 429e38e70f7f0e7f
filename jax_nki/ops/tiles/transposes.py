"""Loading and storing a tile are each other's transposes."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax.interpreters import ad

from jax_nki.modes import Mode
from jax_nki.ops.tiles.load import bind_load, load_tile_p
from jax_nki.ops.tiles.store import bind_store, store_tile_p
from jax_nki.ops.tiles.window import Window, lanes_of


def _transpose_load(
    cotangent: Any, x: Any, *indices: Any, window: Window, mode: Mode, **_: Any
) -> list[Any]:
    result = None
    if type(cotangent) is not ad.Zero:
        zeros = jnp.zeros(x.aval.shape, x.aval.dtype)
        may_overlap = bool(lanes_of(indices))
        result = bind_store(
            zeros, cotangent, indices, window=window, accumulate=may_overlap, mode=mode
        )
    return [result, *[None] * len(indices)]


def _transpose_store(
    cotangent: Any, x: Any, tiles: Any, *indices: Any, window: Window, accumulate: bool, mode: Mode
) -> list[Any]:
    results: list[Any] = [None] * (2 + len(indices))
    if type(cotangent) is ad.Zero:
        return results
    if ad.is_undefined_primal(tiles):
        results[1] = bind_load(cotangent, indices, window, mode)
    if ad.is_undefined_primal(x) and accumulate:
        results[0] = cotangent
    elif ad.is_undefined_primal(x):
        zeros = jnp.zeros(lanes_of(indices) + window.shape, cotangent.dtype)
        results[0] = bind_store(
            cotangent, zeros, indices, window=window, accumulate=False, mode=mode
        )
    return results


ad.primitive_transposes[load_tile_p] = _transpose_load
ad.primitive_transposes[store_tile_p] = _transpose_store
