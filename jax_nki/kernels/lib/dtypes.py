"""Type aliases, and facts about NKI's dtypes, which are only strings in AWS's package."""

from __future__ import annotations

from typing import TypeAlias

import nki.language as nl

Tensor: TypeAlias = "nl.NkiTensor"
DType: TypeAlias = "nl.DType"
Shape = tuple[int, ...]


def itemsize(dtype: DType) -> int:
    if dtype in (nl.float32, nl.int32, nl.uint32):
        return 4
    return 2 if dtype in (nl.bfloat16, nl.float16, nl.int16, nl.uint16) else 1


def is_float(dtype: DType) -> bool:
    return dtype in (nl.float32, nl.bfloat16, nl.float16)


def matmul_dtype(*tensors: Tensor) -> DType:
    """The dtype to multiply these tensors in: their own if they agree, and otherwise float32."""
    first = tensors[0].dtype
    return first if all(tensor.dtype == first for tensor in tensors) else nl.float32
