"""Rules on what each tensor is used for: outputs, collectives' buffers, accumulators, names."""

from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import PRIVATE_HBM, PSUM, SBUF, SHARED_HBM, engine
from jax_nki.ir.errors import Location
from jax_nki.ir.findings import Findings, hazard, unsupported
from jax_nki.ir.kinds import Access
from jax_nki.ir.program import Program
from jax_nki.ir.statements import Allocate, Block, Instruction, walk
from jax_nki.ir.values import Tensor, View

REPLICA_GROUPS = 16


def check(program: Program, block: Block) -> Findings:
    uses = _Uses(program)
    for statement in walk(block):
        if type(statement) is Allocate:
            yield from uses.allocation(statement.tensor, statement.location)
        elif type(statement) is Instruction:
            if statement.has(Effect.COLLECTIVE) or statement.spec.refuses_kernel_io:
                yield from uses.internal_buffers(statement)
            elif statement.spec.engine is engine.dma:
                yield from _dynamic_sources(statement)
            elif isinstance(dst := statement.arguments.get("dst"), View) and dst.space is PSUM:
                yield from uses.psum_write(statement, dst.tensor)


class _Uses:
    """What one core has done with its tensors so far."""

    def __init__(self, program: Program) -> None:
        self._lnc = program.target.lnc
        self._outputs = {view.tensor.id for view in program.outputs}
        self._boundary = self._outputs | {tensor.id for tensor in program.inputs}
        self._names: dict[str, Location] = {}
        self._repeating: set[Location] = set()
        self._unnamed: dict[int, Location] = {}
        self._multiplied: set[int] = set()
        self._filled_by: dict[int, str] = {}

    def allocation(self, tensor: Tensor, location: Location) -> Findings:
        if tensor.id in self._outputs and tensor.space is PRIVATE_HBM:
            yield hazard(f"the output {tensor} should be allocated in nl.shared_hbm").at(location)
        if not tensor.name:
            if not tensor.on_chip and tensor.constant is None:
                self._unnamed[tensor.id] = location
        elif tensor.name not in self._names:
            self._names[tensor.name] = location
        elif location not in self._repeating:
            self._repeating.add(location)
            yield hazard(
                f"the name '{tensor.name}' was already given to a tensor at "
                f"{self._names[tensor.name]}, and AWS's compiler identifies tensors by name; "
                "make each name unique, for instance with the loop's index"
            ).at(location)

    def internal_buffers(self, each: Instruction) -> Findings:
        """Checks a call that may not touch the kernel's inputs and outputs."""
        spec = each.spec
        for name, _, view in each.operands():
            if view.tensor.id in self._boundary:
                yield unsupported(
                    f"{spec.name}: {name} is an input or output of the kernel; "
                    "go through a tensor of your own with nisa.dma_copy"
                ).at(each.location)
            elif each.has(Effect.COLLECTIVE):
                if view.space is SHARED_HBM and self._lnc == 1:
                    yield hazard(
                        f"{spec.name}: {name} is in shared_hbm, which NKI 0.7 and later may "
                        "refuse at LNC1; allocate it in nl.private_hbm"
                    ).at(each.location)
                if allocated := self._unnamed.pop(view.tensor.id, None):
                    yield hazard(
                        f"{view.tensor} is a buffer of {spec.name} and has no name, which has "
                        "failed to compile (NCC_IBIR440); give it a unique name="
                    ).at(allocated)

    def psum_write(self, each: Instruction, tile: Tensor) -> Findings:
        # A tile with an address may continue a sum that another at that address began.
        if each.has(Effect.ADDS_TO_PSUM) and tile.id not in self._multiplied and not tile.address:
            filler = self._filled_by.get(tile.id)
            state = f"only {filler} has written" if filler else "nothing has written"
            yield hazard(
                f"{each.spec.name}: accumulate=True adds to {tile}, which {state}, and that is "
                f"undefined{' before trn3' if filler else ''}; pass accumulate=False to the first "
                "matmul",
                before=4 if filler else None,
            ).at(each.location)
        if each.spec.engine is engine.tensor:  # A transpose counts as a matmul too.
            self._multiplied.add(tile.id)
        self._filled_by[tile.id] = each.spec.name


def _dynamic_sources(each: Instruction) -> Findings:
    for name, kind, view in each.operands():
        has_offset = view.index is not None and not view.run_time_dims
        if has_offset and view.space is SBUF and kind.access is Access.READ:
            yield hazard(
                f"{each.spec.name}: {name} is an SBUF view with a run-time offset, which has "
                "crashed AWS's compiler; copy it to a tile with nisa.tensor_copy first"
            ).at(each.location)


def unwritten_outputs(program: Program) -> Findings:
    unwritten = {view.tensor.id for view in program.outputs if view.tensor.constant is None}
    unwritten -= program.written
    for statement in walk(program.cores[0]) if unwritten else ():
        if isinstance(statement, Allocate) and statement.tensor.id in unwritten:
            yield hazard(
                f"the output {statement.tensor} is never written, so it holds whatever was in "
                "memory; store to it with nisa.dma_copy"
            ).at(statement.location)


def unwritten_operands(program: Program) -> Findings:
    """Finds the tensors that are read before anything has written to any part of them."""
    inputs = {tensor.id for tensor in program.inputs}
    for block, lives in zip(program.cores, program.lifetimes, strict=True):
        statements = list(walk(block))
        for key, life in lives.items():
            tensor, first = life.tensor, statements[life.first_use]
            # Tiles with addresses may overlap, so another may have filled one.
            if life.overwritten or key in inputs or tensor.address or tensor.constant is not None:
                continue
            assert isinstance(first, Instruction)
            uses = {access for view, access in first.accesses if view.tensor is tensor}
            if Access.READ not in uses or first.has(Effect.BARRIER):
                continue
            # The other core may have written it, or an earlier trip that skipped this read.
            may_follow = tensor.space is SHARED_HBM or (life.loop is not None and len(uses) == 1)
            if key not in program.written or not may_follow:
                yield hazard(
                    f"{first.spec.name} reads {tensor}, which nothing has written, so it holds "
                    "whatever was in memory; fill it first, as nisa.memset does"
                ).at(first.location)


def replica_groups(program: Program) -> Findings:
    lines = [line for use, line in program.rank_uses.items() if use.groups is not None]
    if len(lines) > REPLICA_GROUPS:
        yield hazard(
            f"the kernel uses {len(lines)} different replica groups, but the Neuron runtime holds "
            f"{REPLICA_GROUPS} for a whole program; use fewer"
        ).at(lines[REPLICA_GROUPS])
