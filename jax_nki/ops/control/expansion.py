"""What the compiler inlines in place of an equation that it has no rule for."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_nki.codegen.lower.rules.debugging import host_callback_p
from jax_nki.ir.errors import KernelError
from jax_nki.modes import Mode
from jax_nki.ops import rings
from jax_nki.ops.control.jaxprs import Flat, evaluate, trace, zeros
from jax_nki.ops.control.on_chip import OnChip, is_dynamic_control_flow
from jax_nki.ops.control.rewriting import operand_types
from jax_nki.ops.control.tangent import tangent_p
from jax_nki.ops.lowering import KERNEL_FORMS

_REDUCTIONS: dict[str, tuple[Any, Any]] = {
    "psum": (lax.reduce_sum, "add"),
    "psum_invariant": (lax.reduce_sum, "add"),
    "pmin": (lax.reduce_min, "min"),
    "pmax": (lax.reduce_max, "max"),
}


@dataclasses.dataclass(frozen=True)
class Expander:
    """Gives ops as their kernel forms, and `lax`'s loops, branches and collectives as ours.

    Attributes:
      platform: Where the kernel will run. None asks only what can be compiled, so an op that has
        a kernel stands as zeros, and the kernel is not recorded.
    """

    mode: Mode
    platform: str | None

    def __call__(self, equation: JaxprEqn) -> ClosedJaxpr | None:
        with self.mode.restored():
            function = self._function(equation)
            if function is None:
                return None
            return trace(lambda *args: jax.tree.leaves(function(*args)), operand_types(equation))

    def _function(self, equation: JaxprEqn) -> Flat | None:
        primitive, params = equation.primitive, equation.params
        if is_dynamic_control_flow(equation):
            return lambda *args: OnChip(None, self.mode).apply(equation, list(args))
        if primitive.name == "platform_index":
            chosen = _for_neuron(params["platforms"])
            return None if chosen is None else lambda: [jnp.int32(chosen)]
        if primitive.name == "cond":  # From `lax.platform_dependent`.
            position = _for_neuron(params["branches_platforms"])
            branch = None if position is None else params["branches"][position]
            return branch and (lambda _, *args: evaluate(branch, *args))
        if primitive.name in ("debug_print", "debug_callback") and self.platform == "cpu":
            call, effects = functools.partial(primitive.bind, **params), frozenset(equation.effects)
            return functools.partial(host_callback_p.bind, call=call, effects=effects)
        if primitive not in KERNEL_FORMS:
            return _on_the_ring(primitive.name, params)
        if self.platform is None and primitive is not tangent_p:
            return lambda *_: zeros([variable.aval for variable in equation.outvars])
        if self.platform == "neuron" and "ring" in params and params["mode"].collectives == "xla":
            raise KernelError(
                f"{primitive.name} is inside an on-chip loop or branch, where XLA cannot run it as "
                "target(collectives='xla') asks; move it outside, or use collectives='nki'"
            )
        return functools.partial(KERNEL_FORMS[primitive], **params | {"mode": self.mode})


def _for_neuron(choices: Sequence[Sequence[str] | None]) -> int | None:
    """The choice that the chip takes, and so the simulator too. None stands for the default."""
    named = [i for i, platforms in enumerate(choices) if platforms and "neuron" in platforms]
    return named[0] if named else choices.index(None) if None in choices else None


def _on_the_ring(name: str, params: dict[str, Any]) -> Flat | None:
    if params.get("axis_index_groups") is not None:
        return None
    if name in _REDUCTIONS:
        return functools.partial(_all_reduce, *_REDUCTIONS[name], params["axes"])
    if name == "all_gather":
        options = {"axis": params["all_gather_dimension"], "tiled": params["tiled"]}
        return lambda x: [rings.ring_all_gather(x, params["axis_name"], **options)]
    if name == "reduce_scatter":
        options = {key: params[key] for key in ("scatter_dimension", "tiled")}
        return lambda x: [rings.ring_reduce_scatter(x, params["axis_name"], **options)]
    return None


def _all_reduce(reduce: Any, op: Any, axes: Sequence[Any], *operands: Any) -> list[Any]:
    """`vmap` leaves each of its own axes as a position."""
    positions = tuple(axis for axis in axes if isinstance(axis, int))
    names = tuple(axis for axis in axes if not isinstance(axis, int))
    local = [reduce(jnp.asarray(x), positions) for x in operands]
    return rings.ring_all_reduce(local, names, op=op) if names else local
