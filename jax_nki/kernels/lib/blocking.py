"""Chooses a matmul's blocks, so that they fit in SBUF and read as little as they can from HBM."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from .matmul import Blocks
from .ranges import BANK_COLUMNS, PARTITIONS, PSUM_BANKS, ceil_div

STAGING_BYTES = 4096  # The bytes a partition of a tile that is only passing through SBUF.
# Adding to a partial sum takes the vector engine as long as this many bytes of depth take the
# tensor engine, so a shallower block would leave the tensor engine waiting.
_LEAST_DEPTH_BYTES = 2048
_LEAST_RUN_BYTES = 2048  # A shorter contiguous run takes a DMA engine as long as this one.
_DMA_BYTES_PER_CYCLE = 150  # In a cycle of the tensor engine on trn2. It only ranks plans.


class Problem(NamedTuple):
    """The product `[batch, rows, depth] @ [batch, depth, columns]`, and where its operands are.

    Attributes:
      passes: How many left operands of this size are multiplied by the same right operand.
      transposes_lhs: Whether the left operand is stored as `[rows, depth]`, so that each of its
        panels must be transposed.
    """

    batch: int
    rows: int
    depth: int
    columns: int
    itemsize: int
    passes: int = 1
    transposes_lhs: bool = False
    lhs_in_sbuf: bool = False
    rhs_in_sbuf: bool = False


class Plan(NamedTuple):
    """Blocks for a problem, with estimates of their cost. The faster plan compares as less.

    Attributes:
      cycles: The time of the tensor engine or of DMA, whichever is busier.
      traffic: The bytes of operands that are read from HBM, with short runs charged in full.
      keeps_rhs: Whether the whole right operand stays in SBUF, for every batch and pass.
    """

    cycles: int
    traffic: int
    blocks: Blocks
    keeps_rhs: bool


def plan_blocks(problem: Problem, room: int) -> Plan | None:
    """The plan with the least traffic, of those that fit in `room` bytes of each partition."""

    def preference(plan: Plan) -> tuple[int, ...]:
        blocks = plan.blocks
        return plan.traffic, plan.cycles, -blocks.depth, -blocks.columns, -blocks.rows

    return min(possible_plans(problem, room), key=preference, default=None)


def _block_sizes(total: int, unit: int) -> set[int]:
    """The sizes, in whole units, that cut `total` into about equal blocks."""
    units = ceil_div(total, unit)
    return {min(total, ceil_div(units, count) * unit) for count in range(1, units + 1)}


def possible_plans(problem: Problem, room: float = math.inf) -> Iterator[Plan]:
    """Every plan that fits in `room` bytes of each partition."""
    banks = PSUM_BANKS // 2 if problem.transposes_lhs else PSUM_BANKS  # Transposes need some too.
    most_depth_blocks = ceil_div(problem.depth * problem.itemsize, _LEAST_DEPTH_BYTES)
    for rows, depth, columns in itertools.product(
        _block_sizes(problem.rows, PARTITIONS),
        _block_sizes(problem.depth, PARTITIONS),
        _block_sizes(problem.columns, BANK_COLUMNS),
    ):
        row_tiles, splits_depth = ceil_div(rows, PARTITIONS), depth < problem.depth
        in_psum = splits_depth and row_tiles * ceil_div(columns, BANK_COLUMNS) <= banks
        needed = 0
        if splits_depth and not in_psum:
            if ceil_div(problem.depth, depth) > most_depth_blocks:
                continue
            needed = row_tiles * ceil_div(columns, BANK_COLUMNS) * min(columns, BANK_COLUMNS) * 4
        # A panel that is reloaded counts twice, so that the next one can arrive meanwhile.
        column_bytes = ceil_div(depth, PARTITIONS) * problem.itemsize
        if problem.transposes_lhs or not problem.lhs_in_sbuf:
            needed += 2 * rows * column_bytes
        rhs_bytes = 0 if problem.rhs_in_sbuf else columns * column_bytes
        is_whole = (depth, columns) == (problem.depth, problem.columns)
        keeps_rhs = is_whole and needed + problem.batch * rhs_bytes <= room
        if keeps_rhs or needed + 2 * rhs_bytes <= room:
            yield _estimate(problem, Blocks(rows, depth, columns, in_psum), keeps_rhs)


def _estimate(problem: Problem, blocks: Blocks, keeps_rhs: bool) -> Plan:
    def dma_penalty(run: int, longest: int) -> int:
        return ceil_div(min(_LEAST_RUN_BYTES // problem.itemsize, longest), run)

    batch, rows, depth, columns, itemsize, passes, *_ = problem
    lhs_reads = passes * (1 if blocks.depth == depth else ceil_div(columns, blocks.columns))
    rhs_reads = 1 if keeps_rhs else passes
    if (blocks.depth, blocks.columns) != (depth, columns):
        rhs_reads *= ceil_div(rows, blocks.rows)
    lhs_run = (blocks.depth, depth) if problem.transposes_lhs else (blocks.rows, rows)
    lines = 0 if problem.lhs_in_sbuf else lhs_reads * rows * dma_penalty(*lhs_run)
    if not problem.rhs_in_sbuf:
        lines += rhs_reads * columns * dma_penalty(blocks.columns, columns)
    traffic = batch * depth * itemsize * lines

    tiles = batch * ceil_div(rows, PARTITIONS) * ceil_div(depth, PARTITIONS)
    transposes = lhs_reads * PARTITIONS if problem.transposes_lhs else 0
    cycles = tiles * (passes * columns + transposes) * (4 if itemsize == 4 else 1)
    return Plan(max(cycles, traffic // _DMA_BYTES_PER_CYCLE), traffic, blocks, keeps_rhs)
