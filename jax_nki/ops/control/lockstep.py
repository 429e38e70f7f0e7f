"""Keeps the devices of a mesh from waiting for each other for ever, in a loop or a branch."""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr

from jax_nki.faults import fault_recorder
from jax_nki.jaxpr.varying import manual_axes, tracked_axes, vary, varying_axes
from jax_nki.ops.communication import collective_axes, watch_lax_control_flow
from jax_nki.ops.control.analysis import is_inexact

State = TypeVar("State")


def refuse_divergence(
    call: str, what: str, decider: ShapedArray, jaxprs: Iterable[ClosedJaxpr]
) -> None:
    """Refuses a collective along an axis where `decider`, the type of a count or a test, varies."""
    watch_lax_control_flow()
    if axes := collective_axes(jaxprs, lowering=False) & varying_axes(decider):
        names = sorted(map(str, axes))
        raise ValueError(
            f"{call}: {what} varies along the mesh axes {names}, and so does a collective inside "
            "it, which would leave devices waiting for ever; make it the same on all of them, "
            "with jax.lax.pmax for example"
        )


def divergent_axes(decider: ShapedArray, jaxprs: Iterable[ClosedJaxpr]) -> tuple[Hashable, ...]:
    """Returns the axes along which devices may diverge, or none if `jaxprs` do not communicate.

    XLA's CPU collectives wait for every device, not only for those in the same group.
    """
    manual = manual_axes()
    if not collective_axes(jaxprs):
        return ()
    if not tracked_axes(manual):
        return manual
    return tuple(axis for axis in manual if axis in varying_axes(decider))


def while_loop(
    proceeds: Callable[[State], Array],
    advance: Callable[[State], State],
    start: State,
    jaxprs: list[ClosedJaxpr],
    decider: ShapedArray,
) -> State:
    """Runs `lax.while_loop`, but makes all devices take the same trips if the loop communicates.

    Devices that have finished keep their state. If the devices of one collective disagree, which
    types cannot show under `check_vma=False`, that is reported as a fault.
    """
    axes = divergent_axes(decider, jaxprs)
    if not axes:
        return lax.while_loop(proceeds, advance, start)
    within = tuple(axis for axis in axes if axis in collective_axes(jaxprs))

    def with_votes(state: State) -> tuple[State, Array, Array, Array]:
        """Adds whether this device goes on, whether any does, and whether a group disagrees."""
        mine = vary(proceeds(state).astype(jnp.int32), axes)
        disagree = lax.pmax(mine, within) - lax.pmin(mine, within) if within else 0 * mine
        anywhere = [lax.pmax(vary(flag, axes), axes) == 1 for flag in (mine, disagree)]
        return state, mine == 1, anywhere[0], anywhere[1]

    def trip(voted: tuple[State, Array, Array, Array]) -> tuple[State, Array, Array, Array]:
        state, mine, _, _ = voted
        return with_votes(jax.tree.map(lambda a, b: jnp.where(mine, a, b), advance(state), state))

    start = jax.tree.map(lambda value: vary(value, axes), start)
    state, _, _, disagree = lax.while_loop(lambda each: each[2] & ~each[3], trip, with_votes(start))
    if not within:
        return state
    message = (
        f"a jax_nki loop has a collective along the mesh axes {list(within)}, but the devices "
        "there disagree on its trip count, which would hang a chip; make it the same on all of them"
    )
    record = functools.partial(fault_recorder(), message)
    lax.cond(disagree, lambda: jax.debug.callback(record), lambda: None)
    return jax.tree.map(lambda x: jnp.where(disagree, jnp.nan, x) if is_inexact(x) else x, state)
