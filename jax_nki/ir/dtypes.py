"""NKI's element types."""

from __future__ import annotations

from typing import Any, Literal

import ml_dtypes
import numpy as np
import numpy.typing as npt

from jax_nki.ir.errors import KernelError

Family = Literal["float", "signed", "unsigned", "packed"]
DTypeLike = npt.DTypeLike  # Ours, NumPy's, JAX's, or a name.

BY_NAME: dict[str, DType] = {}


class DType(str):
    """An element type. It is a string, as in NKI, and equals the NumPy type of the same name."""

    storage: np.dtype[Any]
    itemsize: int
    family: Family

    def __new__(cls, name: str, storage: DTypeLike, family: Family) -> DType:
        self = BY_NAME[name] = super().__new__(cls, name)
        self.storage = np.dtype(storage)
        self.itemsize = self.storage.itemsize
        self.family = family
        return self

    @property
    def is_integer(self) -> bool:
        return self.family in ("signed", "unsigned")

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other if isinstance(other, str) else _name_of(other)) is True

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (str(self),)


def _name_of(value: object) -> str | None:
    if value is None:  # NumPy reads None as float64.
        return None
    try:
        return np.dtype(value).name  # type: ignore[call-overload]
    except (TypeError, ValueError):
        return None


def as_dtype(value: object) -> DType:
    """The NKI type named by an NKI, NumPy or JAX type, or by a string."""
    if isinstance(value, DType):
        return value
    name = value if isinstance(value, str) else _name_of(value) or repr(value)
    if name not in BY_NAME:
        raise KernelError(f"NKI has no dtype {name}; use one of {', '.join(BY_NAME)}")
    return BY_NAME[name]


bool_ = DType("bool", np.bool_, "unsigned")
int8 = DType("int8", np.int8, "signed")
int16 = DType("int16", np.int16, "signed")
int32 = DType("int32", np.int32, "signed")
int64 = DType("int64", np.int64, "signed")
uint8 = DType("uint8", np.uint8, "unsigned")
uint16 = DType("uint16", np.uint16, "unsigned")
uint32 = DType("uint32", np.uint32, "unsigned")
float16 = DType("float16", np.float16, "float")
bfloat16 = DType("bfloat16", ml_dtypes.bfloat16, "float")
float32 = DType("float32", np.float32, "float")
tfloat32 = DType("tfloat32", np.float32, "float")
float8_e4m3 = DType("float8_e4m3", ml_dtypes.float8_e4m3, "float")
float8_e4m3fn = DType("float8_e4m3fn", ml_dtypes.float8_e4m3fn, "float")
float8_e5m2 = DType("float8_e5m2", ml_dtypes.float8_e5m2, "float")
float8_e8m0fnu = DType("float8_e8m0fnu", ml_dtypes.float8_e8m0fnu, "float")
float8_e4m3fn_x4 = DType("float8_e4m3fn_x4", np.uint32, "packed")
float8_e5m2_x4 = DType("float8_e5m2_x4", np.uint32, "packed")
float4_e2m1fn_x4 = DType("float4_e2m1fn_x4", np.uint16, "packed")
