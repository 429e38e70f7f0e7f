"""Rules for what JAX's debugging tools put in a body."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive

from jax_nki.codegen.graph import Array, graph, ops
from jax_nki.codegen.lower.builders import arrays, subnormals
from jax_nki.codegen.lower.registry import Section, rule
from jax_nki.codegen.lower.translate import LoweringContext
from jax_nki.ir.dtypes import uint8
from jax_nki.ir.kinds import HostCallback

# Stands for `jax.debug.print` or `callback` in a kernel that is bound for the CPU executor.
host_callback_p = Primitive("nki_host_callback")
host_callback_p.multiple_results = True
host_callback_p.def_effectful_abstract_eval(lambda *_, call, effects: ([], effects))

_WORD = 4  # Each value starts at a multiple of so many bytes, so that any dtype may view it.


@rule(
    host_callback_p.name,
    Section.CONTROL,
    "`jax.debug.print` and `jax.debug.callback`, under `simulate()` only.",
)
def _host_callback(ctx: LoweringContext, *operands: Array) -> list[Array]:
    active = ctx.translator.active or arrays.full((), 1, uint8)
    values = [active, *map(subnormals.flushed_if_computed, operands)]
    sizes = (-(-x.size * x.dtype.itemsize // _WORD) * _WORD for x in values)
    *offsets, nbytes = itertools.accumulate(sizes, initial=0)
    types = [variable.aval for variable in ctx.equation.invars]
    stored = [x.dtype.storage for x in operands]
    receive = functools.partial(_receive, ctx.params["call"], types, stored, offsets[1:])
    sent = [(arrays.in_order(x), at) for x, at in zip(values, offsets, strict=True) if x.size]
    nodes, places = zip(*sent, strict=True)
    op = ops.HostCall(HostCallback("jax.debug", receive), places, nbytes)
    graph().effects.append(graph().append(op, nodes))
    return []


def _receive(
    call: Callable[..., Any],
    types: Sequence[Any],
    stored: Sequence[Any],
    offsets: Sequence[int],
    payload: Any,
) -> None:
    """Unpacks the bytes that the kernel sent. The first says whether its branch is being taken."""
    values = []
    for aval, dtype, start in zip(types, stored, offsets, strict=True):
        raw = payload[start : start + aval.size * dtype.itemsize]
        values.append(raw.view(dtype).reshape(aval.shape).astype(aval.dtype))
    lax.cond(payload[0] != np.uint8(0), lambda: call(*values), lambda: [])


def _is_not_functionalized(equation: JaxprEqn) -> str | None:
    if equation.params["debug"]:
        return None
    return "the chip cannot raise; wrap the function in checkify.checkify, or use debug_check"


@rule(
    "check",
    Section.CONTROL,
    "`checkify.debug_check`, which does nothing outside `checkify`.",
    unsupported_reason=_is_not_functionalized,
)
@rule("dce_sink", Section.CONTROL, "It costs nothing.")
def _nothing(_: LoweringContext, *__: Array) -> list[Array]:
    return []
