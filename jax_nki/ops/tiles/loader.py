"""`TileLoader`, and the layouts by which it deals the elements of a tile out to workers."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_nki.ir.chips import PARTITIONS
from jax_nki.jaxpr.layouts import is_sharded
from jax_nki.ops.common import as_array, reshape, static_int
from jax_nki.ops.tiles import arguments
from jax_nki.ops.tiles.arguments import Bounds, Fill, Start
from jax_nki.ops.tiles.load_store import load, store


def _refuse_sharded(op: str, **arrays: jax.Array) -> None:
    for name, x in arrays.items():
        if is_sharded(aval := jax.typeof(x)):
            raise ValueError(
                f"{op}: {name} is sharded as {aval.sharding.spec}, but a fragment takes elements "
                "from all over a tile; use load_tile and store_tile, or jax.shard_map"
            )


def _positive_int(op: str, name: str, value: object) -> int:
    if (number := static_int(op, name, value)) < 1:
        raise ValueError(f"{op}: {name} is {value}; pass 1 or more")
    return number


@dataclasses.dataclass(frozen=True)
class Layout:
    """A grid of workers, and how they are numbered. Make one with `row_major` or `col_major`."""

    rows: int
    columns: int
    is_row_major: bool

    @property
    def size(self) -> int:
        """The number of workers."""
        return self.rows * self.columns

    def __repr__(self) -> str:
        return f"{'row' if self.is_row_major else 'col'}_major({self.rows}, {self.columns})"


def row_major(rows: int, columns: int) -> Layout:
    """A grid of workers for `TileLoader`, in which the one at `(r, c)` is number `r*columns + c`.

    >>> import jax_nki
    >>> jax_nki.row_major(4, 2).size
    8
    """
    return _layout("row_major", rows, columns)


def col_major(rows: int, columns: int) -> Layout:
    """A grid of workers for `TileLoader`, in which the one at `(r, c)` is number `c*rows + r`.

    >>> import jax_nki
    >>> jax_nki.col_major(4, 2)
    col_major(4, 2)
    """
    return _layout("col_major", rows, columns)


def _layout(op: str, rows: int, columns: int) -> Layout:
    sizes = _positive_int(op, "rows", rows), _positive_int(op, "columns", columns)
    return Layout(*sizes, is_row_major=op == "row_major")


@dataclasses.dataclass(frozen=True)
class ThreadMap:
    """A layout on a number of threads: which thread holds which elements of a tile.

    Attributes:
      period: Thread `t` is worker `t % period`: the warp's size, or all the threads.
    """

    layout: Layout
    threads: int
    period: int
    vector: int

    @classmethod
    def checked(
        cls, layout: Any, num_threads: Any, warp_scope: bool, warp_size: Any, vector: Any
    ) -> ThreadMap:
        op = "TileLoader"
        if not isinstance(layout, Layout):
            raise TypeError(f"{op}: layout is {layout!r}; pass row_major(R, C) or col_major(R, C)")
        threads = layout.size if num_threads is None else num_threads
        threads = _positive_int(op, "num_threads", threads)
        warp_size = _positive_int(op, "warp_size", warp_size)
        if threads > PARTITIONS:
            raise ValueError(
                f"{op}: num_threads is {threads} for {layout}, but threads are SBUF partitions; "
                f"use at most {PARTITIONS}"
            )
        for name, count in ("num_threads", threads), ("warp_size", warp_size):
            if count < layout.size and (warp_scope or name == "num_threads"):
                raise ValueError(
                    f"{op}: {name} is {count}, but {layout} has {layout.size} workers; pass at "
                    "least as many threads as workers, or use a smaller layout"
                )
        period = min(warp_size, threads) if warp_scope else threads
        return cls(layout, threads, period, _positive_int(op, "vector", vector))

    def check_divides(self, shape: tuple[int, ...]) -> None:
        rows, columns = self.layout.rows, self.layout.columns * self.vector
        if shape[0] % rows or shape[1] % columns:
            raise ValueError(
                f"TileLoader.load: shape is {shape}, which {self.layout} with vector={self.vector} "
                f"does not divide; use multiples of ({rows}, {columns})"
            )

    def deal(self, tile: jax.Array) -> jax.Array:
        """Each worker's fragment of an `(M, N)` tile: `(workers, M/R, N/C)`."""
        layout = self.layout
        height, width = tile.shape[0] // layout.rows, tile.shape[1] // layout.columns
        split = reshape(
            tile, height, layout.rows, width // self.vector, layout.columns, self.vector
        )
        order = (1, 3, 0, 2, 4) if layout.is_row_major else (3, 1, 0, 2, 4)
        return reshape(split.transpose(order), layout.size, height, width)

    def collect(self, fragments: jax.Array) -> jax.Array:
        """The tile that `deal` made these fragments from."""
        rows, columns = self.layout.rows, self.layout.columns
        _, height, width = fragments.shape
        grid = (rows, columns) if self.layout.is_row_major else (columns, rows)
        split = reshape(fragments, *grid, height, width // self.vector, self.vector)
        order = (2, 0, 3, 1, 4) if self.layout.is_row_major else (2, 1, 3, 0, 4)
        return reshape(split.transpose(order), height * rows, width * columns)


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

    __slots__ = ("_bounds", "_fill", "_thread_map", "_x")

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
        self._x = as_array("TileLoader", "x", x)
        if self._x.ndim != 2:
            raise ValueError(
                f"TileLoader: x has shape {self._x.shape}; pass a matrix, and use jax.vmap or "
                "load_tile for other ranks"
            )
        self._thread_map = ThreadMap.checked(layout, num_threads, warp_scope, warp_size, vector)
        self._bounds = arguments.as_bounds("TileLoader", bounds, 2)
        self._fill = arguments.as_fill("TileLoader", fill, self._x.dtype)

    def load(self, start: Start, shape: Sequence[int]) -> jax.Array:
        """The `(M, N)` tile at `start`, as fragments: `(num_threads, M/R, N/C)` in `x`'s dtype.

        `start` may be traced. `M` must be a multiple of `R`, and `N` of `C * vector`.
        """
        op, thread_map = "TileLoader.load", self._thread_map
        _refuse_sharded(op, x=self._x)
        thread_map.check_divides(arguments.as_shape(op, shape, 2))
        fill = self._fill.value if isinstance(self._fill, Fill) else self._fill
        workers = thread_map.deal(load(op, self._x, start, shape, self._bounds, fill))
        parts = []
        for first in range(0, thread_map.threads, thread_map.period):
            threads = min(thread_map.period, thread_map.threads - first)
            parts.append(workers[:threads])
            if (idle := threads - len(workers)) > 0:
                parts.append(jnp.full((idle, *workers.shape[1:]), fill, workers.dtype))
        return jnp.concatenate(parts)

    def store(self, fragments: ArrayLike, start: Start) -> jax.Array:
        """`x` with the in-bounds part of a tile written at `start`. The loader is unchanged.

        `fragments` is laid out as `load` returns it. Idle threads and later warps are ignored.
        """
        op, thread_map = "TileLoader.store", self._thread_map
        held = arguments.as_tile(op, "fragments", fragments, self._x)
        if held.ndim != 3 or len(held) != thread_map.threads or held.shape[2] % thread_map.vector:
            raise ValueError(
                f"{op}: fragments has shape {held.shape}; pass ({thread_map.threads}, rows, "
                f"columns) as load returns, with columns a multiple of vector={thread_map.vector}"
            )
        _refuse_sharded(op, x=self._x, fragments=held)
        tile = thread_map.collect(held[: thread_map.layout.size])
        return store(op, self._x, tile, start, self._bounds)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        fill = self._fill
        constant, traced = (fill, None) if isinstance(fill, Fill) else (None, fill)
        children = {"_x": self._x, "_bounds": self._bounds, "_fill": traced}
        keyed = [(jax.tree_util.GetAttrKey(name), child) for name, child in children.items()]
        return keyed, (self._thread_map, constant)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Sequence[Any]) -> TileLoader:
        loader = object.__new__(cls)  # Transformations put placeholders in the leaves.
        loader._thread_map, constant = static
        loader._x, loader._bounds, traced = children
        loader._fill = traced if constant is None else constant
        return loader

    def __repr__(self) -> str:
        thread_map = self._thread_map
        return (
            f"<TileLoader of {getattr(self._x, 'shape', self._x)}: {thread_map.layout} on "
            f"{thread_map.threads} threads, vector={thread_map.vector}>"
        )
