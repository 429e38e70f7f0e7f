"""Gives the backward sweep the values that operands had in the forward one.

A value stays in SBUF while there is room. Beyond that it is recomputed, if a few instructions can
make it from the kernel's inputs, and otherwise it is saved in HBM.
"""

import bisect
import collections
import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence

from jax_nki.ir import views
from jax_nki.ir.derivatives.emitter import Emitter
from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import PRIVATE_HBM, PSUM, SBUF
from jax_nki.ir.kinds import Access
from jax_nki.ir.program import Program
from jax_nki.ir.regions import ANYWHERE, NOWHERE, Region, region
from jax_nki.ir.statements import Allocate, Block, ForLoop, Instruction, Statement, WhileLoop, walk
from jax_nki.ir.transforms import rewriting
from jax_nki.ir.transforms.linearize import Step
from jax_nki.ir.transforms.tape import Tape
from jax_nki.ir.values import Register, RegisterKind, Tensor, View

_KEPT_SHARE = 3  # Residuals may take this fraction of SBUF. Cotangents need the rest.
_NARROW_BYTES = 32  # A row's statistics are always worth keeping, rather than recomputing.
_MOST_RECOMPUTED = 64  # Instructions for one value.
_REPEATABLE = Effect.ADDS_TO_PSUM | Effect.RESETS_ACCUMULATORS | Effect.SKIPS_OUT_OF_BOUNDS


@dataclasses.dataclass(slots=True, eq=False)
class Point:
    """A place in the forward sweep, just after a statement or at the start of a block.

    Attributes:
      depth: How many loops and branches are around it.
      tape: That of the innermost loop among them.
      saves: The statements that save residuals here.
    """

    time: int
    depth: int
    tape: Tape | None
    call: Instruction | None = None
    saves: Block = dataclasses.field(default_factory=list)


class Residuals:
    """One core's forward sweep, and what it leaves for the backward sweep.

    Attributes:
      after: The point after each statement, by its `id`.
      tapes: That of each loop, by its `id`.
    """

    def __init__(
        self, e: Emitter, program: Program, steps: Sequence[Step], max_steps: int | None
    ) -> None:
        self._e, self._steps, self._max_steps, self._name = e, steps, max_steps, program.name
        self._constants = {x.id for x in program.inputs} - program.written
        self._room = e.target.chip.sbuf_bytes // _KEPT_SHARE
        self._prologue: Block = []
        self._writes: dict[int, list[tuple[Point, Region]]] = collections.defaultdict(list)
        self._starts: dict[int, Point] = {}
        self._found: dict[Hashable, View] = {}
        self._registers: dict[Hashable, Register] = {}
        self._costs: dict[Point, float] = {}
        self._kept: set[int] = set()
        self._clock = itertools.count()
        self.after: dict[int, Point] = {}
        self.tapes: dict[int, Tape] = {}
        self._scan(steps, 0, None)

    def _scan(self, steps: Sequence[Step], depth: int, tape: Tape | None) -> None:
        for step in steps:
            each = step.statement
            changed = list(_changed(each))
            inner_tape = tape
            if isinstance(each, ForLoop | WhileLoop):
                inner_tape = Tape(self._e, self._prologue, each, tape, self._max_steps, self._name)
                self.tapes[id(each)] = inner_tape
            for inner in step.blocks:
                start = self._starts[id(inner)] = Point(next(self._clock), depth + 1, inner_tape)
                for key, reached in changed:
                    self._writes[key].append((start, reached))
                self._scan(inner, depth + 1, inner_tape)
            call = each if isinstance(each, Instruction) else None
            point = self.after[id(each)] = Point(next(self._clock), depth, tape, call)
            for key, reached in changed:
                self._writes[key].append((point, reached))

    def forward_sweep(self) -> Block:
        """The kernel itself, with the saves that have been asked for."""
        return self._prologue + self._with_saves(self._steps)

    def _with_saves(self, steps: Sequence[Step]) -> Block:
        block: Block = []
        for step in steps:
            each = step.statement
            bodies = [self._starts[id(x)].saves + self._with_saves(x) for x in step.blocks]
            if tape := self.tapes.get(id(each)):
                block += tape.around(bodies[0])
            else:
                block.append(rewriting.with_blocks(each, bodies) if bodies else each)
            block += self.after[id(each)].saves
        return block

    def start(self, step: Step) -> int:
        """The time at which a statement reads its operands."""
        return (
            self._starts[id(step.blocks[0])] if step.blocks else self.after[id(step.statement)]
        ).time

    def _earlier(self, key: int, reached: Region, time: int) -> Iterator[tuple[Point, Region]]:
        """Yields the writes before `time` that may touch `reached`, the latest first."""
        writes = self._writes[key]
        for i in reversed(range(bisect.bisect_left(writes, time, key=lambda x: x[0].time))):
            if writes[i][1].overlaps(reached):
                yield writes[i]

    def address(self, view: View, time: int) -> View:
        """The view, with the run-time index that it had."""
        return views.with_sources(
            view, lambda x: self.value(x, time) if isinstance(x, View) else self.register(x, time)
        )

    def value(self, view: View, time: int) -> View:
        """What a tile held. It has the same shape, and starts in the same partition."""
        tensor = view.tensor
        if not tensor.on_chip:
            return self.address(view, time)
        if view.index is not None:
            whole = self.value(tensor.whole(), time).tensor
            return rewriting.moved(self.address(view, time), {tensor.id: whole})
        point, _ = next(self._earlier(tensor.id, region(view), time))
        key = point, views.identity(view)
        if key not in self._found:
            self._found[key] = self._find(view, point)
        return self._found[key]

    def _find(self, view: View, point: Point) -> View:
        tensor, compact = view.tensor, views.without_repeats(view)
        nbytes = compact.columns * view.dtype.itemsize
        if self._is_left_alone(view, point):
            cost = 0 if tensor.id in self._kept else tensor.partition_bytes
            if cost <= min(self._room, max(4 * nbytes, 8192)):
                self._room -= cost
                self._kept.add(tensor.id)
                return view
        has_room = point.tape is None and nbytes <= self._room
        definitions = [] if has_room else self._definitions(view, point.time + 1)
        if definitions and sum(map(self._cost, definitions)) <= _MOST_RECOMPUTED:
            return self._recomputed(view, definitions)
        return views.repeated(self.saved(compact, point), view.shape)

    def _is_left_alone(self, view: View, point: Point) -> bool:
        if point.depth or view.space is not SBUF:
            return False
        return next(self._earlier(view.tensor.id, region(view), 1 << 62))[0] is point

    def saved(self, view: View, point: Point) -> View:
        """Copies a tile at `point`, and returns where the backward sweep then finds it."""
        e, nbytes = self._e, view.columns * view.dtype.itemsize
        stays = point.tape is None and (nbytes <= self._room or nbytes <= _NARROW_BYTES)
        with e.within([self._prologue]):
            if point.tape is not None:
                place, found = point.tape.place(view)
            else:
                place = found = (
                    e.allocate_beside(view)
                    if stays
                    else e.allocate(view.shape, view.dtype, PRIVATE_HBM)
                )
        with e.within([point.saves]):
            e.copy(place, view)
        if stays:
            self._room -= nbytes
            return place
        with e.hoisted(point.depth):
            return e.copy(e.allocate_beside(view), found)

    def _definitions(self, view: View, time: int) -> list[Point]:
        """The instructions that made a view's contents, in order; none if that is not known."""
        missing, found = NOWHERE + region(view), list[Point]()
        for point, reached in self._earlier(view.tensor.id, region(view), time):
            if point.call is None or len(found) > _MOST_RECOMPUTED:
                break
            if missing.overlaps(reached):
                found.append(point)
                for each, access in point.call.accesses:
                    if access is Access.WRITE and each.tensor is view.tensor:
                        missing -= region(each)
                if not missing:
                    return found[::-1]
        return []

    def _cost(self, point: Point, depth: int = 0) -> float:
        """How many instructions it takes to repeat one, counting those for its operands."""
        if point not in self._costs:
            call = point.call
            assert call is not None
            is_repeatable = not call.effects & ~_REPEATABLE and depth < _MOST_RECOMPUTED
            total = 1.0 if is_repeatable and not call.spec.name.endswith("_store") else math.inf
            for view, access in call.accesses:
                if total > _MOST_RECOMPUTED:
                    break
                if access is not Access.READ:
                    total += math.inf if view.index is not None else 0
                elif not view.tensor.on_chip:
                    is_fixed = view.tensor.id in self._constants or view.tensor.constant is not None
                    total += 0 if is_fixed else math.inf
                elif view.columns * view.dtype.itemsize > _NARROW_BYTES:
                    earlier = self._definitions(view, point.time)
                    total += sum(self._cost(x, depth + 1) for x in earlier) if earlier else math.inf
            self._costs[point] = total
        return self._costs[point]

    def _recomputed(self, view: View, definitions: list[Point]) -> View:
        e, key = self._e, (view.tensor.id, *definitions)
        calls = [each.call for each in definitions if each.call is not None]
        stores = [x for call in calls for x in rewriting.written(call) if x.tensor is view.tensor]
        left, right = _byte_columns(stores)
        if key not in self._found:
            with e.hoisted(definitions[-1].depth):
                tensor = view.tensor
                rows = max(region(each).rows.bit_length() for each in stores)
                window = e.allocate(
                    (rows, (right - left) // tensor.dtype.itemsize), tensor.dtype, tensor.space
                )
                for point in definitions:
                    self._repeat(point, tensor, window.tensor, left)
                self._found[key] = e.duplicate(window) if tensor.space is PSUM else window
        return _in_window(view, self._found[key].tensor, left)

    def _repeat(self, point: Point, tensor: Tensor, window: Tensor, left: int) -> None:
        e, call = self._e, point.call
        assert call is not None

        def result(view: View) -> View:
            return (
                _in_window(view, window, left) if view.tensor is tensor else e.allocate_beside(view)
            )

        outputs = {
            name: result(x) for name, kind, x in call.operands() if kind.access is not Access.READ
        }
        e.append(
            rewriting.with_operands(call, lambda x: self.value(x, point.time), name=None, **outputs)
        )

    def register(self, register: Register, time: int) -> Register:
        """A register with the value that this one had."""
        e, (point, _) = self._e, next(self._earlier(register.id, ANYWHERE, time))
        if (key := (point, register.id)) not in self._registers:
            if point.call is not None and point.call.spec.rank_query is not None:
                with e.hoisted(point.depth):
                    again = e.emit(point.call.spec.name, **point.call.arguments)
                    self._registers[key] = e.register(again, register.dtype, register.kind)
                return self._registers[key]
            is_virtual = register.kind is RegisterKind.VIRTUAL
            with e.within([point.saves]):
                cell = e.allocate((1, 1), register.dtype)
                e.emit("register_store" if is_virtual else "scalar_store", cell, register)
            cell = self.saved(cell, point)
            with e.hoisted(point.depth):
                self._registers[key] = e.load_register(cell, is_virtual)
        return self._registers[key]


def _changed(statement: Statement) -> Iterator[tuple[int, Region]]:
    """Yields the id of each tile or register that a statement may write, and where it may."""
    if isinstance(statement, Allocate):
        yield statement.tensor.id, ANYWHERE
    for each in walk([statement]):
        if isinstance(each, Instruction):
            yield from (
                (x.tensor.id, region(x)) for x in rewriting.written(each) if x.tensor.on_chip
            )
            yield from (
                (x.id, ANYWHERE) for x, access in each.registers() if access is Access.WRITE
            )
        elif isinstance(each, ForLoop | WhileLoop):
            yield (each.index if isinstance(each, ForLoop) else each.condition).id, ANYWHERE


def _byte_columns(stores: Sequence[View]) -> tuple[int, int]:
    """The range of a partition's bytes that these views touch, in whole words."""
    columns = 0
    for view in stores:
        columns |= region(view).columns
    width = stores[0].tensor.partition_bytes
    if columns < 0 or width % 4:
        return 0, width
    return ((columns & -columns).bit_length() - 1) // 4 * 4, -(-columns.bit_length() // 4) * 4


def _in_window(view: View, window: Tensor, left: int) -> View:
    """The view, in a tile that has only its tensor's bytes from `left` on in each partition."""
    itemsize = view.dtype.itemsize
    old, new = (each.partition_bytes // itemsize for each in (view.tensor, window))
    top, column = divmod(view.offset, old)
    strides = (max(view.strides[0] // old, 1) * new, *view.strides[1:])
    return View(window, view.dtype, top * new + column - left // itemsize, view.shape, strides)
