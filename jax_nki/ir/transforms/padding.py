"""Fills with ones the floats that a kernel may read where nothing has written.

Kernels compute on such padding and then discard it. Its cotangent is zero, but a NaN there times
that zero would still reach the sums of a backward pass.
"""

from collections.abc import Sequence

from jax_nki.ir.derivatives.emitter import Emitter
from jax_nki.ir.derivatives.linearization import OWN_RULE
from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import SHARED_HBM
from jax_nki.ir.errors import KernelError
from jax_nki.ir.kinds import Access
from jax_nki.ir.program import Program
from jax_nki.ir.regions import Areas, region
from jax_nki.ir.statements import Allocate, Block, Instruction
from jax_nki.ir.transforms import assembly
from jax_nki.ir.transforms.rewriting import calls, with_blocks, written
from jax_nki.ir.values import Tensor


def fill_scratch(program: Program, cores: Sequence[Emitter]) -> None:
    """Fills each tensor in HBM that is read somewhere that neither core is sure to write."""
    given, stored, reads = {each.id for each in program.inputs}, Areas(), []
    for core, block in enumerate(program.cores):
        for call in (each for each in calls(block) if not each.has(Effect.BARRIER)):
            for view, access in call.accesses:
                tensor = view.tensor
                if tensor.on_chip or tensor.id in given or tensor.constant is not None:
                    continue
                if access is Access.READ and tensor.dtype.family == "float":
                    reads.append((core, tensor, region(view)))
                elif access is Access.WRITE and region(view).is_exact:
                    stored[tensor.id] += region(view)
    undefined = {
        tensor.id: (core, tensor)
        for core, tensor, reached in reads
        if not stored[tensor.id].covers(reached if reached.is_exact else region(tensor.whole()))
    }
    for core, tensor in undefined.values():
        cores[core].fill(tensor.whole(), 1.0)
        if tensor.space is SHARED_HBM:
            assembly.barrier(cores, tensor)


def with_defined_tiles(program: Program, block: Block, emitter: Emitter) -> Block:
    """Fills each such tile just before its first use."""
    undefined: dict[int, Tensor] = {}

    def find(block: Block, defined: Areas) -> None:
        for each in block:
            for inner in each.blocks:
                find(inner, Areas(defined))
            if not isinstance(each, Instruction) or each.has(Effect.BARRIER):
                continue
            for view, access in each.accesses:
                tensor = view.tensor
                if access is Access.READ and tensor.on_chip and tensor.dtype.family == "float":
                    wanted = region(view if view.index is None else tensor.whole())
                    if not defined[tensor.id].covers(wanted):
                        undefined[tensor.id] = tensor
                        if tensor.address and not defined[tensor.id] and tensor.id not in stored:
                            raise KernelError(
                                f"it reads {tensor}, which only a tile at the same address can "
                                f"have filled; use a view of that tile, or {OWN_RULE}",
                                program.name,
                                each.location,
                            )
            for view, access in each.accesses:
                if access is Access.WRITE and view.tensor.on_chip and region(view).is_exact:
                    defined[view.tensor.id] += region(view)

    def fill(block: Block) -> Block:
        pending: dict[int, Tensor] = {}
        with emitter.apart() as result:
            for each in block:
                emitter.location = each.location
                if isinstance(each, Allocate) and each.tensor.id in undefined:
                    pending[each.tensor.id] = each.tensor
                for call in calls([each]) if pending else ():
                    for view, _ in call.accesses:
                        if tensor := pending.pop(view.tensor.id, None):
                            emitter.fill(tensor.whole(), 1.0)
                result.append(with_blocks(each, map(fill, each.blocks)) if each.blocks else each)
        return result

    stored = {view.tensor.id for call in calls(block) for view in written(call)}
    find(block, Areas())
    return fill(block) if undefined else block
