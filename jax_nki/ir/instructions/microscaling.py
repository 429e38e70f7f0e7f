"""The MX formats: packed 8- and 4-bit floats, with a power of two for each group of 32.

A group is one packed element, which holds 4 values, in each of 8 partitions. The 4 rows of scales
for a quadrant of 32 partitions lie in that quadrant.
"""

from typing import Annotated

from jax_nki.ir import dtypes
from jax_nki.ir.chips import PSUM_BYTES, STATIONARY_COLUMNS
from jax_nki.ir.enums import SBUF, engine
from jax_nki.ir.findings import Findings, hazard, invalid, needs_generation, unsupported
from jax_nki.ir.instructions.matmul import contraction_rules, matmul_effects, tiling_rules
from jax_nki.ir.instructions.rules import QUADRANT, dtype_in, tile_of, whole_groups, within
from jax_nki.ir.kinds import Access, Ints, Operand, PsumOut, SbufIn, SbufOut
from jax_nki.ir.spec import Work, instruction
from jax_nki.ir.values import View

# Scales may start inside a quadrant, as DMA operands do.
ScalesIn = Annotated[View, Operand(Access.READ, (SBUF,), dma=True)]
ScalesOut = Annotated[View, Operand(Access.UPDATE, (SBUF,), dma=True)]
_FP8 = (dtypes.float8_e4m3fn_x4, dtypes.float8_e5m2_x4)
_PACKED = (*_FP8, dtypes.float4_e2m1fn_x4)
_GROUP_ROWS = 8


def _data_rules(name: str, data: View, allowed: tuple[dtypes.DType, ...]) -> Findings:
    if data.dtype not in allowed:
        yield invalid(
            f"{name} is {data.dtype} but must be {' or '.join(allowed)}; allocate it so, or "
            "reinterpret it with .view(dtype)"
        )
    yield from whole_groups(_GROUP_ROWS, **{name: data})
    if data.rows % QUADRANT:
        yield unsupported(f"{name} is {data}; pad it to a multiple of {QUADRANT} partitions")


def _scale_rules(name: str, scales: View, data: View) -> Findings:
    quadrant, within_quadrant = divmod(data.rows - 1, QUADRANT)
    rows = quadrant * QUADRANT + within_quadrant // _GROUP_ROWS + 1
    if scales.rows < rows or scales.columns != data.columns:
        yield invalid(
            f"{name} is {scales}, but the scales for {data} lie in {rows} partition(s) of "
            f"{data.columns}; allocate at least that"
        )
    if scales.dtype not in (dtypes.uint8, dtypes.float8_e8m0fnu):
        yield invalid(f"{name} is {scales.dtype}; use float8_e8m0fnu or uint8")
    if scales.first_partition % QUADRANT not in (0, 4, 8, 12):
        yield hazard(
            f"{name} starts at partition {scales.first_partition}; scales are documented only "
            "0, 4, 8 or 12 partitions into a quadrant"
        )


@instruction(engine.vector, work=lambda dst, **_: Work(engine.vector, dst.columns))
def quantize_mx(dst: SbufOut, src: SbufIn, dst_scale: ScalesOut) -> Findings:
    """Packs `src` as MXFP8, scaling each group so that its largest value is below 2**emax."""
    yield needs_generation(4, "quantize_mx")
    yield from _data_rules("dst", dst, _FP8)
    yield from tile_of(dst.rows, 4 * dst.columns, src=src)
    yield from _scale_rules("dst_scale", dst_scale, dst)
    yield from dtype_in((dtypes.float16, dtypes.bfloat16), src=src)


def _matmul_work(dst: View, moving: View, **_: object) -> Work:
    return Work(engine.tensor, max(dst.columns, 64), macs=4 * dst.rows * moving.size)


@instruction(
    engine.tensor,
    work=_matmul_work,
    effects=matmul_effects,
    indirect=("dst", "stationary", "moving", "stationary_scale", "moving_scale"),
)
def nc_matmul_mx(
    dst: PsumOut,
    stationary: SbufIn,
    moving: SbufIn,
    stationary_scale: ScalesIn,
    moving_scale: ScalesIn,
    tile_position: Ints | None = None,
    tile_size: Ints | None = None,
    accumulate: bool | None = None,
) -> Findings:
    """`nc_matmul` on scaled MX data, contracting the partitions and the 4 values of an element."""
    yield needs_generation(4, "nc_matmul_mx")
    pairs = {"stationary": (stationary, stationary_scale), "moving": (moving, moving_scale)}
    for role, (data, scales) in pairs.items():
        yield from _data_rules(role, data, _PACKED)
        yield from _scale_rules(f"{role}_scale", scales, data)
        indices = [
            view.index.source for view in (data, scales) if view.index and view.index.columns
        ]
        if indices and indices != 2 * indices[:1]:
            yield unsupported(f"give {role} and {role}_scale the same .indirect(index), or neither")
    yield from contraction_rules(stationary, moving)
    yield from tile_of(stationary.columns, moving.columns, dst=dst)
    yield from dtype_in((dtypes.float32, dtypes.bfloat16), dst=dst)
    yield from within(1, STATIONARY_COLUMNS, "the width of stationary", stationary.columns)
    if stationary.columns % 2:
        yield unsupported(f"stationary is {stationary}; pad it to an even number of columns")
    widest = PSUM_BYTES // dst.dtype.itemsize
    yield from within(1, widest, "the width of moving", moving.columns)
    yield from tiling_rules(tile_position, tile_size, dst, stationary, moving, splits_columns=False)
