"""Calls another NKI kernel from a generated one, by inlining it."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jax_nki.codegen import forwarding, tuning
from jax_nki.codegen.graph import Array, graph, ops
from jax_nki.codegen.graph.shapes import Shape, partition_bytes
from jax_nki.codegen.lower.registry import DTYPES, LoweringContext, Section, rule
from jax_nki.codegen.lower.rules.control import run_once_if
from jax_nki.ir.dtypes import DType
from jax_nki.ir.lanes import Lanes
from jax_nki.ir.statements import ForLoop, WhileLoop
from jax_nki.jaxpr.predication import GuardedPrimitive

from ..builders import arrays, hbm, matrices, relayout, slicing

_kernel_call_p = GuardedPrimitive("kernel_call")
_kernel_call_p.def_abstract_eval(lambda *_, types, **__: types)


def inline_kernel(
    kernel: ops.Kernel, lanes: Lanes, operands: Sequence[jax.Array], types: Sequence[ShapedArray]
) -> list[jax.Array]:
    """For a decomposition: calls `kernel` once for each lane, and returns results of `types`."""
    return _kernel_call_p.bind(True, *operands, kernel=kernel, lanes=lanes, types=tuple(types))


def _instructions(equation: JaxprEqn) -> int:
    kernel = equation.params["kernel"]
    each = 1 if kernel.has_out_shape else kernel.program.size // kernel.target.lnc
    return int(equation.params["lanes"].total * each)


@rule(Section.INTERNAL, _kernel_call_p.name, fewest_instructions=_instructions)
def _kernel_call(ctx: LoweringContext, active: Array, *operands: Array) -> list[Array]:
    kernel, lanes, types = (ctx.params[key] for key in ("kernel", "lanes", "types"))

    def run(operands: Sequence[Array]) -> list[Array]:
        calls = []
        for lane in np.ndindex(*lanes.shape):
            inputs = []
            for i, (x, (shape, _)) in enumerate(zip(operands, kernel.input_types, strict=True)):
                tensors = arrays.reshape(x, (math.prod(lanes.leading_shape(i)), *shape))
                inputs.append(slicing.pick(tensors, 0, int(np.dot(lane, lanes.strides(i)))))
            calls.append(_call_once(kernel, inputs))
        return [
            arrays.reshape(slicing.stack(results, 0), aval.shape)
            for results, aval in zip(zip(*calls, strict=True), types, strict=True)
        ]

    if active.node.bounds[0] == 1:
        return run(operands)
    # In a branch that is not taken, the operands may be anything. A kernel with a loop might never
    # end, so it is skipped. One with run-time indices might fault, so its integers are zeroed.
    if any(isinstance(each, ForLoop | WhileLoop) for each in kernel.program.statements()):
        return run_once_if(active, lambda *_: run(operands), types, [None] * len(types))
    views = (view for each in kernel.program.instructions() for view, _ in each.accesses)
    if any(view.index is not None for view in views):
        zeroed = lambda x: arrays.where(active, x, arrays.full((), 0, x.dtype))  # noqa: E731
        return run([zeroed(x) if x.dtype.is_integer else x for x in operands])
    return run(operands)


def _is_worth_forwarding(shape: Shape, dtype: DType, most_bytes: int = tuning.WIDE_BYTES) -> bool:
    shape2d = forwarding.as_matrix(shape)
    return graph().scope.depth > 0 and partition_bytes(shape2d, dtype) <= most_bytes


def _call_once(kernel: ops.Kernel, inputs: Sequence[Array]) -> list[Array]:
    operands, forwarded = [], set()
    for position, x in enumerate(inputs):
        most_bytes = tuning.SMALL_BYTES if hbm.holds(x.node) else tuning.WIDE_BYTES
        is_small = _is_worth_forwarding(x.shape, x.dtype, most_bytes)
        if (
            is_small
            and x.dtype is kernel.input_types[position][1]
            and forwarding.can_forward_input(kernel.program, position)
        ):
            forwarded.add(position)
            operands.append(relayout.in_order(x, shape2d=forwarding.as_matrix(x.shape)))
        else:
            operands.append(matrices.for_storing(relayout.in_order(x)))
    call, results = graph().append(ops.Call(kernel, frozenset(forwarded)), operands), []
    for position, (shape, declared) in enumerate(kernel.output_types):
        dtype = DTYPES[declared.storage.name]
        is_small = dtype is declared and _is_worth_forwarding(shape, dtype)
        if is_small and forwarding.can_forward_output(kernel.program, position):
            op, shape2d = ops.ForwardedResult(position), forwarding.as_matrix(shape)
            results.append(arrays.of(shape, graph().append(op, [call], shape2d, dtype)))
        else:
            node = graph().append(ops.CallResult(position), [call], (1, math.prod(shape)), dtype)
            results.append(arrays.stored(shape, node))
    return results
