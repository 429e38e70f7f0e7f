"""Reductions, scans and statistics of a tile."""

import math
from typing import Any

from jax_nki.ir import dtypes, enums, kinds, operators, views
from jax_nki.ir.derivatives import calculus
from jax_nki.ir.derivatives import expressions as ex
from jax_nki.ir.derivatives.calculus import Dual, activate, apply
from jax_nki.ir.derivatives.emitter import Emitter
from jax_nki.ir.derivatives.expressions import Evaluation, Tangent, Value
from jax_nki.ir.derivatives.linearization import Linearization
from jax_nki.ir.enums import engine
from jax_nki.ir.findings import Findings, invalid, needs_nki_08, unsupported
from jax_nki.ir.instructions import rules
from jax_nki.ir.instructions.elementwise import two_input_work
from jax_nki.ir.kinds import ArithmeticOp, Axes, In, InOrNumber, Out, ReduceOp, SbufIn, SbufOut
from jax_nki.ir.operators import Operator
from jax_nki.ir.spec import Work, instruction
from jax_nki.ir.values import View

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


@tensor_reduce.define_jvp
def _reduce_jvp(
    d: Linearization, dst: View, op: Operator, data: View, negate: bool, **_: object
) -> None:
    d.write(dst, calculus.reduce(op, d.read(data), dst.columns) * Dual(-1.0 if negate else 1.0))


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


def _recurrence(terms: Tangent | None, factors: ex.Factor, n: int) -> Tangent | None:
    """`s[i] = factors[i] * s[i - 1] + terms[i]`, from zero. Its transpose runs the other way."""

    def scan(e: Emitter, a: View, b: View) -> View:
        a, b, sums = e.in_sbuf(a), e.in_sbuf(b), e.allocate((b.rows, n))
        e.emit("tensor_tensor_scan", sums, a, b, 0.0, Operator("multiply"), Operator("add"))
        return sums

    def tile(at: Evaluation, rows: int) -> View:
        if isinstance(factors, Value):
            return at.emitter.flat(at.view(factors))
        return views.broadcast(at.emitter.full((rows, 1), factors), n)

    def backward(at: Evaluation, ct: View) -> View:
        e, later = at.emitter, tile(at, ct.rows)
        mirror = e.iota(ct.rows, n, dtypes.uint32, step=-1)
        if isinstance(factors, Value) and n > 1:  # Step `i` takes the factor of step `i + 1`.
            shifted = e.full((ct.rows, n), 0.0)
            e.copy(views.sliced(shifted, 1, 0, n - 1), views.sliced(later, 1, 1, n))
            later = e.gather(shifted, mirror)
        return e.gather(scan(e, later, e.gather(ct, mirror)), mirror)

    return ex.linear(terms, n, lambda at, t: scan(at.emitter, tile(at, t.rows), t), backward)


@tensor_tensor_scan.define_jvp
def _scan_jvp(d: Linearization, dst: View, data0: View, data1: View, **given: Any) -> None:
    n, initial = dst.columns, d.read(given["initial"])

    def earlier_states(at: Evaluation) -> View:
        e, start = at.emitter, at.operand(initial.value)
        states = e.allocate((dst.rows, n + 1))
        first = views.sliced(states, 1, 0, 1)
        first = e.copy(first, start) if isinstance(start, View) else e.fill(first, start)
        operands = e.in_sbuf(at.primal(data0)), e.in_sbuf(at.primal(data1))
        options = given | {"initial": first, "name": None}
        e.emit("tensor_tensor_scan", views.sliced(states, 1, 1, n + 1), *operands, **options)
        return views.sliced(states, 1, 0, n)

    def slope(n: int, carried: ex.Factor, other: ex.Factor, position: int) -> ex.Factor:
        position ^= given[f"reverse{n}"]
        pair = (other, carried) if position else (carried, other)
        return calculus.slopes(given[f"op{n}"], *pair)[position]

    carried = ex.assembled([(initial.tangent, ex.column_range(0, 1))], n)
    state, x, y = Dual(Value(dst.rows, n, earlier_states), carried), d.read(data0), d.read(data1)
    inner = apply(given["op0"], x, state, given["reverse0"])
    step = apply(given["op1"], inner, y, given["reverse1"])
    factors = slope(0, state.value, x.value, 1) * slope(1, inner.value, y.value, 0)
    d.assign(dst, _recurrence(step.tangent, factors, n))


@instruction(engine.gpsimd)
def tensor_partition_reduce(dst: SbufOut, op: kinds.PartitionReduceOp, data: SbufIn) -> Findings:
    """Reduces the partitions of `data` to one, in float32."""
    yield from rules.tile_of(1, data.columns, dst=dst)
    yield from rules.integers_if_bitwise(op, dst=dst, data=data)


@tensor_partition_reduce.define_jvp
def _partition_reduce_jvp(
    d: Linearization, dst: View, op: Operator, data: View, **_: object
) -> None:
    def over(name: str, value: Value) -> Value:
        return value.map(lambda e, x: e.spread_rows(e.reduce_rows(name, x), data.rows))

    x = d.read(data)
    slopes = 1 / data.rows if op == "average" else calculus.reduction_slopes(op, x.tile, over)
    total = ex.linear(
        ex.scaled(x.tangent, slopes),
        data.columns,
        lambda at, t: at.emitter.reduce_rows("add", t),
        lambda at, ct: at.emitter.spread_rows(ct, data.rows),
    )
    d.assign(dst, total)


@instruction(engine.vector)
def bn_stats(dst: Out, data: In) -> Findings:
    """The count, mean and `count * variance` of a partition's even elements, then of its odd."""
    yield from rules.tile_of(data.rows, 6, dst=dst)
    yield from rules.within(1, BN_STATS_COLUMNS, "the size of a partition of data", data.columns)


def _assign_columns(d: Linearization, dst: View, columns: dict[int, Dual]) -> None:
    parts = [(x.tangent, ex.column_range(i, i + 1)) for i, x in columns.items()]
    d.assign(dst, ex.assembled(parts, dst.columns))


@bn_stats.define_jvp
def _bn_stats_jvp(d: Linearization, dst: View, data: View, **_: object) -> None:
    columns = {}
    for parity in range(min(2, data.columns)):
        x = d.read(data).columns(parity, data.columns, 2)
        mean = columns[3 * parity + 1] = calculus.reduce("add", x) * Dual(1 / x.tile.columns)
        # The deviations sum to zero, so the mean's own tangent has no effect on their squares.
        columns[3 * parity + 2] = calculus.reduce("add", activate("square", x - Dual(mean.value)))
    _assign_columns(d, dst, columns)


@instruction(engine.vector, work=lambda data, **_: Work(engine.vector, 13 * data.columns / 3))
def bn_aggr(dst: Out, data: In) -> Findings:
    """The mean and variance of all that the triples from `bn_stats` in a partition describe."""
    yield from rules.tile_of(data.rows, 2, dst=dst)
    if data.columns % 3:
        yield invalid(f"data is {data}; pass whole triples, as nisa.bn_stats makes them")


@bn_aggr.define_jvp
def _bn_aggr_jvp(d: Linearization, dst: View, data: View, **_: object) -> None:
    counts, means, squares = (d.read(data).columns(i, data.columns, 3) for i in range(3))
    share = activate("reciprocal", calculus.reduce("add", counts))
    mean = calculus.reduce("add", counts * means) * share
    spread = squares + counts * activate("square", means - Dual(mean.value))
    _assign_columns(d, dst, {0: mean, 1: calculus.reduce("add", spread) * share})
