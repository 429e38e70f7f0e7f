"""`nki.lnc`: where NKI 0.8 keeps the instructions between the two cores of a device.

They are recorded as their twins in `nki.isa`, which have no `priority`.
"""

from __future__ import annotations

from typing import Any

from jax_nki.ir import enums
from jax_nki.ir.findings import forbidden, needs_nki_08
from jax_nki.ir.instructions.dma import priority_rules
from jax_nki.lang.missing import refusing_other_names
from jax_nki.lang.nki import isa
from jax_nki.lang.recorder import current

__all__ = ["core_barrier", "sendrecv", "sendrecv_compute"]


def _use(priority: int | None = None) -> None:
    for finding in (needs_nki_08("nki.lnc"), *priority_rules(priority)):
        current().report(finding)


def core_barrier(
    data: Any, cores: Any, engine: Any = enums.engine.gpsimd, name: str | None = None
) -> Any:
    """Waits until the other core has reached its own barrier, and its writes have landed."""
    _use()
    return isa.core_barrier(data, cores, engine, name)


def sendrecv(
    src: Any,
    dst: Any,
    send_to_rank: int,
    recv_from_rank: int,
    dma_engine: Any = enums.dma_engine.dma,
    name: str | None = None,
    priority: int | None = None,
) -> Any:
    """Swaps tiles with the other core. The cores' calls pair up in program order."""
    _use(priority)
    if priority is not None and dma_engine == enums.dma_engine.gpsimd_dma:
        current().report(forbidden(f"priority is {priority}, but gpsimd_dma has none; omit it"))
    return isa.sendrecv(src, dst, send_to_rank, recv_from_rank, 0, dma_engine, name)


def sendrecv_compute(
    src: Any,
    dst: Any,
    send_to_rank: int,
    recv_from_rank: int,
    reduce_op: Any,
    name: str | None = None,
    priority: int | None = None,
) -> Any:
    """`dst = reduce_op(src, the other core's src)`, in float32."""
    _use(priority)
    return isa.sendrecv_compute(src, dst, send_to_rank, recv_from_rank, reduce_op, name)


__getattr__ = refusing_other_names("nki.lnc")
