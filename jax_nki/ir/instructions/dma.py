"""Instructions of the DMA engines."""

from __future__ import annotations

from jax_nki.ir import enums
from jax_nki.ir.enums import SBUF, engine
from jax_nki.ir.findings import Findings, forbidden, hazard, meaningless, needs_generation
from jax_nki.ir.instructions.rules import same_dtype, same_size
from jax_nki.ir.kinds import DgeMode, DmaIn, DmaOut, Engine, Int, Ints, Name, OobMode
from jax_nki.ir.spec import Arguments, Work, instruction
from jax_nki.ir.values import View

TRANSPOSE_AXES = {2: (1, 0), 3: (2, 1, 0), 4: (3, 1, 2, 0)}


def dma_work(*views: View) -> Work:
    hbm_bytes = sum(view.nbytes for view in views if not view.tensor.on_chip)
    return Work(engine.dma, dma_bytes=max(view.nbytes for view in views), hbm_bytes=hbm_bytes)


def _copy_work(arguments: Arguments) -> Work:
    return dma_work(arguments["dst"], arguments["src"])


def may_skip(arguments: Arguments) -> bool:
    return arguments.get("oob_mode") is enums.oob_mode.skip


def priority_rules(priority: int | None) -> Findings:
    if priority is not None:
        yield needs_generation(4, "priority=")
        if not 0 <= priority <= 3:
            yield forbidden(f"priority is {priority}; use 0 to 3")


def _descriptor_rules(mode: enums.dge_mode, *views: View) -> Findings:
    if mode is enums.dge_mode.hwdge:
        yield needs_generation(3, "dge_mode.hwdge")
    if mode is enums.dge_mode.none and any(view.index is not None for view in views):
        yield forbidden("dge_mode.none cannot serve a run-time address; leave out dge_mode")


@instruction(engine.dma, work=_copy_work, keeps=may_skip)
def dma_copy(
    dst: DmaOut,
    src: DmaIn,
    priority: Int | None = None,
    oob_mode: OobMode = enums.oob_mode.error,
    dge_mode: DgeMode = enums.dge_mode.unknown,
    engine: Engine = engine.unknown,
    name: Name | None = None,
) -> Findings:
    """Copies `src` to `dst` in element order, casting through float32 if their dtypes differ."""
    yield from same_size(dst=dst, src=src)
    yield from priority_rules(priority)
    yield from _descriptor_rules(dge_mode, dst, src)


@instruction(engine.dma, work=_copy_work, keeps=may_skip)
def dma_transpose(
    dst: DmaOut,
    src: DmaIn,
    axes: Ints | None = None,
    priority: Int | None = None,
    dge_mode: DgeMode = enums.dge_mode.unknown,
    oob_mode: OobMode = enums.oob_mode.error,
    name: Name | None = None,
) -> Findings:
    """Copies `src` to `dst` with its first and last dimensions swapped."""
    order = TRANSPOSE_AXES.get(len(src.shape))
    if order is None or axes not in (None, order):
        yield meaningless(
            f"src is {src} and axes is {axes}; the choices are "
            + ", ".join(map(str, TRANSPOSE_AXES.values()))
        )
    elif (dst.rows, dst.size) != (src.shape[-1], src.size):
        wanted = [src.shape[axis] for axis in order]
        yield meaningless(f"src is {src} and dst is {dst}; give dst the shape {wanted}")
    if dst.space is not SBUF:
        yield forbidden(f"dst is {dst}; transpose into sbuf, then copy from there")
    if oob_mode is enums.oob_mode.skip and src.index is not None and src.index.per_row:
        yield hazard("oob_mode.skip on a gathering transpose has hung devices; clamp the indices")
    yield from same_dtype(dst=dst, src=src)
    yield from priority_rules(priority)
    yield from _descriptor_rules(dge_mode, dst, src)
