"""Where a tile lies: the static part that the primitives share, and their common rules.

A primitive's last operands are int32 indices, all of one shape. That shape is the lanes: `vmap`
adds to it, and there is one tile for each lane.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_nki.ops import sharding

Dims = tuple[int, ...]


class Window(NamedTuple):
    """A tile's shape, and what its indices mean: starts for `moved`, then bounds for `bounded`.

    Any other dimension starts at 0 or ends with the array, and costs a kernel nothing.
    """

    shape: Dims
    moved: Dims
    bounded: Dims

    def with_leading(self, size: int, *, moved: bool = False) -> Window:
        """The same window in an array with one more dimension in front."""
        return Window(
            (size, *self.shape),
            (0,) * moved + tuple(dim + 1 for dim in self.moved),
            tuple(dim + 1 for dim in self.bounded),
        )

    def as_matrix(self) -> Window:
        """With the two or more dimensions that the kernels need."""
        return self if len(self.shape) >= 2 else self.with_leading(1).as_matrix()


def lanes_of(indices: Sequence[Any]) -> Dims:
    return tuple(indices[0].shape) if indices else ()


def result_type(op: str, shape: Dims, x: Any, *others: Any) -> Any:
    operands = (x, *others)
    sharding.refuse_sharded(op, operands)
    return sharding.result_type(shape, x.dtype, operands, sharding.varying_axes(*operands))


def alike(arrays: Sequence[jax.Array], indices: Sequence[Any]) -> list[jax.Array]:
    """`arrays`, each varying wherever any operand does, so that their cotangents get summed."""
    axes = sharding.varying_axes(*map(jax.typeof, (*arrays, *indices)))
    return [sharding.vary(array, axes) for array in arrays]


def batch_in_front(x: jax.Array, dim: int | None, size: int) -> jax.Array:
    return lax.broadcast(x, (size,)) if dim is None else jnp.moveaxis(x, dim, 0)


def one_lane_for_each(window: Window, indices: Sequence[jax.Array]) -> tuple[Window, list[Any]]:
    """For an array batched like its indices: the lanes of element `b` address only `x[b]`."""
    element = lax.broadcasted_iota(jnp.int32, lanes_of(indices), 0)
    return window.with_leading(1, moved=True), [element, *indices]


def for_kernel(x: jax.Array, window: Window, indices: Sequence[jax.Array]) -> tuple[Any, ...]:
    """The same three, as the kernels take them. XLA may copy an `x` that is reshaped."""
    return (
        x.reshape(x.shape or (1,)),
        window.as_matrix(),
        [index.reshape(1, -1) for index in indices],
    )
