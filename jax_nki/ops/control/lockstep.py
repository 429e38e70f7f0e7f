"""Keeps the devices of a mesh from waiting for each other for ever, in a loop or a branch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr

from jax_nki.backends.world import World
from jax_nki.faults import fault_recorder
from jax_nki.ops.control.jaxprs import axes_of, equations, is_inexact
from jax_nki.ops.sharding import tracked_axes, vary, varying_axes

_WITHOUT_COMMUNICATION = ("axis_index", "pvary", "ring_source")


def collective_axes(jaxprs: Iterable[Any], *, lowering: bool = True) -> frozenset[Hashable]:
    """The mesh axes along which these jaxprs communicate.

    A kernel with `out_shape` may be recorded only when `lowering` it for the executor.
    """
    world = World.current()
    axes: set[Hashable] = set()
    for equation in (each for jaxpr in jaxprs if world.manual for each in equations(jaxpr.eqns)):
        params, name = equation.params, equation.primitive.name
        if name == "nki_kernel":
            kernel = params["kernel"]
            is_executed = lowering and (kernel.reference is None or params["mode"].simulate)
            if (is_executed or not kernel.has_out_shape) and kernel.program.communicates:
                axes |= world.axes_crossed(kernel.program)
        elif name not in _WITHOUT_COMMUNICATION:
            axes.update(axes_of(equation))
    sizes = dict(zip(world.names, world.sizes, strict=True))
    return frozenset(axis for axis in world.manual if axis in axes and sizes[axis] > 1)


def refuse_divergence(call: str, what: str, decider: Any, jaxprs: Iterable[ClosedJaxpr]) -> None:
    """Refuses a collective along an axis where `decider`, a type, says that devices may part."""
    if axes := collective_axes(jaxprs, lowering=False) & varying_axes(decider):
        names = sorted(map(str, axes))
        raise ValueError(
            f"{call}: {what} varies along the mesh axes {names}, and so does a collective inside "
            "it, which would leave devices waiting for ever; make it the same on all of them, "
            "with jax.lax.pmax for example"
        )


def parting_axes(decider: Any, jaxprs: Iterable[ClosedJaxpr]) -> tuple[Hashable, ...]:
    """If `jaxprs` communicate, the axes along which devices may go different ways.

    XLA's CPU collectives wait for every device, not only for those in the same group.
    """
    manual = World.current().manual
    if not collective_axes(jaxprs):
        return ()
    if not tracked_axes(manual):
        return manual
    return tuple(axis for axis in manual if axis in varying_axes(decider))


def while_loop(
    proceeds: Callable[[Any], Any],
    advance: Callable[[Any], Any],
    start: Any,
    jaxprs: list[ClosedJaxpr],
    decider: Any,
) -> Any:
    """`lax.while_loop`, except that if it communicates, all devices take the same trips.

    Devices that have finished keep their state. Under `check_vma=False` nothing has yet refused a
    group that disagrees within itself; here that is a fault.
    """
    axes = parting_axes(decider, jaxprs)
    if not axes:
        return lax.while_loop(proceeds, advance, start)
    within = tuple(axis for axis in axes if axis in collective_axes(jaxprs))

    def survey(state: Any) -> Any:
        mine = vary(proceeds(state).astype(jnp.int32), axes)
        torn = lax.pmax(mine, within) - lax.pmin(mine, within) if within else 0 * mine
        return state, mine == 1, lax.pmax(mine, axes) == 1, lax.pmax(vary(torn, axes), axes) == 1

    def trip(surveyed: Any) -> Any:
        state, mine, _, _ = surveyed
        return survey(jax.tree.map(lambda a, b: jnp.where(mine, a, b), advance(state), state))

    start = jax.tree.map(lambda value: vary(value, axes), start)
    state, _, _, torn = lax.while_loop(lambda each: each[2] & ~each[3], trip, survey(start))
    if not within:
        return state
    message = (
        f"a jax_nki loop has a collective along the mesh axes {list(within)}, but the devices "
        "there disagree on its trip count, which would hang a chip; make it the same on all of them"
    )
    lax.cond(torn, lambda: jax.debug.callback(fault_recorder(message)), lambda: None)
    return jax.tree.map(lambda x: jnp.where(torn, jnp.nan, x) if is_inexact(x) else x, state)
