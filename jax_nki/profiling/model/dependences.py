"""Which earlier accesses to memory and registers a new one overlaps."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable

from jax_nki.ir.overlap import ByteRange, band_length
from jax_nki.ir.values import Register, Shape, View
from jax_nki.profiling.model.events import Job

# Older histories of a tensor are merged, which only ever adds dependences, to keep the work linear.
_MAX_HISTORIES = 256
_EVERYTHING = ByteRange(-math.inf, math.inf)
_PLACED_PITCH = 1 << 24  # Wider than any partition.


def _byte_range(view: View) -> ByteRange:
    size, tensor = view.dtype.itemsize, view.tensor
    low, high = view.byte_span()
    if tensor.address is not None:
        (top, left), pitch = tensor.address, tensor.partition_bytes
        column, width = low % pitch, (high - low - 1) % pitch + 1
        if view.index is not None or column + width > pitch:
            column, width = 0, pitch
        rows = top + low // pitch, top + (high - 1) // pitch + 1
        return ByteRange(*rows, ((_PLACED_PITCH, left + column, width),))
    bands = tuple((period, low, span) for period, span in _bands(view.shape, view.strides, size))
    if view.index is None:
        return ByteRange(low, high, bands)
    step = view.index.stride * size
    if view.index.per_row or view.index.columns:
        return _EVERYTHING
    return ByteRange(-math.inf, math.inf, tuple(band for band in bands if step % band[0] == 0))


@functools.lru_cache(maxsize=4096)
def _bands(shape: Shape, strides: Shape, itemsize: int) -> tuple[tuple[int, int], ...]:
    """Returns `(period, length)` in bytes for each stride at which the view leaves gaps."""
    periods = dict.fromkeys(abs(stride) * itemsize for stride in strides if stride)
    bands = ((period, band_length(shape, strides, itemsize, period)) for period in periods)
    return tuple((period, length) for period, length in bands if length < period)


@dataclasses.dataclass(eq=False, slots=True)
class AccessHistory:
    """The last job to write a byte range, those that have read it since, and its overlaps."""

    written: Job | None = None
    read: Job | None = None
    neighbours: list[AccessHistory] = dataclasses.field(default_factory=list)


class _Histories:
    """The histories of one tensor or register, or of all the tiles placed in one memory."""

    def __init__(self) -> None:
        self._by_range: dict[ByteRange, AccessHistory] = {}
        self._merged: AccessHistory | None = None

    def history(self, byte_range: ByteRange) -> AccessHistory:
        history = self._by_range.pop(byte_range, None)
        if history is None:
            if len(self._by_range) >= _MAX_HISTORIES:
                self._merge_older_half()
            history = AccessHistory()
            for other_range, other in self._by_range.items():
                if byte_range.overlaps(other_range):
                    history.neighbours.append(other)
                    other.neighbours.append(history)
            history.neighbours += [history, self._merged] if self._merged else [history]
        self._by_range[byte_range] = history  # Now the most recent.
        return history

    def _merge_older_half(self) -> None:
        old = set(map(self._by_range.pop, list(self._by_range)[: _MAX_HISTORIES // 2]))
        old |= {self._merged} if self._merged else set()
        self._merged = AccessHistory(_all([x.written for x in old]), _all([x.read for x in old]))
        for history in self._by_range.values():
            kept = [each for each in history.neighbours if each not in old]
            history.neighbours = kept + [self._merged] * (len(kept) < len(history.neighbours))


def _all(jobs: list[Job | None]) -> Job | None:
    return Job().follow(jobs) if any(jobs) else None


class Dependences:
    """One core's memory and registers, during one basic block."""

    def __init__(self) -> None:
        self._histories: dict[Hashable, _Histories] = collections.defaultdict(_Histories)

    def history(self, value: View | Register) -> AccessHistory:
        if isinstance(value, Register):
            return self._histories[value.id].history(_EVERYTHING)
        tensor = value.tensor
        key = tensor.id if tensor.address is None else tensor.space
        return self._histories[key].history(_byte_range(value))

    def forget(self, key: int) -> None:
        self._histories.pop(key, None)
