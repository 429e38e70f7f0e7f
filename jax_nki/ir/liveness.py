"""When each tensor of a core's block needs its memory."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jax_nki.ir.enums import MemoryRegion
from jax_nki.ir.kinds import Access
from jax_nki.ir.program import (
    Allocate,
    Block,
    ForLoop,
    IfElse,
    Instruction,
    NoReorder,
    Program,
    Statement,
    WhileLoop,
    walk,
)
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
    def written(self) -> bool:
        return self.last_write >= 0

    @property
    def is_in_body(self) -> bool:
        """Whether it is allocated inside a dynamic loop, and so starts afresh on each trip."""
        return self.loop is not None and self.allocated > self.loop


class Peak(NamedTuple):
    """The most bytes that a partition holds at once, which tiles they are, and where."""

    nbytes: int
    tiles: tuple[Tensor, ...] = ()
    statement: Statement | None = None


def lifetimes(block: Block) -> dict[int, Lifetime]:
    """The lifetime of each tensor that `block` uses, by its id."""
    analysis = _Analysis()
    analysis.visit(block)
    return analysis.lifetimes


def steps(block: Block) -> Iterator[tuple[int, int, set[int]]]:
    """Each outermost dynamic loop, and each instruction outside one.

    Yields its first and last positions, and the ids of the tensors that it touches.
    """
    statements = enumerate(walk(block))
    for start, statement in statements:
        inside = [statement]
        if isinstance(statement, ForLoop | WhileLoop):
            inside += (next(statements)[1] for _ in walk(statement.body))
        calls = (each for each in inside if isinstance(each, Instruction))
        touched = {view.tensor.id for each in calls for view, _ in each.accesses}
        if touched:
            yield start, start + len(inside) - 1, touched


def peak(program: Program, space: MemoryRegion) -> Peak:
    """The fullest that an on-chip memory gets, on the core where it is fuller."""
    cores = zip(program.cores, program.lifetimes, strict=True)
    return max((_peak(*core, space) for core in cores), key=lambda each: each.nbytes)


def _peak(block: Block, by_id: dict[int, Lifetime], space: MemoryRegion) -> Peak:
    lives = [life for life in by_id.values() if life.tensor.space is space]
    if not lives:
        return Peak(0)
    statements = list(walk(block))
    changes = [0] * (len(statements) + 1)
    for life in lives:
        changes[life.first] += life.tensor.partition_bytes
        changes[life.last + 1] -= life.tensor.partition_bytes
    totals = list(itertools.accumulate(changes))
    at = totals.index(max(totals))
    tiles = tuple(life.tensor for life in lives if life.first <= at <= life.last)
    return Peak(totals[at], tiles, statements[at])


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
                case ForLoop() | WhileLoop() | IfElse():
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
