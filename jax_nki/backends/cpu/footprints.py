"""Which bytes of their tensors some views touch, as far as is known before a run."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jax_nki.ir.enums import PSUM
from jax_nki.ir.kinds import Access
from jax_nki.ir.program import Program
from jax_nki.ir.statements import Allocate, Instruction, Statement, walk
from jax_nki.ir.values import Shape, View, row_major_strides

_MOST_CELLS = 1 << 22

# For each pitch of a tensor, an interval that holds the bytes' addresses modulo that pitch.
Box = tuple[tuple[int, int], ...]


class Footprint:
    """For each tensor, one box around all that is touched, and one around all that is written."""

    def __init__(self) -> None:
        self._touched: dict[int, Box] = {}
        self._written: dict[int, Box] = {}

    def add(self, view: View, *, is_write: bool) -> None:
        key, box = view.tensor.id, _box(view, is_write)
        for boxes in (self._touched, self._written) if is_write else (self._touched,):
            pairs = zip(box, boxes.get(key, box), strict=True)
            boxes[key] = tuple((min(a[0], b[0]), max(a[1], b[1])) for a, b in pairs)

    def conflicts(self, other: Footprint) -> bool:
        """Whether either may write what the other touches."""
        return self._disturbs(other) or other._disturbs(self)

    def _disturbs(self, other: Footprint) -> bool:
        for key, box in self._written.items():
            if key in other._touched and _overlap(box, other._touched[key]):
                return True
        return False


def _overlap(first: Box, second: Box) -> bool:
    for (low, high), (other_low, other_high) in zip(first, second, strict=True):
        if low >= other_high or other_low >= high:
            return False
    return True


def _box(view: View, is_write: bool) -> Box:
    tensor, itemsize = view.tensor, view.dtype.itemsize
    strides = row_major_strides(tensor.shape)[:-1]
    pitches = [tensor.nbytes, *(stride * tensor.dtype.itemsize for stride in strides)]
    # A matmul also updates its record of the whole tile.
    if view.index is not None or (is_write and tensor.space is PSUM):
        return tuple((0, pitch) for pitch in pitches)
    box = []
    for pitch in pitches:
        below, length = _reach_modulo(view.shape, view.strides, itemsize, pitch)
        start = (view.offset * itemsize + below) % pitch
        box.append((start, start + length) if start + length <= pitch else (0, pitch))
    return tuple(box)


@functools.lru_cache(maxsize=4096)
def _reach_modulo(shape: Shape, strides: Shape, itemsize: int, pitch: int) -> tuple[int, int]:
    steps = zip(shape, (stride * itemsize for stride in strides), strict=True)
    ends = [(count - 1) * step for count, step in steps if step % pitch]
    return sum(end for end in ends if end < 0), sum(map(abs, ends)) + itemsize


def wholly_written(program: Program) -> set[int]:
    """The ids of HBM tensors of which every run writes every byte, before anything reads one."""
    writes: dict[int, list[View]] = collections.defaultdict(list)
    # Two cores may run in any order.
    read = set(_read_by(program.instructions() if len(program.cores) > 1 else ()))
    for block in program.cores:
        for call in block:
            if type(call) is Instruction:
                read.update(_read_by([call]))
                for view, _ in call.accesses:
                    if not (view.tensor.on_chip or view.tensor.id in read or view.index):
                        writes[view.tensor.id].append(view)
            elif type(call) is not Allocate:
                read.update(_read_by(walk([call])))
    return {key for key, views in writes.items() if _cover(views)}


def _read_by(statements: Iterable[Statement]) -> Iterator[int]:
    for call in statements:
        if type(call) is Instruction:
            yield from (view.tensor.id for view, how in call.accesses if how is not Access.WRITE)


def _cover(views: Sequence[View]) -> bool:
    nbytes = views[0].tensor.nbytes
    if not nbytes or sum(view.nbytes for view in views) < nbytes:
        return False
    patterns = [_in_bytes(view) for view in views]
    cell = math.gcd(nbytes, *(n for at, run, _, steps in patterns for n in (at, run, *steps)))
    if nbytes // cell > _MOST_CELLS:
        return False
    cells = np.zeros(nbytes // cell, bool)
    for at, run, counts, steps in patterns:
        strides = (*(step // cell for step in steps), 1)
        np.ndarray((*counts, run // cell), bool, cells, at // cell, strides).fill(True)
    return bool(cells.all())


def _in_bytes(view: View) -> tuple[int, int, list[int], list[int]]:
    """Where a view starts, the length of its contiguous runs, and their counts and steps."""
    run = itemsize = view.dtype.itemsize
    counts, steps = [], []
    for count, stride in zip(view.shape[::-1], view.strides[::-1], strict=True):
        if stride * itemsize == run:
            run *= count
        elif count > 1:
            counts.append(count)
            steps.append(stride * itemsize)
    return view.offset * itemsize, run, counts, steps
