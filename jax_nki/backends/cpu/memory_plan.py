"""Where each tensor lives during a CPU run: in one of XLA's buffers, or in an arena."""

import bisect
import collections
import dataclasses
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from jax_nki.ir.dtypes import DType
from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import SHARED_HBM
from jax_nki.ir.liveness import Lifetime
from jax_nki.ir.program import Program
from jax_nki.ir.values import Shape, Tensor

ALIGNMENT = 64
# The arenas: one that threads share, and one of which each thread has its own.
SHARED, PRIVATE, _FIRST_BUFFER = range(3)
_COVERAGE_HEADER_BYTES = 64  # As in `csrc/memory/view.h`.


class XlaBuffer(NamedTuple):
    """An input, or an output that is not one, with the type that XLA knows it by."""

    tensor: Tensor
    shape: Shape
    dtype: DType
    is_result: bool


class Placement(NamedTuple):
    """Where one tensor is stored."""

    tensor: Tensor
    buffer: int  # An arena, or `_FIRST_BUFFER` plus a position in `MemoryPlan.buffers`.
    offset: int = 0
    coverage: int = -1  # The offset of its record of the elements that a matmul has written.


@dataclasses.dataclass
class MemoryPlan:
    """The memory of one program.

    Attributes:
      buffers: The inputs, then the other outputs.
      inputs: How many of them are inputs.
      placements: By tensor id.
      persistent: The tensors that are set up before either core starts, and are never reused.
      arena_bytes: The size of each arena.
    """

    buffers: list[XlaBuffer]
    inputs: int
    placements: dict[int, Placement]
    persistent: list[Tensor]
    arena_bytes: list[int] = dataclasses.field(default_factory=lambda: [0, 0])


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def auto_accumulate_tiles(program: Program) -> set[int]:
    """The ids of the tiles that need a record of which elements a matmul has written."""
    calls = (each for each in program.instructions() if each.has(Effect.AUTO_ACCUMULATE))
    return {each.view("dst").tensor.id for each in calls}


def plan(
    program: Program,
    lifetimes: Sequence[dict[int, Lifetime]],
    auto_accumulated: set[int],
    private: Container[int],
) -> MemoryPlan:
    """Tensors share memory unless they are live together, or belong to different cores."""
    buffers = {
        tensor.id: XlaBuffer(tensor, tensor.shape, tensor.dtype, i in program.written_inputs)
        for i, tensor in enumerate(program.inputs)
    }
    for view in program.outputs:
        buffers.setdefault(view.tensor.id, XlaBuffer(view.tensor, view.shape, view.dtype, True))
    placements = {
        b.tensor.id: Placement(b.tensor, i) for i, b in enumerate(buffers.values(), _FIRST_BUFFER)
    }
    memory = MemoryPlan(list(buffers.values()), len(program.inputs), placements, [])
    for buffer in memory.buffers[memory.inputs :]:
        if len(lifetimes) > 1 or buffer.tensor.id not in lifetimes[0]:
            memory.persistent.append(buffer.tensor)

    if len(lifetimes) > 1:
        for key, life in (lifetimes[0] | lifetimes[1]).items():
            is_shared = life.tensor.space is SHARED_HBM or all(key in each for each in lifetimes)
            if is_shared and key not in placements:
                placements[key] = Placement(life.tensor, SHARED, memory.arena_bytes[SHARED])
                memory.arena_bytes[SHARED] += aligned(life.tensor.nbytes)
                memory.persistent.append(life.tensor)

    for lives in lifetimes:
        own = [life for key, life in lives.items() if key in private]
        _pack(memory, PRIVATE, own, auto_accumulated)
        others = [life for key, life in lives.items() if key not in placements]
        _pack(memory, SHARED, others, auto_accumulated)
    return memory


def _pack(
    memory: MemoryPlan, arena: int, lives: Iterable[Lifetime], auto_accumulated: set[int]
) -> None:
    starting: dict[int, list[Lifetime]] = collections.defaultdict(list)
    ending: dict[int, list[tuple[int, int]]] = {}
    for life in lives:
        starting[life.first].append(life)
        ending[life.last] = []
    heap = _Heap(memory.arena_bytes[arena])
    for position in sorted(starting.keys() | ending.keys()):
        for life in starting[position]:
            tensor = life.tensor
            data = aligned(tensor.nbytes)
            has_record = tensor.id in auto_accumulated
            record = _COVERAGE_HEADER_BYTES + aligned(data // 2) if has_record else 0
            offset = heap.take(data + record)
            coverage = offset + data if record else -1
            memory.placements[tensor.id] = Placement(tensor, arena, offset, coverage)
            ending[life.last].append((offset, offset + data + record))
        for start, end in ending.get(position, ()):
            heap.give_back(start, end)
    memory.arena_bytes[arena] = heap.end


class _Heap:
    """First fit, so that a kernel keeps coming back to the same few cache lines."""

    def __init__(self, start: int) -> None:
        self.end = start
        self._holes: list[tuple[int, int]] = []

    def take(self, size: int) -> int:
        for i, (start, end) in enumerate(self._holes):
            if start + size <= end or end == self.end:
                self._holes[i : i + 1] = [(start + size, end)] if start + size < end else []
                break
        else:
            start = self.end
        self.end = max(self.end, start + size)
        return start

    def give_back(self, start: int, end: int) -> None:
        holes = self._holes
        first = last = bisect.bisect(holes, (start, end))
        if first > 0 and holes[first - 1][1] == start:
            first -= 1
            start = holes[first][0]
        if last < len(holes) and holes[last][0] == end:
            end = holes[last][1]
            last += 1
        holes[first:last] = [(start, end)]
