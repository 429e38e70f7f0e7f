"""Turns the instructions of one basic block into jobs, and so into times on the engines."""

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
from jax_nki.profiling.model.basic_blocks import BasicBlock, LiveInstruction, occupied_bytes
from jax_nki.profiling.model.cost import Timing
from jax_nki.profiling.model.dependences import Dependences
from jax_nki.profiling.model.events import Job, MemoryPool, Track, after_both, simulate

_Jobs = set[Job | None]
_Use = tuple[View | Register, Access]


class Slot(NamedTuple):
    """An engine's time on one instruction."""

    track: Track
    start: float
    seconds: float
    name: str
    location: Location


@dataclasses.dataclass(eq=False)
class EngineSchedule:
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


def schedule(by_core: Mapping[int, BasicBlock], target: Target) -> EngineSchedule:
    """One run of a block on each of some cores, which wait for each other where they meet."""
    slots = [
        Slot((core, cost.LOOP), 0.0, cost.TRIP_SECONDS, "trip", block.loop.location)
        for core, block in by_core.items()
        if block.loop is not None
    ]
    graph = _JobGraph(Job(start=cost.TRIP_SECONDS if slots else 0.0))
    for core, block in by_core.items():
        _CoreBuilder(core, block, target, graph).add_jobs()
    simulate(graph.root, [job for job, _, _ in graph.calls], graph.pools)
    for job, track, call in graph.calls:
        slots.append(Slot(track, job.start, job.seconds, call.spec.name, call.location))
    return EngineSchedule(slots)


@dataclasses.dataclass
class _JobGraph:
    """The jobs of both cores.

    Attributes:
      rendezvous: For each call that the first core makes with the second, a job that ends when
        both are ready, and the call's own.
    """

    root: Job
    calls: list[tuple[Job, Track, Instruction]] = dataclasses.field(default_factory=list)
    pools: list[MemoryPool] = dataclasses.field(default_factory=list)
    rendezvous: list[tuple[Job, Job]] = dataclasses.field(default_factory=list)


class _CoreBuilder:
    def __init__(self, number: int, block: BasicBlock, target: Target, graph: _JobGraph) -> None:
        self._number, self._steps, self._target, self._graph = number, block.steps, target, graph
        sizes = {SBUF: target.chip.sbuf_bytes, PSUM: PSUM_BYTES}
        self._pools = {space: MemoryPool(size - block.held[space]) for space, size in sizes.items()}
        graph.pools += self._pools.values()
        self._rendezvous = iter(list(graph.rendezvous))
        self._dependences = Dependences()
        self._room: dict[int, Job] = {}
        self._uses: dict[int, Job] = {}

    def add_jobs(self) -> None:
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
        self, step: LiveInstruction, timing: Timing, accesses: list[_Use], changing: set[int]
    ) -> None:
        for tile in step.allocated:
            self._room[tile.id] = self._pools[tile.space].take(occupied_bytes(tile))
        needs: _Jobs = {self._graph.root}
        overwrites: _Jobs = set()
        histories, tiles = [], set()
        for value, access in accesses:
            if isinstance(value, View):
                if value.tensor.on_chip:
                    tiles.add(value.tensor.id)
                    needs.add(self._room.get(value.tensor.id))
                if value.tensor.id not in changing and value.tensor.address is None:
                    continue
            history = self._dependences.history(value)
            histories.append((history, access))
            # Matmuls into one tile follow each other down the pipeline, like any two writes.
            accumulates = access is Access.UPDATE and timing.engine == cost.TENSOR
            writers = overwrites if access is Access.WRITE or accumulates else needs
            writers.update([each.written for each in history.neighbours])
            if access is not Access.READ:
                needs.update([each.read for each in history.neighbours])
        job = self._job(step.instruction, timing, needs, overwrites)
        for history, access in histories:
            if access is Access.READ:
                history.read = after_both(history.read, job)
            else:
                history.written, history.read = job, None
        for key in tiles:
            self._uses[key] = after_both(self._uses.get(key), job)
        for tile in step.freed:
            last_use = self._uses.pop(tile.id, self._graph.root)
            self._pools[tile.space].free_after(last_use, occupied_bytes(tile))
            self._dependences.forget(tile.id)

    def _job(self, call: Instruction, timing: Timing, needs: _Jobs, overwrites: _Jobs) -> Job:
        track = (0 if timing.engine == cost.RING else self._number, timing.engine)
        job = Job(track, timing.seconds)
        if call.has(SYNCHRONIZES_CORES):
            ready, first = next(self._rendezvous, (Job(), job))
            ready.follow(needs | overwrites)
            if first is job:
                self._graph.rendezvous.append((ready, job))
            elif _is_shared_collective(call):
                return first
            needs, overwrites = {ready}, set()
        self._graph.calls.append((job, track, call))
        return job.follow(needs, timing.latency).follow(overwrites)


def _balanced(calls: Sequence[Instruction], target: Target) -> Iterator[Timing]:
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


def _is_shared_collective(call: Instruction) -> bool:
    """Returns whether `call` is a collective that the two cores carry out once between them."""
    return call.has(Effect.COLLECTIVE) and all(x.space is SHARED_HBM for *_, x in call.operands())


def _accesses(call: Instruction) -> Iterator[_Use]:
    if call.has(Effect.BARRIER):  # It brings in all that the other core wrote.
        yield from ((view.tensor.whole(), Access.UPDATE) for _, _, view in call.operands())
    else:
        yield from call.accesses
        yield from call.registers()
