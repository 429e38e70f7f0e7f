"""Zeros that take no memory, so that a large model can be profiled on a small machine."""

import math
import mmap
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def stand_in(leaf: Any) -> Any:
    """Zeros on the CPU in place of a `jax.ShapeDtypeStruct`. Anything else stays as it is."""
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    dtype: Any = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
    if leaf.weak_type:  # No public function makes a weak array of a chosen dtype.
        zero = lax.convert_element_type_p.bind(
            jnp.zeros((), dtype), new_dtype=dtype, weak_type=True, sharding=None
        )
        return jnp.full(leaf.shape, zero, device=leaf.sharding)
    if jnp.issubdtype(dtype, jax.dtypes.prng_key) or not leaf.size:
        return jnp.zeros(leaf.shape, dtype, device=leaf.sharding)
    if leaf.sharding is None:
        return jax.device_put(_unbacked_zeros(leaf.shape, dtype))
    shard = _unbacked_zeros(leaf.sharding.shard_shape(leaf.shape), dtype)
    return jax.make_array_from_callback(leaf.shape, leaf.sharding, lambda _: shard)


def _unbacked_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Pages that are never written share one page of zeros, and JAX uses them where they lie."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE, mmap.PROT_READ)
    return np.frombuffer(pages, dtype).reshape(shape)
