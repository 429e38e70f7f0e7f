"""Lowers loops and branches: to one generated kernel on the chip, and to `lax` elsewhere."""

import functools
import warnings
from collections.abc import Iterable, Sequence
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
from jax_nki.jaxpr.source_info import current_line
from jax_nki.jaxpr.tracing import Arrays, FlatFunction, avals_of, trace, types_of
from jax_nki.jaxpr.varying import zeros
from jax_nki.lang import recorder
from jax_nki.ops import kernel
from jax_nki.ops.control import branch, loop
from jax_nki.ops.control.analysis import checks_floats, observable
from jax_nki.ops.control.divergent import divergent_batch_p
from jax_nki.ops.control.eager import run_primitive
from jax_nki.ops.control.failed_checks import poisoned_if_failed
from jax_nki.ops.lowering import register_lowering, runs_kernel


def _kernel_name(primitive: Primitive, params: dict[str, Any]) -> str:
    if primitive is cond_p:
        return "cond" if len(params["branches"]) == 2 else "switch"
    return "while_loop" if params["cond"] else "backward_loop" if params["reverse"] else "fori_loop"


def _has_stacks(primitive: Primitive, params: dict[str, Any]) -> bool:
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
            if (nbytes := aval.size * aval.dtype.itemsize) > chip.hbm_bytes:
                return f"{role} {aval.str_short()}, which takes {beyond_hbm(nbytes, chip)}"
    return None


def _run_generated_kernel(
    primitive: Primitive,
    result_types: Sequence[ShapedArray],
    platform: str,
    *operands: Array,
    **params: Any,
) -> Arrays:
    mode, name = params["mode"], _kernel_name(primitive, params)
    jaxpr = _as_jaxpr(primitive, types_of(operands), params)
    try:
        if problem := _type_problem(primitive, jaxpr, types_of(operands), params):
            raise KernelError(problem, location=Location(*current_line()))
        emit = codegen.kernel_body(jaxpr, mode.target, platform)
    except KernelError as error:
        error.kernel = error.kernel or name
        elsewhere = [KernelError(problem, None, at) for problem, at in mode.unsupported]
        if elsewhere := [each for each in elsewhere if each.problem not in error.problem]:
            raise codegen.combine_errors([error, *elsewhere]) from None
        raise

    tensors = [_as_tensor(x) for x in to_parts(operands) if x.size]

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
        leaves_rows_undefined=_has_stacks(primitive, params),
        effects=observable(jaxpr.effects),
    )
    results = kernel.call(specialization, tensors, mode)
    if emit.checks:
        results = poisoned_if_failed(name, emit.checks, platform, *results)
    pairs = zip(results, jaxpr.out_avals, strict=True)
    present = (x.reshape(aval.shape).astype(aval.dtype) for x, aval in pairs)
    found = from_parts(result_types, _with_empty(part_types(result_types), present))
    if checks_floats() and _has_stacks(primitive, params):
        first = 1 + params["num_carry"]
        found[first:] = (_zero_unwritten_rows(stack, found[0]) for stack in found[first:])
    return found


def _zero_unwritten_rows(stack: Array, steps: Array) -> Array:
    """Zeroes the rows that no step wrote, since `jax.debug_nans` would object to a NaN there."""
    is_written = lax.broadcasted_iota(jnp.int32, stack.shape, 0) < steps
    return lax.select(is_written, stack, jnp.zeros_like(stack))


def _warn_of_unsupported(
    primitive: Primitive, types: Sequence[ShapedArray], params: dict[str, Any]
) -> None:
    with params["mode"].restored():
        jaxpr = _as_jaxpr(primitive, types, params)
        is_symbolic = _symbolic_type(jaxpr) is not None  # What compiles depends on the sizes.
        errors = [] if is_symbolic else codegen.unsupported(jaxpr, params["mode"].target)
    for error in errors:
        message = (
            f"jax_nki.{_kernel_name(primitive, params)} runs here, but not on the chip: {error}"
        )
        file, line = error.location or (__file__, 0)
        warnings.warn_explicit(message, KernelWarning, file, line)


def _register(primitive: Primitive, reference: FlatFunction) -> None:
    def choose(ctx: mlir.LoweringRuleContext, platform: str, **params: Any) -> FlatFunction:
        if runs_kernel(platform, params["mode"]):
            return functools.partial(_run_generated_kernel, primitive, ctx.avals_out, platform)
        _warn_of_unsupported(primitive, cast(list[ShapedArray], ctx.avals_in), params)
        return reference

    register_lowering(primitive, choose)


_register(loop_p, loop.reference)
_register(cond_p, branch.reference)
for _primitive in (loop_p, cond_p, divergent_batch_p):
    _primitive.def_impl(functools.partial(run_primitive, _primitive))
