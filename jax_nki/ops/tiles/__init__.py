"""Bounds-clamped tiles: `load_tile`, `store_tile`, and a loader that deals tiles out to workers."""

from jax_nki.ops.tiles.layouts import col_major, row_major
from jax_nki.ops.tiles.load import load_tile
from jax_nki.ops.tiles.loader import TileLoader
from jax_nki.ops.tiles.store import store_tile

# The primitives transpose to one another, so those rules live apart from them.
from jax_nki.ops.tiles import transposes  # noqa: F401  # isort: skip

__all__ = ["TileLoader", "col_major", "load_tile", "row_major", "store_tile"]
