"""Lowers loops and branches: to one generated kernel on the chip, and to `lax` elsewhere."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import mlir

from jax_nki import codegen
from jax_nki.backends.specialization import Specialization, TensorSlot
from jax_nki.ir.dtypes import as_dtype
from jax_nki.ir.errors import KernelError, KernelWarning
from jax_nki.ir.findings import Topic
from jax_nki.lang import recorder
from jax_nki.ops import kernel
from jax_nki.ops.control import apart, branch, loop
from jax_nki.ops.control.expansion import Expander
from jax_nki.ops.control.jaxprs import trace, types_of, zeros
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
        operands = [next(remaining) if aval.size else zeros([aval])[0] for aval in types]
        return [result for result in primitive.bind(*operands, **params) if result.size]

    return trace(call, [aval for aval in types if aval.size])


def _as_tensor(x: Any) -> Any:
    x = x.astype(jnp.uint8) if x.dtype == jnp.bool_ else x
    return x if x.ndim else x.reshape(1, 1)


def _generated(
    primitive: Primitive, result_types: Sequence[Any], platform: str, *operands: Any, **params: Any
) -> list[Any]:
    mode, name = params["mode"], _name(primitive, params)
    jaxpr = _whole(primitive, types_of(operands), params)
    tensors = [_as_tensor(x) for x in operands if x.size]
    try:
        emit = codegen.kernel_body(jaxpr, Expander(mode, platform))
    except KernelError as error:
        error.kernel = error.kernel or name
        raise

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
    )
    results = iter(kernel.call(specialization, tensors, mode))
    return [
        next(results).reshape(aval.shape).astype(aval.dtype) if aval.size else zeros([aval])[0]
        for aval in result_types
    ]


def _warn_of_unsupported(primitive: Primitive, types: Sequence[Any], params: Any) -> None:
    with params["mode"].restored():
        jaxpr = _whole(primitive, types, params)
    for error in codegen.unsupported(jaxpr, Expander(params["mode"], None)):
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
    # JAX would take a high-level primitive in the body for this one's; the lowerings expand them.
    setattr(_primitive, "is_high", lambda *_, **__: False)  # noqa: B010
