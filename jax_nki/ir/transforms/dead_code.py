"""Removes what no output depends on, element by element, and the copies that can be saved."""

from collections.abc import Hashable, Sequence

from jax_nki.ir import views
from jax_nki.ir.dtypes import float32
from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import SBUF, SHARED_HBM, engine
from jax_nki.ir.kinds import Access
from jax_nki.ir.regions import EVERYWHERE, Areas, region
from jax_nki.ir.statements import Allocate, Block, IfElse, Instruction, Statement, WhileLoop
from jax_nki.ir.transforms import rewriting
from jax_nki.ir.values import Register, View

_GENERATORS = "generators"  # The key under which the random state is live.
_REDIRECTABLE = ("tensor_copy", "tensor_tensor", "tensor_scalar", "activation", "tensor_reduce")


def without_dead_code(blocks: Sequence[Block], outputs: Sequence[View]) -> list[Block]:
    """The cores keep the same loops and exchanges, and whatever the other reads in shared HBM."""
    sweeps = [_Sweep(block, outputs) for block in blocks]
    for sweep, other in zip(sweeps, sweeps[::-1], strict=True) if len(sweeps) > 1 else ():
        sweep.learn(other)
    results = [each.run() for each in sweeps]
    while len(sweeps) > 1 and any(stale := [a.learn(b) for a, b in (sweeps, sweeps[::-1])]):
        results = [
            x.run() if is_stale else old
            for x, is_stale, old in zip(sweeps, stale, results, strict=True)
        ]
    return results


class _Sweep:
    """Goes backward over one core's block.

    Attributes:
      met: The loops and exchanges that are kept, as `meetings` numbers them.
      shared_reads: What the statements that are kept read in shared HBM.
    """

    def __init__(self, block: Block, outputs: Sequence[View]) -> None:
        self._block, self._outputs, self._meetings = block, outputs, rewriting.meetings(block)
        self._stored = {
            x.tensor.id for call in rewriting.calls(block) for x in rewriting.written(call)
        }
        self._read_by_other, self._used = Areas(), set[int]()
        self.met: set[Hashable] = set()
        self.shared_reads = Areas()
        returned = {view.tensor.id for view in outputs}
        for call in rewriting.calls(block[-4 * len(outputs) :]):  # Knowing these saves a sweep.
            if any(view.tensor.id in returned for view in rewriting.written(call)):
                self._update(call, Areas())

    def run(self) -> Block:
        return self._sweep(self._block, Areas({x.tensor.id: EVERYWHERE for x in self._outputs}))

    def learn(self, other: "_Sweep") -> bool:
        """Takes on what the other core needs, and returns whether any of that is new."""
        before = len(self.met), Areas(self._read_by_other)
        self.met |= other.met
        self._read_by_other.join(
            Areas({k: x for k, x in other.shared_reads.items() if k in self._stored})
        )
        return before != (len(self.met), self._read_by_other)

    def _sweep(self, block: Block, live: Areas) -> Block:
        kept: Block = []
        copy_at = None  # The place of the call just kept, if it copies a tile that is then dead.
        for each in reversed(block):
            if type(each) is Instruction:
                if not self._is_needed(each, live):
                    continue
                if copy_at is not None and (merged := _into_destination(each, kept[copy_at])):
                    kept[copy_at], copy_at = merged, None
                else:
                    is_copy = each.spec.name == "tensor_copy"
                    copy_at = (
                        len(kept) if is_copy and not live[each.view("src").tensor.id] else None
                    )
                    kept.append(each)
                self._update(each, live)
            elif type(each) is Allocate:
                if each.tensor.on_chip:
                    live.pop(each.tensor.id, None)
                if each.tensor.id in self._used:
                    kept.append(each)
            elif (swept := self._region(each, live)) is not None:
                kept.append(swept)
                copy_at = None
        kept.reverse()
        return kept

    def _is_needed(self, call: Instruction, live: Areas) -> bool:
        for view, access in call.accesses:
            key = view.tensor.id
            if access is not Access.READ and (key in live or key in self._read_by_other):
                reached = region(view)
                if live[key].overlaps(reached) or self._read_by_other[key].overlaps(reached):
                    return True
        if (
            call.effects is Effect.NONE
            and call.result is None
            and type(call.arguments.get("dst")) is not Register
        ):
            return False
        return (
            call.has(Effect.BARRIER)
            or (call.result is not None and call.result.id in self._used)  # It is only assigned.
            or self._meetings.get(id(call)) in self.met
            or (call.has(Effect.HIDDEN_STATE) and _GENERATORS in live)
            or any(x.id in live for x, access in call.registers() if access is Access.WRITE)
        )

    def _update(self, call: Instruction, live: Areas) -> None:
        """Turns what is live after the call into what is live before it."""
        adds = call.has(Effect.AUTO_ACCUMULATE)
        for view, access in call.accesses:
            self._used.add(key := view.tensor.id)
            if access is Access.WRITE and not adds and key in live:
                live[key] -= region(view)
        for view, access in call.accesses if not call.has(Effect.BARRIER) else ():
            if access is Access.READ:  # What an update leaves or adds to stays live by itself.
                live[view.tensor.id] += (reached := region(view))
                if view.space is SHARED_HBM:
                    self.shared_reads[view.tensor.id] += reached
        if call.spec.engine is engine.sync or any(view.index for view, _ in call.accesses):
            self._update_registers(call, live)
        if call.has(Effect.HIDDEN_STATE):
            live[_GENERATORS] = EVERYWHERE
        if id(call) in self._meetings:
            self.met.add(self._meetings[id(call)])

    def _update_registers(self, call: Instruction, live: Areas) -> None:
        registers = list(call.registers())
        self._used.update(register.id for register, _ in registers if register is not call.result)
        for register, access in registers:
            if access is Access.WRITE:
                live.pop(register.id, None)
        live.update((x.id, EVERYWHERE) for x, access in registers if access is Access.READ)

    def _region(self, statement: Statement, live: Areas) -> Statement | None:
        is_kept = self._meetings.get(id(statement)) in self.met
        while True:
            start, blocks = Areas(live), []
            for inner in statement.blocks:
                inside = Areas(start)
                condition = statement.next_condition if isinstance(statement, WhileLoop) else None
                if is_kept and isinstance(condition, Register):
                    inside[condition.id] = EVERYWHERE
                blocks.append(self._sweep(inner, inside))
                live.join(inside)
            was_kept, is_kept = is_kept, is_kept or any(any(rewriting.calls(x)) for x in blocks)
            if isinstance(statement, IfElse) or (live == start and is_kept == was_kept):
                break
        if not is_kept:
            return None
        if id(statement) in self._meetings:
            self.met.add(self._meetings[id(statement)])
        live.update((each.id, EVERYWHERE) for each in rewriting.controls(statement))
        return rewriting.with_blocks(statement, blocks)


def _into_destination(producer: Instruction, copy: Statement) -> Instruction | None:
    """Makes an instruction write straight to where the next one copies its whole result."""
    assert isinstance(copy, Instruction)
    dst, src = copy.view("dst"), copy.view("src")
    if (
        producer.spec.name not in _REDIRECTABLE
        or producer.effects is not Effect.NONE
        or producer.view("dst") != src
        or not (src.is_whole and src.dtype is float32 and dst.dtype.family == "float")
        or dst.space is not SBUF
        or dst.index is not None
        or dst.first_partition
        or not views.is_injective(dst.shape, dst.strides)
    ):
        return None
    for view, access in producer.accesses:
        if access is Access.READ and view.tensor is dst.tensor and view != dst:
            return None
    return rewriting.with_operands(producer, lambda view: view, dst=dst)
