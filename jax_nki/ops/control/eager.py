"""Runs loops and branches outside `jit`, compiling each distinct program once."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from jax_nki.ops.control import fingerprints
from jax_nki.ops.control.jaxprs import Flat, checks_floats, trace, types_of
from jax_nki.ops.control.nans import raise_invalid_value
from jax_nki.ops.control.primitive import ControlPrimitive


@dataclasses.dataclass(frozen=True)
class _Program:
    """A function that JAX's cache takes for any other with the same key."""

    key: Hashable
    function: Flat = dataclasses.field(compare=False)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def control_flow(program: _Program, *operands: Any) -> Sequence[Any]:
    if operands and not any(isinstance(each, jax.core.Tracer) for each in operands):
        # JAX has found a NaN under `debug_nans`, and calls this again to learn where it came from.
        raise_invalid_value(trace(program.function, types_of(operands)), operands)
    return program.function(*operands)


def run_compiled(key: Hashable, function: Flat, operands: Sequence[Any]) -> Sequence[Any]:
    """`function(*operands)`, by the compilation of any earlier function with the same `key`."""
    with jax.disable_jit(False):
        return control_flow(_Program((key, checks_floats()), function), *operands)


def run_primitive(primitive: ControlPrimitive, *operands: Any, **params: Any) -> Sequence[Any]:
    if "max_steps" in params:  # It changes no value, and differs for each constant trip count.
        params["max_steps"] = None
    key = primitive, fingerprints.of_control_params(params)
    return run_compiled(key, functools.partial(primitive.bind, **params), operands)
