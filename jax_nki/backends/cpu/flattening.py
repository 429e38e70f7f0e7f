"""Turns one core's block into the executor's ops: flat code with jumps, fills and forks."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jax_nki.backends.cpu import tasks
from jax_nki.backends.cpu.exchanges import Exchange, Payload
from jax_nki.backends.cpu.instrumentation import Instrumentation
from jax_nki.backends.cpu.memory_plan import PRIVATE, MemoryPlan
from jax_nki.backends.cpu.wire import Encodable, Op, Table
from jax_nki.ir import dtypes, liveness
from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import SHARED_HBM
from jax_nki.ir.errors import Location
from jax_nki.ir.kinds import HostCallback
from jax_nki.ir.statements import Block, ForLoop, IfElse, Instruction, NoReorder, WhileLoop
from jax_nki.ir.transfers import CollectivePattern, RankQuery, Route, Transfer
from jax_nki.ir.values import Register, RegisterKind, Tensor, View


@dataclasses.dataclass
class Numbering:
    """The tables that both cores use, so that they give the same thing the same number."""

    exchanges: Table[Exchange] = dataclasses.field(default_factory=Table)
    rank_queries: Table[RankQuery] = dataclasses.field(default_factory=Table)
    shared_transfers: Table[Hashable] = dataclasses.field(default_factory=Table)


class CoreFlattener:
    """Flattens one core's block. The ops that are not NKI calls are in `control.cc`."""

    def __init__(
        self,
        index: int,
        numbering: Numbering,
        memory: MemoryPlan,
        lifetimes: dict[int, liveness.Lifetime],
        skip_fill: set[int],
        regions: list[tasks.ParallelRegion],
        instrumentation: Instrumentation,
    ) -> None:
        self.ops: list[Op] = []
        self.instructions: list[Instruction | None] = []
        self.collectives: list[dict[str, Any]] = []
        self.has_dynamic_collective = False
        self._index, self._numbering, self._instrumentation = index, numbering, instrumentation
        self._position = -1
        self._bounds: dict[str, Any] = {}  # The arguments of the latest parallel region.
        # What to emit ahead of each position. Shared tensors are set up before the threads start.
        self._ahead: dict[int, list[Callable[[Location], object]]] = defaultdict(list)
        self._region_ends = {region.last for region in regions}
        private = {key for key in lifetimes if memory.placements[key].buffer == PRIVATE}

        def set_up(key: int, life: liveness.Lifetime) -> None:
            if key not in skip_fill and not life.overwritten:
                self._ahead[life.first].append(functools.partial(self.initialize, life.tensor))
            if memory.placements[key].coverage >= 0:
                start = functools.partial(self._emit, "start_accumulation", dst=_flat(life.tensor))
                self._ahead[life.allocated if life.is_in_body else life.first].append(start)

        for key, life in lifetimes.items():
            if key not in private:
                set_up(key, life)
        for region in regions:
            self._ahead[region.starts[0]].append(self._begin_region)
            for position in region.starts:
                self._ahead[position].append(self._task_bound)
        for key, life in lifetimes.items():
            if key in private:
                set_up(key, life)

    def initialize(self, tensor: Tensor, at: Location) -> None:
        if tensor.constant is not None:
            dst = View(tensor, dtypes.uint8, 0, (tensor.nbytes,), (1,))
            self._emit("fill_constant", at, dst=dst, bytes=tensor.constant)
        elif tensor.nbytes and self._instrumentation.checks.uninitialized:
            source = self._instrumentation.source(tensor)
            self._emit("fill_for_trial", at, dst=_flat(tensor), source=source)
        elif tensor.nbytes:
            self._emit("fill_fresh", at, dst=_flat(tensor))

    def _begin_region(self, at: Location) -> None:
        self._bounds = self._emit("fork", at, bounds=())

    def _task_bound(self, _: Location) -> None:
        self._bounds["bounds"] += (len(self.ops),)

    def block(self, block: Block) -> None:
        for statement in block:
            self._position += 1
            for emit in self._ahead.get(self._position, ()):
                emit(statement.location)
            match statement:
                case Instruction():
                    self._instruction(statement)
                    if self._position in self._region_ends:
                        self._task_bound(statement.location)
                case NoReorder():
                    self.block(statement.body)
                case ForLoop():
                    self._for(statement)
                case WhileLoop():
                    self._while(statement)
                case IfElse():
                    self._if(statement)

    def _emit(self, name: str, at: Location, **arguments: Encodable) -> dict[str, Encodable]:
        """Returns the arguments, so that a jump's target can be filled in once it is known."""
        self.ops.append(Op(name, at, arguments))
        self.instructions.append(None)
        return arguments

    def _instruction(self, call: Instruction) -> None:
        if self._instrumentation.checks.uninitialized and call.has(Effect.PRINT):
            return
        self._emit_race_ops(call, of_writes=False)
        self.ops.append(self._call(call))
        self.instructions.append(call)
        self._emit_race_ops(call, of_writes=True)

    def _emit_race_ops(self, call: Instruction, *, of_writes: bool) -> None:
        for op in self._instrumentation.race_ops(self._index, call, of_writes=of_writes):
            self._emit(op.name, op.location, **op.arguments)

    def _compare_cores(self, name: str, at: Location, **arguments: Encodable) -> None:
        if self._instrumentation.compares_cores:
            self._emit(name, at, **arguments)

    def _trip_counter(self, at: Location, owner: Register, is_needed: bool) -> Register | None:
        if not is_needed and self._instrumentation.checks.max_trips is None:
            return None
        trips = Register(-1 - owner.id, dtypes.int64, RegisterKind.VIRTUAL)
        self._emit("register_move", at, dst=trips, src=0)
        return trips

    def _trip(self, loop: ForLoop | WhileLoop, trips: Register | None) -> None:
        if trips is not None:
            limit = self._instrumentation.checks.max_trips
            self._emit("count_trip", loop.location, trips=trips, limit=limit)
        self._dynamic(loop.body)

    def _dynamic(self, block: Block) -> None:
        before = len(self.collectives)
        self.block(block)
        self.has_dynamic_collective |= len(self.collectives) > before

    def _for(self, loop: ForLoop) -> None:
        at, index = loop.location, loop.index
        limit = Register(-1 - index.id, dtypes.int64, RegisterKind.SCALAR)
        trips = self._trip_counter(at, index, is_needed=False)
        bounds = {"lower": loop.lower, "upper": loop.upper}
        self._compare_cores("loop_entry", at, **bounds, step=loop.step)
        head = self._emit("for_begin", at, index=index, limit=limit, **bounds)
        body = len(self.ops)
        self._trip(loop, trips)
        self._emit("for_next", at, index=index, limit=limit, step=loop.step, body=body)
        head["exit"] = len(self.ops)

    def _while(self, loop: WhileLoop) -> None:
        at, condition = loop.location, loop.condition
        self._emit("register_move", at, dst=condition, src=loop.initial)
        trips = self._trip_counter(at, condition, is_needed=self._instrumentation.compares_cores)
        self._compare_cores("loop_test", at, condition=condition, trips=trips)
        head = self._emit("jump_if_zero", at, condition=condition)
        body = len(self.ops)
        self._trip(loop, trips)
        self._emit("register_move", at, dst=condition, src=loop.next_condition)
        self._compare_cores("loop_test", at, condition=condition, trips=trips)
        self._emit("while_next", at, condition=condition, body=body)
        head["target"] = len(self.ops)

    def _if(self, branch: IfElse) -> None:
        self._compare_cores("branch_test", branch.location, condition=branch.condition)
        head = self._emit("jump_if_zero", branch.location, condition=branch.condition)
        self._dynamic(branch.then)
        middle = self._emit("jump", branch.location)
        head["target"] = len(self.ops)
        self._dynamic(branch.otherwise)
        middle["target"] = len(self.ops)

    def _call(self, call: Instruction) -> Op:
        spec, arguments = call.spec, call.arguments
        if call.has(Effect.COLLECTIVE):
            self.collectives.append(self._collective(call.transfers()))
            return Op("collective", call.location, self.collectives[-1])
        if isinstance(callback := arguments.get("print_prefix"), HostCallback):
            # The executor stops for the host as it does for another rank.
            payload = call.view("tensor")
            echo = Transfer(Route(CollectivePattern.PAIRS, ((0, 0),)), (payload,), payload)
            self.collectives.append(self._collective([echo], callback.receive) | {"sent_bytes": 0})
            return Op("collective", call.location, self.collectives[-1])
        if spec.rank_query is not None:
            number = self._numbering.rank_queries[spec.rank_query(**arguments)]
            return Op("rank_query", call.location, {"query": number}, call.result)
        encoded = self._instrumentation.arguments(call)
        if any(view.index and view.run_time_dims for view, _ in call.accesses):
            # `csrc/program/run_time_dims.cc` meets the operands in this order too.
            encoded = {
                **encoded,
                "run_time_dims": tuple(x.run_time_dims for *_, x in call.operands()),
            }
        return Op(spec.name, call.location, encoded, call.result)

    def _collective(
        self, transfers: list[Transfer], receive: Callable[[jax.Array], None] | None = None
    ) -> dict[str, Any]:
        payloads = tuple(Payload(each.route, each.payload_bytes) for each in transfers)
        exchange = Exchange(payloads, receive)
        views = [view for each in transfers for view in (*each.sources, each.dst)]
        sharing = 0
        if all(view.space is SHARED_HBM for view in views):
            operands = tuple((v.tensor.id, v.dtype, v.offset, v.shape, v.strides) for v in views)
            operators = tuple((each.combine, each.fold) for each in transfers)
            sharing = 1 + self._numbering.shared_transfers[exchange, operands, operators]
        offsets = exchange.outbox_offsets, exchange.inbox_offsets
        return {
            "exchange": self._numbering.exchanges[exchange],
            "sharing": sharing,
            "sent_bytes": sum(each.sent_bytes for each in transfers),
            "transfers": tuple(map(_transfer, transfers, *offsets)),
            "counts": _counts(transfers[0]),
        }


def _transfer(transfer: Transfer, outbox_offset: int, inbox_offset: int) -> Encodable:
    """Returns the fields of a `Transfer` in `csrc/instructions/collectives.cc`."""
    first, second = (*transfer.sources, None)[:2]
    parts = len(transfer.route.groups[0]) if transfer.fold else 1
    operators = transfer.combine, transfer.fold
    return first, second, transfer.dst, *operators, parts, outbox_offset, inbox_offset


def _counts(transfer: Transfer) -> Encodable:
    """Returns the fields of a `VariableSlices` in `csrc/instructions/collectives.cc`."""
    if transfer.counts is None:
        return None
    slots = transfer.payload_bytes // transfer.slot_bytes
    return *transfer.counts, len(transfer.route.groups[0]), slots, transfer.slot_bytes


def _flat(tensor: Tensor) -> View:
    return View(tensor, tensor.dtype, 0, (math.prod(tensor.shape),), (1,))
