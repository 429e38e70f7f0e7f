"""Finds the collectives in a jaxpr, and refuses a `lax` branch or loop that would strand one."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, primitives

from jax_nki import compat
from jax_nki.backends.specialization import Specialization
from jax_nki.backends.world import World
from jax_nki.jaxpr.calls import all_equations
from jax_nki.jaxpr.control_flow import cond_p, loop_p
from jax_nki.jaxpr.layouts import is_sharded
from jax_nki.jaxpr.source_info import current_line, line_of
from jax_nki.jaxpr.tracing import avals_of
from jax_nki.jaxpr.varying import Axes, manual_axes, varying_axes
from jax_nki.modes import Mode
from jax_nki.ops.sharding import axis_names

_WITHOUT_COMMUNICATION = ("axis_index", "pvary", "ring_source")


def axes_of(equation: JaxprEqn) -> tuple[Hashable, ...]:
    """Returns the axes that an equation names. A plain reduction's are among them, as ints."""
    params = equation.params
    ring = params["ring"].axes if "ring" in params else ()
    return (*ring, *axis_names(params.get("axis_name", ())), *axis_names(params.get("axes", ())))


def collective_axes(jaxprs: Iterable[ClosedJaxpr], *, lowering: bool = True) -> Axes:
    """Returns the mesh axes along which these jaxprs communicate.

    Finding a kernel's collectives means running its Python. With `out_shape`, that is allowed only
    when `lowering` it for the executor, so otherwise it is assumed to have none.
    """
    return _crossed_by((each for jaxpr in jaxprs for each in jaxpr.eqns), lowering)


def _crossed_by(equations: Iterable[JaxprEqn], lowering: bool) -> Axes:
    world = World.current()
    world = dataclasses.replace(
        world, manual=world.names
    )  # A `shard_map` inside may take the rest.
    axes: set[Hashable] = set()
    for equation in all_equations(equations) if world.manual else ():
        if kernel := _kernel_of(equation):
            is_executed = lowering and _is_executed(equation)
            if (is_executed or not kernel.has_out_shape) and kernel.program.communicates:
                axes |= world.axes_crossed(kernel.program)
        elif equation.primitive.name not in _WITHOUT_COMMUNICATION:
            axes.update(axes_of(equation))
    sizes = dict(zip(world.names, world.sizes, strict=True))
    return frozenset(axis for axis in world.manual if axis in axes and sizes[axis] > 1)


def _kernel_of(equation: JaxprEqn) -> Specialization | None:
    kernel = equation.params.get("kernel")
    return kernel if isinstance(kernel, Specialization) else None


def _is_executed(equation: JaxprEqn) -> bool:
    """Whether, on a CPU, this is one of our operations that runs on the executor."""
    mode, kernel = equation.params.get("mode"), _kernel_of(equation)
    return isinstance(mode, Mode) and (mode.simulate or bool(kernel and kernel.reference is None))


def watch_lax_control_flow() -> None:
    """Makes it an error, from now on, to send only some devices into a simulated collective.

    XLA would end the process. Only `lax`'s own equation has the type that shows the danger, and it
    is checked when it is lowered, since until then `on_chip` may replace it.
    """
    if manual_axes():
        compat.check_before_lowering(primitives.cond_p, _check_cond)
        compat.check_before_lowering(primitives.while_p, _check_while)


def _check_cond(ctx: Any, *, branches: Iterable[ClosedJaxpr], **_: object) -> None:
    _refuse_stranding("cond", "the predicate", ctx.avals_in[0], branches)


def _check_while(_: Any, *, cond_jaxpr: ClosedJaxpr, body_jaxpr: ClosedJaxpr, **__: object) -> None:
    jaxprs = cond_jaxpr, body_jaxpr
    _refuse_stranding("while_loop", "the condition", cond_jaxpr.out_avals[0], jaxprs)


def _refuse_stranding(call: str, what: str, decider: Any, jaxprs: Iterable[ClosedJaxpr]) -> None:
    sizes = jax.sharding.get_abstract_mesh().shape
    axes = [axis for axis in manual_axes() if axis in varying_axes(decider) and sizes[axis] > 1]
    for equation in all_equations(each for jaxpr in jaxprs if axes for each in jaxpr.eqns):
        crossed = _crossed_by([equation], lowering=True) if _is_executed(equation) else frozenset()
        is_partitioned = _is_executed(equation) and any(map(is_sharded, avals_of(equation.invars)))
        is_exposed = _waits_for_whole_mesh(equation) or not crossed.isdisjoint(axes)
        if (crossed and is_exposed) or (is_partitioned and equation.primitive in (loop_p, cond_p)):
            raise ValueError(
                f"lax.{call} at {current_line()}: {what} varies along the mesh axes {axes}, so "
                f"only some devices may reach the collective at {line_of(equation)}, and the "
                "others would leave them waiting; make it the same on all devices, with "
                f"jax.lax.pmax for example, or use jax_nki.{call}, for which only the devices of "
                "one ring must agree"
            )


def _waits_for_whole_mesh(equation: JaxprEqn) -> bool:
    """On a CPU a permute does, and our own collectives are made of those."""
    kernel = _kernel_of(equation)
    return not kernel or any("permute" in x.spec.name for x in kernel.program.instructions())
