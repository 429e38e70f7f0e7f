"""Kernels for all-gather, reduce-scatter and all-reduce over the implicit ring.

Each chunk is cut into one span for each of `channels`, and every span follows its own channel's
order. Nothing is padded, so a rank sends exactly `ranks - 1` chunks each time round.
"""

from __future__ import annotations

from collections.abc import Sequence

import nki
import nki.language as nl

from .lib.dtypes import Tensor, is_float
from .lib.hbm import Pointer, combine, copy
from .ring import Groups, Ring, channel_spans


def _gather(ring: Ring, own: Sequence[Tensor], spans: Sequence[range]) -> Tensor:
    out = nl.ndarray((ring.size, spans[-1].stop), dtype=own[0].dtype, buffer=nl.shared_hbm)
    for hops, here in ring.circulate(own):
        for channel, span in enumerate(spans):
            row = Pointer(out, span.start, position=ring.source(hops, channel))
            copy(row, Pointer(here[channel]), len(span))
    return out


def _reduce(
    ring: Ring, results: Sequence[Pointer], x: Tensor, spans: Sequence[range], op: str
) -> None:
    def row(hops: int, channel: int, _: Tensor) -> Pointer:
        return Pointer(x, spans[channel].start, position=ring.source(hops, channel))

    carried = nl.float32 if op == "add" and is_float(x.dtype) else x.dtype
    sizes = [len(span) for span in spans]
    for channel, terms in enumerate(ring.reduce(sizes, row, carried, op)):
        combine(results[channel], *terms, sizes[channel], op)


@nki.jit
def ring_all_gather(x: Tensor, channels: int, groups: Groups) -> Tensor:
    """Every rank's `x[size]`, as `[ranks, size]`."""
    ring, spans = Ring(groups), channel_spans(x.shape[0], channels)
    own = ring.buffers([len(span) for span in spans], x.dtype)
    for buffer, span in zip(own, spans, strict=True):
        copy(Pointer(buffer), Pointer(x, span.start), len(span))
    return _gather(ring, own, spans)


@nki.jit
def ring_reduce_scatter(x: Tensor, op: str, channels: int, groups: Groups) -> Tensor:
    """This rank's row of `x[ranks, size]`, reduced over the ranks by `"add"`, `"min"` or `"max"`.

    `x` holds floats, whose sums travel in float32, or 32-bit integers, which stay exact.
    """
    ring, spans = Ring(groups), channel_spans(x.shape[1], channels)
    out = nl.ndarray((x.shape[1],), dtype=x.dtype, buffer=nl.shared_hbm)
    _reduce(ring, [Pointer(out, span.start) for span in spans], x, spans, op)
    return out


@nki.jit
def ring_all_reduce(x: Tensor, op: str, channels: int, groups: Groups) -> Tensor:
    """All of `x[ranks, size]`, reduced as by `ring_reduce_scatter`.

    Each row is reduced once and then gathered, so every rank gets the same bits.
    """
    ring, spans = Ring(groups), channel_spans(x.shape[1], channels)
    own = ring.buffers([len(span) for span in spans], x.dtype)
    _reduce(ring, [Pointer(buffer) for buffer in own], x, spans, op)
    return _gather(ring, own, spans)
