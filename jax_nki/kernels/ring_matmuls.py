"""Kernels for the collective matmuls, and for their weights' gradient.

Every tensor leads with a batch of independent products, which share their hops. Operands have one
dtype, float32, bfloat16 or float16, which is also the result's; sums are float32. A *chunk* is one
rank's rows, and each of the ring's `channels` carries a span of them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import nki
import nki.isa as nisa
import nki.language as nl

from . import ring_matmul_plans as plans
from .lib.blocking import STAGING_BYTES, Problem
from .lib.dtypes import Tensor, itemsize
from .lib.hbm import Pointer, combine, copy
from .lib.matmul import Operand, matmul, reused, to_hbm
from .lib.panels import load_stacked, load_transposed, panel_shape, panel_tiles
from .lib.portable import dma_copy
from .lib.ranges import PARTITIONS, as_slice, ceil_div, core_share, split
from .lib.sbuf import load, sbuf
from .ring import Groups, Ring, channel_spans

_TRANSPOSED_BLOCK = 1024  # The side of the blocks in which a chunk is transposed into HBM.
_GRADIENT_SLICE = 1024  # How many columns of `x` go round the ring together in `all_gather_outer`.


def _matrix(tensor: Tensor, batch: int, rank: nisa.NkiScalar = None, row: int = 0) -> Pointer:
    """Points to a row of `tensor[batch]` taken as one matrix, or of `tensor[batch, rank]`."""
    offset = batch * math.prod(tensor.shape[1:]) + row * tensor.shape[-1]
    return Pointer(tensor, offset, tensor.shape[-1], rank, 0 if rank is None else 1)


def _transposed(matrix: Pointer) -> Operand:
    """The left operand for a matrix that is stored as `[rows, depth]`."""
    allocate = sbuf(matrix.tensor.dtype)
    return lambda depth, rows: load_transposed(
        allocate(panel_shape(len(depth), len(rows))), matrix, depth, rows
    )


class _Multiplier:
    """Multiplies one left operand after another by `rhs(batch)`, following a plan."""

    def __init__(self, rhs: Callable[[int], Operand], plan: plans.DevicePlan) -> None:
        self._plan = plan
        kept_batches = None if plan.keeps_rhs else 0
        self._rhs = functools.lru_cache(kept_batches)(lambda batch: reused(rhs(batch)))

    @classmethod
    def by_weights(cls, w: Tensor, plan: plans.DevicePlan) -> _Multiplier:
        def weights(batch: int) -> Operand:
            matrix = _matrix(w, batch)
            return functools.partial(load_stacked, lambda _: matrix, [w.shape[1]], w.dtype)

        return cls(weights, plan)

    def multiply(self, out: Pointer, lhs: Operand, batch: int, rows: int) -> None:
        """Stores this core's part of the product at `out`."""
        plan, dtype = self._plan, out.tensor.dtype
        extent = plans.core_extent(plan.problem._replace(rows=rows), plan.splits_rows)
        output = to_hbm(out.window, sbuf(dtype), STAGING_BYTES // itemsize(dtype))
        matmul(lhs, self._rhs(batch), output, extent, plan.blocks)


def _multiply_all_chunks(out: Tensor, x: Tensor, w: Tensor, plan: plans.DevicePlan) -> None:
    for batch in range(x.shape[0]):
        lhs, weights = _transposed(_matrix(x, batch)), _Multiplier.by_weights(w, plan)
        weights.multiply(_matrix(out, batch), lhs, batch, plan.problem.rows)


def _copy_to_ring(ring: Ring, x: Tensor, rows: range, columns: range) -> Tensor:
    """A new ring buffer that holds `x[:, rows, columns]`."""
    buffer = ring.buffer((x.shape[0], len(rows), len(columns)), x.dtype)
    if own := core_share(len(rows)):
        for batch in range(x.shape[0]):
            dma_copy(
                dst=_matrix(buffer, batch).window(own, range(len(columns))),
                src=_matrix(x, batch, row=rows.start).window(own, columns),
            )
    return buffer


def _gather(ring: Ring, x: Tensor, spans: Sequence[range]) -> Tensor:
    """Every rank's `x`, as `[batch, ranks, rows, columns]`."""
    batches, rows, columns = x.shape
    own = [_copy_to_ring(ring, x, span, range(columns)) for span in spans]
    gathered = ring.buffer((batches, ring.size, rows, columns), x.dtype)
    for hops, here in ring.circulate(own):
        for channel, span in enumerate(spans):
            rank = ring.source(hops, channel)
            for batch in range(batches):
                into = _matrix(gathered, batch, rank, span.start)
                copy(into, _matrix(here[channel], batch), len(span) * columns)
    ring.barrier(gathered)
    return gathered


class _TransposedChunk:
    """A span of the rows of `x`, laid out as panels, so that only its owner has to transpose it.

    If it travels in SBUF, each core has a buffer for its own rows. In HBM the cores share one.
    """

    def __init__(self, ring: Ring, x: Tensor, span: range, in_sbuf: bool) -> None:
        batches, depth = x.shape[0], range(x.shape[2])
        self._in_sbuf = in_sbuf
        self._rows = core_share(len(span)) if in_sbuf else range(len(span))
        partitions, self._tiles, rows = panel_shape(len(depth), len(self._rows))
        self._shape = (partitions, batches * self._tiles, rows)
        self.buffer = ring.buffer((partitions, batches * self._tiles * rows), x.dtype, in_sbuf)
        if in_sbuf and len(depth) % partitions:  # The last tile's unused partitions travel too.
            nisa.memset(dst=self.buffer, value=0.0)
        for batch in range(batches):
            self._fill(_matrix(x, batch, row=span.start), batch, depth)

    def _fill(self, src: Pointer, batch: int, depth: range) -> None:
        if self._in_sbuf:
            dst = self._view(self.buffer, batch, depth, self._rows)
            load_transposed(dst, src, depth, self._rows)
            return
        for rows in split(core_share(len(self._rows), PARTITIONS), _TRANSPOSED_BLOCK):
            for part in split(depth, _TRANSPOSED_BLOCK):
                dst = self._view(self.buffer, batch, part, rows)
                load_transposed(panel := sbuf(dst.dtype)(dst.shape), src, part, rows)
                dma_copy(dst=dst, src=panel)

    def _view(self, buffer: Tensor, batch: int, depth: range, rows: range) -> Tensor:
        first = batch * self._tiles + depth.start // PARTITIONS
        tiles = nl.ds(first, ceil_div(len(depth), PARTITIONS))
        partitions = min(len(depth), PARTITIONS)
        return buffer.reshape(self._shape)[:partitions, tiles, as_slice(rows, self._rows.start)]

    def panel(self, buffer: Tensor, batch: int, depth: range, rows: range) -> list[Tensor]:
        """A panel of whichever rank's chunk is now in `buffer`."""
        view = self._view(buffer, batch, depth, rows)
        return panel_tiles(view if self._in_sbuf else load(view), len(depth))


@nki.jit
def all_gather_matmul(x: Tensor, w: Tensor, channels: int, groups: Groups) -> Tensor:
    """Every rank's `x[batch, m, k]` times this rank's `w[batch, k, p]`, as `[batch, ranks, m, p]`.

    Each chunk of `x` is multiplied while it travels on to the next rank.
    """
    (batches, rows, depth), columns = x.shape, w.shape[2]
    ring, spans = Ring(groups), channel_spans(rows, channels)
    out = nl.ndarray((batches, ring.size, rows, columns), dtype=x.dtype, buffer=nl.shared_hbm)
    whole = Problem(batches, rows, depth, columns, itemsize(x.dtype), ring.size)
    plan = plans.plan_gathering(whole, spans)
    if at_once := plans.plan_without_overlap(whole, plan):
        _multiply_all_chunks(out, _gather(ring, x, spans), w, at_once)
        return out

    chunks = [_TransposedChunk(ring, x, span, plan.problem.lhs_in_sbuf) for span in spans]
    weights = _Multiplier.by_weights(w, plan)
    for hops, here in ring.circulate([chunk.buffer for chunk in chunks]):
        for channel, (span, chunk) in enumerate(zip(spans, chunks, strict=True)):
            rank = ring.source(hops, channel)
            for batch in range(batches):
                lhs = functools.partial(chunk.panel, here[channel], batch)
                weights.multiply(_matrix(out, batch, rank, span.start), lhs, batch, len(span))
    return out


@nki.jit
def matmul_reduce_scatter(x: Tensor, w: Tensor, channels: int, groups: Groups) -> Tensor:
    """This rank's chunk of `x[batch, ranks, m, k] @ w[batch, k, p]`, summed over the ranks.

    The result is `[batch, m, p]`. Each chunk is multiplied while the last one's sum travels.
    """
    (batches, _, rows, depth), columns = x.shape, w.shape[2]
    ring, spans = Ring(groups), channel_spans(rows, channels)
    out = nl.ndarray((batches, rows, columns), dtype=x.dtype, buffer=nl.shared_hbm)
    whole = Problem(batches, rows, depth, columns, itemsize(x.dtype), ring.size, True)
    plan = plans.fastest_plan(plans.by_channel(whole, spans))
    weights, sizes = _Multiplier.by_weights(w, plan), [len(span) * columns for span in spans]
    products = None
    if at_once := plans.plan_without_overlap(whole, plan):
        products = ring.buffer((batches, ring.size, rows, columns), nl.float32)
        _multiply_all_chunks(products, x, w, at_once)
        ring.barrier(products)

    def contribution(hops: int, channel: int, buffer: Tensor) -> Pointer:
        rank, span, size = ring.source(hops, channel), spans[channel], sizes[channel]
        for batch in range(batches):
            part = Pointer(buffer, batch * size, columns)
            if products is None:
                lhs = _transposed(_matrix(x, batch, rank, span.start))
                weights.multiply(part, lhs, batch, len(span))
            else:
                copy(part, _matrix(products, batch, rank, span.start), size)
        return Pointer(buffer)

    reduced = ring.reduce([batches * size for size in sizes], contribution, nl.float32, "add")
    for terms, span, size in zip(reduced, spans, sizes, strict=True):
        for batch in range(batches):
            own, others = (term.advanced(batch * size) for term in terms)
            combine(_matrix(out, batch, row=span.start), own, others, size, "add")
    return out


@nki.jit
def all_gather_outer(x: Tensor, y: Tensor, channels: int, groups: Groups) -> Tensor:
    """The sum over ranks `r` of rank `r`'s `x[batch, m, k]`, transposed, times `y[batch, r, m, p]`.

    The result is `[batch, k, p]`, whose float32 sums seldom fit in SBUF. So `x` goes round in
    slices of its columns, each of which completes some rows of the result while the next travels.
    Chunks stay in the order in which they arrived, and `y` is read in that order too.
    """
    (batches, rows, width), columns = x.shape, y.shape[3]
    ring, spans = Ring(groups), channel_spans(rows, channels)
    out = nl.ndarray((batches, width, columns), dtype=x.dtype, buffer=nl.shared_hbm)
    first = _GRADIENT_SLICE // 2  # Little work overlaps the first slice's journey, so it is narrow.
    slices = [range(width)[:first], *split(range(first, width), _GRADIENT_SLICE)]
    widest, size = max(map(len, slices)), itemsize(x.dtype)
    problem = Problem(batches, widest, ring.size * rows, columns, size, len(slices))
    plan = plans.fastest_plan(problem)
    heights = [len(span) for span in spans] * ring.size

    def send_round(part: range) -> list[Tensor]:
        """Every rank's `x[:, :, part]`, in a buffer for each count of hops and each channel."""
        here = [_copy_to_ring(ring, x, span, part) for span in spans]
        arrived = list(here)
        for _ in range(ring.size - 1):
            sent, here = here, ring.buffers_like(here)
            ring.hop(sent, here)
            arrived += here
        return arrived

    def matching_rows(batch: int, arrival: int) -> Pointer:
        hops, channel = divmod(arrival, len(spans))
        return _matrix(y, batch, ring.source(hops, channel), spans[channel].start)

    def stacked(matrix: Callable[[int], Pointer]) -> Operand:
        return functools.partial(load_stacked, matrix, heights, x.dtype)

    by_y = _Multiplier(lambda batch: stacked(functools.partial(matching_rows, batch)), plan)
    arriving = send_round(slices[0])
    for i, part in enumerate(slices):
        arrived = arriving
        if i + 1 < len(slices):
            arriving = send_round(slices[i + 1])
        for batch in range(batches):
            lhs = stacked([_matrix(buffer, batch) for buffer in arrived].__getitem__)
            by_y.multiply(_matrix(out, batch, row=part.start), lhs, batch, len(part))
    return out
