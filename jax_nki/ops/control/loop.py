"""The types of `loop_p`'s results, and its meaning as a `lax.while_loop`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Effect

from jax_nki.jaxpr.control_flow import LoopParams, Stepper, Types, loop_p
from jax_nki.jaxpr.layouts import stacked_type
from jax_nki.jaxpr.masks import split
from jax_nki.jaxpr.tracing import Arrays, types_of
from jax_nki.jaxpr.varying import result_type, varying_axes, with_varying
from jax_nki.ops.control import lockstep
from jax_nki.ops.control.analysis import effects_of
from jax_nki.ops.control.lax_forms import LAX_FORMS
from jax_nki.ops.sharding import refuse_unreduced


@loop_p.def_effectful_abstract_eval
def _abstract_eval(*operands: ShapedArray, **params: Any) -> tuple[Types, frozenset[Effect]]:
    loop = LoopParams(**params)
    refuse_unreduced("a jax_nki loop", [*operands, *loop.body.out_avals])
    axes = varying_axes(operands[0], *(loop.cond.out_avals if loop.cond else ()))
    carry, ys = split(loop.body.out_avals, loop.num_carry)
    stacks = [stacked_type(y, loop.length).update(weak_type=False) for y in ys]
    results = [result_type((), np.int32, operands, axes), *carry, *stacks]
    return [with_varying(aval, axes) for aval in results], effects_of(loop.jaxprs)


def reference(*operands: Array, **params: Any) -> Arrays:
    """Runs the loop as a `lax.while_loop` that leaves no device of a mesh waiting."""
    (steps, *_), _ = _abstract_eval(*types_of(operands), **params)
    jaxprs = LoopParams(**params).jaxprs
    in_lockstep = functools.partial(lockstep.while_loop, jaxprs=jaxprs, decider=steps)
    return _as_while_loop(in_lockstep, *operands, **params)


def _as_while_loop(while_loop: Callable[..., Arrays], *operands: Array, **params: Any) -> Arrays:
    stepper = Stepper(LoopParams(**params), operands)
    return while_loop(stepper.proceeds, stepper.advance, stepper.start)


LAX_FORMS[loop_p] = functools.partial(_as_while_loop, lax.while_loop)
