"""Small kernels with which `python -m jax_nki check` asks a chip what AWS does not document."""

from __future__ import annotations

from typing import Any

import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl

Groups = tuple[tuple[int, ...], ...]


def _loaded(tensor: Any) -> Any:
    tile = nl.ndarray(tensor.shape, dtype=tensor.dtype, buffer=nl.sbuf)
    nisa.dma_copy(dst=tile, src=tensor)
    return tile


def _output(tensor: Any) -> Any:
    out = nl.ndarray(tensor.shape, dtype=tensor.dtype, buffer=nl.shared_hbm)
    nisa.dma_copy(dst=out, src=tensor)
    return out


def _row(table: Any, index: Any) -> Any:
    row = nl.ndarray((1, table.shape[1]), dtype=table.dtype, buffer=nl.sbuf)
    width = table.shape[1]
    nisa.dma_copy(dst=row, src=table.ap([[width, 1], [1, width]], scalar_offset=index))
    return row


def times_power(x: Any, y: Any, count: Any) -> Any:
    """`y * x ** count`, by a loop of `count` trips."""
    base, product = _loaded(x), _loaded(y)

    def multiply(_: Any) -> None:
        nisa.tensor_tensor(dst=product, data1=product, data2=base, op=nl.multiply)

    nl.fori_loop(0, nisa.scalar_load(_loaded(count)), multiply)
    return _output(product)


def copy_rows(x: Any, count: Any) -> Any:
    """The first `count` rows of `x`, then zeros, stored to the output from inside the loop."""
    width = x.shape[1]
    zeros = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.sbuf)
    nisa.memset(dst=zeros, value=0)
    out = _output(zeros)

    def copy_row(i: Any) -> None:
        nisa.dma_copy(dst=out.ap([[width, 1], [1, width]], scalar_offset=i), src=_row(x, i))

    nl.fori_loop(0, nisa.scalar_load(_loaded(count)), copy_row)
    return out


def overwrite_first_row(x: Any, row: Any) -> Any:
    """Writes to its input, and returns it."""
    nisa.dma_copy(dst=x[0:1], src=_loaded(row))
    return x


def skipping_window(x: Any, start: Any) -> Any:
    """Two rows of `x` from `start`, under `oob_mode.skip`, over a tile of -1."""
    width = x.shape[1]
    tile = nl.ndarray((2, width), dtype=x.dtype, buffer=nl.sbuf)
    nisa.memset(dst=tile, value=-1)
    window = x.ap([[width, 2], [1, width]], scalar_offset=_loaded(start))
    nisa.dma_copy(dst=tile, src=window, oob_mode=nisa.oob_mode.skip)
    return _output(tile)


def row_of_rank(table: Any) -> Any:
    """The row of `table` that `ncc.rank_id` names."""
    return _output(_row(table, ncc.rank_id()))


def row_of_ring_query(table: Any, groups: Groups) -> Any:
    """The row of `table` that the ring's rank query names before any hop."""
    query = ncc.collective_permute_implicit_current_processing_rank_id
    return _output(_row(table, query(0, ncc.ReplicaGroup(groups))))


def ring_add(x: Any, y: Any, groups: Groups) -> Any:
    """The predecessor's `x + y`, reduced by the ring itself, in their own dtype."""
    two_cores = nl.num_programs() > 1
    space = nl.shared_hbm if two_cores else nl.private_hbm
    first, second, received = (
        nl.ndarray(x.shape, dtype=x.dtype, buffer=space, name=name)
        for name in ("first", "second", "received")
    )
    for buffer, source in ((first, x), (second, y)):
        nisa.dma_copy(dst=buffer, src=source)
        if two_cores:
            nisa.core_barrier(buffer, (0, 1))
    group = ncc.ReplicaGroup(groups)
    ncc.collective_permute_implicit_reduce([[first]], [[second]], [[received]], group, nl.add)
    return _output(received)
