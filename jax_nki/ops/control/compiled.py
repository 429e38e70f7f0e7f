"""Lowers loops and branches: to one generated kernel on the chip, and to `lax` elsewhere."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import mlir

from jax_nki import codegen
from jax_nki.backends.specialization import Specialization, TensorSlot
from jax_nki.codegen.lower.rules.lines import current_line
from jax_nki.ir.checks.limits import beyond_hbm
from jax_nki.ir.dtypes import as_dtype
from jax_nki.ir.errors import KernelError, KernelWarning
from jax_nki.ir.findings import Topic
from jax_nki.lang import recorder
from jax_nki.ops import kernel
from jax_nki.ops.control import apart, branch, loop
from jax_nki.ops.control.eager import run_primitive
from jax_nki.ops.control.expansion import Expander
from jax_nki.ops.control.jaxprs import checks_floats, equations, observable, trace, types_of, zeros
from jax_nki.ops.lowering import register_lowering, runs_kernel


def _name(primitive: Primitive, params: dict[str, Any]) -> str:
    if primitive is branch.cond_p:
        return "cond"
    return "while_loop" if params["cond"] else "backward_loop" if params["reverse"] else "fori_loop"


def _has_stacks(primitive: Primitive, params: dict[str, Any]) -> bool:
    return primitive is loop.loop_p and len(params["body"].out_avals) > params["num_carry"]


def _whole(primitive: Primitive, types: Sequence[Any], params: dict[str, Any]) -> ClosedJaxpr:
    """The op as a jaxpr from its operands to its results, less any that are empty."""

    def call(*present: Any) -> list[Any]:
        remaining = iter(present)
        operands = [next(remaining) if aval.size != 0 else zeros([aval])[0] for aval in types]
        return [result for result in primitive.bind(*operands, **params) if result.size != 0]

    return trace(call, [aval for aval in types if aval.size != 0])


def _as_tensor(x: Any) -> Any:
    x = x.astype(jnp.uint8) if x.dtype == jnp.bool_ else x
    return x if x.ndim else x.reshape(1, 1)


def _symbolic_type(jaxpr: ClosedJaxpr) -> Any:
    """A type in `jaxpr` whose shape `jax.export` has left open, or None."""
    variables = (each for equation in equations(jaxpr.eqns) for each in equation.outvars)
    types = (*jaxpr.in_avals, *(variable.aval for variable in variables))
    is_symbolic = jax.export.is_symbolic_dim
    return next((t for t in types if any(map(is_symbolic, getattr(t, "shape", ())))), None)


def _type_problem(
    primitive: Primitive, jaxpr: ClosedJaxpr, types: Sequence[Any], params: dict[str, Any]
) -> str | None:
    """Why no kernel could take or return the op's arrays, if none could."""
    if (aval := _symbolic_type(jaxpr)) is not None:
        return (
            f"it works on {aval.str_short()}, but a kernel is compiled for fixed shapes; export "
            "it with those, or outside simulate() for a platform other than Neuron"
        )
    if primitive is loop.loop_p:
        _, consts, carry, _ = loop.Loop(**params).operands(types)
        roles = {"init_val holds": carry, "its functions close over": consts}
    else:
        roles = {"its operands hold": list(types), "its branches return": jaxpr.out_avals}
    chip = params["mode"].target.chip
    for role, avals in roles.items():
        for aval in avals:
            if (nbytes := aval.size * aval.dtype.itemsize) > chip.hbm_bytes:
                return f"{role} {aval.str_short()}, which takes {beyond_hbm(nbytes, chip)}"
    return None


def _generated(
    primitive: Primitive, result_types: Sequence[Any], platform: str, *operands: Any, **params: Any
) -> list[Any]:
    mode, name = params["mode"], _name(primitive, params)
    jaxpr = _whole(primitive, types_of(operands), params)
    try:
        if problem := _type_problem(primitive, jaxpr, types_of(operands), params):
            raise KernelError(problem, location=current_line())
        emit = codegen.kernel_body(jaxpr, Expander(mode, platform), mode.target)
    except KernelError as error:
        error.kernel = error.kernel or name
        raise

    tensors = [_as_tensor(x) for x in operands if x.size]

    def body(*tensors: Any) -> list[Any]:
        results = emit(*tensors)
        if platform == "neuron":  # It is only AWS's compiler that needs a flag for them.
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
    results = iter(kernel.call(specialization, tensors, mode))
    found = [
        next(results).reshape(aval.shape).astype(aval.dtype) if aval.size else zeros([aval])[0]
        for aval in result_types
    ]
    if checks_floats() and _has_stacks(primitive, params):
        first = 1 + params["num_carry"]
        found[first:] = (_zeroed_from(stack, found[0]) for stack in found[first:])
    return found


def _zeroed_from(stack: Any, steps: Any) -> Any:
    """A stack with zeros in the rows that no step wrote, which may hold NaN."""
    is_written = lax.broadcasted_iota(jnp.int32, stack.shape, 0) < steps
    return lax.select(is_written, stack, jnp.zeros_like(stack))


def _warn_of_unsupported(primitive: Primitive, types: Sequence[Any], params: Any) -> None:
    with params["mode"].restored():
        jaxpr = _whole(primitive, types, params)
    if _symbolic_type(jaxpr) is not None:  # What compiles depends on the sizes.
        return
    for error in codegen.unsupported(jaxpr, Expander(params["mode"], None), params["mode"].target):
        message = f"jax_nki.{_name(primitive, params)} runs here, but not on the chip: {error}"
        file, line = error.location or (__file__, 0)
        warnings.warn_explicit(message, KernelWarning, file, line)


def _register(primitive: Primitive, reference: Callable[..., Any]) -> None:
    def choose(ctx: mlir.LoweringRuleContext, platform: str, **params: Any) -> Callable[..., Any]:
        if runs_kernel(platform, params["mode"]):
            return functools.partial(_generated, primitive, ctx.avals_out, platform)
        _warn_of_unsupported(primitive, ctx.avals_in, params)
        return reference

    register_lowering(primitive, choose)


_register(loop.loop_p, loop.reference)
_register(branch.cond_p, branch.reference)
for _primitive in (loop.loop_p, branch.cond_p, apart.apart_p):
    _primitive.def_impl(functools.partial(run_primitive, _primitive))
