"""Lets `checkify` check the inside of a loop or a branch, which is still a kernel afterwards.

`checkify` transforms the `lax` form that it finds in the parameter `call_jaxpr`, and binds our
primitive again with the checked function. We then turn that function's control flow into ours.
"""

import functools
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.experimental import checkify
from jax.extend.core import JaxprEqn, Primitive

from jax_nki import compat
from jax_nki.ir.errors import KernelWarning
from jax_nki.jaxpr.control_flow import cond_p, loop_p
from jax_nki.jaxpr.source_info import current_line
from jax_nki.jaxpr.tracing import Arrays, trace, types_of
from jax_nki.ops.control.divergent import divergent_batch_p
from jax_nki.ops.control.lax_forms import with_call_jaxpr
from jax_nki.ops.control.on_chip import OnChipInterpreter
from jax_nki.ops.control.tangent import tangent_p


class _CheckedInterpreter(OnChipInterpreter):
    def apply(self, equation: JaxprEqn, operands: Arrays) -> Sequence[Array]:
        # `checkify` leaves one in each loop, where it has done its job, and would break `vmap`.
        return [] if equation.primitive.name == "dce_sink" else super().apply(equation, operands)


def _bind(primitive: Primitive, *args: Array, subfuns: Sequence[Any] = (), **params: Any) -> Arrays:
    if subfuns:  # The caller is `checkify`, and this is the checked function.
        interpreter = _CheckedInterpreter(params.get("max_steps"), params["mode"])
        with interpreter.mode.restored():
            return interpreter.evaluate(trace(subfuns[0].call_wrapped, types_of(args)), *args)
    caller = sys._getframe(1).f_code.co_filename
    if not compat.CHECKIFY_FOLLOWS_CALLS and caller == checkify.checkify.__code__.co_filename:
        message = (
            f"on JAX {jax.__version__}, checkify cannot see inside a jax_nki loop or branch, "
            "so nothing there is checked; use JAX 0.11, or check the function written with lax"
        )
        warnings.warn_explicit(message, KernelWarning, *current_line())
    return Primitive.bind(primitive, *args, **with_call_jaxpr(primitive, params, types_of(args)))


for _primitive in (loop_p, cond_p, divergent_batch_p, tangent_p):
    _primitive.bind = functools.partial(_bind, _primitive)  # type: ignore[method-assign]
