"""Kernels for the collectives in which ranks name their partners, instead of using the ring."""

from __future__ import annotations

from collections.abc import Callable

import nki
import nki.collectives as ncc
import nki.language as nl

from .lib.dtypes import Tensor
from .lib.hbm import Pointer, copy
from .ring import Groups, Ring


def _exchange(x: Tensor, groups: Groups, collective: Callable[..., None]) -> Tensor:
    """Applies a collective to a copy of `x[rows, size]`, since it may not use inputs or outputs."""
    staging, size = Ring(groups), x.shape[0] * x.shape[1]
    sent, received = (staging.buffer(x.shape, x.dtype) for _ in range(2))
    copy(Pointer(sent), Pointer(x), size)
    staging.barrier(sent, received)
    collective(srcs=[sent], dsts=[received])
    out = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm)
    copy(Pointer(out), Pointer(received), size)
    return out


@nki.jit
def all_to_all(x: Tensor, groups: Groups) -> Tensor:
    """Sends row `j` of rank `i`'s `x[ranks, size]` to row `i` of rank `j`."""

    def collective(srcs: list[Tensor], dsts: list[Tensor]) -> None:
        ncc.all_to_all(srcs, dsts, replica_group=ncc.ReplicaGroup(groups), collective_dim=0)

    return _exchange(x, groups, collective)


@nki.jit
def permute(x: Tensor, pairs: tuple[tuple[int, int], ...], groups: Groups) -> Tensor:
    """Sends `x[1, size]` from source to target, for `pairs` that make one cycle of each group."""

    def collective(srcs: list[Tensor], dsts: list[Tensor]) -> None:
        ncc.collective_permute(srcs, dsts, source_target_pairs=list(pairs))

    return _exchange(x, groups, collective)
