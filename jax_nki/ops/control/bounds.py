"""Turns the bounds of a `fori_loop` into its first index and its number of trips."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

Bound = Any  # A Python int, a NumPy or JAX scalar, or a symbolic dimension.
MOST_STEPS = 2**31 - 1  # The chip counts trips in an int32.


def is_scalar(value: Any) -> bool:
    numeric = isinstance(value, jax.Array | np.ndarray | np.generic | numbers.Number)
    return numeric and jnp.ndim(value) == 0


def describe(value: object) -> str:
    return jax.typeof(value).str_short() if hasattr(value, "dtype") else repr(value)


def as_bound(name: str, bound: Bound) -> Bound:
    """Checks that `bound` is an integer scalar. A symbolic dimension becomes a traced value."""
    if jax.export.is_symbolic_dim(bound):
        return jnp.asarray(bound)
    if not is_scalar(bound) or not jnp.issubdtype(jnp.result_type(bound), jnp.integer):
        raise TypeError(f"fori_loop: {name} is {describe(bound)}; pass an integer scalar")
    dtype = jnp.result_type(bound)
    if not isinstance(bound, jax.Array) and not _fits(dtype, int(bound)):
        raise ValueError(
            f"fori_loop: {name} is {int(bound)}, but JAX takes it as {dtype}, which cannot hold "
            "that; count from 0, and add an offset in the body"
        )
    return bound


def trip_count(lower: Bound, upper: Bound, step: int) -> tuple[jax.Array, Bound]:
    """Returns the first index, in the type that the body will see, and the number of trips."""
    types = [jax.typeof(lower), jax.typeof(upper)]
    strong = {aval.dtype for aval in types if not aval.weak_type}
    if len(strong) > 1:
        raise TypeError(
            f"fori_loop: lower is {describe(lower)} and upper is {describe(upper)}; "
            "give them one dtype"
        )
    dtype = strong.pop() if strong else types[0].dtype
    if not (_is_traced(lower) or _is_traced(upper)):
        return _constant_trip_count(range(int(lower), int(upper), step), dtype)
    if not _is_traced(lower):
        _check_index("lower", int(lower), int(lower), dtype)
    if not _is_traced(upper) and int(upper) > 0:
        _check_index("upper", int(upper), int(upper) - 1, dtype)

    # The distance between two signed bounds always fits the unsigned type.
    unsigned = np.uint64 if dtype.itemsize == 8 else np.uint32
    (start, below), (stop, above) = _saturate(lower, dtype), _saturate(upper, dtype)
    distance = jnp.where(stop > start, stop.astype(unsigned) - start.astype(unsigned), unsigned(0))
    for excess in (None if below is None else -below, above):
        if excess is not None:
            extra = jnp.maximum(excess, 0).astype(unsigned)
            distance = distance + jnp.minimum(extra, ~distance)
    if step > 1:
        distance = jnp.where(distance > 0, (distance - 1) // unsigned(step) + 1, unsigned(0))
    # As in `lax`, the index is weakly typed if `lower` is, unless `upper` gives it another dtype.
    first = start if below is None else lax.convert_element_type(lower, dtype)
    return first, jnp.minimum(distance, MOST_STEPS).astype(jnp.int32)


def wrap_integer(value: int, dtype: DTypeLike) -> int:
    """Returns the integer of `dtype` that has the low bits of `value`."""
    return int(np.array(value).astype(dtype))


def _constant_trip_count(span: range, dtype: DTypeLike) -> tuple[jax.Array, Bound]:
    trips = max(0, -((span.start - span.stop) // span.step))
    if trips > MOST_STEPS:
        raise ValueError(
            f"fori_loop: lower is {span.start} and upper is {span.stop}, which makes {trips:,} "
            f"trips, but the chip counts at most {MOST_STEPS:,}; nest two loops, or use while_loop"
        )
    if _fits(np.int32, span.start) and span.stop <= MOST_STEPS:
        return jnp.asarray(span.start), np.int32(trips)  # As in `lax`, it is weakly typed.
    _check_index("lower", span.start, span.start, dtype)
    _check_index("upper", span.stop, span[-1] if trips else span.start, dtype)
    return jnp.asarray(span.start, dtype), np.int32(trips)


def _is_traced(bound: object) -> bool:
    return isinstance(bound, jax.core.Tracer)


def _fits(dtype: DTypeLike, value: int) -> bool:
    return bool(jnp.iinfo(dtype).min <= value <= jnp.iinfo(dtype).max)


def _check_index(name: str, bound: int, index: int, dtype: DTypeLike) -> None:
    if not _fits(dtype, index):
        raise ValueError(
            f"fori_loop: {name} is {bound}, but the other bound makes the index {dtype}, which "
            f"cannot hold {index}; cast that bound to a dtype that can"
        )


def _saturate(bound: Bound, dtype: DTypeLike) -> tuple[jax.Array, jax.Array | None]:
    """Clamps a bound to `dtype`. Also returns the excess, or None if the bound is sure to fit."""
    own = jax.typeof(bound).dtype
    if own == dtype:
        return jnp.asarray(bound), None
    if np.can_cast(own, dtype) or (not _is_traced(bound) and _fits(dtype, int(bound))):
        return lax.convert_element_type(bound, dtype), None
    ours, theirs = jnp.iinfo(own), jnp.iinfo(dtype)
    nearest = jnp.clip(bound, max(ours.min, theirs.min), min(ours.max, theirs.max))
    return nearest.astype(dtype), jnp.clip(bound - nearest, -MOST_STEPS, MOST_STEPS)
