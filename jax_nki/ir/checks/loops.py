"""What is hazardous in and around dynamic loops."""

import dataclasses
import itertools
from collections.abc import Iterator

from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import PSUM
from jax_nki.ir.errors import Location
from jax_nki.ir.findings import Finding, Findings, Topic, hazard
from jax_nki.ir.kinds import Access
from jax_nki.ir.program import Program
from jax_nki.ir.statements import (
    Allocate,
    Block,
    ForLoop,
    IfElse,
    Instruction,
    WhileLoop,
    constant_trips,
    walk,
)
from jax_nki.ir.transfers import CollectivePattern
from jax_nki.ir.values import Register, Tensor, View

DynamicLoop = ForLoop | WhileLoop
State = Register | Tensor  # A register or a PSUM tile: what a loop may not keep its state in.


def check(program: Program, block: Block) -> Findings:
    if any(isinstance(statement, DynamicLoop) for statement in walk(block)):
        yield from _Loops(program.target.lnc).visit(block)


@dataclasses.dataclass
class _OpenLoop:
    """A loop being visited, and the ids of the registers and PSUM tiles that its body uses."""

    loop: DynamicLoop
    made: set[int] = dataclasses.field(default_factory=set)
    written: set[int] = dataclasses.field(default_factory=set)
    read_first: dict[int, Location] = dataclasses.field(default_factory=dict)


class _Loops:
    def __init__(self, lnc: int) -> None:
        self._lnc = lnc
        self._open: list[_OpenLoop] = []
        # By the id of a register or a tensor, the loop that...
        self._written_by: dict[int, DynamicLoop] = {}  # ...last wrote that state, and has ended.
        self._stored_by: dict[int, DynamicLoop] = {}  # ...last wrote that HBM tensor.
        self._collective_buffers: dict[int, DynamicLoop] = {}  # ...first gave it to a collective.

    def visit(self, block: Block) -> Findings:
        for statement in block:
            match statement:
                case Instruction():
                    yield from self._instruction(statement)
                case Allocate():
                    self._make(statement.tensor)
                case ForLoop() | WhileLoop():
                    yield from self._loop(statement)
                case _:
                    if isinstance(statement, IfElse):
                        yield from self._read(statement.condition, statement.location)
                    for inner in statement.blocks:
                        yield from self.visit(inner)

    def _loop(self, loop: DynamicLoop) -> Findings:
        if self._open:
            yield hazard(
                f"this dynamic loop is inside the one at {self._open[-1].loop.location}, which "
                "AWS lists as a known issue; unroll one of them, or add "
                "--internal-backend-options=--enable-nested-dynamic-loop to NEURON_CC_FLAGS",
                topic=Topic.NESTED_LOOPS,
            ).at(loop.location)
        bounds = (loop.lower, loop.upper) if isinstance(loop, ForLoop) else (loop.initial,)
        for bound in bounds:
            yield from self._read(bound, loop.location)
        self._open.append(state := _OpenLoop(loop))
        self._make(loop.index if isinstance(loop, ForLoop) else loop.condition)
        yield from self.visit(loop.body)
        if isinstance(loop, WhileLoop):
            yield from self._read(loop.next_condition, loop.location)
        self._open.pop()
        self._written_by.update(dict.fromkeys(state.written - state.made, loop))

    def _instruction(self, each: Instruction) -> Findings:
        spec, line = each.spec, each.location
        written: list[State] = []
        if each.result is not None:
            self._make(each.result)
        for register, access in each.registers():
            if access is Access.READ:
                yield from self._read(register, line)
            else:
                written.append(register)
        for view, access in each.accesses:
            if view.space is PSUM:
                if access is not Access.WRITE or (self._open and each.has(Effect.AUTO_ACCUMULATE)):
                    yield from self._read(view.tensor, line)
                if access is not Access.READ:
                    written.append(view.tensor)
            elif not view.tensor.on_chip:
                yield from self._hbm(each, view, access)
        for value in written:
            yield from self._write(value)
        if self._open and any(x.route.pattern is CollectivePattern.RING for x in each.transfers()):
            yield hazard(
                f"{spec.name}: no AWS kernel or document has the implicit ring inside a dynamic "
                "loop, so it may not compile; unroll the loop, or move the ring out of it",
                topic=Topic.RING_IN_LOOP,
            ).at(line)

    def _make(self, value: State) -> None:
        for state in self._open:
            state.made.add(value.id)

    def _read(self, value: object, line: Location) -> Findings:
        if not isinstance(value, Register | Tensor):
            return
        if loop := self._written_by.pop(value.id, None):
            yield _lost_state(value, f"after the dynamic loop at {loop.location} wrote", line)
        for state in self._open:
            if value.id not in state.made and value.id not in state.written:
                state.read_first.setdefault(value.id, line)

    def _write(self, value: State) -> Findings:
        self._written_by.pop(value.id, None)
        carried = None
        for state in self._open:
            state.written.add(value.id)
            if line := state.read_first.pop(value.id, None):
                carried = state.loop, line
        if carried is not None:
            loop, line = carried
            when = f"after an earlier trip of the dynamic loop at {loop.location} wrote"
            yield _lost_state(value, when, line)

    def _hbm(self, each: Instruction, view: View, access: Access) -> Findings:
        tensor = view.tensor
        if each.has(Effect.BARRIER):
            self._stored_by.pop(tensor.id, None)
            return
        if not self._open:
            return
        loop = self._open[0].loop
        if access is not Access.READ:
            self._stored_by[tensor.id] = loop
        elif (writer := self._stored_by.get(tensor.id, loop)) is not loop:
            del self._stored_by[tensor.id]
            yield hazard(
                f"this reads {tensor}, which the dynamic loop at {writer.location} wrote, and one "
                "loop's stores may not have landed when the next loop reads; keep the data in "
                "SBUF, merge the loops, or make them two kernels",
                topic=Topic.UNFENCED_LOOPS,
            ).at(each.location)
        if self._lnc == 1 or not each.has(Effect.COLLECTIVE):
            return
        if (other := self._collective_buffers.setdefault(tensor.id, loop)) is not loop:
            yield hazard(
                f"{tensor} also serves a collective in the dynamic loop at {other.location}, "
                "which fails to compile at LNC2 (NCC_IESL012); give each loop its own buffers"
            ).at(each.location)


def _lost_state(value: State, when: str, line: Location) -> Finding:
    if isinstance(value, Register):
        what, remedy = "a register", "keep the value in an SBUF tile, and load it where it is used"
    else:
        what, remedy = str(value), "allocate the PSUM tile in the body, and add it to an SBUF tile"
    message = f"this uses {what} {when} it, but a loop keeps state only in SBUF and HBM; {remedy}"
    return hazard(message).at(line)


def cores_agree(program: Program) -> Findings:
    """Checks that both cores have the same dynamic loops, since they take each trip together."""
    if len(program.cores) == 1:
        return
    for first, second in itertools.zip_longest(*map(_loops_with_depth, program.cores)):
        if first is None or second is None:
            problem = f"only core {int(first is None)} has this dynamic loop"
        elif first[0] != second[0] or type(first[1]) is not type(second[1]):
            problem = f"core 1's dynamic loop at {second[1].location} does not match this one"
        elif (
            None not in (trips := [constant_trips(x[1]) for x in (first, second)])
            and trips[0] != trips[1]
        ):
            problem = f"this dynamic loop takes {trips[0]} trips on core 0 and {trips[1]} on core 1"
        else:
            continue
        yield hazard(
            f"{problem}, and cores whose loops differ fail to compile (NCC_IXGM002) or hang; "
            "give both the same loops, and split a static dimension between them"
        ).at((first or second)[1].location)
        return


def _loops_with_depth(block: Block, depth: int = 0) -> Iterator[tuple[int, DynamicLoop]]:
    for statement in block:
        if isinstance(statement, DynamicLoop):
            yield depth, statement
        for inner in statement.blocks:
            yield from _loops_with_depth(inner, depth + isinstance(statement, DynamicLoop))
