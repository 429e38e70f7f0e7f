"""Forward mode: each instruction is preceded by those that update its results' tangents."""

from collections.abc import Sequence

from jax_nki.ir import dtypes
from jax_nki.ir.derivatives.emitter import Emitter
from jax_nki.ir.derivatives.expressions import Evaluation
from jax_nki.ir.dtypes import DType
from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import SHARED_HBM
from jax_nki.ir.program import Program
from jax_nki.ir.statements import Allocate, Instruction
from jax_nki.ir.transforms import assembly, rewriting, spilling
from jax_nki.ir.transforms.activity import Activity, Key
from jax_nki.ir.transforms.linearize import Step, key_of, linearize
from jax_nki.ir.transforms.normalize import normalized
from jax_nki.ir.transforms.shadows import Shadows, loaded, shadow_of
from jax_nki.ir.values import Tensor, View


def jvp(program: Program, varied: Sequence[bool], wanted: Sequence[bool]) -> Program:
    """Maps the inputs, and then the tangents of those `varied`, to those of the outputs `wanted`.

    Raises:
      KernelError: An instruction on the way has no derivative.
    """
    ids = rewriting.fresh_ids(program)
    program = normalized(program, ids)
    activity, emitters = Activity(program, varied, wanted), assembly.emitters(program, ids)
    first, in_hbm = emitters[0], dict[Key, Tensor]()
    outputs = [view for view, has in zip(program.outputs, wanted, strict=True) if has]
    boundary = {key_of(view) for view in outputs if not view.dtype.is_integer}
    seeds = []
    for tensor in (x for x, has in zip(program.inputs, varied, strict=True) if has):
        seeds.append(Tensor(next(ids), tensor.shape, tensor.dtype, SHARED_HBM))
        in_hbm[key_of(tensor.whole())] = seeds[-1]
    made = [each.tensor for each in program.statements() if isinstance(each, Allocate)]
    for tensor in (each for each in (*program.inputs, *made) if not each.on_chip):
        for held in activity.types.get(tensor.id, ()):
            if (key := (tensor.id, held)) not in in_hbm:
                dtype = held if key in boundary else _tangent_type(held)
                in_hbm[key] = shadow_of(first, tensor, held, dtype, tensor.space)
                if tensor in program.inputs:  # The kernel writes only some of it.
                    assembly.clear(emitters, in_hbm[key])
    for view in outputs:
        if key_of(view) not in in_hbm:
            in_hbm[key_of(view)] = shadow_of(first, view.tensor, view.dtype, view.dtype, SHARED_HBM)
            assembly.clear(emitters, in_hbm[key_of(view)])
    for core, e in enumerate(emitters):
        steps = linearize(program, core, activity, varied)
        _emit(e, steps, shadows := Shadows(e, steps, in_hbm, _tangent_type), activity)
    results = [shadows.view(view) for view in outputs]
    blocks = [spilling.with_room_in_psum(e.blocks[0], e) for e in emitters]
    return assembly.finish(program, "jvp", seeds, results, blocks, emitters)


def _tangent_type(dtype: DType) -> DType:
    """A tangent has its value's type, as in JAX, unless that has too small a range."""
    return dtypes.bfloat16 if dtype.itemsize == 1 else dtype


def _emit(e: Emitter, steps: Sequence[Step], shadows: Shadows, activity: Activity) -> None:
    for step in steps:
        statement = step.statement
        e.location = statement.location
        if step.blocks:
            blocks = []
            for inner in step.blocks:
                with e.nested([]):
                    _emit(e, inner, shadows, activity)
                    blocks.append(e.blocks[-1])
            statement = rewriting.with_blocks(statement, blocks)
        elif isinstance(statement, Instruction):
            _emit_tangents(e, step, statement, shadows)
            if (
                statement.has(Effect.BARRIER)
                and not (data := statement.view("data")).tensor.on_chip
            ):
                for held in activity.types.get(data.tensor.id, ()):
                    e.emit("core_barrier", shadows.tensors[data.tensor.id, held].whole(), (0, 1))
        e.append(statement)


def _emit_tangents(e: Emitter, step: Step, call: Instruction, shadows: Shadows) -> None:
    if step.exchange is not None:
        e.append(rewriting.with_operands(call, shadows.view, name=None))
        return
    skips, at = call.has(Effect.SKIPS_OUT_OF_BOUNDS), Evaluation(e, lambda view: view)

    def read(view: View) -> View:
        return loaded(e, shadows.view(view), skips)

    results = [at.forward(t, read) if t else None for _, t in step.assignments]
    for (dst, _), result in zip(step.assignments, results, strict=True):
        if result is None:
            e.fill(shadows.view(dst), skips=skips)
        else:
            e.copy(shadows.view(dst), result, skips=skips)
