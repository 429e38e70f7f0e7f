"""A recorded kernel: for each core, a block of NKI calls and on-chip control flow.

Every statement is one call that NKI 0.7 or 0.8 documents, so printing a program is a matter of
spelling. Source lines take no part in equality.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from jax_nki.ir.chips import Target
from jax_nki.ir.errors import Location
from jax_nki.ir.kinds import Access
from jax_nki.ir.values import Groups, Register, Tensor, View

if TYPE_CHECKING:
    from jax_nki.ir.liveness import Lifetime
    from jax_nki.ir.spec import Spec


@dataclasses.dataclass(slots=True)
class Statement:
    location: Location = dataclasses.field(compare=False, repr=False)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return ()


Block = list[Statement]


@dataclasses.dataclass(slots=True)
class Allocate(Statement):
    """Brings a tensor into scope, until the end of the enclosing loop body or branch."""

    tensor: Tensor


@dataclasses.dataclass(slots=True)
class Instruction(Statement):
    """A call of `spec`, with every argument present, by name, in AWS's order.

    Attributes:
      accesses: Each view that it touches, index tiles included, and how.
    """

    spec: Spec
    arguments: dict[str, Any]
    result: Register | None = None
    accesses: list[tuple[View, Access]] = dataclasses.field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        self.accesses = self.spec.accesses(self.arguments)


@dataclasses.dataclass(slots=True)
class ForLoop(Statement):
    """Runs `body` for `index` in `range(lower, upper, step)`, reading the bounds once."""

    index: Register
    lower: Register | int
    upper: Register | int
    step: int
    body: Block = dataclasses.field(default_factory=list)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)


@dataclasses.dataclass(slots=True)
class WhileLoop(Statement):
    """`condition = initial`; while it is nonzero, runs `body` and sets `condition = following`."""

    condition: Register
    initial: Register | int
    following: Register | int = 0
    body: Block = dataclasses.field(default_factory=list)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)


@dataclasses.dataclass(slots=True)
class IfElse(Statement):
    condition: Register
    then: Block = dataclasses.field(default_factory=list)
    otherwise: Block = dataclasses.field(default_factory=list)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.then, self.otherwise)


@dataclasses.dataclass(slots=True)
class NoReorder(Statement):
    """A hint to AWS's scheduler. It opens no scope."""

    body: Block = dataclasses.field(default_factory=list)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)


class RankUse(NamedTuple):
    """The ranks that a collective or a rank query involves; all of them if `groups` is None."""

    groups: Groups | None
    are_pairs: bool = False


@dataclasses.dataclass
class Program:
    """A kernel specialised for its argument types and a target.

    Attributes:
      inputs: The tensor arguments, in `shared_hbm`.
      outputs: What the kernel returns; each is a whole HBM tensor, perhaps an input or reshaped.
      cores: One block for each core of the target.
      rewritten: Whether the source used forms that NKI 0.7 lacks, and that were recorded as their
        documented equivalents. AWS's compiler must then be given the print, not the source.
      needs_nki_08: What the program uses that came with NKI 0.8, and where.
    """

    name: str
    target: Target
    inputs: tuple[Tensor, ...]
    outputs: tuple[View, ...]
    cores: tuple[Block, ...]
    rewritten: bool = dataclasses.field(default=False, compare=False)
    needs_nki_08: dict[str, Location] = dataclasses.field(default_factory=dict, compare=False)

    def statements(self) -> Iterator[Statement]:
        for block in self.cores:
            yield from walk(block)

    def instructions(self) -> Iterator[Instruction]:
        return iter(self._instructions)

    @functools.cached_property
    def _instructions(self) -> list[Instruction]:
        return [each for each in self.statements() if isinstance(each, Instruction)]

    @functools.cached_property
    def lifetimes(self) -> list[dict[int, Lifetime]]:
        """For each core, the lifetime of each tensor that it uses, by its id."""
        from jax_nki.ir import liveness  # It is built on this module.

        return [liveness.lifetimes(block) for block in self.cores]

    @functools.cached_property
    def written_inputs(self) -> tuple[int, ...]:
        """The positions of the inputs that the kernel writes to."""
        accesses = (access for each in self.instructions() for access in each.accesses)
        written = {view.tensor.id for view, how in accesses if how is not Access.READ}
        return tuple(i for i, tensor in enumerate(self.inputs) if tensor.id in written)

    @functools.cached_property
    def rank_uses(self) -> dict[RankUse, Location]:
        """Each way in which the kernel depends on other ranks, and where it first does."""
        uses: dict[RankUse, Location] = {}
        for each in self.instructions():
            if each.spec.module == "collectives":
                pairs = each.arguments.get("source_target_pairs")
                use = RankUse(pairs or each.arguments.get("replica_group"), pairs is not None)
                uses.setdefault(use, each.location)
        return uses

    @functools.cached_property
    def communicates(self) -> bool:
        return any(each.spec.transfers is not None for each in self.instructions())

    @functools.cached_property
    def size(self) -> int:
        """How many instructions there are, over all cores."""
        return len(self._instructions)


def walk(block: Iterable[Statement]) -> Iterator[Statement]:
    """Every statement, in source order, each region before its contents."""
    for statement in block:
        yield statement
        for inner in statement.blocks:
            yield from walk(inner)
