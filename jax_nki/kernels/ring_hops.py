"""Kernels for single hops of the ring, and for the query that says where data came from."""

from __future__ import annotations

from collections.abc import Sequence

import nki
import nki.language as nl

from .lib.dtypes import DType, Tensor, is_float, itemsize
from .lib.hbm import Pointer, combine, copy
from .lib.portable import dma_copy
from .lib.ranges import core_share
from .ring import Groups, Ring


class _PackedBuffers:
    """Packs each channel's tensors into one buffer, since a hop sends one buffer on a channel.

    Tensors of several dtypes are packed as bytes, the widest first so that each is aligned.
    """

    def __init__(
        self, ring: Ring, xs: Sequence[Tensor], channels: Sequence[int], dtype: DType | None = None
    ) -> None:
        dtypes = [x.dtype if dtype is None else dtype for x in xs]
        widest_first = sorted(range(len(xs)), key=lambda i: -itemsize(dtypes[i]))
        self.buffers = []
        self.pointers: dict[int, Pointer] = {}
        for channel in range(max(channels) + 1):
            members = [i for i in widest_first if channels[i] == channel]
            is_mixed = any(dtypes[i] != dtypes[members[0]] for i in members)
            packed = nl.uint8 if is_mixed else dtypes[members[0]]
            lengths = [xs[i].shape[0] * itemsize(dtypes[i]) for i in members]
            buffer = ring.buffer((1, sum(lengths) // itemsize(packed)), packed)
            self.buffers.append(buffer)
            for position, i in enumerate(members):
                offset = sum(lengths[:position]) // itemsize(dtypes[i])
                view_dtype = dtypes[i] if is_mixed else None
                self.pointers[i] = Pointer(buffer, offset, view_dtype=view_dtype)

    def pack(self, tensors: Sequence[Tensor]) -> None:
        for i, tensor in enumerate(tensors):
            copy(self.pointers[i], Pointer(tensor), tensor.shape[0])

    def unpack(self, like: Sequence[Tensor]) -> tuple[Tensor, ...]:
        outs = tuple(nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm) for x in like)
        for i, out in enumerate(outs):
            copy(Pointer(out), self.pointers[i], out.shape[0])
        return outs


@nki.jit
def ring_permute(
    xs: Sequence[Tensor], channels: Sequence[int], hops: int, groups: Groups
) -> tuple[Tensor, ...]:
    """The `xs` of the rank that is `hops` places back in the ring.

    Args:
      xs: 1-D tensors.
      channels: The channel of each. Every channel up to the highest needs a tensor.
      hops: At least 1.
      groups: The replica groups.
    """
    ring = Ring(groups)
    here, spare = _PackedBuffers(ring, xs, channels), _PackedBuffers(ring, xs, channels)
    here.pack(xs)
    for _ in range(hops):
        ring.hop(here.buffers, spare.buffers)
        here, spare = spare, here
    return here.unpack(xs)


@nki.jit
def ring_permute_reduce(
    xs: Sequence[Tensor], ys: Sequence[Tensor], channels: Sequence[int], op: str, groups: Groups
) -> tuple[Tensor, ...]:
    """The predecessor's `op(x, y)`, for each pair of 1-D float or 32-bit integer tensors.

    `op` is `"add"`, `"min"` or `"max"`; the rest is as for `ring_permute`.
    """
    ring = Ring(groups)
    if all(is_float(x.dtype) for x in xs):
        first, second, received = (_PackedBuffers(ring, xs, channels, nl.float32) for _ in range(3))
        first.pack(xs)
        second.pack(ys)
        ring.reducing_hop(first.buffers, second.buffers, received.buffers, op)
    else:  # The ring reduces in float32, which would round large integers.
        sent, received = _PackedBuffers(ring, xs, channels), _PackedBuffers(ring, xs, channels)
        for i, (x, y) in enumerate(zip(xs, ys, strict=True)):
            combine(sent.pointers[i], Pointer(x), Pointer(y), x.shape[0], op)
        ring.hop(sent.buffers, received.buffers)
    return received.unpack(xs)


@nki.jit
def ring_source(table: Tensor, hops: Sequence[int], channel: int, groups: Groups) -> Tensor:
    """For each count in `hops`, the row of `table[ranks, 1]` for the rank whose data is then here.

    It takes a table because the rank query's only documented use is as an offset.
    """
    ring = Ring(groups)
    out = nl.ndarray((len(hops), 1), dtype=table.dtype, buffer=nl.shared_hbm)
    sources = [ring.source(count, channel) for count in hops]
    for i in core_share(len(hops)):
        row = table.ap(pattern=[[1, 1], [1, 1]], scalar_offset=sources[i], indirect_dim=0)
        dma_copy(dst=out[i : i + 1, :], src=row)
    return out
