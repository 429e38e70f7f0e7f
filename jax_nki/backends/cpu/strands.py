"""Finds the parts of a core's code that threads can run side by side, with no change in effect.

An unrolled kernel is mostly a series of strands, such as "load, compute, store", that pass no
tile to one another. Each thread has its own copy of the tiles that stay within strands. Successive
strands form a fork for as long as none touches what another writes.
"""

from __future__ import annotations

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
_MOST_STRANDS = 128  # In a fork. Each is compared with all the others.
_ENOUGH_STRANDS = 16  # As many as there can be threads.
# The only effects that may run on another thread. Any other, even a new one, keeps its order.
_THREAD_SAFE = (
    KEEPS_DESTINATION
    | Effect.AUTO_ACCUMULATE
    | Effect.READS_ACCUMULATORS
    | Effect.RESETS_ACCUMULATORS
)
# Both cores of a `vmap` lane run on one thread, so they may also wait for each other.
_LANE_SAFE = _THREAD_SAFE | Effect.BARRIER | Effect.CORE_EXCHANGE

Span = tuple[int, int]  # Positions in `walk(block)`, both included.


class Fork(NamedTuple):
    starts: tuple[int, ...]  # The position of each strand's first instruction.
    last: int


@dataclasses.dataclass
class Strands:
    """The forks of one core, and the ids of the tiles that each thread has to itself."""

    forks: list[Fork] = dataclasses.field(default_factory=list)
    private: frozenset[int] = frozenset()

    def holding_shared(self, lifetimes: dict[int, Lifetime]) -> dict[int, Lifetime]:
        """The lifetimes, with each shared tensor that a fork touches live throughout it."""
        starts = [fork.starts[0] for fork in self.forks]

        def around(position: int) -> Span:
            i = bisect.bisect(starts, position) - 1
            is_inside = i >= 0 and position <= self.forks[i].last
            return (starts[i], self.forks[i].last) if is_inside else (position, position)

        return lifetimes | {
            key: dataclasses.replace(life, first=around(life.first)[0], last=around(life.last)[1])
            for key, life in lifetimes.items()
            if self.forks and key not in self.private
        }


def has_independent_lanes(program: Program) -> bool:
    """Whether the lanes of a `vmap` may run in any order."""
    return all(call.effects in _LANE_SAFE for call in program.instructions())


def find(block: Block, inferring: set[int]) -> Strands:
    """`inferring` are the tiles that remember which of their elements a matmul has reached."""
    code = _Code(block, inferring)
    if code.total_bytes < WORTHWHILE_BYTES or code.leaks_accumulators:
        return Strands()
    starts = code.strand_starts()
    private = code.private_tiles(starts)
    forks = list(_forks(code.strands(starts, private)))
    return Strands(forks, private) if forks else Strands()


def _is_plain(call: Instruction) -> bool:
    """Whether all that it changes is memory, and its engine's accumulators."""
    sets_register = any(how is not Access.READ for _, how in call.registers())
    return call.effects in _THREAD_SAFE and not sets_register


class _Step(NamedTuple):
    position: int
    follows_on: bool  # Nothing but allocations parts it from the plain instruction before.
    accesses: list[tuple[View, Access]]
    nbytes: int


@dataclasses.dataclass
class _Strand:
    start: int
    follows_on: bool
    last: int = 0
    nbytes: int = 0
    footprint: Footprint = dataclasses.field(default_factory=Footprint)


class _Code:
    """The plain instructions outside loops and branches, and the values that pass among them."""

    def __init__(self, block: Block, inferring: set[int]) -> None:
        self.total_bytes = 0
        self.leaks_accumulators = False
        self._steps: list[_Step] = []
        self._inferring = inferring
        self._written: set[int] = set()
        self._pinned: set[int] = set()  # Touched by other instructions too.
        self._bonds: list[Span] = []  # From a write to the next read. No strand starts within.
        self._unread: dict[int, int] = {}
        # For each tile, from each write of all of it to the last use before the next.
        self._values: dict[int, list[list[int]]] = collections.defaultdict(list)
        self._resets: dict[enums.engine, tuple[int, int]] = {}  # Where, and of how many rows.

        position, follows_on = -1, False
        for statement in block:
            position += 1
            if isinstance(statement, Instruction) and _is_plain(statement):
                self._add(statement, position, follows_on)
                follows_on = True
            elif not isinstance(statement, Allocate):
                inside = list(walk([statement]))
                self._pin(each for each in inside if isinstance(each, Instruction))
                position, follows_on = position + len(inside) - 1, False

    def _pin(self, calls: Iterable[Instruction]) -> None:
        self._unread.clear()
        self._resets.clear()
        for call in calls:
            self._pinned.update(view.tensor.id for view, _ in call.accesses)
            self.leaks_accumulators |= call.has(Effect.READS_ACCUMULATORS)

    def _add(self, call: Instruction, position: int, follows_on: bool) -> None:
        accesses, nbytes = call.accesses, 0
        for view, how in accesses:
            nbytes += view.nbytes
            if how is not Access.WRITE and view.tensor.on_chip:
                self._use(view.tensor.id, position, is_new=False)
                if (since := self._unread.pop(view.tensor.id, None)) is not None:
                    self._bonds.append((since, position))
        for view, how in accesses:
            key = view.tensor.id
            if how is not Access.READ:
                self._written.add(key)
                if view.tensor.on_chip:
                    is_new = how is Access.WRITE and view.is_whole and key not in self._inferring
                    self._use(key, position, is_new)
                    self._unread.setdefault(key, position)
        self._steps.append(_Step(position, follows_on, accesses, nbytes))
        self.total_bytes += nbytes
        self._accumulate(call, position)

    def _use(self, key: int, position: int, is_new: bool) -> None:
        values = self._values[key]
        if not values or (is_new and values[-1][1] < position):
            values.append([position, position])
        values[-1][1] = position

    def _accumulate(self, call: Instruction, position: int) -> None:
        """A thread has its own accumulators, so a reduction must stay within one strand."""
        engine = call.spec.engine
        if call.has(Effect.READS_ACCUMULATORS):
            since, rows = self._resets.get(engine, (position, 0))
            self.leaks_accumulators |= rows < call.view("dst").rows
            self._bonds.append((since, position))
        elif call.has(Effect.RESETS_ACCUMULATORS):
            self._resets[engine] = position, call.view("dst").rows

    def strand_starts(self) -> list[int]:
        changes = [0] * (self._steps[-1].position + 2)
        for first, last in self._bonds:
            changes[first + 1] += 1
            changes[last + 1] -= 1
        bonds = list(itertools.accumulate(changes))
        cuts = [s.position for s in self._steps if s.follows_on and not bonds[s.position]]
        # A value that strands share makes them wait for its writer, so prefer fewer, longer ones.
        spans = (span for values in self._values.values() for span in values)
        for first, last in sorted(spans, key=lambda span: span[1] - span[0]):
            low, high = bisect.bisect(cuts, first), bisect.bisect(cuts, last)
            if high - low == 1 or len(cuts) - (high - low) >= _ENOUGH_STRANDS:
                del cuts[low:high]
        return sorted(cuts + [step.position for step in self._steps if not step.follows_on])

    def private_tiles(self, starts: Sequence[int]) -> frozenset[int]:
        return frozenset(
            key
            for key, values in self._values.items()
            if key not in self._pinned
            and all(bisect.bisect(starts, a) == bisect.bisect(starts, b) for a, b in values)
        )

    def strands(self, starts: Sequence[int], private: frozenset[int]) -> list[_Strand]:
        beginnings, contested = set(starts), self._written - private
        strands: list[_Strand] = []
        for position, follows_on, accesses, nbytes in self._steps:
            if position in beginnings:
                strands.append(_Strand(position, follows_on))
            strand = strands[-1]
            strand.last = position
            strand.nbytes += nbytes
            for view, how in accesses:
                if view.tensor.id in contested:
                    strand.footprint.add(view, is_write=how is not Access.READ)
        return strands


def _forks(strands: Iterable[_Strand]) -> Iterator[Fork]:
    groups: list[list[_Strand]] = []
    for strand in strands:
        if (
            not strand.follows_on
            or len(groups[-1]) == _MOST_STRANDS
            or any(strand.footprint.conflicts(other.footprint) for other in groups[-1])
        ):
            groups.append([])
        groups[-1].append(strand)
    for group in groups:
        sizes = [strand.nbytes for strand in group]
        if len(group) > 1 and sum(sizes) - max(sizes) >= WORTHWHILE_BYTES:
            yield Fork(tuple(strand.start for strand in group), group[-1].last)
