"""Instructions that make each element of a tile from the same element of others.

Arithmetic is float32, rounded once into `dst`, unless an instruction says otherwise.
"""

from jax_nki.ir import dtypes, enums, operators
from jax_nki.ir.enums import engine
from jax_nki.ir.findings import Findings, doubtful, hazard, invalid, needs_generation, unsupported
from jax_nki.ir.instructions import rules
from jax_nki.ir.kinds import AluOp, ComparisonOp, In, InOrNumber, InOut, Out, Pairs, SbufIn, SbufOut
from jax_nki.ir.operators import Operator
from jax_nki.ir.spec import Work, chosen_engine, instruction
from jax_nki.ir.values import View

_ON_SCALAR_ENGINE = (("multiply", "add"), ("multiply", None), ("add", None))
ON_GPSIMD = ("add", "subtract", "multiply", "power")  # The operators of its `tensor_tensor`.


def two_input_work(dst: View, engine: enums.engine | None = None, **_: object) -> Work:
    return Work(chosen_engine(engine, enums.engine.vector), 2 * dst.columns)


def asks_for_integers(engine: object, *views: View) -> bool:
    """Whether AWS documents that a `tensor_tensor` on these goes to gpsimd, to be exact."""
    are_words = all(view.dtype in rules.WORDS and view.space is enums.SBUF for view in views)
    return are_words and engine is enums.engine.unknown


def scalar_operand(op: Operator, data: View, name: str, operand: View | float | None) -> Findings:
    """The second operand of `op`: a constant, or one value for each partition."""
    if op in operators.UNARY or op == "invert":
        if op != "bypass" and operand not in (None, 0):
            yield hazard(f"nl.{op} takes one operand and ignores {name}; pass None or 0")
        return
    if operand is None:
        yield invalid(f"nl.{op} takes two operands; pass {name}")
    elif op in operators.BITWISE:
        if isinstance(operand, float):
            yield invalid(f"nl.{op} works on integers, but {name} is {operand}; pass an int")
        yield from rules.integers_if_bitwise(op, **{name: operand})
    else:
        yield from rules.dtype_in((dtypes.float32,), **{name: operand})
    yield from rules.tile_of(data.rows, 1, **{name: operand})


@instruction(engine.vector, indirect=("dst", "src"))
def tensor_copy(dst: Out, src: In, engine: enums.engine = engine.unknown) -> Findings:
    """`dst = src`: bit for bit if their dtypes agree, and otherwise through float32."""
    yield from rules.same_tile(dst=dst, src=src)
    yield from rules.castable(dst, src)
    is_indirect = dst.is_indirect or src.is_indirect
    engines = "vector scalar" if is_indirect else "vector scalar gpsimd"
    yield from rules.engine_in(engine, engines, dst=dst, src=src)
    if engine is enums.engine.scalar:
        yield needs_generation(3, "a copy on the scalar engine")


@instruction(engine.vector)
def memset(dst: Out, value: float, engine: enums.engine = engine.unknown) -> Findings:
    """Fills `dst` with `value`. An int goes into an integer tile exactly."""
    yield from rules.engine_in(engine, "vector gpsimd", dst=dst)
    if dst.dtype.family == "packed" and value != 0:
        yield invalid(f"value is {value}, but a {dst.dtype} tile can only be set to 0")


@instruction(engine.vector, work=two_input_work, indirect=("dst", "data1"))
def tensor_tensor(
    dst: Out, data1: In, data2: In, op: AluOp, engine: enums.engine = engine.unknown
) -> Findings:
    """`dst = op(data1, data2)`.

    It is exact, and wraps, if all three are 32-bit integers in SBUF and `engine` is not `vector`.
    AWS says so of every operator, but third parties find it only of those in `ON_GPSIMD`.
    """
    yield from rules.same_tile(dst=dst, data1=data1, data2=data2)
    yield from rules.not_both_in_psum(data1=data1, data2=data2)
    yield from rules.integers_if_bitwise(op, dst=dst, data1=data1, data2=data2)
    yield from rules.newer_operators(op)
    yield from rules.same_first_partition(data1=data1, data2=data2)
    if op not in ON_GPSIMD and engine is enums.engine.gpsimd:
        yield hazard(
            f"gpsimd has only add, subtract, multiply and power, and nl.{op} has failed to "
            "compile there (NCC_IBIR766); leave out engine"
        )
    if (
        op not in ON_GPSIMD
        and op not in operators.BITWISE
        and asks_for_integers(engine, dst, data1, data2)
    ):
        yield doubtful(
            f"nl.{op} may round 32-bit integers to float32; if that does no harm, say so with "
            "engine=nisa.engine.vector"
        )
    engine = enums.engine.gpsimd if op == "power" else engine
    yield from rules.engine_in(engine, "vector gpsimd", dst=dst, data1=data1, data2=data2)


def _tensor_scalar_engine(engine: enums.engine, op0: Operator, op1: Operator | None) -> Findings:
    if op0 in operators.BITWISE:
        yield from rules.engine_in(engine, "vector")
    stages = (op0, None if op1 == "bypass" else op1)
    if engine is enums.engine.scalar and stages not in _ON_SCALAR_ENGINE:
        yield unsupported(
            f"the scalar engine cannot do nl.{op0}{f' then nl.{op1}' if op1 else ''}, only "
            "multiply, add, or both in that order; leave out engine",
            before=4,
        )
    if engine is enums.engine.gpsimd and op0 != "rsqrt":
        yield hazard(f"gpsimd is documented only for nl.rsqrt, not nl.{op0}; leave out engine")


@instruction(engine.vector, indirect=("dst", "data"))
def tensor_scalar(
    dst: Out,
    data: In,
    op0: AluOp,
    operand0: InOrNumber | None,
    reverse0: bool = False,
    op1: AluOp | None = None,
    operand1: InOrNumber | None = None,
    reverse1: bool = False,
    engine: enums.engine = engine.unknown,
) -> Findings:
    """`dst = op1(op0(data, operand0), operand1)`, each operand a constant or one a partition."""
    yield from rules.same_tile(dst=dst, data=data)
    yield from rules.integers_if_bitwise(op0, dst=dst, data=data)
    yield from scalar_operand(op0, data, "operand0", operand0)
    if op1 is not None:
        if op1 != "bypass" and (op0 in operators.BITWISE) != (op1 in operators.BITWISE):
            yield invalid(
                f"nl.{op0} and nl.{op1} mix bitwise and arithmetic operators; use two instructions"
            )
        yield from scalar_operand(op1, data, "operand1", operand1)
    elif operand1 is not None:
        yield hazard("operand1 is ignored without op1; pass both or neither")
    yield from rules.newer_operators(op0, op1)
    yield from _tensor_scalar_engine(engine, op0, op1)
    yield from rules.engine_in(engine, "vector scalar gpsimd", dst=dst, data=data)


@instruction(engine.vector, work=lambda dst, **_: Work(engine.vector, 8 * dst.columns))
def reciprocal(dst: Out, data: In) -> Findings:
    """`dst = 1 / data`."""
    yield from rules.same_tile(dst=dst, data=data)


@instruction(engine.gpsimd)
def iota(dst: SbufOut, pattern: Pairs, offset: int = 0, channel_multiplier: int = 0) -> Findings:
    """Fills `dst` with `offset + partition * channel_multiplier + sum(step * position)`."""
    yield from rules.index_pattern(pattern, dst)


@instruction(engine.gpsimd)
def affine_select(
    dst: SbufOut,
    pattern: Pairs,
    channel_multiplier: int,
    on_true_tile: SbufIn,
    on_false_value: float,
    cmp_op: ComparisonOp = operators.EQUAL,
    offset: int = 0,
) -> Findings:
    """`dst = where(cmp_op(what iota would make, 0), on_true_tile, on_false_value)`."""
    yield from rules.same_tile(dst=dst, on_true_tile=on_true_tile)
    yield from rules.index_pattern(pattern, dst)


@instruction(engine.vector, work=two_input_work, indirect=("dst", "predicate"))
def tensor_copy_predicated(
    dst: InOut, src: InOrNumber, predicate: In, reverse_pred: bool = False
) -> Findings:
    """Copies `src` to `dst`, bit for bit, where `predicate` is nonzero."""
    yield from rules.same_tile(dst=dst, src=src, predicate=predicate)
    yield from rules.same_dtype(dst=dst, src=src)
    unsigned = (dtypes.uint8, dtypes.uint16, dtypes.uint32, dtypes.bool_)
    yield from rules.dtype_in(unsigned, predicate=predicate)
    yield from rules.not_both_in_psum(src=src, predicate=predicate)
