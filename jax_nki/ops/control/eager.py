"""Runs loops and branches outside `jit`, compiling each distinct program once."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive

from jax_nki.jaxpr.tracing import FlatFunction, trace, types_of
from jax_nki.ops.control import fingerprints
from jax_nki.ops.control.analysis import checks_floats
from jax_nki.ops.control.nans import raise_invalid_value


@dataclasses.dataclass(frozen=True)
class _Program:
    """A function that compares by its key, so that `jit` reuses an equal function's compilation."""

    key: Hashable
    function: FlatFunction = dataclasses.field(compare=False)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def control_flow(program: _Program, *operands: Array) -> Sequence[Array]:
    if operands and not any(isinstance(each, jax.core.Tracer) for each in operands):
        # JAX has found a NaN under `debug_nans`, and calls this again to learn where it came from.
        raise_invalid_value(trace(program.function, types_of(operands)), operands)
    return program.function(*operands)


def run_compiled(
    key: Hashable, function: FlatFunction, operands: Sequence[Array]
) -> Sequence[Array]:
    """Calls `function`, reusing the compilation of any earlier function with the same `key`."""
    with jax.disable_jit(False):
        return control_flow(_Program((key, checks_floats()), function), *operands)


def run_primitive(primitive: Primitive, *operands: Array, **params: Any) -> Sequence[Array]:
    if "max_steps" in params:  # It changes no value, and differs for each constant trip count.
        params["max_steps"] = None
    key = primitive, fingerprints.of_control_params(params)
    return run_compiled(key, functools.partial(primitive.bind, **params), operands)
