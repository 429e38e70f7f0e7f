"""Instructions that make each element of a tile from the same element of others.

Arithmetic is float32, rounded once into `dst`, unless an instruction says otherwise.
"""

import math
from typing import Any

from jax_nki.ir import dtypes, enums, operators, views
from jax_nki.ir.derivatives import calculus
from jax_nki.ir.derivatives import expressions as ex
from jax_nki.ir.derivatives.calculus import Dual, activate, apply
from jax_nki.ir.derivatives.expressions import Evaluation, Value, combine
from jax_nki.ir.derivatives.linearization import Linearization, refuse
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


@tensor_copy.define_jvp
def _copy_jvp(d: Linearization, dst: View, src: View, **_: object) -> None:
    for to, source in d.as_floats(dst, src):
        d.assign(to, d.tangent(source))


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


@tensor_tensor.define_jvp
def _tensor_tensor_jvp(
    d: Linearization, dst: View, data1: View, data2: View, op: Operator, **_: object
) -> None:
    if op == "bitwise_and" and bool(d.varying(data1)) != bool(d.varying(data2)):
        data, mask = (data1, data2) if d.varying(data1) else (data2, data1)
        _mask_jvp(d, dst, data, mask)
    else:
        d.write(dst, apply(op, d.read(data1), d.read(data2)))


def _mask_jvp(d: Linearization, dst: View, data: View, mask: View) -> None:
    """A mask of all ones keeps a float, and one of zeros clears it. Any other gives NaN."""
    to, source = _whole_floats(d, dst, data)
    signed = views.retyped(mask, dtypes.as_dtype(f"int{8 * mask.dtype.itemsize}"))
    if signed is None or mask.dtype.itemsize != data.dtype.itemsize:
        refuse(f"it masks {source.dtype} values with {mask.dtype}", "use a mask of their width")
    bits = Value.of(signed)
    is_kept = combine("equal", bits, -1.0)
    is_valid = is_kept + combine("equal", bits, 0.0)
    poison = calculus.where(is_valid, Dual(1.0), Dual(math.nan)).value
    d.assign(to, ex.selected(ex.scaled(d.tangent(source), poison), bits))


def _whole_floats(d: Linearization, dst: View, data: View) -> tuple[View, View]:
    """The floats under the operands of a bitwise operator, one to each integer."""
    pairs = d.as_floats(dst, data)
    if len(pairs) > 1 or pairs[0][1].shape != data.shape:
        refuse(
            f"it works on several floats at once, as {data.dtype}", "use integers of their width"
        )
    return pairs[0]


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


@tensor_scalar.define_jvp
def _tensor_scalar_jvp(d: Linearization, dst: View, data: View, **given: Any) -> None:
    stages = [[given[f"{name}{n}"] for name in ("op", "operand", "reverse")] for n in (0, 1)]
    if given["op0"] in operators.BITWISE and d.varying(data):
        to, source = _whole_floats(d, dst, data)
        x = d.read(source)
        for op, operand, _ in stages:
            x = x if op in (None, "bypass") else _with_sign_changed(x, op, operand, source)
        d.write(to, x)
        return
    x = d.read(data)
    for op, operand, reverse in stages:
        x = apply(op, x, d.read_optional(operand if op else None), reverse)
    d.write(dst, x)


def _with_sign_changed(x: Dual, op: Operator, operand: View | int | None, floats: View) -> Dual:
    """A bitwise operator with a constant, if it keeps a float's magnitude or clears it."""
    sign = 1 << (8 * floats.dtype.itemsize - 1)
    bits = operand % (2 * sign) if isinstance(operand, int) else None
    if (op, bits) in (("bitwise_and", 2 * sign - 1), ("bitwise_or", 0), ("bitwise_xor", 0)):
        return x
    if (op, bits) == ("bitwise_xor", sign):
        return x * Dual(-1.0)
    if (op, bits) in (("bitwise_and", sign - 1), ("bitwise_or", sign)):
        return activate("abs", x) * Dual(1.0 if op == "bitwise_and" else -1.0)
    if (op, bits) in (("bitwise_and", sign), ("bitwise_and", 0)):
        return x * Dual(0.0)
    refuse(
        f"nl.{op} changes the bits of {floats.dtype} values beyond their sign, which would lose "
        "their derivative",
        f"compute on them as {floats.dtype}",
    )


@instruction(engine.vector, work=lambda dst, **_: Work(engine.vector, 8 * dst.columns))
def reciprocal(dst: Out, data: In) -> Findings:
    """`dst = 1 / data`."""
    yield from rules.same_tile(dst=dst, data=data)


@reciprocal.define_jvp
def _reciprocal_jvp(d: Linearization, dst: View, data: View, **_: object) -> None:
    d.write(dst, activate("reciprocal", d.read(data)))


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


@affine_select.define_jvp
def _affine_select_jvp(d: Linearization, dst: View, on_true_tile: View, **given: Any) -> None:
    def select(at: Evaluation, x: View) -> View:
        e, options = at.emitter, given | {"on_false_value": 0.0, "name": None}
        x, result = e.in_sbuf(x), e.allocate((dst.rows, dst.columns))
        e.emit("affine_select", result, on_true_tile=x, **options)
        return result

    d.assign(dst, ex.linear(d.tangent(on_true_tile), dst.columns, select, select))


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


@tensor_copy_predicated.define_jvp
def _predicated_jvp(
    d: Linearization, dst: View, src: View | float, predicate: View, reverse_pred: bool, **_: object
) -> None:
    varied = src if isinstance(src, View) and d.varying(src) else None
    to, source = _whole_floats(d, dst, varied or dst)
    choices = d.read(source if varied else 0.0), d.read(to)
    d.write(to, calculus.where(Value.of(predicate), *choices[:: -1 if reverse_pred else 1]))
