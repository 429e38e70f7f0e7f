"""Small kernels with which `python -m jax_nki check` asks a chip what AWS does not document."""

from __future__ import annotations

import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl

from .lib.dtypes import Tensor
from .lib.hbm import Pointer
from .lib.sbuf import load
from .ring import Groups, Ring


def _output(tensor: Tensor) -> Tensor:
    out = nl.ndarray(tensor.shape, dtype=tensor.dtype, buffer=nl.shared_hbm)
    nisa.dma_copy(dst=out, src=tensor)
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
        nisa.dma_copy(dst=_rows(out, i), src=load(_rows(x, i)))

    nl.fori_loop(0, nisa.scalar_load(load(count)), copy_row)
    return out


def overwrite_first_row(x: Tensor, row: Tensor) -> Tensor:
    """Writes to its input, and returns it."""
    nisa.dma_copy(dst=x[0:1], src=load(row))
    return x


def skipping_window(x: Tensor, start: Tensor) -> Tensor:
    """Two rows of `x` from `start`, under `oob_mode.skip`, over a tile of -1."""
    tile = nl.ndarray((2, x.shape[1]), dtype=x.dtype, buffer=nl.sbuf)
    nisa.memset(dst=tile, value=-1)
    nisa.dma_copy(dst=tile, src=_rows(x, load(start), 2), oob_mode=nisa.oob_mode.skip)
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
    nisa.dma_copy(dst=first, src=x)
    nisa.dma_copy(dst=second, src=y)
    ring.reducing_hop([first], [second], [received], "add")
    return _output(received)
