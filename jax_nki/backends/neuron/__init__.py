"""The Neuron back end: a kernel call becomes a call of AWS's `nki.jit`, and so a custom call."""

from collections.abc import Sequence

import jax

from jax_nki.backends import sdk
from jax_nki.backends.neuron import direct
from jax_nki.backends.neuron.mesh import check_mesh
from jax_nki.backends.neuron.printed import run_printed
from jax_nki.backends.specialization import Specialization
from jax_nki.ir.lanes import Lanes

__all__ = ["check_mesh", "run"]


def run(
    specialization: Specialization, operands: Sequence[jax.Array], *, lanes: Lanes
) -> list[jax.Array]:
    """The kernel's results, as JAX code for `mlir.lower_fun`.

    AWS gets the user's own function wherever that is safe, and otherwise source printed from
    its recording.

    Raises:
      ImportError: The SDK is missing or unsupported.
      KernelError: The SDK cannot run this kernel, or disagrees about its results.
    """
    sdk.require()
    if specialization.has_out_shape:
        return direct.run_unrecorded(specialization, operands, lanes)
    program = specialization.program
    sdk.check_features(program)
    if (
        not (lanes.shape or program.rewritten or specialization.is_generated)
        and direct.is_plain_function(specialization.function)
        and direct.has_plain_results(program)
    ):
        call = direct.Call.of(specialization, operands)
        if call.shows_tensors and call.keyed_by_value:
            return direct.run_recorded(specialization, call)
    return run_printed(program, specialization.original, operands, lanes)
