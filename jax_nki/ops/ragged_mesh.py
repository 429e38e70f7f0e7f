"""`ragged_dot` on an explicit mesh, which may split its rows, columns, depth and groups."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_nki.jaxpr.layouts import MeshAxes, layout_of
from jax_nki.ops import ragged
from jax_nki.ops.meshes import Labels, Splits, on_parts
from jax_nki.ops.tiles.load_store import load_tile


def over_mesh(
    product: Callable[[Array, Array, Array, Any], Array],
    lhs: Array,
    rhs: Array,
    sizes: Array,
    dtype: Any,
) -> Array:
    """Applies `product`, a `ragged_dot` of one device's data, to arrays that may be sharded."""
    (rows, _), has_every_size = lhs.shape, not any(layout_of(jax.typeof(sizes)))

    def local(splits: Splits, lhs: Array, rhs: Array, sizes: Array) -> Array:
        by_rows, by_depth, by_groups = (splits.get(label, ()) for label in "mkg")
        first: Any = None  # The row at which this device's groups start.
        if by_groups and not has_every_size:
            sizes = _every_size(sizes, by_groups)
        if (by_rows or by_groups) and sizes.size:
            edges = jnp.pad(ragged.running_totals(sizes, rows), (1, 0))
            if by_rows:
                edges = jnp.clip(edges - lax.axis_index(by_rows) * len(lhs), 0, len(lhs))
            if by_groups:
                start = lax.axis_index(by_groups) * len(rhs)
                edges = lax.dynamic_slice_in_dim(edges, start, len(rhs) + 1)
                first = edges[0]
                lhs = load_tile(lhs, (first, 0), lhs.shape)
            sizes = jnp.diff(edges)
        out = product(lhs, rhs, sizes, np.dtype(np.float32) if by_depth else dtype)
        if first is not None:
            out = load_tile(out, (-first, 0), out.shape)
        # Each row is zero on all devices but the one that has its group, so that sum is exact.
        return lax.psum(out, by_depth + by_groups).astype(dtype) if by_depth + by_groups else out

    operands: dict[str, tuple[Array, Labels]] = {
        "lhs": (lhs, "mk"),
        "rhs": (rhs, "gkn"),
        "group_sizes": (sizes, [None] if has_every_size else "g"),
    }
    return on_parts("ragged_dot", local, operands, "mn", "any")


def _every_size(own: Array, axes: MeshAxes) -> Array:
    """The sizes of all devices' groups. As a sum, it is typed as the same on each of them."""
    is_own = jnp.arange(lax.axis_size(axes), dtype=jnp.int32)[:, None] == lax.axis_index(axes)
    return lax.psum(jnp.where(is_own, own[None], np.int32(0)), axes).ravel()
