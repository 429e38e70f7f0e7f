"""Runs a graph of jobs on engines, in simulated time.

An engine is never idle while a job of its own could start, and of those that could, it takes the
earliest in source order. So later work moves ahead of work that is waiting, until memory is full.
"""

from __future__ import annotations

import collections
import dataclasses
import heapq
from collections.abc import Iterable, Sequence

Track = tuple[int, str]  # A core and one of its engines. The ring belongs to core 0.

_FINISH, _ARRIVE, _DISPATCH = range(3)  # The order of events at one time.


@dataclasses.dataclass(eq=False, slots=True)
class Job:
    """Holds `track` for `seconds`. With no track, it only stands for all that it follows."""

    track: Track | None = None
    seconds: float = 0.0
    order: int = 0
    start: float = 0.0
    waiting_for: int = 0
    followers: list[tuple[Job, float]] = dataclasses.field(default_factory=list)
    frees: tuple[MemoryPool, int, int] | None = None

    def follow(self, others: Iterable[Job | None], delay: float = 0.0) -> Job:
        for other in others:
            if other is not None and other is not self:
                other.followers.append((self, delay))
                self.waiting_for += 1
        return self


def after_both(first: Job | None, second: Job) -> Job:
    return second if first is None or first is second else Job().follow((first, second))


class MemoryPool:
    """SBUF or PSUM as a number of bytes, which tiles are given in source order."""

    def __init__(self, spare: int) -> None:
        self._spare = spare
        self._queue: collections.deque[tuple[Job, int, int]] = collections.deque()
        self._is_freed: list[bool] = []
        self._all_freed_up_to = 0

    def take(self, nbytes: int) -> Job:
        """A job that ends when there is room."""
        room = Job(waiting_for=1)
        self._queue.append((room, nbytes, len(self._is_freed)))
        return room

    def free_after(self, last_use: Job, nbytes: int) -> None:
        Job(frees=(self, nbytes, len(self._is_freed))).follow([last_use])
        self._is_freed.append(False)

    def free(self, nbytes: int, number: int) -> None:
        self._spare += nbytes
        self._is_freed[number] = True
        while self._all_freed_up_to < len(self._is_freed) and self._is_freed[self._all_freed_up_to]:
            self._all_freed_up_to += 1

    def admit(self) -> list[Job]:
        """A tile that no earlier one could make room for is let in: spills are not modelled."""
        admitted = []
        while self._queue:
            room, nbytes, dead_by_then = self._queue[0]
            if nbytes > self._spare and self._all_freed_up_to < dead_by_then:
                break
            self._queue.popleft()
            self._spare -= nbytes
            admitted.append(room)
        return admitted


def simulate(root: Job, jobs: Sequence[Job], pools: Iterable[MemoryPool]) -> None:
    """Sets the `start` of each of `jobs`, which have tracks and follow `root`."""
    for order, job in enumerate(jobs):
        job.order = order
    events: list[tuple[float, int, int]] = []
    queues: dict[Track | None, list[int]] = collections.defaultdict(list)
    claimed: set[Track | None] = set()

    def finish(ended: list[Job], now: float) -> None:
        while ended:
            job = ended.pop()
            if job.frees is not None:
                pool, nbytes, number = job.frees
                pool.free(nbytes, number)
                ended += pool.admit()
            for follower, delay in job.followers:
                follower.start = max(follower.start, now + delay)
                follower.waiting_for -= 1
                if follower.waiting_for == 0 and follower.track is None:
                    ended.append(follower)
                elif follower.waiting_for == 0:
                    heapq.heappush(events, (follower.start, _ARRIVE, follower.order))

    finish([root, *(room for pool in pools for room in pool.admit())], root.start)
    while events:
        now, kind, order = heapq.heappop(events)
        job = jobs[order]
        queue = queues[job.track]
        if kind == _FINISH:
            finish([job], now)
            heapq.heappush(events, (now, _DISPATCH, order))
        elif kind == _ARRIVE:
            heapq.heappush(queue, order)
            if job.track not in claimed:
                claimed.add(job.track)
                heapq.heappush(events, (now, _DISPATCH, order))
        elif queue:
            chosen = jobs[heapq.heappop(queue)]
            chosen.start = now
            heapq.heappush(events, (now + chosen.seconds, _FINISH, chosen.order))
        else:
            claimed.remove(job.track)
    assert not any(job.waiting_for for job in jobs)
