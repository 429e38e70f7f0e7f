"""Kernels for single hops of the ring, and for the query that says where data came from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl

from .ring import Groups, Ring
from .ring_memory import Place, combine, copy, is_float, item_bytes, share


class _Parcels:
    """A buffer for each channel, with its tensors side by side: a hop takes only one a channel.

    Tensors of several dtypes are packed as bytes, the widest first so that each is aligned.
    """

    def __init__(
        self, ring: Ring, tensors: Sequence[Any], channels: Sequence[int], dtype: Any = None
    ) -> None:
        dtypes = [tensor.dtype if dtype is None else dtype for tensor in tensors]
        widest_first = sorted(range(len(tensors)), key=lambda i: -item_bytes(dtypes[i]))
        self.buffers = []
        self.places: dict[int, Place] = {}
        for channel in range(max(channels) + 1):
            members = [i for i in widest_first if channels[i] == channel]
            is_mixed = any(dtypes[i] != dtypes[members[0]] for i in members)
            packed = nl.uint8 if is_mixed else dtypes[members[0]]
            lengths = [tensors[i].shape[0] * item_bytes(dtypes[i]) for i in members]
            buffer = ring.buffer((1, sum(lengths) // item_bytes(packed)), packed)
            self.buffers.append(buffer)
            for position, i in enumerate(members):
                offset = sum(lengths[:position]) // item_bytes(dtypes[i])
                self.places[i] = Place(buffer, offset, seen_as=dtypes[i] if is_mixed else None)

    def pack(self, tensors: Sequence[Any]) -> None:
        for i, tensor in enumerate(tensors):
            copy(self.places[i], Place(tensor), tensor.shape[0])

    def unpack(self, like: Sequence[Any]) -> tuple[Any, ...]:
        outs = tuple(nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm) for x in like)
        for i, out in enumerate(outs):
            copy(Place(out), self.places[i], out.shape[0])
        return outs


@nki.jit
def ring_permute(
    xs: Sequence[Any], channels: Sequence[int], hops: int, groups: Groups
) -> tuple[Any, ...]:
    """The `xs` of the rank that is `hops` places back in the ring.

    Args:
      xs: 1-D tensors.
      channels: The channel of each. Every channel up to the highest needs a tensor.
      hops: At least 1.
      groups: The replica groups.
    """
    ring = Ring(groups)
    here, spare = _Parcels(ring, xs, channels), _Parcels(ring, xs, channels)
    here.pack(xs)
    for _ in range(hops):
        ring.hop(here.buffers, spare.buffers)
        here, spare = spare, here
    return here.unpack(xs)


@nki.jit
def ring_permute_reduce(
    xs: Sequence[Any], ys: Sequence[Any], channels: Sequence[int], op: str, groups: Groups
) -> tuple[Any, ...]:
    """The predecessor's `op(x, y)`, for each pair of 1-D float or 32-bit integer tensors.

    `op` is `"add"`, `"min"` or `"max"`; the rest is as for `ring_permute`.
    """
    ring = Ring(groups)
    if all(is_float(x.dtype) for x in xs):
        first, second, received = (_Parcels(ring, xs, channels, nl.float32) for _ in range(3))
        first.pack(xs)
        second.pack(ys)
        ring.reducing_hop(first.buffers, second.buffers, received.buffers, op)
    else:  # The ring reduces in float32, which would round large integers.
        sent, received = _Parcels(ring, xs, channels), _Parcels(ring, xs, channels)
        for i, (x, y) in enumerate(zip(xs, ys, strict=True)):
            combine(sent.places[i], Place(x), Place(y), x.shape[0], op)
        ring.hop(sent.buffers, received.buffers)
    return received.unpack(xs)


@nki.jit
def ring_source(table: Any, hops: Sequence[int], channel: int, groups: Groups) -> Any:
    """For each count in `hops`, the row of `table[ranks, 1]` for the rank whose data is then here.

    It takes a table because the rank query's only documented use is as an offset.
    """
    ring = Ring(groups)
    out = nl.ndarray((len(hops), 1), dtype=table.dtype, buffer=nl.shared_hbm)
    sources = [ring.source(count, channel) for count in hops]
    for i in share(len(hops)):
        row = table.ap(pattern=[[1, 1], [1, 1]], scalar_offset=sources[i], indirect_dim=0)
        nisa.dma_copy(dst=out[i : i + 1, :], src=row)
    return out
