"""Instructions that rearrange a tile's elements on the chip, bit for bit."""

from __future__ import annotations

from jax_nki.ir import dtypes
from jax_nki.ir.chips import partition_alignment
from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import engine
from jax_nki.ir.findings import Findings, forbidden, hazard, meaningless
from jax_nki.ir.instructions.rules import (
    GPSIMD_PARTITIONS,
    QUADRANT,
    dtype_in,
    same_dtype,
    same_tile,
    tile_of,
    whole_groups,
    within,
)
from jax_nki.ir.kinds import In, Int, Ints, Name, Out, SbufIn, SbufOut
from jax_nki.ir.spec import instruction

_KEEP = 255


@instruction(engine.gpsimd)
def nc_n_gather(dst: SbufOut, data: SbufIn, indices: SbufIn, name: Name | None = None) -> Findings:
    """`dst[p, i] = data[p, indices[p, i]]`, with the free dimensions flattened."""
    yield from same_tile(dst=dst, indices=indices)
    yield from tile_of(dst.rows, data.columns, data=data)
    yield from same_dtype(dst=dst, data=data)
    yield from dtype_in((dtypes.uint32,), indices=indices)


@instruction(engine.gpsimd)
def local_gather(
    dst: SbufOut,
    src_buffer: SbufIn,
    index: SbufIn,
    num_elem_per_idx: Int = 1,
    num_valid_indices: Int | None = None,
    name: Name | None = None,
) -> Findings:
    """Gathers runs of elements. Each 16 partitions share their indices, read column by column."""
    yield from whole_groups(GPSIMD_PARTITIONS, src_buffer=src_buffer)
    yield from tile_of(src_buffer.rows, index.columns, index=index)
    yield from tile_of(src_buffer.rows, dst.columns, dst=dst)
    held = index.columns * GPSIMD_PARTITIONS
    count = held if num_valid_indices is None else num_valid_indices
    if not 1 <= count <= held:
        yield meaningless(f"num_valid_indices is {count}, but index is {index}; use 1 to {held}")
    if count * num_elem_per_idx != dst.columns:
        # AWS's compiler then takes the length of a run from dst.
        yield (meaningless if dst.columns % count else hazard)(
            f"{count} indices of {num_elem_per_idx} element(s) do not fill dst, which is {dst}; "
            "make num_valid_indices * num_elem_per_idx its width"
        )
    if num_elem_per_idx not in (1, 2, 4, 8, 16, 32):
        yield forbidden(f"num_elem_per_idx is {num_elem_per_idx}; use a power of 2, up to 32")
    yield from within(1, 4096, "the number of indices", count)
    yield from same_dtype(dst=dst, src_buffer=src_buffer)
    yield from dtype_in((dtypes.uint16,), index=index)


def _shuffle_effects(shuffle_mask: Ints, **_: object) -> Effect:
    return Effect.PARTIAL_WRITE if _KEEP in shuffle_mask else Effect.NONE


@instruction(engine.vector, effects=_shuffle_effects)
def nc_stream_shuffle(dst: Out, src: In, shuffle_mask: Ints, name: Name | None = None) -> Findings:
    """Within each 32 partitions, `dst[i] = src[shuffle_mask[i]]`; 255 leaves `dst[i]` alone."""
    if len(shuffle_mask) != QUADRANT or not set(shuffle_mask) <= {*range(QUADRANT), _KEEP}:
        yield meaningless(
            f"shuffle_mask is {list(shuffle_mask)}; give {QUADRANT} entries, each from 0 to "
            f"{QUADRANT - 1} or {_KEEP}"
        )
    yield from tile_of(dst.rows, src.columns, dst=dst)
    yield from same_dtype(dst=dst, src=src)
    rows = max(dst.rows, src.rows)
    alignment = partition_alignment(rows)
    for role, view in (("dst", dst), ("src", src)):
        if view.first_partition % alignment:
            yield forbidden(
                f"{role} starts at partition {view.first_partition}, but a shuffle over {rows} "
                f"partitions starts at a multiple of {alignment}; move it with nisa.dma_copy"
            )
