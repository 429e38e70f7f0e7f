"""Cuts a core's code into basic blocks, and says which tiles are allocated and freed in each."""

import collections
import dataclasses
import itertools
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
    first_uses: dict[int, list[Tensor]] = collections.defaultdict(list)
    last_uses: dict[int, list[Tensor]] = collections.defaultdict(list)
    for life in lifetimes.values():
        if life.tensor.on_chip and life.tensor.address is None:
            first_uses[life.first_use].append(life.tensor)
            last_uses[life.last_use if life.is_in_body else life.last].append(life.tensor)
    positions, held = itertools.count(), dict.fromkeys(ON_CHIP, 0)
    result: list[BasicBlock] = []

    def begin() -> BasicBlock:
        result.append(BasicBlock(held=dict(held)))
        return result[-1]

    def visit(block: Block, own: list[BasicBlock]) -> None:
        """Continues the last of `own`, and adds those of `block` that no inner region holds."""
        for statement in block:
            position = next(positions)
            allocated, freed = first_uses.get(position, []), last_uses.get(position, [])
            for tiles, sign in ((allocated, 1), (freed, -1)):
                for tile in tiles:
                    held[tile.space] += sign * occupied_bytes(tile)
            if isinstance(statement, Instruction):
                own[-1].steps.append(LiveInstruction(statement, allocated, freed))
            elif isinstance(statement, NoReorder):
                visit(statement.body, own)
            elif statement.blocks:
                for body in statement.blocks:
                    visit(body, inner := [begin()])
                    if isinstance(statement, ForLoop | WhileLoop):
                        next((each for each in inner if each.steps), inner[0]).loop = statement
                own.append(begin())

    visit(block, [begin()])
    return result
