"""`nl.broadcast_to` across partitions, as AWS's compiler would run it.

It is recorded as a row of ones, and then a matmul and a copy to SBUF for each bank of PSUM. AWS
documents only the matmul. The rest is left to its compiler, so the recording overstates the work.
"""

import dataclasses
from collections.abc import Sequence

from jax_nki.ir import dtypes
from jax_nki.ir.chips import Chip
from jax_nki.ir.enums import PSUM, engine
from jax_nki.ir.statements import Instruction
from jax_nki.ir.values import View
from jax_nki.profiling.model import rates
from jax_nki.profiling.model.basic_blocks import BasicBlock, LiveInstruction


def as_compiled(block: BasicBlock, chip: Chip) -> BasicBlock:
    """Returns `block` without the work that the compiler would spare its broadcasts."""
    steps, dropped = list(block.steps), set()
    for at in range(len(steps)):
        if not (copies := _copies(steps, at)):
            continue
        dropped.add(at)  # The ones are a constant.
        last_matmul, ones = steps[copies[-1] - 1], steps[at].allocated
        steps[copies[-1] - 1] = last_matmul._replace(
            freed=[tile for tile in last_matmul.freed if tile not in ones]
        )
        if len(copies) == 1 and (reader := _reader_from_psum(steps, copies[0], chip)):
            steps[reader] = _bypassing(steps[copies[0]], steps[reader])
            dropped.add(copies[0])
        elif chip.generation < 3:  # There the Scalar engine copies with an activation.
            for each in copies:
                call = _with_arguments(steps[each].instruction, engine=engine.scalar)
                steps[each] = steps[each]._replace(instruction=call)
    return dataclasses.replace(block, steps=[x for at, x in enumerate(steps) if at not in dropped])


def _copies(steps: Sequence[LiveInstruction], start: int) -> list[int]:
    """The positions of the copies of the broadcast that begins at `start`, if one does.

    Its instructions all come from one source line, unlike the same ones written out by hand.
    """
    fill, copies = steps[start].instruction, list[int]()
    if fill.spec.name != "memset" or fill.view("dst").rows != 1:
        return copies
    for at in range(start + 2, len(steps), 2):
        matmul, copy = steps[at - 1].instruction, steps[at].instruction
        if not (
            (matmul.spec.name, copy.spec.name) == ("nc_matmul", "tensor_copy")
            and fill.location == matmul.location == copy.location
            and matmul.arguments["is_stationary_onezero"]
            and matmul.view("stationary") == fill.view("dst")
            and matmul.view("dst") == copy.view("src")
        ):
            break
        copies.append(at)
    return copies


def _reader_from_psum(steps: Sequence[LiveInstruction], copy: int, chip: Chip) -> int | None:
    """The position of the only user of the tile that `copy` makes, if it could read PSUM instead.

    It must come before any other tile needs PSUM, so that the kernel needs no more banks.
    """
    tile = steps[copy].instruction.view("dst").tensor
    if tile.dtype is not dtypes.float32:
        return None
    for at in range(copy + 1, len(steps)):
        call, allocated, freed = steps[at]
        if any(each.space is PSUM for each in allocated):
            return None
        if uses := sum(view.tensor is tile for view, _ in call.accesses):
            if uses > 1 or tile not in freed or call.spec.name != "tensor_tensor":
                return None
            inputs = [call.view(name).tensor for name in ("data1", "data2")]
            is_on_vector = rates.engines(call, call.work().engine, chip) == (engine.vector,)
            fits = tile in inputs and all(each.space is not PSUM for each in inputs)
            return at if fits and is_on_vector else None
    return None


def _bypassing(copy: LiveInstruction, reader: LiveInstruction) -> LiveInstruction:
    """Returns `reader` with the source of `copy` in place of its destination."""
    source, tile = (copy.instruction.view(name).tensor for name in ("src", "dst"))
    moved = {
        name: dataclasses.replace(view, tensor=source)
        for name, _, view in reader.instruction.operands()
        if view.tensor is tile
    }
    freed = [source if each is tile else each for each in reader.freed]
    return LiveInstruction(_with_arguments(reader.instruction, **moved), reader.allocated, freed)


def _with_arguments(call: Instruction, **changes: View | engine) -> Instruction:
    return Instruction(call.location, call.spec, {**call.arguments, **changes}, call.result)
