"""`Ring`: the named axes that a ring op runs over, and the checks of its arguments against them."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nki.backends.world import World, ring_order
from jax_nki.ir.values import Groups
from jax_nki.modes import Mode, current_mode
from jax_nki.ops import common, sharding
from jax_nki.ops.communication import watch_lax_control_flow


@dataclasses.dataclass(frozen=True)
class Ring:
    """Mesh or `vmap` axes, the slowest first, as in `lax.axis_index`.

    Batching rules remove the `vmap` axes, so a lowering sees only the mesh's.
    """

    axes: tuple[Hashable, ...]
    sizes: tuple[int, ...]

    @classmethod
    def named(cls, caller: str, axis_name: sharding.AxisName) -> Ring:
        axes = sharding.axis_names(axis_name)
        # `lax.axis_size` would take an int for a dimension, and a tuple for several names.
        if any(isinstance(axis, int | tuple) or not isinstance(axis, Hashable) for axis in axes):
            raise TypeError(f"{caller}: axis_name is {axis_name!r}; pass a name or a tuple of them")
        if not axes or len(set(axes)) < len(axes):
            raise ValueError(
                f"{caller}: axis_name is {axis_name!r}; name at least one axis, and each only once"
            )
        watch_lax_control_flow()
        try:
            return cls(axes, tuple(lax.axis_size(axis) for axis in axes))
        except NameError:
            raise ValueError(
                f"{caller}: axis_name is {axis_name!r}, but the manual mesh axes here are "
                f"{World.current().manual}; call it inside jax.shard_map over that axis, or "
                "inside jax.vmap with that axis_name"
            ) from None

    def __repr__(self) -> str:
        return ",".join(f"{axis}:{size}" for axis, size in zip(self.axes, self.sizes, strict=True))

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    @property
    def groups(self) -> Groups:
        return World.current().groups(self.axes)

    def rank(self) -> jax.Array:
        """`lax.axis_index(self.axes)`, which would have 64-bit constants under `jax.enable_x64`."""
        rank = lax.axis_index(self.axes[0])
        for axis, size in zip(self.axes[1:], self.sizes[1:], strict=True):
            rank = rank * np.int32(size) + lax.axis_index(axis)
        return rank

    def without(self, *axes: Hashable) -> Ring:
        kept = [i for i, axis in enumerate(self.axes) if axis not in axes]
        return Ring(tuple(self.axes[i] for i in kept), tuple(self.sizes[i] for i in kept))

    def sources(self, hops: int, channel: int, mode: Mode) -> np.ndarray:
        """The rank `hops` places before each rank, in the order that the ring has off Neuron."""
        order = np.array(ring_order(self.size, channel, mode.ring_seed), np.int32)
        return np.roll(order, hops)[np.argsort(order)]

    def varied(self, *arrays: jax.Array) -> list[jax.Array]:
        """The arrays, typed as varying along the ring and along whatever any of them does."""
        return sharding.vary_alike(*arrays, axes=self.axes)

    def check_channels(self, caller: str, found: str, count: int, mode: Mode) -> None:
        """Refuses a `count` that the ring lacks. In the error, `found` says who asked for it."""
        most = mode.target.ring_channels(self.size)
        if not 1 <= count <= most:
            raise ValueError(
                f"{caller}: {found}, but a ring of {self.size} ranks on {mode.target} has "
                f"{most} channels (4 for whole nodes, otherwise 2); use 1 to {most} of them, "
                "which are numbered from 0"
            )


def collective_params(
    caller: str, axis_name: sharding.AxisName, channels: int
) -> tuple[Ring, dict[str, Any]]:
    """Checks the arguments of an op that spans the ring. Returns it, and the op's parameters."""
    ring, mode = Ring.named(caller, axis_name), current_mode()
    count = common.static_int(caller, "channels", channels)
    ring.check_channels(caller, f"channels is {count}", count, mode)
    return ring, {"ring": ring, "channels": count, "mode": mode}


def dimension(caller: str, name: str, value: Any, rank: int) -> int:
    """`value` as one of `rank` dimensions, counted from the end if it is negative."""
    index = common.static_int(caller, name, value)
    if not -rank <= index < rank:
        remedy = f"pass {-rank} to {rank - 1}" if rank else "give x a dimension, with x[None]"
        raise ValueError(f"{caller}: {name} is {index}, out of range for {rank} dims; {remedy}")
    return index % rank


def as_array(caller: str, name: str, value: Any) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | numbers.Number):
        raise TypeError(f"{caller}: {name} holds {value!r}; pass arrays or numbers")
    return common.as_array(caller, name, value)


def as_bits(caller: str, name: str, value: Any) -> jax.Array:
    """As `as_array`, for ops that only move data: they also take PRNG keys, as their bits."""
    return as_array(caller, name, jax.random.key_data(value) if _is_key(value) else value)


def from_bits(moved: jax.Array, like: Any) -> jax.Array:
    """Undoes `as_bits(like)`."""
    if _is_key(like):
        return jax.random.wrap_key_data(moved, impl=jax.random.key_impl(like))
    return moved


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
