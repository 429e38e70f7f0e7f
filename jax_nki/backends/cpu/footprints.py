"""Which bytes of their tensors some views touch, as far as is known before a run."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jax_nki.ir.enums import PSUM
from jax_nki.ir.kinds import Access
from jax_nki.ir.overlap import ByteRange, band_length
from jax_nki.ir.program import Program
from jax_nki.ir.statements import Allocate, Instruction, Statement, walk
from jax_nki.ir.values import View, row_major_strides

_MOST_CELLS = 1 << 22


class Footprint:
    """For each tensor, one range around all that is touched, and one around all that is written."""

    def __init__(self) -> None:
        self._touched: dict[int, ByteRange] = {}
        self._written: dict[int, ByteRange] = {}

    def add(self, view: View, *, is_write: bool) -> None:
        key, new = view.tensor.id, _byte_range(view, is_write)
        for ranges in (self._touched, self._written) if is_write else (self._touched,):
            ranges[key] = _hull(ranges[key], new) if key in ranges else new

    def conflicts(self, other: Footprint) -> bool:
        """Returns whether either may write what the other touches."""
        for writer, toucher in ((self, other), (other, self)):
            for key, written in writer._written.items():
                if key in toucher._touched and written.overlaps(toucher._touched[key]):
                    return True
        return False


def _byte_range(view: View, is_write: bool) -> ByteRange:
    """Returns a range with one band for each of the tensor's own strides. No band wraps around."""
    tensor = view.tensor
    # A matmul also updates the coverage record of its whole tile.
    if view.index is not None or (is_write and tensor.space is PSUM):
        view = tensor.whole()
    low, high = view.byte_span()
    bands = []
    for stride in row_major_strides(tensor.shape)[:-1]:
        period = stride * tensor.dtype.itemsize
        length = band_length(view.shape, view.strides, view.dtype.itemsize, period)
        wraps = low % period + length > period
        bands.append((period, 0, period) if wraps else (period, low % period, length))
    return ByteRange(low, high, tuple(bands))


def _hull(a: ByteRange, b: ByteRange) -> ByteRange:
    bands = []
    for (period, start_a, length_a), (_, start_b, length_b) in zip(a.bands, b.bands, strict=True):
        start = min(start_a, start_b)
        bands.append((period, start, max(start_a + length_a, start_b + length_b) - start))
    return ByteRange(min(a.low, b.low), max(a.high, b.high), tuple(bands))


def fully_overwritten(program: Program) -> set[int]:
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
