"""Instructions that can also reduce their result into an engine's accumulators.

The scalar and vector engines each keep one float32 a partition between instructions. What is
reduced is the float32 result, before it is rounded into `dst`.
"""

import functools
from typing import Annotated, Any

import numpy as np

from jax_nki.ir import dtypes, enums, operators, views
from jax_nki.ir.derivatives import calculus
from jax_nki.ir.derivatives.accumulators import start_totals, with_own_totals, write_and_reduce
from jax_nki.ir.derivatives.calculus import Dual, activate, apply
from jax_nki.ir.derivatives.decomposing import Decomposing
from jax_nki.ir.derivatives.expressions import Value, combine
from jax_nki.ir.derivatives.linearization import Linearization
from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import engine
from jax_nki.ir.findings import Findings, hazard, invalid, needs_generation, unsupported
from jax_nki.ir.instructions import rules
from jax_nki.ir.instructions.elementwise import scalar_operand, two_input_work
from jax_nki.ir.kinds import ActivationOp, ArithmeticOp, ComparisonOp, In, InOrNumber, OneOf, Out
from jax_nki.ir.operators import Operator
from jax_nki.ir.spec import instruction
from jax_nki.ir.statements import Instruction
from jax_nki.ir.values import View

AccumulateOp = Annotated[Operator, OneOf(operators.ACCUMULATIONS)]
LOWEST_FLOAT32 = float(np.finfo(np.float32).min)
_IDLE, _RESET_REDUCE = enums.reduce_cmd.idle, enums.reduce_cmd.reset_reduce
_ACTIVATE2_STAGES = (
    "multiply add, multiply subtract, multiply bypass, add bypass, subtract bypass, bypass bypass"
)


def _accumulator_effects(
    reduce_cmd: enums.reduce_cmd, reduce_res: View | None, **_: object
) -> Effect:
    if reduce_cmd is _IDLE:
        return Effect.NONE if reduce_res is None else Effect.READS_ACCUMULATORS
    continues = reduce_cmd is enums.reduce_cmd.reduce
    return Effect.READS_ACCUMULATORS if continues else Effect.RESETS_ACCUMULATORS


def _scan_effects(dst: View, reduce_cmd: enums.reduce_cmd, **_: object) -> Effect:
    return _accumulator_effects(reduce_cmd, dst)  # A scan writes its totals to `dst`.


def _start_rules(command: enums.reduce_cmd, rows: int, **initial: View | float | None) -> Findings:
    """Checks `reduce_cmd`, and the argument that `load_reduce` starts from, if there is one."""
    loads = command is enums.reduce_cmd.load_reduce
    if loads and not initial:
        yield invalid("reduce_cmd.load_reduce has no value to load here; use reset_reduce")
    for name, value in initial.items():
        if loads and value is None:
            yield invalid(f"reduce_cmd.load_reduce has no value to load; pass {name}")
        if not loads and value not in (None, 0):
            yield hazard(
                f"{name} is ignored unless reduce_cmd is load_reduce; pass both or neither"
            )
    yield from rules.tile_of(rows, 1, **initial)
    yield from rules.dtype_in((dtypes.float32,), **initial)


def _function_rules(
    op: Operator, unit: enums.engine, dst: View, data: View, accumulates: bool
) -> Findings:
    yield from rules.same_tile(dst=dst, data=data)
    if unit is engine.unknown:
        yield unsupported("engine is unknown; leave it out, or use one of: scalar gpsimd")
    yield from rules.engine_in(unit, "scalar gpsimd", dst=dst, data=data)
    if unit is engine.gpsimd:
        yield needs_generation(4, "an activation on gpsimd")
        if accumulates:
            yield unsupported("gpsimd has no accumulators; leave out engine, or the reduction")
    elif op == "log1p":
        yield unsupported("nl.log1p runs only on gpsimd; pass engine=nisa.engine.gpsimd")


_accumulating = functools.partial(
    instruction, effects=_accumulator_effects, decomposition=with_own_totals
)


@_accumulating(engine.scalar, indirect=("dst", "data"))
def activation(
    dst: Out,
    op: ActivationOp,
    data: In,
    bias: InOrNumber | None = None,
    scale: InOrNumber | None = 1.0,
    reduce_op: AccumulateOp | None = None,
    reduce_res: Out | None = None,
    reduce_cmd: enums.reduce_cmd = _IDLE,
    engine: enums.engine = engine.scalar,
) -> Findings:
    """`dst = op(data * scale + bias)`, optionally summed into the scalar engine's accumulators."""
    accumulates = reduce_cmd is not _IDLE or reduce_res is not None
    yield from _function_rules(op, engine, dst, data, accumulates)
    yield from rules.tile_of(data.rows, 1, bias=bias, scale=scale)
    yield from rules.dtype_in((dtypes.float32,), scale=scale)
    yield from rules.dtype_not_in((dtypes.tfloat32,), bias=bias)
    if isinstance(bias, int | float):
        yield needs_generation(3, "a constant bias")
    if op == "copy" and bias is not None:
        message = "on trn1 a bias has been dropped with nl.copy; add it with nisa.tensor_scalar"
        yield hazard(message, before=3)
    if op == "reciprocal" and bias is not None:
        yield needs_generation(3, "a bias with nl.reciprocal")
    if op == "prelu":
        yield unsupported("nl.prelu needs a slope; use nisa.activate2 with relu_param")
    yield from rules.tile_of(data.rows, 1, reduce_res=reduce_res)
    yield from rules.one_of("add", reduce_op=reduce_op)
    yield from _start_rules(reduce_cmd, data.rows)


@_accumulating(engine.scalar, effects=Effect.RESETS_ACCUMULATORS, indirect=("dst", "data"))
def activation_reduce(
    dst: Out,
    op: ActivationOp,
    data: In,
    reduce_op: AccumulateOp,
    reduce_res: Out | None,
    bias: InOrNumber | None = None,
    scale: InOrNumber | None = 1.0,
) -> Findings:
    """`activation` with `reduce_cmd.reset_reduce`."""
    return activation.describe(dst, op, data, bias, scale, reduce_op, reduce_res, _RESET_REDUCE)


@activation.define_jvp
@activation_reduce.define_jvp
def _activation_jvp(d: Linearization, dst: View, op: Operator, data: View, **given: Any) -> None:
    scale, bias = (d.read_optional(given[name]) for name in ("scale", "bias"))
    write_and_reduce(d, dst, activate(op, d.read(data), scale, bias), "add", given)


@_accumulating(engine.scalar, indirect=("dst", "data"))
def activate2(
    dst: Out,
    op: ActivationOp,
    data: In,
    imm0: InOrNumber | None,
    imm1: InOrNumber | None,
    op0: ArithmeticOp,
    op1: ArithmeticOp,
    relu_param: InOrNumber = 0.0,
    reverse0: bool = False,
    reverse1: bool = False,
    reduce_op: AccumulateOp | None = None,
    reduce_res: Out | None = None,
    reduce_cmd: enums.reduce_cmd = _IDLE,
    engine: enums.engine = engine.scalar,
) -> Findings:
    """`dst = op(op1(op0(data, imm0), imm1))`, optionally reduced; `prelu` takes `relu_param`."""
    yield needs_generation(4, "activate2")
    accumulates = reduce_cmd is not _IDLE or reduce_res is not None
    yield from _function_rules(op, engine, dst, data, accumulates)
    yield from rules.tile_of(
        data.rows, 1, imm0=imm0, imm1=imm1, relu_param=relu_param, reduce_res=reduce_res
    )
    if f"{op0} {op1}" not in _ACTIVATE2_STAGES.split(", "):
        yield unsupported(f"op0 and op1 are {op0} and {op1}; use one of: {_ACTIVATE2_STAGES}")
    for n, (stage, operand, reverse) in enumerate([(op0, imm0, reverse0), (op1, imm1, reverse1)]):
        if stage != "bypass" and operand is None:
            yield invalid(f"nl.{stage} takes two operands; pass imm{n}")
        if stage == "bypass" and reverse:
            yield unsupported(f"op{n} is nl.bypass, which cannot be reversed; leave out reverse{n}")
    if isinstance(imm0, View) and isinstance(imm1, View):
        yield from rules.dtype_in((imm0.dtype,), imm1=imm1)
    yield from rules.one_of("add maximum minimum abs_max abs_min", reduce_op=reduce_op)
    yield from _start_rules(reduce_cmd, data.rows)


@activate2.define_jvp
def _activate2_jvp(d: Linearization, dst: View, op: Operator, data: View, **given: Any) -> None:
    x = d.read(data)
    for n in (0, 1):
        x = apply(given[f"op{n}"], x, d.read_optional(given[f"imm{n}"]), given[f"reverse{n}"])
    if op == "prelu":
        x = calculus.where(combine("less", x.value, 0.0), x * d.read(given["relu_param"]), x)
    write_and_reduce(d, dst, x if op == "prelu" else activate(op, x), "add", given)


@_accumulating(engine.vector, indirect=("dst", "src"))
def exponential(
    dst: Out,
    src: In,
    max_value: InOrNumber = 0.0,
    reduce_res: Out | None = None,
    reduce_cmd: enums.reduce_cmd = _IDLE,
    reduce_init: InOrNumber = 0.0,
) -> Findings:
    """`dst = exp(src - max_value)`, optionally summed into the vector engine's accumulators."""
    yield needs_generation(4, "exponential")
    yield from rules.same_tile(dst=dst, src=src)
    yield from rules.tile_of(src.rows, 1, max_value=max_value, reduce_res=reduce_res)
    yield from rules.dtype_in((dtypes.float32,), max_value=max_value)
    yield from rules.dtype_in(rules.FLOATS, reduce_res=reduce_res)
    yield from rules.dtype_not_in((dtypes.uint32,), dst=dst)
    yield from rules.dtype_not_in((dtypes.tfloat32,), src=src)
    yield from _start_rules(reduce_cmd, src.rows, reduce_init=reduce_init)


@exponential.define_jvp
def _exponential_jvp(d: Linearization, dst: View, src: View, **given: Any) -> None:
    write_and_reduce(
        d, dst, activate("exp", d.read(src) - d.read(given["max_value"])), "add", given
    )


@_accumulating(engine.vector, work=two_input_work)
def scalar_tensor_tensor(
    dst: Out,
    data: In,
    op0: ArithmeticOp,
    operand0: InOrNumber | None,
    op1: ArithmeticOp,
    operand1: In,
    reverse0: bool = False,
    reverse1: bool = False,
    reduce_cmd: enums.reduce_cmd = _IDLE,
    reduce_op: AccumulateOp | None = None,
    reduce_res: Out | None = None,
) -> Findings:
    """`dst = op1(op0(data, operand0), operand1)`, for a full tile `operand1`, and its sum."""
    yield from rules.same_tile(dst=dst, data=data, operand1=operand1)
    if operand0 is None:
        yield from scalar_operand(op0, data, "operand0", operand0)
    yield from rules.tile_of(data.rows, 1, operand0=operand0, reduce_res=reduce_res)
    yield from rules.not_both_in_psum(data=data, operand1=operand1)
    yield from rules.same_first_partition(data=data, operand0=operand0, operand1=operand1)
    yield from rules.newer_operators(op0, op1)
    yield from rules.one_of("add", reduce_op=reduce_op)
    yield from _start_rules(reduce_cmd, data.rows)


@_accumulating(engine.vector, indirect=("dst", "data"))
def tensor_scalar_reduce(
    dst: Out,
    data: In,
    op0: ArithmeticOp,
    operand0: InOrNumber | None,
    reduce_op: AccumulateOp,
    reduce_res: Out | None = None,
    reverse0: bool = False,
    reduce_cmd: enums.reduce_cmd = _RESET_REDUCE,
    reduce_init: InOrNumber | None = None,
    reduce_res_negate: bool = False,
) -> Findings:
    """`dst = op0(data, operand0)`, reduced into the vector engine's accumulators."""
    yield from rules.same_tile(dst=dst, data=data)
    yield from scalar_operand(op0, data, "operand0", operand0)
    yield from rules.newer_operators(op0)
    yield from rules.tile_of(data.rows, 1, reduce_res=reduce_res)
    yield from rules.one_of("add multiply maximum minimum", reduce_op=reduce_op)
    yield from _start_rules(reduce_cmd, data.rows, reduce_init=reduce_init)
    if reverse0:
        yield hazard("reverse0 is documented as not supported yet; use nisa.tensor_scalar")


@scalar_tensor_tensor.define_jvp
@tensor_scalar_reduce.define_jvp
def _stages_jvp(d: Linearization, dst: View, data: View, **given: Any) -> None:
    x = d.read(data)
    for n in range(1 + ("op1" in given)):
        x = apply(given[f"op{n}"], x, d.read_optional(given[f"operand{n}"]), given[f"reverse{n}"])
    write_and_reduce(d, dst, x, "add", given)


@instruction(engine.vector, effects=_scan_effects, indirect=("dst", "src"))
def tensor_scalar_cumulative(
    dst: Out,
    src: In,
    op0: ArithmeticOp,
    op1: Annotated[Operator, OneOf(operators.CUMULATIONS)],
    imm0: InOrNumber | None,
    imm1: InOrNumber | None = None,
    reduce_cmd: enums.reduce_cmd = _RESET_REDUCE,
) -> Findings:
    """`dst[i] = total = op1(op0(src[i], imm0), total)`, in the vector engine's accumulators."""
    yield from rules.same_tile(dst=dst, src=src)
    yield from scalar_operand(op0, src, "imm0", imm0)
    yield from rules.newer_operators(op0)
    yield from rules.dtype_not_in(rules.WORDS, dst=dst, src=src)
    yield from _start_rules(reduce_cmd, src.rows, imm1=imm1)
    if reduce_cmd in (_IDLE, enums.reduce_cmd.reset):
        yield unsupported(
            f"reduce_cmd is {reduce_cmd.name}; use reset_reduce, reduce or load_reduce"
        )


@tensor_scalar_cumulative.define_decomposition
def _as_scan(at: Decomposing, call: Instruction) -> bool:
    e, dst = at.emitter, call.view("dst")
    given: dict[str, Any] = call.arguments
    terms, sums = (e.allocate((dst.rows, dst.columns)) for _ in range(2))
    e.emit("tensor_scalar", terms, given["src"], given["op0"], given["imm0"])
    totals = start_totals(at, call, given["op1"], given["imm1"])
    e.emit("tensor_tensor_scan", sums, terms, terms, totals, given["op1"], Operator("bypass"))
    e.copy(totals, views.sliced(sums, 1, dst.columns - 1, dst.columns))
    e.copy(dst, sums)
    return True


@_accumulating(engine.vector)
def range_select(
    dst: Out,
    on_true_tile: In,
    comp_op0: ComparisonOp,
    comp_op1: ComparisonOp,
    bound0: In,
    bound1: In,
    reduce_cmd: enums.reduce_cmd = _RESET_REDUCE,
    reduce_res: Out | None = None,
    reduce_op: AccumulateOp | None = operators.MAXIMUM,
    range_start: int = 0,
    on_false_value: float = LOWEST_FLOAT32,
) -> Findings:
    """Keeps the elements whose position passes both bounds; the rest become the lowest float32."""
    yield needs_generation(3, "range_select")
    yield from rules.same_tile(dst=dst, on_true_tile=on_true_tile)
    yield from rules.tile_of(dst.rows, 1, bound0=bound0, bound1=bound1, reduce_res=reduce_res)
    yield from rules.dtype_in(rules.FLOATS, on_true_tile=on_true_tile)
    yield from rules.dtype_in((dtypes.float32,), bound0=bound0, bound1=bound1)
    orderings = "equal less less_equal greater greater_equal"
    yield from rules.one_of(orderings, comp_op0=comp_op0, comp_op1=comp_op1)
    yield from rules.one_of("maximum", reduce_op=reduce_op)
    yield from _start_rules(reduce_cmd, dst.rows)
    if not 1.000001 * LOWEST_FLOAT32 < on_false_value < 0.999999 * LOWEST_FLOAT32:
        yield hazard(
            f"on_false_value is {on_false_value}, but the chip always fills with "
            f"{LOWEST_FLOAT32:.7e}; leave it out"
        )
    if max(-range_start, range_start + dst.columns) > 2**24:
        yield hazard(
            f"range_start is {range_start}, and positions are inexact past 2**24; use less"
        )


@range_select.define_jvp
def _range_select_jvp(d: Linearization, dst: View, on_true_tile: View, **given: Any) -> None:
    columns = Value(dst.rows, dst.columns, lambda at: at.emitter.iota(dst.rows, dst.columns))
    positions = columns + float(given["range_start"])
    first, second = (
        combine(given[f"comp_op{n}"], positions, Value.of(given[f"bound{n}"])) for n in (0, 1)
    )
    kept = calculus.where(first * second, d.read(on_true_tile), Dual(LOWEST_FLOAT32))
    write_and_reduce(d, dst, kept, "maximum", given)


@_accumulating(engine.vector, work=two_input_work)
def select_reduce(
    dst: Out,
    predicate: In,
    on_true: In,
    on_false: InOrNumber,
    reduce_res: Out | None = None,
    reduce_cmd: enums.reduce_cmd = _IDLE,
    reduce_op: AccumulateOp | None = operators.MAXIMUM,
    reverse_pred: bool = False,
) -> Findings:
    """`dst = where(predicate, on_true, on_false)`, optionally with its running maximum."""
    yield from rules.same_tile(dst=dst, predicate=predicate, on_true=on_true)
    yield from rules.tile_of(dst.rows, 1, on_false=on_false, reduce_res=reduce_res)
    yield from rules.not_both_in_psum(predicate=predicate, on_true=on_true)
    narrow = (dtypes.int8, dtypes.uint8, dtypes.int16, dtypes.uint16, dtypes.bool_)
    yield from rules.dtype_in(narrow, predicate=predicate)
    yield from rules.dtype_not_in((dtypes.tfloat32, *rules.WORDS), on_true=on_true)
    yield from rules.dtype_in(rules.FLOATS, reduce_res=reduce_res)
    yield from rules.one_of("maximum", reduce_op=reduce_op)
    yield from _start_rules(reduce_cmd, dst.rows)


@select_reduce.define_jvp
def _select_reduce_jvp(d: Linearization, dst: View, predicate: View, **given: Any) -> None:
    choices = d.read(given["on_true"]), d.read(given["on_false"])
    chosen = calculus.where(Value.of(predicate), *choices[:: -1 if given["reverse_pred"] else 1])
    write_and_reduce(d, dst, chosen, "maximum", given)
