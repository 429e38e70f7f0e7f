"""Instructions of the DMA engines."""

from collections.abc import Sequence
from typing import Annotated, Any

from jax_nki.ir import dtypes, enums, findings, views
from jax_nki.ir.chips import PARTITIONS
from jax_nki.ir.derivatives import expressions as ex
from jax_nki.ir.derivatives.expressions import Evaluation, Tangent, Value
from jax_nki.ir.derivatives.linearization import Linearization, refuse
from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import SBUF, engine
from jax_nki.ir.findings import Findings, doubtful, hazard, invalid, needs_generation, unsupported
from jax_nki.ir.instructions import rules
from jax_nki.ir.kinds import DMA_IN, DmaIn, DmaOut, Ints, Many, OneOf, number
from jax_nki.ir.operators import Operator
from jax_nki.ir.spec import Work, instruction
from jax_nki.ir.values import View, is_row_major

TRANSPOSE_AXES = {2: (1, 0), 3: (2, 1, 0), 4: (3, 1, 2, 0)}
_DGE_PARTITIONS = 16
_LONGEST_SPAN = 1 << 32


def _dma_work(*views: View) -> Work:
    hbm_bytes = sum(view.nbytes for view in views if not view.tensor.on_chip)
    return Work(engine.dma, dma_bytes=max(view.nbytes for view in views), hbm_bytes=hbm_bytes)


def copy_work(dst: View, src: View, **_: object) -> Work:
    return _dma_work(dst, src)


def _skip_effects(oob_mode: enums.oob_mode, **_: object) -> Effect:
    return Effect.SKIPS_OUT_OF_BOUNDS if oob_mode is enums.oob_mode.skip else Effect.NONE


def priority_rules(priority: int | None) -> Findings:
    if priority is not None:
        yield needs_generation(4, "priority=")
        if not 0 <= priority <= 3:
            yield unsupported(f"priority is {priority}; use 0 to 3")


def _descriptor_rules(mode: enums.dge_mode, *views: View) -> Findings:
    if mode is enums.dge_mode.hwdge:
        yield needs_generation(3, "dge_mode.hwdge")
        if any(view.has_index_per_row for view in views):
            yield unsupported("dge_mode.hwdge cannot serve a vector_offset; use dge_mode.swdge")
    if mode is enums.dge_mode.none and any(view.index is not None for view in views):
        yield unsupported("dge_mode.none cannot serve a run-time address; leave out dge_mode")
    for view in views:
        yield from _span_rules(view)


def _span_rules(view: View) -> Findings:
    """AWS has confirmed the fault for partitions from 64 up. Third parties avoid it for all."""
    span = min(view.rows, PARTITIONS) * abs(view.strides[0]) * view.dtype.itemsize
    if span >= _LONGEST_SPAN and view.rows > 1 and not view.has_index_per_row:
        yield (unsupported if view.rows > PARTITIONS // 2 else hazard)(
            f"the rows of {view} span {span / 2**30:.1f} GiB, and from 4 GiB the chip gives some "
            "partitions an address that is 4 GiB too low; copy fewer rows at a time"
        )


def _partition_count_rules(mode: enums.dge_mode, dst: View, src: View) -> Findings:
    """AWS's library states this rule, but its reference does not."""
    rows = (src if src.tensor.on_chip else dst).rows
    is_awkward = rows > 1 and rows % _DGE_PARTITIONS
    if is_awkward and mode is not enums.dge_mode.swdge:
        yield doubtful(
            f"a run-time address over {rows} partitions, neither 1 nor a multiple of "
            f"{_DGE_PARTITIONS}, may not compile; pass dge_mode=nisa.dge_mode.swdge"
        )


def _batched_gather_rules(dst: View, src: View) -> Findings:
    """Checks a copy that takes more than one column of its `vector_offset`."""
    for view in (dst, src):
        index = view.index.source if view.index and view.index.per_row else None
        if not isinstance(index, View) or view.rows <= index.rows:
            continue
        subject = f"a vector_offset of several columns, {index},"
        if view is dst:
            yield unsupported(f"{subject} can only gather; scatter one column at a time")
        if index.rows != PARTITIONS:
            yield unsupported(f"{subject} needs all {PARTITIONS} partitions; pad it")
        if dst.dtype is not src.dtype:
            yield unsupported(f"{subject} cannot cast {src.dtype} to {dst.dtype}; cast afterwards")
        for name, each in (("dst", dst), ("src", src)):
            if not is_row_major(each.shape[1:], each.strides[1:]):
                yield unsupported(
                    f"{subject} needs contiguous rows, but {name} has the strides "
                    f"{each.strides}; gather whole rows into a tile of their own"
                )


@instruction(engine.dma, work=copy_work, effects=_skip_effects)
def dma_copy(
    dst: DmaOut,
    src: DmaIn,
    priority: int | None = None,
    oob_mode: enums.oob_mode = enums.oob_mode.error,
    dge_mode: enums.dge_mode = enums.dge_mode.unknown,
    engine: enums.engine = engine.unknown,
    *,
    dma_engines: int | None = None,
) -> Findings:
    """Copies `src` to `dst` in element order, casting through float32 if their dtypes differ."""
    yield from rules.same_size(dst=dst, src=src)
    yield from rules.castable(dst, src)
    yield from priority_rules(priority)
    yield from _descriptor_rules(dge_mode, dst, src)
    if dst.index or src.index:
        yield from _partition_count_rules(dge_mode, dst, src)
        yield from _batched_gather_rules(dst, src)
    if dge_mode is enums.dge_mode.hwdge:
        yield from rules.engine_in(engine, "sync scalar")
        if dst.dtype is not src.dtype:
            yield unsupported(
                f"dge_mode.hwdge cannot cast {src.dtype} to {dst.dtype}; leave it out"
            )
    elif engine is not enums.engine.unknown:
        yield unsupported(f"engine is {engine.name}, which goes with dge_mode.hwdge; leave it out")
    if dma_engines is not None:
        yield findings.needs_nki_08("dma_copy(dma_engines=)")


def _assign_moved(
    d: Linearization, dst: View, src: View, moved: Tangent | None, oob_mode: enums.oob_mode
) -> None:
    """Assigns what a DMA moved. Where it skipped a row of `src`, `dst` keeps its own tangent."""
    if oob_mode is enums.oob_mode.skip and src.index is not None:
        if dst.index is not None or not dst.tensor.on_chip:
            refuse("it skips rows of src on the way to HBM, or to an offset", "load a tile first")

        def find_skipped(at: Evaluation) -> View:
            e, source = at.emitter, at.primal(src)
            low, high = (e.full(dst.shape, fill, src.dtype) for fill in (1.0, 2.0))
            for tile in (low, high):
                e.copy(tile, source, skips=True)
            return e.binary("less", low, high)

        moved = ex.summed(
            moved, ex.selected(d.tangent(dst), Value(dst.rows, dst.columns, find_skipped))
        )
    d.assign(dst, moved)


@dma_copy.define_jvp
def _copy_jvp(
    d: Linearization, dst: View, src: View, oob_mode: enums.oob_mode, **_: object
) -> None:
    for to, source in d.as_floats(dst, src):
        moved = d.tangent(source)
        if source.index is not None and to.tensor.on_chip:  # It may be added to the tile's own.
            moved = ex.linear(moved, to.columns, *[_shaped_like(to)] * 2)
        _assign_moved(d, to, source, moved, oob_mode)


def _shaped_like(view: View) -> ex.Linear:
    return lambda at, x: at.emitter.shaped(x, view.shape)


def _narrow_transpose_rules(src: View, how: str) -> Findings:
    if src.dtype.itemsize != 2:
        yield unsupported(f"src is {src.dtype}, but {how} moves 2-byte elements; use nc_transpose")
    if src.rows * (src.shape[-2] if len(src.shape) > 2 else 1) % 16:
        yield unsupported(f"src is {src}, but {how} moves 16 rows at a time; pad it")


def _gathering_transpose_rules(src: View, index: View) -> Findings:
    yield needs_generation(3, "a transpose with a vector_offset")
    yield from _narrow_transpose_rules(src, "a gathering transpose")
    if len(src.shape) == 4 and 1 not in src.shape[1:3]:
        yield unsupported(f"src is {src}; one of its middle dimensions must have size 1")
    if index.rows % 16 or (index.columns > 1 and index.rows != 128):
        yield unsupported(
            f"the vector_offset is {index}; give it a multiple of 16 partitions, and all 128 if "
            "it has several columns"
        )
    yield from rules.dtype_in((dtypes.uint32,), vector_offset=index)


@instruction(engine.dma, work=copy_work, effects=_skip_effects)
def dma_transpose(
    dst: DmaOut,
    src: DmaIn,
    axes: Ints | None = None,
    priority: int | None = None,
    dge_mode: enums.dge_mode = enums.dge_mode.unknown,
    oob_mode: enums.oob_mode = enums.oob_mode.error,
) -> Findings:
    """Copies `src` to `dst` with its first and last dimensions swapped."""
    order = TRANSPOSE_AXES.get(len(src.shape))
    if order is None or axes not in (None, order):
        yield invalid(
            f"src is {src} and axes is {axes}; the choices are "
            + ", ".join(map(str, TRANSPOSE_AXES.values()))
        )
    elif (dst.rows, dst.size) != (src.shape[-1], src.size):
        wanted = [src.shape[axis] for axis in order]
        yield invalid(f"src is {src} and dst is {dst}; give dst the shape {wanted}")
    if dst.space is not SBUF:
        yield unsupported(f"dst is {dst}; transpose into sbuf, then copy from there")
    if src.index is not None and src.index.per_row:
        assert isinstance(src.index.source, View)
        yield from _gathering_transpose_rules(src, src.index.source)
        if oob_mode is enums.oob_mode.skip:
            yield hazard("oob_mode.skip on a gathering transpose has hung devices; clamp instead")
    elif dge_mode is enums.dge_mode.hwdge:
        yield from _narrow_transpose_rules(src, "dge_mode.hwdge")
        if 16 % src.rows:
            yield unsupported(
                f"src is {src}, but dge_mode.hwdge takes 1, 2, 4, 8 or 16 rows; split it"
            )
    elif dge_mode is not enums.dge_mode.unknown:
        yield hazard(f"dge_mode.{dge_mode.name} is not documented for this transpose; leave it out")
    yield from rules.same_dtype(dst=dst, src=src)
    yield from priority_rules(priority)
    yield from _descriptor_rules(dge_mode, dst, src)


@dma_transpose.define_jvp
def _transpose_jvp(d: Linearization, dst: View, src: View, **given: Any) -> None:
    if given["oob_mode"] is enums.oob_mode.skip and src.index is not None and d.varying(dst):
        refuse("it skips rows into a tile that has a derivative", "clear the tile first")
    between = src.shape[1:-1]
    shape = (dst.rows, *between, src.rows)

    def swapping(first: int, last: int) -> ex.Linear:
        def swap(at: Evaluation, x: View) -> View:
            e = at.emitter
            x = e.shaped(x, (first, *between, last))
            result = e.allocate((last, *between, first), x.dtype)
            e.emit("dma_transpose", result, x)
            return result

        return swap

    def place(top: int) -> ex.Pick:
        def pick(tile: View) -> View:
            whole = views.reshaped(tile, shape)
            assert whole is not None
            return views.sliced(whole, len(shape) - 1, top, top + PARTITIONS)

        return pick

    parts = []
    for top, rows in views.row_tiles(src):  # A cotangent must fit the partitions too.
        there, back = swapping(rows.rows, dst.rows), swapping(dst.rows, rows.rows)
        parts.append((ex.linear(d.tangent(rows), rows.size // dst.rows, there, back), place(top)))
    d.assign(dst, parts[0][0] if len(parts) == 1 else ex.assembled(parts, dst.columns))


@instruction(engine.dma, work=lambda dst, srcs, **_: _dma_work(dst, *srcs), effects=_skip_effects)
def dma_compute(
    dst: DmaOut,
    srcs: Annotated[tuple[View, ...], Many(DMA_IN)],
    reduce_op: Annotated[Operator, OneOf({Operator("add")})],
    scales: Annotated[tuple[float, ...], Many(number)] | None = None,
    unique_indices: bool = True,
    oob_mode: enums.oob_mode = enums.oob_mode.error,
) -> Findings:
    """`dst = sum(srcs)`, in float32. With a `vector_offset`, it adds into the rows of `dst`."""
    if not srcs or (scales is not None and len(scales) != len(srcs)):
        yield invalid(f"srcs has {len(srcs)} tensor(s) and scales is {scales}; pair them up")
    yield from rules.same_size(dst=dst, **{f"srcs[{i}]": src for i, src in enumerate(srcs)})
    yield from rules.within(1, 16, "the number of srcs", len(srcs))
    if any(scale != 1 for scale in scales or ()):
        yield unsupported(f"scales is {scales}, but must be all 1; scale with nisa.tensor_scalar")
    views = (dst, *srcs)
    for view in views:
        yield from _span_rules(view)
    if any(view.run_time_dims for view in views):
        if len(srcs) > 1:
            yield unsupported("with a run-time stride or count it takes one source; add in a tile")
    elif any(view.has_index_per_row for view in views):
        if len(srcs) != 2 or dst not in srcs:
            yield unsupported("with a vector_offset it adds into dst; pass srcs=[dst, one other]")
        if not unique_indices:
            yield unsupported("unique_indices is False; add repeated rows in separate calls")
    elif any(view.index is not None for view in views):
        yield hazard("a scalar_offset is not documented here; copy that tensor with dma_copy first")
    elif oob_mode is enums.oob_mode.skip:
        yield unsupported("oob_mode.skip needs a vector_offset; leave it out")


@dma_compute.define_jvp
def _compute_jvp(d: Linearization, dst: View, srcs: Sequence[View], **_: object) -> None:
    def add(at: Evaluation, *xs: View) -> View:
        total = at.emitter.buffer(dst.shape)
        at.emitter.emit("dma_compute", total, xs, Operator("add"))
        return total

    # A source that is repeated gets two leaves, since only a DMA can add its cotangents.
    terms = [Tangent(t.columns, of=t.of) for t in map(d.tangent, srcs) if t is not None]
    total = Tangent(
        max(each.columns for each in terms), terms, add, lambda _, ct: [ct] * len(terms)
    )
    d.assign(dst, total)
