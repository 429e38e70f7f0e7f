"""Instructions that rearrange a tile's elements on the chip, bit for bit."""

from typing import Any

from jax_nki.ir import dtypes
from jax_nki.ir.chips import partition_alignment
from jax_nki.ir.derivatives import calculus
from jax_nki.ir.derivatives import expressions as ex
from jax_nki.ir.derivatives.calculus import Dual
from jax_nki.ir.derivatives.emitter import Emitter
from jax_nki.ir.derivatives.expressions import Evaluation, Value
from jax_nki.ir.derivatives.linearization import Linearization
from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import engine
from jax_nki.ir.findings import Findings, hazard, invalid, unsupported
from jax_nki.ir.instructions import rules
from jax_nki.ir.kinds import In, Ints, Out, SbufIn, SbufOut
from jax_nki.ir.spec import Work, instruction
from jax_nki.ir.values import View

_KEEP = 255


@instruction(engine.gpsimd)
def nc_n_gather(dst: SbufOut, data: SbufIn, indices: SbufIn) -> Findings:
    """`dst[p, i] = data[p, indices[p, i]]`, with the free dimensions flattened."""
    yield from rules.same_tile(dst=dst, indices=indices)
    yield from rules.tile_of(dst.rows, data.columns, data=data)
    yield from rules.same_dtype(dst=dst, data=data)
    yield from rules.dtype_in((dtypes.uint32,), indices=indices)


@nc_n_gather.define_jvp
def _gather_jvp(d: Linearization, dst: View, data: View, indices: View, **_: object) -> None:
    d.assign(dst, ex.gathered(d.tangent(data), d.read(indices).tile))


def _local_gather_work(dst: View, num_elem_per_idx: int, **_: object) -> Work:
    # AWS's formula divides by this factor. That would make longer runs slower, and its text says
    # that they are faster, so the factor is taken as the cycles for each element.
    run = num_elem_per_idx
    factor = (28 + 4 * run) / (4 * run) / min(4 / dst.dtype.itemsize, run)
    return Work(engine.gpsimd, dst.columns * factor)


@instruction(engine.gpsimd, work=_local_gather_work)
def local_gather(
    dst: SbufOut,
    src_buffer: SbufIn,
    index: SbufIn,
    num_elem_per_idx: int = 1,
    num_valid_indices: int | None = None,
) -> Findings:
    """Gathers runs of elements. Each 16 partitions share their indices, read column by column."""
    yield from rules.whole_groups(rules.GPSIMD_PARTITIONS, src_buffer=src_buffer)
    yield from rules.tile_of(src_buffer.rows, index.columns, index=index)
    yield from rules.tile_of(src_buffer.rows, dst.columns, dst=dst)
    held = index.columns * rules.GPSIMD_PARTITIONS
    count = held if num_valid_indices is None else num_valid_indices
    if not 1 <= count <= held:
        yield invalid(f"num_valid_indices is {count}, but index is {index}; use 1 to {held}")
    if count * num_elem_per_idx != dst.columns:
        # AWS's compiler then takes the length of a run from dst.
        yield (invalid if dst.columns % count else hazard)(
            f"{count} indices of {num_elem_per_idx} element(s) do not fill dst, which is {dst}; "
            "make num_valid_indices * num_elem_per_idx its width"
        )
    if num_elem_per_idx not in (1, 2, 4, 8, 16, 32):
        yield unsupported(f"num_elem_per_idx is {num_elem_per_idx}; use a power of 2, up to 32")
    yield from rules.within(1, 4096, "the number of indices", count)
    yield from rules.same_dtype(dst=dst, src_buffer=src_buffer)
    yield from rules.dtype_in((dtypes.uint16,), index=index)


@local_gather.define_jvp
def _local_gather_jvp(
    d: Linearization, dst: View, src_buffer: View, index: View, **given: Any
) -> None:
    def find_positions(e: Emitter, indices: View) -> View:
        numbers = e.iota(dst.rows, src_buffer.columns, dtypes.uint32)
        positions = e.allocate(dst.shape, dtypes.uint32)
        e.emit("local_gather", positions, numbers, e.in_sbuf(indices), **given | {"name": None})
        return positions

    positions = d.read(index).tile.map(find_positions, columns=dst.columns)
    d.assign(dst, ex.gathered(d.tangent(src_buffer), positions))


def _shuffle_effects(shuffle_mask: Ints, **_: object) -> Effect:
    return Effect.PARTIAL_WRITE if _KEEP in shuffle_mask else Effect.NONE


@instruction(engine.vector, effects=_shuffle_effects)
def nc_stream_shuffle(dst: Out, src: In, shuffle_mask: Ints) -> Findings:
    """Within each 32 partitions, `dst[i] = src[shuffle_mask[i]]`; 255 leaves `dst[i]` alone."""
    entries = {*range(rules.QUADRANT), _KEEP}
    if len(shuffle_mask) != rules.QUADRANT or not set(shuffle_mask) <= entries:
        yield invalid(
            f"shuffle_mask is {list(shuffle_mask)}; give {rules.QUADRANT} entries, each from 0 to "
            f"{rules.QUADRANT - 1} or {_KEEP}"
        )
    yield from rules.tile_of(dst.rows, src.columns, dst=dst)
    yield from rules.same_dtype(dst=dst, src=src)
    rows = max(dst.rows, src.rows)
    alignment = partition_alignment(rows)
    for role, view in (("dst", dst), ("src", src)):
        if view.first_partition % alignment:
            yield unsupported(
                f"{role} starts at partition {view.first_partition}, but a shuffle over {rows} "
                f"partitions starts at a multiple of {alignment}; move it with nisa.dma_copy"
            )


@nc_stream_shuffle.define_jvp
def _shuffle_jvp(d: Linearization, dst: View, src: View, shuffle_mask: Ints, **_: object) -> None:
    def shuffle(e: Emitter, x: View) -> View:
        x, result = e.in_sbuf(x), e.full((dst.rows, x.columns), 0.0, x.dtype)
        e.emit("nc_stream_shuffle", result, x, shuffle_mask)
        return result

    def find_matrix(at: Evaluation) -> View:
        """The shuffle as a matrix, which is what it makes of the identity."""
        e, rows = at.emitter, -(-max(dst.rows, src.rows) // rules.QUADRANT) * rules.QUADRANT
        identity = e.full((rows, src.rows), 1.0)
        e.emit("affine_select", identity, ((-1, src.rows),), 1, identity, 0.0)
        return shuffle(e, identity)

    matrix = Value(dst.rows, src.rows, find_matrix)
    moved = ex.linear(
        d.tangent(src),
        dst.columns,
        lambda at, t: shuffle(at.emitter, t),
        lambda at, ct: at.emitter.matmul([(at.view(matrix), ct)], dtypes.float32),
    )
    is_kept = 1 - calculus.reduce("add", Dual(matrix)).tile
    mask = is_kept.map(lambda e, x: e.spread(x, dst.columns), columns=dst.columns)
    d.assign(
        dst, ex.summed(moved, ex.selected(d.tangent(dst), mask) if _KEEP in shuffle_mask else None)
    )
