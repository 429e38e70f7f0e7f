"""One core's statements, repeated by a Python loop for each lane of a `vmap`."""

import contextlib
import dataclasses
import itertools

from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import PRIVATE_HBM, SHARED_HBM
from jax_nki.ir.lanes import Lanes
from jax_nki.ir.printer.literals import literal
from jax_nki.ir.printer.statements import CorePrinter
from jax_nki.ir.printer.views import Variable, format_result
from jax_nki.ir.program import Program
from jax_nki.ir.statements import Allocate, Block, walk
from jax_nki.ir.values import Tensor


class BatchedPrinter(CorePrinter):
    """Unrolls the lanes, since a dynamic loop around a dynamic loop does not compile reliably.

    A lane works in place on its part of the batched inputs and outputs. A tensor for which that
    is unsafe is staged: the lane gets its own buffer, which is copied in before and out after.
    """

    def __init__(self, program: Program, constants: dict[str, str], lanes: Lanes) -> None:
        super().__init__(program, constants)
        self._lanes = lanes
        self._position = tuple(f"lane{dim}" for dim in range(len(lanes.shape)))
        self._written = {program.inputs[i].id for i in program.written_inputs}
        self._staged = _needing_own_buffer(program) | self.made_by_calls

    def label(self, name: str) -> str:
        return f"{literal(name)} + suffix"

    def body(self, block: Block) -> list[str]:
        inputs = {each.id: self._batched_input(i) for i, each in enumerate(self.program.inputs)}
        destinations = self._destinations(inputs)
        for statement in walk(block):
            if isinstance(statement, Allocate) and statement.tensor.constant is not None:
                self.allocate(statement.tensor)
        self.variables.update(inputs)
        for tensor, variable in destinations.values():
            if tensor.id not in self._staged:
                self.variables.setdefault(tensor.id, variable)
        with contextlib.ExitStack() as loops:
            for index, size in zip(self._position, self._lanes.shape, strict=True):
                loops.enter_context(self.indented(f"for {index} in range({size}):"))
            self.line('suffix = f"_lane' + "_".join(f"{{{i}}}" for i in self._position) + '"')
            for tensor in self.program.inputs:
                if tensor.id in self._staged and inputs[tensor.id].leading:
                    self._copy_in(tensor)
            self.block(block)
            for tensor, variable in destinations.values():
                if self.variables[tensor.id] != variable:
                    self._copy_out(tensor, variable)
        return [format_result(x, destinations[x.tensor.id][1]) for x in self.program.outputs]

    def _batched_input(self, i: int) -> Variable:
        position = itertools.compress(self._position, self._lanes.mapped[i])
        return Variable(f"in{i}", self._lanes.leading_shape(i), tuple(position))

    def _destinations(self, inputs: dict[int, Variable]) -> dict[int, tuple[Tensor, Variable]]:
        """Where each lane leaves what it returns or changes, allocating outputs once."""
        found = {x.id: (x, inputs[x.id]) for x in self.program.inputs if x.id in self._written}
        for view in self.program.outputs:
            tensor = view.tensor
            if tensor.id not in found:
                variable = Variable(self.fresh("out"), self._lanes.shape, self._position)
                label = literal(tensor.name) if tensor.name and tensor.id not in inputs else None
                self.ndarray(variable.name, tensor, variable.leading + tensor.shape, label)
                found[tensor.id] = tensor, variable
        return found

    def _copy_in(self, tensor: Tensor) -> None:
        source = self.variables[tensor.id]
        buffer = f"{source.name}_staged"
        is_shared = tensor.id in self._written and self.program.target.lnc > 1
        like = dataclasses.replace(tensor, space=SHARED_HBM if is_shared else PRIVATE_HBM)
        self.ndarray(buffer, like, tensor.shape, self.label(buffer))
        self.call("nisa.dma_copy", [f"dst={buffer}", f"src={source.subscripted()}"])
        self.variables[tensor.id] = Variable(buffer)
        if is_shared:
            self._wait_for_other_core(buffer)

    def _copy_out(self, tensor: Tensor, destination: Variable) -> None:
        source = self.variables[tensor.id].subscripted()
        is_read_only = tensor.constant is not None or (
            tensor in self.program.inputs and tensor.id not in self._written
        )
        if self.program.target.lnc > 1 and not is_read_only:
            self._wait_for_other_core(source)
        self.call("nisa.dma_copy", [f"dst={destination.subscripted()}", f"src={source}"])

    def _wait_for_other_core(self, buffer: str) -> None:
        module = "nki.lnc" if self.program.target.has_nki_08 else "nisa"
        self.call(f"{module}.core_barrier", [buffer, "(0, 1)"])


def _needing_own_buffer(program: Program) -> set[int]:
    """The tensors whose lanes cannot simply lie side by side."""
    return {
        view.tensor.id
        for each in program.instructions()
        for _, _, view in each.operands()
        # An index that ought to be skipped would land in the next lane.
        if (view.index is not None and each.has(Effect.SKIPS_OUT_OF_BOUNDS))
        # The next lane would start in the middle of an element.
        or view.tensor.nbytes % view.dtype.itemsize
    }
