"""Records a schedule's steps in order, keeping track of where every live matrix is.

At LNC2 each core computes everything, in memory of its own, and both write the same outputs. Only
an inlined kernel shares work, so only its buffers need barriers.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jax_nki.codegen.emit import matrix_steps, transfers
from jax_nki.codegen.emit.fused import emit_fused
from jax_nki.codegen.emit.memory import Buffer, Memory, Scratch, Storage
from jax_nki.codegen.emit.transfers import ONE_ELEMENT, Window
from jax_nki.codegen.graph import Carry, Loop, Node, Opcode, Scope, partition_bytes
from jax_nki.codegen.plan.fusion import GATHERING, REDUCING, Schedule, Step
from jax_nki.ir.dtypes import bool_
from jax_nki.ir.enums import SBUF
from jax_nki.ir.errors import KernelError
from jax_nki.ir.findings import Topic
from jax_nki.lang.nki import isa as nisa
from jax_nki.lang.nki import language as nl
from jax_nki.lang.recorder import current
from jax_nki.lang.results import as_output
from jax_nki.lang.tensor import NkiTensor

_WORTH_LOADING = 8 << 10  # Bytes a partition, of a matrix that no loop reads.
_MATRIX_STEPS: dict[Opcode, Callable[..., None]] = {
    Opcode.TRANSPOSE: transfers.transpose,
    Opcode.MATMUL: matrix_steps.matmul,
    Opcode.SCAN: matrix_steps.scan,
    Opcode.TAKE: matrix_steps.take,
    Opcode.GATHER_ROWS: matrix_steps.gather_rows,
    Opcode.RANK_ENTRY: matrix_steps.rank_entry,
}


def emit_kernel(
    schedule: Schedule, inputs: Sequence[Any], shapes: Sequence[tuple[int, ...]]
) -> list[Any]:
    """Records one core's part, and returns the outputs, which have the given shapes."""
    recorder = current()
    # The user's program decides these, and there is no other way to run it.
    recorder.accepted |= {Topic.NESTED_LOOPS, Topic.RING_IN_LOOP, Topic.UNFENCED_LOOPS}
    outputs = [
        nl.ndarray(shape, node.dtype, nl.shared_hbm)
        for shape, node in zip(shapes, schedule.outputs, strict=True)
    ]
    location = recorder.location
    _Emitter(schedule, inputs).emit_top(outputs)
    recorder.location = location
    return outputs


def _sbuf_of_kernels(schedule: Schedule) -> int:
    """The bytes a partition to leave for inlined kernels. In a loop, all their tiles count."""
    outside, in_loops = 0, 0
    for call in schedule.calls:
        program = call.params[0].program
        if not call.scope.depth:
            outside = max(outside, program.peak(SBUF).nbytes)
            continue
        tensors = (life.tensor for life in program.lifetimes[0].values())
        in_loops += sum(tensor.partition_bytes for tensor in tensors if tensor.space is SBUF)
    return max(outside, in_loops)


class _Emitter:
    def __init__(self, schedule: Schedule, inputs: Sequence[Any]) -> None:
        self.schedule, self.inputs = schedule, inputs
        self.memory = Memory(nl.tile_size.sbuf_fmax_bytes - _sbuf_of_kernels(schedule))
        self.buffers: dict[Node, Buffer] = {}
        self.unread = collections.Counter(schedule.readers)
        self.two_cores = nl.num_programs() > 1
        # Where a node must end up, so that it may as well be computed there.
        self.destinations: dict[Node, Buffer] = {}
        self._calls = itertools.count()
        self._lent: dict[Carry, int] = {}

    def emit_top(self, tensors: Sequence[Any]) -> None:
        nodes = self.schedule.outputs
        outputs = [
            Buffer(Storage(tensor), node.shape2d, node.dtype)
            for tensor, node in zip(tensors, nodes, strict=True)
        ]
        for node, output in zip(nodes, outputs, strict=True):
            if self.unread[node] == 1:
                self.destinations[node] = output
        self._emit_scope(self.schedule.top)
        for node, output in zip(nodes, outputs, strict=True):
            if self.buffers[node].storage is not output.storage:
                self._copy(output, self.buffers[node])

    def _emit_scope(self, scope: Scope) -> None:
        for step in self.schedule.steps[scope]:
            current().location = step.nodes[0].location
            if step.shape2d is not None:
                self._fused(step)
            elif step.nodes[0].opcode is Opcode.LOOP:
                self._loop(step)
            elif step.nodes[0].opcode is Opcode.CALL:
                self._call(step)
            else:
                self._single(*step.nodes)
            for node in step.reads:
                if node.scope is scope:
                    self._read_once(node)

    # Who holds which memory.

    def _bind(self, node: Node, buffer: Buffer) -> Buffer:
        assert not (buffer.on_chip and node in self.schedule.in_hbm), f"{node} belongs in HBM"
        buffer = self.buffers[node] = buffer._replace(shape2d=node.shape2d, dtype=node.dtype)
        buffer.storage.users += 1
        return buffer

    def _read_once(self, node: Node) -> None:
        self.unread[node] -= 1
        if not self.unread[node]:
            self._release(node)

    def _release(self, node: Node) -> None:
        storage = self.buffers.pop(node).storage
        storage.users -= 1
        self.memory.free(storage)

    def _dies_here(self, node: Node) -> bool:
        """Whether the current step is the last to need anything in the node's memory."""
        buffer = self.buffers[node]
        is_local = node.scope.depth == self.memory.depth
        return is_local and self.unread[node] == 1 and buffer.storage.users == 1 and buffer.is_whole

    def _allocate(self, node: Node) -> Buffer:
        if node in self.schedule.in_hbm:
            shared = self.two_cores and node in self.schedule.written_by_kernels
            return self.memory.in_hbm(node.shape2d, node.dtype, shared=shared)
        return self.memory.place(node.shape2d, node.dtype)

    def _destination(self, node: Node) -> Buffer | None:
        """The node's destination, unless something else would want it elsewhere."""
        buffer = self.destinations.get(node)
        if buffer is None or buffer.storage.is_shared:
            return None
        if buffer.on_chip:
            return None if node in self.schedule.in_hbm else buffer
        return buffer if self.unread[node] == 1 else None

    def _result(self, node: Node) -> Buffer:
        """Where to compute a node whose step reads its operands in any order."""
        buffer = self._destination(node)
        if buffer is None or buffer.storage.users or node in self.schedule.written_by_kernels:
            buffer = self._private(node)
        return self._bind(node, buffer)

    def _private(self, node: Node) -> Buffer:
        if node in self.schedule.in_hbm:
            return self.memory.in_hbm(node.shape2d, node.dtype)
        return self.memory.place(node.shape2d, node.dtype)

    def _copy(self, dst: Buffer, src: Buffer) -> None:
        with self._both_cores_at(dst):
            transfers.copy_matrix(dst, src)

    @contextlib.contextmanager
    def _both_cores_at(self, buffer: Buffer) -> Iterator[None]:
        """Keeps a write to shared memory apart from the other core's reads, before and after."""
        if buffer.storage.is_shared:
            nisa.core_barrier(buffer.storage.tensor, (0, 1))
        yield
        if buffer.storage.is_shared:
            nisa.core_barrier(buffer.storage.tensor, (0, 1))

    # Steps.

    def _fused(self, step: Step) -> None:
        overwriting: list[Node] = []
        for node in step.nodes:
            if not self.unread[node]:
                continue
            if node.opcode in REDUCING:  # It reads back what it writes, which an output forbids.
                self._bind(node, self._private(node))
            elif self._may_overwrite(step, node):
                overwriting.append(node)
                self._bind(node, self.destinations[node])
            else:
                self._result(node)
        emit_fused(step, self.buffers, overwriting, self.memory)

    def _may_overwrite(self, step: Step, node: Node) -> bool:
        """Whether its destination holds only what this step reads last, and tile for tile."""
        buffer = self._destination(node)
        if buffer is None or buffer.storage.users != 1 or node.opcode is Opcode.BITCAST:
            return False
        held = [each for each in step.reads if self.buffers[each].storage is buffer.storage]
        if not held or held[0].shape2d != node.shape2d or not self._dies_here(held[0]):
            return False
        return not any(each.opcode in GATHERING and held[0] in each.operands for each in step.nodes)

    def _single(self, node: Node) -> None:
        operands = [self.buffers[each] for each in node.operands]
        if node.opcode is Opcode.INPUT:
            self._bind(node, Buffer(Storage(self.inputs[node.params[0]]), node.shape2d, node.dtype))
        elif node.opcode is Opcode.CONSTANT:
            tensor = nl.shared_constant(np.frombuffer(node.params[0], node.dtype.storage)[None])
            self._bind(node, Buffer(Storage(tensor), node.shape2d, node.dtype))
        elif node.opcode is Opcode.CONCAT_FLAT:
            self._concat_flat(node, operands)
        elif node.opcode is Opcode.HOST_CALLBACK:
            self._call_host(operands, *node.params)
        elif node.opcode is Opcode.SCATTER_ROWS:
            matrix_steps.scatter_rows(self._updated(node), *operands[1:], memory=self.memory)
        elif node.opcode is Opcode.UPDATE_WINDOW:
            with Scratch(self.memory) as scratch:
                shifts = [transfers.read(each, ONE_ELEMENT, scratch) for each in operands[2:]]
                window = Window(self._updated(node), *node.params, *shifts)
                transfers.update_window(window, operands[1], self.memory)
        else:
            _MATRIX_STEPS[node.opcode](
                self._result(node), *operands, *node.params, memory=self.memory
            )

    def _call_host(
        self, values: Sequence[Buffer], callback: str, offsets: Sequence[int], nbytes: int
    ) -> None:
        """Both cores write the same payload, and the executor makes one call for the two."""
        payload = Storage(nl.ndarray((1, nbytes), nl.uint8, nl.shared_hbm))
        for value, offset in zip(values, offsets, strict=True):
            place = Buffer(payload, value.shape2d, value.dtype, offset // value.dtype.itemsize)
            transfers.copy_matrix(place, value)
        nl.device_print(callback, payload.tensor)

    def _concat_flat(self, node: Node, parts: Sequence[Buffer]) -> None:
        if len(parts) == 1 and not parts[0].on_chip:
            source = parts[0]._replace(
                shape2d=node.shape2d, offset=parts[0].offset + node.params[0][0]
            )
            self._load_or_refer(node, source)
            return
        result, position = self._result(node), 0
        for part, (start, count) in zip(parts, node.params, strict=True):
            if count == part.size == result.size:
                transfers.copy_matrix(result, part)
            else:
                transfers.copy_run(result, position, part, start, count)
            position += count

    def _load_or_refer(self, node: Node, source: Buffer) -> None:
        """A run of a matrix in HBM is left there, unless it is read often and there is room."""
        buffer = None
        if node in self.schedule.in_hbm:
            buffer = None if source.is_whole else self._private(node)
        elif node in self.schedule.captured or (
            partition_bytes(node.shape2d, node.dtype) <= _WORTH_LOADING
            and node not in self.destinations
        ):
            buffer = self.memory.on_chip(node.shape2d, node.dtype)
        if buffer is not None:
            transfers.copy_matrix(buffer, source)
        self._bind(node, buffer or source)

    def _updated(self, node: Node) -> Buffer:
        """The node's first operand, in memory that this step may write to."""
        source, *others = node.operands
        buffer = self.buffers[source]
        if not (buffer.storage.is_writable and self._dies_here(source) and source not in others):
            copy = self.memory.in_hbm(node.shape2d, node.dtype)
            transfers.copy_matrix(copy, buffer)
            buffer = copy
        return self._bind(node, buffer)

    def _call(self, step: Step) -> None:
        (node,) = step.nodes
        (kernel,), recorder = node.params, current()
        if kernel.target != recorder.target:
            raise KernelError(
                f"it calls the kernel '{kernel.name}' for {kernel.target}, but is itself for "
                f"{recorder.target}; leave out that kernel's lnc=, or use jax_nki.target",
                location=node.location,
            )
        written = kernel.program.written_inputs
        inputs = [self._kernel_input(node, i, i in written) for i in range(len(node.operands))]
        tensors = [
            _as_tensor(buffer, shape, dtype)
            for buffer, (shape, dtype) in zip(inputs, kernel.input_types, strict=True)
        ]
        with recorder.inlining(f"_call{next(self._calls)}", kernel.check):
            if self.two_cores and (self.memory.depth or written):
                self._barrier()  # The other core may still be reading the last trip's results.
            results = [_in_hbm(result) for result in kernel.inline(*tensors)]
            if self.two_cores:
                self._barrier()
        storages = {id(buffer.storage.tensor._ir.tensor): buffer.storage for buffer in inputs}
        for returned in step.results:
            tensor = results[returned.params[0]]
            fresh = Storage(tensor, is_writable=not self.two_cores, is_shared=self.two_cores)
            storage = storages.setdefault(id(tensor._ir.tensor), fresh)
            self._bind(returned, Buffer(storage, returned.shape2d, returned.dtype))
        for operand, buffer in zip(node.operands, inputs, strict=True):
            if buffer.storage is not self.buffers[operand].storage:
                self.memory.free(buffer.storage)

    def _barrier(self) -> None:
        nisa.core_barrier(nl.ndarray((1, 1), nl.int32, nl.shared_hbm), (0, 1))

    def _kernel_input(self, call: Node, position: int, is_written: bool) -> Buffer:
        node = call.operands[position]
        buffer = self.buffers[node]
        if not is_written:
            return buffer
        is_ours = buffer.storage.is_shared if self.two_cores else buffer.storage.is_writable
        if is_ours and self._dies_here(node) and call.operands.count(node) == 1:
            return buffer
        copy = self.memory.in_hbm(node.shape2d, node.dtype, shared=self.two_cores)
        self._copy(copy, buffer)
        return copy

    # Loops.

    def _loop(self, step: Step) -> None:
        loop: Loop = step.nodes[0].params[0]
        carries, location = self.schedule.carries(loop), current().location
        finals = {final.params[0]: final for final in step.results}
        # Small carries go first, so that they are the ones in SBUF if not all can be.
        carries.sort(key=lambda carry: partition_bytes(carry.node.shape2d, carry.node.dtype))
        homes = {carry: self._home(loop, carry, finals.get(carry)) for carry in carries}

        def trip(_: Any) -> Any:
            with self.memory.loop_body():
                self._trip(loop, homes)
                current().location = location
                return loop.flag and self._register(homes[loop.flag])

        if loop.count is None:
            assert loop.flag is not None
            nl.while_loop(self._register(homes[loop.flag]), trip)
        else:
            with Scratch(self.memory) as scratch:
                count = transfers.read(self.buffers[loop.count], ONE_ELEMENT, scratch)
                trips = nisa.scalar_load(count.view)
            nl.fori_loop(0, trips, trip)
        for carry, home in homes.items():
            home.storage.loops -= 1
            if carry in finals:
                self._bind(finals[carry], self._where_needed(finals[carry], home))
            # A carry that took over its initial value's memory still has that node as a user.
            home.storage.users += self._lent.pop(carry, 0)
            self.memory.free(home.storage)

    def _where_needed(self, final: Node, home: Buffer) -> Buffer:
        """A loop keeps its carry in SBUF even if what follows the loop reads it from HBM."""
        if not (home.on_chip and final in self.schedule.in_hbm):
            return home
        self._copy(copy := self._allocate(final), home)
        return copy

    def _register(self, flag: Buffer) -> Any:
        register = nisa.register_alloc()
        with Scratch(self.memory) as scratch:
            nisa.register_load(register, transfers.read(flag, ONE_ELEMENT, scratch).view)
        return register

    def _home(self, loop: Loop, carry: Carry, final: Node | None) -> Buffer:
        """Where a carry lives, with its initial value in it."""
        node, initial = carry.node, carry.initial
        output = self.destinations.get(final) if final and carry.is_stack else None
        if output is not None and not self.memory.depth:
            output.storage.is_writable = True
            home = output
        elif initial is not None and self._can_take_over(loop, carry, initial):
            home = self.buffers[initial]
            home.storage.users -= 1
            self._lent[carry] = 1
        else:
            home = self._allocate(node)
            if initial is not None:
                self._copy(home, self.buffers[initial])
        home.storage.loops += 1
        return home._replace(shape2d=node.shape2d)

    def _can_take_over(self, loop: Loop, carry: Carry, initial: Node) -> bool:
        buffer, node = self.buffers[initial], carry.node
        uses = [loop.count, *(each.initial for each in self.schedule.carries(loop))].count(initial)
        if uses > 1 or initial in self.schedule.captured or not self._dies_here(initial):
            return False
        if self.two_cores and node in self.schedule.written_by_kernels:
            return buffer.storage.is_shared
        if buffer.on_chip:
            return node not in self.schedule.in_hbm
        is_large = partition_bytes(node.shape2d, node.dtype) > self.memory.room
        return buffer.storage.is_writable and (node in self.schedule.in_hbm or is_large)

    def _trip(self, loop: Loop, homes: dict[Carry, Buffer]) -> None:
        for carry, home in homes.items():
            if self.unread[carry.node]:
                self._bind(carry.node, home)
            if carry.next_value.scope is loop.body:
                self.destinations.setdefault(carry.next_value, home)
        self._emit_scope(loop.body)
        self._assign({home: self.buffers[carry.next_value] for carry, home in homes.items()})
        for node in dict.fromkeys(carry.next_value for carry in homes):
            if node.scope is loop.body:
                self._read_once(node)

    def _assign(self, moves: dict[Buffer, Buffer]) -> None:
        """Makes all the copies as if at once: a carry may be another's next value."""
        moves = {dst: src for dst, src in moves.items() if dst.storage is not src.storage}
        spares = []
        while moves:
            sources = {src.storage for src in moves.values()}
            ready = [dst for dst in moves if dst.storage not in sources]
            for dst in ready:
                self._copy(dst, moves.pop(dst))
            if not ready:  # A cycle, which a spare copy breaks.
                dst, src = next(iter(moves.items()))
                spares.append(spare := self.memory.place(src.shape2d, src.dtype))
                self._copy(spare, src)
                moves[dst] = spare
        for spare in spares:
            self.memory.free(spare.storage)


def _as_tensor(buffer: Buffer, shape: tuple[int, ...], dtype: Any) -> Any:
    tensor = buffer.storage.tensor.reshape(shape)
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


def _in_hbm(result: Any) -> Any:
    """What a kernel returned, as the whole tensor that it would be if the kernel stood alone."""
    tensor = NkiTensor._of(as_output(result))
    return tensor.view(nl.uint8) if tensor.dtype is bool_ else tensor
