"""Instructions that find the largest values of a tile, or the positions of given ones."""

from jax_nki.ir import dtypes
from jax_nki.ir.derivatives import expressions as ex
from jax_nki.ir.derivatives.emitter import Emitter
from jax_nki.ir.derivatives.expressions import Evaluation, Value, combine
from jax_nki.ir.derivatives.linearization import Linearization
from jax_nki.ir.enums import engine
from jax_nki.ir.findings import Findings, invalid, needs_generation, unsupported
from jax_nki.ir.instructions import rules
from jax_nki.ir.kinds import In, Out, SbufIn, SbufInOut, SbufOut
from jax_nki.ir.spec import Work, instruction
from jax_nki.ir.values import View

_POSITIONS = (dtypes.uint16, dtypes.uint32)
_SEARCHABLE = (dtypes.float32, dtypes.int32)


def _search_rules(name: str, view: View) -> Findings:
    if view.columns < 8:
        yield invalid(f"{name} is {view}; pad it to 8 elements a partition")
    yield from rules.within(8, 16384, f"the size of a partition of {name}", view.columns)


@instruction(engine.vector)
def max8(dst: Out, src: In) -> Findings:
    """The 8 largest values of each partition, in descending order."""
    yield from rules.tile_of(src.rows, 8, dst=dst)
    yield from _search_rules("src", src)


@max8.define_jvp
def _max8_jvp(d: Linearization, dst: View, src: View, **_: object) -> None:
    def find_positions(e: Emitter, x: View) -> View:
        x, largest = e.operand(x), e.allocate((src.rows, 8), x.dtype)
        positions = e.allocate(largest.shape, dtypes.uint32)
        e.emit("max8", largest, x)
        e.emit("nc_find_index8", positions, x, largest)
        return positions

    d.assign(dst, ex.gathered(d.tangent(src), Value.of(src).map(find_positions, columns=8)))


@instruction(engine.vector)
def nc_find_index8(dst: Out, data: In, vals: In) -> Findings:
    """Where each of 8 values first occurs, or all ones. Repeats take later occurrences."""
    yield from rules.tile_of(data.rows, 8, dst=dst, vals=vals)
    yield from _search_rules("data", data)
    yield from rules.dtype_in(_POSITIONS, dst=dst)


@instruction(engine.vector)
def nc_match_replace8(
    dst: Out, data: In, vals: In, imm: float, dst_idx: Out | None = None
) -> Findings:
    """`data`, with the first occurrence of each of 8 values, last to first, replaced by `imm`."""
    yield from rules.same_tile(dst=dst, data=data)
    yield from rules.tile_of(data.rows, 8, vals=vals, dst_idx=dst_idx)
    yield from _search_rules("data", data)
    yield from rules.dtype_in(_POSITIONS, dst_idx=dst_idx)


@nc_match_replace8.define_jvp
def _match_replace_jvp(d: Linearization, dst: View, data: View, vals: View, **_: object) -> None:
    def replaced_by(fill: float) -> Value:
        def replace(at: Evaluation) -> View:
            e = at.emitter
            operands = e.operand(at.primal(data)), e.operand(at.primal(vals))
            result = e.allocate((dst.rows, dst.columns))
            e.emit("nc_match_replace8", result, *operands, fill)
            return result

        return Value(dst.rows, dst.columns, replace)

    is_kept = combine("equal", replaced_by(-3e38), replaced_by(-2e38))
    d.assign(dst, ex.selected(d.tangent(data), is_kept))


@instruction(
    engine.gpsimd, work=lambda n, val_dst, **_: Work(engine.gpsimd, 4 * n + val_dst.columns)
)
def topk(
    val_dst: SbufInOut, idx_dst: SbufInOut, src: SbufIn, n: int, sorted: bool = False
) -> Findings:
    """The `k` largest of `n` values in each 16 partitions, and their positions.

    `k` is the width of `val_dst`. Value or result `j` is in partition `j % 16`, column `j // 16`.
    """
    yield needs_generation(3, "topk")
    k = val_dst.columns
    yield from rules.tile_of(src.rows, k, val_dst=val_dst, idx_dst=idx_dst)
    yield from rules.whole_groups(rules.GPSIMD_PARTITIONS, src=src)
    if not k <= n <= (held := src.columns * rules.GPSIMD_PARTITIONS):
        yield invalid(
            f"n is {n}; it must be from {k}, the width of val_dst, to {held}, what "
            f"{rules.GPSIMD_PARTITIONS} partitions of src hold"
        )
    yield from rules.within(8, 65535, "n", n)
    yield from rules.within(1, 8192 if sorted else 16384, "the width of val_dst", k)
    yield from rules.dtype_in((dtypes.bfloat16,), val_dst=val_dst, src=src)
    yield from rules.dtype_in((dtypes.uint32,), idx_dst=idx_dst)


@instruction(engine.gpsimd)
def nonzero_with_count(
    dst: SbufInOut, src: SbufIn, index_offset: int = 0, padding_val: int = -1
) -> Findings:
    """In every 16th partition: the positions of the nonzero elements, padding, and their count."""
    yield needs_generation(3, "nonzero_with_count")
    yield from rules.tile_of(src.rows, src.columns + 1, dst=dst)
    yield from rules.dtype_in(_SEARCHABLE, src=src)
    yield from rules.dtype_in((dtypes.int32,), dst=dst)
    yield from rules.within(-(2**31), 2**31 - 1, "index_offset", index_offset)
    yield from rules.within(-(2**31), 2**31 - 1, "padding_val", padding_val)


@instruction(engine.gpsimd)
def sequence_bounds(dst: SbufOut, segment_ids: SbufIn) -> Findings:
    """Where each element's run of equal ids starts, then where it ends; id 0 gives `n` and -1."""
    yield from rules.tile_of(segment_ids.rows, 2 * segment_ids.columns, dst=dst)
    yield from rules.dtype_in(_SEARCHABLE, dst=dst, segment_ids=segment_ids)
    if segment_ids.rows != 1:
        yield unsupported(f"segment_ids is {segment_ids}; pass one partition at a time")
