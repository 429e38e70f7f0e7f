"""The demo's kernel: a loop with a run-time trip count, then a ring reduction."""

from __future__ import annotations

import nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl

from .lib.dtypes import Tensor
from .lib.portable import core_barrier, dma_copy


@nki.jit
def ring_tile_sum(tiles: Tensor, count: Tensor, groups: tuple[tuple[int, ...], ...]) -> Tensor:
    """Sums each rank's first `count` tiles, and then those sums over its group.

    Args:
      tiles: `[n, rows, columns]`, with at most 128 rows.
      count: `int32[1, 1]`, from 0 to `n`. It may differ between ranks.
      groups: The replica groups.

    Returns:
      `float32[rows, columns]`.
    """
    _, rows, columns = tiles.shape
    shape = (rows, columns)
    trips = nl.ndarray((1, 1), dtype=nl.int32, buffer=nl.sbuf)
    dma_copy(dst=trips, src=count)
    total = nl.ndarray(shape, dtype=nl.float32, buffer=nl.sbuf)
    nisa.memset(dst=total, value=0.0)

    def add_tile(i: nisa.NkiScalar) -> None:
        tile = nl.ndarray(shape, dtype=tiles.dtype, buffer=nl.sbuf)
        dma_copy(dst=tile, src=tiles.ap([[columns, rows], [1, columns]], scalar_offset=i))
        nisa.tensor_tensor(dst=total, data1=total, data2=tile, op=nl.add)

    nl.fori_loop(0, nisa.scalar_load(trips), add_tile)

    # At LNC2 both cores write the same sum, and issue the same collectives, on shared buffers.
    two_cores = nl.num_programs() > 1
    space = nl.shared_hbm if two_cores else nl.private_hbm
    own, received, spare = (
        nl.ndarray(shape, dtype=nl.float32, buffer=space, name=name)
        for name in ("own", "received", "spare")
    )
    dma_copy(dst=own, src=total)
    if two_cores:
        core_barrier(own)

    # After k hops, `received` is the sum over this rank's k predecessors, in any ring order.
    group = ncc.ReplicaGroup(groups)
    hops = len(groups[0]) - 1
    if hops:
        ncc.collective_permute_implicit([[own]], [[received]], group)
        for _ in range(hops - 1):
            ncc.collective_permute_implicit_reduce([[own]], [[received]], [[spare]], group, nl.add)
            received, spare = spare, received
        others = nl.ndarray(shape, dtype=nl.float32, buffer=nl.sbuf)
        dma_copy(dst=others, src=received)
        nisa.tensor_tensor(dst=total, data1=total, data2=others, op=nl.add)

    out = nl.ndarray(shape, dtype=nl.float32, buffer=nl.shared_hbm)
    dma_copy(dst=out, src=total)
    return out
