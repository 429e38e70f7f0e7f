"""Exact arithmetic on indices, each a Python int or an `int32[partitions, 1]` tile.

Python ints are folded while tracing. Tiles go only through `tensor_tensor` and `iota`, the
instructions that AWS documents as exact at 32 bits: the others round through float32.
"""

from __future__ import annotations

import numbers
from typing import Any

import nki.isa as nisa
import nki.language as nl

Integer = Any


def is_static(value: Integer) -> bool:
    return isinstance(value, int)


def spread(value: Any, partitions: int) -> Integer:
    """An int as it is; a one-element int32 tensor, or a run-time scalar, in every partition."""
    if isinstance(value, numbers.Integral):
        return int(value)
    if not hasattr(value, "buffer"):
        value = _in_sbuf(value)
    if value.dtype != nl.int32 or value.size != 1:
        raise ValueError(f"an index is {value}; pass an int32 tensor of one element")
    if not nl.is_hbm(value.buffer):  # Only HBM can be read with a stride of 0 over partitions.
        staged = nl.ndarray((1, 1), dtype=nl.int32, buffer=nl.private_hbm)
        nisa.dma_copy(dst=staged, src=value)
        value = staged
    column = nl.ndarray((partitions, 1), dtype=nl.int32, buffer=nl.sbuf)
    nisa.dma_copy(dst=column, src=value.reshape((1, 1)).broadcast(0, partitions))
    return column


def _in_sbuf(scalar: Any) -> Any:
    cell = nl.ndarray((1, 1), dtype=nl.int32, buffer=nl.sbuf)
    if isinstance(scalar, nisa.NkiScalar):
        nisa.scalar_store(cell, scalar)
    elif isinstance(scalar, nisa.VirtualRegister):
        nisa.register_store(cell, scalar)
    else:
        raise TypeError(f"an index is {scalar!r}; pass an int, an NkiScalar or an int32 tensor")
    return cell


def counting(partitions: int, first: int = 0, step: int = 1) -> Integer:
    """`first + step * p` in partition `p`."""
    column = nl.ndarray((partitions, 1), dtype=nl.int32, buffer=nl.sbuf)
    nisa.iota(dst=column, pattern=[[0, 1]], offset=first, channel_multiplier=step)
    return column


def _on_chip(op: Any, a: Integer, b: Integer) -> Integer:
    partitions = min(each.shape[0] for each in (a, b) if not is_static(each))
    a, b = (
        counting(partitions, each, step=0) if is_static(each) else each[0:partitions, :]
        for each in (a, b)
    )
    result = nl.ndarray((partitions, 1), dtype=nl.int32, buffer=nl.sbuf)
    nisa.tensor_tensor(dst=result, data1=a, data2=b, op=op)
    return result


def add(a: Integer, b: Integer) -> Integer:
    if is_static(a) and is_static(b):
        return a + b
    if is_static(a):
        a, b = b, a
    return a if is_static(b) and b == 0 else _on_chip(nl.add, a, b)


def subtract(a: Integer, b: Integer) -> Integer:
    return add(a, -b) if is_static(b) else _on_chip(nl.subtract, a, b)


def scale(a: Integer, factor: int) -> Integer:
    if is_static(a):
        return a * factor
    return a if factor == 1 else _on_chip(nl.multiply, a, factor)


def clip(a: Integer, low: int, high: int) -> Integer:
    if is_static(a):
        return min(max(a, low), high)
    return low if low == high else _on_chip(nl.minimum, _on_chip(nl.maximum, a, low), high)
