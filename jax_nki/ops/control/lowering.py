"""Lowers loops and branches: to one generated kernel on the chip, and to `lax` elsewhere."""

import contextlib
import functools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import mlir

from jax_nki import codegen
from jax_nki.backends.specialization import Specialization, TensorSlot
from jax_nki.ir.checks.limits import beyond_hbm
from jax_nki.ir.dtypes import as_dtype
from jax_nki.ir.errors import KernelError, KernelWarning, Location
from jax_nki.ir.findings import Topic
from jax_nki.jaxpr.calls import all_equations
from jax_nki.jaxpr.compound_types import from_parts, part_types, to_parts
from jax_nki.jaxpr.control_flow import LoopParams, cond_p, loop_p
from jax_nki.jaxpr.layouts import is_sharded, layout_of, local_shape
from jax_nki.jaxpr.source_info import current_line
from jax_nki.jaxpr.tracing import Arrays, FlatFunction, avals_of, trace
from jax_nki.jaxpr.varying import zeros
from jax_nki.lang import recorder
from jax_nki.modes import Mode
from jax_nki.ops import kernel
from jax_nki.ops.automatic_meshes import warn_of_gather
from jax_nki.ops.communication import collective_axes
from jax_nki.ops.control import branch, loop
from jax_nki.ops.control.analysis import checks_floats, observable
from jax_nki.ops.control.divergent import divergent_batch_p, run_masked
from jax_nki.ops.control.eager import run_primitive
from jax_nki.ops.control.failed_checks import poisoned_if_failed
from jax_nki.ops.lowering import register_lowering, runs_kernel


def _unbatched(primitive: Primitive, params: dict[str, Any]) -> tuple[Primitive, dict[str, Any]]:
    while primitive is divergent_batch_p:
        primitive, params = params["op"].primitive, params["op"].params
    return primitive, params


def _kernel_name(primitive: Primitive, params: dict[str, Any]) -> str:
    primitive, params = _unbatched(primitive, params)
    if primitive is cond_p:
        return "cond" if len(params["branches"]) == 2 else "switch"
    return "while_loop" if params["cond"] else "backward_loop" if params["reverse"] else "fori_loop"


def _has_stacks(primitive: Primitive, params: dict[str, Any]) -> bool:
    primitive, params = _unbatched(primitive, params)
    return primitive is loop_p and len(params["body"].out_avals) > params["num_carry"]


def _as_jaxpr(
    primitive: Primitive, types: Sequence[ShapedArray], params: dict[str, Any]
) -> ClosedJaxpr:
    """Returns a jaxpr that binds the primitive, on parts of which none is empty."""
    parts = part_types(types)

    def call(*present: Array) -> Arrays:
        results = primitive.bind(*from_parts(types, _with_empty(parts, present)), **params)
        return [result for result in to_parts(results) if result.size != 0]

    return trace(call, [aval for aval in parts if aval.size != 0])


def _with_empty(types: Sequence[ShapedArray], present: Iterable[Array]) -> Arrays:
    remaining = iter(present)
    return [next(remaining) if aval.size != 0 else zeros([aval])[0] for aval in types]


def _as_tensor(x: Array) -> Array:
    x = x.astype(jnp.uint8) if x.dtype == jnp.bool_ else x
    return x if x.ndim else x.reshape(1, 1)


def _symbolic_type(jaxpr: ClosedJaxpr) -> ShapedArray | None:
    """Finds a type in `jaxpr` with a symbolic dimension of `jax.export`, if there is one."""
    variables = (each for equation in all_equations(jaxpr.eqns) for each in equation.outvars)
    types = (*jaxpr.in_avals, *avals_of(variables))
    is_symbolic = jax.export.is_symbolic_dim
    return next((t for t in types if any(map(is_symbolic, getattr(t, "shape", ())))), None)


def _type_problem(
    primitive: Primitive, jaxpr: ClosedJaxpr, types: Sequence[ShapedArray], params: dict[str, Any]
) -> str | None:
    """Says why no kernel could take or return the operation's arrays, if that is so."""
    if (aval := _symbolic_type(jaxpr)) is not None:
        return (
            f"it works on {aval.str_short()}, but a kernel is compiled for fixed shapes; export "
            "it with those, or outside simulate() for a platform other than Neuron"
        )
    if primitive is loop_p:
        _, consts, carry, _ = LoopParams(**params).split_operands(types)
        roles = {"init_val holds": carry, "its functions close over": consts}
    else:
        roles = {"its operands hold": list(types), "its branches return": jaxpr.out_avals}
    chip = params["mode"].target.chip
    for role, avals in roles.items():
        for aval in avals:
            size = math.prod(local_shape(aval.sharding.mesh, aval.shape, layout_of(aval)))
            if (nbytes := size * aval.dtype.itemsize) > chip.hbm_bytes:
                return f"{role} {aval.str_short()}, which takes {beyond_hbm(nbytes, chip)}"
    return None


@contextlib.contextmanager
def _errors_named(name: str, mode: Mode) -> Iterator[None]:
    """Gives an error the kernel's name, and adds what `on_chip` found in the other loops."""
    try:
        yield
    except KernelError as error:
        error.kernel = error.kernel or name
        elsewhere = [KernelError(problem, None, at) for problem, at in mode.unsupported]
        if elsewhere := [each for each in elsewhere if each.problem not in error.problem]:
            raise codegen.combine_errors([error, *elsewhere]) from None
        raise


def _as_kernel(
    ctx: mlir.LoweringRuleContext, primitive: Primitive, platform: str, params: dict[str, Any]
) -> FlatFunction:
    """The operation as a generated kernel: on a mesh, one for each device's part."""
    mode, name = params["mode"], _kernel_name(primitive, params)
    types, result_types = (cast(list[ShapedArray], x) for x in (ctx.avals_in, ctx.avals_out))
    has_stacks = _has_stacks(primitive, params)
    with mode.restored(), _errors_named(name, mode):
        jaxpr = _as_jaxpr(primitive, types, params)
        if problem := _type_problem(primitive, jaxpr, types, params):
            raise KernelError(problem, location=Location(*current_line()))
        parts = _partitioned(ctx, name, jaxpr, platform)
    own = parts.jaxpr if parts else jaxpr
    run = functools.partial(_run_generated_kernel, name, own, has_stacks, mode, platform)

    def call(*operands: Array, **_: object) -> Arrays:
        present = [x for x in to_parts(operands) if x.size]
        results = (parts.on_each_device(run) if parts else run)(*present)
        found = from_parts(result_types, _with_empty(part_types(result_types), results))
        if checks_floats() and has_stacks:
            first = 1 + params["num_carry"]
            found[first:] = (_zero_unwritten_rows(stack, found[0]) for stack in found[first:])
        return found

    return call


def _partitioned(
    ctx: mlir.LoweringRuleContext, name: str, jaxpr: ClosedJaxpr, platform: str | None
) -> codegen.Partitioned | None:
    mesh = codegen.mesh_of(jaxpr)
    crossed = lambda part: collective_axes([part], lowering=False)  # noqa: E731
    parts = None if mesh is None else codegen.partition_over_mesh(jaxpr, mesh, platform, crossed)
    warn_of_gather(ctx, f"jax_nki.{name}", parts.unplaced if parts else jaxpr.in_avals)
    return parts


def _run_generated_kernel(
    name: str, jaxpr: ClosedJaxpr, has_stacks: bool, mode: Mode, platform: str, *operands: Array
) -> Arrays:
    with _errors_named(name, mode):
        emit = codegen.kernel_body(jaxpr, mode.target, platform)
    tensors = list(map(_as_tensor, operands))

    def body(*tensors: Any) -> list[Any]:
        results = emit(*tensors)
        if platform == "neuron":  # Warn of nested loops, for which AWS's compiler needs a flag.
            recorder.current().accepted.discard(Topic.NESTED_LOOPS)
        return results

    leaves, tree = jax.tree.flatten(((TensorSlot,) * len(tensors), {}))
    specialization = Specialization(
        name,
        body,
        tree,
        leaves,
        [(x.shape, as_dtype(x.dtype)) for x in tensors],
        mode.target,
        is_generated=True,
        leaves_rows_undefined=has_stacks,
        effects=observable(jaxpr.effects),
    )
    results = kernel.call(specialization, tensors, mode)
    if emit.checks:
        results = poisoned_if_failed(name, emit.checks, platform, *results)
    pairs = zip(results, jaxpr.out_avals, strict=True)
    return [x.reshape(aval.shape).astype(aval.dtype) for x, aval in pairs]


def _zero_unwritten_rows(stack: Array, steps: Array) -> Array:
    """Zeroes the rows that no step wrote, since `jax.debug_nans` would object to a NaN there."""
    rows = lax.broadcasted_iota(jnp.int32, (len(stack), *[1] * (stack.ndim - 1)), 0)
    return jnp.where(rows < steps, stack, jnp.zeros_like(stack))


def _unsupported(
    ctx: mlir.LoweringRuleContext, name: str, jaxpr: ClosedJaxpr, mode: Mode
) -> list[KernelError]:
    if _symbolic_type(jaxpr) is not None:  # What compiles depends on the sizes.
        return []
    try:
        parts = _partitioned(ctx, name, jaxpr, None)
    except KernelError as error:
        return [error]
    find = functools.partial(codegen.unsupported, parts.jaxpr if parts else jaxpr, mode.target)
    return parts.as_a_device(find) if parts else find()


def _warn_of_unsupported(
    ctx: mlir.LoweringRuleContext, primitive: Primitive, params: dict[str, Any]
) -> None:
    name, mode = _kernel_name(primitive, params), params["mode"]
    with mode.restored():
        jaxpr = _as_jaxpr(primitive, cast(list[ShapedArray], ctx.avals_in), params)
        errors = _unsupported(ctx, name, jaxpr, mode)
    for error in errors:
        message = f"jax_nki.{name} runs here, but not on the chip: {error}"
        file, line = error.location or (__file__, 0)
        warnings.warn_explicit(message, KernelWarning, file, line)


def _register(primitive: Primitive, reference: FlatFunction) -> None:
    def choose(ctx: mlir.LoweringRuleContext, platform: str, **params: Any) -> FlatFunction:
        if runs_kernel(platform, params["mode"]):
            return _as_kernel(ctx, primitive, platform, params)
        _warn_of_unsupported(ctx, primitive, params)
        return reference

    register_lowering(primitive, choose)


def _choose_for_lanes(ctx: mlir.LoweringRuleContext, platform: str, **params: Any) -> FlatFunction:
    """If a mesh splits a loop's lanes, each device finds the longest of its own in the kernel."""
    is_loop = _unbatched(divergent_batch_p, params)[0] is loop_p
    is_split = is_loop and any(map(is_sharded, cast(list[ShapedArray], ctx.avals_out)))
    if is_split and runs_kernel(platform, params["mode"]) and not checks_floats():
        return _as_kernel(ctx, divergent_batch_p, platform, params)
    return run_masked


_register(loop_p, loop.reference)
_register(cond_p, branch.reference)
register_lowering(divergent_batch_p, _choose_for_lanes)
for _primitive in (loop_p, cond_p, divergent_batch_p):
    _primitive.def_impl(functools.partial(run_primitive, _primitive))
