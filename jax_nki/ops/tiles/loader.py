"""`TileLoader`: clamped 2-D tiles, dealt out to workers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_nki.ops.tiles import arguments
from jax_nki.ops.tiles.arguments import Bounds, Fill, Start
from jax_nki.ops.tiles.layouts import Dealing, Layout
from jax_nki.ops.tiles.load import load
from jax_nki.ops.tiles.store import store


@jax.tree_util.register_pytree_with_keys_class
class TileLoader:
    """Loads bounds-clamped tiles of a matrix, dealt out to threads, which are SBUF partitions.

    Of an `(M, N)` tile, the worker at `(r, c)` of an `R` by `C` layout holds the row-major fragment
    `out[worker, m, n*V + v] = tile[r + R*m, (c + C*n)*V + v]`, where `V` is `vector`.

    >>> import jax.numpy as jnp
    >>> import jax_nki
    >>> loader = jax_nki.TileLoader(jnp.arange(12).reshape(3, 4), jax_nki.row_major(2, 2), fill=-1)
    >>> loader.load((2, 0), (2, 4)).tolist()
    [[[8, 10]], [[9, 11]], [[-1, -1]], [[-1, -1]]]

    A loader is an immutable pytree of `x`, its bounds, and `fill` if that is a JAX array. Its
    methods move values exactly, and transform as `load_tile` and `store_tile` do.

    Args:
      x: The whole matrix.
      layout: `row_major(R, C)` or `col_major(R, C)`.
      bounds: How many rows and columns hold data. Each may be traced, or None for all.
      fill: What is read out of bounds, and what idle threads hold.
      num_threads: From `R*C`, the default, to 128. A thread with no worker is idle.
      warp_scope: Makes thread `t` worker `t % warp_size`, not `t`: every warp gets the tile.
      warp_size: With `warp_scope`, at least `R*C`.
      vector: How many adjacent columns a worker takes at a time.
    """

    __slots__ = ("_bounds", "_dealing", "_fill", "_x")

    def __init__(
        self,
        x: ArrayLike,
        layout: Layout,
        *,
        bounds: Bounds = None,
        fill: ArrayLike = 0,
        num_threads: int | None = None,
        warp_scope: bool = False,
        warp_size: int = 64,
        vector: int = 1,
    ) -> None:
        self._x = arguments.as_array("TileLoader", "x", x)
        if self._x.ndim != 2:
            raise ValueError(
                f"TileLoader: x has shape {self._x.shape}; pass a matrix, and use jax.vmap or "
                "load_tile for other ranks"
            )
        self._dealing = Dealing.checked(layout, num_threads, warp_scope, warp_size, vector)
        self._bounds = arguments.as_bounds("TileLoader", bounds, 2)
        self._fill = arguments.as_fill("TileLoader", fill, self._x.dtype)

    def load(self, start: Start, shape: Sequence[int]) -> jax.Array:
        """The `(M, N)` tile at `start`, as fragments: `(num_threads, M/R, N/C)` in `x`'s dtype.

        `start` may be traced. `M` must be a multiple of `R`, and `N` of `C * vector`.
        """
        op, dealing = "TileLoader.load", self._dealing
        dealing.check_divides(arguments.as_shape(op, shape, 2))
        fill = self._fill.value if isinstance(self._fill, Fill) else self._fill
        workers = dealing.deal(load(op, self._x, start, shape, self._bounds, fill))
        parts = []
        for first in range(0, dealing.threads, dealing.period):
            threads = min(dealing.period, dealing.threads - first)
            parts.append(workers[:threads])
            if (idle := threads - len(workers)) > 0:
                parts.append(jnp.full((idle, *workers.shape[1:]), fill, workers.dtype))
        return jnp.concatenate(parts)

    def store(self, fragments: ArrayLike, start: Start) -> jax.Array:
        """`x` with the in-bounds part of a tile written at `start`. The loader is unchanged.

        `fragments` is laid out as `load` returns it. Idle threads and later warps are ignored.
        """
        op, dealing = "TileLoader.store", self._dealing
        held = arguments.as_tile(op, "fragments", fragments, self._x)
        if held.ndim != 3 or len(held) != dealing.threads or held.shape[2] % dealing.vector:
            raise ValueError(
                f"{op}: fragments has shape {held.shape}; pass ({dealing.threads}, rows, columns) "
                f"as load returns, with columns a multiple of vector={dealing.vector}"
            )
        return store(op, self._x, dealing.collect(held[: dealing.layout.size]), start, self._bounds)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        constant, traced = (
            (self._fill, None) if isinstance(self._fill, Fill) else (None, self._fill)
        )
        children = {"_x": self._x, "_bounds": self._bounds, "_fill": traced}
        keyed = [(jax.tree_util.GetAttrKey(name), child) for name, child in children.items()]
        return keyed, (self._dealing, constant)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Sequence[Any]) -> TileLoader:
        loader = object.__new__(cls)  # Transformations put placeholders in the leaves.
        loader._dealing, constant = static
        loader._x, loader._bounds, traced = children
        loader._fill = traced if constant is None else constant
        return loader

    def __repr__(self) -> str:
        dealing = self._dealing
        return (
            f"<TileLoader of {getattr(self._x, 'shape', self._x)}: {dealing.layout} on "
            f"{dealing.threads} threads, vector={dealing.vector}>"
        )
