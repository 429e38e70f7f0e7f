"""The optional run-time checks, as ops that are added to a program's code.

The ops are defined in `csrc/instructions/instrumentation.cc`.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jax_nki.backends.cpu.wire import Encodable, Op, Table
from jax_nki.ir import accuracy
from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import SHARED_HBM, engine
from jax_nki.ir.instructions.elementwise import ON_GPSIMD, tensor_tensor
from jax_nki.ir.kinds import Access
from jax_nki.ir.operators import Operator
from jax_nki.ir.program import Program
from jax_nki.ir.statements import Allocate, Block, Instruction, NoReorder
from jax_nki.ir.values import Tensor, View


class Checks(NamedTuple):
    """The optional checks, as `simulate` describes them."""

    uninitialized: bool = False
    races: bool = False
    max_trips: int | None = None
    chip_accuracy: bool = False


class Instrumentation:
    """What one encoding of a program checks.

    With `checks.uninitialized` it is for the trials of `uninitialized.py`, and not for a real run.

    Attributes:
      sources: Numbers the descriptions of the tensors that start out uninitialised.
    """

    def __init__(self, program: Program, checks: Checks) -> None:
        self.checks = checks
        self.sources: Table[str] = Table()
        self._allocations = allocations(program) if checks.uninitialized else {}
        # Cores whose loops and branches do not pair up are a matter for the recorder's checks.
        structures = [_control_flow(block) for block in program.cores]
        self.compares_cores = len(structures) == 2 and structures[0] == structures[1]
        self._granules = _granules(program) if checks.races and len(structures) == 2 else {}

    def source(self, tensor: Tensor) -> int:
        return self.sources[self._allocations.get(tensor.id, str(tensor))]

    def arguments(self, call: Instruction) -> Mapping[str, Encodable]:
        """The arguments for the executor, which with `chip_accuracy` say how the chip errs."""
        given = call.arguments
        if not self.checks.chip_accuracy or not isinstance(op := given.get("op"), Operator):
            return given
        if call.spec.engine is engine.scalar:
            return {**given, "bands": accuracy.bands(op, given.get("engine"))}
        if call.spec is tensor_tensor and op not in ON_GPSIMD:  # It rounds integers to float32.
            return {**given, "engine": engine.vector}
        return given

    def race_ops(self, core: int, call: Instruction, *, of_writes: bool) -> Iterator[Op]:
        """The ops that tell the race detector what `call` reads, or what it writes."""
        if not self._granules:
            return
        for view, access in _shared_operands(call):
            tensor = view.tensor
            if tensor.id in self._granules and (access is not Access.READ) == of_writes:
                arguments: dict[str, Encodable] = {
                    "view": view,
                    "skips": call.has(Effect.SKIPS_OUT_OF_BOUNDS),
                    "core": core,
                    "is_write": of_writes,
                    "line": str(call.location),
                    "key": tensor.id,
                    "granule": self._granules[tensor.id],
                    "tensor": str(tensor),
                    "shape": tensor.shape,
                    "itemsize": tensor.dtype.itemsize,
                }
                if view.run_time_dims:
                    arguments["dims"] = view.run_time_dims
                yield Op("note_access", call.location, arguments)


def allocations(program: Program) -> dict[int, str]:
    """By id, each tensor that the kernel allocates and where, as a message shows them."""
    return {
        each.tensor.id: f"{each.tensor}, allocated at {each.location}"
        for each in program.statements()
        if isinstance(each, Allocate)
    }


def _control_flow(block: Block) -> list[object]:
    """The nesting of a block's loops and branches."""
    structure: list[object] = []
    for statement in block:
        if isinstance(statement, NoReorder):
            structure += _control_flow(statement.body)
        elif statement.blocks:
            structure.append((type(statement), *map(_control_flow, statement.blocks)))
    return structure


def _shared_operands(call: Instruction) -> Iterator[tuple[View, Access]]:
    """Yields the operands in shared HBM, or none if the cores wait for each other at `call`."""
    if not call.has(Effect.COLLECTIVE | Effect.BARRIER):
        for _, kind, view in call.operands():
            if view.space is SHARED_HBM:
                yield view, kind.access


def _granules(program: Program) -> dict[int, int]:
    """For each shared tensor that is written, the bytes that are only ever touched together."""
    granules: dict[int, int] = {}
    written = set()
    for call in program.instructions():
        for view, access in _shared_operands(call):
            key = view.tensor.id
            granules[key] = math.gcd(granules.get(key, 4), view.dtype.itemsize)
            if access is not Access.READ:
                written.add(key)
    return {key: granule for key, granule in granules.items() if key in written}
