"""Exact arithmetic on tiles of 32-bit integers.

Only `tensor_tensor`'s add, subtract and multiply are sure to be exact. Everything else may round
its operands to float32, which holds every integer only up to `EXACT`.
"""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from .dtypes import Tensor
from .sbuf import sbuf

EXACT = 2**24


def extremum(dst: Tensor, a: Tensor, b: Tensor, op: str) -> None:
    """Sets `dst`, which is not `a`, to the "max" or the "min" of `a` and `b`."""
    beats = nl.greater if op == "max" else nl.less
    gap = sbuf(a.dtype)(a.shape)
    wins, wins_rounded, are_apart = (sbuf(nl.uint8)(a.shape) for _ in range(3))
    # Rounding keeps the order of any two that it leaves apart. Any others are so close that their
    # difference cannot overflow.
    nisa.tensor_tensor(dst=gap, data1=a, data2=b, op=nl.subtract)
    nisa.tensor_scalar(dst=wins, data=gap.view(nl.int32), op0=beats, operand0=0)
    nisa.tensor_tensor(dst=wins_rounded, data1=a, data2=b, op=beats)
    nisa.tensor_tensor(dst=are_apart, data1=a, data2=b, op=nl.not_equal)
    nisa.tensor_copy_predicated(dst=wins, src=wins_rounded, predicate=are_apart)
    nisa.tensor_copy(dst=dst, src=b, engine=nisa.vector_engine)
    nisa.tensor_copy_predicated(dst=dst, src=a, predicate=wins)
