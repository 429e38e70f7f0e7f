"""Adds a jaxpr's literals to the graph."""

from __future__ import annotations

import jax
import numpy as np
from jax.core import ShapedArray

from jax_nki.codegen.graph import Array, graph, ops
from jax_nki.codegen.lower import narrowing
from jax_nki.codegen.lower.builders import arrays
from jax_nki.codegen.lower.registry import dtype_of
from jax_nki.ir.errors import KernelError


def has_no_data(aval: ShapedArray) -> bool:
    return not aval.size or aval.dtype == jax.dtypes.float0


def constant(value: jax.typing.ArrayLike, aval: ShapedArray) -> Array:
    """Makes a constant. If all its elements have the same bits, it takes no memory."""
    if has_no_data(aval):
        return arrays.full(aval.shape, 0, dtype_of(aval))
    dtype, data = dtype_of(aval), np.asarray(value).astype(aval.dtype)
    if narrowing.is_wide(aval):
        if not narrowing.can_hold(data):
            problem = f"cannot compile a constant for the chip: {narrowing.problem(aval)}"
            raise KernelError(problem, location=graph().location)
        with np.errstate(over="ignore"):
            data = data.astype(dtype.storage)
    data = data.view(dtype.storage).reshape(-1)
    bits = data.view(f"u{dtype.itemsize}")
    if data.size == 1 or (bits == bits[0]).all():
        return arrays.full(aval.shape, data[0].item(), dtype)
    bounds = (int(data.min()), int(data.max())) if dtype.is_integer else None
    node = graph().add(ops.Constant(data.tobytes()), (), (1, data.size), dtype, bounds)
    return arrays.stored(aval.shape, node)
