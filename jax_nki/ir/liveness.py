"""When each tensor of a core's block needs its memory."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jax_nki.ir.enums import MemoryRegion
from jax_nki.ir.kinds import Access
from jax_nki.ir.statements import Allocate, Block, IfElse, Instruction, NoReorder, Statement
from jax_nki.ir.values import Tensor


@dataclasses.dataclass(slots=True)
class Lifetime:
    """From a tensor's first use to its last, both included, as positions in `walk(block)`.

    Whatever a dynamic loop touches is live throughout it. Every path to a use passes `first`: a
    tensor from outside a branch that is first used inside it is live from the branch's start.

    Attributes:
      allocated: The position of its `Allocate`, or -1 if it has none, like an input.
      overwritten: Whether its first use always writes all of it, so nothing sees it fresh.
      first_use, last_use: The instructions that touch it, whatever loops they are in.
      loop: The position of the outermost dynamic loop around its first use, if any.
      last_write: The last instruction that writes to it, or -1.
    """

    tensor: Tensor
    allocated: int
    first: int
    last: int
    overwritten: bool
    first_use: int
    last_use: int
    loop: int | None
    last_write: int = -1

    @property
    def range(self) -> LiveRange:
        return LiveRange(self, self.first, self.last)

    @property
    def range_with_reuse(self) -> LiveRange:
        """Its range if the tiles of a loop's body can reuse space, as they do in PSUM."""
        return LiveRange(self, self.first_use, self.last_use) if self.is_in_body else self.range

    @property
    def is_in_body(self) -> bool:
        """Whether it is allocated inside a dynamic loop, and so starts afresh on each trip."""
        return self.loop is not None and self.allocated > self.loop


class LiveRange(NamedTuple):
    """The positions, both included, over which some analysis counts a tensor as live."""

    life: Lifetime
    first: int
    last: int


class Peak(NamedTuple):
    """The most bytes that one partition holds at once, and the tiles that are live then."""

    nbytes: int
    tiles: tuple[Tensor, ...]


def lifetimes(block: Block) -> dict[int, Lifetime]:
    """The lifetime of each tensor that `block` uses, by its id."""
    analysis = _Analysis()
    analysis.visit(block)
    return analysis.lifetimes


def peak(by_id: dict[int, Lifetime], space: MemoryRegion) -> Peak:
    """Returns one core's peak use of SBUF or PSUM."""
    lives = [life for life in by_id.values() if life.tensor.space is space]
    nbytes, at = max_live([x.range for x in lives], [x.tensor.partition_bytes for x in lives])
    return Peak(nbytes, tuple(life.tensor for life in lives if life.first <= at <= life.last))


def max_live(ranges: Sequence[LiveRange], weights: Sequence[int]) -> tuple[int, int]:
    """Returns the largest total weight that is live at once, and the first position with it."""
    changes: dict[int, int] = collections.defaultdict(int)
    for (_, first, last), weight in zip(ranges, weights, strict=True):
        changes[first] += weight
        changes[last + 1] -= weight
    positions = sorted(changes)
    totals = itertools.accumulate(changes[position] for position in positions)
    return max(zip(totals, positions, strict=True), key=lambda pair: pair[0], default=(0, 0))


class _Analysis:
    def __init__(self) -> None:
        self.lifetimes: dict[int, Lifetime] = {}
        self._position = -1
        self._allocated: dict[int, int] = {}
        self._regions: list[int] = []  # Where each open loop or branch starts, outermost first.
        self._loop: int | None = None  # Where the outermost open loop starts.
        self._in_loop: list[Lifetime] = []

    def visit(self, block: Block) -> None:
        for statement in block:
            self._position += 1
            match statement:
                case Instruction():
                    self._use(statement)
                case Allocate():
                    self._allocated[statement.tensor.id] = self._position
                case NoReorder():
                    self.visit(statement.body)
                case _:  # A loop or a branch.
                    self._region(statement)

    def _region(self, statement: Statement) -> None:
        is_outermost_loop = self._loop is None and not isinstance(statement, IfElse)
        if is_outermost_loop:
            self._loop = self._position
        self._regions.append(self._position)
        for block in statement.blocks:
            self.visit(block)
        self._regions.pop()
        if is_outermost_loop:
            for life in self._in_loop:
                life.last = self._position
            self._loop, self._in_loop = None, []

    def _use(self, instruction: Instruction) -> None:
        accesses = instruction.accesses
        for view, how in accesses:
            tensor = view.tensor
            life = self.lifetimes.get(tensor.id)
            if life is None:
                overwrites = all(
                    access is Access.WRITE and each.is_whole
                    for each, access in accesses
                    if each.tensor is tensor
                )
                life = self.lifetimes[tensor.id] = self._begin(tensor, overwrites)
            life.last = life.last_use = self._position
            if how is not Access.READ:
                life.last_write = self._position
            if self._loop is not None:
                self._in_loop.append(life)

    def _begin(self, tensor: Tensor, overwrites: bool) -> Lifetime:
        allocated = self._allocated.get(tensor.id, -1)
        entered = [start for start in self._regions if start > allocated]
        first = min([self._position if self._loop is None else self._loop, *entered])
        here, overwritten = self._position, overwrites and not entered
        return Lifetime(tensor, allocated, first, here, overwritten, here, here, self._loop)
