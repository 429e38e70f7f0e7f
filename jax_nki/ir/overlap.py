"""A conservative test of whether two strided views of one tensor share a byte."""

from __future__ import annotations

import functools
from typing import NamedTuple

from jax_nki.ir.values import Shape


class ByteRange(NamedTuple):
    """A set of bytes that contains all those of a view.

    The bytes lie from `low` up to `high`. For each `(period, start, length)` of `bands`, they also
    lie within `length` bytes after `start`, modulo `period`. Bands tell apart views that are
    interleaved in memory, such as two groups of columns of one matrix.
    """

    low: float
    high: float
    bands: tuple[tuple[int, int, int], ...] = ()

    def overlaps(self, other: ByteRange) -> bool:
        if self.high <= other.low or other.high <= self.low:
            return False
        for period, start, length in self.bands:
            for other_period, other_start, other_length in other.bands:
                gap = (other_start - start) % period
                if period == other_period and length <= gap <= period - other_length:
                    return False
        return True


@functools.lru_cache(maxsize=4096)
def band_length(shape: Shape, strides: Shape, itemsize: int, period: int) -> int:
    """Returns how many bytes an access pattern spans, if addresses are taken modulo `period`."""
    steps = zip(shape, (abs(stride) * itemsize for stride in strides), strict=True)
    return itemsize + sum((count - 1) * step for count, step in steps if step % period)
