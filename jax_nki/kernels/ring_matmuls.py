"""Kernels for the collective matmuls, and for their weights' gradient.

Every tensor leads with a batch of independent products, which share their hops. Operands have one
dtype, float32, bfloat16 or float16, which is also the result's; sums are float32.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl

from .ring import Groups, Ring
from .ring_memory import PARTITIONS, Place, ceil_div, copy, item_bytes, pieces, share
from .ring_plans import (
    Left,
    Plan,
    Product,
    at_once,
    core_part,
    is_better_at_once,
    plan_gathering,
    plans,
)
from .ring_products import Panels, keeping_last, load_panel, load_transposed, multiply

_STAGED_BLOCK = 1024  # The side of the blocks in which a chunk is transposed into HBM.
_GRADIENT_SLICE = 1024


def _matrix(tensor: Any, batch: int, rank: Any = None) -> Place:
    """`tensor[batch]` as one matrix, or `tensor[batch, rank]`."""
    offset = batch * math.prod(tensor.shape[1:])
    return Place(tensor, offset, tensor.shape[-1], rank, 0 if rank is None else 1)


def _loading(load: Callable[..., Any], tensor: Any, batch: int, rank: Any = None) -> Panels:
    return functools.partial(load, _matrix(tensor, batch, rank))


def _weights(w: Any, plan: Plan) -> Callable[[int], Panels]:
    """The panels of each `w[batch]`. If the plan has room, they are loaded only once."""

    def panels(batch: int) -> Panels:
        return keeping_last(_loading(load_panel, w, batch))

    return functools.cache(panels) if plan.resident else panels


def _multiply_at_once(out: Any, x: Any, w: Any, product: Product) -> None:
    stacked = at_once(product)
    plan = min(plans(stacked))
    for batch in range(product.batch):
        rows = _loading(load_transposed, x, batch)
        multiply(_matrix(out, batch), rows, _weights(w, plan)(batch), stacked, plan)


def _gather_columns(ring: Ring, x: Any, columns: range) -> Any:
    """Every rank's `x[:, :, columns]`, as `[batch, ranks, rows, len(columns)]`."""
    batches, rows, width = x.shape
    size = rows * len(columns)
    staged, spare = (ring.buffer((batches * rows, len(columns)), x.dtype) for _ in range(2))
    if own := share(batches * rows):
        block = Place(x, stride=width).block(own, columns)
        nisa.dma_copy(dst=staged[own.start : own.stop, :], src=block)
    gathered = ring.buffer((batches, ring.size, rows, len(columns)), x.dtype)
    for hops, (here,) in ring.circulate([staged], [spare]):
        rank = ring.source(hops)
        for batch in range(batches):
            copy(_matrix(gathered, batch, rank), Place(here, batch * size), size)
    ring.barrier(gathered)
    return gathered


class _Chunks:
    """Two buffers for the chunks of `x`, each laid out as the panels of all its batch.

    Only its owner transposes a chunk. In SBUF a core has buffers for its own rows; in HBM the cores
    share them.
    """

    def __init__(self, ring: Ring, x: Any, product: Product) -> None:
        self._in_sbuf = product.left is Left.ON_CHIP
        self._rows = core_part(product, True)[0] if self._in_sbuf else range(product.rows)
        self._tiles = ceil_div(product.depth, PARTITIONS)
        partitions, tiles = min(product.depth, PARTITIONS), product.batch * self._tiles
        self._shape = (partitions, tiles, len(self._rows))
        allocate = functools.partial(nl.ndarray, buffer=nl.sbuf) if self._in_sbuf else ring.buffer
        self.own, self.spare = (
            allocate((partitions, tiles * len(self._rows)), x.dtype) for _ in range(2)
        )
        if self._in_sbuf and product.depth % partitions:  # The last tile's idle partitions travel.
            nisa.memset(dst=self.own, value=0.0)
        for batch in range(product.batch):
            self._stage(_matrix(x, batch), batch, range(product.depth))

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
def all_gather_matmul(x: Any, w: Any, groups: Groups) -> Any:
    """Every rank's `x[batch, m, k]` times this rank's `w[batch, k, p]`, as `[batch, ranks, m, p]`.

    Each chunk of `x` is multiplied while it travels on to the next rank.
    """
    ring = Ring(groups)
    (batches, rows, depth), columns = x.shape, w.shape[2]
    out = nl.ndarray((batches, ring.size, rows, columns), dtype=x.dtype, buffer=nl.shared_hbm)
    size = item_bytes(x.dtype)
    product = Product(batches, rows, depth, columns, size, Left.DEPTH_MAJOR, ring.size)

    product, plan = plan_gathering(product)
    if is_better_at_once(product, plan):
        _multiply_at_once(out, _gather_columns(ring, x, range(depth)), w, product)
        return out

    chunks, weights = _Chunks(ring, x, product), _weights(w, plan)
    for hops, (here,) in ring.circulate([chunks.own], [chunks.spare]):
        rank = ring.source(hops)
        for batch in range(batches):
            chunk = functools.partial(chunks.panel, here, batch)
            multiply(_matrix(out, batch, rank), chunk, weights(batch), product, plan)
    return out


@nki.jit
def matmul_reduce_scatter(x: Any, w: Any, groups: Groups) -> Any:
    """This rank's chunk of `x[batch, ranks, m, k] @ w[batch, k, p]`, summed over the ranks.

    The result is `[batch, m, p]`. Each chunk is multiplied while the last one's sum travels.
    """
    ring = Ring(groups)
    (batches, _, rows, depth), columns = x.shape, w.shape[2]
    out = nl.ndarray((batches, rows, columns), dtype=x.dtype, buffer=nl.shared_hbm)
    product = Product(batches, rows, depth, columns, item_bytes(x.dtype), Left.ROW_MAJOR, ring.size)
    plan, size = min(plans(product)), rows * columns
    weights = _weights(w, plan)

    def multiplied_now(hops: int, _: int, buffer: Any) -> Place:
        rank = ring.source(hops)
        for batch in range(batches):
            chunk = _loading(load_transposed, x, batch, rank)
            multiply(Place(buffer, batch * size, columns), chunk, weights(batch), product, plan)
        return Place(buffer)

    def multiplied_before(hops: int, _: int, buffer: Any) -> Place:
        rank = ring.source(hops)
        for batch in range(batches):
            copy(Place(buffer, batch * size), _matrix(products, batch, rank), size)
        return Place(buffer)

    contribution = multiplied_now
    if is_better_at_once(product, plan):
        products = ring.buffer((batches, ring.size, rows, columns), nl.float32)
        _multiply_at_once(products, x, w, product)
        ring.barrier(products)
        contribution = multiplied_before
    ring.reduce([Place(out)], [batches * size], contribution, nl.float32, "add")
    return out


@nki.jit
def all_gather_outer(x: Any, y: Any, groups: Groups) -> Any:
    """The sum over ranks `r` of rank `r`'s `x[batch, m, k]`, transposed, times `y[batch, r, m, p]`.

    The result is `[batch, k, p]`, whose float32 sums seldom fit in SBUF. So `x` goes round in
    slices of its columns, each of which completes some rows of the result while the next travels.
    """
    ring = Ring(groups)
    (batches, rows, width), columns = x.shape, y.shape[3]
    out = nl.ndarray((batches, width, columns), dtype=x.dtype, buffer=nl.shared_hbm)
    # Nothing overlaps the first slice's journey, so that one is narrower.
    first = _GRADIENT_SLICE // 2
    slices = [range(width)[:first], *pieces(range(first, width), _GRADIENT_SLICE)]
    widest, size = max(map(len, slices)), item_bytes(x.dtype)
    product = Product(
        batches, widest, ring.size * rows, columns, size, Left.DEPTH_MAJOR, len(slices)
    )
    plan = min(plans(product))
    right = _weights(y, plan)

    arriving = _gather_columns(ring, x, slices[0])
    for i, part in enumerate(slices):
        gathered = arriving
        if i + 1 < len(slices):
            arriving = _gather_columns(ring, x, slices[i + 1])
        for batch in range(batches):
            result = Place(out, (batch * width + part.start) * columns, columns)
            left = _loading(load_panel, gathered, batch)
            multiply(result, left, right(batch), product._replace(rows=len(part)), plan)
    return out
