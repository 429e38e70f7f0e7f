"""Runs a graph of tasks on engines, in simulated time.

An engine is never idle while a task of its own could start, and of those that could, it takes the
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
class Task:
    """Holds `track` for `seconds`. With no track, it only stands for all that it follows."""

    track: Track | None = None
    seconds: float = 0.0
    order: int = 0
    start: float = 0.0
    waiting_for: int = 0
    followers: list[tuple[Task, float]] = dataclasses.field(default_factory=list)
    frees: tuple[Pool, int, int] | None = None

    def follow(self, others: Iterable[Task | None], delay: float = 0.0) -> Task:
        for other in others:
            if other is not None and other is not self:
                other.followers.append((self, delay))
                self.waiting_for += 1
        return self


def both(first: Task | None, second: Task) -> Task:
    return second if first is None or first is second else Task().follow((first, second))


class Pool:
    """SBUF or PSUM as a number of bytes, which tiles are given in source order."""

    def __init__(self, spare: int) -> None:
        self._spare = spare
        self._queue: collections.deque[tuple[Task, int, int]] = collections.deque()
        self._is_freed: list[bool] = []
        self._all_freed_up_to = 0

    def take(self, nbytes: int) -> Task:
        """A task that ends when there is room."""
        room = Task(waiting_for=1)
        self._queue.append((room, nbytes, len(self._is_freed)))
        return room

    def free_after(self, last_use: Task, nbytes: int) -> None:
        Task(frees=(self, nbytes, len(self._is_freed))).follow([last_use])
        self._is_freed.append(False)

    def free(self, nbytes: int, number: int) -> None:
        self._spare += nbytes
        self._is_freed[number] = True
        while self._all_freed_up_to < len(self._is_freed) and self._is_freed[self._all_freed_up_to]:
            self._all_freed_up_to += 1

    def admit(self) -> list[Task]:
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


def simulate(root: Task, tasks: Sequence[Task], pools: Iterable[Pool]) -> None:
    """Sets the `start` of each of `tasks`, which have tracks and follow `root`."""
    for order, task in enumerate(tasks):
        task.order = order
    events: list[tuple[float, int, int]] = []
    queues: dict[Track | None, list[int]] = collections.defaultdict(list)
    claimed: set[Track | None] = set()

    def finish(ended: list[Task], now: float) -> None:
        while ended:
            task = ended.pop()
            if task.frees is not None:
                pool, nbytes, number = task.frees
                pool.free(nbytes, number)
                ended += pool.admit()
            for follower, delay in task.followers:
                follower.start = max(follower.start, now + delay)
                follower.waiting_for -= 1
                if follower.waiting_for == 0 and follower.track is None:
                    ended.append(follower)
                elif follower.waiting_for == 0:
                    heapq.heappush(events, (follower.start, _ARRIVE, follower.order))

    finish([root, *(room for pool in pools for room in pool.admit())], root.start)
    while events:
        now, kind, order = heapq.heappop(events)
        task = tasks[order]
        queue = queues[task.track]
        if kind == _FINISH:
            finish([task], now)
            heapq.heappush(events, (now, _DISPATCH, order))
        elif kind == _ARRIVE:
            heapq.heappush(queue, order)
            if task.track not in claimed:
                claimed.add(task.track)
                heapq.heappush(events, (now, _DISPATCH, order))
        elif queue:
            chosen = tasks[heapq.heappop(queue)]
            chosen.start = now
            heapq.heappush(events, (now + chosen.seconds, _FINISH, chosen.order))
        else:
            claimed.remove(task.track)
    assert not any(task.waiting_for for task in tasks)
