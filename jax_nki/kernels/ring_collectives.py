"""Kernels for all-gather, reduce-scatter and all-reduce over the implicit ring.

Each chunk is cut into one span for each of `channels`, and every span follows its own channel's
order. Nothing is padded, so a rank sends exactly `ranks - 1` chunks each time round.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import nki
import nki.language as nl

from .ring import Groups, Ring, channel_spans
from .ring_memory import Place, combine, copy, is_float


def _gather(ring: Ring, staged: Sequence[Any], spans: Sequence[range]) -> Any:
    dtype = staged[0].dtype
    out = nl.ndarray((ring.size, spans[-1].stop), dtype=dtype, buffer=nl.shared_hbm)
    for hops, here in ring.circulate(staged, ring.buffers([len(span) for span in spans], dtype)):
        for channel, span in enumerate(spans):
            row = Place(out, span.start, rank=ring.source(hops, channel))
            copy(row, Place(here[channel]), len(span))
    return out


def _reduce(ring: Ring, results: Sequence[Place], x: Any, spans: Sequence[range], op: str) -> None:
    def row(hops: int, channel: int, _: Any) -> Place:
        return Place(x, spans[channel].start, rank=ring.source(hops, channel))

    carried = nl.float32 if op == "add" and is_float(x.dtype) else x.dtype
    sizes = [len(span) for span in spans]
    for channel, terms in enumerate(ring.reduce(sizes, row, carried, op)):
        combine(results[channel], *terms, sizes[channel], op)


@nki.jit
def ring_all_gather(x: Any, channels: int, groups: Groups) -> Any:
    """Every rank's `x[size]`, as `[ranks, size]`."""
    ring, spans = Ring(groups), channel_spans(x.shape[0], channels)
    staged = ring.buffers([len(span) for span in spans], x.dtype)
    for buffer, span in zip(staged, spans, strict=True):
        copy(Place(buffer), Place(x, span.start), len(span))
    return _gather(ring, staged, spans)


@nki.jit
def ring_reduce_scatter(x: Any, op: str, channels: int, groups: Groups) -> Any:
    """This rank's row of `x[ranks, size]`, reduced over the ranks by `"add"`, `"min"` or `"max"`.

    `x` holds floats, whose sums travel in float32, or 32-bit integers, which stay exact.
    """
    ring, spans = Ring(groups), channel_spans(x.shape[1], channels)
    out = nl.ndarray((x.shape[1],), dtype=x.dtype, buffer=nl.shared_hbm)
    _reduce(ring, [Place(out, span.start) for span in spans], x, spans, op)
    return out


@nki.jit
def ring_all_reduce(x: Any, op: str, channels: int, groups: Groups) -> Any:
    """All of `x[ranks, size]`, reduced as by `ring_reduce_scatter`.

    Each row is reduced once and then gathered, so every rank gets the same bits.
    """
    ring, spans = Ring(groups), channel_spans(x.shape[1], channels)
    staged = ring.buffers([len(span) for span in spans], x.dtype)
    _reduce(ring, [Place(buffer) for buffer in staged], x, spans, op)
    return _gather(ring, staged, spans)
