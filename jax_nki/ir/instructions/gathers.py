"""Instructions that rearrange a tile's elements on the chip, bit for bit."""

from jax_nki.ir import dtypes
from jax_nki.ir.chips import partition_alignment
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
