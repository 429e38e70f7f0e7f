"""Turns the instructions of one stretch into tasks, and so into times on the engines."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jax_nki.ir.chips import PSUM_BYTES, Target
from jax_nki.ir.effects import SYNCHRONIZES_CORES, Effect
from jax_nki.ir.enums import PSUM, SBUF, SHARED_HBM
from jax_nki.ir.errors import Location
from jax_nki.ir.kinds import Access
from jax_nki.ir.statements import Instruction
from jax_nki.ir.values import Register, View
from jax_nki.profiling.model import cost
from jax_nki.profiling.model.basic_blocks import Step, Stretch, footprint
from jax_nki.profiling.model.dependences import Dependences
from jax_nki.profiling.model.tasks import Pool, Task, Track, both, simulate


class Slot(NamedTuple):
    """An engine's time on one instruction."""

    track: Track
    start: float
    seconds: float
    name: str
    location: Location


@dataclasses.dataclass(eq=False)
class Schedule:
    slots: list[Slot]

    @functools.cached_property
    def seconds(self) -> float:
        return max((slot.start + slot.seconds for slot in self.slots), default=0.0)

    @functools.cached_property
    def busy(self) -> dict[Track, float]:
        totals: dict[Track, float] = collections.defaultdict(float)
        for slot in self.slots:
            totals[slot.track] += slot.seconds
        return totals


def schedule(by_core: Mapping[int, Stretch], target: Target) -> Schedule:
    """One run of a stretch on each of some cores, which wait for each other where they meet."""
    slots = [
        Slot((core, cost.LOOP), 0.0, cost.TRIP_SECONDS, "trip", stretch.loop.location)
        for core, stretch in by_core.items()
        if stretch.loop is not None
    ]
    graph = _Graph(Task(start=cost.TRIP_SECONDS if slots else 0.0))
    for core, stretch in by_core.items():
        _Core(core, stretch, target, graph).add_tasks()
    simulate(graph.root, [task for task, _, _ in graph.calls], graph.pools)
    for task, track, call in graph.calls:
        slots.append(Slot(track, task.start, task.seconds, call.spec.name, call.location))
    return Schedule(slots)


@dataclasses.dataclass
class _Graph:
    """The tasks of both cores.

    Attributes:
      meetings: For each call that the first core makes with the second, a task that ends when
        both are ready, and the call's own.
    """

    root: Task
    calls: list[tuple[Task, Track, Instruction]] = dataclasses.field(default_factory=list)
    pools: list[Pool] = dataclasses.field(default_factory=list)
    meetings: list[tuple[Task, Task]] = dataclasses.field(default_factory=list)


class _Core:
    def __init__(self, number: int, stretch: Stretch, target: Target, graph: _Graph) -> None:
        self._number, self._steps, self._target, self._graph = number, stretch.steps, target, graph
        sizes = {SBUF: target.chip.sbuf_bytes, PSUM: PSUM_BYTES}
        self._pools = {space: Pool(size - stretch.held[space]) for space, size in sizes.items()}
        graph.pools += self._pools.values()
        self._meetings = iter(list(graph.meetings))
        self._dependences = Dependences()
        self._room: dict[int, Task] = {}
        self._uses: dict[int, Task] = {}

    def add_tasks(self) -> None:
        calls = [step.instruction for step in self._steps]
        accesses = [list(_accesses(call)) for call in calls]
        changing = {
            value.tensor.id
            for each in accesses
            for value, access in each
            if access is not Access.READ and isinstance(value, View)
        }
        timings = _balanced(calls, self._target)
        for step, timing, each in zip(self._steps, timings, accesses, strict=True):
            self._add(step, timing, each, changing)

    def _add(
        self,
        step: Step,
        timing: cost.Timing,
        accesses: Sequence[tuple[View | Register, Access]],
        changing: set[int],
    ) -> None:
        for tile in step.taken:
            self._room[tile.id] = self._pools[tile.space].take(footprint(tile))
        needs: set[Task | None] = {self._graph.root}
        overwrites: set[Task | None] = set()
        parts, tiles = [], set()
        for value, access in accesses:
            if isinstance(value, View):
                if value.tensor.on_chip:
                    tiles.add(value.tensor.id)
                    needs.add(self._room.get(value.tensor.id))
                if value.tensor.id not in changing and value.tensor.address is None:
                    continue
            part = self._dependences.part(value)
            parts.append((part, access))
            # Matmuls into one tile follow each other down the pipeline, like any two writes.
            accumulates = access is Access.UPDATE and timing.engine == cost.TENSOR
            writers = overwrites if access is Access.WRITE or accumulates else needs
            writers.update([each.written for each in part.neighbours])
            if access is not Access.READ:
                needs.update([each.read for each in part.neighbours])
        task = self._task(step.instruction, timing, needs, overwrites)
        for part, access in parts:
            if access is Access.READ:
                part.read = both(part.read, task)
            else:
                part.written, part.read = task, None
        for key in tiles:
            self._uses[key] = both(self._uses.get(key), task)
        for tile in step.freed:
            last_use = self._uses.pop(tile.id, self._graph.root)
            self._pools[tile.space].free_after(last_use, footprint(tile))
            self._dependences.forget(tile.id)

    def _task(
        self,
        call: Instruction,
        timing: cost.Timing,
        needs: set[Task | None],
        overwrites: set[Task | None],
    ) -> Task:
        track = (0 if timing.engine == cost.RING else self._number, timing.engine)
        task = Task(track, timing.seconds)
        if call.has(SYNCHRONIZES_CORES):
            ready, first = next(self._meetings, (Task(), task))
            ready.follow(needs | overwrites)
            if first is task:
                self._graph.meetings.append((ready, task))
            elif _is_one_for_both(call):
                return first
            needs, overwrites = {ready}, set()
        self._graph.calls.append((task, track, call))
        return task.follow(needs, timing.latency).follow(overwrites)


def _balanced(calls: Sequence[Instruction], target: Target) -> Iterator[cost.Timing]:
    """Gives each call that has a choice of engine to the one that it leaves less loaded."""
    choices = [cost.timings(call, call.work(), target) for call in calls]
    load = dict.fromkeys(cost.ENGINES, 0.0)
    for only, *others in choices:
        load[only.engine] += 0.0 if others else only.seconds
    for chosen, *others in choices:
        if others:
            chosen = min(chosen, *others, key=lambda each: load[each.engine] + each.seconds)
            load[chosen.engine] += chosen.seconds
        yield chosen


def _is_one_for_both(call: Instruction) -> bool:
    """Returns whether `call` is a collective that the two cores carry out once between them."""
    return call.has(Effect.COLLECTIVE) and all(x.space is SHARED_HBM for *_, x in call.operands())


def _accesses(call: Instruction) -> Iterator[tuple[View | Register, Access]]:
    if call.has(Effect.BARRIER):  # It brings in all that the other core wrote.
        yield from ((view.tensor.whole(), Access.UPDATE) for _, _, view in call.operands())
    else:
        yield from call.accesses
        yield from call.registers()
