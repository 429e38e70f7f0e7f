"""Instructions between the two cores of an LNC2 device."""

from jax_nki.ir import enums
from jax_nki.ir.chips import Target
from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import PRIVATE_HBM, SBUF, engine
from jax_nki.ir.findings import Findings, hazard, invalid, unsupported
from jax_nki.ir.instructions.dma import copy_work
from jax_nki.ir.instructions.rules import same_dtype, same_tile, within
from jax_nki.ir.kinds import Axes, DmaIn, DmaOut, RingOp
from jax_nki.ir.spec import Work, instruction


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
