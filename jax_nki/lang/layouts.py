"""The arithmetic of reshaping a strided view without copying it."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable

from jax_nki.ir.errors import KernelError
from jax_nki.ir.values import Shape


def as_shape(value: object, size: int | None = None) -> Shape:
    """A tuple of positive ints. Given the `size` that it must hold, one of them may be -1."""
    dims = tuple(value) if isinstance(value, (tuple, Iterable)) else (value,)
    if dims and all(type(dim) is int or isinstance(dim, numbers.Integral) for dim in dims):
        shape = tuple(map(int, dims))
        if size is not None and shape.count(-1) == 1 and 0 not in shape:
            shape = tuple(size // -math.prod(shape) if dim == -1 else dim for dim in shape)
        if min(shape) > 0 and size in (None, math.prod(shape)):
            return shape
    holding = "" if size is None else f" whose product is {size}"
    raise KernelError(f"shape is {value!r}; give one or more positive Python ints{holding}")


def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """Strides that visit the same elements in the same order under `new_shape`, if any do."""
    runs: list[list[int]] = []  # The evenly spaced stretches, innermost first: [count, stride].
    for count, stride in zip(reversed(shape), reversed(strides), strict=True):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1][0] *= count
        elif count > 1:
            runs.append([count, stride])
    result: list[int] = []
    remaining, step = runs.pop(0) if runs else (1, 1)
    for count in reversed(new_shape):
        if remaining == 1 and count > 1:
            remaining, step = runs.pop(0)
        if remaining % count:
            return None
        result.append(step)
        remaining, step = remaining // count, step * count
    return tuple(reversed(result))
