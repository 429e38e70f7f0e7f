"""Exact arithmetic on indices, each a Python int or an `int32[partitions, 1]` tile.

Python ints are folded while tracing.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import TypeAlias

import nki.isa as nisa
import nki.language as nl

from .lib.dtypes import Tensor
from .lib.integers import EXACT, extremum
from .lib.portable import dma_copy
from .lib.sbuf import load, partition_iota, sbuf

Index: TypeAlias = "int | Tensor"
Indices = Sequence[Index]  # One for each dimension.
IndexLike: TypeAlias = "int | Tensor | nisa.NkiScalar"


def as_index(value: IndexLike, partitions: int) -> Index:
    """Leaves an int as it is, and copies any other index to every partition."""
    if isinstance(value, int | numbers.Integral):
        return int(value)
    if not hasattr(value, "buffer"):
        value = _in_sbuf(value)
    if value.dtype != nl.int32 or value.size != 1:
        raise ValueError(f"an index is {value}; pass an int32 tensor of one element")
    if not nl.is_hbm(value.buffer):  # Only HBM can be read with a stride of 0 over partitions.
        in_hbm = nl.ndarray((1, 1), dtype=nl.int32, buffer=nl.private_hbm)
        dma_copy(dst=in_hbm, src=value)
        value = in_hbm
    return load(value.reshape((1, 1)).broadcast(0, partitions))


def _in_sbuf(scalar: object) -> Tensor:
    cell = nl.ndarray((1, 1), dtype=nl.int32, buffer=nl.sbuf)
    if isinstance(scalar, nisa.NkiScalar):
        nisa.scalar_store(cell, scalar)
    elif isinstance(scalar, nisa.VirtualRegister):
        nisa.register_store(cell, scalar)
    else:
        raise TypeError(f"an index is {scalar!r}; pass an int, an NkiScalar or an int32 tensor")
    return cell


def as_column(index: Index, partitions: int) -> Tensor:
    if isinstance(index, int):
        return partition_iota((partitions, 1), index, step=0)
    return index[0:partitions, :]


def _compute(op: Callable[..., Tensor], a: Index, b: Index) -> Index:
    partitions = min(each.shape[0] for each in (a, b) if not isinstance(each, int))
    a, b = as_column(a, partitions), as_column(b, partitions)
    result = nl.ndarray((partitions, 1), dtype=nl.int32, buffer=nl.sbuf)
    nisa.tensor_tensor(dst=result, data1=a, data2=b, op=op)
    return result


def add(a: Index, b: Index) -> Index:
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    if isinstance(a, int):
        a, b = b, a
    return a if isinstance(b, int) and b == 0 else _compute(nl.add, a, b)


def subtract(a: Index, b: Index) -> Index:
    return add(a, -b) if isinstance(b, int) else _compute(nl.subtract, a, b)


def scale(a: Index, factor: int) -> Index:
    if isinstance(a, int):
        return a * factor
    return a if factor == 1 else _compute(nl.multiply, a, factor)


def clip(a: Index, low: int, high: int) -> Index:
    if isinstance(a, int):
        return min(max(a, low), high)
    if low == high:
        return low
    result = sbuf(nl.int32)(a.shape)
    if low >= -EXACT and high <= EXACT:  # Whatever float32 rounds is then replaced by a bound.
        nisa.tensor_scalar(result, a, op0=nl.maximum, operand0=low, op1=nl.minimum, operand1=high)
    else:
        extremum(result, a, as_column(low, a.shape[0]), "max")
        extremum(result, as_column(high, a.shape[0]), result, "min")
    return result
