"""Hands the print of a recorded kernel to AWS's `nki.jit`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_nki.backends import sdk
from jax_nki.backends.neuron.direct import check_results
from jax_nki.backends.neuron.files import load_module
from jax_nki.ir import dtypes
from jax_nki.ir.enums import SHARED_HBM
from jax_nki.ir.lanes import Lanes
from jax_nki.ir.printer import function_name, print_program
from jax_nki.ir.program import Program
from jax_nki.ir.values import Tensor, View


def run_printed(program: Program, operands: Sequence[jax.Array], lanes: Lanes) -> list[jax.Array]:
    """Runs `program` once for each lane, in one call.

    The bridge is asked only for what AWS documents: each tensor that the kernel makes or changes
    comes back once, as allocated. JAX does any repeating, reshaping or passing through.
    """
    written = program.written_inputs
    arrays = {
        tensor.id: _in_every_lane(operands[i], tensor, lanes, i)
        for i, tensor in enumerate(program.inputs)
        if i not in written and any(view.tensor is tensor for view in program.outputs)
    }
    wanted = [*(view.tensor for view in program.outputs), *(program.inputs[i] for i in written)]
    returned = {tensor.id: tensor for tensor in wanted if tensor.id not in arrays}
    if returned:
        outputs = tuple(tensor.whole() for tensor in returned.values())
        results = _launch(dataclasses.replace(program, outputs=outputs), operands, lanes)
        arrays.update(zip(returned, results, strict=True))
    return [_seen_as(view, arrays[view.tensor.id], lanes) for view in program.outputs]


def _launch(program: Program, operands: Sequence[jax.Array], lanes: Lanes) -> list[jax.Array]:
    if not operands:  # Without a JAX argument, AWS would run the kernel at once, outside XLA.
        unused = Tensor(-1, (1, 1), dtypes.int32, SHARED_HBM)
        program = dataclasses.replace(program, inputs=(unused,))
        operands = [jnp.zeros(unused.shape, unused.dtype.storage)]
        lanes = Lanes(lanes.shape, ((False,) * len(lanes.shape),))
    with sdk.using_aws(program.target):
        module = load_module(print_program(program, lanes))
    function, _ = sdk.unwrap(getattr(module, function_name(program.name)))
    results = sdk.launch(function, program.target, operands, {})
    expected = [(lanes.shape + view.shape, view.dtype) for view in program.outputs]
    check_results(program.name, results, expected)
    return results


def _in_every_lane(operand: jax.Array, tensor: Tensor, lanes: Lanes, i: int) -> jax.Array:
    shared = [dim for dim, has in enumerate(lanes.mapped[i]) if not has]
    return jnp.broadcast_to(lax.expand_dims(operand, shared), lanes.shape + tensor.shape)


def _seen_as(view: View, array: jax.Array, lanes: Lanes) -> jax.Array:
    if array.dtype != view.dtype.storage:
        array = array.reshape(*lanes.shape, -1).view(view.dtype.storage)
    return array.reshape(lanes.shape + view.shape)
