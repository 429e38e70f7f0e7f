"""Finds the parts of a core's code that threads can run side by side, with no change in effect.

An unrolled kernel is mostly a series of tasks, such as "load, compute, store", that pass no
tile to one another. Each thread has its own copy of the tiles that stay within tasks. Successive
tasks form a parallel region as long as none touches what another writes.
"""

import bisect
import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jax_nki.backends.cpu.footprints import Footprint
from jax_nki.ir import enums
from jax_nki.ir.effects import KEEPS_DESTINATION, Effect
from jax_nki.ir.kinds import Access
from jax_nki.ir.liveness import Lifetime
from jax_nki.ir.program import Program
from jax_nki.ir.statements import Allocate, Block, Instruction, walk
from jax_nki.ir.values import View

# Waking a thread takes about as long as moving this many bytes.
WORTHWHILE_BYTES = 1 << 20
_MAX_TASKS = 128  # In a region. Each is compared with all the others.
_ENOUGH_TASKS = 16  # As many as there can be threads.
_ACCUMULATORS = Effect.READS_ACCUMULATORS | Effect.RESETS_ACCUMULATORS
# The only effects that may run on another thread. Any other, even a new one, keeps its order.
_THREAD_SAFE = KEEPS_DESTINATION | Effect.AUTO_ACCUMULATE | _ACCUMULATORS
# Both cores of a `vmap` lane run on one thread, so they may also wait for each other.
_LANE_SAFE = _THREAD_SAFE | Effect.BARRIER | Effect.CORE_EXCHANGE

Positions = tuple[int, int]  # Positions in `walk(block)`, both included.


class ParallelRegion(NamedTuple):
    starts: tuple[int, ...]  # The position of each task's first instruction.
    last: int


@dataclasses.dataclass
class ParallelPlan:
    """The regions of one core, and the ids of the tiles that each thread has to itself."""

    regions: list[ParallelRegion] = dataclasses.field(default_factory=list)
    private: frozenset[int] = frozenset()

    def extend_shared_lifetimes(self, lifetimes: dict[int, Lifetime]) -> dict[int, Lifetime]:
        """The lifetimes, with each shared tensor that a region touches live throughout it."""
        starts = [region.starts[0] for region in self.regions]

        def around(position: int) -> Positions:
            i = bisect.bisect(starts, position) - 1
            is_inside = i >= 0 and position <= self.regions[i].last
            return (starts[i], self.regions[i].last) if is_inside else (position, position)

        return lifetimes | {
            key: dataclasses.replace(life, first=around(life.first)[0], last=around(life.last)[1])
            for key, life in lifetimes.items()
            if self.regions and key not in self.private
        }


def has_independent_lanes(program: Program) -> bool:
    """Whether the lanes of a `vmap` may run in any order."""
    return all(call.effects in _LANE_SAFE for call in program.instructions())


def find(block: Block, auto_accumulated: set[int]) -> ParallelPlan:
    """Plans one core. `auto_accumulated` is the result of `memory_plan.auto_accumulate_tiles`."""
    code = _StraightLineCode(block, auto_accumulated)
    if code.total_bytes < WORTHWHILE_BYTES or code.leaks_accumulators:
        return ParallelPlan()
    starts = code.task_starts()
    private = code.private_tiles(starts)
    regions = list(_parallel_regions(code.tasks(starts, private)))
    return ParallelPlan(regions, private) if regions else ParallelPlan()


def _may_run_in_parallel(call: Instruction) -> bool:
    """Whether all that it changes is memory, and its engine's accumulators."""
    sets_register = any(how is not Access.READ for _, how in call.registers())
    return call.effects in _THREAD_SAFE and not sets_register


class _Call(NamedTuple):
    position: int
    is_adjacent: bool  # Only allocations separate it from the previous `_Call`.
    accesses: list[tuple[View, Access]]
    nbytes: int


@dataclasses.dataclass
class _Task:
    start: int
    is_adjacent: bool
    last: int = 0
    nbytes: int = 0
    footprint: Footprint = dataclasses.field(default_factory=Footprint)


class _StraightLineCode:
    """The thread-safe instructions outside loops and branches, and the data flow among them."""

    def __init__(self, block: Block, auto_accumulated: set[int]) -> None:
        self.total_bytes = 0
        self.leaks_accumulators = False
        self._steps: list[_Call] = []
        self._auto_accumulated = auto_accumulated
        self._written: set[int] = set()
        self._pinned: set[int] = set()  # Touched by other instructions too.
        self._dependences: list[Positions] = []  # From a write to a read; no task starts between.
        self._unread: dict[int, int] = {}
        # For each tile, from each write of all of it to the last use before the next.
        self._values: dict[int, list[list[int]]] = collections.defaultdict(list)
        self._resets: dict[enums.engine, tuple[int, int]] = {}  # Where, and of how many rows.

        position, is_adjacent = -1, False
        for statement in block:
            position += 1
            if isinstance(statement, Instruction) and _may_run_in_parallel(statement):
                self._add(statement, position, is_adjacent)
                is_adjacent = True
            elif not isinstance(statement, Allocate):
                inside = list(walk([statement]))
                self._pin(each for each in inside if isinstance(each, Instruction))
                position, is_adjacent = position + len(inside) - 1, False

    def _pin(self, calls: Iterable[Instruction]) -> None:
        self._unread.clear()
        self._resets.clear()
        for call in calls:
            self._pinned.update(view.tensor.id for view, _ in call.accesses)
            self.leaks_accumulators |= call.has(Effect.READS_ACCUMULATORS)

    def _add(self, call: Instruction, position: int, is_adjacent: bool) -> None:
        accesses, nbytes = call.accesses, 0
        for view, how in accesses:
            nbytes += view.nbytes
            if how is not Access.WRITE and view.tensor.on_chip:
                self._use(view.tensor.id, position, is_new=False)
                if (since := self._unread.pop(view.tensor.id, None)) is not None:
                    self._dependences.append((since, position))
        for view, how in accesses:
            key = view.tensor.id
            if how is not Access.READ:
                self._written.add(key)
                if view.tensor.on_chip:
                    overwrites = how is Access.WRITE and view.is_whole
                    self._use(key, position, overwrites and key not in self._auto_accumulated)
                    self._unread.setdefault(key, position)
        self._steps.append(_Call(position, is_adjacent, accesses, nbytes))
        self.total_bytes += nbytes
        self._accumulate(call, position)

    def _use(self, key: int, position: int, is_new: bool) -> None:
        values = self._values[key]
        if not values or (is_new and values[-1][1] < position):
            values.append([position, position])
        values[-1][1] = position

    def _accumulate(self, call: Instruction, position: int) -> None:
        """A thread has its own accumulators, so a reduction must stay within one task."""
        engine = call.spec.engine
        if call.has(Effect.READS_ACCUMULATORS):
            since, rows = self._resets.get(engine, (position, 0))
            self.leaks_accumulators |= rows < call.view("dst").rows
            self._dependences.append((since, position))
        elif call.has(Effect.RESETS_ACCUMULATORS):
            self._resets[engine] = position, call.view("dst").rows

    def task_starts(self) -> list[int]:
        changes = [0] * (self._steps[-1].position + 2)
        for first, last in self._dependences:
            changes[first + 1] += 1
            changes[last + 1] -= 1
        dependences = list(itertools.accumulate(changes))
        cuts = [s.position for s in self._steps if s.is_adjacent and not dependences[s.position]]
        # A value that tasks share makes them wait for its writer, so prefer fewer, longer ones.
        spans = (span for values in self._values.values() for span in values)
        for first, last in sorted(spans, key=lambda span: span[1] - span[0]):
            low, high = bisect.bisect(cuts, first), bisect.bisect(cuts, last)
            if high - low == 1 or len(cuts) - (high - low) >= _ENOUGH_TASKS:
                del cuts[low:high]
        return sorted(cuts + [step.position for step in self._steps if not step.is_adjacent])

    def private_tiles(self, starts: Sequence[int]) -> frozenset[int]:
        return frozenset(
            key
            for key, values in self._values.items()
            if key not in self._pinned
            and all(bisect.bisect(starts, a) == bisect.bisect(starts, b) for a, b in values)
        )

    def tasks(self, starts: Sequence[int], private: frozenset[int]) -> list[_Task]:
        beginnings, contested = set(starts), self._written - private
        tasks: list[_Task] = []
        for position, is_adjacent, accesses, nbytes in self._steps:
            if position in beginnings:
                tasks.append(_Task(position, is_adjacent))
            task = tasks[-1]
            task.last = position
            task.nbytes += nbytes
            for view, how in accesses:
                if view.tensor.id in contested:
                    task.footprint.add(view, is_write=how is not Access.READ)
        return tasks


def _parallel_regions(tasks: Iterable[_Task]) -> Iterator[ParallelRegion]:
    groups: list[list[_Task]] = []
    for task in tasks:
        if (
            not task.is_adjacent
            or len(groups[-1]) == _MAX_TASKS
            or any(task.footprint.conflicts(other.footprint) for other in groups[-1])
        ):
            groups.append([])
        groups[-1].append(task)
    for group in groups:
        sizes = [task.nbytes for task in group]
        if len(group) > 1 and sum(sizes) - max(sizes) >= WORTHWHILE_BYTES:
            yield ParallelRegion(tuple(task.start for task in group), group[-1].last)
