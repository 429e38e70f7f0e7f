"""Worker layouts: how the elements of a 2-D tile are dealt out to a grid of workers."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any

import jax

from jax_nki.ir.chips import PARTITIONS


def positive_int(op: str, name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{op}: {name} is {value!r}; pass a Python int")
    if int(value) < 1:
        raise ValueError(f"{op}: {name} is {value}; pass 1 or more")
    return int(value)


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
    sizes = positive_int(op, "rows", rows), positive_int(op, "columns", columns)
    return Layout(*sizes, is_row_major=op == "row_major")


@dataclasses.dataclass(frozen=True)
class Dealing:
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
    ) -> Dealing:
        op = "TileLoader"
        if not isinstance(layout, Layout):
            raise TypeError(f"{op}: layout is {layout!r}; pass row_major(R, C) or col_major(R, C)")
        threads = layout.size if num_threads is None else num_threads
        threads = positive_int(op, "num_threads", threads)
        warp_size = positive_int(op, "warp_size", warp_size)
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
        return cls(layout, threads, period, positive_int(op, "vector", vector))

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
        split = tile.reshape(height, layout.rows, width // self.vector, layout.columns, self.vector)
        order = (1, 3, 0, 2, 4) if layout.is_row_major else (3, 1, 0, 2, 4)
        return split.transpose(order).reshape(layout.size, height, width)

    def collect(self, fragments: jax.Array) -> jax.Array:
        """The tile that `deal` made these fragments from."""
        rows, columns = self.layout.rows, self.layout.columns
        _, height, width = fragments.shape
        grid = (rows, columns) if self.layout.is_row_major else (columns, rows)
        split = fragments.reshape(*grid, height, width // self.vector, self.vector)
        order = (2, 0, 3, 1, 4) if self.layout.is_row_major else (2, 1, 3, 0, 4)
        return split.transpose(order).reshape(height * rows, width * columns)
