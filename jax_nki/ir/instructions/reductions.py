"""Reductions and scans along the free dimensions of a tile."""

from __future__ import annotations

import math

from jax_nki.ir import operators
from jax_nki.ir.enums import engine
from jax_nki.ir.findings import Findings, meaningless
from jax_nki.ir.instructions.elementwise import two_input_work
from jax_nki.ir.instructions.rules import integers_if_bitwise, not_both_in_psum, same_tile, tile_of
from jax_nki.ir.kinds import ArithmeticOp, Axes, Flag, In, InOrNumber, Name, Out, ReduceOp
from jax_nki.ir.spec import instruction


def trailing_axes(axis: tuple[int, ...], rank: int) -> int | None:
    """How many dimensions `axis` names, if they are the last ones and leave the partitions."""
    named = sorted(each + rank if each < 0 else each for each in axis)
    if 0 < len(named) < rank and named == list(range(rank - len(named), rank)):
        return len(named)
    return None


@instruction(engine.vector)
def tensor_reduce(
    dst: Out,
    op: ReduceOp,
    data: In,
    axis: Axes,
    negate: Flag = False,
    keepdims: Flag = False,
    name: Name | None = None,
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
