"""Decides how a collective matmul is divided between the cores, and where its chunks travel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import nki.language as nl

from .lib.blocking import STAGING_BYTES, Problem, plan_blocks
from .lib.matmul import Blocks
from .lib.ranges import PARTITIONS, ceil_div, core_share

# Double buffers for the rows being transposed and the results being stored, and some slack.
_WORKING_BYTES = 5 * STAGING_BYTES
# Up to this size of weights we take the plan with the least HBM traffic, so as never to have more
# than AWS's own kernel. Theirs rereads larger weights on every hop, so there we take the fastest.
_SMALL_WEIGHTS_BYTES = 8 << 20


class DevicePlan(NamedTuple):
    """The fields of one core's `Plan`, and whether the cores divide the rows or the columns."""

    cycles: int
    traffic: int
    splits_rows: bool
    blocks: Blocks
    keeps_rhs: bool
    problem: Problem


def core_extent(
    problem: Problem, splits_rows: bool, core: int | None = None
) -> tuple[range, range, range]:
    """The rows, depth and columns of the product that a core computes."""
    rows, depth, columns = range(problem.rows), range(problem.depth), range(problem.columns)
    if not splits_rows:
        return rows, depth, core_share(problem.columns, PARTITIONS, core)
    # Rows that travel in SBUF are halved exactly, so that both cores make the same collective.
    return core_share(problem.rows, 1 if problem.lhs_in_sbuf else PARTITIONS, core), depth, columns


def _plans(problem: Problem, reserved_bytes: int = 0) -> list[DevicePlan]:
    """A plan for each way to divide the work between the cores, if it fits in SBUF."""
    plans, room = [], nl.tile_size.sbuf_fmax_bytes - _WORKING_BYTES - reserved_bytes
    has_choice = nl.num_programs(0) > 1 and not problem.lhs_in_sbuf
    for splits_rows in (True, False) if has_choice else (True,):
        rows, _, columns = map(len, core_extent(problem, splits_rows, core=0))
        if plan := plan_blocks(problem._replace(rows=rows, columns=columns), room):
            cycles, traffic, blocks, keeps_rhs = plan
            plans.append(DevicePlan(cycles, traffic, splits_rows, blocks, keeps_rhs, problem))
    return plans


def fastest_plan(problem: Problem) -> DevicePlan:
    return min(_plans(problem))


def by_channel(problem: Problem, spans: Sequence[range]) -> Problem:
    """The problem with a pass for each channel, since each brings the rows of a different rank."""
    return problem._replace(rows=max(map(len, spans)), passes=problem.passes * len(spans))


def _has_small_weights(problem: Problem) -> bool:
    elements = problem.batch * problem.depth * problem.columns
    return elements * problem.itemsize <= _SMALL_WEIGHTS_BYTES


def plan_gathering(whole: Problem, spans: Sequence[range]) -> DevicePlan:
    """Chooses whether the chunks travel in HBM, or each core's rows travel in its own SBUF."""
    problem, cores = by_channel(whole, spans), nl.num_programs(0)
    row_bytes = len(spans) * problem.batch * problem.itemsize
    staging = row_bytes * problem.rows * problem.depth // cores
    plans = [plan._replace(traffic=plan.traffic + staging) for plan in _plans(problem)]
    if all(len(span) % cores == 0 for span in spans):
        buffer = row_bytes * ceil_div(problem.depth, PARTITIONS) * problem.rows // cores
        plans += _plans(problem._replace(lhs_in_sbuf=True), reserved_bytes=2 * buffer)
    return min(plans, key=lambda plan: plan.traffic) if _has_small_weights(problem) else min(plans)


def plan_without_overlap(whole: Problem, overlapped: DevicePlan) -> DevicePlan | None:
    """A plan for one product of all the chunks, if that is much faster than one for each hop.

    It is when the chunks are short and the weights are large, since each hop rereads the weights.
    """
    if _has_small_weights(whole):
        return None
    stacked = whole._replace(rows=whole.passes * whole.rows, passes=1, transposes_lhs=True)
    plan = fastest_plan(stacked)
    return plan if 3 * plan.cycles < 2 * overlapped.cycles else None
