"""Reductions, scans and statistics of a tile."""

import math

from jax_nki.ir import enums, kinds, operators
from jax_nki.ir.enums import engine
from jax_nki.ir.findings import Findings, invalid, needs_nki_08, unsupported
from jax_nki.ir.instructions import rules
from jax_nki.ir.instructions.elementwise import two_input_work
from jax_nki.ir.kinds import ArithmeticOp, Axes, In, InOrNumber, Out, ReduceOp, SbufIn, SbufOut
from jax_nki.ir.spec import Work, instruction

BN_STATS_COLUMNS = 512


@instruction(engine.vector, indirect=("dst", "data"))
def tensor_reduce(
    dst: Out,
    op: ReduceOp,
    data: In,
    axis: Axes,
    negate: bool = False,
    keepdims: bool = False,
    *,
    engine: enums.engine = engine.unknown,
) -> Findings:
    """Reduces the last dimensions of `data` with `op`, in float32."""
    rank, count = len(data.shape), len(axis)
    named = sorted(each + rank if each < 0 else each for each in axis)
    if not 0 < count < rank or named != list(range(rank - count, rank)):
        yield invalid(
            f"axis is {axis} and data is {data}, but only its last free dimensions can be "
            "reduced; permute or transpose it first"
        )
    else:
        yield from rules.tile_of(data.rows, math.prod(data.shape[1:-count]), dst=dst)
    yield from rules.integers_if_bitwise(op, dst=dst, data=data)
    if negate and op in operators.BITWISE:
        yield invalid(f"negate does not apply to nl.{op}; leave it out")
    if engine is not enums.engine.unknown:
        yield needs_nki_08("tensor_reduce(engine=)")
        yield from rules.engine_in(engine, "vector gpsimd", dst=dst, data=data)
    if negate and engine is enums.engine.gpsimd:
        yield unsupported("only the vector engine can negate; leave out engine")


@instruction(engine.vector, work=two_input_work)
def tensor_tensor_scan(
    dst: Out,
    data0: In,
    data1: In,
    initial: InOrNumber,
    op0: ArithmeticOp,
    op1: ArithmeticOp,
    reverse0: bool = False,
    reverse1: bool = False,
) -> Findings:
    """`dst[i] = state = op1(op0(data0[i], state), data1[i])`, with the state in float32."""
    yield from rules.same_tile(dst=dst, data0=data0, data1=data1)
    yield from rules.tile_of(dst.rows, 1, initial=initial)
    yield from rules.not_both_in_psum(data0=data0, data1=data1)
    yield from rules.newer_operators(op0, op1)


@instruction(engine.gpsimd)
def tensor_partition_reduce(dst: SbufOut, op: kinds.PartitionReduceOp, data: SbufIn) -> Findings:
    """Reduces the partitions of `data` to one, in float32."""
    yield from rules.tile_of(1, data.columns, dst=dst)
    yield from rules.integers_if_bitwise(op, dst=dst, data=data)


@instruction(engine.vector)
def bn_stats(dst: Out, data: In) -> Findings:
    """The count, mean and `count * variance` of a partition's even elements, then of its odd."""
    yield from rules.tile_of(data.rows, 6, dst=dst)
    yield from rules.within(1, BN_STATS_COLUMNS, "the size of a partition of data", data.columns)


@instruction(engine.vector, work=lambda data, **_: Work(engine.vector, 13 * data.columns / 3))
def bn_aggr(dst: Out, data: In) -> Findings:
    """The mean and variance of all that the triples from `bn_stats` in a partition describe."""
    yield from rules.tile_of(data.rows, 2, dst=dst)
    if data.columns % 3:
        yield invalid(f"data is {data}; pass whole triples, as nisa.bn_stats makes them")
