"""Bounds-clamped tiles: `load_tile`, `store_tile`, and a loader that deals tiles out to workers."""
