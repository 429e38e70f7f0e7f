"""Records one core's part of a kernel by following its plan.

At LNC2 both cores follow the same plan, each in memory of its own, and they exchange tiles
in SBUF. Only an inlined kernel shares memory between them, so only its buffers need barriers.
"""

import itertools
from collections.abc import Sequence

from jax_nki.codegen import forwarding
from jax_nki.codegen.emit import transfers, unfused
from jax_nki.codegen.emit.fused import emit_fused
from jax_nki.codegen.emit.memory import Memory, Scratch
from jax_nki.codegen.emit.tiles import TileView
from jax_nki.codegen.graph.shapes import AccessPattern, Shape, Shape2D
from jax_nki.codegen.plan import commands
from jax_nki.ir.dtypes import DType, bool_
from jax_nki.ir.findings import Topic
from jax_nki.ir.values import View
from jax_nki.kernels.lib.portable import core_barrier
from jax_nki.lang.nki import isa as nisa
from jax_nki.lang.nki import language as nl
from jax_nki.lang.recorder import current
from jax_nki.lang.scalars import RunTimeInteger
from jax_nki.lang.tensor import NkiTensor
from jax_nki.lang.tracing import as_output


def emit_kernel(
    plan: commands.Plan, shapes: Sequence[Shape], *inputs: NkiTensor
) -> list[NkiTensor]:
    """Records the plan on these inputs, and returns the outputs, which have the given shapes."""
    recorder, memory = current(), Memory(plan)
    # These hazards follow from the user's loops, and the compiler has avoided those that it can.
    recorder.accepted |= {Topic.NESTED_LOOPS, Topic.RING_IN_LOOP, Topic.UNFENCED_LOOPS}
    memory.tensors |= {each: inputs[position] for position, each in plan.inputs.items()}
    location, recorder.location = recorder.location, plan.graph.top.nodes[0].location
    for output, shape in zip(plan.outputs, shapes, strict=True):
        memory.tensors[output] = nl.ndarray(shape, output.dtype, nl.shared_hbm)
    _Emitter(memory).run(plan.commands)
    recorder.location = location
    return [memory.tensors[output] for output in plan.outputs]


class _Emitter:
    def __init__(self, memory: Memory) -> None:
        self.memory, self._calls = memory, itertools.count()

    def run(self, body: Sequence[commands.Command]) -> None:
        memory = self.memory
        for command in body:
            current().location = command.location
            match command:
                case commands.Allocate(allocation):
                    memory.allocate(allocation)
                case commands.Free(allocation):
                    memory.free(allocation)
                case commands.Copy(dst, src):
                    self._copy(dst, src)
                case commands.Compute(group, buffers, overwriting):
                    matrices = {node: memory.matrix(buffer) for node, buffer in buffers.items()}
                    if group.shape2d:
                        emit_fused(group, matrices, overwriting, memory)
                    else:
                        unfused.emit_node(group.nodes[0], matrices, memory)
                case commands.CallKernel():
                    self._call(command)
                case commands.RunLoop():
                    self._loop(command)

    def _copy(self, dst: commands.Buffer, src: commands.Buffer) -> None:
        """Barriers keep a write to shared memory apart from the other core's reads of it."""
        matrix = self.memory.matrix(dst)
        if dst.is_shared:
            core_barrier(matrix.tensor)
        transfers.copy_matrix(matrix, self.memory.matrix(src))
        if dst.is_shared:
            core_barrier(matrix.tensor)

    def _call(self, call: commands.CallKernel) -> None:
        kernel, block = call.kernel, current().open_blocks[-1].block
        start, tensors = len(block), []
        for buffer, (shape, dtype) in zip(call.inputs, kernel.input_types, strict=True):
            if buffer.on_chip:  # The kernel is shown a tensor that is then removed.
                tensors.append(nl.ndarray(shape, dtype, nl.private_hbm))
            else:
                tensors.append(_viewed_as(self.memory.tensors[buffer.allocation], shape, dtype))
        shares = kernel.target.lnc > 1 and forwarding.shares_memory(kernel.program, call.forwarded)
        with current().inlining(f"_call{next(self._calls)}", kernel.check):
            if shares and (self.memory.depth or kernel.program.written_inputs):
                _barrier()  # The other core may still be reading the last trip's results.
            results = [_whole_tensor(result) for result in kernel.inline(*tensors)]
            if shares:
                _barrier()
        self.memory.tensors |= {each: results[position] for position, each in call.results.items()}
        pairs = [*zip(tensors, call.inputs, strict=True)]
        pairs += ((results[position], buffer) for position, buffer in call.forwarded.items())
        in_sbuf = {x._ir.tensor.id: self._locator(buffer) for x, buffer in pairs if buffer.on_chip}
        forwarding.forward(block, in_sbuf, start)

    def _locator(self, buffer: commands.Buffer) -> tuple[Shape2D, forwarding.Locate]:
        tensor = self.memory.tensors[buffer.allocation]

        def locate(rows: int, offset: int, dims: AccessPattern) -> View:
            return TileView(tensor, buffer.dtype, rows, offset, dims).operand._ir

        return buffer.shape2d, locate

    def _loop(self, loop: commands.RunLoop) -> None:
        control = self.memory.matrix(loop.control)

        # Only NKI 0.8 loops on a scalar, and it is the release that deprecates registers.
        needs_register = loop.keyword == "while" and not current().target.has_nki_08

        def load_control() -> RunTimeInteger:
            with Scratch(self.memory) as scratch:
                cell = transfers.read_scalar(control, scratch)
                if not needs_register:
                    return nisa.scalar_load(cell)
                nisa.register_load(register := nisa.register_alloc(), cell)
                return register

        def trip(*_: object) -> RunTimeInteger | None:
            with self.memory.loop_body(loop.sbuf_bytes):
                self.run(loop.body)
                current().location = loop.location
                return load_control() if loop.keyword == "while" else None

        if loop.keyword == "while":
            nl.while_loop(load_control(), trip)
        elif loop.keyword == "if" and current().target.has_nki_08:
            nl.if_else(load_control(), trip)
        else:
            nl.fori_loop(0, load_control(), trip)


def _barrier() -> None:
    core_barrier(nl.ndarray((1, 1), nl.int32, nl.shared_hbm))


def _viewed_as(tensor: NkiTensor, shape: Shape, dtype: DType) -> NkiTensor:
    tensor = tensor.reshape(shape)
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


def _whole_tensor(result: NkiTensor) -> NkiTensor:
    """What a kernel returned, as the tensor in HBM that it would be if the kernel stood alone."""
    tensor = NkiTensor._of(as_output(result))
    return tensor.view(nl.uint8) if tensor.dtype is bool_ else tensor
