"""Kernels for the collective matmuls, and for their weights' gradient.

Every tensor leads with a batch of independent products, which share their hops. Operands have one
dtype, float32, bfloat16 or float16, which is also the result's; sums are float32. Each of
`channels` carries a span of a chunk's rows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl

from .ring import Groups, Ring, channel_spans
from .ring_memory import PARTITIONS, Place, ceil_div, combine, copy, item_bytes, pieces, share
from .ring_plans import (
    Left,
    Plan,
    Product,
    at_once,
    by_channel,
    core_part,
    is_better_at_once,
    plan_gathering,
    plans,
)
from .ring_products import Panels, keeping_last, load_panel, load_stacked, load_transposed, multiply

_STAGED_BLOCK = 1024  # The side of the blocks in which a chunk is transposed into HBM.
_GRADIENT_SLICE = 1024


def _matrix(tensor: Any, batch: int, rank: Any = None, row: int = 0) -> Place:
    """`tensor[batch]` as one matrix, or `tensor[batch, rank]`; from `row` on."""
    offset = batch * math.prod(tensor.shape[1:]) + row * tensor.shape[-1]
    return Place(tensor, offset, tensor.shape[-1], rank, 0 if rank is None else 1)


def _reused(panels: Callable[[int], Panels], plan: Plan) -> Callable[[int], Panels]:
    """The right side's panels for each batch. If the plan has room, they are loaded only once."""

    def kept(batch: int) -> Panels:
        return keeping_last(panels(batch))

    return functools.cache(kept) if plan.resident else kept


def _weights(w: Any, plan: Plan) -> Callable[[int], Panels]:
    return _reused(lambda batch: functools.partial(load_panel, _matrix(w, batch)), plan)


def _multiply_at_once(out: Any, x: Any, w: Any, product: Product) -> None:
    stacked = at_once(product)
    plan = min(plans(stacked))
    for batch in range(product.batch):
        rows = functools.partial(load_transposed, _matrix(x, batch))
        multiply(_matrix(out, batch), rows, _weights(w, plan)(batch), stacked, plan)


def _stage(ring: Ring, x: Any, rows: range, columns: range) -> Any:
    """A buffer that holds `x[:, rows, columns]`."""
    staged = ring.buffer((x.shape[0], len(rows), len(columns)), x.dtype)
    if own := share(len(rows)):
        for batch in range(x.shape[0]):
            nisa.dma_copy(
                dst=_matrix(staged, batch).block(own, range(len(columns))),
                src=_matrix(x, batch, row=rows.start).block(own, columns),
            )
    return staged


def _like(ring: Ring, buffers: Sequence[Any]) -> list[Any]:
    return [ring.buffer(buffer.shape, buffer.dtype) for buffer in buffers]


def _gather(ring: Ring, x: Any, spans: Sequence[range]) -> Any:
    """Every rank's `x`, as `[batch, ranks, rows, columns]`."""
    batches, rows, columns = x.shape
    staged = [_stage(ring, x, span, range(columns)) for span in spans]
    gathered = ring.buffer((batches, ring.size, rows, columns), x.dtype)
    for hops, here in ring.circulate(staged, _like(ring, staged)):
        for channel, span in enumerate(spans):
            rank = ring.source(hops, channel)
            for batch in range(batches):
                into = _matrix(gathered, batch, rank, span.start)
                copy(into, _matrix(here[channel], batch), len(span) * columns)
    ring.barrier(gathered)
    return gathered


class _Chunks:
    """Two buffers for a span of rows of the chunks of `x`, laid out as the panels of all its batch.

    Only its owner transposes a chunk. In SBUF a core has buffers for its own rows; in HBM the cores
    share them.
    """

    def __init__(self, ring: Ring, x: Any, span: range, product: Product) -> None:
        self.product = product = product._replace(rows=len(span))
        self._in_sbuf = product.left is Left.ON_CHIP
        self._rows = core_part(product, True)[0] if self._in_sbuf else range(product.rows)
        self._tiles = ceil_div(product.depth, PARTITIONS)
        partitions, tiles = min(product.depth, PARTITIONS), product.batch * self._tiles
        self._shape = (partitions, tiles, len(self._rows))
        self.own, self.spare = (
            ring.buffer((partitions, tiles * len(self._rows)), x.dtype, self._in_sbuf)
            for _ in range(2)
        )
        if self._in_sbuf and product.depth % partitions:  # The last tile's idle partitions travel.
            nisa.memset(dst=self.own, value=0.0)
        for batch in range(product.batch):
            self._stage(_matrix(x, batch, row=span.start), batch, range(product.depth))

    def _stage(self, chunk: Place, batch: int, depth: range) -> None:
        if self._in_sbuf:
            panel = self._part(self.own, batch, depth, self._rows)
            load_transposed(chunk, depth, self._rows, panel)
            return
        for rows in pieces(share(len(self._rows), PARTITIONS), _STAGED_BLOCK):
            for part in pieces(depth, _STAGED_BLOCK):
                panel = load_transposed(chunk, part, rows)
                nisa.dma_copy(dst=self._part(self.own, batch, part, rows), src=panel)

    def _part(self, buffer: Any, batch: int, depth: range, rows: range) -> Any:
        first = batch * self._tiles + depth.start // PARTITIONS
        return buffer.reshape(self._shape)[
            : min(len(depth), PARTITIONS),
            nl.ds(first, ceil_div(len(depth), PARTITIONS)),
            nl.ds(rows.start - self._rows.start, len(rows)),
        ]

    def panel(self, buffer: Any, batch: int, depth: range, rows: range) -> Any:
        part = self._part(buffer, batch, depth, rows)
        if self._in_sbuf:
            return part
        panel = nl.ndarray(part.shape, dtype=part.dtype, buffer=nl.sbuf)
        nisa.dma_copy(dst=panel, src=part)
        return panel


@nki.jit
def all_gather_matmul(x: Any, w: Any, channels: int, groups: Groups) -> Any:
    """Every rank's `x[batch, m, k]` times this rank's `w[batch, k, p]`, as `[batch, ranks, m, p]`.

    Each chunk of `x` is multiplied while it travels on to the next rank.
    """
    (batches, rows, depth), columns = x.shape, w.shape[2]
    ring, spans = Ring(groups), channel_spans(rows, channels)
    out = nl.ndarray((batches, ring.size, rows, columns), dtype=x.dtype, buffer=nl.shared_hbm)
    whole = Product(batches, rows, depth, columns, item_bytes(x.dtype), Left.DEPTH_MAJOR, ring.size)

    product, plan = plan_gathering(whole, spans)
    if is_better_at_once(whole, plan):
        _multiply_at_once(out, _gather(ring, x, spans), w, whole)
        return out

    chunks, weights = [_Chunks(ring, x, span, product) for span in spans], _weights(w, plan)
    for hops, here in ring.circulate([c.own for c in chunks], [c.spare for c in chunks]):
        for channel, (span, chunk) in enumerate(zip(spans, chunks, strict=True)):
            rank = ring.source(hops, channel)
            for batch in range(batches):
                left = functools.partial(chunk.panel, here[channel], batch)
                result = _matrix(out, batch, rank, span.start)
                multiply(result, left, weights(batch), chunk.product, plan)
    return out


@nki.jit
def matmul_reduce_scatter(x: Any, w: Any, channels: int, groups: Groups) -> Any:
    """This rank's chunk of `x[batch, ranks, m, k] @ w[batch, k, p]`, summed over the ranks.

    The result is `[batch, m, p]`. Each chunk is multiplied while the last one's sum travels.
    """
    (batches, _, rows, depth), columns = x.shape, w.shape[2]
    ring, spans = Ring(groups), channel_spans(rows, channels)
    out = nl.ndarray((batches, rows, columns), dtype=x.dtype, buffer=nl.shared_hbm)
    whole = Product(batches, rows, depth, columns, item_bytes(x.dtype), Left.ROW_MAJOR, ring.size)
    plan = min(plans(by_channel(whole, spans)))
    weights, sizes = _weights(w, plan), [len(span) * columns for span in spans]
    products = None
    if is_better_at_once(whole, plan):
        products = ring.buffer((batches, ring.size, rows, columns), nl.float32)
        _multiply_at_once(products, x, w, whole)
        ring.barrier(products)

    def contribution(hops: int, channel: int, buffer: Any) -> Place:
        rank, span, size = ring.source(hops, channel), spans[channel], sizes[channel]
        for batch in range(batches):
            part = Place(buffer, batch * size, columns)
            if products is None:
                left = functools.partial(load_transposed, _matrix(x, batch, rank, span.start))
                multiply(part, left, weights(batch), whole._replace(rows=len(span)), plan)
            else:
                copy(part, _matrix(products, batch, rank, span.start), size)
        return Place(buffer)

    reduced = ring.reduce([batches * size for size in sizes], contribution, nl.float32, "add")
    for terms, span, size in zip(reduced, spans, sizes, strict=True):
        for batch in range(batches):
            own, others = (term.advanced(batch * size) for term in terms)
            combine(_matrix(out, batch, row=span.start), own, others, size, "add")
    return out


@nki.jit
def all_gather_outer(x: Any, y: Any, channels: int, groups: Groups) -> Any:
    """The sum over ranks `r` of rank `r`'s `x[batch, m, k]`, transposed, times `y[batch, r, m, p]`.

    The result is `[batch, k, p]`, whose float32 sums seldom fit in SBUF. So `x` goes round in
    slices of its columns, each of which completes some rows of the result while the next travels.
    Chunks stay where they arrive, and `y` is read in their order.
    """
    (batches, rows, width), columns = x.shape, y.shape[3]
    ring, spans = Ring(groups), channel_spans(rows, channels)
    out = nl.ndarray((batches, width, columns), dtype=x.dtype, buffer=nl.shared_hbm)
    # Little overlaps the first slice's journey, so that one is narrower.
    first = _GRADIENT_SLICE // 2
    slices = [range(width)[:first], *pieces(range(first, width), _GRADIENT_SLICE)]
    widest, size = max(map(len, slices)), item_bytes(x.dtype)
    product = Product(
        batches, widest, ring.size * rows, columns, size, Left.DEPTH_MAJOR, len(slices)
    )
    plan, heights = min(plans(product)), [len(span) for span in spans] * ring.size

    def arrivals(part: range) -> list[Any]:
        """A buffer for each count of hops and each channel."""
        here = [_stage(ring, x, span, part) for span in spans]
        arrived = list(here)
        for _ in range(ring.size - 1):
            sent, here = here, _like(ring, here)
            ring.hop(sent, here)
            arrived += here
        return arrived

    def partner(batch: int, arrival: int) -> Place:
        hops, channel = divmod(arrival, len(spans))
        return _matrix(y, batch, ring.source(hops, channel), spans[channel].start)

    def stacked(matrix_at: Callable[[int], Place]) -> Panels:
        return functools.partial(load_stacked, matrix_at, heights, x.dtype)

    right = _reused(lambda batch: stacked(functools.partial(partner, batch)), plan)
    arriving = arrivals(slices[0])
    for i, part in enumerate(slices):
        arrived = arriving
        if i + 1 < len(slices):
            arriving = arrivals(slices[i + 1])
        for batch in range(batches):
            left = stacked([_matrix(buffer, batch) for buffer in arrived].__getitem__)
            result = _matrix(out, batch, row=part.start)
            multiply(result, left, right(batch), product._replace(rows=len(part)), plan)
    return out
