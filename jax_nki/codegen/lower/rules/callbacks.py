"""Calls the host from a generated kernel, which only the CPU executor can do."""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Effect

from jax_nki.codegen.graph import Array, graph, ops
from jax_nki.codegen.lower.registry import LoweringContext, Section, rule
from jax_nki.ir.kinds import HostCallback
from jax_nki.jaxpr.predication import GuardedPrimitive
from jax_nki.jaxpr.tracing import avals_of
from jax_nki.kernels.lib.ranges import ceil_div

from ..builders import relayout, subnormals

_host_callback_p = GuardedPrimitive("host_callback")
_host_callback_p.def_effectful_abstract_eval(lambda *_, call, effects: ([], effects))

_WORD = 4  # Each value starts at a multiple of so many bytes, so that any dtype may view it.


def call_host(
    call: Callable[..., object], operands: Sequence[jax.Array], effects: frozenset[Effect]
) -> None:
    """For a decomposition: pauses the kernel to run `call(*operands)`, a JAX function."""
    _host_callback_p.bind(True, *operands, call=call, effects=effects)


@rule(Section.INTERNAL, _host_callback_p.name)
def _host_callback(ctx: LoweringContext, active: Array, *operands: Array) -> list[Array]:
    values = [active, *map(subnormals.flushed_if_computed, operands)]
    sizes = (ceil_div(x.size * x.dtype.itemsize, _WORD) * _WORD for x in values)
    *offsets, nbytes = itertools.accumulate(sizes, initial=0)
    types = avals_of(ctx.equation.invars[1:])
    stored = [x.dtype.storage for x in operands]
    receive = functools.partial(_receive, ctx.params["call"], types, stored, offsets[1:])
    sent = [(relayout.in_order(x), at) for x, at in zip(values, offsets, strict=True) if x.size]
    nodes, places = zip(*sent, strict=True)
    op = ops.HostCall(HostCallback("jax.debug", receive), places, nbytes)
    graph().effects.append(graph().append(op, nodes))
    return []


def _receive(
    call: Callable[..., object],
    types: Sequence[ShapedArray],
    stored: Sequence[np.dtype],
    offsets: Sequence[int],
    payload: jax.Array,
) -> None:
    """Unpacks the bytes that the kernel sent. The first says whether its branch is being taken."""
    values = []
    for aval, dtype, start in zip(types, stored, offsets, strict=True):
        raw = payload[start : start + aval.size * dtype.itemsize]
        values.append(raw.view(dtype).reshape(aval.shape).astype(aval.dtype))
    lax.cond(payload[0] != np.uint8(0), lambda: call(*values), lambda: [])
