"""Gives each matrix of a schedule a buffer, and adds the copies that this needs.

It goes through the groups in order and counts each node's readers down, so it knows when a buffer
dies. A group then computes its result in place of a dying operand, or straight into the output or
carry where the result must end up.
"""

import collections

from jax_nki.codegen import tuning
from jax_nki.codegen.graph import Carry, Loop, LoopResult, Node, Scope, ops
from jax_nki.codegen.graph.shapes import partition_bytes
from jax_nki.codegen.plan import commands, residency
from jax_nki.codegen.plan.allocator import Allocator
from jax_nki.codegen.plan.commands import Allocation, Buffer, Command, Copy, Plan, Space
from jax_nki.codegen.plan.fusion import FusionGroup, Schedule
from jax_nki.ir.errors import KernelError, Location


def place_buffers(schedule: Schedule) -> Plan:
    return _Planner(schedule).plan()


class _Planner:
    """The state of memory at one point of the schedule.

    Attributes:
      buffers: Where each live node is.
      unread: How many more groups will read each node.
      users: How many live nodes each allocation holds.
      loops: How many running loops keep a carry in each allocation.
      writable: The allocations, besides the allocator's, that may be changed in place.
      destinations: Where some nodes must end up, so that they may as well be computed there.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.target = schedule, schedule.graph.target
        self.needs_hbm = residency.needed_in_hbm(schedule.live)
        self.written_by_kernels = residency.written_by_kernels(schedule.live)
        for_kernels = residency.sbuf_of_kernels(schedule.live)
        self.capacity = self.target.chip.usable_sbuf_bytes - for_kernels
        self.two_cores = self.target.lnc > 1
        self.memory = Allocator(self.capacity, self._add)
        self.planned: list[Command] = []
        self.location: Location | None = None
        self.inputs: dict[int, Allocation] = {}
        self.buffers: dict[Node, Buffer] = {}
        self.unread = collections.Counter(schedule.readers)
        self.users: collections.Counter[Allocation] = collections.Counter()
        self.loops: collections.Counter[Allocation] = collections.Counter()
        self.writable: set[Allocation] = set()
        self.destinations: dict[Node, Buffer] = {}
        self.displaced = 0

    def plan(self) -> Plan:
        graph = self.schedule.graph
        outputs = [(node, _whole_buffer(node)) for node in graph.outputs]
        self.destinations = {node: output for node, output in outputs if self.unread[node] == 1}
        self._scope(graph.top)
        for node, output in outputs:
            if self.buffers[node].allocation is not output.allocation:
                self._add(Copy(output, self.buffers[node]))
        allocations = [output.allocation for _, output in outputs]
        return Plan(graph, self.inputs, allocations, self.planned, self.capacity, self.displaced)

    def _add(self, command: Command) -> None:
        command.location = self.location
        self.planned.append(command)

    def _scope(self, scope: Scope) -> None:
        for group in self.schedule.groups[scope]:
            node, counted = group.nodes[0], []
            self.location = node.location
            match node.op:
                case _ if group.shape2d:
                    self._fused(group)
                case Loop() as loop:
                    counted = self._loop(loop, group)
                case ops.Call(kernel):
                    self._call(kernel, group)
                case ops.Input(position):
                    self.inputs[position] = self._bind(node, _whole_buffer(node)).allocation
                case ops.Constant(data):
                    self._add(
                        commands.Allocate(self._bind(node, _whole_buffer(node, data)).allocation)
                    )
                case ops.ConcatFlat([(start, _)]) if not self.buffers[node.operands[0]].on_chip:
                    self._run_of_hbm(node, start)
                case ops.Reblock() if self._stays_in_sbuf(node):
                    self._bind(node, self.buffers[node.operands[0]])
                case _:
                    if node.op.works_in_place:
                        self._bind(node, self._writable_operand(node))
                    elif not isinstance(node.op, ops.HostCall):
                        self._bind(node, self._result_buffer(node))
                    self._compute(group, [])
            for read in group.reads:
                if read.scope is scope and read not in counted:
                    self._count_read(read)

    # Which nodes hold which memory.

    def _bind(self, node: Node, buffer: Buffer) -> Buffer:
        assert not (buffer.on_chip and node in self.needs_hbm), f"{node} belongs in HBM"
        buffer = self.buffers[node] = buffer._replace(shape2d=node.shape2d, dtype=node.dtype)
        self.users[buffer.allocation] += 1
        return buffer

    def _count_read(self, node: Node) -> None:
        self.unread[node] -= 1
        if not self.unread[node]:
            buffer = self.buffers.pop(node)
            self.users[buffer.allocation] -= 1
            self._free_if_unused(buffer)

    def _free_if_unused(self, buffer: Buffer) -> None:
        if not self.users[buffer.allocation] and not self.loops[buffer.allocation]:
            self.memory.free(buffer.allocation)

    def _dies_here(self, node: Node) -> bool:
        """Whether the current group is the last to need anything in the node's allocation."""
        buffer = self.buffers[node]
        is_last_read = node.scope.depth == self.memory.depth and self.unread[node] == 1
        return is_last_read and self.users[buffer.allocation] == 1 and buffer.is_whole

    def _is_writable(self, buffer: Buffer) -> bool:
        return self.memory.owns(buffer.allocation) or buffer.allocation in self.writable

    def _new_buffer(self, node: Node, *, shared: bool = False) -> Buffer:
        if node in self.needs_hbm:
            return self.memory.in_hbm(node.shape2d, node.dtype, shared=shared)
        buffer = self.memory.anywhere(node.shape2d, node.dtype)
        nbytes = partition_bytes(node.shape2d, node.dtype)
        if node.scope.depth and not buffer.on_chip and nbytes <= tuning.WIDE_BYTES:
            self.displaced += nbytes
        return buffer

    def _destination(self, node: Node) -> Buffer | None:
        """The node's destination, unless another of its readers would want it elsewhere."""
        buffer = self.destinations.get(node)
        if buffer is None or buffer.is_shared:
            return None
        is_suitable = node not in self.needs_hbm if buffer.on_chip else self.unread[node] == 1
        return buffer if is_suitable else None

    def _result_buffer(self, node: Node) -> Buffer:
        """Where to compute a node, apart from all of its operands."""
        buffer = self._destination(node)
        if buffer is None or self.users[buffer.allocation] or node in self.written_by_kernels:
            return self._new_buffer(node)
        return buffer

    # Groups.

    def _compute(self, group: FusionGroup, overwriting: list[Node]) -> None:
        stored = (node for node in (*group.nodes, *group.reads) if node in self.buffers)
        self._add(
            commands.Compute(group, {node: self.buffers[node] for node in stored}, overwriting)
        )

    def _fused(self, group: FusionGroup) -> None:
        overwriting = []
        for node in filter(self.unread.__getitem__, group.nodes):
            if isinstance(node.op, ops.Reduction):  # It reads its result back, unlike an output.
                self._bind(node, self._new_buffer(node))
            elif self._may_overwrite(group, node):
                overwriting.append(node)
                self._bind(node, self.destinations[node])
            else:
                self._bind(node, self._result_buffer(node))
        self._compute(group, overwriting)

    def _may_overwrite(self, group: FusionGroup, node: Node) -> bool:
        """Whether its destination holds only an operand that dies here and is read tile by tile."""
        buffer = self._destination(node)
        if buffer is None or isinstance(node.op, ops.Bitcast):
            return False
        held = [each for each in group.reads if self.buffers[each].allocation is buffer.allocation]
        if not held or held[0].shape2d != node.shape2d or not self._dies_here(held[0]):
            return False
        return not any(
            isinstance(x.op, ops.Gathering) and held[0] in x.operands for x in group.nodes
        )

    def _stays_in_sbuf(self, node: Node) -> bool:
        return self.buffers[node.operands[0]].on_chip and node not in self.needs_hbm

    def _run_of_hbm(self, node: Node, start: int) -> None:
        """Leaves a run of a matrix in HBM where it is, unless it is worth loading and fits."""
        whole = self.buffers[node.operands[0]]
        source, copy = whole._replace(shape2d=node.shape2d, offset=whole.offset + start), None
        is_small = partition_bytes(node.shape2d, node.dtype) <= tuning.TILE_BYTES
        if node in self.needs_hbm:
            copy = None if source.is_whole else self._new_buffer(node)
        elif node in self.schedule.captured or (is_small and node not in self.destinations):
            copy = self.memory.on_chip(node.shape2d, node.dtype)
        if copy is not None:
            self._add(Copy(copy, source))
        self._bind(node, copy or source)

    def _writable_operand(self, node: Node, position: int = 0, *, shared: bool = False) -> Buffer:
        """An operand in HBM that `node` may write to: its own buffer if possible, or a copy."""
        operand = node.operands[position]
        buffer = self.buffers[operand]
        is_ours = buffer.is_shared if shared else self._is_writable(buffer)
        if is_ours and self._dies_here(operand) and node.operands.count(operand) == 1:
            return buffer
        copy = self.memory.in_hbm(operand.shape2d, operand.dtype, shared=shared)
        self._add(Copy(copy, buffer))
        return copy

    def _call(self, kernel: ops.Kernel, group: FusionGroup) -> None:
        (call,), program = group.nodes, kernel.program
        if kernel.target != self.target:
            raise KernelError(
                f"it calls the kernel '{kernel.name}' for {kernel.target}, but is itself for "
                f"{self.target}; leave out that kernel's lnc=, or use jax_nki.target",
                location=call.location,
            )
        inputs = [self.buffers[operand] for operand in call.operands]
        for position, buffer in enumerate(inputs):
            if not buffer.is_whole:  # It could have been forwarded, but SBUF had no room.
                inputs[position] = self._writable_operand(call, position)
        for position in program.written_inputs:
            inputs[position] = self._writable_operand(call, position, shared=self.two_cores)
        # A result may be one of the inputs, or the same tensor as another result.
        known = {x.id: buffer.allocation for x, buffer in zip(program.inputs, inputs, strict=True)}
        results: dict[int, Allocation] = {}
        forwarded: dict[int, Buffer] = {}
        for node in group.results:
            assert isinstance(node.op, ops.CallResult)
            may_stay = not node.op.is_in_hbm and node not in self.needs_hbm
            if may_stay and (on_chip := self.memory.on_chip(node.shape2d, node.dtype)):
                forwarded[node.op.position] = self._bind(node, on_chip)
                continue
            tensor = program.outputs[node.op.position].tensor.id
            if tensor not in known:
                space = Space.SHARED_HBM if self.two_cores else Space.HBM
                known[tensor] = results[node.op.position] = Allocation(space, node.size, node.dtype)
            self._bind(node, Buffer(known[tensor], node.shape2d, node.dtype))
        self.writable.update(() if self.two_cores else results.values())
        self._add(commands.CallKernel(kernel, inputs, results, forwarded))
        for buffer in inputs:
            self._free_if_unused(buffer)

    # Loops.

    def _loop(self, loop: Loop, group: FusionGroup) -> list[Node]:
        """Plans a loop, and returns those of its reads that have been counted already."""
        carries, location, outer = self.schedule.carries(loop), self.location, self.planned
        finals = {x.op.carry: x for x in group.results if isinstance(x.op, LoopResult)}
        # Small carries go first, so that they are the ones in SBUF if not all can be.
        carries.sort(key=lambda carry: partition_bytes(carry.node.shape2d, carry.node.dtype))
        buffers = {carry: self._carry_buffer(loop, carry, finals.get(carry)) for carry in carries}
        # While the loop runs, an initial value that a carry has taken over is not a user.
        taken = [buffer.allocation for buffer in buffers.values() if self.users[buffer.allocation]]
        self.users.subtract(taken)
        counted = []
        for initial in dict.fromkeys(carry.initial for carry in carries):
            if initial and self._only_starts(loop, initial, taken):  # The body can have its room.
                counted.append(initial)
                self._count_read(initial)
        control = buffers[loop.flag] if loop.flag else self.buffers[loop.control]
        held, self.planned = self.memory.held, []
        with self.memory.loop_body():
            self._trip(loop, buffers)
            command = commands.RunLoop(self.planned, control, loop.keyword, self.memory.held - held)
        self.planned, self.location = outer, location
        self._add(command)
        self.users.update(taken)
        for carry, buffer in buffers.items():
            self.loops[buffer.allocation] -= 1
            if (final := finals.get(carry)) and buffer.on_chip and final in self.needs_hbm:
                self._add(Copy(self._bind(final, self._state_buffer(final)), buffer))
            elif final:
                self._bind(final, buffer)
            self._free_if_unused(buffer)
        return counted

    def _only_starts(self, loop: Loop, initial: Node, taken: list[Allocation]) -> bool:
        """Whether an initial value has been copied to its carry, and is not needed in the loop."""
        is_copied = self.buffers[initial].allocation not in taken
        is_read = initial is loop.count or initial in self.schedule.captured
        return is_copied and not is_read and initial.scope.depth == self.memory.depth

    def _state_buffer(self, node: Node) -> Buffer:
        return self._new_buffer(node, shared=self.two_cores and node in self.written_by_kernels)

    def _carry_buffer(self, loop: Loop, carry: Carry, final: Node | None) -> Buffer:
        """Where a carry lives throughout the loop, with its initial value in it."""
        # At LNC2, a loop that stores to an output has failed to compile (NCC_IESL012).
        may_be_output = carry.is_stack and not self.memory.depth and not self.two_cores
        if final in self.destinations and may_be_output:
            buffer = self.destinations[final]
            self.writable.add(buffer.allocation)
        elif carry.initial is not None and self._can_take_over(loop, carry.node, carry.initial):
            buffer = self.buffers[carry.initial]
        else:
            buffer = self._state_buffer(carry.node)
            if carry.initial is not None:
                self._add(Copy(buffer, self.buffers[carry.initial]))
        self.loops[buffer.allocation] += 1
        return buffer._replace(shape2d=carry.node.shape2d)

    def _can_take_over(self, loop: Loop, node: Node, initial: Node) -> bool:
        """Whether the carry `node` can live in the buffer of its initial value."""
        buffer = self.buffers[initial]
        uses = [loop.count, *(each.initial for each in self.schedule.carries(loop))].count(initial)
        if uses > 1 or initial in self.schedule.captured or not self._dies_here(initial):
            return False
        if self.two_cores and node in self.written_by_kernels:
            return buffer.is_shared
        if buffer.on_chip:
            return node not in self.needs_hbm
        is_large = partition_bytes(node.shape2d, node.dtype) > self.memory.room
        return self._is_writable(buffer) and (node in self.needs_hbm or is_large)

    def _trip(self, loop: Loop, buffers: dict[Carry, Buffer]) -> None:
        for carry, buffer in buffers.items():
            if self.unread[carry.node]:
                self._bind(carry.node, buffer)
            if carry.next_value.scope is loop.body:
                self.destinations.setdefault(carry.next_value, buffer)
        self._scope(loop.body)
        self._parallel_copy({dst: self.buffers[c.next_value] for c, dst in buffers.items()})
        for node in dict.fromkeys(carry.next_value for carry in buffers):
            if node.scope is loop.body:
                self._count_read(node)

    def _parallel_copy(self, moves: dict[Buffer, Buffer]) -> None:
        """Makes all the copies as if at once, since one carry may be another's next value."""
        moves = {dst: src for dst, src in moves.items() if dst.allocation is not src.allocation}
        spares = []
        while moves:
            sources = {src.allocation for src in moves.values()}
            ready = [dst for dst in moves if dst.allocation not in sources]
            for dst in ready:
                self._add(Copy(dst, moves.pop(dst)))
            if not ready:  # The copies form a cycle, which a spare buffer breaks.
                dst, src = next(iter(moves.items()))
                spares.append(spare := self.memory.anywhere(src.shape2d, src.dtype))
                self._add(Copy(spare, src))
                moves[dst] = spare
        for spare in spares:
            self.memory.free(spare.allocation)


def _whole_buffer(node: Node, contents: bytes | None = None) -> Buffer:
    """A buffer for an input, an output or a constant."""
    return Buffer(Allocation(Space.HBM, node.size, node.dtype, contents), node.shape2d, node.dtype)
