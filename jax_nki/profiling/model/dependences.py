"""Which earlier accesses to memory and registers a new one overlaps."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Hashable

from jax_nki.ir.overlap import ByteRange, band_length
from jax_nki.ir.values import Register, Shape, View
from jax_nki.profiling.model.tasks import Task

# Older parts of a tensor are merged, which only ever adds dependences, to keep the work linear.
_PARTS_KEPT = 256


_EVERYTHING = ByteRange(-math.inf, math.inf)
_PLACED_PITCH = 1 << 24  # Wider than any partition.


def _region(view: View) -> ByteRange:
    size, tensor = view.dtype.itemsize, view.tensor
    low, high = view.byte_span()
    if tensor.address is not None:
        (top, left), pitch = tensor.address, tensor.partition_bytes
        column, width = low % pitch, (high - low - 1) % pitch + 1
        if view.index is not None or column + width > pitch:
            column, width = 0, pitch
        rows = top + low // pitch, top + (high - 1) // pitch + 1
        return ByteRange(*rows, ((_PLACED_PITCH, left + column, width),))
    bands = tuple(
        (period, low, length) for period, length in _bands(view.shape, view.strides, size)
    )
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
class Part:
    """A region, the last task to write it, those that have read it since, and what it overlaps."""

    written: Task | None = None
    read: Task | None = None
    neighbours: list[Part] = dataclasses.field(default_factory=list)


class _Storage:
    """The parts of one tensor or register, or of all the tiles placed in one memory."""

    def __init__(self) -> None:
        self._parts: dict[ByteRange, Part] = {}
        self._merged: Part | None = None

    def part(self, region: ByteRange) -> Part:
        part = self._parts.pop(region, None)
        if part is None:
            if len(self._parts) >= _PARTS_KEPT:
                self._merge_older_half()
            part = Part()
            for other_region, other in self._parts.items():
                if region.overlaps(other_region):
                    part.neighbours.append(other)
                    other.neighbours.append(part)
            part.neighbours += [part, self._merged] if self._merged else [part]
        self._parts[region] = part  # Now the most recent.
        return part

    def _merge_older_half(self) -> None:
        old = {self._parts.pop(region) for region in list(self._parts)[: _PARTS_KEPT // 2]}
        old |= {self._merged} if self._merged else set()
        self._merged = Part(_all([x.written for x in old]), _all([x.read for x in old]))
        for part in self._parts.values():
            kept = [each for each in part.neighbours if each not in old]
            part.neighbours = kept + [self._merged] * (len(kept) < len(part.neighbours))


def _all(tasks: list[Task | None]) -> Task | None:
    return Task().follow(tasks) if any(tasks) else None


class Dependences:
    """One core's memory and registers, during one stretch."""

    def __init__(self) -> None:
        self._storages: dict[Hashable, _Storage] = {}

    def part(self, value: View | Register) -> Part:
        if isinstance(value, Register):
            return self._storage(value.id).part(_EVERYTHING)
        tensor = value.tensor
        key = tensor.id if tensor.address is None else tensor.space
        return self._storage(key).part(_region(value))

    def forget(self, key: int) -> None:
        self._storages.pop(key, None)

    def _storage(self, key: Hashable) -> _Storage:
        if key not in self._storages:
            self._storages[key] = _Storage()
        return self._storages[key]
