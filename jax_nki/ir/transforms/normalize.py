"""Rewrites a program so that all it depends on is in its tensors, and is defined."""

import dataclasses
from collections.abc import Iterator

from jax_nki.ir import views
from jax_nki.ir.derivatives.decomposing import Decomposing
from jax_nki.ir.derivatives.linearization import OWN_RULE
from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import PSUM, SHARED_HBM, engine
from jax_nki.ir.errors import KernelError
from jax_nki.ir.program import Program
from jax_nki.ir.regions import Areas, region
from jax_nki.ir.statements import Allocate, Block, IfElse, Instruction, NoReorder, walk
from jax_nki.ir.transforms import assembly, padding, rewriting
from jax_nki.ir.transforms.rewriting import calls, with_blocks, written
from jax_nki.ir.values import Tensor

_ELEMENTWISE = (
    "tensor_copy",
    "tensor_tensor",
    "tensor_scalar",
    "scalar_tensor_tensor",
    "activation",
    "reciprocal",
)
_WIDEST = 8192


def normalized(program: Program, ids: Iterator[int]) -> Program:
    """The same computation, without prints, scheduling hints, addresses or hidden state."""
    cores, emitters = [], assembly.emitters(program, ids)
    padding.fill_scratch(program, emitters)
    contested = _contested(program)
    for block, emitter in zip(program.cores, emitters, strict=True):
        _require_seeds(program, block)
        carried = {x.spec.engine for x in calls(block) if x.has(Effect.READS_ACCUMULATORS)}
        _Expansion(program, Decomposing(emitter, carried), contested).expand(block)
        block = padding.with_defined_tiles(program, emitter.blocks[0], emitter)
        placed = (x.tensor for x in walk(block) if isinstance(x, Allocate) and x.tensor.address)
        free = {each.id: dataclasses.replace(each, address=None) for each in placed}
        cores.append(rewriting.renamed(block, free))
    return dataclasses.replace(program, cores=tuple(cores))


def _contested(program: Program) -> Tensor | None:
    """A tensor that is written, and of which both cores use some element, if there is any."""
    tensors, areas = {}, [Areas() for _ in program.cores]
    for block, touched in zip(program.cores, areas, strict=True) if len(areas) > 1 else ():
        for view in (view for call in calls(block) for view, _ in call.accesses):
            if view.space is SHARED_HBM and view.tensor.id in program.written:
                tensors[view.tensor.id] = view.tensor
                touched[view.tensor.id] += region(view)
    return next((x for key, x in tensors.items() if areas[0][key].meets(areas[1][key])), None)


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

    def __init__(
        self, program: Program, decomposing: Decomposing, contested: Tensor | None
    ) -> None:
        self._program, self._decomposing, self._contested = program, decomposing, contested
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
                    for part in _in_column_blocks(self._with_accumulate(each)):
                        e.append(part)
                if self._contested and each.has(Effect.CORE_EXCHANGE | Effect.COLLECTIVE):
                    # It orders the cores' uses of HBM, even if no derivative needs its data.
                    e.emit("core_barrier", self._contested.whole(), (0, 1))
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


def _in_column_blocks(call: Instruction) -> list[Instruction]:
    """Cuts up a wide elementwise call, whose derivative needs several float32 tiles of its size."""
    is_plain = call.spec.name in _ELEMENTWISE and call.effects is Effect.NONE
    if not is_plain or (dst := call.view("dst")).columns <= _WIDEST:
        return [call]
    flat = {}
    for _, _, view in call.operands():
        is_aliased = (
            view.tensor is dst.tensor and view != dst and region(view).overlaps(region(dst))
        )
        whole = views.reshaped(view, (view.rows, view.columns))
        if is_aliased or whole is None or view.index is not None:
            return [call]
        flat[id(view)] = whole

    def part(left: int) -> Instruction:
        cut = {
            k: views.sliced(x, 1, left, left + _WIDEST) if x.columns > 1 else x
            for k, x in flat.items()
        }
        return rewriting.with_operands(call, lambda view: cut[id(view)], name=None)

    return [part(left) for left in range(0, dst.columns, _WIDEST)]
