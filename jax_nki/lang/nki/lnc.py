"""`nki.lnc`: where NKI 0.8 keeps the instructions between the two cores of a device.

They are recorded as the instructions of the same names in `nki.isa`, which have no `priority`.
"""

from jax_nki.ir import enums
from jax_nki.ir.findings import needs_nki_08
from jax_nki.ir.instructions import cores, dma
from jax_nki.lang.calls import NkiInstruction, missing_name_handler, recording
from jax_nki.lang.nki import isa
from jax_nki.lang.operations import Operation
from jax_nki.lang.recorder import current
from jax_nki.lang.tensor import NkiTensor

__all__ = ["core_barrier", "sendrecv", "sendrecv_compute"]


def _use(priority: int | None = None) -> None:
    for finding in (needs_nki_08("nki.lnc"), *dma.priority_rules(priority)):
        current().report(finding)


core_barrier = recording(cores.core_barrier, lambda _: _use())


def sendrecv(
    src: NkiTensor,
    dst: NkiTensor,
    send_to_rank: int,
    recv_from_rank: int,
    dma_engine: enums.dma_engine = enums.dma_engine.dma,
    name: str | None = None,
    priority: int | None = None,
) -> NkiInstruction:
    """Swaps tiles with the other core. The cores' calls pair up in program order."""
    _use(priority)
    if priority is not None and dma_engine == enums.dma_engine.gpsimd_dma:
        current().forbid(f"priority is {priority}, but gpsimd_dma has none; omit it")
    return isa.sendrecv(src, dst, send_to_rank, recv_from_rank, 0, dma_engine, name)


def sendrecv_compute(
    src: NkiTensor,
    dst: NkiTensor,
    send_to_rank: int,
    recv_from_rank: int,
    reduce_op: Operation,
    name: str | None = None,
    priority: int | None = None,
) -> NkiInstruction:
    """`dst = reduce_op(src, the other core's src)`, in float32."""
    _use(priority)
    return isa.sendrecv_compute(src, dst, send_to_rank, recv_from_rank, reduce_op, name)


__getattr__ = missing_name_handler("nki.lnc")
