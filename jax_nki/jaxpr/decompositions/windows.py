"""Convolutions and windowed reductions, as operations on an array of all the windows."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from jax_nki.jaxpr.decompositions.reductions import reduce_by
from jax_nki.jaxpr.decompositions.registry import DecompositionContext, Section, decomposition
from jax_nki.jaxpr.masks import split
from jax_nki.jaxpr.tracing import Arrays

_MOST_SLICES = 32  # Beyond so many for one axis, a gather takes fewer instructions.
_WINDOW = {"base_dilation", "padding", "window_dilation", "window_dimensions", "window_strides"}


def _windows(
    x: Array, sizes: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> Array:
    """Returns `[*sizes, *positions]`: every window of `x`, with an axis for each of its own."""
    rank = x.ndim
    for done, (size, stride, dilation) in enumerate(zip(sizes, strides, dilations, strict=True)):
        axis, reach = x.ndim - rank + done, dilation * (size - 1) + 1
        count = max((x.shape[axis] - reach) // stride + 1, 0)
        starts, offsets = range(0, count * stride, stride), range(0, reach, dilation)
        if not count or not size:
            x = jnp.zeros_like(x, shape=(*x.shape[:axis], size, count, *x.shape[axis + 1 :]))
        elif min(size, count) > _MOST_SLICES:
            x = jnp.take(
                x,
                jnp.arange(size)[:, None] * dilation + jnp.arange(count) * stride,
                axis,
                mode="clip",
            )
        elif size <= count:
            x = jnp.stack(
                [lax.slice_in_dim(x, at, at + starts[-1] + 1, stride, axis) for at in offsets], axis
            )
        else:  # The gradient of a convolution's kernel has a few large windows.
            x = jnp.stack(
                [lax.slice_in_dim(x, at, at + reach, dilation, axis) for at in starts], axis + 1
            )
        x = jnp.moveaxis(x, axis, done)
    return x


def _padded(
    x: Array, value: Any, padding: Sequence[tuple[int, int]], dilation: Sequence[int]
) -> Array:
    config = [(low, high, step - 1) for (low, high), step in zip(padding, dilation, strict=True)]
    return lax.pad(x, jnp.asarray(value, x.dtype), config)


def _flat_windows(context: DecompositionContext, x: Array, padding_value: Any) -> Array:
    """Returns `[elements in a window, *positions]`, for a windowed reduction's parameters."""
    params, ones = context.params, (1,) * x.ndim
    x = _padded(x, padding_value, params["padding"], params.get("base_dilation", ones))
    sizes = params["window_dimensions"]
    found = _windows(x, sizes, params["window_strides"], params.get("window_dilation", ones))
    return found.reshape(math.prod(sizes), *found.shape[x.ndim :])


def _identity(op: str, dtype: np.dtype) -> Any:
    if op == "sum" or dtype == np.bool_:
        return op == "min"
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min if op == "max" else jnp.iinfo(dtype).max
    return -np.inf if op == "max" else np.inf


@decomposition(
    Section.WINDOWS,
    "reduce_window_sum",
    "reduce_window_max",
    "reduce_window_min",
    parameters=_WINDOW,
)
def _pool(context: DecompositionContext, x: Array) -> Array:
    op = context.equation.primitive.name.removeprefix("reduce_window_")
    return getattr(lax, f"reduce_{op}")(_flat_windows(context, x, _identity(op, x.dtype)), (0,))


@decomposition(
    Section.WINDOWS,
    "reduce_window",
    note="With any associative function.",
    parameters={"consts", "jaxpr", *_WINDOW},
)
def _reduce_window(context: DecompositionContext, *operands: Array) -> Arrays:
    xs, initial = split(operands, len(operands) // 2)
    function = ClosedJaxpr(context.params["jaxpr"], context.params["consts"])
    return reduce_by(
        function, list(map(functools.partial(_flat_windows, context), xs, initial)), initial, [0]
    )


_of_pooling = functools.partial(
    decomposition,
    Section.WINDOWS,
    note="The derivatives of pooling by maximum or minimum.",
    parameters={"select_prim", *_WINDOW},
)


@_of_pooling("select_and_gather_add")
def _take_extremes(context: DecompositionContext, tangent: Array, x: Array) -> Array:
    """Takes the element of `tangent` at the first extreme of each window of `x`."""
    op = "max" if context.params["select_prim"].name == "ge" else "min"
    windows = _flat_windows(context, x, _identity(op, x.dtype))
    first = getattr(lax, f"arg{op}")(windows, 0, jnp.int32)
    is_first = lax.broadcasted_iota(jnp.int32, windows.shape, 0) == first[None]
    return lax.reduce_sum(jnp.where(is_first, _flat_windows(context, tangent, 0), 0), (0,))


@_of_pooling("select_and_scatter_add")
def _add_at_extremes(context: DecompositionContext, cotangent: Array, x: Array) -> Array:
    return jax.vjp(lambda tangent: _take_extremes(context, tangent, x), x)[1](cotangent)[0]


@decomposition(
    Section.WINDOWS,
    "conv_general_dilated",
    note="Any rank, strides, padding, dilation and groups. It is a matmul on copies of windows.",
    parameters={
        *("batch_group_count", "dimension_numbers", "feature_group_count", "lhs_dilation"),
        *("padding", "precision", "preferred_element_type", "rhs_dilation", "window_strides"),
    },
)
def _convolution(context: DecompositionContext, x: Array, kernel: Array) -> Array:
    params, result = context.params, context.result
    of_x, of_kernel, of_result = params["dimension_numbers"]
    x, kernel = (
        x.transpose(*of_x[2:], *of_x[:2]),
        kernel.transpose(*of_kernel[2:], *of_kernel[1::-1]),
    )
    *sizes, inputs, outputs = kernel.shape
    x = _padded(x, 0, [*params["padding"], (0, 0), (0, 0)], [*params["lhs_dilation"], 1, 1])
    x = _windows(
        x, [*sizes, 1, 1], [*params["window_strides"], 1, 1], [*params["rhs_dilation"], 1, 1]
    )
    *positions, batch, _ = x.shape[len(sizes) + 2 :]
    # The result's features are in groups, which take turns along either the batch or the features.
    of_batch, of_features = params["batch_group_count"], params["feature_group_count"]
    taps, rows, groups = math.prod(sizes), batch // of_batch, of_batch * of_features
    x = x.reshape(taps, math.prod(positions), of_batch, rows, of_features, inputs)
    kernel = kernel.reshape(taps, inputs, of_batch, of_features, outputs // groups)
    numbers = ((0, 5), (0, 1)), ((2, 4), (2, 3))
    y = lax.dot_general(x, kernel, numbers, params["precision"], result.dtype)
    y = y.transpose(3, 0, 1, 4, 2).reshape(rows, outputs, *positions)
    return y.transpose(np.argsort(of_result))
