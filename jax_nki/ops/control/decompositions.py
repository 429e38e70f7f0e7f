"""Decomposes JAX's control flow, collectives and debug prints into jax_nki's own operations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_nki import codegen, compat
from jax_nki.jaxpr.decompositions.registry import DecompositionContext, Section, decomposition
from jax_nki.jaxpr.tracing import Arrays, evaluate
from jax_nki.modes import current_mode
from jax_nki.ops.control import exchanges
from jax_nki.ops.control.hidden_loops import is_dynamic_control_flow
from jax_nki.ops.control.on_chip import OnChipInterpreter
from jax_nki.ops.rings import collectives


def _neuron_choice(context: DecompositionContext) -> int | None:
    """Finds the case of a `lax.platform_dependent` that names Neuron, or else the default."""
    cases = context.params.get("platforms") or context.params["branches_platforms"]
    named = [i for i, platforms in enumerate(cases) if platforms and "neuron" in platforms]
    return named[0] if named else cases.index(None) if None in cases else None


def _lacks_neuron_case(context: DecompositionContext) -> str | None:
    if is_dynamic_control_flow(context.equation) or _neuron_choice(context) is not None:
        return None
    return "lax.platform_dependent has no case for Neuron; give it neuron= or default="


@decomposition(
    Section.CONTROL,
    "while",
    "cond",
    note="`lax`'s loops and branches are treated as `jax_nki`'s.",
    parameters=compat.PARAMETERS["while"] | compat.PARAMETERS["cond"],
    unsupported_reason=_lacks_neuron_case,
)
def _control_flow(context: DecompositionContext, *operands: Array) -> Sequence[Array]:
    if is_dynamic_control_flow(context.equation):
        return OnChipInterpreter(None, current_mode()).apply(context.equation, list(operands))
    return evaluate(context.params["branches"][_neuron_choice(context)], *operands[1:])


@decomposition(
    Section.CONTROL,
    "platform_index",
    note="`lax.platform_dependent` takes Neuron's case, under `simulate()` too.",
    parameters={"platforms"},
    unsupported_reason=_lacks_neuron_case,
)
def _platform_index(context: DecompositionContext) -> Array:
    return jnp.int32(_neuron_choice(context))


def _lacks_host(context: DecompositionContext) -> str | None:
    if context.platform == "cpu":
        return None
    return (
        "jax.debug.print and jax.debug.callback work under simulate(), but the chip cannot call "
        "the host, so remove them for Neuron"
    )


@decomposition(
    Section.CONTROL,
    "debug_print",
    "debug_callback",
    note="`jax.debug.print` and `jax.debug.callback`, under `simulate()` only.",
    parameters=None,  # They are all passed on to JAX.
    unsupported_reason=_lacks_host,
)
def _debug_callback(context: DecompositionContext, *operands: Array) -> None:
    call = functools.partial(context.equation.primitive.bind, **context.params)
    codegen.call_host(call, operands, frozenset(context.equation.effects))


def _collective(*names: str, parameters: set[str]) -> Callable[[Callable[..., Any]], object]:
    return decomposition(
        Section.COLLECTIVES,
        *names,
        note="They become [ring ops](rings.md). `axis_index_groups` is not supported.",
        parameters={"axis_index_groups", *parameters},
        unsupported_reason=exchanges.unsupported_reason,
    )


@_collective(*compat.PSUM, "pmin", "pmax", parameters={"axes"})
def _all_reduce(context: DecompositionContext, *operands: Array) -> Arrays:
    others: dict[str, Any] = {"pmin": (lax.reduce_min, "min"), "pmax": (lax.reduce_max, "max")}
    reduce, op = others.get(context.equation.primitive.name, (lax.reduce_sum, "add"))
    # `vmap` has replaced the name of each of its own axes by that axis's position.
    positions = tuple(axis for axis in context.params["axes"] if isinstance(axis, int))
    names = tuple(axis for axis in context.params["axes"] if not isinstance(axis, int))
    local = [reduce(jnp.asarray(x), positions) for x in operands]
    return collectives.ring_all_reduce(local, names, op=op) if names else local


@_collective(
    "all_gather",
    "all_gather_invariant",
    parameters={"all_gather_dimension", "axis_name", "axis_size", "tiled"},
)
def _all_gather(context: DecompositionContext, x: Array) -> Array:
    options = {"axis": context.params["all_gather_dimension"], "tiled": context.params["tiled"]}
    return collectives.ring_all_gather(x, context.params["axis_name"], **options)


@_collective("reduce_scatter", parameters={"axis_name", "axis_size", "scatter_dimension", "tiled"})
def _reduce_scatter(context: DecompositionContext, x: Array) -> Array:
    options = {key: context.params[key] for key in ("scatter_dimension", "tiled")}
    return collectives.ring_reduce_scatter(x, context.params["axis_name"], **options)
