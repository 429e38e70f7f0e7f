"""Reductions, scans and statistics of a tile."""

from __future__ import annotations

import math
from typing import Annotated

from jax_nki.ir import enums, operators
from jax_nki.ir.enums import engine
from jax_nki.ir.findings import Findings, forbidden, meaningless, needs_nki_08
from jax_nki.ir.instructions.elementwise import two_input_work
from jax_nki.ir.instructions.rules import (
    engine_in,
    integers_if_bitwise,
    newer_operators,
    not_both_in_psum,
    same_tile,
    tile_of,
    within,
)
from jax_nki.ir.kinds import (
    ArithmeticOp,
    Axes,
    Engine,
    Flag,
    In,
    InOrNumber,
    Name,
    OneOf,
    Out,
    ReduceOp,
    SbufIn,
    SbufOut,
)
from jax_nki.ir.operators import Operator
from jax_nki.ir.spec import instruction

BN_STATS_COLUMNS = 512


def trailing_axes(axis: tuple[int, ...], rank: int) -> int | None:
    """How many dimensions `axis` names, if they are the last ones and leave the partitions."""
    named = sorted(each + rank if each < 0 else each for each in axis)
    if 0 < len(named) < rank and named == list(range(rank - len(named), rank)):
        return len(named)
    return None


@instruction(engine.vector, indirect=("dst", "data"))
def tensor_reduce(
    dst: Out,
    op: ReduceOp,
    data: In,
    axis: Axes,
    negate: Flag = False,
    keepdims: Flag = False,
    name: Name | None = None,
    *,
    engine: Engine = engine.unknown,
) -> Findings:
    """Reduces the last dimensions of `data` with `op`, in float32."""
    count = trailing_axes(axis, len(data.shape))
    if count is None:
        yield meaningless(
            f"axis is {axis} and data is {data}, but only its last free dimensions can be "
            "reduced; permute or transpose it first"
        )
    else:
        yield from tile_of(data.rows, math.prod(data.shape[1:-count]), dst=dst)
    yield from integers_if_bitwise(op, dst=dst, data=data)
    if negate and op in operators.BITWISE:
        yield meaningless(f"negate does not apply to nl.{op}; leave it out")
    if engine is not enums.engine.unknown:
        yield needs_nki_08("tensor_reduce(engine=)")
        yield from engine_in(engine, "vector gpsimd", dst=dst, data=data)
    if negate and engine is enums.engine.gpsimd:
        yield forbidden("only the vector engine can negate; leave out engine")


@instruction(engine.vector, work=two_input_work)
def tensor_tensor_scan(
    dst: Out,
    data0: In,
    data1: In,
    initial: InOrNumber,
    op0: ArithmeticOp,
    op1: ArithmeticOp,
    reverse0: Flag = False,
    reverse1: Flag = False,
    name: Name | None = None,
) -> Findings:
    """`dst[i] = state = op1(op0(data0[i], state), data1[i])`, with the state in float32."""
    yield from same_tile(dst=dst, data0=data0, data1=data1)
    yield from tile_of(dst.rows, 1, initial=initial)
    yield from not_both_in_psum(data0=data0, data1=data1)
    yield from newer_operators(op0, op1)


@instruction(engine.gpsimd)
def tensor_partition_reduce(
    dst: SbufOut,
    op: Annotated[Operator, OneOf(operators.PARTITION_REDUCTIONS)],
    data: SbufIn,
    name: Name | None = None,
) -> Findings:
    """Reduces the partitions of `data` to one, in float32."""
    yield from tile_of(1, data.columns, dst=dst)
    yield from integers_if_bitwise(op, dst=dst, data=data)


@instruction(engine.vector)
def bn_stats(dst: Out, data: In, name: Name | None = None) -> Findings:
    """The count, mean and `count * variance` of a partition's even elements, then of its odd."""
    yield from tile_of(data.rows, 6, dst=dst)
    yield from within(1, BN_STATS_COLUMNS, "the size of a partition of data", data.columns)


@instruction(engine.vector)
def bn_aggr(dst: Out, data: In, name: Name | None = None) -> Findings:
    """The mean and variance of all that the triples from `bn_stats` in a partition describe."""
    yield from tile_of(data.rows, 2, dst=dst)
    if data.columns % 3:
        yield meaningless(f"data is {data}; pass whole triples, as nisa.bn_stats makes them")
