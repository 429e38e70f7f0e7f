"""`ring_permute_p`: the operands of the rank `hops` places back, each on its own channel's ring.

The ring has no reverse, so the transpose of `hops` hops is the rest of the way round.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.interpreters import ad, batching

from jax_nki.backends.world import World
from jax_nki.kernels import ring_hops
from jax_nki.modes import Mode, current_mode
from jax_nki.ops.kernel_function import kernel
from jax_nki.ops.lowering import new_primitive
from jax_nki.ops.rings import numerics
from jax_nki.ops.rings.axes import Ring, as_bits, batch_at, from_bits
from jax_nki.ops.rings.gather import gather_lanes
from jax_nki.ops.rings.registration import register_ring_op, type_like
from jax_nki.ops.rings.source import sources_of_lanes
from jax_nki.ops.sharding import AxisName

Channels = tuple[int, ...]  # The channel of each leaf.

ring_permute_p = new_primitive("ring_permute", multiple_results=True)
_kernel = kernel(ring_hops.ring_permute)


def ring_permute(x: Any, axis_name: AxisName, *, by_channel: bool = False) -> Any:
    """The `x` of this rank's predecessor in the ring.

    >>> import jax, jax.numpy as jnp, jax_nki
    >>> hop = jax.vmap(lambda x: jax_nki.ring_permute(x, "i"), axis_name="i")
    >>> hop(jnp.arange(4)).tolist()
    [3, 0, 1, 2]

    Neuron's runtime chooses the ring's order; `ring_source` tells who the predecessor is. Values
    arrive bit for bit. It works under `jit`, `vmap` and `shard_map`, and has forward and reverse
    derivatives of any order. On `n` ranks its transpose takes `n - 1` hops.

    Args:
      x: A pytree of arrays of any shapes and dtypes. They all come from the same rank.
      axis_name: A mesh or `vmap` axis, or a tuple of them.
      by_channel: Whether `x` is a list or tuple with a pytree for each channel. Each channel may
        have its own order.
    """
    caller = "ring_permute"
    ring, mode = Ring.named(caller, axis_name), current_mode()
    channels = leaf_channels(caller, x, by_channel, ring, mode)
    leaves, tree = jax.tree.flatten(x)
    bits = [ring.varied(as_bits(caller, "x", leaf))[0] for leaf in leaves]
    moved = permute_some(bits, channels=channels, hops=1, ring=ring, mode=mode)
    return jax.tree.unflatten(tree, map(from_bits, moved, leaves))


def leaf_channels(caller: str, x: Any, by_channel: bool, ring: Ring, mode: Mode) -> Channels:
    if by_channel and not isinstance(x, list | tuple):
        raise TypeError(
            f"{caller}: by_channel is set, but x is a {type(x).__name__}; pass a list or tuple "
            "with an entry for each channel"
        )
    entries = x if by_channel else [x]
    ring.check_channels(caller, f"x has entries for {len(entries)} channels", len(entries), mode)
    return tuple(i for i, entry in enumerate(entries) for _ in jax.tree.leaves(entry))


def permute_some(values: Sequence[Any], *, channels: Channels, **params: Any) -> list[Any]:
    """Binds the primitive to those values that are not symbolic zeros, and keeps the rest."""
    live = [i for i, value in enumerate(values) if type(value) is not ad.Zero]
    results = dict(enumerate(values))
    if live:
        moved = ring_permute_p.bind(
            *(values[i] for i in live), channels=tuple(channels[i] for i in live), **params
        )
        results.update(zip(live, moved, strict=True))
    return list(results.values())


@ring_permute_p.def_abstract_eval
def _abstract_eval(*xs: Any, **_: Any) -> list[Any]:
    return [type_like(ring_permute_p, x.shape, x) for x in xs]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    return ring_permute_p.bind(*primals, **params), permute_some(tangents, **params)


def for_linear(cotangents: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    """The cotangents of the operands that are being transposed, and `None` for the others."""
    pairs = zip(cotangents, operands, strict=True)
    return [cotangent if ad.is_undefined_primal(x) else None for cotangent, x in pairs]


def _transpose(cotangents: Sequence[Any], *xs: Any, hops: int, ring: Ring, **params: Any) -> Any:
    return for_linear(permute_some(cotangents, hops=ring.size - hops, ring=ring, **params), xs)


def batch(
    axis: Any,
    xs: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    channels: Channels,
    hops: int,
    **params: Any,
) -> tuple[Sequence[jax.Array], Sequence[int | None]]:
    if axis.name not in params["ring"].axes:
        return ring_permute_p.bind(*xs, channels=channels, hops=hops, **params), dims
    results = []
    for x, dim, channel in zip(xs, dims, channels, strict=True):
        sources = sources_of_lanes(axis.name, hops=(hops,), channel=channel, **params)[:, 0]
        everyone = gather_lanes(batch_at(x, dim, axis.size), axis.name, **params)
        results.append(everyone.at[sources].get(mode="promise_in_bounds", unique_indices=True))
    return results, [0] * len(results)


def reference(*xs: jax.Array, channels: Channels, hops: int, ring: Ring, mode: Mode) -> list[Any]:
    # `lax.ppermute` numbers the ranks of several axes in the mesh's order, whatever it is given.
    axes = tuple(axis for axis in World.current().manual if axis in ring.axes)
    order = [ring.axes.index(axis) for axis in axes]
    number = np.argsort(np.arange(ring.size).reshape(ring.sizes).transpose(order), axis=None)

    def pairs(channel: int) -> list[tuple[int, int]]:
        senders = number[ring.sources(hops, channel, mode)]
        return list(zip(senders.tolist(), number.tolist(), strict=True))

    return [
        lax.ppermute(x, axes, pairs(channel)) if x.size else x
        for x, channel in zip(xs, channels, strict=True)
    ]


def hop_in_kernel(
    run: Callable[..., Sequence[jax.Array]], channels: Channels, *operands: Sequence[jax.Array]
) -> list[jax.Array]:
    """Calls `run(*operands, channels)` without the empty leaves, which a kernel cannot take.

    A hop must use every channel below its highest, so an idle one carries a single zero.
    """
    live = [i for i, x in enumerate(operands[0]) if x.size]
    used = tuple(channels[i] for i in live)
    idle = tuple(channel for channel in range(max(used)) if channel not in used)
    fillers = [np.zeros(1, np.float32)] * len(idle)
    moved = run(*([each[i] for i in live] + fillers for each in operands), used + idle)
    return list((dict(enumerate(operands[0])) | dict(zip(live, moved, strict=False))).values())


def _kernel_form(*xs: jax.Array, channels: Channels, hops: int, ring: Ring, **_: Any) -> list[Any]:
    moved = hop_in_kernel(
        lambda *args: _kernel(*args, hops, ring.groups),
        channels,
        [numerics.to_movable(x) for x in xs],
    )
    return [
        numerics.from_movable(each, x.dtype).reshape(x.shape)
        for each, x in zip(moved, xs, strict=True)
    ]


ad.primitive_jvps[ring_permute_p] = _jvp
ad.primitive_transposes[ring_permute_p] = _transpose
batching.fancy_primitive_batchers[ring_permute_p] = batch
register_ring_op(
    ring_permute_p, alone=lambda *xs, **_: list(xs), reference=reference, kernel_form=_kernel_form
)
