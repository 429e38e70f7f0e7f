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
from .ring_plans import Left, Plan, Product, core_part, plan_blocks, plans
from .ring_products import (
    Panels,
    keeping_last,
    load_panel,
    load_transposed,
    multiply,
    store_panel,
)

_STAGED_BLOCK = 1024  # The side of the blocks in which a chunk is transposed into HBM.
_GRADIENT_SLICES, _LEAST_SLICE = 4, 512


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


def _at_once(product: Product) -> Product:
    """The chunks of every pass, stacked."""
    return product._replace(rows=product.passes * product.rows, passes=1, left=Left.ROW_MAJOR)


def _is_better_at_once(product: Product, plan: Plan) -> bool:
    """Whether chunks are so short that rereading the weights for each costs more than a hop."""
    return not plan.resident and 3 * min(plans(_at_once(product))).cycles < 2 * plan.cycles


def _multiply_locally(out: Any, left: Any, right: Any, product: Product, offset: int = 0) -> None:
    plan = min(plans(product))
    load = load_transposed if product.left is Left.ROW_MAJOR else load_panel
    for batch in range(product.batch):
        place = _matrix(out, batch)
        place = place._replace(offset=place.offset + offset)
        multiply(place, _loading(load, left, batch), _weights(right, plan)(batch), product, plan)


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


def _plan_in_sbuf(product: Product) -> Plan | None:
    """A plan in which each core's rows travel from SBUF to SBUF, if two such buffers fit."""
    cores = nl.num_programs(0)
    if product.rows % cores:
        return None
    size = product.batch * ceil_div(product.depth, PARTITIONS) * product.rows // cores
    return plan_blocks(product._replace(left=Left.ON_CHIP), True, 2 * size * product.item_bytes)


def _stage_in_sbuf(x: Any, product: Product) -> tuple[Any, Any, Callable[[Any, int], Panels]]:
    """A buffer of this core's rows, transposed; a spare one; and a way to read either."""
    rows, _ = core_part(product, True)
    partitions, tiles = min(product.depth, PARTITIONS), ceil_div(product.depth, PARTITIONS)
    shape = (partitions, product.batch * tiles, len(rows))
    staged, spare = (
        nl.ndarray((partitions, shape[1] * shape[2]), dtype=x.dtype, buffer=nl.sbuf)
        for _ in range(2)
    )
    if product.depth % partitions:  # The unused partitions of the last tile travel too.
        nisa.memset(dst=staged, value=0.0)

    def panel(buffer: Any, batch: int, depth: range, span: range) -> Any:
        run = nl.ds(batch * tiles + depth.start // PARTITIONS, ceil_div(len(depth), PARTITIONS))
        return buffer.reshape(shape)[:, run, nl.ds(span.start - rows.start, len(span))]

    depth = range(product.depth)
    for batch in range(product.batch):
        load_transposed(_matrix(x, batch), depth, rows, panel(staged, batch, depth, rows))
    return staged, spare, lambda buffer, batch: functools.partial(panel, buffer, batch)


def _stage_in_hbm(ring: Ring, x: Any) -> tuple[Any, Any, Callable[[Any, int], Panels]]:
    """As `_stage_in_sbuf`, with one buffer for both cores. Only its owner transposes a chunk."""
    batches, rows, depth = x.shape
    staged, spare = (ring.buffer((batches, depth, rows), x.dtype) for _ in range(2))
    for batch in range(batches):
        for span in pieces(share(rows, PARTITIONS), _STAGED_BLOCK):
            for part in pieces(range(depth), _STAGED_BLOCK):
                panel = load_transposed(_matrix(x, batch), part, span)
                store_panel(_matrix(staged, batch), part, span, panel)
    return staged, spare, functools.partial(_loading, load_panel)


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

    plan = min(plans(product), key=lambda each: each.traffic)
    on_chip = _plan_in_sbuf(product)
    staging_bytes = batches * rows * depth * size // nl.num_programs(0)
    if on_chip is not None and on_chip.traffic <= plan.traffic + staging_bytes:
        plan, product = on_chip, product._replace(left=Left.ON_CHIP)
    if _is_better_at_once(product, plan):
        _multiply_locally(out, _gather_columns(ring, x, range(depth)), w, _at_once(product))
        return out

    staged, spare, chunk = _stage_in_sbuf(x, product) if plan is on_chip else _stage_in_hbm(ring, x)
    weights = _weights(w, plan)
    for hops, (here,) in ring.circulate([staged], [spare]):
        rank = ring.source(hops)
        for batch in range(batches):
            multiply(_matrix(out, batch, rank), chunk(here, batch), weights(batch), product, plan)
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
    if _is_better_at_once(product, plan):
        products = ring.buffer((batches, ring.size, rows, columns), nl.float32)
        _multiply_locally(products, x, w, _at_once(product))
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
    step = max(_LEAST_SLICE, ceil_div(width, _GRADIENT_SLICES * PARTITIONS) * PARTITIONS)
    slices = pieces(range(width), step)
    arriving = _gather_columns(ring, x, slices[0])
    for i, part in enumerate(slices):
        gathered = arriving
        if i + 1 < len(slices):
            arriving = _gather_columns(ring, x, slices[i + 1])
        product = Product(
            batches, len(part), ring.size * rows, columns, item_bytes(x.dtype), Left.DEPTH_MAJOR
        )
        _multiply_locally(out, gathered, y, product, offset=part.start * columns)
    return out
