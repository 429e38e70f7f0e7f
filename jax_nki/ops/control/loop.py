"""The types of `loop_p`'s results, and its meaning as a `lax.while_loop`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Effect

from jax_nki.jaxpr.control_flow import LoopParams, Types, loop_p
from jax_nki.jaxpr.masks import split
from jax_nki.jaxpr.tracing import Arrays, types_of
from jax_nki.jaxpr.varying import result_type, vary, varying_axes, with_varying, zeros
from jax_nki.ops.control import lockstep
from jax_nki.ops.control.analysis import effects_of
from jax_nki.ops.control.lax_forms import LAX_FORMS
from jax_nki.ops.sharding import refuse_sharded

_State = tuple[Array, Arrays, Arrays]  # The trips so far, the carry, and the stacked `ys`.


@loop_p.def_effectful_abstract_eval
def _abstract_eval(*operands: ShapedArray, **params: Any) -> tuple[Types, frozenset[Effect]]:
    loop = LoopParams(**params)
    refuse_sharded("a jax_nki loop", operands)
    axes = varying_axes(operands[0], *(loop.cond.out_avals if loop.cond else ()))
    carry, ys = split(loop.body.out_avals, loop.num_carry)
    stacks = [result_type((loop.length, *y.shape), y.dtype, operands, varying_axes(y)) for y in ys]
    results = [result_type((), np.int32, operands, axes), *carry, *stacks]
    return [with_varying(aval, axes) for aval in results], effects_of(loop.jaxprs)


def reference(*operands: Array, **params: Any) -> Arrays:
    """Runs the loop as a `lax.while_loop` that leaves no device of a mesh waiting."""
    (steps, *_), _ = _abstract_eval(*types_of(operands), **params)
    jaxprs = LoopParams(**params).jaxprs
    in_lockstep = functools.partial(lockstep.while_loop, jaxprs=jaxprs, decider=steps)
    return _as_while_loop(in_lockstep, *operands, **params)


def _as_while_loop(while_loop: Callable[..., _State], *operands: Array, **params: Any) -> Arrays:
    loop = LoopParams(**params)
    (count,), consts, carry, xs = loop.split_operands(operands)
    result_types, _ = _abstract_eval(*types_of(operands), **params)
    stacks = zeros(result_types[1 + loop.num_carry :])

    def proceeds(state: _State) -> Array:
        trips, carry, _ = state
        if loop.cond is None:
            return trips < count
        return loop.test(consts, carry) & count if count.dtype == bool else loop.test(consts, carry)

    def advance(state: _State) -> _State:
        trips, carry, stacks = state
        k = count - 1 - trips if loop.reverse else trips
        row = jnp.minimum(k, loop.length - 1)
        x = [lax.dynamic_index_in_dim(each, row, keepdims=False) for each in xs]
        carry, y = loop.step(k, consts, carry, x)
        pairs = zip(stacks, y, strict=True)
        return trips + 1, carry, [lax.dynamic_update_index_in_dim(s, r, row, 0) for s, r in pairs]

    start = (vary(jnp.int32(0), varying_axes(jax.typeof(count))), carry, stacks)
    steps, carry, stacks = while_loop(proceeds, advance, start)
    return [steps, *carry, *stacks]


LAX_FORMS[loop_p] = functools.partial(_as_while_loop, lax.while_loop)
