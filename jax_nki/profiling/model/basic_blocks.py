"""Cuts a core's block into straight code, and says which tiles come and go in each piece."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jax_nki.ir import liveness
from jax_nki.ir.chips import PARTITIONS, PSUM_BANK_BYTES
from jax_nki.ir.enums import ON_CHIP, PSUM, MemoryRegion
from jax_nki.ir.statements import Block, ForLoop, Instruction, NoReorder, Statement, WhileLoop
from jax_nki.ir.values import Tensor

_QUADRANT = PARTITIONS // 4


class LiveInstruction(NamedTuple):
    """An instruction, the tiles that it is the first to use, and those dead after it."""

    instruction: Instruction
    allocated: list[Tensor]
    freed: list[Tensor]


@dataclasses.dataclass(eq=False)
class BasicBlock:
    """Instructions that always run together, in order.

    Attributes:
      held: The `occupied_bytes` of the tiles that are live on entry.
      loop: The dynamic loop whose cost for each trip is charged here, if any.
    """

    steps: list[LiveInstruction] = dataclasses.field(default_factory=list)
    held: dict[MemoryRegion, int] = dataclasses.field(default_factory=dict)
    loop: Statement | None = None


def occupied_bytes(tile: Tensor) -> int:
    """The bytes of an average partition that a tile takes, in whole quadrants and banks."""
    unit = PSUM_BANK_BYTES if tile.space is PSUM else 1
    columns = -(-tile.partition_bytes // unit) * unit
    return columns * -(-tile.shape[0] // _QUADRANT) // 4


def basic_blocks(block: Block, lifetimes: dict[int, liveness.Lifetime]) -> list[BasicBlock]:
    """In source order, empty ones included, so that two cores' lists line up."""
    return _Splitter(block, lifetimes).cut


class _Splitter:
    def __init__(self, block: Block, lifetimes: dict[int, liveness.Lifetime]) -> None:
        self._allocated: dict[int, list[Tensor]] = collections.defaultdict(list)
        self._freed: dict[int, list[Tensor]] = collections.defaultdict(list)
        for life in lifetimes.values():
            if life.tensor.on_chip and life.tensor.address is None:
                self._allocated[life.first_use].append(life.tensor)
                self._freed[life.last_use if life.is_in_body else life.last].append(life.tensor)
        self._positions: Iterator[int] = itertools.count()
        self._until_last_write = dict.fromkeys(ON_CHIP, 0)
        self.cut: list[BasicBlock] = []
        self._visit(block, [self._begin()])

    def _begin(self) -> BasicBlock:
        self.cut.append(BasicBlock(held=dict(self._until_last_write)))
        return self.cut[-1]

    def _visit(self, block: Block, own: list[BasicBlock]) -> None:
        """Continues the last of `own`, and adds those of `block` that no inner region holds."""
        for statement in block:
            position = next(self._positions)
            allocated, freed = self._allocated.get(position, []), self._freed.get(position, [])
            for tiles, sign in ((allocated, 1), (freed, -1)):
                for tile in tiles:
                    self._until_last_write[tile.space] += sign * occupied_bytes(tile)
            if isinstance(statement, Instruction):
                own[-1].steps.append(LiveInstruction(statement, allocated, freed))
            elif isinstance(statement, NoReorder):
                self._visit(statement.body, own)
            elif statement.blocks:
                for body in statement.blocks:
                    self._visit(body, inner := [self._begin()])
                    if isinstance(statement, ForLoop | WhileLoop):
                        next((each for each in inner if each.steps), inner[0]).loop = statement
                own.append(self._begin())
