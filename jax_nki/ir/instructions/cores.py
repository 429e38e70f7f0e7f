"""Instructions between the two cores of an LNC2 device."""

from collections.abc import Callable, Sequence
from typing import Any

from jax_nki.ir import enums, views
from jax_nki.ir.chips import PARTITIONS, Target
from jax_nki.ir.derivatives.decomposing import Decomposing
from jax_nki.ir.derivatives.emitter import Emitter
from jax_nki.ir.derivatives.linearization import Linearization
from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import PRIVATE_HBM, SBUF, engine
from jax_nki.ir.findings import Findings, hazard, invalid, unsupported
from jax_nki.ir.instructions.dma import copy_work
from jax_nki.ir.instructions.rules import same_dtype, same_tile, within
from jax_nki.ir.kinds import Axes, DmaIn, DmaOut, RingOp
from jax_nki.ir.spec import Work, instruction
from jax_nki.ir.statements import Instruction
from jax_nki.ir.values import Shape, View


def _barrier_limits(target: Target, cores: Axes, **_: object) -> Findings:
    if target.lnc == 1:
        yield hazard("it is documented only for LNC2; guard it with `if nl.num_programs() > 1`")
    elif sorted(cores) != [0, 1]:
        yield invalid(f"cores is {cores}; pass (0, 1)")


@instruction(
    engine.gpsimd,
    effects=Effect.BARRIER,
    limits=_barrier_limits,
    work=lambda **_: Work(engine.gpsimd),
)
def core_barrier(data: DmaIn, cores: Axes, engine: enums.engine = engine.gpsimd) -> Findings:
    """Waits until the other core has reached its own barrier, and its writes have landed."""
    yield from ()


def _exchange_limits(
    target: Target, send_to_rank: int, recv_from_rank: int, **_: object
) -> Findings:
    if target.lnc == 1:
        yield invalid("there is no other core at LNC1; pass lnc=2 to jax_nki.kernel")
    ranks = send_to_rank, recv_from_rank
    if ranks not in ((0, 0), (1, 1)):
        yield invalid(
            f"send_to_rank and recv_from_rank are {ranks}; pass 1 - nl.program_id(0) for both"
        )


@instruction(engine.dma, effects=Effect.CORE_EXCHANGE, limits=_exchange_limits, work=copy_work)
def sendrecv(
    src: DmaIn,
    dst: DmaOut,
    send_to_rank: int,
    recv_from_rank: int,
    pipe_id: int,
    dma_engine: enums.dma_engine = enums.dma_engine.dma,
) -> Findings:
    """Swaps tiles with the other core. The cores' calls pair up in program order."""
    yield from same_tile(src=src, dst=dst)
    yield from same_dtype(src=src, dst=dst)
    if src.space is not SBUF or dst.space is not SBUF:
        yield unsupported(f"src is {src} and dst is {dst}; put both in sbuf")
    if dma_engine is enums.dma_engine.gpsimd_dma:
        yield from within(1, 256, "with gpsimd_dma, the size of a partition of src", src.columns)


@sendrecv.define_jvp
def _sendrecv_jvp(d: Linearization, src: View, dst: View, **given: Any) -> None:
    def send_back(e: Emitter, cts: Sequence[View], allocate: Callable[[Shape], View]) -> list[View]:
        returned, ranks = allocate(src.shape), (given["send_to_rank"], given["recv_from_rank"])
        e.emit("sendrecv", cts[0], returned, *ranks, 0)
        return [returned]

    d.communicate([[src]], [dst], send_back)


@instruction(engine.dma, effects=Effect.CORE_EXCHANGE, limits=_exchange_limits, work=copy_work)
def sendrecv_compute(
    src: DmaIn, dst: DmaOut, send_to_rank: int, recv_from_rank: int, reduce_op: RingOp
) -> Findings:
    """`dst = reduce_op(src, the other core's src)`, in float32."""
    yield from same_tile(src=src, dst=dst)
    yield from same_dtype(src=src, dst=dst)
    if src.space is not dst.space or src.space not in (SBUF, PRIVATE_HBM):
        yield unsupported(
            f"src is {src} and dst is {dst}; put both in sbuf, or both in private_hbm"
        )


@sendrecv_compute.define_decomposition
def _as_sendrecv(at: Decomposing, call: Instruction) -> bool:
    e, given, src, dst = at.emitter, call.arguments, call.view("src"), call.view("dst")
    for top in range(0, src.rows, PARTITIONS):
        own = e.duplicate(views.row_range(src, top, top + PARTITIONS))
        other = e.allocate(own.shape, own.dtype)
        e.emit("sendrecv", own, other, given["send_to_rank"], given["recv_from_rank"], 0)
        e.copy(
            views.row_range(dst, top, top + PARTITIONS),
            e.binary(str(given["reduce_op"]), own, other),
        )
    return True
