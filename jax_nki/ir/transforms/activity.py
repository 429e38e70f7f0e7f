"""Finds the tensors that lie between the inputs that vary and the outputs that are wanted."""

import collections
from collections.abc import Hashable, Iterable, Sequence

from jax_nki.ir.derivatives.linearization import float_type
from jax_nki.ir.dtypes import DType, float32
from jax_nki.ir.effects import Effect
from jax_nki.ir.kinds import Access
from jax_nki.ir.program import Program
from jax_nki.ir.statements import Instruction
from jax_nki.ir.transforms.rewriting import calls, meetings

Key = tuple[int, DType]  # A tensor's id, and the type of float that it may hold.
_Use = tuple[int, DType | None]
REGISTERS = -1  # Stands for all of them, since a float's bits can pass through one.
_ACCUMULATORS = -2  # Each engine's are at this id or below.


class Activity:
    """Which tensors may need a tangent. It ignores order, so it errs only by including more.

    Attributes:
      types: For each such tensor's id, the types of float under which it does.
      exchanges: The `id` of each instruction between cores or ranks that must move tangents.
    """

    def __init__(
        self, program: Program, varied: Sequence[bool], wanted: Sequence[bool] | None = None
    ) -> None:
        self._program = program
        groups: dict[Hashable, list[Instruction]] = collections.defaultdict(list)
        for block in program.cores:
            numbers = meetings(block)
            for call in calls(block):
                if not call.has(Effect.BARRIER):
                    groups[numbers.get(id(call), id(call))].append(call)
        flows = [_flow(group) for group in groups.values()]
        inputs = (x for x, has in zip(program.inputs, varied, strict=True) if has)
        types = _reached([(each.id, float_type(each.dtype)) for each in inputs], flows)
        outputs = zip(program.outputs, wanted or [True] * len(program.outputs), strict=True)
        useful = _reaching(
            [x.tensor.id for x, has in outputs if has and not x.dtype.is_integer], flows
        )
        self.types = {key: each for key, each in types.items() if key in useful}
        self.exchanges: set[int] = set()
        pending = [
            (groups[key], flow)
            for key, flow in zip(groups, flows, strict=True)
            if type(key) is tuple
        ]
        while found := [x for x in pending if any(key in self.types for key, _ in x[1][1])]:
            for group, (reads, writes) in found:  # All its operands then need tangents to move.
                self.exchanges.update(map(id, group))
                for key, dtype in reads + writes:
                    if dtype is not None and dtype not in self.types.setdefault(key, []):
                        self.types[key].append(dtype)
            pending = [each for each in pending if id(each[0][0]) not in self.exchanges]

    @property
    def inputs(self) -> list[bool]:
        return [self._has(each.id, each.dtype) for each in self._program.inputs]

    @property
    def outputs(self) -> list[bool]:
        return [self._has(each.tensor.id, each.dtype) for each in self._program.outputs]

    def _has(self, key: int, dtype: DType) -> bool:
        return not dtype.is_integer and bool(self.types.get(key))


_Flow = tuple[list[_Use], list[_Use]]  # What is read, and what is written.


def _flow(group: Iterable[Instruction]) -> _Flow:
    reads: list[_Use] = []
    writes: list[_Use] = []
    for call in group:
        for _, kind, view in call.operands():
            uses = reads if kind.access is Access.READ else writes
            uses.append((view.tensor.id, float_type(view.dtype)))
        if call.has(Effect.READS_ACCUMULATORS | Effect.RESETS_ACCUMULATORS):
            totals = _ACCUMULATORS - call.spec.engine.value, float32
            writes.append(totals)
            reads += [totals] * call.has(Effect.READS_ACCUMULATORS)
        if call.spec.name == "register_load":
            writes.append((REGISTERS, float32))
        elif call.spec.name == "register_store":
            reads.append((REGISTERS, None))
    return reads, writes


def _reached(seeds: Iterable[_Use], flows: Sequence[_Flow]) -> dict[int, list[DType]]:
    readers = collections.defaultdict(list)
    for reads, writes in flows:
        for key, dtype in reads:
            readers[key].append((dtype, writes))
    types: dict[int, list[DType]] = {}
    pending = [(key, dtype or float32) for key, dtype in seeds]
    while pending:
        key, held = pending.pop()
        if any(each is held for each in types.setdefault(key, [])):
            continue
        types[key].append(held)
        for seen_as, writes in readers[key]:
            pending += [(to, dtype) for to, dtype in writes if dtype is not None]
            if seen_as is not held:  # Its bits may be copied.
                pending += [(to, held) for to, _ in writes]
    return types


def _reaching(seeds: Iterable[int], flows: Sequence[_Flow]) -> set[int]:
    sources: dict[int, list[int]] = collections.defaultdict(list)
    for reads, writes in flows:
        for key, _ in writes:
            sources[key] += (source for source, _ in reads)
    found, pending = set(), list(seeds)
    while pending:
        if (key := pending.pop()) not in found:
            found.add(key)
            pending += sources[key]
    return found
