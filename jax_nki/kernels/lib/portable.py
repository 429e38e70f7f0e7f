"""NKI calls, made in the ways that are safe on every chip and in every supported release."""

from __future__ import annotations

from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl

from .dtypes import Tensor, itemsize
from .ranges import PARTITIONS, as_slice, split

_DGE_PARTITIONS = 16
_LONGEST_SPAN = 1 << 32


def dma_copy(dst: Tensor, src: Tensor, **options: Any) -> None:
    """`nisa.dma_copy`, for any number of rows, however far apart."""
    rows = (dst if nl.is_hbm(src.buffer) else src).shape[0]
    if rows > 1 and dst.shape[0] == src.shape[0]:
        # The chip gets addresses wrong if the rows for its partitions span 4 GiB.
        step = max(abs(each.strides[0]) * itemsize(each.dtype) for each in (dst, src))
        if min(rows, PARTITIONS) * step >= _LONGEST_SPAN:
            for part in map(as_slice, split(rows, max(1, (_LONGEST_SPAN - 1) // step))):
                dma_copy(dst[part], src[part], **options)
            return
    # AWS's library says that a run-time address needs 1 partition or a multiple of 16, and for
    # other counts has software generate the descriptors.
    if rows > 1 and rows % _DGE_PARTITIONS and (dst.is_indirect() or src.is_indirect()):
        options["dge_mode"] = nisa.dge_mode.swdge
    nisa.dma_copy(dst=dst, src=src, **options)


def core_barrier(data: Tensor) -> None:
    """Waits for the other core. NKI 0.8 moved the call, and AWS is to remove the old one."""
    if nki.__version__.startswith("0.7"):
        nisa.core_barrier(data, (0, 1))
    else:
        from nki.lnc import core_barrier

        core_barrier(data, (0, 1))


def swap_with_other_core(dst: Tensor, src: Tensor) -> None:
    """Sends `src`, and receives the other core's in `dst`. NKI 0.8 moved this call too."""
    other = 1 - nl.program_id(0)
    if nki.__version__.startswith("0.7"):
        nisa.sendrecv(src=src, dst=dst, send_to_rank=other, recv_from_rank=other, pipe_id=0)
    else:
        from nki.lnc import sendrecv

        sendrecv(src=src, dst=dst, send_to_rank=other, recv_from_rank=other)
