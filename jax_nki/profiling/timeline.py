"""One device's estimated timeline: each basic block's schedule, as often as it ran."""

import bisect
import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_nki.backends.cpu import Run
from jax_nki.ir.collector import collector_paused
from jax_nki.ir.errors import Location
from jax_nki.profiling.model import broadcasts, cost
from jax_nki.profiling.model.basic_blocks import basic_blocks
from jax_nki.profiling.model.events import Track
from jax_nki.profiling.model.scheduler import EngineSchedule, schedule

_SUMMARIES = 1000


class Line(NamedTuple):
    """The estimated time for which one source line kept one engine busy, over both cores."""

    file: str
    line: int
    engine: str
    executed: int
    seconds: float


class Slice(NamedTuple):
    """One instruction on its engine, or with no `location`, many that fill `share` of the time."""

    track: Track
    start: float
    seconds: float
    name: str
    location: Location | None = None
    share: float = 1.0


class _ProgramModel:
    """A program's basic blocks, paired across its cores, and their schedules."""

    def __init__(self, run: Run) -> None:
        self._target = run.program.target
        self._blocks = list(map(basic_blocks, run.program.cores, run.program.lifetimes))
        self._schedules: dict[tuple[int, tuple[int, ...]], EngineSchedule] = {}
        # For each core, where in the executor's code each block starts, and which one it is.
        self._starts: list[list[int]] = []
        self._numbers: list[list[int]] = []
        for core, cut in enumerate(self._blocks):
            where = {id(each): at for at, each in enumerate(run.code(core))}
            self._numbers.append([i for i, each in enumerate(cut) if each.steps])
            self._starts.append([where[id(x.steps[0].instruction)] for x in cut if x.steps])
        if not run.program.rewritten:  # Otherwise AWS's compiler is given the recording itself.
            for cut in self._blocks:
                cut[:] = [broadcasts.as_compiled(each, self._target.chip) for each in cut]

    def _schedule(self, number: int, cores: tuple[int, ...]) -> EngineSchedule:
        if (number, cores) not in self._schedules:
            by_core = {core: self._blocks[core][number] for core in cores}
            with collector_paused():
                self._schedules[number, cores] = schedule(by_core, self._target)
        return self._schedules[number, cores]

    def _visits(self, run: Run, core: int) -> Iterator[tuple[list[int], int]]:
        """The basic blocks that a core went through in a row, and how many times over."""
        starts, numbers = self._starts[core], self._numbers[core]
        for _, begin, end, repeat in run.ranges[run.ranges[:, 0] == core].tolist():
            first, last = bisect.bisect_left(starts, begin), bisect.bisect_left(starts, end)
            if first < last:
                yield numbers[first:last], repeat

    def passes(self, run: Run) -> Iterator[tuple[list[EngineSchedule], int]]:
        """Schedules that ran in a row, and how many times over.

        The cores go through a block together as often as both ran it. What only the second core
        ran comes last.
        """
        second: collections.Counter[int] = collections.Counter()
        if len(self._blocks) > 1:
            for numbers, repeat in self._visits(run, 1):
                for number in numbers:
                    second[number] += repeat
        for numbers, repeat in self._visits(run, 0):
            while repeat:
                shared = [number for number in numbers if second[number]]
                times = min([repeat, *(second[number] for number in shared)])
                yield [self._schedule(n, (0, 1) if second[n] else (0,)) for n in numbers], times
                for number in shared:
                    second[number] -= times
                repeat -= times
        for number, repeat in second.items():
            if repeat:
                yield [self._schedule(number, (1,))], repeat


@dataclasses.dataclass(eq=False)
class Timeline:
    """The kernel calls of one device, one after another."""

    runs: Sequence[Run]

    @functools.cached_property
    def _models(self) -> dict[int, _ProgramModel]:
        examples = {id(run.program): run for run in self.runs}
        return {key: _ProgramModel(run) for key, run in examples.items()}

    def _passes(self, run: Run) -> Iterator[tuple[list[EngineSchedule], int]]:
        return self._models[id(run.program)].passes(run)

    @functools.cached_property
    def _times(self) -> dict[EngineSchedule, int]:
        times: dict[EngineSchedule, int] = collections.defaultdict(int)
        for schedules, repeat in itertools.chain.from_iterable(map(self._passes, self.runs)):
            for each in schedules:
                times[each] += repeat
        return times

    @functools.cached_property
    def seconds(self) -> float:
        return sum((times * each.seconds for each, times in self._times.items()), 0.0)

    @functools.cached_property
    def busy(self) -> dict[Track, float]:
        """For each track that was used, by core and then in the order of `cost.ENGINES`."""
        busy = _total_busy(self._times)
        order = sorted(busy, key=lambda track: (track[0], cost.ENGINES.index(track[1])))
        return {track: busy[track] for track in order}

    @property
    def busy_by_engine(self) -> dict[str, float]:
        """Each engine's busy time, on the core where that is longer."""
        busy = dict.fromkeys(cost.ENGINES, 0.0)
        for (_, engine), seconds in self.busy.items():
            busy[engine] = max(busy[engine], seconds)
        return busy

    @property
    def bound(self) -> str | None:
        if not self.seconds:
            return None
        engine, seconds = max(self.busy_by_engine.items(), key=lambda item: item[1])
        return engine if 2 * seconds >= self.seconds else "latency"

    @functools.cached_property
    def lines(self) -> tuple[Line, ...]:
        totals: dict[tuple[Location, str], tuple[int, float]] = {}
        for each, times in self._times.items():
            for (_, engine), _, seconds, _, location in each.slots:
                executed, so_far = totals.get((location, engine), (0, 0.0))
                totals[location, engine] = executed + times, so_far + times * seconds
        lines = (Line(*at, engine, *total) for (at, engine), total in totals.items())
        return tuple(sorted(lines, key=lambda line: -line.seconds))

    def calls(self) -> Iterator[tuple[str, float, float]]:
        """The name, start and length of each kernel call."""
        now = 0.0
        for run in self.runs:
            seconds = sum(n * each.seconds for row, n in self._passes(run) for each in row)
            yield run.program.name, now, seconds
            now += seconds

    def slices(self, limit: int) -> Iterator[Slice]:
        """Every instruction when it first runs, and its repeats until there are `limit` of those.

        Later repeats are summarised, in about a thousand windows.
        """
        seen: set[EngineSchedule] = set()
        summary = _Summary(0.0)
        for row, repeat in itertools.chain.from_iterable(map(self._passes, self.runs)):
            while repeat and (limit > 0 or not seen.issuperset(row)):
                yield from summary.close()
                now = summary.end
                for each in row:
                    for track, start, seconds, name, location in each.slots:
                        yield Slice(track, now + start, seconds, name, location)
                    limit -= len(each.slots) * (each in seen)
                    now += each.seconds
                seen.update(row)
                summary, repeat = _Summary(now), repeat - 1
            summary.add(row, repeat)
            if summary.end - summary.start > self.seconds / _SUMMARIES:
                yield from summary.close()
                summary = _Summary(summary.end)
        yield from summary.close()


class _Summary:
    """A span of time that is shown as one slice for each track."""

    def __init__(self, start: float) -> None:
        self.start = self.end = start
        self._times: dict[EngineSchedule, int] = collections.defaultdict(int)

    def add(self, row: Sequence[EngineSchedule], repeat: int) -> None:
        for each in row if repeat else ():
            self._times[each] += repeat
            self.end += repeat * each.seconds

    def close(self) -> Iterator[Slice]:
        length = self.end - self.start
        for track, busy in _total_busy(self._times).items() if length else ():
            share = busy / length
            yield Slice(track, self.start, length, f"repeats, {share:.0%} busy", share=share)


def _total_busy(times: dict[EngineSchedule, int]) -> dict[Track, float]:
    busy: dict[Track, float] = collections.defaultdict(float)
    for each, repeat in times.items():
        for track, seconds in each.busy.items():
            busy[track] += repeat * seconds
    return busy
