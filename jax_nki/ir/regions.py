"""Sets of a tensor's bytes, for analyses that must know when one write covers another.

`overlap` is cheaper, but can only tell that two views are apart. Here a tensor is a matrix of
bytes, and sets of its rows and of its columns are the bits of Python ints.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from jax_nki.ir.values import Shape, Tensor, View, reach

_ALL = -1  # Every bit is set.
_WIDEST_ROW = 1 << 18


class Region(NamedTuple):
    """These columns of these rows. Unless `is_exact`, it merely contains a view's bytes."""

    rows: int
    columns: int
    is_exact: bool = True

    def overlaps(self, other: Region) -> bool:
        return bool(self.rows & other.rows and self.columns & other.columns)

    @property
    def nbytes(self) -> int:
        return self.rows.bit_count() * self.columns.bit_count()


ANYWHERE = Region(_ALL, _ALL, is_exact=False)


def _row_bytes(tensor: Tensor) -> int:
    if tensor.on_chip:
        return tensor.partition_bytes
    nbytes = tensor.shape[-1] * tensor.dtype.itemsize
    return nbytes if nbytes <= _WIDEST_ROW else math.gcd(nbytes, 2048)


def _repeated(bits: int, count: int, step: int) -> int:
    done = 1
    while done < count:
        more = min(done, count - done)
        bits |= bits << (more * step)
        done += more
    return bits


@functools.lru_cache(maxsize=1024)
def _pattern(shape: Shape, strides: Shape, itemsize: int, width: int) -> tuple[int, int] | None:
    """The rows and columns that a pattern reaches from byte 0, unless it straddles rows."""
    run, dims = itemsize, []
    for step, count in sorted(zip((abs(x) * itemsize for x in strides), shape, strict=True)):
        if step == run:
            run *= count
        elif count > 1:
            dims.append((step, count))
    if run > width and run % width:
        return None
    rows, columns = (1 << max(run // width, 1)) - 1, (1 << min(run, width)) - 1
    for step, count in dims:
        if step % width == 0:
            rows = _repeated(rows, count, step // width)
        elif (count - 1) * step < width:
            columns = _repeated(columns, count, step)
        else:
            return None
    return rows, columns


def region(view: View) -> Region:
    """The bytes of its tensor that a view may touch."""
    index, itemsize, width = view.index, view.dtype.itemsize, _row_bytes(view.tensor)
    if index is None:
        return _static_region(view.offset, view.shape, view.strides, itemsize, width)
    if index.columns or index.dims or index.stride * itemsize % width:
        return ANYWHERE
    skip = int(index.per_row)  # The index moves it by whole rows, so its columns are known.
    first = _static_region(
        view.offset % width, view.shape[skip:], view.strides[skip:], itemsize, width
    )
    return Region(_ALL, first.columns, is_exact=False)


@functools.lru_cache(maxsize=4096)
def _static_region(offset: int, shape: Shape, strides: Shape, itemsize: int, width: int) -> Region:
    low, high = (offset + each for each in reach(shape, strides))
    top, left = divmod(low * itemsize, width)
    if top < 0:
        return ANYWHERE
    pattern = _pattern(shape, strides, itemsize, width)
    if pattern is not None and left + pattern[1].bit_length() <= width:
        return Region(pattern[0] << top, pattern[1] << left)
    return Region((1 << -(-(high + 1) * itemsize // width)) - (1 << top), _ALL, is_exact=False)


class Area:
    """An immutable union of regions, as the rows that have each set of columns."""

    __slots__ = ("_rows",)

    def __init__(self, groups: Iterable[tuple[int, int]] = ()) -> None:
        self._rows: dict[int, int] = {}
        for columns, rows in groups:
            if columns and rows:
                self._rows[columns] = self._rows.get(columns, 0) | rows

    def __bool__(self) -> bool:
        return bool(self._rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Area) and self._rows == other._rows

    def regions(self) -> list[Region]:
        return [Region(rows, columns) for columns, rows in self._rows.items()]

    def __add__(self, added: Region) -> Area:
        if not self._rows:
            return Area([(added.columns, added.rows)])
        groups, rest = list[tuple[int, int]](), added.rows
        for columns, rows in self._rows.items():
            groups += (columns | added.columns, rows & added.rows), (columns, rows & ~added.rows)
            rest &= ~rows
        return Area([*groups, (added.columns, rest)])

    def __sub__(self, removed: Region) -> Area:
        """Removes what is certain to be in the region."""
        if not removed.is_exact:
            return self
        groups: list[tuple[int, int]] = []
        for columns, rows in self._rows.items():
            both = rows & removed.rows
            groups += (columns & ~removed.columns, both), (columns, rows ^ both)
        return Area(groups)

    def __or__(self, other: Area) -> Area:
        return self if self is other else functools.reduce(Area.__add__, other.regions(), self)

    def overlaps(self, other: Region) -> bool:
        for columns, rows in self._rows.items():
            if rows & other.rows and columns & other.columns:
                return True
        return False

    def meets(self, other: Area) -> bool:
        return any(map(self.overlaps, other.regions()))

    def covers(self, other: Region) -> bool:
        rest = other.rows
        for columns, rows in self._rows.items():
            if not other.columns & ~columns:
                rest &= ~rows
        return not rest


NOWHERE = Area()
EVERYWHERE = NOWHERE + ANYWHERE


class Areas(dict[Hashable, Area]):
    """An area of each tensor, which is empty unless it has been set."""

    def __missing__(self, key: Hashable) -> Area:
        return NOWHERE

    def join(self, other: Areas) -> None:
        """Adds what holds on another path through the program."""
        for key, area in other.items():
            if area:
                self[key] |= area
