"""Instructions that make each element of a tile from the same element of others.

Arithmetic is float32, rounded once into `dst`, unless an instruction says otherwise.
"""

from __future__ import annotations

from jax_nki.ir import dtypes, enums, operators
from jax_nki.ir.enums import engine
from jax_nki.ir.findings import Findings, forbidden, meaningless, needs_generation
from jax_nki.ir.instructions.rules import (
    dtype_in,
    engine_in,
    index_pattern,
    integers_if_bitwise,
    not_both_in_psum,
    same_dtype,
    same_tile,
    tile_of,
)
from jax_nki.ir.kinds import (
    ActivationOp,
    AluOp,
    ArithmeticOp,
    ComparisonOp,
    Constant,
    Engine,
    Flag,
    In,
    InOrNumber,
    InOut,
    Int,
    Name,
    Out,
    Pairs,
    ReduceCmd,
    ReduceOp,
    SbufIn,
    SbufOut,
)
from jax_nki.ir.operators import Operator
from jax_nki.ir.spec import Arguments, Work, chosen_engine, instruction
from jax_nki.ir.values import View


def two_input_work(arguments: Arguments) -> Work:
    return Work(chosen_engine(arguments, engine.vector), 2 * arguments["dst"].columns)


def scalar_operand(op: Operator, data: View, name: str, operand: View | float | None) -> Findings:
    """The second operand of `op`: a constant, or one value for each partition."""
    if op in operators.UNARY or op == "invert":
        return
    if operand is None:
        yield meaningless(f"nl.{op} takes two operands; pass {name}")
    elif op in operators.BITWISE:
        if isinstance(operand, float):
            yield meaningless(f"nl.{op} works on integers, but {name} is {operand}; pass an int")
        yield from integers_if_bitwise(op, **{name: operand})
    else:
        yield from dtype_in((dtypes.float32,), **{name: operand})
    yield from tile_of(data.rows, 1, **{name: operand})


@instruction(engine.vector)
def tensor_copy(
    dst: Out, src: In, engine: Engine = engine.unknown, name: Name | None = None
) -> Findings:
    """`dst = src`: bit for bit if their dtypes agree, and otherwise through float32."""
    yield from same_tile(dst=dst, src=src)
    yield from engine_in(engine, "vector scalar gpsimd", dst=dst, src=src)
    if engine is enums.engine.scalar:
        yield needs_generation(3, "a copy on the scalar engine")


@instruction(engine.vector)
def memset(
    dst: Out, value: Constant, engine: Engine = engine.unknown, name: Name | None = None
) -> Findings:
    """Fills `dst` with `value`. An int goes into an integer tile exactly."""
    yield from engine_in(engine, "vector gpsimd", dst=dst)
    if dst.dtype.family == "packed" and value != 0:
        yield meaningless(f"value is {value}, but a {dst.dtype} tile can only be set to 0")


@instruction(engine.vector, work=two_input_work)
def tensor_tensor(
    dst: Out,
    data1: In,
    data2: In,
    op: AluOp,
    engine: Engine = engine.unknown,
    name: Name | None = None,
) -> Findings:
    """`dst = op(data1, data2)`.

    It is exact, and wraps, if all three are 32-bit integers in SBUF and `engine` is not `vector`.
    """
    yield from same_tile(dst=dst, data1=data1, data2=data2)
    yield from not_both_in_psum(data1=data1, data2=data2)
    yield from integers_if_bitwise(op, dst=dst, data1=data1, data2=data2)
    engine = enums.engine.gpsimd if op == "power" else engine
    yield from engine_in(engine, "vector gpsimd", dst=dst, data1=data1, data2=data2)


@instruction(engine.vector)
def tensor_scalar(
    dst: Out,
    data: In,
    op0: AluOp,
    operand0: InOrNumber | None,
    reverse0: Flag = False,
    op1: AluOp | None = None,
    operand1: InOrNumber | None = None,
    reverse1: Flag = False,
    engine: Engine = engine.unknown,
    name: Name | None = None,
) -> Findings:
    """`dst = op1(op0(data, operand0), operand1)`, each operand a constant or one a partition."""
    yield from same_tile(dst=dst, data=data)
    yield from integers_if_bitwise(op0, dst=dst, data=data)
    yield from scalar_operand(op0, data, "operand0", operand0)
    if op1 is not None:
        if op1 != "bypass" and (op0 in operators.BITWISE) != (op1 in operators.BITWISE):
            yield meaningless(
                f"nl.{op0} and nl.{op1} mix bitwise and arithmetic operators; use two instructions"
            )
        yield from scalar_operand(op1, data, "operand1", operand1)
    yield from engine_in(engine, "vector scalar gpsimd", dst=dst, data=data)


@instruction(engine.vector, work=two_input_work)
def scalar_tensor_tensor(
    dst: Out,
    data: In,
    op0: ArithmeticOp,
    operand0: InOrNumber | None,
    op1: ArithmeticOp,
    operand1: In,
    reverse0: Flag = False,
    reverse1: Flag = False,
    name: Name | None = None,
) -> Findings:
    """`dst = op1(op0(data, operand0), operand1)`, with `operand1` a full tile."""
    yield from same_tile(dst=dst, data=data, operand1=operand1)
    if operand0 is None:
        yield from scalar_operand(op0, data, "operand0", operand0)
    yield from tile_of(data.rows, 1, operand0=operand0)
    yield from not_both_in_psum(data=data, operand1=operand1)


@instruction(engine.scalar)
def activation(
    dst: Out,
    op: ActivationOp,
    data: In,
    bias: InOrNumber | None = None,
    scale: InOrNumber | None = 1.0,
    reduce_op: ReduceOp | None = None,
    reduce_res: Out | None = None,
    reduce_cmd: ReduceCmd = enums.reduce_cmd.idle,
    name: Name | None = None,
) -> Findings:
    """`dst = op(data * scale + bias)`, optionally summed into the scalar engine's accumulators."""
    yield from same_tile(dst=dst, data=data)
    yield from tile_of(data.rows, 1, bias=bias, scale=scale, reduce_res=reduce_res)
    yield from dtype_in((dtypes.float32,), scale=scale)
    if isinstance(bias, int | float):
        yield needs_generation(3, "a constant bias")
    if reduce_op not in (None, "add"):
        yield forbidden(f"reduce_op is nl.{reduce_op}; use nl.add, or nisa.tensor_reduce")
    if reduce_cmd is enums.reduce_cmd.load_reduce:
        yield meaningless("reduce_cmd.load_reduce has no value to load here; use reset_reduce")


@instruction(engine.vector, work=lambda given: Work(engine.vector, 8 * given["dst"].columns))
def reciprocal(dst: Out, data: In, name: Name | None = None) -> Findings:
    """`dst = 1 / data`."""
    yield from same_tile(dst=dst, data=data)


@instruction(engine.gpsimd)
def iota(
    dst: SbufOut,
    pattern: Pairs,
    offset: Int = 0,
    channel_multiplier: Int = 0,
    name: Name | None = None,
) -> Findings:
    """Fills `dst` with `offset + partition * channel_multiplier + sum(step * position)`."""
    yield from index_pattern(pattern, dst)


@instruction(engine.gpsimd)
def affine_select(
    dst: SbufOut,
    pattern: Pairs,
    channel_multiplier: Int,
    on_true_tile: SbufIn,
    on_false_value: Constant,
    cmp_op: ComparisonOp = operators.EQUAL,
    offset: Int = 0,
    name: Name | None = None,
) -> Findings:
    """`dst = where(cmp_op(what iota would make, 0), on_true_tile, on_false_value)`."""
    yield from same_tile(dst=dst, on_true_tile=on_true_tile)
    yield from index_pattern(pattern, dst)


@instruction(engine.vector, work=two_input_work)
def tensor_copy_predicated(
    dst: InOut,
    src: InOrNumber,
    predicate: In,
    reverse_pred: Flag = False,
    name: Name | None = None,
) -> Findings:
    """Copies `src` to `dst`, bit for bit, where `predicate` is nonzero."""
    yield from same_tile(dst=dst, src=src, predicate=predicate)
    yield from same_dtype(dst=dst, src=src)
    yield from dtype_in((dtypes.uint8, dtypes.uint16, dtypes.uint32), predicate=predicate)
    yield from not_both_in_psum(src=src, predicate=predicate)
