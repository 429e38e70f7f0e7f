"""Rewrites a program so that all it depends on is in its tensors, and is defined."""

import dataclasses
from collections.abc import Iterator

from jax_nki.ir.derivatives.decomposing import Decomposing
from jax_nki.ir.derivatives.emitter import Emitter
from jax_nki.ir.derivatives.linearization import OWN_RULE
from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import PSUM, engine
from jax_nki.ir.errors import KernelError
from jax_nki.ir.kinds import Access
from jax_nki.ir.program import Program
from jax_nki.ir.regions import Areas, region
from jax_nki.ir.statements import Allocate, Block, IfElse, Instruction, NoReorder, walk
from jax_nki.ir.transforms import rewriting
from jax_nki.ir.transforms.rewriting import calls, with_blocks, written
from jax_nki.ir.values import Tensor


def normalized(program: Program, ids: Iterator[int]) -> Program:
    """The same computation, without prints, scheduling hints, addresses or hidden state."""
    cores = []
    for block in program.cores:
        _require_seeds(program, block)
        emitter = Emitter(program.target, ids, next(walk(block)).location) if block else None
        if emitter is not None:
            carried = {x.spec.engine for x in calls(block) if x.has(Effect.READS_ACCUMULATORS)}
            _Expansion(program, Decomposing(emitter, carried)).expand(block)
            block = _with_defined_tiles(program, emitter.blocks[0], emitter)
        placed = (x.tensor for x in walk(block) if isinstance(x, Allocate) and x.tensor.address)
        free = {each.id: dataclasses.replace(each, address=None) for each in placed}
        cores.append(rewriting.renamed(block, free))
    return dataclasses.replace(program, cores=tuple(cores))


def _require_seeds(program: Program, block: Block) -> None:
    """A derivative draws the kernel's random numbers again, so they must be the same ones."""
    seeded = set()
    for call in (each for each in calls(block) if each.has(Effect.HIDDEN_STATE)):
        unit = call.arguments.get("engine", call.spec.engine)
        if not written(call):
            seeded.add(unit)
        elif unit not in seeded:
            raise KernelError(
                f"{call.spec.name} draws numbers that its derivative could not draw again; seed "
                f"the generator from an argument first, or {OWN_RULE}",
                program.name,
                call.location,
            )


class _Expansion:
    """Applies the decompositions, and says of each matmul whether it adds, if that is known."""

    def __init__(self, program: Program, decomposing: Decomposing) -> None:
        self._program, self._decomposing = program, decomposing
        self._surely, self._possibly = Areas(), Areas()  # Where a matmul has written.
        self._copied_into = Areas()

    def expand(self, block: Block) -> None:
        e = self._decomposing.emitter
        for each in block:
            e.location = each.location
            if isinstance(each, NoReorder):
                self.expand(each.body)
            elif isinstance(each, Instruction):
                decompose = each.spec.decomposition
                if not (
                    each.has(Effect.PRINT) or (decompose and decompose(self._decomposing, each))
                ):
                    e.append(self._with_accumulate(each))
            elif isinstance(each, Allocate):
                e.append(each)
            else:
                if not isinstance(each, IfElse):
                    self._note_earlier_trips(each.blocks[0])
                before, blocks = self._surely, []
                for inner in each.blocks:
                    self._surely = Areas(before)
                    with e.nested([]):
                        self.expand(inner)
                        blocks.append(e.blocks[-1])
                self._surely = before
                e.append(with_blocks(each, blocks))

    def _note_earlier_trips(self, body: Block) -> None:
        local = {each.tensor.id for each in walk(body) if isinstance(each, Allocate)}
        for call in filter(_multiplies, calls(body)):
            if (dst := call.view("dst")).tensor.id not in local:
                self._possibly[dst.tensor.id] += region(dst)

    def _with_accumulate(self, call: Instruction) -> Instruction:
        if not _multiplies(call):
            for view in written(call):
                if view.space is PSUM and call.spec.name != "memset":
                    self._copied_into[view.tensor.id] += region(view)
            return call
        key, reached = call.view("dst").tensor.id, region(call.view("dst"))
        if call.has(Effect.AUTO_ACCUMULATE):
            adds = self._surely[key].covers(reached)
            if adds or not self._possibly[key].overlaps(reached):
                call = Instruction(call.location, call.spec, call.arguments | {"accumulate": adds})
            elif self._copied_into[key].overlaps(reached):
                raise KernelError(
                    "only the chip knows where this matmul adds, and where it overwrites what "
                    f"another instruction left; pass accumulate=, or {OWN_RULE}",
                    self._program.name,
                    call.location,
                )
        self._possibly[key] += reached
        if reached.is_exact:
            self._surely[key] += reached
        return call


def _multiplies(call: Instruction) -> bool:
    is_matmul = call.spec.engine is engine.tensor and "accumulate" in call.arguments
    return is_matmul and not call.arguments.get("is_transpose")


def _with_defined_tiles(program: Program, block: Block, emitter: Emitter) -> Block:
    """Fills with ones the float tiles that may be read where nothing has written.

    Kernels compute on such padding and then discard it. Its cotangent is zero, but a NaN there
    times that zero would still reach the sums of a backward pass.
    """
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
