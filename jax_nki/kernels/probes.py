"""Small kernels with which `python -m jax_nki check` asks a chip what AWS does not document."""

from __future__ import annotations

import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl

from .lib.dtypes import Tensor
from .lib.hbm import Pointer
from .lib.portable import dma_copy
from .lib.sbuf import load, sbuf
from .ring import Groups, Ring


def _output(tensor: Tensor) -> Tensor:
    out = nl.ndarray(tensor.shape, dtype=tensor.dtype, buffer=nl.shared_hbm)
    dma_copy(dst=out, src=tensor)
    return out


def _rows(table: Tensor, index: Tensor | nisa.NkiScalar, count: int = 1) -> Tensor:
    """A view of `count` rows of `table`, from a run-time index."""
    width = table.shape[1]
    return Pointer(table, 0, width, index).window(range(count), range(width))


def times_power(x: Tensor, y: Tensor, count: Tensor) -> Tensor:
    """`y * x ** count`, by a loop of `count` trips."""
    base, product = load(x), load(y)

    def multiply(_: nisa.NkiScalar) -> None:
        nisa.tensor_tensor(dst=product, data1=product, data2=base, op=nl.multiply)

    nl.fori_loop(0, nisa.scalar_load(load(count)), multiply)
    return _output(product)


def copy_rows(x: Tensor, count: Tensor) -> Tensor:
    """The first `count` rows of `x`, then zeros, stored to the output from inside the loop."""
    zeros = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.sbuf)
    nisa.memset(dst=zeros, value=0)
    out = _output(zeros)

    def copy_row(i: nisa.NkiScalar) -> None:
        dma_copy(dst=_rows(out, i), src=load(_rows(x, i)))

    nl.fori_loop(0, nisa.scalar_load(load(count)), copy_row)
    return out


def overwrite_first_row(x: Tensor, row: Tensor) -> Tensor:
    """Writes to its input, and returns it."""
    dma_copy(dst=x[0:1], src=load(row))
    return x


def skipping_window(x: Tensor, start: Tensor) -> Tensor:
    """Two rows of `x` from `start`, under `oob_mode.skip`, over a tile of -1."""
    tile = nl.ndarray((2, x.shape[1]), dtype=x.dtype, buffer=nl.sbuf)
    nisa.memset(dst=tile, value=-1)
    dma_copy(dst=tile, src=_rows(x, load(start), 2), oob_mode=nisa.oob_mode.skip)
    return _output(tile)


def row_of_rank(table: Tensor) -> Tensor:
    """The row of `table` that `ncc.rank_id` names."""
    return _output(load(_rows(table, ncc.rank_id())))


def row_of_ring_query(table: Tensor, groups: Groups) -> Tensor:
    """The row of `table` that the ring's rank query names before any hop."""
    return _output(load(_rows(table, Ring(groups).source(0))))


def ring_add(x: Tensor, y: Tensor, groups: Groups) -> Tensor:
    """The predecessor's `x + y`, reduced by the ring itself, in their own dtype."""
    ring = Ring(groups)
    first, second, received = (ring.buffer(x.shape, x.dtype) for _ in range(3))
    dma_copy(dst=first, src=x)
    dma_copy(dst=second, src=y)
    ring.reducing_hop([first], [second], [received], "add")
    return _output(received)


def filled(like: Tensor, value: float) -> Tensor:
    nisa.memset(dst=(tile := sbuf(like.dtype)(like.shape)), value=value)
    return _output(tile)


def repartitioned(x: Tensor, rows: int) -> Tensor:
    """`x` as `rows` rows, by a DMA from SBUF to SBUF."""
    dma_copy(dst=(tile := sbuf(x.dtype)((rows, x.size // rows))), src=load(x))
    return _output(tile)


def rounded_by_each_core(x: Tensor) -> Tensor:
    out = nl.ndarray((2, *x.shape), dtype=nl.bfloat16, buffer=nl.shared_hbm)
    nisa.tensor_copy(dst=(tile := sbuf(nl.bfloat16)(x.shape)), src=load(x))
    dma_copy(dst=out[nl.program_id(0)], src=tile)
    return out


def gathered(table: Tensor, indices: Tensor, in_software: bool) -> Tensor:
    """The rows of `table` that `indices` names, by one DMA."""
    width = table.shape[1]
    tile = sbuf(table.dtype)((indices.shape[0], indices.shape[1] * width))
    rows = table.ap([[width, indices.size], [1, width]], vector_offset=load(indices))
    mode = nisa.dge_mode.swdge if in_software else nisa.dge_mode.unknown
    nisa.dma_copy(dst=tile, src=rows, dge_mode=mode)
    return _output(tile)


def along_a_row(x: Tensor, index: Tensor) -> Tensor:
    """The element `index` places into `x`, counted along its last dimension."""
    return _output(load(x.ap([[1, 1], [1, 1]], scalar_offset=load(index), indirect_dim=1)))


def larger(x: Tensor, y: Tensor) -> Tensor:
    nisa.tensor_tensor(
        dst=(tile := sbuf(x.dtype)(x.shape)), data1=load(x), data2=load(y), op=nl.maximum
    )
    return _output(tile)


def activated(x: Tensor, function: str) -> Tensor:
    nisa.activation(dst=(tile := sbuf(x.dtype)(x.shape)), op=getattr(nl, function), data=load(x))
    return _output(tile)
