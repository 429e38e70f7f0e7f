"""Instructions of the tensor engine."""

import functools
from typing import Any

from jax_nki.ir import dtypes, enums, views
from jax_nki.ir.chips import MOVING_COLUMNS, PARTITIONS, PSUM_BYTES, STATIONARY_COLUMNS, Target
from jax_nki.ir.derivatives import expressions as ex
from jax_nki.ir.derivatives.expressions import Evaluation, Tangent
from jax_nki.ir.derivatives.linearization import Linearization, refuse
from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import PSUM, SBUF, engine, matmul_perf_mode
from jax_nki.ir.findings import Findings, invalid, needs_generation, unsupported
from jax_nki.ir.instructions.rules import dtype_in, engine_in, same_dtype, tile_of
from jax_nki.ir.kinds import In, Ints, Out, PsumOut, SbufIn
from jax_nki.ir.spec import Work, chosen_engine, instruction
from jax_nki.ir.values import Shape, View

_WIDE = (dtypes.float32, dtypes.tfloat32)
_FP8 = (dtypes.float8_e4m3, dtypes.float8_e5m2, dtypes.float8_e4m3fn)
_INPUTS = (*_WIDE, dtypes.bfloat16, dtypes.float16, *_FP8)
_VECTOR_TRANSPOSE_SIDE = 32


def _streaming_cycles(dst: View, dtype: dtypes.DType) -> int:
    """A cycle for each moving column, or for each stationary one up to 64 if that is more."""
    return max(dst.columns, min(dst.rows, 64)) * (4 if dtype is dtypes.float32 else 1)


def matmul_effects(accumulate: bool | None, **_: object) -> Effect:
    if accumulate is None:
        return Effect.AUTO_ACCUMULATE
    return Effect.ADDS_TO_PSUM if accumulate else Effect.NONE


def _matmul_work(dst: View, moving: View, is_transpose: bool, **_: object) -> Work:
    macs = 0 if is_transpose else dst.rows * moving.size
    return Work(engine.tensor, _streaming_cycles(dst, moving.dtype), macs=macs)


def _transpose_work(dst: View, data: View, engine: enums.engine, **_: object) -> Work:
    if (unit := _transposing_engine(dst, data, engine)) is enums.engine.vector:
        return Work(unit, dst.columns)
    return Work(enums.engine.tensor, _streaming_cycles(dst, data.dtype))


def _transposing_engine(dst: View, data: View, named: enums.engine) -> enums.engine:
    fits_tensor_engine = dst.space is PSUM and data.space is SBUF
    return chosen_engine(named, engine.tensor if fits_tensor_engine else engine.vector)


def _dtype_rules(dst: View, stationary: View, moving: View) -> Findings:
    yield from dtype_in(_INPUTS, stationary=stationary, moving=moving)
    if (stationary.dtype in _WIDE) != (moving.dtype in _WIDE):
        yield unsupported(
            f"stationary is {stationary.dtype} and moving is {moving.dtype}, but float32 pairs "
            "only with float32; cast one of them"
        )
    inputs = {stationary.dtype, moving.dtype}
    if dtypes.float8_e4m3fn in inputs:
        yield needs_generation(4, "a float8_e4m3fn operand")
        if dtypes.float8_e4m3 in inputs:
            yield unsupported("float8_e4m3 and float8_e4m3fn do not mix; cast one of the operands")
    if dst.dtype is dtypes.bfloat16:
        yield needs_generation(4, "a bfloat16 dst")
    else:
        yield from dtype_in((dtypes.float32,), dst=dst)


def contraction_rules(stationary: View, moving: View) -> Findings:
    if stationary.rows != moving.rows:
        yield invalid(
            f"stationary is {stationary} and moving is {moving}; the partitions are contracted, "
            "so give them the same number"
        )


def tiling_rules(
    position: Shape | None, size: Shape | None, *operands: View, splits_columns: bool
) -> Findings:
    """Checks the part of the systolic array that is chosen for `dst, stationary, moving`."""
    if not position and not size:
        return
    if not position or not size or len(position) != 2 or len(size) != 2:
        yield unsupported(f"tile_position is {position} and tile_size {size}; give a pair for both")
        return
    dst, stationary, _ = operands
    if not set(size) <= {32, 64, PARTITIONS}:
        yield unsupported(f"tile_size is {size}; use 32, 64 or {PARTITIONS} for each")
    elif any(at % n or not 0 <= at < PARTITIONS for at, n in zip(position, size, strict=True)):
        yield unsupported(
            f"tile_position is {position}; use multiples of tile_size {size}, below {PARTITIONS}"
        )
    if 32 in size:
        yield needs_generation(3, "a tile_size of 32")
    if stationary.rows > size[0] or dst.rows > size[1]:
        yield unsupported(f"stationary is {stationary}, larger than tile_size {size}; split it")
    if size[1] != PARTITIONS and not splits_columns:
        yield unsupported(f"tile_size is {size}, but this mode needs all {PARTITIONS} columns")
    if any(position) and any(view.is_indirect for view in operands):
        yield unsupported(
            f"tile_position is {position}, but .indirect() needs (0, 0); leave it out"
        )


def _transpose_limits(target: Target, dst: View, data: View, **_: object) -> Findings:
    """A transpose keeps its dtype, except on trn1, where it is a product and may be float32."""
    if not (target.chip.generation < 3 and dst.space is PSUM and dst.dtype is dtypes.float32):
        yield from same_dtype(dst=dst, data=data)


def _matmul_limits(
    target: Target, dst: View, stationary: View, is_transpose: bool, **_: object
) -> Findings:
    if is_transpose:
        yield from _transpose_limits(target, dst, stationary)


@instruction(
    engine.tensor,
    work=_matmul_work,
    effects=matmul_effects,
    limits=_matmul_limits,
    indirect=("dst", "stationary", "moving"),
)
def nc_matmul(
    dst: PsumOut,
    stationary: SbufIn,
    moving: SbufIn,
    is_stationary_onezero: bool = False,
    is_moving_onezero: bool = False,
    is_transpose: bool = False,
    accumulate: bool | None = None,
    tile_position: Ints | None = (),
    tile_size: Ints | None = (),
    perf_mode: matmul_perf_mode | None = matmul_perf_mode.none,
) -> Findings:
    """`dst = stationary.T @ moving`, or `+=` with `accumulate`, summed in float32.

    With `accumulate=None`, the first matmul to reach an element overwrites it and the rest add.
    """
    depth = 2 if perf_mode is matmul_perf_mode.double_row else 1
    if depth == 2:
        yield needs_generation(3, "matmul_perf_mode.double_row")
        yield from dtype_in(_FP8, stationary=stationary, moving=moving)
        if stationary.shape[1:2] != (2,) or moving.shape[1:2] != (2,):
            yield invalid(
                f"stationary is {stationary} and moving is {moving}; "
                "double_row needs both shaped [partitions, 2, ...]"
            )
    yield from contraction_rules(stationary, moving)
    height, width = stationary.columns // depth, moving.columns // depth
    yield from tile_of(height, width, dst=dst)
    if height > STATIONARY_COLUMNS:
        yield unsupported(
            f"stationary has {height} columns; split it into tiles of {STATIONARY_COLUMNS}"
        )
    if width > MOVING_COLUMNS:
        fits_psum = width * dst.dtype.itemsize <= PSUM_BYTES
        yield unsupported(
            f"moving has {width} columns; split it into tiles of {MOVING_COLUMNS}",
            before=4 if fits_psum else None,
        )
    if not is_transpose:
        yield from _dtype_rules(dst, stationary, moving)
    elif moving.is_indirect:
        yield unsupported("moving is the identity of a transpose; do not make it .indirect()")
    operands = dst, stationary, moving
    yield from tiling_rules(tile_position, tile_size, *operands, splits_columns=depth == 1)


def _transposed(t: Tangent | None, rows: int) -> Tangent | None:
    def transpose(at: Evaluation, x: View) -> View:
        return at.emitter.transpose(x)

    return ex.linear(t, rows, transpose, transpose)


def _product_tangent(
    a: View, b: View, da: Tangent | None, db: Tangent | None, pick: ex.Pick
) -> Tangent | None:
    """The tangent of `pick(a).T @ pick(b)`. Tangents take the type of the factor that they meet."""

    def factor(at: Evaluation, view: View) -> View:
        dtype = dtypes.bfloat16 if view.dtype in _FP8 else view.dtype
        return pick(at.emitter.in_sbuf(at.primal(view), dtype))

    def by_stationary(at: Evaluation, t: View) -> View:
        other = factor(at, b)
        return at.emitter.matmul([(t, other)], other.dtype)

    def to_stationary(at: Evaluation, ct: View) -> View:
        e, other = at.emitter, factor(at, b)
        both = e.flat(other), e.flat(e.in_sbuf(ct, other.dtype))
        pairs = []
        for left in range(0, other.columns, PARTITIONS):
            x, y = (e.transpose(views.sliced(each, 1, left, left + PARTITIONS)) for each in both)
            pairs.append((x, y))
        return e.matmul(pairs, other.dtype)

    def by_moving(at: Evaluation, t: View) -> View:
        other = factor(at, a)
        return at.emitter.matmul([(other, t)], other.dtype)

    def to_moving(at: Evaluation, ct: View) -> View:
        other = factor(at, a)
        return at.emitter.matmul([(at.emitter.transpose(other), ct)], other.dtype)

    columns = pick(b).columns
    first = ex.linear(da, columns, by_stationary, to_stationary)
    return ex.summed(first, ex.linear(db, columns, by_moving, to_moving))


@nc_matmul.define_jvp
def _matmul_jvp(d: Linearization, dst: View, stationary: View, moving: View, **given: Any) -> None:
    is_transpose = given["is_transpose"] and dst.columns == stationary.rows
    adds = given["accumulate"] or (given["accumulate"] is None and not is_transpose)
    terms = [d.tangent(dst) if adds else None]
    if is_transpose:
        terms.append(_transposed(d.tangent(stationary), dst.columns))
    else:
        picks: list[ex.Pick] = [lambda view: view]
        if given["perf_mode"] is matmul_perf_mode.double_row:
            picks = [functools.partial(views.sliced, dim=1, start=i, stop=i + 1) for i in (0, 1)]
        for pick in picks:
            tangents = d.tangent(pick(stationary)), d.tangent(pick(moving))
            terms.append(_product_tangent(stationary, moving, *tangents, pick))
    d.assign(dst, ex.summed(*terms))


@instruction(engine.tensor, work=_transpose_work, limits=_transpose_limits)
def nc_transpose(dst: Out, data: In, engine: enums.engine = engine.unknown) -> Findings:
    """Swaps the partitions of `data` with its flattened free dimensions, bit for bit."""
    yield from tile_of(data.columns, data.rows, dst=dst)
    yield from engine_in(engine, "tensor vector")
    if _transposing_engine(dst, data, engine) is enums.engine.tensor:
        if dst.space is not PSUM or data.space is not SBUF:
            yield unsupported(
                f"data is {data} and dst is {dst}; the tensor engine transposes from sbuf to psum"
            )
    elif max(data.rows, data.columns) > _VECTOR_TRANSPOSE_SIDE:
        yield unsupported(
            f"data is {data}, but the vector engine transposes {_VECTOR_TRANSPOSE_SIDE} a side at "
            "most; transpose from sbuf to psum, on the tensor engine"
        )


@nc_transpose.define_jvp
def _transpose_jvp(d: Linearization, dst: View, data: View, **_: object) -> None:
    for to, source in d.as_floats(dst, data) if data.dtype.is_integer else [(dst, data)]:
        if source.shape != data.shape:
            refuse(f"it transposes {source.dtype} values as {data.dtype}", "keep their type")
        d.assign(to, _transposed(d.tangent(source), dst.columns))
