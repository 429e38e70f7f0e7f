"""The derivatives of `parts_p`: each device differentiates its own function."""

import dataclasses
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from jax_nki.jaxpr.layouts import Layout, MeshAxes, axes_in
from jax_nki.jaxpr.masks import Mask, compress, merge_by_mask, split
from jax_nki.jaxpr.tracing import Arrays, FlatFunction
from jax_nki.jaxpr.varying import tracked_axes
from jax_nki.modes import Mode
from jax_nki.ops.control.analysis import jvp_of
from jax_nki.ops.control.tangent import Cotangents, TangentFlow, define_jvp
from jax_nki.ops.parts import LocalOp, parts_p


def _tangent_flow(nonzero: Mask, *, jaxpr: ClosedJaxpr, **_: object) -> TangentFlow:
    jvp = jvp_of(jaxpr, nonzero)
    return TangentFlow(nonzero, jvp.outputs, jvp.inputs_needed, frozenset())


def _primal(primals: Arrays, _: Mask, **params: Any) -> Arrays:
    return list(parts_p.bind(*primals, **params))


def _near(op: LocalOp, point: Arrays, inputs: Mask, outputs: Mask) -> FlatFunction:
    """A device's masked results, as a function of its masked operands."""
    return lambda *xs: compress(outputs, op.typed(*merge_by_mask(inputs, xs, point)))


def _forward(
    primals: Arrays,
    seeds: Arrays,
    inputs: Mask,
    outputs: Mask,
    *,
    op: LocalOp,
    mode: Mode,
    **_: Any,
) -> Arrays:
    def push_forward(*parts: Array) -> Arrays:
        point, seeds = split(parts, len(primals))
        return jax.jvp(_near(op, point, inputs, outputs), compress(inputs, point), seeds)[1]

    derivative = dataclasses.replace(
        op,
        function=push_forward,
        inputs=[*op.inputs, *compress(inputs, op.inputs)],
        outputs=compress(outputs, op.outputs),
    )
    return derivative.bind(primals + seeds, mode)


def _transposed(
    primals: Arrays,
    cotangents: Cotangents,
    inputs: Mask,
    outputs: Mask,
    *,
    op: LocalOp,
    mode: Mode,
    **_: Any,
) -> Arrays:
    live = merge_by_mask(outputs, [each is not None for each in cotangents], outputs)
    of_seeds, of_gradients = compress(live, op.outputs), compress(inputs, op.inputs)
    used = tuple(dict.fromkeys(axes_in(map(axes_in, op.inputs))))

    def untyped_copies(layout: Layout) -> MeshAxes:
        """Under `check_vma=False`, no type tells JAX along which axes a value is replicated."""
        return () if tracked_axes(used) else tuple(a for a in used if a not in axes_in(layout))

    def pull_back(*parts: Array) -> Arrays:
        point, seeds = split(parts, len(primals))
        shares = zip(seeds, map(untyped_copies, of_seeds), strict=True)
        _, transposed = jax.vjp(_near(op, point, inputs, live), *compress(inputs, point))
        found = transposed([x / lax.axis_size(axes) if axes else x for x, axes in shares])
        return list(map(lax.psum, found, map(untyped_copies, of_gradients)))

    derivative = dataclasses.replace(
        op, function=pull_back, inputs=[*op.inputs, *of_seeds], outputs=of_gradients
    )
    return derivative.bind([*primals, *(each for each in cotangents if each is not None)], mode)


define_jvp(parts_p, _tangent_flow, _primal, _forward, _transposed, is_control_flow=False)
