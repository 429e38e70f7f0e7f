"""Chooses how a matrix product is cut into blocks that fit in SBUF, and between the cores."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import nki.language as nl

from .ring_memory import PARTITIONS, ceil_div, share

MOVING_COLUMNS = 512
STREAM_BYTES = 4096  # Of each partition, in a tile that is only passing through SBUF.
# Double buffers for the rows being transposed and the results being stored, and some slack.
_WORKING_BYTES = 5 * STREAM_BYTES
# Adding a block to an accumulator takes the vector engine about as long as this much depth takes
# the tensor engine, in bytes of each row.
_LEAST_DEPTH_BYTES = 2048
_DMA_BYTES_PER_CYCLE = 150  # Of the tensor engine, on trn2. It only ranks plans.
_LEAST_RUN_BYTES = 2048  # A shorter contiguous run takes a DMA engine as long as this.
# Up to here the plan with least HBM traffic is taken, which is never more than AWS's own kernel
# has. Theirs rereads larger weights on every hop, which leaves room to take the fastest plan.
_SMALL_WEIGHTS_BYTES = 8 << 20


class Left(enum.Enum):
    """Where the left operand comes from. The tensor engine needs its depth on the partitions."""

    ON_CHIP = enum.auto()
    DEPTH_MAJOR = enum.auto()
    ROW_MAJOR = enum.auto()  # It has to be transposed as it is loaded.


class Product(NamedTuple):
    """`[batch, rows, depth] @ [batch, depth, columns]`, done `passes` times with one right side."""

    batch: int
    rows: int
    depth: int
    columns: int
    item_bytes: int
    left: Left
    passes: int = 1

    @property
    def has_small_weights(self) -> bool:
        return self.batch * self.depth * self.columns * self.item_bytes <= _SMALL_WEIGHTS_BYTES


class Plan(NamedTuple):
    """Plans compare by their estimates, which are for one core.

    Attributes:
      cycles: The busier of the tensor engine and DMA.
      traffic: The bytes of operands that are read from HBM, with short runs charged in full.
      splits_rows: Whether the cores divide the rows between them, or the columns.
      rows, depth, columns: The size of a block.
      resident: Whether the core's part of the right side stays in SBUF through every pass.
    """

    cycles: int
    traffic: int
    splits_rows: bool
    rows: int
    depth: int
    columns: int
    resident: bool


def core_part(product: Product, splits_rows: bool, core: int | None = None) -> tuple[range, range]:
    """The rows and columns of the result that a core computes."""
    if not splits_rows:
        return range(product.rows), share(product.columns, PARTITIONS, core)
    # Rows that travel in SBUF are halved exactly, so that both cores make the same collective.
    unit = 1 if product.left is Left.ON_CHIP else PARTITIONS
    return share(product.rows, unit, core), range(product.columns)


def _plan_blocks(product: Product, splits_rows: bool, reserved_bytes: int = 0) -> Plan | None:
    """The blocks that read least from HBM, if any fit beside `reserved_bytes` of each partition."""
    rows, columns = map(len, core_part(product, splits_rows, core=0))
    part = product._replace(rows=rows, columns=columns)
    room = nl.tile_size.sbuf_fmax_bytes - _WORKING_BYTES - reserved_bytes
    return min(
        _fitting(part, splits_rows, room),
        key=lambda plan: (plan.traffic, -plan.depth, -plan.columns, -plan.rows),
        default=None,
    )


def plans(product: Product) -> list[Plan]:
    """A plan for each way to divide the work between the cores. The smallest blocks always fit."""
    splits = (True, False) if nl.num_programs(0) > 1 else (True,)
    return [plan for split in splits if (plan := _plan_blocks(product, split)) is not None]


def by_channel(product: Product, spans: Sequence[range]) -> Product:
    """Each channel's rows belong to another rank, and so take a pass of their own."""
    return product._replace(rows=max(map(len, spans)), passes=product.passes * len(spans))


def plan_gathering(whole: Product, spans: Sequence[range]) -> tuple[Product, Plan]:
    """Chooses between chunks that travel in HBM, and each core's rows travelling in its SBUF."""
    product, cores = by_channel(whole, spans), nl.num_programs(0)
    row_bytes = len(spans) * product.batch * product.item_bytes
    staging = row_bytes * product.rows * product.depth // cores
    choices = [(product, plan._replace(traffic=plan.traffic + staging)) for plan in plans(product)]
    if all(len(span) % cores == 0 for span in spans):
        on_chip = product._replace(left=Left.ON_CHIP)
        buffer = row_bytes * ceil_div(product.depth, PARTITIONS) * product.rows // cores
        if plan := _plan_blocks(on_chip, splits_rows=True, reserved_bytes=2 * buffer):
            choices.append((on_chip, plan))
    if product.has_small_weights:
        return min(choices, key=lambda choice: choice[1].traffic)
    return min(choices, key=lambda choice: choice[1])


def at_once(product: Product) -> Product:
    """The chunks of every pass, stacked."""
    return product._replace(rows=product.passes * product.rows, passes=1, left=Left.ROW_MAJOR)


def is_better_at_once(product: Product, plan: Plan) -> bool:
    """Whether chunks are so short that a pass over large weights for each outweighs the overlap."""
    if product.has_small_weights:
        return False
    return 3 * min(plans(at_once(product))).cycles < 2 * plan.cycles


def _block_sizes(total: int, unit: int, least: int = 1) -> set[int]:
    """The sizes, in whole units, that cut `total` into about equal blocks."""
    units = ceil_div(total, unit)
    counts = range(1, min(units, ceil_div(total, least)) + 1)
    return {min(total, ceil_div(units, count) * unit) for count in counts}


def _fitting(part: Product, splits_rows: bool, room: int) -> Iterator[Plan]:
    for rows, depth, columns in itertools.product(
        _block_sizes(part.rows, PARTITIONS),
        _block_sizes(part.depth, PARTITIONS, _LEAST_DEPTH_BYTES // part.item_bytes),
        _block_sizes(part.columns, MOVING_COLUMNS),
    ):
        column_bytes = ceil_div(depth, PARTITIONS) * part.item_bytes
        # Whatever is reloaded counts twice, so that its next block can arrive meanwhile.
        needed = 0 if part.left is Left.ON_CHIP else 2 * rows * column_bytes
        if depth < part.depth:
            needed += ceil_div(rows, PARTITIONS) * columns * 4  # Float32 accumulators.
        is_whole = (depth, columns) == (part.depth, part.columns)
        resident = is_whole and needed + part.batch * columns * column_bytes <= room
        if resident or needed + 2 * columns * column_bytes <= room:
            left_reads = 1 if depth == part.depth else ceil_div(part.columns, columns)
            right_reads = 1 if is_whole else ceil_div(part.rows, rows)
            right_reads *= 1 if resident else part.passes
            right_reads *= ceil_div(min(_LEAST_RUN_BYTES // part.item_bytes, part.columns), columns)
            cycles, traffic = _estimate(part, part.passes * left_reads, right_reads)
            yield Plan(cycles, traffic, splits_rows, rows, depth, columns, resident)


def _estimate(part: Product, left_reads: int, right_reads: int) -> tuple[int, int]:
    left_reads = 0 if part.left is Left.ON_CHIP else left_reads
    line_bytes = part.batch * part.depth * part.item_bytes
    traffic = line_bytes * (left_reads * part.rows + right_reads * part.columns)
    tiles = part.batch * ceil_div(part.rows, PARTITIONS) * ceil_div(part.depth, PARTITIONS)
    transposed = left_reads * PARTITIONS if part.left is Left.ROW_MAJOR else 0
    cycles = tiles * (part.passes * part.columns + transposed) * (4 if part.item_bytes == 4 else 1)
    return max(cycles, traffic // _DMA_BYTES_PER_CYCLE), traffic
