"""Hands the print of a recorded kernel to AWS's `nki.jit`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_nki.backends import sdk
from jax_nki.backends.neuron.files import load_module
from jax_nki.backends.results import as_result, broadcast_to_lanes, check_results
from jax_nki.ir import dtypes
from jax_nki.ir.enums import SHARED_HBM
from jax_nki.ir.lanes import Lanes
from jax_nki.ir.printer import function_name, print_program
from jax_nki.ir.program import Program
from jax_nki.ir.values import Tensor


def run_printed(program: Program, operands: Sequence[jax.Array], lanes: Lanes) -> list[jax.Array]:
    """Runs `program` once for each lane, in one call.

    The bridge is asked only for what AWS documents: each tensor that the kernel makes or changes
    comes back once, as allocated. JAX does any repeating, reshaping or passing through.
    """
    written = program.written_inputs
    arrays = {
        tensor.id: broadcast_to_lanes(operands[i], i, lanes)
        for i, tensor in enumerate(program.inputs)
        if i not in written and any(view.tensor is tensor for view in program.outputs)
    }
    wanted = [*(view.tensor for view in program.outputs), *(program.inputs[i] for i in written)]
    returned = {tensor.id: tensor for tensor in wanted if tensor.id not in arrays}
    if returned:
        outputs = tuple(tensor.whole() for tensor in returned.values())
        results = _launch(dataclasses.replace(program, outputs=outputs), operands, lanes)
        arrays.update(zip(returned, results, strict=True))
    return [as_result(arrays[view.tensor.id], view, lanes) for view in program.outputs]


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
