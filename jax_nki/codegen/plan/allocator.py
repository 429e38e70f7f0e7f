"""Decides whether a matrix fits in SBUF, and reuses the allocations of those that have died.

Whatever a dynamic loop touches takes up SBUF for the whole loop. So within loops, allocations come
from a pool, and it is the pool's size that is held to the capacity.
"""

import contextlib
import math
from collections.abc import Callable, Iterator

from jax_nki.codegen import tuning
from jax_nki.codegen.graph.shapes import Shape2D, partition_bytes
from jax_nki.codegen.plan.commands import Allocate, Allocation, Buffer, Command, Free, Space
from jax_nki.ir.dtypes import DType


def size_class(nbytes: int) -> int:
    """Rounds a size up by at most a quarter, since few sizes make for more reuse."""
    grain = max(4, 1 << max(0, (nbytes - 1).bit_length() - 3))
    return math.ceil(nbytes / grain) * grain


def best_fit(idle: list[Allocation], least: int, most: float, dtype: DType) -> Allocation | None:
    """Removes the smallest allocation that will do, and of those the one that was idle longest."""
    fitting = [each for each in idle if least <= each.nbytes <= most]
    if least <= tuning.TINY_BYTES:  # It is not worth viewing as another dtype.
        fitting = [each for each in fitting if each.dtype is dtype]
    best = min(fitting, key=lambda each: (each.nbytes, each.dtype is not dtype), default=None)
    if best is not None:
        idle.remove(best)
    return best


class Allocator:
    """The memory of one core's matrices. It passes each `Allocate` and `Free` to `add`.

    Attributes:
      depth: How many loops enclose the point that is being planned.
      held: The bytes of each SBUF partition that matrices take at that point.
    """

    def __init__(self, capacity: int, add: Callable[[Command], None]) -> None:
        self.depth = self.held = 0
        self._capacity, self._add = capacity, add
        self._depths: dict[Allocation, int] = {}  # Where each reusable allocation was made.
        self._idle: list[Allocation] = []
        self._idle_hbm: list[Allocation] = []

    @property
    def room(self) -> int:
        """The bytes a partition of the largest matrix that SBUF could still take."""
        return self._capacity - tuning.FOR_SMALL - self.held

    def owns(self, allocation: Allocation) -> bool:
        return allocation in self._depths

    def anywhere(self, shape2d: Shape2D, dtype: DType) -> Buffer:
        """A buffer in SBUF if there is room, and otherwise in HBM."""
        return self.on_chip(shape2d, dtype) or self.in_hbm(shape2d, dtype)

    def on_chip(self, shape2d: Shape2D, dtype: DType) -> Buffer | None:
        nbytes = size_class(partition_bytes(shape2d, dtype))
        reserved = tuning.FOR_SMALL if nbytes > tuning.SMALL_BYTES else tuning.FOR_TILES
        reserved = reserved if nbytes > tuning.TINY_BYTES else tuning.FOR_FIXED_TILES
        fits = self.held + nbytes <= self._capacity - reserved
        # An allocation that is far too large is still better than HBM.
        allocation = best_fit(self._idle, nbytes, 2 * nbytes if fits else math.inf, dtype)
        if allocation is None and fits:
            self.held += nbytes
            allocation = Allocation(Space.SBUF, nbytes // dtype.itemsize, dtype)
        return self._use(allocation, shape2d, dtype) if allocation else None

    def in_hbm(self, shape2d: Shape2D, dtype: DType, *, shared: bool = False) -> Buffer:
        size = shape2d[0] * shape2d[1]
        if shared:
            self._add(Allocate(allocation := Allocation(Space.SHARED_HBM, size, dtype)))
            return Buffer(allocation, shape2d, dtype)
        for allocation in self._idle_hbm:
            if (allocation.size, allocation.dtype) == (size, dtype):
                self._idle_hbm.remove(allocation)
                return Buffer(allocation, shape2d, dtype)
        return self._use(Allocation(Space.HBM, size, dtype), shape2d, dtype)

    def _use(self, allocation: Allocation, shape2d: Shape2D, dtype: DType) -> Buffer:
        self._depths.setdefault(allocation, self.depth)
        self._add(Allocate(allocation))
        return Buffer(allocation, shape2d, dtype)

    def free(self, allocation: Allocation) -> None:
        if allocation.space is not Space.SBUF:
            self._idle_hbm += [allocation] * self.owns(allocation)
            return
        self._add(Free(allocation))
        if self.depth:
            self._idle.append(allocation)
        else:  # Outside loops, a tensor takes no room after its last use.
            self.held -= allocation.nbytes

    @contextlib.contextmanager
    def loop_body(self) -> Iterator[None]:
        """A body's allocations end with it, but keep their room until the outermost loop ends."""
        held = self.held
        self.depth += 1
        yield
        self.depth -= 1
        self._idle = [each for each in self._idle if self._depths[each] <= self.depth]
        self._idle_hbm = [each for each in self._idle_hbm if self._depths[each] <= self.depth]
        if not self.depth:
            self.held = held
