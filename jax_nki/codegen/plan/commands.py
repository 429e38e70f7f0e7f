"""A `Plan`: what a kernel does and where its matrices live, as data that every core follows."""

import enum
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from jax_nki.codegen.graph import Graph, Node, ops
from jax_nki.codegen.graph.printer import Names, indented
from jax_nki.codegen.graph.shapes import Shape2D
from jax_nki.codegen.plan.fusion import FusionGroup, describe
from jax_nki.ir.dtypes import DType
from jax_nki.ir.errors import Location


class Space(enum.Enum):
    """Where a tensor lives."""

    SBUF = "sbuf"
    HBM = "hbm"  # Nothing that the other core writes there differs from what this one writes.
    SHARED_HBM = "shared_hbm"  # The other core's writes matter, so barriers must guard it.


@dataclass(eq=False)
class Allocation:
    """One tensor, which several matrices may use in turn.

    Attributes:
      size: Its elements or, in SBUF, those in each partition.
      contents: The bytes of a constant.
    """

    space: Space
    size: int
    dtype: DType
    contents: bytes | None = None

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Buffer(NamedTuple):
    """Where a matrix lies: in HBM row by row from `offset`, or in SBUF block beside block."""

    allocation: Allocation
    shape2d: Shape2D
    dtype: DType
    offset: int = 0

    @property
    def on_chip(self) -> bool:
        return self.allocation.space is Space.SBUF

    @property
    def is_shared(self) -> bool:
        return self.allocation.space is Space.SHARED_HBM

    @property
    def is_whole(self) -> bool:
        """Whether no other matrix has a part of its allocation."""
        nbytes = self.shape2d[0] * self.shape2d[1] * self.dtype.itemsize
        return self.on_chip or nbytes == self.allocation.nbytes


@dataclass
class Command:
    """One thing that a kernel does, on behalf of a line of the user's source."""

    location: Location | None = field(default=None, kw_only=True)


@dataclass
class Allocate(Command):
    """Begins a use of an allocation."""

    allocation: Allocation


@dataclass
class Free(Command):
    """Ends a use of an allocation in SBUF. Until the next, it may hold scratch tiles."""

    allocation: Allocation


@dataclass
class Copy(Command):
    """Copies a matrix's elements, in row-major order."""

    dst: Buffer
    src: Buffer


@dataclass
class Compute(Command):
    """Computes a group.

    Attributes:
      buffers: Those of the nodes that it reads or stores. The rest exist only as scratch tiles.
      overwriting: The nodes whose buffer holds one of the group's operands.
    """

    group: FusionGroup
    buffers: Mapping[Node, Buffer]
    overwriting: Collection[Node] = ()


@dataclass
class CallKernel(Command):
    """Inlines a kernel. It is made to read any of its `inputs` that is in SBUF from there.

    Attributes:
      results: By position, the live tensors that it allocates itself.
      forwarded: By position, the results that it is made to leave in SBUF.
    """

    kernel: ops.Kernel
    inputs: Sequence[Buffer]
    results: Mapping[int, Allocation]
    forwarded: Mapping[int, Buffer]


@dataclass
class RunLoop(Command):
    """Runs `body` as often as `control` says or, for a while loop, until the body zeroes that.

    Attributes:
      sbuf_bytes: What the body's own allocations take. They hold it for the whole loop.
    """

    body: Sequence[Command]
    control: Buffer
    keyword: Literal["while", "if", "repeat"]
    sbuf_bytes: int


@dataclass
class Plan:
    """A kernel's commands.

    Attributes:
      inputs: By position, the allocations that stand for the inputs that it reads.
      capacity: The bytes of each SBUF partition that its matrices and tiles may take together.
      displaced_bytes: Those of its loops' matrices that are in HBM only for want of room.
    """

    graph: Graph
    inputs: Mapping[int, Allocation]
    outputs: Sequence[Allocation]
    commands: Sequence[Command]
    capacity: int
    displaced_bytes: int = 0

    def __str__(self) -> str:
        return "\n".join(_Printer(self).lines(self.commands))


class _Printer:
    def __init__(self, plan: Plan) -> None:
        self.nodes = Names(plan.graph)
        self.names = {each: f"input{position}" for position, each in plan.inputs.items()}
        self.names |= {each: f"output{position}" for position, each in enumerate(plan.outputs)}

    def name(self, allocation: Allocation) -> str:
        return self.names.setdefault(allocation, f"{allocation.space.value}{len(self.names)}")

    def lines(self, commands: Sequence[Command]) -> Iterator[str]:
        for command in commands:
            match command:
                case Allocate(allocation):
                    yield f"allocate {self.name(allocation)}: {allocation.nbytes} bytes"
                case Free(allocation):
                    yield f"free {self.name(allocation)}"
                case Copy(dst, src):
                    yield f"copy {self.name(src.allocation)} to {self.name(dst.allocation)}"
                case Compute(group, buffers):
                    at = (f"{self.nodes(x)} in {self.name(buffers[x].allocation)}" for x in buffers)
                    yield f"{describe(group, self.nodes)}; {', '.join(at)}"
                case CallKernel(kernel, inputs, results, forwarded):
                    made = [*results.values(), *(each.allocation for each in forwarded.values())]
                    operands = ", ".join(self.name(each.allocation) for each in inputs)
                    yield f"call {kernel.name}({operands}) -> {[*map(self.name, made)]}"
                case RunLoop(body, control, keyword):
                    yield f"{keyword} {self.name(control.allocation)}:"
                    yield from indented(self.lines(body))
