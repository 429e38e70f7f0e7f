"""Checks what users pass to the tile ops, and puts it in the form that the primitives take."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_nki.ops.common import as_array

Shape = tuple[int, ...]
Start = ArrayLike | Sequence[ArrayLike]
Bounds = ArrayLike | Sequence[ArrayLike | None] | None

_INT32 = np.iinfo(np.int32)


class Window(NamedTuple):
    """A tile's shape, and what its indices mean: starts for `moved`, then bounds for `bounded`.

    Any other dimension starts at 0 or ends with the array, and costs a kernel nothing.
    """

    shape: Shape
    moved: tuple[int, ...]
    bounded: tuple[int, ...]

    def with_leading(self, size: int, *, moved: bool = False) -> Window:
        """The same window in an array with one more dimension in front."""
        starts, bounds = (tuple(dim + 1 for dim in dims) for dims in (self.moved, self.bounded))
        return Window((size, *self.shape), (0, *starts) if moved else starts, bounds)

    def as_matrix(self) -> Window:
        """With the two or more dimensions that the kernels need."""
        return self if len(self.shape) >= 2 else self.with_leading(1).as_matrix()


def lanes_of(indices: Sequence[Any]) -> Shape:
    """The shape that all the indices have, which is that of the tiles' leading dimensions."""
    return tuple(indices[0].shape) if indices else ()


def as_tile(op: str, name: str, value: Any, x: jax.Array) -> jax.Array:
    """`value` in `x`'s dtype, which only a weakly typed value may lack."""
    tile = as_array(op, name, value)
    if tile.dtype == x.dtype:
        return tile
    with jax.numpy_dtype_promotion("standard"):
        if jax.typeof(tile).weak_type and jnp.result_type(tile, x) == x.dtype:
            return tile.astype(x.dtype)
    raise TypeError(
        f"{op}: {name} is {tile.dtype} but x is {x.dtype}; cast it with .astype({x.dtype.name!r})"
    )


def as_shape(op: str, shape: Any, rank: int) -> Shape:
    try:
        sizes = tuple(map(operator.index, _entries(op, "shape", shape, rank)))
    except TypeError:
        raise TypeError(
            f"{op}: shape is {shape!r}; pass Python ints, and give a run-time size as bounds"
        ) from None
    if any(size < 0 for size in sizes):
        raise ValueError(f"{op}: shape is {sizes}; no size may be negative")
    return sizes


def as_bounds(op: str, bounds: Bounds, rank: int) -> tuple[Any, ...]:
    """An int32 scalar or None for each dimension."""
    entries = [None] * rank if bounds is None else _entries(op, "bounds", bounds, rank)
    return tuple(None if each is None else _as_index(op, "bounds", each) for each in entries)


def place(
    op: str, extents: Shape, shape: Shape, start: Start, bounds: Bounds
) -> tuple[Window, list[Any]]:
    """Returns the window and its indices. Ints are operands too, so new ones need no compile."""
    if any(extent + 2 * size > _INT32.max for extent, size in zip(extents, shape, strict=True)):
        raise ValueError(
            f"{op}: x has shape {extents} and the tile {shape}, but indices are 32-bit; keep each "
            "extent plus twice the tile's size below 2**31"
        )
    entries = [_as_index(op, "start", each) for each in _entries(op, "start", start, len(extents))]
    starts = {dim: at for dim, at in enumerate(entries) if isinstance(at, jax.Array) or at != 0}
    ends = {
        dim: end
        for dim, end in enumerate(as_bounds(op, bounds, len(extents)))
        if isinstance(end, jax.Array) or (end is not None and end < extents[dim])
    }
    return Window(shape, tuple(starts), tuple(ends)), [*starts.values(), *ends.values()]


def _entries(op: str, name: str, value: Any, rank: int) -> list[Any]:
    is_sequence = isinstance(value, tuple | list | range) or getattr(value, "ndim", 0) > 0
    entries = list(value) if is_sequence else [value]
    if len(entries) != rank:
        raise ValueError(
            f"{op}: {name} is {value!r}, but x has {rank} dimension(s); give one entry for each"
        )
    return entries


def _as_index(op: str, name: str, value: Any) -> Any:
    """An int32 scalar. A wider value saturates, which leaves it just as far out of bounds."""
    is_int = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    is_scalar = getattr(value, "shape", None) == () and jnp.issubdtype(value.dtype, jnp.integer)
    if not (is_int or is_scalar):
        raise TypeError(
            f"{op}: {name} has the entry {value!r}; pass an integer scalar for each dimension "
            "(for several tiles at once, use jax.vmap)"
        )
    if not isinstance(value, jax.Array):
        return np.int32(min(max(int(value), _INT32.min), _INT32.max))
    held = jnp.iinfo(value.dtype)
    if held.max > _INT32.max:
        low, high = (np.array(end, value.dtype) for end in (max(held.min, _INT32.min), _INT32.max))
        value = lax.clamp(low, value, high)
    return lax.convert_element_type(value, jnp.int32)


class Fill(NamedTuple):
    """A constant, compared by its bits: NaN equals itself, and -0.0 is not 0.0."""

    dtype: np.dtype[Any]
    bits: bytes

    @classmethod
    def zero(cls, dtype: Any) -> Fill:
        return cls(np.dtype(dtype), bytes(np.dtype(dtype).itemsize))

    @property
    def value(self) -> Any:
        return np.frombuffer(self.bits, self.dtype)[0]

    def __repr__(self) -> str:
        return str(self.value)


def as_fill(op: str, fill: Any, dtype: np.dtype[Any]) -> Fill | jax.Array:
    """A constant as a `Fill`, and a JAX scalar as one of `dtype`."""
    is_scalar = isinstance(fill, numbers.Number) or getattr(fill, "shape", None) == ()
    if not is_scalar:
        raise TypeError(f"{op}: fill is {fill!r}; pass a scalar")
    if isinstance(fill, jax.Array):
        return fill.astype(dtype)
    number = fill.item() if hasattr(fill, "item") else fill
    try:
        with np.errstate(all="ignore"):
            held = np.array(number, dtype)
    except (OverflowError, TypeError, ValueError):
        held = None
    if held is not None and jnp.issubdtype(dtype, jnp.inexact):
        # Rounding is expected, but a type without infinities would turn one into NaN.
        fits = number == 0 or number != number or held.item() == held.item()
    else:
        fits = held is not None and held.item() == number
    if held is None or not fits:
        raise ValueError(
            f"{op}: fill is {fill!r}, which {dtype} cannot hold; for its extremes, see jnp.iinfo "
            "or jnp.finfo"
        )
    return Fill(dtype, held.tobytes())
