"""The statements of a program: NKI calls, allocations, and on-chip loops and branches.

Every statement is one call that NKI 0.7 or 0.8 documents, so the printer has nothing to rewrite.
Source locations are ignored when statements are compared.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

from jax_nki.ir.effects import KEEPS_DESTINATION, Effect
from jax_nki.ir.errors import Location
from jax_nki.ir.kinds import Access, Argument, Operand
from jax_nki.ir.spec import Spec, Work, chosen_engine
from jax_nki.ir.transfers import Transfer
from jax_nki.ir.values import Register, Tensor, View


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
    """A call of the instruction `spec`, with every argument present, by name, in AWS's order.

    Attributes:
      effects: What this call does besides reading and writing its operands.
      accesses: Each view that it touches, including index tiles, and how it does.
    """

    spec: Spec
    arguments: dict[str, Argument]
    result: Register | None = None
    effects: Effect = dataclasses.field(init=False, compare=False, repr=False)
    accesses: list[tuple[View, Access]] = dataclasses.field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        declared = self.spec.effects
        self.effects = declared if isinstance(declared, Effect) else declared(**self.arguments)
        if self.spec.transfers is not None:
            self.effects |= Effect.COLLECTIVE
        self.accesses = []
        for _, kind, view in self.operands():
            for each in (view.index, *view.guards):
                if each is not None and type(each.source) is View:
                    self.accesses.append((each.source, Access.READ))
            is_update = kind.access is Access.WRITE and self.has(KEEPS_DESTINATION)
            self.accesses.append((view, Access.UPDATE if is_update else kind.access))

    def has(self, effects: Effect) -> bool:
        """Returns whether it has any of these effects."""
        return self.effects is not Effect.NONE and bool(self.effects & effects)

    def view(self, name: str) -> View:
        value = self.arguments[name]
        assert isinstance(value, View)
        return value

    def transfers(self) -> list[Transfer]:
        return self.spec.transfers(**self.arguments) if self.spec.transfers else []

    def work(self) -> Work:
        if self.spec.work is not None:
            return self.spec.work(**self.arguments)
        widest = max((view.columns for _, _, view in self.operands()), default=1)
        return Work(chosen_engine(self.arguments.get("engine"), self.spec.engine), widest)

    def operands(self) -> Iterator[tuple[str, Operand, View]]:
        """Yields each view among the arguments, with its parameter's name and kind."""
        return self.spec.operands(self.arguments)

    def registers(self) -> Iterator[tuple[Register, Access]]:
        """Yields each register that it reads or writes, including run-time offsets."""
        for name, value in self.arguments.items():
            if type(value) is Register:
                yield value, Access.WRITE if name == "dst" else Access.READ
        for _, _, view in self.operands():
            if view.index is not None and isinstance(view.index.source, Register):
                yield view.index.source, Access.READ
            yield from ((each.register, Access.READ) for each in view.run_time_dims)
        if self.result is not None:
            yield self.result, Access.WRITE


@dataclasses.dataclass(slots=True)
class _WithBody(Statement):
    body: Block = dataclasses.field(default_factory=list, kw_only=True)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)


@dataclasses.dataclass(slots=True)
class ForLoop(_WithBody):
    """Runs `body` for `index` in `range(lower, upper, step)`, reading the bounds once."""

    index: Register
    lower: Register | int
    upper: Register | int
    step: int


@dataclasses.dataclass(slots=True)
class WhileLoop(_WithBody):
    """Runs `body` while `condition` is nonzero. It is `initial`, and then `next_condition`."""

    condition: Register
    initial: Register | int
    next_condition: Register | int = 0


@dataclasses.dataclass(slots=True)
class IfElse(Statement):
    condition: Register
    then: Block = dataclasses.field(default_factory=list)
    otherwise: Block = dataclasses.field(default_factory=list)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.then, self.otherwise)


@dataclasses.dataclass(slots=True)
class NoReorder(_WithBody):
    """A hint to AWS's scheduler. It opens no scope."""


def constant_trips(loop: ForLoop | WhileLoop) -> int | None:
    """How many trips a loop takes, if that is known before it runs."""
    if isinstance(loop, ForLoop) and isinstance(loop.lower, int) and isinstance(loop.upper, int):
        return len(range(loop.lower, loop.upper, loop.step))
    return None


def walk(block: Iterable[Statement]) -> Iterator[Statement]:
    """Every statement, in source order, each region before its contents."""
    for statement in block:
        yield statement
        for inner in statement.blocks:
            yield from walk(inner)
